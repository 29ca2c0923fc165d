"""The in-memory representation of a dataset, or of one chunk of it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpca._core.columns import Columns
from xpca._core.value_checks import Labels, RowLocator, describe_row
from xpca._core.weights import Missing
from xpca._lib.array import Array, get_dense_template, get_namespace, is_sparse, take_columns


class IntegerRange(NamedTuple):
    """The exact extremes of an integer column."""

    minimum: int
    maximum: int


# By column index. None stands for an integer column whose values are all missing.
type IntegerRanges = Mapping[int, IntegerRange | None]


def _return_values(values: Array, names: Labels) -> Array:
    return values


class Table(NamedTuple):
    """A matrix or a batch of matrices, with its selected columns, weights and labels."""

    values: Array  # (..., n, width); read-only, since it may be the caller's memory
    columns: Columns
    # True if `values` has the layout of the input, and `columns.selected` is still to be applied.
    has_unselected_columns: bool = False
    wrap: Callable[[Array, Labels], Any] = _return_values  # puts results in the input's container
    locate_row: RowLocator = describe_row
    row_labels: tuple[Any, ...] = ()  # label columns, each a list or an Arrow array
    weights: Array | None = None  # (..., n), not yet validated
    missing: Missing = "raise"
    continuation: tuple["Table", ...] = ()  # further rows; see `ChunkOptions.allow_continuation`
    # False if the producer may overwrite `values` and `weights` when it yields its next chunk.
    owns_memory: bool = True
    # Large integer columns of `values`, before their conversion to float. See `integers.py`.
    integer_ranges: IntegerRanges | None = None

    @property
    def template(self) -> Array:
        """A dense array with the namespace, device, dtype and batch axes of `values`."""
        return self.values if type(self.values) is np.ndarray else get_dense_template(self.values)

    @property
    def is_unweighted(self) -> bool:
        """Whether every row has weight 1 and missing values are errors."""
        return self.weights is None and self.missing == "raise"

    @property
    def pending_selection(self) -> tuple[int, ...] | None:
        """The indices of the variables in `values`, or None if `values` holds exactly those."""
        return self.columns.selected if self.has_unselected_columns else None

    def select_columns(self, rows: Array | None = None) -> Array:
        """Return the variables of `values`, or of other `rows` with the same column layout."""
        rows = self.values if rows is None else rows
        if not self.has_unselected_columns:
            return rows
        indices = list(self.columns.indices)
        if is_sparse(rows):
            selected = rows[:, indices]
            selected.sort_indices()
            return selected
        return take_columns(rows, indices)

    def with_columns(self, columns: Columns) -> "Table":
        """Return this table with `columns`, which must describe every column of `values`."""
        if columns.selected is None and columns == self.columns:
            return self
        return self._replace(columns=columns, has_unselected_columns=columns.selected is not None)

    def without_wrapper(self) -> "Table":
        """Return this table with a `wrap` that leaves results as arrays."""
        return self._replace(wrap=_return_values)

    def slice_rows(self, start: int, stop: int) -> "Table":
        """Return a view of rows ``start:stop`` of a two-dimensional table."""
        return self._replace(
            values=self.values[start:stop, :],
            weights=None if self.weights is None else self.weights[start:stop],
            locate_row=partial(locate_offset_row, self.locate_row, start),
        )

    def to_owned(self) -> "Table":
        """Return a table that stays valid after its producer advances, copying if necessary."""
        if self.owns_memory:
            return self
        weights = None if self.weights is None else _copy_array(self.weights)
        return self._replace(values=_copy_array(self.values), weights=weights, owns_memory=True)


def _copy_array(array: Array) -> Array:
    if is_sparse(array):
        return array.copy()
    return get_namespace(array).astype(array, array.dtype, copy=True)  # keeps any gradient


def locate_offset_row(locate_row: RowLocator, offset: int, row: int) -> str:
    """Describe `row` of a slice that starts at row `offset`."""
    return locate_row(offset + row)
