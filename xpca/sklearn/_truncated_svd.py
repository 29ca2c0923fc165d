"""`TruncatedSVD`: PCA without centering."""

from typing import Any, Self

import numpy as np
from sklearn import decomposition

from xpca._backends.devices import device_context
from xpca._data.source import ExecutionOptions
from xpca._fit.fit import fit_source, open_fit_source
from xpca._fit.options import DataLike, FitConfig
from xpca._lib.array import Array, map_arrays, to_host
from xpca._lib.errors import ConstantColumnWarning, suppress_warnings
from xpca.sklearn._attributes import extract_eigenpairs
from xpca.sklearn._base import restore_on_error
from xpca.sklearn._projection import Standardization, project_rows
from xpca.sklearn._validation import (
    as_matrix,
    check_fitted_for,
    translate_nonfinite_errors,
    validate_rows,
)


class TruncatedSVD(decomposition.TruncatedSVD):
    """Truncated singular value decomposition with the interface of scikit-learn.

    The data is not centered, as in latent semantic analysis. This is `xpca.fit` with
    ``scale="none"``, so the results are converged and deterministic for every `algorithm`.

    Parameters
    ----------
    n_components : int, default 2
        The number of components, at most `n_features`. At most `n_samples` are returned.
    algorithm : {"arpack", "randomized"}, default "randomized"
        Ignored: xpca chooses the method.
    n_iter : int, default 5
        Ignored.
    n_oversamples : int, default 10
        Ignored.
    power_iteration_normalizer : str, default "auto"
        Ignored.
    random_state : int, RandomState or None, default None
        Ignored.
    tol : float, default 0.0
        Ignored.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The right singular vectors.
    singular_values_ : ndarray of shape (n_components,)
        The singular values, in descending order.
    explained_variance_ : ndarray of shape (n_components,)
        The variance of each score about its mean, with ``ddof=0``. It need not be descending.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        `explained_variance_` divided by the total variance of the features.

    Examples
    --------
    >>> from xpca.sklearn import TruncatedSVD
    >>> X = np.array([[3.0, 0.0, 0.0], [0.0, 2.0, 0.0], [4.0, 0.0, 0.0]])
    >>> TruncatedSVD(n_components=2).fit(X).singular_values_.round(6)
    array([5., 2.])
    """

    def fit(self, X: DataLike, y: object = None) -> Self:
        """Compute the leading singular vectors of `X`.

        Parameters
        ----------
        X : array, sparse matrix, dataframe or Dask array of shape (n_samples, n_features)
            The training data.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._fit_and_project(X)
        return self

    def fit_transform(self, X: DataLike, y: object = None) -> Array:
        """Compute the leading singular vectors of `X`, and return its scores.

        Parameters
        ----------
        X : array, sparse matrix, dataframe or Dask array of shape (n_samples, n_features)
            The training data.
        y : None
            Ignored.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The scores.
        """
        return self._fit_and_project(X)

    def transform(self, X: DataLike) -> Array:
        """Project rows onto the components.

        Parameters
        ----------
        X : array, sparse matrix, dataframe or Dask array of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The scores, ``X @ components_.T``.
        """
        check_fitted_for(self, X, "transform")
        return self._project(validate_rows(self, X, reset=False))

    def inverse_transform(self, X: DataLike) -> Array:
        """Reconstruct rows from their scores.

        Parameters
        ----------
        X : array of shape (n_samples, n_components)
            The scores.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The rows, ``X @ components_``.
        """
        check_fitted_for(self, X, "inverse_transform")
        return self._project(as_matrix(X, self), inverse=True)

    def _fit_and_project(self, X: DataLike) -> Array:
        with restore_on_error(self):
            x = validate_rows(self, X, reset=True)
            n, m = x.shape
            if self.n_components > m:
                raise ValueError(
                    f"n_components={self.n_components} must be at most n_features={m}."
                )
            if n == 1:
                raise ValueError("TruncatedSVD requires at least 2 samples; got 1 sample.")
            k = min(int(self.n_components), n)
            with translate_nonfinite_errors(x, self), suppress_warnings(ConstantColumnWarning):
                config = FitConfig(k, scale="none", sign="max", selected_only=True)
                state = fit_source(*open_fit_source(x, config))
            with device_context(state.output_array):
                eigenvalues, components = extract_eigenpairs(state, k)
                dtype = to_host(state.statistics.minimum).dtype
            self.components_ = components.astype(dtype)
            self.singular_values_ = np.sqrt(eigenvalues * (n - 1)).astype(dtype)
            # Deriving the variances from the singular values would cancel for a large mean.
            scores = self._project(x)
            variances = np.var(to_host(scores), axis=0, dtype=np.float64)
            total_variance = _compute_total_variance(x)
            ratios = variances / total_variance if total_variance else np.zeros(k)
            self.explained_variance_ = variances.astype(dtype)
            self.explained_variance_ratio_ = ratios.astype(dtype)
        return scores

    def _project(self, x: Any, *, inverse: bool = False) -> Array:
        components = to_host(self.components_)
        identity = Standardization.from_mean(np.zeros(components.shape[1], components.dtype))
        return project_rows(self, x, components.astype(np.float64), identity, inverse=inverse)


def _compute_total_variance(x: Any) -> float:
    """Return the sum of the column variances, with ``ddof=0``, in one pass over the rows."""
    source, _ = open_fit_source(x, FitConfig(n_components=1))
    with device_context(source.template):
        moments = source.compute_moments(ExecutionOptions("auto"), products=False).moments
        statistics = map_arrays(moments._statistics, to_host)
    return float(
        statistics.from_units(statistics.from_units(statistics.squares)).sum() / x.shape[0]
    )
