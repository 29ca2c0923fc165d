"""Gather the rows of one table into batches of bounded size, one batch element for each group."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from xpca._data.table import Table
from xpca._lib.array import (
    Array,
    asarray_like,
    get_device,
    get_namespace,
    get_widest_float,
    is_numpy,
    is_on_host,
)
from xpca._lib.chunking import BLOCK_SIZE, DEVICE_BLOCK_SIZE, split_range

MAX_PADDING_SIZE = 2**15  # values; this much padding costs less than another batch
MIN_SIZE_RATIO = 0.8  # of the smallest group to the largest, in a batch that exceeds that padding


def take_rows(x: Array, indices: np.ndarray) -> Array:
    """Copy the rows of `x` at host `indices` of any shape."""
    if not is_numpy(x):
        xp = get_namespace(x)
        rows = xp.take(x, xp.asarray(indices.reshape(-1), device=get_device(x)), axis=0)
        return xp.reshape(rows, (*indices.shape, *x.shape[1:]))
    # `take` is faster than indexing, but first copies all of a non-contiguous array.
    if x.flags.c_contiguous:
        return x.take(indices, axis=0)
    if x.ndim == 2 and x.flags.f_contiguous:
        return np.moveaxis(x.T.take(indices, axis=1), 0, -1)
    return x[indices]


def gather_batch(table: Table, indices: np.ndarray, is_used: np.ndarray | None = None) -> Table:
    """Return the batch of the rows at `indices` (count, n). Unused rows get weight 0."""
    values = table.select_columns(take_rows(table.values, indices))
    weights = None if table.weights is None else take_rows(table.weights, indices)
    if is_used is not None and not is_used.all():
        mask = asarray_like(is_used.astype(np.float32), values, get_widest_float(values))
        weights = mask if weights is None else mask * weights
    return Table(values, table.columns, weights=weights, missing=table.missing)


def get_batch_size(x: Array) -> int:
    """Return the number of values to gather at a time on the device of `x`."""
    return BLOCK_SIZE if is_on_host(x) else DEVICE_BLOCK_SIZE


class GroupBatch(NamedTuple):
    """Groups of similar size, and a range of the rows of each."""

    group_indices: np.ndarray
    row_start: int
    row_stop: int


def merge_row_ranges[Result](
    batches: list[GroupBatch], results: Iterable[Result]
) -> Iterator[tuple[GroupBatch, list[Result]]]:
    """Collect the results for consecutive row ranges of the same groups, under one batch."""
    pairs = zip(batches, results, strict=True)
    for _, same_groups in groupby(pairs, key=lambda pair: pair[0].group_indices[0]):
        row_ranges, parts = zip(*same_groups, strict=True)
        yield row_ranges[-1]._replace(row_start=0), list(parts)


class Grouping:
    """The row indices of each group. `codes` holds the group of each row, or -1 for none."""

    def __init__(self, codes: np.ndarray, group_count: int) -> None:
        from scipy.sparse import csc_array, get_index_dtype

        # A CSC to CSR conversion is a counting sort, several times faster than NumPy's sorts.
        row_count = len(codes)
        index_dtype = get_index_dtype(maxval=max(row_count, group_count) + 1)
        indices = np.add(codes, 1, dtype=index_dtype)
        indptr = np.arange(row_count + 1, dtype=index_dtype)
        membership = csc_array(
            (np.ones(row_count, bool), indices, indptr), shape=(group_count + 1, row_count)
        ).tocsr()
        self.order: np.ndarray = membership.indices
        boundaries = membership.indptr[1:].astype(np.intp)
        self.starts, self.sizes = boundaries[:-1], np.diff(boundaries)

    def get_row_indices(self, group_index: int) -> np.ndarray:
        """Return the rows of one group, in their original order."""
        start = self.starts[group_index]
        return self.order[start : start + self.sizes[group_index]]

    def get_batch_rows(self, batch: GroupBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return row indices (count, n), padded with each group's last, and the used mask."""
        offsets = np.arange(batch.row_start, batch.row_stop)
        last_offsets = self.sizes[batch.group_indices, None] - 1
        positions = self.starts[batch.group_indices, None] + np.minimum(offsets, last_offsets)
        return self.order[positions], offsets <= last_offsets

    def split_batches(self, width: int, overhead: int, batch_size: int) -> list[GroupBatch]:
        """Split the non-empty groups into batches of about `batch_size` values.

        A row takes `width` values, and a group `overhead` more. A group that exceeds `batch_size`
        gets consecutive batches for its row ranges.
        """
        by_size = np.argsort(-self.sizes, kind="stable")[: np.count_nonzero(self.sizes)]
        negated_sizes = -self.sizes[by_size]  # ascending, for `searchsorted`
        max_rows = max(batch_size, 4 * overhead) // width
        batches: list[GroupBatch] = []
        start = 0
        while start < len(by_size):
            size = int(-negated_sizes[start])
            similar_count = (
                int(np.searchsorted(negated_sizes, -MIN_SIZE_RATIO * size, "right")) - start
            )
            preferred_count = max(similar_count, MAX_PADDING_SIZE // (size * width))
            max_count = batch_size // (size * width + overhead)
            stop = start + max(min(preferred_count, max_count), 1)
            for rows in split_range(size, size=max_rows):
                batches.append(GroupBatch(by_size[start:stop], rows.start, rows.stop))
            start = stop
        return batches
