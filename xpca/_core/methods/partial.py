"""A partial eigensolver for a covariance or Gram matrix that has already been formed.

For a few components of a large matrix, block Lanczos on the formed matrix is faster than both a
full eigendecomposition and repeated passes over the data. Its products are cheap, so the
Rayleigh-Ritz step dominates, and runs only at a few basis sizes.
"""

import math

import numpy as np

from xpca._backends.dispatch import LIBRARY, select_kernel
from xpca._core.eigen import SolverChoice
from xpca._core.methods.lanczos import (
    TOLERANCE,
    BlockLanczos,
    choose_block_size,
    may_miss_repeated_eigenvalues,
)
from xpca._core.methods.problem import Diagonalization, Problem
from xpca._core.spectrum import SVD_FALLBACK_FACTOR
from xpca._lib.array import Array, asarray_like, cast, get_diagonal, get_namespace, is_on_host

# A model keeps all eigenvalues of a smaller matrix. The second order is for `selected_only`.
MIN_ORDER, SELECTED_ONLY_MIN_ORDER = 1000, 256
MAX_BASIS_FRACTION = 0.4  # of the order; beyond it, the full eigensolver is faster
CHECK_GROWTH = 1.25  # of the basis between two Rayleigh-Ritz steps


def choose_partial_block_size(k: int, order: int, *, is_on_cpu: bool) -> int:
    """Narrow blocks converge in a smaller basis; wide blocks take fewer steps, as a GPU needs."""
    return 8 * (1 + k // 128) if is_on_cpu else max(choose_block_size(k, order), 16)


def estimate_basis_size(bits: int, k: int, block_size: int) -> float:
    """Return the basis size at convergence, for eigenvalues that decay as 1 / i."""
    return k - math.log10(TOLERANCE[bits]) * (0.3 * block_size + math.sqrt(k * block_size))


def diagonalize_partially(matrix: Array, problem: Problem) -> Diagonalization | None:
    """Return the `n_components` leading eigenpairs, or None if the full solver must be used."""
    k, order, xp = problem.n_components, matrix.shape[-1], get_namespace(matrix)
    assert isinstance(k, int)
    problem.checks.raise_if_invalid()
    dtype = problem.scaling.statistics.dtype
    bits, eps = xp.finfo(dtype).bits, float(xp.finfo(dtype).eps)
    trace = xp.sum(get_diagonal(matrix))
    working_matrix = cast(matrix, dtype)

    def multiply(block: Array) -> Array:
        return cast(cast(block, dtype) @ working_matrix, matrix.dtype) / trace

    block_size = choose_partial_block_size(k, order, is_on_cpu=is_on_host(matrix))
    lanczos = BlockLanczos(
        multiply, matrix[:0, :], block_size, max(k, 2 * block_size), problem, uses_blas_threads=True
    )
    max_size = min(MAX_BASIS_FRACTION * order, lanczos.max_basis_size - block_size)
    check_size, previous = estimate_basis_size(bits, k, block_size), None
    while check_size <= max_size:
        while lanczos.basis.shape[0] < check_size:
            lanczos.extend_basis()
        ritz, size = lanczos.compute_ritz_pairs(), lanczos.basis.shape[0]
        values = ritz.values[:k]
        limits = np.maximum(TOLERANCE[bits] * values, eps * values[0])
        excess = float((ritz.residuals[:k] / limits).max())
        if excess <= 1:
            is_resolved = values[-1] > SVD_FALLBACK_FACTOR[bits] * 8 * eps * values[0]
            if not is_resolved or may_miss_repeated_eigenvalues(values, block_size):
                return None
            vectors = ritz.coefficients[:k, :] @ lanczos.basis
            choice = SolverChoice("library", select_kernel(LIBRARY, matrix, problem.backend))
            return Diagonalization(asarray_like(values, trace) * trace, vectors, 8 * eps, choice)
        check_size = _choose_next_check(size, excess, previous)
        previous = size, excess
    return None


def _choose_next_check(size: int, excess: float, previous: tuple[int, float] | None) -> float:
    """Extrapolate the basis size at which the worst residual, `excess` times its limit, passes."""
    if previous is None:
        return CHECK_GROWTH * size
    previous_size, previous_excess = previous
    rate = math.log(previous_excess / excess) / (size - previous_size)
    return size + math.log(excess) / rate if rate > 0 else CHECK_GROWTH * size
