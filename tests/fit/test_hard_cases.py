"""The numerically difficult matrices of `tests.hard_cases`, through every code path."""

import functools
import os

import numpy as np
import pytest
import scipy.sparse

import xpca
from tests.hard_cases import LAYOUTS, VALUES
from tests.libraries import assert_close, to_numpy
from tests.references import compute_accurate_eigenvalues
from xpca._backends import dispatch

pytestmark = pytest.mark.filterwarnings("ignore::xpca.ConstantColumnWarning")
CASES = LAYOUTS | VALUES


def parametrize_cases(cases):
    pairs = [(name, scale) for name, case in cases.items() for scale in case.scales]
    return pytest.mark.parametrize(("name", "scale"), pairs)


@functools.cache
def make_case(name, scale):
    x = CASES[name].make(np.random.default_rng(int(os.environ.get("XPCA_SEED", "0"))))
    return x, compute_accurate_eigenvalues(x, scale)


def is_single_precision(x):
    return x.dtype.kind == "f" and x.itemsize <= 4


def assert_eigenvalues_match(model, name, scale):
    x, expected = make_case(name, scale)
    actual = to_numpy(model.eigenvalues)
    assert actual.dtype == (np.float32 if is_single_precision(x) else np.float64)
    assert (actual >= 0).all()
    tolerance = 1e-5 if is_single_precision(x) else 1e-12
    if CASES[name].relative:
        np.testing.assert_allclose(actual, expected, rtol=tolerance)
    assert_close(actual, expected, tolerance)


def assert_scores_match(scores, name, scale):
    """The first component's scores have mean 0 and the first eigenvalue as their variance."""
    x, expected = make_case(name, scale)
    first = to_numpy(scores)[:, 0].astype(float) / np.sqrt(expected[0])
    tolerance = 2e-5 if is_single_precision(x) else 1e-11
    assert abs(first.mean()) < tolerance
    assert abs(first.var(ddof=1) - 1) < tolerance


@parametrize_cases(CASES)
def test_every_cpu_kernel(name, scale, kernels, monkeypatch):
    monkeypatch.setattr(dispatch, "_has_long_columns", lambda n, m: False)
    x, _ = make_case(name, scale)
    model = xpca.fit(x, 1, scale=scale, method="covariance")
    assert model.plan.accumulate == kernels
    assert_eigenvalues_match(model, name, scale)
    assert_scores_match(model.transform(x), name, scale)


@parametrize_cases(CASES)
def test_column_major_kernel(name, scale, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setattr(dispatch, "DISPATCH_MIN_SIZE", 1)
    monkeypatch.setattr(dispatch, "_has_long_columns", lambda n, m: True)
    x = np.asfortranarray(make_case(name, scale)[0])
    model = xpca.fit(x, 1, scale=scale, method="covariance")
    assert model.plan.accumulate == "numba-columns"
    assert_eigenvalues_match(model, name, scale)


@parametrize_cases(CASES)
@pytest.mark.parametrize("method", ["gram", "svd", "iterative"])
@pytest.mark.parametrize("kernels", ["numba", "portable"], indirect=True)
@pytest.mark.filterwarnings("ignore::xpca.PrecisionWarning")  # some cases are rank-deficient
def test_every_other_method(name, scale, method, kernels):
    x, expected = make_case(name, scale)
    if method == "gram" and len(x) > 600:  # its matrix is n x n
        x = x[len(x) - 300 :]
        expected = compute_accurate_eigenvalues(x, scale)
    model = xpca.fit(x, min(len(expected), 5), scale=scale, method=method)
    actual, tolerance = model.eigenvalues, 1e-5 if is_single_precision(x) else 1e-12
    assert_close(actual, expected[: len(actual)], tolerance)
    if method == "svd" and CASES[name].relative:
        np.testing.assert_allclose(actual, expected, rtol=tolerance)
    assert abs(np.var(model.transform(x)[:, 0] / np.sqrt(expected[0]), ddof=1) - 1) < 10 * tolerance


@parametrize_cases(VALUES)
def test_weights_and_a_missing_row(name, scale, kernels):
    x, _ = make_case(name, scale)
    if x.dtype.kind == "f":
        x = np.r_[np.full_like(x[:1], np.nan), x]
    assert_eigenvalues_match(
        xpca.fit(x, 1, scale=scale, sample_weight=np.ones(len(x)), missing="drop"), name, scale
    )


@parametrize_cases(VALUES)
def test_sparse_matrix(name, scale):
    x = scipy.sparse.csr_array(make_case(name, scale)[0])
    model = xpca.fit(x, 1, scale=scale, method="covariance")
    assert_eigenvalues_match(model, name, scale)
    assert_scores_match(model.transform(x), name, scale)


@parametrize_cases(VALUES)
def test_every_namespace(name, scale, lib):
    if (
        lib.name == "jax"
        and not lib.is_zero_copy
        and scale == "center"
        and len(CASES[name].scales) == 2
    ):
        pytest.skip("JAX compiles every operation for every shape, so only one scale is tested")
    x = lib.asarray(make_case(name, scale)[0])
    model = xpca.fit(x, 1, scale=scale)
    assert_eigenvalues_match(model, name, scale)
    assert_scores_match(model.transform(x), name, scale)


@parametrize_cases({name: case for name, case in VALUES.items() if name.endswith("f32")})
def test_device_without_float64(name, scale, jax):
    with jax.enable_x64(False):
        x = jax.numpy.asarray(make_case(name, scale)[0])
        assert_eigenvalues_match(xpca.fit(x, 1, scale=scale, backend="portable"), name, scale)
        assert_scores_match(xpca.fit(x, 1, scale=scale).transform(x), name, scale)


@parametrize_cases(VALUES)
def test_moments_merged_from_uneven_parts(name, scale):
    x, _ = make_case(name, scale)
    parts = [xpca.moments(part) for part in np.split(x, sorted({1, len(x) // 3 or 1, len(x) - 1}))]
    model = xpca.fit(sum(parts[1:], parts[0]), 1, scale=scale)
    assert_eigenvalues_match(model, name, scale)
    assert_scores_match(model.transform(x), name, scale)


@parametrize_cases(CASES)
@pytest.mark.parametrize("make_iterator", [iter, lambda parts: (part for part in parts)])
def test_uneven_chunks(name, scale, make_iterator, rng, monkeypatch):
    monkeypatch.setattr("xpca._data.streams.chunks.MIN_CHUNK_SIZE", 100)
    x, _ = make_case(name, scale)
    parts = np.split(x, np.sort([0, 1, *rng.integers(0, len(x), 6)]))
    model = xpca.fit(make_iterator(parts), 1, scale=scale)
    assert_eigenvalues_match(model, name, scale)
    assert_scores_match(np.concatenate(list(model.transform(make_iterator(parts)))), name, scale)


@parametrize_cases(
    {name: VALUES[name] for name in ("offset", "graded", "all_sizes_f32", "narrow_range", "int8")}
)
def test_batch_with_a_well_conditioned_element(name, scale, kernels, rng):
    x = make_case(name, scale)[0][:500]
    well_conditioned = rng.integers(0, 100, x.shape).astype(x.dtype)
    actual = xpca.fit(np.stack([well_conditioned, x] * 8), scale=scale).eigenvalues
    for element, rows in (0, well_conditioned), (15, x):
        expected = compute_accurate_eigenvalues(rows, scale)
        np.testing.assert_allclose(
            actual[element], expected, rtol=2e-5 if is_single_precision(x) else 1e-10
        )
