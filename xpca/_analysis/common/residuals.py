"""Blockwise evaluation of per-row statistics of the scaled variables, scores and residuals."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xpca._backends import dispatch
from xpca._backends.contract import Standardizer
from xpca._backends.devices import device_context
from xpca._backends.transfer import as_kernel_array, convert_array
from xpca._core.em.imputation import impute_missing
from xpca._core.scaling import compute_shift_scale
from xpca._data.groupby import get_batch_size
from xpca._data.table import Table
from xpca._lib.array import (
    Array,
    cast,
    get_namespace,
    get_working_dtype,
    is_numpy,
    is_sparse,
    map_arrays,
    to_host,
)
from xpca._lib.chunking import split_range
from xpca._lib.parallel import map_ordered
from xpca._model.state import ModelState

MIN_BLOCK_ROWS = 16
BLOCK_BYTES = 2**22


class ProjectedBlock(NamedTuple):
    """A block of rows and its projection on k components."""

    standardized: Array  # (n_rows, m), after flipping and scaling
    scores: Array  # (n_rows, k), NaN for a row that cannot be scored
    components: Array  # (k, m)
    whitening_factors: Array  # (k,), zero for a component below the noise floor

    @property
    def whitened_scores(self) -> Array:
        return self.scores * self.whitening_factors

    @property
    def residuals(self) -> Array:
        # Subtract elementwise: the difference of two squared norms would lose precision.
        return self.standardized - self.scores @ self.components


def sum_row_squares(values: Array) -> Array:
    """Return the squared Euclidean norm of each row of `values` (n, m)."""
    if is_numpy(values):  # np.sum is slow along a short axis.
        return np.einsum("ij,ij->i", values, values)
    return get_namespace(values).sum(values * values, axis=1)


def map_projected_blocks(
    state: ModelState, table: Table, function: Callable[[ProjectedBlock], list[Array]]
) -> list[Array]:
    """Apply `function` to each block of `table` and concatenate each of its outputs along rows.

    The results are in the namespace that the kernels use for `table`.
    """
    backend = state.solution.backend
    dtype_bits = get_namespace(table.template).finfo(get_working_dtype(table.template)).bits
    with device_context(state.output_array):
        projector = state.build_score_projector().to_host()
        projector = projector._replace(model_template=projector.directions)
        whitening_factors = np.linalg.norm(to_host(state.whitened_components), axis=1)
        shift_scale, offset = compute_shift_scale(
            projector.scaling.statistics, np.float32 if dtype_bits == 32 else np.float64
        )
    with device_context(table.template):
        if not is_sparse(table.values):
            table = table._replace(values=as_kernel_array(table.values, backend))
        template = table.template

        def convert(array: np.ndarray) -> Array:
            return cast(convert_array(array, template), get_working_dtype(template))

        standardizer = map_arrays(
            Standardizer(shift_scale=shift_scale, offset=offset, gain=projector.scaling.gain),
            convert,
        )
        components, whitening_factors = convert(projector.directions), convert(whitening_factors)

        def process_block(rows: slice) -> list[Array]:
            block = table.slice_rows(rows.start, rows.stop)
            if is_sparse(block.values):
                block = block._replace(values=block.values.toarray())
            scores = projector.project_table(block)
            values = block.select_columns()
            if projector.imputer is not None:
                values = impute_missing(values, projector.imputer)
            kernel = dispatch.select_kernel(dispatch.STANDARDIZE, values, backend)
            return function(
                ProjectedBlock(
                    standardized=kernel.run(values, standardizer, None),
                    scores=scores,
                    components=components,
                    whitening_factors=whitening_factors,
                )
            )

        row_count, column_count = table.values.shape
        block_rows = max(get_batch_size(template) // (2 * column_count), MIN_BLOCK_ROWS)
        blocks = split_range(row_count, size=block_rows) or [slice(0, 0)]
        outputs = map_ordered(process_block, blocks, template, BLOCK_BYTES)
        xp = get_namespace(template)
        return [xp.concat(parts, axis=0) for parts in zip(*outputs, strict=True)]
