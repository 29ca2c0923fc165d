"""For every variant of every kernel, a small case that runs it and compares it with NumPy."""

from functools import partial

import ml_dtypes
import numpy as np
import scipy.sparse

from tests.libraries import assert_close, to_numpy
from xpca._backends import dispatch
from xpca._backends.card import Card
from xpca._backends.contract import ShiftScale, Standardizer, Weights
from xpca._lib.array import map_arrays

DTYPES = {"float32": np.float32, "float64": np.float64}
HALF_DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def get_kernel(kernels, name="cuda"):
    return next(kernel.run for kernel in kernels if kernel.name == name)


def limit_buffer(monkeypatch, byte_count):
    """Make the kernels split even a small input into several blocks."""
    monkeypatch.setattr(Card, "buffer_bytes", byte_count)


def get_result_dtype(x):
    is_short_float = x.dtype.kind in "fV" and x.itemsize <= 4
    return np.float32 if is_short_float else np.float64


def make_shift_scale(rng, x):
    shape, dtype = (*x.shape[:-2], x.shape[-1]), get_result_dtype(x)
    shift, unit = rng.standard_normal(shape), 2.0 ** rng.integers(-2, 3, shape)
    return ShiftScale(shift.astype(dtype), unit.astype(dtype))


def apply_in_float64(shift_scale, x):
    unit = 1 if shift_scale.unit is None else shift_scale.unit[..., None, :]
    return (x.astype(np.float64) - shift_scale.shift[..., None, :]) / unit


def check_sums(asarray, x, shift_scale=None, view=lambda x: x, kernel="cuda"):
    accumulate = get_kernel(dispatch.ACCUMULATE, kernel)
    sums = map_arrays(accumulate(view(asarray(x)), map_arrays(shift_scale, asarray)), to_numpy)
    x = view(x)
    z = apply_in_float64(shift_scale or sums.shift_scale, x)
    tolerance = 100 * np.finfo(get_result_dtype(x)).eps
    assert_close(sums.cross_products, z.mT @ z, tolerance)
    assert (np.abs(sums.sum - z.sum(axis=-2)) <= tolerance * np.abs(z).sum(axis=-2)).all()
    assert np.array_equal(sums.minimum, x.astype(np.float64).min(axis=-2))
    assert np.array_equal(sums.maximum, x.astype(np.float64).max(axis=-2))
    if shift_scale is None:
        assert (np.abs(z.mean(axis=-2)) <= 2 * z.std(axis=-2)).all()


def check_scores(asarray, rng, x, k, view=lambda x: x):
    *batch_shape, _, m = view(x).shape
    dtype, shift_scale = get_result_dtype(x), make_shift_scale(rng, view(x))
    weights = rng.random((*batch_shape, m, k), dtype)
    bias = 20 + rng.random((*batch_shape, k), dtype)
    actual = get_kernel(dispatch.PROJECT)(
        view(asarray(x)), map_arrays(shift_scale, asarray), asarray(weights), asarray(bias)
    )
    expected = apply_in_float64(shift_scale, view(x)) @ weights + bias[..., None, :]
    assert_close(actual.values, expected, 100 * np.finfo(dtype).eps)


def run_moments(shape, dtype, asarray, rng, kernel="cuda"):
    x = 50 + rng.standard_normal(shape)
    if kernel != "cuda":
        x[..., -1, 0] += 200  # an outlier after the sampled rows forces the exact pass
    x = x.astype(dtype)
    check_sums(asarray, x, kernel=kernel)
    transposed, shift_scale = np.ascontiguousarray(x.mT), make_shift_scale(rng, x)
    check_sums(asarray, transposed, shift_scale, lambda x: x.mT[..., ::-1, ::-1], kernel)


def run_projection(m, k, dtype, asarray, rng):
    check_scores(asarray, rng, rng.standard_normal((2, 131, m), dtype), k)
    check_scores(asarray, rng, rng.standard_normal((m, 70), dtype), k, lambda x: x.mT[::-1])


