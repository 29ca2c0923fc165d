"""Kernels for CSR matrices. Each task takes a range of rows and has its own output buffer."""

import sys
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from operator import iadd
from typing import Annotated, Any

import numpy as np

from xpca._backends.contract import PartialSums, ShiftScale, WeightedSums, Weights
from xpca._backends.cpu import jit, simd, tiles
from xpca._backends.cpu.elementwise import map_elementwise
from xpca._backends.cpu.partition import count_tasks, floor_to_power_of_two, pad_length
from xpca._backends.cpu.simd import Pointer, Vector
from xpca._backends.portable import sparse as portable_sparse
from xpca._lib import threads

MAX_BUFFER_BYTES = 2**26  # for the output buffers of all tasks
LINE_REGISTERS = jit.CACHE_LINE_BYTES // simd.REGISTER_BYTES
PAIR_REGISTERS = 2 * LINE_REGISTERS  # Two lines at once hide the latency of the multiply-adds.
MIN_PROJECTED_COLUMNS = 4
# A run of rows is summed in float32. It must be long enough to amortize its addition in float64.
MIN_RUN_ROWS, MIN_RUN_ENTRIES_PER_COLUMN = 4096, 64

Indices = Annotated[np.ndarray, jit.ArraySpec(1, np.int32, readonly=True)]
IndexPointer = Annotated[np.ndarray, jit.ArraySpec(1, np.int64, readonly=True)]

# The statistics of one column, padded to a cache line.
_SUM, _SQUARES, _OBSERVED_WEIGHT, _STORED_WEIGHT, _STORED_COUNT, _MINIMUM, _MAXIMUM = range(7)
_INITIAL_STATISTICS = 0, 0, 0, 0, 0, np.inf, -np.inf, 0


def _view_as_int32(indices: np.ndarray) -> np.ndarray:
    """View the low half of each int64 column index, instead of converting on every pass."""
    if indices.itemsize == 4:
        return indices
    halves = np.ascontiguousarray(indices).view(np.int32)
    return halves[::2] if sys.byteorder == "little" else halves[1::2]


