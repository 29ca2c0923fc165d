"""A dataframe, read by the same rules as a file with the same contents."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from xpca._core.columns import Columns
from xpca._core.value_checks import describe_row
from xpca._data.dataframe import as_dataframe, make_named_columns
from xpca._data.files.base import File, ReadPlan, RowBlock
from xpca._data.files.sheet_options import Sheet
from xpca._data.files.spreadsheet.cells import to_cell
from xpca._data.files.spreadsheet.columns import SAMPLE_ROW_COUNT, ColumnSample, is_identifier_name
from xpca._data.frames.reader import DataFrameReader
from xpca._data.vectors import make_element_names
from xpca._lib.parallel import Job


class DataFrameFile(File):
    takes_options = False
    row_count: int

    def __init__(self, data: Any) -> None:
        import narwhals as nw

        self.path, self.sheet, self._frame = Path("dataframe"), Sheet(""), as_dataframe(data)
        self._data, self.row_count = data, len(self._frame)
        header = make_named_columns(self._frame.columns).header or ()
        self._indices = {name: index for index, name in enumerate(header)}
        self._dtypes = dict(zip(header, self._frame.schema.dtypes(), strict=True))
        self._numeric_names = {
            name
            for name, dtype in self._dtypes.items()
            if dtype.is_numeric() or dtype == nw.Boolean or self._is_sparse(name)
        }
        vector_lengths = {}
        for name, dtype in self._dtypes.items():
            with suppress(TypeError):  # raised for any other column that is not numeric
                if dtype.is_nested() or dtype == nw.Object:
                    names = DataFrameReader(data, name).columns.names or ()
                    if name not in names:
                        vector_lengths[name] = len(names)
                        self._numeric_names |= {*make_element_names(name, len(names))}
        self.set_columns(header, vector_lengths)
        self._index_levels = {}
        index = nw.maybe_get_index(self._frame)
        if index is not None and (any(index.names) or index.tolist() != [*range(len(index))]):
            for level, name in enumerate(index.names):
                name = f"__index_level_{level}__" if name is None or name in header else str(name)
                self._index_levels[name] = index.get_level_values(level)
        self.index_names = tuple(self._index_levels)

    def _is_sparse(self, name: str) -> bool:
        return hasattr(self._frame[:0, self._indices[name]].to_native(), "sparse")

    def _get_values(self, name: str, stop: int | None = None) -> list[Any]:
        if name in self._index_levels:
            return list(self._index_levels[name][:stop].tolist())
        return list(self._frame[:stop, self._indices[name]].to_list())

    def is_text_column(self, name: str) -> bool:
        return name not in self._numeric_names

    def get_dtype(self, columns: Columns) -> np.dtype:
        if any(map(self.is_text_column, columns.names or ())):
            return np.dtype(np.float64)
        return np.dtype(DataFrameReader(self._data, columns.names).dtype)

    @cached_property
    def samples(self) -> list[ColumnSample]:
        names = [*(self.columns.header or ()), *self.index_names, *self.vector_lengths]
        return list(map(self._sample_column, names))

    def _sample_column(self, name: str) -> ColumnSample:
        dtype = self._dtypes.get(name)
        if name in self.vector_lengths or (dtype is not None and dtype.is_nested()):
            return ColumnSample(name, None, is_opaque=True)
        if name in self._numeric_names:
            if dtype is None:  # an element of a vector
                return ColumnSample(name, None)
            if not (dtype.is_integer() or is_identifier_name(name)):
                starts_empty = [*map(to_cell, self._get_values(name, 1))] == [""]
                is_empty = starts_empty and self._frame[:, self._indices[name]].is_null().all()
                return ColumnSample(name, [] if is_empty else None)
        values = self._get_values(name, SAMPLE_ROW_COUNT)
        if any(isinstance(value, list | dict | bytes | np.ndarray) for value in values):
            return ColumnSample(name, None, is_opaque=True)
        cells = list(map(to_cell, values))
        return ColumnSample(name, cells, self.row_count <= SAMPLE_ROW_COUNT)

    def iter_blocks(self, plan: ReadPlan, min_rows: int) -> Generator[Job[RowBlock]]:
        size = 8 * self.row_count * len(plan.columns.indices)
        yield Job(partial(self._read_block, plan), size, on_calling_thread=True)

    def _read_block(self, plan: ReadPlan) -> RowBlock:
        names, row_numbers = plan.columns.names or (), range(1, self.row_count + 1)
        labels = tuple(map(self._get_values, plan.labels))
        numeric = [index for index, name in enumerate(names) if name in self._numeric_names]
        if len(numeric) == len(names):
            values = DataFrameReader(self._data, names).read().values
            return RowBlock(values, row_numbers, labels)
        columns: list[Sequence[Any]] = [
            () if name in self._numeric_names else list(map(to_cell, self._get_values(name)))
            for name in names
        ]
        values, failures = plan.parser.parse_columns(columns, row_numbers)
        if numeric:
            reader = DataFrameReader(self._data, [names[index] for index in numeric])
            values[:, numeric] = reader.read().values
        return RowBlock(values, row_numbers, labels, failures)

    def describe_row(self, row_number: int, row_offset: int | None) -> str:
        return describe_row(row_number - 1)
