"""Host data under ``device="cuda"`` and ``device="auto"``."""

import pickle

import numpy as np
import pytest

import xpca
from tests.hard_cases import LAYOUTS, VALUES
from tests.libraries import assert_close
from tests.references import compute_accurate_eigenvalues, compute_reference, make_correlated_data
from xpca._backends import devices

CHUNK_BYTES = 30_000


@pytest.fixture
def small_chunks(gpu, monkeypatch):
    monkeypatch.setattr("xpca._backends.cuda.stream.CHUNK_BYTES", CHUNK_BYTES)


@pytest.mark.filterwarnings("ignore::xpca.ConstantColumnWarning")
@pytest.mark.parametrize("name", LAYOUTS | VALUES)
def test_hard_cases(small_chunks, rng, name):
    case = (LAYOUTS | VALUES)[name]
    x = case.make(rng)
    dtype = np.float32 if x.dtype.kind == "f" and x.itemsize <= 4 else np.float64
    tolerance = 1e-5 if dtype == np.float32 else 1e-12
    for scale in case.scales:
        model = xpca.fit(x, 1, scale=scale, method="covariance", device="cuda")
        expected = compute_accurate_eigenvalues(x, scale)
        assert (model.plan.accumulate, model.plan.device) == ("cuda-stream", "cuda:0")
        assert_close(model.eigenvalues, expected, tolerance, like=np.zeros(1, dtype))
        if case.relative:
            np.testing.assert_allclose(model.eigenvalues, expected, rtol=tolerance)
    assert_close(
        model.transform(x[:3000], device="cuda"), model.transform(x[:3000]), 10 * tolerance
    )


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("shape", [(40, 5, 30, 4), (2, 3, 2500, 4)])
def test_batches_return_to_the_host(small_chunks, rng, shape, backend):
    x = make_correlated_data(rng, *shape).swapaxes(0, 1)
    x[1, 1, :, 0] *= 1e200
    model = pickle.loads(pickle.dumps(xpca.fit(x, 2, device="cuda", backend=backend)))
    scores = model.transform(x, device="cuda")
    assert type(scores) is type(model.components) is np.ndarray
    x[1, 1, :, 0] /= 1e200
    for index in (0, 0), (1, 1), (-1, -1):
        assert_close(scores[index], compute_reference(x[index]).scores[:, :2])


def test_steps_with_selected_columns_and_nan(small_chunks, rng):
    x = make_correlated_data(rng, 5000, 4)
    assert_close(xpca.correlation(x, device="cuda"), np.corrcoef(x.T), like=x)
    assert_close(xpca.moments(x, device="cuda").mean, x.mean(axis=0), like=x)
    model = xpca.fit(x, 2)
    x[4321, 1] = np.nan
    assert_close(xpca.covariance(x, columns=[3, 0], device="cuda"), np.cov(x[:, [3, 0]].T), like=x)
    for function in xpca.fit, model.transform:
        with pytest.raises(ValueError, match=r"Column 1 .* row 4,?321"):
            function(x, device="cuda")


@pytest.mark.parametrize("k", [2, 35])
def test_host_rows_are_scored_on_the_gpu(simulator, rng, monkeypatch, tmp_path, k):
    monkeypatch.setattr("xpca._backends.cuda.stream.CHUNK_BYTES", CHUNK_BYTES)
    x = make_correlated_data(rng, 500, 40)
    model, expected = xpca.fit(x, k), compute_reference(x).scores[:, :k]
    np.save(tmp_path / "x.npy", x)

    def transform_file(**options):
        model.transform_file(tmp_path / "x.npy", tmp_path / "scores.npy", **options)
        return np.load(tmp_path / "scores.npy")

    for call, expected_result in [
        (lambda **options: model.transform(x, **options), expected),
        (lambda **options: model.transform(tmp_path / "x.npy", **options), expected),
        (lambda **options: np.concat(model.transform([x[:9], x[9:]], **options)), expected),
        (lambda **options: model.composite(x, **options), model.composite(x)),
        (lambda **options: model.ranking(x, **options), model.ranking(x)),
        (
            lambda **options: model.inverse_transform(expected, **options),
            model.inverse_transform(expected),
        ),
        (transform_file, expected),
    ]:
        simulator.pinned_buffers.clear()
        actual = call(device="cuda")
        assert type(actual) is np.ndarray
        assert_close(actual, expected_result, 1e-8)
        assert simulator.pinned_buffers


def test_host_tensor_gives_host_tensors(small_chunks, torch, rng):
    x = torch.asarray(make_correlated_data(rng, 3000, 3))
    model, expected = xpca.fit(x, 2, device="cuda"), compute_reference(x.numpy())
    assert_close(model.eigenvalues, expected.eigenvalues, like=x)
    assert_close(model.transform(x, device="cuda"), expected.scores[:, :2], like=x)
    with pytest.raises(xpca.DeviceError, match="gradient"):
        xpca.fit(x.requires_grad_(), device="cuda")
    with pytest.raises(xpca.DeviceError, match="gradient"):
        xpca.fit(x, 2).transform(x.detach(), device="cuda")


def test_two_pinned_buffers_are_used_and_every_copy_finishes(simulator, rng, monkeypatch):
    monkeypatch.setattr("xpca._backends.cuda.stream.CHUNK_BYTES", CHUNK_BYTES)
    xpca.fit(make_correlated_data(rng, 20_000, 3), device="cuda")
    assert [buffer.nbytes for buffer in simulator.pinned_buffers] == [CHUNK_BYTES] * 2
    assert not any(stream.pending_copies for stream in simulator.streams)


@pytest.mark.parametrize(
    ("method", "message"),
    [("Stream.wait_event", "unordered"), ("Event.synchronize", "overwritten")],
)
def test_missing_synchronization_is_detected(simulator, rng, monkeypatch, method, message):
    from tests.cuda.simulator.streams import Event, Stream

    synchronize = Event.synchronize
    monkeypatch.setattr("xpca._backends.cuda.stream.CHUNK_BYTES", CHUNK_BYTES)
    monkeypatch.setattr(Stream, "synchronize", lambda stream: synchronize(stream.record()))
    monkeypatch.setattr(f"tests.cuda.simulator.streams.{method}", lambda *_: None)
    with pytest.raises(AssertionError, match=message):
        xpca.fit(make_correlated_data(rng, 20_000, 3), device="cuda")


def test_auto_offloads_only_wide_matrices(simulator, rng, monkeypatch):
    monkeypatch.setattr(devices, "OFFLOAD_MIN_PRODUCTS", 10**6)
    monkeypatch.setattr(devices, "get_thread_count", lambda: 2)
    assert xpca.fit(make_correlated_data(rng, 20_000, 9), device="auto").plan.device == "cpu"
    wide = make_correlated_data(rng, 20, 512)
    assert xpca.fit(wide, method="covariance", device="auto").plan.device == "cuda:0"


def test_device_option_without_a_gpu(rng, monkeypatch):
    monkeypatch.setattr(
        "xpca._backends.availability.get_cuda_error", lambda: "CuPy is not installed"
    )
    monkeypatch.setattr(devices, "OFFLOAD_MIN_PRODUCTS", 1)
    x = make_correlated_data(rng, 20, 512)
    model = xpca.fit(x, device="auto")
    assert model.plan.device == "cpu"
    for function in xpca.fit, model.transform:
        with pytest.raises(xpca.DeviceError, match=r"CuPy is not installed.*device='auto'"):
            function(x, device="cuda")
        with pytest.raises(ValueError, match="device must be"):
            function(x, device="gpu")