def _split_by_entries(indptr: np.ndarray, count: int) -> list[int]:
    """Return the bounds of `count` row ranges with about equally many stored entries."""
    inner_bounds = np.searchsorted(indptr, np.arange(1, count) * indptr[-1] // count)
    return [0, *inner_bounds.tolist(), len(indptr) - 1]


def _run_over_rows(
    kernel: Callable[..., object], x: Any, initial: np.ndarray, **options: Any
) -> np.ndarray:
    """Run `kernel` on row ranges of equal nnz. Return its outputs, each a copy of `initial`."""
    max_tasks = min(MAX_BUFFER_BYTES // initial.nbytes, x.nnz // (4 * initial.size))
    task_count = min(count_tasks(x.nnz), floor_to_power_of_two(max(max_tasks, 2)))
    indptr, indices = x.indptr.astype(np.int64, copy=False), _view_as_int32(x.indices)
    bounds = _split_by_entries(indptr, task_count)
    outputs = jit.allocate_aligned(task_count * initial.size, initial.dtype)
    outputs = outputs.reshape(task_count, *initial.shape)

    def run_task(index: int) -> None:
        outputs[index] = initial
        kernel(x.data, indices, indptr, bounds[index], bounds[index + 1], outputs[index], **options)

    threads.run_tasks(run_task, range(task_count))
    return outputs


def compute_column_sums(x: Any, shift_scale: ShiftScale, weights: Weights) -> WeightedSums:
    n, m = x.shape
    inverse_unit = shift_scale.inverse_unit
    outputs = _run_over_rows(
        column_sums_kernel.compile(x.dtype),
        x,
        np.broadcast_to(_INITIAL_STATISTICS, (m, len(_INITIAL_STATISTICS))),
        scaling=np.stack(
            [shift_scale.shift * inverse_unit, inverse_unit], axis=1, dtype=np.float64
        ),
        weights=np.broadcast_to(1.0, n) if weights.values is None else weights.values,
        weight_factor=weights.factor,
        omits_nan=weights.nan_policy == "omit",
    )
    totals = outputs[..., :_MINIMUM].sum(axis=0)
    sums = PartialSums(
        shift_scale=shift_scale,
        sum=totals[:, _SUM],
        cross_products=totals[:, _SQUARES],
        minimum=outputs[..., _MINIMUM].min(axis=0).astype(x.dtype),
        maximum=outputs[..., _MAXIMUM].max(axis=0).astype(x.dtype),
    )
    return WeightedSums(
        sums=sums,
        column_weight=totals[:, _OBSERVED_WEIGHT],
        total_weight=totals[:, _STORED_WEIGHT],
        row_count=totals[:, _STORED_COUNT],
    )


@jit.Kernel
def column_sums_kernel(
    data: jit.Input1D,
    indices: Indices,
    indptr: IndexPointer,
    start: int,
    stop: int,
    out: jit.Float64Buffer2D,
    scaling: jit.Float64Buffer2D,
    weights: jit.Float64Input1D,
    weight_factor: float,
    omits_nan: bool,
) -> None:
    for row in range(start, stop):
        weight = weights[row] * weight_factor
        for entry in range(indptr[row], indptr[row + 1] if weight > 0 else 0):
            j, value = np.uintp(indices[entry]), np.float64(data[entry])
            column = simd.advance(simd.get_pointer(out), 8 * j)
            column[_STORED_WEIGHT] += weight
            column[_STORED_COUNT] += 1
            if not (omits_nan and np.isnan(value)):
                z = value * scaling[j, 1] - scaling[j, 0]
                column[_SUM] += weight * z
                column[_SQUARES] += weight * z * z
                column[_OBSERVED_WEIGHT] += weight
                column[_MINIMUM] = min(column[_MINIMUM], value)
                column[_MAXIMUM] = max(column[_MAXIMUM], value)


def compute_cross_products(x: Any) -> np.ndarray:
    m, kernel = x.shape[1], cross_products_kernel.compile(x.dtype)
    lower = reduce(iadd, _run_over_rows(kernel, x, np.broadcast_to(0.0, (m, m))))
    products: np.ndarray = map_elementwise(np.add, lower, lower.T, dtype=lower.dtype)
    np.fill_diagonal(products, lower.diagonal())
    return products


@jit.Kernel
def cross_products_kernel(
    data: jit.Input1D,
    indices: Indices,
    indptr: IndexPointer,
    start: int,
    stop: int,
    out: jit.Float64Buffer2D,
) -> None:
    for row in range(start, stop):
        for entry in range(indptr[row], indptr[row + 1]):
            out_row = simd.advance(simd.get_pointer(out), np.intp(indices[entry]) * out.shape[1])
            value = np.float64(data[entry])
            for other in range(np.uintp(indptr[row]), np.uintp(entry + 1)):
                out_row[indices[other]] += value * data[other]


def apply_covariance(x: Any, vectors: np.ndarray) -> np.ndarray:
    """The products have the dtype of `vectors`. In float32, each entry touches half the memory."""
    (n, m), vector_count = x.shape, len(vectors)
    width = pad_length(vector_count, jit.CACHE_LINE_BYTES // vectors.itemsize)
    panel = jit.allocate_aligned(m * width, vectors.dtype).reshape(m, width)
    panel[:, :vector_count] = vectors.T
    if panel.dtype == np.float64:
        kernel = apply_covariance_kernel.compile(x.dtype)
    else:
        run_rows = max(MIN_RUN_ROWS, MIN_RUN_ENTRIES_PER_COLUMN * m * n // max(x.nnz, 1))
        compiled = apply_covariance_in_runs_kernel.compile(x.dtype)

        def kernel(*arguments: Any, panel: np.ndarray) -> None:
            compiled(*arguments, panel, jit.allocate_aligned(panel.size, panel.dtype), run_rows)

    outputs = _run_over_rows(kernel, x, np.broadcast_to(0.0, panel.shape), panel=panel)
    products: np.ndarray = reduce(iadd, outputs)
    return products[:, :vector_count].T


@jit.Kernel
def apply_covariance_kernel(
    data: jit.Input1D,
    indices: Indices,
    indptr: IndexPointer,
    start: int,
    stop: int,
    out: jit.Float64Buffer2D,
    panel: jit.Float64Buffer2D,
) -> None:
    _apply_to_rows(data, indices, indptr, start, stop, simd.get_pointer(out), panel)


@jit.Kernel
def apply_covariance_in_runs_kernel(
    data: jit.Input1D,
    indices: Indices,
    indptr: IndexPointer,
    start: int,
    stop: int,
    out: jit.Float64Buffer2D,
    panel: jit.Buffer2D,
    run_sums: jit.Buffer1D,
    run_rows: int,
) -> None:
    """Sum each run of rows in the dtype of `panel`, and the runs in float64."""
    sums, totals = simd.get_pointer(run_sums), simd.get_pointer(out)
    zero = simd.zeros(sums, 1)
    for run_start in range(start, stop, run_rows):
        _apply_to_rows(
            data, indices, indptr, run_start, min(run_start + run_rows, stop), sums, panel
        )
        for offset in range(0, panel.size, simd.count_lanes(zero)):
            tiles.add_vector(totals, offset, simd.load(zero, sums, offset))
            simd.store(sums, offset, zero)


@jit.inline
def _apply_to_rows(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    start: int,
    stop: int,
    result: Pointer,
    panel: np.ndarray,
) -> None:
    """Add ``rows.T @ (rows @ panel)`` to `result`."""
    width, vectors = panel.shape[1], simd.get_pointer(panel)
    one_line, two_lines = simd.zeros(vectors, LINE_REGISTERS), simd.zeros(vectors, PAIR_REGISTERS)
    paired_width = width - width % simd.count_lanes(two_lines)
    for row in range(start, stop):
        entries = np.uintp(indptr[row]), np.uintp(indptr[row + 1])
        for column in range(0, paired_width, simd.count_lanes(two_lines)):
            score = _multiply_row(two_lines, data, indices, entries, vectors, width, column)
            _add_outer_product(score, data, indices, entries, result, width, column)
        if paired_width < width:
            score = _multiply_row(one_line, data, indices, entries, vectors, width, paired_width)
            _add_outer_product(score, data, indices, entries, result, width, paired_width)


@jit.inline
def _multiply_row(
    zero: Vector,
    data: np.ndarray,
    indices: np.ndarray,
    entries: tuple[np.uintp, np.uintp],
    panel: Pointer,
    width: int,
    column: int,
) -> Vector:
    """Multiply the row with the range `entries` by the columns of `panel` from `column` on."""
    product = zero
    for entry in range(entries[0], entries[1]):
        product = product + simd.load(zero, panel, indices[entry] * width + column) * data[entry]
    return product


@jit.inline
def _add_outer_product(
    score: Vector,
    data: np.ndarray,
    indices: np.ndarray,
    entries: tuple[np.uintp, np.uintp],
    out: Pointer,
    width: int,
    column: int,
) -> None:
    for entry in range(entries[0], entries[1]):
        offset = indices[entry] * width + column
        simd.store(out, offset, simd.load(score, out, offset) + score * data[entry])


def project(x: Any, shift_scale: ShiftScale, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    (n, m), k = x.shape, weights.shape[-1]
    # The kernel pads few scores to two cache lines. SciPy also rounds a composite equally in
    # chunks of every size, so that equal rows tie.
    if k < MIN_PROJECTED_COLUMNS or shift_scale.unit is not None or shift_scale.shift.any():
        return np.asarray(portable_sparse.project(x, shift_scale, weights, bias))
    kernel = project_kernel.compile(x.dtype)
    width = pad_length(k, PAIR_REGISTERS * simd.REGISTER_BYTES // x.dtype.itemsize)
    panel = jit.allocate_aligned((m + 1) * width, x.dtype).reshape(m + 1, width)
    panel[:m, :k], panel[m, :k] = weights, bias
    indptr, indices = x.indptr.astype(np.int64, copy=False), _view_as_int32(x.indices)
    scores = np.empty((n, k), x.dtype)
    threads.run_tasks(
        lambda rows: kernel(x.data, indices, indptr, *rows, scores, panel),
        pairwise(_split_by_entries(indptr, count_tasks(x.nnz))),
    )
    return scores


@jit.Kernel
def project_kernel(
    data: jit.Input1D,
    indices: Indices,
    indptr: IndexPointer,
    start: int,
    stop: int,
    out: jit.Buffer2D,
    panel: jit.Buffer2D,
) -> None:
    """The last row of `panel` is the bias."""
    k, width = out.shape[1], panel.shape[1]
    weights, scores = simd.get_pointer(panel), simd.get_pointer(out)
    zero, bias_offset = simd.zeros(weights, PAIR_REGISTERS), (panel.shape[0] - 1) * width
    for row in range(start, stop):
        entries = np.uintp(indptr[row]), np.uintp(indptr[row + 1])
        for column in range(0, k, simd.count_lanes(zero)):
            score = _multiply_row(zero, data, indices, entries, weights, width, column)
            score = score + simd.load(zero, weights, bias_offset + column)
            simd.store_masked(scores, row * k + column, score, k - column)
