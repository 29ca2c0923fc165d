"""All eigenvalues and the leading eigenvectors of symmetric matrices.

Each matrix is reduced to tridiagonal form once. Inverse iteration then gives a few eigenvectors
for a small fraction of the cost of all of them. `leading_numba` replaces the first two steps.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from xpca._backends.cpu import lapack
from xpca._lib import threads
from xpca._lib.chunking import split_range

# Relative to the largest eigenvalue. Below it, different solvers give different eigenvectors.
MIN_EIGENVALUE_GAP = 1e-8
WORKSPACE_COLUMNS = 16  # sets LAPACK's block size
MAX_UNBLOCKED_VECTORS = 16  # Fewer vectors do not amortize the forming of block reflectors.
MIN_THREADED_ORDER = 96  # OpenBLAS uses one thread for a smaller matrix


class Tridiagonal(NamedTuple):
    """The results of LAPACK's `dsytrd` for the lower triangle of a matrix of order m."""

    reflectors: np.ndarray  # (at least m, leading dimension), the transpose of LAPACK's array
    diagonal: np.ndarray  # (m,)
    subdiagonal: np.ndarray  # (m,), of which the last is zero
    tau: np.ndarray  # (m,)


type Eigenpairs = tuple[np.ndarray, np.ndarray]


def reduce_matrix(matrix: np.ndarray, scale: float) -> Tridiagonal:
    """Return the tridiagonal form of ``matrix / scale``."""
    m = len(matrix)
    reflectors = np.divide(matrix, scale, dtype=np.float64, order="C")
    diagonal, subdiagonal, tau = np.zeros(m), np.zeros(m), np.zeros(m)
    work = np.empty(WORKSPACE_COLUMNS * m)
    lapack.dsytrd(b"L", m, reflectors, m, diagonal, subdiagonal, tau, work, work.size)
    return Tridiagonal(reflectors, diagonal, subdiagonal, tau)


def compute_eigenvalues(forms: Sequence[Tridiagonal]) -> list[np.ndarray | None]:
    """Return the ascending eigenvalues of each form, or None where the iteration fails."""
    results: list[np.ndarray | None] = []
    for form in forms:
        values = form.diagonal.copy()
        has_failed = lapack.dsterf(len(values), values, form.subdiagonal.copy())
        results.append(None if has_failed else values)
    return results


def eigh_leading(
    a: np.ndarray,
    k: int,
    min_eigenvalues: np.ndarray,
    reduce_matrix: Callable[[np.ndarray, float], Tridiagonal] = reduce_matrix,
    compute_eigenvalues: Callable[..., list[np.ndarray | None]] = compute_eigenvalues,
    group_size: int = 1,
) -> Eigenpairs | None:
    """Solve positive semidefinite float64 matrices `a` (..., m, m), `group_size` in each task.

    Returns the descending eigenvalues (..., m) and the first k < m eigenvectors (..., k, m), which
    are zero for a zero matrix. Returns None if, in any other matrix, one of those k eigenvalues is
    nearly repeated or is below `min_eigenvalues` (...), or an iteration fails.
    """
    batch_shape, m = a.shape[:-2], a.shape[-1]
    values, vectors = np.zeros((*batch_shape, m)), np.zeros((*batch_shape, k, m))
    scales = a.diagonal(0, -2, -1).max(axis=-1)  # Unlike its drivers, LAPACK's steps do not scale.
    failed_indices: list[tuple[int, ...]] = []

    def solve_group(indices: Sequence[tuple[int, ...]]) -> None:
        indices = [index for index in indices if scales[index] > 0 and not failed_indices]
        forms = [reduce_matrix(a[index], scales[index]) for index in indices]
        for index, form, ascending in zip(indices, forms, compute_eigenvalues(forms), strict=True):
            min_eigenvalue = min_eigenvalues[index] / scales[index]
            if ascending is None or not _fill_vectors(
                form, ascending, min_eigenvalue, vectors[index]
            ):
                failed_indices.append(index)
                return
            np.multiply(ascending[::-1], scales[index], out=values[index])

    if batch_shape:
        indices, thread_count = list(np.ndindex(batch_shape)), threads.get_thread_count()
        group_count = -(-len(indices) // (group_size * thread_count)) * thread_count
        groups = [indices[part] for part in split_range(len(indices), group_count)]
        with threads.serial_blas():
            threads.run_tasks(solve_group, groups)
    else:
        with nullcontext() if m < MIN_THREADED_ORDER else threads.limit_blas_threads(m**3):
            solve_group([()])
    return None if failed_indices else (values, vectors)


def _fill_vectors(
    form: Tridiagonal, ascending: np.ndarray, min_eigenvalue: float, vectors: np.ndarray
) -> bool:
    """Write the leading eigenvectors to `vectors` (k, m), and return whether that succeeded."""
    (k, m), leading = vectors.shape, ascending[-len(vectors) :]
    min_gap = (leading - ascending[-k - 1 : -1]).min()
    if not (min_gap > MIN_EIGENVALUE_GAP * leading[-1] and leading[0] > min_eigenvalue):
        return False
    # The tridiagonal matrix is declared as a single block, which ends at row m.
    integers = np.empty((4, m), lapack.INTEGER_DTYPE)
    integers[0], integers[1] = 1, m
    blocks, block_ends, integer_work, failures = integers[0], integers[1], integers[2], integers[3]
    z, work = np.empty((k, m)), np.empty(WORKSPACE_COLUMNS * m)
    tridiagonal = m, form.diagonal, form.subdiagonal
    if lapack.dstein(
        *tridiagonal, k, leading, blocks, block_ends, z, m, work, integer_work, failures
    ):
        return False
    reflectors = form.reflectors, form.reflectors.shape[1], form.tau
    work_size = work.size if k > MAX_UNBLOCKED_VECTORS else k
    lapack.dormtr(b"L", b"L", b"N", m, k, *reflectors, z, m, work, work_size)
    vectors[:] = z[::-1]
    return True
