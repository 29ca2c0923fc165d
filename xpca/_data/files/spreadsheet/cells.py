"""Parse single cells: numbers such as 1,234.5 and 1.234,5, with signs, currencies and percents."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

type Cell = Any  # a string; in a workbook or a typed column also a number, date or boolean


class Row(NamedTuple):
    number: int  # the line or row number in the file, from 1
    cells: list[Cell]


MISSING_MARKERS = frozenset(
    {"", "NA", "N/A", "n/a", "n.a.", "NaN", "nan", "null", "NULL", "?", "/", "-", "--"}
    | {".", "..", "...", "\N{HORIZONTAL ELLIPSIS}", "\N{EM DASH}", "\N{EN DASH}"}
    | {"#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"}
)
# Neither a number nor a name: a censored value, an unevaluated formula or an unknown marker.
PLACEHOLDER = re.compile(r"[-\u2010-\u2015\u2212./\\*?\s]+|[<>≤≥].*|#.*[!?]|[无缺]|(?i:[-+]?inf)")
CURRENCY = "[$€£¥₩₹]? ?"
FORMATTED_NUMBER = re.compile(
    rf"(?P<sign>[-+(]?){CURRENCY}(?P<inner_sign>-?)(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9.])?)"
    rf"(?P<exponent>[eE][-+]?[0-9]+)? ?(?P<percent>%?){CURRENCY}(?P<closing>\)?)"
)
MAX_NUMBER_LENGTH = 100
# Maps full-width characters, and other minus signs, apostrophes and spaces.
TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | str.maketrans(
    "\u2212\u2013\u2019\xa0\u2009\u202f\u3000\uffe5", "--'    ¥"
)
AMBIGUOUS_DIGITS = re.compile("[1-9][0-9]{0,2}[.,][0-9]{3}")  # valid with either decimal separator
THOUSANDS_SEPARATORS = {".": ",", ",": "."}  # by decimal separator
DIGIT_PATTERNS = {  # groups of three digits, or the Indian grouping 1,23,456
    decimal: re.compile(
        rf"([0-9]*|[1-9][0-9]{{0,2}}(([{thousands}' ])[0-9]{{3}}(\3[0-9]{{3}})*"
        rf"|(,[0-9]{{2}})+,[0-9]{{3}}))([{decimal}][0-9]*)?"
    )
    for decimal, thousands in THOUSANDS_SEPARATORS.items()
}


class UnevaluatedFormula(str):
    """Stands for a workbook formula that was saved without its result."""


class NumberFormat(NamedTuple):
    decimal: str | None = "."  # None if the data does not determine it
    has_thousands: bool = False  # whether the other separator is known to group thousands
    is_certain: bool = True  # False if later rows can still change the decision

    def parse(self, cell: Cell) -> float:
        """Return the finite value of `cell`, or NaN. A percentage becomes a fraction."""
        if not isinstance(cell, str):
            return float(cell) if isinstance(cell, int | float) else math.nan
        if not (match := match_number(cell)):
            return math.nan
        decimal, digits = self.decimal or ".", match["digits"]
        if not DIGIT_PATTERNS[decimal].fullmatch(digits):
            return math.nan
        thousands = THOUSANDS_SEPARATORS[decimal]
        is_decided = self.decimal and (self.has_thousands or thousands not in digits)
        if not is_decided and AMBIGUOUS_DIGITS.fullmatch(digits):
            return math.nan
        digits = re.sub(f"[{thousands}' ]", "", digits).replace(",", ".")
        exponent = int((match["exponent"] or "e0")[1:]) - (2 if match["percent"] else 0)
        value = float(f"{digits}e{exponent}")
        if not math.isfinite(value):
            return math.nan
        return -value if match["inner_sign"] or match["sign"] in ("-", "(") else value

    def parse_all(self, cells: Sequence[Cell]) -> np.ndarray:
        text = join_text_cells(cells)
        separators = THOUSANDS_SEPARATORS[self.decimal] if self.decimal else ".,"
        if any(character in text for character in f"_{separators}"):  # float accepts 1_000
            return np.array(list(map(self.parse, cells)), float)
        if self.decimal == ",":
            plain = [cell.replace(",", ".") if isinstance(cell, str) else cell for cell in cells]
        else:
            plain = list(cells)
        try:
            values = np.array(list(map(float, plain)))
        except (ValueError, TypeError):
            values = np.array(list(map(_parse_float, plain)))
        for index in np.flatnonzero(~np.isfinite(values)).tolist():
            values[index] = self.parse(cells[index])
        return values


def _parse_float(cell: Cell) -> float:
    try:
        return float(cell)
    except (ValueError, TypeError):
        return math.nan


def match_number(text: str) -> re.Match[str] | None:
    if len(text) > MAX_NUMBER_LENGTH or text[:1].isalpha():
        return None
    match = FORMATTED_NUMBER.fullmatch(text if text.isascii() else text.translate(TO_ASCII))
    return match if match and (match["sign"] == "(") == bool(match["closing"]) else None


def parse_any_format(cells: Sequence[Cell]) -> np.ndarray:
    """Parse with either decimal separator, for layout detection. A non-number becomes NaN."""
    values = NumberFormat(".", has_thousands=True).parse_all(cells)
    decimal_comma = NumberFormat(",", has_thousands=True)
    for index in np.flatnonzero(np.isnan(values)).tolist():
        values[index] = decimal_comma.parse(cells[index])
    return values


def is_number(cell: Cell) -> bool:
    """Return whether `cell` is a number in any format."""
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    if not cell or cell[0].isalpha():
        return False
    if "_" not in cell and math.isfinite(_parse_float(cell)):
        return True
    match = match_number(cell)
    return bool(match and any(form.fullmatch(match["digits"]) for form in DIGIT_PATTERNS.values()))


def is_word(cell: Cell) -> bool:
    """Return whether `cell` is neither a number nor a substitute for one."""
    if is_number(cell) or cell in MISSING_MARKERS or isinstance(cell, UnevaluatedFormula):
        return False
    return not PLACEHOLDER.fullmatch(str(cell))


def is_ambiguous(cell: Cell) -> bool:
    match = isinstance(cell, str) and match_number(cell)
    return bool(match and AMBIGUOUS_DIGITS.fullmatch(match["digits"]))


def has_percent_sign(text: str) -> bool:
    return "%" in text or "\N{FULLWIDTH PERCENT SIGN}" in text


def join_text_cells(cells: Sequence[Cell]) -> str:
    try:
        return "\n".join(cells)
    except TypeError:
        return "\n".join([cell for cell in cells if isinstance(cell, str)])


def format_cell(cell: Cell) -> str:
    """Return `cell` as a label or a column name."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        return str(int(cell))
    return str(cell)


def to_cell(value: object) -> Cell:
    """Convert a value from a typed column. A null becomes the empty cell."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, int):
        return value
    if isinstance(value, Real | Decimal):
        return "" if math.isnan(value) else float(value)
    return "" if value is None or str(value) in ("<NA>", "NaT") else str(value)


def get_cells(cells: Sequence[Cell], indices: Sequence[int]) -> list[Cell]:
    """Return the cells at `indices`. Those past the end of the row are empty."""
    return [cells[index] if index < len(cells) else "" for index in indices]


def drop_empty(cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if cell != ""]
