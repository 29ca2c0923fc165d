"""The source for a matrix, or a batch of matrices, that is entirely in memory."""

import math
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from xpca._backends import devices, dispatch, transfer
from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.portable.accumulate import accumulate_blocks, estimate_shift
from xpca._core.checks import BatchIndex, Checks
from xpca._core.columns import ColumnKeys
from xpca._core.dense import DenseMatrix
from xpca._core.moments.accumulation import (
    PAIRWISE_MATRIX_COUNT,
    check_matrix_order,
    compute_moments,
)
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._core.moments.moments import Moments
from xpca._core.operator import DenseOperator, StandardizedOperator
from xpca._core.scaling import Scaling
from xpca._core.sparse import SparseMatrix, find_sparse_nonfinite_error
from xpca._core.value_checks import check_integer_precision, find_nonfinite_error
from xpca._core.weights import prepare_weights
from xpca._data.anndata import get_anndata_columns, get_anndata_matrix, is_anndata
from xpca._data.arrays import array_to_table, is_array
from xpca._data.dataframe import dataframe_to_table, is_dataframe
from xpca._data.source import ExecutionOptions, MomentsResult, Source
from xpca._data.sparse import is_sparse_input, sparse_to_table
from xpca._data.table import Table
from xpca._data.unsupported import make_unsupported_error
from xpca._lib.array import (
    Array,
    get_namespace,
    has_inexact_integers,
    is_numpy,
    is_sparse,
)
from xpca._lib.chunking import BLOCK_SIZE, iter_row_blocks, split_range
from xpca._lib.progress import ProgressCallback, ignore_progress
from xpca._lib.tracing import is_tracked


def anndata_to_table(data: Any, keys: ColumnKeys | None, option_name: str = "columns") -> Table:
    """Convert an AnnData object, and load its `X` if that is on disk."""
    columns = get_anndata_columns(data).select(keys, option_name)
    table = as_table(get_anndata_matrix(data)).with_columns(columns)
    return table._replace(row_labels=(data.obs_names,))


def _is_array_like(data: object) -> bool:
    is_lazy = hasattr(data, "dask") or hasattr(data, "data_vars")
    return hasattr(data, "__array__") and not is_lazy


def _array_like_to_table(data: Any, keys: ColumnKeys | None) -> Table:
    array = np.asarray(data)
    is_series_of_vectors = array.ndim == 1 and array.size and np.ndim(array[0]) == 1
    return array_to_table(list(array) if is_series_of_vectors else array, keys)


# The first converter whose predicate accepts the data is used.
TABLE_CONVERTERS = (
    (is_sparse_input, sparse_to_table),
    (is_array, array_to_table),
    (is_anndata, anndata_to_table),
    (is_dataframe, dataframe_to_table),
    (_is_array_like, _array_like_to_table),
)


def as_table(data: Any, keys: ColumnKeys | None = None) -> Table:
    """Convert in-memory `data` and select the columns `keys`. A `Table` is returned unchanged."""
    if isinstance(data, np.ndarray):
        return array_to_table(data, keys)
    if isinstance(data, Table):
        return data
    for accepts, convert in TABLE_CONVERTERS:
        if accepts(data):
            return convert(data, keys)
    raise make_unsupported_error(data)


class _Accumulation(NamedTuple):
    moments: Moments
    kernel: str
    device: str


