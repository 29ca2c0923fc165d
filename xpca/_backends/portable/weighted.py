"""Sums over rows that have weights or missing values, computed in blocks."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

from xpca._backends import dispatch
from xpca._backends.contract import PairSums, PartialSums, ShiftScale, WeightedSums, Weights
from xpca._backends.portable.accumulate import accumulate_blocks, get_sample_rows, make_finite_shift
from xpca._lib.array import (
    Array,
    cast,
    get_namespace,
    get_widest_float,
    get_working_dtype,
    is_sharded,
    safe_divide,
    safe_sqrt,
)
from xpca._lib.chunking import iter_row_blocks, iter_row_slices


class _WeightedBlock(NamedTuple):
    values: Array  # (..., row_count, m), in the working dtype
    weights: Array  # (..., row_count, 1), in the widest float
    is_used: Array  # (..., row_count, m), False for omitted NaN and in rows of weight zero


def accumulate_weighted(
    x: Array,
    shift_scale: ShiftScale | None,
    weights: Weights,
    backend: dispatch.Backend = "portable",
) -> WeightedSums:
    """Accumulate `x`. The unweighted kernel that `backend` selects computes the cross-products."""

    if is_sharded(x):  # The portable kernel would slice the rows across devices.
        backend = "auto"

    def compute_products(z: Array) -> Array:
        xp, kernel = get_namespace(z), dispatch.select_kernel(dispatch.ACCUMULATE, z, backend)
        return kernel.run(z, ShiftScale(xp.zeros_like(z[..., 0, :]))).cross_products

    return _sum_blocks(x, shift_scale, weights, compute_products, min_rows=x.shape[-1])


accumulate_weighted_with_dispatch = partial(accumulate_weighted, backend="auto")


def compute_column_sums(x: Array, shift_scale: ShiftScale | None, weights: Weights) -> WeightedSums:
    xp, sum_dtype = get_namespace(x), get_widest_float(x)

    def sum_squares(z: Array) -> Array:
        return xp.sum(z * z, axis=-2, dtype=sum_dtype)

    def sum_unweighted_block(block: Array, shift_scale: ShiftScale) -> PartialSums:
        z, values = shift_scale.apply(block), cast(block, shift_scale.shift.dtype)
        return PartialSums(
            shift_scale=shift_scale,
            sum=xp.sum(z, axis=-2, dtype=sum_dtype),
            cross_products=sum_squares(z),
            minimum=xp.min(values, axis=-2),
            maximum=xp.max(values, axis=-2),
        )

    if weights.values is not None or weights.nan_policy != "propagate":
        return _sum_blocks(x, shift_scale, weights, sum_squares, min_rows=1)
    blocks = iter_row_blocks(x, copied_fraction=4)
    sums = accumulate_blocks(sum_unweighted_block, blocks, x, shift_scale)
    n = xp.full_like(sums.sum, x.shape[-2])
    return WeightedSums(sums=sums, column_weight=n, total_weight=n[..., 0], row_count=n[..., 0])


def compute_pair_sums(x: Array, shift_scale: ShiftScale, weights: Weights) -> PairSums:
    xp, sum_dtype = get_namespace(x), get_widest_float(x)

    def sum_block(block: _WeightedBlock) -> PairSums:
        z = cast(xp.where(block.is_used, shift_scale.apply(block.values), 0.0), sum_dtype)
        indicator = cast(block.is_used, sum_dtype)
        weighted = indicator * block.weights
        return PairSums(
            weight=indicator.mT @ weighted, sum=z.mT @ weighted, squares=(z * z).mT @ weighted
        )

    return reduce(PairSums.merge, map(sum_block, _iter_blocks(x, weights, x.shape[-1])))


def estimate_weighted_shift(x: Array, weights: Weights) -> ShiftScale:
    """Return a shift near the weighted column means, from the finite values in a row sample."""
    xp, dtype, rows = get_namespace(x), get_working_dtype(x), get_sample_rows(x)
    total = total_weight = 0.0
    for block in _iter_blocks(x[..., rows, :], weights.select_rows(rows), 1):
        is_valid = block.is_used & xp.isfinite(block.values)
        value_weights = xp.where(is_valid, cast(block.weights, dtype), 0.0)
        values = xp.where(value_weights > 0, block.values, 0.0)
        total = total + xp.sum(values * value_weights, axis=-2)
        total_weight = total_weight + xp.sum(value_weights, axis=-2)
    return make_finite_shift(safe_divide(total, total_weight))


def mask_incomplete_rows(
    x: Array, weights: Weights, ignored_columns: Array | None = None
) -> Weights:
    """Express ``nan_policy="drop"`` as zero weights, for kernels that see only some columns.

    NaN does not drop a row in the columns that the mask `ignored_columns` (..., m) selects.
    """
    if weights.nan_policy != "drop":
        return weights
    xp, dtype = get_namespace(x), get_working_dtype(x)
    has_nan = []
    for block in iter_row_blocks(x):
        is_nan = xp.isnan(cast(block, dtype))
        if ignored_columns is not None:
            is_nan = is_nan & ~ignored_columns[..., None, :]
        has_nan.append(xp.any(is_nan, axis=-1))
    indicator = cast(~xp.concat(has_nan, axis=-1), get_widest_float(x))
    values = indicator if weights.values is None else indicator * weights.values
    return weights._replace(values=values, nan_policy="omit")


def _iter_blocks(x: Array, weights: Weights, min_rows: int) -> Iterator[_WeightedBlock]:
    xp, sum_dtype = get_namespace(x), get_widest_float(x)
    for rows in iter_row_slices(x, min_rows, copied_fraction=4):
        values = cast(x[..., rows, :], get_working_dtype(x))
        row_weights = xp.ones_like(values[..., :1], dtype=sum_dtype)
        if weights.values is not None:
            row_weights = row_weights * (weights.values[..., rows, None] * weights.factor)
        if weights.nan_policy == "drop":
            row_weights = xp.where(
                xp.any(xp.isnan(values), axis=-1, keepdims=True), 0.0, row_weights
            )
        is_used = xp.broadcast_to(row_weights > 0, values.shape)
        if weights.nan_policy == "omit":
            is_used = is_used & ~xp.isnan(values)
        yield _WeightedBlock(values, row_weights, is_used)


def _sum_blocks(
    x: Array,
    shift_scale: ShiftScale | None,
    weights: Weights,
    compute_products: Callable[[Array], Array],
    min_rows: int,
) -> WeightedSums:
    xp, sum_dtype = get_namespace(x), get_widest_float(x)
    shift_scale = shift_scale or estimate_weighted_shift(x, weights)

    def sum_block(block: _WeightedBlock) -> WeightedSums:
        values, is_used = block.values, block.is_used
        sqrt_weights = cast(safe_sqrt(block.weights), values.dtype)
        # The inner `where` keeps NaN out of the gradient.
        z = xp.where(is_used, shift_scale.apply(xp.where(is_used, values, 0.0)), 0.0) * sqrt_weights
        sums = PartialSums(
            shift_scale=shift_scale,
            sum=xp.sum(z * sqrt_weights, axis=-2, dtype=sum_dtype),
            cross_products=compute_products(z),
            minimum=xp.min(xp.where(is_used, values, xp.inf), axis=-2),
            maximum=xp.max(xp.where(is_used, values, -xp.inf), axis=-2),
        )
        return WeightedSums(
            sums=sums,
            column_weight=xp.sum(xp.where(is_used, block.weights, 0.0), axis=-2),
            total_weight=xp.sum(block.weights, axis=(-2, -1)),
            row_count=xp.sum(cast(block.weights > 0, sum_dtype), axis=(-2, -1)),
        )

    return reduce(WeightedSums.merge, map(sum_block, _iter_blocks(x, weights, min_rows)))
