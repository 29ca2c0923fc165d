"""A row is data unless a label names a summary, in every format and at every size."""

import numpy as np
import pandas as pd
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import make_correlated_data
from xpca._data.files import delimited
from xpca._data.files.spreadsheet import screening
from xpca._data.files.spreadsheet.summaries import MIN_JOINED_ROWS, find_summary_labels
from xpca._data.streams import base

VARIABLES = list("abc")
STATISTICS = {
    "Total": "sum",
    "合计": "sum",
    "Mean": "mean",
    "Max": "max",
    "MIN": "min",
    "SD": "std",
    "Std. Dev.": "std",
    "Variance": "var",
    "SE": "sem",
    "N": "count",
}


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(make_correlated_data(rng, 60, 3).round(3), columns=VARIABLES)
    labels = {"region": np.repeat(list("PQR"), 20), "name": [f"s{index}" for index in range(60)]}
    return pd.concat([pd.DataFrame(labels), frame], axis=1)


@pytest.fixture(params=["csv", "csv in blocks", "parquet", "feather", "dataframe"])
def store(request, tmp_path, monkeypatch):
    def store(frame):
        frame, suffix = frame.reset_index(drop=True), request.param.split()[0]
        path = tmp_path / f"x.{suffix}"
        if suffix == "dataframe":
            return frame
        if request.param != "csv":
            monkeypatch.setattr(delimited, "MIN_ARROW_BYTES", 0)
            monkeypatch.setattr(delimited, "BLOCK_BYTES", 400)
            monkeypatch.setattr(base, "CHUNK_BYTES", 400)
        options = {"csv": {"index": False}, "parquet": {"row_group_size": 7}, "feather": {}}
        getattr(frame, f"to_{suffix}")(path, **options[suffix])
        return path

    return store


def make_summary(frame, statistic, **labels):
    row = {"region": "", "name": "", **labels, **frame[VARIABLES].agg(statistic).round(2)}
    return pd.DataFrame([row])


@pytest.mark.parametrize("column", ["region", "name"])
def test_verified_summaries_are_excluded(frame, store, read_source, column):
    rows = [make_summary(frame, name, **{column: label}) for label, name in STATISTICS.items()]
    rows.append(make_summary(frame, "median", **{column: "Median"}))
    actual = read_source(store(pd.concat([rows[0], frame, *rows[1:]])))
    assert_close(np.array(actual.values), frame[VARIABLES].to_numpy())
    assert actual.label_columns["name"] == list(frame["name"])
    assert all(repr(label) in actual.notes for label in STATISTICS)


@pytest.mark.parametrize(("label", "statistic"), [("Subtotal", "sum"), ("Max", "max")])
@pytest.mark.parametrize("is_above", [False, True])
def test_group_summaries_are_excluded(frame, store, read_source, label, statistic, is_above):
    parts = []
    for region, group in frame.groupby("region"):
        summary = make_summary(group, statistic, region=region, name=label)
        parts += [summary, group] if is_above else [group, summary]
    actual = read_source(store(pd.concat([*parts, make_summary(frame, "sum", region="Total")])))
    assert_close(np.array(actual.values), frame[VARIABLES].to_numpy())


@pytest.mark.parametrize("label", ["Total", "Mean", "Median", "Max", "SD"])
def test_unverifiable_summary_is_refused(frame, store, read_source, label):
    frame.loc[59, "name"] = label
    with pytest.raises(ValueError, match=rf"(Line 61|Row 60) is labeled '{label}'"):
        read_source(store(frame))


def test_names_that_resemble_summaries_are_data(frame, store, read_source):
    frame.loc[[5, 17, 30], "name"] = ["Max", "SD", "SE"]
    frame["region"] = list("SWN") * 20
    actual = read_source(store(pd.concat([frame, make_summary(frame, "sum", name="Total")])))
    assert_close(np.array(actual.values), frame[VARIABLES].to_numpy())


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_skip_and_keep_take_labels(frame, tmp_path, read_source, suffix):
    frame.loc[::6, "region"] = "Average"
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"x.{suffix}", index=False)
    with pytest.raises(ValueError, match=r"`skip=\['Average'\]`.*`keep=\['Average'\]`"):
        read_source(path)
    assert len(read_source(xpca.Sheet(path, keep=["Average"])).values) == 60
    actual = read_source(xpca.Sheet(path, skip=["Average", "s1"]))
    assert actual.label_columns["name"] == [f"s{index}" for index in range(2, 60) if index % 6]


