"""Inner loops shared by the dense kernels: center a strip, and multiply a register tile."""

from typing import NamedTuple

import numpy as np

from xpca._backends.cpu import jit, simd
from xpca._backends.cpu.simd import Pointer, Vector

TILE_ROWS = 8  # accumulators in a tile: enough to hide the latency of a multiply-add
WIDE_REGISTERS = 2  # registers per row of a wide tile
WIDE_TILE_ROWS = TILE_ROWS * simd.REGISTER_COUNT // 32  # rows of a wide tile that fit in registers
STRIP_ROWS = 32  # rows centered at a time, so that adjacent columns are still in L1 when read
PREFETCH_ROWS = 128


class Strip(NamedTuple):
    """A few rows of a strided matrix. The centering loops take at most one register's width."""

    data: Pointer
    row_stride: int
    column_stride: int
    row_count: int
    column_count: int


class ColumnScaling(NamedTuple):
    """Parameters of ``((x - shift) * inverse_unit - offset) * gain``, one column per lane."""

    shift: Vector
    inverse_unit: Vector
    offset: Vector
    gain: Vector


class StripSums(NamedTuple):
    """Column statistics of a strip. The extremes are those of the input, before centering."""

    sum: Vector
    minimum: Vector
    maximum: Vector
    squares: Vector  # weighted strips only
    weight: Vector  # of the values that are not NaN; weighted strips only


class TileOperands(NamedTuple):
    """Operands of the product ``sum(left[i, t] * right[t, :] for t in range(depth))``."""

    left: Pointer
    left_row_stride: int  # along i
    left_depth_stride: int  # along t
    right: Pointer
    right_stride: int
    depth: int
    prefetch: Pointer  # the next block, loaded from memory while this one is multiplied
    prefetch_stride: int


@jit.inline
def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


@jit.inline
def get_strides(x: np.ndarray) -> tuple[int, int, int]:
    """Return the batch, row and column strides of `x` (batch_size, n, m), in elements."""
    return x.strides[0] // x.itemsize, x.strides[1] // x.itemsize, x.strides[2] // x.itemsize


@jit.inline
def select_columns(strip: Strip, start: int, column_count: int) -> Strip:
    data = simd.advance(strip.data, start * strip.column_stride)
    return Strip(data, strip.row_stride, strip.column_stride, strip.row_count, column_count)


@jit.inline
def _copy_strip(strip: Strip, target: Pointer, target_stride: int) -> None:
    """Copy `strip` to contiguous rows."""
    source, row_stride, column_stride = strip.data, strip.row_stride, strip.column_stride
    lane_count = simd.count_lanes(simd.zeros(source, 1))
    start = 0
    if row_stride == 1:
        while start + lane_count <= strip.row_count:
            square, output = (
                simd.advance(source, start),
                simd.advance(target, start * target_stride),
            )
            simd.transpose(square, column_stride, strip.column_count, output, target_stride)
            for j in range(strip.column_count):  # The hardware prefetcher tracks too few streams.
                simd.prefetch(source, j * column_stride + start + PREFETCH_ROWS)
            start += lane_count
    for row in range(start, strip.row_count):
        for j in range(strip.column_count):
            target[row * target_stride + j] = source[row * row_stride + j * column_stride]


@jit.inline
def center_strip(
    strip: Strip, shift: Vector, inverse_unit: Vector, target: Pointer, target_stride: int
) -> StripSums:
    """Write ``(strip - shift) * inverse_unit`` to `target`."""
    zero = simd.zeros(target, 1)
    source, row_stride = strip.data, strip.row_stride
    if strip.column_stride != 1:
        _copy_strip(strip, target, target_stride)
        source, row_stride = target, target_stride
    bias = zero - shift * inverse_unit
    total, minimum, maximum = zero, zero + np.inf, zero - np.inf
    is_full_width = strip.column_count == simd.count_lanes(zero)
    # LLVM would unroll a loop over the row index, with a setup that a strip does not amortize.
    offset, stop = 0, strip.row_count * target_stride
    if is_full_width:  # Two rows at a time halve the latency of the sum.
        while offset + target_stride < stop:
            first, second = simd.load(zero, source, 0), simd.load(zero, source, row_stride)
            minimum = simd.minimum(simd.minimum(minimum, first), second)
            maximum = simd.maximum(simd.maximum(maximum, first), second)
            first = simd.multiply_add(first, inverse_unit, bias)
            second = simd.multiply_add(second, inverse_unit, bias)
            simd.store(target, offset, first)
            simd.store(target, offset + target_stride, second)
            total = total + (first + second)
            source, offset = simd.advance(source, 2 * row_stride), offset + 2 * target_stride
    while offset < stop:
        values = simd.load_masked(zero, source, 0, strip.column_count)
        minimum, maximum = simd.minimum(minimum, values), simd.maximum(maximum, values)
        centered = simd.multiply_add(values, inverse_unit, bias)
        simd.store(target, offset, centered)
        total = total + centered
        source, offset = simd.advance(source, row_stride), offset + target_stride
    return StripSums(sum=total, minimum=minimum, maximum=maximum, squares=zero, weight=zero)


