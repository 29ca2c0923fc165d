"""Sources that are read by slicing rows: large arrays, and HDF5, Zarr or AnnData datasets."""

import math
from functools import partial
from typing import Any

import numpy as np

from xpca._core.value_checks import describe_row
from xpca._data.anndata import count_stored_values, is_backed_sparse, load_column_major
from xpca._data.arrays import is_array
from xpca._data.dataframe import is_dataframe
from xpca._data.read_options import ReadOptions
from xpca._data.streams.base import (
    ChunkJobs,
    ChunkOptions,
    LocalChunkSource,
    choose_chunk_rows,
    make_completed_job,
    make_template,
)
from xpca._data.table import Table, locate_offset_row
from xpca._lib.array import is_on_host, is_sparse
from xpca._lib.chunking import split_range
from xpca._lib.progress import ProgressCallback, ignore_progress
from xpca._lib.tracing import is_tracked

# A larger array is read in views of this many values, so that progress and Ctrl-C take effect.
VIEW_SIZE = 2**27
DATASET_READ_COST = 3.0  # nanoseconds for each stored value or index


def is_dataset(data: Any) -> bool:
    """Return whether `data` is a two-dimensional dataset that loads the rows of a slice."""
    if is_backed_sparse(data):
        return True
    is_sliceable = hasattr(data, "__array__") and hasattr(data, "dtype") and hasattr(data, "shape")
    return is_sliceable and not is_array(data) and not is_dataframe(data) and len(data.shape) == 2


def is_large_array(table: Table) -> bool:
    """Return whether `table` is an untracked dense host matrix of more than `VIEW_SIZE` values."""
    x = table.values
    if x.ndim != 2 or x.shape[0] * x.shape[1] <= VIEW_SIZE or is_sparse(x):
        return False
    return is_on_host(x) and not (is_tracked(x) or is_tracked(table.weights))


class LargeArraySource(LocalChunkSource):
    """A `Source` that reads one large array or memory map as a sequence of views."""

    is_in_memory = True

    def __init__(self, table: Table, is_partial: bool) -> None:
        self._table = table
        self.columns, self.template = table.columns, table.values
        self.row_count = table.values.shape[0]
        self.options = ReadOptions(missing=table.missing, is_partial=is_partial)

    def iter_chunks(self, chunk_options: ChunkOptions) -> ChunkJobs:
        row_count, width = self._table.values.shape
        for rows in split_range(row_count, size=max(VIEW_SIZE // width, chunk_options.min_rows)):
            # The kernels use every thread on a view of this size.
            view = self._table.slice_rows(rows.start, rows.stop)
            yield make_completed_job(view, on_calling_thread=True)

    def materialize(self, progress: ProgressCallback = ignore_progress) -> Table:
        return self._table


class DatasetSource(LocalChunkSource):
    """A `Source` for a dense or sparse dataset on disk."""

    def __init__(self, data: Any, options: ReadOptions) -> None:
        self.options, self.row_count = options, data.shape[0]
        self._density: float | None = None
        self._stored_fraction = 1.0  # of the bytes of the dense matrix
        if is_backed_sparse(data):
            self._density = count_stored_values(data) / max(math.prod(data.shape), 1)
            self._stored_fraction = 2 * self._density  # a value and an index
            data = load_column_major(data) if data.format == "csc" else data
        self._data = data
        self.read_cost = DATASET_READ_COST * self._stored_fraction
        first = self._read_rows(slice(0, 1))
        self.columns, self.template = first.columns, make_template(first)

    @property
    def density(self) -> float | None:
        return self._density

    def iter_chunks(self, chunk_options: ChunkOptions) -> ChunkJobs:
        row_count, width = self._data.shape
        row_bytes = math.ceil(width * self.template.itemsize * self._stored_fraction)
        chunk_rows = choose_chunk_rows(row_bytes, chunk_options.min_rows)
        stored_shape = getattr(self._data, "chunks", None)
        if isinstance(stored_shape, tuple) and isinstance(stored_shape[0], int):
            chunk_rows += -chunk_rows % stored_shape[0]  # decompress each stored chunk only once
        for rows in split_range(row_count, size=chunk_rows):
            job = make_completed_job(self._read_rows(rows), on_calling_thread=False)
            yield job._replace(size=chunk_rows * row_bytes)

    def _read_rows(self, rows: slice) -> Table:
        values = self._data[rows]
        table = self.options.read_table(values if is_sparse(values) else np.asanyarray(values))
        return table._replace(locate_row=partial(locate_offset_row, describe_row, rows.start))
