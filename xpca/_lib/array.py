"""Namespace, dtype and device rules, and the few operations that the array API lacks."""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import array_api_compat as compat
import numpy as np

from xpca._lib import jax_internals, torch_internals
from xpca._lib.tracing import detach, is_traced, is_tracer, is_tracked

type Array = Any
type DType = Any
type Namespace = Any

_NUMPY_TYPES = np.ndarray, np.generic
_TRUE = np.True_
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def _make_ones_like(x: np.ndarray, dtype: DType = None) -> np.ndarray:
    ones = np.empty_like(x, dtype)
    ones.fill(1)
    return ones


# NumPy implements the standard, and the array-api-compat wrapper is slow to import and to call.
# On small arrays, NumPy's reduction functions spend half their time in Python, so call the ufuncs.
_NUMPY = ModuleType("numpy")
vars(_NUMPY).update(
    vars(np),
    sum=partial(np.add.reduce, axis=None),
    min=partial(np.minimum.reduce, axis=None),
    max=partial(np.maximum.reduce, axis=None),
    all=partial(np.logical_and.reduce, axis=None),
    any=partial(np.logical_or.reduce, axis=None),
    ones_like=_make_ones_like,
    flip=lambda x, axis: x[..., ::-1] if axis == -1 else np.flip(x, axis),
)


def is_numpy(x: object) -> bool:
    return isinstance(x, _NUMPY_TYPES)


def is_sparse(x: object) -> bool:
    """Return whether `x` is a SciPy or CuPy sparse matrix, without importing either."""
    if isinstance(x, _NUMPY_TYPES):
        return False
    modules = map(sys.modules.get, ("scipy.sparse", "cupyx.scipy.sparse"))
    return any(module.issparse(x) for module in modules if hasattr(module, "issparse"))  # type: ignore[union-attr]


def get_dense_template(x: Array) -> Array:
    """Return `x`, or if it is sparse, a dense array (0, m) with its dtype and device."""
    return x.data[:0].reshape(0, x.shape[1]) if is_sparse(x) else x


def get_namespace(x: Array) -> Namespace:
    return _NUMPY if isinstance(x, _NUMPY_TYPES) else compat.array_namespace(x)


def is_sharded(x: object) -> bool:
    """Return whether `x` is a JAX array or tracer on a mesh of several devices."""
    jax = None if isinstance(x, _NUMPY_TYPES) else sys.modules.get("jax")
    if jax is None or not isinstance(x, getattr(jax, "Array", ())):
        return False
    return bool(jax.typeof(x).sharding.mesh.size > 1)


def get_device(x: Array) -> Any:
    """Return the `device` argument for creating arrays that combine with `x`."""
    if is_numpy(x):
        return "cpu"
    device = compat.device(x)
    if hasattr(device, "mesh"):  # A JAX sharding fits only the shape of `x`, so replicate.
        return device.update(spec=type(device.spec)())
    return device


def get_cuda_index(x: Array) -> int | None:
    """Return the index of the CUDA device of `x`, or None unless it is on exactly one."""
    if is_numpy(x):
        return None
    if compat.is_cupy_array(x):
        return int(x.device.id)
    device = get_device(x)
    if compat.is_torch_array(x):
        return device.index if device.type == "cuda" else None
    is_on_gpu = compat.is_jax_array(x) and getattr(device, "platform", None) == "gpu"
    return device.local_hardware_id if is_on_gpu else None


def is_on_host(x: Array) -> bool:
    """Return whether `x` is in host memory, where reading a value needs no synchronization."""
    if is_numpy(x):
        return True
    if compat.is_torch_array(x):
        return bool(x.device.type == "cpu") and not is_traced(x)
    if compat.is_jax_array(x):
        return getattr(get_device(x), "platform", None) == "cpu"
    if compat.is_cupy_array(x):
        return False
    return bool(get_device(x) == get_namespace(x).__array_namespace_info__().default_device())


def get_widest_float(x: Array) -> DType:
    """Return float64 if the device of `x` supports it, else float32."""
    if is_numpy(x) or compat.is_cupy_array(x):
        return _FLOAT64
    xp = get_namespace(x)
    float_dtypes = xp.__array_namespace_info__().dtypes(device=get_device(x), kind="real floating")
    return xp.float64 if "float64" in float_dtypes else xp.float32


def get_working_dtype(x: Array) -> DType:
    """Return the dtype of results: float32 for floats of up to 32 bits, else the widest float."""
    if is_numpy(x):
        return _FLOAT32 if x.itemsize <= 4 and x.dtype.kind == "f" else _FLOAT64
    if compat.is_cupy_array(x):  # whose bfloat16 has the kind "V"
        return _FLOAT32 if x.itemsize <= 4 and x.dtype.kind in "fV" else _FLOAT64
    xp = get_namespace(x)
    if xp.isdtype(x.dtype, "real floating"):
        return xp.float32 if xp.finfo(x.dtype).bits <= 32 else xp.float64
    return get_widest_float(x)


def has_inexact_integers(x: Array) -> bool:
    """Return whether `x` has an integer dtype that its device's widest float, float32, rounds."""
    if compat.is_cupy_array(x):
        return False
    xp = get_namespace(x)
    is_wide_integer = xp.isdtype(x.dtype, "integral") and xp.iinfo(x.dtype).bits > 16
    return bool(is_wide_integer and get_widest_float(x) == xp.float32)


