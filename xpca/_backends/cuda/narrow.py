"""Moments of matrices of up to 32 columns, in one read of the input.

A thread block processes one run of rows of one matrix, a stage of rows at a time. While loading,
each thread handles one column, so its sum and extremes are three scalars. While multiplying, it
handles one tile of the lower triangle, held in registers. The loads of the next stage are in
flight while the current stage is multiplied.
"""

import functools
import math
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy import fmax, fmin, isfinite
from cupyx import jit

from xpca._backends.card import NARROW_MAX_COLUMNS, ceil_divide
from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.cuda.context import get_card
from xpca._backends.cuda.jit import Kernel, float64, int32, int64, registers, unrolled
from xpca._backends.cuda.layout import StridedBatch, broadcast_to_batch, round_up_to_variant
from xpca._backends.cuda.reduction import (
    BASIC_FIELD_COUNT,
    MAXIMUM,
    MINIMUM,
    SHIFT,
    SUM,
    make_partial_sums,
    reduce_column_sums,
    reduce_products,
)
from xpca._lib.array import Array

WIDTHS = (2, 4, 8, 12, 16, 24, NARROW_MAX_COLUMNS)
SHORT_MAX_ROWS = 512  # matrices up to this height get one or two warps instead of a full block
BYTES_IN_FLIGHT = 64  # per thread: enough to saturate the memory bus when the GPU is full
FLOAT32_STAGE_COUNT = 16  # stages that are summed in float32 before the sum moves to float64


class Variant(NamedTuple):
    width: int
    thread_count: int


def get_variant(x: Array) -> Variant:
    """Return the compile-time sizes of the kernel for `x` (..., n, m)."""
    width = round_up_to_variant(x.shape[-1], WIDTHS)
    if x.shape[-2] > SHORT_MAX_ROWS:
        return Variant(width, thread_count=256)
    return Variant(width, thread_count=32 if width <= 16 else 64)


