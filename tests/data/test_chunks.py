"""Lists and iterators of chunks, and sources that are sliced by rows."""

import sqlite3
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference, make_correlated_data
from xpca._data.streams import base, chunks, sliceable
from xpca._lib import threads


def make_generator(parts):
    yield from parts


EACH_CONTAINER = pytest.mark.parametrize("make_container", [list, iter, make_generator])


@pytest.fixture(params=[2**17, 30])
def min_chunk_size(request, monkeypatch):
    """Cover both concatenation of small chunks and in-place reading of large ones."""
    monkeypatch.setattr(chunks, "MIN_CHUNK_SIZE", request.param)


@EACH_CONTAINER
def test_chunks_match_reference_in_every_namespace(lib, rng, make_container, min_chunk_size):
    x = make_correlated_data(rng, 300, 4)
    parts = [lib.asarray(part) for part in np.split(x, [0, 1, 100, 100, 200])]
    model, expected = (
        xpca.fit(make_container(parts), 2, flip=[1]),
        compute_reference(x * [1, -1, 1, 1]),
    )
    assert model.n_samples == 300
    assert_close(model.eigenvalues, expected.eigenvalues, like=parts[1])
    scores = list(model.transform(make_container(parts)))
    assert [part.shape[0] for part in scores] == [0, 1, 99, 0, 100, 100]
    assert_close(np.concatenate(list(map(to_numpy, scores))), expected.scores[:, :2])
    assert_close(
        model.ranking(make_container(parts)), np.argsort(np.argsort(-expected.composite(2))) + 1
    )


@given(boundaries=st.lists(st.integers(0, 200), max_size=12), seed=st.integers(0, 99))
def test_chunk_boundaries_do_not_affect_the_result(boundaries, seed):
    x = make_correlated_data(np.random.default_rng(seed), 200, 3) + 1e9
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "MIN_CHUNK_SIZE", 1)
        actual = xpca.covariance(make_generator(np.split(x, sorted(boundaries))), columns=[2, 0])
    assert_close(actual, np.cov((x - 1e9)[:, [2, 0]].T))


@pytest.mark.parametrize("m", [3, 130])
def test_iterator_may_reuse_its_buffer(rng, m, min_chunk_size):
    x = make_correlated_data(rng, 6000, m)

    def iter_reused_buffer():
        buffer = np.empty((600, m))
        for part in np.split(x, 10):
            buffer[...] = part
            yield buffer
            buffer[...] = np.nan

    assert_close(xpca.correlation(iter_reused_buffer()), np.corrcoef(x.T))


def test_iterator_runs_on_the_calling_thread(rng):
    x, database = make_correlated_data(rng, 50, 2), sqlite3.connect(":memory:")
    database.execute("create table t (a, b)")
    database.executemany("insert into t values (?, ?)", x.tolist())
    cursor = database.execute("select * from t")
    assert_close(xpca.correlation(iter(lambda: cursor.fetchmany(7), [])), np.corrcoef(x.T))
    database.close()


@pytest.mark.skipif(threads.get_thread_count() < 2, reason="requires two threads")
def test_reading_overlaps_computing(rng, monkeypatch):
    second_chunk_requested, compute_chunk_moments = threading.Event(), base.compute_chunk_moments

    def wait_then_compute(*arguments):
        assert second_chunk_requested.wait(20)
        return compute_chunk_moments(*arguments)

    def iter_chunks():
        yield make_correlated_data(rng, 2000, 128)
        second_chunk_requested.set()
        yield make_correlated_data(rng, 2000, 128)

    monkeypatch.setattr(base, "compute_chunk_moments", wait_then_compute)
    assert xpca.moments(iter_chunks()).n_samples == 4000


@EACH_CONTAINER
def test_result_is_bitwise_independent_of_thread_count(rng, make_container):
    parts = np.array_split(make_correlated_data(rng, 200_000, 9), 7)
    with threadpool_limits(1):
        single_threaded = xpca.covariance(make_container(parts))
    assert np.array_equal(xpca.covariance(make_container(parts)), single_threaded)


def test_memory_is_independent_of_chunk_count(rng):
    part = make_correlated_data(rng, 500, 8)
    xpca.fit(part.copy() for _ in range(100))
    tracemalloc.start()
    xpca.fit(part.copy() for _ in range(3000))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3000 * part.nbytes / 3


def make_polars_frame(columns):
    return pytest.importorskip("polars").DataFrame(columns)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, make_polars_frame, pa.table, pa.record_batch])
