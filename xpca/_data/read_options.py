"""Select the columns that the caller requested, or that a model was fitted to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xpca._core.columns import ColumnKeys, Columns
from xpca._core.weights import Missing
from xpca._data.anndata import is_anndata
from xpca._data.arrays import is_array
from xpca._data.dataframe import dataframe_to_table, is_dataframe
from xpca._data.in_memory import anndata_to_table, as_table
from xpca._data.table import Table
from xpca._lib.array import Array

MODEL_OPTION_NAME = "model.feature_names"  # the name of a model's columns in error messages


class ReadOptions(NamedTuple):
    """What to read from a source."""

    columns: ColumnKeys | None = None  # the variables of a fit
    model_columns: Columns | None = None  # the variables of a model, if the rows will be scored
    label: str | Sequence[str] | None = None  # the row label columns of a file
    keep_labels: bool = False
    option_name: str = "columns"  # the name of `columns` in error messages
    weights: Any = None  # an array, or the name of a column
    missing: Missing = "raise"
    # The selection, if a container has already resolved it for the unlabeled matrix inside it.
    resolved_columns: Columns | None = None
    reserved: tuple[str, ...] = ()  # columns with another role, such as group keys
    passthrough: tuple[str, ...] = ()  # the columns of a file that are copied to the output
    exclude: tuple[str, ...] = ()  # the columns of a file that are not variables
    is_partial: bool = False  # whether the moments may later be merged with those of other rows

    @property
    def weight_column(self) -> str | None:
        """The name of the weight column, if `weights` is one."""
        return self.weights if isinstance(self.weights, str) else None

    @property
    def reserved_columns(self) -> tuple[str, ...]:
        """The columns that are not variables by default."""
        return self.reserved if self.weight_column is None else (*self.reserved, self.weight_column)

    @property
    def is_unweighted(self) -> bool:
        """Whether every row has weight 1 and missing values are errors."""
        return self.weights is None and self.missing == "raise"

    def read_table(self, data: Any) -> Table:
        """Convert `data`, select its variables and attach the weight column.

        `data` may be a `Table` that a reader has just produced. Its columns are then matched to
        `model_columns` by position, unless they already have the model's names.
        """
        weight_column = self.weight_column
        weights = None if weight_column is None else self.read_weights(data)
        if self.resolved_columns is not None:
            table = as_table(data).with_columns(self.resolved_columns)
        elif self.model_columns is not None and isinstance(data, Table):
            table = _match_by_position(data, self.model_columns)
        elif self.model_columns is not None:
            table = match_model_columns(data, self.model_columns)
        elif (weight_column is None and not self.reserved) or not is_dataframe(data):
            table = as_table(data, self.columns)
        else:
            table = dataframe_to_table(data, self.columns, reserved=self.reserved_columns)
        return table if weight_column is None else table._replace(weights=weights)

    def read_weights(self, data: Any) -> Array | None:
        """Return the values of `weight_column` in `data`, if one is named."""
        if isinstance(data, Table):
            return data.weights
        if self.weight_column is None:
            return None
        if not has_column_names(data):
            raise ValueError(
                f"`sample_weight` names column {self.weights!r}, but the data has no column names. "
                "Pass an array of weights."
            )
        frame = data.obs if is_anndata(data) else data
        values = dataframe_to_table(frame, self.weight_column, "sample_weight").values
        if values.shape[1] != 1:
            raise ValueError(f"`sample_weight` names the vector column {self.weights!r}.")
        return values[:, 0]


def has_column_names(data: object) -> bool:
    """Return whether `data` is a dataframe or an AnnData object."""
    return not is_array(data) and (is_anndata(data) or is_dataframe(data))


def select_by_name(data: Any, expected: Columns | None, option_name: str) -> Table:
    """Convert `data`, which has column names, and select the variables of `expected` or all."""
    names = None if expected is None else expected.names
    if is_anndata(data):
        return anndata_to_table(data, names, option_name)
    return dataframe_to_table(data, names, option_name, expected=expected)


def match_model_columns(data: Any, fitted: Columns) -> Table:
    """Select a model's variables: by name if both sides have names, and otherwise by position.

    A `Table` is returned unchanged, because its variables were selected when it was opened.
    """
    if isinstance(data, Table):
        return data
    if fitted.header and has_column_names(data):
        return select_by_name(data, fitted, MODEL_OPTION_NAME)
    return _match_by_position(as_table(data), fitted)


def _match_by_position(table: Table, fitted: Columns) -> Table:
    if fitted.header and table.columns.names == fitted.names:
        return table
    return table.with_columns(match_width(table.values.shape[-1], fitted))


def match_width(width: int, fitted: Columns) -> Columns:
    """Return the columns of unlabeled data: those of the training data, or only the variables."""
    if width == fitted.width:
        return fitted
    variable_count = len(fitted.indices)
    if width == variable_count:
        return Columns(variable_count, fitted.names)
    alternative = ""
    if fitted.width != variable_count:
        alternative = f", or all {fitted.width} that it was fitted on"
    raise ValueError(
        f"The data has {width} columns, but the model takes {variable_count}{alternative}."
    )
