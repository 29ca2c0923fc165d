"""Move arrays between libraries and devices.

PyTorch and JAX arrays reach the optimized kernels as zero-copy NumPy or CuPy views, through
DLPack, unless a gradient or a trace is tracking them.
"""

import functools
import importlib
import importlib.util
from typing import Any

import array_api_compat as compat
import numpy as np

from xpca._backends import availability, dispatch
from xpca._lib.array import (
    Array,
    get_cuda_index,
    get_device,
    get_namespace,
    get_widest_float,
    get_working_dtype,
    has_non_numpy_dtype,
    is_numpy,
    is_on_host,
    map_arrays,
    to_host,
)
from xpca._lib.errors import BackendWarning, warn
from xpca._lib.tracing import is_tracer, is_tracked


def _import_cuda_transfer() -> Any:
    return importlib.import_module("xpca._backends.cuda.transfer")  # imports CuPy


def upload_array(x: np.ndarray) -> Array:
    """Copy a NumPy array to CuPy's current device, in its working dtype."""
    return _import_cuda_transfer().upload_array(np.require(x, get_working_dtype(x), "A"))


def as_kernel_array(x: Array, backend: dispatch.Backend) -> Array:
    """Return a NumPy or CuPy view of `x` if that is safe, and otherwise `x` itself."""
    if is_numpy(x) or backend != "auto" or not _supports_zero_copy(x):
        return x
    if is_on_host(x):
        create_view = np.from_dlpack
    elif (index := get_cuda_index(x)) is None:
        return x
    elif reason := availability.get_cuda_error(index):
        _warn_portable_fallback(reason)
        return x
    else:
        create_view = _import_cuda_transfer().import_array
    try:
        return create_view(x.detach() if compat.is_torch_array(x) else x)
    except (BufferError, RuntimeError):  # for example, a tensor subclass without storage
        return x


@functools.cache
def _warn_portable_fallback(reason: str) -> None:
    warn(
        f"The data is on a GPU, but the slower portable kernels are used: {reason}. "
        "Pass backend='portable' to select them without this warning.",
        BackendWarning,
    )


def _supports_zero_copy(x: Array) -> bool:
    if not supports_dlpack_export(x):
        return False
    if not has_non_numpy_dtype(x):
        return True
    is_cuda_bfloat16 = "bfloat16" in str(x.dtype) and get_cuda_index(x) is not None
    return is_cuda_bfloat16 and importlib.util.find_spec("ml_dtypes") is not None


def supports_dlpack_export(x: Array) -> bool:
    if compat.is_torch_array(x):  # DLPack would drop a lazy negation
        return not (is_tracked(x) or x.is_neg())
    return compat.is_jax_array(x) and not is_tracer(x) and len(x.devices()) == 1


def is_same_device(a: Array, b: Array) -> bool:
    """Return whether two arrays have the same library and device."""
    if type(a) is np.ndarray is type(b):
        return True
    if is_numpy(a) or is_numpy(b):
        return is_numpy(a) and is_numpy(b)
    if get_namespace(a) is not get_namespace(b):
        return False
    return is_tracer(a) or is_tracer(b) or bool(get_device(a) == get_device(b))  # JAX moves tracers


def convert_array(array: Array, like: Array | None) -> Array:
    """Return `array` in the library and on the device of `like`, sharing memory if possible."""
    if like is None or is_same_device(array, like):
        return array
    if is_numpy(like):
        return to_host(array)
    xp = get_namespace(like)
    if compat.is_cupy_array(array) and get_cuda_index(array) == get_cuda_index(like):
        return _import_cuda_transfer().export_array(array, like)
    if compat.is_torch_array(array) and xp is get_namespace(array):  # keep the gradient
        if array.dtype == xp.float64 and get_widest_float(like) == xp.float32:
            array = array.float()
        return array.to(like.device)
    host = to_host(array)
    lacks_float64 = host.dtype == np.float64 and get_widest_float(like) == xp.float32
    host = np.require(host, np.float32 if lacks_float64 else host.dtype, ["C", "W"])
    return xp.asarray(host, device=get_device(like))


def convert_record(record: Any, like: Array) -> Any:
    """Apply `convert_array` to every array in a record."""
    return map_arrays(record, functools.partial(convert_array, like=like))


def make_output_template(like: Array, stored: Array) -> Array | None:
    """Return a tiny array with the library and device of `like`, or None if `stored` has them."""
    if is_same_device(like, stored):
        return None
    return get_namespace(like).zeros(1, device=get_device(like))


def convert_to_output_namespace(
    records: tuple[Any, ...], stored: Array, like: Array
) -> tuple[Any, ...]:
    """Return `records`, followed by the output template for the caller's array `like`.

    `stored` is one of the arrays in `records`. Results for host data are moved off the GPU, so
    that they can be pickled and used on other machines.
    """
    if not is_numpy(stored) and is_on_host(like) and not (is_on_host(stored) or is_tracked(stored)):
        stored = np.empty(0)
        records = tuple(convert_record(record, stored) for record in records)
    return *records, make_output_template(like, stored)
