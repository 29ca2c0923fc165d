"""The partial eigensolver on a formed covariance or Gram matrix."""

import numpy as np
import pytest

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference, make_data_with_spectrum
from xpca._core.methods import cost, partial
from xpca._core.methods.cost import ProblemShape, prefers_partial_solver

ORDER = 400
DECAYING = 1 / np.arange(1, 300) ** 2


@pytest.fixture
def attempts(monkeypatch):
    """Prefer a direct method with the partial solver, and record whether each attempt succeeds."""
    results = []

    def diagonalize_and_record(matrix, problem):
        results.append((result := partial.diagonalize_partially(matrix, problem)) is not None)
        return result

    def rank_methods(shape, n_components, methods):
        return ["covariance" if shape.n >= shape.m else "gram"]

    monkeypatch.setattr("xpca._fit.method_selection.rank_methods", rank_methods)
    monkeypatch.setattr("xpca._fit.method_selection.prefers_partial_solver", lambda *_: True)
    monkeypatch.setattr("xpca._fit.decompose.diagonalize_partially", diagonalize_and_record)
    return results


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [((600, ORDER), "float32", 1e-5), ((ORDER, 600), "float64", 1e-8)],
)
def test_leading_components_match_the_svd(attempts, lib, rng, shape, dtype, tolerance):
    if lib.name == "jax" and not lib.is_zero_copy:
        pytest.skip("JAX would compile every operation for every size of the basis")
    x = make_data_with_spectrum(rng, *shape, DECAYING).astype(dtype)
    model, expected = xpca.fit(lib.asarray(x), 3, scale="center"), compute_reference(x, divisor=1)
    assert (attempts, model.plan.route) == ([True], "iterative")
    assert_close(model.eigenvalues, expected.eigenvalues[:3], tolerance)
    assert_close(model.contribution_rate, expected.rates[:3], tolerance)
    assert_close(
        np.abs(to_numpy(model.components) @ expected.components[:3].T), np.eye(3), 10 * tolerance
    )


@pytest.mark.parametrize("n_components", [8, 0.95, "kaiser"])
def test_select_solves_again_from_the_saved_moments(attempts, rng, tmp_path, n_components):
    x = make_data_with_spectrum(rng, 600, ORDER, DECAYING)
    xpca.fit(x, 3, scale="center").save(tmp_path / "model.npz")
    actual = xpca.load(tmp_path / "model.npz").select(n_components)
    expected = xpca.fit(x, n_components, scale="center", method="covariance")
    assert attempts == [True]
    assert_close(actual.eigenvalues, expected.eigenvalues)
    assert_close(actual.transform(x), expected.transform(x), 1e-8)


@pytest.mark.parametrize(
    ("eigenvalues", "k"),
    [
        (np.linspace(1.01, 1, 399), 3),  # converges too slowly
        (np.r_[[1.0] * 20, DECAYING / 100], 18),  # more copies than a block can find
        (np.r_[8:0:-1, 1e-11 * DECAYING], 9),  # near the rounding error of the largest
    ],
    ids=["flat", "repeated", "tiny"],
)
def test_full_solver_takes_over(attempts, rng, monkeypatch, eigenvalues, k):
    monkeypatch.setattr(partial, "MAX_BASIS_FRACTION", 0.6)
    model = xpca.fit(make_data_with_spectrum(rng, 600, ORDER, eigenvalues), k, scale="center")
    assert attempts == [False]
    np.testing.assert_allclose(model.eigenvalues[:k], eigenvalues[:k], rtol=1e-6)


def test_all_eigenvalues_are_kept_where_the_iterative_method_cannot_run(attempts, rng):
    x = make_data_with_spectrum(rng, 600, ORDER, DECAYING)
    for data in iter([x]), xpca.moments(x), x[None]:
        assert xpca.fit(data, 3, scale="center").eigenvalues.shape[-1] == ORDER
    assert not attempts


@pytest.mark.parametrize(
    ("m", "k", "expected"), [(2000, 50, True), (2000, 600, False), (500, 5, False)]
)
def test_cost_model_prefers_it_for_few_components_of_a_large_matrix(m, k, expected):
    shape = ProblemShape(20_000, m, 32, allows_partial=True)
    assert prefers_partial_solver(shape, "covariance", k) is expected


@pytest.mark.parametrize(
    ("shape", "k", "expected"),
    [
        (ProblemShape(40_000, 2200, 32, density=0.09), 40, "iterative"),  # 20,000 pairs in a row
        (ProblemShape(40_000, 300, 32, density=0.02), 40, "covariance"),
        (ProblemShape(600, 260, 32), 1, "covariance"),  # too small a saving to omit eigenvalues
    ],
)
def test_cost_model_selects_the_expected_method(shape, k, expected):
    shape = shape._replace(allows_partial=True)
    assert cost.rank_methods(shape, k, ["covariance", "iterative"])[0] == expected
