"""The covariance method, for tall matrices: diagonalize the m x m covariance matrix."""

from xpca._core.methods.problem import Decomposition, Problem, diagonalize
from xpca._core.scaling import compute_scaled_covariance
from xpca._core.spectrum import Spectrum, estimate_variance_error
from xpca._lib.array import get_diagonal


def decompose_covariance(problem: Problem) -> Decomposition:
    covariance, total = compute_scaled_covariance(problem.scatter, problem.scaling, problem.checks)
    variances = get_diagonal(covariance) + 0.0  # copy: a view would keep the matrix alive
    result = diagonalize(covariance, problem, may_be_badly_scaled=not problem.unit_diagonal)
    spectrum = Spectrum(
        values=result.values,
        vectors=result.vectors,
        variances=variances,
        total=total,
        rounding=estimate_variance_error(variances, problem.scaling.statistics.dtype),
        solver_error=result.values[..., 0] * result.relative_error,
    )
    return Decomposition(spectrum, result.solver_choice)
