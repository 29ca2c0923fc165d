"""Householder tridiagonalization and the QL algorithm for batches, one matrix per SIMD lane.

This needs a fraction of the Jacobi method's operations. As in LAPACK, errors are proportional to
the largest eigenvalue. Matrices are scaled so that their largest entry is near 1, and negligible
entries are set to zero, so no square overflows or underflows.

As in LAPACK, `d` is the diagonal of the tridiagonal form and `e` its subdiagonal.
"""

import numpy as np

from xpca._backends.contract import EigenResult
from xpca._backends.cpu import batched_eigh, jit, simd
from xpca._backends.cpu.batched_eigh import get_eigenvector, get_row, rotate
from xpca._backends.cpu.simd import Pointer, Vector, advance, load, store

# Each rotation depends on the previous one, so a single register of matrices would stall the core.
GROUP_REGISTERS = 2


def eigh(a: np.ndarray) -> EigenResult:
    return batched_eigh.solve_batch(a, eigh_kernel, GROUP_REGISTERS)


@jit.inline
def _compute_dot(zero: Vector, x: Pointer, y: Pointer, length: int) -> Vector:
    total, stride = zero, simd.count_lanes(zero)
    for k in range(length):
        total = total + load(zero, x, k * stride) * load(zero, y, k * stride)
    return total


@jit.inline
def _subtract_multiple(target: Pointer, factor: Vector, x: Pointer, length: int) -> None:
    stride = simd.count_lanes(factor)
    for k in range(length):
        offset = k * stride
        store(target, offset, load(factor, target, offset) - factor * load(factor, x, offset))


@jit.inline
def _apply_reflector(zero: Vector, group: Pointer, size: int, beta: Vector, w: Pointer) -> None:
    """Apply ``I - beta * u @ u.T`` to both sides of the leading block, where u is row `size`."""
    u, stride = get_row(zero, group, size), simd.count_lanes(zero)
    for j in range(size):
        row, beta_uj, total = get_row(zero, group, j), beta * load(zero, u, j * stride), zero
        for k in range(j):
            entry = load(zero, row, k * stride)
            total = total + entry * load(zero, u, k * stride)
            store(w, k * stride, load(zero, w, k * stride) + entry * beta_uj)
        store(w, j * stride, beta * total + load(zero, row, j * stride) * beta_uj)
    _subtract_multiple(w, _compute_dot(zero, u, w, size) * beta * 0.5, u, size)
    for j in range(size):
        row, uj, wj = get_row(zero, group, j), load(zero, u, j * stride), load(zero, w, j * stride)
        for k in range(j + 1):
            entry = load(zero, row, k * stride) - uj * load(zero, w, k * stride)
            store(row, k * stride, entry - wj * load(zero, u, k * stride))


@jit.subroutine
def _tridiagonalize(
    zero: Vector, group: Pointer, m: int, eps: float, d: Pointer, e: Pointer
) -> None:
    """Write the tridiagonal form to `d` and `e`, and its basis to the group's eigenvectors."""
    stride = simd.count_lanes(zero)
    betas, w = advance(e, m * stride), advance(e, 2 * m * stride)
    store(e, (m - 1) * stride, zero)
    for i in range(m - 1, 0, -1):
        u = get_row(zero, group, i)
        last, other_squares = load(zero, u, (i - 1) * stride), _compute_dot(zero, u, u, i - 1)
        needs_reflection = other_squares > zero + (eps * eps) * (eps * eps)
        squares = other_squares + last * last
        norm = simd.copysign(simd.sqrt(squares), last)
        beta = simd.where(needs_reflection, 1 / (squares + last * norm), zero)
        store(e, (i - 1) * stride, simd.where(needs_reflection, zero - norm, last))
        store(u, (i - 1) * stride, last + norm)
        store(betas, i * stride, beta)
        _apply_reflector(zero, group, i, beta, w)
    for i in range(m):
        store(d, i * stride, batched_eigh.load_diagonal(zero, group, i))
    for i in range(2, m):
        u, beta = get_row(zero, group, i), load(zero, betas, i * stride)
        for j in range(i):
            v = get_eigenvector(zero, group, m, j)
            _subtract_multiple(v, _compute_dot(zero, u, v, i) * beta, u, i)


