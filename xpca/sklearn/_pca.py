"""The parameters of `PCA` and `IncrementalPCA`."""

from typing import Any

import numpy as np
from sklearn import decomposition

from xpca._core.columns import ColumnKeys
from xpca._core.scaling import Scale
from xpca._lib.array import is_sparse
from xpca.sklearn._attributes import ALL_BUT_ONE
from xpca.sklearn._base import BasePCA, FitRequest


class PCA(BasePCA, decomposition.PCA):
    """Principal component analysis with the parameters, signs and attributes of scikit-learn.

    Parameters
    ----------
    n_components : int, float, "mle" or None, default None
        The number of components, or the explained variance ratio to exceed. "mle" uses Minka's
        estimate, and None keeps ``min(n_samples, n_features)``.
    copy : bool, default True
        Ignored: the data is never modified.
    whiten : bool, default False
        Whether the scores have unit variance.
    svd_solver : {"auto", "full", "covariance_eigh", "arpack", "randomized"}, default "auto"
        "covariance_eigh" selects ``method="covariance"``. Any other value lets xpca choose.
    tol : float, default 0.0
        Ignored: every method runs to convergence.
    iterated_power : int or "auto", default "auto"
        Ignored.
    n_oversamples : int, default 10
        Ignored.
    power_iteration_normalizer : str, default "auto"
        Ignored.
    random_state : int, RandomState or None, default None
        Ignored: the results are deterministic.
    batch_size : int, optional
        If given, `fit` keeps the moments of wide data too, so that `partial_fit` can continue.
    scale : {"center", "zscore", "minmax", "mean"} or array of shape (n_features,), default "center"
        The divisor of each centered column, as in `xpca.fit`.
    flip : sequence of str or int, optional
        The columns to negate.

    Attributes
    ----------
    components_ : array of shape (n_components, n_features)
        The unit eigenvectors of the scaled features.
    explained_variance_, explained_variance_ratio_, singular_values_ : arrays (n_components,)
        As in scikit-learn, for the scaled features.
    noise_variance_ : float
        The mean of the discarded eigenvalues.
    mean_, var_, scale_ : arrays of shape (n_features,)
        In the units of the data. The variance has ``ddof=0``.
    n_components_, n_samples_, n_samples_seen_, n_features_in_ : int
        As in scikit-learn. Samples are counted by their weights.

    Examples
    --------
    >>> from xpca.sklearn import PCA
    >>> X = np.array([[-1, -1], [-2, -1], [-3, -2], [1, 1], [2, 1], [3, 2]])
    >>> PCA(n_components=2).fit(X).explained_variance_ratio_.round(4)
    array([0.9924, 0.0076])
    """

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        batch_size: int | None = None,
        scale: Scale = "center",
        flip: ColumnKeys = (),
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.batch_size = batch_size
        self.scale = scale
        self.flip = flip

    def _get_fit_request(self, x: Any, sample_count: int) -> FitRequest:
        solver, n_components = self.svd_solver, self.n_components
        if n_components is None and (solver == "arpack" or (solver == "auto" and is_sparse(x))):
            n_components = ALL_BUT_ONE  # the most that scikit-learn's ARPACK solver returns
        return FitRequest(
            n_components=n_components,
            method="covariance" if solver == "covariance_eigh" else "auto",
            is_incremental=self.batch_size is not None,
        )


class IncrementalPCA(BasePCA, decomposition.IncrementalPCA):
    """Exact incremental PCA with the parameters of scikit-learn's `IncrementalPCA`.

    The fitted attributes are those of `PCA`, and do not depend on how the rows are batched.

    Parameters
    ----------
    n_components : int, optional
        The number of components. Defaults to the smaller of `n_features` and the first batch size.
    whiten : bool, default False
        Whether the scores have unit variance.
    copy : bool, default True
        Ignored: the data is never modified.
    batch_size : int, optional
        The batch size of `fit`, by default ``5 * n_features``. It affects only the default
        `n_components`.
    scale : {"center", "zscore", "minmax", "mean"} or array of shape (n_features,), default "center"
        The divisor of each centered column, as in `xpca.fit`.
    flip : sequence of str or int, optional
        The columns to negate.

    Examples
    --------
    >>> from xpca.sklearn import IncrementalPCA
    >>> X = np.array([[-1, -1], [-2, -1], [-3, -2], [1, 1], [2, 1], [3, 2]])
    >>> pca = IncrementalPCA(n_components=2).partial_fit(X[:1]).partial_fit(X[1:])
    >>> pca.explained_variance_ratio_.round(4)
    array([0.9924, 0.0076])
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        whiten: bool = False,
        copy: bool = True,
        batch_size: int | None = None,
        scale: Scale = "center",
        flip: ColumnKeys = (),
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.copy = copy
        self.batch_size = batch_size
        self.scale = scale
        self.flip = flip

    def _get_fit_request(self, x: Any, sample_count: int) -> FitRequest:
        first_batch_size = min(self.batch_size or 5 * x.shape[1], sample_count)
        n_components = self._get_partial_fit_n_components(first_batch_size)
        return FitRequest(n_components=n_components, method="auto", is_incremental=True)

    def _get_partial_fit_n_components(self, first_batch_size: int | None) -> Any:
        """By default the first batch bounds the count, so that the scores keep their width."""
        if first_batch_size is not None:
            is_limiting = first_batch_size < self.n_features_in_
            self._default_n_components = first_batch_size if is_limiting else None
        return self.n_components or self._default_n_components
