"""Recompute from their rows the batch elements whose smallest eigenvalues are unresolved."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpca._backends.dispatch import Backend
from xpca._backends.transfer import as_kernel_array, convert_array
from xpca._core.batches import concatenate_records, take_batch_elements
from xpca._core.checks import Checks
from xpca._core.eigen import Solver
from xpca._core.methods.problem import Problem
from xpca._core.methods.svd import decompose_svd, estimate_input_error
from xpca._core.scaling import Scaling, apply_scaling
from xpca._core.spectrum import SVD_FALLBACK_FACTOR, Spectrum
from xpca._data.groupby import get_batch_size, take_rows
from xpca._data.in_memory import TableSource
from xpca._data.source import ExecutionOptions
from xpca._data.table import Table
from xpca._lib.array import Array, cast, get_namespace, is_numpy, map_arrays, to_host
from xpca._lib.chunking import split_range

RELATIVE_TOLERANCE = 1e-6  # of an eigenvalue that is accepted without the SVD


class ElementRows(NamedTuple):
    """The rows of some batch elements."""

    indices: np.ndarray  # (count,), into the flattened batch
    table: Table  # (count, n, width); shorter elements are padded with rows of weight 0


def refine_elements(
    spectrum: Spectrum,
    scaling: Scaling,
    is_unresolved: Array,
    gather_rows: Callable[[np.ndarray], Iterable[ElementRows]],
    solver: Solver = "auto",
    backend: Backend = "auto",
) -> Spectrum:
    """Return `spectrum` with the accuracy of the SVD in the elements where `is_unresolved` holds.

    `gather_rows` receives indices into the flattened batch, and yields their rows in any number of
    parts.
    """
    indices = np.flatnonzero(to_host(is_unresolved))
    if not len(indices):
        return spectrum
    batch_shape = tuple(is_unresolved.shape)
    spectrum = _reshape_batch(spectrum, batch_shape, (math.prod(batch_shape),))
    scaling = _reshape_batch(scaling, batch_shape, (math.prod(batch_shape),))

    updates: list[tuple[np.ndarray, Spectrum]] = []
    for rows in gather_rows(indices):
        previous = take_batch_elements(spectrum, rows.indices)
        element_scaling = take_batch_elements(scaling, rows.indices)
        remaining = np.arange(len(rows.indices))
        if rows.table.is_unweighted and previous.vectors.shape[-2] == previous.values.shape[-1] > 1:
            refined, is_accurate = _refine_last_eigenvalue(previous, element_scaling, rows.table)
            updates.append((rows.indices, refined))
            remaining = np.flatnonzero(~to_host(is_accurate))
        if len(remaining):
            refined = _decompose_by_svd(
                take_batch_elements(previous, remaining),
                take_batch_elements(element_scaling, remaining),
                _take_elements(rows.table, remaining),
                solver,
                backend,
            )
            updates.append((rows.indices[remaining], refined))
    return _reshape_batch(_apply_updates(spectrum, updates), (-1,), batch_shape)  # type: ignore[no-any-return]


def iter_element_rows(table: Table, indices: np.ndarray) -> Iterator[ElementRows]:
    """Yield the elements `indices` of the batch `table`, in parts of bounded size."""
    values = table.values
    part_size = max(get_batch_size(values) // math.prod(values.shape[-2:]), 1)
    for part in split_range(len(indices), size=part_size):
        yield ElementRows(indices[part], _take_elements(table, indices[part]))


def _take_elements(table: Table, indices: np.ndarray) -> Table:
    batch_shape = tuple(table.values.shape[:-2])

    def take(array: Array) -> Array:
        if is_numpy(view := as_kernel_array(array, "auto")):  # `reshape` could copy all of it
            return convert_array(view[np.unravel_index(indices, batch_shape)], array)
        return take_rows(_reshape_batch(array, batch_shape, (-1,)), indices)

    weights = table.weights
    if weights is not None and weights.ndim > 1:
        weights = take(weights)
    return table._replace(values=take(table.values), weights=weights)


def _reshape_batch(record: Any, old_shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Any:
    if len(old_shape) == len(new_shape):
        return record

    def reshape(array: Array) -> Array:
        return get_namespace(array).reshape(array, (*new_shape, *array.shape[len(old_shape) :]))

    return map_arrays(record, reshape)


def _refine_last_eigenvalue(
    spectrum: Spectrum, scaling: Scaling, table: Table
) -> tuple[Spectrum, Array]:
    """Recompute the last eigenvalue as the variance of its scores; also return where that suffices.

    If the last eigenvalue is isolated, as for points in a plane, its eigenvector is already
    accurate, and the error of this Rayleigh quotient is of second order.
    """
    xp, values, dtype = get_namespace(spectrum.values), spectrum.values, scaling.statistics.dtype
    x = table.select_columns(convert_array(as_kernel_array(table.values, "auto"), values))
    z = apply_scaling(x, scaling, "center")
    vector = cast(spectrum.vectors[:, -1, :], values.dtype)
    scores = cast((z @ cast(vector, z.dtype)[:, :, None])[:, :, 0], values.dtype)
    eigenvalue = xp.vecdot(scores, scores) / (x.shape[-2] - 1)

    matrix_error = spectrum.solver_error + xp.max(spectrum.rounding, axis=-1)
    gap = values[:, -2] - values[:, -1]
    quotient_error = matrix_error * (matrix_error / gap)
    input_error = estimate_input_error(scaling, spectrum.variances)
    svd_error = xp.vecdot(vector * vector, input_error)
    svd_error = svd_error + values[:, 0] * (32 * float(xp.finfo(dtype).eps)) ** 2
    is_isolated = gap > SVD_FALLBACK_FACTOR[xp.finfo(dtype).bits] * matrix_error
    is_accurate = is_isolated & (quotient_error <= svd_error + RELATIVE_TOLERANCE * eigenvalue)
    refined = spectrum._replace(
        values=xp.concat([values[:, :-1], eigenvalue[:, None]], axis=-1),
        rounding=input_error,
        solver_error=quotient_error,
    )
    return refined, is_accurate


def _decompose_by_svd(
    previous: Spectrum, scaling: Scaling, table: Table, solver: Solver, backend: Backend
) -> Spectrum:
    """Return the spectrum of `table` from its SVD, in the shapes and dtypes of `previous`."""
    source, xp = TableSource(table), get_namespace(previous.values)
    checks = Checks(previous.total, previous.total.shape)
    problem = Problem(
        scaling=scaling,
        scatter=None,
        build_operator=partial(source.build_operator, ExecutionOptions(backend)),
        n_components=previous.vectors.shape[-2],
        solver=solver,
        backend=backend,
        checks=checks,
        unit_diagonal=False,
    )
    decomposition = decompose_svd(problem, source.row_count < len(table.columns.indices))
    spectrum = decomposition.spectrum
    value_count = spectrum.values.shape[-1]
    vector_count = min(value_count, previous.vectors.shape[-2])
    if decomposition.compute_vectors is not None:
        spectrum = spectrum._replace(vectors=decomposition.compute_vectors(vector_count, True))
    # An element with fewer rows than the longest has fewer eigenvalues; the others are zero.
    values = [spectrum.values]
    if value_count < previous.values.shape[-1]:
        values.append(xp.zeros_like(previous.values[:, value_count:]))
    vectors = [cast(spectrum.vectors[:, :vector_count, :], previous.vectors.dtype)]
    if vector_count < previous.vectors.shape[-2]:
        vectors.append(previous.vectors[:, vector_count:, :])
    return spectrum._replace(values=xp.concat(values, axis=1), vectors=xp.concat(vectors, axis=1))


def _apply_updates(spectrum: Spectrum, updates: list[tuple[np.ndarray, Spectrum]]) -> Spectrum:
    """Return a copy of `spectrum` with some elements replaced. Later updates take precedence."""
    if is_numpy(spectrum.values):  # assignment is several times faster than a gather
        result: Spectrum = map_arrays(spectrum, np.copy)
        for indices, update in updates:
            for name in Spectrum._fields:
                getattr(result, name)[indices] = getattr(update, name)
        return result
    offset = spectrum.values.shape[0]
    sources = np.arange(offset)
    for indices, _ in updates:
        sources[indices] = offset + np.arange(len(indices))
        offset += len(indices)
    combined = concatenate_records([spectrum, *(update for _, update in updates)])
    return take_batch_elements(combined, sources)  # type: ignore[no-any-return]
