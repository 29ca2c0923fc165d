"""Dataframes that are read in place, or converted a few rows at a time."""

import tracemalloc

import numpy as np
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data


@pytest.fixture(params=["pandas", "nullable", "arrow-backed", "polars", "pyarrow"])
def make_frame(request, monkeypatch):
    monkeypatch.setattr("xpca._data.streams.dataframe.MIN_STREAMING_SIZE", 10)
    monkeypatch.setattr("xpca._data.streams.base.CHUNK_BYTES", 2000)
    if request.param in ("polars", "pyarrow"):
        library = pytest.importorskip(request.param)
        return library.DataFrame if request.param == "polars" else library.table
    pandas = pytest.importorskip("pandas")
    backend = {"nullable": "numpy_nullable", "arrow-backed": "pyarrow"}.get(request.param)

    def make_pandas_frame(columns):
        frame = pandas.DataFrame(columns).rename(index=lambda row: f"r{row}")
        return frame.convert_dtypes(dtype_backend=backend) if backend else frame

    return make_pandas_frame


def make_mixed_columns(rng, n=500):
    x = make_correlated_data(rng, n, 4)
    columns = {"a": x[:, 0], "b": x[:, 1].astype("f4"), "c": (9 * x[:, 2]).astype("i4")}
    columns["d"] = x[:, 3] > x[:, 3].mean()
    return columns, np.column_stack(list(columns.values()))


def test_mixed_dtypes_are_selected_by_name(make_frame, rng):
    columns, x = make_mixed_columns(rng)
    frame = make_frame({"town": ["x"] * len(x), **columns})
    model, expected = (
        xpca.fit(frame, "all", columns=list("abcd"), flip="c"),
        compute_reference(x * [1, 1, -1, 1]),
    )
    scores = model.transform(make_frame(dict(reversed(columns.items()))))
    assert type(scores) is type(frame)
    assert not hasattr(frame, "iloc") or scores.index.equals(frame.index)
    assert_close(np.asarray(scores["PC2"]), expected.scores[:, 1])
    assert_close(np.asarray(model.inverse_transform(scores)["c"]), x[:, 2])
    assert model.ranking(frame).tolist() == model.ranking(x).tolist()
    with pytest.raises(TypeError, match="'town'"):
        xpca.fit(frame)


def test_unlabeled_model_selects_columns_by_position(make_frame, rng):
    columns, x = make_mixed_columns(rng)
    for indices in None, [3, 1]:
        model = xpca.fit(x, 2, columns=indices)
        assert_close(
            np.asarray(model.transform(make_frame(columns))["PC2"]), model.transform(x)[:, 1]
        )
    batch_model = xpca.fit(np.stack([x, x[::-1]]), 2)
    assert_close(batch_model.transform(make_frame(columns)), batch_model.transform(x))


@pytest.mark.parametrize("method", ["covariance", "gram", "svd", "iterative"])
def test_weights_and_nulls_work_with_every_method(make_frame, rng, method):
    (columns, x), weights = make_mixed_columns(rng), rng.integers(0, 3, 500)
    columns["c"] = [None if row == 321 else int(value) for row, value in enumerate(columns["c"])]
    with pytest.raises(ValueError, match=r"Column 'c' contains NaN .* row 321 "):
        xpca.fit(make_frame(columns), method=method)
    expected = compute_reference(
        np.repeat(x, weights * (np.arange(500) != 321), axis=0)
    ).eigenvalues[:2]
    for frame, sample_weight in (
        (make_frame(columns), weights),
        (make_frame({"w": weights, **columns}), "w"),
    ):
        model = xpca.fit(frame, 2, sample_weight=sample_weight, missing="drop", method=method)
        assert_close(model.eigenvalues[:2], expected, 1e-8)


@pytest.mark.parametrize("is_one_block", [False, True], ids=["mixed", "one block"])
def test_no_full_copy_is_made(rng, monkeypatch, is_one_block):
    pandas = pytest.importorskip("pandas")
    monkeypatch.setattr("xpca._data.streams.base.CHUNK_BYTES", 2**19)
    frame = pandas.DataFrame(rng.standard_normal((400_000, 20))).add_prefix("x")
    frame = frame if is_one_block else frame.astype({"x3": "int32", "x4": "Float64"})
    xpca.fit(frame, 1).transform(frame)
    tracemalloc.start()
    xpca.fit(frame, 1).transform(frame)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8 * frame.size / 3


@pytest.fixture
def long_columns(rng):
    """Columns that are long enough to be read in place, with outliers in the shift sample."""
    pytest.importorskip("numba")
    columns, _ = make_mixed_columns(rng, 40_001)
    columns |= {"a": columns["a"] + 1e3 * (np.arange(40_001) % 313 == 0), "d": columns["d"] * 1}
    return columns


def test_long_columns_are_read_in_place(make_frame, long_columns, monkeypatch):
    x, reports = np.column_stack(list(long_columns.values())), []
    frame = make_frame({"town": np.full(len(x), "x"), **long_columns})
    if not hasattr(frame, "iloc") or isinstance(frame["a"].dtype, np.dtype):
        monkeypatch.setattr("xpca._data.streams.dataframe.DataFrameSource.iter_chunks", None)
    model = xpca.fit(frame, columns=list("dcab"), progress=lambda *rows: reports.append(rows))
    assert_close(model.eigenvalues, compute_reference(x).eigenvalues)
    assert_close(model.mean, x.mean(axis=0)[[3, 2, 0, 1]])
    assert (model.feature_names, reports[-1]) == (tuple("dcab"), (len(x), len(x)))


def test_nonfinite_value_in_long_columns_is_located(make_frame, long_columns):
    long_columns["b"][30_000] = np.inf
    with pytest.raises(ValueError, match="Column 'b' contains an infinite value in row 30000 "):
        xpca.fit(make_frame(long_columns))


@pytest.mark.parametrize(
    "boundaries", [[40_001] * 4, [40_001, 40_001, 40_000, 7]], ids=["aligned", "unaligned"]
)
def test_arrow_columns_may_have_several_chunks(long_columns, monkeypatch, boundaries):
    pyarrow = pytest.importorskip("pyarrow")
    monkeypatch.setattr("xpca._data.streams.dataframe.MIN_STREAMING_SIZE", 10)
    half = np.column_stack(list(long_columns.values()))
    x = np.concatenate([half, half * 2 + 1]).astype("f4")
    chunks = (
        np.split(column.copy(), [boundary])
        for column, boundary in zip(x.T, boundaries, strict=True)
    )
    model = xpca.fit(pyarrow.table(list(map(pyarrow.chunked_array, chunks)), list("abcd")))
    assert_close(model.eigenvalues, compute_reference(x.astype(float)).eigenvalues, 1e-5, like=x)
