"""Decide whether a decomposition resolves the components that are selected from it."""

from collections.abc import Callable
from typing import NamedTuple

from xpca._core.components.count import count_components
from xpca._core.eigen import JACOBI_MAX_ORDER, is_badly_scaled
from xpca._core.methods.gram import needs_reorthogonalization
from xpca._core.methods.problem import Decomposition, Problem
from xpca._core.moments.accumulation import fits_in_memory
from xpca._core.moments.moments import Moments
from xpca._core.spectrum import (
    NOISE_FLOOR_FACTOR,
    SAFE_EIGENVALUE_RATIO,
    SVD_FALLBACK_FACTOR,
    Spectrum,
)
from xpca._data.source import Source
from xpca._fit.method_selection import get_unsupported_reason
from xpca._lib.array import Array, get_namespace, is_numpy


class AccuracyCheck(NamedTuple):
    """The number of selected components, and the reasons to distrust them."""

    component_counts: int | Array  # for each batch element
    max_count: int
    retry_with_jacobi: bool  # the eigensolver lost small eigenvalues that Jacobi would keep
    is_badly_scaled: bool  # only the covariance method with Jacobi resolves these columns
    is_unresolved: bool  # a selected eigenvalue is at the level of the rounding error
    unresolved_elements: Array | bool  # the same for each batch element
    needs_reorthogonalization: bool


def check_accuracy(
    method: str,
    decomposition: Decomposition,
    problem: Problem,
    is_automatic: bool,
    may_use_svd: Callable[[], bool],
) -> AccuracyCheck:
    """Evaluate all accuracy checks with one device-to-host synchronization."""
    spectrum, checks = decomposition.spectrum, problem.checks
    if method == "iterative":  # it returns exactly the selected components
        counts = max_count = spectrum.values.shape[-1]
    elif isinstance(problem.n_components, int):
        counts = max_count = problem.n_components
    else:
        counts, max_count = count_components(
            problem.n_components, spectrum.rates, problem.scaling.statistics
        )
    is_checked = method != "svd" and not checks.traced
    unresolved_elements = is_checked and _find_unresolved(spectrum, counts, problem, may_use_svd)
    has_deferred_vectors = decomposition.compute_vectors is not None
    max_count, retry, badly_scaled, unresolved, reorthogonalize = checks.evaluate(
        max_count,
        decomposition.solver_choice.retry_with_jacobi,
        is_checked and is_automatic and method != "covariance" and _requires_jacobi(problem),
        unresolved_elements is not False
        and get_namespace(spectrum.values).any(unresolved_elements),
        has_deferred_vectors and needs_reorthogonalization(spectrum.values, max_count, problem),
    )
    return AccuracyCheck(
        component_counts=counts,
        max_count=max_count,
        retry_with_jacobi=bool(retry),
        is_badly_scaled=bool(badly_scaled),
        is_unresolved=bool(unresolved),
        unresolved_elements=unresolved_elements,
        needs_reorthogonalization=bool(reorthogonalize),
    )


def can_use_svd(source: Source, moments: Moments, is_automatic: bool) -> bool:
    """Return whether the fit may escalate to the SVD."""
    missing = moments._missing
    if missing == "pairwise" and moments._pairs is None:  # no value is missing
        missing = "raise"
    order = min(source.row_count or 0, len(source.columns.indices))
    return (
        is_automatic
        and fits_in_memory(order)
        and not get_unsupported_reason(source, "svd", missing)
    )


def _requires_jacobi(problem: Problem) -> Array | bool:
    """Return whether some columns are so small that only Jacobi keeps their relative accuracy."""
    statistics, gain = problem.scaling.statistics, problem.scaling.gain
    if problem.unit_diagonal or gain.shape[-1] > JACOBI_MAX_ORDER:
        return False
    return is_badly_scaled(statistics.squares * gain * gain, 64)


def _find_unresolved(
    spectrum: Spectrum, counts: int | Array, problem: Problem, may_use_svd: Callable[[], bool]
) -> Array | bool:
    """Return in which batch elements a selected eigenvalue is too close to its rounding error.

    The threshold is conservative if the SVD can follow, and tight if only a warning can.
    """
    values, statistics = spectrum.values, problem.scaling.statistics
    is_host_vector = is_numpy(values) and values.ndim == 1
    if is_host_vector and values[counts - 1] > SAFE_EIGENVALUE_RATIO * values[0]:
        return False  # the common case
    xp = get_namespace(values)
    factor: float = NOISE_FLOOR_FACTOR
    if may_use_svd():
        factor = SVD_FALLBACK_FACTOR[xp.finfo(statistics.dtype).bits]
    is_unresolved = spectrum.has_unresolved_components(counts, statistics.varies, factor)
    return is_unresolved & problem.checks.valid
