"""`covariance`, `correlation` and `standardize`."""

import numpy as np
import pytest

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import TOLERANCE, make_correlated_data


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_covariance_and_correlation_match_numpy(lib, rng, dtype):
    data = make_correlated_data(rng, 2, 70, 4).astype(dtype)
    x = lib.asarray(data)
    assert_close(
        xpca.covariance(x), [np.cov(matrix.T) for matrix in data], TOLERANCE[dtype], like=x
    )
    expected = [np.corrcoef((matrix * [1, -1, 1, 1]).T) for matrix in data]
    assert_close(xpca.correlation(x, flip=[1]), expected, TOLERANCE[dtype], like=x)


def test_correlations_are_symmetric_and_bounded(kernels, rng):
    x = make_correlated_data(rng, 333, 20)
    actual = xpca.correlation(np.c_[x, 3.3 * x, -0.7 * x])
    assert np.array_equal(actual, actual.T)
    assert (actual.diagonal() == 1).all()
    assert np.abs(actual).max() == 1


def test_standardize_matches_textbook_definitions(lib):
    x = lib.asarray([[1.0, 40], [3, 10], [5, 25]])
    for options, expected in [
        ({}, [[-1, 1], [0, -1], [1, 0]]),
        ({"flip": [1]}, [[-1, -1], [0, 1], [1, 0]]),
        ({"scale": "center"}, [[-2, 15], [0, -15], [2, 0]]),
        ({"scale": "minmax", "flip": [1]}, [[0, 0], [0.5, 1], [1, 0.5]]),
        ({"scale": "mean", "flip": [1]}, [[1 / 3, -1.6], [1, -0.4], [5 / 3, -1]]),
        ({"scale": [4, 5]}, [[-0.5, 3], [0, -3], [0.5, 0]]),
    ]:
        assert_close(xpca.standardize(x, **options), expected, like=x)


def test_minmax_maps_extremes_exactly(rng):
    for dtype in TOLERANCE:
        z = xpca.standardize(
            make_correlated_data(rng, 50, 30).astype(dtype), scale="minmax", flip=range(0, 30, 2)
        )
        assert (z.min(axis=0) == 0).all()
        assert (z.max(axis=0) == 1).all()


def test_standardize_accepts_more_columns_than_fit(rng):
    x = rng.standard_normal((6, 30_000))
    expected = (x - x.mean(axis=0)) / x.std(axis=0, ddof=1)
    x[:, 777] *= 1e300
    assert_close(xpca.standardize(x), expected)
    x[4, 20_001] = np.inf
    with pytest.raises(ValueError, match=r"Column 20001 .* row 4"):
        xpca.standardize(x)


def test_standardize_keeps_the_low_bits_of_the_mean(lib, rng):
    data = (make_correlated_data(rng, 500, 3) + 3e4).astype("float32")
    z = to_numpy(xpca.standardize(lib.asarray(data)))
    assert np.abs(z.mean(axis=0, dtype=float)).max() < 1e-6


def test_standardize_rejects_moments(rng):
    with pytest.raises(TypeError, match="requires the rows"):
        xpca.standardize(xpca.moments(make_correlated_data(rng, 9, 2)))
