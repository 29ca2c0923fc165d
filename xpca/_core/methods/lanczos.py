"""The iterative method, for the leading components: block Lanczos with thick restarts.

Each pass multiplies a block of vectors by the covariance matrix C. A component has converged when
``|C v - λ v| <= max(tolerance * λ, eps * λ1)``.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xpca._backends.dispatch import LIBRARY, select_kernel
from xpca._core import eigen
from xpca._core.components.count import NComponents, count_components
from xpca._core.methods.problem import Decomposition, Problem
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._core.scaling import compute_scaled_variances
from xpca._core.spectrum import Spectrum, estimate_variance_error
from xpca._lib.array import (
    Array,
    asarray_like,
    get_namespace,
    is_numpy,
    symmetrize_from_lower,
    to_host,
)
from xpca._lib.errors import ConvergenceError
from xpca._lib.threads import limit_blas_threads

TOLERANCE = {64: 1e-8, 32: 1e-5}  # relative residual, by float width
MAX_PASSES = 500
INITIAL_COMPONENT_COUNT = 10  # the first target if `n_components` is not an integer
COUNTING_TOLERANCE = 0.03  # relative residual at which Ritz values suffice to count components
# The basis holds as many blocks as fit in BASIS_BYTES, within these bounds.
MIN_BASIS_BLOCKS, MAX_BASIS_BLOCKS = 4, 12
BASIS_BYTES = 2**28
MAX_ORTHONORMALIZATION_STEPS = 8

# (k, remaining passes or None for a fresh start) -> whether Lanczos is cheaper than the fallback.
type CostPredicate = Callable[[int, float | None], bool]


def choose_block_size(k: int, max_size: int, *, narrow: bool = False) -> int:
    """Return the block size for k components, rounded up to the kernels' multiple of 8.

    Oversampling reduces the number of passes. If the cost of a pass is proportional to the block
    size, as for sparse data, `narrow` blocks are faster overall.
    """
    size = k // 4 + 1 if narrow else k + max(4, k // 8)
    return min(math.ceil(size / 8) * 8, max_size)


def estimate_pass_count(bits: int, k: int, block_size: int) -> float:
    """Return the expected number of passes for k eigenvalues that decay as 1 / i."""
    return 3 - math.log10(TOLERANCE[bits]) * 1.1 * math.sqrt(k / block_size)


class _RitzPairs(NamedTuple):
    """The current eigenpair estimates, in descending order."""

    values: np.ndarray
    coefficients: Array  # each row expresses one Ritz vector in the Lanczos basis
    residuals: np.ndarray


class BlockLanczos:
    """The state of an iteration for `target_count` components.

    The first block has `block_size` vectors: the rows of `initial_vectors`, then random ones.
    `uses_blas_threads` says that `apply_covariance` runs on BLAS's threads rather than on xpca's.
    """

    def __init__(
        self,
        apply_covariance: Callable[[Array], Array],
        initial_vectors: Array,
        block_size: int,
        target_count: int,
        problem: Problem,
        *,
        uses_blas_threads: bool = False,
    ) -> None:
        self._apply_covariance, self._problem = apply_covariance, problem
        self._xp, self._m = get_namespace(initial_vectors), initial_vectors.shape[-1]
        self._rng = np.random.default_rng(block_size)
        self.block_size, self.basis = block_size, initial_vectors[:0, :]
        self._monitored_count = choose_block_size(target_count, self._m)
        block_count = BASIS_BYTES // (8 * self._monitored_count * self._m)
        block_count = min(max(block_count, MIN_BASIS_BLOCKS), MAX_BASIS_BLOCKS)
        self.max_basis_size = self._monitored_count * block_count
        self._ritz: _RitzPairs | None = None
        self._projected_covariance = initial_vectors[:0, :0]
        self._coupled_start = 0  # the first basis vector that C couples to the next block
        capacity = min(self.max_basis_size + 2 * block_size, self._m)
        self._basis_buffer = np.empty((capacity, self._m)) if is_numpy(initial_vectors) else None
        self._flops_per_step: float = 4 * capacity * block_size * self._m
        if uses_blas_threads:
            self._flops_per_step = math.inf

        initial_count = min(block_size, initial_vectors.shape[0])
        random_vectors = self._draw_random_vectors(block_size - initial_count)
        block = self._xp.concat([initial_vectors[:initial_count, :], random_vectors])
        with limit_blas_threads(self._flops_per_step):
            self._block = self._orthonormalize(block, block @ block.mT)

    def run_pass(self) -> _RitzPairs:
        """Make one pass over the data, and return the updated estimates."""
        self.extend_basis()
        return self.compute_ritz_pairs()

    def extend_basis(self) -> None:
        """Add one block. A full basis is restarted from the result of `compute_ritz_pairs`."""
        if self.basis.shape[0]:
            with limit_blas_threads(self._flops_per_step):
                self._prepare_next_block()
        operator_product = self._apply_covariance(self._block)
        with limit_blas_threads(self._flops_per_step):
            self._project(operator_product)

    def _project(self, operator_product: Array) -> None:
        xp, previous_size = self._xp, self.basis.shape[0]
        self.basis = basis = self._write_basis(self._block, previous_size)
        # In exact arithmetic, the product is orthogonal to the earlier vectors. The rounding
        # errors in those directions are removed when the residual is orthonormalized.
        start, coupled = self._coupled_start, basis[self._coupled_start :, :]
        coefficients = operator_product @ coupled.mT
        zeros = xp.zeros_like(self._block[:, :start])
        new_rows, self._coupled_start = xp.concat([zeros, coefficients], axis=1), previous_size
        old_rows = xp.concat([self._projected_covariance, new_rows[:, :previous_size].mT], axis=1)
        self._projected_covariance = xp.concat([old_rows, new_rows])
        # Only the product with the newest block has a component outside the basis.
        self._residual_block = operator_product - coefficients @ coupled
        self._residual_gram = self._residual_block @ self._residual_block.mT

    def compute_ritz_pairs(self) -> _RitzPairs:
        """Solve the projected eigenproblem, and estimate the residuals."""
        xp, basis = self._xp, self.basis
        with limit_blas_threads(self._flops_per_step):
            symmetric = symmetrize_from_lower(self._projected_covariance)
            values, vectors = self._solve_eigenproblem(symmetric)
        self._ritz_values, coefficients = xp.flip(values, axis=-1), xp.flip(vectors, axis=-1).mT
        count = min(self._monitored_count, basis.shape[0])
        newest = coefficients[:count, basis.shape[0] - self._block.shape[0] :]
        squared_residuals = xp.sum((newest @ self._residual_gram) * newest, axis=-1)
        values, squared_residuals = to_host(
            xp.stack([self._ritz_values[:count], squared_residuals])
        ).clip(0)
        if basis.shape[0] >= self._m:  # the basis spans the whole space
            squared_residuals = np.zeros_like(squared_residuals)
        self._ritz = _RitzPairs(values, coefficients, np.sqrt(squared_residuals))
        return self._ritz

    def _prepare_next_block(self) -> None:
        """Orthonormalize the residual block, and restart if the basis has no space for it."""
        size = min(self.block_size, self._m - self.basis.shape[0])
        block, gram = self._residual_block, self._residual_gram
        if size < self.block_size:  # the block completes the space, so any vectors are suitable
            block = self._remove_basis_components(self._draw_random_vectors(size))
            gram = block @ block.mT
        self._block = self._orthonormalize(block, gram)
        is_full = self.basis.shape[0] + size > self.max_basis_size
        if is_full and self._m > self.max_basis_size + self.block_size:
            assert self._ritz is not None
            kept_count = self.max_basis_size // 2
            self.basis = self._write_basis(self._ritz.coefficients[:kept_count, :] @ self.basis, 0)
            identity = asarray_like(np.eye(kept_count), self.basis)
            self._projected_covariance = identity * self._ritz_values[:kept_count]
            self._coupled_start = 0

    def _write_basis(self, vectors: Array, start: int) -> Array:
        """Return the first `start` basis vectors followed by `vectors`; in place for NumPy."""
        if self._basis_buffer is None:
            return self._xp.concat([self.basis[:start, :], vectors])
        stop = start + len(vectors)
        self._basis_buffer[start:stop] = vectors
        return self._basis_buffer[:stop]

    def _orthonormalize(self, block: Array, gram: Array) -> Array:
        """Return orthonormal vectors that are orthogonal to the basis and span `block`."""
        xp, eps = self._xp, float(self._xp.finfo(block.dtype).eps)
        for step in range(MAX_ORTHONORMALIZATION_STEPS):
            values, vectors = self._solve_eigenproblem(gram)
            smallest, largest = to_host(xp.stack([values[0], values[-1]])).tolist()
            floor = max(largest * eps * 64, eps**4)
            block = (vectors / xp.sqrt(xp.where(values > floor, values, floor))).mT @ block
            if step > 0 and smallest > 0.25:
                return block
            # Two steps have amplified the small directions. Those still below the floor are
            # arbitrary; the others must stay in the span, or the residual estimates would be wrong.
            if step > 1 and smallest <= floor:
                random_vectors = self._draw_random_vectors(block.shape[0])
                block = xp.where((values > floor)[:, None], block, random_vectors)
            block = self._remove_basis_components(block)
            gram = block @ block.mT
        raise ConvergenceError(
            "The Lanczos basis could not be orthonormalized. Pass `method='covariance'` or "
            "`method='gram'`."
        )

    def _remove_basis_components(self, block: Array) -> Array:
        return block - (block @ self.basis.mT) @ self.basis

    def _draw_random_vectors(self, count: int) -> Array:
        return asarray_like(self._rng.random((count, self._m)) - 0.5, self.basis)

    def _solve_eigenproblem(self, matrix: Array) -> tuple[Array, Array]:
        kernel = select_kernel(LIBRARY, matrix, self._problem.backend)
        return eigen.solve_eigenproblem(matrix, kernel, self._problem.checks)


def decompose_lanczos(
    problem: Problem, is_cheaper: CostPredicate, *, narrow: bool
) -> Decomposition | None:
    """Compute the components that `n_components` keeps; None once another method is cheaper."""
    n_components, statistics = problem.n_components, problem.scaling.statistics
    variances, total = compute_scaled_variances(problem.scaling, problem.checks)
    problem.checks.raise_if_invalid()
    m, limits = variances.shape[-1], get_namespace(total).finfo(statistics.dtype)
    tolerance, eps = TOLERANCE[limits.bits], float(limits.eps)
    apply_covariance = problem.build_operator(problem.scaling, total).apply_covariance
    target_count = min(INITIAL_COMPONENT_COUNT, statistics.rank)
    if isinstance(n_components, int):
        target_count = n_components
    no_vectors = asarray_like(np.empty((0, m)), total)
    residual_history: list[float] = []  # the largest residual over its limit, for each pass

    def start_iteration(initial_vectors: Array) -> BlockLanczos:
        residual_history.clear()
        block_size = choose_block_size(target_count, m, narrow=narrow)
        return BlockLanczos(apply_covariance, initial_vectors, block_size, target_count, problem)

    lanczos, pass_count = start_iteration(no_vectors), 0.0
    while True:
        pass_count += lanczos.block_size / choose_block_size(target_count, m)
        if pass_count > MAX_PASSES:
            if not is_cheaper(target_count, math.inf):
                return None
            raise ConvergenceError(
                f"The iterative method did not converge in {MAX_PASSES} passes, because many "
                "eigenvalues are nearly equal. Increase `n_components`, or pass "
                "`method='covariance'` or `method='gram'`."
            )
        ritz = lanczos.run_pass()
        if len(ritz.values) < target_count:
            continue
        ratios, floor = ritz.values[:target_count], eps * ritz.values[0]
        k, required_count = _count_required_components(n_components, ratios, statistics)
        is_countable = (ritz.residuals[:target_count] <= COUNTING_TOLERANCE * ratios + floor).all()
        if required_count > target_count and is_countable:
            target_count = min(max(2 * target_count, required_count), statistics.rank)
            if not is_cheaper(target_count, None):
                return None
            reused_count = 0 if narrow else len(ratios)
            lanczos = start_iteration(ritz.coefficients[:reused_count, :] @ lanczos.basis)
            continue
        max_residuals = np.maximum(tolerance * ratios, floor)[:required_count]
        residual_history.append(float((ritz.residuals[: len(max_residuals)] / max_residuals).max()))
        if residual_history[-1] <= 1:
            if not may_miss_repeated_eigenvalues(ratios[:required_count], lanczos.block_size):
                break
            narrow = False
            lanczos = start_iteration(no_vectors)
        elif (
            pass_count > 3
            and len(residual_history) > 3
            and not is_cheaper(target_count, _estimate_remaining_passes(residual_history))
        ):
            return None

    values = asarray_like(ratios[:k], total) * total
    vectors = ritz.coefficients[:k, :] @ lanczos.basis
    spectrum = Spectrum(
        values=values,
        vectors=vectors,
        variances=variances,
        total=total,
        rounding=estimate_variance_error(variances, statistics.dtype),
        solver_error=values[0] * (8 * eps),
    )
    kernel = select_kernel(LIBRARY, vectors[:, :k], problem.backend)
    return Decomposition(spectrum, eigen.SolverChoice("library", kernel))


def may_miss_repeated_eigenvalues(values: np.ndarray, block_size: int) -> bool:
    """Return whether an eigenvalue has `block_size` copies, the most that a block can find."""
    run_count = len(values) - block_size
    if run_count <= 0:
        return False
    return bool((values[block_size - 1 : -1] >= values[:run_count] * (1 - 1e-3)).any())


def _estimate_remaining_passes(residual_history: list[float]) -> float:
    """Extrapolate the recent convergence rate, or the overall rate if that is higher."""
    latest = residual_history[-1]
    rate = max(
        math.log(residual_history[-1 - lag] / latest) / lag
        for lag in (2, len(residual_history) - 2)
    )
    return min(math.log(latest) / max(rate, 0.1) * 0.85, 100)  # 0.85: convergence is superlinear


def _count_required_components(
    n_components: NComponents, ratios: np.ndarray, statistics: ColumnStatistics
) -> tuple[int, int]:
    """Return k and the number of eigenvalues that confirm it (a lower bound beyond `ratios`)."""
    if isinstance(n_components, int):
        return n_components, n_components
    _, max_count = count_components(
        n_components, asarray_like(ratios, statistics.shift), statistics
    )
    k = int(max_count)
    if k < len(ratios) or k == statistics.rank:
        return k, min(k + 1, statistics.rank)
    shortfall = max(n_components - ratios.sum(), 0) if isinstance(n_components, float) else 0.0
    return k, k + 1 + int(min(shortfall / max(ratios[-1], 1e-300), statistics.rank))
