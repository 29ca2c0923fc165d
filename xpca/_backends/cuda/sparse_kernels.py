"""CUDA kernels for CSR matrices. They take their float and index types from their arguments."""

from typing import Any

from cupy import fmax, fmin, isnan, rint
from cupyx import jit

from xpca._backends.cuda.jit import Kernel, device_function, float64, int32, int64, uint64
from xpca._backends.cuda.reduction import MAXIMUM, MINIMUM, SQUARES, SUM, WARP_SIZE, WEIGHT
from xpca._lib.array import Array

# Further fields of the column sums: the weight and the number of the stored entries, NaN included.
STORED_WEIGHT, STORED_COUNT = WEIGHT + 1, WEIGHT + 2
FIELD_COUNT = STORED_COUNT + 1


@device_function
def _get_thread_index() -> int:
    return int64(jit.blockIdx.x) * int32(jit.blockDim.x) + int32(jit.threadIdx.x)  # type: ignore[no-any-return]


@device_function
def _read_next(
    data: Array,
    indices: Array,
    entry: int,
    entry_stop: int,
    shifted_column: int,
    shifts: Array,
    inverse_units: Array,
    nan_values: Array,
) -> tuple[int, Any, int]:
    """Return the column and the shifted value that come next in a row, and the next entry index.

    That is the stored `entry`, unless the implicit zero in `shifted_column` precedes it.
    """
    column = min(int64(indices[entry]), shifted_column) if entry < entry_stop else shifted_column
    z = -shifts[column] * inverse_units[column]
    if entry < entry_stop and indices[entry] == column:
        z += (nan_values[column] if isnan(data[entry]) else data[entry]) * inverse_units[column]
        entry += 1
    return column, z, entry


@Kernel
def expand_rows(
    data: Array,
    indices: Array,
    indptr: Array,
    n: int,
    row_step: int,
    column_start: int,
    width: int,
    out: Array,
) -> None:
    # One warp copies the entries of one row into the zeroed `out` (n, width).
    row = _get_thread_index() // WARP_SIZE
    if row < n:
        entry_start = int64(indptr[row * row_step]) + int32(jit.threadIdx.x) % WARP_SIZE
        for entry in range(entry_start, int64(indptr[row * row_step + 1]), WARP_SIZE):
            column = indices[entry] - column_start
            if column >= 0 and column < width:
                out[row * width + column] = data[entry]


@Kernel
def flag_nan_rows(data: Array, indptr: Array, n: int, out: Array) -> None:
    row = _get_thread_index()
    if row < n:
        has_nan = False
        for entry in range(int64(indptr[row]), int64(indptr[row + 1])):
            has_nan = has_nan | isnan(data[entry])
        out[row] = has_nan


@Kernel
def sum_columns(
    data: Array,
    indices: Array,
    indptr: Array,
    n: int,
    m: int,
    run_length: int,
    shifts: Array,
    inverse_units: Array,
    has_weights: int,
    weights: Array,
    omit_nan: int,
    column_sums: Array,
) -> None:
    # A block adds one row at a time to its own accumulators. The entries of a row are in distinct
    # columns, so a barrier between rows replaces atomics and fixes the order of the sums.
    row_start = int64(jit.blockIdx.x) * run_length
    for row in range(row_start, min(row_start + run_length, n)):
        weight = weights[row] if has_weights else float64(1)
        entry_start = int64(indptr[row]) + int32(jit.threadIdx.x)
        entry_stop = int64(indptr[row + 1]) if weight > 0 else int64(0)
        for entry in range(entry_start, entry_stop, int32(jit.blockDim.x)):
            column, value = indices[entry], data[entry]
            fields = int64(jit.blockIdx.x) * FIELD_COUNT * m + column
            column_sums[fields + STORED_WEIGHT * m] += weight
            column_sums[fields + STORED_COUNT * m] += 1
            if not (omit_nan and isnan(value)):
                z = float64(value * inverse_units[column] - shifts[column] * inverse_units[column])
                column_sums[fields + SUM * m] += weight * z
                column_sums[fields + SQUARES * m] += weight * z * z
                column_sums[fields + WEIGHT * m] += weight
                column_sums[fields + MINIMUM * m] = fmin(column_sums[fields + MINIMUM * m], value)
                column_sums[fields + MAXIMUM * m] = fmax(column_sums[fields + MAXIMUM * m], value)
        jit.syncthreads()


@Kernel
def project_sparse_rows(
    data: Array,
    indices: Array,
    indptr: Array,
    n: int,
    m: int,
    shifts: Array,
    inverse_units: Array,
    nan_values: Array,
    shifted_columns: Array,
    k: int,
    weights: Array,
    bias: Array,
    out: Array,
) -> None:
    # One thread computes one score, in column order. Adjacent threads share a row.
    index = _get_thread_index()
    if index < n * k:
        row, score = index // k, index % k
        entry, entry_stop = int64(indptr[row]), int64(indptr[row + 1])
        cursor = 0
        total = bias[score]
        while entry < entry_stop or shifted_columns[cursor] < m:
            shifted_column = shifted_columns[cursor]
            column, z, entry = _read_next(
                data, indices, entry, entry_stop, shifted_column, shifts, inverse_units, nan_values
            )
            if column == shifted_column:
                cursor += 1
            total += z * weights[column * k + score]
        out[index] = total


@Kernel
def multiply_transposed(
    data: Array,
    indices: Array,
    indptr: Array,
    n: int,
    m: int,
    shifts: Array,
    inverse_units: Array,
    nan_values: Array,
    shifted_columns: Array,
    inverse_norms: Array,
    k: int,
    y: Array,
    out: Array,
) -> None:
    # One thread scatters one entry of y (n, k) along its row, as two's complement integers.
    index = _get_thread_index()
    if index < n * k and y[index] != 0:
        row, vector, factor = index // k, index % k, y[index]
        entry, entry_stop = int64(indptr[row]), int64(indptr[row + 1])
        cursor = 0
        while entry < entry_stop or shifted_columns[cursor] < m:
            shifted_column = shifted_columns[cursor]
            column, z, entry = _read_next(
                data, indices, entry, entry_stop, shifted_column, shifts, inverse_units, nan_values
            )
            if column == shifted_column:
                cursor += 1
            term = int64(rint(z * inverse_norms[column] * factor))
            jit.atomic_add(out, column * k + vector, uint64(term))
