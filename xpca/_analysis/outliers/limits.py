"""Control limits of Hotelling's T² and of the squared prediction error (SPE) for normal rows."""

__lazy_modules__ = ["scipy"]

import math
from typing import NamedTuple

import numpy as np
import scipy

from xpca._lib.array import Array, get_namespace, get_working_dtype, to_host
from xpca._model.state import ModelState

# Below this value of h0, the Jackson-Mudholkar approximation is inaccurate.
MIN_JACKSON_MUDHOLKAR_EXPONENT = 0.1
# A kept eigenvalue this many times the residual variance acts as an infinite one.
MAX_KEPT_EIGENVALUE_RATIO = 1e3
# Trapezoidal rule in log(y). Its error, exp(-pi**2 / step), is about 2e-11.
QUADRATURE_STEP = 0.4
QUADRATURE_NODES = np.exp(np.arange(-25, 45, QUADRATURE_STEP))


class LeaveOneOutResidual(NamedTuple):
    """The residual of a row after projection on components that were fitted without it."""

    mean: float  # the expected SPE
    weights: np.ndarray  # proportional to its variance along each discarded component


def compute_t2_limit(sample_size: float, component_count: int, level: float, fitted: bool) -> float:
    """Return the `level` quantile of T², for a fitted row or for a new row."""
    n, k = sample_size, component_count
    if fitted:
        if n <= k + 1:  # Every fitted row has the same T².
            return math.inf
        return float((n - 1) ** 2 / n * scipy.special.betaincinv(k / 2, (n - k - 1) / 2, level))
    if n <= k:
        return math.inf
    return float(k * (n * n - 1) / (n * (n - k)) * scipy.special.fdtri(k, n - k, level))


def compute_spe_limit(
    state: ModelState, rows: Array, sample_size: float, level: float, fitted: bool
) -> float:
    """Return the `level` quantile of the SPE. `rows` has the dtype of the rows to be tested."""
    noise_floor = _estimate_spe_noise_floor(state, rows)
    eigenvalues = _complete_eigenvalues(state, noise_floor)
    kept, discarded = np.split(eigenvalues, [state.component_count])
    variances = to_host(state.spectrum.variances)
    residual_rank = int(np.count_nonzero(variances)) - len(kept)
    if not fitted and residual_rank > 0 and sample_size < len(kept) + 2:
        return math.inf  # No degrees of freedom remain to estimate the residual variance.
    if discarded.sum() <= noise_floor or residual_rank <= 0:
        return noise_floor
    # Work relative to the largest discarded eigenvalue, so that powers stay in range.
    unit = float(discarded[0])
    if fitted:
        limit = _compute_fitted_row_limit(discarded / unit, level)
    else:
        kept = np.minimum(kept, MAX_KEPT_EIGENVALUE_RATIO * discarded.sum())
        limit = _compute_new_row_limit(
            kept / unit, discarded / unit, residual_rank, sample_size, level
        )
        if sample_size > 3 and np.allclose(variances[variances > 0], 1, rtol=1e-4):
            # A new row's z-score has a t distribution, since the scale was estimated.
            limit *= (sample_size - 1) / (sample_size - 3)
    return max(limit * unit, noise_floor)


def _complete_eigenvalues(state: ModelState, noise_floor: float) -> np.ndarray:
    """Return all eigenvalues, with the least favorable values for any that were not computed."""
    eigenvalues = to_host(state.spectrum.values).astype(float)
    if len(eigenvalues) >= state.statistics.rank:
        return eigenvalues
    # Only their sum is known. The SPE varies most if each equals the last computed eigenvalue.
    remainder = max(float(to_host(state.spectrum.total)) - eigenvalues.sum(), 0.0)
    count, fraction = divmod(remainder / max(eigenvalues[-1], noise_floor), 1)
    multiples = np.append(np.ones(int(count)), fraction)
    return np.concatenate([eigenvalues, multiples * eigenvalues[-1]])


def _compute_fitted_row_limit(discarded: np.ndarray, level: float) -> float:
    """Return a quantile of the sum of chi-square variables weighted by `discarded`."""
    theta1, theta2, theta3 = (np.sum(discarded**power) for power in (1, 2, 3))
    h0 = 1 - 2 * theta1 * theta3 / (3 * theta2**2)
    if h0 > MIN_JACKSON_MUDHOLKAR_EXPONENT:
        deviation = scipy.special.ndtri(level) * np.sqrt(2 * theta2) * h0 / theta1
        base = 1 + deviation + theta2 * h0 * (h0 - 1) / theta1**2
        return float(theta1 * max(base, 0.0) ** (1 / h0))
    # Use the shifted, scaled chi-square distribution with the same first three moments.
    degrees = theta2**3 / theta3**2
    return float(theta1 + (scipy.special.chdtri(degrees, 1 - level) - degrees) * theta3 / theta2)


