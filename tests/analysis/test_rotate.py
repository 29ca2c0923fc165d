import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

import xpca
from tests.analysis.cases import R_RESULTS, STATES_DATA, compute_zscores, make_factor_data
from tests.libraries import assert_close
from tests.references import STATES, make_correlated_data
from xpca._analysis.rotate import negate_rotated_components

METHODS = "varimax", "quartimax", "promax", "oblimin"


def compute_regression_scores(loadings):
    return np.linalg.lstsq(loadings, compute_zscores(STATES_DATA).T)[0].T


@pytest.mark.parametrize("method", METHODS)
def test_loadings_and_scores_match_r(lib, method):
    x = lib.asarray(STATES_DATA)
    actual = xpca.rotate(xpca.fit(x, 3), method)
    assert_close(actual.loadings, R_RESULTS[method], 1e-6, like=x)
    assert_close(actual.transform(x), compute_regression_scores(R_RESULTS[method]), 1e-5, like=x)


@pytest.mark.parametrize(
    ("options", "key"), [({"normalize": False}, "oblimin_raw"), ({"gamma": -0.5}, "oblimin_gamma")]
)
def test_oblimin_options_match_r(options, key):
    actual = xpca.rotate(xpca.fit(STATES_DATA, 3), "oblimin", **options)
    assert_close(actual.loadings, R_RESULTS[key], 1e-6)


def test_normalized_promax_target_matches_the_spss_formula(lib):
    varimax = np.array(R_RESULTS["varimax"])
    row_norms = np.linalg.norm(varimax, axis=1, keepdims=True)
    target = np.abs(varimax / row_norms) ** 5 * row_norms / varimax
    coefficients = np.linalg.lstsq(varimax, target)[0]
    expected = (
        varimax @ coefficients * np.linalg.inv(coefficients.T @ coefficients).diagonal() ** 0.5
    )
    expected = expected[:, np.argsort(-np.sum(expected**2, axis=0))]
    model = xpca.fit(lib.asarray(STATES_DATA), 3)
    actual = xpca.rotate(model, "promax", normalize_target=True).loadings
    assert_close(actual, expected * np.sign(expected.sum(axis=0)), 1e-6)
    with pytest.raises(ValueError, match="requires method='promax'"):
        xpca.rotate(model, normalize_target=True)


@pytest.mark.parametrize("method", METHODS)
def test_attributes_are_consistent_with_the_scores(rng, method):
    x = make_correlated_data(rng, 200, 7)
    model, z = xpca.fit(x, 4, flip=[2]), compute_zscores(x) * [1, 1, -1, 1, 1, 1, 1]
    actual = xpca.rotate(model, method)
    scores = actual.transform(x)
    assert_close(scores, z @ actual.score_coefficients)
    assert_close(actual.component_correlations, np.cov(scores.T))
    assert_close(actual.component_correlations.diagonal(), np.ones(4))
    assert_close(actual.structure, z.T @ scores / 199)
    assert_close(actual.loadings, model.loadings @ actual.rotation_matrix)
    assert actual.cumulative_rate[-1] == pytest.approx(model.cumulative_rate[3])
    assert_close(actual.transform(x, whiten=False).var(axis=0, ddof=1), actual.variances)
    assert_close(actual.composite(x), scores @ actual.contribution_rate)
    assert_close(actual.composite(x), z @ actual.composite_weights)
    assert np.array_equal(actual.ranking(x), rankdata(-actual.composite(x)))


@pytest.mark.parametrize("is_rotated", [False, True])
def test_composite_conventions_match_their_formulas(lib, is_rotated):
    x = lib.asarray(STATES_DATA)
    model, reference = xpca.fit(x, 3), np.linalg.eigh(np.corrcoef(STATES_DATA.T))
    signs = np.sign(reference.eigenvectors.sum(axis=0))
    loadings = (reference.eigenvectors * signs * reference.eigenvalues**0.5)[:, :3:-1]
    if is_rotated:
        model, loadings = xpca.rotate(model), np.array(R_RESULTS["varimax"])
    scores, variances = compute_regression_scores(loadings), (loadings**2).sum(axis=0)
    weights_by_convention = {
        "textbook": variances**1.5 / 7,
        "rescaled": variances**1.5 / variances.sum(),
        "standardized": variances / 7,
        "standardized-rescaled": variances / variances.sum(),
    }
    for convention, weights in weights_by_convention.items():
        assert_close(model.composite(x, convention), scores @ weights, 1e-6)
        assert_close(model.ranking(x, convention), rankdata(-scores @ weights))
    with pytest.raises(ValueError, match=r"convention.* must be"):
        model.composite(x, "spss")


