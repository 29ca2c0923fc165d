"""Detect integer columns whose variation is lost in the conversion to float64.

Such a column has a small range around a magnitude above 2**53, so every value is large. Only
columns whose first value is large or missing are therefore scanned. The ranges of chunks are
merged before the check, because one chunk may have a small range in a column that does not.
"""

__lazy_modules__ = ["decimal"]

from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import reduce
from numbers import Integral
from typing import Any

import numpy as np

from xpca._backends.transfer import as_kernel_array
from xpca._core.value_checks import Labels, is_integer_range_resolved, make_integer_precision_error
from xpca._data.table import IntegerRange, IntegerRanges, Table
from xpca._lib.array import Array, get_namespace, is_numpy, to_host
from xpca._lib.errors import PrecisionWarning, warn
from xpca._lib.tracing import is_traced

SIGNIFICAND_BITS = 53
LARGE_MAGNITUDE = 2.0 ** (SIGNIFICAND_BITS - 1)
_REASON = "float64 cannot tell apart"


def has_64_bit_integers(values: Array) -> bool:
    """Return whether the dtype of `values` is int64 or uint64."""
    if is_numpy(values):
        return bool(values.dtype.kind in "iu" and values.itemsize == 8)
    return "int64" in str(values.dtype)


def find_integer_ranges(
    first_row: np.ndarray,
    get_extremes: Callable[[int], tuple[Any, Any]],
    indices: Iterable[int] | None = None,
) -> IntegerRanges | None:
    """Return `Table.integer_ranges` for data that a reader has converted to float.

    Parameters
    ----------
    first_row : ndarray of shape (width,)
        The first row of `Table.values`.
    get_extremes : callable
        Returns the exact minimum and maximum of a column, or a pair of None if it has no values.
    indices : iterable of int, optional
        The integer columns. By default, all columns.
    """
    may_be_large = _may_be_large(first_row)
    if not may_be_large.any():
        return None
    ranges: dict[int, IntegerRange | None] = {}
    for index in range(len(first_row)) if indices is None else indices:
        if may_be_large[index]:
            minimum, maximum = get_extremes(index)
            if isinstance(minimum, Integral | Decimal):
                ranges[index] = IntegerRange(int(minimum), int(maximum))
            else:
                ranges[index] = None
    return ranges


def get_array_extremes(values: Any, index: int) -> tuple[Any, Any]:
    """Return the minimum and maximum of one column of a masked or sparse matrix."""
    column = values[:, [index]]
    return column.min(), column.max()


def get_integer_ranges(table: Table) -> IntegerRanges:
    """Return the ranges of the large integer variables of `table`, by variable index."""
    ranges, values = table.integer_ranges, table.values
    if _is_readable_int64(values) and values.ndim == 2:
        values = as_kernel_array(values, "auto")

        def get_extremes(index: int) -> tuple[Any, Any]:
            column = to_host(values[:, index])
            return column.min(), column.max()

        ranges = find_integer_ranges(to_host(values[0, :]), get_extremes, table.pending_selection)
    if not ranges:
        return {}
    if (selection := table.pending_selection) is not None:
        ranges = {
            variable: ranges[index] for variable, index in enumerate(selection) if index in ranges
        }
    return reduce(merge_integer_ranges, map(get_integer_ranges, table.continuation), ranges)


def _is_readable_int64(values: Array) -> bool:
    return has_64_bit_integers(values) and 0 not in values.shape and not is_traced(values)


def _may_be_large(values: np.ndarray) -> np.ndarray:
    return ~(np.abs(values.astype(np.float64)) < LARGE_MAGNITUDE)  # NaN is included


def merge_integer_ranges(left: IntegerRanges, right: IntegerRanges) -> IntegerRanges:
    """Merge the ranges of two chunks. A column that is absent from either has a small value."""
    merged = {}
    for index in left.keys() & right.keys():
        first, second = left[index], right[index]
        if first is None or second is None:
            merged[index] = first or second
        else:
            merged[index] = IntegerRange(
                min(first.minimum, second.minimum), max(first.maximum, second.maximum)
            )
    return merged


def check_integer_ranges(ranges: IntegerRanges, labels: Labels, is_partial: bool = False) -> None:
    """Raise `ValueError` if float64 does not resolve a range.

    If `is_partial`, only warn: the rows may be merged with others that widen the range.
    """
    for index, extremes in sorted(ranges.items()):
        if extremes is None or extremes.minimum == extremes.maximum:
            continue
        magnitude = max(-extremes.minimum, extremes.maximum)
        spread = extremes.maximum - extremes.minimum
        if not is_integer_range_resolved(magnitude, spread, SIGNIFICAND_BITS):
            error = make_integer_precision_error(labels[index], _REASON)
            if not is_partial:
                raise error
            warn(str(error), PrecisionWarning)


def check_table_integers(table: Table, is_partial: bool = False) -> None:
    """Apply `check_integer_ranges` to a matrix, or to each element of a batch."""
    values = table.values
    if not (table.integer_ranges or has_64_bit_integers(values)):
        return
    labels = table.columns.labels
    if values.ndim == 2:
        if ranges := get_integer_ranges(table):
            check_integer_ranges(ranges, labels, is_partial)
    elif _is_readable_int64(values):
        values = as_kernel_array(values, "auto")
        if _may_be_large(to_host(table.select_columns(values[..., 0, :]))).any():
            xp = get_namespace(values)
            minimum, maximum = (
                to_host(table.select_columns(reduction(values, axis=-2))).reshape(-1, len(labels))
                for reduction in (xp.min, xp.max)
            )
            check_integer_ranges(_find_narrowest_ranges(minimum, maximum), labels, is_partial)


def _find_narrowest_ranges(minimum: np.ndarray, maximum: np.ndarray) -> IntegerRanges:
    """Return the nonzero range of each column (element_count, m) that is relatively smallest."""
    magnitude = np.abs(maximum.astype(np.float64))
    relative_spread = (maximum.astype(np.float64) - minimum) / np.maximum(magnitude, 1)
    is_candidate = (maximum > minimum) & (magnitude > LARGE_MAGNITUDE)
    elements = np.argmin(np.where(is_candidate, relative_spread, np.inf), axis=0)
    return {
        index: IntegerRange(int(minimum[element, index]), int(maximum[element, index]))
        for index, element in enumerate(elements)
    }
