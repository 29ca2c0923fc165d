"""Column access through narwhals, which the library-specific subclasses refine."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from xpca._core.value_checks import RowLocator


class ColumnKind(Enum):
    """How a column is converted to floating point."""

    FLOAT32 = auto()  # float32 or narrower
    FLOAT64 = auto()  # also booleans, and columns that hold only nulls
    INTEGER = auto()  # also decimals, which may hold integers that float64 rounds
    OTHER = auto()  # a vector column, or not numeric


class VectorType(NamedTuple):
    """The type of a vector column."""

    length: int | None  # None if it is not fixed by the type, and there is no vector
    is_float32: bool  # float32 or narrower


class VectorColumn(NamedTuple):
    """A vector column that is selected for reading."""

    index: int  # type: ignore[assignment]
    name: str
    length: int
    dtype: type[np.floating]


class Frame:
    """A dataframe of any library that narwhals supports. Nulls are read as NaN."""

    def __init__(self, frame: Any) -> None:
        self.frame = frame
        self.native = frame.to_native()

    def get_kinds(self, indices: Sequence[int] | None) -> list[ColumnKind]:
        """Classify the columns `indices`, or all columns."""
        frame = self.frame if indices is None else self.frame[:0, list(indices)]
        dtypes = frame.schema.dtypes()
        examples = {type(dtype): dtype for dtype in dtypes}
        kinds = {dtype_class: _classify_dtype(dtype) for dtype_class, dtype in examples.items()}
        return [kinds[type(dtype)] for dtype in dtypes]

    def describe_unsupported(self, index: int) -> str:
        """Return the predicate of the error message for a column that is not numeric."""
        return (
            f"has dtype {self.get_dtype_name(index)}, but PCA requires real numbers. Convert it to "
            "float, or select the other variables with `columns`."
        )

    def get_dtype_name(self, index: int) -> str:
        """Return the dtype of a column, for messages."""
        return str(self.frame[:, index].dtype)

    def read_scalars(self, rows: slice, indices: Sequence[int] | None, dtype: Any) -> np.ndarray:
        """Return numeric columns as an array, which is a view if they are one block of `dtype`."""
        import narwhals as nw

        frame = self.frame[rows, slice(None) if indices is None else list(indices)]
        target = nw.Float32() if dtype is np.float32 else nw.Float64()
        if set(frame.schema.dtypes()) != {target}:
            frame = frame.select(nw.all().cast(target))
        return frame.to_numpy()  # type: ignore[no-any-return]

    def get_extremes(self, rows: slice, index: int) -> tuple[Any, Any]:
        """Return the exact minimum and maximum of an integer column."""
        column = self.frame[rows, index]
        return column.min(), column.max()

    def get_vector_type(self, index: int) -> VectorType | None:
        """Return the type of a vector column, or None for any other column."""
        return None

    def read_vectors(self, rows: slice, column: VectorColumn, locate_row: RowLocator) -> np.ndarray:
        """Return a vector column as a real array (n, length), which is a view if possible."""
        raise NotImplementedError

    def is_one_buffer(self, index: int) -> bool:
        """Return whether a vector column is stored in one piece, without null vectors."""
        return False

    def get_column_buffers(self, indices: Sequence[int]) -> list[list[np.ndarray]] | None:
        """Return zero-copy views of the chunks of each column, or None if any needs a copy."""
        return None


def _classify_dtype(dtype: Any) -> ColumnKind:
    import narwhals as nw

    if dtype.is_float():
        return ColumnKind.FLOAT64 if dtype == nw.Float64 else ColumnKind.FLOAT32
    if dtype.is_numeric():
        return ColumnKind.INTEGER
    return ColumnKind.FLOAT64 if dtype == nw.Boolean else ColumnKind.OTHER