def test_rescaled_composite_uses_the_component_count_of_each_batch_element(rng):
    batch = np.stack([make_factor_data(rng, 90, 1, 4, 0.1), make_factor_data(rng, 90, 4, 1)])
    expected = [xpca.fit(x).composite(x, "rescaled") for x in batch]
    assert_close(xpca.fit(batch).composite(batch, "rescaled"), expected)


@pytest.mark.parametrize("method", METHODS)
def test_rotation_escapes_a_saddle_point(method):
    # Both pairs of variables load equally on both unrotated components. R's varimax stops there.
    matrix = np.kron([[0.8, 0.3], [0.3, 0.8]], np.ones((2, 2))) + 0.2 * np.eye(4)
    loadings = xpca.rotate(xpca.fit(xpca.Moments.from_matrix(matrix, 99), 2), method).loadings
    assert np.array_equal(loadings > 0.9, np.repeat(np.eye(2, dtype=bool), 2, axis=0))


@pytest.mark.parametrize(("variable_count", "component_count"), [(2, 2), (9, 9), (40, 11)])
def test_no_planar_rotation_improves_varimax(rng, variable_count, component_count):
    model = xpca.fit(rng.standard_normal((60, variable_count)), component_count)
    loadings = xpca.rotate(model).loadings / model.communalities[:, None] ** 0.5
    optimum = (loadings**2).var(axis=0).sum()
    for angle in [1e-5, -1e-5, *rng.uniform(-1, 1, 50)]:
        pair, perturbed = rng.choice(component_count, 2, replace=False), loadings.copy()
        perturbed[:, pair] @= [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        assert (perturbed**2).var(axis=0).sum() <= optimum + 1e-14
    assert np.isfinite(xpca.rotate(model, "oblimin").loadings).all()


@pytest.mark.parametrize("method", METHODS)
def test_single_component_is_unchanged(method):
    model = xpca.fit(STATES_DATA, 1)
    assert_close(xpca.rotate(model, method).loadings, model.loadings)


def test_negating_a_rotated_component_updates_every_attribute():
    original, signs = xpca.rotate(xpca.fit(STATES_DATA, 3), "promax"), np.array([1, -1, 1])
    actual = negate_rotated_components(original, [1])
    scores = original.transform(STATES_DATA) * signs
    assert_close(actual.loadings, original.loadings * signs)
    assert_close(actual.transform(STATES_DATA), scores)
    assert_close(actual.component_correlations, np.cov(scores.T))
    assert_close(actual.composite(STATES_DATA), scores @ original.contribution_rate)


def test_constant_column_does_not_affect_the_rotation():
    with pytest.warns(xpca.ConstantColumnWarning):
        model = xpca.fit(np.c_[STATES_DATA, np.ones(50)], 3)
    assert_close(xpca.rotate(model).loadings, [*R_RESULTS["varimax"], [0, 0, 0]], 1e-6)


def test_dataframe_labels_are_preserved():
    frame = pd.read_csv(STATES, index_col=0)
    actual = xpca.rotate(xpca.fit(frame, 2))
    scores = actual.transform(frame.iloc[:, ::-1])
    assert list(scores.columns) == ["RC1", "RC2"]
    assert list(scores.index) == list(frame.index)
    assert actual.table().loc["Frost", "RC2"] == actual.loadings[5, 1]


def test_component_below_the_noise_floor_is_refused():
    with pytest.raises(ValueError, match=r"component 8 is below the noise floor.*n_components=7"):
        xpca.rotate(xpca.fit(np.c_[STATES_DATA, STATES_DATA[:, 0]], 8))
