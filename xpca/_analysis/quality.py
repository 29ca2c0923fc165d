"""Quality of representation: squared cosines and contributions of variables and rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xpca._analysis.common.options import validate_model
from xpca._analysis.common.residuals import ProjectedBlock, map_projected_blocks, sum_row_squares
from xpca._analysis.common.result import (
    Result,
    convert_to_data_namespace,
    format_count,
    get_row_labels,
    split_columns,
)
from xpca._analysis.common.rows import load_rows_to_score
from xpca._backends.devices import device_context
from xpca._fit.options import DataLike
from xpca._lib.array import Array, safe_divide
from xpca._lib.tables import DisplayTable
from xpca._model.model import Model
from xpca._model.state import get_component_names


@dataclass(frozen=True, eq=False, repr=False)
class Quality(Result):
    """The result of `quality`. Every value is a fraction between 0 and 1.

    Attributes
    ----------
    variable_cos2 : array of shape (n_features, n_components)
        The fraction of each variable's variance that each component explains.
    variable_contributions : array of shape (n_features, n_components)
        The fraction of each component that is due to each variable.
    row_cos2 : array of shape (n_samples, n_components) or None
        The fraction of each row's squared distance from the mean that lies along each component.
        For ``scale="none"``, the distance is from the origin.
    row_contributions : array of shape (n_samples, n_components) or None
        The fraction of each component's variance that is due to each row, at a weight of 1.
    feature_names : tuple of str or None
        The names of the variables.
    """

    variable_cos2: Array
    variable_contributions: Array
    row_cos2: Array | None
    row_contributions: Array | None
    feature_names: tuple[str, ...] | None
    _variable_labels: Sequence[Any]
    _row_labels: Sequence[Any]

    def _format_summary(self) -> list[str]:
        components = format_count(self.variable_cos2.shape[1], "component")
        return [f"Quality of representation on {components}"]

    def _build_tables(self) -> dict[str, DisplayTable]:
        names = get_component_names(self.variable_cos2.shape[1])
        tables = {}
        for axis, labels in ("variable", self._variable_labels), ("row", self._row_labels):
            for statistic in "cos2", "contributions":
                values = getattr(self, f"{axis}_{statistic}")
                if values is not None:
                    tables[f"{axis}_{statistic}"] = DisplayTable(
                        title=f"{axis.capitalize()} {statistic}",
                        label_header=axis,
                        row_labels=labels,
                        columns=split_columns(names, values),
                        percent_columns=names,
                    )
        return tables


def quality(model: Model, X: DataLike | None = None) -> Quality:
    """Compute the squared cosines and contributions of variables and rows.

    Parameters
    ----------
    model : Model
        A model of one matrix.
    X : array of shape (n_samples, n_features), dataframe, chunks or path, optional
        The rows to evaluate. Without it, only the variables are evaluated.

    Returns
    -------
    Quality
        One column for each kept component.

    Examples
    --------
    >>> X = [[1, 2], [2, 1], [3, 5], [4, 4]]
    >>> xpca.quality(xpca.fit(X, 1), X).variable_cos2.round(3).tolist()
    [[0.854], [0.854]]
    """
    state = validate_model(model, "quality")
    with device_context(state.output_array):
        variable_cos2 = safe_divide(state.loadings**2, state.spectrum.variances)
        variable_cos2 = state.export_result(variable_cos2.mT)
        variable_contributions = state.export_result(state.components.mT**2)
    degrees_of_freedom = float(model.n_samples) - 1

    def compute_row_fractions(block: ProjectedBlock) -> list[Array]:
        squared_distances = sum_row_squares(block.standardized)
        return [
            safe_divide(block.scores**2, squared_distances[:, None]),
            block.whitened_scores**2 / degrees_of_freedom,
        ]

    row_cos2 = row_contributions = None
    row_labels: Sequence[Any] = ()
    if X is not None:
        table = load_rows_to_score(state, X, "quality")
        row_labels = get_row_labels(table)
        row_cos2, row_contributions = (
            convert_to_data_namespace(values, table)
            for values in map_projected_blocks(state, table, compute_row_fractions)
        )
    return Quality(
        variable_cos2=variable_cos2,
        variable_contributions=variable_contributions,
        row_cos2=row_cos2,
        row_contributions=row_contributions,
        feature_names=model.feature_names,
        _variable_labels=state.solution.columns.labels,
        _row_labels=row_labels,
    )
