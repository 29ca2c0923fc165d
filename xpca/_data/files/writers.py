"""Write scores, with the labels of their rows, in chunks."""

import csv
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from xpca._data.files.base import import_pyarrow
from xpca._data.files.signatures import build_npy_header, build_parquet_metadata

FORMULA_START = r"^[=+\-@\t\r]"  # of a cell that a spreadsheet program would evaluate
SIGNED_NUMBER = r"^[+\-][0-9]+(\.[0-9]*)?$"
UNNAMED_LABELS = "", "__index_level_0__", "__null_dask_index__"
ROW_GROUP_BYTES = 2**23


class Writer(ABC):
    """Writes label columns, followed by one column for each of `score_names`."""

    keeps_labels = True
    supports_vectors = False

    def __init__(
        self,
        file: BinaryIO,
        label_names: Sequence[str],
        score_names: Sequence[str],
        dtype: np.dtype,
        vector_name: str | None = None,
        vector_length: int = 0,
    ) -> None:
        """If the format allows, the first `vector_length` scores form the column `vector_name`."""
        self.file, self.dtype, self.score_count = file, dtype, len(score_names)
        self.label_names = ["index" if name in UNNAMED_LABELS else name for name in label_names]
        self.vector_length = 0
        if vector_name is not None and self.supports_vectors:
            self.vector_length = vector_length
            score_names = [vector_name, *score_names[vector_length:]]
        self.names = [*self.label_names, *score_names]
        for name in self.label_names if self.keeps_labels else ():
            if self.names.count(name) > 1:
                raise ValueError(f"The label column {name!r} has the name of another column.")
        self.start()

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def encode(self, labels: Sequence[Any], scores: np.ndarray) -> Any:
        """Prepare a chunk for `write`. Several threads can call this at once."""

    @abstractmethod
    def write(self, encoded: Any) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return `scores` in C order and in the output dtype."""
        try:
            with np.errstate(over="raise"):
                return np.ascontiguousarray(scores, self.dtype)
        except FloatingPointError:
            raise ValueError(
                f"A score of {np.nanmax(np.abs(scores)):.3g} overflows `dtype='{self.dtype}'`. Use "
                "a wider type, or `whiten=True`."
            ) from None

    def build_table(self, labels: Sequence[Any], scores: np.ndarray) -> Any:
        pa = import_pyarrow()

        def wrap_values(values: np.ndarray) -> Any:  # pyarrow.array would import pandas
            buffers = [None, pa.py_buffer(values)]
            return pa.Array.from_buffers(pa.from_numpy_dtype(self.dtype), values.size, buffers)

        columns = [_convert_labels(column, keep_nested=self.supports_vectors) for column in labels]
        if length := self.vector_length:
            elements = wrap_values(self.convert_scores(scores[:, :length]))
            columns.append(pa.FixedSizeListArray.from_arrays(elements, length))
        columns += map(wrap_values, self.convert_scores(scores[:, length:].T))
        return pa.Table.from_arrays(columns, names=self.names)


def _convert_labels(labels: Any, *, keep_nested: bool) -> Any:
    """Return labels as an Arrow array of numbers, times, strings or, if allowed, nested values."""
    pa = import_pyarrow()
    if not isinstance(labels, list):
        is_stored_as_is = pa.types.is_nested(labels.type) or "binary" in str(labels.type)
        if pa.types.is_primitive(labels.type) or (keep_nested and is_stored_as_is):
            return labels
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            if not isinstance(labels.type, pa.BaseExtensionType):
                return labels.cast(pa.string())
        labels = labels.to_pylist()
    return pa.array([None if label is None else str(label) for label in labels], pa.string())


class NpyWriter(Writer):
    keeps_labels = False

    def start(self) -> None:
        self._row_count = 0
        self.file.write(build_npy_header(self.dtype, 0, self.score_count))

    def encode(self, labels: Sequence[Any], scores: np.ndarray) -> np.ndarray:
        return self.convert_scores(scores)

    def write(self, encoded: np.ndarray) -> None:
        self.file.write(encoded.data)
        self._row_count += len(encoded)

    def close(self) -> None:
        self.file.seek(0)
        self.file.write(build_npy_header(self.dtype, self._row_count, self.score_count))


class CsvWriter(Writer):
    def start(self) -> None:
        line = io.StringIO()
        names = [f"'{name}" if re.match(FORMULA_START, name) else name for name in self.names]
        csv.writer(line, lineterminator="\n").writerow(names)
        self.file.write(line.getvalue().encode())

    def encode(self, labels: Sequence[Any], scores: np.ndarray) -> Any:
        pa, arrow_csv = import_pyarrow(), import_pyarrow("pyarrow.csv")
        table = self.build_table(labels, scores)
        for index, name in enumerate(self.label_names):
            if not pa.types.is_primitive(table[index].type):
                table = table.set_column(index, name, _escape_formulas(table[index]))
        sink = pa.BufferOutputStream()
        options = arrow_csv.WriteOptions(include_header=False, batch_size=8192)
        arrow_csv.write_csv(table, sink, options)
        return sink.getvalue()

    def write(self, encoded: Any) -> None:
        self.file.write(encoded)

    def close(self) -> None:
        pass


def _escape_formulas(texts: Any) -> Any:
    """Prefix an apostrophe to each text that a spreadsheet program would evaluate."""
    compute = import_pyarrow("pyarrow.compute")
    is_formula = compute.and_not(
        compute.match_substring_regex(texts, FORMULA_START),
        compute.match_substring_regex(texts, SIGNED_NUMBER),
    )
    return compute.if_else(is_formula, compute.binary_join_element_wise("'", texts, ""), texts)


class ParquetWriter(Writer):
    supports_vectors = True

    def start(self) -> None:
        self._parquet = import_pyarrow("pyarrow.parquet")
        self._writer: Any = None
        self._pending: list[Any] = []
        self._pending_bytes = self._row_count = 0

    def encode(self, labels: Sequence[Any], scores: np.ndarray) -> Any:
        return self.build_table(labels, scores)

    def write(self, encoded: Any) -> None:
        self._pending.append(encoded)
        self._pending_bytes += encoded.nbytes
        self._row_count += encoded.num_rows
        if self._pending_bytes >= ROW_GROUP_BYTES:
            self._write_row_group()

    def close(self) -> None:
        if not (self._writer or self._pending):
            labels: list[Any] = [[] for _ in self.label_names]
            self._pending.append(self.build_table(labels, np.empty((0, self.score_count))))
        try:
            self._write_row_group()
            self._writer.add_key_value_metadata(build_parquet_metadata(self.names, self._row_count))
        finally:
            if self._writer:
                self._writer.close()

    def _write_row_group(self) -> None:
        tables, self._pending, self._pending_bytes = self._pending, [], 0
        if not tables:
            return
        if self._writer is None:  # scores neither repeat nor compress
            self._writer = self._parquet.ParquetWriter(
                self.file,
                tables[0].schema,
                use_dictionary=self.label_names,
                compression={
                    name: "snappy" if name in self.label_names else "none" for name in self.names
                },
            )
        schema = self._writer.schema  # a later file can store its labels in another type
        for table in tables:
            for expected, actual in zip(schema, table.schema, strict=True):
                if str(actual.type) == "string" != str(expected.type):
                    raise ValueError(
                        f"The labels in {expected.name!r} are {expected.type} in one file, and "
                        "text in a later one. Write the scores as CSV, which can hold both."
                    )
        tables = [table.cast(schema) for table in tables]
        self._writer.write_table(import_pyarrow().concat_tables(tables))


WRITERS: dict[str, type[Writer]] = {".npy": NpyWriter, ".parquet": ParquetWriter, ".csv": CsvWriter}


def get_writer_class(path: Path) -> type[Writer]:
    if path.suffix.lower() not in WRITERS:
        raise ValueError(f"The output name must end in one of {', '.join(WRITERS)}; got {path}.")
    return WRITERS[path.suffix.lower()]
