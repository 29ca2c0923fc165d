import numpy as np
import pytest
import scipy.stats

import xpca
from tests.analysis.cases import (
    R_RESULTS,
    STATES_DATA,
    make_factor_data,
    make_survey_weights,
    report_rate,
)
from tests.libraries import assert_close
from tests.references import STATES, TOLERANCE


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_statistics_match_r(lib, dtype):
    x, tolerance = lib.asarray(STATES_DATA, dtype), max(TOLERANCE[dtype], 1e-7)
    actual = xpca.adequacy(x)
    assert_close(actual.kmo_per_variable, R_RESULTS["kmo_per_variable"], tolerance, like=x)
    assert actual.kmo == pytest.approx(R_RESULTS["kmo"], rel=tolerance)
    assert actual.chi2 == pytest.approx(R_RESULTS["chi2"], rel=tolerance)
    assert actual.df == 21
    assert actual.p_value == pytest.approx(R_RESULTS["p_value"], rel=100 * tolerance, abs=0)


def test_kmo_is_independent_of_source_and_scale():
    expected = pytest.approx(R_RESULTS["kmo"])
    published = xpca.Moments.from_matrix(np.corrcoef(STATES_DATA.T), 50)
    for data in iter([STATES_DATA[:9], STATES_DATA[9:]]), published, STATES_DATA * 1e150:
        assert xpca.adequacy(data).kmo == expected
    with pytest.warns(xpca.LabelColumnWarning):
        assert xpca.adequacy(STATES, flip=["Murder"], scale="center").kmo == expected


def test_kmo_of_uncorrelated_variables_is_one_half():
    actual = xpca.adequacy(xpca.Moments.from_matrix(np.eye(4), 30))
    assert (actual.kmo, actual.chi2, actual.p_value) == (0.5, 0, 1)


def test_pairwise_sample_size_is_the_smallest_pair_count(rng):
    x = make_factor_data(rng, 100, 1, 4)
    x[:10, 0] = x[10:25, 1] = np.nan
    assert xpca.adequacy(x, missing="pairwise").n_samples == pytest.approx(75)


def test_indefinite_pairwise_matrix_is_refused():
    missing, ramp = np.full(4, np.nan), np.arange(4.0)
    x = np.block([[ramp, ramp, missing], [ramp, missing, ramp], [missing, ramp, -ramp]])
    with pytest.raises(ValueError, match=r"not positive semidefinite.* -1\)"):
        xpca.adequacy(x.T, missing="pairwise")


@pytest.mark.parametrize("variable_count", [2, 3, 4, 6, 63, 64])
def test_p_value_matches_scipy(rng, variable_count):
    x = rng.standard_normal((200, variable_count)) + 0.15 * rng.standard_normal((200, 1))
    actual = xpca.adequacy(x)
    expected = scipy.stats.chi2.sf(actual.chi2, actual.df)
    assert actual.p_value == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize(("multiplier", "weight_type"), [(1, "auto"), (50, "frequency")])
def test_frequency_weights_equal_repeated_rows(rng, multiplier, weight_type):
    counts = multiplier * rng.integers(0, 4, 50)
    actual = xpca.adequacy(STATES_DATA, sample_weight=counts, weight_type=weight_type)
    assert actual.chi2 == pytest.approx(xpca.adequacy(np.repeat(STATES_DATA, counts, 0)).chi2)


@pytest.mark.parametrize("multiplier", [1, 1e-7, 0.003])
def test_sampling_weights_use_the_kish_sample_size(lib, rng, multiplier):
    x, weights = STATES_DATA.copy(), make_survey_weights(rng, 50)
    x[0, 0] = np.nan
    actual = xpca.adequacy(lib.asarray(x), sample_weight=multiplier * weights, missing="drop")
    sample_size = weights[1:].sum() ** 2 / np.sum(weights[1:] ** 2)
    covariance = np.cov(x[1:].T, aweights=weights[1:])
    log_determinant = np.linalg.slogdet(covariance).logabsdet - np.log(covariance.diagonal()).sum()
    assert actual.n_samples == pytest.approx(sample_size)
    assert actual.chi2 == pytest.approx(-(sample_size - 1 - 19 / 6) * log_determinant)


def test_moments_of_sampling_weights_are_refused(rng):
    weights = make_survey_weights(rng, 50)
    moments = xpca.moments(STATES_DATA, sample_weight=weights)
    with pytest.raises(ValueError, match="effective sample size"):
        xpca.adequacy(moments)
    assert xpca.adequacy(moments, weight_type="frequency").n_samples == weights.sum()


@pytest.mark.slow
def test_false_positive_rate_under_sampling_weights(rng):
    p_values = np.array(
        [
            xpca.adequacy(x, sample_weight=make_survey_weights(rng, 300)).p_value
            for x in rng.standard_normal((600, 300, 8))
        ]
    )
    assert 0.02 < report_rate("false positives", p_values < 0.05) < 0.08
