"""Mark score files as xpca's output, and recognize them before they are overwritten.

Every marker is valid in its format, so other readers are unaffected, and none survives when another
program saves changed contents.
"""

import csv
import json
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from xpca._data.files.base import import_pyarrow

# The format allows any padding to a multiple of 64 bytes. NumPy pads a matrix's header to 128.
NPY_HEADER_BYTES = 448
NPY_PREFIX = np.lib.format.magic(1, 0) + struct.pack("<H", NPY_HEADER_BYTES - 10)
NPY_HEADER_PATTERN = re.compile(
    rb"\{'descr': '[<>]f\d', 'fortran_order': False, 'shape': \(\d+, \d+\)\} +\n"
)
PARQUET_METADATA_KEY = "xpca"
CSV_PREFIX_LENGTH = 2**22  # characters; enough for the names of 400,000 score columns
CSV_HEADER_PATTERN = re.compile(
    r'(?P<leading>(?:(?:(?:"[^"]*")++|[^",\n]*+),)*?)(?P<scores>PC1(?:,PC\d+)*+)(?:,composite)?\n'
)
CSV_NUMBER_OR_TIME = re.compile(r"[-+]?(\d[-+:.\deE Z]*|inf|nan)|true|false|")


def build_npy_header(dtype: np.dtype, row_count: int, column_count: int) -> bytes:
    """Return the header of a C-ordered .npy matrix. Its length does not depend on the shape."""
    shape = (int(row_count), int(column_count))
    text = repr({"descr": dtype.str, "fortran_order": False, "shape": shape})
    return (NPY_PREFIX + text.encode()).ljust(NPY_HEADER_BYTES - 1) + b"\n"


def build_parquet_metadata(column_names: Sequence[str], row_count: int) -> dict[str, str]:
    """Return the footer metadata of a score file.

    Libraries copy metadata to derived files, so it records the contents that it applies to.
    """
    return {PARQUET_METADATA_KEY: json.dumps({"columns": list(column_names), "rows": row_count})}


def is_score_file(path: Path, copied_columns: Sequence[str]) -> bool:
    """Return whether `Model.transform_file` wrote the file, in the format that its suffix names.

    CSV has no metadata, so its layout must be that of an output with the same `copied_columns`.
    """
    match path.suffix.lower():
        case ".npy":
            return _is_score_npy(path)
        case ".parquet":
            return _is_score_parquet(path)
        case ".csv":
            return _is_score_csv(path, copied_columns)
    return False


def _is_score_npy(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(NPY_HEADER_BYTES)
    text = header.removeprefix(NPY_PREFIX)
    return header.startswith(NPY_PREFIX) and NPY_HEADER_PATTERN.fullmatch(text) is not None


def _is_score_parquet(path: Path) -> bool:
    try:
        footer = import_pyarrow("pyarrow.parquet").read_metadata(path)
    except (OSError, import_pyarrow().ArrowException):
        return False
    expected = build_parquet_metadata(footer.schema.to_arrow_schema().names, footer.num_rows)
    actual = (footer.metadata or {}).get(PARQUET_METADATA_KEY.encode())
    return actual == expected[PARQUET_METADATA_KEY].encode()


def _is_score_csv(path: Path, copied_columns: Sequence[str]) -> bool:
    """Check the header, and the writer's quoting: text values always, and names only as needed."""
    with path.open(encoding="utf-8", newline="") as file:
        text = file.read(CSV_PREFIX_LENGTH)
    match = CSV_HEADER_PATTERN.match(text)
    if match is None:
        return False
    score_names = match["scores"].split(",")
    if score_names != [f"PC{index + 1}" for index in range(len(score_names))]:
        return False
    try:
        leading_names = next(csv.reader([match["leading"].removesuffix(",")]))
    except csv.Error:
        return False
    # The writer puts an apostrophe before a name that a spreadsheet would evaluate.
    if [name.lstrip("'") for name in leading_names] != [
        name.lstrip("'") for name in copied_columns
    ]:
        return False
    unquoted_text = re.sub(r'"[^"]*("|\Z)', "", text[match.end() :])
    first_row = unquoted_text.partition("\n")[0]
    return all(CSV_NUMBER_OR_TIME.fullmatch(value) for value in first_row.split(","))
