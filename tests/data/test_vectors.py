"""Columns of equal-length numeric lists."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data
from xpca._data.in_memory import as_table

pytestmark = pytest.mark.filterwarnings("error::xpca.ReadingWarning")


def convert_to_polars(table):
    return pytest.importorskip("polars").from_arrow(table)


CONTAINERS = {
    "arrow": lambda table: table,
    "arrow chunks": lambda table: pa.concat_tables([table[:3], table[3:3], table[3:]]),
    "polars": convert_to_polars,
    "pandas": lambda table: table.to_pandas(),
    "pandas lists": lambda table: pd.DataFrame(table.to_pydict()),
    "pandas arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.fixture(params=CONTAINERS)
def make_frame(request):
    return lambda columns: CONTAINERS[request.param](pa.table(columns))


@pytest.fixture(params=[False, True], ids=["one table", "streamed"])
def streaming(request, monkeypatch):
    if request.param:
        monkeypatch.setattr("xpca._data.streams.dataframe.MIN_STREAMING_SIZE", 10)
        monkeypatch.setattr("xpca._data.streams.base.CHUNK_BYTES", 500)


def make_vectors(x, list_type=None):
    vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
    return vectors if list_type is None else vectors.cast(list_type(vectors.type.value_type))


@pytest.mark.parametrize("list_type", [None, pa.list_, pa.large_list])
def test_only_vector_column_is_the_data(make_frame, streaming, rng, list_type):
    x = make_correlated_data(rng, 60, 4)
    frame = make_frame({"id": range(60), "text": ["a"] * 60, "v": make_vectors(x, list_type)})
    with pytest.warns(xpca.ReadingWarning, match="'v'.*excluded: 'id', 'text'") as record:
        model = xpca.fit(frame, 2)
    assert len(record) == 1
    assert model.feature_names == ("v[0]", "v[1]", "v[2]", "v[3]")
    expected = compute_reference(x).scores
    assert_close(np.asarray(model.transform(frame)["PC2"]), expected[:, 1])
    assert_close(model.transform(x), expected[:, :2])


def test_vectors_combine_with_scalars_weights_and_element_names(make_frame, streaming, rng):
    x, weights = make_correlated_data(rng, 60, 6), rng.integers(1, 3, 60)
    ragged = [[1] * (row % 3) for row in range(60)]
    columns = {"u": make_vectors(x[:, :2]), "s": x[:, 2], "v": make_vectors(x[:, 3:])}
    frame = make_frame(columns | {"w": weights, "tokens": ragged})
    for keys, indices in (
        (["v", "s", "u"], [3, 4, 5, 2, 0, 1]),
        (["v[2]", "s", "v[0]"], [5, 2, 3]),
        ([False, True, True, False, False], [2, 3, 4, 5]),
        ([2, 0], [3, 4, 5, 0, 1]),
    ):
        actual = xpca.covariance(frame, columns=keys, sample_weight="w")
        assert_close(actual, np.cov(x[:, indices].T, fweights=weights))
    with pytest.raises(ValueError, match="several vector columns: 'u', 'v'"):
        xpca.fit(make_frame(columns))


@pytest.mark.parametrize("list_type", [pa.list_(pa.float64()), pa.list_(pa.float64(), 3)])
def test_null_vectors_and_elements_are_missing(make_frame, streaming, rng, list_type):
    x = make_correlated_data(rng, 60, 3)
    rows = x.tolist()
    rows[:30], rows[41][1] = [None] * 30, None
    frame = make_frame({"v": pa.array(rows, list_type)})
    expected = compute_reference(np.delete(x, [*range(30), 41], axis=0)).eigenvalues
    assert_close(xpca.fit(frame, missing="drop").eigenvalues, expected)
    with pytest.raises(ValueError, match=r"Column 'v\[0\]' contains NaN .* row 0 "):
        xpca.fit(frame)


@pytest.mark.parametrize("length", [0, 1, 3])
def test_ragged_vector_is_located(make_frame, streaming, rng, length):
    rows = make_correlated_data(rng, 60, 2).tolist()
    rows[47] = [1.0] * length
    with pytest.raises(ValueError, match=f"'v' holds a vector of length {length} in row 47 "):
        xpca.fit(make_frame({"v": rows}))


@pytest.mark.parametrize("length", [3, 5])
def test_model_and_chunks_require_the_same_length(make_frame, rng, length):
    first, other = (
        make_frame({"v": make_vectors(make_correlated_data(rng, 9, size))}) for size in (4, length)
    )
    with pytest.raises(ValueError, match=f"length {length}, but the model .* length 4"):
        xpca.fit(first).transform(other)
    with pytest.raises(ValueError, match=f"Chunk 1.* length {length}"):
        xpca.fit([first, other])


def test_vector_name_applies_to_flip_and_to_moments(rng):
    x = make_correlated_data(rng, 60, 3)
    moments = xpca.moments(
        pa.table({"s": x[:, 0], "v": make_vectors(x[:, 1:])}), columns=["s", "v"]
    )
    assert_close(xpca.covariance(moments, flip="v"), np.cov((x * [1, -1, -1]).T))
    assert_close(xpca.covariance(moments, columns="v"), np.cov(x[:, 1:].T))


def test_chunks_warn_once(make_frame, rng):
    x = make_correlated_data(rng, 60, 4)
    chunks = [make_frame({"id": range(20), "v": make_vectors(part)}) for part in np.split(x, 3)]
    with pytest.warns(xpca.ReadingWarning) as record:
        model = xpca.fit(chunks, 2, method="svd")
    assert len(record) == 1
    assert_close(model.eigenvalues, compute_reference(x).eigenvalues)


@pytest.mark.parametrize("container", ["arrow", "arrow chunks", "polars", "pandas"])
@pytest.mark.parametrize(
    ("dtype", "result_dtype"), [("f2", "f4"), ("f4", "f4"), ("i1", "f8"), ("?", "f8")]
)
def test_element_dtype_sets_the_precision(rng, container, dtype, result_dtype):
    x = rng.integers(0, 2 if dtype == "?" else 100, (60, 3)).astype(dtype)
    actual = xpca.fit(CONTAINERS[container](pa.table({"v": make_vectors(x)}))).eigenvalues
    assert actual.dtype == result_dtype
    assert_close(actual, compute_reference(x).eigenvalues, 1e-5)


def test_tensor_column_is_flattened(rng):
    x = make_correlated_data(rng, 60, 6)
    tensors = x.reshape(60, 2, 3)
    arrow_table = pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)})
    for frame in arrow_table, pytest.importorskip("polars").DataFrame({"v": tensors}):
        assert_close(xpca.covariance(frame), np.cov(x.T))


@pytest.mark.parametrize("container", ["arrow", "polars", "pandas arrow"])
@pytest.mark.parametrize("list_type", [None, pa.large_list])
def test_contiguous_vectors_are_not_copied(rng, container, list_type):
    x = make_correlated_data(rng, 60, 4).astype("f4")
    frame = CONTAINERS[container](pa.table({"v": make_vectors(x, list_type)})[10:])
    values = as_table(frame).values
    assert np.shares_memory(values, x)
    assert np.array_equal(values, x[10:])


@pytest.mark.parametrize("container", ["arrow chunks", "pandas"])
def test_scattered_vectors_are_converted_in_bounded_memory(rng, monkeypatch, container):
    monkeypatch.setattr("xpca._data.streams.base.CHUNK_BYTES", 2**18)
    x = rng.standard_normal((20_000, 128), "f4")
    frame = CONTAINERS[container](pa.table({"v": make_vectors(x)}))
    xpca.moments(frame)
    tracemalloc.start()
    xpca.moments(frame)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < x.nbytes / 2


@pytest.mark.parametrize("value", ["text", ["1", "2"], 3.0, [[1, 2], [3, 4]]])
def test_pandas_object_that_is_not_a_vector_is_located(value):
    with pytest.raises(TypeError, match=r"Column 'v' holds .* in row 2 "):
        xpca.fit(pd.DataFrame({"v": [[1, 2], [3, 5], value]}))


@pytest.mark.parametrize("list_type", [None, pa.list_])
def test_dask_dataframe_of_vectors(rng, tmp_path, list_type):
    dask_dataframe = pytest.importorskip("dask.dataframe")
    x = make_correlated_data(rng, 60, 4)
    for index, part in enumerate(np.split(x, 3)):
        table = pa.table({"id": range(20), "v": make_vectors(part, list_type)})
        pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / f"{index}.parquet")
    frame = dask_dataframe.read_parquet(tmp_path)
    with pytest.warns(xpca.ReadingWarning):
        model = xpca.fit(frame, 2)
    assert_close(model.transform(frame).compute().values, compute_reference(x).scores[:, :2])
