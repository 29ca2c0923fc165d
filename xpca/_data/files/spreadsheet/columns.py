"""Tell variables from identifying columns, by their names and first cells."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import combinations

import numpy as np

from xpca._data.files.spreadsheet.cells import (
    MISSING_MARKERS,
    Cell,
    UnevaluatedFormula,
    format_cell,
    is_word,
    join_text_cells,
    parse_any_format,
)

SAMPLE_ROW_COUNT = 1000
MAX_LABEL_LENGTH = 100  # a column of longer text, on average, does not identify rows
LABEL_NAME = re.compile(r"|label|name|sample|code|index|no\.?|#|(.*[\W_])?id|编号|序号", re.I)
CODE_NAME = re.compile(
    r"(.*[\W_])?(id|code)|stkcd|ticker|zip|.*(编号|序号|代码|编码|学号|区划)", re.I
)
TIME_NAME = re.compile(
    "years?|yr|month|date|period|time|jahr|année|año|年份?|年度|年月|月份|日期|时间|时期", re.I
)
YEAR_OR_MONTH = re.compile(r"(1[89]|2[01])\d\d(\.?[01]?\d([0-3]\d)?)?")  # 2020, 202010, 2020.10
ZERO_PADDED = re.compile(r"\n0[0-9]{3,}$", re.M)  # a line such as 000651
QUANTITY = re.compile(r"[-+\u2212]?[0-9][0-9.,]*(?P<unit>[^0-9.,]+| [^0-9]+[23])")
DATE = re.compile(r"\d{1,4}([-./])\d{1,2}\1\d{1,4}([ T].*)?")


class Role(Enum):
    VARIABLE = auto()
    EMPTY = auto()
    TEXT = auto()
    TIME = auto()
    CODE = auto()
    ROW_NUMBER = auto()
    OPAQUE = auto()


@dataclass
class ColumnSample:
    """The first cells of a column."""

    name: str
    cells: Sequence[Cell] | None  # None if the type alone shows that the column is a variable
    is_complete: bool = True  # whether the column has no further cells
    is_opaque: bool = False  # whether its type, such as binary, is neither a number nor a label

    @cached_property
    def present(self) -> list[Cell]:
        return [cell for cell in self.cells or () if cell not in MISSING_MARKERS]

    @cached_property
    def texts(self) -> list[str]:
        return list(map(format_cell, self.present))

    @cached_property
    def values(self) -> np.ndarray:
        return parse_any_format(self.present)

    @cached_property
    def words(self) -> list[str]:
        indices = np.flatnonzero(np.isnan(self.values)).tolist()
        return [self.texts[index] for index in indices if is_word(self.present[index])]

    @property
    def is_integer(self) -> bool:
        return not (self.values % 1 > 0).any()

    @property
    def is_long_text(self) -> bool:
        return sum(map(len, self.texts)) > MAX_LABEL_LENGTH * len(self.texts)


def is_year_like(values: np.ndarray) -> np.ndarray:
    return np.asarray((values >= 1800) & (values <= 2200) & (values % 1 == 0))


def is_year_sequence(values: np.ndarray) -> bool:
    return bool(is_year_like(values).all()) and len({*np.sign(np.diff(values))} - {0}) == 1


def is_consecutive(values: np.ndarray) -> bool:
    return len(values) > 1 and values[0] % 1 == 0 and bool((np.diff(values) == 1).all())


def is_time_column(name: str, cells: Sequence[Cell]) -> bool:
    texts = map(format_cell, cells)
    return bool(TIME_NAME.fullmatch(name)) and all(map(YEAR_OR_MONTH.fullmatch, texts))


def is_identifier_name(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (LABEL_NAME, CODE_NAME, TIME_NAME))


def classify_columns(samples: Sequence[ColumnSample]) -> list[Role]:
    roles, is_first, is_leading = [], True, True
    for sample in samples:
        role = _classify_column(sample, is_first=is_first, is_leading=is_leading)
        roles.append(role)
        is_first = is_first and role is Role.EMPTY
        is_leading = is_leading and role is not Role.VARIABLE
    return roles


def _classify_column(sample: ColumnSample, *, is_first: bool, is_leading: bool) -> Role:
    """`is_leading` says that no variable precedes the column."""
    if sample.is_opaque:
        return Role.OPAQUE
    if sample.cells is None:
        return Role.VARIABLE
    if not sample.present:  # a column of "NA" is a variable whose values are missing
        return Role.VARIABLE if any(sample.cells) and sample.name else Role.EMPTY
    name, values = sample.name, sample.values
    if sample.words:
        numbers = values[~np.isnan(values)]
        if 2 * sum(1 for word in sample.words if DATE.fullmatch(word)) > len(values):
            return Role.TIME
        # "ND" beside many different numbers, and "12 kg", are values to correct.
        is_mostly_text = len(sample.words) > len(numbers)
        is_marker = len({*numbers}) > max(len({*sample.words}), 2)
        units = {match and match["unit"] for match in map(QUANTITY.fullmatch, sample.words)}
        has_units = None not in units and len(units) <= 3
        if is_mostly_text and not is_marker and (is_leading or not has_units):
            return Role.TEXT
    if is_leading and is_time_column(name, sample.present):
        return Role.TIME
    if not sample.is_integer or isinstance(sample.present[0], UnevaluatedFormula):
        return Role.VARIABLE
    if is_first and is_year_sequence(values):
        return Role.TIME
    if is_consecutive(values):
        starts_at_origin, is_long = values[0] in (0, 1), len(values) >= 5
        if (starts_at_origin or is_long) if is_first else (starts_at_origin and is_long):
            return Role.ROW_NUMBER
    is_padded = ZERO_PADDED.search("\n" + join_text_cells(sample.present))
    is_named = CODE_NAME.fullmatch(name) or (is_first and LABEL_NAME.fullmatch(name))
    return Role.CODE if is_named or (is_padded and len({*sample.texts}) > 2) else Role.VARIABLE


def find_unnamed_identifier(samples: Sequence[ColumnSample], roles: Sequence[Role]) -> str | None:
    """In a file with no header, return the name of a variable that could be an ID column.

    That is a first column of integers that is sorted, or is nearly distinct and unlike the other
    variables; or any other such column whose integers have the same 6 or more digits.
    """
    integers = [
        sample
        for sample, role in zip(samples, roles, strict=True)
        if role is Role.VARIABLE and len(sample.values) >= 5 and sample.is_integer
    ]
    distinct_shares = [len({*sample.values}) / len(sample.values) for sample in integers]
    medians = np.array([np.median(sample.values) for sample in integers])
    varied_medians = medians[np.greater(distinct_shares, 0.5)]
    for sample, distinct_share, median in zip(integers, distinct_shares, medians, strict=True):
        is_first = sample is samples[0] and len(samples) > 1
        is_long, steps = len(sample.values) >= 8, np.diff(sample.values)
        if is_first and is_long and steps.any() and (steps >= 0).all():
            return sample.name
        if distinct_share < 0.9 or not (sample.values >= 0).all() or not (is_long or median > 999):
            continue
        has_peer = np.count_nonzero(10 * varied_medians > median) > 1
        has_fixed_length = len({*map(len, sample.texts)}) == 1 and median > 99_999
        if (is_first and roles[1] is Role.TEXT) or (
            not has_peer and (is_first or has_fixed_length)
        ):
            return sample.name
    return None


def has_merged_cells(sample: ColumnSample, following: ColumnSample) -> bool:
    """Return whether a label is given only in the first row of each group of `following` labels."""
    cells = sample.cells or [""]
    is_sparse = 0 < 3 * len(sample.present) <= 2 * len(cells)
    return is_sparse and cells[0] != "" and len(following.present) > len(sample.present)


def select_key_labels(labels: Mapping[str, tuple[Role, Sequence[Cell]]]) -> tuple[str, ...]:
    """Return the label columns that best name a row: a unique one, or else a unique pair."""

    def count_distinct(names: tuple[str, ...]) -> int:
        return len(set(zip(*(labels[name][1] for name in names), strict=False)))

    ordered = sorted(labels, key=lambda name: labels[name][0].value)
    counters = [(name,) for name in ordered if labels[name][0] is Role.ROW_NUMBER]
    others = [name for name in labels if labels[name][0] is not Role.ROW_NUMBER]
    singles = [(name,) for name in ordered if name in others]
    # A few repeated names are still more useful than row numbers.
    for names in (*singles, *combinations(others[:6], 2)):
        if count_distinct(names) >= 0.95 * len(labels[names[0]][1]):
            return names
    return max([*counters, *singles], key=count_distinct, default=())
