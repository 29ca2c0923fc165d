"""Partition a batch of matrices into tasks for threads.

The partition depends only on the shape, so that results do not depend on the thread count.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from xpca._backends.contract import ShiftScale
from xpca._lib.array import get_working_dtype
from xpca._lib.chunking import split_range

CACHE_BLOCK_SIZE = 2**17  # elements converted at a time, so that the copy stays in L2
SCRATCH_BYTES = 2**25  # for all threads together, in addition to two m x m matrices


class Task(NamedTuple):
    elements: slice  # of the batch
    rows: slice
    row_part: int  # index of `rows` among the row ranges of these elements


class Block(NamedTuple):
    elements: slice
    rows: slice
    values: np.ndarray  # (element_count, row_count, m), in the working dtype


def count_tasks(cost: int) -> int:
    """Return the task count, a power of two, for work that costs as much as `cost` element reads.

    Each task must outlast the wake-up of a thread, and only large jobs benefit from many tasks.
    """
    return floor_to_power_of_two(
        max(1, min(cost >> 17, 2), min(cost >> 18, 16), min(cost >> 20, 128))
    )


def floor_to_power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1)


def pad_length(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


class BatchView:
    """Matrices (..., n, m) of any dtype and layout, viewed as (size, n, m) in the working dtype."""

    def __init__(self, x: np.ndarray, batch_shape: tuple[int, ...] = ()) -> None:
        """View `x`, with its leading axes broadcast against `batch_shape`."""
        if batch_shape:
            x = np.broadcast_to(x, np.broadcast_shapes(x.shape[:-2], batch_shape) + x.shape[-2:])
        self.batch_shape = x.shape[:-2]
        self.size = math.prod(self.batch_shape)
        self.n, self.m = x.shape[-2:]
        self.dtype = get_working_dtype(x)
        try:
            self._x, self._is_flat = x.reshape((self.size, self.n, self.m), copy=False), True
        except ValueError:
            self._x, self._is_flat = x, False
        is_aligned = x.flags.aligned and all(stride % x.itemsize == 0 for stride in x.strides)
        self._is_zero_copy = self._is_flat and x.dtype == self.dtype and is_aligned

    def split_tasks(self, cost_per_value: int, max_row_parts: int) -> list[Task]:
        """Split along the batch axis, and along the rows if there are too few batch elements."""
        task_count = count_tasks(self.size * self.n * self.m * cost_per_value)
        if task_count == 1 and self.size and self.n:
            return [Task(slice(0, self.size), slice(0, self.n), 0)]
        part_count = max(1, min(task_count // max(self.size, 1), max_row_parts))
        if part_count > 2:  # so that two threads get equal shares
            part_count -= part_count % 2
        row_parts = split_range(self.n, part_count)
        return [
            Task(elements, rows, index)
            for elements in split_range(self.size, task_count)
            for index, rows in enumerate(row_parts)
        ]

    def get_max_threads(self, scratch_bytes: int, min_rows: int, *, copies: bool = False) -> int:
        """Return how many threads fit in `SCRATCH_BYTES`. The options are as in `iter_blocks`."""
        block_bytes = max(CACHE_BLOCK_SIZE, min(min_rows, self.n) * self.m) * 8
        if not self._is_zero_copy:
            scratch_bytes += 2 * block_bytes
        if copies:
            scratch_bytes += block_bytes
        return max(2, (SCRATCH_BYTES + 16 * self.m**2) // scratch_bytes)

    def iter_blocks(self, task: Task, min_rows: int, *, copies: bool = False) -> Iterator[Block]:
        """Yield the data of `task`: in cache-sized blocks if it needs a copy, otherwise whole.

        Pass ``copies=True`` if the caller makes its own copy of each block.
        """
        if self._is_zero_copy and not copies:
            yield Block(task.elements, task.rows, self._x[task.elements, task.rows])
            return
        height = min(max(CACHE_BLOCK_SIZE // self.m, min_rows), task.rows.stop - task.rows.start)
        depth = max(1, CACHE_BLOCK_SIZE // (height * self.m))
        row_ranges = split_range(task.rows.stop, size=height, start=task.rows.start)
        for elements in split_range(task.elements.stop, size=depth, start=task.elements.start):
            for rows in row_ranges:
                values = np.require(self.get_values(elements, rows), self.dtype, "A")
                yield Block(elements, rows, values)

    def get_values(self, elements: slice, rows: slice) -> np.ndarray:
        """Return `rows` of the batch `elements`, in their original dtype."""
        if self._is_flat:
            return self._x[elements, rows]
        index: tuple[Any, ...] = (*np.unravel_index(np.r_[elements], self.batch_shape), rows)
        return np.asarray(self._x[index])

    def broadcast(self, values: np.ndarray, core_ndim: int) -> np.ndarray:
        """Broadcast all but the last `core_ndim` axes of `values` to one flat batch axis."""
        if values.ndim == core_ndim and self.size == 1:
            return values[None]
        core_shape = values.shape[values.ndim - core_ndim :]
        return np.broadcast_to(values, self.batch_shape + core_shape).reshape(
            self.size, *core_shape
        )

    def broadcast_weights(self, weights: np.ndarray | None) -> np.ndarray:
        """Return float64 row weights (size, n), which are ones if `weights` is None."""
        if weights is None:
            return np.broadcast_to(1.0, (self.size, self.n))
        return self.broadcast(np.require(weights, np.float64, "A"), 1)

    def broadcast_shift_scale(self, shift_scale: ShiftScale) -> Callable[[slice], ShiftScale]:
        """Return a function that selects `shift_scale` for a slice of the batch."""
        shift = self.broadcast(shift_scale.shift, 1)
        if shift_scale.unit is None:
            return lambda elements: ShiftScale(shift[elements])
        unit = self.broadcast(shift_scale.unit, 1)
        return lambda elements: ShiftScale(shift[elements], unit[elements])
