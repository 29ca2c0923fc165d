"""The Jacobi eigenvalue method for batches of small matrices, one matrix per SIMD lane.

The pairs (p, q) with equal p + q modulo m are disjoint, so their rotations are computed together,
which hides the latency of the square roots. The smallest matrices have too few such pairs, so
several groups of them are interleaved.
"""

from typing import Annotated

import numpy as np

from xpca._backends import jacobi_formulas
from xpca._backends.contract import EigenResult
from xpca._backends.cpu import batched_eigh, jit, simd
from xpca._backends.cpu.batched_eigh import count_group_vectors, get_eigenvector, rotate
from xpca._backends.cpu.simd import Pointer, Vector, advance, load, store

needs_rotation, compute_rotation = map(
    jit.inline, jacobi_formulas.build_formulas(abs, simd.sqrt, simd.copysign)
)

# Indices of the vectors that the workspace holds for each pending rotation.
_COSINE, _SINE, _APP, _AQQ, _APQ = range(5)
_ROTATION_SIZE = 5


def eigh(a: np.ndarray) -> EigenResult:
    m = a.shape[-1]
    lane_count, group_count = simd.REGISTER_BYTES // a.itemsize, max(1, 16 // m)
    index = np.arange(m)
    row, column = np.maximum.outer(index, index), np.minimum.outer(index, index)
    return batched_eigh.solve_batch(
        a,
        eigh_kernel,
        group_count,
        ceiling=jacobi_formulas.compute_limits(np.finfo(a.dtype), m).ceiling,
        packed_offsets=(row * (row + 1) // 2 + column) * lane_count,
        group_count=group_count,
    )


@jit.inline
def _load_pivot(
    zero: Vector, group: Pointer, offsets: Pointer, m: int, p: int, q: int
) -> tuple[Vector, Vector, Vector]:
    app, aqq = load(zero, group, offsets[p * m + p]), load(zero, group, offsets[q * m + q])
    return app, aqq, load(zero, group, offsets[p * m + q])


@jit.subroutine
def _flag_unconverged(
    group: Pointer, offsets: Pointer, m: int, eps: float, tiny: float, flags: Pointer
) -> bool:
    """Set `flags` to 1 for each matrix that needs another sweep, and return whether any does."""
    zero = simd.zeros(group, 1)
    is_unconverged = zero > zero
    for p in range(m):
        for q in range(p):
            app, aqq, apq = _load_pivot(zero, group, offsets, m, p, q)
            is_unconverged = is_unconverged | needs_rotation(app, aqq, apq, zero + eps, tiny)
    store(flags, 0, simd.where(is_unconverged, 1, zero))
    return bool(simd.reduce_any(is_unconverged))


@jit.subroutine
def _run_sweep(
    groups: Pointer, group_count: int, offsets: Pointer, m: int, eps: float, tiny: float
) -> None:
    zero = simd.zeros(groups, 1)
    lane_count = simd.count_lanes(zero)
    group_size = count_group_vectors(m) * lane_count
    for index_sum in range(1, m + 1):
        pair_count = (m - 1 + index_sum % 2) // 2 if m % 2 == 0 else m // 2
        # Stepping outward from the middle, modulo m, visits the pairs with p + q == index_sum.
        for group_index in range(group_count):
            group = advance(groups, group_index * group_size)
            p, q = (index_sum - 1) // 2, index_sum // 2 + 1
            rotation = batched_eigh.get_workspace(zero, group, m)
            for _ in range(pair_count):
                p = p + m if p < 0 else p
                q = q - m if q >= m else q
                app, aqq, apq = _load_pivot(zero, group, offsets, m, p, q)
                pivot = simd.where(needs_rotation(app, aqq, apq, zero + eps, tiny), apq, zero)
                cosine, sine, change = compute_rotation(app, aqq, pivot, tiny)
                store(rotation, _COSINE * lane_count, cosine)
                store(rotation, _SINE * lane_count, sine)
                store(rotation, _APP * lane_count, app - change)
                store(rotation, _AQQ * lane_count, aqq + change)
                store(rotation, _APQ * lane_count, apq - pivot)
                p, q = p - 1, q + 1
                rotation = advance(rotation, _ROTATION_SIZE * lane_count)
        for group_index in range(group_count):
            group = advance(groups, group_index * group_size)
            p, q = (index_sum - 1) // 2, index_sum // 2 + 1
            rotation = batched_eigh.get_workspace(zero, group, m)
            for _ in range(pair_count):
                p = p + m if p < 0 else p
                q = q - m if q >= m else q
                cosine = load(zero, rotation, _COSINE * lane_count)
                sine = load(zero, rotation, _SINE * lane_count)
                if simd.reduce_any(sine != zero):
                    vp, vq = get_eigenvector(zero, group, m, p), get_eigenvector(zero, group, m, q)
                    for j in range(m):
                        apj = advance(group, offsets[p * m + j])
                        aqj = advance(group, offsets[q * m + j])
                        rotate(apj, aqj, cosine, sine)
                        rotate(
                            advance(vp, j * lane_count), advance(vq, j * lane_count), cosine, sine
                        )
                    # Overwriting the pivot entries is cheaper than skipping them in the loop.
                    store(group, offsets[p * m + p], load(zero, rotation, _APP * lane_count))
                    store(group, offsets[q * m + q], load(zero, rotation, _AQQ * lane_count))
                    store(group, offsets[p * m + q], load(zero, rotation, _APQ * lane_count))
                p, q = p - 1, q + 1
                rotation = advance(rotation, _ROTATION_SIZE * lane_count)


@jit.Kernel
def eigh_kernel(
    matrices: jit.Input3D,
    max_sweeps: int,
    eps: float,
    tiny: float,
    ceiling: float,
    values: jit.Buffer2D,
    vectors: jit.Buffer3D,
    converged: jit.BoolBuffer1D,
    scratch: jit.Buffer1D,
    packed_offsets: Annotated[np.ndarray, jit.ArraySpec(2, np.intp)],
    group_count: int,
) -> None:
    """Solve `matrices`. ``packed_offsets[i, j]`` locates entry (i, j) within a group."""
    batch_size, m, _ = matrices.shape
    groups, offsets = simd.get_pointer(scratch), simd.get_pointer(packed_offsets)
    zero = simd.zeros(groups, 1)
    lane_count = simd.count_lanes(zero)
    group_size = count_group_vectors(m) * lane_count
    for start in range(0, batch_size, group_count * lane_count):
        active_count = min(group_count, (batch_size - start + lane_count - 1) // lane_count)
        for index in range(active_count):
            group, first = advance(groups, index * group_size), start + index * lane_count
            batched_eigh.load_group(zero, matrices, first, group, tiny, ceiling)
        for sweep in range(max_sweeps + 1):
            needs_sweep = False
            for index in range(active_count):
                group = advance(groups, index * group_size)
                flags = batched_eigh.get_flags(zero, group, m)
                needs_sweep |= _flag_unconverged(group, offsets, m, eps, tiny, flags)
            if not needs_sweep or sweep == max_sweeps:
                break
            _run_sweep(groups, active_count, offsets, m, eps, tiny)
        for index in range(active_count):
            group, first = advance(groups, index * group_size), start + index * lane_count
            batched_eigh.store_group(zero, group, first, ceiling, values, vectors, converged)
