"""The standardized matrix z: written to memory, or multiplied block by block while in cache."""

from collections.abc import Callable
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np

from xpca._backends.contract import Standardizer
from xpca._backends.cpu import jit, simd, tiles
from xpca._backends.cpu.partition import (
    SCRATCH_BYTES,
    BatchView,
    Task,
    floor_to_power_of_two,
    pad_length,
)
from xpca._backends.cpu.simd import Pointer, Vector, advance
from xpca._backends.cpu.tiles import TILE_ROWS, WIDE_REGISTERS, WIDE_TILE_ROWS, Strip, TileOperands
from xpca._lib import threads
from xpca._lib.chunking import split_range

STRIP_ROWS, STRIP_COLUMNS = 16, 256  # unit of the first product, which streams from memory
BLOCK_ROWS, PANEL_BYTES = 128, 128  # unit of the second product, which reads from cache

# Rows of the packed parameters of a `Standardizer`.
_SHIFT, _INVERSE_UNIT, _OFFSET, _GAIN = range(4)
_PARAMETER_COUNT = 4


def standardize(
    x: np.ndarray, standardizer: Standardizer, sqrt_weights: np.ndarray | None
) -> np.ndarray:
    kernel = standardize_kernel.compile(standardizer.gain.dtype)
    batch = BatchView(x.astype(standardizer.gain.dtype, copy=False))
    pack_parameters = _broadcast_parameters(batch, standardizer)
    row_factors = batch.broadcast_weights(sqrt_weights)
    # An odd multiple of 16 puts the rows in different cache sets.
    z = np.empty((batch.size, batch.n, (-(-batch.m // 16) | 1) * 16), batch.dtype)

    def run_task(task: Task) -> None:
        scratch = np.empty(STRIP_ROWS, batch.dtype)
        for block in batch.iter_blocks(task, STRIP_ROWS):
            index = block.elements, block.rows
            parameters = pack_parameters(block.elements)
            kernel(block.values, parameters, row_factors[index], z[index], scratch)

    max_row_parts = min(threads.get_thread_count(), batch.n // STRIP_ROWS)
    threads.run_tasks(run_task, batch.split_tasks(1, max_row_parts))
    return z[..., : batch.m].reshape(x.shape)


def apply_covariance(
    x: np.ndarray, standardizer: Standardizer, sqrt_weights: np.ndarray | None, vectors: np.ndarray
) -> np.ndarray:
    return _multiply(x, standardizer, sqrt_weights, vectors, has_scores=False)


def left_multiply(
    x: np.ndarray, standardizer: Standardizer, sqrt_weights: np.ndarray | None, left: np.ndarray
) -> np.ndarray:
    return _multiply(x, standardizer, sqrt_weights, left, has_scores=True)


def _broadcast_parameters(
    batch: BatchView, standardizer: Standardizer
) -> Callable[[slice], np.ndarray]:
    """Return a function that packs the parameters of batch elements as (count, 4, padded m)."""
    rows = {
        _SHIFT: batch.broadcast(standardizer.shift_scale.shift, 1),
        _INVERSE_UNIT: batch.broadcast(standardizer.shift_scale.inverse_unit, 1),
        _OFFSET: batch.broadcast(standardizer.offset, 1),
        _GAIN: batch.broadcast(standardizer.gain, 1),
    }

    def pack_parameters(elements: slice) -> np.ndarray:
        shape = len(rows[_GAIN][elements]), _PARAMETER_COUNT, pad_length(batch.m, 32)
        packed = np.zeros(shape, batch.dtype)
        for index, values in rows.items():
            packed[:, index, : batch.m] = values[elements]
        return packed

    return pack_parameters


def _multiply(
    x: np.ndarray,
    standardizer: Standardizer,
    sqrt_weights: np.ndarray | None,
    operand: np.ndarray,
    *,
    has_scores: bool,
) -> np.ndarray:
    """Return ``scores @ z``. The scores are `operand` if `has_scores`, else ``operand @ z.T``."""
    batch = BatchView(x)
    dtype, kernel = batch.dtype, multiply_kernel.compile(batch.dtype)
    parameters = _broadcast_parameters(batch, standardizer)(slice(None))
    row_factors = batch.broadcast_weights(sqrt_weights)
    # The operand and the result are stored transposed, in panels as wide as a tile.
    vector_count, length = operand.shape
    width = WIDE_REGISTERS * simd.REGISTER_BYTES // dtype.itemsize
    panel_count, padded_m = -(-vector_count // width), parameters.shape[2]
    panels = jit.allocate_aligned(panel_count * length * width, dtype).reshape(-1, length, width)
    for panel, vectors in zip(panels, split_range(vector_count, size=width), strict=True):
        panel[:, : vectors.stop - vectors.start] = operand[vectors].T
    result_size = panel_count * padded_m * width
    max_row_parts = min(max(2, SCRATCH_BYTES // (8 * result_size)), batch.n // (8 * BLOCK_ROWS) + 1)
    tasks = batch.split_tasks(1 + vector_count // 8, floor_to_power_of_two(max_row_parts))
    partial_results: list[Any] = [None] * len(tasks)
    scratch_size = BLOCK_ROWS * (1 + panel_count * width + 64) + STRIP_ROWS * (STRIP_COLUMNS + 16)

    def run_task(task: Task) -> None:
        scratch = jit.allocate_aligned(scratch_size, dtype)
        result = jit.allocate_aligned(result_size, np.float64).reshape(-1, padded_m, width)
        partial_results[task.row_part] = result
        for block in batch.iter_blocks(task, STRIP_ROWS):
            kernel(
                x=block.values,
                parameters=parameters,
                row_factors=row_factors[:, block.rows],
                panels=panels[:, block.rows] if has_scores else panels,
                vector_count=vector_count,
                has_scores=has_scores,
                result=result,
                scratch=scratch,
            )

    threads.run_tasks(run_task, tasks)
    total: np.ndarray = reduce(iadd, partial_results)
    return total.mT.reshape(-1, padded_m)[:vector_count, : batch.m]


@jit.inline
def _standardize_rows(
    rows: Strip,
    start: int,
    parameters: Pointer,
    padded_m: int,
    sqrt_weights: Pointer,
    target: Pointer,
    target_stride: int,
) -> None:
    """Write the standardized columns of `rows` from `start` on, padded to whole vectors."""
    zero = simd.zeros(target, 1)
    lane_count = simd.count_lanes(zero)
    for j in range(start, rows.column_count, lane_count):
        scaling = tiles.ColumnScaling(
            shift=simd.load(zero, parameters, _SHIFT * padded_m + j),
            inverse_unit=simd.load(zero, parameters, _INVERSE_UNIT * padded_m + j),
            offset=simd.load(zero, parameters, _OFFSET * padded_m + j),
            gain=simd.load(zero, parameters, _GAIN * padded_m + j),
        )
        strip = tiles.select_columns(rows, j, min(lane_count, rows.column_count - j))
        output = advance(target, j - start)
        tiles.center_weighted_strip(strip, scaling, zero, sqrt_weights, output, target_stride)


@jit.Kernel
def standardize_kernel(
    x: jit.Input3D,
    parameters: jit.Buffer3D,
    row_factors: jit.Float64Input2D,
    z: jit.Buffer3D,
    scratch: jit.Buffer1D,
) -> None:
    batch_size, n, m = x.shape
    batch_stride, row_stride, column_stride = tiles.get_strides(x)
    z_batch_stride, z_row_stride, _ = tiles.get_strides(z)
    padded_m, sqrt_weights = parameters.shape[2], simd.get_pointer(scratch)
    for element in range(batch_size):
        packed = advance(simd.get_pointer(parameters), element * _PARAMETER_COUNT * padded_m)
        for start in range(0, n, STRIP_ROWS):
            row_count = min(STRIP_ROWS, n - start)
            for row in range(row_count):
                sqrt_weights[row] = row_factors[element, start + row]
            data = advance(simd.get_pointer(x), element * batch_stride + start * row_stride)
            rows = Strip(data, row_stride, column_stride, row_count, m)
            target = advance(simd.get_pointer(z), element * z_batch_stride + start * z_row_stride)
            _standardize_rows(rows, 0, packed, padded_m, sqrt_weights, target, z_row_stride)


@jit.inline
def _add_product(
    zero: Vector, rows_per_step: int, operands: TileOperands, target: Pointer, stride: int
) -> None:
    """Add one tile of the product to `target`, which has the working dtype."""
    for start in range(0, TILE_ROWS, rows_per_step):
        tile = tiles.multiply_tile(zero, operands, start)
        for row in range(rows_per_step):
            offset = (start + row) * stride
            simd.store(target, offset, simd.load(zero, target, offset) + tile[row])


@jit.inline
def _add_product_float64(
    zero: Vector, rows_per_step: int, operands: TileOperands, target: Pointer, stride: int
) -> None:
    for start in range(0, TILE_ROWS, rows_per_step):
        tile = tiles.multiply_tile(zero, operands, start)
        tiles.add_tile(tile, advance(target, start * stride), stride, rows_per_step)


@jit.Kernel
def multiply_kernel(
    x: jit.Input3D,
    parameters: jit.Buffer3D,
    row_factors: jit.Float64Input2D,
    panels: jit.Buffer3D,
    vector_count: int,
    has_scores: bool,
    result: jit.Float64Buffer3D,
    scratch: jit.Buffer1D,
) -> None:
    """For each block of rows, load or compute its scores, then add ``z.T @ scores`` to `result`."""
    _, n, m = x.shape
    _, row_stride, column_stride = tiles.get_strides(x)
    panel_count, padded_m, width = result.shape
    panel_stride, _, _ = tiles.get_strides(panels)
    sqrt_weights, packed = simd.get_pointer(scratch), simd.get_pointer(parameters)
    scores = advance(sqrt_weights, BLOCK_ROWS)
    z = advance(scores, BLOCK_ROWS * panel_count * width)
    wide_zero = simd.zeros(z, WIDE_REGISTERS)
    zero = simd.zeros(z, 1)  # for a last panel that fits in one register
    band_width, z_stride = PANEL_BYTES // x.itemsize, STRIP_COLUMNS + 16
    step_count = m * panel_count * (STRIP_ROWS // TILE_ROWS)  # per strip, to prefetch the next
    is_row_major = column_stride == 1 and 0 < row_stride <= 2 * m
    prefetch_stride = (
        (STRIP_ROWS * row_stride + step_count - 1) // step_count if is_row_major else 0
    )

    for block_start in range(0, n, BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, n - block_start)
        block = advance(simd.get_pointer(x), block_start * row_stride)
        for row in range(row_count):
            sqrt_weights[row] = row_factors[0, block_start + row]
        for index in range(panel_count):
            panel = advance(simd.get_pointer(panels), index * panel_stride + block_start * width)
            for row in range(BLOCK_ROWS):
                is_given = has_scores and row < row_count
                initial = simd.load(wide_zero, panel, row * width) if is_given else wide_zero
                simd.store(scores, (index * BLOCK_ROWS + row) * width, initial)

        # scores += z @ vectors.T
        for row in range(0, 0 if has_scores else row_count, STRIP_ROWS):
            data, height = advance(block, row * row_stride), min(STRIP_ROWS, row_count - row)
            prefetch = advance(block, (row + STRIP_ROWS) * row_stride)
            for start in range(0, m, STRIP_COLUMNS):
                stop = min(start + STRIP_COLUMNS, m)
                rows = Strip(data, row_stride, column_stride, height, stop)
                strip_weights = advance(sqrt_weights, row)
                _standardize_rows(rows, start, packed, padded_m, strip_weights, z, z_stride)
                for index in range(panel_count):
                    panel = advance(simd.get_pointer(panels), index * panel_stride + start * width)
                    for i in range(0, height, TILE_ROWS):
                        operands = TileOperands(
                            left=advance(z, i * z_stride),
                            left_row_stride=z_stride,
                            left_depth_stride=1,
                            right=panel,
                            right_stride=width,
                            depth=stop - start,
                            prefetch=prefetch,
                            prefetch_stride=prefetch_stride,
                        )
                        target = advance(scores, (index * BLOCK_ROWS + row + i) * width)
                        if vector_count - index * width <= simd.count_lanes(zero):
                            _add_product(zero, TILE_ROWS, operands, target, width)
                        else:
                            _add_product(wide_zero, WIDE_TILE_ROWS, operands, target, width)
                        prefetch = advance(prefetch, (stop - start) * prefetch_stride)

        # result += z.T @ scores
        for start in range(0, m, band_width):
            stop = min(start + band_width, m)
            rows = Strip(block, row_stride, column_stride, row_count, stop)
            _standardize_rows(rows, start, packed, padded_m, sqrt_weights, z, band_width)
            for index in range(panel_count):
                for j in range(start, stop, TILE_ROWS):
                    operands = TileOperands(
                        left=advance(z, j - start),
                        left_row_stride=1,
                        left_depth_stride=band_width,
                        right=advance(scores, index * BLOCK_ROWS * width),
                        right_stride=width,
                        depth=row_count,
                        prefetch=advance(block, (j + band_width) * column_stride),
                        prefetch_stride=0 if index else row_stride,
                    )
                    total = advance(simd.get_pointer(result), (index * padded_m + j) * width)
                    if vector_count - index * width <= simd.count_lanes(zero):
                        _add_product_float64(zero, TILE_ROWS, operands, total, width)
                    else:
                        _add_product_float64(wide_zero, WIDE_TILE_ROWS, operands, total, width)
