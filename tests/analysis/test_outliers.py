import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats

import xpca
from tests.analysis.cases import (
    STATES_DATA,
    compute_zscores,
    make_covariance_factor,
    make_factor_data,
    report_rate,
)
from tests.libraries import assert_close, to_numpy
from tests.references import STATES, TOLERANCE, compute_reference
from xpca._analysis.outliers.limits import _estimate_leave_one_out_residual

SPECTRA = {
    "flat": np.ones,
    "spiked": lambda count: np.r_[count, count / 2, np.ones(count - 2)],
    "geometric": lambda count: np.geomspace(1, 0.02, count),
}


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_statistics_match_reference_scores(lib, dtype):
    reference, tolerance = compute_reference(STATES_DATA), TOLERANCE[dtype]
    x = lib.asarray(STATES_DATA, dtype)
    actual = xpca.outliers(xpca.fit(x, 3), x)
    t2 = (reference.scores[:, :3] ** 2 / reference.eigenvalues[:3]).sum(axis=1)
    residuals = reference.scores[:, 3:] @ reference.components[3:]
    spe = (residuals**2).sum(axis=1)
    assert_close(actual.t2, t2, tolerance, like=x)
    assert_close(actual.spe, spe, tolerance, like=x)
    expected_flags = (t2 > actual.t2_limit) | (spe > actual.spe_limit)
    assert np.array_equal(to_numpy(actual.flagged), expected_flags)
    assert_close(to_numpy(actual.t2_contributions(x)).sum(axis=1), t2, tolerance)
    assert_close(actual.spe_contributions(x), residuals**2, tolerance, like=x)
    assert actual.fitted


@pytest.mark.slow
def test_t2_false_positive_rate_in_small_samples(rng):
    rates = {True: [], False: []}
    for training, new in rng.standard_normal((300, 2, 12, 3)):
        model = xpca.fit(training, 3)
        for is_fitted, rows in (True, training), (False, new):
            actual = xpca.outliers(model, rows, 0.9)
            assert actual.fitted == is_fitted
            rates[is_fitted].append(actual.flagged.mean())
    assert np.mean(rates[True]) == pytest.approx(0.1, abs=0.025)
    assert np.mean(rates[False]) == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("fitted", [True, False])
@pytest.mark.parametrize("discarded", [[1, 0.8, 0.5, 0.2], [1], [1, *[0.03] * 60]])
def test_spe_false_positive_rate_in_large_samples(rng, discarded, fitted):
    x = rng.standard_normal((30_000, len(discarded) + 1)) * np.sqrt([9, *discarded])
    actual = xpca.outliers(xpca.fit(x, 1, scale="center"), x, fitted=fitted)
    assert np.mean(actual.spe > actual.spe_limit) == pytest.approx(0.01, abs=0.004)


@pytest.mark.slow
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("n_components", [2, 0.85])
@pytest.mark.parametrize(("row_count", "column_count"), [(30, 10), (50, 30), (200, 40)])
def test_spe_false_positive_rate_on_new_rows(rng, spectrum, n_components, row_count, column_count):
    factor, rates = make_covariance_factor(rng, SPECTRA[spectrum](column_count)), []
    for _ in range(80):
        x = rng.standard_normal((row_count + 400, column_count)) @ factor
        actual = xpca.outliers(xpca.fit(x[:row_count], n_components), x[row_count:])
        rates.append(np.mean(actual.spe > actual.spe_limit))
    assert 0.002 < report_rate("false positives", rates) < 0.018


@pytest.mark.parametrize("degrees_of_freedom", [5, 40])
def test_leave_one_out_residual_matches_an_eigendecomposition(degrees_of_freedom):
    eigenvalues = np.array([30, 1.1, 1, 0.5, 0.1])
    row = np.sqrt(eigenvalues)
    _, vectors = np.linalg.eigh(np.diag(eigenvalues) - np.outer(row, row) / degrees_of_freedom)
    actual = _estimate_leave_one_out_residual(eigenvalues[:2], eigenvalues[2:], degrees_of_freedom)
    assert actual.mean == pytest.approx(np.sum((row @ vectors[:, :3]) ** 2))


