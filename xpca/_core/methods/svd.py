"""The SVD method, for very small eigenvalues: decompose the R factor of Z, without squaring it."""

from functools import partial

import numpy as np

from xpca._backends.dispatch import JACOBI, Kernel, select_kernel
from xpca._backends.frameworks.derivatives import as_eigenpairs_of
from xpca._core import eigen
from xpca._core.methods.gram import compute_right_vectors
from xpca._core.methods.problem import Decomposition, Problem
from xpca._core.scaling import Scaling, compute_scaled_variances
from xpca._core.spectrum import Spectrum, estimate_variance_error
from xpca._lib.array import Array, asarray_like, get_namespace
from xpca._lib.tracing import detach, is_tracked

JACOBI_ROUND_COUNT = 3  # each round resolves eigenvalues that are about 1 / eps times smaller
LIBRARY_SVD = Kernel("svd", lambda matrix: True, "")


def decompose_svd(problem: Problem, wide: bool) -> Decomposition:
    """Compute the spectrum from the QR factorization of Z, or of ``Z.T`` if the data is `wide`."""
    scaling, checks, rank = problem.scaling, problem.checks, problem.scaling.statistics.rank
    variances, total = compute_scaled_variances(scaling, checks)
    checks.raise_if_invalid(synchronize=False)
    xp, operator = get_namespace(total), problem.build_operator(scaling, total)
    r_factor = operator.compute_transposed_qr_r() if wide else operator.compute_qr_r()
    r_factor = checks.fill_invalid(r_factor, 0.0)
    requires_derivative, r_factor = is_tracked(r_factor), detach(r_factor)

    limits = xp.finfo(total.dtype)
    use_jacobi = problem.solver == "jacobi" or (
        problem.solver == "auto"
        and not (wide or checks.traced)
        and bool(eigen.is_badly_scaled(variances, limits.bits))
    )
    if use_jacobi:
        choice = eigen.SolverChoice("jacobi", select_kernel(JACOBI, r_factor, problem.backend))
        ratios, vectors = _compute_jacobi_svd(r_factor, choice.kernel, problem)
    else:
        choice = eigen.SolverChoice("library", LIBRARY_SVD)
        _, singular_values, vectors = xp.linalg.svd(r_factor, full_matrices=False)
        ratios = singular_values * singular_values
    if requires_derivative:
        # QR and SVD are not differentiable at repeated or zero singular values; eigh's rule is.
        if wide:
            product = operator.compute_gram()
        else:
            product = operator.apply_covariance(asarray_like(np.eye(variances.shape[-1]), total))
        ratios, columns = as_eigenpairs_of(checks.fill_invalid(product, 0.0), ratios, vectors.mT)
        vectors = columns.mT
    values = checks.fill_invalid(ratios[..., :rank]) * total[..., None]
    vectors = vectors[..., :rank, :]

    relative_error = 0.0 if use_jacobi and not wide else (32 * float(limits.eps)) ** 2
    spectrum = Spectrum(
        values=values,
        vectors=None if wide else checks.fill_invalid(vectors),
        variances=variances,
        total=total,
        rounding=estimate_input_error(scaling, variances),
        solver_error=values[..., 0] * relative_error,
    )
    if wide:
        return Decomposition(
            spectrum, choice, partial(compute_right_vectors, problem, operator, vectors)
        )
    return Decomposition(spectrum, choice)


def estimate_input_error(scaling: Scaling, variances: Array) -> Array:
    """Return the variance (..., m) due to rounding of the input, which grows with its magnitude."""
    xp, statistics = get_namespace(variances), scaling.statistics
    magnitude = xp.maximum(
        xp.abs(statistics.to_units(statistics.minimum)),
        xp.abs(statistics.to_units(statistics.maximum)),
    )
    magnitude = xp.where(statistics.is_empty, 0.0, magnitude)
    error = (8 * float(xp.finfo(statistics.dtype).eps) * magnitude * scaling.gain) ** 2
    return xp.minimum(error, estimate_variance_error(variances, statistics.dtype))


def _compute_jacobi_svd(matrix: Array, kernel: Kernel, problem: Problem) -> tuple[Array, Array]:
    """Return squared singular values in descending order, and right singular vectors in rows.

    The columns are rotated until they are orthogonal. Each round leaves a graded cross-product
    matrix, whose eigenvalues Jacobi's method computes to high relative accuracy.
    """
    xp, total_rotation = get_namespace(matrix), None
    for _ in range(JACOBI_ROUND_COUNT):
        values, rotation = eigen.solve_eigenproblem(matrix.mT @ matrix, kernel, problem.checks)
        matrix = matrix @ rotation
        total_rotation = rotation if total_rotation is None else total_rotation @ rotation
    return xp.flip(xp.where(values > 0, values, 0.0), axis=-1), xp.flip(total_rotation, axis=-1).mT
