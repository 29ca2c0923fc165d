"""Output buffers of the accumulation kernels, with one slot per row range to avoid data races."""

from typing import NamedTuple

import numpy as np

from xpca._backends.contract import PartialSums, ShiftScale, WeightedSums
from xpca._backends.cpu.partition import BatchView

MAX_BUFFER_BYTES = 2**24  # for all the slots of one matrix


class SumSlot(NamedTuple):
    """Views of the sums that one task writes, with a leading batch axis."""

    sum: np.ndarray
    cross_products: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray

    def add_columns(
        self, columns: slice, total: np.ndarray, minimum: np.ndarray, maximum: np.ndarray
    ) -> None:
        self.sum[:, columns] += total
        np.minimum(self.minimum[:, columns], minimum, out=self.minimum[:, columns])
        np.maximum(self.maximum[:, columns], maximum, out=self.maximum[:, columns])


class SumBuffers:
    """Partial sums with leading axes (row_part_count, batch_size), and the tasks that fill them.

    With ``diagonal_only=True``, `cross_products` holds only the sums of squares.
    """

    def __init__(
        self, batch: BatchView, *, diagonal_only: bool = False, weighted: bool = False
    ) -> None:
        n, m = batch.n, batch.m
        if diagonal_only:
            self.tasks = batch.split_tasks(1, min(MAX_BUFFER_BYTES // (160 * m), n // 256))
        else:
            self.tasks = batch.split_tasks(
                1 + m // 24, min(MAX_BUFFER_BYTES // (8 * m * m), n // m)
            )
        self.row_part_count = self.tasks[-1].row_part + 1
        self._batch = batch
        self.sum = self._allocate((m,), np.float64)
        self.cross_products = self._allocate((m,) if diagonal_only else (m, m), np.float64)
        # The weight of each column, then the total weight and the count of rows that have any.
        # Unweighted kernels never write to it.
        self.weights = self._allocate((m + 2,), np.float64) if weighted else self.sum
        self.minimum = self._allocate((m,), batch.dtype)
        self.maximum = self._allocate((m,), batch.dtype)
        self.minimum[...] = np.inf
        self.maximum[...] = -np.inf
        self.shift = self._allocate((m,), batch.dtype)[0]  # shared by all row ranges

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype | type) -> np.ndarray:
        size = self._batch.size
        if size <= self._batch.m:
            return np.zeros((self.row_part_count, size, *shape), dtype)
        # NumPy is slow along short axes, so make the batch axis the contiguous one. The padding
        # puts the entries of one batch element in different cache sets.
        padded = np.zeros((self.row_part_count, *shape, size + 8 - size % 16 + 16), dtype)
        return np.moveaxis(padded[..., :size], -1, 1)

    def get_slot(self, row_part: int, elements: slice) -> SumSlot:
        index = row_part, elements
        return SumSlot(
            sum=self.sum[index],
            cross_products=self.cross_products[index],
            minimum=self.minimum[index],
            maximum=self.maximum[index],
        )

    def to_partial_sums(self, shift_scale: ShiftScale | None) -> PartialSums:
        """Combine the slots. `shift_scale` is None if the kernel chose the shift."""
        unit = None if shift_scale is None else shift_scale.unit
        return PartialSums(
            shift_scale=ShiftScale(self.shift.reshape(*self._batch.batch_shape, -1), unit),
            sum=self._reduce_slots(np.add, self.sum),
            cross_products=self._reduce_slots(np.add, self.cross_products),
            minimum=self._reduce_slots(np.minimum, self.minimum),
            maximum=self._reduce_slots(np.maximum, self.maximum),
        )

    def to_weighted_sums(self, shift_scale: ShiftScale | None) -> WeightedSums:
        weights = self._reduce_slots(np.add, self.weights)
        return WeightedSums(
            sums=self.to_partial_sums(shift_scale),
            column_weight=weights[..., :-2],
            total_weight=weights[..., -2],
            row_count=weights[..., -1],
        )

    def _reduce_slots(self, operation: np.ufunc, slots: np.ndarray) -> np.ndarray:
        """Reduce in row order, regardless of which thread filled each slot."""
        values: np.ndarray = slots[0] if self.row_part_count == 1 else operation.reduce(slots)
        return values.reshape(self._batch.batch_shape + values.shape[1:])
