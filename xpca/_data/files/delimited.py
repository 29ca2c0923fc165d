"""Delimited text files.

Arrow parses a large block in which every row is regular. Any other block goes through the `csv`
module, which is ten times slower but accepts every layout and locates each failure.
"""

import codecs
import csv
import importlib
import re
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from xpca._data.files.base import ReadPlan, RowBlock, import_pyarrow
from xpca._data.files.sheet_options import Sheet
from xpca._data.files.spreadsheet.cells import NumberFormat, Row, get_cells, is_number
from xpca._data.files.spreadsheet.columns import SAMPLE_ROW_COUNT
from xpca._data.files.spreadsheet.dialect import SCORED_ROW_COUNT, detect_delimiter, detect_encoding
from xpca._data.files.spreadsheet.grid import GridFile
from xpca._data.files.text import TextBlock, iter_text_blocks
from xpca._data.frames.arrow import arrow_to_numpy

BLOCK_BYTES, HEAD_BYTES, ENCODING_SAMPLE_BYTES = 2**22, 2**18, 2**20
MIN_ARROW_BYTES = 2**18  # a smaller block is parsed in less time than importing Arrow takes
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}


class TextFile(GridFile):
    row_unit = "Line"

    def __init__(self, path: Path, sheet: Sheet, known_names: Sequence[str], max_rows: int) -> None:
        self.path, self.sheet = path, sheet
        with self._open_bytes() as file:
            encoding = sheet.encoding or detect_encoding(file.read(ENCODING_SAMPLE_BYTES))
        self._encoding = codecs.lookup(encoding).name
        self.description = self._encoding.removesuffix("-sig").upper()
        with self._translate_decode_errors(), closing(self._iter_text(HEAD_BYTES)) as blocks:
            text, line_count = b"", 0
            for block in blocks:  # one block of a wide file can be a single line
                text, line_count = text + block.text, line_count + block.line_count
                if line_count >= SCORED_ROW_COUNT or (len(text) > BLOCK_BYTES and line_count > 3):
                    break
            head = TextBlock(text, 0, line_count)
            self.delimiter = sheet.delimiter or detect_delimiter(text, head.iter_rows)
            rows = (block.iter_rows(self.delimiter) for block in chain([head], blocks))
            self.detect_layout(chain.from_iterable(rows), known_names, max_rows)
        self._row_bytes = len(",".join(self._head[0].cells)) + 1 if self._head else 1

    @property
    def estimated_row_count(self) -> float:
        size = self.path.stat().st_size * (4 if self.path.suffix.lower() in COMPRESSIONS else 1)
        return size / self._row_bytes if self.row_count is None else self.row_count

    def iter_parts(self, min_rows: int) -> Generator[tuple[TextBlock, int]]:
        size = max(BLOCK_BYTES, min_rows * self._row_bytes)
        with (
            self._translate_decode_errors(),
            closing(self._iter_text(size, self.body_offset)) as blocks,
        ):
            for block in blocks:
                yield block, 3 * size

    def parse_part(self, part: TextBlock, plan: ReadPlan, *, is_last: bool) -> RowBlock:
        block = part.strip_empty_rows(self.delimiter) if is_last else part
        with self._translate_decode_errors():
            if self._can_use_arrow(block, plan):
                number_format = plan.parser.detect_format()
                parsed = self._parse_with_arrow(block, plan, number_format)
                if parsed is None and not number_format.is_certain:
                    head = list(islice(block.iter_rows(self.delimiter), SAMPLE_ROW_COUNT))
                    cells = (get_cells(row.cells, plan.columns.indices) for row in head)
                    number_format = plan.parser.detect_format(list(zip(*cells, strict=True)))
                    if number_format.is_certain:
                        parsed = self._parse_with_arrow(block, plan, number_format)
                if parsed is not None:
                    return parsed
            rows = block.iter_rows(self.delimiter, keep_empty=self.keeps_empty_rows(plan))
            if b'"' in block.text:
                rows = self._check_quotes(rows, plan)
            return self.parse_rows(rows, plan, is_last=is_last)

    def _check_quotes(self, rows: Iterable[Row], plan: ReadPlan) -> Iterator[Row]:
        """Refuse a quoted cell with a line that reads as a row of the table."""
        indices = plan.columns.indices
        for row in rows:
            multiline = (cell for cell in row.cells if "\n" in cell or "\r" in cell)
            for line in chain.from_iterable(map(str.splitlines, multiline)):
                cells = [cell.strip() for cell in line.split(self.delimiter)]
                number_count = sum(map(is_number, get_cells(cells, indices)))
                is_row = self._min_width <= len(cells) <= len(
                    self.header
                ) and 2 * number_count > len(indices)
                if is_row and row.number not in self.sheet.skip:
                    raise ValueError(
                        f"A quote that ends on line {row.number} encloses several rows. Remove it."
                    )
            yield row

    def _can_use_arrow(self, block: TextBlock, plan: ReadPlan) -> bool:
        text, delimiter = block.text, self.delimiter
        return (
            len(text) >= (1 if plan.is_one_of_many else MIN_ARROW_BYTES)
            and delimiter != " "
            and delimiter.isascii()
            and not plan.parser.evidence.percent_columns
            and {*self.get_label_indices(plan)}.isdisjoint(plan.columns.indices)
            and not any(
                isinstance(item, int) and item in block.line_numbers for item in self.sheet.skip
            )
            and not (b'"' in text and f'{delimiter} "'.encode() in text)  # Arrow keeps those quotes
            and find_spec("pyarrow") is not None
        )

    def _parse_with_arrow(
        self, block: TextBlock, plan: ReadPlan, number_format: NumberFormat
    ) -> RowBlock | None:
        """Return None unless the result is certain to equal that of `parse_rows`."""
        pa, arrow_csv = import_pyarrow(), import_pyarrow("pyarrow.csv")
        indices, label_indices = plan.columns.indices, self.get_label_indices(plan)
        # While the format is uncertain, each column must continue as it does in the first rows.
        fractional = plan.parser.evidence.ambiguous_columns if number_format.decimal else set()
        types = {
            str(index): pa.float64()
            if number_format.is_certain or variable in fractional
            else pa.int64()
            for variable, index in enumerate(indices)
        } | {str(index): pa.string() for index in label_indices}
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(block.text),
                arrow_csv.ReadOptions(
                    use_threads=False,
                    block_size=len(block.text) + 1,
                    column_names=list(map(str, range(len(self.header)))),
                ),
                arrow_csv.ParseOptions(delimiter=self.delimiter),
                arrow_csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=list(
                        plan.parser.missing_markers if plan.parser.allow_missing else ()
                    ),
                    decimal_point=number_format.decimal or ".",
                ),
            )
        except pa.ArrowInvalid:
            return None
        if table.num_rows != block.line_count:  # there are empty lines or multiline cells
            return None
        numbers = table.select(range(len(indices)))
        values = arrow_to_numpy(numbers, np.float64)
        null_count = sum(column.null_count for column in numbers.columns)
        if values.size - np.count_nonzero(np.isfinite(values)) > null_count:
            return None
        if null_count and (is_empty := np.isnan(values).all(axis=1)).any():
            gap = rf"(?:^|[\r\n])[{re.escape(self.delimiter)} \t]+(?:[\r\n]|$)".encode()
            may_be_footnote = is_empty[-1]
            if may_be_footnote or (not self.keeps_empty_rows(plan) and re.search(gap, block.text)):
                return None
        if not number_format.is_certain:
            if b"0x" in block.text or b"0X" in block.text:  # Arrow accepts hexadecimal integers
                return None
            if fractional and self._has_bare_integer(block, values, indices, sorted(fractional)):
                return None
        labels = [table[str(index)] for index in label_indices]
        if labels:
            labels = list(map(import_pyarrow("pyarrow.compute").utf8_trim_whitespace, labels))
        return RowBlock(values, block.line_numbers, tuple(labels))

    def _has_bare_integer(
        self, block: TextBlock, values: np.ndarray, indices: Sequence[int], variables: list[int]
    ) -> bool:
        """Return whether a column of values such as 1.234 also has one such as 987."""
        selected = values[:, variables]
        rows = np.flatnonzero(((selected == np.rint(selected)) & (selected != 0)).any(axis=1))
        lines = block.text.splitlines() if len(rows) else []
        reader = csv.reader((lines[row].decode() for row in rows), delimiter=self.delimiter)
        texts = (
            cells[indices[variable]].strip("+- ") for cells in reader for variable in variables
        )
        return any(text.isdigit() and text != "0" for text in texts)

    def _iter_text(self, size: int, skipped_lines: int = 0) -> Generator[TextBlock]:
        with self._open_bytes() as file:
            yield from iter_text_blocks(file, self._encoding, size, skipped_lines)

    @contextmanager
    def _open_bytes(self) -> Iterator[IO[bytes]]:
        module = importlib.import_module(COMPRESSIONS.get(self.path.suffix.lower(), "io"))
        errors = [getattr(module, name, zlib.error) for name in ("LZMAError", "ZstdError")]
        try:
            with module.open(self.path, "rb") as file:
                yield file
        except (zlib.error, *errors) as error:
            raise EOFError(error) from None

    @contextmanager
    def _translate_decode_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise ValueError(
                f"The file is not valid {self.description} text. Pass its encoding, such as "
                "`encoding='gb18030'` or `encoding='cp1252'`."
            ) from None
