"""Diagonalize large matrices, with all eigenvalues but only the kept eigenvectors."""

import numpy as np

from xpca._backends import dispatch
from xpca._core.eigen import SolverChoice
from xpca._core.methods.problem import Diagonalization, Problem
from xpca._core.spectrum import SVD_FALLBACK_FACTOR, estimate_variance_error
from xpca._lib.array import Array, get_diagonal


def diagonalize_with_leading_vectors(
    matrix: Array, problem: Problem, *, has_scipy: bool = False
) -> Diagonalization | None:
    """Return the eigenvalues and `n_components` eigenvectors, or None to use the full solver."""
    k, statistics = problem.n_components, problem.scaling.statistics
    if not isinstance(k, int) or problem.backend != "auto":
        return None
    if not (kernel := dispatch.select_leading_solver(matrix, k, has_scipy=has_scipy)):
        return None
    # An element that is refined from its rows must keep all eigenvectors, since the stored moments
    # cannot reproduce them. The trace bounds the largest eigenvalue.
    variances, relative_error = get_diagonal(matrix), 8 * float(np.finfo(matrix.dtype).eps)
    error = estimate_variance_error(variances, statistics.dtype).max(axis=-1)
    error += relative_error * variances.sum(axis=-1)
    result = kernel.run(matrix, k, SVD_FALLBACK_FACTOR[np.finfo(statistics.dtype).bits] * error)
    if result is None:
        return None
    values, vectors = map(problem.checks.fill_invalid, result)
    return Diagonalization(
        values=np.maximum(values[..., : statistics.rank], 0.0),
        vectors=vectors,
        relative_error=relative_error,
        solver_choice=SolverChoice("library", kernel),
    )
