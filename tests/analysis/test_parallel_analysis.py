import numpy as np
import pytest
import scipy.sparse

import xpca
from tests.analysis.cases import make_factor_data, make_survey_weights, report_rate
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference

NOISE_DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "lognormal": lambda rng, shape: rng.lognormal(0, 1.5, shape),
    "exponential": lambda rng, shape: rng.exponential(1, shape),
    "binary": lambda rng, shape: (rng.random(shape) < 0.1).astype(float),
}


@pytest.mark.parametrize("noise", ["normal", "permutation"])
def test_planted_factors_are_found(lib, rng, noise):
    x = make_factor_data(rng, 300, 3, 4)
    data = lib.asarray(x)
    actual = xpca.parallel_analysis(data, n_simulations=50, noise=noise)
    expected = xpca.parallel_analysis(x, n_simulations=50, noise=noise)
    assert (actual.n_components, actual.noise) == (3, noise)
    assert_close(actual.eigenvalues, compute_reference(x).eigenvalues, like=data)
    assert_close(actual.thresholds, expected.thresholds, like=data)
    assert to_numpy(actual.means).sum() == pytest.approx(12)


@pytest.mark.parametrize("shape", [(30, 6), (7, 15)])
@pytest.mark.parametrize("scale", ["zscore", "center"])
@pytest.mark.parametrize("noise", ["normal", "permutation"])
def test_thresholds_match_a_direct_simulation(rng, shape, scale, noise):
    x = rng.exponential(1, shape) * rng.uniform(1, 3, shape[1])
    if noise == "normal":
        simulated = rng.standard_normal((4000, *shape))
    else:
        simulated = rng.permuted(np.broadcast_to(x, (4000, *shape)), axis=1)
    simulated -= simulated.mean(axis=1, keepdims=True)
    simulated /= simulated.std(axis=1, keepdims=True)
    if scale == "center":
        simulated *= x.std(axis=0, ddof=1)
    values = np.linalg.svdvals(simulated)[:, : shape[0] - 1] ** 2 / shape[0]
    actual = xpca.parallel_analysis(x, n_simulations=4000, level=0.9, scale=scale, noise=noise)
    np.testing.assert_allclose(actual.thresholds, np.quantile(values, 0.9, axis=0), rtol=0.04)
    np.testing.assert_allclose(actual.means, values.mean(axis=0), rtol=0.04)


def test_normal_noise_does_not_generate_rows():
    correlated = xpca.Moments.from_matrix([[1], [1e-5, 1], [0, 0, 1]], 10**12)
    assert xpca.parallel_analysis(correlated).n_components >= 1
    assert xpca.parallel_analysis(xpca.Moments.from_matrix(np.eye(3), 10**12)).n_components == 0


@pytest.mark.parametrize("noise", ["normal", "permutation"])
def test_seed_determines_the_thresholds(rng, noise):
    x = make_factor_data(rng, 50, 2, 2)
    first, repeated, other = (
        xpca.parallel_analysis(x, seed=seed, noise=noise).thresholds for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_auto_permutes_skewed_columns_of_every_source(rng, tmp_path):
    x = rng.lognormal(0, 1.5, (100, 5))
    np.save(tmp_path / "x.npy", x)
    expected = xpca.parallel_analysis(x, n_simulations=50, noise="permutation").thresholds
    for data in x, [x[:40], x[40:]], iter([x]), tmp_path / "x.npy", scipy.sparse.csr_array(x):
        assert_close(xpca.parallel_analysis(data, n_simulations=50).thresholds, expected)
    wide = rng.lognormal(0, 1.5, (20, 60))
    assert xpca.parallel_analysis(wide, n_simulations=20).noise == "permutation"
    assert xpca.parallel_analysis(rng.standard_normal((5000, 5))).noise == "normal"


def test_moments_cannot_be_permuted(rng):
    moments = xpca.moments(rng.lognormal(0, 1.5, (100, 5)))
    with pytest.raises(TypeError, match="rows"):
        xpca.parallel_analysis(moments, noise="permutation")
    with pytest.warns(xpca.XpcaWarning, match="heavy-tailed"):
        assert xpca.parallel_analysis(moments).noise == "normal"


@pytest.mark.parametrize("noise", ["normal", "permutation"])
def test_frequency_weights_equal_repeated_rows(rng, noise):
    x, counts = rng.exponential(1, (60, 4)), rng.integers(0, 4, 60)
    actual = xpca.parallel_analysis(x, sample_weight=counts, noise=noise, n_simulations=50)
    expected = xpca.parallel_analysis(np.repeat(x, counts, axis=0), noise=noise, n_simulations=50)
    assert_close(actual.thresholds, expected.thresholds)


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["normal", "permutation"])
@pytest.mark.parametrize("missing", ["pairwise", "mean", "drop"])
def test_noise_accounts_for_missing_values(rng, noise, missing):
    datasets = rng.standard_normal((40, 300, 8))
    datasets[rng.random(datasets.shape) < (0.1 if missing == "drop" else 0.4)] = np.nan
    results = [
        xpca.parallel_analysis(x, missing=missing, n_simulations=59, noise=noise) for x in datasets
    ]
    assert sum(result.n_components > 0 for result in results) < 8
    ratios = [result.eigenvalues[0] / result.means[0] for result in results]
    assert np.mean(ratios) == pytest.approx(1, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("distribution", NOISE_DISTRIBUTIONS)
def test_false_positive_rate_on_independent_columns(rng, distribution, is_weighted):
    rejections = []
    for seed in range(150):
        x = NOISE_DISTRIBUTIONS[distribution](rng, (120, 10))
        weights = make_survey_weights(rng, 120) if is_weighted else None
        actual = xpca.parallel_analysis(x, sample_weight=weights, n_simulations=99, seed=seed)
        rejections.append(actual.n_components > 0)
    assert report_rate("false positives", rejections) < 0.11
