import numpy as np
import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close, make_dask_array, to_numpy
from tests.references import make_correlated_data
from xpca._model.model import get_state

METHODS = ["covariance", "gram", "svd", "iterative"]


@pytest.fixture
def x(rng):
    x = make_correlated_data(rng, 60, 12) * (rng.random((60, 12)) < 0.6)
    x[:, 0] = 3  # Without centering, a constant column contributes.
    return x


def assert_matches_svd(model, x, k):
    _, singular_values, axes = np.linalg.svd(x, full_matrices=False)
    assert_close(model.eigenvalues[:k], singular_values[:k] ** 2 / (len(x) - 1), 1e-7)
    assert_close(abs(to_numpy(model.components)), abs(axes[:k]), 1e-5)
    assert not to_numpy(model.mean).any()
    assert model.n_samples == len(x)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_every_method_matches_svd_before_and_after_saving(x, tmp_path, convert, method):
    model = xpca.fit(convert(x), 3, scale="none", method=method)
    model.save(tmp_path / "full.npz")
    model.save(tmp_path / "compact.npz", compact=True)
    for actual in model, xpca.load(tmp_path / "full.npz"), xpca.load(tmp_path / "compact.npz"):
        assert_matches_svd(actual, x, 3)
        assert not get_state(actual).solution.scaling.is_centered
        assert_close(actual.transform(convert(x)), x @ model.components.T)


@pytest.mark.parametrize("method", ["covariance", "svd"])
def test_every_namespace_matches_svd(lib, x, method):
    assert_matches_svd(xpca.fit(lib.asarray(x), 3, scale="none", method=method), x, 3)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: [x[:7], x[7:]],
        lambda x: iter([scipy.sparse.csr_array(x[:7]), scipy.sparse.csr_array(x[7:])]),
        lambda x: make_dask_array(x, (25, -1)),
        xpca.moments,
    ],
    ids=["chunks", "sparse-iterator", "dask", "moments"],
)
def test_every_source_matches_svd(x, convert):
    assert_matches_svd(xpca.fit(convert(x), 3, scale="none"), x, 3)


@pytest.mark.parametrize("method", METHODS[:3])
def test_wide_matrix_has_as_many_components_as_rows(x, tmp_path, method):
    wide = x.T[:6]
    xpca.fit(wide, 6, scale="none", method=method).save(tmp_path / "model.npz")
    model = xpca.load(tmp_path / "model.npz").select("all")
    assert_matches_svd(model, wide, 6)
    assert_close(model.inverse_transform(model.transform(wide)), wide)


@pytest.mark.parametrize("method", METHODS)
def test_weights_and_dropped_rows_match_repeated_rows(rng, x, method):
    weights, incomplete = rng.integers(1, 4, len(x)), x.copy()
    incomplete[0, 4] = np.nan
    options = {"sample_weight": weights, "missing": "drop", "method": method}
    model = xpca.fit(incomplete, 3, scale="none", **options)
    assert_matches_svd(model, np.repeat(x[1:], weights[1:], axis=0), 3)


def test_batch_elements_match_svd(x):
    batch = x.reshape(2, 30, 12)
    assert_matches_svd(xpca.fit(batch, 3, scale="none")[1], batch[1], 3)


def test_groups_and_windows_match_svd(x):
    groups = xpca.fit_groups(x, np.arange(60) // 30, 3, scale="none")
    assert_matches_svd(groups[1], x[30:], 3)
    assert_matches_svd(xpca.rolling(x, 30, n_components=3, scale="none")[-1], x[30:], 3)


def test_standardize_returns_the_data(x):
    assert_close(xpca.standardize(x, scale="none"), x)


@pytest.mark.parametrize("missing", ["mean", "pairwise"])
def test_policies_that_need_a_mean_are_rejected(x, missing):
    with pytest.raises(ValueError, match=r"scale='none'.*missing='drop'"):
        xpca.fit(x, 2, scale="none", missing=missing)
    with pytest.raises(ValueError, match="scale='none'"):
        xpca.fit(xpca.moments(x, missing=missing), 2, scale="none")
