import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data
from xpca._data.files import delimited, writers
from xpca._data.streams import base

OUTPUT_FORMATS = ["npy", "csv", "parquet"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(base, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(delimited, "MIN_ARROW_BYTES", 2500)
    monkeypatch.setattr(writers, "ROW_GROUP_BYTES", 3000)


@pytest.fixture
def dataframe(rng):
    index = pd.Index([f"北京, {i:03}" for i in range(300)], name="town")
    return pd.DataFrame(make_correlated_data(rng, 300, 3), index, list("abc"))


@pytest.fixture
def source(dataframe, tmp_path):
    dataframe.to_parquet(tmp_path / "x.parquet")
    return tmp_path / "x.parquet"


def read_scores(path):
    if path.suffix == ".npy":
        return pd.DataFrame(np.load(path))
    return pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
@pytest.mark.parametrize("input_format", ["csv", "parquet", "feather"])
def test_scores_and_labels_are_written(dataframe, tmp_path, input_format, output_format):
    source, output = tmp_path / f"x.{input_format}", tmp_path / f"scores.{output_format}"
    getattr(dataframe[list("cab")], f"to_{input_format}")(source)
    model, expected = xpca.fit(dataframe, 2), compute_reference(dataframe.values)
    assert model.transform_file(source, output, whiten=True, composite=True) == 300
    actual = read_scores(output)
    assert_close(actual.iloc[:, -3:-1].values, (expected.scores / expected.eigenvalues**0.5)[:, :2])
    assert_close(actual.iloc[:, -1].values, expected.composite(2))
    if output_format != "npy":
        assert list(actual) == ["town", "PC1", "PC2", "composite"]
        assert list(actual["town"]) == list(dataframe.index)


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_input_without_rows_gives_an_empty_output(dataframe, tmp_path, output_format):
    source, output = tmp_path / "x.csv", tmp_path / f"scores.{output_format}"
    dataframe[:0].to_csv(source)
    assert xpca.fit(dataframe, 2).transform_file(source, output) == 0
    assert read_scores(output).shape == (0, 2 if output_format == "npy" else 3)


def test_csv_labels_cannot_be_evaluated_as_formulas(dataframe, tmp_path):
    source, output = tmp_path / "x.parquet", tmp_path / "scores.csv"
    labels = ["=1+1", "@a", "-b", "-7", "007"]
    dataframe[:5].assign(**{"=who": labels}).to_parquet(source, index=False)
    xpca.fit(dataframe).transform_file(source, output, label="=who")
    assert list(pd.read_csv(output, dtype=str)["'=who"]) == ["'=1+1", "'@a", "'-b", "-7", "007"]


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_error_or_interrupt_preserves_the_earlier_output(dataframe, source, output_format):
    def interrupt(done, total):
        if done > 100:
            raise KeyboardInterrupt

    model, output = xpca.fit(dataframe), source.with_name(f"scores.{output_format}")
    model.transform_file(source, output, whiten=True)
    expected = output.read_bytes()
    dataframe.iloc[290, 1] = np.inf
    dataframe.to_parquet(source, row_group_size=20)
    with pytest.raises(ValueError, match=r"'b' .* row 290 of"):
        model.transform_file(source, output)
    with pytest.raises(KeyboardInterrupt):
        model.transform_file(source, output, progress=interrupt)
    assert output.read_bytes() == expected
    assert set(source.parent.iterdir()) == {source, output}


def test_input_is_never_overwritten(dataframe, source):
    with pytest.raises(ValueError, match="also an input"):
        xpca.fit(dataframe).transform_file(source.parent, source)


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.Index(['a "b"\nc', "=d", None], name="=line\nbreak, comma"),
        pd.Index([-7, 8, 90]),
        pd.date_range("2020-01-01", periods=3, tz="Asia/Shanghai", name="time"),
    ],
    ids=["none", "text", "integer", "time"],
)
def test_earlier_output_is_replaced(dataframe, source, output_format, index):
    dataframe[:3].set_index(index).to_parquet(source)
    output = source.with_name(f"scores.{output_format}")
    xpca.fit(dataframe, 3).transform_file(source, output, composite=True)
    xpca.fit(dataframe, 1).transform_file(source, output)
    expected = compute_reference(dataframe.values).scores[:3, 0]
    assert_close(read_scores(output).iloc[:, -1].values, expected)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("same_shape.npy", lambda scores, path: np.save(path, scores.values)),
        ("same_columns.parquet", lambda scores, path: scores.reset_index().to_parquet(path)),
        ("same_columns.csv", lambda scores, path: scores.to_csv(path)),
        ("quoted.csv", lambda scores, path: scores.to_csv(path, quoting=csv.QUOTE_NONNUMERIC)),
        ("more_columns.csv", lambda scores, path: scores.assign(age=1).to_csv(path)),
        ("other_label.csv", lambda scores, path: scores.reset_index(drop=True).to_csv(path)),
        *[
            (f"binary.{suffix}", lambda scores, path: path.write_bytes(b"\xff\0" * 300))
            for suffix in OUTPUT_FORMATS
        ],
    ],
)
def test_file_from_another_program_is_not_replaced(dataframe, source, name, write):
    model, output = xpca.fit(dataframe, 2), source.with_name(name)
    write(model.transform(dataframe).rename(index=lambda town: town[-3:] + "x"), output)
    expected = output.read_bytes()
    with pytest.raises(ValueError, match="not an earlier xpca output"):
        model.transform_file(source, output)
    assert output.read_bytes() == expected


def test_parquet_output_that_the_user_extended_is_not_replaced(dataframe, source):
    model, output = xpca.fit(dataframe, 2), source.with_name("scores.parquet")
    model.transform_file(source, output)
    table = pq.read_table(output).replace_schema_metadata(pq.read_metadata(output).metadata)
    pq.write_table(table.append_column("note", pa.array(range(300))), output)
    with pytest.raises(ValueError, match="not an earlier xpca output"):
        model.transform_file(source, output)


def test_scores_are_computed_on_the_gpu(gpu, dataframe, tmp_path):
    source, output, model = tmp_path / "x.npy", tmp_path / "scores.npy", xpca.fit(dataframe, 2)
    np.save(source, dataframe.values)
    model.transform_file(source, output, device="cuda")
    assert_close(np.load(output), compute_reference(dataframe.values).scores[:, :2])
    np.save(source, np.vstack([dataframe.values, [1, np.nan, 1]]))
    with pytest.raises(ValueError, match="row 300 of"):
        model.transform_file(source, output, device="cuda")
