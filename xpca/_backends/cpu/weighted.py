"""Sums over rows that have weights or missing values."""

from itertools import product
from typing import Annotated

import numpy as np

from xpca._backends.contract import PairSums, ShiftScale, WeightedSums, Weights
from xpca._backends.cpu import accumulate, jit, simd, tiles
from xpca._backends.cpu.partial_sums import MAX_BUFFER_BYTES, SumBuffers
from xpca._backends.cpu.partition import BatchView, Task, pad_length
from xpca._backends.cpu.simd import Pointer
from xpca._backends.portable.accumulate import estimate_shift
from xpca._backends.portable.weighted import estimate_weighted_shift, mask_incomplete_rows
from xpca._lib import threads
from xpca._lib.chunking import split_range

BAND_COLUMNS = 2048  # processed at a time, so that their sums stay in cache
STRIP_ROWS = 16  # the number of streams that the hardware prefetcher tracks


def accumulate_weighted(
    x: np.ndarray, shift_scale: ShiftScale | None, weights: Weights
) -> WeightedSums:
    batch = BatchView(x)
    buffers = SumBuffers(batch, weighted=True)
    if shift_scale is None and not accumulate.can_compute_shift(batch, buffers):
        shift_scale = estimate_weighted_shift(x, weights)
    accumulate.fill_buffers(batch, buffers, shift_scale, weights)
    return buffers.to_weighted_sums(shift_scale)


