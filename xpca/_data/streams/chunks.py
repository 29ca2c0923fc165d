"""The source for a list or an iterator of chunks."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from xpca._backends import transfer
from xpca._core.columns import Columns
from xpca._core.value_checks import Labels, format_labels
from xpca._data.arrays import is_list_of_tables
from xpca._data.dataframe import is_dataframe
from xpca._data.in_memory import as_table
from xpca._data.integers import get_integer_ranges, merge_integer_ranges
from xpca._data.read_options import ReadOptions, has_column_names, select_by_name
from xpca._data.streams.base import (
    NO_ROWS_MESSAGE,
    ChunkJobs,
    ChunkOptions,
    LocalChunkSource,
    ScoreFunction,
    make_completed_job,
    make_template,
)
from xpca._data.table import IntegerRanges, Table
from xpca._lib.array import Array, get_working_dtype, is_numpy, is_sparse
from xpca._lib.parallel import MAX_PENDING_BYTES, Job
from xpca._lib.tracing import is_tracked

MIN_CHUNK_SIZE = 2**17  # values; smaller chunks are concatenated to amortize the per-chunk overhead
# Processing a borrowed chunk while the iterator advances requires a copy. From this number of
# columns, the copy costs much less than the computation that it overlaps.
MIN_OVERLAP_COLUMNS = 128
CONTINUATION_BYTES = 2**25
# Containers whose chunks all exist at once, so that none can overwrite another.
PERSISTENT_TYPES: tuple[type, ...] = list, tuple, type(iter([])), type(iter(()))


def is_chunks(data: object) -> bool:
    """Return whether `data` is a list or another iterable of chunks."""
    if isinstance(data, list | tuple):
        return is_list_of_tables(data)
    if isinstance(data, Mapping | str | bytes | set) or hasattr(data, "shape"):
        return False
    if hasattr(data, "array_keys"):  # a Zarr group iterates over names
        return False
    return isinstance(data, Iterable) and not hasattr(data, "__array__") and not is_dataframe(data)


class _Position(NamedTuple):
    row_start: int
    chunk_index: int


class _Chunk(NamedTuple):
    position: _Position
    table: Table


class _Strategy(NamedTuple):
    """How consecutive chunks become jobs. Only chunks with equal strategies are combined."""

    make_jobs: Callable[[Iterator[_Chunk], int], Iterator[Job[Table]]]
    size: int = 0  # the second argument of `make_jobs`
    layout: object = None


class ChunkSource(LocalChunkSource):
    """A `Source` for an iterable of chunks. The first non-empty chunk determines the columns."""

    scores_on_calling_thread = True

    def __init__(self, data: Iterable[Any], options: ReadOptions) -> None:
        self._data, self.options = data, options
        self.is_reiterable = isinstance(data, list | tuple)
        self.row_count = sum(map(_count_rows, data)) if self.is_reiterable else None
        self._first_columns: Columns | None = None
        self._first_named_columns: Columns | None = None
        self._started: Iterator[_Chunk] | None = None
        self._density: float | None = None
        if options.model_columns is not None:  # the columns are known without reading a chunk
            self.columns = options.model_columns
            self.template = np.empty((0, self.columns.width))
            return
        chunks = self._iter_tables()
        if (first := next(chunks, None)) is None:
            raise ValueError(NO_ROWS_MESSAGE)
        self.columns, self.template = first.table.columns, make_template(first.table)
        if is_sparse(values := first.table.values):
            self._density = values.nnz / math.prod(values.shape)
        self._started = chain(iter([first]), chunks)  # `iter` releases the chunk once it is read

    @property
    def density(self) -> float | None:
        return self._density

    @property
    def is_tracked(self) -> bool:
        return super().is_tracked or (self.is_reiterable and any(map(is_tracked, self._data)))

    def iter_chunks(self, chunk_options: ChunkOptions) -> ChunkJobs:
        chunks, self._started = self._started or self._iter_tables(), None
        non_empty = (chunk for chunk in chunks if chunk.table.values.shape[0])
        for strategy, group in groupby(non_empty, partial(self._select_strategy, chunk_options)):
            yield from strategy.make_jobs(group, strategy.size)

    def compute_scores(self, score: ScoreFunction, names: Labels | None) -> Any:
        """Return a list for a list, and otherwise an iterator that scores chunks on demand."""

        def score_chunk(chunk: _Chunk) -> Array:
            scores = score(chunk.table)
            return scores if names is None else chunk.table.wrap(scores, names)

        results = (score_chunk(chunk) for chunk in self._iter_tables())
        return list(results) if self.is_reiterable else results

    def _select_strategy(self, chunk_options: ChunkOptions, chunk: _Chunk) -> _Strategy:
        table, values = chunk.table, chunk.table.values
        if type(values) is not np.ndarray and (
            is_sparse(values) or not is_numpy(transfer.as_kernel_array(values, "auto"))
        ):
            return _Strategy(_make_sequential_jobs)
        variable_count = len(self.columns.indices)
        min_rows = max(chunk_options.min_rows, MIN_CHUNK_SIZE // variable_count)
        should_overlap = (
            variable_count >= MIN_OVERLAP_COLUMNS and values.nbytes <= MAX_PENDING_BYTES
        )
        if len(values) < min_rows or (should_overlap and not table.owns_memory):
            return _Strategy(_make_concatenated_jobs, min_rows)
        if table.owns_memory and is_numpy(values):
            max_bytes = CONTINUATION_BYTES if chunk_options.allow_continuation else 0
            layout = values.dtype, table.pending_selection
            return _Strategy(_make_continued_jobs, max_bytes, layout)
        return _Strategy(_make_sequential_jobs)

    def _iter_tables(self) -> Iterator[_Chunk]:
        row_start, is_scoring = 0, self.options.model_columns is not None
        owns_memory = isinstance(self._data, PERSISTENT_TYPES)
        for index, chunk in enumerate(self._data):
            is_empty = not _count_rows(chunk)
            if is_empty and not is_scoring:
                continue
            try:
                table = self._convert_chunk(chunk)
            except (ValueError, TypeError) as error:
                if not is_empty:
                    location = f"Chunk {index}, which starts at row {row_start} (counting from 0)"
                    error_type = TypeError if isinstance(error, TypeError) else ValueError
                    raise error_type(f"{location}: {error}") from None
                table = self.make_empty_table()  # an empty chunk often lacks columns or dtypes
            position = _Position(row_start, index)
            locate_row = partial(_locate_row, [position])
            yield _Chunk(
                position,
                table._replace(locate_row=locate_row, row_labels=(), owns_memory=owns_memory),
            )
            row_start += table.values.shape[0]

    def _convert_chunk(self, chunk: Any) -> Table:
        first, options = self._first_columns, self.options
        known = options.model_columns or first
        is_named = not isinstance(chunk, np.ndarray) and has_column_names(chunk)
        if is_named and known is not None and not known.header:
            chunk = self._align_to_first_dataframe(chunk)
        if first is None:
            table = options.read_table(chunk)
        elif first.header and is_named:
            table = select_by_name(chunk, first, "columns")
            if options.columns is None:
                check_no_extra_columns(table.columns.header or (), first.header, "the first chunk")
            table = _relabel_variables(table, first)._replace(weights=options.read_weights(chunk))
        else:
            table = as_table(chunk)
            if (width := table.values.shape[-1]) != first.width:
                raise ValueError(f"It has {width} columns, but the first chunk has {first.width}.")
            table = Table(
                table.values,
                first,
                has_unselected_columns=first.selected is not None,
                weights=options.read_weights(chunk),
                integer_ranges=table.integer_ranges,
            )
        if len(table.values.shape) > 2:
            raise ValueError(
                f"A chunk must have 2 dimensions; got shape {tuple(table.values.shape)}. For a "
                "batch, add the xpca.moments of the chunks."
            )
        if known is None:
            self._first_columns = table.columns
        return table

    def _align_to_first_dataframe(self, chunk: Any) -> Table:
        """Among unlabeled columns, the first dataframe sets the order for the later ones."""
        table = select_by_name(chunk, self._first_named_columns, "columns")
        first = self._first_named_columns = self._first_named_columns or table.columns
        check_no_extra_columns(
            table.columns.header or (), first.header or (), "the first dataframe"
        )
        return _relabel_variables(table, table.columns)


def _relabel_variables(table: Table, columns: Columns) -> Table:
    """Return only the variables of `table`, under `columns` that name the same variables."""
    if not table.has_unselected_columns:
        return table._replace(columns=columns)
    return table._replace(
        values=table.select_columns(),
        columns=columns,
        has_unselected_columns=False,
        integer_ranges=get_integer_ranges(table),
    )


def _make_sequential_jobs(chunks: Iterator[_Chunk], size: int) -> Iterator[Job[Table]]:
    return (make_completed_job(chunk.table, on_calling_thread=True) for chunk in chunks)


def _make_concatenated_jobs(chunks: Iterator[_Chunk], min_rows: int) -> Iterator[Job[Table]]:
    """Copy the variables of consecutive chunks into tables of at least `min_rows` rows."""
    while (table := _concatenate_next(chunks, min_rows)) is not None:
        yield make_completed_job(table, on_calling_thread=False)


def _concatenate_next(chunks: Iterator[_Chunk], min_rows: int) -> Table | None:
    blocks, weights, positions, row_count = [], [], [], 0
    integer_ranges: IntegerRanges | None = None
    for chunk in chunks:
        table = chunk.table
        block = transfer.as_kernel_array(table.values, "auto")
        if table.has_unselected_columns:
            block = table.select_columns(block)  # a copy
        elif not table.owns_memory:
            block = np.array(block)
        blocks.append(block)
        positions.append(chunk.position)
        if table.weights is not None:
            weights.append(np.array(table.weights))
        if integer_ranges is None:
            integer_ranges = get_integer_ranges(table)
        elif integer_ranges:
            integer_ranges = merge_integer_ranges(integer_ranges, get_integer_ranges(table))
        row_count += len(block)
        if row_count >= min_rows:
            break
    if not blocks:
        return None
    dtype = np.result_type(*{get_working_dtype(block) for block in blocks})
    return Table(
        np.concatenate(blocks, dtype=dtype) if len(blocks) > 1 else blocks[0],
        table.columns,
        locate_row=partial(_locate_row, positions),
        weights=np.concatenate(weights) if weights else None,
        integer_ranges=integer_ranges,
    )


def _make_continued_jobs(chunks: Iterator[_Chunk], max_bytes: int) -> Iterator[Job[Table]]:
    """Link chunks that own their memory, so that one kernel call reads several without a copy."""
    for first in chunks:
        continuation, total_bytes = [], first.table.values.nbytes
        while total_bytes < max_bytes and (chunk := next(chunks, None)):
            continuation.append(chunk.table)
            total_bytes += chunk.table.values.nbytes
        table = first.table._replace(continuation=tuple(continuation))
        yield make_completed_job(table, on_calling_thread=total_bytes > MAX_PENDING_BYTES)


def check_no_extra_columns(header: Iterable[str], known: Iterable[str], known_from: str) -> None:
    """Raise `ValueError` if `header` has a named column that is not in `known`."""
    expected = {"", *known}
    if extra := [name for name in header if name not in expected]:
        raise ValueError(
            f"It has columns that {known_from} lacks: {format_labels(extra)}. To use only the "
            "shared columns, select them with `columns`."
        )


def _count_rows(chunk: Any) -> int:
    """Return the row count, or 1 for an unsupported object, which is rejected on conversion."""
    if shape := getattr(chunk, "shape", ()):
        return shape[0] if isinstance(shape[0], int) else 1
    return len(chunk) if isinstance(chunk, list | tuple) else 1


def _locate_row(positions: list[_Position], row: int) -> str:
    """Describe `row` of the concatenation of the chunks at `positions`."""
    row += positions[0].row_start
    position = positions[bisect_right(positions, row, key=lambda item: item.row_start) - 1]
    return (
        f"row {row}, which is row {row - position.row_start} of chunk {position.chunk_index} "
        "(counting from 0)"
    )
