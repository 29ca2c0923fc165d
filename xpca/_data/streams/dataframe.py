"""The source for a large dataframe whose conversion to one array would be a copy."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from xpca._backends import dispatch
from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.portable.accumulate import SAMPLE_ROW_COUNT, estimate_shift
from xpca._core.checks import Checks
from xpca._core.moments.accumulation import compute_moments
from xpca._core.moments.moments import Moments
from xpca._core.value_checks import Labels
from xpca._data.frames.reader import DataFrameReader
from xpca._data.integers import check_integer_ranges
from xpca._data.read_options import MODEL_OPTION_NAME, ReadOptions
from xpca._data.source import ExecutionOptions, MomentsResult
from xpca._data.streams.base import (
    ChunkJobs,
    ChunkOptions,
    LocalChunkSource,
    ScoreFunction,
    choose_chunk_rows,
    make_template,
)
from xpca._data.streams.sliceable import VIEW_SIZE
from xpca._data.table import Table
from xpca._lib.chunking import split_range
from xpca._lib.parallel import Job
from xpca._lib.progress import ProgressCallback, ignore_progress

MIN_STREAMING_SIZE = 2**21  # values; a smaller dataframe is converted to one table
MIN_VECTOR_STREAMING_ROWS = 2**13  # a shorter dataframe is not inspected for vector columns


def open_dataframe_source(data: Any, options: ReadOptions) -> "DataFrameSource | None":
    """Open a dataframe as a stream if that avoids a large copy, and otherwise return None."""
    row_count, width = data.shape
    if row_count * width <= MIN_STREAMING_SIZE and not (
        row_count >= MIN_VECTOR_STREAMING_ROWS and _may_have_vectors(data)
    ):
        return None
    if row_count < width:  # the methods for wide data read it by columns
        return None
    reader = _open_reader(data, options)
    if row_count * reader.columns.width <= MIN_STREAMING_SIZE or reader.is_zero_copy():
        return None
    reader.warn_excluded()
    return DataFrameSource(data, reader, options)


def _may_have_vectors(data: Any) -> bool:
    dtypes = data.dtypes if hasattr(data, "dtypes") else data.schema.types
    names = (str(dtype).lower() for dtype in set(dtypes))
    return any(word in name for name in names for word in ("object", "list", "array", "tensor"))


def _open_reader(data: Any, options: ReadOptions) -> DataFrameReader:
    fitted = options.model_columns
    if fitted is None:
        return DataFrameReader(data, options.columns, reserved=options.reserved_columns)
    return DataFrameReader(data, fitted.names, MODEL_OPTION_NAME, expected=fitted)


class DataFrameSource(LocalChunkSource):
    """A `Source` that reads the columns in place, or converts a few rows at a time."""

    read_cost = 1.0
    is_convertible_to_table = True

    def __init__(self, data: Any, reader: DataFrameReader, options: ReadOptions) -> None:
        self._reader, self.options = reader, options
        self._weights = options.read_weights(data)
        self.row_count = reader.row_count
        self._head = self._read_rows(slice(0, 2))
        self.columns, self.template = self._head.columns, make_template(self._head)

    def compute_moments(self, execution: ExecutionOptions, products: bool = True) -> MomentsResult:
        is_default_pass = products and self.options.is_unweighted and execution.backend == "auto"
        if is_default_pass and not self.should_offload(execution.device):
            moments = self._accumulate_in_place(execution.progress)
            if moments and np.isfinite(squares := moments._statistics.squares).all():
                ranges = self._reader.find_integer_ranges(slice(None), self._head.values)
                check_integer_ranges(ranges or {}, self.columns.labels, self.options.is_partial)
                return MomentsResult(
                    replace(moments, _columns=self.columns),
                    Checks(squares, ()),
                    kernel=dispatch.ACCUMULATE_COLUMN_ARRAYS.name,
                    device="cpu",
                )
        return super().compute_moments(execution, products)  # this also locates invalid values

    def _accumulate_in_place(self, progress: ProgressCallback) -> Moments | None:
        kernel, row_count = dispatch.ACCUMULATE_COLUMN_ARRAYS, self._reader.row_count
        variable_count = len(self.columns.indices)
        chunks = self._reader.get_column_views()
        if not (chunks and kernel.accepts(row_count // len(chunks), variable_count)):
            return None
        stride = row_count // SAMPLE_ROW_COUNT | 1  # odd, to avoid aliasing with periodic data
        sample = np.hstack([[column[::stride] for column in columns] for columns in chunks]).T
        initial_shift = estimate_shift(sample.astype(self.template.dtype))

        def iter_sums(shift_scale: ShiftScale) -> Iterator[PartialSums]:
            completed_rows = 0
            for columns in chunks:
                for rows in split_range(len(columns[0]), size=VIEW_SIZE // variable_count):
                    yield kernel.run([column[rows] for column in columns], shift_scale)
                    completed_rows += rows.stop - rows.start
                    progress(completed_rows, row_count)

        def accumulate(shift_scale: ShiftScale | None) -> PartialSums:
            return reduce(PartialSums.merge, iter_sums(shift_scale or initial_shift))

        return compute_moments(accumulate, row_count)

    def iter_chunks(self, chunk_options: ChunkOptions) -> ChunkJobs:
        row_bytes = self.template.shape[1] * self.template.itemsize
        chunk_rows = choose_chunk_rows(row_bytes, chunk_options.min_rows)
        for rows in split_range(self._reader.row_count, size=chunk_rows):
            yield Job(partial(self._read_rows, rows), (rows.stop - rows.start) * row_bytes)

    def _read_rows(self, rows: slice) -> Table:
        table = self._reader.read(rows)
        if self._weights is not None:
            table = table._replace(weights=self._weights[rows])
        return self.options.read_table(table)

    def compute_scores(self, score: ScoreFunction, names: Labels | None) -> Any:
        scores = self.collect_scores(score)
        return scores if names is None else self._head.wrap(scores, names)

    def collect_scores(self, score: ScoreFunction) -> np.ndarray:
        scores, start = np.empty(0), 0
        for part in self.map_chunks(score, ignore_progress):
            if not start:
                scores = np.empty((self._reader.row_count, *part.shape[1:]), part.dtype)
            stop = start + len(part)
            scores[start:stop] = part
            start = stop
        return scores
