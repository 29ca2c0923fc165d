"""Make a correlation or covariance matrix positive semidefinite."""

from xpca._backends.frameworks.derivatives import as_eigenpairs_of
from xpca._lib.array import Array, get_diagonal, get_namespace, outer_product, safe_sqrt
from xpca._lib.tracing import detach


def clip_to_psd(matrix: Array, eps: float) -> tuple[Array, Array]:
    """Set the negative eigenvalues of `matrix` (..., m, m) to zero, and restore its diagonal.

    Also returns the smallest eigenvalue (...) of the correlation matrix. That is 0, and the matrix
    is unchanged, if rounding the entries to `eps` explains the negative eigenvalues.
    """
    xp, m = get_namespace(matrix), matrix.shape[-1]
    deviations = safe_sqrt(get_diagonal(matrix))
    correlations = matrix * outer_product(_invert_positive(deviations))
    values, vectors = xp.linalg.eigh(detach(correlations))
    values, vectors = as_eigenpairs_of(correlations, values, vectors)
    min_eigenvalue = xp.where(values[..., 0] < -8 * m * eps, values[..., 0], 0.0)
    factor = vectors * safe_sqrt(xp.where(values > 0, values, 0.0))[..., None, :]
    row_norms = safe_sqrt(xp.sum(factor * factor, axis=-1))
    factor = factor * (deviations * _invert_positive(row_norms))[..., None]
    is_indefinite = (min_eigenvalue < 0)[..., None, None]
    return xp.where(is_indefinite, factor @ factor.mT, matrix), min_eigenvalue


def _invert_positive(values: Array) -> Array:
    """Return ``1 / values``, or 0 where they are not positive."""
    xp = get_namespace(values)
    return 1 / xp.where(values > 0, values, xp.inf)