def compute_column_sums(
    x: np.ndarray, shift_scale: ShiftScale | None, weights: Weights
) -> WeightedSums:
    batch, weights = BatchView(x), mask_incomplete_rows(x, weights)
    m, dtype = batch.m, batch.dtype
    kernel = column_sums_kernel.compile(dtype)
    buffers = SumBuffers(batch, diagonal_only=True, weighted=True)
    row_weights = batch.broadcast_weights(weights.values)
    bands = split_range(m, -(-m // BAND_COLUMNS))

    def estimate_band_shift(band: slice) -> None:
        if weights.values is None and weights.nan_policy == "propagate":
            estimate = estimate_shift(x[..., band])
        else:
            estimate = estimate_weighted_shift(x[..., band], weights)
        buffers.shift[:, band] = batch.broadcast(estimate.shift, 1)

    if shift_scale is None:
        threads.run_tasks(estimate_band_shift, bands)
        inverse_units = batch.broadcast(np.ones(m, dtype), 1)
    else:
        buffers.shift[...] = batch.broadcast(shift_scale.shift, 1)
        inverse_units = batch.broadcast(shift_scale.inverse_unit, 1)

    def run_task(task_and_band: tuple[Task, slice]) -> None:
        task, band = task_and_band
        columns = BatchView(x[..., band])
        scratch = jit.allocate_aligned(4 * (columns.m + 32) + 32 * (STRIP_ROWS + 1), dtype)
        sums_scratch = jit.allocate_aligned(3 * (columns.m + 32), np.float64)
        for block in columns.iter_blocks(task, 4 * STRIP_ROWS):
            slot = task.row_part, block.elements, band
            kernel(
                x=block.values,
                shifts=buffers.shift[block.elements, band],
                inverse_units=inverse_units[block.elements, band],
                nan_fill=0.0 if weights.nan_policy == "omit" else np.nan,
                weights=row_weights[block.elements, block.rows],
                weight_factor=weights.factor,
                scratch=scratch,
                sums_scratch=sums_scratch,
                out_sum=buffers.sum[slot],
                out_squares=buffers.cross_products[slot],
                out_weight=buffers.weights[slot],
                out_minimum=buffers.minimum[slot],
                out_maximum=buffers.maximum[slot],
            )

    threads.run_tasks(run_task, product(buffers.tasks, bands))
    if weights.values is None:
        buffers.weights[0, :, m:] = batch.n
    else:
        buffers.weights[0, :, m] = row_weights.sum(axis=1) * weights.factor
        buffers.weights[0, :, m + 1] = np.count_nonzero(row_weights, axis=1)
    return buffers.to_weighted_sums(shift_scale)


@jit.Kernel
def column_sums_kernel(
    x: jit.Input3D,
    shifts: jit.Input2D,
    inverse_units: jit.Input2D,
    nan_fill: float,
    weights: jit.Float64Input2D,
    weight_factor: float,
    scratch: jit.Buffer1D,
    sums_scratch: jit.Float64Buffer1D,
    out_sum: jit.Float64Buffer2D,
    out_squares: jit.Float64Buffer2D,
    out_weight: jit.Float64Buffer2D,
    out_minimum: jit.Buffer2D,
    out_maximum: jit.Buffer2D,
) -> None:
    batch_size, n, m = x.shape
    batch_stride, row_stride, column_stride = tiles.get_strides(x)
    shift, totals = simd.get_pointer(scratch), simd.get_pointer(sums_scratch)
    zero = simd.zeros(shift, 1)
    lane_count = simd.count_lanes(zero)
    padded_m = tiles.round_up(m, lane_count)
    inverse_unit = simd.advance(shift, padded_m)
    minimum = simd.advance(shift, 2 * padded_m)
    maximum = simd.advance(shift, 3 * padded_m)
    sqrt_weights = simd.advance(shift, 4 * padded_m)
    centered = simd.advance(sqrt_weights, STRIP_ROWS)
    for element in range(batch_size):
        for j in range(m):
            shift[j], inverse_unit[j] = shifts[element, j], inverse_units[element, j]
            minimum[j], maximum[j] = out_minimum[element, j], out_maximum[element, j]
        for j in range(3 * padded_m):
            totals[j] = 0
        for start in range(0, n, STRIP_ROWS):
            data = simd.advance(simd.get_pointer(x), element * batch_stride + start * row_stride)
            row_count = min(STRIP_ROWS, n - start)
            rows = tiles.Strip(data, row_stride, column_stride, row_count, m)
            tiles.fill_sqrt_weights(weights, element, start, row_count, weight_factor, sqrt_weights)
            for j in range(0, m, lane_count):
                strip = tiles.select_columns(rows, j, min(lane_count, m - j))
                scaling = tiles.ColumnScaling(
                    shift=simd.load(zero, shift, j),
                    inverse_unit=simd.load(zero, inverse_unit, j),
                    offset=zero,
                    gain=zero + 1,
                )
                sums = tiles.center_weighted_strip(
                    strip, scaling, zero + nan_fill, sqrt_weights, centered, lane_count
                )
                tiles.add_vector(totals, j, sums.sum)
                tiles.add_vector(totals, padded_m + j, sums.squares)
                tiles.add_vector(totals, 2 * padded_m + j, sums.weight)
                tiles.update_extremes(minimum, maximum, j, sums)
        for j in range(m):
            out_sum[element, j] += totals[j]
            out_squares[element, j] += totals[padded_m + j]
            out_weight[element, j] += totals[2 * padded_m + j]
            out_minimum[element, j], out_maximum[element, j] = minimum[j], maximum[j]


def compute_pair_sums(x: np.ndarray, shift_scale: ShiftScale, weights: Weights) -> PairSums:
    """Subtract from each column's sums the rows that miss the other column, as those are few."""
    batch = BatchView(x)
    m, padded_m = batch.m, pad_length(batch.m, 16)
    kernel = missing_sums_kernel.compile(batch.dtype)
    shifts = batch.broadcast(shift_scale.shift, 1)
    inverse_units = batch.broadcast(shift_scale.inverse_unit, 1)
    row_weights = batch.broadcast_weights(weights.values)
    tasks = batch.split_tasks(2, min(MAX_BUFFER_BYTES // (24 * m * padded_m), batch.n // m))
    slots = np.zeros((tasks[-1].row_part + 1, batch.size, m + 1, 3, padded_m))

    def run_task(task: Task) -> None:
        scratch = jit.allocate_aligned(3 * padded_m, batch.dtype)
        terms_scratch = jit.allocate_aligned(3 * padded_m, np.float64)
        for block in batch.iter_blocks(task, 1):
            kernel(
                x=block.values,
                shifts=shifts[block.elements],
                inverse_units=inverse_units[block.elements],
                weights=row_weights[block.elements, block.rows],
                weight_factor=weights.factor,
                scratch=scratch,
                terms_scratch=terms_scratch,
                out=slots[task.row_part, block.elements],
            )

    threads.run_tasks(run_task, tasks)
    sums = slots.sum(axis=0)[..., :m]
    all_rows, missing_rows = sums[:, m:], sums[:, :m]
    pairs = (all_rows - missing_rows).transpose(2, 0, 3, 1).reshape(3, *batch.batch_shape, m, m)
    return PairSums(weight=pairs[0], sum=pairs[1], squares=pairs[2])


@jit.inline
def _add_terms(terms: Pointer, size: int, sums: Pointer) -> None:
    zero = simd.zeros(terms, 1)
    for offset in range(0, size, simd.count_lanes(zero)):
        simd.store(sums, offset, simd.load(zero, sums, offset) + simd.load(zero, terms, offset))


@jit.Kernel
def missing_sums_kernel(
    x: jit.Input3D,
    shifts: jit.Input2D,
    inverse_units: jit.Input2D,
    weights: jit.Float64Input2D,
    weight_factor: float,
    scratch: jit.Buffer1D,
    terms_scratch: jit.Float64Buffer1D,
    out: Annotated[np.ndarray, jit.ArraySpec(4, np.float64)],
) -> None:
    """Sum weights, values and squares by column into `out` (batch_size, m + 1, 3, padded_m).

    ``out[:, j]`` sums the rows in which column j is missing, and ``out[:, m]`` sums all rows.
    """
    batch_size, n, m = x.shape
    batch_stride, row_stride, column_stride = tiles.get_strides(x)
    shift, terms = simd.get_pointer(scratch), simd.get_pointer(terms_scratch)
    padded_m = out.shape[3]
    term_count = 3 * padded_m
    inverse_unit, row_copy = simd.advance(shift, padded_m), simd.advance(shift, 2 * padded_m)
    zero = simd.zeros(shift, 1)
    lane_count = simd.count_lanes(zero)
    for element in range(batch_size):
        sums = simd.advance(simd.get_pointer(out), element * (m + 1) * term_count)
        for j in range(m):
            shift[j], inverse_unit[j] = shifts[element, j], inverse_units[element, j]
        for i in range(n):
            weight = weights[element, i] * weight_factor
            row = simd.advance(simd.get_pointer(x), element * batch_stride + i * row_stride)
            if not weight > 0:
                continue
            if column_stride != 1:
                for j in range(m):
                    row_copy[j] = row[j * column_stride]
                row = row_copy
            for j in range(0, m, lane_count):
                values = simd.load_masked(zero, row, j, m - j)
                scale = simd.load(zero, inverse_unit, j)
                centered = simd.multiply_add(
                    values, scale, zero - simd.load(zero, shift, j) * scale
                )
                is_nan = values != values
                z = simd.to_float64(simd.where(is_nan, zero, centered))
                observed_weight = simd.to_float64(simd.where(is_nan, zero, zero + 1)) * weight
                simd.store(terms, j, observed_weight)
                simd.store(terms, padded_m + j, observed_weight * z)
                simd.store(terms, 2 * padded_m + j, observed_weight * z * z)
            _add_terms(terms, term_count, simd.advance(sums, m * term_count))
            for j in range(0, m, lane_count):
                values = simd.load_masked(zero, row, j, m - j)
                if simd.reduce_any(values != values):
                    for column in range(j, min(j + lane_count, m)):
                        if np.isnan(row[column]):
                            _add_terms(terms, term_count, simd.advance(sums, column * term_count))
