"""The array library's own symmetric eigensolver."""

from collections.abc import Callable
from typing import Any

from xpca._backends.contract import EigenResult
from xpca._lib.array import Array, get_namespace, is_known_true, symmetrize_from_lower


def eigh(a: Array, solve: Callable[[Array], Any] | None = None) -> EigenResult:
    xp = get_namespace(a)
    is_finite = None
    if not is_known_true(xp.isfinite(a)):
        # Libraries differ in which triangle they read, and one NaN can fail a whole batch.
        a = symmetrize_from_lower(a)
        is_finite = xp.all(xp.isfinite(a), axis=(-2, -1))
        a = xp.where(is_finite[..., None, None], a, 0.0)
    values, vectors = (solve or xp.linalg.eigh)(a)
    converged = ~xp.isnan(values[..., 0])  # JAX and CuPy report failure only through NaN.
    return EigenResult(values, vectors, converged if is_finite is None else is_finite & converged)
