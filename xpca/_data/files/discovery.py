"""List the files that paths stand for, and open each with the reader for its format."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from xpca._data.files.arrow import ArrowFile
from xpca._data.files.base import File, annotate_read_errors
from xpca._data.files.delimited import COMPRESSIONS, TextFile
from xpca._data.files.matlab import MatlabFile
from xpca._data.files.npy import NpyFile
from xpca._data.files.parquet import ParquetFile
from xpca._data.files.sheet_options import Sheet
from xpca._data.files.spreadsheet.columns import SAMPLE_ROW_COUNT
from xpca._data.files.workbook import Workbook
from xpca._data.unsupported import check_supported_path
from xpca._lib.paths import expand_path

FORMATS_BY_SIGNATURE = {
    b"\x93NUMPY": "npy",
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"MATLAB ": "MATLAB",
}
FORMATS_BY_SUFFIX = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], "Parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "Arrow"),
    ".npy": "npy",
    **dict.fromkeys([".csv", ".tsv"], "CSV"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "workbook"),
    ".mat": "MATLAB",
}
READERS = {"npy": NpyFile, "Parquet": ParquetFile, "Arrow": ArrowFile, "MATLAB": MatlabFile}
TEXT_OPTIONS = "encoding", "delimiter"
UNSUPPORTED_OPTIONS = {
    "CSV": ("name",),
    "workbook": TEXT_OPTIONS,
    "Parquet": ("name", "header", *TEXT_OPTIONS),
    "Arrow": ("name", "header", *TEXT_OPTIONS),
    "MATLAB": ("header", "decimal", *TEXT_OPTIONS),
    "npy": ("name", "header", "decimal", *TEXT_OPTIONS),
}
ARCHIVE_SIGNATURES = b"PK\3\4", b"\xd0\xcf\x11\xe0"  # of workbooks, among others
SUPPORTED_FORMATS = "CSV and other text, xlsx, xls, ods, npy, mat, Parquet and Arrow"
# Directories of these formats also hold files with deleted or superseded rows.
TABLE_FORMAT_MARKERS = {
    "Delta": "_delta_log",
    "Hudi": ".hoodie",
    "Iceberg": "metadata/*.metadata.json*",
}
NON_TABLE_NAME = re.compile(r".*\.(md|json|ya?ml|crc|log|npz|pdf|html|png|py|ini|db)", re.I)
DOCUMENT_NAME = re.compile(r"(readme|licen[cs]e|copying).*", re.I)
HIDDEN_PREFIXES = ".", "_", "~$"  # under which writers keep their own records


class FileListing(NamedTuple):
    sheets: list[Sheet]
    ignored: list[Path]  # files in the directories that hold numbers, but are not read
    partition_keys: list[str]  # columns that exist only in directory names, as in year=2020


def list_files(data: Any) -> list[Sheet]:
    """Return the files that a path, or a list of paths, stands for."""
    return discover_files(data).sheets


def discover_files(data: Any) -> FileListing:
    listing, first_paths = FileListing([], [], []), dict[tuple[str, object], Path]()
    for item in [data] if isinstance(data, str | os.PathLike) else data:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"A list of paths cannot also hold a {type(item).__name__}.")
        if "://" in str(item):
            raise ValueError(f"{item} is a URL. Download the file, or read it with Dask.")
        sheet, root = item if isinstance(item, Sheet) else Sheet(item), expand_path(item)
        check_supported_path(root)
        paths = [root]
        if root.is_dir():
            paths, ignored = _list_directory(root)
            listing.ignored.extend(ignored)
            parts = {part for path in paths for part in path.relative_to(root).parent.parts}
            listing.partition_keys.extend({part.partition("=")[0] for part in parts if "=" in part})
        for path in paths:
            # A file is read again only if the user repeats the same path.
            key = os.path.realpath(path), sheet.name
            if key not in first_paths or path == root == first_paths[key]:
                listing.sheets.append(replace(sheet, path=path))
            elif path != first_paths[key]:
                listing.ignored.append(path)
            first_paths.setdefault(key, path)
    listing.partition_keys.sort()
    return listing


def _list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the files to read, and the other files that hold numbers."""
    for ancestor in directory.resolve().parents:
        _check_table_format(ancestor)
    visible, hidden = _walk_directory(directory)
    formats = {
        path: _get_format_by_name(path) or _get_format_by_signature(path) for path in visible
    }
    found = sorted({*formats.values()} - {""})
    # Beside another format, a workbook is usually a report or a description of the columns.
    found = [name for name in found if name not in ("workbook", "MATLAB")] or found
    if len(found) > 1:
        raise ValueError(
            f"{directory} holds both {found[0]} and {found[1]} files. List the files to read."
        )
    paths = [path for path in visible if formats[path] in found]
    if found in ([], ["CSV"]):  # a text file can have any name
        unknown = (
            path for path in visible if not (formats[path] or NON_TABLE_NAME.fullmatch(path.name))
        )
        paths += [
            path
            for path in unknown
            if not DOCUMENT_NAME.fullmatch(path.name) or _holds_numbers(path)
        ]
    if not paths:
        raise ValueError(f"{directory} holds no file in a supported format: {SUPPORTED_FORMATS}.")
    others = [*({*visible} - {*paths}), *filter(_get_format_by_name, hidden)]
    return sorted(paths, key=_get_natural_sort_key), sorted(filter(_holds_numbers, others))


