"""Column access for Polars dataframes."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpca._core.value_checks import RowLocator
from xpca._data.frames.base import Frame, VectorColumn, VectorType
from xpca._data.vectors import make_ragged_error


class PolarsFrame(Frame):
    """A `polars.DataFrame`."""

    def read_scalars(self, rows: slice, indices: Sequence[int] | None, dtype: Any) -> np.ndarray:
        polars = sys.modules["polars"]
        frame = self.native if indices is None else self.native[:, list(indices)]
        frame = frame.slice(rows.start, rows.stop - rows.start)
        target = polars.Float32 if dtype is np.float32 else polars.Float64
        if any(column_dtype != target for column_dtype in frame.dtypes):
            frame = frame.cast(target)
        return frame.to_numpy()  # type: ignore[no-any-return]

    def get_vector_type(self, index: int) -> VectorType | None:
        polars, series = sys.modules["polars"], self.native.to_series(index)
        dtype = series.dtype
        if isinstance(dtype, polars.List):
            lengths = series.list.len().drop_nulls()
            length, dtype = (lengths[0] if len(lengths) else None), dtype.inner
        elif isinstance(dtype, polars.Array):
            length = math.prod(dtype.shape)
            while isinstance(dtype, polars.Array):
                dtype = dtype.inner
        else:
            return None
        if not (dtype.is_float() or dtype.is_integer() or dtype == polars.Boolean):
            return None
        return VectorType(length, dtype.is_float() and dtype != polars.Float64)

    def read_vectors(self, rows: slice, column: VectorColumn, locate_row: RowLocator) -> np.ndarray:
        series = self.native.to_series(column.index)[rows]
        if isinstance(series.dtype, sys.modules["polars"].List):
            lengths = series.list.len()
            if len(ragged_rows := (lengths != column.length).arg_true()):
                row = ragged_rows[0]
                raise make_ragged_error(column.name, locate_row(row), lengths[row], column.length)
            series = series.list.to_array(column.length)
        values: np.ndarray = series.to_numpy().reshape(len(series), column.length)
        if series.null_count():  # the storage of a null vector holds arbitrary values
            values = values.astype(column.dtype)
            values[series.is_null().to_numpy()] = np.nan
        return values if values.dtype.kind in "iu" else values.astype(column.dtype, copy=False)

    def is_one_buffer(self, index: int) -> bool:
        series = self.native.to_series(index)
        return series.n_chunks() == 1 and not series.null_count()

    def get_column_buffers(self, indices: Sequence[int]) -> list[list[np.ndarray]] | None:
        columns = (self.native.to_series(index).get_chunks() for index in indices)
        try:
            return [[chunk.to_numpy(allow_copy=False) for chunk in chunks] for chunks in columns]
        except RuntimeError:  # nulls and booleans require a copy
            return None
