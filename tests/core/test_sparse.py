import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import xpca
from tests.libraries import assert_close, make_dask_array
from tests.references import TOLERANCE, compute_reference
from xpca._backends import dispatch
from xpca._backends.contract import ShiftScale
from xpca._backends.portable.sparse import slice_rows

METHODS = ["covariance", "gram", "svd", "iterative"]


def make_sparse_values(rng, n=300, m=40):
    factors = rng.standard_normal((n, 3)) * [4, 2, 1] @ rng.standard_normal((3, m))
    return np.where(factors + rng.standard_normal((n, m)) > 1, factors + 3, 0)


def assert_matches_reference(model, x, tolerance=1e-7):
    expected, k = compute_reference(x), model.n_components
    assert_close(model.eigenvalues[:k], expected.eigenvalues[:k], tolerance)
    assert_close(model.contribution_rate[:k], expected.rates[:k], tolerance)
    assert_close(model.components, expected.components[:k], 10 * tolerance)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(300, 40), (50, 130)])
def test_method_matches_reference_with_dense_offset_column(kernels, rng, method, dtype, shape):
    x = make_sparse_values(rng, *shape)
    x[:, 7] += 1e9 if dtype == "float64" else 1e4
    x, tolerance = x.astype(dtype), max(TOLERANCE[dtype], 1e-7)
    model = xpca.fit(sparse := sp.csr_array(x), 3, method=method)
    assert_matches_reference(model, x, tolerance)
    assert_close(
        model.transform(sparse), compute_reference(x).scores[:, :3], 10 * tolerance, like=x
    )
    assert np.array_equal(sparse.toarray(), x)


@pytest.mark.parametrize(
    "sparse_type", [sp.csr_matrix, sp.csc_array, sp.coo_array, sp.lil_matrix, sp.bsr_array]
)
@pytest.mark.parametrize("dtype", ["bool", "uint8"])
def test_sparse_format_matches_reference(rng, sparse_type, dtype):
    x = make_sparse_values(rng).clip(0).astype(dtype)
    assert_matches_reference(model := xpca.fit(sparse_type(x), 2), x)
    assert_close(model.composite(sparse_type(x)), compute_reference(x).composite(2))
    assert_close(xpca.covariance(sparse_type(x), columns=[5, 2]), np.cov(x[:, [5, 2]].T))


def test_duplicate_entries_are_summed(rng):
    canonical = sp.csr_array(x := make_sparse_values(rng))
    parts = np.repeat(canonical.data / 2, 2), np.repeat(canonical.indices, 2), canonical.indptr * 2
    assert_matches_reference(xpca.fit(duplicated := sp.csr_array(parts, x.shape), 2), x)
    assert duplicated.nnz == 2 * canonical.nnz


def test_implicit_zeros_count_toward_range(kernels, rng):
    x = np.abs(make_sparse_values(rng))
    x[:, 0], x[:, 1], x[:, 2], x[:, 3] = 0, 5, -x[:, 2], x[:, 3] + 1
    with pytest.warns(xpca.ConstantColumnWarning):
        model = xpca.fit(sp.csr_array(x), 2, scale="minmax")
    assert_close(model.scale[2:], np.ptp(x[:, 2:], axis=0))
    assert not model.components[:, :2].any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_weights_and_missing_values_match_reference(kernels, rng, method, missing):
    x, counts = make_sparse_values(rng), rng.integers(0, 3, 300)
    x[rng.random(x.shape) < 0.003] = np.nan
    options = {"sample_weight": counts, "missing": missing, "method": method}
    model, rows = xpca.fit(sp.csr_array(x), 2, **options), np.repeat(x, counts, axis=0)
    if missing == "drop":
        assert_matches_reference(model, rows[~np.isnan(rows).any(axis=1)])
    else:
        assert_matches_reference(model, np.where(np.isnan(rows), np.nanmean(rows, axis=0), rows))
    np.testing.assert_allclose(model.transform(sp.csr_array(x)), model.transform(x), atol=1e-9)


def test_pairwise_correlation_matches_pandas(rng):
    x = make_sparse_values(rng)
    x[rng.random(x.shape) < 0.01] = np.nan
    expected = pd.DataFrame(x).corr()
    assert_close(xpca.correlation(sp.csr_array(x), missing="pairwise"), expected)


