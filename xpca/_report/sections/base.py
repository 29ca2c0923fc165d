"""The record for one section of a report, and the context that the section builders share."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from xpca._lib.i18n import Translator
from xpca._lib.tables import DisplayLimits, DisplayTable
from xpca._report.results import Results

# With more variables than this, text and HTML show only those with the largest loadings.
MAX_LISTED_VARIABLES = 60
SHORT_TABLE_LIMITS = DisplayLimits(max_rows=20, max_columns=10)


class Section(NamedTuple):
    """A titled part of a report, independent of the output format."""

    name: str  # the same in every language
    title: str
    lines: Sequence[str] = ()
    table: DisplayTable | None = None
    # Lower limits for text and HTML than the format's own. A workbook ignores them.
    limits: DisplayLimits | None = None
    # Values that `lines` mention, which a workbook also stores as numbers.
    statistics: Mapping[str, float] | None = None


class Context:
    """The results to report, and their names in the report's language."""

    def __init__(self, results: Results, translate: Translator) -> None:
        self.results = results
        self.translate = translate
        self.component_count = int(results.model.n_components)
        self.component_names = translate.get_component_names(self.component_count)
        self.rotated_names = [f"RC{index + 1}" for index in range(self.component_count)]
        self.has_many_variables = len(results.features) > MAX_LISTED_VARIABLES
        self.is_dimensionless = results.scale == "zscore"
        flipped = set(results.flipped)
        self.variable_names = [
            translate("{} (flipped)", name) if name in flipped else name
            for name in results.features
        ]

    @property
    def short_limits(self) -> DisplayLimits | None:
        return SHORT_TABLE_LIMITS if self.has_many_variables else None

    @cached_property
    def variable_order(self) -> np.ndarray | None:
        if not self.has_many_variables:
            return None
        return np.argsort(-self.results.model.communalities, kind="stable")

    def make_variable_section(
        self,
        name: str,
        title: str,
        columns: Mapping[str, Any],
        lines: Sequence[str] = (),
        *,
        percent_columns: Collection[str] = (),
        has_units: bool = False,
    ) -> Section:
        """Create a section whose table has one row for each variable."""
        translate = self.translate
        table = DisplayTable(
            title=title,
            label_header=translate("variable"),
            row_labels=self.variable_names,
            columns=columns,
            percent_columns=percent_columns,
            row_order=self.variable_order,
            fixed_point=self.is_dimensionless and not has_units,
            missing_text="",
        )
        if self.has_many_variables:
            lines = [*lines, translate("Variables are listed by descending communality.")]
        return Section(name=name, title=title, lines=lines, table=table, limits=self.short_limits)

    def make_row_table(self, title: str, columns: Mapping[str, Any]) -> DisplayTable:
        """Create a table with one row for each row of the data, and all its label columns."""
        translate = self.translate
        labels: dict[str, Sequence[str]] = {}
        for name, values in self.results.label_columns.items():
            header = name or translate("row")
            while header in columns or header in labels:
                header += "_"
            labels[header] = values
        first_header = next(iter(labels))
        return DisplayTable(
            title=title,
            label_header=first_header,
            row_labels=labels.pop(first_header),
            extra_labels=labels,
            columns=columns,
            fixed_point=self.is_dimensionless,
            missing_text="",
        )


def name_columns(names: Sequence[str], matrix: np.ndarray) -> dict[str, np.ndarray]:
    """Map each of `names` to the corresponding column of `matrix`."""
    return dict(zip(names, matrix.T, strict=True))
