import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close

pytest.importorskip("numba")
pytestmark = pytest.mark.filterwarnings("ignore::xpca.ConstantColumnWarning")  # columns 1 to 4


def make_matrix(rng, row_count, dtype, index_dtype, offset):
    """Return a CSR matrix (row_count, 500) with 100 entries per row, and a dense first column."""
    indices = np.arange(0, 500, 5) + rng.integers(0, 5, (row_count, 100))
    indices[:, 0] = 0
    data = rng.random(indices.shape) / (1 + indices) ** 0.5
    data[:, 0] += offset
    x = scipy.sparse.csr_array(
        (data.astype(dtype).ravel(), indices.ravel(), np.arange(row_count + 1) * 100)
    )
    x.indices, x.indptr = x.indices.astype(index_dtype), x.indptr.astype(index_dtype)
    return x


@pytest.mark.parametrize("method", ["covariance", "iterative"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-9)])
@pytest.mark.parametrize("offset", [5, 250, 1e5])
def test_mean_far_from_zero_keeps_precision(rng, method, dtype, tolerance, offset):
    x = make_matrix(rng, 1500, dtype, "int64", offset)
    expected = np.linalg.eigvalsh(np.cov(x.toarray().astype(float).T))[::-1][:3]
    actual = xpca.fit(x, 3, scale="center", method=method).eigenvalues[:3]
    assert_close(actual, expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "index_dtype", "method"),
    [("float32", "int32", "covariance"), ("float32", "int64", "iterative")],
)
def test_fit_allocates_under_a_quarter_of_the_matrix(rng, dtype, index_dtype, method):
    x = make_matrix(rng, 150_000, dtype, index_dtype, offset=5)
    xpca.fit(x[:3000], 3, scale="center", method=method)
    tracemalloc.start()
    xpca.fit(x, 3, scale="center", method=method)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 0.25 * (x.data.nbytes + x.indices.nbytes)
