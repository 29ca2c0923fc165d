"""Choose the device that computes, and set up its context."""

import importlib
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import array_api_compat as compat
import numpy as np

from xpca._backends import availability, dispatch
from xpca._backends.card import HOST_TO_DEVICE_BANDWIDTH, Card
from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.portable.accumulate import accumulate_blocks, estimate_shift
from xpca._backends.transfer import as_kernel_array, convert_record, supports_dlpack_export
from xpca._lib.array import (
    Array,
    cast,
    get_cuda_index,
    get_device,
    get_namespace,
    get_working_dtype,
    has_non_numpy_dtype,
    is_numpy,
    is_on_host,
)
from xpca._lib.chunking import iter_row_blocks
from xpca._lib.errors import DeviceError
from xpca._lib.threads import get_thread_count
from xpca._lib.tracing import is_traced
from xpca._lib.validation import validate_choice

type Device = Literal["cuda", "auto"] | None

# Up to this many columns, the sums of a single matrix are finished on the host. What remains is
# about fifty small operations and a small eigenproblem, which launch latency would dominate.
HOST_MAX_COLUMNS = 400

# device="auto" considers the GPU only where products dominate the time, since the bus is slower
# than host memory, and only for enough work to amortize the start of CUDA.
OFFLOAD_MIN_COLUMNS, OFFLOAD_MIN_PRODUCTS = 512, 10**11
OFFLOAD_MIN_SPEEDUP = 1.5
CPU_FLOAT64_RATE = 30e9  # operations per second of one core with AVX2; float32 is twice that


class Accumulator(NamedTuple):
    """An `accumulate` kernel, with the names that `Model.plan` reports for it."""

    name: str
    device: str
    read: Callable[[Array, ShiftScale | None], PartialSums]


def _import_cuda(name: str) -> Any:
    return importlib.import_module(f"xpca._backends.cuda.{name}")  # imports CuPy


def validate_device(device: Device) -> None:
    validate_choice("device", device, (None, "cuda", "auto"))


def get_card(x: Array, is_offloaded: bool = False) -> Card | None:
    """Return the GPU that the CUDA kernels would use for `x`, or None if they would not run."""
    index = get_cuda_index(x)
    if not is_offloaded and (index is None or is_traced(x) or availability.get_cuda_error(index)):
        return None
    return _import_cuda("context").get_card(index)  # type: ignore[no-any-return]


def should_offload_to_gpu(
    x: Array, device: Device, products: float | None = None, columns: int = 0
) -> bool:
    """Return whether `x` is host data that the option `device` sends through the GPU.

    Parameters
    ----------
    products : float, optional
        Rows times input columns times output columns, if `x` is only a template for the data.
    columns : int, optional
        The number of output columns, if the rows are to be projected and not accumulated.
    """
    if device is None:
        return False
    validate_device(device)
    if get_cuda_index(x) is not None:
        return False
    if device == "auto":
        m = x.shape[-1]
        if products is None:
            products = math.prod(x.shape) * (columns or m)
        if (columns or m) < OFFLOAD_MIN_COLUMNS or products < OFFLOAD_MIN_PRODUCTS:
            return False
        if not _is_host_buffer(x) or availability.get_cuda_error():
            return False
        return _is_offload_faster(as_kernel_array(x, "auto"), products, columns)
    if reason := availability.get_cuda_error():
        raise DeviceError(
            f"`device='cuda'` cannot be used: {reason}. Pass `device='auto'` to fall back to the "
            "CPU."
        )
    if not _is_host_buffer(x):
        raise DeviceError(
            "`device='cuda'` streams arrays from host memory, but this array is on another device, "
            "tracks a gradient or has a dtype that NumPy lacks. Move it to the GPU instead."
        )
    return True


def _is_host_buffer(x: Array) -> bool:
    return is_on_host(x) and is_numpy(as_kernel_array(x, "auto"))


def _is_offload_faster(x: np.ndarray, products: float, score_count: int) -> bool:
    card: Card = _import_cuda("context").get_card()
    m, itemsize = x.shape[-1], get_working_dtype(x).itemsize
    n = products / m / (score_count or m)
    operations = 2 * products if score_count else products  # moments need only one triangle
    cpu_seconds = operations / (CPU_FLOAT64_RATE * 8 / itemsize * get_thread_count())
    if score_count:
        compute_seconds = operations / card.get_gemm_rate(itemsize)
    else:
        compute_seconds = card.estimate_moments_seconds(n, m, itemsize)
    transfer_seconds = n * (m * x.itemsize + score_count * itemsize) / HOST_TO_DEVICE_BANDWIDTH
    return bool(OFFLOAD_MIN_SPEEDUP * max(compute_seconds, transfer_seconds) <= cpu_seconds)


