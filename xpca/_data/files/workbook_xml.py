"""Read from the XML of an xlsx or ods file what calamine does not report.

That is: formulas without a saved result, error values in ods, hidden rows and columns, and the
extent of a sheet before memory is allocated for it.
"""

import posixpath
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

from xpca._data.files.spreadsheet.cells import UnevaluatedFormula

MAX_CELLS = 5 * 10**7  # of a sheet, from A1 to its last value
MAX_UNPACKED_BYTES = 2**32
# calamine reports these for a damaged archive, in its own terms.
ARCHIVE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, RuntimeError, OSError, EOFError, UnicodeError),
    *(LookupError, ElementTree.ParseError),
)
DIMENSION = re.compile(rb'dimension ref="[A-Z]*[0-9]*:([A-Z]{1,3}[0-9]{1,9})"')
CELL_REFERENCE = re.compile("([A-Z]+)([0-9]+)")
# Parsing the XML is slower than calamine, so it is skipped unless one of these occurs.
XLSX_MARKERS = b"</f>", b":f>", b'hidden="1"', b'hidden="true"'
ODS_MARKERS = b":formula=", b'value-type="error"', b":visibility="
UNEVALUATED = UnevaluatedFormula("=")


@dataclass
class SheetDetails:
    """Rows are numbered from 1, and columns from 0."""

    replacements: dict[int, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    hidden_rows: list[int] = field(default_factory=list)  # that have values
    hidden_columns: list[range] = field(default_factory=list)


def check_unpacked_size(path: Path) -> None:
    with suppress(*ARCHIVE_ERRORS), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(
                f"The workbook unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Save it as CSV."
            )


def inspect_sheet(path: Path, name: str) -> SheetDetails:
    """Return the details of a sheet. They are empty for the binary formats xls and xlsb."""
    with suppress(*ARCHIVE_ERRORS), zipfile.ZipFile(path) as archive:
        inspect = _inspect_ods if "content.xml" in archive.namelist() else _inspect_xlsx
        return inspect(archive, name)
    return SheetDetails()


def _inspect_xlsx(archive: zipfile.ZipFile, name: str) -> SheetDetails:
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    sheets = {each.get("name"): _get_attributes(each) for each in workbook.iterfind(".//{*}sheet")}
    targets = {each.get("Id"): each.get("Target", "") for each in relations}
    member = posixpath.join("/xl", targets[sheets[name]["id"]]).lstrip("/")
    details = SheetDetails()
    with archive.open(member) as file:
        dimension = DIMENSION.search(file.read(4096))
    row_count, last_column = _parse_reference(dimension[1].decode() if dimension else "A1")
    if row_count * (last_column + 1) <= MAX_CELLS and not _contains(archive, member, XLSX_MARKERS):
        return details

    zero_formulas, formula_count, row_number, height, width = [], 0, 0, 0, 0
    with archive.open(member) as file:
        for tag, element in _iter_elements(file, "col", "row"):
            is_hidden = element.get("hidden") in ("1", "true")
            if tag == "col":
                if is_hidden:
                    first, last = int(element.attrib["min"]), int(element.attrib["max"])
                    details.hidden_columns.append(range(first - 1, last))
                continue
            row_number, column = int(element.get("r", row_number + 1)), -1
            for cell in element:
                column = _parse_reference(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                if not len(cell):  # it has only a format
                    continue
                height, width = row_number, max(width, column + 1)
                if cell.find("{*}f") is not None and cell.get("t", "n") == "n":
                    formula_count += 1
                    if not (value := cell.findtext("{*}v")):
                        details.replacements[row_number][column] = UNEVALUATED
                    elif value == "0":
                        zero_formulas.append((row_number, column))
            if is_hidden and height == row_number:
                details.hidden_rows.append(row_number)
            if height * width > MAX_CELLS:
                raise ValueError(
                    f"Sheet {name!r} has values as far as row {height:,} and column {width:,}, and "
                    f"the limit is {MAX_CELLS:,} cells. Delete stray cells, or save it as CSV."
                )
    # A library that cannot evaluate formulas stores 0, and requests a recalculation on load.
    needs_recalculation = any(
        each.get("fullCalcOnLoad") in ("1", "true") for each in workbook.iterfind("{*}calcPr")
    )
    if needs_recalculation and 2 * len(zero_formulas) >= formula_count:
        for row_number, column in zero_formulas:
            details.replacements[row_number][column] = UNEVALUATED
    return details


def _inspect_ods(archive: zipfile.ZipFile, name: str) -> SheetDetails:
    details, row_number, column_count = SheetDetails(), 1, 0
    if not _contains(archive, "content.xml", ODS_MARKERS):
        return details
    with archive.open("content.xml") as file:
        for tag, element in _iter_elements(file, "table", "table-column", "table-row"):
            attributes = _get_attributes(element)
            is_hidden = attributes.get("visibility", "visible") != "visible"
            if tag == "table":  # which ends after its rows
                if attributes.get("name") == name:
                    return details
                details, row_number, column_count = SheetDetails(), 1, 0
            elif tag == "table-column":
                stop = column_count + int(attributes.get("number-columns-repeated", 1))
                if is_hidden:
                    details.hidden_columns.append(range(column_count, stop))
                column_count = stop
            else:
                stop = row_number + int(attributes.get("number-rows-repeated", 1))
                if replacements := dict(_iter_ods_replacements(element)):
                    details.replacements |= dict.fromkeys(range(row_number, stop), replacements)
                if is_hidden and any(map(len, element)):
                    details.hidden_rows += range(row_number, stop)
                row_number = stop
    return details


def _iter_ods_replacements(row: ElementTree.Element) -> Iterator[tuple[int, str]]:
    column = 0
    for cell in row:
        attributes, text = _get_attributes(cell), "".join(cell.itertext()).strip()
        stop = column + int(attributes.get("number-columns-repeated", 1))
        has_formula = "formula" in attributes
        is_marked = any(
            key.endswith("value-type") and value == "error" for key, value in cell.items()
        )
        is_numeric = attributes.get("value-type", "float") == "float"
        if is_marked or (has_formula and text.startswith(("#", "Err:"))):
            error = text if text.startswith("#") else "#VALUE!"
            yield from ((index, error) for index in range(column, stop))
        elif has_formula and is_numeric and not text and attributes.get("value", "0") == "0":
            yield from ((index, UNEVALUATED) for index in range(column, stop))
        column = stop


def _contains(archive: zipfile.ZipFile, member: str, markers: tuple[bytes, ...]) -> bool:
    with archive.open(member) as file:
        text = b""
        for block in iter(partial(file.read, 2**20), b""):
            text = text[-32:] + block
            if any(marker in text for marker in markers):
                return True
    return False


def _iter_elements(file: IO[bytes], *tags: str) -> Iterator[tuple[str, ElementTree.Element]]:
    """Yield the complete elements with these local names, and then free them."""
    for _, element in ElementTree.iterparse(file):
        if (tag := element.tag.rpartition("}")[2]) in tags:
            yield tag, element
            element.clear()


def _get_attributes(element: ElementTree.Element) -> dict[str, str]:
    return {key.rpartition("}")[2]: value for key, value in element.items()}


def _parse_reference(reference: str) -> tuple[int, int]:
    """Return the row number and the column index of a reference such as B7."""
    if not (match := CELL_REFERENCE.fullmatch(reference)):
        raise LookupError(reference)
    column = 0
    for letter in match[1]:
        column = 26 * column + ord(letter) - ord("A") + 1
    return int(match[2]), column - 1
