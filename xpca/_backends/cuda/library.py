"""cuSOLVER's symmetric eigensolver, called in chunks, with a residual check of each result."""

import cupy

from xpca._backends.contract import EigenResult
from xpca._backends.portable import library
from xpca._lib.array import Array, floor_power_of_two, symmetrize_from_lower
from xpca._lib.chunking import split_range

# The batched solver keeps its workspace size in an int, which overflows near 2e6 small matrices.
MAX_CHUNK_SIZE = 2**24  # elements
MAX_CHUNK_MATRICES = 2**15


def eigh(a: Array) -> EigenResult:
    if a.ndim == 2:
        return _solve_and_verify(a)
    batch_shape, m = a.shape[:-2], a.shape[-1]
    matrices = a.reshape(-1, m, m)
    batch_size = matrices.shape[0]
    values, vectors = cupy.empty((batch_size, m), a.dtype), cupy.empty(matrices.shape, a.dtype)
    converged = cupy.empty(batch_size, bool)
    chunk_length = max(1, min(MAX_CHUNK_SIZE // (m * m), MAX_CHUNK_MATRICES))
    for chunk in split_range(batch_size, size=chunk_length):
        result = _solve_and_verify(matrices[chunk])
        values[chunk] = result.values
        vectors[chunk] = result.vectors
        converged[chunk] = result.converged
    return EigenResult(
        values=values.reshape(*batch_shape, m),
        vectors=vectors.reshape(a.shape),
        converged=converged.reshape(batch_shape),
    )


def _solve_and_verify(a: Array) -> EigenResult:
    """Solve, and test ``A V w == V diag(values) w`` for one fixed vector w.

    CuPy ignores cuSOLVER's convergence status unless it is told to synchronize, and even then it
    does not report which matrix failed.
    """
    a, m = symmetrize_from_lower(a), a.shape[-1]
    # The batched solver squares the entries, and is not documented to scale them first.
    unit = floor_power_of_two(cupy.abs(a).max(axis=(-2, -1)), a.dtype)[..., None]
    a = a / unit[..., None]
    result = library.eigh(a)
    values, vectors = result.values, result.vectors
    w = cupy.cos(cupy.arange(m, dtype=a.dtype)) / m**0.5
    left = (a * (vectors * w).sum(axis=-1)[..., None, :]).sum(axis=-1)
    right = (vectors * (values * w)[..., None, :]).sum(axis=-1)
    tolerance = 100 * m**0.5 * float(cupy.finfo(a.dtype).eps) * cupy.abs(values).max(axis=-1)
    is_accurate = cupy.abs(left - right).max(axis=-1) <= tolerance
    return EigenResult(values * unit, vectors, converged=result.converged & is_accurate)
