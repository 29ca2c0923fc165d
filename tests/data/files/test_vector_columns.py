"""Vector columns in Parquet and Arrow files, and their scores."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data
from xpca._data.files import parquet, writers
from xpca._data.streams import base


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(base, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(parquet, "MAX_WHOLE_GROUP_ROWS", 100)
    monkeypatch.setattr(writers, "ROW_GROUP_BYTES", 2000)


@pytest.fixture
def values(rng):
    return make_correlated_data(rng, 200, 6)


def make_table(values, list_type="fixed"):
    vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    if list_type == "tensor":
        vectors = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    elif list_type != "fixed":
        vectors = vectors.cast(getattr(pa, list_type)(vectors.type.value_type))
    ids = np.arange(len(values)) * 7
    tags = [["a", str(each)] for each in ids]
    return pa.table({"id": ids, "tags": tags, "embedding": vectors, "price": ids / 3})


def write_table(table, path, row_group_size=None):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=row_group_size)
    else:
        pyarrow.feather.write_feather(table, path, chunksize=row_group_size)
    return path


@pytest.mark.parametrize("list_type", ["fixed", "list_", "large_list", "tensor"])
@pytest.mark.parametrize(
    ("name", "group_size"), [("x.parquet", 30), ("x.parquet", None), ("x.arrow", 30)]
)
def test_only_vector_column_is_the_data(values, tmp_path, list_type, name, group_size):
    path = write_table(make_table(values, list_type), tmp_path / name, group_size)
    with pytest.warns(xpca.ReadingWarning, match="excluded: 'id', 'tags', 'price'"):
        model = xpca.fit(path, 2)
    assert_close(model.transform(path), compute_reference(values).scores[:, :2])


def test_vectors_elements_and_scalars_can_be_selected_together(values, tmp_path):
    table = make_table(values)
    path, price = write_table(table, tmp_path / "x.parquet"), table["price"].to_numpy()
    actual = xpca.covariance(path, columns=["price", "embedding"])
    assert_close(actual, np.cov(np.c_[price, values].T))
    actual = xpca.covariance(path, columns=["embedding[3]", "embedding[1]"])
    assert_close(actual, np.cov(values[:, [3, 1]].T))
    actual = xpca.fit(path, columns="embedding", sample_weight="price").mean
    assert_close(actual, np.average(values, axis=0, weights=price))


def test_dataframe_with_a_vector_column_is_read_like_a_file(values, read_source):
    actual = read_source(make_table(values).to_pandas())
    assert (actual.values, actual.key_labels) == (values.tolist(), ("id",))


def test_ragged_or_mismatched_vectors_are_refused(values, tmp_path):
    vectors = values.tolist()
    vectors[150].pop()
    ragged = write_table(pa.table({"embedding": vectors}), tmp_path / "ragged.parquet", 30)
    with pytest.raises(ValueError, match=r"ragged.parquet: .*'embedding'.* length 5 in row 150"):
        xpca.fit(ragged)
    short = write_table(make_table(values[:, :5].copy()), tmp_path / "short.parquet")
    full = write_table(make_table(values), tmp_path / "full.parquet")
    with pytest.raises(ValueError, match="length 6"):
        xpca.fit([short, full], columns="embedding")
    with pytest.raises(ValueError, match="length 6"):
        xpca.fit(short, columns="embedding").transform(full)


def test_several_vector_columns_require_columns(values, tmp_path):
    table = make_table(values)
    path = write_table(table.append_column("other", table["embedding"]), tmp_path / "x.parquet")
    with pytest.raises(ValueError, match="several vector columns"):
        xpca.fit(path)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-9), ("float16", 2e-3)])
def test_scores_form_a_vector_column_beside_the_passthrough(values, tmp_path, dtype, tolerance):
    table, output = make_table(values), tmp_path / "scores.parquet"
    path = write_table(table, tmp_path / "x.parquet", 30)
    model, expected = xpca.fit(path, 3, columns="embedding"), compute_reference(values)
    for _ in range(2):  # the second call replaces the output of the first
        model.transform_file(
            path, output, composite=True, passthrough=["price", "tags"], dtype=dtype
        )
    actual = pq.read_table(output)
    assert actual.column_names == ["price", "tags", "embedding", "composite"]
    assert (
        actual.select(["price", "tags"]).to_pylist() == table.select(["price", "tags"]).to_pylist()
    )
    assert actual["embedding"].type.value_type == pa.from_numpy_dtype(np.dtype(dtype))
    assert_close(np.array(actual["embedding"].to_pylist()), expected.scores[:, :3], tolerance)
    assert_close(np.array(actual["composite"].to_pylist()), expected.composite(3), tolerance)


@pytest.mark.parametrize("suffix", ["csv", "npy"])
def test_other_formats_get_one_column_for_each_score(values, tmp_path, suffix):
    path, output = write_table(make_table(values), tmp_path / "x.parquet"), tmp_path / f"y.{suffix}"
    xpca.fit(path, 2, columns="embedding").transform_file(path, output, dtype=np.float16)
    actual = np.load(output) if suffix == "npy" else pd.read_csv(output, index_col="id").to_numpy()
    assert_close(actual.astype(float), compute_reference(values).scores[:, :2], 2e-3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("y.parquet", {"dtype": "int8"}, "dtype"),
        ("y.parquet", {"dtype": "float16"}, "overflows"),
        ("y.parquet", {"passthrough": "ids"}, "`passthrough`: column 'ids' not found"),
        ("y.parquet", {"passthrough": "embedding"}, "name of another column"),
        ("y.npy", {"passthrough": "id"}, "`passthrough` requires"),
    ],
)
def test_invalid_output_options_leave_no_file(values, tmp_path, name, options, message):
    path = write_table(make_table(values * 1e6), tmp_path / "x.parquet")
    model = xpca.fit(path, 2, columns="embedding", scale="center")
    with pytest.raises(ValueError, match=message):
        model.transform_file(path, tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == [path]
