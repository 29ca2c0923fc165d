import numpy as np
import pandas as pd
import pytest

import xpca
from tests.libraries import assert_close, make_dask_array, make_dask_frame, to_numpy
from tests.references import TOLERANCE, compute_reference, make_correlated_data


@pytest.fixture
def x(rng):
    return make_correlated_data(rng, 300, 5)


@pytest.fixture
def counts(rng):
    return rng.integers(0, 4, 300)


def assert_matches_repeated_rows(model, x, counts, tolerance=1e-8):
    expected, k = compute_reference(np.repeat(x, counts, axis=0)), model.components.shape[0]
    assert model.n_samples == counts.sum()
    assert_close(model.eigenvalues[:k], expected.eigenvalues[:k], tolerance)
    assert_close(model.components, expected.components[:k], 10 * tolerance)


@pytest.mark.parametrize("method", ["covariance", "gram", "svd", "iterative"])
def test_integer_weights_equal_repeated_rows_in_every_namespace(lib, x, counts, method):
    assert_matches_repeated_rows(
        xpca.fit(lib.asarray(x), 2, sample_weight=lib.asarray(counts), method=method), x, counts
    )


@pytest.mark.parametrize("method", ["covariance", "gram", "svd", "iterative"])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_integer_weights_equal_repeated_rows_on_every_kernel(kernels, rng, counts, method, dtype):
    x = (make_correlated_data(rng, 300, 19) + 1e3).astype(dtype)
    model = xpca.fit(x, 1, sample_weight=counts.tolist(), method=method)
    assert_matches_repeated_rows(model, x, counts, max(TOLERANCE[dtype], 1e-8))


def test_fractional_weights_match_formula(kernels, x, rng):
    weights = rng.random(300)
    centered = x - np.average(x, axis=0, weights=weights)
    expected = (centered.T * weights) @ centered / (weights.sum() - 1)
    assert_close(xpca.covariance(x, sample_weight=weights), expected)


@pytest.mark.parametrize("factor", [1e30, 1e300])
def test_huge_weights_do_not_overflow(kernels, x, counts, factor):
    actual = xpca.correlation(x.astype("float32"), sample_weight=counts * factor)
    assert_close(actual, np.corrcoef(np.repeat(x, counts, axis=0).T), 1e-5)


@pytest.mark.parametrize("method", ["covariance", "gram", "svd", "iterative"])
@pytest.mark.parametrize("value", [1e300, np.nan, np.inf])
def test_zero_weight_row_has_no_effect(kernels, x, counts, method, value):
    repeated = np.repeat(x, counts, axis=0)
    x[counts == 0] = value
    model = xpca.fit(x, 2, scale="minmax", sample_weight=counts, method=method)
    assert_close(model.scale, np.ptp(repeated, axis=0))
    assert_close(
        model.components, compute_reference(repeated, np.ptp(repeated, axis=0)).components[:2], 1e-7
    )


def test_heavy_outlying_rows_keep_accuracy(kernels, rng):
    x, weights = make_correlated_data(rng, 5000, 3), np.ones(5000)
    x[1001:1009], weights[1001:1009] = x[1001:1009] + 1e7, 1e18
    expected = np.cov(x.T - 1e7, aweights=weights, ddof=0)
    assert_close(xpca.covariance(x, sample_weight=weights), expected)


def test_batch_accepts_shared_or_per_element_weights(lib, rng):
    x, counts = make_correlated_data(rng, 3, 40, 4), rng.integers(0, 4, (3, 40))
    assert_matches_repeated_rows(
        xpca.fit(lib.asarray(x), 2, sample_weight=counts[0])[2], x[2], counts[0]
    )
    counts[1] = 0
    with pytest.warns(xpca.InvalidMemberWarning):
        models = xpca.fit(lib.asarray(x), 2, sample_weight=counts)
    assert to_numpy(models.valid).tolist() == [True, False, True]
    assert_close(models.n_samples, counts.sum(axis=1))
    assert_matches_repeated_rows(models[2], x[2], counts[2])


@pytest.mark.parametrize("method", ["covariance", "iterative"])
def test_matches_reference_on_every_source(x, counts, tmp_path, monkeypatch, method):
    monkeypatch.setattr("xpca._data.streams.base.CHUNK_BYTES", 2000)
    monkeypatch.setattr("xpca._data.streams.chunks.MIN_CHUNK_SIZE", 100)
    counts[:100] = 0
    frame = pd.DataFrame(x, columns=list("abcde"))
    frame.insert(2, "w", counts)
    frame.to_parquet(tmp_path / "x.parquet")
    frame.to_csv(tmp_path / "x.csv", index=False)
    np.save(tmp_path / "x.npy", x)
    dask_array = make_dask_array(x, chunks=(70, 5))
    named_sources = [frame, [frame[:90], frame[90:]], make_dask_frame(frame, 4)]
    for data in *named_sources, tmp_path / "x.parquet", tmp_path / "x.csv":
        assert_matches_repeated_rows(
            model := xpca.fit(data, 2, sample_weight="w", method=method), x, counts
        )
        assert model.feature_names == tuple("abcde")
    for data in np.split(x, [1, 90, 90]), tmp_path / "x.npy", dask_array:
        assert_matches_repeated_rows(
            xpca.fit(data, 2, sample_weight=counts, method=method), x, counts
        )
    assert_matches_repeated_rows(
        xpca.fit(dask_array, 2, sample_weight=make_dask_array(counts, 111), method=method),
        x,
        counts,
    )


def test_weighted_moments_merge_with_unweighted(x, counts):
    counts[100:] = 1
    merged = xpca.moments(x[:100], sample_weight=counts[:100]) + xpca.moments(x[100:])
    assert_matches_repeated_rows(xpca.fit(merged, 2), x, counts)


def test_weights_apply_when_offloaded_to_gpu(gpu, x, counts):
    assert_matches_repeated_rows(xpca.fit(x, 2, sample_weight=counts, device="cuda"), x, counts)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1, -1, 1], "row 2.* is -1.*not negative"),
        ([1, np.nan, 1, 1], "row 1 .* is nan"),
        ([1, 1, 1, np.inf], "row 3.* is inf"),
        ([0.25] * 4, "total weight of 1,.*Multiply"),
        ([0] * 4, "total weight of 0,"),
        ([0, 9, 0, 0], "At least 2 rows"),
        ([1] * 3, "one weight for each row"),
        ([1] * 5, "one weight for each row"),
    ],
)
@pytest.mark.parametrize("make_source", [np.asarray, lambda x: iter([x[:2], x[2:]])])
def test_invalid_weights_are_rejected(x, weights, message, make_source):
    with pytest.raises(ValueError, match=message):
        xpca.fit(make_source(x[:4]), 1, sample_weight=weights)


def test_series_with_permuted_index_is_rejected(x, counts):
    frame, weights = pd.DataFrame(x).sort_values(0), pd.Series(counts)
    with pytest.raises(ValueError, match="by label"):
        xpca.fit(frame, 2, sample_weight=weights)
    assert_matches_repeated_rows(
        xpca.fit(frame, 2, sample_weight=weights.loc[frame.index]), x, counts
    )
    assert_matches_repeated_rows(
        xpca.fit(pd.DataFrame(x).add_prefix("r", axis=0), 2, sample_weight=weights), x, counts
    )
