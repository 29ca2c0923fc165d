"""Projection of rows to scores, and back.

Scaling and negation are folded into the weights, so the rows are read once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpca._backends import dispatch
from xpca._backends.contract import ProjectionResult, ShiftScale
from xpca._backends.transfer import convert_array, convert_record, is_same_device
from xpca._core.em.imputation import Imputer, impute_missing, impute_sparse
from xpca._core.scaling import Scaling, compute_shift_scale
from xpca._core.sparse import fill_missing, find_sparse_nonfinite_error
from xpca._core.value_checks import Labels, RowLocator, find_nonfinite_error
from xpca._core.weights import Missing
from xpca._lib.array import (
    Array,
    DType,
    all_true,
    cast,
    get_dense_template,
    get_namespace,
    get_widest_float,
    get_working_dtype,
    is_numpy,
    is_sparse,
    map_arrays,
    take_columns,
    to_host,
)
from xpca._lib.chunking import iter_row_blocks, iter_row_slices
from xpca._lib.errors import InvalidMemberWarning, warn
from xpca._lib.parallel import map_ordered
from xpca._lib.tracing import is_tracked


class Projection(NamedTuple):
    """The map ``shift_scale.apply(x) @ weights + bias``, in the working dtype of `x`."""

    shift_scale: ShiftScale
    weights: Array  # (..., input columns, output columns)
    bias: Array  # (..., output columns)

    def reorder_outputs(self, order: Sequence[int]) -> "Projection":
        return self._replace(
            weights=take_columns(self.weights, order), bias=take_columns(self.bias, order)
        )


class RowContext(NamedTuple):
    """What error messages and missing-value handling need to know about the rows."""

    labels: Labels
    locate_row: RowLocator
    missing: Missing
    imputer: Imputer | None = None  # for ``missing="em"``
    empty_columns: Array | None = None  # (..., m), whose NaN does not make a row incomplete
    is_offloaded: bool = False  # whether host rows are projected on the GPU
    pinned_row_count: int | None = None  # selects the kernel for NumPy rows, in place of their own


def build_projection(directions: Array, scaling: Scaling, x: Array) -> Projection:
    """Build the projection of rows like `x` onto `directions` (..., k, m) in the scaled space."""
    xp, dtype = get_namespace(directions), _get_projection_dtype(x, directions)
    shift_scale, offset = compute_shift_scale(scaling.statistics, dtype, sparse=is_sparse(x))
    weights = directions * scaling.gain[..., None, :]
    bias = -xp.sum(weights * offset[..., None, :], axis=-1)
    return Projection(shift_scale, cast(weights.mT, dtype), cast(bias, dtype))


def build_inverse_projection(directions: Array, scaling: Scaling, x: Array) -> Projection:
    """Build the map from scores like `x`, along `directions` (..., k, m), to the original units."""
    xp, dtype = get_namespace(directions), _get_projection_dtype(x, directions)
    statistics = scaling.statistics
    inverse_gain = xp.where(scaling.gain == 0, 0.0, xp.copysign(scaling.divisor, scaling.gain))
    weights = cast(directions * statistics.from_units(inverse_gain)[..., None, :], dtype)
    no_shift = ShiftScale(xp.zeros_like(weights[..., 0]))
    return Projection(no_shift, weights, cast(statistics.mean, dtype))


def project(
    x: Array, projection: Projection, context: RowContext, backend: dispatch.Backend
) -> Array:
    """Apply `projection` to the rows of `x` (..., n, m).

    A row with a missing value raises, is imputed or gives NaN, as `context.missing` says.
    """
    if not is_same_device(projection.weights, x):
        projection = convert_record(projection, x)
    dtype = get_working_dtype(x)
    if projection.weights.dtype != dtype:  # the model is on a device without float64
        projection = map_arrays(projection, partial(cast, dtype=dtype))
    if projection.weights.ndim > 2:
        check_batch_shapes(tuple(projection.weights.shape[:-2]), tuple(x.shape[:-2]))
    if context.is_offloaded:
        kernel = dispatch.PROJECT_OFFLOADED
    elif context.pinned_row_count and is_numpy(x) and x.size:
        pinned = np.broadcast_to(np.zeros((), dtype), (context.pinned_row_count, x.shape[-1]))
        kernel = dispatch.select_kernel(dispatch.PROJECT, pinned, "auto", projection.bias.shape[-1])
    else:
        kernel = dispatch.select_kernel(dispatch.PROJECT, x, backend, projection.weights.shape[-1])
    scores: ProjectionResult
    if context.missing == "raise":
        scores = kernel.run(x, projection.shift_scale, projection.weights, projection.bias)
    else:
        scores = _project_incomplete_rows(x, projection, context, kernel)
    if scores.finite is None or all_true(scores.finite):
        return scores.values
    return _report_nonfinite_scores(x, scores.values, projection, context)


def project_sparse(
    x: Any, projection: Projection, context: RowContext, mean: Array, backend: dispatch.Backend
) -> Array:
    """Apply `projection` to a CSR matrix. `mean` (m,) replaces NaN if ``missing="mean"``."""
    if mean.ndim > 1:
        raise ValueError(
            "A batched model cannot transform a sparse matrix. Select one element with model[i]."
        )
    xp, projection = get_namespace(x.data), convert_record(projection, x.data)
    cuda = dispatch.select_cuda_sparse(x, backend, context.is_offloaded)
    nan_values = None
    if context.missing == "mean":
        nan_values = convert_array(mean, x.data)
    elif context.empty_columns is not None and not context.imputer:
        nan_values = xp.where(convert_array(context.empty_columns, x.data), 0.0, xp.nan)

    # The sum detects a non-finite entry without a temporary of the size of the matrix.
    if not xp.isfinite(xp.sum(x.data)):
        error = find_sparse_nonfinite_error(
            x, context.labels, context.locate_row, None, allow_nan=context.missing != "raise"
        )
        if error:
            raise error
        if context.imputer:
            x = impute_sparse(x, context.imputer)
        elif nan_values is not None and not cuda:
            x = fill_missing(x, cast(nan_values, x.dtype))
    arguments = x, projection.shift_scale, projection.weights, projection.bias
    if cuda:
        scores = cuda.project(*arguments, nan_values)
    else:
        scores = dispatch.select_kernel(dispatch.SPARSE_PROJECT, x, backend).run(*arguments)
    if xp.isinf(scores).any():
        raise _make_overflow_error(context, int(xp.argmax(xp.isinf(scores).any(axis=1))))
    return scores


def _get_projection_dtype(x: Array, directions: Array) -> DType:
    """Return the working dtype of `x`, in the namespace of `directions`."""
    x = get_dense_template(x)
    if get_working_dtype(x) == get_namespace(x).float32:
        return get_namespace(directions).float32
    return get_widest_float(directions)


def check_batch_shapes(model_shape: tuple[int, ...], data_shape: tuple[int, ...]) -> None:
    try:
        np.broadcast_shapes(data_shape, model_shape)
    except ValueError:
        raise ValueError(
            f"The batch shapes of the model, {model_shape}, and of the data, {data_shape}, cannot "
            "be broadcast. Pass one matrix for each batch element, or one matrix for all of them."
        ) from None


def _report_nonfinite_scores(
    x: Array, scores: Array, projection: Projection, context: RowContext
) -> Array:
    """Set non-finite rows to NaN; raise, or warn for a batch, unless `missing` explains them."""
    xp = get_namespace(x)
    x = xp.broadcast_to(x, (*scores.shape[:-2], *x.shape[-2:]))
    # A non-finite value propagates to every score of its row, even through a zero weight.
    is_finite = is_accepted = xp.all(xp.isfinite(scores), axis=-1)
    if context.missing in ("drop", "pairwise"):
        is_accepted = is_finite | _find_incomplete_rows(x, ~is_finite)
    is_reported_by_fit = xp.any(xp.isnan(projection.weights), axis=(-2, -1))
    failed_indices = np.argwhere(to_host(~xp.all(is_accepted, axis=-1) & ~is_reported_by_fit))
    if len(failed_indices):
        batch_index = tuple(failed_indices[0].tolist())
        error = find_nonfinite_error(
            x[(*batch_index, ...)],
            context.labels,
            locate_row=context.locate_row,
            allow_nan=context.missing != "raise",
        )
        if error is None:
            error = _make_overflow_error(context, int(np.argmin(to_host(is_accepted)[batch_index])))
        if not batch_index:
            raise error
        warn(
            f"{len(failed_indices):,} of the batch elements have rows whose results are NaN. "
            f"The first is element {list(batch_index)}: {error}",
            InvalidMemberWarning,
        )
    return xp.where(is_finite[..., None], scores, xp.nan)


def _make_overflow_error(context: RowContext, row: int) -> ValueError:
    return ValueError(
        f"The results for {context.locate_row(row)} are beyond the range of the data's dtype. "
        "Check that the data has the same units as the training data."
    )


def _project_incomplete_rows(
    x: Array, projection: Projection, context: RowContext, kernel: dispatch.Kernel
) -> ProjectionResult:
    xp, mean = get_namespace(x), projection.shift_scale.shift[..., None, :]
    is_empty = context.empty_columns
    if is_empty is not None:
        is_empty = convert_array(is_empty, x)[..., None, :]

    def fill_with_mean(block: Array) -> Array:
        return xp.where(xp.isnan(block), mean, block)

    if context.imputer:
        fill = partial(impute_missing, imputer=convert_record(context.imputer, x))
        return _project_filled_blocks(x, projection, kernel, fill)
    if context.missing == "mean":
        return _project_filled_blocks(x, projection, kernel, fill_with_mean)
    if is_tracked(projection.weights):
        # NaN in the product would reach the gradient of the weights, even from an unused row.
        scores = _project_filled_blocks(x, projection, kernel, fill_with_mean)
        is_missing = xp.isnan(x) if is_empty is None else xp.isnan(x) & ~is_empty
        is_incomplete = xp.any(is_missing, axis=-1, keepdims=True)
        return scores._replace(values=xp.where(is_incomplete, xp.nan, scores.values))
    if is_empty is not None:
        return _project_filled_blocks(
            x, projection, kernel, lambda block: xp.where(is_empty & xp.isnan(block), mean, block)
        )
    result: ProjectionResult = kernel.run(
        x, projection.shift_scale, projection.weights, projection.bias
    )
    return result


def _project_filled_blocks(
    x: Array, projection: Projection, kernel: dispatch.Kernel, fill: Callable[[Array], Array]
) -> ProjectionResult:
    xp = get_namespace(x)

    def project_block(block: Array) -> ProjectionResult:
        filled = fill(cast(block, projection.weights.dtype))
        result: ProjectionResult = kernel.run(
            filled, projection.shift_scale, projection.weights, projection.bias
        )
        return result

    parts = list(map_ordered(project_block, list(iter_row_blocks(x, min_rows=64)), x))
    values = xp.concat([part.values for part in parts], axis=-2)
    if parts[0].finite is None:
        return ProjectionResult(values, None)
    return ProjectionResult(values, xp.stack([xp.all(part.finite) for part in parts]))


def _find_incomplete_rows(x: Array, is_candidate: Array) -> Array:
    """Return which rows contain NaN and no infinity. Only the candidates need be examined."""
    xp, parts = get_namespace(x), []

    def has_only_nan(block: Array) -> Array:
        block = cast(block, get_working_dtype(block))
        return xp.any(xp.isnan(block), axis=-1) & ~xp.any(xp.isinf(block), axis=-1)

    for rows in iter_row_slices(x):
        block, mask = x[..., rows, :], is_candidate[..., rows]
        if is_numpy(x):  # boolean indexing avoids a second read of the complete rows
            part = np.zeros_like(mask)
            part[mask] = has_only_nan(block[mask])
        else:
            part = has_only_nan(block)
        parts.append(part)
    return xp.concat(parts, axis=-1)
