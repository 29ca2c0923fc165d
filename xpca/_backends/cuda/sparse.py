"""Operations on CSR matrices on the GPU, with bounded temporaries and repeatable results.

Every function takes a canonical CSR matrix of float32 or float64, with int32 or int64 indices.
A SciPy matrix is uploaded in blocks of rows. The covariance and Gram matrices have no kernel here:
`densify` expands blocks for the dense kernels, whose tensor-core products are faster than sparse
products at the densities of single-cell data.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import cupy
import numpy as np

from xpca._backends.card import ceil_divide
from xpca._backends.contract import PartialSums, ShiftScale, Standardizer, WeightedSums, Weights
from xpca._backends.cuda import sparse_kernels as kernels
from xpca._backends.cuda.context import get_card
from xpca._backends.cuda.reduction import (
    MAXIMUM,
    MINIMUM,
    SQUARES,
    SUM,
    WARP_SIZE,
    WEIGHT,
    reduce_column_sums,
)
from xpca._lib.array import Array, is_numpy, map_arrays
from xpca._lib.chunking import split_range

THREAD_COUNT = 128
FIXED_POINT_SCALE = 2.0**61  # leaves a margin of a factor 4 below the range of int64


class _Block(NamedTuple):
    """Consecutive rows of a CSR matrix on the GPU."""

    rows: slice
    data: Array
    indices: Array
    indptr: Array  # (rows + 1,), offsets into `data`; need not start at zero

    @property
    def row_count(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def kernel_arguments(self) -> dict[str, Array | int]:
        return {
            "data": self.data,
            "indices": self.indices,
            "indptr": self.indptr,
            "n": self.row_count,
        }


def densify(x: Any, rows: slice, columns: slice) -> Array:
    """Return ``x[rows, columns]`` as a dense CuPy array. `columns` must have step 1."""
    if is_numpy(x.data):
        x, rows, columns = x[rows, columns], slice(None), slice(None)
    row_range, column_range = range(x.shape[0])[rows], range(x.shape[1])[columns]
    out = cupy.zeros((len(row_range), len(column_range)), x.dtype)
    if out.size and x.data.size:
        kernels.expand_rows.launch(
            ceil_divide(len(row_range) * WARP_SIZE, THREAD_COUNT),
            THREAD_COUNT,
            data=cupy.asarray(x.data),
            indices=cupy.asarray(x.indices),
            indptr=cupy.asarray(x.indptr)[row_range.start :],
            n=len(row_range),
            row_step=row_range.step,
            column_start=column_range.start,
            width=len(column_range),
            out=out,
        )
    return out


def find_nan_rows(x: Any) -> Array:
    """Return which rows contain NaN, as a CuPy array of shape (n,)."""
    has_nan = cupy.empty(x.shape[0], np.bool_)
    for block in _iter_blocks(x):
        grid_size = ceil_divide(block.row_count, THREAD_COUNT)
        kernels.flag_nan_rows.launch(
            grid_size, THREAD_COUNT, **block.kernel_arguments, out=has_nan[block.rows]
        )
    return has_nan


def compute_column_sums(x: Any, shift_scale: ShiftScale, weights: Weights) -> WeightedSums:
    """Sum the stored entries only. `total_weight` and `row_count` are per column, shape (m,)."""
    (n, m), card = x.shape, get_card()
    shift_scale = map_arrays(shift_scale, cupy.asarray)
    totals = cupy.empty((1, kernels.FIELD_COUNT, m), np.float64)
    # Each run has its own accumulators, which must not outweigh the data or the buffer.
    max_run_count = min(card.block_count, x.data.size // m, card.buffer_bytes // totals.nbytes)
    for block in _iter_blocks(x):
        run_length = ceil_divide(block.row_count, max(max_run_count, 1))
        run_count = ceil_divide(block.row_count, run_length)
        partials = cupy.zeros((1, run_count, kernels.FIELD_COUNT, m), np.float64)
        partials[:, :, MINIMUM], partials[:, :, MAXIMUM] = np.inf, -np.inf
        row_weights = totals  # a placeholder that the kernel does not read
        if weights.values is not None:
            row_weights = cupy.asarray(weights.values[block.rows]) * weights.factor
        kernels.sum_columns.launch(
            run_count,
            THREAD_COUNT if x.data.size > 2 * WARP_SIZE * n else WARP_SIZE,
            **block.kernel_arguments,
            m=m,
            run_length=run_length,
            shifts=cupy.ascontiguousarray(shift_scale.shift),
            inverse_units=shift_scale.inverse_unit,
            has_weights=weights.values is not None,
            weights=row_weights,
            omit_nan=weights.nan_policy == "omit",
            column_sums=partials,
        )
        reduce_column_sums(partials, totals, is_first=block.rows.start == 0)
    fields = totals[0]
    return WeightedSums(
        sums=PartialSums(
            shift_scale=shift_scale,
            sum=fields[SUM],
            cross_products=fields[SQUARES],
            minimum=fields[MINIMUM].astype(x.dtype),
            maximum=fields[MAXIMUM].astype(x.dtype),
        ),
        column_weight=fields[WEIGHT],
        total_weight=fields[kernels.STORED_WEIGHT],
        row_count=fields[kernels.STORED_COUNT],
    )


def project(
    x: Any, shift_scale: ShiftScale, weights: Array, bias: Array, nan_values: Array | None
) -> Array:
    """Return ``shift_scale.apply(x) @ weights + bias``, on the host if `x` is there.

    NaN in `x` is replaced by its column's entry of `nan_values` (m,), if that is given.
    """
    columns = _describe_columns(x, shift_scale, nan_values)
    weights, bias = (cupy.ascontiguousarray(cupy.asarray(part)) for part in (weights, bias))
    shape = x.shape[0], weights.shape[1]
    is_on_host = is_numpy(x.data)
    scores = np.empty(shape, x.dtype) if is_on_host else cupy.empty(shape, x.dtype)
    for block in _iter_blocks(x, bytes_per_row=weights.shape[1] * weights.itemsize):
        if is_on_host:
            _project_block(block, columns, weights, bias).get(out=scores[block.rows])
        else:
            _project_block(block, columns, weights, bias, out=scores[block.rows])
    return scores


def apply_covariance(
    x: Any,
    standardizer: Standardizer,
    sqrt_weights: Array | None,
    vectors: Array,
    column_norms: Array,
    nan_values: Array | None,
) -> Array:
    """Return ``vectors @ z.T @ z`` for the standardized, weighted rows z, as a CuPy array.

    With ``s = standardizer.shift_scale.apply(x)``, `column_norms` (m,) must bound the norms of
    the columns of the weighted s. The product with ``s.T`` is summed by integer atomics, whose
    result does not depend on their order, in a fixed-point format scaled by that bound.
    """
    gain, offset = cupy.asarray(standardizer.gain), cupy.asarray(standardizer.offset)
    columns = _describe_columns(x, standardizer.shift_scale, nan_values)
    directions = (cupy.asarray(vectors) * gain).T
    weights = directions.astype(x.dtype, order="C")
    bias = -(offset @ directions).astype(x.dtype)
    column_norms = cupy.asarray(column_norms)
    inverse_norms = cupy.where(column_norms > 0, 1 / column_norms, 0.0).astype(x.dtype)
    m, vector_count = weights.shape
    total = cupy.zeros((m, vector_count), np.float64)
    for block in _iter_blocks(x, bytes_per_row=32 * vector_count):
        y = _project_block(block, columns, weights, bias).astype(np.float64, copy=False)
        weighted_y = y
        if sqrt_weights is not None:  # a row of weight zero may hold anything
            row_weights = cupy.asarray(sqrt_weights[block.rows])[:, None] ** 2
            y = cupy.where(row_weights > 0, y, 0.0)
            weighted_y = y * row_weights
        # Products, because CuPy's reductions along axis 0 use only a few thread blocks.
        y_sums = cupy.ones(block.row_count) @ weighted_y
        y_norms = cupy.sqrt(cupy.ones(block.row_count) @ (weighted_y * y))
        quanta = cupy.where(y_norms > 0, y_norms, 1.0) / FIXED_POINT_SCALE
        fixed_point = cupy.zeros((m, vector_count), np.uint64)
        kernels.multiply_transposed.launch(
            ceil_divide(y.size, THREAD_COUNT),
            THREAD_COUNT,
            **block.kernel_arguments,
            **columns,
            inverse_norms=inverse_norms,
            k=vector_count,
            y=(weighted_y / quanta).astype(x.dtype),
            out=fixed_point,
        )
        total += fixed_point.view(np.int64) * quanta * column_norms[:, None]
        total -= offset[:, None] * y_sums
    return total.T * gain


def _describe_columns(
    x: Any, shift_scale: ShiftScale, nan_values: Array | None
) -> dict[str, Array | int]:
    """Return the kernel arguments that turn stored entries into shifted, scaled values."""
    shift_scale, m = map_arrays(shift_scale, cupy.asarray), x.shape[1]
    nan_values = cupy.full(m, np.nan) if nan_values is None else cupy.asarray(nan_values)
    # The sentinel m ends the list of the columns whose zeros are shifted too.
    shifted_columns = cupy.concatenate([cupy.flatnonzero(shift_scale.shift), cupy.full(1, m)])
    return {
        "m": m,
        "shifts": cupy.ascontiguousarray(shift_scale.shift),
        "inverse_units": shift_scale.inverse_unit,
        "nan_values": nan_values.astype(x.dtype, order="C"),
        "shifted_columns": shifted_columns,
    }


def _project_block(
    block: _Block,
    columns: dict[str, Array | int],
    weights: Array,
    bias: Array,
    out: Array | None = None,
) -> Array:
    k = weights.shape[1]
    out = cupy.empty((block.row_count, k), weights.dtype) if out is None else out
    kernels.project_sparse_rows.launch(
        ceil_divide(out.size, THREAD_COUNT),
        THREAD_COUNT,
        **block.kernel_arguments,
        **columns,
        k=k,
        weights=weights,
        bias=bias,
        out=out,
    )
    return out


def _iter_blocks(x: Any, bytes_per_row: int = 8) -> Iterator[_Block]:
    """Yield blocks whose uploaded entries, and whose `bytes_per_row`, each fit in the buffer."""
    buffer_bytes = get_card().buffer_bytes
    max_entries = buffer_bytes // (x.data.itemsize + x.indices.itemsize) // 2
    for rows in split_range(x.shape[0], size=max(buffer_bytes // bytes_per_row, 1)):
        indptr = x.indptr[rows.start : rows.stop + 1]
        if not is_numpy(x.data):
            yield _Block(rows, x.data, x.indices, indptr)
            continue
        targets = np.arange(int(indptr[0]), int(indptr[-1]), max_entries)
        bounds = sorted({0, *np.searchsorted(indptr, targets).tolist(), len(indptr) - 1})
        for start, stop in pairwise(bounds):
            entries = slice(indptr[start], indptr[stop])
            yield _Block(
                rows=slice(rows.start + start, rows.start + stop),
                data=cupy.asarray(x.data[entries]),
                indices=cupy.asarray(x.indices[entries]),
                indptr=cupy.asarray(indptr[start : stop + 1] - indptr[start]),
            )
