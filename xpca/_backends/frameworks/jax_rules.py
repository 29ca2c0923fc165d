"""JAX differentiation rules for results that a kernel has computed."""

from collections.abc import Callable
from typing import Any

import jax

from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.frameworks.derivatives import compute_eigh_jvp, compute_sums_jvp
from xpca._lib.array import Array

type Eigenpairs = tuple[Array, Array]


@jax.custom_jvp
def track_eigenpairs(a: Array, values: Array, vectors: Array) -> Eigenpairs:
    return values, vectors


@track_eigenpairs.defjvp
def _differentiate_eigenpairs(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Eigenpairs, Eigenpairs]:
    values, vectors = track_eigenpairs(*primals)  # recursive, to support higher derivatives
    matrix_tangent, _, _ = tangents
    with jax.default_matmul_precision("highest"):
        return (values, vectors), compute_eigh_jvp(values, vectors, matrix_tangent)


@jax.custom_jvp
def _track_sums(x: Array, sums: PartialSums) -> PartialSums:
    return sums._replace(shift_scale=None)  # type: ignore[arg-type]


@_track_sums.defjvp
def _differentiate_sums(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    x_tangent, _ = tangents
    (x, sums), x_tangent = jax.tree.map(jax.numpy.asarray, (primals, x_tangent))  # may be NumPy
    with jax.default_matmul_precision("highest"):
        sums_tangent: Any = compute_sums_jvp(x, sums, x_tangent)
    return _track_sums(*primals), sums_tangent._replace(shift_scale=None)


def as_sums_of(x: Array, sums: PartialSums) -> PartialSums:
    """Make the `sums` of `x` differentiable in `x`, with a constant `shift_scale`."""
    if not jax.numpy.issubdtype(x.dtype, jax.numpy.floating):
        return sums
    tracked: PartialSums = _track_sums(x, sums)
    return tracked._replace(shift_scale=sums.shift_scale)


@jax.custom_jvp
def _substitute_value(tracked: PartialSums, value: PartialSums) -> PartialSums:
    """Return `value`, with the derivatives of `tracked`."""
    return value


@_substitute_value.defjvp
def _differentiate_substitute(
    primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Any, Any]:
    tracked_tangent, _ = tangents
    return _substitute_value(*primals), tracked_tangent


def select_sums(
    keeps_first: Array,
    first: PartialSums,
    shift_scale: ShiftScale,
    accumulate: Callable[[ShiftScale], PartialSums],
) -> PartialSums:
    """Return `first` if `keeps_first`, and only otherwise run ``accumulate(shift_scale)``."""
    # Both branches must return the same structure, so the default unit becomes explicit.
    unit = 1 / first.shift_scale.inverse_unit
    value = jax.lax.cond(
        keeps_first,
        lambda: jax.lax.stop_gradient(
            first._replace(shift_scale=first.shift_scale._replace(unit=unit))
        ),
        lambda: jax.lax.stop_gradient(accumulate(shift_scale)),
    )
    # Differentiating a branch is slow, so a further pass supplies the derivatives. XLA eliminates
    # it unless they are needed.
    result: PartialSums = _substitute_value(accumulate(value.shift_scale), value)
    return result._replace(shift_scale=value.shift_scale)
