"""Array libraries that the test suite runs on, and assertions that accept any of them."""

import functools
import os
import shutil
import sys
from importlib.util import find_spec

import numpy as np
import pytest

# Parameters of the `lib` fixture, and the markers that each one adds to a test.
LIBRARIES = {
    "numpy": [],
    "array_api_strict": [],
    "torch": ["framework"],
    "jax": ["framework"],
    "torch-portable": ["framework"],
    "jax-portable": ["framework"],
    "simulated": ["simulator"],
    "cupy": ["gpu"],
    "torch-cuda": ["gpu", "framework"],
}


@functools.cache
def is_gpu_available():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def skip_unless(condition, reason, required_by="XPCA_REQUIRE_GPU"):
    """Skip the test if `condition` is false, or fail it if the variable `required_by` is set."""
    if condition:
        return
    if os.environ.get(required_by):
        pytest.fail(reason)
    pytest.skip(reason)


def skip_unless_gpu():
    skip_unless(is_gpu_available(), "no GPU is available")


def skip_unless_simulator():
    """Skip the test unless CUDA kernels can be compiled and run on the host."""
    if is_gpu_available():
        pytest.skip("a real GPU is available")
    skip_unless(
        find_spec("cupy") and shutil.which("g++") and sys.platform == "linux",
        "requires Linux, g++ and the cuda-on-host dependency group",
        required_by="XPCA_REQUIRE_SIMULATOR",
    )


def create_simulator(monkeypatch):
    skip_unless_simulator()
    from tests.cuda.simulator import Simulator

    return Simulator(monkeypatch)


def import_jax():
    jax = pytest.importorskip("jax")
    jax.config.update("jax_enable_x64", True)
    return jax


class Library:
    """An array namespace `xp` and a device, selected by a key of `LIBRARIES`.

    The suffix "-portable" disables zero-copy export to NumPy. The arrays then take the portable
    code path, as they do under gradient tracking.
    """

    def __init__(self, name, monkeypatch):
        if name.endswith("-portable"):
            monkeypatch.setattr("xpca._backends.transfer._supports_zero_copy", lambda x: False)
        self.is_zero_copy = name in ("torch", "jax", "torch-cuda")
        self.name = name.removesuffix("-portable")
        self.device = None
        if self.name in ("cupy", "torch-cuda"):
            skip_unless_gpu()
            if os.environ.get("XPCA_NO_POOL"):  # a pool would hide overruns from compute-sanitizer
                pytest.importorskip("cupy").cuda.set_allocator(None)
        match self.name:
            case "simulated":
                self.xp = create_simulator(monkeypatch).xp
            case "jax":
                self.xp = import_jax().numpy
            case "array_api_strict":
                self.xp = pytest.importorskip("array_api_strict")
                self.device = self.xp.Device("device1")  # unreadable by NumPy, like GPU memory
            case "torch-cuda":
                self.xp = pytest.importorskip("torch")
                skip_unless(self.xp.cuda.is_available(), "this PyTorch build has no CUDA support")
                self.device = "cuda"
            case _:
                self.xp = pytest.importorskip(self.name)

    def asarray(self, values, dtype=None):
        """Copy `values` to the device. NumPy arrays are read-only, to detect in-place writes."""
        values = np.array(values, dtype=dtype, order="C")
        if self.name == "numpy":
            values.flags.writeable = False
        if self.device is None:
            return self.xp.asarray(values)
        return self.xp.asarray(values, device=self.device)


def make_dask_array(values, chunks):
    return pytest.importorskip("dask.array").from_array(values, chunks)


def make_dask_frame(frame, partitions):
    return pytest.importorskip("dask.dataframe").from_pandas(frame, partitions)


def to_numpy(array):
    library = type(array).__module__.partition(".")[0]
    if library == "array_api_strict":
        return np.from_dlpack(array.to_device(type(array.device)("CPU_DEVICE")))
    if library == "torch":
        return array.detach().cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def assert_close(actual, expected, tolerance=1e-10, like=None):
    """Assert equal shapes, and an error of at most ``tolerance * max(abs(expected))``.

    If `like` is given, `actual` must also have its type, dtype and device.
    """
    if like is not None:
        assert (type(actual), actual.dtype, actual.device) == (type(like), like.dtype, like.device)
    actual = to_numpy(actual)
    expected = np.asarray(expected, dtype=np.float64)
    assert actual.shape == expected.shape
    bound = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, equal_nan=False)
