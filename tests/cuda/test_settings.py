"""The caller's settings and devices must not change results, or initialize other devices."""

import numpy as np
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data, make_data_with_spectrum
from xpca._backends import transfer


def make_ill_conditioned(rng):
    """Whitening divides by the small eigenvalues, which amplifies the errors of TF32."""
    return make_data_with_spectrum(rng, 600, 40, np.logspace(0, -3, 40)).astype(np.float32)


def assert_white(scores):
    covariance = np.cov(np.asarray(scores, np.float64).T)
    assert_close(covariance, np.eye(len(covariance)), 2e-4)


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("method", ["covariance", "gram", "iterative"])
def test_cupy_tf32_does_not_lower_accuracy(simulator, rng, method, backend):
    simulator.settings.is_tf32_enabled = True
    x = simulator.asarray(make_ill_conditioned(rng))
    model = xpca.fit(x, 36, scale="center", method=method, backend=backend)
    assert_white(model.transform(x, whiten=True).get())
    assert simulator.settings.is_tf32_enabled
    with pytest.raises(AssertionError):  # the same product outside xpca is affected
        assert_white(((x - model.mean) @ (model.loadings / model.eigenvalues[:36])).get())


@pytest.fixture
def reduced_torch_precision(torch):
    """Set PyTorch's precision to "high", and emulate TF32, which this CPU may lack."""
    from torch.utils._python_dispatch import TorchDispatchMode

    def round_to_tf32(value):
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
            return value
        return ((value.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    class Tf32Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
                args = map(round_to_tf32, args)
            return function(*args, **(kwargs or {}))

    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield Tf32Products()
    torch.set_float32_matmul_precision(previous)


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_torch_matmul_precision_does_not_lower_accuracy(
    torch, reduced_torch_precision, rng, backend
):
    def compute_scores_and_gradient(x):
        scores = xpca.fit(x.requires_grad_(), 36, scale="center", backend=backend).transform(
            x, True
        )
        (gradient,) = torch.autograd.grad(scores[:, :3].pow(4).sum(), x)
        return scores.detach(), gradient

    x = torch.asarray(make_ill_conditioned(rng))
    _, expected_gradient = compute_scores_and_gradient(x.double())
    with reduced_torch_precision:
        scores, gradient = compute_scores_and_gradient(x)
        product = x.detach() @ torch.eye(40)
    assert not torch.equal(product, x.detach())  # the emulation is active
    assert_white(scores)
    assert_close(gradient, expected_gradient, 5e-5)


def test_torch_operators_are_excluded_from_cuda_graphs(torch):
    import xpca._backends.frameworks.torch_ops  # noqa: F401

    for operator in torch.ops.xpca.accumulate, torch.ops.xpca.eigh:
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


@pytest.mark.parametrize("shape", [(300, 5), (600, 40), (4, 30, 5)])
def test_data_on_second_device_creates_no_context_on_the_first(simulator, rng, shape):
    data, runtime = make_correlated_data(rng, *shape).astype(np.float32), simulator.runtime
    runtime.setDevice(1)
    x = simulator.asarray(data)
    runtime.ctxSetCurrent(0)  # as in a new thread, whose current device is 0
    model = xpca.fit(x, 2)
    results = model.transform(x), model.ranking(x), model.loadings, xpca.correlation(x)
    assert "PCA" in repr(model)
    assert model.plan.device == "cuda:1"
    assert {result.device.id for result in results} == runtime.initialized_devices == {1}
    assert not runtime.ctxGetCurrent()


def test_current_device_is_restored(simulator, rng):
    simulator.runtime.setDevice(1)
    x = simulator.asarray(make_correlated_data(rng, 50, 3))
    simulator.runtime.setDevice(0)
    xpca.fit(x)
    assert simulator.runtime.getDevice() == 0


def test_fallback_for_a_cuda_tensor_warns_once(torch, rng, monkeypatch):
    monkeypatch.setattr(transfer, "is_on_host", lambda x: False)
    monkeypatch.setattr(transfer, "get_cuda_index", lambda x: 0)
    monkeypatch.setattr(
        "xpca._backends.availability.get_cuda_error", lambda index: "CuPy is not installed"
    )
    transfer._warn_portable_fallback.cache_clear()
    x = torch.asarray(make_correlated_data(rng, 50, 3))
    xpca.fit(x, backend="portable")  # a warning would be an error here
    with pytest.warns(xpca.BackendWarning, match="portable kernels.*CuPy is not") as caught:
        model = xpca.fit(x)
    assert len(caught) == 1
    assert model.plan.accumulate == "portable"
    assert_close(xpca.fit(x).eigenvalues, compute_reference(x.numpy()).eigenvalues)
