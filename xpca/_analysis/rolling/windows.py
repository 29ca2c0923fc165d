"""The moments of sliding windows.

No row is ever subtracted, because the rounding error of an outlier would then persist in every
later window. Instead, neighboring windows share the moments of their common rows, called their
core. The cores are themselves windows with a longer step, so each row is read O(log(window))
times.
"""

from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xpca._analysis.common.subset_fitter import SubsetFitter, Subsets
from xpca._backends import dispatch
from xpca._core.batches import concatenate_moments, take_batch_elements
from xpca._core.moments.moments import Moments, scale_weights
from xpca._data.groupby import gather_batch
from xpca._data.table import Table
from xpca._lib.array import (
    Array,
    asarray_like,
    cast,
    get_widest_float,
    get_working_dtype,
    is_numpy,
    safe_divide,
)
from xpca._lib.chunking import split_range
from xpca._lib.progress import ProgressCallback, ignore_progress

WINDOWS_PER_CORE = 8
# A merge is limited by memory bandwidth. The products of rows become more efficient as m grows.
MERGE_COST_IN_ROWS, MAX_MERGE_COST_IN_ROWS = 32, 256


class Windows(NamedTuple):
    """Equally spaced windows. The weight of a row is ``decay ** age``, and the last has age 0."""

    starts: np.ndarray  # (count,)
    length: int
    step: int
    decay: float | None = None
    weight_factors: np.ndarray | None = None  # (count,), which normalize the decaying weights

    def select(self, indices: slice) -> "Windows":
        factors = None if self.weight_factors is None else self.weight_factors[indices]
        return self._replace(starts=self.starts[indices], weight_factors=factors)

    def compute_decay_weights(self, offsets: np.ndarray) -> np.ndarray | None:
        """Return the weights of the rows at `offsets` from the start of a window."""
        return None if self.decay is None else self.decay ** (self.length - 1 - offsets)

    def sum_rows(self, values: np.ndarray, coefficients: np.ndarray | None = None) -> Array:
        """Return the sum of `values` (n,) over each window, weighted by `coefficients`."""
        if coefficients is None:
            totals = np.r_[0, np.cumsum(values)]
            return totals[self.starts + self.length] - totals[self.starts]
        views = sliding_window_view(values, self.length)[self.starts[0] :: self.step]
        return np.einsum("ij,j->i", views[: len(self.starts)], coefficients)


def normalize_decay(windows: Windows, row_weights: np.ndarray) -> Windows:
    """Scale the decaying weights of each window to sum to its effective sample size.

    The divisor ``n - 1`` of the fit then equals that of `numpy.cov` with `aweights`.
    """
    weights = windows.compute_decay_weights(np.arange(windows.length))
    if weights is None:
        return windows
    # Equal row weights give every window the same factor.
    distinct = windows.select(slice(1)) if np.ptp(row_weights) == 0 else windows
    factors = safe_divide(
        distinct.sum_rows(row_weights, weights), distinct.sum_rows(row_weights, weights**2)
    )
    return windows._replace(weight_factors=np.broadcast_to(factors, windows.starts.shape))


def describe_subsets(table: Table, windows: Windows, sample_sizes: np.ndarray) -> Subsets:
    offsets = np.arange(windows.length)

    def gather_windows(indices: np.ndarray) -> Table:
        weights = windows.compute_decay_weights(offsets)
        if weights is not None and windows.weight_factors is not None:
            weights = weights * windows.weight_factors[indices, None]
        return _gather_weighted_rows(table, windows.starts[indices, None] + offsets, weights)

    return Subsets(
        sample_sizes=sample_sizes,
        row_counts=np.broadcast_to(windows.length, windows.starts.shape),
        get_row_indices=lambda index: windows.starts[index] + offsets,
        gather_batch=gather_windows,
    )


def compute_window_moments(
    fitter: SubsetFitter, windows: Windows, progress: ProgressCallback = ignore_progress
) -> Moments:
    """Return the moments of each window, as a batch."""
    view = _make_window_view(fitter, windows)
    if view is not None:
        moments = fitter.compute_moments(view)
        row_stop = int(windows.starts[-1]) + windows.length
        progress(row_stop, row_stop)
        return moments
    moments = _accumulate_with_cores(fitter, windows, progress)
    if windows.weight_factors is None:
        return moments
    return _scale_each_element(moments, windows.weight_factors)