def run_weighted(m, dtype, asarray, rng, kernel="cuda"):
    """Column sums, products and standardized values, with weights and NaN, in two layouts."""
    x = 50 + rng.standard_normal((2, 1100, m))
    x[rng.random(x.shape) < 0.05] = np.nan
    row_weights = rng.integers(0, 4, x.shape[1]) / 4
    x[:, row_weights == 0, 0] = np.inf
    x = x.astype(dtype)
    shift_scale, result_dtype = make_shift_scale(rng, x), get_result_dtype(x)
    values, w = x.astype(np.float64), row_weights[:, None]
    is_used, tolerance = ~np.isnan(values) & (w > 0), 100 * np.finfo(result_dtype).eps
    z = np.where(is_used, apply_in_float64(shift_scale, x), 0)
    offset, gain = rng.random((2, 2, m), result_dtype)
    standardizer = map_arrays(Standardizer(shift_scale, offset, gain), asarray)
    weights = Weights(asarray(4 * row_weights), 1 / 4, "omit")
    for rows in asarray(x), asarray(x.mT).mT:
        accumulate = get_kernel(dispatch.ACCUMULATE_WEIGHTED, kernel)
        actual = map_arrays(accumulate(rows, standardizer.shift_scale, weights), to_numpy)
        assert_close(actual.sums.cross_products, z.mT @ (w * z), tolerance)
        assert_close(actual.sums.sum, (w * z).sum(axis=1), tolerance)
        assert np.array_equal(actual.column_weight, (w * is_used).sum(axis=1))
        assert np.array_equal(actual.sums.minimum, np.where(is_used, values, np.inf).min(axis=1))
        assert np.array_equal(actual.sums.maximum, np.where(is_used, values, -np.inf).max(axis=1))
    if kernel == "cuda":
        sums = get_kernel(dispatch.COLUMN_SUMS)(rows, standardizer.shift_scale, weights).sums
        assert_close(sums.cross_products, (w * z * z).sum(axis=1), tolerance)
        standardized = get_kernel(dispatch.STANDARDIZE)(rows, standardizer, asarray(row_weights))
        expected = np.where(is_used, (z - offset[:, None]) * gain[:, None], 0) * w
        assert_close(standardized, expected, tolerance)


def run_jacobi(batch_size, m, dtype, asarray, rng):
    half, limits = rng.standard_normal((max(batch_size, 8), m, m)), np.finfo(dtype)
    a = half + half.mT
    a[0], a[1], a[2] = 0, 1, np.diag(rng.integers(0, 3, m))
    a[3] = half[3, :, :2] @ half[3, :, :2].T
    a[4] -= np.diag(a[4].diagonal())
    a[5] *= float(limits.max) / 20 / m
    a[6] *= float(limits.smallest_normal) / float(limits.eps)
    a = a[-batch_size:].astype(dtype)
    lower = asarray(np.where(np.tri(m, dtype=bool), a, np.nan))
    result = map_arrays(get_kernel(dispatch.JACOBI)(lower), to_numpy)
    assert result.converged.all()
    assert result.values.dtype == result.vectors.dtype == dtype
    magnitude = np.abs(a).max(axis=(1, 2)).astype(float)
    magnitude[magnitude == 0] = 1
    a, values = a / magnitude[:, None, None], result.values / magnitude[:, None]
    vectors, bound = result.vectors.astype(float), 10 * m * limits.eps
    residual = np.linalg.norm(a @ vectors - vectors * values[:, None], 2, axis=(1, 2))
    assert (residual <= bound * np.linalg.norm(a, 2, axis=(1, 2))).all()
    assert np.abs(vectors.mT @ vectors - np.eye(m)).max() <= bound
    assert (np.diff(values) >= 0).all()


