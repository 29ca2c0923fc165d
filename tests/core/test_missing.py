import numpy as np
import pandas as pd
import pytest

import xpca
from tests.libraries import assert_close, make_dask_array, to_numpy
from tests.references import TOLERANCE, compute_reference, make_correlated_data

POLICIES = ["drop", "mean", "pairwise"]


def make_incomplete_data(rng, *shape, missing_fraction=0.05):
    """Return weakly correlated data, whose pairwise matrix is positive definite."""
    x = make_correlated_data(rng, *shape) + 2 * rng.standard_normal(shape)
    x[rng.random(shape) < missing_fraction] = np.nan
    return x


def apply_policy(x, missing):
    """Return the equivalent dataframe. "pairwise" keeps NaN, as pandas handles it pairwise."""
    frame = pd.DataFrame(np.asarray(x, float))
    return {"drop": frame.dropna(), "mean": frame.fillna(frame.mean()), "pairwise": frame}[missing]


def assert_matches_pandas(data, x, missing, tolerance=1e-10, **options):
    expected = apply_policy(x, missing)
    assert_close(xpca.correlation(data, missing=missing, **options), expected.corr(), tolerance)
    assert_close(xpca.covariance(data, missing=missing, **options), expected.cov(), tolerance)
    model = xpca.fit(data, 2, missing=missing, **options)
    assert_close(model.eigenvalues, np.linalg.eigvalsh(expected.corr())[::-1], tolerance)
    assert_close(model.mean, expected.mean(), tolerance)
    assert_close(model.scale, expected.std(), tolerance)
    assert model.n_samples == len(expected)


@pytest.mark.parametrize("missing", POLICIES)
def test_policy_matches_pandas_in_every_namespace(lib, rng, missing):
    x = make_incomplete_data(rng, 200, 5)
    assert_matches_pandas(lib.asarray(x), x, missing)


@pytest.mark.parametrize("missing", POLICIES)
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("order", "CF")
def test_policy_matches_pandas_with_weights_and_offset(kernels, rng, missing, dtype, order):
    x = np.asarray(make_incomplete_data(rng, 2001, 19, missing_fraction=0.02) + 1e4, dtype, order)
    counts = rng.integers(0, 4, 2001)
    assert_matches_pandas(x, x, missing, TOLERANCE[dtype])
    assert_matches_pandas(
        x, np.repeat(x, counts, axis=0), missing, TOLERANCE[dtype], sample_weight=counts
    )


@pytest.mark.parametrize("missing", ["drop", "mean"])
@pytest.mark.parametrize("method", ["gram", "svd", "iterative"])
def test_policy_matches_reference_with_every_method(kernels, rng, missing, method):
    x = make_incomplete_data(rng, 60, 9)
    model, expected = (
        xpca.fit(x, 2, missing=missing, method=method),
        compute_reference(apply_policy(x, missing)),
    )
    assert_close(model.eigenvalues[:2], expected.eigenvalues[:2])
    assert_close(model.components, expected.components[:2], 1e-6)


@pytest.mark.parametrize("missing", POLICIES)
def test_matches_reference_on_every_source(rng, tmp_path, monkeypatch, missing):
    monkeypatch.setattr("xpca._data.streams.base.CHUNK_BYTES", 2000)
    monkeypatch.setattr("xpca._data.streams.chunks.MIN_CHUNK_SIZE", 10)
    x = make_incomplete_data(rng, 400, 4)
    x[:50, 1] = np.nan  # one chunk has an empty column
    x[50:100] = make_correlated_data(rng, 50, 4)  # and one is complete
    frame = pd.DataFrame(x, columns=list("abcd"))
    frame.to_parquet(tmp_path / "x.parquet")
    frame.to_csv(tmp_path / "x.csv", index=False)
    frame.to_csv(tmp_path / "na.csv", index=False, na_rep="NA")
    masked = np.ma.array(np.nan_to_num(x, nan=-999), mask=np.isnan(x))
    in_memory = frame.convert_dtypes(), masked, np.split(x, [50, 100, 101])
    for data in *in_memory, *tmp_path.iterdir(), make_dask_array(x, chunks=(50, 4)):
        assert_matches_pandas(data, x, missing)
    parts = [xpca.moments(part, missing=missing) for part in np.split(x, [200])]
    assert_matches_pandas(sum(parts), x, missing)


