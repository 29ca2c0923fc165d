"""One small regularized linear system for each row, with symmetric matrices in packed storage.

A packed array (..., k (k + 1) / 2, n) holds the lower triangle of each matrix, row by row. The
axis of the n systems comes last.
"""

import functools
from typing import NamedTuple

import numpy as np

from xpca._lib.array import Array, get_device, get_namespace


class TriangleIndices(NamedTuple):
    rows: np.ndarray  # of each packed entry
    columns: np.ndarray
    packed: np.ndarray  # (k, k), the packed index of each matrix entry


@functools.lru_cache(16)
def get_triangle_indices(k: int) -> TriangleIndices:
    rows, columns = np.tril_indices(k)
    packed = np.empty((k, k), np.intp)
    packed[rows, columns] = packed[columns, rows] = np.arange(len(rows))
    return TriangleIndices(rows, columns, packed)


def take_rows(array: Array, indices: np.ndarray) -> Array:
    """Copy the entries at `indices`, given on the host, along the second-to-last axis."""
    xp = get_namespace(array)
    return xp.take(array, xp.asarray(indices, device=get_device(array)), axis=-2)


def unpack_matrices(packed: Array, k: int) -> Array:
    """Return the full matrices (..., n, k, k)."""
    entries = take_rows(packed, get_triangle_indices(k).packed.ravel()).mT
    return get_namespace(packed).reshape(entries, (*entries.shape[:-1], k, k))


def pack_matrices(matrices: Array) -> Array:
    """Return symmetric `matrices` (..., n, k, k) in packed storage."""
    k = matrices.shape[-1]
    entries = get_namespace(matrices).reshape(matrices, (*matrices.shape[:-2], k * k)).mT
    indices = get_triangle_indices(k)
    return take_rows(entries, indices.rows * k + indices.columns)


def solve_row_systems(matrices: Array, right_sides: Array) -> tuple[Array, Array]:
    """Return the solutions (..., k, n) and the packed inverses of ``matrices + I``.

    `matrices` are packed and positive semidefinite, and `right_sides` is (..., k, n).
    """
    xp, k = get_namespace(matrices), right_sides.shape[-2]
    identity = xp.eye(k, dtype=matrices.dtype, device=get_device(matrices))
    inverses = xp.linalg.inv(unpack_matrices(matrices, k) + identity)
    solutions = (inverses @ right_sides.mT[..., None])[..., 0].mT
    return solutions, pack_matrices(inverses)
