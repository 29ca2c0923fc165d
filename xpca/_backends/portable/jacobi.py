"""The Jacobi eigenvalue method on a whole batch, in round-robin order.

Matrices are stored as (m, m, batch_size), so that every operation is vectorized over the batch.
Each round applies m / 2 rotations, which pair row i with row i + m / 2, and then permutes the rows
cyclically. After m - 1 rounds, every pair has been rotated once and the original order is restored.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from xpca._backends import jacobi_formulas
from xpca._backends.contract import EigenResult
from xpca._lib.array import (
    Array,
    all_true,
    asarray_like,
    floor_power_of_two,
    get_device,
    get_namespace,
    is_on_host,
    symmetrize_from_lower,
)
from xpca._lib.tracing import is_traced, is_tracer, run_loop

type Diagonalizer = Callable[[Array, jacobi_formulas.Limits], EigenResult]


class _State(NamedTuple):
    a: Array
    vectors: Array


def eigh(a: Array, diagonalize: Diagonalizer | None = None) -> EigenResult:
    """Scale, diagonalize and sort. `diagonalize` replaces the portable middle step."""
    xp = get_namespace(a)
    batch_shape, m = a.shape[:-2], a.shape[-1]
    limits = jacobi_formulas.compute_limits(xp.finfo(a.dtype), m)
    a = symmetrize_from_lower(xp.reshape(a, (math.prod(batch_shape), m, m)))
    is_finite = xp.all(xp.isfinite(a), axis=(1, 2))
    a = xp.where(is_finite[:, None, None], a, 0.0)
    unit = floor_power_of_two(xp.max(xp.abs(a), axis=(1, 2)), a.dtype)

    result = (diagonalize or _diagonalize)(a / unit[:, None, None] * limits.ceiling, limits)

    values = result.values / limits.ceiling * unit[:, None]
    order = xp.argsort(values, axis=-1)
    values = xp.take_along_axis(values, order, axis=-1)
    vectors = xp.take_along_axis(
        result.vectors, xp.broadcast_to(order[:, None, :], a.shape), axis=2
    )
    return EigenResult(
        values=xp.reshape(values, (*batch_shape, m)),
        vectors=xp.reshape(vectors, (*batch_shape, m, m)),
        converged=xp.reshape(is_finite & result.converged, tuple(batch_shape)),
    )


def _pad_to_even_order(a: Array) -> Array:
    """Append a zero row and column to matrices of odd order. No rotation changes them."""
    xp = get_namespace(a)
    if a.shape[0] % 2:
        a = xp.concat([a, xp.zeros_like(a[:1, :, :])], axis=0)
        a = xp.concat([a, xp.zeros_like(a[:, :1, :])], axis=1)
    return a


def _diagonalize(a: Array, limits: jacobi_formulas.Limits) -> EigenResult:
    """Return the unsorted eigenpairs of `a` (batch_size, m, m)."""
    xp, unpadded_order = get_namespace(a), a.shape[-1]
    a = _pad_to_even_order(xp.permute_dims(a, (1, 2, 0)))
    m, half, batch_size = a.shape[0], a.shape[0] // 2, a.shape[2]
    needs_rotation, compute_rotation = jacobi_formulas.build_formulas(xp.abs, xp.sqrt, xp.copysign)
    index = xp.arange(m, device=get_device(a))
    p, q = index[:half], index[half:]
    permutation = asarray_like(_make_round_robin_permutation(m), index)
    is_diagonal = (index[:, None] == index[None, :])[:, :, None]
    is_pivot = (index[:, None] % half == index[None, :] % half)[:, :, None]

    def take_entries(a: Array, rows: Array, columns: Array) -> Array:
        return xp.take(xp.reshape(a, (m * m, batch_size)), rows * m + columns, axis=0)

    def rotate_rows(a: Array, cosine: Array, sine: Array) -> Array:
        upper, lower, c, s = a[:half, :, :], a[half:, :, :], cosine[:, None, :], sine[:, None, :]
        return xp.concat([c * upper - s * lower, s * upper + c * lower], axis=0)

    def transpose(a: Array) -> Array:
        return xp.permute_dims(a, (1, 0, 2))

    def run_round(state: _State) -> _State:
        a = state.a
        app, aqq, apq = take_entries(a, p, p), take_entries(a, q, q), take_entries(a, p, q)
        pivot = xp.where(needs_rotation(app, aqq, apq, limits.eps, limits.tiny), apq, 0.0)
        cosine, sine, change = compute_rotation(app, aqq, pivot, limits.tiny)
        a = rotate_rows(transpose(rotate_rows(a, cosine, sine)), cosine, sine)
        # Set each 2 x 2 pivot block from its closed form. Rotating it would leave rounding errors
        # proportional to its largest entry.
        a = xp.where(is_pivot, xp.concat([apq - pivot] * 2)[:, None, :], a)
        a = xp.where(is_diagonal, xp.concat([app - change, aqq + change])[:, None, :], a)
        return _State(
            a=xp.take(xp.take(a, permutation, axis=0), permutation, axis=1),
            vectors=xp.take(rotate_rows(state.vectors, cosine, sine), permutation, axis=0),
        )

    def run_sweep(state: _State) -> _State:
        state = run_loop(run_round, state, m - 1)
        # The two triangles accumulate different rounding errors.
        return state._replace(a=(state.a + transpose(state.a)) / 2)

    def has_converged(a: Array) -> Array:
        diagonal = take_entries(a, index, index)
        is_significant = needs_rotation(diagonal[:, None, :], diagonal, a, limits.eps, limits.tiny)
        return ~xp.any(is_significant & ~is_diagonal, axis=(0, 1))

    state = _State(a=a, vectors=xp.where(is_diagonal, 1.0, xp.zeros_like(a)))
    # A convergence test synchronizes a device, so there it waits for the typical sweep count.
    check_interval = 1 if is_on_host(a) else 4 + m.bit_length()
    if is_traced(a):
        # PyTorch unrolls every sweep into the graph and cannot exit early.
        max_sweeps = jacobi_formulas.MAX_SWEEPS if is_tracer(a) else 2 * check_interval
        state = run_loop(run_sweep, state, max_sweeps, lambda state: xp.all(has_converged(state.a)))
    else:
        for sweep in range(0, jacobi_formulas.MAX_SWEEPS, check_interval):
            if (sweep > 0 or check_interval == 1) and all_true(has_converged(state.a)):
                break
            state = run_loop(
                run_sweep, state, min(check_interval, jacobi_formulas.MAX_SWEEPS - sweep)
            )
    return EigenResult(
        values=take_entries(state.a, index, index)[:unpadded_order, :].mT,
        vectors=xp.permute_dims(state.vectors[:unpadded_order, :unpadded_order, :], (2, 1, 0)),
        converged=has_converged(state.a),
    )


def _make_round_robin_permutation(m: int) -> list[int]:
    """Return the source index of each row. Row 0 is fixed, and the others form one cycle."""
    cycle = [*range(1, m // 2), *range(m - 1, m // 2 - 1, -1)]
    permutation = list(range(m))
    for position, row in enumerate(cycle):
        permutation[row] = cycle[position - 1]
    return permutation
