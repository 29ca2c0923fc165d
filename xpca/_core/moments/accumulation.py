"""Compute moments in one pass over the rows, with a retry if the sums are ill-conditioned."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from xpca._backends import dispatch
from xpca._backends.contract import PartialSums, ShiftScale, WeightedSums, Weights
from xpca._backends.cpu.elementwise import map_elementwise
from xpca._core.columns import Columns
from xpca._core.dense import DenseMatrix
from xpca._core.moments.column_statistics import (
    ColumnStatistics,
    compute_unit,
    mark_observed_columns,
)
from xpca._core.moments.moments import Moments
from xpca._core.moments.pairwise import compute_pairwise_moments
from xpca._lib.array import (
    Array,
    all_true,
    cast,
    get_diagonal,
    get_namespace,
    is_known_true,
    outer_and,
    safe_divide,
    to_host,
)
from xpca._lib.memory import get_memory_limit
from xpca._lib.tracing import detach, is_traced, is_tracer, is_tracked

MAX_COLUMNS = 2**14  # an m x m float64 matrix of this order takes 2 GiB
# Peak number of m x m float64 matrices that a fit holds, without and with pairwise moments.
MATRIX_COUNT = 6
PAIRWISE_MATRIX_COUNT = 20
# Less than the interpreter itself uses. The first query of the memory limit imports psutil.
ALWAYS_AVAILABLE_BYTES = 2**24
# After an overflow, one pass finds the mean and a second pass centers on it.
MAX_RETRIES = 2
MIN_CONDITIONAL_ROWS = 2**13  # from here, skipping a traced pass justifies compiling a branch

# One pass over the rows. With None, the kernel estimates the shift itself.
type AccumulateFunction = Callable[[ShiftScale | None], PartialSums | WeightedSums]

_NO_WEIGHTS = Weights()


class _PassResult(NamedTuple):
    sums: PartialSums
    column_weight: int | Array  # total weight of the values in each column's sums
    weighted: WeightedSums | None  # None if the row count was known in advance


def fits_in_memory(order: float, matrix_count: int = MATRIX_COUNT) -> bool:
    """Return whether `matrix_count` square float64 matrices of size `order` can be allocated."""
    byte_count = matrix_count * 8 * order * order
    if byte_count <= ALWAYS_AVAILABLE_BYTES:
        return True
    return order <= MAX_COLUMNS and byte_count <= get_memory_limit()


def check_matrix_order(
    order: int, matrix_count: int = MATRIX_COUNT, axis_name: str = "columns"
) -> None:
    """Raise `ValueError`, before any allocation, if the square matrices would be too large."""
    if fits_in_memory(order, matrix_count):
        return
    limit = f"the limit is {MAX_COLUMNS:,} {axis_name}"
    if order <= MAX_COLUMNS:
        limit = f"this process may use {get_memory_limit() / 2**30:,.1f} GiB"
    raise ValueError(
        f"The data has {order:,} {axis_name}, whose cross-products require about "
        f"{matrix_count * 8 * order * order / 2**30:,.1f} GiB, and {limit}. With method='auto' and "
        "an integer n_components, fit avoids them for an array, a list of chunks, files or Dask, "
        "unless missing='pairwise'. Otherwise select fewer variables with columns=."
    )


def compute_moments(
    accumulate: AccumulateFunction,
    row_count: int | None,
    weights: Weights = _NO_WEIGHTS,
    matrix: DenseMatrix | None = None,
) -> Moments:
    """Compute the moments of the rows that `accumulate` sums.

    A non-finite value makes the statistics of its column NaN.

    Parameters
    ----------
    accumulate : callable
        Makes one pass over the rows. It must return `WeightedSums` if `row_count` is None.
    row_count : int or None
        The number of rows, or None if weights or missing values can change their total weight.
    weights : Weights
        The weights and NaN policy that `accumulate` applies.
    matrix : DenseMatrix, optional
        The rows, for the further passes that missing values can require.
    """
    result = _accumulate_with_retry(partial(_run_pass, accumulate, row_count, weights))
    if result.weighted is None:
        return _center_sums(result.sums, result.column_weight, int(result.column_weight))
    moments = _center_weighted_sums(result.sums, result.weighted, weights, matrix)
    row_counts = result.weighted.row_count
    drops_rows = weights.nan_policy == "drop" and not is_traced(row_counts)
    if drops_rows and matrix and not all_true(row_counts > 0):
        return _ignore_empty_columns(moments, matrix)
    return moments


def find_empty_columns(matrix: DenseMatrix) -> Array:
    """Return which columns (..., m) have no observed value in a row with weight. Takes a pass."""
    observed_values = matrix._replace(weights=matrix.weights._replace(nan_policy="omit"))
    return observed_values.accumulate(dispatch.COLUMN_SUMS, None).column_weight <= 0


def _run_pass(
    accumulate: AccumulateFunction,
    row_count: int | None,
    weights: Weights,
    shift_scale: ShiftScale | None,
) -> _PassResult:
    result = accumulate(shift_scale)
    if isinstance(result, PartialSums):
        assert row_count is not None
        return _PassResult(result, row_count, None)
    if row_count is not None:
        return _PassResult(result.sums, row_count, None)
    if weights.nan_policy == "omit":
        return _PassResult(result.sums, result.column_weight, result)
    return _PassResult(result.sums, _broadcast_total_weight(result), result)


def _ignore_empty_columns(moments: Moments, matrix: DenseMatrix) -> Moments:
    """Recompute `moments`, which dropped every row, ignoring columns with no observed value."""
    is_observed = ~find_empty_columns(matrix)
    if not all_true(is_observed):
        matrix = matrix.mask_incomplete_rows(ignored_columns=~is_observed)
        kernels = dispatch.COLUMN_SUMS if moments._scatter is None else dispatch.ACCUMULATE_WEIGHTED
        accumulate = partial(matrix.accumulate, kernels)
        result = _accumulate_with_retry(partial(_run_pass, accumulate, None, matrix.weights))
        assert result.weighted is not None
        # The remaining rows are complete except in the empty columns, whose sums are zero.
        weights = matrix.weights._replace(nan_policy="drop")
        moments = _center_weighted_sums(result.sums, result.weighted, weights, matrix)
    return replace(moments, _statistics=mark_observed_columns(moments._statistics, is_observed))


def _broadcast_total_weight(weighted: WeightedSums) -> Array:
    xp = get_namespace(weighted.column_weight)
    return weighted.total_weight[..., None] + xp.zeros_like(weighted.column_weight)


def _accumulate_with_retry(run_pass: Callable[[ShiftScale | None], _PassResult]) -> _PassResult:
    """Repeat the pass with a better shift and unit until every column is well-conditioned."""
    result = run_pass(None)
    is_accurate = _is_well_conditioned(result)
    if is_known_true(is_accurate):
        return result

    xp, traced = get_namespace(is_accurate), is_traced(is_accurate)
    if traced:
        result = _retry_once(run_pass, result, is_accurate)
        is_accurate = _is_well_conditioned(result)
    sums = result.sums
    is_empty = sums.minimum > sums.maximum
    has_finite_range = xp.isfinite(sums.minimum) & xp.isfinite(sums.maximum)
    is_invalid = xp.isnan(sums.squares) | ~(is_empty | has_finite_range)
    is_constant = (sums.minimum >= sums.maximum) & ~is_invalid
    if traced:
        is_invalid = is_invalid | ~(is_accurate | is_constant)
    else:
        for _ in range(MAX_RETRIES):
            is_final = is_accurate | is_invalid | is_constant
            if all_true(is_final):
                break
            result = run_pass(_improve_shift_scale(result, is_final))
            is_accurate = _is_well_conditioned(result)

    # The rounding error in the shift of a constant column must not count as variance.
    sums, varies = result.sums, ~(is_constant | is_invalid)
    shift = xp.where(is_constant & ~is_empty, detach(sums.minimum), sums.shift_scale.shift)
    product_mask = outer_and(varies) if sums.has_products else varies
    sums = sums._replace(
        shift_scale=sums.shift_scale._replace(shift=shift),
        sum=xp.where(is_invalid, xp.nan, _mask_values(sums.sum, varies)),
        cross_products=_mask_values(sums.cross_products, product_mask),
    )
    return result._replace(sums=sums)


def _retry_once(
    run_pass: Callable[[ShiftScale | None], _PassResult], first: _PassResult, is_accurate: Array
) -> _PassResult:
    """Make the second pass of a trace. JAX can skip it at run time if the first was accurate."""
    xp, row_count = get_namespace(is_accurate), first.column_weight
    shift_scale = _improve_shift_scale(first, xp.zeros_like(is_accurate))
    is_long = isinstance(row_count, int) and row_count >= MIN_CONDITIONAL_ROWS
    if not (is_long and is_tracer(is_accurate)):
        return run_pass(shift_scale)
    from xpca._backends.frameworks.jax_rules import select_sums  # imports JAX

    sums = select_sums(
        xp.all(is_accurate), first.sums, shift_scale, lambda selected: run_pass(selected).sums
    )
    return first._replace(sums=sums)


def _mask_values(values: Array, mask: Array) -> Array:
    """Set `values` to zero outside `mask`, preserving their gradient.

    A column that is constant in this chunk may vary in another one.
    """
    xp, zeros = get_namespace(values), 0.0
    if is_tracked(values):
        zeros = xp.where(xp.isfinite(values), values - detach(values), 0.0)
    return xp.where(mask, values, zeros)


def _is_well_conditioned(result: _PassResult) -> Array:
    """Return which columns have no overflow, no underflow and a shift near their mean.

    The largest accepted distance, two standard deviations, loses fewer than three bits.
    """
    sums, weight = result.sums, result.column_weight
    limits = get_namespace(sums.minimum).finfo(sums.minimum.dtype)
    eps, squares = float(limits.eps), sums.squares
    lower_bound = weight * float(limits.smallest_normal) / eps
    upper_bound = float(limits.max) * eps
    is_centered = sums.sum * (sums.sum / (0.8 * weight)) <= squares
    return (squares > lower_bound) & (squares < upper_bound) & is_centered


def _improve_shift_scale(result: _PassResult, is_final: Array) -> ShiftScale:
    """Move the shift to the mean and the unit to the range, except where `is_final`."""
    sums = result.sums
    xp, dtype, wide_dtype = get_namespace(sums.minimum), sums.minimum.dtype, sums.sum.dtype
    shift, unit = sums.shift_scale.shift, sums.shift_scale.unit
    if unit is None:
        unit = xp.ones_like(shift)
    mean_in_units = cast(shift / unit, wide_dtype) + sums.sum / result.column_weight
    mean = cast(mean_in_units * cast(unit, wide_dtype), dtype)
    # Overflow or cancellation can put the computed mean outside the range.
    is_in_range = (mean >= sums.minimum) & (mean <= sums.maximum)
    mean = detach(xp.where(is_in_range, mean, sums.minimum / 2 + sums.maximum / 2))
    range_unit = compute_unit(sums.minimum, sums.maximum, dtype)
    return ShiftScale(xp.where(is_final, shift, mean), xp.where(is_final, unit, range_unit))


def _center_weighted_sums(
    sums: PartialSums, weighted: WeightedSums, weights: Weights, matrix: DenseMatrix | None
) -> Moments:
    """Undo the normalization of the weights, and add pairwise moments if values are missing."""
    xp, column_weight = get_namespace(sums.sum), weighted.column_weight
    total_weight, traced = _broadcast_total_weight(weighted), is_traced(column_weight)
    row_count = (
        matrix.x.shape[-2] if traced and matrix else int(to_host(xp.max(weighted.row_count)))
    )
    tolerance = 0.0 if weights.values is None else 8 * float(xp.finfo(sums.minimum.dtype).eps)
    is_complete = weights.nan_policy != "omit" or (
        not traced and all_true(column_weight >= total_weight * (1 - tolerance))
    )
    scale = 1 / weights.factor
    products = sums.cross_products if is_complete else sums.squares
    rescaled = sums._replace(sum=sums.sum * scale, cross_products=products * scale)
    if is_complete:
        return _center_sums(rescaled, total_weight * scale, row_count)

    statistics = _center_sums(rescaled, column_weight * scale, row_count)._statistics
    statistics = statistics._replace(n=total_weight * scale, column_weight=statistics.n)
    pairs = None
    if matrix and sums.has_products:
        pairs = compute_pairwise_moments(matrix, sums, statistics)
    return Moments(statistics, None, Columns(column_weight.shape[-1]), _pairs=pairs)


def _subtract_product(values: Array, left: Array, right: Array) -> Array:
    values -= left * right
    return values


def _center_sums(sums: PartialSums, weight: int | Array, row_count: int) -> Moments:
    """Convert sums about the shift to sums about the mean."""
    wide_dtype, unit, offset = sums.sum.dtype, sums.shift_scale.unit, safe_divide(sums.sum, weight)
    if sums.has_products:
        correction = safe_divide(sums.sum, weight**0.5)
        scatter = map_elementwise(
            _subtract_product,
            sums.cross_products,
            correction[..., :, None],
            correction[..., None, :],
        )
        squares = get_diagonal(scatter)
    else:
        scatter, squares = None, sums.cross_products - sums.sum * offset
    statistics = ColumnStatistics(
        n=weight,
        row_count=row_count,
        shift=cast(sums.shift_scale.shift, wide_dtype),
        offset=offset,
        unit=None if unit is None else cast(unit, wide_dtype),
        squares=squares,
        minimum=sums.minimum,
        maximum=sums.maximum,
    )
    return Moments(statistics, scatter, Columns(offset.shape[-1]))
