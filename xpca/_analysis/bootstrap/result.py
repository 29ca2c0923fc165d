"""The result class of `bootstrap`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpca._analysis.bootstrap.intervals import Interval
from xpca._analysis.common.result import Result, format_count
from xpca._lib.array import Array, to_host
from xpca._lib.tables import DisplayTable
from xpca._model.model import Model, get_state
from xpca._model.state import get_component_names

MAX_COMPONENT_NOTES = 10


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Result):
    """The result of `bootstrap`.

    Attributes
    ----------
    model : Model
        The fit to the original data.
    eigenvalues, contribution_rate : Interval of shape (n_eigenvalues,)
        The intervals are wider where eigenvalues are closely spaced.
    loadings : Interval of shape (n_features, n_components)
        If a component's eigenvalue is not significantly different from another, its intervals
        include every rotation between the two components.
    composite_weights : Interval of shape (n_features,)
        Conditional on the signs of the components of `model`.
    ranks : Interval of shape (n_samples,)
        Conditional on the same signs. A row without a score has rank 0.
    sign_flips : array of shape (n_components,)
        The fraction of resamples in which the sign rule gives the opposite direction.
    swaps : array of shape (n_components,)
        The fraction of resamples in which the matched component has another index.
    level : float
        The confidence level.
    n_resamples : int
        The number of resamples that could be fitted.
    """

    model: Model
    eigenvalues: Interval
    contribution_rate: Interval
    loadings: Interval
    composite_weights: Interval
    ranks: Interval
    sign_flips: Array
    swaps: Array
    level: float
    n_resamples: int
    _row_labels: Sequence[Any]

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The names of the variables, or None if the data had none."""
        return self.model.feature_names

    def _format_summary(self) -> list[str]:
        resamples = format_count(self.n_resamples, "resample")
        lines = [f"{self.level * 100:g}% intervals from {resamples}"]
        for index, fraction in enumerate(to_host(self.sign_flips)[:MAX_COMPONENT_NOTES].tolist()):
            if fraction > 1 - self.level:
                lines.append(
                    f"The sign of PC{index + 1} is unstable: the sign rule reverses it in "
                    f"{fraction:.0%} of the resamples. The intervals keep it fixed."
                )
        is_undetermined = (to_host(self.loadings.low) < 0) & (to_host(self.loadings.high) > 0)
        indices = np.flatnonzero(is_undetermined.all(axis=0))[:MAX_COMPONENT_NOTES]
        if len(indices):
            names = ", ".join(f"PC{index + 1}" for index in indices)
            lines.append(f"Every loading interval of {names} includes zero.")
        return lines

    def _build_tables(self) -> dict[str, DisplayTable]:
        kept_names = get_component_names(self.loadings.estimate.shape[1])
        all_names = get_component_names(self.eigenvalues.estimate.shape[0])
        labels = get_state(self.model).solution.columns.labels
        rates = _get_columns(self.contribution_rate, "rate", prefix="rate_")
        eigenvalues = _get_columns(self.eigenvalues, "eigenvalue") | rates
        stability = {"sign_flips": self.sign_flips, "swaps": self.swaps}
        loadings = {
            header: values[:, index]
            for index, name in enumerate(kept_names)
            for header, values in _get_columns(self.loadings, name, prefix=f"{name}_").items()
        }
        weights = _get_columns(self.composite_weights, "weight")
        ranks = _get_columns(self.ranks, "rank")
        rank_order = np.argsort(ranks["rank"], kind="stable")
        return {
            "eigenvalues": DisplayTable(
                "Eigenvalues", "component", all_names, eigenvalues, percent_columns=list(rates)
            ),
            "stability": DisplayTable(
                "Stability", "component", kept_names, stability, percent_columns=list(stability)
            ),
            "loadings": DisplayTable("Loadings", "variable", labels, loadings),
            "weights": DisplayTable("Composite weights", "variable", labels, weights),
            "ranks": DisplayTable(
                title="Ranks",
                label_header="row",
                row_labels=self._row_labels,
                columns=ranks,
                row_order=rank_order[ranks["rank"][rank_order] > 0],
                show_tail=True,
            ),
        }


def get_ranked_labels(result: Bootstrap) -> Sequence[Any]:
    """Return the label of each row of `result.ranks`."""
    return result._row_labels


def _get_columns(interval: Interval, name: str, prefix: str = "") -> dict[str, np.ndarray]:
    return {
        name: to_host(interval.estimate),
        f"{prefix}low": to_host(interval.low),
        f"{prefix}high": to_host(interval.high),
    }
