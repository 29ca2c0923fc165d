"""Excel and OpenDocument workbooks, read with calamine, which holds a whole sheet in memory."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from xpca._core.columns import suggest_name
from xpca._core.value_checks import format_labels
from xpca._data.files.base import ReadPlan, RowBlock, format_row_ranges
from xpca._data.files.sheet_options import Sheet
from xpca._data.files.spreadsheet.cells import Cell, Row, UnevaluatedFormula, is_number
from xpca._data.files.spreadsheet.columns import SAMPLE_ROW_COUNT
from xpca._data.files.spreadsheet.grid import GridFile, take_head
from xpca._data.files.spreadsheet.header import MAX_HEADER_ROW
from xpca._data.files.workbook_xml import SheetDetails, check_unpacked_size, inspect_sheet
from xpca._lib.errors import import_optional
from xpca._lib.i18n import make_message

BLOCK_CELLS = 2**20


class _Worksheet(NamedTuple):
    name: str
    cells: Any  # a CalamineSheet
    details: SheetDetails

    @property
    def column_offset(self) -> int:
        """The number of empty columns to the left of the first cell."""
        return int(self.cells.start[1]) if self.cells.start else 0

    def iter_rows(self, *, keep_empty: bool = False) -> Iterator[Row]:
        """Yield the rows, numbered from the top of the sheet."""
        replacements, height = self.details.replacements, self.cells.total_height + 1
        rows = self.cells.iter_rows(preserve_errors=True) if self.cells.height else ()
        missing_rows = repeat(list[Cell](), max(replacements, default=0) - height)
        for number, raw in enumerate(chain(rows, missing_rows), 1):
            is_empty = raw.count("") == len(raw) and number not in replacements
            if is_empty and not keep_empty:
                continue
            cells = raw if is_empty else list(map(_convert_cell, raw))
            for column, cell in replacements.get(number, {}).items():
                if (index := column - self.column_offset) >= 0:
                    cells += [""] * (index + 1 - len(cells))
                    cells[index] = cell
            if keep_empty or _has_content(cells):
                yield Row(number, cells)

    def estimate_number_count(self) -> float:
        head, is_complete = take_head(self.iter_rows())
        cells = [cell for row in head for cell in row.cells]
        count = sum(is_number(cell) or isinstance(cell, UnevaluatedFormula) for cell in cells)
        return count if is_complete else float(count * self.cells.height / len(head))


def _convert_cell(cell: Any) -> Cell:
    if isinstance(cell, str):
        return " ".join(cell.split())
    return getattr(cell, "value", cell)  # the text of a CellError


def _has_content(cells: list[Cell]) -> bool:
    return cells.count("") < len(cells)


class Workbook(GridFile):
    def __init__(self, path: Path, sheet: Sheet, known_names: Sequence[str]) -> None:
        self.path, self.sheet = path, sheet
        check_unpacked_size(path)
        with self._open_book() as book:
            worksheet = self._select_worksheet(book)
        self._name, self._height = worksheet.name, worksheet.cells.height
        self._worksheet: _Worksheet | None = worksheet  # loading it is most of the work
        self.description = make_message("sheet {!r}", worksheet.name)
        self.detect_layout(worksheet.iter_rows(), known_names, SAMPLE_ROW_COUNT)

        rows = [number for number in worksheet.details.hidden_rows if number > self.body_offset]
        if rows:
            note = make_message("Hidden rows are included: {}.", format_row_ranges(rows))
            self.add_note(note, is_warning=True)
        names = [
            name
            for index, name in enumerate(self.header, worksheet.column_offset)
            if name and any(index in hidden for hidden in worksheet.details.hidden_columns)
        ]
        if names:
            note = make_message(
                "Hidden columns are read like the others: {}.", format_labels(names)
            )
            self.add_note(note, is_warning=True)

    @property
    def estimated_row_count(self) -> float:
        return float(self._height)

    def release_contents(self) -> None:
        self._worksheet = None

    def iter_parts(self, min_rows: int) -> Generator[tuple[list[Row], int]]:
        worksheet = self._worksheet
        if worksheet is None:
            with self._open_book() as book:
                worksheet = self._load_worksheet(book, self._name)
        rows = (
            row for row in worksheet.iter_rows(keep_empty=True) if row.number > self.body_offset
        )
        height = max(BLOCK_CELLS // len(self.header), min_rows, MAX_HEADER_ROW)
        current = list(islice(rows, height))
        while current:
            following = list(islice(rows, height))
            if len(following) < MAX_HEADER_ROW:  # keep any footnotes in the last block
                current, following = current + following, []
            yield current, 64 * BLOCK_CELLS
            current = following

    def parse_part(self, part: list[Row], plan: ReadPlan, *, is_last: bool) -> RowBlock:
        keep_empty = self.keeps_empty_rows(plan)
        rows = (row for row in part if keep_empty or _has_content(row.cells))
        return self.parse_rows(rows, plan, is_last=is_last)

    @contextmanager
    def _open_book(self) -> Iterator[Any]:
        calamine = import_optional("python_calamine", extra="cli", purpose="Reading a workbook")
        try:
            with self.path.open("rb") as file:  # so that the contents decide the format
                yield calamine.CalamineWorkbook.from_filelike(file)
        except calamine.PasswordError:
            raise ValueError("The workbook has a password. Save a copy without one.") from None
        except calamine.CalamineError as error:
            raise ValueError(f"The file is damaged, or is not a workbook ({error}).") from None

    def _load_worksheet(self, book: Any, name: str) -> _Worksheet:
        details = inspect_sheet(self.path, name)  # first, since it refuses an oversized sheet
        return _Worksheet(name, book.get_sheet_by_name(name, load_merged_cells=False), details)

    def _select_worksheet(self, book: Any) -> _Worksheet:
        """Load the requested sheet, or the first visible one that has many numbers."""
        names, requested = book.sheet_names, self.sheet.name
        if requested in names or (requested is None and len(names) == 1):
            return self._load_worksheet(book, str(requested or names[0]))
        if requested is not None:
            if str(requested).isdecimal() and 1 <= int(requested) <= len(names):
                return self._load_worksheet(book, names[int(requested) - 1])
            hint = suggest_name(str(requested), names)
            raise ValueError(f"The workbook has no sheet {requested!r}. {hint}")
        worksheets = [each for each in book.sheets_metadata if str(each.typ).endswith("WorkSheet")]
        counts = {
            each.name: self._load_worksheet(book, each.name).estimate_number_count()
            for each in worksheets
        }
        visible = [each.name for each in worksheets if str(each.visible).endswith(".Visible")]
        if not (max_count := max((counts[name] for name in visible), default=0)):
            raise ValueError("No visible sheet holds numbers.")
        # Sheets of similar size often hold one year each, and the first is then the best guess.
        selected = next(name for name in visible if 2 * counts[name] > max_count)
        if others := [name for name, count in counts.items() if count and name != selected]:
            note = make_message(
                "Other sheets also hold numbers: {}. Select one with `sheet`.",
                format_labels(others),
            )
            self.add_note(note, is_warning=True)
        return self._load_worksheet(book, selected)
