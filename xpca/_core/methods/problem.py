"""The input and output of every method, and the eigendecomposition that two of them share."""

from collections.abc import Callable
from typing import NamedTuple

from xpca._backends.dispatch import Backend, select_fastest_solver
from xpca._core import eigen
from xpca._core.checks import Checks
from xpca._core.components.count import NComponents
from xpca._core.operator import StandardizedOperator
from xpca._core.scaling import Scaling
from xpca._core.spectrum import NOISE_FLOOR_FACTOR, SVD_FALLBACK_FACTOR, Spectrum
from xpca._lib.array import Array, cast, get_diagonal, get_namespace, is_on_host

FLOAT32_MIN_ORDER = 256  # a smaller unbatched matrix is solved in float64 even for float32 data

type PartialSolver = Callable[[Array, Problem], Diagonalization | None]


class Problem(NamedTuple):
    scaling: Scaling
    scatter: Array | None  # (..., m, m); None unless cross-products were accumulated
    build_operator: Callable[[Scaling, Array], StandardizedOperator]  # (scaling, total variance)
    n_components: NComponents
    solver: eigen.Solver
    backend: Backend
    checks: Checks
    unit_diagonal: bool  # whether every scaled variance is 1
    # Tried in order before the full eigensolver. They compute only `n_components` eigenvectors.
    partial_solvers: tuple[PartialSolver, ...] = ()


class Decomposition(NamedTuple):
    spectrum: Spectrum
    solver_choice: eigen.SolverChoice
    # (k, reorthogonalize) -> the first k eigenvectors, if the method omits them from `spectrum`.
    compute_vectors: Callable[[int, bool], Array] | None = None


class Diagonalization(NamedTuple):
    values: Array  # (..., r), descending and non-negative, in the dtype of the matrix
    vectors: Array  # (..., r, order), one eigenvector in each row
    relative_error: float  # the solver's error bound, relative to the largest eigenvalue
    solver_choice: eigen.SolverChoice


def diagonalize(matrix: Array, problem: Problem, *, may_be_badly_scaled: bool) -> Diagonalization:
    """Return the leading eigenpairs of a covariance or Gram matrix, up to its maximum rank."""
    xp, checks, rank = get_namespace(matrix), problem.checks, problem.scaling.statistics.rank
    matrix, synchronize = checks.fill_invalid(matrix, 0.0), is_on_host(matrix)
    if problem.partial_solvers:
        bits = xp.finfo(problem.scaling.statistics.dtype).bits
        needs_jacobi = may_be_badly_scaled and eigen.is_badly_scaled(get_diagonal(matrix), bits)
        for solve in () if needs_jacobi else problem.partial_solvers:
            if result := solve(matrix, problem):
                return result
    for candidate in _list_precision_candidates(matrix, problem, may_be_badly_scaled):
        choice = eigen.select_solver(
            candidate,
            problem.solver,
            problem.backend,
            may_be_badly_scaled=may_be_badly_scaled,
            synchronize=synchronize,
        )
        values, vectors = eigen.solve_eigenproblem(candidate, choice.kernel, checks)
        values, vectors = checks.fill_invalid(values), checks.fill_invalid(vectors)
        values = cast(xp.flip(values, axis=-1)[..., :rank], matrix.dtype)
        if choice.solver == "jacobi":
            error = 0.0
            break
        error = 8 * float(xp.finfo(candidate.dtype).eps)
        if candidate is matrix or _is_float32_sufficient(values, error, problem.n_components):
            break
    vectors = xp.flip(vectors, axis=-1)[..., :rank].mT
    return Diagonalization(xp.where(values <= 0.0, 0.0, values), vectors, error, choice)


def is_nearly_square(n: float, m: int) -> bool:
    """Return whether the smallest eigenvalues of n x m data are too near zero for float32."""
    return max(n, m) < 1.1 * min(n, m)


def _is_float32_sufficient(values: Array, relative_error: float, n_components: NComponents) -> bool:
    """Return whether all eigenvalues are resolved, and the requested ones by a safe factor."""
    error = relative_error * values[0]
    last_requested = values[n_components - 1 if isinstance(n_components, int) else 0]
    return bool(
        values[-1] > NOISE_FLOOR_FACTOR * error and last_requested > SVD_FALLBACK_FACTOR[32] * error
    )


def _list_precision_candidates(
    matrix: Array, problem: Problem, may_be_badly_scaled: bool
) -> list[Array]:
    """Return `matrix` in each dtype to try, in order, until one resolves every eigenvalue.

    The matrix of float32 data is solved in float32 only where that is substantially faster.
    """
    statistics = problem.scaling.statistics
    if matrix.dtype == statistics.dtype:
        return [matrix]
    is_batched, on_host = matrix.ndim > 2, is_on_host(matrix)
    if not is_batched and (
        not on_host
        or matrix.shape[-1] < FLOAT32_MIN_ORDER
        or is_nearly_square(statistics.row_count, statistics.squares.shape[-1])
    ):
        return [matrix]
    if may_be_badly_scaled and (not on_host or eigen.is_badly_scaled(get_diagonal(matrix), 32)):
        return [matrix]
    float32_matrix = cast(matrix, statistics.dtype)
    if not is_batched:
        return [float32_matrix, matrix]
    # Only Jacobi is as accurate as the data, and only its optimized kernels gain from float32.
    fastest_solver = select_fastest_solver(float32_matrix, problem.backend)
    solver = fastest_solver if problem.solver == "auto" else problem.solver
    return [float32_matrix if solver == "jacobi" and fastest_solver != "library" else matrix]
