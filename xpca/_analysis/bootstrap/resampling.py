"""Draw resamples as row weights, and fit a batch of them at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xpca._analysis.bootstrap.alignment import align_components
from xpca._analysis.bootstrap.eigenvalue_gaps import Eigenbasis, sum_squared_correlations
from xpca._analysis.common.options import Seed
from xpca._analysis.common.rows import fit_state
from xpca._analysis.common.weights import WeightType, are_sampling_weights
from xpca._backends.devices import device_context
from xpca._core.composite import Convention
from xpca._core.ranking import rank_scores
from xpca._data.groupby import Grouping, take_rows
from xpca._data.table import Table
from xpca._fit.options import FitConfig
from xpca._lib.array import Array, get_namespace, take_columns, to_host
from xpca._lib.chunking import split_range
from xpca._model.state import ModelState

MAX_MULTINOMIAL_TRIALS = 2**62


class BootstrapSettings(NamedTuple):
    """The arguments of `bootstrap`, and two options for panel data.

    `rank_groups` and `resampling_units` have a code from 0 for each row. Rows are ranked within
    their group, and all rows of a unit are drawn together.
    """

    n_resamples: int = 1000
    level: float = 0.95
    seed: Seed = 0
    convention: Convention = "textbook"
    weight_type: WeightType = "auto"
    rank_groups: np.ndarray | None = None
    resampling_units: np.ndarray | None = None


class BatchResult(NamedTuple):
    """The results of the resamples in a batch that could be fitted."""

    resample_count: int
    statistics: dict[str, Array]  # each with a first axis of length `resample_count`
    sign_flip_counts: np.ndarray  # (k,)
    swap_counts: np.ndarray  # (k,)
    squared_correlation_sums: np.ndarray  # (r, r)


def draw_weights(
    table: Table, settings: BootstrapSettings, rng: np.random.Generator, batch_size: int
) -> Iterator[np.ndarray]:
    """Yield the row weights of each batch of resamples, shape (batch_size, n)."""
    units = settings.resampling_units
    unit_count = table.values.shape[0] if units is None else int(units.max()) + 1
    weights = None if table.weights is None else to_host(table.weights).astype(np.float64)
    has_frequencies = not (
        weights is None or units is not None or are_sampling_weights(weights, settings.weight_type)
    )
    for batch in split_range(settings.n_resamples, size=batch_size):
        size = batch.stop - batch.start
        if weights is not None and has_frequencies:
            trial_count = round(min(weights.sum(), MAX_MULTINOMIAL_TRIALS))
            yield rng.multinomial(trial_count, weights / weights.sum(), size)
            continue
        # Offset the draws of each resample, so that one bincount call counts them all.
        draws = rng.integers(0, unit_count, (size, unit_count))
        draws += unit_count * np.arange(size)[:, None]
        counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
        if units is not None:
            counts = counts[:, units]
        yield counts if weights is None else counts * weights


def fit_resamples(
    reference: ModelState,
    basis: Eigenbasis,
    table: Table,
    config: FitConfig,
    settings: BootstrapSettings,
    weights: np.ndarray,
) -> BatchResult:
    """Fit `table` under each row of `weights`. The rows are broadcast, not copied."""
    xp = get_namespace(table.values)
    values = xp.broadcast_to(table.values, (len(weights), *table.values.shape))
    batch = table._replace(values=values, weights=None)
    resamples = fit_state(batch._replace(weights=weights), config)
    alignment = align_components(reference, resamples)
    valid = np.flatnonzero(to_host(resamples.solution.valid))
    statistics = compute_statistics(alignment.state, batch, settings)
    return BatchResult(
        resample_count=len(valid),
        statistics={name: take_rows(array, valid) for name, array in statistics.items()},
        sign_flip_counts=to_host(alignment.sign_flips)[valid].sum(axis=0),
        swap_counts=to_host(alignment.swaps)[valid].sum(axis=0),
        squared_correlation_sums=sum_squared_correlations(
            basis,
            take_rows(resamples.spectrum.values, valid),
            take_rows(resamples.spectrum.vectors, valid),
        ),
    )


def compute_statistics(
    state: ModelState, table: Table, settings: BootstrapSettings
) -> dict[str, Array]:
    """Return the statistics that get intervals, keyed by their field name in `Bootstrap`."""
    with device_context(state.output_array):
        composite_weights = state.compute_composite_direction(settings.convention)[..., 0, :]
        statistics = {
            "eigenvalues": state.export_result(state.spectrum.values),
            "contribution_rate": state.export_result(state.spectrum.rates),
            "loadings": state.export_result(state.loadings.mT),
            "composite_weights": state.export_result(composite_weights),
        }
    projector = state.build_composite_projector(settings.convention)
    statistics["ranks"] = projector.project_table(
        table, lambda scores: _rank_within_groups(scores, settings.rank_groups)
    )
    return statistics


def _rank_within_groups(scores: Array, codes: np.ndarray | None) -> Array:
    if codes is None:
        return rank_scores(scores)
    grouping = Grouping(codes, int(codes.max()) + 1)
    groups = [grouping.get_row_indices(code) for code in np.flatnonzero(grouping.sizes).tolist()]
    ranks = [rank_scores(take_columns(scores, indices)) for indices in groups]
    original_order = np.argsort(np.concatenate(groups))
    return take_columns(get_namespace(scores).concat(ranks, axis=-1), original_order)
