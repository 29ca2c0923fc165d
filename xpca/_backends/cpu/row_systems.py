"""Solve small packed systems with the sweep operator, vectorized across the systems."""

from typing import Annotated

import numpy as np

from xpca._backends.cpu import jit

TILE_WIDTH = 64  # systems that are solved together, in the L1 cache

Contiguous2D = Annotated[np.ndarray, jit.ArraySpec(2, np.float64, layout="C")]
Contiguous3D = Annotated[np.ndarray, jit.ArraySpec(3, np.float64, layout="C")]


def solve_row_systems(
    matrices: np.ndarray, right_sides: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    (k, n), entry_count = right_sides.shape[-2:], matrices.shape[-2]
    solutions, inverses = np.empty(right_sides.shape), np.empty(matrices.shape)
    solve_kernel.compile(matrices.dtype)(
        np.ascontiguousarray(matrices).reshape(-1, entry_count, n),
        np.ascontiguousarray(right_sides).reshape(-1, k, n),
        solutions.reshape(-1, k, n),
        inverses.reshape(-1, entry_count, n),
        np.zeros((entry_count, TILE_WIDTH)),
        np.zeros((k, TILE_WIDTH)),
        np.zeros((k, TILE_WIDTH)),
    )
    return solutions, inverses


@jit.inline
def _get_packed_index(row: int, column: int) -> int:
    larger = max(row, column)
    return larger * (larger + 1) // 2 + min(row, column)


@jit.inline
def _sweep_tile(tile: np.ndarray, column: np.ndarray, scaled: np.ndarray, pivot: int) -> None:
    """Apply the sweep operator. After all k pivots, `tile` holds the negated inverses."""
    k, diagonal = column.shape[0], _get_packed_index(pivot, pivot)
    for lane in range(TILE_WIDTH):
        # Every pivot of A + I is at least 1, unless rounding has lowered it.
        scaled[pivot, lane] = -1.0 / max(tile[diagonal, lane], 1.0)
    for i in range(k):
        if i != pivot:
            entry = _get_packed_index(i, pivot)
            for lane in range(TILE_WIDTH):
                column[i, lane] = tile[entry, lane]
                scaled[i, lane] = -tile[entry, lane] * scaled[pivot, lane]
    for i in range(k):
        for j in range(i + 1):
            entry = _get_packed_index(i, j)
            if i == pivot or j == pivot:
                other = i + j - pivot
                for lane in range(TILE_WIDTH):
                    tile[entry, lane] = scaled[other, lane]
            else:
                for lane in range(TILE_WIDTH):
                    tile[entry, lane] -= column[i, lane] * scaled[j, lane]


@jit.Kernel
def solve_kernel(
    matrices: Contiguous3D,
    right_sides: Contiguous3D,
    solutions: Contiguous3D,
    inverses: Contiguous3D,
    tile: Contiguous2D,
    column: Contiguous2D,
    scaled: Contiguous2D,
) -> None:
    element_count, k, n = right_sides.shape
    for element in range(element_count):
        for start in range(0, n, TILE_WIDTH):
            width = min(TILE_WIDTH, n - start)
            for i in range(k):
                for j in range(i + 1):
                    entry, identity = _get_packed_index(i, j), 1.0 if i == j else 0.0
                    source = matrices[element, entry, start:]
                    for lane in range(width):
                        tile[entry, lane] = source[lane] + identity
            for pivot in range(k):
                _sweep_tile(tile, column, scaled, pivot)
            for entry in range(tile.shape[0]):
                inverse = inverses[element, entry, start:]
                for lane in range(width):
                    inverse[lane] = -tile[entry, lane]
            for i in range(k):
                solution = solutions[element, i, start:]
                for lane in range(width):
                    solution[lane] = 0.0
                for j in range(k):
                    entry, right_side = _get_packed_index(i, j), right_sides[element, j, start:]
                    for lane in range(width):
                        solution[lane] -= tile[entry, lane] * right_side[lane]
