import numpy as np
import pytest

from tests.libraries import to_numpy
from tests.references import compute_exact_eigenvalues
from xpca._backends import dispatch

JACOBI_NAMES = ["numba-stack", "numba-rows", "portable"]


@pytest.fixture(params=[*JACOBI_NAMES, "numba-ql"])
def solve(request):
    if request.param != "portable":
        pytest.importorskip("numba")
    kernels = *dispatch.JACOBI, *dispatch.QL
    return next(kernel.run for kernel in kernels if kernel.name == request.param)


def make_edge_case_matrices(rng, count, m, dtype):
    factor = rng.standard_normal((count, m, m))
    a, finfo = factor + factor.mT, np.finfo(dtype)
    a[0], a[1], a[2] = 0, 1, np.diag(rng.integers(0, 3, m))
    a[3] = factor[3, :, :2] @ factor[3, :, :2].T
    a[4] -= np.diag(a[4].diagonal())
    a[5] *= float(finfo.max) / 20 / m
    a[6] *= float(finfo.smallest_normal) / float(finfo.eps)
    return a.astype(dtype)


def assert_solved(a, result):
    values, vectors = to_numpy(result.values), to_numpy(result.vectors)
    assert to_numpy(result.converged).all()
    assert values.dtype == vectors.dtype == a.dtype
    m = a.shape[-1]
    bound, max_entry = 10 * m * np.finfo(a.dtype).eps, np.abs(a).max(axis=(1, 2)).astype(float)
    max_entry[max_entry == 0] = 1
    a, values, vectors = (
        a / max_entry[:, None, None],
        values / max_entry[:, None],
        vectors.astype(float),
    )
    residual = np.linalg.norm(a @ vectors - vectors * values[:, None], 2, axis=(1, 2))
    assert (residual <= bound * np.linalg.norm(a, 2, axis=(1, 2))).all()
    assert np.abs(vectors.mT @ vectors - np.eye(m)).max() <= bound
    assert (np.diff(values) >= 0).all()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("count", "m"), [(9, 1), (301, 2), (1003, 3), (77, 4), (35, 7), (17, 16), (9, 33), (7, 64)]
)
def test_residual_and_orthogonality_are_at_rounding_level(solve, rng, dtype, count, m):
    a = make_edge_case_matrices(rng, count, m, dtype)
    assert_solved(a, solve(np.tril(a)))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_portable_jacobi_runs_on_every_namespace(lib, rng, dtype):
    a = make_edge_case_matrices(rng, 9, 5, dtype)
    assert_solved(a, dispatch.JACOBI[-1].run(lib.asarray(a)))


@pytest.mark.parametrize("solve", JACOBI_NAMES, indirect=True)
@pytest.mark.parametrize(("dtype", "decades"), [("float64", 30), ("float32", 6)])
def test_jacobi_has_high_relative_accuracy(solve, rng, dtype, decades):
    scales = rng.permutation(np.logspace(-decades, decades, 9))
    a = np.tril(np.cov(rng.standard_normal((9, 60))) * np.outer(scales, scales)).astype(dtype)
    expected = compute_exact_eigenvalues(a + np.tril(a, -1).T)
    np.testing.assert_allclose(solve(a).values, expected, rtol=50 * np.finfo(dtype).eps)


def test_every_memory_layout_is_solved(solve, rng):
    a = make_edge_case_matrices(rng, 40, 5, "float64")
    for view in np.asfortranarray(a), a[::-2], a.mT, np.broadcast_to(a[9], (11, 5, 5)):
        assert_solved(view, solve(view))


def make_matrices_with_eigenvalues(rng, values):
    bases = np.linalg.qr(rng.standard_normal((*values.shape, values.shape[-1])))[0]
    a = (bases * values[:, None]) @ bases.mT
    return (a + a.mT) / 2


@pytest.mark.parametrize("solve", ["numba-ql"], indirect=True)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("m", [4, 7, 21, 128])
def test_ql_solves_clustered_badly_scaled_and_reducible_matrices(solve, rng, dtype, m):
    shape, eps, index = (4 + 400 // m, m), np.finfo(dtype).eps, np.arange(m)
    is_adjacent = np.abs(index - index[:, None]) == 1
    dense = make_matrices_with_eigenvalues(rng, rng.standard_normal(shape))
    scales, blocks = 10 ** rng.uniform(-15, 0, shape), rng.integers(0, 3, shape)
    for a in (
        make_matrices_with_eigenvalues(rng, rng.integers(-1, 2, shape)),
        make_matrices_with_eigenvalues(rng, 1 + eps * rng.integers(0, 20, shape)),
        make_matrices_with_eigenvalues(rng, scales),
        dense * scales[:, None] * scales[..., None],
        dense * (blocks[:, None] == blocks[..., None]),
        np.ones((m, m)) + eps * dense,
        np.array([is_adjacent, is_adjacent + np.diag(np.abs(index - m // 2)), np.eye(m)[::-1]]),
    ):
        a = np.tril(a).astype(dtype)
        assert_solved(a + np.tril(a, -1).mT, solve(a))


@pytest.mark.parametrize("solve", ["numba-stack", "numba-ql"], indirect=True)
def test_result_is_independent_of_other_batch_elements(solve, rng):
    a, order = make_edge_case_matrices(rng, 70, 6, "float64"), rng.permutation(70)
    a[20, 3, 1] = np.nan
    for expected, actual in zip(solve(a), solve(a[order]), strict=True):
        np.testing.assert_array_equal(actual, expected[order])
