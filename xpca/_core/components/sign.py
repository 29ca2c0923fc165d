"""The sign convention of eigenvectors. A solver's signs are arbitrary, yet they decide ranks."""

from typing import Any, Literal, get_args

import numpy as np

from xpca._core.batches import take_batch_elements
from xpca._lib.array import (
    Array,
    DType,
    asarray_like,
    get_namespace,
    is_known_true,
    is_numpy,
    safe_divide,
    to_host,
)
from xpca._lib.tracing import detach
from xpca._lib.validation import validate_choice

type Sign = Literal["sum", "max"]
SIGNS = get_args(Sign.__value__)
CONTINUOUS: Any = "continuous"  # marks vectors that `orient_continuously` has already oriented

# The smallest tie tolerance. It is the square root of float64's eps, for which it always applies.
MIN_TIE_TOLERANCE = 2.0**-26
DEFAULT_CONDITION_NUMBER = 32  # of an eigenvector whose eigenvalue gap is unknown


def validate_sign(sign: Sign) -> None:
    validate_choice("sign", sign, SIGNS)


def orient_components(
    vectors: Array,
    sign: Sign,
    dtype: DType,
    eigenvalues: Array | None = None,
) -> Array:
    """Negate each vector whose sum, or largest entry, is negative.

    A criterion within the rounding error of data in `dtype` is a tie; see `_break_ties`.

    Parameters
    ----------
    vectors : array of shape (..., k, m)
        Unit vectors.
    sign : {"sum", "max"}
        What is made positive.
    dtype : dtype
        The working dtype of the data.
    eigenvalues : array of shape (..., r), optional
        At least k descending eigenvalues. Their gaps determine the error of each vector.
    """
    if sign == CONTINUOUS:
        return vectors
    xp, values = get_namespace(vectors), detach(vectors)
    if sign == "sum":
        criterion = xp.sum(values, axis=-1)
    else:
        largest, smallest = xp.max(values, axis=-1), xp.min(values, axis=-1)
        criterion = largest + smallest
    eps = float(xp.finfo(dtype).eps)
    is_decided = xp.abs(criterion) > eps**0.5
    if is_known_true(is_decided):
        return vectors * xp.sign(criterion)[..., None]
    if sign == "max":  # Relative to the largest magnitude, which is at most 1, fewer are tied.
        criterion = criterion / xp.maximum(largest, -smallest)
    if is_numpy(vectors) and vectors.ndim > 2:  # ties are rare, so only those elements are read
        has_tie = ~np.all(is_decided, axis=-1)
        criterion[has_tie] = _break_ties(
            values[has_tie],
            criterion[has_tie],
            eps,
            None if eigenvalues is None else eigenvalues[has_tie],
        )
    else:
        criterion = _break_ties(values, criterion, eps, eigenvalues)
    return vectors * detach(criterion / xp.abs(criterion))[..., None]


def orient_continuously(vectors: Array, valid: Array, dtype: DType) -> Array:
    """Orient `vectors` (count, k, m) so that each agrees with the previous valid element's.

    The first valid element follows ``sign="sum"``.
    """
    xp, valid_indices = get_namespace(vectors), np.flatnonzero(to_host(valid))
    if not len(valid_indices):
        return vectors
    previous_indices = np.zeros(vectors.shape[0], np.intp)
    previous_indices[valid_indices[1:]] = valid_indices[:-1]
    cosines = to_host(xp.vecdot(vectors, take_batch_elements(vectors, previous_indices))).copy()
    first = vectors[int(valid_indices[0]), ...]
    cosines[valid_indices[0]] = to_host(xp.vecdot(first, orient_components(first, "sum", dtype)))
    signs = np.cumprod(np.where(cosines < 0, -1.0, 1.0), axis=0)  # NaN keeps the running sign
    return vectors * asarray_like(signs, vectors)[..., None]


def _break_ties(vectors: Array, criterion: Array, eps: float, eigenvalues: Array | None) -> Array:
    """Replace each tied `criterion` (..., k) by the sum of the signed squares of the entries.

    That does not depend on column order. If it is tied too, as for (1, -1), whose negation is a
    permutation of itself, the first nonzero entry decides.
    """
    xp = get_namespace(vectors)
    magnitudes, tolerance = xp.abs(vectors), _estimate_tie_tolerance(vectors, eps, eigenvalues)
    signed_squares = xp.sum(vectors * magnitudes, axis=-1)
    first_index = xp.argmax(xp.astype(magnitudes > eps**0.5, xp.int8), axis=-1, keepdims=True)
    first_entry = xp.take_along_axis(vectors, first_index, axis=-1)[..., 0]
    fallback = xp.where(xp.abs(signed_squares) > tolerance, signed_squares, first_entry)
    return xp.where(xp.abs(criterion) > tolerance, criterion, fallback)


def _estimate_tie_tolerance(vectors: Array, eps: float, eigenvalues: Array | None) -> Array | float:
    """Bound the rounding error (..., k) in the sum of each eigenvector.

    The error of an eigenvector is about ``eps * λ1 / gap``. A fixed tolerance for float32 would
    either miss true ties or declare ties that float64 resolves, with a different sign.
    """
    xp, (k, m), max_tolerance = get_namespace(vectors), vectors.shape[-2:], eps**0.5
    if max_tolerance <= MIN_TIE_TOLERANCE:
        return MIN_TIE_TOLERANCE
    error = 4 * eps * m**0.5
    if eigenvalues is None:
        return float(min(error * DEFAULT_CONDITION_NUMBER, max_tolerance))
    values = detach(eigenvalues)
    largest = values[..., :1]
    padded = xp.concat([2 * largest, values, xp.zeros_like(largest)], axis=-1)
    differences = padded[..., : k + 1] - padded[..., 1 : k + 2]
    gaps = xp.minimum(differences[..., :-1], differences[..., 1:])
    is_separated = error * largest < max_tolerance * gaps
    return xp.where(is_separated, safe_divide(error * largest, gaps), max_tolerance)
