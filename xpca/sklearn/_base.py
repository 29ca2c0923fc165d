"""The methods that `PCA` and `IncrementalPCA` share."""

from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_scalar
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import check_is_fitted

from xpca._core.columns import Columns
from xpca._core.components.count import NComponents
from xpca._core.moments.accumulation import fits_in_memory
from xpca._core.moments.moments import Moments
from xpca._core.scaling import is_zscore, validate_scale
from xpca._data.in_memory import as_table
from xpca._data.open import is_dask
from xpca._fit.fit import fit_source, open_fit_source
from xpca._fit.method_selection import Method
from xpca._fit.options import DataLike, FitConfig, FitOptions
from xpca._fit.steps import moments
from xpca._lib.array import (
    Array,
    asarray_like,
    cast,
    get_namespace,
    get_working_dtype,
    is_sparse,
    outer_product,
)
from xpca._lib.chunking import iter_row_slices
from xpca._lib.errors import ConstantColumnWarning, suppress_warnings
from xpca._lib.parallel import map_ordered
from xpca._model.model import build_model
from xpca._model.state import ModelState
from xpca.sklearn._attributes import (
    FITTED_ATTRIBUTES,
    DataSize,
    check_component_count,
    fit_attributes,
)
from xpca.sklearn._private_api import NoAutoRequestMixin, validate_inherited_parameters
from xpca.sklearn._probabilistic import GaussianModel
from xpca.sklearn._projection import compute_scores, get_standardization, reconstruct_rows
from xpca.sklearn._validation import (
    as_matrix,
    check_fitted_for,
    translate_nonfinite_errors,
    validate_rows,
    validate_sample_weight,
)

# `fit` keeps the (m, m) moments, so that `partial_fit` can continue, up to these feature counts.
MAX_FEATURES_WITH_MOMENTS = 128
MAX_WIDE_INCREMENTAL_FEATURES = 4096  # for an incremental fit with more features than rows


class FitRequest(NamedTuple):
    """What an estimator's parameters ask of `fit`."""

    n_components: Any  # as in scikit-learn, or ALL_BUT_ONE
    method: Method
    is_incremental: bool


class PendingFit(NamedTuple):
    """The parameters at the last `partial_fit`, whose attributes are computed on first use."""

    n_components: Any
    options: FitOptions


