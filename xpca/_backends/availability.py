"""Which back ends work on this machine, and why the others do not."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import NamedTuple

from xpca._lib.errors import BackendWarning, warn

MIN_CUPY_VERSION = 14


class BackendStatus(NamedTuple):
    name: str
    available: bool
    detail: str


# Why kernels failed to compile in this process. After the first failure, numba is not used.
NUMBA_FAILURES: list[str] = []


def disable_numba(reason: str) -> None:
    """Record a compilation failure, and warn if it is the first."""
    NUMBA_FAILURES.append(reason)
    if NUMBA_FAILURES[0] is reason:  # also correct if two threads fail at once
        warn(f"{reason}. Falling back to the slower NumPy kernels.", BackendWarning)


@functools.cache
def get_numba_error() -> str | None:
    """Import numba, and return the reason why it cannot be used, or None."""
    if importlib.util.find_spec("numba") is None:
        return 'numba is not installed. In your xpca clone, run: pip install ".[fast]"'
    try:
        import numba
    except (ImportError, OSError) as error:
        reason = f"numba is installed but does not load: {error}"
        warn(f"{reason}. Slower NumPy kernels are used instead.", BackendWarning)
        return reason
    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None


@functools.cache
def get_cuda_error(device_index: int | None = None) -> str | None:
    """Import CuPy, and return the reason why it cannot use a GPU, or None.

    The test runs on `device_index`, by default the current device, and initializes no other.
    """
    if importlib.util.find_spec("cupy") is None:
        command = 'pip install ".[cuda12]" (or ".[cuda13]")'
        return f"CuPy is not installed. In your xpca clone, run: {command}"
    failure = "finds no working NVIDIA driver and GPU"
    try:
        import cupy

        if int(cupy.__version__.partition(".")[0]) < MIN_CUPY_VERSION:
            return (
                f"CuPy {cupy.__version__} is installed, and {MIN_CUPY_VERSION} or later is needed"
            )
        cupy.cuda.runtime.getDeviceCount()
        failure = "cannot compile or run a kernel"
        from xpca._backends.cuda.context import use_device

        with nullcontext() if device_index is None else use_device(device_index):
            cupy.arange(2).sum().get()
    except MemoryError:
        pass  # a temporary condition, which the allocation that needs the memory reports
    except Exception as error:
        return f"CuPy is installed, but {failure} ({' '.join(str(error).split())[:300]})"
    return None


def list_backends() -> list[BackendStatus]:
    """Import every optional library that is installed, which can take several seconds."""
    return [
        _get_status("numpy", _describe_numpy),
        _get_status("numba", _describe_numba, get_numba_error()),
        _get_status("cupy", _describe_cupy, get_cuda_error()),
        _get_status("torch", _describe_torch),
        _get_status("jax", _describe_jax),
    ]


def _get_status(
    name: str, describe: Callable[[ModuleType], str], known_error: str | None = None
) -> BackendStatus:
    if known_error or importlib.util.find_spec(name) is None:
        return BackendStatus(name, False, known_error or f"{name} is not installed")
    try:
        module = importlib.import_module(name)
        return BackendStatus(name, True, f"{module.__version__}, {describe(module)}")
    except Exception as error:  # each library has its own exception for a bad driver or build
        reason = " ".join(str(error).split())
        return BackendStatus(name, False, f"{name} is installed but does not work: {reason}")


def _describe_numpy(numpy: ModuleType) -> str:
    from xpca._lib import threads

    blas = numpy.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"]
    return f"BLAS {blas}, threads: {threads.get_thread_count()}"


def _describe_numba(numba: ModuleType) -> str:
    from xpca._backends.cpu import simd

    return f"optimized CPU kernels with {simd.REGISTER_BYTES * 8}-bit vectors"


def _describe_cupy(cupy: ModuleType) -> str:
    from xpca._backends.cuda.context import get_card

    cards = map(get_card, range(cupy.cuda.runtime.getDeviceCount()))
    names = (f"{card.name} (tensor cores)" if card.tensor_rate else card.name for card in cards)
    return "optimized CUDA kernels on " + ", ".join(names)


def _describe_torch(torch: ModuleType) -> str:
    devices = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.mps.is_available()}
    return "devices: " + ", ".join(name for name, is_available in devices.items() if is_available)


def _describe_jax(jax: ModuleType) -> str:
    return f"devices: {jax.default_backend()}"
