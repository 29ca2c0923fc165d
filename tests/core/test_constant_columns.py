"""Columns that vary only by rounding, and columns with no observed value."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close, make_dask_array, to_numpy
from tests.references import TOLERANCE, compute_reference, make_correlated_data

METHODS = ["covariance", "gram", "svd", "iterative"]
POLICIES = ["drop", "mean", "pairwise"]
SOURCES = {
    "dataframe": pd.DataFrame,
    "chunks": lambda x: np.split(x, [1, 2, 30]),
    "iterator": lambda x: iter(np.split(x, [1, 2, 30])),
    "dask": lambda x: make_dask_array(x, (25, -1)),
}


def append_rounding_noise(rng, x, level=1.0, max_ulps=3):
    level = x.dtype.type(level)
    ulps = rng.integers(0, max_ulps, x.shape[:-1], endpoint=True).astype(x.dtype)
    return np.concatenate([x, (level + ulps * np.spacing(level))[..., None]], axis=-1)


def fit_with_one_warning(data, message, **options):
    with pytest.warns(xpca.ConstantColumnWarning, match=message) as caught:
        model = xpca.fit(data, 2, **options)
    assert len(caught) == 1
    return model


def assert_last_column_is_ignored(model, x, tolerance=1e-7):
    expected = compute_reference(x)
    assert not to_numpy(model.components)[:, -1].any()
    assert_close(to_numpy(model.components)[:, :-1], expected.components[:2], 10 * tolerance)
    assert_close(to_numpy(model.contribution_rate)[:2], expected.rates[:2], tolerance)


@pytest.fixture
def x(rng):
    return make_correlated_data(rng, 60, 4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("level", [1, -100, 1e-30, 1e7, 1e30])
def test_rounding_noise_is_constant(rng, x, method, dtype, level):
    data = append_rounding_noise(rng, x.astype(dtype), level)
    model = fit_with_one_warning(data, "Column 4 is constant", method=method)
    assert_last_column_is_ignored(model, data[:, :4], max(TOLERANCE[dtype], 1e-7))


@pytest.mark.parametrize(
    "make_source",
    [*SOURCES.values(), scipy.sparse.csr_array, xpca.moments],
    ids=[*SOURCES, "sparse", "moments"],
)
def test_rounding_noise_is_constant_on_every_source(rng, x, make_source):
    model = fit_with_one_warning(make_source(append_rounding_noise(rng, x)), "is constant")
    assert_last_column_is_ignored(model, x)


@pytest.mark.parametrize("missing", POLICIES)
def test_rounding_noise_is_constant_with_missing_values(rng, x, missing):
    x[3, 1] = np.nan
    model = fit_with_one_warning(append_rounding_noise(rng, x), "is constant", missing=missing)
    assert_close(model.components[:, :4], xpca.fit(x, 2, missing=missing).components)


def test_rounding_noise_is_constant_in_one_batch_element(lib, rng, x):
    data = np.stack([append_rounding_noise(rng, x), append_rounding_noise(rng, x, max_ulps=40)])
    models = fit_with_one_warning(lib.asarray(data), r"constant in 1 of .*\[0\]")
    assert_last_column_is_ignored(models[0], x)
    assert_close(models[1].eigenvalues, compute_reference(data[1] - [0, 0, 0, 0, 1]).eigenvalues)


def test_rounding_noise_standardizes_to_zero(rng, x):
    for function in xpca.standardize, xpca.correlation:
        with pytest.warns(xpca.ConstantColumnWarning):
            assert not function(append_rounding_noise(rng, x))[:, 4].any()


def test_column_that_is_constant_only_within_chunks_varies(rng, x):
    chunks = [append_rounding_noise(rng, x, level) for level in (1, 2)]
    assert_close(xpca.fit(chunks).eigenvalues, compute_reference(np.vstack(chunks)).eigenvalues)


def test_large_integers_with_small_range_vary(rng):
    values = rng.integers(0, 3, (60, 3))
    assert_close(xpca.fit(values + 2**52).eigenvalues, compute_reference(values).eigenvalues)


@pytest.mark.parametrize("missing", POLICIES)
def test_empty_column_gets_zero_weight(lib, x, missing):
    data = lib.asarray(np.c_[x, np.full(60, np.nan)])
    model = fit_with_one_warning(data, "Column 4 has no observed value", missing=missing)
    assert_last_column_is_ignored(model, x)
    assert_close(model.transform(data), compute_reference(x).scores[:, :2])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", ["zscore", "minmax"])
def test_drop_ignores_empty_column_but_not_other_missing_values(kernels, rng, x, method, scale):
    x[[0, 17], [1, 2]] = np.nan
    options = {"missing": "drop", "scale": scale, "sample_weight": rng.integers(0, 3, 60)}
    data = np.c_[x, np.full(60, np.nan)]
    model = fit_with_one_warning(data, "no observed", method=method, **options)
    expected = xpca.fit(x, 2, **options)
    assert model.n_samples == expected.n_samples
    np.testing.assert_allclose(model.transform(data), expected.transform(x), atol=1e-6)
    assert np.flatnonzero(model.ranking(data) == 0).tolist() == [0, 17]


@pytest.mark.parametrize("missing", POLICIES)
@pytest.mark.parametrize("make_source", SOURCES.values(), ids=SOURCES)
def test_column_is_empty_only_if_empty_in_every_chunk(rng, x, make_source, missing):
    x += 5 * rng.standard_normal(x.shape)  # keeps the pairwise matrix positive definite
    x[0, 0] = x[1, 1] = x[2:30, 2] = np.nan
    data = np.c_[x, np.full(60, np.nan)]
    model = fit_with_one_warning(make_source(data), "4'? has no observed", missing=missing)
    assert_close(model.components[:, :4], xpca.fit(x, 2, missing=missing).components)


def test_drop_merge_is_associative_with_empty_columns(x):
    x[:20, 3] = x[20:40, [2, 3]] = x[40:, 3] = np.nan
    x[40::2, 0] = x[41::2, 1] = np.nan  # every row of the third part is dropped
    parts = [xpca.moments(part, missing="drop") for part in np.split(x, 3)]
    for first, second, third in itertools.permutations(parts):
        merged = first + second + third
        assert merged.n_samples == 20
        assert_close(merged.mean[:3], x[:20, :3].mean(axis=0))
        assert_close(merged.max[:3], x[:20, :3].max(axis=0))
    assert (parts[1] + parts[2]).n_samples == 0


@pytest.mark.parametrize("missing", POLICIES)
def test_each_batch_element_has_its_own_empty_columns(x, missing):
    data = np.stack([x, x, x])
    data[0, :, 3] = data[2, :, 0] = np.nan
    models = fit_with_one_warning(
        data, r"Columns 0, 3 have no observed value in 2", missing=missing
    )
    expected = [compute_reference(part).scores[:, :2] for part in (x[:, :3], x, x[:, 1:])]
    assert_close(models.transform(data), expected)


def test_constant_and_empty_columns_share_one_warning_and_survive_saving(x, tmp_path):
    data = np.c_[x, np.ones(60), np.full(60, np.nan)]
    model = fit_with_one_warning(data, "Column 4 is constant.* Column 5 has no", missing="drop")
    model.save(tmp_path / "model.npz")
    actual = xpca.load(tmp_path / "model.npz").transform(data)
    assert_close(actual, compute_reference(x).scores[:, :2])


def test_regression_ignores_empty_predictor(rng, x):
    x[5, 1], y = np.nan, rng.standard_normal(60)
    with pytest.warns(xpca.ConstantColumnWarning):
        actual = xpca.pcr(np.c_[x, np.full(60, np.nan)], y, 2, missing="drop")
    assert_close(actual.coef, [*xpca.pcr(x, y, 2, missing="drop").coef, 0])
