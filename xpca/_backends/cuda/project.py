"""Center and project on the GPU, with one read and one write for up to 32 scores per row.

A thread block loads its rows into shared memory, a tile of columns at a time, with adjacent
threads on adjacent addresses. Each thread then sums one row, always in column order.
"""

import functools
import math
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupyx import jit

from xpca._backends.card import ceil_divide
from xpca._backends.contract import ProjectionResult, ShiftScale
from xpca._backends.cuda.jit import Kernel, int32, int64, registers, unrolled
from xpca._backends.cuda.layout import (
    FULL_PRECISION,
    broadcast_to_batch,
    iter_strided_blocks,
    round_up_to_variant,
    split_rows,
)
from xpca._lib.array import Array

TILE_WIDTHS = (4, 8, 16, 32)
SCORE_COUNTS = (1, 4, 12, 32)
TILE_HEIGHT = 128  # rows, and therefore threads, per block


class Variant(NamedTuple):
    tile_width: int
    score_count: int


def get_variant(m: int, k: int) -> Variant | None:
    """Return the compile-time sizes of the kernel, or None if cuBLAS computes the product."""
    if k > SCORE_COUNTS[-1]:
        return None
    return Variant(round_up_to_variant(m, TILE_WIDTHS), round_up_to_variant(k, SCORE_COUNTS))


def project(x: Array, shift_scale: ShiftScale, weights: Array, bias: Array) -> ProjectionResult:
    (n, m), k = x.shape[-2:], weights.shape[-1]
    batch_shape = np.broadcast_shapes(x.shape[:-2], weights.shape[:-2])
    x = cupy.broadcast_to(x, (*batch_shape, n, m))
    scores = cupy.empty((*batch_shape, n, k), weights.dtype)
    variant = get_variant(m, k)
    if variant is None:
        for rows in split_rows(x if m >= k else scores, scores.dtype, min_rows=TILE_HEIGHT):
            block_scores = scores[..., rows, :]
            products = shift_scale.apply(x[..., rows, :]) @ weights
            cupy.add(products, bias[..., None, :], out=block_scores)
            block_scores += block_scores - block_scores  # infinity becomes NaN
        return ProjectionResult(scores, finite=None)

    is_model_batched = weights.ndim > 2  # otherwise one model serves every batch element
    model_shape = batch_shape if is_model_batched else ()
    model = {
        "shifts": broadcast_to_batch(shift_scale.shift, model_shape, 1),
        "inverse_units": broadcast_to_batch(shift_scale.inverse_unit, model_shape, 1),
        "weights": broadcast_to_batch(weights, model_shape, 2),
        "bias": broadcast_to_batch(bias, model_shape, 1),
    }
    for rows, block in iter_strided_blocks(x, FULL_PRECISION):
        _build_kernel(scores.dtype.type, variant).launch(
            math.prod(batch_shape) * ceil_divide(rows.stop - rows.start, TILE_HEIGHT),
            TILE_HEIGHT,
            **block.kernel_arguments,
            **model,
            k=k,
            is_model_batched=is_model_batched,
            scores=scores[..., rows, :],
            scores_batch_stride=n * k,
        )
    return ProjectionResult(scores, finite=None)


@functools.cache
def _build_kernel(real: Any, variant: Variant) -> Kernel:
    tile_width, score_count = variant.tile_width, variant.score_count
    rows_per_step = TILE_HEIGHT // tile_width
    # An odd row stride puts threads that work on different rows in different memory banks.
    tile_stride = max(tile_width, score_count) | 1

    @Kernel
    def project_rows(
        x: Array,
        batch_stride: int,
        row_stride: int,
        column_stride: int,
        n: int,
        m: int,
        k: int,
        shifts: Array,
        inverse_units: Array,
        weights: Array,
        bias: Array,
        is_model_batched: int,
        scores: Array,
        scores_batch_stride: int,
    ) -> None:
        tile = jit.shared_memory(real, TILE_HEIGHT * tile_stride)
        weight_tile = jit.shared_memory(real, tile_width * score_count, 16)
        thread = int32(jit.threadIdx.x)
        blocks_per_element = (n + TILE_HEIGHT - 1) // TILE_HEIGHT
        element = int64(jit.blockIdx.x) // blocks_per_element
        row_start = int64(jit.blockIdx.x) % blocks_per_element * TILE_HEIGHT
        row_count = int32(min(n - row_start, TILE_HEIGHT))
        model = element if is_model_batched else int64(0)
        is_column_major = max(row_stride, -row_stride) < max(column_stride, -column_stride)
        lane = thread // rows_per_step if is_column_major else thread % tile_width
        row = thread % rows_per_step if is_column_major else thread // tile_width
        values = sums = registers()
        for score in unrolled(score_count):
            sums[score] = real(0)

        for column_start in range(0, m, tile_width):
            column_count = int32(min(m - column_start, tile_width))
            if lane < column_count:
                column = column_start + lane
                inverse_unit = inverse_units[model * m + column]
                scaled_shift = shifts[model * m + column] * inverse_unit
                index = element * batch_stride + (row_start + row) * row_stride
                index += column * column_stride
                for i in unrolled(tile_width):
                    values[i] = x[index] if row + i * rows_per_step < row_count else real(0)
                    index += rows_per_step * row_stride
                for i in unrolled(tile_width):
                    centered = values[i] * inverse_unit - scaled_shift
                    tile[(row + i * rows_per_step) * tile_stride + lane] = centered
            for entry in range(thread, column_count * score_count, TILE_HEIGHT):
                source = (model * m + column_start + entry // score_count) * k + entry % score_count
                weight_tile[entry] = weights[source] if entry % score_count < k else real(0)
            jit.syncthreads()
            for j in range(column_count):
                centered = tile[thread * tile_stride + j]
                for score in unrolled(score_count):
                    sums[score] += centered * weight_tile[j * score_count + score]
            jit.syncthreads()

        # Pass the scores through shared memory, so that adjacent threads write adjacent addresses.
        for score in unrolled(score_count):
            if score < k:
                tile[thread * tile_stride + score] = sums[score] + bias[model * k + score]
        jit.syncthreads()
        row_length = int32(k)
        output_offset = element * scores_batch_stride + row_start * k
        for entry in range(thread, row_count * row_length, TILE_HEIGHT):
            value = tile[entry // row_length * tile_stride + entry % row_length]
            scores[output_offset + entry] = value + (value - value)  # infinity becomes NaN

    return project_rows
