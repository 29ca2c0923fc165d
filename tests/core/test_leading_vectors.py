"""Fits of large matrices compute all eigenvalues, but only the kept eigenvectors."""

import numpy as np
import pytest
import scipy.linalg

import xpca
from tests.libraries import assert_close
from xpca._backends import dispatch
from xpca._model.model import get_state


@pytest.fixture(params=["numba", "lapack"])
def kernel_name(request, monkeypatch):
    """Dispatch matrices of any cost to one kernel, and return its name."""
    monkeypatch.setattr(dispatch, "LEADING_MIN_COST", 0)
    monkeypatch.setattr(dispatch, "DISPATCH_MIN_SIZE", 1)
    if request.param == "numba":
        pytest.importorskip("numba")
    else:
        monkeypatch.setattr(dispatch, "LEADING_NUMBA_MAX_ORDER", 0)
    return f"{request.param}-tridiagonal"


def make_batch(rng, *shape):
    return rng.standard_normal(shape) * np.arange(1, shape[-1] + 1) ** -0.5


def compute_reference(x, k):
    _, singular_values, vectors = np.linalg.svd(x - x.mean(-2, keepdims=True), full_matrices=False)
    rank = min(x.shape[-2] - 1, x.shape[-1])
    vectors = vectors[..., :k, :] * np.sign(vectors[..., :k, :].sum(axis=-1, keepdims=True))
    return singular_values[..., :rank] ** 2 / (x.shape[-2] - 1), vectors


@pytest.mark.parametrize("factor", [1, 1e-120, 1e120])
@pytest.mark.parametrize(
    ("method", "shape"),
    [
        ("covariance", (2, 2, 100, 64)),
        ("covariance", (19, 30, 131)),  # rank-deficient, in several groups of lanes
        ("covariance", (200, 99)),
        ("gram", (3, 64, 100)),
        ("gram", (42, 100)),
    ],
)
def test_fit_matches_svd(kernel_name, rng, method, shape, factor):
    x = make_batch(rng, *shape)
    model = xpca.fit(x * factor, 4, scale="center", method=method)
    expected_values, expected_components = compute_reference(x, 4)
    assert model.plan.eigh == kernel_name
    assert_close(model.eigenvalues / factor**2, expected_values)
    assert_close(model.components, expected_components)


@pytest.mark.parametrize("n_components", [2, 20, 0.2, 0.9, "kaiser", "all"])
@pytest.mark.parametrize("options", [{}, {"scale": "none"}, {"missing": "pairwise"}])
def test_select_matches_full_solver_after_save_and_index(
    kernel_name, rng, tmp_path, n_components, options
):
    x = make_batch(rng, 3, 100, 64)
    if "missing" in options:
        x[:, 0, :8] = np.nan
    xpca.fit(x, 4, **options).save(tmp_path / "model.npz")
    model = xpca.load(tmp_path / "model.npz")
    expected = xpca.fit(x, n_components, solver="library", **options)
    assert (model.plan.eigh == kernel_name) == (not options)
    assert_close(model.select(n_components).components, expected.components)
    assert_close(model[1].select(n_components).components, expected[1].components)


def test_invalid_element_stays_invalid_after_select(kernel_name, rng):
    x = make_batch(rng, 3, 100, 64)
    x[1, 0, 0] = np.inf
    with pytest.warns(xpca.InvalidMemberWarning):
        model = xpca.fit(x, 4, scale="center")
    assert model.plan.eigh == kernel_name
    components = model.select(10).components
    assert np.isnan(model.eigenvalues[1]).all()
    assert np.isnan(components[1]).all()
    assert_close(components[::2], compute_reference(x[::2], 10)[1])


def test_repeated_eigenvalues_use_full_solver(kernel_name):
    x = np.stack([np.vstack([np.eye(64), -np.eye(64)])] * 2)
    model = xpca.fit(x, 4)
    assert model.plan.eigh != kernel_name
    assert_close(model.components @ model.components.mT, np.stack([np.eye(4)] * 2))


