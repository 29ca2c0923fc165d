"""Behavior that only a real GPU can show."""

import os

import numpy as np
import pytest

import xpca
from tests.cuda.test_settings import assert_white, make_ill_conditioned
from tests.libraries import assert_close, skip_unless, skip_unless_gpu
from tests.references import compute_reference, make_correlated_data, run_python

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    skip_unless_gpu()
    cupy = pytest.importorskip("cupy")
    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def cuda_torch(cupy, torch):
    skip_unless(torch.cuda.is_available(), "this PyTorch build has no CUDA support")
    return torch


@pytest.mark.parametrize("m", [8, 64])
def test_more_than_two_to_the_31_elements(cupy, rng, m):
    if cupy.cuda.Device().mem_info[0] < 14e9:
        pytest.skip("requires 14 GB of GPU memory")
    data = make_correlated_data(rng, 1001, m).astype("float32")
    x, expected = (
        cupy.tile(cupy.asarray(data), (2**31 // data.size + 2, 1)),
        compute_reference(data),
    )
    model = xpca.fit(x, 1)
    assert_close(model.eigenvalues, expected.eigenvalues, 1e-5)
    assert_close(model.transform(x)[-1001:], expected.scores[:, :1] * np.sqrt(1001 / 1000), 1e-4)


@pytest.mark.parametrize("solver", ["jacobi", "library"])
def test_millions_of_matrices(cupy, rng, solver):
    half = rng.standard_normal((1000, 3, 3), "float32")
    a = half + half.mT
    values = xpca.eigh(cupy.tile(cupy.asarray(a), (3000, 1, 1)), solver=solver).eigenvalues
    assert_close(values[-1000:], np.linalg.eigvalsh(a), 1e-5)


def test_callers_stream_on_every_device(cupy, rng):
    data = make_correlated_data(rng, 2_000_000, 6)
    expected = compute_reference(data).scores[:, :2]
    for index in range(cupy.cuda.runtime.getDeviceCount()):
        with cupy.cuda.Device(index), cupy.cuda.Stream(non_blocking=True) as stream:
            x = cupy.asarray(data)
            for _ in range(200):  # still running when fit is called
                x += 1
            scores = xpca.fit(x, 2).transform(x)
            stream.synchronize()
        assert_close(scores, expected, like=x)
        assert_close(xpca.fit(x, 2).transform(x), expected, like=x)
        assert_close(xpca.fit(cupy.asarray(data[None]), 2).transform(x)[0], expected, like=x)


def test_torch_tensor_is_read_in_place_on_its_stream(cupy, cuda_torch, rng):
    data = make_correlated_data(rng, 2_000_000, 6)
    with cuda_torch.cuda.stream(cuda_torch.cuda.Stream()):
        x = cuda_torch.asarray(data, device="cuda")
        for _ in range(200):
            x += 1
        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()
        initial_bytes = pool.total_bytes()
        model = xpca.fit(x, 2)
        assert pool.total_bytes() - initial_bytes < data.nbytes / 4
        assert model.plan.accumulate == "cuda"
        assert_close(model.transform(x), compute_reference(data).scores[:, :2], like=x)


def test_torch_bfloat16_reaches_the_kernels(cuda_torch, rng):
    x = cuda_torch.asarray(rng.standard_normal((5000, 64)), device="cuda").bfloat16()
    expected = compute_reference(x.double().cpu().numpy()).eigenvalues
    model = xpca.fit(x, 2)
    assert model.plan.accumulate.startswith("cuda")
    assert_close(model.eigenvalues, expected, 1e-5, like=x.float())
    assert model.transform(x).dtype == cuda_torch.float32


def test_jax_array_reaches_the_kernels(cupy, jax, rng):
    skip_unless(jax.default_backend() == "gpu", "this JAX build has no CUDA support")
    data = make_correlated_data(rng, 50, 300, 6).astype("float32")
    x = jax.numpy.asarray(data)
    model = xpca.fit(x, 2)
    assert (model.plan.accumulate, model.plan.eigh) == ("cuda", "cuda")
    assert_close(model.transform(x)[7], compute_reference(data[7]).scores[:, :2], 1e-3, like=x)
    assert model[1:].valid.all()


def test_torch_tf32_does_not_lower_accuracy(cuda_torch, rng):
    x = cuda_torch.asarray(make_ill_conditioned(rng), device="cuda").requires_grad_()
    cuda_torch.set_float32_matmul_precision("high")
    try:
        scores = xpca.fit(x, 36, scale="center").transform(x, whiten=True)
    finally:
        cuda_torch.set_float32_matmul_precision("highest")
    assert_white(scores.detach().cpu())


def test_cupy_tf32_does_not_lower_accuracy(cupy):
    program = """
import cupy, numpy, xpca
from tests.cuda.test_settings import assert_white, make_ill_conditioned
x = cupy.asarray(make_ill_conditioned(numpy.random.default_rng(0)))
before = x.T @ x
assert_white(xpca.fit(x, 36, scale="center", method="gram").transform(x, whiten=True).get())
assert (x.T @ x == before).all()
"""
    run_python("-c", program, env=os.environ | {"CUPY_TF32": "1"})


def test_torch_compile_with_cuda_graphs(cuda_torch, rng):
    @cuda_torch.compile(mode="reduce-overhead")
    def compute_scores(x):
        return xpca.fit(x, 2).transform(x)

    for _ in range(4):  # warm-up, recording and replay, each on new data
        data = make_correlated_data(rng, 3000, 40).astype("float32")
        actual = compute_scores(cuda_torch.asarray(data, device="cuda"))
        assert_close(actual, compute_reference(data).scores[:, :2], 1e-3)
