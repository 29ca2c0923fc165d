"""Strides, dtypes, sizes and blocks, on a GPU or on the simulator."""

import numpy as np
import pytest

import xpca
from tests.cuda.variants import check_scores, check_sums, limit_buffer, run_jacobi
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference, make_correlated_data

VIEWS = {
    "strided": lambda x: x[:, :, ::3, ::2],
    "reversed": lambda x: x[::-1, ::-1, ::-1, ::-1],
    "batch_axes_swapped": lambda x: x.swapaxes(0, 1),
    "batch_axis_innermost": lambda x: x[0].transpose(2, 1, 0),
    "single_matrix": lambda x: x[1, 2, 5:, 1:],
}


@pytest.mark.parametrize("m", [7, 70])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(gpu, rng, monkeypatch, view, m):
    limit_buffer(monkeypatch, 200_000)
    x = rng.standard_normal((2, 3, 200, m))
    check_sums(gpu.asarray, x, view=VIEWS[view])
    if VIEWS[view](x).shape[-1] > 32:
        check_sums(gpu.asarray, x.astype("float32"), view=VIEWS[view], kernel="cuda-tensor-core")
    for k in 2, 40:
        check_scores(gpu.asarray, rng, x, k, VIEWS[view])


@pytest.mark.parametrize("m", [5, 35])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16"])
def test_other_dtypes_are_converted_in_blocks(gpu, rng, monkeypatch, dtype, m):
    limit_buffer(monkeypatch, 20_000)
    x = rng.integers(0, 3, (15_000 // m, m)).astype(dtype)
    check_sums(gpu.asarray, x)
    check_scores(gpu.asarray, rng, x, 2)


@pytest.mark.parametrize(
    ("dtype", "kernel"), [("float64", "cuda"), ("float32", "cuda-tensor-core")]
)
@pytest.mark.parametrize("shape", [(9000, 33), (7, 1100, 40), (50, 9, 34), (100, 530)])
def test_wide_matrices_in_several_buffers_and_panels(gpu, rng, monkeypatch, shape, dtype, kernel):
    limit_buffer(monkeypatch, 2**20)
    check_sums(gpu.asarray, rng.standard_normal(shape, dtype), kernel=kernel)


def test_reduction_with_one_thread_per_entry(gpu, rng, monkeypatch):
    monkeypatch.setattr("xpca._backends.card.Card.block_count", 1)
    check_sums(gpu.asarray, rng.standard_normal((4500, 40), "float32"), kernel="cuda-tensor-core")


@pytest.mark.parametrize("m", [*range(7, 19), 31, 32, 33, 61])
def test_jacobi_at_orders_that_share_a_kernel(gpu, rng, m):
    run_jacobi(11 if m < 20 else 8, m, np.float64, gpu.asarray, rng)


@pytest.mark.parametrize("m", [3, 12, 20])
def test_jacobi_reports_nonfinite_and_unconverged_matrices(gpu, rng, monkeypatch, m):
    a = np.stack([np.cov(rng.standard_normal((m, 50))) for _ in range(9)])
    a[2, -1, 0], a[5, 0, 0], a[7] = np.nan, np.inf, np.eye(m)
    with pytest.warns(xpca.InvalidMemberWarning, match="2 of 9"):
        values = to_numpy(xpca.eigh(gpu.asarray(a)).eigenvalues)
    assert np.flatnonzero(np.isnan(values[:, 0])).tolist() == [2, 5]
    assert_close(values[:2], np.linalg.eigvalsh(a[:2]))
    monkeypatch.setattr("xpca._backends.jacobi_formulas.MAX_SWEEPS", 1)
    with pytest.warns(xpca.InvalidMemberWarning, match="8 of 9.*did not converge"):
        xpca.eigh(gpu.asarray(a))


def test_cusolver_is_called_in_chunks(gpu, rng, monkeypatch):
    monkeypatch.setattr("xpca._backends.cuda.library.MAX_CHUNK_MATRICES", 4)
    magnitudes = np.logspace(-30, 30, 7)[:, None]
    half = rng.standard_normal((2, 7, 70, 70)) * magnitudes[..., None]
    a = (half + half.mT).astype("float32")
    a[0, 0] = 0
    actual = to_numpy(xpca.eigh(gpu.asarray(np.tril(a))).eigenvalues)
    assert_close(actual / magnitudes, np.linalg.eigvalsh(a) / magnitudes, 1e-5)


def test_silent_failure_of_cusolver_is_reported(simulator, rng, monkeypatch):
    def solve_without_converging(a):
        values, vectors = np.linalg.eigh(a)
        vectors[1] = np.eye(70)
        return values, vectors

    monkeypatch.setattr("array_api_compat.numpy.linalg.eigh", solve_without_converging)
    with pytest.warns(xpca.InvalidMemberWarning, match=r"1 of 3 .*\[1\].*did not converge"):
        xpca.fit(simulator.asarray(make_correlated_data(rng, 3, 90, 70)))


@pytest.mark.parametrize("m", [3, 33])
def test_offsets_past_two_to_the_31(simulator, rng, m):
    from tests.cuda.simulator.arrays import Array

    memory = np.zeros((9, 2**28 + 64), "float32")  # only the pages that are written use memory
    x = memory[:, :m]
    x[...] = make_correlated_data(rng, 9, m)
    actual = xpca.fit(Array(x), 2).transform(Array(x))
    assert_close(actual, compute_reference(x).scores[:, :2], 1e-4)


def test_out_of_memory_error_suggests_a_fix(simulator, rng, monkeypatch):
    def fail_to_allocate(*_, **__):
        raise simulator.cupy.cuda.memory.OutOfMemoryError(10**9, 0)

    monkeypatch.setattr("xpca._backends.cuda.probe._results", {})
    x = simulator.asarray(make_correlated_data(rng, 50, 3))
    with monkeypatch.context() as patch:
        patch.setattr(simulator.cupy, "empty", fail_to_allocate)
        with pytest.raises(MemoryError, match=r"1,000,000,000 bytes.*device='cuda'"):
            xpca.fit(x)
    assert xpca.fit(x).plan.accumulate == "cuda"  # the probe did not reject the kernel
