"""Escalation to the SVD, precision warnings, and the limits of the iterative method."""

import numpy as np
import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference, make_data_with_spectrum
from xpca._fit import refinement

SPECTRUM = [1, 1e-2, 1e-17, 1e-19]


@pytest.fixture
def nearly_singular(rng):
    return make_data_with_spectrum(rng, 200, 4, SPECTRUM)


@pytest.mark.parametrize("method", ["covariance", "gram", "iterative"])
def test_explicit_method_warns_only_if_a_selected_component_is_unresolved(nearly_singular, method):
    with pytest.warns(xpca.PrecisionWarning, match=f"{method} method"):
        xpca.fit(nearly_singular, "all", scale="center", method=method)
    model = xpca.fit(nearly_singular, 2, scale="center", method=method)
    assert_close(model.eigenvalues[:2], SPECTRUM[:2])


def test_pairwise_escalates_if_no_value_is_missing(nearly_singular):
    model = xpca.fit(nearly_singular, "all", scale="center", missing="pairwise")
    np.testing.assert_allclose(model.eigenvalues, SPECTRUM, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::xpca.IndefiniteMatrixWarning")
def test_pairwise_warns_if_values_are_missing(nearly_singular):
    x = np.vstack([nearly_singular, [[np.nan] * 3 + [0]]])
    with pytest.warns(xpca.PrecisionWarning):
        xpca.fit(x, "all", scale="center", missing="pairwise")


@pytest.mark.parametrize(
    ("n_components", "message"), [("all", "16,999 components"), (0.85, "at least 14,4")]
)
def test_nearly_full_decomposition_of_a_huge_matrix_is_rejected(n_components, message):
    with pytest.raises(ValueError, match=message):
        xpca.fit(scipy.sparse.eye_array(17_000, format="csr"), n_components)


@pytest.fixture
def svd_batch_sizes(monkeypatch):
    """The number of batch elements in each call of the SVD by the refinement."""
    sizes, decompose_svd = [], refinement.decompose_svd

    def record_call(problem, wide):
        sizes.append(problem.scaling.gain.shape[0])
        return decompose_svd(problem, wide)

    monkeypatch.setattr(refinement, "decompose_svd", record_call)
    return sizes


def make_batch(rng, special_spectra, row_count=30, column_count=3):
    """Return 12 matrices and their eigenvalues. `special_spectra` replaces some, by index."""
    spectra = np.array([special_spectra.get(index, [3, 2, 1]) for index in range(12)])
    batch = [make_data_with_spectrum(rng, row_count, column_count, values) for values in spectra]
    return np.array(batch), spectra


def test_only_elements_with_uncertain_eigenvectors_get_the_svd(lib, rng, svd_batch_sizes):
    data, spectra = make_batch(rng, {2: [2, 1, 1e-18], 7: [1, 1e-16, 1e-19], 11: [2, 1, 1e-13]})
    x = lib.asarray(data.reshape(3, 4, 30, 3))
    model = xpca.fit(x, 3, scale="center")
    assert svd_batch_sizes == [1]
    np.testing.assert_allclose(to_numpy(model.eigenvalues).reshape(12, 3), spectra, rtol=1e-4)
    expected = [compute_reference(element, divisor=1).components for element in data]
    assert_close(model.components, np.reshape(expected, (3, 4, 3, 3)), 1e-5, like=x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exactly_planar_elements_need_no_svd(kernels, rng, svd_batch_sizes, dtype):
    points = make_batch(rng, {})[0].astype(dtype)
    points[::3] = make_data_with_spectrum(rng, 30, 3, [1.5, 1])
    model, eps = xpca.fit(points, 3, scale="center"), np.finfo(dtype).eps
    assert not svd_batch_sizes
    assert model.eigenvalues[::3, -1].max() < (10 * eps) ** 2
    assert np.abs(points[0] @ model.components[0, -1]).max() < 100 * eps


def test_refinement_applies_weights_selection_and_flips(rng):
    data, _ = make_batch(rng, {5: [2, 1, 1e-18]})
    weights = rng.integers(1, 4, (12, 30))
    x = np.concatenate([data, np.full((12, 30, 1), np.nan)], axis=-1)
    model = xpca.fit(x, 3, columns=[2, 0, 1], flip=[0], sample_weight=weights)
    expected = compute_reference(np.repeat(data[5][:, [2, 0, 1]] * [1, -1, 1], weights[5], axis=0))
    np.testing.assert_allclose(model.eigenvalues[5], expected.eigenvalues, rtol=1e-4)
    assert_close(model.components[5], expected.components, 1e-8)


@pytest.mark.parametrize("column_count", [8, 400])
def test_wide_elements_are_refined(rng, column_count):
    data, spectra = make_batch(rng, {4: [1, 1e-16, 1e-19]}, 4, column_count)
    model = xpca.fit(data, 3, scale="center")
    np.testing.assert_allclose(model.eigenvalues, spectra, rtol=1e-4)
    assert_close(model.components[4], compute_reference(data[4], divisor=1).components, 1e-4)


def test_uncentered_elements_are_refined(rng):
    data = rng.standard_normal((12, 30, 3)) + 1
    data[3, :, 2] = data[3, :, 0] + 1e-8 * rng.standard_normal(30)
    data[5, :, 1:] = data[5, :, :1] + 1e-8 * rng.standard_normal((30, 2))
    expected = np.linalg.svdvals(data) ** 2 / 29
    np.testing.assert_allclose(xpca.fit(data, 3, scale="none").eigenvalues, expected, rtol=1e-5)
