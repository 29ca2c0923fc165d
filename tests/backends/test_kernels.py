"""The accumulate and project kernels, at the edges of their tiles, blocks and registers."""

import math
import os
import platform

import numpy as np
import pytest

from tests.libraries import assert_close
from tests.references import run_python
from xpca._backends import dispatch
from xpca._backends.contract import ShiftScale
from xpca._backends.cpu import accumulate_blas

KERNEL_TEST_PATHS = "tests/backends", "tests/core/test_leading_vectors.py"
SHAPES = [
    *[(n, m) for n in (1, 7, 33, 259) for m in (1, 3, 8, 9, 16, 17, 31, 33, 49)],
    *[
        (70_003, 5),
        (1031, 1),
        (5000, 3),
        (2049, 13),
        (2100, 130),
        (1300, 530),
        (50, 21, 6),
        (3, 1100, 10),
        (3, 300, 5),
        (3, 40, 131),
        (2, 300_000, 2),
    ],
]


def iter_layouts(rng, shape, dtype):
    """Yield the same values in several layouts, surrounded by NaN to detect out-of-bounds reads."""
    x = rng.standard_normal(shape).astype(dtype)
    *batch_shape, n, m = shape
    for order, step in ("C", 1), ("F", 1), ("C", -2):
        buffer = np.full((*batch_shape, n + 2, (m + 2) * abs(step)), np.nan, dtype, order)
        view = buffer[..., ::step][..., 1:-1, 1:-1]
        view[...] = x
        yield view
    yield x


def make_random_shift_scale(rng, x):
    shape = (*x.shape[:-2], x.shape[-1])
    shift, unit = rng.standard_normal(shape), 2.0 ** rng.integers(-2, 3, shape)
    return ShiftScale(shift.astype(x.dtype), unit.astype(x.dtype))


def compute_centered(x, shift_scale):
    unit = 1 if shift_scale.unit is None else shift_scale.unit[..., None, :]
    return (np.ascontiguousarray(x, float) - shift_scale.shift[..., None, :]) / unit


def check_accumulate(accumulate, rng, shape, dtype):
    tolerance = 100 * np.finfo(dtype).eps
    for x in iter_layouts(rng, shape, dtype):
        for shift_scale in None, make_random_shift_scale(rng, x):
            sums = accumulate(x, shift_scale)
            z = compute_centered(x, shift_scale or sums.shift_scale)
            assert sums.sum.dtype == sums.cross_products.dtype == np.float64
            assert_close(sums.cross_products, z.mT @ z, tolerance)
            error = np.abs(sums.sum - np.ascontiguousarray(z.mT).sum(axis=-1))
            assert (error <= tolerance * np.abs(z).sum(axis=-2)).all()
            assert np.array_equal(sums.minimum, x.min(axis=-2))
            assert np.array_equal(sums.maximum, x.max(axis=-2))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_accumulate_matches_float64_reference(kernels, rng, dtype):
    def accumulate(x, shift_scale):
        return dispatch.select_kernel(dispatch.ACCUMULATE, x, "auto").run(x, shift_scale)

    for shape in SHAPES:
        check_accumulate(accumulate, rng, shape, dtype)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("shape", [(9, 41), (5000, 131), (3, 700, 90), (60, 5, 45)])
def test_tiled_products_match_float64_reference(monkeypatch, rng, dtype, shape):
    monkeypatch.setattr(accumulate_blas, "TILE_COLUMNS", 40)
    check_accumulate(accumulate_blas.accumulate, rng, shape, dtype)


def test_batch_kernel_never_needs_a_second_pass_for_its_sampled_shift():
    """In this worst case, the sampled rows have one value and all others have another."""
    pytest.importorskip("numba")
    x = np.ones((400, 60, 8))
    x[:, ::3] = 0
    sums = dispatch.select_kernel(dispatch.ACCUMULATE, x, "auto").run(x, None)
    assert (abs(sums.shift_scale.shift - x.mean(axis=1)) < 2 * x.std(axis=1)).all()


def test_threaded_product_of_a_batch_matches_numpy(rng):
    a, b = rng.standard_normal((301, 2, 9, 70)), rng.standard_normal((301, 2, 70, 5))
    assert_close(dispatch.multiply_matrices(a, b), np.einsum("...ij,...jk", a, b))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("k", [1, 2, 4, 9, 17, 40])
def test_project_matches_float64_reference(kernels, rng, dtype, k):
    # The longest shapes test the split into tasks, which does not depend on k.
    for shape in [shape for shape in SHAPES if k * math.prod(shape[:-1]) < 3_000_000]:
        for x in iter_layouts(rng, shape, dtype):
            *batch_shape, _, m = shape
            shift_scale = make_random_shift_scale(rng, x)
            weights, bias = (
                rng.random((*batch_shape, m, k), dtype),
                20 + rng.random((*batch_shape, k), dtype),
            )
            scores = dispatch.select_kernel(dispatch.PROJECT, x, "auto").run(
                x, shift_scale, weights, bias
            )
            assert np.all(scores.finite)
            expected = compute_centered(x, shift_scale) @ weights + bias[..., None, :]
            assert_close(scores.values, expected, 100 * np.finfo(dtype).eps, like=x)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("column", [0, 130])
def test_project_reports_nonfinite_value_in_wide_row(kernels, rng, value, column):
    x = rng.standard_normal((50, 131))
    x[49, column] = value
    kernel = dispatch.select_kernel(dispatch.PROJECT, x, "auto")
    with np.errstate(invalid="ignore"):
        scores = kernel.run(x, ShiftScale(np.zeros(131)), np.zeros((131, 3)), np.zeros(3))
    assert not np.all(scores.finite)
    assert np.isnan(scores.values[49]).all()
    assert not scores.values[:49].any()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="requires x86")
@pytest.mark.parametrize(("cpu", "features"), [("x86-64", "+sse2"), ("haswell", "+avx,+avx2,+fma")])
def test_kernels_pass_with_narrower_vectors(cpu, features):
    binding = pytest.importorskip("llvmlite.binding")
    if not all(binding.get_host_cpu_features()[name[1:]] for name in features.split(",")):
        pytest.skip("the CPU lacks these features")
    selection = "numba and (test_accumulate or test_project or test_residual or block_diagonal)"
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    result = run_python("-m", "pytest", "-q", *KERNEL_TEST_PATHS, "-k", selection, env=environment)
    assert " passed" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("width", [64, 16], ids=["AVX-512", "NEON"])
def test_kernels_pass_with_32_registers(tmp_path, width):
    """LLVM emulates vectors of any width with those of the host CPU."""
    pytest.importorskip("numba")
    script = (
        "import sys, pytest; from xpca._backends.cpu import simd;"
        f"simd.REGISTER_BYTES, simd.REGISTER_COUNT = {width}, 32;"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    selection = "float32 and numba and (test_accumulate or test_project and 17 or ql and residual)"
    selection += " or numba and block_diagonal"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTEST_ADDOPTS": ""}
    result = run_python("-c", script, "-q", *KERNEL_TEST_PATHS, "-k", selection, env=environment)
    assert " passed" in result.stdout
