"""Sums, cross-products and extremes in one pass, for tall matrices and batches of small ones.

Each block of rows is centered into panels that are a few registers wide. Register tiles of the
lower triangle are computed from the panels in the working dtype, then added to float64 sums.
"""

import math
from itertools import pairwise, product

import numpy as np

from xpca._backends.contract import PartialSums, ShiftScale, Weights
from xpca._backends.cpu import jit, simd, tiles
from xpca._backends.cpu.partial_sums import SumBuffers
from xpca._backends.cpu.partition import BatchView, Task, pad_length
from xpca._backends.cpu.simd import Pointer
from xpca._backends.cpu.tiles import STRIP_ROWS, TILE_ROWS, WIDE_REGISTERS, WIDE_TILE_ROWS, Strip
from xpca._backends.portable.accumulate import estimate_shift
from xpca._lib import threads

PANEL_BYTES = 128
BLOCK_ROWS = 256  # also bounds the number of terms in a float32 sum
MAX_SHORT_ROWS = 1024  # Up to this height, the kernel computes each batch element's shift itself.
# The mean of a third of the rows is always within sqrt(2) standard deviations of the mean of all.
SHIFT_ROW_STEP = 3

UNWEIGHTED, PROPAGATE_NAN, DROP_NAN, OMIT_NAN = range(4)
_MODES = {"propagate": PROPAGATE_NAN, "drop": DROP_NAN, "omit": OMIT_NAN}
_NO_WEIGHTS = np.empty((0, 0))


def accumulate(x: np.ndarray, shift_scale: ShiftScale | None) -> PartialSums:
    batch = BatchView(x)
    buffers = SumBuffers(batch)
    if shift_scale is None and not can_compute_shift(batch, buffers):
        shift_scale = estimate_shift(x)
    fill_buffers(batch, buffers, shift_scale, None)
    return buffers.to_partial_sums(shift_scale)


def can_compute_shift(batch: BatchView, buffers: SumBuffers) -> bool:
    """Return whether the kernel should compute the shift, as an unweighted mean.

    If weights make that a poor shift, the caller's second pass still costs less than an estimate.
    """
    return batch.n <= MAX_SHORT_ROWS and buffers.row_part_count == 1 and batch.size > 1