def test_element_that_needs_refinement_keeps_all_eigenvectors(kernel_name, rng):
    x = (make_batch(rng, 2, 100, 64) / 300 + rng.standard_normal((2, 100, 1))).astype("float32")
    model = xpca.fit(x, 4, scale="center")
    assert model.plan.eigh != kernel_name
    expected, _ = compute_reference(x.astype(float), 4)
    np.testing.assert_allclose(model.eigenvalues[:, :4], expected[:, :4], rtol=1e-3)


@pytest.mark.parametrize("sign", ["sum", "continuous"])
def test_rolling_matches_full_solver(kernel_name, rng, sign):
    x = make_batch(rng, 130, 64)
    model = xpca.rolling(x, 100, 10, n_components=3, sign=sign)
    expected = xpca.rolling(x, 100, 10, n_components=12, sign=sign, solver="library")
    assert model.plan.eigh == kernel_name
    assert_close(model.eigenvalues, expected.eigenvalues)
    assert_close(model.components, expected.components[:, :3])
    assert_close(model[2].select(12).components, expected[2].components)


@pytest.mark.parametrize("k", [1, 17])
def test_block_diagonal_matrix(kernel_name, rng, k):
    """Its tridiagonal form splits, and some of its columns need no reflector."""
    blocks = [make_batch(rng, 60, size) * (index + 1) for index, size in enumerate([1, 30, 2, 57])]
    matrix = scipy.linalg.block_diag(*(block.T @ block for block in blocks))
    expected_values, expected_vectors = np.linalg.eigh(matrix)
    kernel = dispatch.select_leading_solver(matrix, k)
    values, vectors = kernel.run(np.stack([matrix, 0 * matrix]), k, np.zeros(2))
    assert kernel.name == kernel_name
    assert_close(values, np.stack([expected_values[::-1], np.zeros(90)]))
    assert_close(abs(vectors[0] @ expected_vectors[:, : -k - 1 : -1]), np.eye(k))
    assert not vectors[1].any()


@pytest.mark.parametrize("n_components", [20, 0.9, "all"])
def test_single_model_selects_more_components_after_save(kernel_name, rng, tmp_path, n_components):
    x = make_batch(rng, 200, 70)
    model = xpca.fit(x, 4, scale="center")
    model.save(tmp_path / "model.npz")
    components = xpca.load(tmp_path / "model.npz").select(n_components).components
    assert (model.plan.route, model.plan.eigh) == ("covariance", kernel_name)
    assert len(components) > 4
    assert_close(components, compute_reference(x, len(components))[1])


def test_analysis_keeps_every_eigenvector(kernel_name, rng):
    x = make_batch(rng, 200, 50)
    analysis, expected = xpca.analyze(x, 2), xpca.analyze(x, 2, solver="library")
    assert analysis.model.plan.eigh == kernel_name
    assert get_state(analysis.model).spectrum.vectors.shape == (50, 50)
    assert analysis.cautions == expected.cautions


def test_em_keeps_every_eigenvector(kernel_name, rng):
    """The rule can select more components than the rank that was fitted."""
    x = rng.standard_normal((27, 60))
    x[rng.random(x.shape) < 0.05] = np.nan
    model = xpca.fit(x, 0.9, missing="em")
    assert model.plan.eigh != kernel_name
    assert len(model.components) == model.n_components > 9


def test_estimator_omits_eigenvectors_of_small_matrix(rng, monkeypatch):
    estimators = pytest.importorskip("xpca.sklearn")
    x = make_batch(rng, 200, 50)
    assert "tridiagonal" not in xpca.fit(x, 3).plan.eigh  # importing SciPy would take longer
    monkeypatch.setattr("xpca._core.eigen.solve_eigenproblem", None)
    estimator = estimators.PCA(3).fit(x)
    values, components = compute_reference(x, 3)
    assert_close(abs(estimator.components_), abs(components))
    assert estimator.noise_variance_ == pytest.approx(values[3:].mean())
