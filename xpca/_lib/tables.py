"""One labeled table type, rendered as aligned text, as HTML or as a dataframe."""

__lazy_modules__ = ["html", "narwhals", "wcwidth"]

import html
import math
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from itertools import batched, groupby, islice
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

import narwhals as nw
import numpy as np
import wcwidth

from xpca._lib.array import map_arrays, to_host
from xpca._lib.validation import validate_choice

type DataFrameLibrary = Literal["pandas", "polars", "pyarrow"]
DATAFRAME_LIBRARIES: tuple[DataFrameLibrary, ...] = get_args(DataFrameLibrary.__value__)


class DisplayLimits(NamedTuple):
    """The maximum number of data rows and data columns to render."""

    max_rows: int = 60
    max_columns: int = 10


class OmittedCounts(NamedTuple):
    """The number of rows and columns that exceed the `DisplayLimits`."""

    row_count: int
    column_count: int


DEFAULT_LIMITS = DisplayLimits()
HEADER_SEPARATOR = ": "  # between the two levels of a column name


class DisplayTable(NamedTuple):
    """A table of results with one label for each row.

    Attributes
    ----------
    title : str
        The caption.
    label_header : str
        The name of the column of row labels, such as "variable".
    row_labels : sequence of length n_rows
    columns : mapping from str to array of shape (n_rows,) or list of str
        Arrays can belong to any namespace and device.
    percent_columns : collection of str
        The columns that are formatted as percentages.
    row_order : ndarray of int, optional
        The rows to render, in order. `to_dataframe` always returns every row in stored order.
    show_tail : bool
        Whether a truncated table shows its last rows as well as its first.
    fixed_point : bool
        Whether floats always have four decimals, which suits dimensionless values.
    extra_labels : mapping from str to sequence of length n_rows, optional
        Further label columns, which follow `row_labels`.
    integer_columns : collection of str
        The float columns that hold integers and NaN, and are formatted without decimals.
    missing_text : str, optional
        The text of a NaN, if not "nan".
    has_two_level_header : bool
        Whether every column is named "group: name", and each group's title spans its columns.
    """

    title: str
    label_header: str
    row_labels: Sequence[Any]
    columns: Mapping[str, Any]
    percent_columns: Collection[str] = ()
    row_order: np.ndarray | None = None
    show_tail: bool = False
    fixed_point: bool = False
    extra_labels: Mapping[str, Sequence[Any]] | None = None
    integer_columns: Collection[str] = ()
    missing_text: str | None = None
    has_two_level_header: bool = False

    @property
    def label_columns(self) -> dict[str, Sequence[Any]]:
        """Every label column by name, starting with `row_labels`."""
        return {self.label_header: self.row_labels, **(self.extra_labels or {})}

    @property
    def row_count(self) -> int:
        """The number of rows that are rendered if there is no limit."""
        return len(self.row_labels if self.row_order is None else self.row_order)

    def select_rows(self, max_rows: int) -> list[int | None]:
        """Return the indices of at most `max_rows` rows to render. None marks an ellipsis."""
        order = np.arange(self.row_count) if self.row_order is None else self.row_order
        if self.show_tail:
            return select_head_and_tail(order, max_rows)
        return [*order[:max_rows].tolist()]

    def count_omitted(self, limits: DisplayLimits = DEFAULT_LIMITS) -> OmittedCounts:
        """Count the rows and columns that are not rendered."""
        return OmittedCounts(
            row_count=max(self.row_count - limits.max_rows, 0),
            column_count=max(len(self.columns) - limits.max_columns, 0),
        )

    def describe_omitted(self, limits: DisplayLimits = DEFAULT_LIMITS) -> list[str]:
        """Return an English note for each axis that is truncated."""
        omitted = self.count_omitted(limits)
        notes = []
        if omitted.row_count:
            notes.append(f"... and {omitted.row_count:,} more")
        if omitted.column_count:
            notes.append(f"... and {omitted.column_count:,} more columns")
        return notes

    def split_columns(self, columns_per_table: int, max_columns: int) -> list["DisplayTable"]:
        """Split the first `max_columns` columns into narrower tables with the same row labels."""
        items = islice(self.columns.items(), max_columns)
        groups = batched(items, columns_per_table)
        return [self._replace(columns=dict(group)) for group in groups]

    def to_text(self, limits: DisplayLimits = DEFAULT_LIMITS) -> str:
        """Render the header and rows with left-aligned labels and right-aligned values."""
        label_count = len(self.label_columns)
        rows = self._format_rows(limits)
        if label_count == 1:
            rows[0][0] = ""
        widths = [max(map(get_display_width, column)) for column in zip(*rows, strict=True)]
        lines = []
        if self.has_two_level_header:
            start, titles = label_count, [" " * width for width in widths[:label_count]]
            for title, span in self._get_header_groups(limits):
                width = sum(widths[start : start + span]) + 2 * (span - 1)
                spare_width = width - get_display_width(title)
                widths[start] += max(-spare_width, 0)
                titles.append(" " * spare_width + title)
                start += span
            lines.append("  ".join(titles))
        for row in rows:
            padded = []
            for index, (text, width) in enumerate(zip(row, widths, strict=True)):
                padding = " " * (width - get_display_width(text))
                padded.append(text + padding if index < label_count else padding + text)
            lines.append("  ".join(padded).rstrip())
        return "\n".join(lines)

    def to_html(self, limits: DisplayLimits = DEFAULT_LIMITS, *, caption: bool = False) -> str:
        """Render one ``<table>`` element, in which all text is escaped."""
        label_count = len(self.label_columns)
        header, *rows = self._format_rows(limits)
        parts = ["<table>"]
        if caption and self.title:
            parts.append(f"<caption>{html.escape(self.title)}</caption>")
        parts.append("<thead>")
        if self.has_two_level_header:
            group_cells = "".join(
                f'<th scope="colgroup" colspan="{span}">{html.escape(title)}</th>'
                for title, span in self._get_header_groups(limits)
            )
            parts.append(f'<tr><td colspan="{label_count}"></td>{group_cells}</tr>')
        header_cells = "".join(f'<th scope="col">{html.escape(name)}</th>' for name in header)
        parts.append(f"<tr>{header_cells}</tr></thead><tbody>")
        for row in rows:
            cells = [f'<th scope="row">{html.escape(label)}</th>' for label in row[:label_count]]
            cells += [f"<td>{html.escape(value)}</td>" for value in row[label_count:]]
            parts.append(f"<tr>{''.join(cells)}</tr>")
        parts.append("</tbody></table>")
        return "\n".join(parts)

    def to_dataframe(self, library: DataFrameLibrary | None = None) -> Any:
        """Return every row as a dataframe of `library`, by default the first that is installed.

        The row labels are the index in pandas, and the first columns in other libraries.
        """
        backend = _find_dataframe_library(library)
        columns = {name: map_arrays(values, to_host) for name, values in self.columns.items()}
        if backend == "pandas" and hasattr(self.row_labels, "nlevels") and not self.extra_labels:
            # The labels are already a pandas Index, whose type and names are preserved.
            return nw.from_dict(columns, backend=backend).to_native().set_index(self.row_labels)
        labels = {name: _to_label_list(values) for name, values in self.label_columns.items()}
        dataframe = nw.from_dict(labels | columns, backend=backend).to_native()
        return dataframe.set_index(list(labels)) if backend == "pandas" else dataframe

    def _get_header_groups(self, limits: DisplayLimits) -> list[tuple[str, int]]:
        """Return the title and the column count of each group in a two-level header."""
        names = islice(self.columns, limits.max_columns)
        titles = (name.partition(HEADER_SEPARATOR)[0] for name in names)
        return [(title, len(list(group))) for title, group in groupby(titles)]

    def _format_rows(self, limits: DisplayLimits) -> list[list[str]]:
        """Return the header and the selected rows as printable strings."""
        label_columns = self.label_columns
        columns = {
            name: map_arrays(values, to_host)
            for name, values in islice(self.columns.items(), limits.max_columns)
        }
        header = [*label_columns, *columns]
        if self.has_two_level_header:
            header = [*label_columns, *(name.partition(HEADER_SEPARATOR)[2] for name in columns)]
        rows = [header]
        for index in self.select_rows(limits.max_rows):
            if index is None:
                rows.append(["..."] * len(header))
            else:
                labels = [str(values[index]) for values in label_columns.values()]
                values = [self._format_value(name, columns[name][index]) for name in columns]
                rows.append(labels + values)
        return [[escape_control_characters(text) for text in row] for row in rows]

    def _format_value(self, column_name: str, value: Any) -> str:
        if isinstance(value, np.bool_):
            return "*" if value else ""
        if isinstance(value, Integral) or not isinstance(value, Real):
            return str(value)
        if self.missing_text is not None and math.isnan(value):
            return self.missing_text
        if column_name in self.integer_columns:
            return f"{value:.0f}"
        if column_name in self.percent_columns:
            return f"{value:.2%}"
        return f"{value:z.4f}" if self.fixed_point else format_number(float(value))


