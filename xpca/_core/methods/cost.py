"""Estimated run time of each method, in nanoseconds, on the CPU or on a given GPU.

`benchmarks/methods.py` fits the CPU constants and tests the resulting choices. The GPU estimates
are derived from the bandwidth and arithmetic rates of the card.
"""

import math
from typing import NamedTuple

from xpca._backends.card import HOST_TO_DEVICE_BANDWIDTH, LAUNCH_SECONDS, Card
from xpca._backends.dispatch import prefers_leading_solver
from xpca._core.components.count import NComponents
from xpca._core.methods import partial
from xpca._core.methods.lanczos import (
    INITIAL_COMPONENT_COUNT,
    choose_block_size,
    estimate_pass_count,
)
from xpca._core.methods.problem import is_nearly_square

# Nanoseconds for float64 on two cores. The first four are halved for float32.
READ_COST = 0.89  # per element
PRODUCT_COST = 0.014  # per pair of elements that is multiplied
VECTOR_COST = 0.032  # per element and Lanczos vector
EIGH_CUBIC_COST, EIGH_QUADRATIC_COST = 0.036, 97.0  # times powers of the order
LEADING_CUBIC_COST, LEADING_QUADRATIC_COST = 0.019, 50.0  # the same, for only k eigenvectors
MATRIX_COST, SPARSE_MATRIX_COST = 3.7, 12.0  # per entry of the covariance or Gram matrix
BASIS_COST = 2.2  # per column and pair of Lanczos vectors, in one pass
PARTIAL_BASIS_COST = 0.17  # the same over all steps of the partial eigensolver
PASS_OVERHEAD, STEP_OVERHEAD = 600_000.0, 490_000.0  # of Lanczos on the data, and on that matrix
SPARSE_ENTRY_COST = 2.4  # of a stored entry, in dense elements
SPARSE_PRODUCT_COST, SPARSE_CACHE_COST = 0.061, 0.00036  # per stored pair, and times the order

GPU_LAUNCHES_PER_PASS = 100
# A rule other than a count may need many more components than the iteration starts with.
UNKNOWN_COUNT_PENALTY = 8
# Nanoseconds. A smaller saving does not justify a model that lacks the other eigenvalues.
MIN_ITERATIVE_SAVING = 3.5e6


class ProblemShape(NamedTuple):
    n: float  # infinity if unknown
    m: int
    bits: int  # of the working dtype
    density: float | None = None  # of a sparse matrix
    read_cost: float = 0.0  # further nanoseconds to load an element, as from a file
    batch_size: int = 1
    card: Card | None = None  # the GPU that computes, if any
    is_offloaded: bool = False  # whether each pass sends the data to that GPU
    offloads_only_covariance: bool = False  # as for ``device="auto"``
    allows_partial: bool = False  # whether the leading eigenpairs suffice
    selected_only: bool = False  # as in `FitConfig`

    @property
    def prefers_narrow_blocks(self) -> bool:
        """Whether the cost of a Lanczos pass is proportional to its number of vectors."""
        return self.density is not None and not self.read_cost and not self.is_offloaded

    @property
    def size(self) -> float:
        return self.n * self.m

    @property
    def relative_size(self) -> float:
        """The CPU cost of reading this matrix, relative to a dense one of its shape."""
        return 1 if self.density is None else self.density * SPARSE_ENTRY_COST

    def get_card(self, method: str) -> Card | None:
        return None if self.offloads_only_covariance and method != "covariance" else self.card


def rank_methods(shape: ProblemShape, n_components: NComponents, methods: list[str]) -> list[str]:
    """Return the fastest of `methods`, followed by a fallback if that is "iterative"."""
    if math.isinf(shape.n):
        return methods[:1]
    k = n_components if isinstance(n_components, int) else INITIAL_COMPONENT_COUNT
    costs = {method: estimate_cost(shape, method, k) for method in methods}
    if "iterative" in costs and not isinstance(n_components, int):
        costs["iterative"] *= UNKNOWN_COUNT_PENALTY
    if "iterative" in costs and not shape.selected_only:
        costs["iterative"] += MIN_ITERATIVE_SAVING
    order = sorted(methods, key=costs.__getitem__)
    return order[:2] if order[0] == "iterative" else order[:1]


