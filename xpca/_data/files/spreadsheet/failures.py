"""Report all the unparsable values of one or more files in one error."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from xpca._core.value_checks import MISSING_VALUE_HINT
from xpca._data.files.base import File
from xpca._data.files.spreadsheet.cells import (
    Cell,
    UnevaluatedFormula,
    format_cell,
    is_ambiguous,
    is_number,
)
from xpca._data.files.spreadsheet.summaries import is_summary_label

MAX_FAILURE_COUNT = 100_000  # the search stops after this many
MAX_LISTED_COLUMNS, MAX_LISTED_VALUES, MAX_TEXT_LENGTH = 20, 5, 40


class LabeledFailure(NamedTuple):
    file: File
    row_number: int
    label: str
    column: str
    cell: Cell
    is_missing: bool


def make_failure_error(failures: Sequence[LabeledFailure]) -> ValueError:
    file = failures[0].file
    by_column = defaultdict[str, list[LabeledFailure]](list)
    for failure in failures:
        by_column[failure.column].append(failure)
    qualifier = "At least " if len(failures) >= MAX_FAILURE_COUNT else ""
    count = (
        "1 value is not a number"
        if len(failures) == 1
        else f"{len(failures):,} values are not numbers"
    )
    lines = [f"{file.path}: {qualifier}{count}."]
    for column, group in list(by_column.items())[:MAX_LISTED_COLUMNS]:
        first = group[0]
        counts = Counter(map(_describe_cell, group)).most_common()
        values = [text if count == 1 else f"{text} ({count:,} times)" for text, count in counts]
        if len(values) > MAX_LISTED_VALUES:
            values[MAX_LISTED_VALUES:] = [f"and {len(values) - MAX_LISTED_VALUES:,} other values"]
        location = f"{first.file.row_unit.lower()} {first.row_number}"
        if first.label:
            location += f" ({first.label[:MAX_TEXT_LENGTH]!r})"
        if first.file is not file:
            location += f" of {first.file.path}"
        lines.append(f"  Column {column!r}: {', '.join(values)}, first in {location}.")
    if len(by_column) > MAX_LISTED_COLUMNS:
        lines.append(f"  {len(by_column) - MAX_LISTED_COLUMNS:,} more columns are affected.")
    return ValueError("\n".join([*lines, " ".join(_suggest_fixes(failures))]))


def _describe_cell(failure: LabeledFailure) -> str:
    if isinstance(failure.cell, UnevaluatedFormula):
        return "unevaluated formula"
    return repr(format_cell(failure.cell)[:MAX_TEXT_LENGTH]) if failure.cell != "" else "empty"


def _suggest_fixes(failures: Sequence[LabeledFailure]) -> list[str]:
    file, fixes = failures[0].file, []
    cells = list(dict.fromkeys(failure.cell for failure in failures if not failure.is_missing))
    words = [
        cell for cell in cells if not (is_number(cell) or isinstance(cell, UnevaluatedFormula))
    ]
    if any(isinstance(cell, UnevaluatedFormula) for cell in cells):
        fixes.append("Recalculate the workbook in a spreadsheet program, and save it again.")
    if file.takes_options and any(map(is_ambiguous, cells)):
        fixes.append(
            "The data does not determine whether the separator marks decimals or thousands: pass "
            "`decimal='.'` or `decimal=','`."
        )
    elif any(map(is_number, cells)):
        fixes.append(
            "All numbers must use one decimal separator, and a column must have a percent sign on "
            "all of its values or on none."
        )
    if file.takes_options:
        if 0 < len(words) <= MAX_LISTED_VALUES and not any(map(is_summary_label, words)):
            markers = [format_cell(word) for word in words if len(str(word)) <= MAX_TEXT_LENGTH]
            fixes.append(
                f"To read text as a missing value, pass `na_values={markers}` and `missing`."
            )
        rows = sorted({failure.row_number for failure in failures})
        if len(rows) <= MAX_LISTED_VALUES and all(failure.file is file for failure in failures):
            fixes.append(f"To exclude the affected rows, pass `skip={rows}`.")
    fixes.append("Correct the values, or select the variables with `columns`.")
    if any(failure.is_missing for failure in failures):
        fixes.append(MISSING_VALUE_HINT.strip())
    return fixes