def render_text(
    lines: Sequence[str], tables: Sequence[DisplayTable], limits: DisplayLimits = DEFAULT_LIMITS
) -> str:
    """Render `lines` and then each non-empty table, for ``__repr__``."""
    output = [escape_control_characters(line) for line in lines]
    for table in tables:
        if table.row_count:
            if table.title:
                output += ["", table.title]
            output += [table.to_text(limits), *table.describe_omitted(limits)]
    return "\n".join(output)


def render_html(
    lines: Sequence[str], tables: Sequence[DisplayTable], limits: DisplayLimits = DEFAULT_LIMITS
) -> str:
    """Render `lines`, the first in bold, above the non-empty tables, for ``_repr_html_``."""
    title, *details = map(html.escape, lines)
    heading = "<br>".join([f"<b>{title}</b>", *details])
    blocks = []
    for table in tables:
        if table.row_count:
            notes = "".join(f"<p>{note}</p>" for note in table.describe_omitted(limits))
            blocks.append(f"<div>{table.to_html(limits, caption=True)}{notes}</div>")
    # The classes stop MathJax from interpreting dollar signs in labels.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{heading}</p>'
        '<div style="display:flex;flex-wrap:wrap;gap:0 3em;align-items:flex-start">'
        f"{''.join(blocks)}</div></div>"
    )