def _make_window_view(fitter: SubsetFitter, windows: Windows) -> Table | None:
    """Return the windows as a strided view, if a kernel can share the work among them."""
    table = fitter.table
    is_host_array = is_numpy(table.values) and not fitter.is_offloaded
    is_unweighted = table.is_unweighted and windows.decay is None
    if not (is_host_array and is_unweighted and fitter.config.backend == "auto"):
        return None
    needs_copy = table.has_unselected_columns or table.values.dtype.char not in "fd"
    if needs_copy and windows.step > fitter.variable_count:
        return None  # The copy would be larger than the result.
    rows = table.values[windows.starts[0] : windows.starts[-1] + windows.length]
    rows = cast(table.select_columns(rows), get_working_dtype(rows))
    view = sliding_window_view(rows, windows.length, axis=0)[:: windows.step].mT
    return Table(view, table.columns) if dispatch.is_sliding_window_view(view) else None


def _accumulate_with_cores(
    fitter: SubsetFitter, windows: Windows, progress: ProgressCallback = ignore_progress
) -> Moments:
    starts, core_step = windows.starts, WINDOWS_PER_CORE * windows.step
    core_length, core_moments = 0, None
    merge_cost = min(MERGE_COST_IN_ROWS + 2 * fitter.variable_count, MAX_MERGE_COST_IN_ROWS)
    if len(starts) > 2 and windows.length >= 2 * core_step + merge_cost:
        core_length = windows.length - core_step
        core_starts = starts[::WINDOWS_PER_CORE] + core_step
        cores = Windows(core_starts, length=core_length, step=core_step, decay=windows.decay)
        core_moments = _accumulate_with_cores(fitter, cores)
    edge_length = windows.length - core_length  # the rows of a window outside its core
    block_rows = max(fitter.block_size, 4 * fitter.matrix_size) // fitter.row_size
    window_size = edge_length * fitter.row_size + fitter.matrix_size
    batches = split_range(len(starts), size=max(fitter.block_size // window_size, 1))

    def accumulate_batch(batch: slice) -> Moments:
        indices = np.arange(batch.start, batch.stop)
        rows_after_core = indices % WINDOWS_PER_CORE * windows.step
        rows_before_core = (edge_length - rows_after_core)[:, None]

        def accumulate_edge_rows(rows: slice) -> Moments:
            offsets = np.arange(rows.start, rows.stop)
            offsets = np.where(offsets < rows_before_core, offsets, offsets + core_length)
            row_indices = starts[batch, None] + offsets
            weights = windows.compute_decay_weights(offsets)
            return fitter.compute_moments(_gather_weighted_rows(fitter.table, row_indices, weights))

        edges = reduce(add, map(accumulate_edge_rows, split_range(edge_length, size=block_rows)))
        if core_moments is None:
            return edges
        shared: Moments = take_batch_elements(core_moments, indices // WINDOWS_PER_CORE)
        if windows.decay is not None:
            shared = _scale_each_element(shared, windows.decay**rows_after_core)
        return shared + edges

    parts, row_stop = [], int(starts[-1]) + windows.length
    for batch, part in zip(batches, fitter.map_batches(accumulate_batch, batches), strict=True):
        parts.append(part)
        progress(int(starts[batch.stop - 1]) + windows.length, row_stop)
    return concatenate_moments(parts)


def _gather_weighted_rows(table: Table, indices: np.ndarray, weights: np.ndarray | None) -> Table:
    """Copy the rows at `indices` (count, n), with their weights multiplied by `weights`."""
    batch = gather_batch(table, indices)
    if weights is None:
        return batch
    factors = asarray_like(weights, batch.values, get_widest_float(batch.values))
    return batch._replace(weights=factors if batch.weights is None else factors * batch.weights)


def _scale_each_element(moments: Moments, factors: np.ndarray) -> Moments:
    return scale_weights(moments, asarray_like(factors[:, None].copy(), moments._stored_array))
