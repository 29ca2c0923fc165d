"""Accumulation without numba: NumPy and BLAS on threads, in cache-sized blocks.

Blocks are handled transposed, as (..., m, row_count).
"""

from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np

from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.cpu.partial_sums import SumBuffers, SumSlot
from xpca._backends.cpu.partition import CACHE_BLOCK_SIZE, BatchView, Task
from xpca._backends.portable.accumulate import FLOAT32_RUN_LENGTH, estimate_shift
from xpca._lib import threads
from xpca._lib.array import Array, cast
from xpca._lib.chunking import BLOCK_SIZE, split_range

TILE_COLUMNS = 768  # Wider products are computed in parallel tiles of at most this width.
LONG_BLOCK_COLUMNS = 256, 1536  # Above each of these widths, a block has twice as many rows.
NARROW_COLUMNS = 32  # Narrower blocks are stored by column: NumPy is slow along a short axis.
FOLDED_ROW_LENGTH = 1024  # elements from which NumPy's overhead per row is negligible


class _CenteredBlock(NamedTuple):
    z: np.ndarray  # (..., m, row_count)
    sum: np.ndarray  # (..., m)
    minimum: np.ndarray  # before centering
    maximum: np.ndarray


def accumulate(x: np.ndarray, shift_scale: ShiftScale | None) -> PartialSums:
    if shift_scale is None:
        shift_scale = estimate_shift(x)
    is_tiled = x.shape[-1] > TILE_COLUMNS
    if x.ndim == 2 and x.size <= CACHE_BLOCK_SIZE and not is_tiled:  # too small to partition
        block = _center_block(cast(x, shift_scale.shift.dtype), shift_scale)
        return PartialSums(
            shift_scale=shift_scale,
            sum=cast(block.sum, np.float64),
            cross_products=cast(_compute_cross_products(block.z), np.float64),
            minimum=block.minimum,
            maximum=block.maximum,
        )
    batch = BatchView(x)
    buffers = SumBuffers(batch)
    buffers.shift[...] = batch.broadcast(shift_scale.shift, 1)
    select_shift_scale = batch.broadcast_shift_scale(shift_scale)
    # Each block ends with m x m additions, which a wide matrix amortizes over more rows.
    min_rows = FLOAT32_RUN_LENGTH << sum(batch.m > count for count in LONG_BLOCK_COLUMNS)
    add_block = _add_tiled_block if is_tiled else _add_block

    def run_task(task: Task) -> None:
        for block in batch.iter_blocks(task, min_rows, copies=True):
            slot = buffers.get_slot(task.row_part, block.elements)
            add_block(block.values, select_shift_scale(block.elements), slot)
        if is_tiled:
            _mirror_tiles(buffers.cross_products[task.row_part, task.elements])

    max_threads = batch.get_max_threads(8 * batch.m**2, min_rows, copies=True)
    with threads.serial_blas():
        threads.run_tasks(run_task, buffers.tasks, max_threads)
    return buffers.to_partial_sums(shift_scale)


