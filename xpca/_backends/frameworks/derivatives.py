"""Derivative formulas for kernel results, shared by PyTorch and JAX.

The derivatives of eigenpairs stay finite at repeated eigenvalues.
"""

import importlib

from xpca._backends.contract import PartialSums
from xpca._lib.array import (
    Array,
    cast,
    get_device,
    get_diagonal,
    get_namespace,
    get_widest_float,
    symmetrize_from_lower,
)
from xpca._lib.tracing import is_tracer, is_tracked


def as_eigenpairs_of(a: Array, values: Array, vectors: Array) -> tuple[Array, Array]:
    """Make the complete eigendecomposition of `a`, from any solver, differentiable in `a`."""
    if not is_tracked(a):
        return values, vectors
    module_name = "jax_rules" if is_tracer(a) else "torch_rules"
    rules = importlib.import_module(f"xpca._backends.frameworks.{module_name}")
    return rules.track_eigenpairs(symmetrize_from_lower(a), values, vectors)  # type: ignore[no-any-return]


def compute_eigh_jvp(values: Array, vectors: Array, tangent: Array) -> tuple[Array, Array]:
    """Return the tangents of `values` and `vectors` for a symmetric `tangent` of their matrix."""
    rotated = vectors.mT @ tangent @ vectors
    return get_diagonal(rotated), vectors @ (rotated * _compute_inverse_gaps(values))


def compute_eigh_vjp(
    values: Array, vectors: Array, values_gradient: Array, vectors_gradient: Array
) -> Array:
    """Return the gradient of a matrix from those of its eigenvalues and eigenvectors."""
    xp = get_namespace(values)
    identity = xp.eye(values.shape[-1], dtype=values.dtype, device=get_device(values))
    off_diagonal = (vectors.mT @ vectors_gradient) * _compute_inverse_gaps(values)
    return vectors @ (off_diagonal + identity * values_gradient[..., None, :]) @ vectors.mT


def _compute_inverse_gaps(values: Array) -> Array:
    """Return ``1 / (values[j] - values[i])``, or zero where they are equal up to rounding.

    The basis of a repeated eigenvalue's eigenspace is arbitrary, so it is treated as constant.
    """
    xp = get_namespace(values)
    finfo = xp.finfo(values.dtype)
    magnitudes, gaps = xp.abs(values), values[..., None, :] - values[..., :, None]
    floor = xp.max(magnitudes, axis=-1, keepdims=True) * float(finfo.eps) ** 2
    tolerance = (magnitudes + floor) * (8 * float(finfo.eps)) + float(finfo.smallest_normal)
    is_distinct = xp.abs(gaps) > tolerance[..., None, :] + tolerance[..., :, None]
    return xp.where(is_distinct, 1 / xp.where(is_distinct, gaps, 1.0), 0.0)


def compute_sums_jvp(x: Array, sums: PartialSums, tangent: Array) -> PartialSums:
    """Return the tangents of the `sums` of `x`. Their `shift_scale` is constant, and is passed on.

    Of `sums`, only `shift_scale` and the extremes are read.
    """
    xp, sum_dtype, shift_scale = get_namespace(x), get_widest_float(x), sums.shift_scale
    tangent = cast(tangent, shift_scale.shift.dtype)
    scaled = tangent * shift_scale.inverse_unit[..., None, :]
    product = cast(scaled.mT @ shift_scale.apply(x), sum_dtype)
    return PartialSums(
        shift_scale=shift_scale,
        sum=cast(xp.sum(scaled, axis=-2), sum_dtype),
        cross_products=product + product.mT,
        minimum=xp.sum(compute_extreme_weights(sums.minimum, x) * tangent, axis=-2),
        maximum=xp.sum(compute_extreme_weights(sums.maximum, x) * tangent, axis=-2),
    )


def compute_extreme_weights(extreme: Array, x: Array) -> Array:
    """Return the derivative of each column's `extreme` in `x`, split equally among ties."""
    indicator = cast(cast(x, extreme.dtype) == extreme[..., None, :], extreme.dtype)
    return indicator / get_namespace(x).sum(indicator, axis=-2, keepdims=True)