def test_spe_limit_is_infinite_without_residual_degrees_of_freedom():
    model = xpca.fit(STATES_DATA[:4], "all")
    assert xpca.outliers(model, STATES_DATA[4:]).spe_limit == np.inf
    assert xpca.outliers(model, STATES_DATA[:4]).spe_limit < 1e-10


def test_sampling_weights_are_not_a_sample_size():
    model = xpca.fit(STATES_DATA, 3, sample_weight=np.full(50, 900))
    expected = 3 * (50**2 - 1) / (50 * 47) * scipy.stats.f.ppf(0.99, 3, 47)
    assert xpca.outliers(model, STATES_DATA[:5]).t2_limit == pytest.approx(expected)


@pytest.mark.parametrize("fitted", [True, False])
def test_partial_spectrum_gives_a_conservative_spe_limit(rng, fitted):
    x = make_factor_data(rng, 3000, 2, 20)
    expected = xpca.outliers(xpca.fit(x, 2), x, fitted=fitted)
    actual = xpca.outliers(xpca.fit(x, 2, method="iterative"), x, fitted=fitted)
    assert_close(actual.spe, expected.spe, 1e-6)
    assert expected.spe_limit <= actual.spe_limit < 10 * expected.spe_limit


def test_violation_of_an_exact_dependency_is_flagged(rng):
    x = rng.standard_normal((500, 3))
    x = np.c_[x, x.sum(axis=1)]
    model = xpca.fit(x, 3)
    x[7, 3] += 1e-5
    actual = xpca.outliers(model, x)
    assert np.flatnonzero(actual.spe > actual.spe_limit).tolist() == [7]


def test_table_has_labels_and_the_top_contributor():
    frame = pd.read_csv(STATES, index_col=0).astype(float)
    frame.loc["Ohio", "Frost"] = np.nan
    actual = xpca.outliers(xpca.fit(frame, 3, missing="drop"), frame.iloc[:, ::-1])
    table = actual.table()
    assert table.loc["Alaska", ["flagged", "mostly"]].tolist() == [True, "Area"]
    assert np.isnan(table.loc["Ohio", "t2"])
    assert not table.loc["Ohio", "flagged"]
    assert actual.t2_contributions(frame).loc["Alaska"].idxmax() == "Area"
    assert actual.fitted


def test_spe_is_computed_across_dense_and_sparse_blocks(kernels, rng):
    x, columns = make_factor_data(rng, 100_000, 2, 3) + 1e6, [0, 1, 3, 4]
    model, z = xpca.fit(x, 2, columns=columns), compute_zscores(x[:, columns])
    expected = ((z - z @ model.components.T @ model.components) ** 2).sum(axis=1)
    assert_close(xpca.outliers(model, x).spe, expected, 1e-7)
    assert_close(xpca.outliers(model, scipy.sparse.csr_array(x)).spe, expected, 1e-7)
    x[99_000, 3] = np.nan
    with pytest.raises(ValueError, match=r"Column 3 .*NaN.* row 99000\b"):
        xpca.outliers(model, x)


def test_large_column_does_not_raise_the_float32_spe_limit():
    expected = xpca.outliers(xpca.fit(STATES_DATA, 4, scale="center"), STATES_DATA).spe_limit
    x = STATES_DATA.astype("float32")
    actual = xpca.outliers(xpca.fit(x, 4, scale="center"), x).spe_limit
    assert actual == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(("fit_dtype", "test_dtype"), [("f8", "f8"), ("f8", "f4"), ("f4", "f4")])
@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize(("column_count", "rank"), [(3, 3), (40, 40), (6, 3)])
def test_rounding_errors_are_not_flagged(rng, fit_dtype, test_dtype, offset, column_count, rank):
    x = rng.standard_normal((3000, rank)) @ rng.standard_normal((rank, column_count)) + offset
    actual = xpca.outliers(xpca.fit(x.astype(fit_dtype), rank), x.astype(test_dtype))
    assert actual.spe.max() < actual.spe_limit < 1e-4
