"""Convert pandas, Polars and Arrow dataframes to tables.

narwhals and the modules in `frames` are imported on first use, because narwhals is slow to import.
"""

import sys
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from xpca._core.columns import ColumnKeys, Columns
from xpca._core.value_checks import Labels
from xpca._data.table import Table


def is_dataframe(data: object) -> bool:
    """Return whether `data` is an eager dataframe or an Arrow record batch."""
    from narwhals.dependencies import is_into_dataframe

    return bool(is_into_dataframe(data)) or _is_record_batch(data)


def _is_record_batch(data: object) -> bool:
    return "pyarrow" in sys.modules and isinstance(data, sys.modules["pyarrow"].RecordBatch)


def make_named_columns(names: Iterable[object]) -> Columns:
    """Return columns with the header `names`, which must be unique as strings."""
    header = tuple(map(str, names))
    if len(set(header)) < len(header):
        duplicate = next(name for name, count in Counter(header).items() if count > 1)
        raise ValueError(f"More than one column is named {duplicate!r}. Rename them.")
    return Columns(len(header), header)


def as_dataframe(data: Any) -> Any:
    """Wrap a dataframe in narwhals."""
    import narwhals as nw

    if _is_record_batch(data):
        data = sys.modules["pyarrow"].table(data)
    return nw.from_native(data, eager_only=True)


def dataframe_to_table(
    data: Any,
    keys: ColumnKeys | None,
    option_name: str = "columns",
    reserved: Collection[str] = (),
    expected: Columns | None = None,
) -> Table:
    """Convert all rows of a dataframe. The arguments are those of `DataFrameReader`."""
    from xpca._data.frames.reader import DataFrameReader

    reader = DataFrameReader(data, keys, option_name, reserved, expected)
    reader.warn_excluded()
    return reader.read()


def wrap_like_dataframe(frame: Any, values: np.ndarray, names: Labels) -> Any:
    """Return `values` in the library, and with the index, of the narwhals dataframe `frame`."""
    import narwhals as nw

    if values.ndim > 2:  # a batch of results has no dataframe form
        return values
    native, header = frame.to_native(), list(map(str, names))
    if not frame.implementation.is_pandas_like():
        return nw.from_numpy(values, schema=header, backend=frame.implementation).to_native()
    # Keep the original column labels if they match, since they may be numbers or tuples.
    is_same_header = len(header) == native.shape[1] and list(map(str, native.columns)) == header
    columns = native.columns if is_same_header else header
    library = frame.implementation.to_native_namespace()
    return library.DataFrame(values, index=native.index, columns=columns, copy=False)
