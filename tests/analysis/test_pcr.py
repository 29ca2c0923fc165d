import pickle
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import xpca
from tests.analysis.cases import R_RESULTS, STATES_DATA, make_factor_data
from tests.libraries import assert_close
from tests.references import STATES, TOLERANCE, compute_reference, make_correlated_data


class LinearModel(NamedTuple):
    coef: np.ndarray
    intercept: np.ndarray

    def predict(self, x):
        return x @ self.coef + self.intercept


def fit_reference(x, y, component_count):
    reference = compute_reference(x)
    slopes = np.linalg.lstsq(reference.scores[:, :component_count], y - y.mean(axis=0))[0]
    coef = (reference.components[:component_count] / x.std(axis=0, ddof=1)).T @ slopes
    return LinearModel(coef=coef, intercept=y.mean(axis=0) - x.mean(axis=0) @ coef)


def compute_reference_cv_error(x, y, folds, max_components):
    squared_errors = np.zeros((max_components, *y.shape[1:]))
    for fold, index in np.ndindex(folds.max() + 1, max_components):
        held_out = folds == fold
        model = fit_reference(x[~held_out], y[~held_out], index + 1)
        squared_errors[index] += ((model.predict(x) - y)[held_out] ** 2).sum(axis=0)
    return np.sqrt(squared_errors / len(x))


def make_regression_data(rng, row_count, column_count, target_shape=()):
    x = make_correlated_data(rng, row_count, column_count)
    coef = rng.standard_normal((column_count, *target_shape))
    return x, x @ coef + rng.standard_normal((row_count, *target_shape))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("target_shape", [(), (2,)])
def test_results_match_least_squares_on_the_scores(lib, rng, dtype, target_shape):
    x, y = make_regression_data(rng, 80, 5, target_shape)
    data, tolerance = lib.asarray(x, dtype), TOLERANCE[dtype]
    actual, expected = xpca.pcr(data, lib.asarray(y, dtype), 3, flip=[1]), fit_reference(x, y, 3)
    assert_close(actual.coef, expected.coef, tolerance, like=data)
    assert_close(actual.intercept, expected.intercept, 10 * tolerance)
    assert_close(actual.predict(data), expected.predict(x), tolerance, like=data)
    assert_close(actual.r2, expected.predict(x).var(axis=0) / y.var(axis=0), tolerance)
    standardized_coef = (expected.coef.T * x.std(axis=0)).T / y.std(axis=0)
    assert_close(actual.standardized_coef, standardized_coef, tolerance)
    assert_close(actual.vif, np.linalg.inv(np.corrcoef(x.T)).diagonal(), 10 * tolerance)


def test_cross_validation_matches_r(lib):
    x, y = STATES_DATA[:, 1:], STATES_DATA[:, 0]
    data = lib.asarray(x)
    actual = xpca.pcr(data, y, "cv", folds=np.arange(50) % 5)
    assert_close(actual.cv_error, R_RESULTS["cv_error"], 1e-7, like=data)
    assert actual.n_components == np.argmin(R_RESULTS["cv_error"]) + 1
    assert_close(actual.coef, fit_reference(x, y, actual.n_components).coef)


@pytest.mark.parametrize(
    ("shape", "convert", "options"),
    [
        ((60, 6), np.asarray, {}),
        ((60, 6), np.asarray, {"method": "svd"}),
        ((60, 6), scipy.sparse.csr_array, {}),
        ((21, 50), np.asarray, {}),
    ],
)
def test_merged_and_refitted_folds_match_reference(rng, shape, convert, options):
    x, y = make_regression_data(rng, *shape, target_shape=(2,))
    folds = rng.permutation(len(x)) % 4
    actual = xpca.pcr(convert(x), y, "cv", folds=folds, max_components=5, **options)
    assert_close(actual.cv_error, compute_reference_cv_error(x, y, folds, 5), 1e-8)
    assert_close(actual.coef, fit_reference(x, y, actual.n_components).coef, 1e-8)


def test_more_folds_than_rows_gives_leave_one_out(rng):
    x, y = make_regression_data(rng, 9, 3)
    assert_close(xpca.pcr(x, y, "cv").cv_error, compute_reference_cv_error(x, y, np.arange(9), 3))


def test_exact_fit_selects_the_fewest_components(rng):
    x = make_factor_data(rng, 100, 2, 3, noise=0)
    assert xpca.pcr(x, x[:, 0] - x[:, 3], "cv").n_components == 2


def test_large_offsets_and_scales_do_not_change_predictions(rng):
    x, y = make_regression_data(rng, 200, 4)
    x, folds = np.round(x * 2**10), np.arange(200) % 3
    for transformed in x + 2.0**45, x * 2.0**600:
        actual = xpca.pcr(transformed, y, "cv", folds=folds)
        assert_close(actual.cv_error, compute_reference_cv_error(x, y, folds, 4))
        expected = fit_reference(x, y, actual.n_components)
        assert_close(actual.predict(transformed), expected.predict(x))


def test_all_components_give_least_squares_when_ill_conditioned():
    x = np.vander(np.linspace(1, 2, 60), 9)[:, :-1]
    assert_close(xpca.pcr(x, x.sum(axis=1) + 3, "all").coef, np.ones(8), 1e-4)


def test_duplicate_columns_share_their_coefficient(rng):
    x = make_correlated_data(rng, 40, 2)
    actual = xpca.pcr(x[:, [0, 1, 1]], x @ [3, 4], "all")
    assert_close(actual.coef, [3, 2, 2])
    assert np.isinf(actual.vif).tolist() == [False, True, True]


