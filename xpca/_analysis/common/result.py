"""The base class of analysis results, which renders them as text, HTML and dataframes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xpca._backends.devices import device_context
from xpca._backends.transfer import convert_array
from xpca._data.table import Table
from xpca._lib.array import Array, to_host
from xpca._lib.tables import DataFrameLibrary, DisplayTable, render_html, render_text
from xpca._lib.validation import validate_choice


class Result:
    """Base class of the frozen analysis results."""

    def table(self, name: str | None = None, library: DataFrameLibrary | None = None) -> Any:
        """Return one of the printed tables as a dataframe, without truncation.

        Parameters
        ----------
        name : str, optional
            The name of the table. By default, the first.
        library : {"pandas", "polars", "pyarrow"}, optional
            By default, the first of these that is installed.

        Returns
        -------
        dataframe
            The row labels are the index in pandas, and the first column otherwise.
        """
        tables = self._build_tables()
        if name is None:
            name = next(iter(tables))
        validate_choice("name", name, tables)
        return tables[name].to_dataframe(library)

    def __repr__(self) -> str:
        return render_text(self._format_summary(), list(self._build_tables().values()))

    def _repr_html_(self) -> str:
        return render_html(self._format_summary(), list(self._build_tables().values()))

    def _format_summary(self) -> list[str]:
        """Return the title and the other lines that precede the tables."""
        raise NotImplementedError

    def _build_tables(self) -> dict[str, DisplayTable]:
        """Return the tables by name, in display order."""
        raise NotImplementedError


def convert_to_data_namespace(values: Array, table: Table) -> Array:
    """Convert `values` to the namespace and device of `table`."""
    with device_context(table.template):
        return convert_array(values, table.template)


def split_columns(names: Sequence[str], values: Array) -> dict[str, np.ndarray]:
    """Map `names` to the columns of the matrix `values`."""
    return dict(zip(names, to_host(values).T, strict=False))


def get_row_labels(table: Table) -> Sequence[Any]:
    """Return the row labels of `table`, or its row indices if it has none."""
    return table.row_labels[-1] if table.row_labels else range(table.values.shape[0])


def format_count(count: float, noun: str) -> str:
    """Return text such as "1 row" or "1,200 rows"."""
    suffix = "" if count == 1 else "s"
    return f"{round(count, 2):,} {noun}{suffix}"
