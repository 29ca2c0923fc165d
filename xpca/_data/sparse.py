"""Convert SciPy, CuPy and pydata sparse matrices to tables."""

from functools import partial
from typing import Any

import array_api_compat as compat

from xpca._core.columns import ColumnKeys, Columns
from xpca._data.integers import find_integer_ranges, get_array_extremes, has_64_bit_integers
from xpca._data.table import Table
from xpca._lib.array import get_working_dtype, is_numpy, is_sparse


def is_sparse_input(data: object) -> bool:
    """Return whether `sparse_to_table` accepts the type of `data`."""
    return is_sparse(data) or compat.is_pydata_sparse_array(data)


def sparse_to_table(data: Any, keys: ColumnKeys | None) -> Table:
    """Convert `data` to canonical floating-point CSR, without a copy if it is that already."""
    if len(data.shape) != 2:
        raise ValueError(f"A sparse matrix must have 2 dimensions; got shape {data.shape}.")
    if data.dtype.kind not in "biuf":
        raise TypeError(f"The data must hold real numbers; got dtype {data.dtype}.")
    matrix = (data if is_sparse(data) else _convert_pydata(data)).tocsr()
    columns = Columns(data.shape[1]).select(keys)

    integer_ranges = None
    is_on_host = is_numpy(matrix.data)
    if is_on_host and has_64_bit_integers(matrix.data) and matrix.shape[0]:
        first_row = matrix[:1].toarray()[0]
        integer_ranges = find_integer_ranges(first_row, partial(get_array_extremes, matrix))
    dtype = get_working_dtype(matrix.data)
    if matrix.dtype != dtype or (is_on_host and not matrix.data.flags.aligned):
        matrix = matrix.astype(dtype)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return Table(
        matrix,
        columns,
        has_unselected_columns=columns.selected is not None,
        integer_ranges=integer_ranges,
    )


def _convert_pydata(data: Any) -> Any:
    if data.fill_value != 0:
        raise ValueError(
            f"A sparse array must have fill_value=0; got {data.fill_value}. Pass data.todense()."
        )
    if not hasattr(data, "to_scipy_sparse"):  # the DOK format
        data = data.asformat("coo")
    if data.dtype == "float16":  # not supported by SciPy
        data = data.astype("float32")
    return data.to_scipy_sparse()
