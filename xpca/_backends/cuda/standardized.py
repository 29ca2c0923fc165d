"""Standardized blocks of a matrix on the GPU, and their products through cuBLAS."""

import math
from collections.abc import Iterator

import cupy
import numpy as np

from xpca._backends.contract import Standardizer
from xpca._backends.cuda.layout import ANY_PRECISION, as_strided, split_rows
from xpca._backends.cuda.runs import KernelParameters, choose_run_length, standardize_runs
from xpca._lib.array import Array, cast


def standardize(x: Array, standardizer: Standardizer, sqrt_weights: Array | None) -> Array:
    return next(_iter_standardized(x, standardizer, sqrt_weights, [slice(None)]))


def left_multiply(
    x: Array, standardizer: Standardizer, sqrt_weights: Array | None, left: Array
) -> Array:
    z = standardize(x, standardizer, sqrt_weights)
    return cast(cast(left, z.dtype) @ z, np.float64)


def apply_covariance(
    x: Array, standardizer: Standardizer, sqrt_weights: Array | None, vectors: Array
) -> Array:
    vectors = cast(vectors, standardizer.gain.dtype)
    row_slices = split_rows(x, vectors.dtype, min_rows=2 * vectors.shape[0])
    total = cupy.zeros(vectors.shape, np.float64)
    for z in _iter_standardized(x, standardizer, sqrt_weights, row_slices):
        total += (vectors @ z.mT) @ z
    return total


def _iter_standardized(
    x: Array, standardizer: Standardizer, sqrt_weights: Array | None, row_slices: list[slice]
) -> Iterator[Array]:
    """Yield the standardized rows of each slice, in one buffer that the next slice overwrites."""
    batch_shape, dtype = x.shape[:-2], standardizer.gain.dtype
    parameters = KernelParameters.build(standardizer, batch_shape)._replace(omit_nan=True)
    if sqrt_weights is not None:
        weights = cupy.broadcast_to(sqrt_weights * sqrt_weights, x.shape[:-1])
        parameters = parameters._replace(weights=weights.reshape(math.prod(batch_shape), -1))
    buffer = cupy.empty(x[..., row_slices[0], :].size, dtype)
    for rows in row_slices:
        block = x[..., rows, :]
        if dtype == np.float64:  # the svd method standardizes every input in float64
            block = cast(block, dtype)
        matrices = as_strided(block, ANY_PRECISION)
        z = buffer[: block.size].reshape(block.shape)
        run_length = choose_run_length(matrices)
        standardize_runs(matrices, parameters.select(slice(None), rows), run_length, out=z)
        yield z
