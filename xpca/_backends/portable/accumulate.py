"""Sums, cross-products and extremes of the rows of a matrix, computed in blocks."""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import add

import numpy as np

from xpca._backends.contract import PartialSums, ShiftScale
from xpca._lib.array import (
    Array,
    cast,
    get_namespace,
    get_widest_float,
    get_working_dtype,
    is_known_true,
    is_numpy,
    is_sharded,
)
from xpca._lib.chunking import iter_row_blocks
from xpca._lib.tracing import detach

SAMPLE_ROW_COUNT = 128  # minimum number of rows that the shift is estimated from
FLOAT32_RUN_LENGTH = 1024  # maximum number of rows in one float32 sum, to bound rounding error
SMALL_MATRIX_SIZE = 2**13  # elements; a copy of this size stays in the cache


def accumulate(x: Array, shift_scale: ShiftScale | None) -> PartialSums:
    n, m = x.shape[-2:]
    is_small = x.ndim == 2 and is_numpy(x) and n * m <= SMALL_MATRIX_SIZE
    if is_small and n > m:
        x = np.asfortranarray(x)  # NumPy is slow along a short axis.
    # Blocking would cost as much as the arithmetic.
    if x.ndim == 2 and n <= (FLOAT32_RUN_LENGTH if is_small else SAMPLE_ROW_COUNT):
        if shift_scale is None:
            total = get_namespace(x).sum(cast(x, get_working_dtype(x)), axis=-2)
            shift_scale = make_finite_shift(total / n)
        return _accumulate_block(x, shift_scale)
    blocks = iter_row_blocks(x, min_rows=m, row_multiple=max(FLOAT32_RUN_LENGTH, m))
    return accumulate_blocks(_accumulate_block, blocks, x, shift_scale)


def accumulate_blocks(
    kernel: Callable[[Array, ShiftScale], PartialSums],
    blocks: Iterable[Array],
    x: Array,
    shift_scale: ShiftScale | None,
) -> PartialSums:
    """Apply `kernel` to the row `blocks` of `x` with a common shift, and merge the results."""
    if shift_scale is None:
        shift_scale = estimate_shift(x)
    return _merge_all(kernel(block, shift_scale) for block in blocks)


def get_sample_rows(x: Array) -> slice:
    """Return evenly spaced rows, since the first rows of a dataset may be atypical."""
    if is_sharded(x):  # A strided slice would move rows between devices.
        return slice(None)
    # An odd step samples both kinds of row in data that alternates between two.
    return slice(None, None, x.shape[-2] // SAMPLE_ROW_COUNT | 1)


def estimate_shift(x: Array) -> ShiftScale:
    """Return a shift near the column means of `x` (..., n, m), from a sample of its rows."""
    xp, dtype = get_namespace(x), get_working_dtype(x)
    sample = x[..., get_sample_rows(x), :]
    if x.dtype == dtype and is_numpy(x):
        total = xp.sum(sample, axis=-2)
    else:
        blocks = iter_row_blocks(sample)
        total = reduce(add, (xp.sum(cast(block, dtype), axis=-2) for block in blocks))
    return make_finite_shift(total / sample.shape[-2])


def make_finite_shift(mean: Array) -> ShiftScale:
    """Return `mean` as a shift, without its gradient and with zero where it is not finite."""
    xp, mean = get_namespace(mean), detach(mean)
    is_finite = xp.isfinite(mean)
    return ShiftScale(mean if is_known_true(is_finite) else xp.where(is_finite, mean, 0.0))


def _accumulate_block(block: Array, shift_scale: ShiftScale) -> PartialSums:
    xp, sum_dtype = get_namespace(block), get_widest_float(block)
    n, m = block.shape[-2:]
    block = cast(block, shift_scale.shift.dtype)
    z = shift_scale.apply(block)
    run_length = max(FLOAT32_RUN_LENGTH, m)
    if n <= run_length or z.dtype != xp.float32:
        total, products = cast(xp.sum(z, axis=-2), sum_dtype), cast(z.mT @ z, sum_dtype)
    else:
        runs = xp.reshape(z, (*block.shape[:-2], n // run_length, run_length, m))
        total = xp.sum(xp.sum(runs, axis=-2), axis=-2, dtype=sum_dtype)
        products = xp.sum(runs.mT @ runs, axis=-3, dtype=sum_dtype)
    return PartialSums(
        shift_scale=shift_scale,
        sum=total,
        cross_products=products,
        minimum=xp.min(block, axis=-2),
        maximum=xp.max(block, axis=-2),
    )


def _merge_all(parts: Iterable[PartialSums]) -> PartialSums:
    """Merge float64 sums sequentially, and float32 sums pairwise to limit rounding error."""
    pending: list[PartialSums] = []
    block_counts: list[int] = []
    for sums in parts:
        block_count, is_sequential = 1, sums.sum.dtype != get_namespace(sums.sum).float32
        while pending and (is_sequential or block_counts[-1] == block_count):
            sums = pending.pop().merge(sums)
            block_count += block_counts.pop()
        pending.append(sums)
        block_counts.append(block_count)
    total = pending.pop()
    while pending:
        total = pending.pop().merge(total)
    return total
