"""A table among rows of untyped cells, as a text file or a workbook holds it."""

from abc import abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any

from xpca._core.columns import Columns
from xpca._data.files.base import File, ReadPlan, RowBlock, annotate_read_errors, format_row_ranges
from xpca._data.files.spreadsheet.cells import Cell, Row, format_cell, get_cells, is_number, is_word
from xpca._data.files.spreadsheet.columns import SAMPLE_ROW_COUNT, ColumnSample
from xpca._data.files.spreadsheet.footer import find_footer_start
from xpca._data.files.spreadsheet.header import BODY_ROW_COUNT, detect_header
from xpca._data.files.spreadsheet.summaries import is_summary_label
from xpca._lib.i18n import Message, make_message
from xpca._lib.parallel import Job

SAMPLE_CELL_COUNT = 2**17


def take_head(rows: Iterable[Row], max_rows: int = SAMPLE_ROW_COUNT) -> tuple[list[Row], bool]:
    """Return enough rows to detect the layout, and whether they are all the rows."""
    head, cell_count = list[Row](), 0
    for row in rows:
        if len(head) > max_rows or (cell_count > SAMPLE_CELL_COUNT and len(head) > BODY_ROW_COUNT):
            return head, False
        head.append(row)
        cell_count += len(row.cells)
    return head, True


def _ends_with_summary(rows: list[Row]) -> bool:
    """Return whether the last row has a summary label that is not a frequent category."""
    labels = filter(is_summary_label, rows[-1].cells)
    return any(sum(label in row.cells for row in rows) <= 2 for label in labels)


class GridFile(File):
    is_spreadsheet, read_cost = True, 60.0

    def detect_layout(self, rows: Iterable[Row], known_names: Sequence[str], max_rows: int) -> None:
        head, self._is_head_complete = take_head(rows, max_rows)
        head = [row for row in head if row.number not in self.sheet.skip]
        header = detect_header(head, self.sheet, known_names, self.row_unit)
        self.has_header, self.body_offset = bool(header.row_numbers), header.last_row_number
        self._head = [row for row in head if row.number > self.body_offset]
        self.row_count = None if self._head else 0

        # Labels are requested by name, so only the first unnamed column of labels stays unnamed.
        names, first_rows = list(header.names), [row.cells for row in self._head[:BODY_ROW_COUNT]]
        unnamed = {
            index: [get_cells(cells, [index])[0] for cells in first_rows]
            for index, name in enumerate(names)
            if not name
        }
        filled = [index for index, cells in unnamed.items() if any(cell != "" for cell in cells)]
        for index in filled[1:]:
            names[index] = f"text{index + 1}" if any(map(is_word, unnamed[index])) else ""
        self._label_indices = {name: index for index, name in enumerate(names)}
        if filled:
            self._label_indices[""] = filled[0]
        self.header = tuple(names)
        self.columns = Columns(len(names), self.header)
        self._min_width = max((index + 1 for index, name in enumerate(names) if name), default=1)

        if self.has_header:
            self.add_note(make_message("Header: row {}.", format_row_ranges(header.row_numbers)))
        else:
            self.add_note(make_message("No header found. The variables are named X1, X2, ..."))
        titles = [row for row in head if row.number <= self.body_offset]
        if titles := [row for row in titles if row.number not in header.row_numbers]:
            numbers = format_row_ranges(row.number for row in titles)
            self._note_rows(make_message("Skipped titles and units: row {}.", numbers), titles)

    def _note_rows(self, note: Message, rows: list[Row]) -> None:
        self.add_note(note, is_warning=any(any(map(is_number, row.cells)) for row in rows))

    @abstractmethod
    def iter_parts(self, min_rows: int) -> Generator[tuple[Any, int]]:
        """Yield consecutive parts of the body, each with the bytes needed to parse it."""

    @abstractmethod
    def parse_part(self, part: Any, plan: ReadPlan, *, is_last: bool) -> RowBlock: ...

    def iter_blocks(self, plan: ReadPlan, min_rows: int) -> Generator[Job[RowBlock]]:
        def parse(part: Any, *, is_last: bool) -> RowBlock:
            with annotate_read_errors(self.path):
                return self.parse_part(part, plan, is_last=is_last)

        with annotate_read_errors(self.path), closing(self.iter_parts(min_rows)) as parts:
            for current, following in pairwise(chain(parts, [None])):
                assert current is not None
                part, size = current
                yield Job(partial(parse, part, is_last=following is None), size)

    def keeps_empty_rows(self, plan: ReadPlan) -> bool:
        """Without labels, dropping a row of empty cells would misalign the scores below it."""
        return not plan.labels and (plan.parser.allow_missing or not plan.is_fitting)

    def get_label_indices(self, plan: ReadPlan) -> list[int]:
        return [*(self._label_indices[name] for name in plan.labels), *plan.spare_indices]

    def parse_rows(self, rows: Iterable[Row], plan: ReadPlan, *, is_last: bool) -> RowBlock:
        rows = [row for row in rows if row.number not in self.sheet.skip]
        if is_last:
            start = find_footer_start(rows, plan.columns.indices, len(self.header), self.sheet.keep)
            if footer := rows[start:]:
                numbers = format_row_ranges(row.number for row in footer)
                self._note_rows(make_message("Skipped footnotes: row {}.", numbers), footer)
            rows = rows[:start]
        columns, row_numbers = self.split_columns(rows), [row.number for row in rows]
        values, failures = plan.parser.parse_columns(
            [columns[index] for index in plan.columns.indices], row_numbers
        )
        labels = (list(map(format_cell, columns[index])) for index in self.get_label_indices(plan))
        return RowBlock(values, row_numbers, tuple(labels), failures)

    def split_columns(self, rows: list[Row]) -> list[Sequence[Cell]]:
        width = len(self.header)
        cells = [row.cells if len(row.cells) == width else self._resize_row(row) for row in rows]
        return list(zip(*cells, strict=True)) if rows else [()] * width

    def _resize_row(self, row: Row) -> list[Cell]:
        cells, width = row.cells, len(self.header)
        word_count = len(cells) - width + 1
        if self.delimiter == " " and word_count > 1 and not any(map(is_number, cells[:word_count])):
            cells = [" ".join(cells[:word_count]), *cells[word_count:]]  # a label with spaces
        if self.delimiter and ((len(cells) < self._min_width and any(cells)) or any(cells[width:])):
            raise ValueError(
                f"Line {row.number} has {len(cells)} cell{'' if len(cells) == 1 else 's'}, but the "
                f"header has {width}. Quote cells that contain {self.delimiter!r}, or pass "
                f"`skip=[{row.number}]`."
            )
        return get_cells(cells, range(width))

    @cached_property
    def samples(self) -> list[ColumnSample]:
        rows, width = self._head, len(self.header)
        numeric = {
            index for row in rows[:3] for index, cell in enumerate(row.cells) if is_number(cell)
        }
        rows = rows[
            : find_footer_start(rows, sorted(numeric) or range(width), width, self.sheet.keep)
        ]
        while len(rows) > 2 and _ends_with_summary(rows):
            rows.pop()
        return [
            ColumnSample(name, cells, self._is_head_complete)
            for name, cells in zip(self.header, self.split_columns(rows), strict=True)
        ]

    def release_samples(self) -> None:
        super().release_samples()
        self._head = []

    def is_text_column(self, name: str) -> bool:
        return True

    def describe_row(self, row_number: int, row_offset: int | None) -> str:
        return f"{self.row_unit.lower()} {row_number} of {self.path}"
