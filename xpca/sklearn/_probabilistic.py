"""Probabilistic PCA (Tipping and Bishop, 1999), and Minka's (2000) estimate of its dimension."""

import math
from typing import NamedTuple

import numpy as np

from xpca._lib.array import Array, asarray_like, get_namespace

MIN_EIGENVALUE = 1e-15  # scikit-learn treats smaller eigenvalues as zero


class GaussianModel(NamedTuple):
    """A normal distribution of the scaled variables, isotropic outside the components."""

    components: Array  # (k, m)
    variances: Array  # (k,), along the components
    noise_variance: float  # along every direction that is orthogonal to them

    def compute_covariance(self) -> Array:
        return self._build_matrix(self.variances, self.noise_variance)

    def compute_precision(self) -> Array:
        variances, noise_variance = self._get_positive_variances()
        return self._build_matrix(1 / variances, 1 / noise_variance)

    def compute_log_density(self, z: Array) -> Array:
        """Return the log-density (n,) of the scaled rows `z` (n, m)."""
        xp = get_namespace(z)
        k, m = self.components.shape
        variances, noise_variance = self._get_positive_variances()
        scores = z @ self.components.mT
        whitened = scores / xp.sqrt(variances)
        squared_distances = xp.vecdot(whitened, whitened)
        if k < m:
            residuals = scores @ self.components
            residuals -= z
            residuals *= 1 / math.sqrt(noise_variance)
            squared_distances += xp.vecdot(residuals, residuals)
        log_determinant = xp.sum(xp.log(variances)) + (m - k) * math.log(noise_variance)
        return -(squared_distances + log_determinant + m * math.log(2 * math.pi)) / 2

    def _get_positive_variances(self) -> tuple[Array, float]:
        """Replace zero variances, which have no density, by the rounding error of the largest."""
        xp, variances = get_namespace(self.variances), self.variances
        largest = float(variances[0]) if variances.shape[0] else self.noise_variance
        floor = largest * float(xp.finfo(variances.dtype).eps) ** 2
        return xp.where(variances > 0, variances, floor), self.noise_variance or floor

    def _build_matrix(self, eigenvalues: Array, other_eigenvalue: float) -> Array:
        """Return the (m, m) matrix with `eigenvalues` (k,) on the components."""
        k, m = self.components.shape
        if k == m:
            other_eigenvalue = 0.0
        matrix = (self.components.mT * (eigenvalues - other_eigenvalue)) @ self.components
        return matrix + asarray_like(np.eye(m), matrix) * other_eigenvalue


def estimate_dimension(values: np.ndarray, n_samples: float, eps: float) -> int:
    """Return the k < m with the largest evidence, given all m eigenvalues in descending order.

    Minka's Laplace approximation integrates over the rotation between each pair of eigenvectors,
    whose curvature is proportional to the square of their eigenvalue gap. For a tie, the integral
    would be infinite, but an angle has the range pi. Gaps within the rounding error `eps` of the
    data are therefore replaced by the gap for which the integral is pi.
    """
    m = len(values)
    tie_tolerance = max(32 * eps, float(np.finfo(np.float64).eps) ** 0.5)
    tied_gap = math.sqrt(2 / (math.pi * n_samples))

    def sum_log_gaps(larger: np.ndarray | float, smaller: np.ndarray | float) -> float:
        gaps = np.subtract(larger, smaller)
        is_tied = gaps <= tie_tolerance * larger
        return float(np.log(np.where(is_tied, tied_gap * larger, gaps)).sum())

    floor = MIN_EIGENVALUE * min(values[0], 1.0)
    max_count = min(m - 1, int(np.count_nonzero(values >= floor)))
    tail_sums = np.cumsum(values[::-1])[::-1]
    log_priors = np.cumsum(
        [math.lgamma(i / 2) - i / 2 * math.log(math.pi) - math.log(2) for i in range(m, 0, -1)]
    )
    best_count, best_evidence, kept_log_curvature = 0, -math.inf, 0.0
    for k in range(1, max_count + 1):
        last_value, noise_variance = values[k - 1], max(tail_sums[k] / (m - k), floor)
        kept_log_curvature += sum_log_gaps(last_value, values[k:])
        kept_log_curvature += sum_log_gaps(1 / last_value, 1 / values[: k - 1])
        noise_log_curvature = (m - k) * sum_log_gaps(1 / noise_variance, 1 / values[:k])
        log_determinant = np.log(values[:k]).sum() + (m - k) * math.log(noise_variance)
        parameter_count = m * k - k * (k + 1) / 2 + k
        log_volume = parameter_count * math.log(2 * math.pi / n_samples)
        log_volume -= kept_log_curvature + noise_log_curvature
        evidence = log_priors[k - 1] - n_samples / 2 * log_determinant + log_volume / 2
        if evidence > best_evidence:
            best_count, best_evidence = k, evidence
    return best_count