def select_head_and_tail(order: np.ndarray, max_count: int) -> list[int | None]:
    """Return at most `max_count` items from both ends of `order`, with None between the ends."""
    if len(order) <= max_count:
        return [*order.tolist()]
    tail_count = max_count // 2
    head, tail = order[: max_count - tail_count], order[len(order) - tail_count :]
    return [*head.tolist(), None, *tail.tolist()]


def get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    if text.isascii():
        return len(text)
    width = wcwidth.wcswidth(text)
    return width if width >= 0 else wcwidth.wcswidth(escape_control_characters(text))


def escape_control_characters(text: str) -> str:
    """Replace control characters, which a terminal would interpret, by their Python escapes."""
    if text.isprintable():
        return text
    return "".join(
        repr(character).strip("'") if unicodedata.category(character) == "Cc" else character
        for character in text
    )


def format_number(value: float) -> str:
    """Format with four decimals, or in scientific notation if very small or very large."""
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e9 else f"{value:.3e}"


def _to_label_list(labels: Sequence[Any]) -> list[Any]:
    """Convert object and string arrays to `str`, since a dataframe column has one type."""
    dtype_kind = getattr(getattr(labels, "dtype", None), "kind", "i")
    return list(labels) if dtype_kind in "biufM" else [str(label) for label in labels]


def _find_dataframe_library(library: DataFrameLibrary | None) -> DataFrameLibrary:
    validate_choice("library", library, (None, *DATAFRAME_LIBRARIES))
    candidates = DATAFRAME_LIBRARIES if library is None else (library,)
    for name in candidates:
        if find_spec(name):
            return name
    raise ModuleNotFoundError(
        f"Dataframe output requires {' or '.join(candidates)}. Run: pip install {candidates[0]}",
        name=candidates[0],
    )
