"""Column access for Arrow tables."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpca._core.value_checks import RowLocator
from xpca._data.frames.base import ColumnKind, Frame, VectorColumn, VectorType
from xpca._data.vectors import make_ragged_error


class ArrowFrame(Frame):
    """A `pyarrow.Table`."""

    def get_kinds(self, indices: Sequence[int] | None) -> list[ColumnKind]:
        types = self.native.schema.types
        return [classify_arrow_type(types[index]) for index in indices or range(len(types))]

    def get_dtype_name(self, index: int) -> str:
        return str(self.native.schema.types[index])

    def read_scalars(self, rows: slice, indices: Sequence[int] | None, dtype: Any) -> np.ndarray:
        table = self.native[rows]
        return arrow_to_numpy(table if indices is None else table.select(list(indices)), dtype)

    def get_extremes(self, rows: slice, index: int) -> tuple[Any, Any]:
        return get_arrow_extremes(self.native[index][rows])

    def get_vector_type(self, index: int) -> VectorType | None:
        return get_arrow_vector_type(self.native[index])

    def read_vectors(self, rows: slice, column: VectorColumn, locate_row: RowLocator) -> np.ndarray:
        return read_arrow_vectors(self.native[column.index][rows], column, locate_row)

    def is_one_buffer(self, index: int) -> bool:
        return is_one_arrow_buffer(self.native[index])

    def get_column_buffers(self, indices: Sequence[int]) -> list[list[np.ndarray]] | None:
        columns = [self.native[index] for index in indices]
        if not all(map(_supports_dlpack, columns)):
            return None
        return [[np.from_dlpack(chunk) for chunk in column.chunks] for column in columns]


def classify_arrow_type(arrow_type: Any) -> ColumnKind:
    """Return how a column of `arrow_type` is converted."""
    types = sys.modules["pyarrow"].types
    if types.is_floating(arrow_type):
        return ColumnKind.FLOAT64 if arrow_type.bit_width == 64 else ColumnKind.FLOAT32
    if types.is_integer(arrow_type) or types.is_decimal(arrow_type):
        return ColumnKind.INTEGER
    if types.is_boolean(arrow_type) or types.is_null(arrow_type):
        return ColumnKind.FLOAT64
    return ColumnKind.OTHER


def arrow_to_numpy(table: Any, dtype: Any) -> np.ndarray:
    """Copy a table of scalar numeric columns to a column-major array. Nulls become NaN."""
    values = np.empty((table.num_rows, table.num_columns), dtype, order="F")
    for output, column in zip(values.T, table.itercolumns(), strict=True):
        copy_arrow_column(column, output)
    return values


def copy_arrow_column(column: Any, output: np.ndarray) -> None:
    """Copy a numeric `ChunkedArray` into `output`. Nulls become NaN."""
    start = 0
    for chunk in column.chunks:
        stop = start + len(chunk)
        output[start:stop] = _convert_array(chunk)
        start = stop


def get_arrow_extremes(column: Any) -> tuple[Any, Any]:
    """Return the exact minimum and maximum of an integer or decimal column."""
    if sys.modules["pyarrow"].types.is_decimal(column.type) and column.type.bit_width < 128:
        return None, None  # `min_max` has no kernel for these types
    extremes = importlib.import_module("pyarrow.compute").min_max(column).as_py()
    return extremes["min"], extremes["max"]


def is_arrow_vector(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is a list of numbers, or a tensor that is stored as one."""
    types = sys.modules["pyarrow"].types
    storage_type = getattr(arrow_type, "storage_type", arrow_type)
    list_tests = types.is_list, types.is_large_list, types.is_fixed_size_list
    return (
        any(is_list(storage_type) for is_list in list_tests)
        and not types.is_null(storage_type.value_type)
        and classify_arrow_type(storage_type.value_type) is not ColumnKind.OTHER
    )


def get_arrow_vector_type(column: Any) -> VectorType | None:
    """Return the vector type of a `ChunkedArray`, or None if it is not a vector column."""
    if not is_arrow_vector(column.type):
        return None
    storage_type = getattr(column.type, "storage_type", column.type)
    length = getattr(storage_type, "list_size", None)
    if length is None:
        vectors = (vector for chunk in column.chunks for vector in _get_storage(chunk))
        length = next((len(vector) for vector in vectors if vector.is_valid), None)
    return VectorType(length, classify_arrow_type(storage_type.value_type) is ColumnKind.FLOAT32)


def is_one_arrow_buffer(column: Any) -> bool:
    """Return whether a `ChunkedArray` has one chunk and no nulls."""
    return column.num_chunks == 1 and not column.null_count


def read_arrow_vectors(chunked: Any, column: VectorColumn, locate_row: RowLocator) -> np.ndarray:
    """Return a vector column as an array (n, length): a view for one chunk without nulls."""
    chunks = [_get_storage(chunk) for chunk in chunked.chunks if len(chunk)]
    if len(chunks) == 1 and not chunks[0].null_count:
        values = _flatten_vectors(chunks[0], column, locate_row, 0)
        is_numeric = values.dtype.kind in "iu" or values.dtype == column.dtype
        return values if is_numeric else values.astype(column.dtype)
    values, start = np.full((len(chunked), column.length), np.nan, column.dtype), 0
    for chunk in chunks:
        block = values[start : start + len(chunk)]
        is_valid = _convert_array(chunk.is_valid()) > 0 if chunk.null_count else slice(None)
        block[is_valid] = _flatten_vectors(chunk, column, locate_row, start)
        start += len(chunk)
    return values


def _flatten_vectors(
    chunk: Any, column: VectorColumn, locate_row: RowLocator, start: int
) -> np.ndarray:
    """Return the non-null vectors of `chunk`, whose first row is `start`."""
    if not hasattr(chunk.type, "list_size"):
        lengths = _convert_array(chunk.value_lengths())  # NaN for a null vector
        is_ragged = (lengths != column.length) & ~np.isnan(lengths)
        if is_ragged.any():
            row = int(np.argmax(is_ragged))
            location = locate_row(start + row)
            raise make_ragged_error(column.name, location, int(lengths[row]), column.length)
    return _convert_array(chunk.flatten()).reshape(-1, column.length)


def _get_storage(chunk: Any) -> Any:
    return getattr(chunk, "storage", chunk)


def _supports_dlpack(array: Any) -> bool:
    return not array.null_count and _has_numpy_dtype(array)


def _has_numpy_dtype(array: Any) -> bool:
    return str(array.type).startswith(("halffloat", "float", "double", "int", "uint"))


def _convert_array(array: Any) -> np.ndarray:
    if not _has_numpy_dtype(array):
        array = array.cast("float64")  # NumPy would get decimals and booleans as objects
    # Prefer DLPack: `to_numpy` imports pandas, which takes 40 MB.
    return np.asarray(
        array.to_numpy(zero_copy_only=False) if array.null_count else np.from_dlpack(array)
    )