def test_dataframes_are_matched_by_name(rng, make_frame, min_chunk_size):
    x = make_correlated_data(rng, 100, 3)
    first, second = (dict(zip("abc", part.T, strict=True)) for part in np.split(x, 2))
    parts = [make_frame({"a": []}), make_frame(first), make_frame(dict(reversed(second.items())))]
    model = xpca.fit(iter(parts), 2)
    assert model.feature_names == ("a", "b", "c")
    scores = [np.asarray(part["PC1"]) for part in model.transform(parts[1:])]
    assert_close(np.concatenate(scores), compute_reference(x).scores[:, 0])
    with pytest.raises(ValueError, match=r"Chunk 3, which starts at row 100 .*lacks: 'd'"):
        xpca.fit([*parts, make_frame(first | {"d": first["a"]})])
    with pytest.raises(ValueError, match=r"Chunk 3, .* column 'c' not found"):
        xpca.fit([*parts, make_frame({"a": first["a"], "b": first["b"]})])
    extra = make_frame(first | {"d": first["a"]})
    assert xpca.fit([*parts, extra], columns=["c", "a"]).n_samples == 150


def test_chunks_may_have_different_dtypes(rng, min_chunk_size):
    x = np.round(make_correlated_data(rng, 90, 3) * 100)
    parts = [x[:30].astype("int16"), x[30:60].tolist(), x[60:].astype(">f8")]
    assert_close(xpca.fit(parts).eigenvalues, compute_reference(x).eigenvalues)


@EACH_CONTAINER
def test_nonfinite_value_is_located_by_row_and_chunk(rng, make_container, min_chunk_size):
    x = make_correlated_data(rng, 300, 3)
    model, x[217, 2] = xpca.fit(x), np.inf
    for function in xpca.fit, model.ranking, lambda parts: list(model.transform(parts)):
        with pytest.raises(ValueError, match=r"Column 2 .*infinite.* row 217, .*row 17 of chunk 3"):
            function(make_container(np.split(x, [0, 100, 200])))


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ([np.eye(3), np.eye(4)], ValueError, "Chunk 1, which starts at row 3 .*4 columns"),
        ([np.eye(3), np.ones(3)], ValueError, r"Chunk 1.*\(1, m\)"),
        ([np.eye(3), np.ones((2, 3, 3))], ValueError, "Chunk 1.*batch"),
        ([np.eye(2), [[1, "x"]]], TypeError, "Chunk 1.*'x'"),
        ([np.eye(2), None], TypeError, "Chunk 1.*NoneType"),
        ([], ValueError, "no rows"),
        ([np.ones((1, 3))], ValueError, "1 row, but the minimum is 2"),
    ],
)
def test_invalid_chunks_are_rejected(parts, error, message):
    with pytest.raises(error, match=message):
        xpca.fit(iter(parts))


def test_n_components_is_checked_after_rows_are_counted(rng):
    x = make_correlated_data(rng, 4, 6)
    assert xpca.fit(iter([x]), "all").n_components == 3
    with pytest.raises(ValueError, match="from 1 to 3"):
        xpca.fit(iter([x]), 5)


def test_large_memory_map_is_read_in_views(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(sliceable, "VIEW_SIZE", 400)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", float, (250, 4))
    x[...], reports = make_correlated_data(rng, 250, 4), []
    model = xpca.fit(x, columns=[0, 1, 3], progress=lambda *counts: reports.append(counts))
    assert_close(model.eigenvalues, compute_reference(x[:, [0, 1, 3]]).eigenvalues)
    assert reports == [(100, 250), (200, 250), (250, 250)]
    x[222, 1] = np.nan
    with pytest.raises(ValueError, match="row 222 "):
        xpca.fit(x)


def test_dataset_is_sliced_and_never_loaded(rng, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_BYTES", 1000)
    x = make_correlated_data(rng, 250, 4)

    class Dataset:
        shape, dtype, __getitem__ = x.shape, x.dtype, x.__getitem__

        def __array__(self):
            raise MemoryError

    assert_close(xpca.fit(Dataset(), 2).transform(Dataset()), compute_reference(x).scores[:, :2])


def test_chunks_are_streamed_through_the_gpu(gpu, rng, min_chunk_size):
    x = make_correlated_data(rng, 400, 5)
    model = xpca.fit(make_generator(np.split(x, 4)), device="cuda")
    assert model.plan.accumulate == "cuda-stream"
    assert_close(model.eigenvalues, compute_reference(x).eigenvalues, like=x)
