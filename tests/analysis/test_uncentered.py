"""Each analysis function either supports ``scale="none"`` or refuses it."""

from functools import partial

import numpy as np
import pytest

import xpca
from tests.analysis.cases import STATES_DATA
from tests.libraries import assert_close


def compute_uncentered_eigenvalues(x):
    return np.linalg.svdvals(x) ** 2 / (len(x) - 1)


@pytest.mark.parametrize(
    "function",
    [
        xpca.parallel_analysis,
        xpca.screen_variables,
        partial(xpca.pcr, y=STATES_DATA[:, 0]),
        lambda x, scale: xpca.outliers(xpca.fit(x, 2, scale=scale), x),
    ],
)
def test_statistics_of_centered_variables_are_refused(function):
    with pytest.raises(ValueError, match="does not support `scale='none'`"):
        function(STATES_DATA, scale="none")


def test_correlation_statistics_are_unchanged():
    actual, expected = xpca.adequacy(STATES_DATA, scale="none"), xpca.adequacy(STATES_DATA)
    assert actual.chi2 == expected.chi2
    assert_close(xpca.variance_inflation(STATES_DATA, scale="none"), expected.vif)


@pytest.mark.parametrize("is_compact", [False, True])
@pytest.mark.parametrize("window", [3, 20])
def test_rolling_matches_the_svd(lib, rng, monkeypatch, window, is_compact):
    monkeypatch.setattr("xpca._analysis.rolling.requires_compact_result", lambda *_: is_compact)
    monkeypatch.setattr("xpca._analysis.common.subset_fitter.get_batch_size", lambda x: 64)
    x = rng.standard_normal((40, 4)) + 3
    actual = xpca.rolling(lib.asarray(x), window, 5, n_components=3, scale="none")
    starts = range(0, 41 - window, 5)
    expected = [compute_uncentered_eigenvalues(x[start : start + window]) for start in starts]
    assert_close(actual.eigenvalues, expected)


def test_groups_match_the_svd_with_a_large_mean(rng):
    x, keys = rng.standard_normal((43, 3)) + 1e7, np.repeat([0, 1, 2], [20, 20, 3])
    actual = xpca.fit_groups(x, keys, "all", scale="none").eigenvalues
    expected = [compute_uncentered_eigenvalues(x[keys == key]) for key in range(3)]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_bootstrap_interval_contains_the_second_moment(rng):
    x = rng.normal([3, 0, 4], size=(400, 3))
    interval = xpca.bootstrap(x, 1, scale="none", n_resamples=199, level=0.99).eigenvalues
    assert_close(interval.estimate, compute_uncentered_eigenvalues(x))
    assert (interval.low < [26, 1, 1]).all()
    assert (interval.high > [26, 1, 1]).all()
    assert interval.high[0] - interval.low[0] < 4


def test_model_functions_use_the_uncentered_scores(rng):
    x = rng.standard_normal((60, 4)) + 3
    model = xpca.fit(x, 2, scale="none")
    vectors = np.linalg.svd(x).Vh[:2]
    expected_cos2 = (x @ vectors.T) ** 2 / np.sum(x**2, axis=1, keepdims=True)
    assert_close(xpca.quality(model, x).row_cos2, expected_cos2)
    rotation = xpca.rotate(model)
    assert_close(rotation.transform(x) @ rotation.loadings.T, x @ vectors.T @ vectors)
    assert_close(np.abs(xpca.cluster(model, x, 1).centers[0]), np.abs(vectors @ x.mean(axis=0)))