def _walk_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the visible and the hidden files. Links are followed, but each target only once."""
    visible, hidden = list[Path](), list[Path]()
    visited, pending = set[str](), [directory]
    while pending:
        current = pending.pop(0)
        if (target := os.path.realpath(current)) in visited:
            continue
        visited.add(target)
        _check_table_format(current)
        with annotate_read_errors(current):
            paths = sorted(current.iterdir())
        for path in paths:
            is_hidden = path.name.startswith(HIDDEN_PREFIXES)
            if not path.is_dir():
                # Editors and macOS keep locks and attributes under the name of the data file.
                if not path.name.startswith(("._", "~$")):
                    (hidden if is_hidden else visible).append(path)
            elif not is_hidden:  # links go last, so that a file is listed under its own path
                pending.insert(len(pending) if path.is_symlink() else 0, path)
    return visible, hidden


def _check_table_format(directory: Path) -> None:
    for name, marker in TABLE_FORMAT_MARKERS.items():
        if any(directory.glob(marker)):
            raise ValueError(
                f"{directory} is a {name} table, whose files can hold deleted or superseded rows. "
                f"Read it with a {name} library, and pass an iterator of its batches."
            )


def _holds_numbers(path: Path) -> bool:
    if _get_format_by_name(path) or _get_format_by_signature(path) or path.suffix == ".npz":
        return True
    start = _read_start(path, 4096)
    return b"\0" not in start and 4 * len(re.findall(b"[0-9]", start)) > len(start)


def _get_format_by_name(path: Path) -> str:
    stem, suffix = os.path.splitext(path.name.lower())
    if suffix in COMPRESSIONS:
        return "CSV" if stem.endswith((".csv", ".tsv")) else ""
    return FORMATS_BY_SUFFIX.get(suffix, "")


def _get_format_by_signature(path: Path) -> str:
    start = _read_start(path)
    return next((name for key, name in FORMATS_BY_SIGNATURE.items() if start.startswith(key)), "")


def _read_start(path: Path, size: int = 8) -> bytes:
    with annotate_read_errors(path):
        if path.exists() and not path.is_file():
            raise ValueError("A pipe or a device cannot be read twice. Save its contents first.")
        with path.open("rb") as file:
            return file.read(size)


def _get_natural_sort_key(path: Path) -> list[tuple[str, int]]:
    """Order part.2 before part.10."""
    runs = re.findall(r"([^0-9]*)([0-9]*)", path.as_posix())
    return [(text, int(digits or -1)) for text, digits in runs] + [(path.as_posix(), 0)]


def open_file(
    sheet: Sheet, known_names: Sequence[str] = (), max_rows: int = SAMPLE_ROW_COUNT
) -> File:
    """Open a file. A row that holds `known_names` is its header, and `max_rows` are sampled."""
    path = expand_path(sheet)
    format_name = _detect_format(path)
    with annotate_read_errors(path):
        for option in UNSUPPORTED_OPTIONS[format_name]:
            if getattr(sheet, option) is not None:
                argument = "sheet" if option == "name" else option
                raise ValueError(f"`{argument}` does not apply to the {format_name} format.")
        if format_name == "CSV":
            return TextFile(path, sheet, known_names, max_rows)
        if format_name == "workbook":
            return Workbook(path, sheet, known_names)
        reader: Any = READERS[format_name]
        return reader(path, sheet)  # type: ignore[no-any-return]


def _detect_format(path: Path) -> str:
    start, named_format = _read_start(path), _get_format_by_name(path)
    if start.startswith(ARCHIVE_SIGNATURES) and path.suffix.lower() not in (".npz", ".zip"):
        return "workbook"
    if format_name := _get_format_by_signature(path):
        return format_name
    if named_format == "MATLAB" and b"\0" in start:  # format 4 has no signature
        return named_format
    # Programs often save plain text under the name of a workbook, as MATLAB does with -ascii.
    is_markup = named_format == "workbook" and b"<" in start[:4]
    if is_markup or named_format in ("npy", "Parquet", "Arrow"):
        raise ValueError(
            f"{path}: The contents are not in the {named_format} format. Save it again."
        )
    if start.startswith((*ARCHIVE_SIGNATURES, b"\x89HDF", b"\x80")):
        raise ValueError(f"{path}: The format is not supported. xpca reads {SUPPORTED_FORMATS}.")
    return "CSV"