def _compute_new_row_limit(
    kept: np.ndarray, discarded: np.ndarray, residual_rank: int, sample_size: float, level: float
) -> float:
    """Return a quantile of the SPE of a row that was not fitted.

    The discarded eigenvalues underestimate its mean, since the fit minimizes their sum. The mean
    and shape therefore come from the leave-one-out residual. An F distribution replaces the
    chi-square distribution, to account for the sampling error of that mean.
    """
    residual_degrees = sample_size - 1 - len(kept)
    residual = _estimate_leave_one_out_residual(kept, discarded, sample_size - 1)
    second_moment, third_moment = _estimate_spectral_moments(
        residual.weights, residual_degrees, residual_rank
    )
    mean = residual.mean * (sample_size + 1) / sample_size
    degrees = second_moment**3 / third_moment**2
    # Only the part of the mean that the discarded eigenvalues measure reduces its variance.
    effective_rank = discarded.sum() ** 2 / np.sum(discarded**2)
    mean_degrees = residual_degrees * max(effective_rank * discarded.sum() / mean, 1)
    quantile = degrees * scipy.special.fdtri(degrees, mean_degrees, level)
    return float(mean * (1 + (quantile - degrees) * third_moment / second_moment))


def _estimate_leave_one_out_residual(
    kept: np.ndarray, discarded: np.ndarray, degrees_of_freedom: float
) -> LeaveOneOutResidual:
    """Remove a typical row from the covariance matrix and compute its residual.

    In the eigenbasis that row is ``x = sqrt(eigenvalues)``, and the matrix without it is
    ``A = diag(eigenvalues) - outer(x, x) / degrees_of_freedom``. By interlacing, the largest
    discarded eigenvalue, which the caller scales to 1, separates the kept eigenvalues of `A` from
    the others. The SPE is thus an integral of ``x @ inv(A - z) @ x`` along ``z = 1 + iy``, and
    the Sherman-Morrison formula gives the integrand without an eigendecomposition.
    """
    eigenvalues = np.r_[kept, discarded]
    terms = eigenvalues / (eigenvalues - (1 + 1j * QUADRATURE_NODES[:, None]))
    factors = 1 / (1 - terms.sum(axis=1, keepdims=True) / degrees_of_freedom)

    def integrate(integrand: np.ndarray) -> Array:
        return eigenvalues / 2 - QUADRATURE_STEP / np.pi * (QUADRATURE_NODES @ integrand.real)

    # The derivative of the SPE with respect to each log(x[i] ** 2) has the factor squared.
    weights = integrate(terms * factors**2)[len(kept) :]
    return LeaveOneOutResidual(mean=float(integrate(terms * factors).sum()), weights=weights)


def _estimate_spectral_moments(
    sample_eigenvalues: np.ndarray, degrees_of_freedom: float, rank: int
) -> tuple[float, float]:
    """Estimate ``tr(C**2) / tr(C)**2`` and ``tr(C**3) / tr(C)**3`` of a covariance matrix `C`.

    Sample eigenvalues are more dispersed than those of `C`. These are the unbiased estimators
    of the traces for a Wishart matrix, clipped to the range that the `rank` of `C` allows.
    """
    fractions, d = sample_eigenvalues / sample_eigenvalues.sum(), degrees_of_freedom
    second, third = np.sum(fractions**2), np.sum(fractions**3)
    if d > 2:
        third = d**4 / ((d - 1) * (d - 2) * (d + 2) * (d + 4)) * (third - 3 * second / d + 2 / d**2)
        second = d**2 / ((d - 1) * (d + 2)) * (second - 1 / d)
        second /= 1 - 2 * second / d  # The squared sample trace is biased too.
    second = np.clip(second, 1 / rank, 1)
    return float(second), float(np.clip(third, second**2, second**1.5))


def _estimate_spe_noise_floor(state: ModelState, rows: Array) -> float:
    """Return the SPE that rounding errors can give a row in the span of the kept components."""
    spectrum, statistics = state.spectrum, state.statistics
    row_eps = get_namespace(rows).finfo(get_working_dtype(rows)).eps
    eps = max(float(row_eps), float(state.xp.finfo(state.dtype).eps))
    residual_fractions = (1 - (to_host(state.components) ** 2).sum(axis=0)).clip(0)
    scaled_means = to_host(statistics.to_units(statistics.mean) * state.solution.scaling.gain)
    data_error = residual_fractions @ (to_host(spectrum.rounding) + (4 * eps * scaled_means) ** 2)
    projection_error = state.variable_count * (32 * eps) ** 2 * to_host(spectrum.total)
    return float(data_error + projection_error + to_host(spectrum.solver_error))
