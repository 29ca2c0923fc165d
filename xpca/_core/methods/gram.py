"""The Gram method, for wide matrices: ``Z @ Z.T`` has the nonzero eigenvalues of ``Z.T @ Z``."""

from functools import partial

from xpca._core.methods.problem import Decomposition, Problem, diagonalize
from xpca._core.operator import StandardizedOperator
from xpca._core.scaling import compute_scaled_variances
from xpca._core.spectrum import Spectrum
from xpca._lib.array import Array, cast, get_device, get_namespace, safe_divide, safe_sqrt
from xpca._lib.threads import limit_blas_threads


def decompose_gram(problem: Problem) -> Decomposition:
    variances, total = compute_scaled_variances(problem.scaling, problem.checks)
    problem.checks.raise_if_invalid(synchronize=False)
    operator = problem.build_operator(problem.scaling, total)
    gram = operator.compute_gram()
    with limit_blas_threads(4 * gram.shape[-1] ** 3):
        result = diagonalize(gram, problem, may_be_badly_scaled=False)
    values = result.values * total[..., None]
    eps = float(get_namespace(total).finfo(problem.scaling.statistics.dtype).eps)
    spectrum = Spectrum(
        values=values,
        vectors=None,
        variances=variances,
        total=total,
        rounding=variances * 0.0,
        solver_error=values[..., 0] * (16 * eps),
    )
    compute_vectors = partial(compute_right_vectors, problem, operator, result.vectors)
    return Decomposition(spectrum, result.solver_choice, compute_vectors)


def needs_reorthogonalization(values: Array, k: int | Array, problem: Problem) -> Array:
    """Return whether rounding errors of the leading components contaminate any of the first k."""
    xp = get_namespace(values)
    threshold = float(xp.finfo(problem.scaling.statistics.dtype).eps) ** (1 / 3) * values[..., :1]
    is_kept = xp.arange(values.shape[-1], device=get_device(values)) < k
    return xp.any((values <= threshold) & is_kept)


def compute_right_vectors(
    problem: Problem,
    operator: StandardizedOperator,
    left_vectors: Array,
    k: int,
    reorthogonalize: bool,
) -> Array:
    """Convert the first k eigenvectors (..., r, n) of ``Z @ Z.T`` to those of ``Z.T @ Z``."""
    xp, checks = get_namespace(left_vectors), problem.checks
    left_vectors = cast(left_vectors[..., :k, :], problem.scaling.gain.dtype)
    vectors = checks.fill_invalid(operator.left_multiply(left_vectors), 0.0)
    if reorthogonalize or checks.traced:
        orthonormal, _ = xp.linalg.qr(vectors.mT)
        return checks.fill_invalid(orthonormal.mT)
    norms = safe_sqrt(xp.sum(vectors * vectors, axis=-1, keepdims=True))
    return checks.fill_invalid(safe_divide(vectors, norms))
