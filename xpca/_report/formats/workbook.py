"""The report as an Excel workbook, with one sheet for each section.

Text is written only with `write_string`, so that none becomes a formula, a link or a number.
"""

import io
import math
import re
import zipfile
import zlib
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from xpca._lib.errors import import_optional
from xpca._lib.i18n import Translator
from xpca._lib.tables import DisplayLimits, DisplayTable, get_display_width
from xpca._report.formats import GENERATOR, HEAD_SIZE
from xpca._report.formats.text import describe_omitted
from xpca._report.results import Results
from xpca._report.sections import Section, build_sections

MAX_CELLS_PER_SHEET = 10**5
MAX_COLUMNS = 256
MAX_SHEET_NAME_LENGTH = 31  # Excel's limit
CELL_FORMATS = {
    "label_header": {"bold": True, "bottom": 1},
    "header": {"bold": True, "bottom": 1, "align": "right"},
    "fixed": {"num_format": "0.0000"},
    "scientific": {"num_format": "0.000E+00"},
    "percent": {"num_format": "0.00%"},
    "integer": {"num_format": "0"},
}


def write(file: BinaryIO, results: Results, translate: Translator) -> None:
    xlsxwriter = import_optional("xlsxwriter", extra="cli", purpose="An Excel report")
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        workbook.set_properties({"author": GENERATOR})
        formats = {name: workbook.add_format(style) for name, style in CELL_FORMATS.items()}
        for section in build_sections(results, translate):
            sheet = workbook.add_worksheet(section.title[:MAX_SHEET_NAME_LENGTH])
            _write_section(sheet, section, formats, translate)
    file.write(buffer.getvalue())


def is_own_output(path: Path) -> bool:
    """Recognize a report that has not been saved again, since it may then hold a user's data."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("docProps/core.xml") as member:
            properties = member.read(HEAD_SIZE).decode()
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError):
        return False
    pattern = (
        f"<cp:lastModifiedBy>{GENERATOR}</cp:lastModifiedBy>"
        r"<dcterms:created[^>]*>([^<]*)</dcterms:created><dcterms:modified[^>]*>\1<"
    )
    return re.search(pattern, properties) is not None


def _write_section(
    sheet: Any, section: Section, formats: dict[str, Any], translate: Translator
) -> None:
    lines, row = list(section.lines), 0
    if section.table is not None:
        column_count = min(len(section.table.columns), MAX_COLUMNS)
        limits = DisplayLimits(
            max_rows=MAX_CELLS_PER_SHEET // column_count, max_columns=MAX_COLUMNS
        )
        row = _write_table(sheet, section.table, limits, formats) + 1
        lines += describe_omitted(section, limits, translate)
    for line in lines:
        sheet.write_string(row, 0, line)
        row += 1
    for name, value in (section.statistics or {}).items():
        row += 1
        sheet.write_string(row, 0, name)
        sheet.write_number(row, 1, value)


def _write_table(
    sheet: Any, table: DisplayTable, limits: DisplayLimits, formats: dict[str, Any]
) -> int:
    """Write the header and the rows, with an empty row for any gap, and return the row count."""
    selected = table.select_rows(limits.max_rows)
    indices = [index for index in selected if index is not None]
    sheet_rows = [row for row, index in enumerate(selected, 1) if index is not None]

    for column, (header, labels) in enumerate(table.label_columns.items()):
        texts = [str(labels[index]) for index in indices]
        sheet.write_string(0, column, header, formats["label_header"])
        sheet.set_column(column, column, min(max(map(get_display_width, [header, *texts])) + 2, 50))
        for row, text in zip(sheet_rows, texts, strict=True):
            sheet.write_string(row, column, text)

    label_count = len(table.label_columns)
    columns = islice(table.columns.items(), limits.max_columns)
    for column, (header, values) in enumerate(columns, label_count):
        sheet.write_string(0, column, header, formats["header"])
        sheet.set_column(column, column, max(get_display_width(header) + 2, 13))
        is_array = isinstance(values, np.ndarray)
        cells = values[indices].tolist() if is_array else [values[index] for index in indices]
        for row, cell in zip(sheet_rows, cells, strict=True):
            if isinstance(cell, str):
                sheet.write_string(row, column, cell)
            elif isinstance(cell, bool):
                sheet.write_boolean(row, column, cell)
            elif math.isfinite(cell):
                sheet.write_number(row, column, cell, formats[_choose_format(table, header, cell)])
    sheet.freeze_panes(1, label_count)
    return len(selected) + 1


def _choose_format(table: DisplayTable, header: str, value: float) -> str:
    if isinstance(value, int) or header in table.integer_columns:
        return "integer"
    if header in table.percent_columns:
        return "percent"
    return "scientific" if 0 < abs(value) < 1e-3 and not table.fixed_point else "fixed"
