"""The standardized matrix z of a block of data, and products with it."""

from xpca._backends.contract import Standardizer
from xpca._lib.array import Array, cast, get_namespace, get_widest_float
from xpca._lib.chunking import iter_row_slices
from xpca._lib.parallel import map_sum


def standardize(x: Array, standardizer: Standardizer, sqrt_weights: Array | None) -> Array:
    z = standardizer.apply(x)
    if sqrt_weights is None:
        return z
    factors = cast(sqrt_weights, z.dtype)[..., None]
    return get_namespace(z).where(factors > 0, z, 0.0) * factors  # inf * 0 would be NaN


def left_multiply(
    x: Array, standardizer: Standardizer, sqrt_weights: Array | None, left: Array
) -> Array:
    z = standardize(x, standardizer, sqrt_weights)
    return cast(cast(left, standardizer.gain.dtype) @ z, get_widest_float(x))


def apply_covariance(
    x: Array, standardizer: Standardizer, sqrt_weights: Array | None, vectors: Array
) -> Array:
    vectors, sum_dtype = cast(vectors, standardizer.gain.dtype), get_widest_float(x)

    def multiply_block(rows: slice) -> Array:
        block_weights = None if sqrt_weights is None else sqrt_weights[..., rows]
        z = standardize(x[..., rows, :], standardizer, block_weights)
        return cast((vectors @ z.mT) @ z, sum_dtype)

    vector_count, m = vectors.shape
    return map_sum(multiply_block, iter_row_slices(x, 2 * vector_count), x, 24 * vector_count * m)