def run_sparse(index_dtype, dtype, asarray, rng):
    """Every sparse operation, with weights, NaN, an empty row and shifted columns."""
    from xpca._backends.cuda import sparse

    n, m, tolerance = 150, 45, 100 * np.finfo(dtype).eps
    dense = (rng.standard_normal((n, m)) * (rng.random((n, m)) < 0.8)).astype(dtype)
    dense[7], dense[9, 3] = 0, np.nan
    x = scipy.sparse.csr_array(dense)
    x.indices, x.indptr = x.indices.astype(index_dtype), x.indptr.astype(index_dtype)
    np.testing.assert_array_equal(to_numpy(sparse.densify(x, slice(None), slice(None))), dense)
    assert np.flatnonzero(to_numpy(sparse.find_nan_rows(x))).tolist() == [9]

    shift_scale, row_weights = make_shift_scale(rng, dense), rng.integers(0, 4, n) / 4
    shift_scale.shift[1:-1:2] = 0
    z, w = apply_in_float64(shift_scale, dense), row_weights[:, None]
    is_stored = (dense != 0) & (w > 0)
    is_used = is_stored & ~np.isnan(dense)
    sums = sparse.compute_column_sums(x, shift_scale, Weights(row_weights, nan_policy="omit"))
    assert_close(sums.sums.sum, np.sum(w * z, axis=0, where=is_used), tolerance)
    assert_close(sums.sums.cross_products, np.sum(w * z * z, axis=0, where=is_used), tolerance)
    assert_close(sums.sums.minimum, np.min(dense, axis=0, where=is_used, initial=np.inf), 0)
    assert_close(sums.sums.maximum, np.max(dense, axis=0, where=is_used, initial=-np.inf), 0)
    assert_close(sums.column_weight, (w * is_used).sum(axis=0), 0)
    assert_close(sums.total_weight, (w * is_stored).sum(axis=0), 0)
    assert_close(sums.row_count, is_stored.sum(axis=0), 0)

    nan_values, vectors = rng.random(m), rng.standard_normal((3, m))
    z = apply_in_float64(shift_scale, np.where(np.isnan(dense), nan_values, dense))
    weights, bias = vectors.T.astype(dtype), rng.random(3, dtype)
    actual = sparse.project(x, shift_scale, weights, bias, nan_values)
    assert_close(actual, z @ weights + bias, tolerance)
    offset, gain = rng.random((2, m))
    standardizer, norms = Standardizer(shift_scale, offset, gain), np.sqrt((w * z * z).sum(axis=0))
    actual = sparse.apply_covariance(x, standardizer, row_weights**0.5, vectors, norms, nan_values)
    z = (z - offset) * gain
    assert_close(actual, vectors @ z.T @ (w * z), tolerance)


def list_cases():
    """Yield the name of each case, and a function of ``(asarray, rng)`` that runs it."""
    for name, dtype in DTYPES.items():
        for m in 1, 3, 8, 9, 15, 23, 32:
            yield f"short-{m}-{name}", partial(run_moments, (2, 77, m), dtype)
            yield f"tall-{m}-{name}", partial(run_moments, (2**15 // m + 700, m), dtype)
        yield f"weighted-3-{name}", partial(run_weighted, 3, dtype)
        for m in 3, 8, 13, 70:
            for k in 1, 3, 12, 29:
                yield f"project-{m}-{k}-{name}", partial(run_projection, m, k, dtype)
        for m in range(1, 9 if name == "float32" else 7):
            yield f"jacobi-registers-{m}-{name}", partial(run_jacobi, 70, m, dtype)
        yield f"jacobi-warp-{name}", partial(run_jacobi, 9, 9, dtype)
        yield f"jacobi-block-{name}", partial(run_jacobi, 2, 19, dtype)
        yield (
            f"jacobi-largest-{name}",
            partial(run_jacobi, 1, 64 if name == "float32" else 62, dtype),
        )
        for index_dtype in "int32", "int64":
            yield f"sparse-{index_dtype}-{name}", partial(run_sparse, index_dtype, dtype)
    for name, dtype in (DTYPES | HALF_DTYPES).items():
        yield f"wide-{name}", partial(run_moments, (1100, 35), dtype)
        yield f"weighted-35-{name}", partial(run_weighted, 35, dtype)
        if name != "float64":
            kernel = "cuda-tensor-core"
            yield f"split-{name}", partial(run_moments, (2100, 35), dtype, kernel=kernel)
            yield f"split-weighted-{name}", partial(run_weighted, 35, dtype, kernel=kernel)


CASES = dict(list_cases())
