"""Decide one number format for the selected columns of all the files, and parse with it."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from xpca._data.files.spreadsheet.cells import (
    AMBIGUOUS_DIGITS,
    DIGIT_PATTERNS,
    MISSING_MARKERS,
    THOUSANDS_SEPARATORS,
    Cell,
    NumberFormat,
    format_cell,
    has_percent_sign,
    is_number,
    join_text_cells,
    match_number,
)

type CellColumns = Sequence[Sequence[Cell]]

DECIMAL_POINT = re.compile(r"^[-+]?(\d*\.(\d\d?|\d{4,})([eE].*)?|(0|\d{4,})\.\d+)$", re.M)
# A short comma-separated file with 1.234 and 7 in one column was typed with decimal points.
MIN_AMBIGUOUS_COUNT_IN_CSV = 10


class ParseFailure(NamedTuple):
    row_number: int
    variable_index: int
    cell: Cell


@dataclass
class FormatEvidence:
    """What a set of cells shows about its number format. Counters are keyed by separator."""

    decimal_counts: Counter[str] = field(default_factory=Counter)  # of values that prove it
    thousands_counts: Counter[str] = field(default_factory=Counter)  # by decimal separator
    ambiguous_counts: Counter[str] = field(default_factory=Counter)  # of values such as 1.234
    ambiguous_columns: set[int] = field(default_factory=set)
    integer_columns: set[int] = field(default_factory=set)  # that have a value such as 987
    percent_columns: set[int] = field(default_factory=set)
    suggests_decimal_comma: bool = False  # from the delimiter or an unselected column

    def add_columns(self, columns: CellColumns) -> None:
        for index, cells in enumerate(columns):
            text = join_text_cells(cells)
            if has_percent_sign(text):
                percent_count = sum(map(has_percent_sign, text.splitlines()))
                if 2 * percent_count >= sum(map(is_number, cells)):
                    self.percent_columns.add(index)
            if "," not in text and DECIMAL_POINT.search(text):
                self.decimal_counts["."] += text.count(".")
            elif "." in text or "," in text:
                for cell in cells:
                    self._add_cell(format_cell(cell) if cell != 0 else "", index, cell)
            elif any(is_number(cell) and cell not in (0, "0") for cell in cells):
                self.integer_columns.add(index)

    def _add_cell(self, text: str, index: int, cell: Cell) -> None:
        if not (match := match_number(text)):
            return
        digits = match["digits"]
        if digits.isdigit():
            if digits != "0":
                self.integer_columns.add(index)
        elif isinstance(cell, str):  # a workbook's numeric cells have no separator
            valid = [decimal for decimal, form in DIGIT_PATTERNS.items() if form.fullmatch(digits)]
            self.thousands_counts.update(
                decimal for decimal in valid if THOUSANDS_SEPARATORS[decimal] in digits
            )
            if len(valid) == 1:
                self.decimal_counts.update(valid)
            elif AMBIGUOUS_DIGITS.fullmatch(digits):
                self.ambiguous_counts[digits[-4]] += 1
                self.ambiguous_columns.add(index)

    def decide_format(self, delimiter: str) -> NumberFormat:
        if self.decimal_counts:
            decimal = max(".,", key=self.decimal_counts.__getitem__)
            # A single 1,234 among decimal points can be a typing error.
            return NumberFormat(decimal, has_thousands=self.thousands_counts[decimal] > 1)
        point_count = self.ambiguous_counts["."]
        is_mixed = bool(self.ambiguous_columns & self.integer_columns)  # as in 987 and 1.234
        if delimiter == "," and point_count < MIN_AMBIGUOUS_COUNT_IN_CSV:
            is_mixed = False
        is_doubtful = is_mixed or self.suggests_decimal_comma or self.ambiguous_counts[","] > 0
        return NumberFormat("." if point_count and not is_doubtful else None, is_certain=False)


@dataclass
class NumberParser:
    """Parses the variables of one file.

    `evidence` comes from the first rows of all the files. If it leaves the format open, each
    block adds its own evidence, and all blocks must agree.
    """

    evidence: FormatEvidence
    used_decimals: set[str]  # shared by the parsers of all the files
    delimiter: str = ""
    decimal: str | None = None  # as given by the user
    na_values: Collection[str] = ()
    allow_missing: bool = False
    allow_mixed_percent: bool = False

    @property
    def missing_markers(self) -> frozenset[str]:
        return MISSING_MARKERS | {*self.na_values}

    def detect_format(self, columns: CellColumns = ()) -> NumberFormat:
        """Return the format for a block with these `columns`."""
        if self.decimal:
            return NumberFormat(self.decimal, has_thousands=True)
        evidence = self.evidence
        if columns and not evidence.decimal_counts:
            evidence = FormatEvidence(
                thousands_counts=evidence.thousands_counts.copy(),
                ambiguous_counts=evidence.ambiguous_counts.copy(),
                ambiguous_columns=evidence.ambiguous_columns.copy(),
                integer_columns=evidence.integer_columns.copy(),
                suggests_decimal_comma=evidence.suggests_decimal_comma,
            )
            evidence.add_columns(columns)
        number_format = evidence.decide_format(self.delimiter)
        if number_format.decimal:
            self.used_decimals.add(number_format.decimal)
        if len(self.used_decimals) > 1:
            raise ValueError(
                "Some rows use '.' as the decimal separator, and later rows use ','. "
                "Pass `decimal='.'` or `decimal=','`."
            )
        return number_format

    def parse_columns(
        self, columns: CellColumns, row_numbers: Sequence[int]
    ) -> tuple[np.ndarray, list[ParseFailure]]:
        """Return values of shape (n_rows, n_columns), with NaN for each cell that failed."""
        number_format, markers = self.detect_format(columns), self.missing_markers
        values = np.empty((len(row_numbers), len(columns)), order="F")
        failures = []
        for index, cells in enumerate(columns):
            if not cells:
                continue
            column = number_format.parse_all(cells)
            is_percent = index in self.evidence.percent_columns
            if not self.allow_mixed_percent and (
                is_percent or has_percent_sign(join_text_cells(cells))
            ):
                differs = np.array([has_percent_sign(str(cell)) != is_percent for cell in cells])
                column[differs & (column != 0)] = np.nan
            values[:, index] = column
            failures += [
                ParseFailure(row_numbers[row], index, cells[row])
                for row in np.flatnonzero(np.isnan(column)).tolist()
                if not (self.allow_missing and cells[row] in markers)
            ]
        return values, failures
