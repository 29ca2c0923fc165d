"""Split a text file into blocks of complete lines, and a block into rows of cells."""

import csv
import io
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from xpca._data.files.spreadsheet.cells import Row

MAX_LINE_BYTES = 2**26
LINE_END = re.compile(rb"\r\n?|\n")
TO_SPACES = str.maketrans(dict.fromkeys("\t\N{IDEOGRAPHIC SPACE}", " "))
# Yearbooks pad a Chinese name of two characters with spaces, to the width of three.
PADDED_NAME = re.compile(r"^([\u4e00-\u9fff]) +(?=[\u4e00-\u9fff] )")


class TextBlock(NamedTuple):
    text: bytes  # in UTF-8
    line_offset: int  # the number of lines before it
    line_count: int

    @classmethod
    def from_text(cls, text: bytes, line_offset: int) -> "TextBlock":
        codes = np.frombuffer(text, np.uint8)
        count = int(np.count_nonzero(codes == ord("\n")))
        if b"\r" in text:
            count += int(np.count_nonzero((codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))))
        return cls(text, line_offset, count if text.endswith(b"\n") else count + 1)

    @property
    def line_numbers(self) -> range:
        return range(self.line_offset + 1, self.line_offset + 1 + self.line_count)

    def strip_empty_rows(self, delimiter: str) -> "TextBlock":
        """Remove the rows of empty cells that a spreadsheet program saves below a table."""
        content = self.text.rstrip(delimiter.encode() + b" \t\r\n\x1a")
        if not (end := LINE_END.search(self.text, len(content))):
            return self
        return self.from_text(self.text[: end.end()] if content else b"", self.line_offset)

    def iter_rows(self, delimiter: str, *, keep_empty: bool = False) -> Iterator[Row]:
        """Yield each row, numbered by its last line. A run of spaces is one delimiter."""
        if csv.field_size_limit() < MAX_LINE_BYTES:  # the module has no limit for one reader
            csv.field_size_limit(MAX_LINE_BYTES)
        text = self.text.decode("utf-8" if self.line_offset else "utf-8-sig")
        lines: Iterator[str] = io.StringIO(text, newline="")
        if delimiter == " ":
            lines = (
                PADDED_NAME.sub(r"\1", line.translate(TO_SPACES).strip()) + "\n" for line in lines
            )
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        line_number = self.line_offset
        try:
            for fields in reader:
                cells = [field.strip() for field in fields]
                line_number = self.line_offset + reader.line_num
                if any(cells) or (keep_empty and len(cells) > 1):
                    yield Row(line_number, cells)
        except csv.Error as error:
            raise ValueError(f"Line {line_number + 1} is not valid CSV: {error}.") from None


def iter_text_blocks(
    file: IO[bytes], encoding: str, size: int, skipped_lines: int = 0
) -> Iterator[TextBlock]:
    """Yield blocks of about `size` bytes, after the first `skipped_lines` lines."""
    decoder = None if encoding.startswith("utf-8") else io.TextIOWrapper(file, encoding, newline="")

    def read_bytes() -> bytes:
        return decoder.read(size).encode() if decoder else file.read(size)

    remainder, line_offset, current = b"", 0, read_bytes()
    while current:
        following = read_bytes()
        if len(following) < size // 16:  # keep any footnotes in the last block
            current, following = current + following, b""
        text = remainder + current
        if b"\r" in current:
            text = text.replace(b"\r\r\n", b"\r\n")
        if len(remainder) > MAX_LINE_BYTES:
            raise ValueError(f"Line {line_offset + 1} is longer than {MAX_LINE_BYTES >> 20} MiB.")
        start, stop = 0, _find_last_row_end(text) if following else len(text)
        remainder, current = text[stop:], following
        while line_offset < skipped_lines and start < stop:
            line_end = LINE_END.search(text, start, stop)
            start = line_end.end() if line_end else stop
            line_offset += 1
        if start < stop:
            block = TextBlock.from_text(text[start:stop], line_offset)
            yield block
            line_offset += block.line_count


def _find_last_row_end(text: bytes) -> int:
    # A final carriage return can be the first half of CRLF.
    newline, limit = (b"\n", len(text)) if b"\n" in text else (b"\r", len(text) - 1)
    last_end = end = text.rfind(newline, 0, limit) + 1
    quote_count = text.count(b'"', 0, end) if b'"' in text else 0
    while quote_count % 2 and end:  # the line break is inside a quoted cell
        previous_end = text.rfind(newline, 0, end - 1) + 1
        quote_count -= text.count(b'"', previous_end, end)
        end = previous_end
    return end or last_end
