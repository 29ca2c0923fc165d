"""Center and project in one pass, without a centered copy of the input."""

from functools import partial

import numpy as np

from xpca._backends.contract import ProjectionResult, ShiftScale
from xpca._backends.cpu import jit, simd, tiles
from xpca._backends.cpu.partition import BatchView, Task, pad_length
from xpca._backends.cpu.simd import Pointer, Vector
from xpca._backends.cpu.tiles import STRIP_ROWS, TILE_ROWS, WIDE_REGISTERS, WIDE_TILE_ROWS
from xpca._lib import threads

BLOCK_BYTES = 2**14
# Dot products along the rows are faster than tiles for up to this many outputs of such wide rows.
DOT_MAX_OUTPUTS, DOT_MIN_ROW_BYTES = 4, 8 * simd.REGISTER_BYTES
DOT_PREFETCH_DISTANCE = 1024  # elements


def project(
    x: np.ndarray, shift_scale: ShiftScale, weights: np.ndarray, bias: np.ndarray
) -> ProjectionResult:
    batch = BatchView(x, weights.shape[:-2])
    n, m, k, dtype = batch.n, batch.m, weights.shape[-1], batch.dtype
    shifts = batch.broadcast(shift_scale.shift, 1)
    inverse_units = batch.broadcast(shift_scale.inverse_unit, 1)
    weights, bias = batch.broadcast(weights, 2), batch.broadcast(bias, 1)
    scores = np.empty((batch.size, n, k), dtype)
    padded_m, padded_k = pad_length(m, 32) + 16, pad_length(k, 32)
    if k > 32:  # The weights are the larger operand, so reuse each panel for more rows.
        min_rows = 2 * STRIP_ROWS
    else:
        min_rows = 2 * TILE_ROWS if x.strides[-1] == x.itemsize else STRIP_ROWS
    block_rows = max(
        BLOCK_BYTES // (padded_m * dtype.itemsize) // STRIP_ROWS * STRIP_ROWS, min_rows
    )
    # A single output must round equally in every memory layout, so that equal rows tie.
    has_wide_rows = m * dtype.itemsize >= DOT_MIN_ROW_BYTES and x.strides[-1] == x.itemsize
    uses_dot_products = 1 < k <= DOT_MAX_OUTPUTS and has_wide_rows and n >= STRIP_ROWS
    if uses_dot_products:
        kernel = dot_product_kernel.compile(dtype)
    else:
        kernel = partial(project_kernel.compile(dtype), block_rows=block_rows)
    finite_flags = []

    def run_task(task: Task) -> None:
        scratch = jit.allocate_aligned((block_rows + 2) * padded_m + (m + 1) * padded_k, dtype)
        for block in batch.iter_blocks(task, 4 * max(block_rows, k)):
            needs_copy = uses_dot_products and block.values.strides[-1] != dtype.itemsize
            is_finite = kernel(
                x=np.ascontiguousarray(block.values) if needs_copy else block.values,
                shifts=shifts[block.elements],
                inverse_units=inverse_units[block.elements],
                weights=weights[block.elements],
                bias=bias[block.elements],
                scores=scores[block.elements, block.rows],
                scratch=scratch,
            )
            finite_flags.append(is_finite)

    # Each kernel call repacks the weights, so it needs enough rows to amortize that.
    max_row_parts = max(n // (8 * k), min(threads.get_thread_count(), n // block_rows))
    threads.run_tasks(run_task, batch.split_tasks(1 + k // 8 + k // m, max_row_parts))
    return ProjectionResult(scores.reshape(*batch.batch_shape, n, k), np.bool_(all(finite_flags)))


@jit.inline
def _write_tile(
    zero: Vector,
    rows_per_step: int,
    operands: tiles.TileOperands,
    scores: Pointer,
    k: int,
    remaining_rows: int,
    remaining_columns: int,
) -> bool:
    """Write one tile of scores, and return whether they are all finite."""
    bias = simd.load(zero, operands.right, operands.depth * operands.right_stride)
    nonfinite_flag, lane_count = zero, simd.count_lanes(zero)
    # Masked stores are slow on AMD CPUs. A full store may spill into rows that are written later.
    can_spill = remaining_columns == k and remaining_rows >= TILE_ROWS + lane_count
    stores_full_vector = remaining_columns >= lane_count or can_spill
    for start in range(0, TILE_ROWS, rows_per_step):
        tile = tiles.multiply_tile(zero, operands, start)
        for row in range(rows_per_step):
            if start + row < remaining_rows:
                values = tile[row] + bias
                if stores_full_vector:
                    simd.store(scores, (start + row) * k, values)
                else:
                    simd.store_masked(scores, (start + row) * k, values, remaining_columns)
                nonfinite_flag = nonfinite_flag + (values - values)
    return not simd.reduce_any(nonfinite_flag != zero)


@jit.Kernel
def project_kernel(
    x: jit.Input3D,
    shifts: jit.Input2D,
    inverse_units: jit.Input2D,
    weights: jit.Input3D,
    bias: jit.Input2D,
    block_rows: int,
    scores: jit.Buffer3D,
    scratch: jit.Buffer1D,
) -> bool:
    """Fill `scores` (batch_size, n, k), with contiguous rows. Return whether all are finite."""
    batch_size, n, m = x.shape
    k = weights.shape[2]
    batch_stride, row_stride, column_stride = tiles.get_strides(x)
    scores_batch_stride, _, _ = tiles.get_strides(scores)
    shift = simd.get_pointer(scratch)
    zero, wide_zero = simd.zeros(shift, 1), simd.zeros(shift, WIDE_REGISTERS)
    lane_count = simd.count_lanes(zero)
    panel_width = lane_count if k <= lane_count else simd.count_lanes(wide_zero)
    # An odd number of vectors per row puts the rows in different cache sets.
    block_stride = (tiles.round_up(m, lane_count) // lane_count | 1) * lane_count
    inverse_unit, block = simd.advance(shift, block_stride), simd.advance(shift, 2 * block_stride)
    # Each panel holds m rows of weights, followed by one row of biases.
    panels = simd.advance(block, block_rows * block_stride)
    step_count = m * (tiles.round_up(k, panel_width) // panel_width)
    is_row_major = column_stride == 1 and 0 < row_stride <= 2 * m
    prefetch_stride = (TILE_ROWS * row_stride + step_count - 1) // step_count if is_row_major else 0
    is_finite = True

    for element in range(batch_size):
        matrix = simd.advance(simd.get_pointer(x), element * batch_stride)
        output = simd.advance(simd.get_pointer(scores), element * scores_batch_stride)
        for j in range(m):
            shift[j], inverse_unit[j] = shifts[element, j], inverse_units[element, j]
        for column in range(0, k, panel_width):
            panel = simd.advance(panels, column * (m + 1))
            for lane in range(min(panel_width, k - column)):
                for j in range(m):
                    panel[j * panel_width + lane] = weights[element, j, column + lane]
                panel[m * panel_width + lane] = bias[element, column + lane]

        for start in range(0, n, block_rows):
            row_count = min(block_rows, n - start)
            for row in range(0, row_count, STRIP_ROWS):
                for j in range(0, m, lane_count):
                    strip = tiles.Strip(
                        data=simd.advance(matrix, (start + row) * row_stride + j * column_stride),
                        row_stride=row_stride,
                        column_stride=column_stride,
                        row_count=min(STRIP_ROWS, row_count - row),
                        column_count=min(lane_count, m - j),
                    )
                    tiles.center_strip(
                        strip,
                        simd.load(zero, shift, j),
                        simd.load(zero, inverse_unit, j),
                        simd.advance(block, row * block_stride + j),
                        block_stride,
                    )
            prefetch = simd.advance(matrix, (start + block_rows) * row_stride)
            for column in range(0, k, panel_width):
                panel = simd.advance(panels, column * (m + 1))
                for row in range(0, row_count, TILE_ROWS):
                    operands = tiles.TileOperands(
                        left=simd.advance(block, row * block_stride),
                        left_row_stride=block_stride,
                        left_depth_stride=1,
                        right=panel,
                        right_stride=panel_width,
                        depth=m,
                        prefetch=prefetch,
                        prefetch_stride=prefetch_stride,
                    )
                    target = simd.advance(output, (start + row) * k + column)
                    rows_left, columns_left = n - start - row, k - column
                    if columns_left <= lane_count:
                        is_finite &= _write_tile(
                            zero, TILE_ROWS, operands, target, k, rows_left, columns_left
                        )
                    else:
                        is_finite &= _write_tile(
                            wide_zero, WIDE_TILE_ROWS, operands, target, k, rows_left, columns_left
                        )
                    prefetch = simd.advance(prefetch, m * prefetch_stride)
    return is_finite


@jit.Kernel
def dot_product_kernel(
    x: jit.Input3D,
    shifts: jit.Input2D,
    inverse_units: jit.Input2D,
    weights: jit.Input3D,
    bias: jit.Input2D,
    scores: jit.Buffer3D,
    scratch: jit.Buffer1D,
) -> bool:
    """Like `project_kernel`, for contiguous rows and few outputs. `scratch` starts as zeros."""
    batch_size, n, m = x.shape
    k = weights.shape[2]
    batch_stride, row_stride, _ = tiles.get_strides(x)
    table = simd.get_pointer(scratch)
    zero = simd.zeros(table, 1)
    lane_count = simd.count_lanes(zero)
    # For each register of columns: inverse units, offsets, and the weights of each output.
    vector_count = 2 + DOT_MAX_OUTPUTS
    is_finite = True

    for element in range(batch_size):
        for j in range(m):
            entry = simd.advance(table, j + j // lane_count * lane_count * (vector_count - 1))
            entry[0] = inverse_units[element, j]
            entry[lane_count] = -shifts[element, j] * inverse_units[element, j]
            for output in range(k):
                entry[(2 + output) * lane_count] = weights[element, j, output]
        for row in range(n):
            source = simd.advance(simd.get_pointer(x), element * batch_stride + row * row_stride)
            s0 = s1 = s2 = s3 = zero
            for j in range(0, m, lane_count):
                simd.prefetch(source, j + DOT_PREFETCH_DISTANCE)
                if j + lane_count <= m:
                    values = simd.load(zero, source, j)
                else:
                    values = simd.load_masked(zero, source, j, m - j)
                entry = simd.advance(table, j * vector_count)
                inverse_unit, offset = simd.load(zero, entry, 0), simd.load(zero, entry, lane_count)
                centered = simd.multiply_add(values, inverse_unit, offset)
                s0 = simd.multiply_add(centered, simd.load(zero, entry, 2 * lane_count), s0)
                s1 = simd.multiply_add(centered, simd.load(zero, entry, 3 * lane_count), s1)
                s2 = simd.multiply_add(centered, simd.load(zero, entry, 4 * lane_count), s2)
                s3 = simd.multiply_add(centered, simd.load(zero, entry, 5 * lane_count), s3)
            totals = s0, s1, s2, s3
            for output in range(DOT_MAX_OUTPUTS):
                if output < k:
                    score = simd.reduce_sum(totals[output]) + bias[element, output]
                    scores[element, row, output] = score
                    is_finite &= score - score == 0
    return is_finite
