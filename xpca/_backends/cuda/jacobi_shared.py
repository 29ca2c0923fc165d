"""Jacobi's method with each matrix in shared memory, processed by part of a warp or by a block.

Rows are paired in round-robin order; an odd order is padded with a row of zeros. In each round,
one thread computes the rotation of each pair. The thread group of the matrix then applies all
rotations to 2 x 2 blocks of the lower triangle.
"""

import functools
from typing import Any

import numpy as np
from cupy import absolute, fmax
from cupyx import jit

from xpca._backends import jacobi_formulas
from xpca._backends.cuda.jit import Kernel, device_function, int32, int64
from xpca._backends.cuda.reduction import WARP_SIZE
from xpca._backends.cuda.rotations import compute_rotation, compute_unit, needs_rotation, rotate
from xpca._lib.array import Array

WARP_MAX_ORDER = 16  # up to this order, each pair has one thread and a warp holds several matrices
THREADS_PER_PAIR = 8  # above that order, where each matrix has its own block
ANY_GROUP = WARP_SIZE  # index of the convergence flag that all groups of a block share


def _count_storage(pair_count: int) -> int:
    """Count the values stored per matrix: lower triangle, eigenvectors and rotations.

    The count is odd, so that the groups of a warp use different memory banks.
    """
    return pair_count * (2 * pair_count + 1) + 4 * pair_count * pair_count + 2 * pair_count | 1


_count_storage_on_device = device_function(_count_storage)


@device_function
def _get_index(i: int, j: int) -> int:
    """Return the index of entry (i, j) in a packed lower triangle."""
    return (max(i, j) * (max(i, j) + 1) >> 1) + min(i, j)


@device_function
def _get_pair(round_index: int, pair: int, last_row: int) -> tuple[int, int]:
    """Return the two rows that form `pair` in a round."""
    p = round_index + pair - last_row if round_index + pair >= last_row else round_index + pair
    q = round_index - pair + last_row if round_index < pair else round_index - pair
    return p, last_row if pair == 0 else q


