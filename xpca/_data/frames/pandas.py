"""Column access for pandas dataframes."""

import math
import sys
from collections.abc import Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from xpca._core.value_checks import RowLocator
from xpca._data.frames.arrow import get_arrow_vector_type, is_one_arrow_buffer, read_arrow_vectors
from xpca._data.frames.base import ColumnKind, Frame, VectorColumn, VectorType
from xpca._data.vectors import make_ragged_error

NUMPY_COLUMN_KINDS: dict[np.dtype[Any], ColumnKind] = {
    np.dtype(np.float32): ColumnKind.FLOAT32,
    np.dtype(np.float64): ColumnKind.FLOAT64,
    np.dtype(np.bool_): ColumnKind.FLOAT64,
    **{np.dtype(code): ColumnKind.INTEGER for code in np.typecodes["AllInteger"]},
}


class PandasFrame(Frame):
    """A dataframe with the pandas API."""

    @cached_property
    def _dtypes(self) -> list[Any]:
        return self.native.dtypes.tolist()  # type: ignore[no-any-return]

    def _get_dtypes(self, indices: Sequence[int] | None) -> list[Any]:
        return self._dtypes if indices is None else [self._dtypes[index] for index in indices]

    def get_kinds(self, indices: Sequence[int] | None) -> list[ColumnKind]:
        # narwhals formats the name of each dtype, which takes longer than reading a short column.
        dtypes = self._get_dtypes(indices)
        if all(isinstance(dtype, np.dtype) and dtype in NUMPY_COLUMN_KINDS for dtype in dtypes):
            return [NUMPY_COLUMN_KINDS[dtype] for dtype in dtypes]
        return super().get_kinds(indices)

    def describe_unsupported(self, index: int) -> str:
        if hasattr(self.native.iloc[:, index], "sparse"):
            return "is sparse. Pass frame.sparse.to_coo(), or make it dense."
        return super().describe_unsupported(index)

    def read_scalars(self, rows: slice, indices: Sequence[int] | None, dtype: Any) -> np.ndarray:
        native = self.native
        if rows.stop - rows.start != len(native):
            native = native.iloc[rows]
        if indices is not None:
            native = native.iloc[:, list(indices)]
        # With `na_value`, pandas copies even NumPy-backed columns in order to search them.
        if all(isinstance(column_dtype, np.dtype) for column_dtype in self._get_dtypes(indices)):
            return native.to_numpy(dtype)  # type: ignore[no-any-return]
        return native.to_numpy(dtype, na_value=np.nan)  # type: ignore[no-any-return]

    def get_vector_type(self, index: int) -> VectorType | None:
        series = self.native.iloc[:, index]
        if hasattr(series.dtype, "pyarrow_dtype"):
            return get_arrow_vector_type(_get_arrow_column(series))
        if series.dtype != object:
            return None
        objects = series.to_numpy()
        first: Any = next((value for value in objects if not _is_null(value)), None)
        if not (_is_vector(first) and len(first) and _is_number(first[0])):
            return None
        dtypes = {getattr(value, "dtype", None) for value in objects if _is_vector(value)}
        return VectorType(len(first), dtypes <= {np.dtype(np.float16), np.dtype(np.float32)})

    def read_vectors(self, rows: slice, column: VectorColumn, locate_row: RowLocator) -> np.ndarray:
        series = self.native.iloc[rows, column.index]
        if hasattr(series.dtype, "pyarrow_dtype"):
            return read_arrow_vectors(_get_arrow_column(series), column, locate_row)
        values = np.empty((len(series), column.length), column.dtype)
        for row, vector in enumerate(series.to_numpy()):
            if _is_vector(vector) and len(vector) != column.length:
                raise make_ragged_error(column.name, locate_row(row), len(vector), column.length)
            if _is_null(vector):
                values[row] = np.nan
            elif not _copy_vector(vector, values, row):
                raise TypeError(
                    f"Column {column.name!r} holds {vector!r:.60} in {locate_row(row)}; expected a "
                    "vector of real numbers."
                )
        return values

    def is_one_buffer(self, index: int) -> bool:
        series = self.native.iloc[:, index]
        is_arrow = hasattr(series.dtype, "pyarrow_dtype")
        return is_arrow and is_one_arrow_buffer(_get_arrow_column(series))

    def get_column_buffers(self, indices: Sequence[int]) -> list[list[np.ndarray]] | None:
        columns = [column for _, column in self.native.items()]
        is_numpy_backed = all(isinstance(columns[index].dtype, np.dtype) for index in indices)
        if not (self.frame.implementation.is_pandas() and is_numpy_backed):
            return None
        return [[columns[index].to_numpy()] for index in indices]


def _get_arrow_column(series: Any) -> Any:
    return series.array.__arrow_array__()


def _is_vector(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _is_number(value: object) -> bool:
    return value is None or isinstance(value, Real | np.bool_)


def _is_null(value: object) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or value is sys.modules["pandas"].NA


def _copy_vector(vector: Any, values: np.ndarray, row: int) -> bool:
    """Copy `vector` to ``values[row]``, and return whether it is a vector of real numbers."""
    if not _is_vector(vector):
        return False
    try:
        array = np.asarray(vector)
    except ValueError:  # nested lists of unequal lengths
        return False
    if array.ndim != 1 or not (array.dtype.kind in "biuf" or all(map(_is_number, array))):
        return False
    values[row] = array
    return True