def test_targets_are_selected_by_name():
    frame, names = pd.read_csv(STATES, index_col=0), ["Income", "Area"]
    x = STATES_DATA[:, 1:-1]
    expected = fit_reference(x, STATES_DATA[:, [0, -1]], 2)
    for data in frame, xpca.moments(frame), [frame[:20], frame[20:]]:
        actual = pickle.loads(pickle.dumps(xpca.pcr(data, names, 2, flip=["Murder"])))
        assert_close(actual.coef, expected.coef)
        predictions = actual.predict(frame)
        assert list(predictions.columns) == names
        assert list(predictions.index) == list(frame.index)
        assert_close(predictions.values, expected.predict(x))


def test_named_target_is_read_from_a_file_with_selected_columns():
    actual = xpca.pcr(STATES, "Income", "cv", columns=["Murder", "Frost"], flip=["Murder"])
    expected = fit_reference(STATES_DATA[:, [3, 5]], STATES_DATA[:, 0], actual.n_components)
    assert_close(actual.coef, expected.coef)
    assert actual.feature_names == ("Murder", "Frost")
    assert actual.target_names == ("Income",)


def test_targets_are_selected_by_pandas_index_or_position():
    frame = pd.read_csv(STATES, index_col=0)
    expected = fit_reference(STATES_DATA[:, 1:4], STATES_DATA[:, :1], 2).coef
    assert_close(xpca.pcr(frame, frame.columns[:1], 2, columns=[0, 1, 2, 3]).coef, expected)
    assert_close(xpca.pcr(pd.DataFrame(STATES_DATA[:, :4]), 0, 2).coef, expected[:, 0])


def test_weights_and_dropped_rows_equal_repeated_rows(rng):
    x, y = make_regression_data(rng, 50, 4)
    weights, folds = rng.integers(0, 4, 50), np.arange(50) % 3
    x[4, 1] = y[9] = np.nan
    rows = np.repeat(np.arange(50), np.where(np.isin(np.arange(50), [4, 9]), 0, weights))
    actual = xpca.pcr(x, y, "cv", folds=folds, sample_weight=weights, missing="drop")
    assert_close(actual.cv_error, compute_reference_cv_error(x[rows], y[rows], folds[rows], 4))
    assert_close(actual.coef, fit_reference(x[rows], y[rows], actual.n_components).coef)


def test_column_without_observed_values_gets_a_zero_coefficient(rng):
    x, y = make_regression_data(rng, 50, 3)
    folds = np.arange(50) % 3
    with pytest.warns(xpca.ConstantColumnWarning):
        actual = xpca.pcr(np.c_[x, np.full(50, np.nan)], y, "cv", folds=folds, missing="drop")
    expected = fit_reference(x, y, actual.n_components)
    assert_close(actual.cv_error[:3], compute_reference_cv_error(x, y, folds, 3))
    assert_close(actual.coef, [*expected.coef, 0])
    assert actual.intercept == pytest.approx(expected.intercept)


def test_mean_imputation_matches_filled_data(rng):
    x, y = make_regression_data(rng, 50, 4)
    x[4, 1] = np.nan
    filled = np.where(np.isnan(x), np.nanmean(x, axis=0), x)
    assert_close(xpca.pcr(x, y, 2, missing="mean").coef, fit_reference(filled, y, 2).coef)


def test_errors_locate_invalid_values(rng):
    x, y = make_regression_data(rng, 50, 4)
    with pytest.raises(ValueError, match=r"`y` must have shape \(50,\).* got \(49,\)"):
        xpca.pcr(x, y[1:])
    x[31, 2] = np.inf
    with pytest.raises(ValueError, match=r"Column 2 .*infinite.* row 31\b"):
        xpca.pcr(x, y, "cv")
    y[17] = np.nan
    with pytest.raises(ValueError, match=r"Column 'y' .*NaN.* row 17\b"):
        xpca.pcr(x, y)


def test_misaligned_series_are_refused():
    frame = pd.read_csv(STATES, index_col=0)
    with pytest.raises(ValueError, match="`y` has the dataframe's row labels"):
        xpca.pcr(frame, frame.Income[::-1])
    with pytest.raises(ValueError, match="`folds` has the dataframe's row labels"):
        xpca.pcr(frame, "Income", "cv", folds=(frame.Frost > 99).sort_values())


@pytest.mark.slow
def test_shuffled_dask_target_is_refused():
    dask_dataframe = pytest.importorskip("dask.dataframe")
    frame = dask_dataframe.from_pandas(pd.DataFrame(STATES_DATA, columns=list("abcdefg")), 3)
    expected = fit_reference(STATES_DATA[:, 1:], STATES_DATA[:, 0], 2).coef
    assert_close(xpca.pcr(frame.drop(columns="a"), frame.a, 2).coef, expected)
    shuffled = frame.shuffle("b")
    assert_close(xpca.pcr(shuffled, "a", 2).coef, expected)
    with pytest.raises(ValueError, match="shuffle or join"):
        xpca.pcr(shuffled.drop(columns="a"), shuffled.a, 2)


def test_constant_training_fold_is_refused():
    with pytest.raises(ValueError, match="training rows of a fold"):
        xpca.pcr(np.eye(20)[:, :1], STATES_DATA[:20, 0], "cv")
