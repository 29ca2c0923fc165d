"""The Jacobi eigenvalue method for a few large matrices, vectorized along their rows."""

import numpy as np

from xpca._backends import jacobi_formulas
from xpca._backends.contract import EigenResult
from xpca._backends.cpu import jit, simd
from xpca._backends.cpu.batched_eigh import rotate
from xpca._backends.cpu.jacobi import compute_rotation, needs_rotation
from xpca._backends.cpu.simd import advance
from xpca._backends.portable import jacobi as portable
from xpca._lib import threads


def eigh(a: np.ndarray) -> EigenResult:
    return portable.eigh(a, _diagonalize)


def _diagonalize(a: np.ndarray, limits: jacobi_formulas.Limits) -> EigenResult:
    batch_size, m, _ = a.shape
    kernel, line_size = eigh_kernel.compile(a.dtype), jit.CACHE_LINE_BYTES // a.itemsize
    # An odd number of cache lines per row spreads each column over different cache sets.
    row_stride = (-(-m // line_size) | 1) * line_size
    values, vectors = np.empty((batch_size, m), a.dtype), np.empty_like(a)
    converged = np.empty(batch_size, bool)

    def run_task(element: int) -> None:
        memory = jit.allocate_aligned((2 * m + 1) * row_stride, a.dtype).reshape(-1, row_stride)
        matrix, eigenvectors = memory[:m, :m], memory[m : 2 * m, :m]
        matrix[...] = a[element]
        np.fill_diagonal(eigenvectors, 1)
        converged[element] = kernel(memory, m, jacobi_formulas.MAX_SWEEPS, limits.eps, limits.tiny)
        values[element], vectors[element] = matrix.diagonal(), eigenvectors.T

    threads.run_tasks(run_task, range(batch_size))
    return EigenResult(values, vectors, converged)


@jit.Kernel
def eigh_kernel(memory: jit.Buffer2D, m: int, max_sweeps: int, eps: float, tiny: float) -> bool:
    """Diagonalize the first `m` rows of `memory`, and apply the same rotations to the next `m`.

    Returns whether the iteration converged.
    """
    a, stride = simd.get_pointer(memory), memory.shape[1]
    eigenvectors, scratch = advance(a, m * stride), advance(a, 2 * m * stride)
    zero = simd.zeros(a, 1)
    for sweep in range(max_sweeps + 1):
        is_diagonal = True
        for p in range(m - 1):
            row_p, vector_p = advance(a, p * stride), advance(eigenvectors, p * stride)
            for q in range(p + 1, m):
                row_q, vector_q = advance(a, q * stride), advance(eigenvectors, q * stride)
                app, aqq, apq = row_p[p], row_q[q], row_p[q]
                if not simd.reduce_any(
                    needs_rotation(zero + app, zero + aqq, zero + apq, eps, tiny)
                ):
                    continue
                if sweep == max_sweeps:
                    return False
                is_diagonal = False
                cosine, sine, change = compute_rotation(zero + app, zero + aqq, zero + apq, tiny)
                for j in range(0, m, simd.count_lanes(zero)):
                    rotate(advance(row_p, j), advance(row_q, j), cosine, sine)
                    rotate(advance(vector_p, j), advance(vector_q, j), cosine, sine)
                simd.store(scratch, 0, change)
                row_p[p], row_q[q] = app - scratch[0], aqq + scratch[0]
                row_p[q] = row_q[p] = 0
                for j in range(m):
                    a[j * stride + q] = row_q[j]
            # Column p is updated only here. Above, it is read only where it is then overwritten.
            for j in range(m):
                a[j * stride + p] = row_p[j]
        if is_diagonal:
            break
    return True