def get_device_name(x: Array, is_offloaded: bool) -> str:
    """Return the name of the device that computes on `x`, a result of `as_kernel_array`."""
    if is_offloaded:
        return f"cuda:{_import_cuda('context').get_current_device()}"
    if not is_numpy(x) and compat.is_cupy_array(x):
        return f"cuda:{get_cuda_index(x)}"
    return str(get_device(x))


def select_accumulator(x: Array, backend: dispatch.Backend, is_offloaded: bool) -> Accumulator:
    """Return the accumulator for arrays like `x`, a result of `as_kernel_array`."""
    if is_offloaded:

        def stream(x: Array, shift_scale: ShiftScale | None) -> PartialSums:
            accumulate = _import_cuda("stream").accumulate
            return accumulate(x, convert_record(shift_scale, x), backend)  # type: ignore[no-any-return]

        return Accumulator("cuda-stream", get_device_name(x, is_offloaded=True), stream)

    needs_conversion = not is_numpy(x) and has_non_numpy_dtype(x) and supports_dlpack_export(x)
    if needs_conversion and (accumulator := _select_converting_accumulator(x, backend)):
        return accumulator
    kernel = dispatch.select_kernel(dispatch.ACCUMULATE, x, backend)
    return Accumulator(
        kernel.name,
        get_device_name(x, is_offloaded=False),
        lambda x, shift_scale: kernel.run(x, shift_scale and convert_record(shift_scale, x)),
    )


def _select_converting_accumulator(x: Array, backend: dispatch.Backend) -> Accumulator | None:
    """Read a dtype that NumPy lacks in float32 blocks, if those reach an optimized kernel."""

    def iter_converted_blocks(x: Array) -> Iterator[Array]:
        for block in iter_row_blocks(x, x.shape[-1], copied_fraction=1 / 4):
            yield as_kernel_array(cast(block, get_working_dtype(x)), backend)

    first_block = next(iter_converted_blocks(x))
    if get_namespace(first_block) is get_namespace(x):
        return None
    inner = select_accumulator(first_block, backend, is_offloaded=False)

    def accumulate(x: Array, shift_scale: ShiftScale | None) -> PartialSums:
        blocks = iter_converted_blocks(x)
        return accumulate_blocks(inner.read, blocks, x, shift_scale or estimate_shift(x))

    return inner._replace(read=accumulate)


def move_sums_to_host(sums: PartialSums, backend: dispatch.Backend) -> PartialSums:
    """Move the sums of a single narrow matrix from the GPU to the host, and leave any others."""
    if is_numpy(sums.sum) or backend != "auto" or not compat.is_cupy_array(sums.sum):
        return sums
    if sums.sum.ndim > 1 or sums.sum.shape[0] > HOST_MAX_COLUMNS:
        return sums
    return _import_cuda("transfer").download_sums(sums)  # type: ignore[no-any-return]


def device_context(x: Array, is_offloaded: bool = False) -> AbstractContextManager[Any]:
    """Return the context for all computations on `x`, its views and the arrays derived from it.

    It selects the device and stream of `x`, and overrides the settings that would lower float32
    precision. NumPy's floating-point warnings are off, because the results are checked instead.
    """
    if is_numpy(x) and not is_offloaded:
        return np.errstate(all="ignore")
    return _enter_library_contexts(x, is_offloaded)


@contextmanager
def _enter_library_contexts(x: Array, is_offloaded: bool) -> Iterator[None]:
    with ExitStack() as contexts:
        contexts.enter_context(np.errstate(all="ignore"))
        if compat.is_jax_array(x):
            contexts.enter_context(sys.modules["jax"].default_matmul_precision("highest"))
        elif compat.is_torch_array(x) and x.device.type in ("cpu", "cuda", "mps"):
            from xpca._backends.frameworks.torch_precision import enforce_full_precision

            enforce_full_precision(contexts, x.device.type)
        index = get_cuda_index(x)
        uses_cupy = (
            index is not None and not is_traced(x) and not availability.get_cuda_error(index)
        )
        if is_offloaded or uses_cupy:
            contexts.enter_context(_import_cuda("context").cuda_context(x))
        yield