def estimate_cost(shape: ProblemShape, method: str, k: int) -> float:
    """Return the cost of finding k components by "covariance", "gram" or "iterative"."""
    if card := shape.get_card(method):
        cost = 1e9 * _estimate_gpu_seconds(shape, card, method)
    else:
        cost = _estimate_cpu_cost(shape, method, k)
    if method == "iterative":
        cost += _count_passes(shape, k) * estimate_pass_cost(shape, k)
    else:
        cost += min(
            estimate_direct_solver(shape, method, k), estimate_partial_solver(shape, method, k)
        )
    return cost + shape.size * shape.read_cost


def prefers_partial_solver(shape: ProblemShape, method: str, k: int) -> bool:
    """Return whether Lanczos on the matrix of "covariance" or "gram" beats a direct solver."""
    return estimate_partial_solver(shape, method, k) < estimate_direct_solver(shape, method, k)


def _get_solver_card(shape: ProblemShape, method: str) -> Card | None:
    """The Gram matrix of host data is returned to the host."""
    return None if shape.is_offloaded and method == "gram" else shape.get_card(method)


def estimate_direct_solver(shape: ProblemShape, method: str, k: int) -> float:
    """Return the cost of all eigenvalues and at least k eigenvectors."""
    order = shape.m if method == "covariance" else shape.n
    if card := _get_solver_card(shape, method):
        return 1e9 * card.estimate_eigh_seconds(order, shape.batch_size)
    if prefers_leading_solver(order, k, shape.batch_size, has_scipy=shape.selected_only):
        return order * order * (LEADING_CUBIC_COST * (order + 2 * k) + LEADING_QUADRATIC_COST)
    dtype_factor = 1 if is_nearly_square(shape.n, shape.m) else shape.bits / 64
    return _estimate_cpu_eigh(order) * dtype_factor