@jit.inline
def center_weighted_strip(
    strip: Strip,
    scaling: ColumnScaling,
    nan_fill: Vector,
    sqrt_weights: Pointer,
    target: Pointer,
    target_stride: int,
) -> StripSums:
    """Write the scaled `strip` times `sqrt_weights` to `target`, with `nan_fill` for NaN."""
    zero = simd.zeros(target, 1)
    source, row_stride = strip.data, strip.row_stride
    if strip.column_stride != 1:
        _copy_strip(strip, target, target_stride)
        source, row_stride = target, target_stride
    bias = zero - scaling.shift * scaling.inverse_unit
    minimum, maximum = zero + np.inf, zero - np.inf
    total = squares = weight = zero
    is_full_width = strip.column_count == simd.count_lanes(zero)
    for row in range(strip.row_count):
        weighted, sqrt_weight = zero, sqrt_weights[row]
        if sqrt_weight > 0:
            if is_full_width:
                values = simd.load(zero, source, row * row_stride)
            else:
                values = simd.load_masked(zero, source, row * row_stride, strip.column_count)
            minimum, maximum = simd.minimum(minimum, values), simd.maximum(maximum, values)
            is_nan = values != values
            centered = simd.multiply_add(values, scaling.inverse_unit, bias) - scaling.offset
            weighted = simd.where(is_nan, nan_fill, centered * scaling.gain) * sqrt_weight
            total, squares = total + weighted * sqrt_weight, squares + weighted * weighted
            weight = weight + simd.where(is_nan, zero, zero + sqrt_weight * sqrt_weight)
        simd.store(target, row * target_stride, weighted)
    return StripSums(sum=total, minimum=minimum, maximum=maximum, squares=squares, weight=weight)


@jit.inline
def update_extremes(minimum: Pointer, maximum: Pointer, offset: int, sums: StripSums) -> None:
    simd.store(minimum, offset, simd.minimum(simd.load(sums.sum, minimum, offset), sums.minimum))
    simd.store(maximum, offset, simd.maximum(simd.load(sums.sum, maximum, offset), sums.maximum))


@jit.inline
def fill_sqrt_weights(
    weights: np.ndarray, element: int, start: int, row_count: int, factor: float, target: Pointer
) -> None:
    for row in range(row_count):
        target[row] = np.sqrt(weights[element, start + row] * factor)


@jit.inline
def mask_nan_rows(strip: Strip, sqrt_weights: Pointer) -> None:
    """Set the weight of each row that contains NaN to zero. `strip` may have any width."""
    source, row_stride, column_stride = strip.data, strip.row_stride, strip.column_stride
    n, m = strip.row_count, strip.column_count
    zero = simd.zeros(source, 1)
    lane_count = simd.count_lanes(zero)
    if column_stride == 1:
        for row in range(n):
            has_nan = zero != zero
            for j in range(0, m, lane_count):
                values = simd.load_masked(zero, source, row * row_stride + j, m - j)
                has_nan = has_nan | (values != values)
            sqrt_weights[row] *= np.float32(0.0 if simd.reduce_any(has_nan) else 1.0)
    elif row_stride == 1:
        for j in range(m):
            for row in range(0, n, lane_count):
                values = simd.load_masked(zero, source, j * column_stride + row, n - row)
                masked = simd.where(values != values, zero, simd.load(zero, sqrt_weights, row))
                simd.store(sqrt_weights, row, masked)
    else:
        for row in range(n):
            for j in range(m):
                value = source[row * row_stride + j * column_stride]
                sqrt_weights[row] *= np.float32(0.0 if np.isnan(value) else 1.0)


@jit.inline
def add_vector(sums: Pointer, offset: int, vector: Vector) -> None:
    """Add a vector of the working dtype to the float64 `sums`."""
    simd.store(sums, offset, simd.load(vector, sums, offset) + simd.to_float64(vector))


@jit.inline
def add_tile(tile: tuple[Vector, ...], sums: Pointer, sums_stride: int, row_count: int) -> None:
    """Add the first `row_count` rows of `tile` to the float64 `sums`."""
    for row in range(row_count):
        add_vector(sums, row * sums_stride, tile[row])


@jit.inline
def multiply_tile(zero: Vector, operands: TileOperands, first_row: int) -> tuple[Vector, ...]:
    """Return `TILE_ROWS` rows of the product from `first_row` on, each as wide as `zero`.

    The compiler eliminates the rows that the caller does not use.
    """
    stride = operands.left_row_stride
    left = simd.advance(operands.left, first_row * stride)
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zero
    for t in range(operands.depth):
        simd.prefetch(operands.prefetch, t * operands.prefetch_stride)
        a = simd.advance(left, t * operands.left_depth_stride)
        b = simd.load(zero, operands.right, t * operands.right_stride)
        s0 = simd.multiply_add(a[0], b, s0)
        s1 = simd.multiply_add(a[stride], b, s1)
        s2 = simd.multiply_add(a[2 * stride], b, s2)
        s3 = simd.multiply_add(a[3 * stride], b, s3)
        s4 = simd.multiply_add(a[4 * stride], b, s4)
        s5 = simd.multiply_add(a[5 * stride], b, s5)
        s6 = simd.multiply_add(a[6 * stride], b, s6)
        s7 = simd.multiply_add(a[7 * stride], b, s7)
    return s0, s1, s2, s3, s4, s5, s6, s7
