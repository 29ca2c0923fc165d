from types import SimpleNamespace

import pytest

import xpca
from xpca._data.files import delimited
from xpca._data.files.source import FileSource
from xpca._data.read_options import ReadOptions
from xpca._lib.errors import suppress_warnings


@pytest.fixture
def read_source():
    """Return a function that reads a path or a dataframe, and describes the result."""

    def read_source(data, **options):
        with suppress_warnings(xpca.ReadingWarning):
            source = FileSource(data, ReadOptions(keep_labels=True, **options))
            table = source.materialize()
        label_columns = dict(zip(source.labels, table.row_labels, strict=False))
        return SimpleNamespace(
            values=table.values.tolist(),
            names=table.columns.names,
            label_columns=label_columns,
            key_labels=source.key_labels,
            labels=label_columns[source.key_labels[0]] if source.key_labels else None,
            notes=" ".join(map(str, source.describe_reading())),
        )

    return read_source


@pytest.fixture(params=["csv module", "arrow", "arrow in blocks"])
def read_text(tmp_path, request, monkeypatch, read_source):
    """Return a function that reads text with each parser, since all must give the same result."""
    if request.param != "csv module":
        monkeypatch.setattr(delimited, "MIN_ARROW_BYTES", 0)

    def read_text(content, label=None, columns=None, missing="raise", block_bytes=32, **options):
        # Footnotes must fit in the last block, so a test with footnotes sets `block_bytes=None`.
        if request.param == "arrow in blocks" and block_bytes:
            monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        sheet = xpca.Sheet(path, **options)
        return read_source(sheet, columns=columns, label=label, missing=missing)

    return read_text
