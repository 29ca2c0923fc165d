"""Fit data, load its rows into memory, and select among them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from xpca._backends.devices import device_context, should_offload_to_gpu
from xpca._backends.dispatch import Backend
from xpca._backends.transfer import as_kernel_array
from xpca._core.moments.accumulation import find_empty_columns
from xpca._core.value_checks import RowLocator
from xpca._core.weights import prepare_weights
from xpca._data.groupby import take_rows
from xpca._data.in_memory import TableSource
from xpca._data.materialize import materialize_for_fit, materialize_for_scoring, require_dense
from xpca._data.source import ExecutionOptions
from xpca._data.table import Table
from xpca._fit.fit import fit_source, open_fit_source
from xpca._fit.options import DataLike, FitConfig
from xpca._lib.array import Array, is_sparse, to_host
from xpca._lib.chunking import BLOCK_SIZE
from xpca._lib.parallel import map_ordered
from xpca._model.state import ModelState

# The minimum memory that the scheduler assumes for one batch, which bounds the concurrency.
MIN_BATCH_BYTES = 16 * BLOCK_SIZE


def fit_state(data: DataLike | Table, config: FitConfig) -> ModelState:
    """Open and fit `data` under a validated configuration."""
    source, config = open_fit_source(data, config)
    return fit_source(source, config)


def load_rows(
    function_name: str, data: DataLike | Table, config: FitConfig
) -> tuple[Table, FitConfig]:
    """Return the rows that `fit` would read, and the configuration for fitting that table."""
    loaded = materialize_for_fit(
        data, config.columns, config.sample_weight, config.missing, function_name
    )
    return loaded.table, clear_read_options(config)


def clear_read_options(config: FitConfig) -> FitConfig:
    """Remove the options that reading has already applied to a `Table` or to `Moments`."""
    return config._replace(columns=None, sample_weight=None)


def load_rows_to_score(state: ModelState, X: DataLike | Table, function_name: str) -> Table:
    """Return the rows of `X`, with the variables of a model."""
    solution = state.solution
    return materialize_for_scoring(X, solution.columns, solution.missing, function_name).table


def open_dense_context(
    function_name: str, table: Table, config: FitConfig
) -> AbstractContextManager[Any]:
    """Return the device context for computing on `table`, which must be dense."""
    values = require_dense(table, function_name).values
    return device_context(values, should_offload_to_gpu(values, config.device))


def prepare_table(table: Table, backend: Backend) -> Table:
    """Convert the values to the namespace of the kernels, with validated weights beside them."""
    if not is_sparse(table.values):
        table = table._replace(values=as_kernel_array(table.values, backend))
    weights = prepare_weights(table.template, table.weights, "raise", table.locate_row)
    return table._replace(weights=weights.values)


def get_effective_weights(table: Table, backend: Backend) -> np.ndarray:
    """Return the weight (n,) of each row of a prepared table, which is 0 for a dropped row."""
    source, execution = TableSource(table), ExecutionOptions(backend)
    if is_sparse(table.values):
        weights = source.build_sparse_matrix(execution).weights.values
    else:
        matrix = source.build_dense_matrix(execution)
        if table.missing == "drop":
            matrix = matrix.mask_incomplete_rows(ignored_columns=find_empty_columns(matrix))
        weights = matrix.weights.values
    if weights is None:
        return np.ones(table.values.shape[0])
    return to_host(weights).astype(np.float64)


def select_rows(table: Table, indices: np.ndarray) -> Table:
    """Copy the rows at `indices`. Error messages still give their original locations."""
    values = table.values
    return table._replace(
        values=values[indices, :] if is_sparse(values) else take_rows(values, indices),
        weights=None if table.weights is None else take_rows(table.weights, indices),
        locate_row=partial(_locate_selected_row, table.locate_row, indices),
    )


def map_batches[Item, Output](
    function: Callable[[Item], Output],
    items: Iterable[Item],
    template: Array | None,
    item_bytes: int = 0,
) -> Iterator[Output]:
    """Call `map_ordered` for items that each process about one block of values."""
    return map_ordered(function, items, template, max(item_bytes, MIN_BATCH_BYTES))


def _locate_selected_row(locate_row: RowLocator, indices: np.ndarray, row: int) -> str:
    return locate_row(int(indices[row]))
