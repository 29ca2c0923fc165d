"""The result class of `pcr`, and the least-squares solution that it holds."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from xpca._analysis.common.result import Result, format_count, split_columns
from xpca._analysis.pcr.score_moments import ScoreMoments
from xpca._analysis.pcr.targets import Targets
from xpca._analysis.variance_inflation import compute_variance_inflation
from xpca._core.projection import Projection, build_projection
from xpca._core.scaling import Scaling
from xpca._fit.options import DataLike, FitConfig
from xpca._lib.array import Array, asarray_like, get_diagonal, safe_divide, to_host
from xpca._lib.tables import DisplayTable, format_number
from xpca._model.model import Model, build_model, get_state
from xpca._model.projector import Projector
from xpca._model.state import ModelState

MAX_LISTED_TARGETS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Regression(Result):
    """The result of `pcr`: the linear model ``X @ coef + intercept``, in the units of the data.

    The `n_targets` axis is absent if `y` was one-dimensional or a single name.

    Attributes
    ----------
    model : Model
        The PCA of the predictors.
    coef : array of shape (n_features, n_targets)
        The coefficients.
    intercept : array of shape (n_targets,)
        The intercepts.
    standardized_coef : array of shape (n_features, n_targets)
        The coefficients for predictors and targets of unit variance.
    r2 : array of shape (n_targets,)
        The coefficient of determination on the fitted rows.
    cv_error : array of shape (max_components, n_targets) or None
        For ``n_components="cv"``, the root mean squared error with 1, 2, ... components.
    target_names : tuple
        The names of the targets.
    """

    model: Model
    coef: Array
    intercept: Array
    standardized_coef: Array
    r2: Array
    cv_error: Array | None
    target_names: tuple[str | int, ...]
    _predictor: Projector
    _resolved_vif: Array | None  # computed from the rows, if the moments cannot resolve it

    @property
    def n_components(self) -> int:
        """The number of components in the regression."""
        return int(self.model.n_components)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The names of the predictors, or None if the data had none."""
        return self.model.feature_names

    @property
    def vif(self) -> Array | None:
        """The variance inflation factors, or None if the fit formed no covariance matrix."""
        state = get_state(self.model)
        if self._resolved_vif is not None:
            return state.export_result(self._resolved_vif)
        if state.solution.moments is None:
            return None
        config = FitConfig(backend=state.solution.backend)
        return compute_variance_inflation(self.model.moments, config)  # type: ignore[arg-type]

    def predict(self, X: DataLike) -> Any:
        """Predict the targets.

        Parameters
        ----------
        X : array of shape (n_samples, n_features), dataframe, chunks or path
            Any input that `Model.transform` accepts.

        Returns
        -------
        array or dataframe of shape (n_samples, n_targets)
            The predictions.
        """
        return self._predictor.transform(X)

    def _format_summary(self) -> list[str]:
        title = f"Regression on {format_count(self.n_components, 'component')}"
        if self.cv_error is not None:
            title += ", chosen by cross-validation"
        intercepts, r2 = np.atleast_1d(to_host(self.intercept)), np.atleast_1d(to_host(self.r2))
        return [title] + [
            f"{name}: intercept = {format_number(float(intercepts[index]))}, R2 = {r2[index]:.4f}"
            for index, name in enumerate(self.target_names[:MAX_LISTED_TARGETS])
        ]

    def _build_tables(self) -> dict[str, DisplayTable]:
        columns = self._split_targets("coef", self.coef)
        columns |= self._split_targets("standardized", self.standardized_coef)
        vif = self.vif
        if vif is not None:
            columns["vif"] = vif
        labels = get_state(self.model).solution.columns.labels
        tables = {"coefficients": DisplayTable("Coefficients", "variable", labels, columns)}
        if self.cv_error is not None:
            counts = np.arange(1, self.cv_error.shape[0] + 1)
            errors = self._split_targets("rmse", self.cv_error)
            errors["chosen"] = counts == self.n_components
            tables["validation"] = DisplayTable(
                "Cross-validation", "components", counts.tolist(), errors
            )
        return tables

    def _split_targets(self, header: str, values: Array) -> dict[str, Array]:
        if values.ndim == 1:
            return {header: values}
        return split_columns([f"{header}_{name}" for name in self.target_names], values)


def solve_regression(
    state: ModelState,
    moments: ScoreMoments,
    targets: Targets,
    cv_error: np.ndarray | None = None,
    resolved_vif: Array | None = None,
) -> Regression:
    """Regress the targets on the scores, and express the result in the original variables."""
    xp, statistics, products = state.xp, state.statistics, moments.score_products
    # The products are diagonal only up to rounding, which solving the full system removes.
    # A component below the noise floor has scores of zero, and gets a slope of zero.
    identity = asarray_like(np.eye(state.component_count), products)
    products = xp.where(get_diagonal(products) == 0, identity, products)
    slopes = xp.linalg.solve(products, moments.cross_products)
    directions = slopes.mT @ state.whitened_components
    unit_coefficients = directions * state.solution.scaling.gain
    coefficients = statistics.to_units(unit_coefficients)
    prediction_at_mean = moments.target_mean - moments.score_mean @ slopes
    deviation_ratios = xp.sqrt(
        safe_divide(statistics.squares[None, :], moments.target_squares[:, None])
    )

    def export(values: Array) -> Array:
        return state.export_result(values[..., 0] if targets.is_scalar else values)

    return Regression(
        model=build_model(state),
        coef=export(coefficients.mT),
        intercept=export(prediction_at_mean - coefficients @ statistics.mean),
        standardized_coef=export((unit_coefficients * deviation_ratios).mT),
        r2=export(xp.sum(slopes * moments.cross_products, axis=0) / moments.target_squares),
        cv_error=None if cv_error is None else export(cv_error),
        target_names=tuple(targets.labels),
        _predictor=state.build_projector(
            directions,
            None if targets.is_scalar else targets.labels,
            build=partial(_build_prediction, to_host(prediction_at_mean)),
        ),
        _resolved_vif=resolved_vif,
    )


def _build_prediction(
    prediction_at_mean: np.ndarray, directions: Array, scaling: Scaling, x: Array
) -> Projection:
    projection = build_projection(directions, scaling, x)
    offset = asarray_like(prediction_at_mean, projection.bias)
    return projection._replace(bias=projection.bias + offset)
