"""Outlier detection by the distance within the kept components (T²) and from them (SPE)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpca._analysis.common.options import (
    require_centering,
    validate_flag,
    validate_level,
    validate_model,
)
from xpca._analysis.common.residuals import ProjectedBlock, map_projected_blocks, sum_row_squares
from xpca._analysis.common.result import (
    Result,
    convert_to_data_namespace,
    format_count,
    get_row_labels,
)
from xpca._analysis.common.rows import load_rows_to_score, select_rows
from xpca._analysis.common.weights import has_sampling_weights
from xpca._analysis.outliers.limits import compute_spe_limit, compute_t2_limit
from xpca._backends.devices import device_context
from xpca._data.table import Table
from xpca._fit.options import DataLike
from xpca._lib.array import Array, get_namespace, to_host
from xpca._lib.tables import DisplayTable, format_number
from xpca._model.model import Model, get_state
from xpca._model.state import ModelState


@dataclass(frozen=True, eq=False, repr=False)
class Outliers(Result):
    """The result of `outliers`.

    Attributes
    ----------
    model : Model
        The model that the rows were tested against.
    t2 : array of shape (n_samples,)
        Hotelling's T²: the sum of the squared whitened scores.
    spe : array of shape (n_samples,)
        The squared prediction error, or Q statistic: the squared distance from the subspace of
        the kept components.
    flagged : array of bool of shape (n_samples,)
        Whether either statistic exceeds its limit.
    t2_limit, spe_limit : float
        The quantiles at `level` for normally distributed rows.
    level : float
        The probability that a normal row is within each limit.
    fitted : bool
        Whether the limits are those for the fitted rows, as opposed to new rows.
    """

    model: Model
    t2: Array
    spe: Array
    flagged: Array
    t2_limit: float
    spe_limit: float
    level: float
    fitted: bool
    _row_labels: Sequence[Any]
    _top_contributors: np.ndarray  # (n,), a variable index for each flagged row, otherwise -1

    def t2_contributions(self, X: DataLike) -> Any:
        """Decompose the T² of each row into a non-negative term for each variable.

        Parameters
        ----------
        X : array of shape (n_samples, n_features), dataframe, chunks or path
            The rows to evaluate.

        Returns
        -------
        array or dataframe of shape (n_samples, n_features)
            Each row sums to its T².
        """
        return self._compute_contributions(X, _compute_t2_terms)

    def spe_contributions(self, X: DataLike) -> Any:
        """Decompose the SPE of each row into the squared residual of each variable.

        Parameters
        ----------
        X : array of shape (n_samples, n_features), dataframe, chunks or path
            The rows to evaluate.

        Returns
        -------
        array or dataframe of shape (n_samples, n_features)
            Each row sums to its SPE.
        """
        return self._compute_contributions(X, _compute_spe_terms)

    def _compute_contributions(
        self, X: DataLike, compute_terms: Callable[[ProjectedBlock], Array]
    ) -> Any:
        state = get_state(self.model)
        table = load_rows_to_score(state, X, "outliers")
        (terms,) = map_projected_blocks(state, table, lambda block: [compute_terms(block)])
        return table.wrap(convert_to_data_namespace(terms, table), state.solution.columns.labels)

    def _format_summary(self) -> list[str]:
        flagged_count = int(to_host(self.flagged).sum())
        rows = format_count(len(self._row_labels), "row")
        return [
            f"{flagged_count:,} of {rows} exceed a {self.level * 100:g}% limit",
            f"Limits for {'fitted' if self.fitted else 'new'} rows: "
            f"T2 = {format_number(self.t2_limit)}, SPE = {format_number(self.spe_limit)}",
        ]

    def _build_tables(self) -> dict[str, DisplayTable]:
        t2, spe, flagged = to_host(self.t2), to_host(self.spe), to_host(self.flagged)
        labels = get_state(self.model).solution.columns.labels
        names = np.array([*map(str, labels), ""], object)  # Index -1 selects the empty name.
        indices = np.flatnonzero(flagged)
        excess = np.maximum(t2[indices] / self.t2_limit, spe[indices] / self.spe_limit)
        table = DisplayTable(
            title="Flagged rows, most extreme first",
            label_header="row",
            row_labels=self._row_labels,
            columns={
                "t2": t2,
                "spe": spe,
                "flagged": flagged,
                "mostly": names[self._top_contributors],
            },
            row_order=indices[np.argsort(-excess, kind="stable")],
        )
        return {"rows": table}


def outliers(
    model: Model, X: DataLike, level: float = 0.99, *, fitted: bool | None = None
) -> Outliers:
    """Flag rows whose T² or squared prediction error exceeds its control limit.

    Parameters
    ----------
    model : Model
        A model of one matrix.
    X : array of shape (n_samples, n_features), dataframe, chunks or path
        The rows to test.
    level : float, default 0.99
        The probability that a normally distributed row is within each of the two limits.
    fitted : bool, optional
        Whether the rows were used to fit `model`. Such rows lie closer to it than new rows, so
        their limits are lower. By default, True if `X` has the row count and the sum of T² of
        the fitted data.

    Returns
    -------
    Outliers
        The two statistics of each row, their limits and the flags.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 1)) + 0.1 * rng.normal(size=(200, 3))
    >>> xpca.outliers(xpca.fit(X, 1), [[1, 1, 1], [1, -1, 1]]).flagged.tolist()
    [False, True]
    """
    state = validate_model(model, "outliers")
    require_centering("outliers", state.solution.scaling.is_centered)
    level = validate_level(level)
    if fitted is not None:
        fitted = validate_flag("fitted", fitted)
    table = load_rows_to_score(state, X, "outliers")
    t2, spe = map_projected_blocks(state, table, _compute_statistics)
    with device_context(table.template):
        host_t2 = to_host(t2) if fitted is None else None

    with device_context(state.output_array):
        resolved_count = int(to_host(state.spectrum.is_resolved(state.component_count)).sum())
        if host_t2 is not None:
            fitted = _is_fitted_data(state, host_t2, resolved_count)
        fitted = bool(fitted)
        sample_size = float(state.statistics.n_samples)
        if has_sampling_weights(state.statistics):
            sample_size = min(sample_size, state.statistics.row_count)
        t2_limit = compute_t2_limit(sample_size, resolved_count, level, fitted)
        spe_limit = compute_spe_limit(state, table.template, sample_size, level, fitted)

    with device_context(table.template):
        flagged = (t2 > t2_limit) | (spe > spe_limit)
        top_contributors = _find_top_contributors(
            state, table, np.flatnonzero(to_host(flagged)), t2_limit, spe_limit
        )
    return Outliers(
        model=model,
        t2=convert_to_data_namespace(t2, table),
        spe=convert_to_data_namespace(spe, table),
        flagged=convert_to_data_namespace(flagged, table),
        t2_limit=t2_limit,
        spe_limit=spe_limit,
        level=level,
        fitted=fitted,
        _row_labels=get_row_labels(table),
        _top_contributors=top_contributors,
    )


def _compute_statistics(block: ProjectedBlock) -> list[Array]:
    return [sum_row_squares(block.whitened_scores), sum_row_squares(block.residuals)]


def _compute_t2_terms(block: ProjectedBlock) -> Array:
    return (block.whitened_scores @ block.components) ** 2


def _compute_spe_terms(block: ProjectedBlock) -> Array:
    return block.residuals**2


def _is_fitted_data(state: ModelState, t2: np.ndarray, resolved_count: int) -> bool:
    """Test the identity ``sum(t2) == k * (n - 1)``, which holds for the fitted rows."""
    sample_size = float(state.statistics.n_samples)
    if np.count_nonzero(~np.isnan(t2)) != sample_size:
        return False
    tolerance = max(np.finfo(t2.dtype).eps, state.xp.finfo(state.dtype).eps) ** 0.4
    expected_sum = resolved_count * (sample_size - 1)
    return math.isclose(np.nansum(t2, dtype=float), expected_sum, rel_tol=tolerance)


def _find_top_contributors(
    state: ModelState, table: Table, flagged_indices: np.ndarray, t2_limit: float, spe_limit: float
) -> np.ndarray:
    """For each flagged row, find the largest term of the statistic that most exceeds its limit."""

    def find_in_block(block: ProjectedBlock) -> list[Array]:
        xp = get_namespace(block.scores)
        t2_terms = _compute_t2_terms(block) / t2_limit
        spe_terms = _compute_spe_terms(block) / spe_limit
        t2_dominates = xp.sum(t2_terms, axis=1) > xp.sum(spe_terms, axis=1)
        return [xp.argmax(xp.where(t2_dominates[:, None], t2_terms, spe_terms), axis=1)]

    contributors = np.full(table.values.shape[0], -1, np.int32)
    if len(flagged_indices):
        (indices,) = map_projected_blocks(state, select_rows(table, flagged_indices), find_in_block)
        contributors[flagged_indices] = to_host(indices)
    return contributors
