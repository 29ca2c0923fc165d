"""The Kaiser-Meyer-Olkin measure of sampling adequacy and Bartlett's test of sphericity."""

__lazy_modules__ = ["scipy"]

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import scipy

from xpca._analysis.common.inverse_correlation import InverseCorrelation, invert_correlation
from xpca._analysis.common.options import make_analysis_config
from xpca._analysis.common.result import Result
from xpca._analysis.common.weights import (
    WeightType,
    get_pair_weights,
    resolve_weights,
    validate_weight_type,
)
from xpca._backends.devices import device_context
from xpca._core.value_checks import Labels
from xpca._data.table import Table
from xpca._fit.options import DataLike, FitConfig, FitOptions
from xpca._lib.array import Array, get_device, get_diagonal, outer_product, to_host
from xpca._lib.tables import DisplayTable
from xpca._model.state import ModelState
from xpca._model.summary import format_shape

# Kaiser's labels, and the KMO values that separate them.
KMO_LABELS = "unacceptable", "miserable", "mediocre", "middling", "meritorious", "marvelous"
KMO_THRESHOLDS = 0.5, 0.6, 0.7, 0.8, 0.9
MAX_SERIES_DEGREES = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Adequacy(Result):
    """The result of `adequacy`.

    Attributes
    ----------
    kmo : float
        The Kaiser-Meyer-Olkin measure, between 0 and 1. Values below 0.5 are unacceptable.
    kmo_per_variable : array of shape (n_features,)
        The same measure for each variable.
    vif : array of shape (n_features,)
        The variance inflation factors.
    chi2 : float
        Bartlett's test statistic.
    df : int
        Its degrees of freedom.
    p_value : float
        The p-value of the null hypothesis that the variables are uncorrelated.
    n_samples : float
        The sample size of the test. For sampling weights, it is Kish's effective sample size.
    feature_names : tuple of str or None
        The names of the variables.
    """

    kmo: float
    kmo_per_variable: Array
    vif: Array
    chi2: float
    df: int
    p_value: float
    n_samples: float
    feature_names: tuple[str, ...] | None
    _variable_labels: Labels

    def _format_summary(self) -> list[str]:
        label = KMO_LABELS[bisect_right(KMO_THRESHOLDS, self.kmo)]
        p_value = f"p = {self.p_value:.3g}" if self.p_value > 1e-300 else "p < 1e-300"
        return [
            f"Sampling adequacy of {format_shape(self.n_samples, len(self._variable_labels))}",
            f"KMO = {self.kmo:.4f} ({label})",
            f"Bartlett's test of sphericity: chi2 = {self.chi2:.3f}, df = {self.df}, {p_value}",
        ]

    def _build_tables(self) -> dict[str, DisplayTable]:
        columns = {"kmo": self.kmo_per_variable, "vif": self.vif}
        return {"variables": DisplayTable("Variables", "variable", self._variable_labels, columns)}


def adequacy(
    data: DataLike, *, weight_type: WeightType = "auto", **options: Unpack[FitOptions]
) -> Adequacy:
    """Test whether the correlations of `data` are suitable for PCA.

    Parameters
    ----------
    data : array of shape (n_samples, n_features), dataframe, chunks, path or Moments
        Any input that `fit` accepts, except a batch.
    weight_type : {"auto", "frequency", "sampling"}, default "auto"
        The meaning of `sample_weight`. The sample size is the sum of frequency weights, or Kish's
        effective sample size for sampling (survey) weights. "auto" treats integers with a mean
        of at most 10 as frequencies. Except for "frequency", weighted rows are loaded into memory.
    **options
        Passed to `fit`. The result does not depend on `scale`.

    Returns
    -------
    Adequacy
        The Kaiser-Meyer-Olkin measure and Bartlett's test of sphericity.

    Raises
    ------
    ValueError
        If the correlation matrix is singular. The message lists the dependent columns.

    Examples
    --------
    >>> round(xpca.adequacy([[1, 2], [2, 1], [3, 5], [4, 4]]).kmo, 6)
    0.5
    """
    validate_weight_type(weight_type)
    return compute_adequacy(data, make_analysis_config("adequacy", options), weight_type)


