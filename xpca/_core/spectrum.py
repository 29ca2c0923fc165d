"""The result of every method: eigenvalues and eigenvectors, before selection and orientation."""

from typing import NamedTuple

from xpca._lib.array import Array, DType, get_device, get_namespace, is_known_true

# An eigenvalue below this multiple of its error bound has fewer than two correct digits.
NOISE_FLOOR_FACTOR = 10
# By float width: the multiple of its error bound below which an eigenvector is unreliable.
SVD_FALLBACK_FACTOR = {64: 1e5, 32: 30.0}
# An eigenvalue above this fraction of the largest is resolved, even in float32 at the largest m.
SAFE_EIGENVALUE_RATIO = 5e-3


class Plan(NamedTuple):
    """The method, kernels and device that produced a model.

    Attributes
    ----------
    route : str
        The method: "covariance", "gram", "svd" or "iterative".
    accumulate : str or None
        The kernel that read the data, or None if the input was a `Moments`.
    solver : str
        The eigensolver: "jacobi", "ql" or "library".
    eigh : str
        The kernel that implemented the eigensolver.
    device : str
        The device on which the data was read.

    Examples
    --------
    >>> xpca.fit([[1, 2], [2, 1], [3, 5], [4, 4]]).plan.route
    'covariance'
    """

    route: str
    accumulate: str | None
    solver: str
    eigh: str
    device: str


class Spectrum(NamedTuple):
    values: Array  # (..., r), descending and non-negative
    vectors: Array  # (..., r, m), one in each row; some methods compute only the first k
    variances: Array  # (..., m), of the scaled variables
    total: Array  # (...), the sum of the variances
    rounding: Array  # (..., m), a bound on the rounding error of each variance
    solver_error: Array  # (...), a bound on the solver's error in any eigenvalue

    @property
    def rates(self) -> Array:
        """The explained variance ratios (contribution rates), (..., r)."""
        return self.values / self.total[..., None]

    def is_resolved(self, k: int, margin: float = 1.0) -> Array:
        """Return which of the first k eigenvalues exceed `margin` times their error bound.

        The bound depends on the variances of the columns in each component, not on the largest
        eigenvalue, so a small eigenvalue that comes from a small column is resolved.
        """
        xp, error = get_namespace(self.values), self.solver_error[..., None]
        if self.vectors is not None:  # methods that compute them last have no per-column error
            column_errors = self.vectors[..., :k, :] ** 2 * self.rounding[..., None, :]
            error = error + xp.sum(column_errors, axis=-1)
        return self.values[..., :k] > margin * error

    def has_unresolved_components(self, count: int | Array, varies: Array, margin: float) -> Array:
        """Return which batch elements keep an unresolved component, ignoring constant columns."""
        xp, values = get_namespace(self.values), self.values
        k = count if isinstance(count, int) else values.shape[-1]
        index = xp.arange(k, device=get_device(values))
        is_kept = index < xp.count_nonzero(varies, axis=-1, keepdims=True)
        if not isinstance(count, int):
            is_kept = is_kept & (index < count[..., None])
        if is_known_true(~is_kept | (values[..., :k] > SAFE_EIGENVALUE_RATIO * values[..., :1])):
            return xp.zeros(values.shape[:-1], dtype=xp.bool)
        return xp.any(is_kept & ~self.is_resolved(k, margin), axis=-1)


def estimate_variance_error(variances: Array, dtype: DType) -> Array:
    """Bound the error of `variances` (..., m) whose cross-products were computed in `dtype`."""
    eps = float(get_namespace(variances).finfo(dtype).eps)
    return variances * (8 * variances.shape[-1] ** 0.5 * eps)
