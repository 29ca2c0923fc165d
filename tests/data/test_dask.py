"""Dask arrays and dataframes, on threads and on a local cluster."""

import os
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data

dask, da, dd = map(pytest.importorskip, ["dask", "dask.array", "dask.dataframe"])
distributed = pytest.importorskip("distributed")

META = np.empty((0, 0))


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    # Dask sets OMP_NUM_THREADS to 1 in this process too, which would affect later tests.
    with mock.patch.dict(os.environ), distributed.LocalCluster(**options) as cluster:
        yield cluster


@pytest.fixture(params=["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def scheduler(request):
    if request.param == "threads":
        yield
    else:
        with distributed.Client(request.getfixturevalue("cluster")):
            yield


def test_each_block_is_read_once_and_scores_stay_lazy(scheduler, rng, tmp_path):
    x, log, reports = make_correlated_data(rng, 2000, 5) + 1e8, tmp_path / "reads", []

    def log_read(block):
        with log.open("a") as file:
            file.write("r")
        return block

    lazy = da.from_array(x, chunks=(100, 3)).map_blocks(log_read, meta=META)
    model, expected = (
        xpca.fit(lazy, 2, progress=lambda *counts: reports.append(counts)),
        compute_reference(x - 1e8),
    )
    scores, composite = model.transform(lazy), model.composite(lazy)
    assert log.read_text() == "r" * 40
    assert reports == [(done, 2000) for done in range(100, 2001, 100)]
    assert (scores.shape, composite.shape) == ((2000, 2), (2000,))
    assert_close(scores.compute(), expected.scores[:, :2])
    assert_close(composite.compute(), expected.composite(2))
    assert_close(
        model.inverse_transform(scores).compute(), model.inverse_transform(scores.compute())
    )
    assert np.array_equal(model.ranking(lazy), model.ranking(x))


def test_blocks_may_be_empty_or_of_unknown_size(rng):
    x = make_correlated_data(rng, 1000, 4).astype("float32")
    is_kept = (np.arange(1000) > 300) & (rng.random(1000) < 0.5)
    lazy = da.from_array(x, chunks=(100, 4))[da.from_array(is_kept, chunks=100)]
    model = xpca.fit(lazy, 2, columns=[0, 2, 3])
    assert model.n_samples == is_kept.sum()
    expected = compute_reference(x[is_kept][:, [0, 2, 3]]).scores[:, :2]
    assert_close(model.transform(lazy).compute(), expected, 1e-4, like=x)
    with pytest.raises(ValueError, match="no rows"):
        xpca.fit(lazy[lazy[:, 0] > 1e9])


def test_dataframes_are_matched_by_name(scheduler, rng):
    x = make_correlated_data(rng, 300, 3)
    frame = pd.DataFrame(x, columns=list("abc"), index=np.arange(300) * 2).assign(town="P")
    lazy, expected = dd.from_pandas(frame, npartitions=11), compute_reference(x * [1, -1, 1])
    model = xpca.fit(lazy, 2, columns=["a", "b", "c"], flip=["b"])
    scores = model.transform(lazy[["town", "c", "b", "a"]])
    assert isinstance(scores, dd.DataFrame)
    assert scores.compute().index.equals(frame.index)
    assert_close(scores[["PC1", "PC2"]].compute().values, expected.scores[:, :2])
    assert_close(model.composite(lazy).compute().values, expected.composite(2))
    assert np.array_equal(model.ranking(lazy), model.ranking(frame))
    assert_close(xpca.fit(model.moments, flip=["b"]).eigenvalues, expected.eigenvalues)
    with pytest.raises(TypeError, match="town"):
        xpca.fit(lazy)


def test_nonfinite_value_is_located(scheduler, rng):
    x = make_correlated_data(rng, 300, 3)
    model, x[217, 1] = xpca.fit(x), np.nan
    lazy = da.from_array(x, chunks=(100, 3))
    for function in xpca.fit, lambda lazy: model.transform(lazy).compute():
        with pytest.raises(ValueError, match=r"Column 1 contains NaN.* row 217 "):
            function(lazy)
    with pytest.raises(ValueError, match="row 17 of block 2"):
        xpca.fit(dd.from_pandas(pd.DataFrame(x), npartitions=3), progress=lambda *_: None)


@pytest.mark.slow
def test_result_is_bitwise_equal_after_worker_failure(cluster, rng, tmp_path):
    x, pid_file = make_correlated_data(rng, 4000, 6), tmp_path / "killed"

    def exit_once(block, block_id=None):
        if block_id[0] == 23 and not pid_file.exists():
            pid_file.write_text(str(os.getpid()))
            os._exit(9)
        return block

    lazy = da.from_array(x, chunks=(100, 6))
    with distributed.Client(cluster) as client:
        actual = xpca.covariance(lazy.map_blocks(exit_once, meta=META))
        assert int(pid_file.read_text()) not in client.run(os.getpid).values()
    assert np.array_equal(actual, xpca.covariance(lazy))
    assert_close(actual, np.cov(x.T))


def test_blocks_may_be_on_a_gpu(gpu, rng):
    x = make_correlated_data(rng, 300, 4)
    parts = [
        da.from_delayed(dask.delayed(gpu.asarray)(part), part.shape, meta=META)
        for part in np.split(x, 3)
    ]
    with dask.config.set(scheduler="synchronous"):
        model = xpca.fit(da.concatenate(parts))
        streamed = xpca.fit(da.from_array(x, chunks=(100, 4)), device="cuda")
    assert (model.plan.accumulate, streamed.plan.accumulate) == ("cuda", "cuda-stream")
    assert_close(model.eigenvalues, compute_reference(x).eigenvalues)
    assert_close(streamed.eigenvalues, compute_reference(x).eigenvalues)


@pytest.fixture
def weighted_frame(rng):
    frame = pd.DataFrame(rng.standard_normal((600, 2)), columns=["a", "b"])
    return frame.assign(w=np.where(frame.a > 0, 9.0, 1.0), key=rng.integers(0, 50, 600))


def merge_lookup(lazy):
    lookup = dd.from_pandas(pd.DataFrame({"key": range(50), "z": 1.0}), npartitions=3)
    return lazy.merge(lookup, on="key")


REORDERINGS = {
    "none": lambda lazy: lazy,
    "merge": merge_lookup,
    "shuffle": lambda lazy: lazy.shuffle("key"),
    "shuffle without index": lambda lazy: lazy.shuffle("key", ignore_index=True),
    "set_index": lambda lazy: lazy.set_index("key"),
    "sort_values": lambda lazy: lazy.sort_values("key"),
}


@pytest.mark.parametrize("reordering", REORDERINGS)
def test_weight_series_stays_paired_with_its_rows(scheduler, weighted_frame, reordering):
    lazy = REORDERINGS[reordering](dd.from_pandas(weighted_frame, npartitions=6))
    model = xpca.fit(lazy[["a", "b"]], columns=[-1, 0], sample_weight=2 * lazy.w)
    assert model.feature_names == ("b", "a")
    assert_close(model.mean, np.average(weighted_frame[["b", "a"]], 0, weighted_frame.w))


def test_weight_series_from_parquet_with_duplicate_index(weighted_frame, tmp_path):
    for index in range(6):
        weighted_frame[index::6].to_parquet(tmp_path / f"{index}.parquet", index=False)
    lazy = dd.read_parquet(tmp_path)
    expected = np.average(weighted_frame[["a", "b"]], 0, weighted_frame.w)
    assert_close(xpca.fit(lazy[["a", "b"]], sample_weight=lazy.w).mean, expected)
    assert_close(xpca.fit(lazy, columns=["a", "b"], sample_weight=lazy.w).mean, expected)


def test_weights_from_a_separate_shuffle_are_rejected(weighted_frame):
    lazy = merge_lookup(dd.from_pandas(weighted_frame, npartitions=6))
    for weights in lazy.w, lazy.w.to_dask_array():
        with pytest.raises(ValueError, match="another order"):
            xpca.fit(lazy[["a", "b"]].to_dask_array(), sample_weight=weights)


def test_sparse_blocks_use_the_same_passes_as_a_list_of_chunks(scheduler, rng):
    x = scipy.sparse.random_array((4000, 3000), density=0.004, format="csr", rng=rng)
    x.data *= (1 + x.indices) ** -0.5
    lazy = da.from_array(x, chunks=(2000, 3000), asarray=False)

    def count_passes(data):
        reports = []
        model = xpca.fit(data, 5, scale="center", progress=lambda done, _: reports.append(done))
        return model, reports.count(4000)

    actual, actual_passes = count_passes(lazy)
    expected, expected_passes = count_passes([x[:2000], x[2000:]])
    assert (actual.plan.route, actual_passes) == (expected.plan.route, expected_passes)
    assert_close(actual.eigenvalues, expected.eigenvalues)
