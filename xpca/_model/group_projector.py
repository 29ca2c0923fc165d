"""Project each row with the batch element that was fitted to the row's group."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpca._backends.devices import device_context
from xpca._backends.transfer import as_kernel_array, convert_array
from xpca._core.batches import take_batch_elements
from xpca._core.ranking import rank_scores
from xpca._core.value_checks import find_nonfinite_error
from xpca._data.arrays import is_array
from xpca._data.group_keys import GroupKeys, factorize_keys
from xpca._data.groupby import (
    GroupBatch,
    Grouping,
    gather_batch,
    get_batch_size,
    merge_row_ranges,
    take_rows,
)
from xpca._data.materialize import materialize_for_scoring, require_dense
from xpca._data.table import Table
from xpca._lib.array import Array, all_true, asarray_like, get_namespace, get_working_dtype, to_host
from xpca._lib.chunking import BLOCK_SIZE
from xpca._lib.errors import InvalidMemberWarning, suppress_warnings
from xpca._lib.parallel import map_ordered
from xpca._lib.tracing import is_tracked
from xpca._model.projector import Projector

OPERATION_NAME = "Scoring by group"
BATCH_BYTES = 16 * BLOCK_SIZE  # the working memory of one batch, which bounds the concurrency


class GroupProjector(NamedTuple):
    """A batched projector, the key of each of its batch elements, and the `by` argument."""

    projector: Projector
    groups: GroupKeys
    by: Any

    def transform(self, data: Any) -> Any:
        """Project the rows, and return the same kind of container as `data`."""
        table, values = self._project(data, rank=False)
        labels = self.projector.output_labels
        return values if labels is None else table.wrap(values, labels)

    def rank_rows(self, data: Any) -> Array:
        """Rank each row within its group."""
        _, ranks = self._project(data, rank=True)
        return ranks

    def _project(self, data: Any, *, rank: bool) -> tuple[Table, Array]:
        projector = self.projector
        materialized = materialize_for_scoring(
            data, projector.input_columns, projector.missing, OPERATION_NAME, self.by
        )
        source = require_dense(materialized.table, OPERATION_NAME)
        keys, codes = factorize_keys(
            materialized.key_columns,
            source.values.shape[0],
            source.locate_row,
            drop=projector.missing == "drop",
        )
        element_indices = self.groups.get_indices(keys)
        with device_context(source.values):
            table = source._replace(weights=None)
            if not is_tracked(projector.directions):
                table = table._replace(values=as_kernel_array(table.values, "auto"))
            values = self._project_groups(table, Grouping(codes, len(keys)), element_indices, rank)
            if not all_true(values != 0 if rank else get_namespace(values).isfinite(values)):
                self._check_finite_input(table, codes, element_indices)
            return source, convert_array(values, source.values)

    def _project_groups(
        self, table: Table, grouping: Grouping, element_indices: np.ndarray, rank: bool
    ) -> Array:
        """Project groups of similar size together, and return the results in row order."""
        x, labels = table.values, self.projector.output_labels
        xp = get_namespace(x)
        row_count, column_count = x.shape
        k, m = self.projector.directions.shape[-2:]
        # Results are concatenated in batch order, after one NaN result for rows without a key.
        shape = (1,) if labels is None else (1, len(labels))
        nan_result = asarray_like(np.full(shape, np.nan), x, get_working_dtype(x))
        results = [rank_scores(nan_result) if rank else nan_result]
        result_indices, result_count = np.zeros(row_count, np.intp), 1

        batches = grouping.split_batches(column_count, k * m, get_batch_size(x))
        project_batch = partial(self._project_batch, table, grouping, element_indices)
        # The warning would locate rows within a padded batch, not within the input.
        with suppress_warnings(InvalidMemberWarning):
            projected = map_ordered(project_batch, batches, x, BATCH_BYTES)
            for batch, parts in merge_row_ranges(batches, projected):
                values = parts[0] if len(parts) == 1 else xp.concat(parts, axis=1)
                rows, is_real = grouping.get_batch_rows(batch)
                if rank:
                    values = rank_scores(xp.where(convert_array(is_real, values), values, xp.nan))
                result_indices[rows[is_real]] = result_count + np.flatnonzero(is_real)
                results.append(xp.reshape(values, (-1, *values.shape[2:])))
                result_count += is_real.size
        return take_rows(xp.concat(results, axis=0), result_indices)

    def _project_batch(
        self, table: Table, grouping: Grouping, element_indices: np.ndarray, batch: GroupBatch
    ) -> Array:
        indices = element_indices[batch.group_indices]
        with device_context(self.projector.model_template):
            projector = self.projector._replace(
                directions=take_batch_elements(self.projector.directions, indices),
                scaling=take_batch_elements(self.projector.scaling, indices),
            )
        rows, _ = grouping.get_batch_rows(batch)
        return projector.project_table(gather_batch(table, rows))

    def _check_finite_input(
        self, table: Table, codes: np.ndarray, element_indices: np.ndarray
    ) -> None:
        """Raise for a non-finite value, except in groups that the fit reported as invalid."""
        with device_context(self.projector.model_template):
            is_valid_element = ~np.isnan(to_host(self.projector.directions[:, 0, 0]))
        # The code -1, of a row without a key, selects the appended False.
        is_checked_row = np.append(is_valid_element[element_indices], False)[codes]
        error = find_nonfinite_error(
            table.values,
            table.columns.labels,
            table.columns.selected if table.has_unselected_columns else None,
            table.locate_row,
            allow_nan=self.projector.missing != "raise",
            weights=is_checked_row,
        )
        if error:
            raise error


def bind_group_keys(
    projector: Projector, groups: GroupKeys, data: Any, by: Any
) -> Projector | GroupProjector:
    """Return a projector by group. `by` defaults to the names of the key columns of the fit."""
    if by is None:
        if is_array(data) or not groups.names:
            return projector
        by = groups.names[0] if len(groups.names) == 1 else list(groups.names)
    return GroupProjector(projector=projector, groups=groups, by=by)
