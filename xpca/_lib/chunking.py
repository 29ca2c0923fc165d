"""Split ranges into slices, so that no temporary array is as large as the input."""

import math
from collections.abc import Iterator
from itertools import pairwise

from xpca._lib.array import Array, is_on_host, is_sharded
from xpca._lib.tracing import is_tracked

# Elements per block. A GPU needs larger blocks to amortize its launch overhead.
BLOCK_SIZE = 2**19
DEVICE_BLOCK_SIZE = 2**24


def split_range(stop: int, count: int = 1, *, size: int = 0, start: int = 0) -> list[slice]:
    """Split ``range(start, stop)`` into consecutive, non-empty slices.

    With `size`, every slice but the last has that length. Otherwise there are `count` slices of
    nearly equal length, or fewer if the range is shorter than `count`.
    """
    if size:
        return [slice(index, min(index + size, stop)) for index in range(start, stop, size)]
    length = stop - start
    count = min(count, length)
    bounds = (start + length * index // max(count, 1) for index in range(count + 1))
    return [slice(lower, upper) for lower, upper in pairwise(bounds)]


def can_split_rows(x: Array) -> bool:
    """Return whether slicing the rows of `x` is cheap.

    It is not for a tracked array, where the gradient of each slice is as large as the whole array,
    or for a sharded array, where a slice moves rows between devices.
    """
    return not (is_tracked(x) or is_sharded(x))


def iter_row_slices(
    x: Array, min_rows: int = 1, row_multiple: int = 1, copied_fraction: float = 1
) -> Iterator[slice]:
    """Yield row slices that split `x` (..., n, m) into blocks of bounded size.

    An empty `x` gives one empty slice. Unless `can_split_rows` holds, `x` is split only as
    `row_multiple` requires.

    Parameters
    ----------
    min_rows : int
        Lower bound on the block height, which takes precedence over the size limit.
    row_multiple : int
        The height of any block with more rows than this is a multiple of it.
    copied_fraction : float
        Size of the caller's temporaries, relative to the block.
    """
    row_count = x.shape[-2]
    if not row_count:
        yield slice(0, 0)
        return
    height = row_count
    if can_split_rows(x):
        max_size = int((BLOCK_SIZE if is_on_host(x) else DEVICE_BLOCK_SIZE) / copied_fraction)
        height = max(max_size * row_count // max(math.prod(x.shape), 1), min_rows)
    aligned_count = row_count
    if height > row_multiple:
        height -= height % row_multiple
        aligned_count -= row_count % row_multiple
    yield from split_range(aligned_count, size=height)
    if aligned_count < row_count:
        yield slice(aligned_count, row_count)


def iter_row_blocks(
    x: Array, min_rows: int = 1, row_multiple: int = 1, copied_fraction: float = 1
) -> Iterator[Array]:
    """Yield the views of `x` (..., n, m) that `iter_row_slices` selects."""
    for rows in iter_row_slices(x, min_rows, row_multiple, copied_fraction):
        yield x if rows.stop - rows.start == x.shape[-2] else x[..., rows, :]
