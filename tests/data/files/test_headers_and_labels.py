"""Headers, delimiters, encodings, label columns and transposed tables."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import make_correlated_data


@pytest.fixture
def values(rng):
    return make_correlated_data(rng, 30, 4).round(4)


def format_rows(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def prepend_labels(labels, values):
    return [[label, *row] for label, row in zip(labels, values.tolist(), strict=True)]


DATES = [str(date) for date in np.datetime64("2020-01-01") + np.arange(30)]
NAMES = [f"s{index}" for index in range(30)]
WORDS = [f"{first}{second}" for first in "pqrst" for second in "aeiouy"]


@pytest.mark.parametrize("title", ["", "Yields\n", ",Maturity,,,\n"])
@pytest.mark.parametrize(
    ("corner", "labels"),
    [("Date", DATES), ("Tag", DATES), ("sample", NAMES), ("Country", WORDS), ("nm", range(30))],
)
def test_numeric_header_is_recognized(read_text, values, title, corner, labels):
    actual = read_text(
        title + format_rows([[corner, 1, 2, 5, 10], *prepend_labels(labels, values)])
    )
    assert (actual.names, actual.values) == (("1", "2", "5", "10"), values.tolist())


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        (["probe", 7.5, 5.5, 8.5, 6.5], NAMES),
        (["", 7.5, 5.5, 8.5, 6.5], WORDS),
        (["pays", 8, 5, 7, 6], WORDS),
        (["pays", 7.5, 7, 6.5, 6], WORDS),
        (["pays", 7.5, "max", 8.5, 6.5], WORDS),
    ],
)
def test_possible_numeric_header_is_refused(read_text, values, header, labels):
    with pytest.raises(ValueError, match="`header=1` or `header=0`"):
        read_text(format_rows([header, *prepend_labels(labels, values)]))


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("header", ["a b c d", "a,b,c,d", "a run of the model\na b c d"])
def test_numpy_savetxt_header(values, tmp_path, delimiter, header):
    np.savetxt(path := tmp_path / "x.txt", values, header=header, delimiter=delimiter)
    model = xpca.fit(path)
    assert model.feature_names == tuple("abcd")
    assert_close(model.mean, values.mean(axis=0))


@pytest.mark.parametrize("labels", [range(1, 31), range(90, 0, -3), NAMES])
@pytest.mark.parametrize("delimiter", [" ", "\t"])
def test_r_write_table(read_text, values, labels, delimiter):
    rows = [[*row, '"setosa"'] for row in prepend_labels([f'"{each}"' for each in labels], values)]
    actual = read_text(format_rows([[f'"{name}"' for name in "abcde"], *rows], delimiter))
    assert (actual.names, actual.values) == (tuple("abcd"), values.tolist())
    assert actual.labels == list(map(str, labels))


@pytest.mark.parametrize("is_last", [False, True])
def test_possible_id_column_without_a_header_is_refused(read_text, rng, values, is_last):
    rows = prepend_labels(rng.choice(np.arange(840_000, 930_000), 30, replace=False), values)
    content, name = format_rows(row[::-1] if is_last else row for row in rows), "X1"
    if is_last:
        name, values = "X5", values[:, ::-1]
    with pytest.raises(ValueError, match=f"`label='{name}'`"):
        read_text(content)
    assert read_text(content, label=name).values == values.tolist()


def test_sorted_ids_are_refused_but_counts_are_variables(read_text, rng, values):
    with pytest.raises(ValueError, match="`label='X1'`"):
        read_text(format_rows(prepend_labels(np.repeat([1001, 1002, 1007], 10), values)))
    counts = rng.poisson(3000, (30, 2))
    assert read_text(format_rows(counts)).values == counts.tolist()


@pytest.mark.parametrize(
    "content",
    [
        "Name;Wert A;Wert B\nPlot 1 a;1 234;5\nPlot 2 b;2 345;7\nPlot 3 c;3 456;4\n",
        "Plot 10 20 30 a; 1234; 5\nPlot 20 30 40 b; 2345; 7\nPlot 30 40 50 c; 3456; 4\n",
        "P ; 1234 ; 5\nQ ; 2345 ; 7 ;\nR ; 3456 ; 4\n",
    ],
)
def test_semicolon_file_is_not_split_at_spaces(read_text, content):
    assert read_text(content).values == [[1234, 5], [2345, 7], [3456, 4]]


@pytest.mark.slow
def test_wide_tab_separated_file(rng, tmp_path, read_source):
    values = rng.standard_normal((4, 9000))
    header = ["sample", *(f"gene{index}" for index in range(9000))]
    path = tmp_path / "x.tsv"
    path.write_text(format_rows([header, *prepend_labels(NAMES[:4], values)], "\t"))
    assert read_source(path).values == values.tolist()


@pytest.mark.parametrize(
    "cells",
    [
        ["long, " * 30_000, *WORDS[1:]],
        ["sizes\n1, 2, 3, 4, 5, 6, 7", *WORDS[1:]],
        ["4410", *NAMES[1:]],
        [f"10:{minute:02}" for minute in range(30)],
        [""] * 30,
    ],
    ids=["long", "multiline", "one number", "times", "empty"],
)
def test_text_and_empty_columns_are_excluded(read_text, values, cells):
    rows = ([*row, f'"{cell}"'] for row, cell in zip(values, cells, strict=True))
    actual = read_text(format_rows([[*"abcd", "note"], *rows]), block_bytes=None)
    assert (actual.names, actual.values) == (tuple("abcd"), values.tolist())
    assert "'note'" in actual.notes


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ("Durée", "Débit", "Coût", "Température")),
        ("cp1252", ("Größe", "Länge", "Höhe", "Preis")),
        ("cp932", ("収入", "支出", "人口", "売上")),
        ("cp949", ("소득", "지출", "인구", "매출")),
        ("big5", ("地區", "收入", "面積", "價格")),
        ("gb18030", ("收入", "面积㎡", "人口", "价格€")),
        ("utf-16", ("收入", "地区", "個數", "Coût")),
    ],
)
def test_legacy_encodings_are_detected(values, tmp_path, encoding, names):
    (path := tmp_path / "x.csv").write_text(format_rows([names, *values]), encoding)
    assert xpca.fit(path).feature_names == names


@pytest.mark.parametrize("rows", [range(30), range(0, 30, 2)], ids=["current", "stale"])
def test_range_index_metadata_is_used_only_if_it_matches(values, tmp_path, read_source, rows):
    frame = pd.DataFrame(values, pd.RangeIndex(1980, 2010, name="year"), list("abcd"))
    table = pa.Table.from_pandas(frame).take(list(rows))
    pyarrow.feather.write_feather(table, path := tmp_path / "x.arrow")
    assert read_source(path).labels == (list(frame.index) if len(rows) == 30 else None)


@pytest.fixture
def panel(values):
    index = pd.MultiIndex.from_product([WORDS[:6], range(2015, 2020)], names=["province", "year"])
    return pd.DataFrame(values, index, list("abcd")).assign(zone=list("EWS") * 10)


@pytest.mark.parametrize("container", ["csv", "parquet", "xlsx", "index", "columns", "polars"])
def test_panel_keeps_every_identifying_column(panel, values, tmp_path, read_source, container):
    data = tmp_path / f"x.{container}"
    if container == "polars":
        data = pytest.importorskip("polars").from_pandas(panel.reset_index())
    elif container in ("index", "columns"):
        data = panel if container == "index" else panel.reset_index()
    else:  # pandas merges the province cells of a workbook
        getattr(panel, "to_excel" if container == "xlsx" else f"to_{container}")(data)
    actual = read_source(data)
    assert actual.key_labels == ("province", "year")
    assert_close(np.array(actual.values), values)
    for name, expected in panel.reset_index()[["province", "year", "zone"]].items():
        assert list(map(str, actual.label_columns[name])) == list(map(str, expected))
    assert read_source(data, label=["year", "zone"]).key_labels == ("year", "zone")


def test_merged_labels_are_filled_across_blocks(read_text):
    actual = read_text(
        "region,town,a\nEast,P,1.5\n,Q,2\n,R,7\n,S,3\nWest,T,9\n,U,4\n", block_bytes=16
    )
    assert actual.label_columns["region"] == ["East"] * 4 + ["West"] * 2


@pytest.mark.parametrize("ids", [range(1, 31), range(900, 0, -30), NAMES])
def test_unique_id_is_preferred_to_a_class(values, read_source, ids):
    frame = pd.DataFrame({"species": list("xyz") * 10, "id": ids, "a": values[:, 0]})
    actual = read_source(frame)
    assert (actual.key_labels, list(actual.label_columns)) == (("id",), ["species", "id"])


def test_passthrough_and_exclude_remove_variables(read_source, tmp_path):
    (path := tmp_path / "x.csv").write_text("name,a,b,class\nP,1,3,0\nQ,4,oops,1\nR,2,5,0\n")
    actual = read_source(path, passthrough=("class",), exclude=("b",))
    assert (actual.names, actual.key_labels) == (("a",), ("name",))
    assert actual.label_columns["class"] == ["0", "1", "0"]
    with pytest.raises(ValueError, match="`exclude`: column 'c' not found"):
        read_source(path, exclude=("c",))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_transpose(values, tmp_path, read_source, suffix):
    frame = pd.DataFrame(values.T, ["Total output", "b", "c", "d"], NAMES)
    frame = frame.assign(Total=frame.sum(axis=1))
    getattr(frame, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(
        path := tmp_path / f"x.{suffix}"
    )
    actual = read_source(xpca.Sheet(path, transpose=True), exclude=("d",))
    assert (actual.names, actual.labels) == (("Total output", "b", "c"), NAMES)
    assert_close(np.array(actual.values), values[:, :3])


@pytest.mark.parametrize("label", ["Total", "Country"])
def test_transposed_summary_is_skipped_by_label(values, tmp_path, read_source, label):
    frame = pd.DataFrame(values.T, list("abcd"), NAMES)
    frame[label] = frame.sum(axis=1) * (2 if label == "Total" else 1)
    frame.to_csv(path := tmp_path / "x.csv")
    with pytest.raises(ValueError, match=rf"`skip=\['{label}'\]`"):
        read_source(xpca.Sheet(path, transpose=True))
    assert read_source(xpca.Sheet(path, transpose=True, skip=label)).labels == NAMES
    assert read_source(xpca.Sheet(path, transpose=True, keep=label)).labels == [*NAMES, label]


def test_transpose_of_an_unlabeled_matrix(values, tmp_path):
    np.save(path := tmp_path / "x.npy", values.T)
    assert_close(xpca.fit(xpca.Sheet(path, transpose=True)).mean, values.mean(axis=0))


def test_dataframe_with_numbers_as_text_matches_the_file(values, read_source):
    frame = pd.DataFrame(values, columns=list("abcd")).astype({"b": str}).assign(note=np.nan)
    assert read_source(frame).values == values.tolist()