@jit.inline
def _deflate(
    zero: Vector, m: int, start: int, eps: float, d: Pointer, e: Pointer
) -> tuple[int, Vector, Vector]:
    """Zero the negligible entries of `e` from `start` on.

    Returns the first index at which any lane is still nonzero (`m` if none is), and for each lane
    its first nonzero entry and the Wilkinson shift at that entry.
    """
    stride, first_index = simd.count_lanes(zero), m
    upper, lower, off_diagonal = zero, zero, zero
    for i in range(m - 2, start - 1, -1):
        di, d_next = load(zero, d, i * stride), load(zero, d, i * stride + stride)
        ei = load(zero, e, i * stride)
        is_significant = abs(ei) > (abs(di) + abs(d_next) + 0.125) * (eps / 2)
        store(e, i * stride, simd.where(is_significant, ei, zero))
        upper = simd.where(is_significant, di, upper)
        lower = simd.where(is_significant, d_next, lower)
        off_diagonal = simd.where(is_significant, ei, off_diagonal)
        first_index = i if simd.reduce_any(is_significant) else first_index
    half_gap, square = (lower - upper) * 0.5, off_diagonal * off_diagonal
    radius = simd.copysign(simd.sqrt(half_gap * half_gap + square), half_gap)
    shift = upper - square / (half_gap + radius)
    return first_index, off_diagonal, simd.where(off_diagonal != zero, shift, zero)


@jit.inline
def _run_ql_step(
    zero: Vector,
    m: int,
    start: int,
    shift: Vector,
    d: Pointer,
    e: Pointer,
    vectors: Pointer,
    length: int,
) -> None:
    """Run one QL iteration. The shift is explicit, so that it carries across zeros in `e`."""
    stride, one = simd.count_lanes(zero), zero + 1
    cosine, sine, p = one, zero, load(zero, d, (m - 1) * stride) - shift
    # The extra iteration at start - 1, where `e` is zero, finishes row `start`.
    for i in range(m - 2, start - 2, -1):
        ei, di = load(zero, e, i * stride), load(zero, d, i * stride) - shift
        is_coupled, g, h = ei != zero, cosine * ei, cosine * p
        norm = simd.where(is_coupled, simd.sqrt(p * p + ei * ei), p)
        is_modified, inverse_norm = is_coupled | (sine != zero), 1 / norm
        next_offset = i * stride + stride
        store(e, next_offset, sine * norm)
        cosine = simd.where(is_coupled, p * inverse_norm, one)
        sine = simd.where(is_coupled, ei * inverse_norm, zero)
        p = cosine * di - sine * g
        d_next = shift + (h + sine * (cosine * g + sine * di))
        store(d, next_offset, simd.where(is_modified, d_next, load(zero, d, next_offset)))
        if i >= start:
            v = advance(vectors, i * length * stride)
            for j in range(length):
                rotate(advance(v, j * stride), advance(v, (length + j) * stride), cosine, sine)


@jit.inline
def iterate_ql(
    zero: Vector,
    m: int,
    max_sweeps: int,
    eps: float,
    d: Pointer,
    e: Pointer,
    vectors: Pointer,
    length: int,
) -> Vector:
    """Diagonalize `d` and `e`, whose entries at index -1 are zero, and rotate m `vectors`.

    Returns zero in each lane that has converged. With a vector `length` of 0, only `d` is computed.
    """
    start, off_diagonal, shift = _deflate(zero, m, 0, eps, d, e)
    for _ in range(max_sweeps * m):
        if start == m:
            break
        _run_ql_step(zero, m, start, shift, d, e, vectors, length)
        start, off_diagonal, shift = _deflate(zero, m, start, eps, d, e)
    return off_diagonal


@jit.Kernel
def eigh_kernel(
    matrices: jit.Input3D,
    max_sweeps: int,
    eps: float,
    tiny: float,
    values: jit.Buffer2D,
    vectors: jit.Buffer3D,
    converged: jit.BoolBuffer1D,
    scratch: jit.Buffer1D,
) -> None:
    batch_size, m, group = len(matrices), matrices.shape[1], simd.get_pointer(scratch)
    zero = simd.zeros(group, GROUP_REGISTERS)
    stride = simd.count_lanes(zero)
    d = advance(batched_eigh.get_workspace(zero, group, m), stride)
    e = advance(d, (m + 1) * stride)
    for first in range(0, batch_size, stride):
        batched_eigh.load_group(zero, matrices, first, group, tiny, 1.0)
        store(d, -stride, zero)
        store(e, -stride, zero)
        _tridiagonalize(zero, group, m, eps, d, e)
        off_diagonal = iterate_ql(
            zero, m, max_sweeps, eps, d, e, get_eigenvector(zero, group, m, 0), m
        )
        store(batched_eigh.get_flags(zero, group, m), 0, off_diagonal)
        for i in range(m):
            store(get_row(zero, group, i), i * stride, load(zero, d, i * stride))
        batched_eigh.store_group(zero, group, first, 1.0, values, vectors, converged)