class restore_on_error:
    """Validate the inherited parameters, and leave `estimator` unchanged if fitting raises."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator

    def __enter__(self) -> None:
        validate_inherited_parameters(self._estimator)
        self._attributes = dict(vars(self._estimator))

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._estimator.__dict__ = self._attributes


class BasePCA(NoAutoRequestMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    # scikit-learn's PCA ignores the weights that a pipeline routes to its other steps.
    __metadata_request__fit: ClassVar = {"sample_weight": False}
    __metadata_request__partial_fit: ClassVar = {"check_input": UNUSED, "sample_weight": False}
    _moments: Moments | None

    def fit(self, X: DataLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Compute the principal components of `X`.

        Parameters
        ----------
        X : array, sparse matrix, dataframe or Dask array of shape (n_samples, n_features)
            The training data.
        y : None
            Ignored.
        sample_weight : array of shape (n_samples,), optional
            Frequency weights: a row of weight 3 counts as three copies.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._fit_matrix(X, sample_weight)
        return self

    def fit_transform(
        self, X: DataLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Array:
        """Compute the principal components of `X`, and return its scores.

        Parameters
        ----------
        X : array, sparse matrix, dataframe or Dask array of shape (n_samples, n_features)
            The training data.
        y : None
            Ignored.
        sample_weight : array of shape (n_samples,), optional
            Frequency weights, as in `fit`.

        Returns
        -------
        array of shape (n_samples, n_components)
            The scores.
        """
        return compute_scores(self, self._fit_matrix(X, sample_weight))

    def partial_fit(
        self,
        X: DataLike,
        y: object = None,
        check_input: bool = True,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add any number of rows. The result equals one fit to all rows seen so far.

        The components are computed when they are next used.

        Parameters
        ----------
        X : array, sparse matrix, dataframe or Dask array of shape (n_samples, n_features)
            The new rows.
        y : None
            Ignored.
        check_input : bool, default True
            Ignored: the input is always validated.
        sample_weight : array of shape (n_samples,), optional
            Frequency weights, as in `fit`.

        Returns
        -------
        self
            The updated estimator.
        """
        is_first = "n_samples_seen_" not in vars(self)
        if not is_first and self._moments is None:
            raise ValueError(
                f"partial_fit cannot continue this fit of {self.n_features_in_:,} features, which "
                "did not keep its moments. Start with partial_fit."
            )
        with restore_on_error(self):
            self._validate_batch_size()
            x = validate_rows(self, X, reset=is_first)
            check_component_count(self.n_components, self.n_features_in_)
            n_components = self._get_partial_fit_n_components(x.shape[0] if is_first else None)
            self._pending_fit = PendingFit(n_components, self._get_fit_options())
            total = self._compute_moments(x, validate_sample_weight(sample_weight, x.shape[0]))
            if not is_first and self._moments is not None:
                total = self._moments + total
            for name in FITTED_ATTRIBUTES:
                self.__dict__.pop(name, None)
            self._store_moments(total, total.n_samples)
        return self

    def transform(self, X: DataLike) -> Array:
        """Project rows onto the components.

        Parameters
        ----------
        X : array, sparse matrix, dataframe or Dask array of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        array of shape (n_samples, n_components)
            The scores.
        """
        check_fitted_for(self, X, "transform")
        return compute_scores(self, validate_rows(self, X, reset=False))

    def inverse_transform(self, X: DataLike) -> Array:
        """Reconstruct rows from their scores.

        Parameters
        ----------
        X : array of shape (n_samples, n_components)
            The scores.

        Returns
        -------
        array of shape (n_samples, n_features)
            Rows in the units of the training data.
        """
        check_fitted_for(self, X, "inverse_transform")
        return reconstruct_rows(self, as_matrix(X, self))

    def get_covariance(self) -> Array:
        """Compute the covariance matrix of the probabilistic PCA model.

        Returns
        -------
        array of shape (n_features, n_features)
            The covariance in the units of the training data.
        """
        return self._get_gaussian().compute_covariance() / outer_product(self._get_gain())

    def get_precision(self) -> Array:
        """Compute the precision matrix of the probabilistic PCA model.

        Returns
        -------
        array of shape (n_features, n_features)
            The inverse of `get_covariance`.
        """
        return self._get_gaussian().compute_precision() * outer_product(self._get_gain())

    def score_samples(self, X: DataLike) -> Array:
        """Compute the log-likelihood of each row under the probabilistic PCA model.

        Parameters
        ----------
        X : array, sparse matrix, dataframe or Dask array of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        array of shape (n_samples,)
            The log-likelihoods.
        """
        check_fitted_for(self, X, "score_samples")
        x = validate_rows(self, X, reset=False)
        blocks = (block.compute() for block in x.rechunk({1: -1}).blocks) if is_dask(x) else [x]
        xp = get_namespace(self.mean_)
        densities = xp.concat([self._compute_log_densities(block) for block in blocks])
        if not xp.all(xp.isfinite(densities)):
            with translate_nonfinite_errors(x, self):
                raise ValueError(f"The log-likelihoods of X are not finite in {densities.dtype}.")
        return densities

    def score(self, X: DataLike, y: object = None) -> float:
        """Compute the mean log-likelihood of the rows.

        Parameters
        ----------
        X : array, sparse matrix, dataframe or Dask array of shape (n_samples, n_features)
            The rows.
        y : None
            Ignored.

        Returns
        -------
        float
            The mean of `score_samples`.
        """
        densities = self.score_samples(X)
        return float(get_namespace(densities).mean(densities))

    def __getattr__(self, name: str) -> Any:
        pending = vars(self).get("_pending_fit")
        if pending and name in FITTED_ATTRIBUTES:
            try:
                total = vars(self)["_moments"]
                size = _get_moments_size(total)
                _, attributes = _fit_data(total, size, pending.n_components, pending.options)
            except ValueError as error:
                raise NotFittedError(f"partial_fit needs more rows. {error}") from None
            self.__dict__.update(attributes | vars(self))  # assigned attributes take precedence
        return super().__getattribute__(name)

    def __dir__(self) -> list[str]:
        pending_names = FITTED_ATTRIBUTES if vars(self).get("_pending_fit") else ()
        return sorted({*super().__dir__(), *pending_names})

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.array_api_support = True
        tags.input_tags.sparse = True
        return tags

    def _get_fit_request(self, x: Any, sample_count: int) -> FitRequest:
        """Interpret the parameters for `x`, which has `sample_count` rows after weighting."""
        raise NotImplementedError

    def _get_partial_fit_n_components(self, first_batch_size: int | None) -> Any:
        """Return the `n_components` of `partial_fit`. The size is None after the first call."""
        return self.n_components

    def _validate_batch_size(self) -> None:
        if self.batch_size is not None:
            check_scalar(self.batch_size, "batch_size", Integral, min_val=1)

    def _fit_matrix(self, X: DataLike, sample_weight: ArrayLike | None) -> Any:
        """Fit to `X`, and return it as a validated matrix."""
        with restore_on_error(self):
            self._validate_batch_size()
            x = validate_rows(self, X, reset=True)
            n, m = x.shape
            weights = validate_sample_weight(sample_weight, n)
            size = _get_data_size(x, weights)
            request = self._get_fit_request(x, size.sample_count)
            if n == 1:
                raise ValueError("PCA requires at least 2 samples; got 1 sample.")
            is_incremental = (
                request.is_incremental
                and m <= max(n, MAX_WIDE_INCREMENTAL_FEATURES)
                and fits_in_memory(m)
            )
            options, data = self._get_fit_options(), x
            if is_incremental:
                data = self._compute_moments(x, weights)
                size = _get_moments_size(data)
            else:
                options |= {"sample_weight": weights, "method": request.method}
            with translate_nonfinite_errors(x, self):
                state, attributes = _fit_data(data, size, request.n_components, options)
            self.__dict__.update(attributes, _pending_fit=None)
            keeps_moments = is_incremental or m <= MAX_FEATURES_WITH_MOMENTS
            self._store_moments(
                _get_moments(state) if keeps_moments else None, state.statistics.n_samples
            )
        return x

    def _get_fit_options(self) -> FitOptions:
        names = vars(self).get("feature_names_in_")
        columns = Columns(self.n_features_in_, None if names is None else tuple(names))
        scale = validate_scale(self.scale, columns.labels)
        return {"scale": scale, "flip": columns.get_indices(self.flip, "flip")}

    def _compute_moments(self, x: Any, weights: np.ndarray | None) -> Moments:
        with translate_nonfinite_errors(x, self):
            return _drop_feature_names(moments(x, sample_weight=weights))

    def _store_moments(self, total: Moments | None, n_samples: float) -> None:
        self._moments = None if total is None else _drop_feature_names(total)
        self.n_samples_ = self.n_samples_seen_ = n_samples
        self.batch_size_ = self.batch_size or 5 * self.n_features_in_

    def _compute_log_densities(self, x: Any) -> Array:
        table, gaussian, gain = as_table(x), self._get_gaussian(), self._get_gain()
        xp, dtype = get_namespace(gain), get_working_dtype(table.template)
        mean_residual = asarray_like(get_standardization(self).mean_residual, gain)

        def compute_block(row_slice: slice) -> Array:
            rows = table.values[row_slice, :]
            z = cast(rows.toarray() if is_sparse(rows) else rows, dtype) - self.mean_
            z -= mean_residual
            z *= gain
            return gaussian.compute_log_density(z)

        shape_template = np.broadcast_to(False, table.values.shape)
        row_slices = iter_row_slices(shape_template, min_rows=256, copied_fraction=4)
        parts = list(map_ordered(compute_block, row_slices, table.template))
        return xp.concat(parts) + xp.sum(xp.log(xp.abs(gain)))

    def _get_gaussian(self) -> GaussianModel:
        check_is_fitted(self)
        return GaussianModel(
            components=self.components_,
            variances=self.explained_variance_,
            noise_variance=self.noise_variance_,
        )

    def _get_gain(self) -> Array:
        return asarray_like(get_standardization(self).gain, self.components_)


