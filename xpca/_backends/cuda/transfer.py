"""Conversions between CuPy arrays and those of NumPy, PyTorch and JAX."""

import sys

import array_api_compat as compat
import cupy
import numpy as np

from xpca._backends.contract import PartialSums, ShiftScale
from xpca._lib.array import Array, get_namespace, to_host

_XLA_ALIGNMENT = 256  # bytes; XLA rejects other addresses


def upload_array(x: np.ndarray) -> Array:
    return cupy.asarray(x)


def import_array(x: Array) -> Array:
    """Return a zero-copy CuPy view of a PyTorch or JAX array on a GPU."""
    if compat.is_torch_array(x) and x.dtype == (torch := sys.modules["torch"]).bfloat16:
        import ml_dtypes  # provides CuPy's bfloat16

        return cupy.from_dlpack(x.view(torch.int16)).view(ml_dtypes.bfloat16)
    return cupy.from_dlpack(x)


def export_array(array: Array, template: Array) -> Array:
    """Convert a CuPy array to the library of `template`, which is on the same device."""
    xp = get_namespace(template)
    if not array.flags.c_contiguous or array.data.ptr % _XLA_ALIGNMENT:
        array = array.copy(order="C")
    if not compat.is_jax_array(template):
        return xp.from_dlpack(array)
    # JAX orders its allocations by its own stream only. It could reuse the memory of an imported
    # input while our kernels read it, or release ours while its kernels read that. Synchronize,
    # and give it a copy.
    cupy.cuda.get_current_stream().synchronize()
    return xp.array(xp.from_dlpack(array), copy=True).block_until_ready()


def download_sums(sums: PartialSums) -> PartialSums:
    """Copy the sums of one matrix to the host in a single transfer."""
    unit, dtype = sums.shift_scale.unit, sums.minimum.dtype
    vectors = {
        "sum": sums.sum,
        "shift": sums.shift_scale.shift,
        "minimum": sums.minimum,
        "maximum": sums.maximum,
    }
    if unit is not None:
        vectors["unit"] = unit
    rows = [vector[None] for vector in vectors.values()]
    packed = to_host(cupy.concatenate([*rows, sums.cross_products]))
    host = dict(zip(vectors, packed, strict=False))
    return PartialSums(
        shift_scale=ShiftScale(
            shift=host["shift"].astype(dtype),
            unit=None if unit is None else host["unit"].astype(dtype),
        ),
        sum=host["sum"],
        cross_products=np.ascontiguousarray(packed[len(vectors) :]),
        minimum=host["minimum"].astype(dtype),
        maximum=host["maximum"].astype(dtype),
    )