def test_fit_and_scores_exclude_the_same_parquet_row(frame, tmp_path):
    path = tmp_path / "x.parquet"
    pd.concat([frame, make_summary(frame, "sum", name="Total")]).to_parquet(path, index=False)
    with pytest.warns(xpca.ReadingWarning, match="row 61, 'Total'"):
        model = xpca.fit(path, columns=VARIABLES)
    with pytest.warns(xpca.ReadingWarning, match="row 61, 'Total'"):
        assert_close(model.transform(path), model.transform(frame[VARIABLES].to_numpy()))


def test_frequent_category_needs_no_second_pass(rng, tmp_path, monkeypatch):
    frame = pd.DataFrame(rng.random((5000, 3)), columns=VARIABLES)
    frame.assign(state=["SD", "ND"] * 2500).to_parquet(path := tmp_path / "x.parquet")
    monkeypatch.delattr(screening.RowScreen, "run_audit")
    assert xpca.fit(path, columns=VARIABLES).n_samples == 5000


def test_heavy_tailed_rows_and_center_points_are_data(rng, read_text):
    design = np.array([[10, 1.5], [10, 3.5], [30, 1.5], [30, 3.5], [20, 2.5]])
    for values in design, (rng.standard_t(2, (300, 1)) ** 3 + rng.standard_cauchy((300, 2))):
        lines = [f"{first},{second}" for first, second in values]
        assert read_text("\n".join(["a,b", *lines]), block_bytes=999).values == values.tolist()


@pytest.mark.parametrize("prefix", ["Source: well", "# well", "Note well", "注塑"])
def test_complete_last_rows_are_not_footnotes(read_text, prefix):
    actual = read_text(f"name,a,b\nP,1,5\nQ,3,2\n\n{prefix} 1,7,9\n{prefix} 2,2,4\n")
    assert actual.values == [[1, 5], [3, 2], [7, 9], [2, 4]]


def test_output_of_describe_is_excluded_beside_a_sample_named_se(frame, store, read_source):
    frame.loc[7, "name"] = "SE"
    summaries = frame.describe().reset_index(names="name")
    actual = read_source(store(pd.concat([frame, summaries])))
    assert_close(np.array(actual.values), frame[VARIABLES].to_numpy())


@pytest.mark.parametrize("header", ["note,a,b", ",a,b"])
@pytest.mark.parametrize("row_count", [6, 1200])
def test_summary_label_in_an_otherwise_empty_column(read_text, header, row_count):
    lines = [header, *[",1.5,7", ",4.5,3"] * (row_count // 2), "Mean,3,5"]
    assert len(read_text("\n".join(lines), block_bytes=4000).values) == row_count


def test_summary_label_in_an_unselected_first_column(read_text):
    actual = read_text("a,b,c\n5,1.5,7\n2,4.5,3\n9,6,2\nMean,4,4\n", columns=["b", "c"])
    assert actual.values == [[1.5, 7], [4.5, 3], [6, 2]]


@pytest.mark.parametrize("label", [None, " Grand Total ", "合计", "Mean (kg)", "skipped label"])
@pytest.mark.parametrize("index", [0, 7, -1])
def test_long_arrow_column_finds_summary_label_at_any_index(label, index):
    pyarrow = pytest.importorskip("pyarrow")
    labels = [f"item {row}" if row % 5 else None for row in range(MIN_JOINED_ROWS)]
    labels[index] = label
    column = pyarrow.chunked_array([labels[:9], labels[9:]])
    assert set(find_summary_labels(column, {"skipped label"})) == {label} - {None}