def fill_buffers(
    batch: BatchView, buffers: SumBuffers, shift_scale: ShiftScale | None, weights: Weights | None
) -> None:
    """Accumulate `batch` into `buffers`. Without `shift_scale`, the kernel computes a shift."""
    m, dtype = batch.m, batch.dtype
    kernel = accumulate_kernel.compile(dtype)
    if shift_scale is None:
        inverse_units = batch.broadcast(np.ones(m, dtype), 1)
        bands = [slice(0, m)]
    else:
        buffers.shift[...] = batch.broadcast(shift_scale.shift, 1)
        inverse_units = batch.broadcast(shift_scale.inverse_unit, 1)
        bands = _split_triangle(m, -(-threads.get_thread_count() // len(buffers.tasks)))
    if weights is None:
        mode, row_weights, weight_factor = UNWEIGHTED, _NO_WEIGHTS, 1.0
    else:
        mode, weight_factor = _MODES[weights.nan_policy], weights.factor
        row_weights = batch.broadcast_weights(weights.values)
    padded_m = pad_length(m, 32)
    # Half-height blocks keep narrow rows in L1, and wide rows in L2.
    has_medium_rows = 2 * PANEL_BYTES < m * dtype.itemsize <= 12 * PANEL_BYTES
    block_rows = BLOCK_ROWS if has_medium_rows else BLOCK_ROWS // 2

    def run_task(task_and_band: tuple[Task, slice]) -> None:
        task, band = task_and_band
        scratch = jit.allocate_aligned((block_rows + 8) * padded_m, dtype)
        sums_scratch = jit.allocate_aligned(padded_m * (band.stop - band.start + 34), np.float64)
        for block in batch.iter_blocks(task, MAX_SHORT_ROWS):
            slot = task.row_part, block.elements
            kernel(
                x=block.values,
                computes_shift=shift_scale is None,
                shifts=buffers.shift[block.elements],
                inverse_units=inverse_units[block.elements],
                start=band.start,
                stop=band.stop,
                block_rows=block_rows,
                mode=mode,
                weights=row_weights[block.elements, block.rows],
                weight_factor=weight_factor,
                out_weights=buffers.weights[slot],
                out_sum=buffers.sum[slot],
                out_products=buffers.cross_products[slot],
                out_minimum=buffers.minimum[slot],
                out_maximum=buffers.maximum[slot],
                scratch=scratch,
                sums_scratch=sums_scratch,
            )

    scratch_bytes = block_rows * padded_m * dtype.itemsize + 8 * padded_m**2 // len(bands)
    max_threads = batch.get_max_threads(scratch_bytes, MAX_SHORT_ROWS)
    threads.run_tasks(run_task, product(buffers.tasks, bands), max_threads)


def _split_triangle(m: int, count: int) -> list[slice]:
    """Split the lower triangle into column bands of equal area, to occupy idle threads.

    The summation order of each entry is unchanged, so `count` may depend on the thread count.
    """
    count = max(1, min(count, m // 128))
    starts = {round(m * (1 - math.sqrt(1 - band / count)) / 32) * 32 for band in range(count)}
    return [slice(start, stop) for start, stop in pairwise([*sorted(starts), m])]


@jit.inline
def _compute_shift(matrix: Strip, shift: Pointer) -> None:
    """Write the column means of a sample, relative to its first row, or zero where not finite."""
    data, column_stride, m = matrix.data, matrix.column_stride, matrix.column_count
    row_stride = SHIFT_ROW_STEP * matrix.row_stride
    n = (matrix.row_count + SHIFT_ROW_STEP - 1) // SHIFT_ROW_STEP
    zero = simd.zeros(data, 1)
    if column_stride == 1:
        for j in range(0, m, simd.count_lanes(zero)):
            first_row, totals = simd.load_masked(zero, data, j, m - j), zero
            for row in range(n):
                values = simd.load_masked(zero, data, row * row_stride + j, m - j)
                totals = totals + (values - first_row)
            simd.store(shift, j, first_row + totals / n)
    else:
        for j in range(m):
            first_value, total = data[j * column_stride], 0.0
            for row in range(n):
                total += data[row * row_stride + j * column_stride] - first_value
            shift[j] = first_value + total / n
    for j in range(0, m, simd.count_lanes(zero)):
        mean = simd.load(zero, shift, j)
        simd.store(shift, j, simd.where(mean - mean != zero, zero, mean))


@jit.inline
def _choose_tile(i: int, column_stop: int, m: int) -> tuple[int, bool]:
    """Return the height of the tile at row `i`, and whether one register's width covers it.

    That register ends at `column_stop`.
    """
    is_tall = i + WIDE_TILE_ROWS < min(i + TILE_ROWS, m) <= column_stop
    height = TILE_ROWS if is_tall else WIDE_TILE_ROWS
    return height, min(i + height, m) <= column_stop


@jit.Kernel
def accumulate_kernel(
    x: jit.Input3D,
    computes_shift: bool,
    shifts: jit.Buffer2D,
    inverse_units: jit.Input2D,
    start: int,
    stop: int,
    block_rows: int,
    mode: int,
    weights: jit.Float64Input2D,
    weight_factor: float,
    out_weights: jit.Float64Buffer2D,
    out_sum: jit.Float64Buffer2D,
    out_products: jit.Float64Buffer3D,
    out_minimum: jit.Buffer2D,
    out_maximum: jit.Buffer2D,
    scratch: jit.Buffer1D,
    sums_scratch: jit.Float64Buffer1D,
) -> None:
    """Add `x` (batch_size, n, m) to the outputs, for columns `start` to `stop` of the triangle."""
    batch_size, n, m = x.shape
    batch_stride, row_stride, column_stride = tiles.get_strides(x)
    shift = simd.get_pointer(scratch)
    zero, wide_zero = simd.zeros(shift, 1), simd.zeros(shift, WIDE_REGISTERS)
    lane_count, wide_lane_count = simd.count_lanes(zero), simd.count_lanes(wide_zero)
    panel_width = lane_count * PANEL_BYTES // simd.REGISTER_BYTES
    alignment = max(lane_count, TILE_ROWS)
    padded_m = tiles.round_up(m, alignment)
    panel_stride = min(panel_width, padded_m)
    products_stride = tiles.round_up(stop - start, alignment)

    inverse_unit = simd.advance(shift, padded_m)
    minimum = simd.advance(shift, 2 * padded_m)
    maximum = simd.advance(shift, 3 * padded_m)
    sqrt_weights = simd.advance(shift, 4 * padded_m)
    panels = simd.advance(sqrt_weights, STRIP_ROWS)
    column_sum = simd.get_pointer(sums_scratch)
    column_weight = simd.advance(column_sum, padded_m)
    products = simd.advance(column_sum, 2 * padded_m)
    nan_fill = zero if mode == OMIT_NAN else zero + np.nan

    # Spread the prefetch of the next block evenly over the tiles of this one.
    tile_count = 0
    for j in range(start, stop, wide_lane_count):
        i = j // WIDE_TILE_ROWS * WIDE_TILE_ROWS
        while i < m:
            tile_height, _ = _choose_tile(i, j + lane_count, m)
            i += tile_height
            tile_count += 1
    is_row_major = column_stride == 1 and 0 < row_stride <= 2 * m
    prefetch_stride = (row_stride + tile_count - 1) // tile_count if is_row_major else 0

    for element in range(batch_size):
        matrix = simd.advance(simd.get_pointer(x), element * batch_stride)
        if computes_shift:
            _compute_shift(Strip(matrix, row_stride, column_stride, n, m), shift)
        for j in range(m):
            if computes_shift:
                shifts[element, j] = shift[j]
            shift[j], inverse_unit[j] = shifts[element, j], inverse_units[element, j]
        for j in range(0, padded_m, lane_count):
            simd.store(minimum, j, zero + np.inf)
            simd.store(maximum, j, zero - np.inf)
        for j in range(0, 2 * padded_m + padded_m * products_stride, lane_count):
            simd.store(column_sum, j, simd.to_float64(zero))

        total_weight = used_row_count = 0.0
        for block_start in range(0, n, block_rows):
            row_count = min(block_rows, n - block_start)

            # Center the block into the panels.
            for row in range(0, row_count, STRIP_ROWS):
                data = simd.advance(matrix, (block_start + row) * row_stride)
                height = min(STRIP_ROWS, row_count - row)
                rows = Strip(data, row_stride, column_stride, height, m)
                if mode != UNWEIGHTED:
                    tiles.fill_sqrt_weights(
                        weights, element, block_start + row, height, weight_factor, sqrt_weights
                    )
                    if mode == DROP_NAN:
                        tiles.mask_nan_rows(rows, sqrt_weights)
                    for i in range(height):
                        indicator = 1.0 if sqrt_weights[i] > 0 else 0.0  # avoids a branch
                        total_weight += weights[element, block_start + row + i] * indicator
                        used_row_count += indicator
                for j in range(start, m, lane_count):
                    strip = tiles.select_columns(rows, j, min(lane_count, m - j))
                    strip_shift = simd.load(zero, shift, j)
                    strip_inverse_unit = simd.load(zero, inverse_unit, j)
                    panel_row = j // panel_width * (block_rows + 1) + row
                    target = simd.advance(panels, panel_row * panel_stride + j % panel_width)
                    if mode == UNWEIGHTED:
                        sums = tiles.center_strip(
                            strip, strip_shift, strip_inverse_unit, target, panel_stride
                        )
                    else:
                        scaling = tiles.ColumnScaling(
                            strip_shift, strip_inverse_unit, offset=zero, gain=zero + 1
                        )
                        sums = tiles.center_weighted_strip(
                            strip, scaling, nan_fill, sqrt_weights, target, panel_stride
                        )
                        tiles.add_vector(column_weight, j, sums.weight)
                    tiles.add_vector(column_sum, j, sums.sum)
                    tiles.update_extremes(minimum, maximum, j, sums)

            # Multiply the panels, one tile of the lower triangle at a time.
            prefetch = simd.advance(matrix, (block_start + row_count) * row_stride)
            panel_size = (block_rows + 1) * panel_stride
            for j in range(start, stop, wide_lane_count):
                right = simd.advance(panels, j // panel_width * panel_size + j % panel_width)
                i = j // WIDE_TILE_ROWS * WIDE_TILE_ROWS
                while i < m:
                    operands = tiles.TileOperands(
                        left=simd.advance(panels, i // panel_width * panel_size + i % panel_width),
                        left_row_stride=1,
                        left_depth_stride=panel_stride,
                        right=right,
                        right_stride=panel_stride,
                        depth=row_count,
                        prefetch=prefetch,
                        prefetch_stride=prefetch_stride,
                    )
                    output = simd.advance(products, i * products_stride + j - start)
                    tile_height, is_narrow = _choose_tile(i, j + lane_count, m)
                    # Each branch has a constant tile shape, which keeps the tile in registers.
                    if not is_narrow:
                        wide_tile = tiles.multiply_tile(wide_zero, operands, 0)
                        tiles.add_tile(wide_tile, output, products_stride, WIDE_TILE_ROWS)
                    elif tile_height == TILE_ROWS:
                        tall_tile = tiles.multiply_tile(zero, operands, 0)
                        tiles.add_tile(tall_tile, output, products_stride, TILE_ROWS)
                    else:
                        short_tile = tiles.multiply_tile(zero, operands, 0)
                        tiles.add_tile(short_tile, output, products_stride, WIDE_TILE_ROWS)
                    i += tile_height
                    prefetch = simd.advance(prefetch, row_count * prefetch_stride)

        if mode != UNWEIGHTED and start == 0:
            for j in range(m):
                out_weights[element, j] += column_weight[j]
            out_weights[element, m] += total_weight * weight_factor
            out_weights[element, m + 1] += used_row_count
        for j in range(start, stop):
            out_sum[element, j] += column_sum[j]
            out_minimum[element, j] = min(out_minimum[element, j], minimum[j])
            out_maximum[element, j] = max(out_maximum[element, j], maximum[j])
        # Write in column bands, so that both triangles are filled by whole cache lines.
        for band_start in range(start, stop, TILE_ROWS):
            for i in range(band_start, m):
                for j in range(band_start, min(band_start + TILE_ROWS, stop, i + 1)):
                    p, q = np.uintp(i), np.uintp(j)  # unsigned: no negative-index check
                    value = out_products[element, p, q] + products[i * products_stride + j - start]
                    out_products[element, p, q] = out_products[element, q, p] = value
