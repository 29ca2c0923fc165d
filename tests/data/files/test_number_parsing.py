"""Number formats, missing values and the report of unparsable values."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import make_correlated_data


def format_rows(cells, delimiter):
    rows = (
        f"r{index}{delimiter}{cell}{delimiter}{index % 7 + 2}" for index, cell in enumerate(cells)
    )
    return "\n".join([delimiter.join(["name", "a", "b"]), *rows]) + "\n"


@pytest.mark.parametrize("delimiter", [";", "\t", ","])
@pytest.mark.parametrize("is_descending", [False, True])
def test_late_thousands_separator_is_not_a_decimal_point(read_text, delimiter, is_descending):
    numbers = [*range(2100, 900, -1)] if is_descending else [*range(-900, 1200, 2), 1100, 1501]
    content = format_rows([f"{number:,}".replace(",", ".") for number in numbers], delimiter)
    with pytest.raises(ValueError, match="`decimal="):
        read_text(content, block_bytes=4000)
    actual = read_text(content, block_bytes=4000, decimal=",")
    assert [row[0] for row in actual.values] == numbers


@pytest.mark.parametrize(("cell", "expected"), [("1.5", 1.5), ("1,5", 1.5), ("1.234.567", 1234567)])
def test_late_evidence_decides_an_open_format(read_text, cell, expected):
    actual = read_text(format_rows([7, 3] * 600 + [cell], "\t"), block_bytes=4000)
    assert actual.values[-1][0] == expected


def test_late_contradiction_is_refused(read_text):
    content = format_rows([7, 3] * 600 + ["1.5"] + [2] * 600 + ["1,5"], "\t")
    with pytest.raises(ValueError, match="decimal separator"):
        read_text(content, block_bytes=4000)


def test_fixed_three_decimals_are_not_thousands(read_text):
    actual = read_text(format_rows(["1.250", "2.000"] * 600, "\t"), block_bytes=4000)
    assert [row[0] for row in actual.values] == [1.25, 2] * 600


@pytest.mark.parametrize(("delimiter", "unused"), [(";", "1.5"), (";", "1,5"), ("\t", "1,5")])
def test_unselected_column_does_not_decide_the_format(read_text, delimiter, unused):
    content = f"version;a;b\n{unused};1.234;5\n{unused};2.500;3\n{unused};7.125;4\n"
    with pytest.raises(ValueError, match="`decimal="):
        read_text(content.replace(";", delimiter), columns=["a", "b"])


@pytest.mark.parametrize("step", [1, -1])
def test_format_is_decided_from_all_files(tmp_path, step):
    paths = [tmp_path / "ambiguous.tsv", tmp_path / "decisive.tsv"]
    paths[0].write_text("a\tb\n1.200\t5\n2.400\t3\n")
    paths[1].write_text("a\tb\n1.000.000\t2,5\n400\t1,5\n")
    assert_close(xpca.fit(paths[::step]).mean, [251_000, 3])
    paths[0].write_text("a\tb\n1.2\t5\n2.4\t3\n")
    with pytest.raises(ValueError, match="one decimal separator"):
        xpca.fit(paths[::step])


@pytest.mark.parametrize("marker", ["?", "-", "/", ".", "#DIV/0!"])
def test_common_markers_are_missing_values(read_text, marker):
    content = format_rows([1.5, marker, 4, 7, marker], ",")
    assert np.isnan(read_text(content, missing="drop").values)[:, 0].tolist() == [0, 1, 0, 0, 1]
    with pytest.raises(ValueError, match=r"(?s)\(2 times\).*`missing="):
        read_text(content)


def test_na_values_match_text_and_numbers(read_text):
    content = format_rows([1.5, "ND", -999, 7, "-999.0", 2], ",")
    actual = read_text(content, missing="drop", na_values=["ND", "-999"])
    assert np.isnan(actual.values)[:, 0].tolist() == [0, 1, 1, 0, 1, 0]


@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_na_values_apply_to_binary_formats(tmp_path, suffix):
    values = np.array([[1, 5], [-99.9, 2], [3, 4], [8, 3]], "float32")
    np.save(tmp_path / "x.npy", values)
    pd.DataFrame(values, columns=["a", "b"]).to_parquet(tmp_path / "x.parquet")
    sheet = xpca.Sheet(tmp_path / f"x.{suffix}", na_values=-99.9)
    assert xpca.fit(sheet, missing="drop").mean.tolist() == pytest.approx([4, 4])


def test_one_error_lists_the_failures_of_all_files(tmp_path):
    paths = [tmp_path / "first.csv", tmp_path / "second.csv"]
    paths[0].write_text("a,b\n1.5,2\nND,3\n4,9\n5,1\nND,7\n")
    paths[1].write_text("a,b\n1,<LOD\n3,5\nND,6\n2,2\n")
    with pytest.raises(ValueError, match="4 values are not numbers") as caught:
        xpca.fit(paths)
    assert "Column 'a': 'ND' (3 times), first in line 3." in str(caught.value)
    assert f"Column 'b': '<LOD', first in line 2 of {paths[1]}." in str(caught.value)
    assert "`na_values=['ND', '<LOD']`" in str(caught.value)
    sheets = [xpca.Sheet(path, na_values=["ND", "<LOD"]) for path in paths]
    assert xpca.fit(sheets, missing="drop").n_samples == 5


@pytest.mark.parametrize("arrow_type", [pa.string(), pa.dictionary(pa.int32(), pa.string())])
def test_numbers_stored_as_text_in_parquet(rng, tmp_path, arrow_type):
    values = make_correlated_data(rng, 30, 2)
    texts = [*map(str, values[:, 0])]
    path = tmp_path / "x.parquet"
    pq.write_table(pa.table({"a": pa.array(texts, arrow_type), "b": values[:, 1]}), path)
    assert_close(xpca.fit(path).mean, values.mean(axis=0))
    pq.write_table(pa.table({"a": [*texts[:29], "x"], "b": values[:, 1]}), path)
    with pytest.raises(ValueError, match="'a': 'x', first in row 30"):
        xpca.fit(path)


def test_decimal_and_null_arrow_columns(rng, tmp_path):
    values = make_correlated_data(rng, 30, 3).round(2)
    types = pa.decimal32(7, 2), pa.decimal64(12, 2), pa.decimal256(50, 2)
    columns = [pa.array(column).cast(each) for column, each in zip(values.T, types, strict=True)]
    table = pa.table([*columns, pa.nulls(30)], names=list("abcd"))
    with pa.ipc.new_file(path := tmp_path / "x.arrow", table.schema) as writer:
        writer.write_table(table)
    with pytest.warns(xpca.ReadingWarning, match="'d' is not a variable: it is empty"):
        assert_close(xpca.fit(path).mean, values.mean(axis=0))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "feather", "npy"])
def test_integers_that_float64_cannot_resolve_are_refused(rng, tmp_path, suffix):
    path, small = tmp_path / f"x.{suffix}", rng.integers(0, 100, (1500, 2))

    def write_values(first_column):
        frame = pd.DataFrame({"a": first_column + 17 * 10**17, "b": small[:, 1]})
        if suffix == "npy":
            np.save(path, frame.to_numpy())
        else:
            getattr(frame, f"to_{suffix}")(path, **({"index": False} if suffix == "csv" else {}))

    write_values(small[:, 0])
    with pytest.raises(ValueError, match="Subtract a common offset"):
        xpca.fit(path)
    widening = np.where(np.arange(1500) < 1200, small[:, 0], small[:, 0] * 10**12)
    write_values(widening)
    assert_close(xpca.correlation(path), np.corrcoef(widening, small[:, 1]), 1e-7)
