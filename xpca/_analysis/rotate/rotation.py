"""The result class of `rotate`."""

from dataclasses import dataclass
from typing import Any

from xpca._analysis import RotationMethod
from xpca._analysis.common.result import Result, format_count, split_columns
from xpca._backends.devices import device_context
from xpca._core.composite import Convention, compute_composite_weights, is_standardized
from xpca._fit.options import DataLike
from xpca._lib.array import Array, get_namespace
from xpca._lib.tables import DisplayTable
from xpca._model.model import Model, get_state
from xpca._model.projector import Projector
from xpca._model.whitening import validate_whiten


@dataclass(frozen=True, eq=False, repr=False)
class Rotation(Result):
    """The result of `rotate`, with components in decreasing order of summed squared loadings.

    Attributes
    ----------
    method : str
        The rotation criterion.
    model : Model
        The unrotated model.
    loadings : array of shape (n_features, n_components)
        The rotated loadings. For promax and oblimin, this is the pattern matrix.
    structure : array of shape (n_features, n_components)
        The covariance of each scaled variable with each rotated component.
    component_correlations : array of shape (n_components, n_components)
        The identity matrix for varimax and quartimax.
    rotation_matrix : array of shape (n_components, n_components)
        ``loadings == model.loadings @ rotation_matrix``.
    variances : array of shape (n_components,)
        The column sums of ``loadings * structure``, which add up to the kept eigenvalues.
    contribution_rate, cumulative_rate : array of shape (n_components,)
        The explained variance ratio of each rotated component, and its cumulative sum.
    score_coefficients : array of shape (n_features, n_components)
        The map from the flipped, scaled variables to scores of unit variance.
    composite_weights : array of shape (n_features,)
        The weight of each flipped, scaled variable in the default composite score.
    """

    method: RotationMethod
    model: Model
    loadings: Array
    structure: Array
    component_correlations: Array
    rotation_matrix: Array
    variances: Array
    contribution_rate: Array
    cumulative_rate: Array
    score_coefficients: Array
    composite_weights: Array
    # `rotation_matrix`, `score_coefficients.T` and `variances`, in the model's stored precision
    # and namespace.
    _rotation: Array
    _directions: Array
    _variances: Array

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The names of the variables, or None if the data had none."""
        return self.model.feature_names

    def transform(self, X: DataLike, whiten: bool = True) -> Any:
        """Compute the rotated scores.

        Parameters
        ----------
        X : array of shape (n_samples, n_features), dataframe, chunks or path
            Any input that `Model.transform` accepts.
        whiten : bool, default True
            If True, each score has unit variance. Otherwise its variance is in `variances`.

        Returns
        -------
        array or dataframe of shape (n_samples, n_components)
            The columns of a dataframe are named RC1, RC2 and so on.
        """
        validate_whiten(whiten, allow_zca=False)
        state = get_state(self.model)
        with device_context(state.output_array):
            directions = self._scale_directions(whiten)
            return state.build_projector(directions, self._component_names).transform(X)

    def composite(self, X: DataLike, convention: Convention = "standardized") -> Any:
        """Compute the sum of the rotated scores, weighted by their contribution rates.

        Parameters
        ----------
        X : array of shape (n_samples, n_features), dataframe, chunks or path
            Any input that `Model.transform` accepts.
        convention : str, default "standardized"
            As in `Model.composite`.

        Returns
        -------
        array of shape (n_samples,)
            The composite score of each row.
        """
        return self._build_composite_projector(convention).transform(X)

    def ranking(self, X: DataLike, convention: Convention = "standardized") -> Array:
        """Rank rows by their composite score.

        Parameters
        ----------
        X : array of shape (n_samples, n_features), dataframe, chunks or path
            Any input that `Model.transform` accepts.
        convention : str, default "standardized"
            As in `Model.composite`.

        Returns
        -------
        array of int of shape (n_samples,)
            The highest score has rank 1, and tied rows share the smallest of their ranks.
        """
        return self._build_composite_projector(convention).rank_rows(X)

    @property
    def _component_names(self) -> tuple[str, ...]:
        return tuple(f"RC{index + 1}" for index in range(self._directions.shape[0]))

    def _scale_directions(self, whiten: bool) -> Array:
        if whiten:
            return self._directions
        xp = get_namespace(self._variances)
        return self._directions * xp.sqrt(xp.abs(self._variances))[:, None]

    def _build_composite_projector(self, convention: Convention) -> Projector:
        state = get_state(self.model)
        with device_context(state.output_array):
            directions = self._scale_directions(is_standardized(convention))
            rates = self._variances / state.spectrum.total
            weights = compute_composite_weights(directions, rates, convention)
            return state.build_projector(weights, None)

    def _format_summary(self) -> list[str]:
        components = format_count(len(self._component_names), "component")
        return [f"{self.method.capitalize()} rotation of {components}"]

    def _build_tables(self) -> dict[str, DisplayTable]:
        names, labels = self._component_names, get_state(self.model).solution.columns.labels
        loadings = split_columns(names, self.loadings)
        loadings["communality"] = self.model.communalities
        coefficients = split_columns(names, self.score_coefficients)
        coefficients["composite"] = self.composite_weights
        rates = {
            "contribution_rate": self.contribution_rate,
            "cumulative_rate": self.cumulative_rate,
        }
        variances = {"variance": self.variances, **rates}
        tables = {
            "loadings": DisplayTable("Loadings", "variable", labels, loadings),
            "variances": DisplayTable(
                "Variances", "component", names, variances, percent_columns=list(rates)
            ),
            "coefficients": DisplayTable("Score coefficients", "variable", labels, coefficients),
        }
        if self.method in ("promax", "oblimin"):
            correlations = split_columns(names, self.component_correlations)
            tables["correlations"] = DisplayTable(
                "Component correlations", "component", names, correlations
            )
        return tables
