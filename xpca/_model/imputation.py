"""`Model.impute` for every source of rows."""

from functools import partial
from typing import Any

import array_api_compat as compat

from xpca._backends.devices import device_context
from xpca._backends.transfer import as_kernel_array, convert_array
from xpca._core.em.imputation import Imputer, impute_missing, impute_sparse
from xpca._core.projection import check_batch_shapes
from xpca._data.read_options import match_model_columns
from xpca._data.table import Table
from xpca._lib.array import Array, is_numpy, is_sparse, map_arrays, take_columns, to_host
from xpca._lib.tracing import is_transform_wrapped
from xpca._model.state import ModelState


def impute_rows(state: ModelState, data: Any) -> Any:
    """Return the model's variables of `data` with NaN replaced, in the same kind of container."""
    inverse = state.build_inverse_projector()  # has the labels and column order of the result
    labels, order = inverse.output_labels or (), inverse.output_order
    reader = inverse._replace(input_columns=state.solution.columns, missing="em")
    imputer = state.build_imputer()._replace(keep_empty_columns=True)
    if (stream := reader.open_stream(data)) is not None:
        if not stream.scores_on_calling_thread:
            imputer = map_arrays(imputer, to_host)
        return stream.compute_scores(partial(_impute_chunk, imputer, order), labels)
    table = match_model_columns(data, state.solution.columns)
    return table.wrap(_impute_table(imputer, order, table), labels)


def _impute_chunk(imputer: Imputer, order: tuple[int, ...] | None, table: Table) -> Array:
    values = _impute_table(imputer, order, table)
    return values.toarray() if is_sparse(values) else values


def _impute_table(imputer: Imputer, order: tuple[int, ...] | None, table: Table) -> Array:
    rows, loadings = table.values, imputer.model.loadings
    if is_sparse(rows):
        if loadings.ndim > 2:
            raise ValueError(
                "A batched model cannot impute a sparse matrix. Select one element with model[i]."
            )
        with device_context(table.template):
            values = impute_sparse(table.select_columns(), imputer)
        return values[:, list(order)] if order else values
    if is_numpy(rows) and is_transform_wrapped(loadings):
        rows = convert_array(rows, loadings)
    check_batch_shapes(tuple(loadings.shape[:-2]), tuple(rows.shape[:-2]))
    with device_context(rows):
        # A NumPy or CuPy view of the rows would drop any gradient that the model has.
        is_untracked = is_numpy(loadings) or compat.is_cupy_array(loadings)
        view = as_kernel_array(rows, imputer.backend) if is_untracked else rows
        values = impute_missing(table.select_columns(view), imputer)
        return convert_array(take_columns(values, order) if order else values, rows)
