"""Sums over a batch of sliding windows, in a time that is independent of the window length.

The windows that start within one window length of each other share a row, their anchor. A
backward pass and a forward pass from the anchor give the two parts of each window. Rows are never
subtracted, so a row cannot affect the rounding of a window that does not contain it.
"""

from typing import NamedTuple

import numpy as np

from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.cpu import accumulate as general
from xpca._backends.cpu import jit, simd, tiles
from xpca._backends.cpu.partial_sums import SumBuffers
from xpca._backends.cpu.partition import BatchView, count_tasks
from xpca._backends.cpu.simd import Pointer
from xpca._lib import threads
from xpca._lib.chunking import split_range


class _RunningMoments(NamedTuple):
    """State of Welford's algorithm, in float64."""

    anchor: Pointer  # (m,)
    mean: Pointer  # (m,), relative to the anchor
    minimum: Pointer  # (m,)
    maximum: Pointer  # (m,)
    delta: Pointer  # (m,), scratch
    products: Pointer  # (m, m), lower triangle


def accumulate(x: np.ndarray, shift_scale: ShiftScale | None) -> PartialSums:
    if shift_scale is not None:  # Windows with different units cannot share partial sums.
        return general.accumulate(x, shift_scale)
    window_count, n, m = x.shape
    step = x.strides[0] // x.strides[1]
    windows_per_anchor = -(-n // step)
    buffers, kernel = SumBuffers(BatchView(x)), accumulate_kernel.compile(x.dtype)

    def run_task(anchors: slice) -> None:
        windows = slice(anchors.start * windows_per_anchor, anchors.stop * windows_per_anchor)
        kernel(
            x=x[windows],
            step=step,
            windows_per_anchor=windows_per_anchor,
            out_shift=buffers.shift[windows],
            out_sum=buffers.sum[0, windows],
            out_products=buffers.cross_products[0, windows],
            out_minimum=buffers.minimum[0, windows],
            out_maximum=buffers.maximum[0, windows],
            scratch=jit.allocate_aligned(m * (m + 6), np.float64),
        )

    anchor_count = -(-window_count // windows_per_anchor)
    threads.run_tasks(run_task, split_range(anchor_count, count_tasks(window_count * step * m * m)))
    return buffers.to_partial_sums(None)


@jit.inline
def _reset_moments(state: _RunningMoments, m: int) -> None:
    for j in range(m):
        state.mean[j], state.minimum[j], state.maximum[j] = 0.0, np.inf, -np.inf
    for j in range(m * m):
        state.products[j] = 0.0


@jit.inline
def _add_row(row: Pointer, column_stride: int, m: int, count: int, state: _RunningMoments) -> None:
    """Apply Welford's update to a `state` that holds `count` rows."""
    fraction = 1.0 / (count + 1)
    for j in range(m):
        value = np.float64(row[j * column_stride])
        minimum, maximum = min(state.minimum[j], value), max(state.maximum[j], value)
        state.minimum[j], state.maximum[j] = minimum, maximum
        state.delta[j] = (value - state.anchor[j]) - state.mean[j]
        state.mean[j] += state.delta[j] * fraction
    for i in range(m):
        left = state.delta[i] * (count * fraction)
        for j in range(i + 1):
            state.products[i * m + j] += left * state.delta[j]


@jit.Kernel
def accumulate_kernel(
    x: jit.Input3D,
    step: int,
    windows_per_anchor: int,
    out_shift: jit.Buffer2D,
    out_sum: jit.Float64Buffer2D,
    out_products: jit.Float64Buffer3D,
    out_minimum: jit.Buffer2D,
    out_maximum: jit.Buffer2D,
    scratch: jit.Float64Buffer1D,
) -> None:
    window_count, n, m = x.shape
    _, row_stride, column_stride = tiles.get_strides(x)
    memory = simd.get_pointer(scratch)
    state = _RunningMoments(
        anchor=memory,
        mean=simd.advance(memory, m),
        minimum=simd.advance(memory, 2 * m),
        maximum=simd.advance(memory, 3 * m),
        delta=simd.advance(memory, 4 * m),
        products=simd.advance(memory, 6 * m),
    )
    # Means of the two parts of a window, relative to its shift.
    head_mean, tail_mean = simd.advance(memory, 5 * m), state.delta
    for first_window in range(0, window_count, windows_per_anchor):
        anchor_row = simd.advance(simd.get_pointer(x), (first_window * step + n - 1) * row_stride)
        group_size = min(windows_per_anchor, window_count - first_window)
        for j in range(m):
            state.anchor[j] = anchor_row[j * column_stride]

        # Backward pass: store the moments of each window's head, which ends at the anchor.
        _reset_moments(state, m)
        count = 0
        for index in range(group_size - 1, -1, -1):
            while count < n - index * step:
                row = simd.advance(anchor_row, -count * row_stride)
                _add_row(row, column_stride, m, count, state)
                count += 1
            window = np.uintp(first_window + index)
            for i in range(np.uintp(m)):
                mean, minimum, maximum = state.mean[i], state.minimum[i], state.maximum[i]
                out_sum[window, i] = mean
                out_minimum[window, i], out_maximum[window, i] = minimum, maximum
                for j in range(i + np.uintp(1)):
                    out_products[window, i, j] = state.products[np.intp(i) * m + np.intp(j)]

        # Forward pass: merge in the moments of each window's tail.
        _reset_moments(state, m)
        count = 0
        for index in range(group_size):
            while count < index * step:
                row = simd.advance(anchor_row, (count + 1) * row_stride)
                _add_row(row, column_stride, m, count, state)
                count += 1
            window, head_count = np.uintp(first_window + index), n - count
            for i in range(np.uintp(m)):
                total = head_count * out_sum[window, i] + count * state.mean[i]
                mean = state.anchor[i] + total / n
                out_shift[window, i] = mean if np.isfinite(mean) else 0
                offset = out_shift[window, i] - state.anchor[i]
                head_mean[i], tail_mean[i] = out_sum[window, i] - offset, state.mean[i] - offset
                out_sum[window, i] = head_count * head_mean[i] + count * tail_mean[i]
                minimum = min(out_minimum[window, i], state.minimum[i])
                maximum = max(out_maximum[window, i], state.maximum[i])
                out_minimum[window, i], out_maximum[window, i] = minimum, maximum
                head_sum, tail_sum = head_count * head_mean[i], count * tail_mean[i]
                for j in range(i + np.uintp(1)):
                    tail_product = state.products[np.intp(i) * m + np.intp(j)]
                    within = out_products[window, i, j] + tail_product
                    between = head_sum * head_mean[j] + tail_sum * tail_mean[j]
                    out_products[window, i, j] = out_products[window, j, i] = within + between
