"""Moments of unweighted, complete matrices on the GPU."""

from functools import partial, reduce

from xpca._backends.card import NARROW_MAX_COLUMNS
from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.cuda import narrow, wide
from xpca._backends.cuda.layout import (
    ANY_PRECISION,
    FULL_PRECISION,
    StridedBatch,
    iter_strided_blocks,
)
from xpca._backends.cuda.reduction import make_partial_sums
from xpca._backends.cuda.runs import KernelParameters
from xpca._backends.portable.accumulate import estimate_shift
from xpca._lib.array import Array


def accumulate(x: Array, shift_scale: ShiftScale | None, *, is_split: bool = False) -> PartialSums:
    """Implement the `accumulate` contract. `is_split` selects tensor cores above 32 columns."""
    n, m = x.shape[-2:]
    is_narrow = m <= NARROW_MAX_COLUMNS

    def accumulate_block(rows: slice, block: StridedBatch) -> PartialSums:
        nonlocal shift_scale
        if is_narrow and rows.stop - rows.start == n:
            return narrow.accumulate(block, shift_scale)  # which can estimate the shift itself
        shift_scale = shift_scale or estimate_shift(x)
        if is_narrow:
            return narrow.accumulate(block, shift_scale)
        parameters = KernelParameters.build(shift_scale, x.shape[:-2])
        totals = wide.accumulate(block, parameters, is_split=is_split)
        return make_partial_sums(x, totals.column_sums, totals.cross_products, shift_scale.unit)

    blocks = iter_strided_blocks(x, FULL_PRECISION if is_narrow else ANY_PRECISION, min_rows=m)
    return reduce(PartialSums.merge, (accumulate_block(rows, block) for rows, block in blocks))


accumulate_split = partial(accumulate, is_split=True)
