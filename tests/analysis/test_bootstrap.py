import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata

import xpca
from tests.analysis.cases import (
    STATES_DATA,
    make_covariance_factor,
    make_factor_data,
    make_survey_weights,
    report_rate,
)
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference
from xpca._analysis.bootstrap import BootstrapSettings, bootstrap_model
from xpca._analysis.common.options import make_analysis_config
from xpca._analysis.common.rows import load_rows
from xpca._model.model import build_model, get_state
from xpca._model.state_operations import negate_components


def compute_reference_replicates(x, component_count, resample_count, seed):
    """Refit each resample by SVD and match its components by optimal assignment."""
    reference, replicates = compute_reference(x).components[:component_count], defaultdict(list)
    for rows in np.random.default_rng(seed).integers(0, len(x), (resample_count, len(x))):
        refit = compute_reference(x[rows])
        _, order = linear_sum_assignment(-np.abs(reference @ refit.components.T))
        signs = np.sign(np.vecdot(reference, refit.components[order]))
        vectors, values = refit.components[order] * signs[:, None], refit.eigenvalues[order]
        replicates["eigenvalues"].append(values)
        replicates["loadings"].append(vectors.T * values**0.5)
        replicates["composite_weights"].append(values @ vectors / x.shape[1])
        replicates["ranks"].append(rankdata(-(x / x[rows].std(axis=0)) @ (values @ vectors), "min"))
        replicates["sign_flips"].append(signs < 0)
        replicates["swaps"].append(order != np.arange(component_count))
    return {name: np.array(values) for name, values in replicates.items()}


def assert_matches_percentiles(result, replicates, tail_length):
    """Weights and ranks have percentile intervals, and the other intervals contain theirs."""
    for name in "composite_weights", "ranks", "eigenvalues", "loadings":
        ordered, interval = np.sort(replicates[name], axis=0), getattr(result, name)
        low, high = ordered[tail_length - 1], ordered[-tail_length]
        if name in ("composite_weights", "ranks"):
            assert_close(interval.low, low, 1e-9)
            assert_close(interval.high, high, 1e-9)
        else:
            assert (to_numpy(interval.low)[: len(low)] <= low + 1e-9).all()
            assert (to_numpy(interval.high)[: len(high)] >= high - 1e-9).all()


def contains(interval, values):
    return (interval.low <= values) & (values <= interval.high)


def test_results_match_a_reference_loop(lib):
    x = STATES_DATA * [-1, 1, 1, 1, 1, 1, 1]
    data = lib.asarray(x)
    actual = xpca.bootstrap(data, 2, n_resamples=59, level=0.9, seed=4)
    expected = compute_reference_replicates(x, 2, 59, seed=4)
    assert_matches_percentiles(actual, expected, tail_length=3)
    assert expected["sign_flips"].any()
    assert_close(actual.sign_flips, expected["sign_flips"].mean(axis=0), like=data)
    assert_close(actual.swaps, expected["swaps"].mean(axis=0), like=data)
    assert_close(actual.loadings.estimate, xpca.fit(x, 2).loadings, like=data)
    assert type(actual.ranks.low) is type(actual.eigenvalues.low) is type(data)


def test_small_batches_match_a_reference_loop(kernels, rng, monkeypatch):
    monkeypatch.setattr("xpca._analysis.bootstrap.get_batch_size", lambda x: 5000)
    x = make_factor_data(rng, 70, 2, 3) @ np.kron([[1, 0.1], [0.1, 1]], np.eye(3))
    actual = xpca.bootstrap(x, 2, n_resamples=199, seed=1)
    expected = compute_reference_replicates(x, 2, 199, seed=1)
    assert_matches_percentiles(actual, expected, tail_length=5)
    assert_close(actual.swaps, expected["swaps"].mean(axis=0))


def test_batch_size_of_one_gives_the_same_intervals(monkeypatch):
    expected = xpca.bootstrap(STATES_DATA, 3, n_resamples=39)
    monkeypatch.setattr("xpca._analysis.bootstrap.get_batch_size", lambda x: 1)
    actual = xpca.bootstrap(STATES_DATA, 3, n_resamples=39)
    assert_close(actual.loadings.low, expected.loadings.low)
    assert_close(actual.eigenvalues.high, expected.eigenvalues.high)


