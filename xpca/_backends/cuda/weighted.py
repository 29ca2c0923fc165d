"""Column sums and moments of matrices with weights or missing values, on the GPU."""

import math
from collections.abc import Callable
from functools import partial, reduce

import cupy
import numpy as np

from xpca._backends import dispatch
from xpca._backends.card import NARROW_MAX_COLUMNS, ceil_divide
from xpca._backends.contract import ShiftScale, WeightedSums, Weights
from xpca._backends.cuda import wide
from xpca._backends.cuda.layout import ANY_PRECISION, StridedBatch, iter_strided_blocks, split_rows
from xpca._backends.cuda.reduction import (
    FIELD_COUNT,
    SQUARES,
    WEIGHT,
    make_partial_sums,
    reduce_column_sums,
)
from xpca._backends.cuda.runs import KernelParameters, choose_run_length, standardize_runs
from xpca._backends.portable.weighted import estimate_weighted_shift, mask_incomplete_rows
from xpca._lib.array import Array, get_working_dtype

type BlockKernel = Callable[[StridedBatch, KernelParameters], wide.Totals]


def compute_column_sums(x: Array, shift_scale: ShiftScale | None, weights: Weights) -> WeightedSums:
    return _accumulate(x, shift_scale, weights, _sum_columns)


def accumulate_weighted(
    x: Array, shift_scale: ShiftScale | None, weights: Weights, *, is_split: bool = False
) -> WeightedSums:
    if x.shape[-1] > NARROW_MAX_COLUMNS:
        return _accumulate(x, shift_scale, weights, partial(wide.accumulate, is_split=is_split))
    shift_scale = shift_scale or estimate_weighted_shift(x, weights)
    blocks = (
        _accumulate(x[..., rows, :], shift_scale, weights.select_rows(rows), _accumulate_narrow)
        for rows in split_rows(x, get_working_dtype(x), min_rows=x.shape[-1])
    )
    return reduce(WeightedSums.merge, blocks)


accumulate_weighted_split = partial(accumulate_weighted, is_split=True)


def _accumulate(
    x: Array, shift_scale: ShiftScale | None, weights: Weights, kernel: BlockKernel
) -> WeightedSums:
    batch_shape, (n, m) = x.shape[:-2], x.shape[-2:]
    weights = mask_incomplete_rows(x, weights)
    shift_scale = shift_scale or estimate_weighted_shift(x, weights)
    parameters = KernelParameters.build(shift_scale, batch_shape)
    parameters = parameters._replace(omit_nan=weights.nan_policy == "omit")
    if weights.values is None:
        total_weight = row_count = cupy.full(batch_shape, float(n))
    else:
        row_weights = cupy.broadcast_to(weights.values * weights.factor, (*batch_shape, n))
        total_weight = row_weights.sum(axis=-1)
        row_count = (row_weights > 0).sum(axis=-1).astype(np.float64)
        parameters = parameters._replace(weights=row_weights.reshape(math.prod(batch_shape), n))

    sums, column_weight = None, 0.0
    for rows, block in iter_strided_blocks(x, ANY_PRECISION, min_rows=m):
        totals = kernel(block, parameters.select(slice(None), rows))
        block_sums = make_partial_sums(
            x, totals.column_sums, totals.cross_products, shift_scale.unit
        )
        sums = block_sums if sums is None else sums.merge(block_sums)
        column_weight = column_weight + totals.column_sums[:, WEIGHT].reshape(*batch_shape, m)
    assert sums is not None
    return WeightedSums(
        sums=sums, column_weight=column_weight, total_weight=total_weight, row_count=row_count
    )


def _sum_columns(
    matrices: StridedBatch, parameters: KernelParameters, out: Array | None = None
) -> wide.Totals:
    """Return the column sums, with the sums of squares in place of the cross-products."""
    n, m = matrices.array.shape[-2:]
    run_length = choose_run_length(matrices)
    run_count = ceil_divide(n, run_length)
    partials = cupy.empty((matrices.batch_size, run_count, FIELD_COUNT, m), np.float64)
    column_sums = cupy.empty((matrices.batch_size, FIELD_COUNT, m), np.float64)
    standardize_runs(matrices, parameters, run_length, column_sums=partials, out=out)
    reduce_column_sums(partials, column_sums)
    return wide.Totals(column_sums, cross_products=column_sums[:, SQUARES])


def _accumulate_narrow(matrices: StridedBatch, parameters: KernelParameters) -> wide.Totals:
    """Write the weighted rows to a buffer, and multiply them with the unweighted kernel."""
    n, m = matrices.array.shape[-2:]
    z = cupy.empty((matrices.batch_size, n, m), parameters.table.dtype)
    totals = _sum_columns(matrices, parameters, out=z)
    return totals._replace(cross_products=dispatch.compute_cross_products(z, "auto"))