@pytest.mark.parametrize("method", ["covariance", "svd", "iterative"])
def test_sparse_chunks_match_reference(rng, method):
    x = make_sparse_values(rng)
    chunks = [sp.csr_array(part) for part in np.split(x, [1, 1, 120])]
    assert_matches_reference(xpca.fit(chunks, 2, method=method), x)
    dask_array = make_dask_array(x, chunks=(100, 40)).map_blocks(sp.csr_matrix)
    assert_matches_reference(model := xpca.fit(dask_array, 2, method=method), x)
    assert_close(model.transform(dask_array).compute(), compute_reference(x).scores[:, :2], 1e-6)


def test_lanczos_finds_multiplicity_above_block_size():
    sizes = np.r_[[60] * 21, 3 + np.arange(300) % 30]
    x = sp.eye_array(321, format="csr")[np.repeat(np.arange(321), sizes)]
    expected = np.linalg.eigvalsh(np.cov(x.toarray().T))[::-1]
    assert_close(xpca.fit(x, 22, scale="center", method="iterative").eigenvalues, expected[:22])


def test_nonfinite_entry_is_located(kernels, rng):
    x = make_sparse_values(rng)
    model, x[17, 4] = xpca.fit(x, 2), np.nan
    for call in xpca.fit, model.transform:
        with pytest.raises(ValueError, match=r"Column 4 .* row 17"):
            call(sp.csc_array(x))


def test_sparse_matrix_is_not_densified(rng):
    x = sp.random_array((40_000, 30_000), density=1e-4, format="csr", rng=rng)
    x.data *= 1 / (1.0 + x.indices)
    tracemalloc.start()
    try:
        with pytest.warns(xpca.ConstantColumnWarning):
            scores = xpca.fit(x, 3, scale="center").transform(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert scores.shape == (40_000, 3)
    assert peak < 2**27
    with pytest.raises(TypeError, match="toarray"):
        xpca.standardize(x)


def test_sparse_dataframe_error_suggests_conversion():
    with pytest.raises(TypeError, match="to_coo"):
        xpca.fit(pd.get_dummies(list("abcab"), sparse=True))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("k", [3, 4, 16, 33, 70])
@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_kernels_match_dense_products_at_every_width(kernels, rng, dtype, k, index_dtype):
    x = sp.random_array((200, 90), density=0.03, format="csr", rng=rng, dtype=dtype)
    x.indices, x.indptr = x.indices.astype(index_dtype), x.indptr.astype(index_dtype)
    assert not np.diff(x.indptr).all()  # some rows are empty
    dense = x.toarray().astype(float)
    weights, bias = rng.random((90, k), dtype), rng.random(k, dtype)
    project = dispatch.select_kernel(dispatch.SPARSE_PROJECT, x, "auto")
    scores = project.run(x, ShiftScale(np.zeros(90, dtype)), weights, bias)
    assert_close(scores, dense @ weights + bias, TOLERANCE[dtype], like=weights)
    apply_covariance = dispatch.select_kernel(dispatch.SPARSE_APPLY_COVARIANCE, x, "auto")
    for vectors in weights.T, weights.T.astype(float):
        products = apply_covariance.run(x, vectors)
        assert_close(products, weights.T @ dense.T @ dense, TOLERANCE[dtype])


def test_float32_products_do_not_lose_precision_with_the_row_count(rng):
    pytest.importorskip("numba")
    x = sp.csr_array(np.full((400_000, 2), 0.1, "float32"))  # every rounding error has one sign
    kernel = dispatch.select_kernel(dispatch.SPARSE_APPLY_COVARIANCE, x, "auto")
    products = kernel.run(x, np.ones((1, 2), "float32"))
    np.testing.assert_allclose(products, 400_000 * 2 * float(x.data[0]) ** 2, rtol=5e-5)


def test_float32_chunk_of_a_float64_stream_is_multiplied_in_float64(kernels, rng):
    first = sp.random_array((300, 60), density=0.2, format="csr", rng=rng)
    second = sp.random_array((300, 60), density=0.2, format="csr", rng=rng, dtype="float32")
    model = xpca.fit([first, second], 3, scale="center", method="iterative")
    expected = np.linalg.eigvalsh(np.cov(sp.vstack([first, second]).toarray().T))[:-4:-1]
    np.testing.assert_allclose(model.eigenvalues, expected, rtol=1e-12)


def test_row_slices_share_the_stored_entries(rng):
    x = sp.random_array((50, 9), density=0.3, format="csr", rng=rng)
    block = slice_rows(x, slice(7, 19))
    assert np.shares_memory(block.data, x.data)
    np.testing.assert_array_equal(block.toarray(), x.toarray()[7:19])
