"""Eigensolver selection and error reporting."""

from typing import Literal, NamedTuple, get_args

import numpy as np

from xpca._backends import dispatch
from xpca._backends.contract import EigenResult
from xpca._backends.frameworks.derivatives import as_eigenpairs_of
from xpca._core.checks import BatchIndex, Checks
from xpca._lib.array import Array, get_diagonal, get_namespace, is_known_true, is_numpy, to_host
from xpca._lib.errors import ConvergenceError
from xpca._lib.tracing import detach, is_traced
from xpca._lib.validation import validate_choice

type Solver = Literal["auto", "jacobi", "library"]
SOLVERS = get_args(Solver.__value__)

# A library solver's error is proportional to the largest eigenvalue. At this ratio of diagonal
# entries, the smallest eigenvalues have ten correct digits in float64, or four in float32.
MAX_DIAGONAL_RATIO = {64: 1e6, 32: 1e3}
# Above this order, Jacobi's higher cost is accepted only if most eigenvalues would be lost.
JACOBI_MAX_ORDER = 400


class SolverChoice(NamedTuple):
    solver: str  # a key of `dispatch.SOLVERS`
    kernel: dispatch.Kernel
    retry_with_jacobi: Array | bool = False  # an unevaluated `is_badly_scaled` result


def validate_solver(solver: Solver) -> None:
    validate_choice("solver", solver, SOLVERS)


def is_badly_scaled(diagonals: Array, bits: int) -> Array:
    """Return, as a 0-d array, whether any of the `diagonals` (..., m) spans too wide a range."""
    xp, m, max_ratio = get_namespace(diagonals), diagonals.shape[-1], MAX_DIAGONAL_RATIO[bits]
    if is_numpy(diagonals) and diagonals.size > 2**10:  # NumPy reduces a short last axis slowly
        diagonals = np.asfortranarray(diagonals)
    largest = xp.max(diagonals, axis=-1, keepdims=True)
    is_large = diagonals >= largest / max_ratio
    if is_known_true(is_large):
        return np.False_
    is_nonnegative = xp.all(diagonals >= 0, axis=-1)
    if m <= JACOBI_MAX_ORDER:
        is_small = (diagonals > 0) & ~is_large
        return xp.any(is_nonnegative & xp.any(is_small, axis=-1))
    is_negligible = (diagonals > 0) & (diagonals < largest / max_ratio**2)
    return xp.any(is_nonnegative & (xp.count_nonzero(is_negligible, axis=-1) > m // 2))


def select_solver(
    matrix: Array,
    solver: Solver,
    backend: dispatch.Backend,
    *,
    may_be_badly_scaled: bool,
    synchronize: bool,
) -> SolverChoice:
    """Select the solver for `matrix` (..., m, m).

    Without `synchronize`, the matrix is assumed to be well scaled, and the caller evaluates
    `retry_with_jacobi` later.
    """
    name = dispatch.select_fastest_solver(matrix, backend) if solver == "auto" else solver
    retry_with_jacobi = False
    if solver == "auto" and name != "jacobi" and may_be_badly_scaled and not is_traced(matrix):
        bits = get_namespace(matrix).finfo(matrix.dtype).bits
        needs_jacobi = is_badly_scaled(get_diagonal(matrix), bits)
        if not synchronize:
            retry_with_jacobi = needs_jacobi
        elif needs_jacobi:
            name = "jacobi"
    kernel = dispatch.select_kernel(dispatch.SOLVERS[name], matrix, backend)
    return SolverChoice(name, kernel, retry_with_jacobi)


def solve_eigenproblem(
    matrix: Array, kernel: dispatch.Kernel, checks: Checks
) -> tuple[Array, Array]:
    """Return ascending eigenvalues and column eigenvectors. Failures are recorded in `checks`."""

    def make_error(batch_index: BatchIndex) -> Exception:
        nonfinite = np.argwhere(np.tril(~np.isfinite(to_host(matrix[(*batch_index, ...)]))))
        if len(nonfinite):
            row, column = nonfinite[0].tolist()
            return ValueError(
                f"The matrix is not finite in row {row}, column {column} (counting from 0)."
            )
        return ConvergenceError("The eigensolver did not converge. Try a different `solver`.")

    result: EigenResult = kernel.run(detach(matrix))
    checks.require(result.converged, make_error)
    return as_eigenpairs_of(matrix, result.values, result.vectors)
