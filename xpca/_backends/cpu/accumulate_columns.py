"""Sums, cross-products and extremes, vectorized along the columns.

This suits column-major data, which needs no transpose, and matrices with too few columns to fill
a vector. Each block of rows is centered, then reduced by tiles of dot products.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.cpu import jit, simd, tiles
from xpca._backends.cpu.partial_sums import SumBuffers
from xpca._backends.cpu.partition import CACHE_BLOCK_SIZE, BatchView, Task
from xpca._backends.cpu.simd import Pointer, Vector
from xpca._backends.portable.accumulate import estimate_shift
from xpca._lib import threads
from xpca._lib.chunking import split_range

TILE_ROWS, TILE_COLUMNS = 4, 3  # The accumulators and operands of a tile fill 16 registers.
BLOCK_BYTES = 3 * 2**16  # stays in L2 while the next block is prefetched
MIN_COLUMN_BYTES = 1024  # per block; amortizes the reduction across lanes
MAX_COLUMN_BYTES = 4096  # per block; keeps a tile's columns in L1
MIN_COPIED_ROWS = 1024


class _ColumnBlock(NamedTuple):
    elements: slice
    values: np.ndarray  # (element_count, row_count, m)
    offsets: np.ndarray  # (m,), added to the address that the strides give for each column


def accumulate(x: np.ndarray, shift_scale: ShiftScale | None) -> PartialSums:
    batch, offsets = BatchView(x), np.zeros(x.shape[-1], np.intp)

    def iter_blocks(task: Task) -> Iterator[_ColumnBlock]:
        for block in batch.iter_blocks(task, MIN_COPIED_ROWS):
            yield _ColumnBlock(block.elements, block.values, offsets)

    return _accumulate_blocks(batch, iter_blocks, shift_scale or estimate_shift(x))


def accumulate_column_arrays(columns: Sequence[np.ndarray], shift_scale: ShiftScale) -> PartialSums:
    """Accumulate one matrix whose `columns` are separate arrays (n,) of any real dtype."""
    dtype, n, m = shift_scale.shift.dtype, len(columns[0]), len(columns)
    converted_count = len([column for column in columns if column.dtype != dtype])
    height = max(4 * CACHE_BLOCK_SIZE // converted_count, MIN_COPIED_ROWS) if converted_count else n

    def iter_blocks(task: Task) -> Iterator[_ColumnBlock]:
        for rows in split_range(task.rows.stop, size=height, start=task.rows.start):
            # The kernel reads these by address. The generator keeps them alive meanwhile.
            arrays = [np.require(column[rows], dtype, ["C", "A"]) for column in columns]
            addresses = np.array([array.ctypes.data for array in arrays], np.intp)
            values = np.broadcast_to(arrays[0][:, None], (1, len(arrays[0]), m))
            yield _ColumnBlock(task.elements, values, (addresses - addresses[0]) // dtype.itemsize)

    batch = BatchView(np.broadcast_to(shift_scale.shift, (n, m)))
    return _accumulate_blocks(batch, iter_blocks, shift_scale)


def _accumulate_blocks(
    batch: BatchView, iter_blocks: Callable[[Task], Iterator[_ColumnBlock]], shift_scale: ShiftScale
) -> PartialSums:
    buffers, m, dtype = SumBuffers(batch), batch.m, batch.dtype
    kernel = accumulate_kernel.compile(dtype)
    buffers.shift[...] = batch.broadcast(shift_scale.shift, 1)
    inverse_units = batch.broadcast(shift_scale.inverse_unit, 1)
    column_bytes = min(max(BLOCK_BYTES // m // 128 * 128, MIN_COLUMN_BYTES), MAX_COLUMN_BYTES)
    block_rows = column_bytes // dtype.itemsize
    # The padding puts the columns in different cache sets.
    scratch_stride = block_rows + jit.CACHE_LINE_BYTES // dtype.itemsize
    scratch_size = (m + TILE_ROWS + TILE_COLUMNS) * scratch_stride

    def run_task(task: Task) -> None:
        scratch = jit.allocate_aligned(scratch_size, dtype).reshape(-1, scratch_stride)
        for block in iter_blocks(task):
            slot = task.row_part, block.elements
            kernel(
                x=block.values,
                offsets=block.offsets,
                shifts=buffers.shift[block.elements],
                inverse_units=inverse_units[block.elements],
                block_rows=block_rows,
                scratch=scratch,
                out_sum=buffers.sum[slot],
                out_products=buffers.cross_products[slot],
                out_minimum=buffers.minimum[slot],
                out_maximum=buffers.maximum[slot],
            )

    max_threads = batch.get_max_threads(scratch_size * dtype.itemsize, MIN_COPIED_ROWS)
    threads.run_tasks(run_task, buffers.tasks, max_threads)
    return buffers.to_partial_sums(shift_scale)


@jit.inline
def _center_column(
    source: Pointer, row_count: int, shift: float, inverse_unit: float, target: Pointer
) -> tuple[float, float, float]:
    """Write ``(source - shift) * inverse_unit``, padded with zeros to a whole vector.

    Returns its sum, and the minimum and maximum of `source`.
    """
    zero = simd.zeros(source, 2)
    lane_count, bias = simd.count_lanes(zero), zero - shift * inverse_unit
    total, minimum, maximum = zero, zero + np.inf, zero - np.inf
    stop = row_count - row_count % lane_count
    for row in range(0, stop, lane_count):
        values = simd.load(zero, source, row)
        minimum, maximum = simd.minimum(minimum, values), simd.maximum(maximum, values)
        centered = simd.multiply_add(values, inverse_unit, bias)
        simd.store(target, row, centered)
        total = total + centered
    if stop < row_count:
        values = simd.load_masked(zero + np.nan, source, stop, row_count - stop)
        minimum, maximum = simd.minimum(minimum, values), simd.maximum(maximum, values)
        simd.store(target, stop, zero)
        centered = simd.multiply_add(values, inverse_unit, bias)
        simd.store_masked(target, stop, centered, row_count - stop)
        total = total + simd.load(zero, target, stop)
    return simd.reduce_sum(total), simd.reduce_min(minimum), simd.reduce_max(maximum)


@jit.inline
def _update_tile_row(a: Vector, b: tuple[Vector, ...], s: tuple[Vector, ...]) -> tuple[Vector, ...]:
    multiply_add = simd.multiply_add
    return multiply_add(a, b[0], s[0]), multiply_add(a, b[1], s[1]), multiply_add(a, b[2], s[2])


@jit.inline
def _compute_dot_tile(
    left: Pointer, right: Pointer, stride: int, row_count: int, prefetches: tuple[Pointer, Pointer]
) -> tuple[tuple[Vector, ...], ...]:
    """Return a tile of unreduced dot products, while prefetching two columns of the next block."""
    zero = simd.zeros(left, 1)
    s0 = s1 = s2 = s3 = zero, zero, zero
    for row in range(0, row_count, simd.count_lanes(zero)):
        simd.prefetch(prefetches[0], row)
        simd.prefetch(prefetches[1], row)
        b = (
            simd.load(zero, right, row),
            simd.load(zero, right, stride + row),
            simd.load(zero, right, 2 * stride + row),
        )
        s0 = _update_tile_row(simd.load(zero, left, row), b, s0)
        s1 = _update_tile_row(simd.load(zero, left, stride + row), b, s1)
        s2 = _update_tile_row(simd.load(zero, left, 2 * stride + row), b, s2)
        s3 = _update_tile_row(simd.load(zero, left, 3 * stride + row), b, s3)
    return s0, s1, s2, s3


@jit.inline
def _get_column(
    block: Pointer, stride: int, offsets: np.ndarray, j: int, default: Pointer
) -> Pointer:
    return simd.advance(block, j * stride + offsets[j]) if j < len(offsets) else default


@jit.Kernel
def accumulate_kernel(
    x: jit.Input3D,
    offsets: Annotated[np.ndarray, jit.ArraySpec(1, np.intp)],
    shifts: jit.Input2D,
    inverse_units: jit.Input2D,
    block_rows: int,
    scratch: jit.Buffer2D,
    out_sum: jit.Float64Buffer2D,
    out_products: jit.Float64Buffer3D,
    out_minimum: jit.Buffer2D,
    out_maximum: jit.Buffer2D,
) -> None:
    batch_size, n, m = x.shape
    batch_stride, row_stride, column_stride = tiles.get_strides(x)
    centered, stride = simd.get_pointer(scratch), scratch.shape[1]
    tile_count = 0
    for i in range(0, m, TILE_ROWS):
        tile_count += tiles.round_up(min(i + TILE_ROWS, m), TILE_COLUMNS) // TILE_COLUMNS

    for element in range(batch_size):
        for start in range(0, n, block_rows):
            row_count = min(block_rows, n - start)
            block = simd.advance(simd.get_pointer(x), element * batch_stride + start * row_stride)
            for j in range(m):
                source = simd.advance(block, j * column_stride + offsets[j])
                column = simd.advance(centered, j * stride)
                if row_stride != 1:
                    for row in range(row_count):
                        column[row] = source[row * row_stride]
                    source = column
                total, minimum, maximum = _center_column(
                    source, row_count, shifts[element, j], inverse_units[element, j], column
                )
                out_sum[element, j] += total
                out_minimum[element, j] = min(out_minimum[element, j], minimum)
                out_maximum[element, j] = max(out_maximum[element, j], maximum)

            next_block = simd.advance(block, row_count * row_stride)
            next_stride = column_stride if row_stride == 1 else block_rows
            index = 0
            for i in range(0, m, TILE_ROWS):
                for j in range(0, min(i + TILE_ROWS, m), TILE_COLUMNS):
                    prefetches = (
                        _get_column(next_block, next_stride, offsets, index, centered),
                        _get_column(next_block, next_stride, offsets, index + tile_count, centered),
                    )
                    left = simd.advance(centered, i * stride)
                    right = simd.advance(centered, j * stride)
                    tile = _compute_dot_tile(left, right, stride, row_count, prefetches)
                    index += 1
                    for a in range(TILE_ROWS):
                        for b in range(TILE_COLUMNS):
                            if j + b <= i + a < m:
                                out_products[element, i + a, j + b] += simd.reduce_sum(tile[a][b])
        for i in range(m):
            for j in range(i):
                out_products[element, j, i] = out_products[element, i, j]
