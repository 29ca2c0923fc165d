"""Arrow IPC files (Feather) and streams, and what Parquet shares with them."""

import mmap
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from xpca._core.columns import Columns
from xpca._core.value_checks import describe_row
from xpca._data.files.base import File, ReadPlan, RowBlock, annotate_read_errors, import_pyarrow
from xpca._data.files.sheet_options import Sheet
from xpca._data.files.spreadsheet.cells import to_cell
from xpca._data.files.spreadsheet.columns import SAMPLE_ROW_COUNT, ColumnSample, is_identifier_name
from xpca._data.files.spreadsheet.number_parser import ParseFailure
from xpca._data.frames.arrow import (
    copy_arrow_column,
    get_arrow_vector_type,
    is_arrow_vector,
    read_arrow_vectors,
)
from xpca._data.frames.base import VectorColumn
from xpca._data.streams.base import choose_chunk_rows
from xpca._data.vectors import make_element_names
from xpca._lib.chunking import split_range
from xpca._lib.parallel import Job

NUMERIC_TYPES = "halffloat", "float", "double", "int", "uint", "decimal", "bool", "null"
VECTOR_PROBE_ROWS = 64


class ColumnarFile(File):
    def __init__(self, path: Path, sheet: Sheet, schema: Any, row_count: int | None) -> None:
        self.path, self.sheet, self.row_count, self._schema = path, sheet, row_count, schema
        self._type_names: dict[str, str] = {}
        saved_index = (schema.pandas_metadata or {}).get("index_columns", ())
        self.index_names = tuple(name for name in saved_index if name in schema.names)
        self._index_ranges: dict[str, range] = {}  # pandas saves a RangeIndex only as metadata
        for saved in () if self.index_names else saved_index:
            with suppress(KeyError, TypeError, ValueError):
                index = range(saved["start"], saved["stop"], saved["step"])
                name = str(saved["name"] or "__index_level_0__")
                is_default = not saved["name"] and index == range(len(index))
                # Arrow keeps the metadata when it filters or concatenates rows.
                if name not in schema.names and (is_default or self._count_rows() == len(index)):
                    self._index_ranges[name] = index
                    self.index_names = () if is_default else (name,)
        names = [name for name in schema.names if name not in self.index_names]
        self.set_columns(names, {})  # refuses a repeated name before any column is read
        self._float32_vectors: set[str] = set()
        self.set_columns(names, self._measure_vectors(names))
        self._elements = {  # the vector column and the index of each element
            element: (name, index)
            for name, length in self.vector_lengths.items()
            for index, element in enumerate(make_element_names(name, length))
        }

    def _measure_vectors(self, names: list[str]) -> dict[str, int]:
        lengths = {}
        for name in names:
            if not is_arrow_vector(arrow_type := self._schema.field(name).type):
                continue
            vector_type = get_arrow_vector_type(import_pyarrow().chunked_array([], arrow_type))
            with closing(self.iter_batches([name], VECTOR_PROBE_ROWS)) as batches:
                while (
                    vector_type
                    and vector_type.length is None
                    and (batch := next(batches, None)) is not None
                ):
                    vector_type = get_arrow_vector_type(
                        import_pyarrow().chunked_array([batch[name]])
                    )
            if vector_type and vector_type.length:
                lengths[name] = vector_type.length
                if vector_type.is_float32:
                    self._float32_vectors.add(name)
        return lengths

    def get_stored_names(self, columns: Columns) -> list[str]:
        """Return the stored columns that hold `columns`."""
        names = columns.names or ()
        return list(
            dict.fromkeys(
                self._elements[name][0] if name in self._elements else name for name in names
            )
        )

    @abstractmethod
    def iter_batches(self, names: list[str], max_rows: int) -> Generator[Any]:
        """Yield record batches of these columns."""

    def _count_rows(self) -> int:
        if self.row_count is None:
            self.row_count = sum(batch.num_rows for batch in self.iter_batches([], 2**62))
        return self.row_count

    def has_label(self, name: str) -> bool:
        if name in self._index_ranges:
            return self._count_rows() == len(self._index_ranges[name])
        return super().has_label(name)

    def _get_type_name(self, name: str) -> str:
        if name not in self._type_names:
            self._type_names[name] = self._find_type_name(name)
        return self._type_names[name]

    def _find_type_name(self, name: str) -> str:
        if name in self._index_ranges:
            return "int64"
        if name in self._elements:
            return "float" if self._elements[name][0] in self._float32_vectors else "double"
        field = self._schema.field(name)
        extension = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
        if (extension := getattr(field.type, "extension_name", extension)).startswith("pandas."):
            return str(extension)
        is_dictionary = import_pyarrow().types.is_dictionary(field.type)
        return str(field.type.value_type if is_dictionary else field.type)

    def is_text_column(self, name: str) -> bool:
        return self._get_type_name(name).startswith(("string", "large_string"))

    def is_numeric_column(self, name: str) -> bool:
        return self._get_type_name(name).startswith(NUMERIC_TYPES)

    @cached_property
    def samples(self) -> list[ColumnSample]:
        names = [*(self.columns.header or ()), *self.index_names, *self.vector_lengths]
        types = {name: self._get_type_name(name) for name in names}
        opaque = {
            name
            for name, type_name in types.items()
            if "<" in type_name.removeprefix("extension<")
            or type_name.startswith(("binary", "large_binary", "pandas."))
            or name in self.vector_lengths
        }
        sampled = [
            name
            for name, type_name in types.items()
            if not (name in opaque or name in self._index_ranges or name in self._elements)
            if not type_name.startswith(("halffloat", "float", "double", "decimal", "bool"))
            or is_identifier_name(name)
            or name in self.index_names
        ]
        cells: dict[str, list[Any]] = {name: [] for name in sampled}
        cells |= {name: [*index[:SAMPLE_ROW_COUNT]] for name, index in self._index_ranges.items()}
        head = self._read_head(sampled)
        for name in sampled if head else ():
            column = head[name]
            if import_pyarrow().types.is_temporal(column.type) and "duration" not in types[name]:
                column = column.cast("string")  # Python's datetime has no nanoseconds
            cells[name] = list(map(to_cell, column.to_pylist()))
        is_complete = (self.row_count or 2**62) <= (head.num_rows if head else 0)
        return [
            ColumnSample(
                name, cells.get(name), is_complete or types[name] == "null", name in opaque
            )
            for name in names
        ]

    def _read_head(self, names: list[str]) -> Any:
        if not names:
            return None
        with closing(self.iter_batches(names, SAMPLE_ROW_COUNT)) as batches:
            return next(_combine_batches(batches, SAMPLE_ROW_COUNT), None)

    def get_dtype(self, columns: Columns) -> np.dtype:
        types = set(map(self._get_type_name, columns.names or ()))
        return np.dtype(np.float32 if types <= {"float", "halffloat"} else np.float64)

    def iter_blocks(self, plan: ReadPlan, min_rows: int) -> Generator[Job[RowBlock]]:
        names = self.get_read_names(plan)
        row_bytes = 2 * (self.get_value_bytes(plan) + self.estimate_label_bytes(plan))
        height = choose_chunk_rows(row_bytes, min_rows)  # for a batch and its copy

        start = 0
        with annotate_read_errors(self.path), closing(self.iter_batches(names, height)) as batches:
            for table in _combine_batches(batches, height):
                yield Job(partial(self.convert_table, plan, table, start), height * row_bytes)
                start += table.num_rows
        self.row_count = start

    def convert_table(self, plan: ReadPlan, table: Any, start: int) -> RowBlock:
        """Convert an Arrow table whose first row has the index `start` in the file."""
        names, dtype = plan.columns.names or (), self.get_dtype(plan.columns)

        def locate_row(row: int) -> str:
            return describe_row(start + row)

        with annotate_read_errors(self.path):
            vectors = {
                name: read_arrow_vectors(
                    table[name], VectorColumn(0, name, length, dtype.type), locate_row
                )
                for name, length in self.vector_lengths.items()
                if name in self.get_stored_names(plan.columns)
            }
            for name, vector in vectors.items():
                if [*names] == make_element_names(name, vector.shape[1]):  # no copy is needed
                    return self.make_block(plan, vector, table, start)
            values = np.empty((table.num_rows, len(names)), dtype, order="F")
            for column, name in zip(values.T, names, strict=True):
                if name in self._elements:
                    vector_name, index = self._elements[name]
                    column[:] = vectors[vector_name][:, index]
                elif self.is_numeric_column(name):
                    copy_arrow_column(table[name], column)
            return self.make_block(plan, values, table, start)

    def get_read_names(self, plan: ReadPlan) -> list[str]:
        return list(
            dict.fromkeys([*self.get_stored_names(plan.columns), *self.get_stored_labels(plan)])
        )

    def get_value_bytes(self, plan: ReadPlan) -> int:
        """Return the size of the values of one row."""
        return len(plan.columns.indices) * self.get_dtype(plan.columns).itemsize

    def get_stored_labels(self, plan: ReadPlan) -> list[str]:
        return [name for name in plan.labels if name not in self._index_ranges]

    def estimate_label_bytes(self, plan: ReadPlan) -> int:
        """Return the approximate size of the labels of one row."""
        with annotate_read_errors(self.path):
            head = self._read_head(self.get_stored_labels(plan))
        return int(head.nbytes // head.num_rows) if head else 0

    def make_block(self, plan: ReadPlan, values: np.ndarray, table: Any, start: int) -> RowBlock:
        """Complete `values`, which has the numeric columns, from the other columns in `table`."""
        row_numbers, failures = range(start + 1, start + 1 + len(values)), list[ParseFailure]()
        variables = plan.columns.names or ()
        texts = [index for index, name in enumerate(variables) if not self.is_numeric_column(name)]
        if texts:
            columns: list[Sequence[Any]] = [()] * len(variables)
            for index in texts:
                columns[index] = list(map(to_cell, table[variables[index]].to_pylist()))
            parsed, failures = plan.parser.parse_columns(columns, row_numbers)
            values[:, texts] = parsed[:, texts]
        labels = tuple(self._get_labels(name, table, row_numbers) for name in plan.labels)
        return RowBlock(values, row_numbers, labels, failures)

    def _get_labels(self, name: str, table: Any, row_numbers: range) -> Any:
        if name in self._index_ranges:
            index = self._index_ranges[name][row_numbers.start - 1 : row_numbers.stop - 1]
            return import_pyarrow().array(np.arange(index.start, index.stop, index.step))
        if (type_name := self._get_type_name(name)).startswith("pandas."):
            raise ValueError(
                f"The labels in {name!r} have the type {type_name}, which only pandas can format. "
                "Save them as text, or write the scores to an npy file."
            )
        labels = table[name]
        if type_name == "string_view":  # for which Arrow has no filter
            return labels.cast("large_string")
        return labels


def _combine_batches(batches: Iterator[Any], height: int) -> Iterator[Any]:
    """Combine small batches into tables of more than `height / 2` rows."""
    pending, row_count = [], 0
    for batch in batches:
        pending.append(batch)
        row_count += batch.num_rows
        if 2 * row_count > height:
            yield import_pyarrow().Table.from_batches(pending)
            pending, row_count = [], 0
    if row_count:
        yield import_pyarrow().Table.from_batches(pending)


class ArrowFile(ColumnarFile):
    """One batch can be as large as the file, so the file is mapped and read pages are released."""

    def __init__(self, path: Path, sheet: Sheet) -> None:
        _, reader = _open_ipc(path)
        super().__init__(path, sheet, reader.schema, None)

    def iter_batches(self, names: list[str], max_rows: int) -> Generator[Any]:
        mapping, reader = _open_ipc(self.path)
        if hasattr(reader, "get_batch"):
            reader = map(reader.get_batch, range(reader.num_record_batches))
        unreleased_rows = 0
        for full_batch in reader:
            batch = full_batch.select(names)
            batch.validate()  # that its buffers have the declared lengths
            for rows in split_range(batch.num_rows, size=max_rows):
                yield batch.slice(rows.start, rows.stop - rows.start)
                unreleased_rows += rows.stop - rows.start
                if unreleased_rows >= max_rows and hasattr(mmap, "MADV_DONTNEED"):
                    mapping.madvise(mmap.MADV_DONTNEED)
                    unreleased_rows = 0


def _open_ipc(path: Path) -> tuple[mmap.mmap, Any]:
    """Return a mapping and its reader. The mapping closes with the last array that views it."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    ipc = import_pyarrow("pyarrow.ipc")
    open_reader = ipc.open_file if mapping[:6] == b"ARROW1" else ipc.open_stream
    return mapping, open_reader(import_pyarrow().py_buffer(mapping))
