"""Eigenvalues of independently permuted columns, and the tests for when they are needed."""

__lazy_modules__ = ["scipy"]

import math
from collections.abc import Iterator

import numpy as np
import scipy

from xpca._analysis.common.options import make_replicate_config
from xpca._analysis.common.rows import fit_state, get_effective_weights, map_batches, prepare_table
from xpca._backends.devices import device_context
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._data.table import Table
from xpca._fit.options import FitConfig
from xpca._lib.array import is_sparse, map_arrays, to_host
from xpca._lib.chunking import BLOCK_SIZE, split_range

# The significance level at which the range of a column rejects normality.
NORMALITY_LEVEL = 1e-3
# The same for the median over at least this many columns.
MEDIAN_LEVEL = 0.03
MIN_MEDIAN_COLUMNS = 5
# Two extreme values in one row change a correlation by z**2 / sqrt(n) standard errors.
MAX_EXTREME_INFLUENCE = 0.5
# The largest skewness and excess kurtosis of a correlation's null distribution to treat as normal.
MAX_NULL_SKEWNESS = 0.1
MAX_NULL_KURTOSIS = 0.3


def has_influential_extremes(statistics: ColumnStatistics) -> bool:
    """Screen for non-normal columns that could distort the noise, without reading the rows."""
    statistics = map_arrays(statistics, to_host)
    sample_size, row_count = float(statistics.n_samples), statistics.row_count
    is_known = statistics.minimum < statistics.maximum
    if not is_known.any():
        return False
    deviations = statistics.from_units(np.sqrt(statistics.squares / statistics.weight))
    distances = np.abs([statistics.minimum - statistics.mean, statistics.maximum - statistics.mean])
    extremes = distances[:, is_known] / deviations[is_known]
    if extremes.max() ** 2 <= MAX_EXTREME_INFLUENCE * math.sqrt(sample_size):
        return False
    # A heavy tail makes one extreme too large, and skewness makes the other too small.
    too_large = row_count * scipy.special.ndtr(-extremes.max())
    too_small = scipy.special.ndtr(extremes.min(axis=0)) ** min(row_count, sample_size)
    if extremes.size * min(too_large, too_small.min()) < NORMALITY_LEVEL:
        return True
    # With few rows, no single column is significant, but the typical column can be.
    return len(too_small) >= MIN_MEDIAN_COLUMNS and bool(np.median(too_small) < MEDIAN_LEVEL)


def has_non_normal_correlations(table: Table) -> bool:
    """Test the skewness and kurtosis of the correlations between the permuted columns."""
    sample_size = len(table.values) if table.weights is None else float(table.weights.sum())
    skewness, kurtosis = [0.0], [0.0]
    for column in table.values.T:
        observed = column[~np.isnan(column)].astype(np.float64)
        if len(observed) and np.ptp(observed):
            scaled = (observed - observed[0]) / np.ptp(observed)
            zscores = (scaled - scaled.mean()) / scaled.std()
            squares = zscores * zscores
            skewness.append(abs(np.mean(squares * zscores)))
            kurtosis.append(np.mean(squares * squares))
    null_skewness = np.prod(np.sort(skewness)[-2:]) / math.sqrt(sample_size)
    null_kurtosis = (np.prod(np.sort(kurtosis)[-2:]) - 9) / sample_size
    return bool(null_skewness > MAX_NULL_SKEWNESS or null_kurtosis > MAX_NULL_KURTOSIS)


def expand_observations(table: Table, config: FitConfig) -> Table:
    """Return the variables as a dense NumPy array with one row for each observation."""
    with device_context(table.template):
        weights = get_effective_weights(prepare_table(table, config.backend), config.backend)
        values = table.select_columns()
        values = to_host(values.toarray() if is_sparse(values) else values)
    result = Table(values=values, columns=table.columns, missing=table.missing)
    if np.array_equal(weights, np.rint(weights)):
        return result._replace(values=np.repeat(values, weights.astype(np.intp), axis=0))
    return result._replace(values=values[weights > 0], weights=weights[weights > 0])


def simulate_permuted_eigenvalues(
    table: Table, config: FitConfig, simulation_count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield batches of descending eigenvalues. Weights and missing values keep their rows."""
    config = make_replicate_config(table, config)._replace(n_components=1, device=None)
    columns = np.ascontiguousarray(table.values.T)
    is_observed = ~np.isnan(columns)

    def simulate_batch(task: tuple[slice, np.random.Generator]) -> np.ndarray:
        batch, batch_rng = task
        permuted = np.repeat(columns[None], batch.stop - batch.start, axis=0)
        if is_observed.all():
            batch_rng.permuted(permuted, axis=2, out=permuted)
        else:
            for index, rows in enumerate(is_observed):
                permuted[:, index, rows] = batch_rng.permuted(permuted[:, index, rows], axis=1)
        state = fit_state(table._replace(values=permuted.mT), config)
        return to_host(state.spectrum.values)

    batches = split_range(simulation_count, size=max(BLOCK_SIZE // columns.size, 1))
    tasks = zip(batches, rng.spawn(len(batches)), strict=True)
    return map_batches(simulate_batch, tasks, columns, columns.nbytes)
