"""Find the header among the first rows of a sheet."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_high
from typing import NamedTuple

import numpy as np

from xpca._data.files.sheet_options import Sheet
from xpca._data.files.spreadsheet.cells import (
    Cell,
    Row,
    UnevaluatedFormula,
    drop_empty,
    format_cell,
    get_cells,
    is_number,
    is_word,
    parse_any_format,
)
from xpca._data.files.spreadsheet.columns import (
    DATE,
    is_consecutive,
    is_identifier_name,
    is_year_like,
    is_year_sequence,
)

MAX_HEADER_ROW = 200  # the table must start within this many non-empty rows
BODY_ROW_COUNT = 20  # rows that determine which columns are numeric
UNIT = re.compile(
    r"[(\[\uff08].*[)\]\uff09]|.?[%\uff05‰$€£¥].*|(in|per|[mb]n) .*|[kcm]?[gml]2?|t|ha|usd|eur"
    r"|percent|dollars|years?|days?|persons?"
    r"|[十百千万亿]*(美?元|人次?|吨.*|个|所|户|家|年|天|公顷|瓦时|(平方|立方)?(公里|米))(/.*)?",
    re.I,
)
UNIT_ROW_LABEL = re.compile(r"(units?|单位|计量单位|符号|变量|甲|栏次)?[:\uff1a]?", re.I)
ENTITY_NAME = re.compile(
    "country|region|state|province|county|city|town|site|station|company|firm|gene|species|subject"
    "|item|group|age|地区|省份|城市|国家|名称|指标|项目",
    re.I,
)
COMMENT_PREFIX = re.compile(r"#(\s+(?!of )|$)")  # as numpy.savetxt writes before a header


class Header(NamedTuple):
    names: tuple[str, ...]
    row_numbers: tuple[int, ...]  # that the names come from; empty if they are generated
    last_row_number: int  # of the rows before the body


def detect_header(rows: list[Row], sheet: Sheet, known_names: Sequence[str], unit: str) -> Header:
    """Find the header. `known_names` are columns named by the user, and `unit` is Line or Row."""
    rows = [row for row in rows if row.number >= (sheet.header or 0)][:MAX_HEADER_ROW]
    if sheet.header and not (rows and rows[0].number == sheet.header):
        raise ValueError(f"`header={sheet.header}`: that {unit.lower()} is empty or too far down.")
    if not rows:
        raise ValueError("The file is empty.")
    start = 1 if sheet.header else 0
    counts = [_count_numeric(row.cells) for row in rows]
    if not any(counts[start:]):
        if len(rows) > 2:
            raise ValueError("The file has no column of numbers.")
        row = next((row for row in rows if start or len(drop_empty(row.cells)) > 1), rows[0])
        names = _check_unique(list(map(format_cell, row.cells)), row.number, unit)
        return Header(names, (row.number,), row.number)

    typical_count = median_high(filter(None, counts[start:]))
    first = next(index for index in range(start, len(rows)) if 2 * counts[index] > typical_count)
    if typical_count == 1 and not start and first + 2 < len(rows) and not counts[first + 1]:
        # The row is a title such as "Table 3".
        first = next((index for index in range(first + 1, len(rows)) if counts[index]), first)
    body = _Body([row.cells for row in rows[first : first + 1 + BODY_ROW_COUNT]])

    index = 0 if sheet.header else None
    if sheet.header is None:
        index = _find_header_index(rows, first, body, known_names, unit)
    if index is None:
        titles = [row.number for row in rows[:first] if body.is_title(row.cells)]
        return Header(body.generate_names(), (), max(titles, default=0))

    last = index
    for row in rows[index + 1 :]:
        if row.number in sheet.keep or not body.is_subheader(row.cells):
            break
        last += 1
    names_row = body.get_names(rows[index].cells)
    row_numbers: tuple[int, ...] = (rows[index].number,)
    for upper_index in index - 1, index:
        if 0 <= upper_index < last and not body.has_all_names(names_row):
            upper, lower = rows[upper_index], rows[upper_index + 1]
            merged = _merge_names(upper.cells, lower.cells)
            if lower.number == upper.number + 1 and body.has_all_names(merged):
                names_row, row_numbers = merged, (upper.number, lower.number)
    return Header(_check_unique(names_row, row_numbers[0], unit), row_numbers, rows[last].number)


def _is_numeric(cell: Cell) -> bool:
    return is_number(cell) or isinstance(cell, UnevaluatedFormula)


def _count_numeric(cells: Sequence[Cell]) -> int:
    return sum(map(_is_numeric, cells))


@dataclass
class _Body:
    """The first rows of numbers. The first of them can still be a numeric header."""

    rows: list[list[Cell]]

    def __post_init__(self) -> None:
        data_rows = self.rows[1:] or self.rows
        votes = Counter[int]()  # numbers minus words, by column
        for cells in data_rows:
            is_numeric = list(map(_is_numeric, cells))
            for index, cell in enumerate(cells if any(is_numeric) else ()):
                if is_numeric[index]:
                    votes[index] += 1
                elif is_word(cell):
                    votes[index] -= 1
        width = Counter(map(len, data_rows)).most_common(1)[0][0]
        self.numeric_indices = [index for index in range(width) if votes[index] > 0] or [
            index for index, cell in enumerate(self.rows[0]) if _is_numeric(cell)
        ]
        self.label_index = min((index for index in votes if votes[index] < 0), default=None)
        self.width = max(width, self.numeric_indices[-1] + 1)

    @cached_property
    def data_values(self) -> np.ndarray:
        """The numeric columns of all rows but the first."""
        rows = [parse_any_format(get_cells(cells, self.numeric_indices)) for cells in self.rows[1:]]
        return np.reshape(rows, (-1, len(self.numeric_indices)))

    def get_numeric_cells(self, cells: Sequence[Cell]) -> list[Cell]:
        """Return the non-empty cells that a row has in the numeric columns."""
        return drop_empty(get_cells(cells, self.numeric_indices))

    def get_label(self, cells: Sequence[Cell]) -> str:
        if self.label_index is None:
            return ""
        return format_cell(get_cells(cells, [self.label_index])[0])

    def is_filled(self, index: int) -> bool:
        return any(drop_empty(get_cells(cells, [index])) for cells in self.rows)

    def is_title(self, cells: list[Cell]) -> bool:
        return len(drop_empty(cells)) == 1 or all(map(is_word, self.get_numeric_cells(cells)))

    def has_text_names(self, cells: list[Cell]) -> bool:
        if len(drop_empty(cells)) == 1 < len(self.numeric_indices):
            return False
        return 2 * sum(map(is_word, self.get_numeric_cells(cells))) >= len(self.numeric_indices)

    def has_all_names(self, cells: Sequence[Cell]) -> bool:
        is_distinct = len(set(self.get_numeric_cells(cells))) == len(self.numeric_indices)
        return is_distinct and len(drop_empty(cells)) <= self.width

    def has_units(self, cells: list[Cell]) -> bool:
        texts = list(map(format_cell, self.get_numeric_cells(cells)))
        return 2 * sum(1 for text in texts if UNIT.fullmatch(text)) > len(texts)

    def has_years(self, cells: list[Cell]) -> bool:
        values = parse_any_format(self.get_numeric_cells(cells))
        return bool(is_year_like(values).all() and not is_year_like(self.data_values).any())

    def is_subheader(self, cells: list[Cell]) -> bool:
        """Return whether a row gives units, symbols, years or column numbers."""
        texts, label = list(map(format_cell, self.get_numeric_cells(cells))), self.get_label(cells)
        is_unlabeled = bool(UNIT_ROW_LABEL.fullmatch(label))
        if not _count_numeric(self.get_numeric_cells(cells)):
            has_words = any(is_word(text) and not text[0].isdigit() for text in texts)
            return has_words and (self.has_units(cells) or is_unlabeled)
        bare = [text.strip("()\uff08\uff09") for text in texts]
        is_numbering = len(bare) > 1 and any(
            bare == list(map(str, range(start, start + len(bare)))) for start in (1, 2)
        )
        if self.label_index is None:
            return is_numbering and bare != texts
        if is_numbering and (bare != texts or is_unlabeled or label == "1"):
            return True
        return is_unlabeled and self.has_years(cells)

    def get_names(self, cells: list[Cell]) -> list[str]:
        """Return the column names that a row gives, if it is the header."""
        names = list(map(format_cell, cells))
        if prefix := COMMENT_PREFIX.match(names[0]):
            uncommented = drop_empty([names[0][prefix.end() :], *names[1:]])
            # numpy.savetxt does not apply its delimiter to the header.
            for candidate in uncommented, re.findall(r"[^\s,;]+", " ".join(uncommented)):
                if len(candidate) == self.width:
                    return candidate
        is_short = len(names) == self.width - 1 and all(names) and self.is_filled(self.width - 1)
        if is_short and is_word(names[0]):
            row_names = [cells[0] for cells in self.rows]
            is_text = self.label_index == 0
            is_serial = all(str(cell).isdigit() for cell in row_names)
            if len({*row_names}) == len(row_names) and (
                is_serial or (is_text and not is_identifier_name(names[0]))
            ):
                return ["", *names]  # R's write.table gives the row names no header
        return names

    def generate_names(self) -> tuple[str, ...]:
        names = {index: f"X{count}" for count, index in enumerate(self.numeric_indices, 1)}
        texts = [index for index in range(self.width) if index not in names]
        for count, index in enumerate(filter(self.is_filled, texts), 1):
            names[index] = "label" if count == 1 else f"text{count}"
        return tuple(names.get(index, "") for index in range(self.width))


def _find_header_index(
    rows: list[Row], first: int, body: _Body, known_names: Sequence[str], unit: str
) -> int | None:
    """Return the index of the header: a row above the `first` row of numbers, that row, or None."""

    def is_convincing(index: int) -> tuple[bool, bool, bool]:
        names = body.get_names(rows[index].cells)
        names_labels = body.label_index is None or not UNIT_ROW_LABEL.fullmatch(
            body.get_label(names)
        )
        return not body.has_units(names), body.has_all_names(names), names_labels

    def get_rank(index: int) -> tuple[int, ...]:
        # Of two complete rows, the upper one is the header, unless it is a title or a comment.
        row = rows[index]
        is_adjacent = rows[first].number - row.number == first - index
        is_comment = format_cell(row.cells[0]).startswith("#")
        prefers_upper = is_adjacent and len(body.numeric_indices) > 1 and not is_comment
        is_complete = body.has_all_names(body.get_names(row.cells))
        return *is_convincing(index), 2 * first - index if prefers_upper and is_complete else index

    candidates = [
        index for index in range(first) if body.has_text_names(body.get_names(rows[index].cells))
    ]
    best = max(candidates, key=get_rank, default=None)
    if best is not None and all(is_convincing(best)):
        return best
    row = rows[first]
    has_years = len({*body.get_numeric_cells(row.cells)}) > 1 and body.has_years(row.cells)
    if has_years and (best is None or body.get_label(row.cells)):
        return first
    if best is not None and body.has_all_names(body.get_names(rows[best].cells)):
        return best
    if _is_numeric_header(row.cells, body, known_names):
        return first
    if best is None and _differs_from_data(row.cells, body):
        raise ValueError(
            f"{unit} {row.number} holds numbers that could be column names or a sample. Pass "
            f"`header={row.number}` or `header=0`."
        )
    return best


def _is_label_header(text: str) -> bool:
    return is_word(text) and bool(is_identifier_name(text) or ENTITY_NAME.fullmatch(text))


def _is_numeric_header(cells: list[Cell], body: _Body, known_names: Sequence[str]) -> bool:
    """Return whether a row of numbers is certainly the header."""
    texts, label = list(map(format_cell, cells)), body.get_label(cells)
    if known_names and {*known_names} <= {*texts}:
        return True
    labels = [body.get_label(row) for row in body.rows[1:]]
    if any(map(_is_label_header, (texts[0], label))) and not any(map(_is_label_header, labels)):
        return True
    if labels and all(map(DATE.fullmatch, labels)) and not label[:1].isdigit():
        return True
    if body.numeric_indices[0] == 0 and is_word(cells[0]) and texts[0][0].isalpha():
        return True
    values = parse_any_format(list(filter(is_number, body.get_numeric_cells(cells))))
    is_numbering = is_consecutive(values) and (values[0] == 0 or len(values) > 5)
    return is_numbering or is_year_sequence(values)


@np.errstate(over="ignore", invalid="ignore")
def _differs_from_data(cells: list[Cell], body: _Body) -> bool:
    """Return whether a row of numbers is unlike those below it, as wavelengths or ages are."""
    data, numeric_cells = body.data_values, get_cells(cells, body.numeric_indices)
    if any(map(is_word, numeric_cells)):
        return True
    if len(data) < 2:
        return False
    labels, label = [body.get_label(row) for row in body.rows[1:]], body.get_label(cells)
    if all(any(map(str.isdigit, text)) for text in labels) and not any(map(str.isdigit, label)):
        return True  # as "gene" above "g1", "g2"
    if all(labels) and not label:
        return True
    values = parse_any_format(numeric_cells)
    minimum, maximum = np.fmin.reduce(data), np.fmax.reduce(data)
    is_outlying = (np.abs(2 * values - minimum - maximum) > 3 * (maximum - minimum)).all()
    is_integer = not (values % 1).any()
    is_only_integer_row = is_integer and len(values) > 1 and (data % 1 > 0).mean() > 0.8
    steps = np.diff(np.vstack([values, data]), axis=1)
    is_monotonic = (steps > 0).all(axis=1) | (steps < 0).all(axis=1)
    is_evenly_spaced = is_monotonic & np.isclose(steps, steps[:, :1]).all(axis=1)
    is_significant = len(values) > 5 or (len(values) > 2 and is_integer and steps[0, 0] > 0)
    is_axis = (is_significant and is_monotonic[0] and is_monotonic[1:].mean() < 0.5) or (
        len(values) > 2 and is_evenly_spaced[0] and not is_evenly_spaced[1:].any()
    )
    return bool(is_outlying or is_only_integer_row or is_axis)


def _merge_names(upper: list[Cell], lower: list[Cell]) -> list[str]:
    """Complete the blank and repeated names in `lower` from the merged headings in `upper`."""
    indices = range(max(len(upper), len(lower)))
    names = list(map(format_cell, get_cells(lower, indices)))
    counts, group, merged = Counter(names), "", []
    for name, heading in zip(names, map(format_cell, get_cells(upper, indices)), strict=True):
        group = heading or group
        merged.append(f"{group} {name}".strip() if name and counts[name] > 1 else name or heading)
    return merged


def _check_unique(names: list[str], row_number: int, unit: str) -> tuple[str, ...]:
    for name, count in Counter(names).items():
        if name and count > 1:
            first = names.index(name)
            raise ValueError(
                f"{unit} {row_number} names more than one column {name!r}: columns {first + 1} and "
                f"{names.index(name, first + 1) + 1}. Rename one, or pass the correct `header`."
            )
    return tuple(names)
