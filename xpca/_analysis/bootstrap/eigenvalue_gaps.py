"""Widen percentile intervals where closely spaced eigenvalues invalidate them.

Sampling noise in the off-diagonal elements of the covariance matrix spreads its eigenvalues apart.
Resampling spreads them again, so percentile intervals of nearly equal eigenvalues are centered
even farther from the truth than the estimates are. The functions here measure that noise in the
eigenbasis of the original fit, and extend the intervals by the bias that it can cause.
"""

import math
from typing import NamedTuple

import numpy as np

from xpca._analysis.bootstrap.intervals import Interval
from xpca._backends.transfer import convert_array
from xpca._core.spectrum import NOISE_FLOOR_FACTOR, Spectrum
from xpca._lib.array import Array, cast, get_namespace, to_host

# Adjacent eigenvalues this many standard errors apart are distinct. If they are equal, the
# squared ratio is chi-square with 2 degrees of freedom, and exceeds this with probability 1%.
MIN_DISTINCT_GAP = 3.0


class Eigenbasis(NamedTuple):
    """The eigenpairs of the original fit that are above the noise floor, on the host."""

    values: np.ndarray  # (r,), relative to the total variance
    vectors: np.ndarray  # (r, m)
    total_variance: float
    dimension: int  # the number of non-constant variables, or r if the rows span them

    @classmethod
    def from_spectrum(cls, spectrum: Spectrum, is_wide: bool) -> "Eigenbasis":
        is_resolved = to_host(spectrum.is_resolved(spectrum.values.shape[0], NOISE_FLOOR_FACTOR))
        rank = int(np.cumprod(is_resolved).sum())
        return cls(
            values=to_host(spectrum.rates)[:rank].astype(np.float64),
            vectors=to_host(spectrum.vectors)[:rank].astype(np.float64),
            total_variance=float(to_host(spectrum.total)),
            dimension=int(np.count_nonzero(to_host(spectrum.variances))) if is_wide else rank,
        )


def sum_squared_correlations(basis: Eigenbasis, values: Array, vectors: Array) -> np.ndarray:
    """Sum over resamples the squared covariances (r, r) of the original whitened scores.

    `values` (resamples, j) and `vectors` (resamples, j, m) are the eigenpairs of the resamples.
    """
    xp = get_namespace(values)
    whitening = convert_array(basis.vectors.T / np.sqrt(basis.values), values)
    deviations = xp.sqrt(values / basis.total_variance)
    factors = (cast(vectors, values.dtype) @ cast(whitening, values.dtype)) * deviations[..., None]
    return to_host(xp.sum((factors.mT @ factors) ** 2, axis=0))


class EigenvalueGaps:
    """Compares the gaps between eigenvalues with their standard errors.

    `correlation_variances` (r, r) is the sampling variance of the correlation between each pair
    of scores, which is about 1 / n for normal data.
    """

    def __init__(self, basis: Eigenbasis, correlation_variances: np.ndarray) -> None:
        self._basis = basis
        self._variances = correlation_variances * (1 - np.eye(len(basis.values)))
        self._gaps = basis.values[:, None] - basis.values
        deviations = np.sqrt(basis.values)
        self._standard_errors = 2 * np.sqrt(self._variances) * np.outer(deviations, deviations)

    def widen_eigenvalues(self, interval: Interval, max_total: float) -> Interval:
        """Widen the intervals of descending eigenvalues whose sum is at most `max_total`."""
        estimate, low, high = _copy_to_host(interval)
        count = min(len(estimate), len(self._basis.values))
        upward_bias, downward_bias = self._bound_relative_bias()
        with np.errstate(divide="ignore", invalid="ignore"):
            # Resampling shifts the percentiles, so also center their width on the estimate.
            half_width = np.where(high > low, np.sqrt(high / low), 1.0)[:count]
            low[:count] = np.minimum(low[:count], estimate[:count] / half_width)
            high[:count] = np.maximum(high[:count], estimate[:count] * half_width)
            low[:count] /= (1 + upward_bias[:count]) ** 2
            high[:count] /= np.maximum(1 - downward_bias[:count], 0) ** 2
        # The true eigenvalues are sorted, so each bound also applies to those on one side of it.
        high = np.minimum(np.minimum.accumulate(high), max_total / np.arange(1, len(high) + 1))
        low = np.maximum.accumulate(low[::-1])[::-1]
        return _replace_bounds(interval, np.minimum(low, estimate), np.maximum(high, estimate))

    def widen_loadings(self, interval: Interval, level: float, max_loading: float) -> Interval:
        """Include every rotation toward a component whose eigenvalue may equal this one."""
        _, low, high = _copy_to_host(interval)
        basis, squares = self._basis, np.square(self._basis.vectors)
        critical_value = math.sqrt(-2 * math.log1p(-level))  # of the same chi-square test
        may_be_equal = np.abs(self._gaps) <= critical_value * self._standard_errors
        for index in np.flatnonzero(may_be_equal[: low.shape[1]].sum(axis=1) > 1):
            is_mixed = may_be_equal[index]
            squared_norms = squares[is_mixed].sum(axis=0)
            # The sampling variance of those norms, from the eigenvalue and the other components.
            angles = self._standard_errors[index, ~is_mixed] / (2 * self._gaps[index, ~is_mixed])
            variances = angles**2 @ squares[~is_mixed]
            variances += squared_norms * self._variances[index, is_mixed].max() / 2
            bound = np.sqrt(squared_norms) + critical_value * np.sqrt(variances)
            bound *= np.sqrt(basis.values[index] * basis.total_variance)
            bound = np.minimum(bound, max_loading)
            low[:, index] = np.minimum(low[:, index], -bound)
            high[:, index] = np.maximum(high[:, index], bound)
        return _replace_bounds(interval, low, high)

    def _bound_relative_bias(self) -> tuple[np.ndarray, np.ndarray]:
        """Bound how far noise raises and lowers the square root of each eigenvalue, relatively.

        Eigenvalues that are not distinct form a cluster. In the worst case all of its members
        are equal, and the bias is that of the Marchenko-Pastur edge, ``sqrt(count / n)``. Between
        clusters, second-order perturbation theory applies.
        """
        values, rank = self._basis.values, len(self._basis.values)
        is_distinct = self._gaps.diagonal(1) > MIN_DISTINCT_GAP * self._standard_errors.diagonal(1)
        clusters = np.r_[0, np.cumsum(is_distinct)][:rank]
        in_same_cluster = clusters[:, None] == clusters
        within = np.where(in_same_cluster, self._variances, 0)
        between = self._variances * values / np.where(in_same_cluster, np.inf, np.abs(self._gaps))

        variance_below = np.triu(within).sum(axis=1)
        if self._basis.dimension > rank:
            # The last cluster of a wide matrix also has the eigenvalues that the rows do not span.
            in_last = clusters == clusters[-1]
            variance_below[in_last] += (self._basis.dimension - rank) / rank
        upward = np.sqrt(variance_below) + np.triu(between).sum(axis=1)
        downward = np.sqrt(np.tril(within).sum(axis=1)) + np.tril(between).sum(axis=1)
        return upward, downward


def _copy_to_host(interval: Interval) -> list[np.ndarray]:
    arrays = interval.estimate, interval.low, interval.high
    return [to_host(array).astype(np.float64) for array in arrays]


def _replace_bounds(interval: Interval, low: np.ndarray, high: np.ndarray) -> Interval:
    estimate = interval.estimate
    return Interval(
        estimate=estimate,
        low=cast(convert_array(low, estimate), estimate.dtype),
        high=cast(convert_array(high, estimate), estimate.dtype),
    )
