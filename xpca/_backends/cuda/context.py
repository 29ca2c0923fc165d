"""The CUDA device, stream and precision that CuPy operations use."""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import array_api_compat as compat
import cupy
import numpy as np
from cupy._core import _routines_linalg as linalg_settings

from xpca._backends.card import Card
from xpca._lib.array import Array, get_cuda_index


class _ExternalStream(NamedTuple):
    """A stream of another library, exposed through the CUDA stream protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class _Float32Guard:
    """Context manager that suspends `CUPY_TF32`, which rounds float32 operands to 11 bits.

    The setting is process-wide, so the first thread to enter saves it and the last restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._saved = linalg_settings.COMPUTE_TYPE_DEFAULT

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._saved = linalg_settings.get_compute_type(np.float32)
                linalg_settings.set_compute_type(np.float32, linalg_settings.COMPUTE_TYPE_DEFAULT)
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                linalg_settings.set_compute_type(np.float32, self._saved)


_float32_guard = _Float32Guard()
# The device for host data. Unlike CUDA's current device, worker threads inherit this.
_offload_device: ContextVar[int | None] = ContextVar("offload_device", default=None)


@contextmanager
def cuda_context(x: Array) -> Iterator[None]:
    """Run CuPy on the device and current stream of `x`, with full float32 precision.

    For host data, the current device and stream are used.
    """
    with ExitStack() as contexts:
        if (index := get_cuda_index(x)) is None:
            index = _offload_device.get()
            index = get_current_device() if index is None else index
            contexts.callback(_offload_device.reset, _offload_device.set(index))
            contexts.enter_context(use_device(index))
        else:
            contexts.enter_context(use_device(index))
            if compat.is_torch_array(x):
                handle = sys.modules["torch"].cuda.current_stream(index).cuda_stream
                # Leaving `with stream:` would discard a stream that the caller set with `use`.
                contexts.callback(cupy.cuda.get_current_stream().use)
                cupy.cuda.Stream.from_external(_ExternalStream(handle)).use()
        contexts.enter_context(_float32_guard)
        try:
            yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise MemoryError(
                f"The GPU is out of memory. {error} Keep the data on the host and pass "
                "device='cuda' to stream it, or process fewer rows or batch elements at a time. "
                "CuPy cannot use memory that PyTorch or JAX has reserved: call "
                "torch.cuda.empty_cache(), or set XLA_PYTHON_CLIENT_PREALLOCATE=false."
            ) from error


@contextmanager
def use_device(index: int) -> Iterator[None]:
    """Make device `index` current, and create no CUDA context on any other device."""
    previous_index = get_current_device()
    if index == previous_index:
        yield
        return
    had_context = bool(cupy.cuda.driver.ctxGetCurrent())
    cupy.cuda.runtime.setDevice(index)
    try:
        yield
    finally:
        if had_context:
            cupy.cuda.runtime.setDevice(previous_index)
        else:  # since CUDA 12, setDevice creates the context of the device that it selects
            cupy.cuda.driver.ctxSetCurrent(0)


def get_current_device() -> int:
    return int(cupy.cuda.runtime.getDevice())


def get_card(index: int | None = None) -> Card:
    """Return the performance model of device `index`, by default the current device."""
    return _query_card(get_current_device() if index is None else index)


@functools.cache
def _query_card(index: int) -> Card:
    runtime = cupy.cuda.runtime
    properties = runtime.getDeviceProperties(index)
    get_attribute = functools.partial(runtime.deviceGetAttribute, device=index)
    return Card.from_specification(
        name=properties["name"].decode(),
        compute_capability=(properties["major"], properties["minor"]),
        multiprocessor_count=properties["multiProcessorCount"],
        clock_hz=1e3 * get_attribute(runtime.cudaDevAttrClockRate),
        memory_bytes=properties["totalGlobalMem"],
        memory_clock_hz=1e3 * get_attribute(runtime.cudaDevAttrMemoryClockRate),
        memory_bus_bits=get_attribute(runtime.cudaDevAttrGlobalMemoryBusWidth),
        float64_slowdown=get_attribute(runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio),
    )
