"""Sparse matrices on the GPU, and sparse host matrices under ``device="cuda"``."""

import numpy as np
import pytest
import scipy.sparse

import xpca
from tests.cuda.variants import limit_buffer
from tests.libraries import assert_close, to_numpy
from tests.references import TOLERANCE, compute_reference

METHODS = "covariance", "gram", "svd", "iterative"


class Placement:
    """Puts a SciPy matrix on the GPU, or leaves it on the host and passes ``device="cuda"``."""

    def __init__(self, gpu, is_on_host):
        self.gpu, self.is_on_host = gpu, is_on_host
        self.options = {"device": "cuda"} if is_on_host else {}

    def convert(self, dense, index_dtype=np.int32):
        x = scipy.sparse.csr_array(dense)
        x.indices, x.indptr = x.indices.astype(index_dtype), x.indptr.astype(index_dtype)
        if self.is_on_host:
            return x
        if self.gpu.name == "simulated":
            from tests.cuda.simulator.arrays import CsrMatrix

            return CsrMatrix(x)
        return pytest.importorskip("cupyx.scipy.sparse").csr_matrix(scipy.sparse.csr_matrix(x))


@pytest.fixture(params=["device", "host"])
def placement(request, gpu, monkeypatch):
    limit_buffer(monkeypatch, 40_000)
    return Placement(gpu, request.param == "host")


def draw_counts(rng, n=300, m=40, dtype="float64"):
    """Return mostly zero counts with a few strong factors, and one dense column far from zero."""
    rates = np.exp(rng.standard_normal((n, 3)) * [1, 0.7, 0.4] @ rng.uniform(-1, 1, (3, m)) - 1.5)
    x = rng.poisson(rates).astype(dtype)
    x[:, 5] += 1e4
    x[0] += 1  # so that no column is constant
    return x


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", METHODS)
def test_fit_and_scores_match_dense_reference(placement, rng, method, dtype):
    dense = draw_counts(rng, dtype=dtype)
    x, expected = placement.convert(dense), compute_reference(dense)
    model = xpca.fit(x, 2, method=method, **placement.options)
    assert model.plan.accumulate.startswith("sparse-cuda")
    assert model.plan.device == "cuda:0"
    assert_close(model.eigenvalues[:2], expected.eigenvalues[:2], TOLERANCE[dtype] / 10)
    scores = model.transform(x, **placement.options)
    assert isinstance(scores, np.ndarray) == placement.is_on_host
    assert_close(scores, expected.scores[:, :2], max(TOLERANCE[dtype], 1e-6))


def test_large_offset_with_an_implicit_zero(placement, rng):
    dense = draw_counts(rng)
    dense[:, 5] += 1e12
    dense[:, 9] = 50 + rng.random(len(dense))
    dense[17, 9] = 0
    x, expected = placement.convert(dense, np.int64), compute_reference(dense - dense[0])
    model = xpca.fit(x, 2, method="iterative", **placement.options)
    assert_close(model.eigenvalues, expected.eigenvalues[:2])
    assert_close(model.transform(x, **placement.options), expected.scores[:, :2], 1e-6)


@pytest.mark.parametrize("method", ["covariance", "iterative"])
@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_weights_and_missing_values(placement, rng, method, missing):
    dense, weights = draw_counts(rng), rng.integers(0, 4, 300)
    weights[[0, 3, 4, 8]] = 1, 2, 1, 0
    dense[3, 2], dense[4, 5], dense[8, 1] = np.nan, np.nan, np.inf
    repeated = dense.repeat(weights, axis=0)
    if missing == "drop":
        repeated = repeated[~np.isnan(repeated).any(axis=1)]
    repeated = np.where(np.isnan(repeated), np.nanmean(repeated, axis=0), repeated)
    options = {"method": method, "missing": missing, **placement.options}
    model = xpca.fit(placement.convert(dense), 2, sample_weight=weights, **options)
    assert_close(model.eigenvalues[:2], compute_reference(repeated).eigenvalues[:2], 1e-9)
    scores = to_numpy(model.transform(placement.convert(dense[:5]), **placement.options))
    np.testing.assert_allclose(scores, model.transform(dense[:5]), atol=1e-9)
    assert np.isnan(scores[3]).all() == (missing == "drop")


def test_pairwise_correlations(placement, rng):
    dense = draw_counts(rng, m=8)
    dense[5:20, 2] = dense[15:30, 5] = np.nan
    expected = pytest.importorskip("pandas").DataFrame(dense).corr()
    actual = xpca.correlation(placement.convert(dense), missing="pairwise", **placement.options)
    assert_close(actual, expected, 1e-9)


def test_selected_columns(placement, rng):
    dense, columns = draw_counts(rng), [7, 0, 5, 30]
    x = placement.convert(dense)
    model = xpca.fit(x, 1, columns=columns, **placement.options)
    expected = compute_reference(dense[:, columns]).scores[:, :1]
    assert_close(model.transform(x, **placement.options), expected)


def test_nonfinite_entry_is_located(placement, rng):
    dense = draw_counts(rng)
    model = xpca.fit(placement.convert(dense), 1, **placement.options)
    dense[123, 4] = np.nan
    for function in xpca.fit, model.transform:
        with pytest.raises(ValueError, match=r"4.*row 123"):
            function(placement.convert(dense), **placement.options)


@pytest.mark.parametrize("method", ["covariance", "iterative"])
def test_results_repeat_exactly(placement, rng, method):
    x = placement.convert(draw_counts(rng, dtype="float32") * np.float32(0.1))
    models = [xpca.fit(x, 2, method=method, **placement.options) for _ in range(2)]
    first, second = (to_numpy(model.transform(x, **placement.options)) for model in models)
    assert np.array_equal(first, second)


def test_sparse_chunks_stream_through_the_gpu(gpu, rng):
    dense = draw_counts(rng)
    chunks = [scipy.sparse.csr_array(part) for part in np.split(dense, [100, 101])]
    model = xpca.fit(chunks, 2, device="cuda")
    assert model.plan.device == "cuda:0"
    scores = np.concatenate(model.transform(chunks, device="cuda"))
    assert_close(scores, compute_reference(dense).scores[:, :2], 1e-6)


def test_entry_offsets_past_two_to_the_31(simulator, rng):
    from tests.cuda.simulator.arrays import Array
    from xpca._backends.contract import ShiftScale, Weights
    from xpca._backends.cuda import sparse

    dense = draw_counts(rng, 20, dtype="float32")
    x, start = simulator.make_csr(scipy.sparse.csr_array(dense)), 2**31 + 5
    for name in "data", "indices":  # only the pages that are written use memory
        values = np.zeros(start + x.nnz, getattr(x, name).dtype)
        values[start:] = getattr(x, name).get()
        setattr(x, name, Array(values))
    x.indptr = simulator.asarray(x.indptr.get().astype(np.int64) + start)
    no_shift, identity = ShiftScale(np.zeros(40, np.float32)), np.eye(40, dtype=np.float32)
    assert_close(sparse.densify(x, slice(None), slice(None)), dense, 0)
    assert_close(sparse.project(x, no_shift, identity, no_shift.shift, None), dense, 0)
    assert_close(sparse.compute_column_sums(x, no_shift, Weights()).sums.sum, dense.sum(axis=0))
