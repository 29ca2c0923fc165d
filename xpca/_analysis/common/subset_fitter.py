"""Fit many subsets of the rows of one table as a batch, for `fit_groups` and `rolling`."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xpca._analysis.common.rows import fit_state, map_batches, prepare_table, select_rows
from xpca._backends.devices import should_offload_to_gpu
from xpca._backends.transfer import convert_array, make_output_template
from xpca._core.checks import Checks
from xpca._core.components.count import validate_n_components
from xpca._core.moments.accumulation import MATRIX_COUNT, PAIRWISE_MATRIX_COUNT
from xpca._core.moments.moments import Moments
from xpca._core.scaling import is_uncentered
from xpca._core.spectrum import SVD_FALLBACK_FACTOR
from xpca._core.value_checks import warn_constant_columns
from xpca._core.weights import NAN_POLICIES
from xpca._data.group_keys import GroupKeys
from xpca._data.groupby import get_batch_size
from xpca._data.in_memory import TableSource
from xpca._data.source import ExecutionOptions
from xpca._data.table import Table
from xpca._fit.fit import fit_model
from xpca._fit.options import FitConfig
from xpca._fit.refinement import ElementRows, refine_elements
from xpca._fit.stages import resolve_options
from xpca._lib.array import all_true, get_namespace, to_host
from xpca._lib.errors import InvalidMemberWarning, XpcaWarning, suppress_warnings, warn
from xpca._lib.memory import get_memory_limit
from xpca._model.state import ModelState

SIZE_TOLERANCE = 1e-9  # for the rounding error of a total weight


class Subsets(NamedTuple):
    """Subsets of the rows of a table. Each is one batch element."""

    sample_sizes: np.ndarray  # (count,), which limit the number of components of each subset
    row_counts: np.ndarray  # (count,), including rows without weight
    get_row_indices: Callable[[int], np.ndarray]
    gather_batch: Callable[[np.ndarray], Table]  # copies the rows of the subsets at some indices


class _Accumulator(NamedTuple):
    size: int
    kernel: str | None
    device: str


class SubsetFitter:
    """Computes the moments of subsets of `table` and fits them.

    Attributes
    ----------
    table : Table
        The rows, in the namespace of the kernels.
    block_size, row_size, matrix_size : int
        The number of array elements in one batch, in one row, and in one m x m matrix.
    is_offloaded : bool
        Whether host rows are streamed through a GPU.
    """

    def __init__(self, table: Table, config: FitConfig) -> None:
        resolve_options(TableSource(table), config._replace(n_components=1))
        self.table = prepare_table(table, config.backend)
        self.config = config._replace(device=None, progress=None)
        self.variable_count = len(table.columns.indices)
        self.block_size = get_batch_size(self.table.values)
        self.row_size = table.values.shape[1]
        self.matrix_size = self.variable_count**2
        self.is_offloaded = should_offload_to_gpu(table.values, config.device)
        self._n_components = validate_n_components(config.n_components, None, self.variable_count)
        self._input_values = table.values
        self._execution = ExecutionOptions(config.backend, config.device)
        self._accumulators: set[_Accumulator] = set()

    def estimate_working_bytes(self, subset_count: int) -> int:
        """Estimate the peak memory of fitting this many subsets at once."""
        is_pairwise = NAN_POLICIES[self.table.missing] == "omit"
        matrix_count = PAIRWISE_MATRIX_COUNT if is_pairwise else MATRIX_COUNT
        return 8 * matrix_count * subset_count * self.matrix_size

    def check_memory(self, byte_count: int, description: str, suggested_fix: str) -> None:
        if byte_count > get_memory_limit():
            raise ValueError(
                f"{description} of {self.variable_count:,} variables need about "
                f"{byte_count / 2**30:,.1f} GiB, which exceeds the memory limit of "
                f"{get_memory_limit() / 2**30:,.1f} GiB. {suggested_fix}"
            )

    def map_batches[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], item_bytes: int = 0
    ) -> Iterator[Result]:
        template = None if self.is_offloaded else self.table.values
        return map_batches(function, items, template, item_bytes or 64 * self.matrix_size)

    def compute_moments(self, batch: Table) -> Moments:
        """Return the moments of `batch`. They are NaN for an element with an invalid value."""
        result = TableSource(batch).compute_moments(self._execution)
        size = math.prod(batch.values.shape)
        self._accumulators.add(_Accumulator(size, result.kernel, result.device))
        return result.moments

    def fit_moments(
        self, moments: Moments, subsets: Subsets, component_count: int | None = None
    ) -> ModelState:
        """Fit without warnings. `component_count` overrides the number of components to keep."""
        statistics = moments._statistics
        is_too_small = self._find_small_subsets(subsets, statistics.row_count)
        if is_too_small.any():
            xp = get_namespace(statistics.squares)
            mask = convert_array(is_too_small[:, None], statistics.squares)
            statistics = statistics._replace(squares=xp.where(mask, xp.nan, statistics.squares))
        output_template = make_output_template(self._input_values, statistics.squares)
        moments = replace(moments, _statistics=statistics, _output_template=output_template)
        config = self.config
        if component_count is not None:
            config = config._replace(n_components=component_count)
        with suppress_warnings(XpcaWarning):
            state = fit_state(moments, config)
            if config.method == "auto" and self.table.missing != "pairwise":
                state = self._refine_unresolved_subsets(state, subsets)
        return state

    def finalize_state(
        self, state: ModelState, subsets: Subsets, keys: GroupKeys, noun: str
    ) -> ModelState:
        """Issue the warnings for all subsets, and record their keys and the kernel that ran."""
        solution = state.solution
        if not all_true(state.statistics.varies):
            checks = Checks(solution.valid, state.batch_shape)
            checks.valid = solution.valid
            warn_constant_columns(state.statistics, solution.columns.labels, checks)
        invalid_indices = np.flatnonzero(~to_host(solution.valid))
        if len(invalid_indices):
            first, max_row_count = int(invalid_indices[0]), state.statistics.row_count
            if not solution.scaling.is_centered:
                max_row_count -= 1  # Uncentered statistics count one extra row.
            warn(
                f"{len(invalid_indices):,} of {len(keys):,} {noun}s are invalid and have NaN "
                f"results. The first is {noun} {keys.format_key(first)}: "
                + self._explain_failure(subsets, first, max_row_count),
                InvalidMemberWarning,
            )
        accumulator = max(self._accumulators)
        plan = solution.plan._replace(accumulate=accumulator.kernel, device=accumulator.device)
        return state._replace(solution=solution._replace(plan=plan), groups=keys)

    def _refine_unresolved_subsets(self, state: ModelState, subsets: Subsets) -> ModelState:
        """Return to the rows of each subset whose moments do not resolve a kept component."""
        solution, factor = state.solution, SVD_FALLBACK_FACTOR[state.xp.finfo(state.dtype).bits]
        is_unresolved = state.spectrum.has_unresolved_components(
            state.selected.counts, state.statistics.varies, factor
        )

        def gather_rows(indices: np.ndarray) -> Iterator[ElementRows]:
            # Sorting by size limits the padding in each batch.
            remaining = indices[np.argsort(-subsets.row_counts[indices], kind="stable")]
            while len(remaining):
                subset_size = int(subsets.row_counts[remaining[0]]) * self.row_size
                batch, remaining = np.split(remaining, [max(self.block_size // subset_size, 1)])
                yield ElementRows(indices=batch, table=subsets.gather_batch(batch))

        spectrum = refine_elements(
            state.spectrum,
            solution.scaling,
            is_unresolved & solution.valid,
            gather_rows,
            self.config.solver,
            self.config.backend,
        )
        if spectrum is state.spectrum:
            return state
        return state.replace_solution(solution._replace(spectrum=spectrum))

    def _get_min_sample_size(self, max_row_count: int) -> int:
        min_size = self._n_components if isinstance(self._n_components, int) else 1
        if not is_uncentered(self.config.scale):
            min_size += 1  # Centering reduces the rank by one.
        if isinstance(self.config.n_components, str) and self.config.n_components == "all":
            min_size = min(min_size, max_row_count)
        return max(min_size, 2)

    def _find_small_subsets(self, subsets: Subsets, max_row_count: int) -> np.ndarray:
        return subsets.sample_sizes < self._get_min_sample_size(max_row_count) - SIZE_TOLERANCE

    def _explain_failure(self, subsets: Subsets, index: int, max_row_count: int) -> str:
        if self._find_small_subsets(subsets, max_row_count)[index]:
            return (
                f"Its sample size is {subsets.sample_sizes[index]:g}, and `n_components` requires "
                f"at least {self._get_min_sample_size(max_row_count)}."
            )
        try:
            with suppress_warnings(XpcaWarning):
                fit_model(select_rows(self.table, subsets.get_row_indices(index)), self.config)
        except ValueError as error:
            return str(error)
        return "Its eigenvalues could not be computed."
