import numpy as np
import pytest

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import compute_exact_eigenvalues, make_correlated_data
from xpca._backends import jacobi_formulas


def make_symmetric_matrices(rng, *shape):
    values = rng.standard_normal((*shape, shape[-1]))
    return values + values.mT


@pytest.mark.parametrize("solver", ["auto", "jacobi", "library"])
def test_eigh_matches_numpy_and_reads_only_lower_triangle(lib, rng, solver):
    matrices = make_symmetric_matrices(rng, 2, 3, 5)
    x = lib.asarray(np.where(np.tri(5, dtype=bool), matrices, np.nan))
    result, expected = xpca.eigh(x, solver=solver), np.linalg.eigh(matrices)
    assert_close(result.eigenvalues, expected.eigenvalues, like=x)
    assert_close(np.abs(to_numpy(result.eigenvectors)), np.abs(expected.eigenvectors))


def test_eigh_accepts_lists_integers_and_empty_batches():
    assert_close(xpca.eigh([[2, 1], [1, 2]]).eigenvalues, [1, 3])
    assert [part.shape for part in xpca.eigh(np.empty((0, 3, 3)))] == [(0, 3), (0, 3, 3)]


@pytest.mark.parametrize(("shape", "dtype"), [((300,), "f4"), ((50,), "f8"), ((40, 70), "f4")])
def test_library_kernels_reconstruct_matrix(rng, shape, dtype):
    matrices = make_symmetric_matrices(rng, *shape).astype(dtype)
    values, vectors = xpca.eigh(np.tril(matrices), solver="library")
    assert values.dtype == vectors.dtype == matrices.dtype
    assert_close((vectors * values[..., None, :]) @ vectors.mT, matrices, 100 * np.finfo(dtype).eps)


def test_auto_solver_resolves_small_eigenvalues_of_graded_matrix(lib, rng):
    scales = rng.permutation(np.logspace(-10, 10, 8))
    matrices = np.cov(rng.standard_normal((8, 50))) * np.outer(scales, scales)
    np.testing.assert_allclose(
        to_numpy(xpca.eigh(lib.asarray(matrices)).eigenvalues),
        compute_exact_eigenvalues(matrices),
        rtol=1e-13,
    )


@pytest.mark.parametrize(
    ("m", "solver", "kernel"), [(3, "jacobi", "numba-stack"), (4, "ql", "numba-ql")]
)
def test_auto_solver_selects_optimized_kernel_for_large_batch(rng, m, solver, kernel):
    pytest.importorskip("numba")
    x = make_correlated_data(rng, 3000, 20, m)
    plan = xpca.fit(x).plan
    assert (plan.solver, plan.eigh) == (solver, kernel)
    assert xpca.fit(x, backend="portable").plan.eigh == "portable"
    assert xpca.fit(x, solver="library").plan.eigh == "lapack-threads"


def test_graded_matrix_in_large_batch_keeps_relative_accuracy(rng):
    x, scales = make_correlated_data(rng, 1000, 30, 6), rng.permutation(np.logspace(-10, 10, 6))
    x[700] *= scales
    expected = compute_exact_eigenvalues(np.cov(x[700].T))
    np.testing.assert_allclose(xpca.eigh(xpca.covariance(x)).eigenvalues[700], expected, rtol=1e-11)
    np.testing.assert_allclose(
        xpca.fit(x, scale="center").eigenvalues[700, ::-1], expected, rtol=1e-11
    )


def test_ql_nonconvergence_is_reported(rng, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setattr(jacobi_formulas, "MAX_SWEEPS", 1)
    with pytest.warns(xpca.InvalidMemberWarning, match="did not converge"):
        assert not xpca.fit(make_correlated_data(rng, 1000, 30, 6)).valid.any()


@pytest.mark.parametrize("solver", ["jacobi", "library"])
def test_nonfinite_matrices_are_reported(kernels, rng, solver):
    matrices = make_symmetric_matrices(rng, 100, 4)
    matrices[3, 2, 1], matrices[50, 0, 0] = np.nan, np.inf
    with pytest.warns(xpca.InvalidMemberWarning, match=r"2 of 100 .*\[3\].*row 2, column 1"):
        values, vectors = xpca.eigh(matrices, solver=solver)
    assert np.isnan(values[[3, 50]]).all()
    assert np.isnan(vectors[[3, 50]]).all()
    assert_close(values[4:50], np.linalg.eigvalsh(matrices[4:50]))
    with pytest.raises(ValueError, match="row 2, column 1"):
        xpca.eigh(matrices[3], solver=solver)


def test_jacobi_nonconvergence_is_reported(kernels, rng, monkeypatch):
    monkeypatch.setattr(jacobi_formulas, "MAX_SWEEPS", 1)
    with pytest.raises(xpca.ConvergenceError):
        xpca.eigh(make_symmetric_matrices(rng, 50), solver="jacobi")
    with pytest.warns(xpca.InvalidMemberWarning, match="did not converge"):
        assert not xpca.fit(make_correlated_data(rng, 20, 30, 6), solver="jacobi").valid.any()


def test_eigh_rejects_nonsquare_and_complex_input():
    for shape in (3,), (3, 4):
        with pytest.raises(np.linalg.LinAlgError, match="square"):
            xpca.eigh(np.ones(shape))
    with pytest.raises(TypeError, match="real numbers"):
        xpca.eigh(np.eye(2, dtype=complex))
