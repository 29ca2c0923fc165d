"""Add up the partial results of runs of rows, in float64 and in a fixed order.

Kernels write the statistics of each column to an array (batch, runs, fields, m), whose fields are
indexed by the constants below. No floating-point atomics are used, so results repeat exactly.
"""

import functools
from typing import Any, Literal

import numpy as np
from cupy import fmax, fmin, isfinite
from cupyx import jit

from xpca._backends.card import ceil_divide
from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.cuda.context import get_card
from xpca._backends.cuda.jit import Kernel, device_function, float64, int32, int64
from xpca._lib.array import Array, get_working_dtype

SUM, MINIMUM, MAXIMUM, SHIFT = range(4)
BASIC_FIELD_COUNT = 4
SQUARES, WEIGHT, QUANTUM = range(4, 7)
FIELD_COUNT = 7

THREAD_COUNT = 256
WARP_SIZE = 32

type Operand = Literal["columns", "products", "split products"]


def make_partial_sums(
    x: Array, column_sums: Array, cross_products: Array, unit: Array | None
) -> PartialSums:
    """Give totals of the flattened batch the batch shape of the input `x` (..., n, m)."""
    batch_shape = x.shape[:-2]
    fields = column_sums.reshape(*batch_shape, *column_sums.shape[1:])
    rounded = fields[..., :BASIC_FIELD_COUNT, :].astype(get_working_dtype(x), copy=False)
    return PartialSums(
        shift_scale=ShiftScale(shift=rounded[..., SHIFT, :], unit=unit),
        sum=fields[..., SUM, :],
        cross_products=cross_products.reshape(*batch_shape, *cross_products.shape[1:]),
        minimum=rounded[..., MINIMUM, :],
        maximum=rounded[..., MAXIMUM, :],
    )


def reduce_column_sums(partials: Array, totals: Array, *, is_first: bool = True) -> None:
    """Merge `partials` (batch, runs, fields, m) into `totals` (batch, fields, m).

    With `is_first`, the previous contents of `totals` are ignored.
    """
    _reduce("columns", partials, totals, partials, is_first=is_first, is_last=False)


def reduce_products(
    partials: Array,
    totals: Array,
    split_column_sums: Array | None = None,
    *,
    is_first: bool = True,
    is_last: bool = True,
) -> None:
    """Add the lower triangles of `partials` (batch, runs, w, w) to `totals` (batch, m, m).

    With `is_last`, the upper triangles of `totals` are filled too. For split products, pass the
    column sums of the runs: each 2 x 2 block is then added up and multiplied by its two quanta.
    """
    if split_column_sums is None:
        _reduce("products", partials, totals, totals, is_first=is_first, is_last=is_last)
    else:
        _reduce(
            "split products",
            partials,
            totals,
            split_column_sums,
            is_first=is_first,
            is_last=is_last,
        )


def _reduce(
    operand: Operand,
    partials: Array,
    totals: Array,
    column_sums: Array,
    *,
    is_first: bool,
    is_last: bool,
) -> None:
    batch_size, row_count, m = totals.shape
    # With too few entries to fill the GPU, several threads share the runs of one entry.
    has_many_entries = totals.size >= THREAD_COUNT * get_card().block_count
    entries_per_block = THREAD_COUNT if has_many_entries else WARP_SIZE
    _build_kernel(operand).launch(
        batch_size * ceil_divide(row_count * m, entries_per_block),
        THREAD_COUNT,
        partials=partials,
        run_count=partials.shape[1],
        run_stride=partials.shape[2] * partials.shape[3],
        row_stride=partials.shape[3],
        column_sums=column_sums,
        totals=totals,
        row_count=row_count,
        m=m,
        entries_per_block=entries_per_block,
        is_first=is_first,
        is_last=is_last,
    )


@device_function
def _combine(field: int, a: Any, b: Any) -> Any:
    if field == MINIMUM:
        return fmin(a, b)
    if field == MAXIMUM or field == SHIFT:  # noqa: SIM109  (all runs have the same shift)
        return fmax(a, b)
    return a + b


@functools.cache
def _build_kernel(operand: Operand) -> Kernel:
    is_matrix, is_split = operand != "columns", operand == "split products"

    @Kernel
    def reduce_runs(
        partials: Array,
        run_count: int,
        run_stride: int,
        row_stride: int,
        column_sums: Array,
        totals: Array,
        row_count: int,
        m: int,
        entries_per_block: int,
        is_first: int,
        is_last: int,
    ) -> None:
        scratch = jit.shared_memory(np.float64, THREAD_COUNT)
        thread = int32(jit.threadIdx.x)
        group_size = int32(entries_per_block)
        group = thread // group_size  # group g takes runs g, g + group_count, ...
        group_count = THREAD_COUNT // group_size
        entry_count = int32(row_count * m)
        blocks_per_element = (entry_count + group_size - 1) // group_size
        element = int64(int32(jit.blockIdx.x) // blocks_per_element)
        entry = int32(jit.blockIdx.x) % blocks_per_element * group_size + thread % group_size
        i = entry // int32(m)
        j = entry - i * int32(m)
        field = i
        is_active = entry < entry_count
        if is_matrix:
            field = SUM
            is_active = is_active and j <= i

        total = float64(0)
        if is_active:
            for run in range(group, run_count, group_count):
                run_index = element * run_count + run
                if is_split:
                    offset = run_index * run_stride + 2 * (i * row_stride + j)
                    low_terms = partials[offset + row_stride + 1] + partials[offset + row_stride]
                    term = float64(partials[offset]) + float64(low_terms + partials[offset + 1])
                    quanta = (run_index * FIELD_COUNT + QUANTUM) * m
                    term *= column_sums[quanta + i] * column_sums[quanta + j]
                    if i == j:  # keep an overflow (infinity) distinct from NaN in the data
                        squares = column_sums[(run_index * FIELD_COUNT + SQUARES) * m + i]
                        term = term if isfinite(squares) else squares
                else:
                    term = float64(partials[run_index * run_stride + i * row_stride + j])
                total = term if run == group else _combine(field, total, term)
        scratch[thread] = total
        jit.syncthreads()
        if is_active and group == 0:
            for other in range(1, min(run_count, group_count)):
                total = _combine(field, total, scratch[thread + other * group_size])
            if not is_first:
                total = _combine(field, total, totals[element * entry_count + entry])
            totals[element * entry_count + entry] = total
            if is_last and j < i:
                totals[element * entry_count + j * m + i] = total

    return reduce_runs
