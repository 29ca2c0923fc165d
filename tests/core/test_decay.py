"""Multiplication of `Moments` by a factor."""

import numpy as np
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data


def compute_weighted_covariance(x, weights):
    centered = x - np.average(x, axis=0, weights=weights)
    return (centered.T * weights) @ centered / (weights.sum() - 1)


def decay_chunks(chunks, factor):
    total = xpca.moments(chunks[0])
    for chunk in chunks[1:]:
        total = total * factor + xpca.moments(chunk)
    return total


def test_factor_multiplies_row_weights(lib, rng):
    x = make_correlated_data(rng, 2, 60, 4)
    old, new = xpca.moments(lib.asarray(x[:, :30])), xpca.moments(lib.asarray(x[:, 30:]))
    expected = [compute_weighted_covariance(part, np.repeat([0.25, 3], 30)) for part in x]
    merged = old * lib.asarray(0.25) + np.float64(3) * new
    assert_close(xpca.covariance(merged), expected, like=lib.asarray(x))
    assert_close(merged.n_samples, [97.5, 97.5])
    assert_close(merged.min, x.min(axis=1), 0)
    assert old.n_samples == 30


@pytest.mark.parametrize("missing", ["drop", "mean", "pairwise"])
def test_factor_equals_sample_weight_with_missing_values(rng, missing):
    x = make_correlated_data(rng, 200, 4)
    x[rng.random(x.shape) < 0.05] = np.nan
    merged = xpca.moments(x[:100], missing=missing) * 0.3 + xpca.moments(x[100:], missing=missing)
    expected = xpca.covariance(x, missing=missing, sample_weight=np.repeat([0.3, 1], 100))
    assert_close(xpca.covariance(merged), expected)


def test_zero_factor_discards_rows(rng):
    old, new = make_correlated_data(rng, 2, 20, 3)
    merged = xpca.moments(old * 1e200) * 0 + xpca.moments(new)
    assert merged.n_samples == 20
    assert_close(merged.max, new.max(axis=0), 0)
    assert_close(xpca.covariance(merged), np.cov(new.T))


def test_error_does_not_accumulate_over_many_steps(rng):
    chunks = make_correlated_data(rng, 3000, 2, 3) + 2.0**36
    weights = np.repeat(0.99 ** np.arange(3000)[::-1], 2)
    expected = compute_weighted_covariance(chunks.reshape(-1, 3) - 2.0**36, weights)
    assert_close(xpca.covariance(decay_chunks(chunks, 0.99)), expected, 1e-12)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("level", [0, 7.3])
def test_column_that_stops_varying_becomes_constant(rng, dtype, level):
    chunks = make_correlated_data(rng, 400, 20, 3).astype(dtype)
    chunks[1:, :, 2] = level
    with pytest.warns(xpca.ConstantColumnWarning, match="Column 2"):
        model = xpca.fit(decay_chunks(chunks, 0.01), 2)
    expected = xpca.fit(decay_chunks(chunks[..., :2], 0.01), 2)
    assert_close(model.eigenvalues[:2], expected.eigenvalues, 1e-6)


def test_extreme_outlier_is_eventually_forgotten(rng):
    chunks = make_correlated_data(rng, 400, 20, 3)
    chunks[0, 0, 1] = 1e250
    weights = np.repeat(0.01 ** np.arange(20)[::-1], 20)
    expected = compute_weighted_covariance(chunks[-20:].reshape(-1, 3), weights)
    assert_close(xpca.covariance(decay_chunks(chunks, 0.01)), expected)


def test_weight_can_underflow_to_zero(rng):
    old, new = make_correlated_data(rng, 2, 20, 3)
    decayed = xpca.moments(old)
    for _ in range(40):
        decayed = decayed * 1e-10
    model = xpca.fit(decayed + xpca.moments(new))
    assert_close(model.eigenvalues, compute_reference(new).eigenvalues)


@pytest.mark.parametrize("factor", [-0.5, np.nan, np.inf])
def test_negative_or_nonfinite_factor_is_rejected(factor):
    with pytest.raises(ValueError, match=f"finite and not negative; got {factor}"):
        xpca.moments(np.eye(3)) * factor


@pytest.mark.parametrize("factor", ["2", 1j, np.ones(3), None])
def test_nonscalar_factor_is_rejected(factor):
    with pytest.raises(TypeError):
        xpca.moments(np.eye(3)) * factor