def _fit_data(
    data: Any, size: DataSize, n_components: Any, options: FitOptions
) -> tuple[ModelState, dict[str, Any]]:
    def fit_state(rule: NComponents) -> ModelState:
        config = FitConfig(rule, sign="max", selected_only=True, **options)  # type: ignore[misc]
        return fit_source(*open_fit_source(data, config))

    # A constant column is harmless unless it is divided by its standard deviation.
    categories = [] if is_zscore(options["scale"]) else [ConstantColumnWarning]
    with suppress_warnings(*categories):
        return fit_attributes(fit_state, n_components, size)


def _get_moments_size(total: Moments) -> DataSize:
    return DataSize(total._statistics.row_count, total.n_samples, total._columns.width)


def _get_data_size(x: Any, weights: Any) -> DataSize:
    n, m = x.shape
    if weights is None:
        return DataSize(row_count=n, total_weight=n, feature_count=m)
    return DataSize(
        row_count=int(np.count_nonzero(weights)), total_weight=float(weights.sum()), feature_count=m
    )


def _get_moments(state: ModelState) -> Moments | None:
    return state.solution.moments if state.output_template is None else build_model(state).moments


def _drop_feature_names(total: Moments) -> Moments:
    """Leave the check of names to scikit-learn, which lets an array follow a dataframe."""
    columns = Columns(total._columns.width)
    return total if total._columns == columns else replace(total, _columns=columns)