def test_separated_eigenvalues_keep_their_percentile_intervals(rng):
    x = make_factor_data(rng, 2000, 1, 4)
    actual = xpca.bootstrap(x, 1, n_resamples=199)
    expected = compute_reference_replicates(x, 1, 199, seed=0)
    assert_close(actual.loadings.low, np.sort(expected["loadings"], axis=0)[4])
    assert actual.eigenvalues.low[0] == pytest.approx(
        np.sort(expected["eigenvalues"][:, 0])[4], 3e-3
    )


def test_wide_matrix_matches_a_reference_loop(rng):
    x = make_factor_data(rng, 12, 1, 40)
    actual = xpca.bootstrap(x, 1, n_resamples=39)
    assert_matches_percentiles(actual, compute_reference_replicates(x, 1, 39, 0), tail_length=1)
    assert actual.eigenvalues.high.shape == (11,)
    assert np.isfinite(actual.eigenvalues.high).all()


def test_unstable_sign_is_reported_and_kept_fixed(rng):
    x = make_factor_data(rng, 75, 1, 4)
    x = np.r_[x, x[:, ::-1]] * [1, 1, -1, -1]  # The first eigenvector then sums to zero.
    actual = xpca.bootstrap(x, 1, n_resamples=200)
    assert actual.sign_flips[0] > 0.3
    assert (actual.loadings.low * actual.loadings.high > 0.5).all()
    assert xpca.bootstrap(x, 1, n_resamples=200, flip=[2, 3]).sign_flips[0] == 0
    assert "The sign of PC3 is unstable" in repr(xpca.bootstrap(STATES_DATA, 3, n_resamples=200))


def test_loadings_of_equal_eigenvalues_are_reported_as_undetermined(rng):
    x = make_factor_data(rng, 100, 2, 2)
    x = np.r_[x, x[:, ::-1]]  # The two factors then have equal variances,
    x = np.r_[x, x * [1, 1, -1, -1]]  # and are uncorrelated.
    actual = xpca.bootstrap(x, 2, n_resamples=99)
    assert "Every loading interval of PC1, PC2 includes zero." in repr(actual)


def test_frequency_weights_equal_repeated_rows(rng):
    x, counts = make_factor_data(rng, 60, 1, 3), rng.integers(0, 9, 60)
    actual = xpca.bootstrap(x, 1, sample_weight=counts, n_resamples=3000).eigenvalues
    expected = xpca.bootstrap(np.repeat(x, counts, axis=0), 1, n_resamples=3000).eigenvalues
    np.testing.assert_allclose(actual.high - actual.low, expected.high - expected.low, rtol=0.15)


def test_equal_sampling_weights_do_not_narrow_the_intervals():
    actual = xpca.bootstrap(STATES_DATA, 2, sample_weight=np.full(50, 900), n_resamples=99)
    expected = xpca.bootstrap(STATES_DATA, 2, n_resamples=99)
    assert_close(actual.eigenvalues.low, expected.eigenvalues.low)


@pytest.mark.parametrize("missing", ["drop", "mean", "pairwise"])
def test_incomplete_rows_are_ranked_only_when_imputed(rng, missing):
    x = make_factor_data(rng, 80, 2, 3)
    x[3, 1] = np.nan
    ranks = xpca.bootstrap(x, 2, missing=missing, n_resamples=50, columns=[0, 1, 3, 4]).ranks
    assert np.flatnonzero(ranks.low == 0).tolist() == ([] if missing == "mean" else [3])


def test_degenerate_resamples_are_excluded():
    actual = xpca.bootstrap([[1, 2], [2, 5], [3, 3]], 1, n_resamples=900)
    assert 750 < actual.n_resamples < 850  # One resample in nine repeats a single row.
    assert np.isfinite(actual.loadings.low).all()


def test_constant_and_duplicate_columns_give_finite_intervals():
    x = np.c_[STATES_DATA, STATES_DATA[:, 0], np.ones(50)]
    with pytest.warns(xpca.ConstantColumnWarning):
        interval = xpca.bootstrap(x, 2, n_resamples=99).eigenvalues
    assert contains(interval, interval.estimate).all()
    assert interval.high[0] <= 8
    assert interval.high[-2] < 1e-12


