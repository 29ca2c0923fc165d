"""Operations on CSR matrices, using only what SciPy and CuPy have in common."""

from typing import Any

import numpy as np

from xpca._backends.contract import PartialSums, ShiftScale, WeightedSums, Weights
from xpca._lib.array import Array, cast, get_namespace, is_numpy
from xpca._lib.chunking import split_range
from xpca._lib.parallel import map_ordered, map_sum

# Stored entries per block of rows.
BLOCK_ENTRIES = 2**20
DEVICE_BLOCK_ENTRIES = 2**26


def replace_data(x: Any, data: Array) -> Any:
    """Return a matrix with the sparsity structure of `x` and the stored values `data`."""
    return type(x)((data, x.indices, x.indptr), shape=x.shape)


def get_row_indices(x: Any) -> Array:
    """Return the row index of each stored entry."""
    return x.tocoo(copy=False).row


def split_rows(x: Any, extra_entries: int = 0) -> list[slice]:
    """Split the rows into blocks, for an operation that adds `extra_entries` to each row."""
    block_entries = BLOCK_ENTRIES if is_numpy(x.data) else DEVICE_BLOCK_ENTRIES
    block_count = (x.nnz + extra_entries * x.shape[0]) // block_entries + 1
    return split_range(x.shape[0], block_count) or [slice(0, 0)]


def slice_rows(x: Any, rows: slice) -> Any:
    """Return a range of rows. On the host, it shares the stored entries of `x`."""
    if rows.stop - rows.start == x.shape[0]:
        return x
    if not is_numpy(x.data):
        return x[rows]
    indptr = x.indptr[rows.start : rows.stop + 1]
    entries = slice(indptr[0], indptr[-1])
    block = type(x)((rows.stop - rows.start, x.shape[1]), dtype=x.dtype)
    # The constructor would copy a view of less than half of an array.
    block.data, block.indices, block.indptr = (
        x.data[entries],
        x.indices[entries],
        indptr - indptr[0],
    )
    return block


def find_nan_rows(x: Any) -> Array:
    """Return which rows contain NaN, of shape (n,)."""
    xp = get_namespace(x.data)
    has_nan = xp.zeros(x.shape[0], dtype=bool)
    has_nan[get_row_indices(x)[xp.isnan(x.data)]] = True
    return has_nan


def apply_shift_scale(x: Any, shift_scale: ShiftScale) -> Any:
    """Return ``shift_scale.apply(x)``. The columns with a nonzero shift become dense."""
    xp, shift, n = get_namespace(x.data), shift_scale.shift, x.shape[0]
    if shift_scale.unit is not None:
        x = replace_data(x, x.data / shift_scale.unit[x.indices])
        shift = shift / shift_scale.unit
    shifted_columns = xp.flatnonzero(shift)
    if not (shifted_columns.size and n):
        return x
    data, indices = xp.tile(shift[shifted_columns], n), xp.tile(shifted_columns, n)
    indptr = xp.arange(n + 1) * shifted_columns.size
    return x - type(x)((data, indices, indptr), shape=x.shape)


def compute_column_sums(x: Any, shift_scale: ShiftScale, weights: Weights) -> WeightedSums:
    """Sum the stored entries only. `total_weight` and `row_count` are per column, shape (m,)."""
    xp, m, values, columns = get_namespace(x.data), x.shape[1], x.data, x.indices
    entry_weights = xp.ones(x.nnz) if weights.values is None else weights.values[get_row_indices(x)]
    entry_weights = entry_weights * weights.factor

    def sum_by_column(terms: Array) -> Array:
        return xp.bincount(columns, terms, m) if columns.size else xp.zeros(m)

    is_used = entry_weights > 0
    stored_weight, stored_count = sum_by_column(entry_weights), sum_by_column(cast(is_used, float))
    if weights.nan_policy == "omit":
        is_used = is_used & ~xp.isnan(values)
    values, columns, entry_weights = values[is_used], columns[is_used], entry_weights[is_used]
    inverse_units = shift_scale.inverse_unit[columns]
    z = cast(values * inverse_units - shift_scale.shift[columns] * inverse_units, float)
    minimum, maximum = xp.full(m, np.inf, dtype=x.dtype), xp.full(m, -np.inf, dtype=x.dtype)
    xp.minimum.at(minimum, columns, values)
    xp.maximum.at(maximum, columns, values)
    sums = PartialSums(
        shift_scale=shift_scale,
        sum=sum_by_column(entry_weights * z),
        cross_products=sum_by_column(entry_weights * z * z),
        minimum=minimum,
        maximum=maximum,
    )
    return WeightedSums(sums, sum_by_column(entry_weights), stored_weight, stored_count)


def compute_cross_products(x: Any) -> Array:
    """Return ``x.T @ x`` as a dense float64 array."""

    def multiply_block(rows: slice) -> Array:
        block = x[rows]
        block = replace_data(block, cast(block.data, float))
        return (block.T @ block).toarray()

    n, m = x.shape
    block_count = min(8, 1 + x.nnz // max(BLOCK_ENTRIES, m * m))
    return map_sum(multiply_block, split_range(n, block_count), x.data, 20 * m * m)


def left_multiply(x: Any, vector: Array) -> Array:
    """Return ``vector @ x`` for `vector` (n,), in blocks, as it converts `x` to float64."""
    return map_sum(lambda rows: slice_rows(x, rows).T @ vector[rows], split_rows(x), None)


def apply_covariance(x: Any, vectors: Array) -> Array:
    """Return ``vectors @ x.T @ x`` in float64. The products have the dtype of `vectors`."""
    columns = get_namespace(x.data).ascontiguousarray(vectors.T)

    def apply_to_block(rows: slice) -> Array:
        block = slice_rows(x, rows)
        return cast(block.T @ (block @ columns), float)

    return map_sum(apply_to_block, split_rows(x), x.data, 16 * columns.size).T


def project(x: Any, shift_scale: ShiftScale, weights: Array, bias: Array) -> Array:
    """Return ``shift_scale.apply(x) @ weights + bias`` as a dense array."""
    xp = get_namespace(x.data)
    weights = xp.ascontiguousarray(weights)

    def project_block(rows: slice) -> Array:
        return apply_shift_scale(slice_rows(x, rows), shift_scale) @ weights + bias

    row_slices = split_rows(x, int(xp.count_nonzero(shift_scale.shift)))
    return xp.concat(list(map_ordered(project_block, row_slices, x.data)), axis=0)