def accumulate_column_arrays(columns: Sequence[np.ndarray], shift_scale: ShiftScale) -> PartialSums:
    """Accumulate one matrix whose `columns` are separate arrays (n,), by copying row blocks."""
    blocks = (
        np.array([column[rows] for column in columns], shift_scale.shift.dtype).T
        for rows in split_range(len(columns[0]), size=max(BLOCK_SIZE // len(columns), 1))
    )
    return reduce(PartialSums.merge, (accumulate(block, shift_scale) for block in blocks))


def _add_block(values: np.ndarray, shift_scale: ShiftScale, slot: SumSlot) -> None:
    block = _center_block(values, shift_scale)
    slot.add_columns(slice(None), block.sum, block.minimum, block.maximum)
    slot.cross_products[...] += _compute_cross_products(block.z)


def _add_tiled_block(values: np.ndarray, shift_scale: ShiftScale, slot: SumSlot) -> None:
    """Add bands of columns and the tiles of the upper triangle, each as a parallel task."""
    bands = _split_bands(values.shape[-1])
    centered: dict[int, np.ndarray] = {}

    def center_band(band: slice) -> None:
        unit = None if shift_scale.unit is None else shift_scale.unit[..., band]
        block = _center_block(values[..., band], ShiftScale(shift_scale.shift[..., band], unit))
        slot.add_columns(band, block.sum, block.minimum, block.maximum)
        centered[band.start] = block.z

    def add_tile(tile: tuple[slice, slice]) -> None:
        i, j = tile
        slot.cross_products[..., i, j] += centered[i.start] @ centered[j.start].mT

    threads.run_tasks(center_band, bands)
    # The diagonal tiles take half as long, so they come last.
    threads.run_tasks(add_tile, [*combinations(bands, 2), *zip(bands, bands, strict=True)])


def _mirror_tiles(products: np.ndarray) -> None:
    def mirror_tile(tile: tuple[slice, slice]) -> None:
        i, j = tile
        products[..., j, i] = products[..., i, j].mT

    threads.run_tasks(mirror_tile, combinations(_split_bands(products.shape[-1]), 2))


def _split_bands(m: int) -> list[slice]:
    """Return an even number of column ranges, so that two threads get equal shares of the tiles."""
    return split_range(m, 2 * -(-m // (2 * TILE_COLUMNS)))


def _center_block(values: np.ndarray, shift_scale: ShiftScale) -> _CenteredBlock:
    z, columns = _allocate_transposed(values), values.mT
    if columns.strides[-2:] != z.strides[-2:]:
        z[...] = columns
        columns = z
    minimum, maximum = _reduce_rows(np.minimum, columns), _reduce_rows(np.maximum, columns)
    _center_transposed(columns, shift_scale, z)
    return _CenteredBlock(z=z, sum=_reduce_rows(np.add, z), minimum=minimum, maximum=maximum)


def _allocate_transposed(values: np.ndarray) -> np.ndarray:
    """Return an empty array with the shape of ``values.mT``, in the faster memory layout."""
    if values.shape[-1] < NARROW_COLUMNS or values.strides[-2] < values.strides[-1]:
        return np.empty(values.mT.shape, values.dtype)
    return np.empty(values.shape, values.dtype).mT


def _center_transposed(columns: np.ndarray, shift_scale: ShiftScale, out: np.ndarray) -> None:
    if shift_scale.unit is None:
        shift = shift_scale.shift[..., None]
        np.subtract(columns, shift, out=out, order="C" if out.flags.c_contiguous else "K")
    else:
        out[...] = shift_scale.apply(columns.mT).mT


def _reduce_rows(operation: np.ufunc, columns: np.ndarray) -> Array:
    """Reduce `columns` (..., m, row_count) along the last axis.

    If the rows are contiguous, several are first viewed as one, to lengthen the inner loop.
    """
    rows = columns.mT
    *batch_shape, row_count, m = rows.shape
    rows_per_view = min(FOLDED_ROW_LENGTH // m, row_count // 32)
    if rows_per_view < 4 or not rows.flags.c_contiguous:
        return operation.reduce(columns, axis=-1)
    stop = row_count - row_count % rows_per_view
    long_rows = rows[..., :stop, :].reshape(*batch_shape, -1, rows_per_view * m)
    folded = operation.reduce(long_rows, axis=-2).reshape(*batch_shape, -1, m)
    return operation.reduce(np.concatenate([folded, rows[..., stop:, :]], axis=-2), axis=-2)


def _compute_cross_products(z: np.ndarray) -> np.ndarray:
    *batch_shape, m, row_count = z.shape
    if z.dtype == np.float32 and m < NARROW_COLUMNS and row_count > 4 * FLOAT32_RUN_LENGTH:
        # One float32 sum over all rows would lose too many digits.
        stop = row_count - row_count % FLOAT32_RUN_LENGTH
        runs = z[..., :stop].reshape(*batch_shape, m, -1, FLOAT32_RUN_LENGTH).swapaxes(-3, -2)
        return np.asarray((runs @ runs.mT).sum(-3, float) + _compute_cross_products(z[..., stop:]))
    return np.asarray(z @ z.mT)