def compute_adequacy(
    data: DataLike | Table, config: FitConfig, weight_type: WeightType = "auto"
) -> Adequacy:
    """Compute `adequacy` under a validated configuration."""
    data, config = resolve_weights("adequacy", data, config, weight_type)
    inverse = invert_correlation("adequacy", data, config)
    state, variable_count = inverse.state, inverse.state.variable_count
    if variable_count < 2:
        raise ValueError(f"adequacy requires at least 2 variables; got {variable_count}.")
    with device_context(state.output_array):
        if inverse.is_singular:
            raise ValueError(
                "The correlation matrix is singular, so KMO and Bartlett's test are undefined. "
                + inverse.describe_singularity()
            )
        correlation_sums, partial_sums = _sum_squared_correlations(inverse)
        totals = correlation_sums + partial_sums
        sample_size = _get_sample_size(state)
        log_determinant = float(np.log(to_host(inverse.eigenvalues)).sum())
        chi2 = max(-(sample_size - 1 - (2 * variable_count + 5) / 6) * log_determinant, 0.0)
        degrees = math.comb(variable_count, 2)
        return Adequacy(
            kmo=float(to_host(state.xp.sum(correlation_sums) / state.xp.sum(totals))),
            kmo_per_variable=state.export_result(correlation_sums / totals),
            vif=state.export_result(inverse.compute_inflation_factors()),
            chi2=chi2,
            df=degrees,
            p_value=_compute_chi2_survival(chi2, degrees),
            n_samples=sample_size,
            feature_names=state.solution.columns.names,
            _variable_labels=state.solution.columns.labels,
        )


def _sum_squared_correlations(inverse: InverseCorrelation) -> tuple[Array, Array]:
    """Sum each variable's squared correlations with the others, and its partial correlations."""
    state, values, vectors = inverse.state, inverse.eigenvalues, inverse.eigenvectors
    xp, variable_count = state.xp, state.variable_count
    is_diagonal = xp.eye(variable_count, dtype=values.dtype, device=get_device(values)) > 0
    # The KMO tends to 1/2 as the correlations vanish. The floor keeps rounding from deciding it.
    floor = (100 * variable_count * float(xp.finfo(state.dtype).eps)) ** 2

    def sum_off_diagonal(squares: Array) -> Array:
        sums = xp.sum(xp.where(is_diagonal, 0.0, squares), axis=0)
        return xp.where(sums > floor, sums, floor)

    correlations = vectors.mT @ (vectors * values[:, None])
    precision = inverse.compute_precision_matrix()
    partial_squares = precision**2 / outer_product(get_diagonal(precision))
    return sum_off_diagonal(correlations**2), sum_off_diagonal(partial_squares)


def _get_sample_size(state: ModelState) -> float:
    """Return the total weight, which for pairwise deletion is the smallest of any pair."""
    pair_weights = get_pair_weights(state)
    if pair_weights is not None:
        return float(pair_weights.min())
    return state.statistics.n_samples


def _compute_chi2_survival(chi2: float, degrees: int) -> float:
    """Sum the finite series, since importing scipy.special doubles the time of a small command."""
    if degrees > MAX_SERIES_DEGREES or not chi2:
        return float(scipy.special.chdtrc(degrees, chi2))
    half = chi2 / 2
    exponents = (doubled / 2 for doubled in range(degrees % 2, degrees, 2))
    survival = math.fsum(
        math.exp(exponent * math.log(half) - half - math.lgamma(exponent + 1))
        for exponent in exponents
    )
    if degrees % 2:
        survival += math.erfc(math.sqrt(half))
    return min(survival, 1.0)