@pytest.mark.parametrize("missing", POLICIES)
def test_policy_matches_pandas_when_offloaded_to_gpu(gpu, rng, missing):
    x = make_incomplete_data(rng, 200, 5)
    assert_matches_pandas(x, x, missing, device="cuda")


@pytest.mark.parametrize("missing", POLICIES)
def test_policy_applies_to_each_batch_element(kernels, rng, missing):
    x = make_incomplete_data(rng, 3, 80, 4)
    x[1, 5] = np.inf
    with pytest.warns(xpca.InvalidMemberWarning):
        models = xpca.fit(x, 2, missing=missing)
    assert models.valid.tolist() == [True, False, True]
    assert_close(
        models[2].eigenvalues, np.linalg.eigvalsh(apply_policy(x[2], missing).corr())[::-1]
    )


@pytest.mark.parametrize("missing", POLICIES)
def test_transform_applies_policy_of_fit(lib, rng, missing):
    x = make_incomplete_data(rng, 100, 4)
    model, is_complete = xpca.fit(lib.asarray(x), 2, missing=missing), ~np.isnan(x).any(axis=1)
    z = (x - to_numpy(model.mean)) / to_numpy(model.scale)
    expected = (np.nan_to_num(z) if missing == "mean" else z) @ to_numpy(model.components).T
    np.testing.assert_allclose(to_numpy(model.transform(lib.asarray(x))), expected, atol=1e-10)
    assert np.array_equal(
        to_numpy(model.ranking(lib.asarray(x))) > 0, is_complete | (missing == "mean")
    )


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_outlier_does_not_affect_pairs_that_exclude_its_row(kernels, rng, dtype):
    x = make_incomplete_data(rng, 300, 3).astype(dtype)
    x[0] = 1e12, np.nan, 1
    common_rows = x[~np.isnan(x[:, :2]).any(axis=1), :2].astype(float)
    actual = xpca.correlation(x, missing="pairwise")[0, 1]
    assert abs(actual - np.corrcoef(common_rows.T)[0, 1]) < TOLERANCE[dtype]


def test_fit_repairs_indefinite_pairwise_matrix(lib, rng):
    t, empty = rng.standard_normal(30), np.full(30, np.nan)
    x = np.r_[np.c_[t, t, empty], np.c_[empty, t, t], np.c_[t, empty, -t]]
    assert_close(xpca.correlation(lib.asarray(x), missing="pairwise"), pd.DataFrame(x).corr())
    with pytest.warns(xpca.IndefiniteMatrixWarning, match="eigenvalue of -1,"):
        model = xpca.fit(lib.asarray(x), 2, missing="pairwise")
    assert_close(model.eigenvalues, [1.5, 1.5, 0])
    assert_close(model.communalities, np.ones(3))


@pytest.mark.parametrize(
    ("missing", "index", "value", "message"),
    [
        ("omit", np.s_[0, 0], 1, "missing must be one of"),
        ("raise", np.s_[3, 1], np.nan, "missing="),
        ("drop", np.s_[1:, 1], np.nan, "At least 2 rows .* got 1"),
        ("raise", np.s_[:, 1], np.nan, "Column 1 contains NaN"),
        ("mean", np.s_[:], np.nan, "Every column is constant"),
        ("pairwise", (range(8), [0, 2] * 4), np.nan, "both column 0 and column 2"),
        *[(missing, np.s_[3, 1], np.inf, "row 3") for missing in POLICIES],
    ],
)
def test_unusable_data_is_rejected(kernels, rng, missing, index, value, message):
    x = make_correlated_data(rng, 8, 3)
    x[index] = value
    with pytest.raises(ValueError, match=message):
        xpca.fit(x, 1, missing=missing)
