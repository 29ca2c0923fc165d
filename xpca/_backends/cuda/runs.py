"""Standardize and weight runs of rows, producing column sums, a buffer for cuBLAS, or both.

A thread block processes a tile of columns in one run of rows, and each thread handles one column.

For tensor cores, the buffer holds each value z as two adjacent float16 numbers, with
``z = (high + low) * quantum``. Tensor cores multiply float16 exactly but truncate their float32
sums, which biases long sums. Here `high` is an integer, and the quantum of each column and run is
chosen so that ``sum(high**2) < 2**24``. By the Cauchy-Schwarz inequality, every partial sum of
``high.T @ high`` is then an integer that float32 holds exactly, under any rounding rule. The terms
with `low` are about 100 times smaller, and so is their truncation error.

The quantum is estimated from the first rows of the run and verified against the whole run. A
block whose estimate was wrong, as with outliers, processes its tile again with the exact norm.
"""

import functools
import math
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy import fmax, fmin, isnan, rint, sqrt
from cupyx import jit

from xpca._backends.card import ceil_divide
from xpca._backends.contract import ShiftScale, Standardizer
from xpca._backends.cuda.context import get_card
from xpca._backends.cuda.jit import (
    Kernel,
    decode_bfloat16,
    decode_float16,
    encode_float16,
    float64,
    int32,
    int64,
    registers,
    uint32,
    unrolled,
)
from xpca._backends.cuda.layout import StridedBatch
from xpca._backends.cuda.reduction import (
    FIELD_COUNT,
    MAXIMUM,
    MINIMUM,
    QUANTUM,
    SHIFT,
    SQUARES,
    SUM,
    WEIGHT,
)
from xpca._lib.array import Array

THREAD_COUNT = 256
TILE_WIDTH = 32  # columns per block; a matrix of up to twice this width is a single tile
LOAD_COUNT = 8  # loads in flight per thread

SPLIT_DTYPE = np.dtype(np.uint32)  # two float16 values: high, then low
SAMPLE_ROW_COUNT = 256
# Norms of ``z / quantum`` over a run. Rounding to integers adds at most sqrt(8192) / 2 = 46, which
# keeps MAX_NORM under 2**12. Below MIN_NORM, the two halves would hold too few bits.
TARGET_NORM, MIN_NORM, MAX_NORM = 2900.0, 1900.0, 4000.0
SAMPLE_PASS, ESTIMATED_PASS, EXACT_PASS = range(3)

# Rows of `KernelParameters.table`.
_SHIFT, _INVERSE_UNIT, _OFFSET, _GAIN = range(4)
_PARAMETER_COUNT = 4


class KernelParameters(NamedTuple):
    """Defines ``z = ((x - shift) / unit - offset) * gain * sqrt(weight)`` on a flattened batch."""

    table: Array  # (batch, 4, m), in the working dtype
    weights: Array | None = None  # (batch, n), float64, with any strides
    omit_nan: bool = False  # whether NaN counts as absent (z = 0) instead of propagating

    @classmethod
    def build(
        cls, transform: ShiftScale | Standardizer, batch_shape: tuple[int, ...]
    ) -> "KernelParameters":
        shift_scale = transform.shift_scale if isinstance(transform, Standardizer) else transform
        m = shift_scale.shift.shape[-1]
        table = cupy.ones((*batch_shape, _PARAMETER_COUNT, m), shift_scale.shift.dtype)
        table[..., _SHIFT, :] = shift_scale.shift
        if shift_scale.unit is not None:
            table[..., _INVERSE_UNIT, :] = shift_scale.inverse_unit
        if isinstance(transform, Standardizer):
            table[..., _OFFSET, :] = transform.offset
            table[..., _GAIN, :] = transform.gain
        else:
            table[..., _OFFSET, :] = 0
        return cls(table.reshape(math.prod(batch_shape), _PARAMETER_COUNT, m))

    def select(self, elements: slice, rows: slice) -> "KernelParameters":
        weights = None if self.weights is None else self.weights[elements, rows]
        return self._replace(table=self.table[elements], weights=weights)