@functools.cache
def build_kernel(real: Any, max_order: int) -> Kernel:
    limits = jacobi_formulas.compute_limits(np.finfo(real), max_order)
    eps, tiny, ceiling = real(limits.eps), real(limits.tiny), real(limits.ceiling)
    if max_order == WARP_MAX_ORDER:
        threads_per_pair, synchronize = 1, jit.syncwarp
        pair_counts = range(1, max_order // 2 + 1)
        storage_size = max(WARP_SIZE // count * _count_storage(count) for count in pair_counts)
    else:
        threads_per_pair, synchronize = THREADS_PER_PAIR, jit.syncthreads
        storage_size = _count_storage(max_order // 2)

    @Kernel
    def jacobi_in_shared_memory(
        x: Array,
        batch_stride: int,
        row_stride: int,
        column_stride: int,
        m: int,
        batch_size: int,
        max_sweeps: int,
        values: Array,
        vectors: Array,
        converged: Array,
    ) -> None:
        storage = jit.shared_memory(real, storage_size)
        last_unconverged_sweep = jit.shared_memory(np.int32, ANY_GROUP + 1)
        order = int32(m)
        pair_count = (order + 1) >> 1
        padded_order = 2 * pair_count
        group_size = pair_count * threads_per_pair
        thread = int32(jit.threadIdx.x) % group_size
        group = int32(jit.threadIdx.x) // group_size
        group_count = int32(jit.blockDim.x) // group_size
        element = int64(jit.blockIdx.x) * group_count + group
        is_active = group < group_count and element < batch_size
        a = storage + (group * _count_storage_on_device(pair_count) if is_active else 0)
        v = a + pair_count * (padded_order + 1)
        rotations = v + padded_order * padded_order  # cosines, then sines
        pair = thread % pair_count
        pair_thread = thread // pair_count

        for entry in range(int32(jit.threadIdx.x), ANY_GROUP + 1, int32(jit.blockDim.x)):
            last_unconverged_sweep[entry] = -1
        largest = real(0)
        nonfinite_flag = real(0)  # becomes NaN if any entry is NaN or infinite
        if is_active:
            for entry in range(thread, padded_order * padded_order, group_size):
                i = entry // padded_order
                j = entry % padded_order
                if j <= i:
                    value = real(0)
                    if i < order:
                        value = x[element * batch_stride + i * row_stride + j * column_stride]
                    a[_get_index(i, j)] = value
                    largest = fmax(largest, absolute(value))
                    nonfinite_flag += value - value
            v[thread] = largest + nonfinite_flag
        synchronize()
        if is_active:
            for entry in range(group_size):
                largest = fmax(largest, v[entry])
                nonfinite_flag += v[entry] - v[entry]
        unit = compute_unit(largest, tiny)
        synchronize()
        if is_active:
            for entry in range(thread, pair_count * (padded_order + 1), group_size):
                a[entry] = a[entry] / unit * ceiling if nonfinite_flag == 0 else real(0)
            for entry in range(thread, padded_order * padded_order, group_size):
                v[entry] = real(entry % (padded_order + 1) == 0)
        synchronize()

        last_row = padded_order - 1
        for sweep in range(int32(max_sweeps) + 1):
            is_unconverged = False
            if is_active:
                for i in range(thread, order, group_size):
                    for j in range(i):
                        a_pp, a_qq = a[_get_index(i, i)], a[_get_index(j, j)]
                        is_large = needs_rotation(a_pp, a_qq, a[_get_index(i, j)], eps, tiny)
                        is_unconverged = is_unconverged | is_large
            if is_unconverged:
                jit.atomic_max(last_unconverged_sweep, group, sweep)
                jit.atomic_max(last_unconverged_sweep, ANY_GROUP, sweep)
            synchronize()
            if last_unconverged_sweep[ANY_GROUP] < sweep or sweep == max_sweeps:
                break
            for round_index in range(last_row):
                p, q = _get_pair(round_index, pair, last_row)
                if is_active and pair_thread == 0:
                    a_pp, a_qq, a_pq = a[_get_index(p, p)], a[_get_index(q, q)], a[_get_index(p, q)]
                    pivot = a_pq if needs_rotation(a_pp, a_qq, a_pq, eps, tiny) else real(0)
                    cosine, sine, change = compute_rotation(a_pp, a_qq, pivot, tiny)
                    a[_get_index(p, p)] = a_pp - change
                    a[_get_index(q, q)] = a_qq + change
                    a[_get_index(p, q)] = a_pq - pivot
                    rotations[pair] = cosine
                    rotations[pair_count + pair] = sine
                synchronize()
                if is_active:
                    cosine, sine = rotations[pair], rotations[pair_count + pair]
                    step = threads_per_pair * padded_order
                    for r in range(pair_thread * padded_order, order * padded_order, step):
                        v[r + p], v[r + q] = rotate(v[r + p], v[r + q], cosine, sine)
                    # Each two pairs meet once: go half way around the circle of pairs. With an even
                    # count, only the first half of the pairs visits the opposite one.
                    distance_stop = (
                        pair_count + 2 if 2 * pair < pair_count else pair_count + 1
                    ) >> 1
                    for distance in range(pair_thread + 1, distance_stop, threads_per_pair):
                        other = pair + distance
                        other = other - pair_count if other >= pair_count else other
                        i, j = _get_pair(round_index, other, last_row)
                        pi, qi = _get_index(p, i), _get_index(q, i)
                        pj, qj = _get_index(p, j), _get_index(q, j)
                        a_pi, a_qi = rotate(a[pi], a[qi], cosine, sine)
                        a_pj, a_qj = rotate(a[pj], a[qj], cosine, sine)
                        other_cosine, other_sine = rotations[other], rotations[pair_count + other]
                        a[pi], a[pj] = rotate(a_pi, a_pj, other_cosine, other_sine)
                        a[qi], a[qj] = rotate(a_qi, a_qj, other_cosine, other_sine)
                synchronize()

        if is_active:
            if thread == 0:
                is_converged = last_unconverged_sweep[group] < max_sweeps
                converged[element] = nonfinite_flag == 0 and is_converged
            for i in range(thread, order, group_size):
                eigenvalue = a[_get_index(i, i)]
                rank = 0  # index of this eigenvalue in ascending order
                for j in range(order):
                    value = a[_get_index(j, j)]
                    rank += int32(value < eigenvalue or (value == eigenvalue and j < i))
                values[element * order + rank] = eigenvalue / ceiling * unit
                for r in range(order):
                    vectors[(element * order + r) * order + rank] = v[r * padded_order + i]

    return jacobi_in_shared_memory
