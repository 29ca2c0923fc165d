"""Every row's labels, rank and scores as CSV, in the order of the data."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from xpca._data.files.base import import_pyarrow
from xpca._data.files.writers import CsvWriter
from xpca._lib.chunking import split_range
from xpca._lib.i18n import LANGUAGES, Translator
from xpca._report.results import Results
from xpca._report.sections import build_ranking_sections

CHUNK_ROW_COUNT = 2**16
MAX_HEADER_SIZE = 2**20  # bytes
ROTATED_SUFFIX = " (RC)"


class ScoresWriter(CsvWriter):
    def build_table(self, labels: Sequence[Any], scores: np.ndarray) -> Any:
        """Give a row with no score empty cells, which a spreadsheet sorts last."""
        is_missing = np.isnan(scores).any(axis=1)
        if not is_missing.any():
            return super().build_table(labels, scores)
        pa = import_pyarrow()
        columns = [pa.array(column, mask=is_missing) for column in scores.T]
        return pa.Table.from_arrays([*map(pa.array, labels), *columns], names=self.names)


def write(file: BinaryIO, results: Results, translate: Translator) -> None:
    sections = build_ranking_sections(results, translate)
    tables = [section.table for section in sections if section.table is not None]
    columns: dict[str, np.ndarray] = {}
    for table in tables:
        for name, values in table.columns.items():
            columns[name + ROTATED_SUFFIX if name in columns else name] = values
    labels = {
        f"{name}_" if name in columns else name: values
        for name, values in tables[0].label_columns.items()
    }
    file.write(codecs.BOM_UTF8)  # Excel otherwise assumes a legacy encoding.
    writer = ScoresWriter(file, list(labels), list(columns), np.dtype(float))
    for rows in split_range(len(results.labels), size=CHUNK_ROW_COUNT):
        values = np.column_stack([column[rows] for column in columns.values()])
        writer.write(writer.encode([list(column[rows]) for column in labels.values()], values))


def is_own_output(path: Path) -> bool:
    """Match the whole header, so that a file with columns added by a user is not replaced."""
    with path.open("rb") as file:
        header, first_byte = file.readline(MAX_HEADER_SIZE), file.read(1)
    # `write` quotes every label but no ordinary column name. Programs that resave the file do not.
    if not header.startswith(codecs.BOM_UTF8) or first_byte != b'"':
        return False
    patterns = (_make_header_pattern(Translator(language)) for language in LANGUAGES)
    return any(re.search(pattern, header.decode()) for pattern in patterns)


def _make_header_pattern(translate: Translator) -> str:
    """Return a pattern for the part of the header that follows the label columns."""
    rank, composite = translate("rank"), translate("composite")
    suffix = re.escape(ROTATED_SUFFIX)
    intervals = f"(,{translate('best rank')},{translate('worst rank')})?"
    cluster = f"(,{translate('cluster')})?"
    scores = "(," + translate("PC{}", r"\d+") + ")+"
    rotated = rf"(,{rank}{suffix},{composite}{suffix}(,RC\d+)+)?"
    return f",{rank},{composite}{intervals}{cluster}{scores}{rotated}\n$"
