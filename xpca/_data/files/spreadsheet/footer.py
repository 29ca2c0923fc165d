"""Find the footnotes below a table."""

import re
from collections.abc import Collection, Sequence

from xpca._data.files.spreadsheet.cells import Row, drop_empty, format_cell, get_cells, is_word

CITATION = re.compile(r"#|(notes?|sources?)\b|[备附]?注|说明|(资料|数据)?来源", re.I)
FOOTNOTE = re.compile(r"[*†(\uff08]|//|.{0,30}[:\uff1a]|.{40}", re.S)


def find_footer_start(
    rows: list[Row], variable_indices: Sequence[int], width: int, keep: Collection[object]
) -> int:
    """Return the index of the first footnote, or `len(rows)` if there is none.

    Footnotes start at a row that reads like one or follows a gap, and have no values.
    """
    start = len(rows)
    for index in reversed(range(len(rows))):
        row = rows[index]
        text = format_cell(next(iter(drop_empty(row.cells)), ""))
        cells = drop_empty(get_cells(row.cells, variable_indices))
        value_count = len(cells) - sum(map(is_word, cells))
        is_citation = bool(CITATION.match(text)) and value_count < len(variable_indices)
        # The delimiter can split a year off a citation, as in "Source: a survey, 2020".
        is_irregular = len(row.cells) != width or 2 * value_count <= len(variable_indices)
        if (
            row.number in keep
            or text in keep
            or (value_count and not (is_citation and is_irregular))
        ):
            break
        follows_gap = index == 0 or rows[index - 1].number < row.number - 1
        if is_citation or FOOTNOTE.match(text) or follows_gap or len(row.cells) == 1 < width:
            start = index
    return start