def estimate_partial_solver(shape: ProblemShape, method: str, k: int) -> float:
    """Return the cost of Lanczos on the formed matrix, or infinity if it does not apply."""
    order = shape.m if method == "covariance" else shape.n
    min_order = partial.SELECTED_ONLY_MIN_ORDER if shape.selected_only else partial.MIN_ORDER
    if not (shape.allows_partial and min_order <= order < math.inf):
        return math.inf
    card = _get_solver_card(shape, method)
    block_size = partial.choose_partial_block_size(k, int(order), is_on_cpu=card is None)
    basis_size = partial.estimate_basis_size(shape.bits, k, block_size)
    if basis_size > partial.MAX_BASIS_FRACTION * order:
        return math.inf
    step_count = basis_size / block_size
    if card:
        product_seconds = 2 * order * order * basis_size / card.get_gemm_rate(shape.bits // 8)
        step_seconds = 2 * card.estimate_eigh_seconds(block_size)
        step_seconds += GPU_LAUNCHES_PER_PASS * LAUNCH_SECONDS
        ritz_seconds = 2 * card.estimate_eigh_seconds(basis_size)
        return 1e9 * (product_seconds + step_count * step_seconds + ritz_seconds)
    product_cost = order * order * (step_count * READ_COST + basis_size * VECTOR_COST) / 2
    basis_cost = PARTIAL_BASIS_COST * order * basis_size**2
    step_cost = product_cost * shape.bits / 64 + basis_cost + step_count * STEP_OVERHEAD
    return step_cost + 2 * _estimate_cpu_eigh(basis_size)


def estimate_pass_cost(shape: ProblemShape, k: int) -> float:
    """Return the cost of one pass of the iterative method for k components."""
    block_size = choose_block_size(k, shape.m, narrow=shape.prefers_narrow_blocks)
    basis_size = min(  # on average, as the basis grows
        6 * choose_block_size(k, shape.m), 0.6 * block_size * _count_passes(shape, k)
    )
    if card := shape.get_card("iterative"):
        cost = 1e9 * _estimate_gpu_pass_seconds(shape, card, block_size, basis_size)
    else:
        dtype_factor = shape.bits / 64
        element_cost = (READ_COST + VECTOR_COST * block_size) * shape.relative_size * dtype_factor
        basis_cost = BASIS_COST * shape.m * block_size * (basis_size / 6 + 8)
        cost = shape.size * element_cost + basis_cost + _estimate_cpu_eigh(basis_size)
        cost += PASS_OVERHEAD
    return cost + shape.size * shape.read_cost


def _count_passes(shape: ProblemShape, k: int) -> float:
    block_size = choose_block_size(k, shape.m, narrow=shape.prefers_narrow_blocks)
    max_count = min(shape.n, shape.m) / block_size + 1  # The basis then spans the rows.
    return min(estimate_pass_count(shape.bits, k, block_size), max_count)


def _estimate_cpu_cost(shape: ProblemShape, method: str, k: int) -> float:
    """Return the cost of `method`, apart from loading, eigensolvers and Lanczos passes."""
    order: float
    dtype_factor, overhead = shape.bits / 64, PASS_OVERHEAD / shape.batch_size
    effective_size = shape.size * shape.relative_size * dtype_factor
    if method == "iterative":
        return effective_size * READ_COST + overhead
    if method == "covariance":
        order, element_cost = shape.m, READ_COST
    else:
        order, element_cost, overhead = shape.n, 3 * READ_COST + VECTOR_COST * k / 2, 2 * overhead
    if shape.density is None:
        pair_cost, matrix_cost = PRODUCT_COST * dtype_factor, MATRIX_COST
    else:  # Each product is added in float64 at a scattered address, so the cache size matters.
        pair_cost = (SPARSE_PRODUCT_COST + SPARSE_CACHE_COST * order) * shape.density**2
        matrix_cost = SPARSE_MATRIX_COST
    product_cost = order * (shape.size * pair_cost + order * matrix_cost)
    return effective_size * element_cost + product_cost + overhead


def _estimate_cpu_eigh(order: float) -> float:
    return order * order * (EIGH_CUBIC_COST * order + EIGH_QUADRATIC_COST)


def _estimate_gpu_seconds(shape: ProblemShape, card: Card, method: str) -> float:
    """Return the time of `method`, apart from loading, eigensolvers and Lanczos passes."""
    itemsize = shape.bits // 8
    copy_seconds = shape.size * itemsize / card.bandwidth
    read_seconds = _estimate_gpu_read_seconds(shape, card)
    if method == "iterative":
        return read_seconds
    expand_seconds = 0.0 if shape.density is None else copy_seconds
    if method == "covariance":
        order = shape.m
        seconds = card.estimate_moments_seconds(shape.n, order, itemsize) + expand_seconds
        seconds += read_seconds if shape.is_offloaded else 0
    else:  # three reads, of which two write standardized blocks
        order = int(shape.n)
        seconds = card.estimate_moments_seconds(shape.m, order, itemsize)
        seconds += 3 * (read_seconds + copy_seconds) + 2 * expand_seconds
    return seconds


def _estimate_gpu_pass_seconds(
    shape: ProblemShape, card: Card, block_size: int, basis_size: float
) -> float:
    itemsize = shape.bits // 8
    if shape.density is None:  # write a standardized block, and read it in two products
        traffic_seconds = 3 * shape.size * itemsize / card.bandwidth
        gemm_seconds = 4 * shape.size * block_size / card.get_gemm_rate(itemsize)
        product_seconds = traffic_seconds + gemm_seconds
    else:  # per entry and vector, one gathered value and one 8-byte atomic addition
        entry_count = shape.size * shape.density
        product_seconds = entry_count * block_size * (itemsize + 8) / card.bandwidth
    basis_seconds = 12 * shape.m * block_size * basis_size / card.float64_rate
    eigh_seconds = card.estimate_eigh_seconds(basis_size) + 2 * card.estimate_eigh_seconds(
        block_size
    )
    overhead_seconds = eigh_seconds + GPU_LAUNCHES_PER_PASS * LAUNCH_SECONDS
    read_seconds = _estimate_gpu_read_seconds(shape, card)
    return read_seconds + product_seconds + basis_seconds + overhead_seconds


def _estimate_gpu_read_seconds(shape: ProblemShape, card: Card) -> float:
    itemsize = shape.bits // 8
    element_bytes = itemsize if shape.density is None else shape.density * (itemsize + 4)
    bandwidth = HOST_TO_DEVICE_BANDWIDTH if shape.is_offloaded else card.bandwidth
    overhead_seconds = GPU_LAUNCHES_PER_PASS * LAUNCH_SECONDS / 4 / shape.batch_size
    return shape.size * element_bytes / bandwidth + overhead_seconds