def test_too_few_resamples_for_the_level_are_refused():
    with pytest.raises(ValueError, match="between 199 and"):
        xpca.bootstrap(STATES_DATA, n_resamples=100, level=0.99)


def test_panel_options_follow_the_reference_model(rng):
    x = make_factor_data(rng, 30, 1, 4)
    expected = xpca.bootstrap(x, 1, n_resamples=99)
    panel = np.tile(x, (2, 1))
    table, config = load_rows("bootstrap", panel, make_analysis_config("bootstrap", {}, 1))
    reversed_model = build_model(negate_components(get_state(xpca.fit(panel, 1)), [0]))
    periods, units = np.divmod(np.arange(60), 30)
    settings = BootstrapSettings(n_resamples=99, rank_groups=periods, resampling_units=units)
    actual = bootstrap_model(reversed_model, table, config, settings)
    assert np.array_equal(actual.ranks.low, np.tile(31 - expected.ranks.high, 2))
    assert_close(actual.loadings.high, -expected.loadings.low)
    assert actual.sign_flips[0] == 0


@pytest.mark.slow
def test_memory_is_less_than_all_replicates(rng):
    x = make_factor_data(rng, 12_000, 1, 3)
    xpca.bootstrap(x, 1, n_resamples=39)
    tracemalloc.start()
    xpca.bootstrap(x, 1, n_resamples=1500, level=0.99)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1500 * 12_000 * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("eigenvalues", "row_count"),
    [
        ([4.5, *[0.5] * 7], 60),
        ([1.0] * 8, 60),
        ([4.05, 4, 1, 0.5, 0.2], 200),
        ([8, 4, 2, 1, 0.5], 200),
        ([12, *[1] * 29], 20),
    ],
)
def test_eigenvalue_coverage(rng, eigenvalues, row_count):
    factor, rank = make_covariance_factor(rng, eigenvalues), min(row_count - 1, len(eigenvalues))
    expected, covered = np.array(eigenvalues)[:rank], []
    for seed in range(100):
        x = rng.standard_normal((row_count, len(factor))) @ factor
        actual = xpca.bootstrap(x, 1, scale="center", n_resamples=199, seed=seed)
        covered.append(contains(actual.eigenvalues, expected))
        covered.append(contains(actual.contribution_rate, expected / sum(eigenvalues)))
    assert report_rate("lowest coverage", np.mean(covered, axis=0).min()) >= 0.87


@pytest.mark.slow
@pytest.mark.parametrize("first_eigenvalue", [4.05, 4.8, 8])
def test_loading_coverage(rng, first_eigenvalue):
    eigenvalues = np.array([first_eigenvalue, 4, 1, 0.5, 0.2])
    factor, covered, weights_covered = make_covariance_factor(rng, eigenvalues), [], []
    for seed in range(100):
        x = rng.standard_normal((200, 5)) @ factor
        actual = xpca.bootstrap(x, 2, scale="center", n_resamples=199, seed=seed)
        products = factor[:2] @ actual.loadings.estimate
        covered.append(contains(actual.loadings, factor[:2].T * np.sign(products.diagonal())))
        # The weights are conditional on the signs, so match the true components to the fitted.
        rows, columns = linear_sum_assignment(-np.abs(products))
        weights = np.sign(products[rows, columns]) * eigenvalues[:2] ** 0.5 @ factor[:2]
        weights_covered.append(contains(actual.composite_weights, weights / eigenvalues.sum()))
    assert report_rate("loading coverage", covered) >= 0.9
    assert report_rate("weight coverage", weights_covered) >= 0.85


@pytest.mark.slow
def test_eigenvalue_coverage_under_sampling_weights(rng):
    covered = []
    for seed in range(100):
        x, weights = make_factor_data(rng, 300, 1, 4), make_survey_weights(rng, 300)
        actual = xpca.bootstrap(x, 1, sample_weight=weights, n_resamples=199, seed=seed)
        covered.append(contains(actual.eigenvalues, [3.4, 0.2, 0.2, 0.2]))
    assert report_rate("lowest coverage", np.mean(covered, axis=0).min()) >= 0.87
