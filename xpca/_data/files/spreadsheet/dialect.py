"""Detect the encoding and the delimiter of a text file."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from xpca._data.files.spreadsheet.cells import Row, is_number

ENCODINGS = "ascii", "utf-8", "utf-8-sig", "utf-16", "gb18030", "big5", "cp932", "cp949", "cp1252"
# Digits and delimiters mislead chardet. Directly after a lead byte they can be part of a character.
NUMERIC_RUN = re.compile(rb'(?<![\x80-\xff])[-+0-9.,;|"\t\r\n ]{2,}')
DELIMITERS = ",\t;|\N{FULLWIDTH COMMA} "  # in order of preference
IN_CELL_DELIMITERS = ", "  # these also occur within numbers and names
DELIMITER_DECLARATION = re.compile(rb'(?:\xef\xbb\xbf)?"?sep=(.)"?[\r\n]')  # Excel's convention
SCORED_ROW_COUNT, SCORED_COLUMN_COUNT = 40, 200


def detect_encoding(sample: bytes) -> str:
    import chardet  # slow to import

    # Keeping the parity of each run keeps UTF-16 aligned.
    text = NUMERIC_RUN.sub(lambda run: b" " if len(run[0]) % 2 else b"  ", sample)
    encoding = chardet.detect(
        text, max_bytes=len(text) + 1, include_encodings=ENCODINGS, compat_names=False
    )["encoding"]
    if encoding is None:
        raise ValueError("The file does not look like text. If it is, pass its `encoding`.")
    return "utf-8" if encoding == "ascii" else str(encoding)


class _Split(NamedTuple):
    """The result of splitting the first rows at one candidate delimiter."""

    digit_count: int = 0  # in cells that are numbers
    width: int = 0  # the most common length of a row that has numbers
    is_regular: bool = False  # whether nearly all of those rows have that length
    matches_header: bool = False


def detect_delimiter(sample: bytes, split_rows: Callable[[str], Iterable[Row]]) -> str:
    """Return the delimiter with which `split_rows` best turns `sample` into a table of numbers."""
    if declaration := DELIMITER_DECLARATION.match(sample):
        return declaration[1].decode("latin-1")
    # A semicolon that does not occur stands for a file of one column.
    candidates = [each for each in DELIMITERS if each in ",;" or each.encode() in sample]
    lines = sample.splitlines()[:SCORED_ROW_COUNT]
    if " " in candidates and any(
        2 * sum(delimiter in line for line in lines) > len(lines) for delimiter in (b";", b"|")
    ):
        candidates.remove(" ")
    splits = {delimiter: _measure_split(split_rows(delimiter)) for delimiter in candidates}
    max_digit_count = max(split.digit_count for split in splits.values())

    def get_rank(delimiter: str) -> tuple[bool, ...] | tuple[int, ...]:
        split = splits[delimiter]
        is_unambiguous = delimiter not in IN_CELL_DELIMITERS and split.width > 1
        has_numbers = 4 * split.digit_count > max_digit_count
        return (
            is_unambiguous and split.is_regular and (has_numbers or split.matches_header),
            split.matches_header,
            split.digit_count,
            split.width > 1,
        )

    best = max(candidates, key=get_rank)
    comma, space = splits[","], splits.get(" ", _Split())
    is_tied = comma.width == space.width > 1 and comma.is_regular and space.is_regular
    if best in IN_CELL_DELIMITERS and is_tied and not splits[best].matches_header:
        raise ValueError(
            "The file has no header, and either commas or spaces could separate its cells. "
            "Pass `delimiter='comma'` or `delimiter='space'`."
        )
    return best


def _measure_split(rows: Iterable[Row]) -> _Split:
    try:
        head = [row.cells for row in islice(rows, SCORED_ROW_COUNT)]
    except ValueError:
        return _Split()
    digit_count, widths, header_widths = 0, Counter[int](), set()
    for cells in head:
        numbers = [cell for cell in cells[:SCORED_COLUMN_COUNT] if is_number(cell)]
        digit_count += sum(map(str.isdigit, "".join(numbers)))
        if numbers:
            widths[len(cells)] += 1
        elif 2 * widths.total() < len(head) and any(map(str.isalpha, "".join(cells))):
            header_widths.add(len(cells))
    if 3 * widths.total() <= len(head):
        return _Split(digit_count)
    width, count = widths.most_common(1)[0]
    return _Split(digit_count, width, 5 * count >= 4 * widths.total(), width in header_widths)
