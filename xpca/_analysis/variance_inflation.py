"""Variance inflation factors."""

from typing import Unpack

import numpy as np

from xpca._analysis.common.inverse_correlation import invert_correlation
from xpca._analysis.common.options import make_analysis_config
from xpca._backends.devices import device_context
from xpca._core.value_checks import format_labels
from xpca._data.table import Table
from xpca._fit.options import DataLike, FitConfig, FitOptions
from xpca._lib.array import Array, to_host
from xpca._lib.errors import PrecisionWarning, warn
from xpca._model.state import ModelState


def variance_inflation(data: DataLike, **options: Unpack[FitOptions]) -> Array:
    """Compute the variance inflation factor of each variable.

    The factor is ``1 / (1 - R²)`` of the regression of that variable on all the others.

    Parameters
    ----------
    data : array of shape (n_samples, n_features), dataframe, chunks, path or Moments
        Any input that `fit` accepts, except a batch.
    **options
        Passed to `fit`. The result does not depend on `scale`.

    Returns
    -------
    array of shape (n_features,)
        Infinite for a column that is constant or is a linear combination of others.

    Warns
    -----
    PrecisionWarning
        If a factor may be finite, but resolving it needs rows that cannot be read again.

    Examples
    --------
    >>> xpca.variance_inflation([[1, 2], [2, 1], [3, 5], [4, 4]]).round(6).tolist()
    [2.0, 2.0]
    """
    return compute_variance_inflation(data, make_analysis_config("variance_inflation", options))


def compute_variance_inflation(data: DataLike | Table, config: FitConfig) -> Array:
    """Compute `variance_inflation` under a validated configuration."""
    inverse = invert_correlation("variance_inflation", data, config)
    state = inverse.state
    with device_context(state.output_array):
        factors = inverse.compute_inflation_factors()
        if inverse.is_singular and state.solution.plan.route != "svd":
            _warn_unresolved_factors(state, to_host(factors))
        return state.export_result(factors)


def _warn_unresolved_factors(state: ModelState, factors: np.ndarray) -> None:
    varies = to_host(state.statistics.varies)
    indices = np.flatnonzero(np.isinf(factors) & varies).tolist()
    # With no more rows than variables, the dependencies are exact.
    if indices and state.statistics.row_count > np.count_nonzero(varies):
        names = format_labels([state.solution.columns.labels[index] for index in indices])
        warn(
            f"The variance inflation factors of columns {names} are returned as infinite, but "
            "may be finite values that the correlation matrix cannot resolve. To resolve them, "
            "pass complete rows that can be read twice, with `method='auto'`.",
            PrecisionWarning,
        )
