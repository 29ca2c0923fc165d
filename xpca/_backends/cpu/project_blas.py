"""Projection without numba: NumPy and BLAS on threads, in cache-sized blocks."""

import numpy as np

from xpca._backends.contract import ProjectionResult, ShiftScale
from xpca._backends.cpu.accumulate_blas import NARROW_COLUMNS
from xpca._backends.cpu.partition import CACHE_BLOCK_SIZE, BatchView, Task
from xpca._backends.portable.project import multiply_single_column
from xpca._lib import threads
from xpca._lib.array import cast

MIN_BLOCK_ROWS = 128
FOLDED_ROW_LENGTH = 512  # elements from which NumPy's overhead per row is negligible


def project(
    x: np.ndarray, shift_scale: ShiftScale, weights: np.ndarray, bias: np.ndarray
) -> ProjectionResult:
    k = weights.shape[-1]
    if x.ndim == weights.ndim == 2:
        n, m = x.shape
        if n * max(m, k) <= CACHE_BLOCK_SIZE or n < 2 * MIN_BLOCK_ROWS:  # too small to partition
            scores = np.empty((n, k), weights.dtype)
            is_finite = _project_block(cast(x, scores.dtype), shift_scale, weights, bias, scores)
            return ProjectionResult(scores, is_finite)
    batch = BatchView(x, weights.shape[:-2])
    select_shift_scale = batch.broadcast_shift_scale(shift_scale)
    weights, bias = batch.broadcast(weights, 2), batch.broadcast(bias, 1)
    scores = np.empty((batch.size, batch.n, k), batch.dtype)
    finite_flags = []

    def run_task(task: Task) -> None:
        for block in batch.iter_blocks(task, 2 * MIN_BLOCK_ROWS, copies=True):
            elements = block.elements
            operands = select_shift_scale(elements), weights[elements], bias[elements]
            out = scores[elements, block.rows]
            finite_flags.append(_project_block(block.values, *operands, out))

    tasks = batch.split_tasks(1 + k // 32 + k // batch.m, batch.n // MIN_BLOCK_ROWS)
    with threads.serial_blas():
        threads.run_tasks(run_task, tasks)
    scores = scores.reshape(*batch.batch_shape, batch.n, k)
    return ProjectionResult(scores, np.bool_(all(finite_flags)))


def _project_block(
    values: np.ndarray,
    shift_scale: ShiftScale,
    weights: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> np.bool_:
    """Write the scores of `values` (..., n, m) to `out`, and return whether all are finite."""
    is_single = weights.shape[-1] == 1
    if shift_scale.unit is not None:
        z = shift_scale.apply(values)
    elif is_single and values.shape[-1] < NARROW_COLUMNS:  # Its sums run along the columns.
        z = np.subtract(values.mT, shift_scale.shift[..., None], order="C").mT
    else:
        z = _apply_to_rows(np.subtract, values, shift_scale.shift, np.empty_like(values))
    if is_single:
        out[...] = multiply_single_column(z, weights)
    else:
        np.matmul(z, weights, out=out)
    return np.isfinite(_apply_to_rows(np.add, out, bias, out)).all()


def _apply_to_rows(
    operation: np.ufunc, rows: np.ndarray, vector: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Write ``operation(row, vector)`` to `out` for each of the `rows` (..., n, m).

    If the rows are contiguous, several are viewed as one, to lengthen the inner loop.
    """
    *batch_shape, n, m = rows.shape
    vector, stop = vector[..., None, :], 0
    rows_per_view = min(FOLDED_ROW_LENGTH // m, n // 32)
    if rows_per_view >= 8 and rows.flags.c_contiguous and out.flags.c_contiguous:
        stop, shape = n - n % rows_per_view, (*batch_shape, -1, rows_per_view * m)
        tiled = vector.repeat(rows_per_view, axis=-2).reshape(shape)
        long_out = out[..., :stop, :].reshape(shape, copy=False)
        operation(rows[..., :stop, :].reshape(shape), tiled, out=long_out)
    if stop < n:
        operation(rows[..., stop:, :], vector, out=out[..., stop:, :])
    return out
