"""Present arrays of any dtype and memory layout to the kernels."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import cupy

from xpca._backends.cuda.context import get_card
from xpca._lib.array import Array, DType, get_working_dtype
from xpca._lib.chunking import split_range

# The `dtype.char` codes that a kernel can read.
FULL_PRECISION = "fd"  # float32, float64
ANY_PRECISION = "eEfd"  # and float16, bfloat16


class StridedBatch(NamedTuple):
    """Matrices whose batch axes form a single axis. Strides are in elements."""

    array: Array  # (..., n, m)
    batch_stride: int
    row_stride: int
    column_stride: int

    @property
    def batch_size(self) -> int:
        return math.prod(self.array.shape[:-2])

    @property
    def kernel_arguments(self) -> dict[str, Array | int]:
        """The arguments that describe an input matrix, under the names that every kernel uses."""
        return {
            "x": self.array,
            "batch_stride": self.batch_stride,
            "row_stride": self.row_stride,
            "column_stride": self.column_stride,
            "n": self.array.shape[-2],
            "m": self.array.shape[-1],
        }

    def select(self, elements: slice, rows: slice) -> "StridedBatch":
        """Return a view (elements, rows, m) of the flattened batch."""
        flattened = self.array.reshape(self.batch_size, *self.array.shape[-2:])
        return self._replace(array=flattened[elements, rows])


def view_as_strided(x: Array) -> StridedBatch | None:
    """Describe `x` (..., n, m) without a copy, or return None if its batch axes do not merge."""
    if any(stride % x.itemsize for stride in x.strides):
        return None
    strides = [stride // x.itemsize for stride in x.strides]
    batch_axes = [axis for axis in range(x.ndim - 2) if x.shape[axis] > 1]
    batch_stride = expected_stride = strides[batch_axes[-1]] if batch_axes else 0
    for axis in reversed(batch_axes):
        if strides[axis] != expected_stride:
            return None
        expected_stride *= x.shape[axis]
    return StridedBatch(x, batch_stride, row_stride=strides[-2], column_stride=strides[-1])


def as_strided(x: Array, readable: Collection[str]) -> StridedBatch:
    """Describe `x`, after copying it to its working dtype if a kernel cannot read it in place."""
    if x.dtype.char in readable and (view := view_as_strided(x)) is not None:
        return view
    n, m = x.shape[-2:]
    copy = x.astype(get_working_dtype(x), order="C")
    return StridedBatch(copy, batch_stride=n * m, row_stride=m, column_stride=1)


def iter_strided_blocks(
    x: Array, readable: Collection[str], min_rows: int = 1
) -> Iterator[tuple[slice, StridedBatch]]:
    """Yield all of `x` if a kernel can read it in place, and otherwise copies of bounded size."""
    if x.dtype.char in readable and (view := view_as_strided(x)) is not None:
        yield slice(0, x.shape[-2]), view
        return
    for rows in split_rows(x, get_working_dtype(x), min_rows):
        yield rows, as_strided(x[..., rows, :], readable)


def split_rows(x: Array, dtype: DType, min_rows: int = 1) -> list[slice]:
    """Split the rows of `x` into blocks that fit the working buffer in `dtype`."""
    n = x.shape[-2]
    block_height = get_card().buffer_bytes * n // (math.prod(x.shape) * dtype.itemsize)
    return split_range(n, size=max(block_height, min_rows))


def broadcast_to_batch(values: Array, batch_shape: tuple[int, ...], ndim: int) -> Array:
    """Return a C-ordered array with the last `ndim` axes of `values` for each batch element."""
    element_shape = values.shape[values.ndim - ndim :]
    repeated = cupy.ascontiguousarray(cupy.broadcast_to(values, batch_shape + element_shape))
    return repeated.reshape(math.prod(batch_shape), *element_shape)


def round_up_to_variant(size: int, variants: tuple[int, ...]) -> int:
    """Return the smallest compiled size that covers `size`, or the largest if none does."""
    return next((variant for variant in variants if size <= variant), variants[-1])
