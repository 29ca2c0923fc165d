"""The file formats of `Analysis.save`, by suffix."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from xpca._lib.i18n import Translator
from xpca._lib.paths import PathLike, check_output_path
from xpca._report.formats import html, json, scores, workbook
from xpca._report.results import Results


class OutputFormat(NamedTuple):
    write: Callable[[BinaryIO, Results, Translator], None]
    is_own_output: Callable[[Path], bool]


FORMATS = {
    ".html": OutputFormat(html.write, html.is_own_output),
    ".htm": OutputFormat(html.write, html.is_own_output),
    ".xlsx": OutputFormat(workbook.write, workbook.is_own_output),
    ".csv": OutputFormat(scores.write, scores.is_own_output),
    ".json": OutputFormat(json.write, json.is_own_output),
}


def check_report_path(path: PathLike, inputs: Iterable[PathLike]) -> OutputFormat:
    """Return the format of `path`, after checking that writing it would destroy no data."""
    output_format = FORMATS.get(Path(path).suffix.lower())
    if output_format is None:
        raise ValueError(f"The output path must end in one of {', '.join(FORMATS)}; got {path}.")
    check_output_path(path, inputs, output_format.is_own_output)
    return output_format
