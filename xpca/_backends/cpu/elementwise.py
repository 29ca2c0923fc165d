"""Evaluate elementwise array code on large NumPy arrays in cache-sized blocks, on threads.

On a whole array, each operation would stream through memory on one core, and each temporary would
incur page faults. Small arrays and those of other libraries are evaluated directly.
"""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from xpca._lib import threads
from xpca._lib.array import Array, DType, is_numpy
from xpca._lib.chunking import split_range

BLOCK_SIZE = 2**16
THREADED_MIN_SIZE = 2**18  # amortizes waking a thread
MIN_INNER_LENGTH = 256  # NumPy is slow along a shorter axis


def map_elementwise(
    function: Callable[..., Array], x: Array, *operands: Array, dtype: DType = None
) -> Array:
    """Return ``function(x, *operands)``, for `operands` that broadcast to `x` and have its ndim.

    The result has `dtype`. If that is None, the result may overwrite `x`.
    """
    if not is_numpy(x) or x.size < MIN_INNER_LENGTH * 16:
        return function(x, *operands)
    is_narrow = _is_narrow(x, operands)
    if x.size < THREADED_MIN_SIZE and not is_narrow:
        return function(x, *operands)
    out = x if dtype is None else np.empty_like(x, dtype, subok=False)
    if not is_narrow:
        _map_blocks(function, x, operands, out)
        return out
    # Lengthen the inner axis by viewing several rows as one.
    rows_per_view = -(-MIN_INNER_LENGTH // x.shape[1])
    stop = len(x) - len(x) % rows_per_view
    out[stop:] = function(x[stop:], *operands)
    shape = -1, rows_per_view * x.shape[1]
    tiled = [np.tile(operand, rows_per_view) for operand in operands]
    _map_blocks(function, x[:stop].reshape(shape), tiled, out[:stop].reshape(shape))
    return out


def _is_narrow(x: np.ndarray, operands: Sequence[Array]) -> bool:
    has_short_rows = x.ndim == 2 and x.shape[1] < MIN_INNER_LENGTH and x.flags.c_contiguous
    return has_short_rows and all(operand.shape == (1, x.shape[1]) for operand in operands)


def _map_blocks(
    function: Callable[..., Array], x: np.ndarray, operands: Sequence[Array], out: np.ndarray
) -> None:
    block_count = -(-x.size // BLOCK_SIZE)
    slices_by_axis = [[slice(None)]] * x.ndim
    for axis in np.argsort(np.abs(x.strides))[::-1]:  # outermost in memory first
        slices_by_axis[axis] = split_range(x.shape[axis], block_count)
        block_count = -(-block_count // len(slices_by_axis[axis]))

    def evaluate_block(index: tuple[slice, ...]) -> None:
        def slice_operand(operand: np.ndarray) -> np.ndarray:
            axes = zip(index, operand.shape, strict=True)
            return operand[tuple(part if length > 1 else slice(None) for part, length in axes)]

        block = x[index]
        result = function(block, *map(slice_operand, operands))
        if result is not block or out is not x:
            out[index] = result

    max_threads = 1 if x.size < THREADED_MIN_SIZE else None
    threads.run_tasks(evaluate_block, product(*slices_by_axis), max_threads)
