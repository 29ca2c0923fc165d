"""Fit windows a few at a time and keep only the selected eigenvectors, to bound memory.

A complete result holds two m x m matrices for each window, the moments and all eigenvectors,
although the selected components take only k x m.
"""

from dataclasses import replace

import numpy as np

from xpca._analysis.common.subset_fitter import SubsetFitter
from xpca._analysis.rolling.windows import Windows, compute_window_moments, describe_subsets
from xpca._core.batches import concatenate_records
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._lib.array import get_namespace
from xpca._lib.chunking import split_range
from xpca._lib.progress import ProgressCallback
from xpca._model.solution import Solution
from xpca._model.state import ModelState

# Complete results are kept up to this size, and for so few variables that little would be saved.
MAX_COMPLETE_BYTES = 2**25
MAX_COMPLETE_VARIABLES = 16
BLOCKS_PER_CHUNK = 2
CHUNK_MULTIPLE = 8  # the eigensolvers process about this many matrices at once
# Extra eigenvectors to keep, in case a later window selects more components.
SPARE_COMPONENT_COUNT = 2


def requires_compact_result(fitter: SubsetFitter, window_count: int) -> bool:
    complete_bytes = 2 * 8 * fitter.matrix_size * window_count
    return fitter.variable_count > MAX_COMPLETE_VARIABLES and complete_bytes > MAX_COMPLETE_BYTES


def fit_compact(
    fitter: SubsetFitter,
    windows: Windows,
    sample_sizes: np.ndarray,
    max_row_count: int,
    progress: ProgressCallback,
) -> ModelState:
    """Return a state without moments, which has only as many eigenvectors as a window selects."""
    window_count = len(windows.starts)
    chunk_size = max(BLOCKS_PER_CHUNK * fitter.block_size // fitter.matrix_size, 1)
    if chunk_size > CHUNK_MULTIPLE:
        chunk_size -= chunk_size % CHUNK_MULTIPLE
    chunks = split_range(window_count, size=chunk_size)

    def fit_chunk(chunk: slice, component_count: int | None = None) -> ModelState:
        selected = windows.select(chunk)
        moments = compute_window_moments(fitter, selected)
        # A common row count gives every chunk the same number of eigenvalues.
        moments = replace(
            moments, _statistics=moments._statistics._replace(row_count=max_row_count)
        )
        subsets = describe_subsets(fitter.table, selected, sample_sizes[chunk])
        return fitter.fit_moments(moments, subsets, component_count)

    solutions, component_count = [], 1
    states = fitter.map_batches(fit_chunk, chunks, 3 * 8 * chunk_size * fitter.matrix_size)
    for chunk, state in zip(chunks, states, strict=True):
        component_count = max(component_count, state.component_count)
        # The vectors, their concatenation and the oriented copy, and 12 arrays of statistics.
        window_bytes = 8 * fitter.variable_count * (3 * component_count + 12)
        fitter.check_memory(
            window_count * window_bytes,
            f"{window_count:,} windows",
            "Increase `step` or reduce `n_components`.",
        )
        spare_count = 0 if isinstance(state.selected.counts, int) else SPARE_COMPONENT_COUNT
        solutions.append(_truncate_solution(state, component_count + spare_count))
        row_stops = windows.starts + windows.length
        progress(int(row_stops[chunk.stop - 1]), int(row_stops[-1]))

    for index, chunk in enumerate(chunks):
        source = state._replace(solution=solutions[index])
        if source.spectrum.vectors.shape[1] < component_count:
            source = fit_chunk(chunk, component_count)
        solutions[index] = _truncate_solution(source, component_count)
    solution = _concatenate_solutions(solutions)
    solutions.clear()
    return state.replace_solution(solution)


def _truncate_solution(state: ModelState, component_count: int) -> Solution:
    """Drop the moments and copy the leading eigenvectors, so that the others can be freed."""
    vectors = state.spectrum.vectors
    leading = vectors[:, : min(component_count, vectors.shape[1]), :]
    spectrum = state.spectrum._replace(vectors=state.xp.astype(leading, leading.dtype, copy=True))
    return state.solution._replace(spectrum=spectrum, moments=None)


def _concatenate_solutions(solutions: list[Solution]) -> Solution:
    statistics = _expand_optional_fields([solution.scaling.statistics for solution in solutions])
    scalings = [
        solution.scaling._replace(statistics=expanded)
        for solution, expanded in zip(solutions, statistics, strict=True)
    ]
    return solutions[0]._replace(
        spectrum=concatenate_records([solution.spectrum for solution in solutions]),
        scaling=concatenate_records(scalings),
        valid=concatenate_records([solution.valid for solution in solutions]),
    )


def _expand_optional_fields(parts: list[ColumnStatistics]) -> list[ColumnStatistics]:
    """Fill in the default of each field that is None in only some of the `parts`."""
    has_units = any(part.unit is not None for part in parts)
    has_column_weights = any(part.column_weight is not None for part in parts)
    expanded = []
    for part in parts:
        ones = get_namespace(part.squares).ones_like(part.squares)
        expanded.append(
            part._replace(
                unit=part.from_units(ones) if has_units else None,
                column_weight=ones * part.weight if has_column_weights else None,
            )
        )
    return expanded