def accumulate(matrices: StridedBatch, shift_scale: ShiftScale | None) -> PartialSums:
    """Sum float32 or float64 `matrices`. Without `shift_scale`, the kernel estimates a shift."""
    x, batch_size = matrices.array, matrices.batch_size
    n, m = x.shape[-2:]
    variant = get_variant(x)
    stage_height = variant.thread_count // variant.width * (BYTES_IN_FLIGHT // x.itemsize)
    max_run_count = max(1, min(get_card().block_count // batch_size, n // (4 * stage_height)))
    run_length = ceil_divide(n, stage_height * max_run_count) * stage_height
    run_count = ceil_divide(n, run_length)
    column_partials = cupy.empty((batch_size, run_count, BASIC_FIELD_COUNT, m), np.float64)
    product_partials = cupy.empty((batch_size, run_count, m, m), np.float64)

    sample_step = n // stage_height | 1  # odd, so that alternating kinds of row are both sampled
    if shift_scale is None:
        sample_count, unit = min(stage_height, ceil_divide(n, sample_step)), None
        shifts = inverse_units = x  # placeholders that the kernel does not read
    else:
        sample_count, unit = 0, shift_scale.unit
        shifts = broadcast_to_batch(shift_scale.shift, x.shape[:-2], 1)
        inverse_units = broadcast_to_batch(shift_scale.inverse_unit, x.shape[:-2], 1)
    _build_kernel(x.dtype.type, variant).launch(
        batch_size * run_count,
        variant.thread_count,
        **matrices.kernel_arguments,
        run_count=run_count,
        run_length=run_length,
        sample_count=sample_count,
        sample_step=sample_step,
        shifts=shifts,
        inverse_units=inverse_units,
        column_sums=column_partials,
        products=product_partials,
    )
    if run_count == 1:
        return make_partial_sums(x, column_partials[:, 0], product_partials[:, 0], unit)
    column_sums = cupy.empty((batch_size, BASIC_FIELD_COUNT, m), np.float64)
    products = cupy.empty((batch_size, m, m), np.float64)
    reduce_column_sums(column_partials, column_sums)
    reduce_products(product_partials, products)
    return make_partial_sums(x, column_sums, products, unit)


@functools.cache
def _build_kernel(real: Any, variant: Variant) -> Kernel:
    width, thread_count = variant.width, variant.thread_count
    load_count = BYTES_IN_FLIGHT // real().itemsize
    rows_per_step = thread_count // width
    stage_height = load_count * rows_per_step
    tile_size = min(width, 4)
    tile_count = math.comb(width // tile_size + 1, 2)
    group_count = thread_count // tile_count  # a group of threads holds every tile once
    is_float32 = real is np.float32

    @Kernel
    def narrow_moments(
        x: Array,
        batch_stride: int,
        row_stride: int,
        column_stride: int,
        n: int,
        m: int,
        run_count: int,
        run_length: int,
        sample_count: int,
        sample_step: int,
        shifts: Array,
        inverse_units: Array,
        column_sums: Array,
        products: Array,
    ) -> None:
        stage = jit.shared_memory(real, stage_height * width, 16)
        scratch = jit.shared_memory(np.float64, thread_count * 4)
        thread = int32(jit.threadIdx.x)
        run_index = int64(jit.blockIdx.x)
        element = run_index // run_count
        row_start = run_index % run_count * run_length
        row_stop = min(row_start + run_length, n)

        # Adjacent threads read adjacent addresses, in either memory order.
        is_column_major = max(row_stride, -row_stride) < max(column_stride, -column_stride)
        column = thread // rows_per_step if is_column_major else thread % width
        row = thread % rows_per_step if is_column_major else thread // width
        is_loader = thread < rows_per_step * width and column < m
        column_offset = element * batch_stride + column * column_stride
        shift = real(0)
        inverse_unit = real(1)
        if sample_count:
            total = float64(0)
            if is_loader:
                for sample in range(row, sample_count, rows_per_step):
                    total += x[column_offset + sample * sample_step * row_stride]
                scratch[column * rows_per_step + row] = total
            jit.syncthreads()
            if is_loader:
                total = 0
                for other in range(rows_per_step):
                    total += scratch[column * rows_per_step + other]
                shift = real(total / sample_count)
                shift = shift if isfinite(shift) else real(0)
        elif is_loader:
            shift = shifts[element * m + column]
            inverse_unit = inverse_units[element * m + column]
        scaled_shift = shift * inverse_unit

        group = thread // tile_count
        tile_row = 0
        tile_column = thread % tile_count
        while tile_column > tile_row:  # index in the lower triangle to (row, column)
            tile_row += 1
            tile_column -= tile_row
        values = left = right = tile = tile_totals = registers()
        for i in unrolled(load_count):
            values[i] = real(0)
        for i in unrolled(tile_size):
            for j in unrolled(tile_size):
                tile[i, j] = real(0)
                tile_totals[i, j] = float64(0)
        column_sum = float64(0)
        minimum = real(np.inf)
        maximum = real(-np.inf)
        staged_rows = 0
        stage_count = 0

        for stage_start in range(row_start, row_stop + stage_height, stage_height):
            incoming_rows = int32(min(row_stop - stage_start, stage_height))
            remaining_rows = incoming_rows - row if is_loader else 0
            offset = column_offset + (stage_start + row) * row_stride
            for i in unrolled(load_count):
                if i * rows_per_step < remaining_rows:
                    values[i] = x[offset]
                offset += rows_per_step * row_stride
            if group < group_count:
                for staged_row in range(group, staged_rows, group_count):
                    for i in unrolled(tile_size):
                        left[i] = stage[staged_row * width + tile_row * tile_size + i]
                        right[i] = stage[staged_row * width + tile_column * tile_size + i]
                    for i in unrolled(tile_size):
                        for j in unrolled(tile_size):
                            tile[i, j] += left[i] * right[j]
            stage_count += 1  # noqa: SIM113  (kernels have no enumerate)
            if is_float32:  # noqa: SIM102  (evaluated at compile time)
                if stage_count % FLOAT32_STAGE_COUNT == 0:
                    for i in unrolled(tile_size):
                        for j in unrolled(tile_size):
                            tile_totals[i, j] += tile[i, j]
                            tile[i, j] = 0
            jit.syncthreads()
            stage_sum = real(0)
            for i in unrolled(load_count):
                if i * rows_per_step < remaining_rows:
                    minimum = fmin(minimum, values[i])
                    maximum = fmax(maximum, values[i])
                    centered = values[i] * inverse_unit - scaled_shift
                    stage[(row + i * rows_per_step) * width + column] = centered
                    stage_sum += centered
            column_sum += stage_sum
            staged_rows = incoming_rows
            jit.syncthreads()

        # Add the tiles of all groups, one tile row at a time.
        for i in unrolled(tile_size):
            for j in unrolled(tile_size):
                scratch[thread * tile_size + j] = tile_totals[i, j] + tile[i, j]
            jit.syncthreads()
            for entry in range(thread, tile_count * tile_size, thread_count):
                p = 0
                q = entry // tile_size
                while q > p:
                    p += 1
                    q -= p
                p = p * tile_size + i
                q = q * tile_size + entry % tile_size
                if q <= p and p < m:
                    total = 0
                    for other in range(group_count):
                        total += scratch[other * tile_count * tile_size + entry]
                    products[(run_index * m + p) * m + q] = total
                    products[(run_index * m + q) * m + p] = total
            jit.syncthreads()

        if is_loader:
            scratch[column * rows_per_step + row] = column_sum
            scratch[thread_count + column * rows_per_step + row] = minimum
            scratch[2 * thread_count + column * rows_per_step + row] = maximum
        jit.syncthreads()
        if is_loader and row == 0:
            for other in range(column * rows_per_step + 1, (column + 1) * rows_per_step):
                column_sum += scratch[other]
                minimum = fmin(minimum, real(scratch[thread_count + other]))
                maximum = fmax(maximum, real(scratch[2 * thread_count + other]))
            output_offset = run_index * BASIC_FIELD_COUNT * m + column
            column_sums[output_offset + SUM * m] = column_sum
            column_sums[output_offset + MINIMUM * m] = minimum
            column_sums[output_offset + MAXIMUM * m] = maximum
            column_sums[output_offset + SHIFT * m] = shift

    return narrow_moments
