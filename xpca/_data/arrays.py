"""Convert array API arrays and lists of rows to tables."""

__lazy_modules__ = ["decimal"]

import sys
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from numbers import Integral, Real
from typing import Any

import array_api_compat as compat
import numpy as np

from xpca._core.columns import ColumnKeys, Columns
from xpca._data.integers import check_integer_ranges, find_integer_ranges, get_array_extremes
from xpca._data.table import IntegerRanges, Table
from xpca._lib.array import Array, get_namespace, has_non_numpy_dtype


def is_array(data: object) -> bool:
    """Return whether `data` is an in-memory array, a list or a tuple."""
    if isinstance(data, (np.ndarray, list, tuple)):
        return True
    return compat.is_array_api_obj(data) and not compat.is_dask_array(data)


def is_list_of_tables(data: object) -> bool:
    """Return whether `data` is a list of chunks, as opposed to a list of rows."""
    if not isinstance(data, list | tuple):
        return False
    # An empty list may be a chunk with no rows.
    first = next((item for item in data if not (isinstance(item, list) and not item)), None)
    if isinstance(first, list | tuple):
        return bool(first) and (isinstance(first[0], list | tuple) or _get_ndim(first[0]) > 0)
    return _get_ndim(first) > 1


def _get_ndim(item: object) -> int:
    return len(getattr(item, "shape", ()))


def array_to_table(data: Any, keys: ColumnKeys | None) -> Table:
    """Convert an array or a list of rows, and select the columns `keys`."""
    values = as_real_array(_stack_rows(data) if isinstance(data, (list, tuple)) else data)
    columns = Columns(values.shape[-1]).select(keys)
    return Table(
        values,
        columns,
        has_unselected_columns=columns.selected is not None,
        integer_ranges=None if values is data else _find_converted_integers(data, values),
    )


def as_real_array(x: Array) -> Array:
    """Return `x` as a plain real array of shape (..., n, m), without a copy if it is one."""
    if x.ndim < 2:
        raise ValueError(
            f"The data must have at least 2 dimensions; got shape {tuple(x.shape)}. "
            "Reshape it to (n, 1) if it is one column, or to (1, m) if it is one row."
        )
    if isinstance(x, np.ndarray):
        x = _fill_masked(x) if _is_masked(x) else np.asarray(x)
        if x.dtype.kind in "OSUT":
            x = _convert_objects(x)
        elif x.dtype.kind == "V" and has_non_numpy_dtype(x):  # such as JAX's bfloat16
            x = x.astype(np.float32)
        is_real = x.dtype.kind in "biuf"
    else:
        if "sparse" in str(getattr(x, "layout", "")):
            raise TypeError("Sparse tensors are not supported. Pass a SciPy or CuPy sparse matrix.")
        kinds = "bool", "integral", "real floating"
        is_real = has_non_numpy_dtype(x) or get_namespace(x).isdtype(x.dtype, kinds)
    if not is_real:
        suggestion = "Convert it to a floating-point dtype."
        if "complex" in str(x.dtype):
            suggestion = "Pass the real and imaginary parts as separate columns, or the magnitudes."
        raise TypeError(f"The data must hold real numbers; got dtype {x.dtype}. {suggestion}")
    return x


def _is_masked(x: object) -> bool:
    return "numpy.ma" in sys.modules and isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x)


def _fill_masked(x: Any) -> np.ndarray:
    """Return a copy with NaN in place of each masked value."""
    values = np.asarray(x)
    return np.where(x.mask, np.nan, values) if values.dtype.kind in "biufO" else values


def _stack_rows(rows: Sequence[Any]) -> np.ndarray:
    if is_list_of_tables(rows):
        raise TypeError(
            "Expected one matrix; got a list of matrices. Concatenate their rows, or stack them "
            "into one array of shape (..., n, m) to process them as a batch."
        )
    try:
        x = np.ma.array(rows) if any(map(_is_masked, rows)) else np.asarray(rows)
    except ValueError as error:
        lengths = [len(row) if hasattr(row, "__len__") else 1 for row in rows]
        for index, length in enumerate(lengths):
            if length != lengths[0]:
                raise ValueError(
                    f"Row {index} has {length} values, but row 0 has {lengths[0]}. "
                    "All rows must have the same length."
                ) from error
        raise ValueError(f"The rows cannot be converted to an array: {error}") from error
    # NumPy converts every value to a string if one is, which would hide its location.
    return np.asarray(rows, dtype=object) if x.dtype.kind in "SU" else x


def _convert_objects(x: np.ndarray) -> np.ndarray:
    for index, value in np.ndenumerate(x):
        if value is not None and not isinstance(value, Real | Decimal | np.bool_):
            *batch_index, row, column = map(int, index)
            element = f" of batch element {batch_index}" if batch_index else ""
            description = f"the string {str(value)!r}" if isinstance(value, str) else repr(value)
            raise TypeError(
                f"Column {column}, row {row}{element} (counting from 0) holds {description}, but "
                "PCA requires real numbers. Convert or remove that column."
            )
    return x.astype(np.float64)


def _find_converted_integers(data: Any, values: np.ndarray) -> IntegerRanges | None:
    """Return the large integer columns of `data` that are floats in its conversion `values`."""
    if values.dtype.kind != "f" or not values.size:
        return None
    dtype_kind = data.dtype.kind if isinstance(data, np.ndarray) else "O"
    if dtype_kind not in "iuO":
        return None
    if values.ndim > 2:
        for element in np.ndindex(values.shape[:-2]):
            ranges = _find_converted_integers(data[element], values[element])
            check_integer_ranges(ranges or {}, range(values.shape[-1]))
        return None
    get_extremes = _get_object_extremes if dtype_kind == "O" else get_array_extremes
    return find_integer_ranges(values[0], partial(get_extremes, data))


def _get_object_extremes(rows: Any, index: int) -> tuple[Any, Any]:
    column = (row[index] for row in rows)
    integers = [
        int(value)
        for value in column
        if isinstance(value, Integral) or (isinstance(value, Decimal) and value.is_finite())
    ]
    return min(integers, default=None), max(integers, default=None)