class TableSource(Source):
    """A `Source` for one `Table`."""

    is_in_memory = True
    row_count: int

    def __init__(self, table: Table) -> None:
        self.table = table
        self.columns = table.columns
        self.template = table.template
        self.row_count = int(table.values.shape[-2])
        for part in table.continuation:
            self.row_count += len(part.values)
        self._is_sparse = self.template is not table.values

    @property
    def density(self) -> float | None:
        values = self.table.values
        return values.nnz / math.prod(values.shape) if self._is_sparse else None

    @property
    def is_tracked(self) -> bool:
        return is_tracked(self.template) or is_tracked(self.table.weights)

    def materialize(self, progress: ProgressCallback = ignore_progress) -> Table:
        return self.table

    def should_offload(self, device: devices.Device) -> bool:
        if device is None:
            return False
        return devices.should_offload_to_gpu(self.template, device)

    def compute_moments(self, execution: ExecutionOptions, products: bool = True) -> MomentsResult:
        if products:
            check_matrix_order(len(self.columns.indices))
        if self._is_sparse:
            result = self._accumulate_sparse(execution, products)
        elif products and self.table.is_unweighted:
            result = self._accumulate_unweighted(execution)
        else:
            result = self._accumulate_dense(self.build_dense_matrix(execution), products)
        moments = result.moments
        if self.columns != moments._columns or self.table.missing != "raise":
            moments = replace(moments, _columns=self.columns, _missing=self.table.missing)
        execution.progress(self.row_count, self.row_count)
        checks = self._check_values(moments._statistics)
        return MomentsResult(moments, checks, result.kernel, result.device)

    def build_operator(
        self, execution: ExecutionOptions, scaling: Scaling, total_variance: Array
    ) -> StandardizedOperator:
        if not self._is_sparse:
            return DenseOperator(self.build_dense_matrix(execution), scaling, total_variance)
        return self.build_sparse_matrix(execution).build_operator(scaling, total_variance)

    def build_dense_matrix(self, execution: ExecutionOptions) -> DenseMatrix:
        """Return the values and validated weights of a dense table, as kernels take them."""
        table, is_offloaded = self.table, self.should_offload(execution.device)
        x = transfer.as_kernel_array(table.values, "auto" if is_offloaded else execution.backend)
        weights = prepare_weights(x, table.weights, table.missing, table.locate_row)
        return DenseMatrix(x, table.pending_selection, weights, execution.backend, is_offloaded)

    def build_sparse_matrix(self, execution: ExecutionOptions) -> SparseMatrix:
        """Return the values and validated weights of a sparse table, as kernels take them."""
        table = self.table
        weights = prepare_weights(self.template, table.weights, table.missing, table.locate_row)
        is_offloaded = self.should_offload(execution.device)
        return SparseMatrix.create(table.select_columns(), weights, execution.backend, is_offloaded)

    def _get_constant_row_count(self) -> int | None:
        """Return the total weight if it is known before the pass."""
        return self.row_count if self.table.is_unweighted else None

    def _accumulate_unweighted(self, execution: ExecutionOptions) -> _Accumulation:
        table, backend = self.table, execution.backend
        is_offloaded = self.should_offload(execution.device)
        x = transfer.as_kernel_array(table.values, "auto" if is_offloaded else backend)
        blocks = self._split_blocks(x) if table.continuation or table.has_unselected_columns else []
        accumulator = devices.select_accumulator(
            table.select_columns(blocks[0]) if blocks else x, backend, is_offloaded
        )

        def accumulate(shift_scale: ShiftScale | None) -> PartialSums:
            if blocks:
                if shift_scale is None:
                    shift_scale = ShiftScale(table.select_columns(estimate_shift(x).shift))
                selected_blocks = map(table.select_columns, blocks)
                sums = accumulate_blocks(accumulator.read, selected_blocks, x, shift_scale)
            else:
                sums = accumulator.read(x, shift_scale)
            return devices.move_sums_to_host(sums, backend)

        moments = compute_moments(accumulate, self.row_count)
        return _Accumulation(moments, accumulator.name, accumulator.device)

    def _split_blocks(self, x: Array) -> list[Array]:
        """Return `x` and its continuation, in small blocks if selecting columns will copy them."""
        parts = [x, *(part.values for part in self.table.continuation)]
        if not self.table.has_unselected_columns:
            return parts
        variable_count = len(self.columns.indices)
        copied_fraction = variable_count / x.shape[-1] / 4
        return [
            block
            for part in parts
            for block in iter_row_blocks(part, variable_count, copied_fraction=copied_fraction)
        ]

    def _accumulate_dense(self, matrix: DenseMatrix, products: bool) -> _Accumulation:
        kernels = dispatch.ACCUMULATE_WEIGHTED if products else dispatch.COLUMN_SUMS
        if products and matrix.weights.nan_policy == "omit":
            check_matrix_order(len(self.columns.indices), PAIRWISE_MATRIX_COUNT)
        moments = compute_moments(
            partial(matrix.accumulate, kernels),
            self._get_constant_row_count(),
            matrix.weights,
            matrix,
        )
        device_name = devices.get_device_name(matrix.template, matrix.is_offloaded)
        return _Accumulation(moments, matrix.select_kernel(kernels).name, device_name)

    def _accumulate_sparse(self, execution: ExecutionOptions, products: bool) -> _Accumulation:
        matrix = self.build_sparse_matrix(execution)
        if products and matrix.cuda:
            result = self._accumulate_dense(matrix.as_dense_blocks(), products)
            return result._replace(kernel=f"sparse-{result.kernel}")
        moments = compute_moments(matrix.accumulate, self._get_constant_row_count(), matrix.weights)
        statistics = moments._statistics
        if products and statistics.column_weight is None:
            moments = replace(moments, _scatter=matrix.compute_scatter(statistics))
        elif products:
            moments = self._accumulate_densified(execution)
        device_name = devices.get_device_name(self.template, matrix.is_offloaded)
        return _Accumulation(moments, f"sparse-{matrix.kernel_name}", device_name)

    def _accumulate_densified(self, execution: ExecutionOptions) -> Moments:
        """Compute pairwise moments, which have no sparse kernel, from dense blocks of rows."""

        def accumulate_block(rows: slice) -> Moments:
            block = self.table.slice_rows(rows.start, rows.stop)
            source = TableSource(block._replace(values=block.values.toarray()))
            return source._accumulate_dense(
                source.build_dense_matrix(execution), products=True
            ).moments

        block_rows = max(BLOCK_SIZE // self.table.values.shape[1], 4 * len(self.columns.indices))
        return reduce(add, map(accumulate_block, split_range(self.row_count, size=block_rows)))

    def _check_values(self, statistics: ColumnStatistics) -> Checks:
        checks = Checks(statistics.squares, self.table.values.shape[:-2])
        is_finite = get_namespace(statistics.squares).isfinite(statistics.squares)
        checks.require(is_finite, self._explain_nonfinite)
        if (
            not is_numpy(statistics.minimum)
            and statistics.shift.dtype == statistics.dtype
            and has_inexact_integers(self.template)
        ):
            check_integer_precision(statistics, self.columns.labels, checks)
        return checks

    def _explain_nonfinite(self, element: BatchIndex) -> Exception:
        labels, allow_nan = self.columns.labels, self.table.missing != "raise"
        for part in self.table, *self.table.continuation:
            weights = part.weights
            if weights is not None:
                weights = weights[(*element, ...)] if weights.ndim > 1 else weights
                weights = transfer.convert_array(weights, part.template)
            if is_sparse(part.values):
                error = find_sparse_nonfinite_error(
                    part.select_columns(), labels, part.locate_row, weights, allow_nan=allow_nan
                )
            else:
                error = find_nonfinite_error(
                    part.values[(*element, ...)],
                    labels,
                    part.pending_selection,
                    part.locate_row,
                    allow_nan=allow_nan,
                    weights=weights,
                )
            if error:
                return error
        return ValueError("The values are too large for float64 arithmetic. Rescale them.")