def has_non_numpy_dtype(x: Array) -> bool:
    """Return whether `x` has a dtype that NumPy lacks, such as bfloat16."""
    return any(name in str(x.dtype) for name in ("bfloat", "float8", "float4", "int4"))


def cast(x: Array, dtype: DType) -> Array:
    """Convert `x` to `dtype`, without a copy if it already has that dtype."""
    return x if x.dtype is dtype or x.dtype == dtype else get_namespace(x).astype(x, dtype)


def asarray_like(values: Any, x: Array, dtype: DType = None) -> Array:
    """Copy host `values` to the device of `x`. `dtype` defaults to that of `x`."""
    dtype = x.dtype if dtype is None else dtype
    return get_namespace(x).asarray(values, dtype=dtype, device=get_device(x))


def to_host(x: Array) -> np.ndarray:
    """Return `x` as a NumPy array: a view if it is in host memory, else a copy."""
    if is_numpy(x):
        return np.asarray(x)
    if compat.is_cupy_array(x):
        return np.asarray(x.get())
    if compat.is_torch_array(x):
        x = torch_internals.unwrap_functorch(x)
        return np.asarray((x.float() if has_non_numpy_dtype(x) else x).numpy(force=True))
    if compat.is_jax_array(x):
        if is_tracer(x) and not is_traced(x):
            x = jax_internals.get_concrete_value(x)
        return np.asarray(x)
    default_device = get_namespace(x).__array_namespace_info__().default_device()
    return np.from_dlpack(compat.to_device(x, default_device))


def map_arrays(record: Any, function: Callable[[Array], Array]) -> Any:
    """Apply `function` to every array in nested dataclasses and named tuples."""
    if record is None:
        return None
    if isinstance(record, tuple) and hasattr(record, "_make"):
        return record._make([map_arrays(item, function) for item in record])
    if isinstance(record, _NUMPY_TYPES) or compat.is_array_api_obj(record):
        return function(record)
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        names = [field.name for field in dataclasses.fields(record)]
        changes = {name: map_arrays(getattr(record, name), function) for name in names}
        return dataclasses.replace(record, **changes)
    return record


def all_true(mask: Array) -> bool:
    """Return whether all of `mask` is true. This synchronizes a GPU."""
    return is_known_true(mask) if is_numpy(mask) else bool(get_namespace(mask).all(mask))


def is_known_true(mask: Array) -> bool:
    """Like `all_true` for NumPy, and False for other libraries. Use it to guard fast paths."""
    if mask is _TRUE:
        return True
    if not isinstance(mask, _NUMPY_TYPES):
        return False
    return 0 not in mask.tobytes() if mask.size < 1024 else bool(mask.all())  # all() takes 1 µs


def get_diagonal(a: Array) -> Array:
    """Return the diagonals (..., m) of matrices (..., m, m)."""
    return a.diagonal(0, -2, -1) if is_numpy(a) else get_namespace(a).linalg.diagonal(a)


def take_columns(x: Array, indices: Any) -> Array:
    """Copy the entries at the host `indices` along the last axis."""
    xp = get_namespace(x)
    return xp.take(x, xp.asarray(indices, device=get_device(x)), axis=-1)


def outer_product(v: Array) -> Array:
    """Return the outer products (..., m, m) of vectors (..., m) with themselves."""
    return v[..., :, None] * v[..., None, :]


def outer_and(mask: Array) -> Array:
    """Return the logical and (..., m, m) of each pair of entries of `mask` (..., m)."""
    return mask[..., :, None] & mask[..., None, :]


def safe_divide(a: Array, b: Array) -> Array:
    """Return ``a / b``, or `a` where `b` is not positive. `b` may be a positive Python number."""
    return a / b if isinstance(b, (int, float)) else a / get_namespace(b).where(b > 0, b, 1.0)


def safe_sqrt(values: Array) -> Array:
    """Return square roots whose derivative at zero is zero, not infinite."""
    xp = get_namespace(values)
    if not is_tracked(values):
        return xp.sqrt(values)
    return xp.where(values == 0, 0.0, xp.sqrt(xp.where(values == 0, 1.0, values)))


def symmetrize_from_lower(a: Array) -> Array:
    """Return the symmetric matrices that have the lower triangles of `a`."""
    xp = get_namespace(a)
    index = xp.arange(a.shape[-1], device=get_device(a))
    return xp.where(index[:, None] >= index[None, :], a, a.mT)


def floor_power_of_two(size: Array, dtype: DType) -> Array:
    """Round `size` down to powers of two that are normal in `dtype`, as are their inverses."""
    xp, size = get_namespace(size), detach(size)
    tiny = float(xp.finfo(dtype).smallest_normal)
    size = xp.where(size < tiny, tiny, xp.where(size > 1 / tiny, 1 / tiny, size))
    exponent = xp.floor(xp.log2(size))
    if is_on_host(size):
        return 2.0**exponent

    def compute_exact_power(exponent: Array) -> Array:
        # `pow` on a GPU can be off by an ulp, but the spacing of adjacent floats is exact.
        midpoint = 1.5 * 2.0**exponent
        return (xp.nextafter(midpoint, 2 * midpoint) - midpoint) / float(xp.finfo(size.dtype).eps)

    half = xp.floor(exponent / 2)  # two factors, so that the spacings do not underflow
    return compute_exact_power(half) * compute_exact_power(exponent - half)
