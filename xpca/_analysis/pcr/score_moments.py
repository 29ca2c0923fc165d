"""The sufficient statistics of a regression: joint moments of whitened scores and targets."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from xpca._analysis.common.rows import map_batches, select_rows
from xpca._backends.transfer import convert_record
from xpca._core.columns import Columns
from xpca._core.moments.moments import Moments
from xpca._data.groupby import get_batch_size, take_rows
from xpca._data.in_memory import TableSource
from xpca._data.source import ExecutionOptions
from xpca._data.streams.base import compute_chunk_moments
from xpca._data.table import Table
from xpca._lib.array import (
    Array,
    cast,
    get_diagonal,
    get_namespace,
    get_widest_float,
    is_sparse,
    map_arrays,
    outer_product,
)
from xpca._lib.chunking import split_range
from xpca._model.state import ModelState

MIN_BLOCK_ROWS = 64


class ScoreMoments(NamedTuple):
    """Moments of k whitened scores and t targets. Products are centered, in the targets' units."""

    total_weight: float
    score_mean: Array  # (k,)
    target_mean: Array  # (t,)
    score_products: Array  # (k, k)
    cross_products: Array  # (k, t)
    target_squares: Array  # (t,)


def project_joint_moments(state: ModelState, joint_moments: Moments) -> ScoreMoments:
    """Project the moments of the model's variables followed by the targets."""
    fitted, gain = state.statistics, state.solution.scaling.gain
    xp, count = state.xp, state.variable_count
    joint = convert_record(joint_moments._statistics, gain)
    scatter = convert_record(joint_moments._scatter, gain)
    predictors = map_arrays(joint, lambda values: values[:count])
    directions = state.whitened_components * gain
    # Subtract the shifts first, to keep the low-order bits of both means.
    mean_difference = (predictors.shift - fitted.shift) + predictors.from_units(predictors.offset)
    weights = directions * fitted.to_units(predictors.from_units(xp.ones_like(gain)))
    target_units = joint.from_units(xp.ones_like(joint.offset))[count:]
    return ScoreMoments(
        total_weight=float(joint.n_samples),
        score_mean=directions @ (fitted.to_units(mean_difference) - fitted.offset),
        target_mean=joint.mean[count:],
        score_products=weights @ scatter[:count, :count] @ weights.mT,
        cross_products=weights @ scatter[:count, count:] * target_units,
        target_squares=joint.squares[count:] * target_units * target_units,
    )


class RegressionData(NamedTuple):
    """A prepared table and its targets (n, t), in the same namespace and on the same device."""

    table: Table
    targets: Array
    execution: ExecutionOptions

    def compute_joint_moments(self, row_indices: np.ndarray) -> Moments:
        """Return the moments of the predictors, followed by the targets, over some rows."""
        predictors, target_count = self.table.columns, self.targets.shape[1]
        header = predictors.header
        if header:  # A NUL prefix cannot collide with a user's column name.
            header = (*header, *(f"\0{index}" for index in range(target_count)))
        width = predictors.width + target_count
        selected = (*predictors.indices, *range(predictors.width, width))
        columns = Columns(width=width, header=header, selected=selected)
        return self._accumulate(Table.select_columns, columns, row_indices)

    def compute_score_moments(
        self, state: ModelState, row_indices: np.ndarray | None
    ) -> ScoreMoments:
        """Score the rows at `row_indices`, or all rows, and return their moments."""
        count = state.component_count
        moments = self._accumulate(
            state.build_score_projector(whiten=True).project_table,
            Columns(count + self.targets.shape[1]),
            row_indices,
        )
        statistics = convert_record(moments._statistics, state.components)
        units = statistics.from_units(state.xp.ones_like(statistics.offset))
        scatter = convert_record(moments._scatter, state.components) * outer_product(units)
        return ScoreMoments(
            total_weight=float(statistics.n_samples),
            score_mean=statistics.mean[:count],
            target_mean=statistics.mean[count:],
            score_products=scatter[:count, :count],
            cross_products=scatter[:count, count:],
            target_squares=get_diagonal(scatter)[count:],
        )

    def _accumulate(
        self,
        compute_features: Callable[[Table], Array],
        columns: Columns,
        row_indices: np.ndarray | None,
    ) -> Moments:
        """Return the moments of the features of each block of rows, followed by its targets."""
        table, template = self.table, self.table.template
        xp, dtype = get_namespace(template), get_widest_float(template)

        def accumulate_block(rows: slice) -> Moments:
            if row_indices is None:
                block, targets = table.slice_rows(rows.start, rows.stop), self.targets[rows, :]
            else:
                block = select_rows(table, row_indices[rows])
                targets = take_rows(self.targets, row_indices[rows])
            joint = Table(
                values=xp.concat([cast(compute_features(block), dtype), targets], axis=1),
                columns=columns,
                locate_row=block.locate_row,
                weights=block.weights,
                missing="drop" if table.missing == "drop" else "raise",  # for empty columns
            )
            return compute_chunk_moments(True, TableSource(joint), self.execution).moments

        joint_width = len(columns.indices)
        row_size = joint_width if is_sparse(table.values) else max(joint_width, template.shape[1])
        block_rows = max(get_batch_size(template) // row_size, joint_width, MIN_BLOCK_ROWS)
        row_count = table.values.shape[0] if row_indices is None else len(row_indices)
        blocks = split_range(row_count, size=block_rows)
        block_bytes = 16 * block_rows * row_size
        return reduce(add, map_batches(accumulate_block, blocks, template, block_bytes))