def choose_run_length(matrices: StridedBatch) -> int:
    """Return a run length that gives every multiprocessor several blocks."""
    n, m = matrices.array.shape[-2:]
    tile_width = _choose_tile_width(m)
    blocks_per_run = matrices.batch_size * ceil_divide(m, tile_width)
    run_count = ceil_divide(get_card().block_count, blocks_per_run)
    return max(ceil_divide(n, run_count), THREAD_COUNT // tile_width * LOAD_COUNT * 4)


def standardize_runs(
    matrices: StridedBatch,
    parameters: KernelParameters,
    run_length: int,
    *,
    column_sums: Array | None = None,
    out: Array | None = None,
) -> None:
    """Compute z for runs of `run_length` rows.

    Parameters
    ----------
    column_sums : array of shape (batch, runs, FIELD_COUNT, m), optional
        Receives the statistics of each run.
    out : array of shape (batch, height, width), optional
        Receives z, padded with zeros beyond n rows and m columns. With `SPLIT_DTYPE`, it receives
        the two halves of z, and `column_sums` is required for the quanta.
    """
    x, weights = matrices.array, parameters.weights
    n, m = x.shape[-2:]
    output_height, output_width = (0, m) if out is None else out.shape[-2:]
    run_count, tile_width = ceil_divide(n, run_length), _choose_tile_width(output_width)
    unused = cupy.empty(1, np.float64)
    kernel = _build_kernel(
        x.dtype.char,
        is_masked=weights is not None or parameters.omit_nan,
        is_split=out is not None and out.dtype == SPLIT_DTYPE,
    )
    kernel.launch(
        matrices.batch_size * run_count * ceil_divide(output_width, tile_width),
        THREAD_COUNT,
        **matrices.kernel_arguments,
        run_count=run_count,
        run_length=run_length,
        tile_width=tile_width,
        parameters=parameters.table,
        omit_nan=parameters.omit_nan,
        has_weights=weights is not None,
        weights=unused if weights is None else weights,
        weight_batch_stride=0 if weights is None else weights.strides[0] // weights.itemsize,
        weight_row_stride=0 if weights is None else weights.strides[1] // weights.itemsize,
        out=parameters.table if out is None else out,
        output_height=output_height,
        output_width=output_width,
        has_column_sums=column_sums is not None,
        column_sums=unused if column_sums is None else column_sums,
    )


def _choose_tile_width(width: int) -> int:
    return width if width <= 2 * TILE_WIDTH else TILE_WIDTH


@functools.cache
def _build_kernel(input_code: str, *, is_masked: bool, is_split: bool) -> Kernel:
    """`input_code` is the `dtype.char` of x. `is_masked` enables weights and `omit_nan`."""
    real: Any = np.float64 if input_code == "d" else np.float32
    decode: Any = {"e": decode_float16, "E": decode_bfloat16}.get(input_code, real)
    first_pass = SAMPLE_PASS if is_split else EXACT_PASS
    tiny = np.float64(np.finfo(real).smallest_normal)

    @Kernel
    def standardize_runs(
        x: Array,
        batch_stride: int,
        row_stride: int,
        column_stride: int,
        n: int,
        m: int,
        run_count: int,
        run_length: int,
        tile_width: int,
        parameters: Array,
        omit_nan: int,
        has_weights: int,
        weights: Array,
        weight_batch_stride: int,
        weight_row_stride: int,
        out: Array,
        output_height: int,
        output_width: int,
        has_column_sums: int,
        column_sums: Array,
    ) -> None:
        scratch = jit.shared_memory(np.float64, 5 * THREAD_COUNT)
        rejected_pass = jit.shared_memory(np.int32, 1)
        thread = int32(jit.threadIdx.x)
        tile_count = (output_width + tile_width - 1) // tile_width
        run_index = int64(jit.blockIdx.x) // tile_count
        element = run_index // run_count
        row_start = run_index % run_count * run_length
        input_stop = min(row_start + run_length, n)

        # Adjacent threads read adjacent addresses, in either memory order.
        lane_count = int32(tile_width)
        rows_per_step = THREAD_COUNT // lane_count
        is_column_major = max(row_stride, -row_stride) < max(column_stride, -column_stride)
        lane = thread // rows_per_step if is_column_major else thread % lane_count
        row = thread % rows_per_step if is_column_major else thread // lane_count
        thread_stride = 1 if is_column_major else lane_count  # between the threads of one column
        column = int64(jit.blockIdx.x) % tile_count * tile_width + lane
        is_writer = thread < rows_per_step * lane_count and column < output_width
        is_loader = is_writer and column < m

        shift = real(0)
        inverse_unit = real(0)
        offset = real(0)
        gain = real(0)
        if is_loader:
            table = element * _PARAMETER_COUNT * m + column
            shift = parameters[table + _SHIFT * m]
            inverse_unit = parameters[table + _INVERSE_UNIT * m]
            offset = parameters[table + _OFFSET * m]
            gain = parameters[table + _GAIN * m]
        scaled_shift = shift * inverse_unit
        inverse_quantum = real(1)
        minimum = real(np.inf)
        maximum = real(-np.inf)
        values = row_weights = registers()
        if thread == 0:
            rejected_pass[0] = SAMPLE_PASS

        for current_pass in range(first_pass, EXACT_PASS + 1):
            load_stop = input_stop
            store_stop = min(row_start + run_length, output_height)
            if current_pass == SAMPLE_PASS:
                load_stop = min(row_start + SAMPLE_ROW_COUNT, input_stop)
                store_stop = 0
            column_sum = float64(0)
            squares = float64(0)
            column_weight = float64(0)
            step = rows_per_step * LOAD_COUNT
            row_stop = max(load_stop, store_stop) if is_writer else int64(0)
            for first_row in range(row_start + row, row_stop, step):
                loaded_rows = int32(min(load_stop - first_row, step)) if is_loader else 0
                stored_rows = int32(max(min(store_stop - first_row, step), 0))
                index = element * batch_stride + column * column_stride + first_row * row_stride
                for i in unrolled(LOAD_COUNT):
                    values[i] = real(0)
                    if i * rows_per_step < loaded_rows:
                        values[i] = decode(x[index])
                    index += rows_per_step * row_stride
                if is_masked:
                    index = element * weight_batch_stride + first_row * weight_row_stride
                    for i in unrolled(LOAD_COUNT):
                        row_weights[i] = float64(1)
                        if has_weights and i * rows_per_step < loaded_rows:
                            row_weights[i] = weights[index]
                        index += rows_per_step * weight_row_stride

                step_sum = real(0)
                step_squares = real(0)
                index = (element * output_height + first_row) * output_width + column
                for i in unrolled(LOAD_COUNT):
                    z = (values[i] * inverse_unit - scaled_shift - offset) * gain
                    is_used = i * rows_per_step < loaded_rows
                    if is_masked:
                        is_used = is_used and row_weights[i] > 0 and not (omit_nan and isnan(z))
                    if is_used:
                        sqrt_weight = real(1)
                        if is_masked:
                            column_weight += row_weights[i]
                            if has_weights:
                                sqrt_weight = sqrt(real(row_weights[i]))
                        z *= sqrt_weight
                        step_sum += z * sqrt_weight
                        step_squares += z * z
                        minimum = fmin(minimum, values[i])
                        maximum = fmax(maximum, values[i])
                    else:
                        z = 0
                    if i * rows_per_step < stored_rows:
                        if is_split:
                            z *= inverse_quantum
                            high = encode_float16(rint(z))
                            low = encode_float16(z - decode_float16(high))
                            out[index] = uint32(high) | uint32(low) << uint32(16)
                        else:
                            out[index] = z
                    index += rows_per_step * output_width
                column_sum += step_sum
                squares += step_squares

            if is_split:
                if current_pass == EXACT_PASS:
                    break
                scratch[thread] = squares
                jit.syncthreads()
                # `tiny` bounds the squares that underflowed, and keeps the norm above zero.
                total = tiny * run_length
                if is_loader:
                    for other in range(rows_per_step):
                        total += scratch[thread + (other - row) * thread_stride]
                norm = real(sqrt(total * (input_stop - row_start) / (load_stop - row_start)))
                if current_pass == SAMPLE_PASS:
                    inverse_quantum = TARGET_NORM / norm
                elif is_loader and (
                    norm * inverse_quantum < MIN_NORM or norm * inverse_quantum > MAX_NORM
                ):
                    inverse_quantum = TARGET_NORM / norm
                    jit.atomic_max(rejected_pass, 0, ESTIMATED_PASS)
                jit.syncthreads()
                if current_pass == ESTIMATED_PASS and rejected_pass[0] != ESTIMATED_PASS:
                    break

        if has_column_sums:
            scratch[thread] = column_sum
            scratch[THREAD_COUNT + thread] = squares
            scratch[2 * THREAD_COUNT + thread] = column_weight
            scratch[3 * THREAD_COUNT + thread] = minimum
            scratch[4 * THREAD_COUNT + thread] = maximum
            jit.syncthreads()
            if is_loader and row == 0:
                for other in range(1, rows_per_step):
                    source = thread + other * thread_stride
                    column_sum += scratch[source]
                    squares += scratch[THREAD_COUNT + source]
                    column_weight += scratch[2 * THREAD_COUNT + source]
                    minimum = fmin(minimum, real(scratch[3 * THREAD_COUNT + source]))
                    maximum = fmax(maximum, real(scratch[4 * THREAD_COUNT + source]))
                if not is_masked:
                    column_weight = input_stop - row_start
                fields = run_index * FIELD_COUNT * m + column
                column_sums[fields + SUM * m] = column_sum
                column_sums[fields + MINIMUM * m] = minimum
                column_sums[fields + MAXIMUM * m] = maximum
                column_sums[fields + SHIFT * m] = shift
                column_sums[fields + SQUARES * m] = squares
                column_sums[fields + WEIGHT * m] = column_weight
                column_sums[fields + QUANTUM * m] = 1 / float64(inverse_quantum)

    return standardize_runs
