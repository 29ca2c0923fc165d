import numpy as np
import pandas as pd
import pytest

import xpca
from tests.analysis.cases import STATES_DATA, compute_zscores
from tests.libraries import assert_close
from tests.references import TOLERANCE, make_correlated_data


def compute_reference_factors(x):
    """Regress each column on the others by least squares."""
    z, factors = compute_zscores(x.astype(np.float64)), []
    for index, column in enumerate(z.T):
        others = np.delete(z, index, axis=1)
        residuals = column - others @ np.linalg.lstsq(others, column)[0]
        factors.append(column @ column / (residuals @ residuals))
    return np.array(factors)


def make_nearly_dependent_data(rng, dtype):
    x = rng.standard_normal((200, 4))
    noise = 1e-9 if dtype == "float64" else 1e-3
    return np.c_[x, x[:, 0] + x[:, 1] + noise * rng.standard_normal(200)].astype(dtype)


def test_factors_match_least_squares(lib, rng):
    x = make_correlated_data(rng, 60, 5)
    data, expected = lib.asarray(x), compute_reference_factors(x)
    assert_close(xpca.variance_inflation(data), expected, like=data)
    assert_close(xpca.adequacy(data).vif, expected)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_singular_matrix_error_lists_the_dependent_columns(rng, dtype):
    frame = pd.DataFrame(make_correlated_data(rng, 80, 5), columns=list("abcde"))
    frame = frame.assign(total=frame.a + frame.c, twice=2 * frame.e, flat=7.0).astype(dtype)
    with pytest.raises(ValueError, match="singular") as error:
        xpca.adequacy(frame)
    assert str(error.value).endswith(
        "Columns 'a', 'c', 'total' are linearly dependent: exclude 1 of them. "
        "Columns 'e', 'twice' are linearly dependent: exclude 1 of them. "
        "Column 'flat' is constant: exclude it."
    )
    assert list(frame.columns[np.isfinite(xpca.variance_inflation(frame))]) == ["b", "d"]
    with pytest.raises(ValueError, match="4 rows have a rank of at most 3"):
        xpca.adequacy(frame.iloc[:4, :5])


def test_small_coefficient_in_a_dependency_gives_infinity():
    x = np.c_[STATES_DATA, STATES_DATA[:, 6] + 0.001 * STATES_DATA[:, 1]]
    assert np.flatnonzero(np.isinf(xpca.variance_inflation(x))).tolist() == [1, 6, 7]


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_factors_below_the_covariance_noise_floor_are_resolved(rng, dtype):
    x = make_nearly_dependent_data(rng, dtype)
    expected = compute_reference_factors(x)
    np.testing.assert_allclose(xpca.variance_inflation(x), expected, rtol=1e-2)
    np.testing.assert_allclose(xpca.variance_inflation([x[:90], x[90:]]), expected, rtol=1e-2)
    np.testing.assert_allclose(xpca.pcr(x, x[:, 2], 2).vif, expected, rtol=1e-2)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_unresolvable_factors_give_a_warning(rng, dtype):
    x = make_nearly_dependent_data(rng, dtype)
    for data in xpca.moments(x), iter([x]):
        with pytest.warns(xpca.PrecisionWarning, match="columns 0, 1, 4 "):
            assert np.isinf(xpca.variance_inflation(data)).tolist() == [1, 1, 0, 0, 1]
