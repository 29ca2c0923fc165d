"""Select the variables of a dataframe once, and read any range of its rows."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from xpca._core.columns import ColumnKeys, Columns
from xpca._core.value_checks import RowLocator, describe_row, format_labels
from xpca._data import vectors
from xpca._data.dataframe import as_dataframe, make_named_columns, wrap_like_dataframe
from xpca._data.frames.arrow import ArrowFrame
from xpca._data.frames.base import ColumnKind, Frame, VectorColumn, VectorType
from xpca._data.frames.pandas import PandasFrame
from xpca._data.frames.polars import PolarsFrame
from xpca._data.integers import find_integer_ranges
from xpca._data.table import IntegerRanges, Table, locate_offset_row
from xpca._lib.errors import ReadingWarning, warn

SAVED_INDEX_PREFIX = "__index_level_"


def _open_frame(data: Any) -> Frame:
    frame = as_dataframe(data)
    library = frame.implementation
    if library.is_pandas_like():
        return PandasFrame(frame)
    if library.is_pyarrow():
        return ArrowFrame(frame)
    return PolarsFrame(frame) if library.is_polars() else Frame(frame)


class DataFrameReader:
    """Reads the selected variables of a dataframe as floating-point arrays.

    Parameters
    ----------
    data : dataframe
    keys : column names or indices, or None
        The variables. None selects the only vector column if there is one, and otherwise every
        column that is not `reserved`.
    option_name : str
        The name of `keys` in error messages.
    reserved : collection of str
        Columns with another role, such as weights or labels.
    expected : Columns, optional
        The columns of a model or of an earlier chunk, whose vector lengths `data` must have.

    Attributes
    ----------
    columns : Columns
        The header and the variables, with the selected vector columns expanded.
    stored : Columns
        The columns of `data` that hold those variables.
    excluded : list of str
        The columns that were left out in favor of the only vector column.
    dtype : {numpy.float32, numpy.float64}
        The working dtype.
    """

    def __init__(
        self,
        data: Any,
        keys: ColumnKeys | None = None,
        option_name: str = "columns",
        reserved: Collection[str] = (),
        expected: Columns | None = None,
    ) -> None:
        self.frame = _open_frame(data)
        self.row_count = len(self.frame.frame)
        self.excluded: list[str] = []
        self.stored = make_named_columns(self.frame.frame.columns)
        self._header = self.stored.header or ()
        stored_keys = vectors.collapse_element_names(keys, self._header)
        if keys is None and reserved:
            stored_keys = [name for name in self._header if name not in reserved]
        self.stored = self.stored.select(stored_keys, option_name)
        kinds = dict(
            zip(self.stored.indices, self.frame.get_kinds(self.stored.selected), strict=True)
        )
        vector_types = {
            index: vector_type
            for index, kind in kinds.items()
            if kind is ColumnKind.OTHER and (vector_type := self._get_vector_type(index, expected))
        }
        if keys is None:
            self._select_default_columns(vector_types)
        self._set_dtype(kinds, vector_types)
        self._vectors = {
            index: self._make_vector_column(index, vector_type, expected)
            for index, vector_type in vector_types.items()
        }
        self.columns = self.stored
        self._order: list[int] | None = None  # of the variables among the values that are read
        if keys is not None and stored_keys is not keys:  # some keys are vector elements
            self._expand_vectors([keys] if isinstance(keys, str) else list(keys), option_name)  # type: ignore[arg-type]
        elif self._vectors:
            self._expand_vectors(None, option_name)

    def warn_excluded(self) -> None:
        """Warn about the columns in `excluded`, if any."""
        if self.excluded:
            (name,) = self.stored.labels
            warn(
                f"The vector column {name!r} is used as the data; excluded: "
                f"{format_labels(self.excluded)}. Set `columns` to select the variables.",
                ReadingWarning,
            )

    def read(self, rows: slice | None = None, locate_row: RowLocator = describe_row) -> Table:
        """Return `rows`, or all rows. `locate_row` describes a row of the whole dataframe."""
        rows = rows or slice(0, self.row_count)
        if rows.start:
            locate_row = partial(locate_offset_row, locate_row, rows.start)
        if self._vectors:
            values = self._read_with_vectors(rows, locate_row)
        else:
            values = self.frame.read_scalars(rows, self.stored.selected, self.dtype)
        return Table(
            values,
            self.columns,
            wrap=partial(wrap_like_dataframe, self.frame.frame),
            locate_row=locate_row,
            integer_ranges=self.find_integer_ranges(rows, values),
        )

    def find_integer_ranges(self, rows: slice, values: np.ndarray) -> IntegerRanges | None:
        """Return `Table.integer_ranges` of `rows`. `values` holds at least the first of them."""
        if not (self._integer_columns and len(values)):
            return None
        stored_indices = {
            variable: self._integer_columns[name]
            for variable, name in enumerate(self.columns.names or ())
            if name in self._integer_columns
        }
        return find_integer_ranges(
            values[0],
            lambda variable: self.frame.get_extremes(rows, stored_indices[variable]),
            stored_indices,
        )

    def is_zero_copy(self) -> bool:
        """Return whether `read` returns a view of all rows."""
        if not all(map(self.frame.is_one_buffer, self._vectors)):
            return False
        head = slice(0, 2)
        return bool(np.may_share_memory(self.read(head).values, self.read(head).values))

    def get_column_views(self) -> list[list[np.ndarray]] | None:
        """Return contiguous views of the variables for each chunk of rows, if all have one."""
        buffers = None if self._vectors else self.frame.get_column_buffers(self.stored.indices)
        if buffers is None or len({tuple(map(len, chunks)) for chunks in buffers}) > 1:
            return None
        chunks = [list(columns) for columns in zip(*buffers, strict=True) if len(columns[0])]
        return chunks if all(column.flags.contiguous for column in chunks[0]) else None

    def _get_vector_type(self, index: int, expected: Columns | None) -> VectorType | None:
        vector_type = self.frame.get_vector_type(index)
        if expected is None or (vector_type and vector_type.length is not None):
            return vector_type
        # A chunk without any vector has no length of its own, and in pandas no type either.
        length = vectors.count_elements(self._header[index], expected)
        if vector_type:
            return vector_type._replace(length=length or None)
        is_all_null = length and self.frame.frame[:, index].null_count() == self.row_count
        return VectorType(length, is_float32=True) if is_all_null else None

    def _select_default_columns(self, vector_types: dict[int, VectorType]) -> None:
        names = self.stored.names or ()
        if len(vector_types) == 1:
            (vector_name,) = (self._header[index] for index in vector_types)
            self.excluded = [name for name in names if name != vector_name]
            self.stored = self.stored.select([vector_name])
        elif 1 < len(vector_types) < len(names):
            vector_names = [self._header[index] for index in vector_types]
            raise ValueError(
                f"The data has several vector columns: {format_labels(vector_names)}. Select the "
                "variables with `columns`."
            )
        elif saved := [name for name in names if name.startswith(SAVED_INDEX_PREFIX)]:
            raise ValueError(
                f"Column {saved[0]!r} is a saved pandas index. Select the variables with `columns`."
            )

    def _set_dtype(self, kinds: dict[int, ColumnKind], vector_types: dict[int, VectorType]) -> None:
        self._integer_columns: dict[str, int] = {}
        is_float32 = all(vector_type.is_float32 for vector_type in vector_types.values())
        for index in self.stored.indices:
            kind = kinds[index]
            if kind is ColumnKind.FLOAT32 or index in vector_types:
                continue
            is_float32 = False
            if kind is ColumnKind.INTEGER:
                self._integer_columns[self._header[index]] = index
            elif kind is ColumnKind.OTHER:
                reason = self.frame.describe_unsupported(index)
                raise TypeError(f"Column {self._header[index]!r} {reason}")
        self.dtype: type[np.floating] = np.float32 if is_float32 else np.float64

    def _make_vector_column(
        self, index: int, vector_type: VectorType, expected: Columns | None
    ) -> VectorColumn:
        name = self._header[index]
        if not vector_type.length:
            raise ValueError(
                f"The length of vector column {name!r} is unknown: its first vector is empty, or "
                "it holds only nulls."
            )
        if expected is not None:
            vectors.check_vector_length(name, vector_type.length, expected)
        return VectorColumn(index, name, vector_type.length, self.dtype)

    def _expand_vectors(self, keys: Sequence[Any] | None, option_name: str) -> None:
        lengths = {index: column.length for index, column in self._vectors.items()}
        self.columns = vectors.expand_columns(self.stored, lengths, keys, option_name)
        if keys is not None:
            available = vectors.expand_columns(self.stored, lengths, None, option_name).indices
            if available != self.columns.indices:
                offsets = {index: offset for offset, index in enumerate(available)}
                self._order = [offsets[index] for index in self.columns.indices]

    def _read_with_vectors(self, rows: slice, locate_row: RowLocator) -> np.ndarray:
        blocks: list[np.ndarray] = []
        for is_vector, indices in groupby(self.stored.indices, self._vectors.__contains__):
            if is_vector:
                columns = (self._vectors[index] for index in indices)
                blocks += (self.frame.read_vectors(rows, column, locate_row) for column in columns)
            else:
                blocks.append(self.frame.read_scalars(rows, list(indices), self.dtype))
        values = blocks[0] if len(blocks) == 1 else np.hstack(blocks, dtype=self.dtype)
        return values if self._order is None else values[:, self._order]
