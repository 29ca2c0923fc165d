"""Driver and data layout for the eigensolvers that solve one matrix per SIMD lane.

On a small matrix, LAPACK's time goes to call overhead and scalar code. Here each entry is a vector
that holds that entry of several matrices, called a group, and a scalar algorithm runs on those
vectors. The result for a matrix does not depend on the others in its group.

The memory of a group holds, in order: the packed lower triangle, the eigenvectors, the solver's
workspace, the convergence flags, and the unit that the matrices were divided by.
"""

from typing import Any

import numpy as np

from xpca._backends import jacobi_formulas
from xpca._backends.contract import EigenResult
from xpca._backends.cpu import jit, simd
from xpca._backends.cpu.partition import count_tasks
from xpca._backends.cpu.simd import Pointer, Vector
from xpca._lib import threads
from xpca._lib.chunking import split_range


def solve_batch(
    a: np.ndarray, kernel: jit.Kernel, register_count: int, **kernel_options: Any
) -> EigenResult:
    """Run a `kernel` that solves `register_count` registers of matrices at a time."""
    batch_shape, m = a.shape[:-2], a.shape[-1]
    compiled = kernel.compile(a.dtype)
    matrices = np.require(a.reshape(-1, m, m), requirements="A")
    # The outputs keep the layout of the input, whose batch axis may be the contiguous one.
    values, vectors = np.empty_like(matrices[:, 0]), np.empty_like(matrices)
    converged = np.empty(len(matrices), bool)
    lane_count = register_count * simd.REGISTER_BYTES // a.itemsize
    limits = jacobi_formulas.compute_limits(np.finfo(a.dtype), m)

    def run_task(elements: slice) -> None:
        compiled(
            matrices=matrices[elements],
            max_sweeps=jacobi_formulas.MAX_SWEEPS,
            eps=limits.eps,
            tiny=limits.tiny,
            values=values[elements],
            vectors=vectors[elements],
            converged=converged[elements],
            scratch=jit.allocate_aligned(lane_count * _count_group_vectors(m), a.dtype),
            **kernel_options,
        )

    task_count = min(count_tasks(len(matrices) * m**3 * 8), -(-len(matrices) // lane_count))
    threads.run_tasks(run_task, split_range(len(matrices), task_count))
    return EigenResult(
        values=values.reshape(*batch_shape, m),
        vectors=vectors.reshape(a.shape),
        converged=converged.reshape(batch_shape),
    )


def _count_group_vectors(m: int) -> int:
    return m * (m + 1) // 2 + m * m + (4 * m + 2) + 2


count_group_vectors = jit.inline(_count_group_vectors)


@jit.inline
def get_row(zero: Vector, group: Pointer, i: int) -> Pointer:
    return simd.advance(group, i * (i + 1) // 2 * simd.count_lanes(zero))


@jit.inline
def get_eigenvector(zero: Vector, group: Pointer, m: int, i: int) -> Pointer:
    return simd.advance(get_row(zero, group, m), i * m * simd.count_lanes(zero))


@jit.inline
def get_workspace(zero: Vector, group: Pointer, m: int) -> Pointer:
    return get_eigenvector(zero, group, m, m)


@jit.inline
def get_flags(zero: Vector, group: Pointer, m: int) -> Pointer:
    """Return the vector in which the solver stores 0 for each matrix that has converged."""
    return simd.advance(group, (count_group_vectors(m) - 2) * simd.count_lanes(zero))


@jit.inline
def load_diagonal(zero: Vector, group: Pointer, i: int) -> Vector:
    return simd.load(zero, get_row(zero, group, i), i * simd.count_lanes(zero))


@jit.inline
def rotate(x: Pointer, y: Pointer, cosine: Vector, sine: Vector) -> None:
    u, v = simd.load(cosine, x, 0), simd.load(cosine, y, 0)
    simd.store(x, 0, cosine * u - sine * v)
    simd.store(y, 0, sine * u + cosine * v)


@jit.subroutine
def load_group(
    zero: Vector, matrices: np.ndarray, start: int, group: Pointer, tiny: float, ceiling: float
) -> None:
    """Load the matrices from `start` on, each scaled so that its largest entry is near `ceiling`.

    The last matrix of the batch is repeated in any unused lanes.
    """
    lane_count, m = simd.count_lanes(zero), matrices.shape[1]
    triangle_size = m * (m + 1) // 2 * lane_count
    for lane in range(lane_count):
        element, offset = np.uintp(min(start + lane, len(matrices) - 1)), lane
        for i in range(np.uintp(m)):
            for j in range(i + np.uintp(1)):
                group[offset] = matrices[element, i, j]
                offset += lane_count
    largest = zero + tiny
    nonfinite_flag = zero  # NaN for a matrix that is not finite
    for offset in range(0, triangle_size, lane_count):
        entry = simd.load(zero, group, offset)
        largest = simd.maximum(largest, abs(entry))
        nonfinite_flag = nonfinite_flag + (entry - entry)
    unit = simd.floor_power_of_two(largest) + nonfinite_flag
    inverse_unit = 1 / unit
    for offset in range(0, triangle_size, lane_count):
        scaled = simd.load(zero, group, offset) * inverse_unit * ceiling
        simd.store(group, offset, simd.where(nonfinite_flag != zero, zero, scaled))
    for i in range(m):
        for j in range(m):
            identity = zero + (1 if i == j else 0)
            simd.store(get_eigenvector(zero, group, m, i), j * lane_count, identity)
    simd.store(get_flags(zero, group, m), lane_count, unit)


@jit.subroutine
def store_group(
    zero: Vector,
    group: Pointer,
    start: int,
    ceiling: float,
    values: np.ndarray,
    vectors: np.ndarray,
    converged: np.ndarray,
) -> None:
    """Write the eigenpairs of a diagonalized group, in ascending order."""
    lane_count, m = simd.count_lanes(zero), values.shape[1]
    eigenvectors, ranks = get_eigenvector(zero, group, m, 0), get_workspace(zero, group, m)
    flags = get_flags(zero, group, m)
    eigenvalues, unit = simd.advance(ranks, m * lane_count), simd.load(zero, flags, lane_count)
    for i in range(m):
        value, rank = load_diagonal(zero, group, i), zero + i
        for j in range(i):
            rank = simd.where(load_diagonal(zero, group, j) > value, rank - 1, rank)
        for j in range(i + 1, m):
            rank = simd.where(value > load_diagonal(zero, group, j), rank + 1, rank)
        simd.store(ranks, i * lane_count, rank)
        simd.store(eigenvalues, i * lane_count, value * (1 / ceiling) * unit)
    for lane in range(min(lane_count, len(values) - start)):
        element = np.uintp(start + lane)
        converged[element] = flags[lane] == 0 and flags[lane_count + lane] > 0
        for i in range(m):
            index = np.uintp(np.intp(ranks[i * lane_count + lane]))
            values[element, index] = eigenvalues[i * lane_count + lane]
            for j in range(m):
                vectors[element, np.uintp(j), index] = eigenvectors[(i * m + j) * lane_count + lane]
