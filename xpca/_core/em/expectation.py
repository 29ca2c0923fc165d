"""The expectation step: sums over the rows, with missing values replaced by their distribution."""

from collections.abc import Callable
from typing import Any, NamedTuple

from xpca._backends.contract import ShiftScale
from xpca._backends.dispatch import Backend
from xpca._backends.portable.row_systems import get_triangle_indices, take_rows
from xpca._backends.transfer import convert_array, convert_record
from xpca._core.dense import DenseMatrix
from xpca._core.em.posterior import FactorModel, compute_posterior
from xpca._lib.array import Array, cast, get_namespace, safe_divide


class Normalizer(NamedTuple):
    """Maps rows to working coordinates, in which observed values have mean 0 and variance 1."""

    shift_scale: ShiftScale  # in the widest float
    gain: Array  # (..., m), 0 for constant and empty columns


class ObservedBlock(NamedTuple):
    values: Array  # (..., n, m), in the working coordinates, with 0 for missing values
    observed: Array  # (..., n, m), 1.0 for observed values and 0.0 for missing ones
    weights: Array | None  # (..., 1, n)
    squares: Array  # (..., m), the weighted sum of squares of each column
    backend: Backend

    def apply_weights(self, array: Array) -> Array:
        """Multiply `array` (..., n) by the row weights along its last axis."""
        return array if self.weights is None else array * self.weights


class RegressionSums(NamedTuple):
    """The normal equations that regress each column on ``u = (scores, 1)``, of length k + 1."""

    normal: (
        Array  # (..., entries, m), the packed expected sum of u uᵀ over a column's observed rows
    )
    right_side: Array  # (..., k + 1, m), the expected sum of u times the column
    squares: Array  # (..., m), the sum of squares of the observed values
    total: Array  # (..., entries, 1), the packed expected sum of u uᵀ over all rows
    score_variance: Array  # (..., 1), the sum of the posterior variances of all scores


class ProductSums(NamedTuple):
    products: Array  # (..., b, m)


# (function, parameters) -> the fieldwise sum of ``function(parameters, block)`` over all rows.
type PassRunner = Callable[[Callable[[Any, ObservedBlock], Any], Any], Any]


def add_sums[Sums: (RegressionSums, ProductSums)](left: Sums, right: Sums) -> Sums:
    """Add two records field by field. Chunks can be on different devices."""
    totals = {
        name: array + convert_array(getattr(right, name), array)
        for name, array in left._asdict().items()
    }
    return left._replace(**totals)


def read_block(matrix: DenseMatrix, rows: slice, normalizer: Normalizer) -> ObservedBlock:
    block = matrix.get_block(rows)
    xp, normalizer = get_namespace(block), convert_record(normalizer, block)
    values = normalizer.shift_scale.apply(block)
    values *= normalizer.gain[..., None, :]
    is_observed = xp.isfinite(values)
    weights = convert_record(matrix.weights.select_rows(rows), block).values
    if weights is not None:
        weights = weights[..., None, :]
        is_observed = is_observed & (weights.mT > 0)  # a row without weight may hold any value
    values = xp.where(is_observed, values, 0.0)
    squares = values * values
    squares = xp.sum(squares, axis=-2) if weights is None else (weights @ squares)[..., 0, :]
    return ObservedBlock(values, cast(is_observed, values.dtype), weights, squares, matrix.backend)


def compute_zero_filled_products(vectors: Array | None, block: ObservedBlock) -> ProductSums:
    """Return ``vectors @ values.T @ values`` with row weights. None stands for the identity."""
    scores = block.values.mT if vectors is None else vectors @ block.values.mT
    return ProductSums(block.apply_weights(scores) @ block.values)


def compute_regression_sums(model: FactorModel, block: ObservedBlock) -> RegressionSums:
    xp, k = get_namespace(block.values), model.loadings.shape[-1]
    posterior = compute_posterior(block.values, block.observed, model, block.backend)
    scores, triangle = posterior.mean, get_triangle_indices(k)
    second_moments = take_rows(scores, triangle.rows)
    second_moments *= take_rows(scores, triangle.columns)
    second_moments += posterior.covariance
    # The last packed row of u uᵀ is u itself.
    products = xp.concat([second_moments, scores, xp.ones_like(scores[..., :1, :])], axis=-2)
    products = block.apply_weights(products)
    variances = block.apply_weights(
        take_rows(posterior.covariance, triangle.packed.diagonal().copy())
    )
    return RegressionSums(
        normal=products @ block.observed,
        right_side=products[..., -k - 1 :, :] @ block.values,
        squares=block.squares,
        total=xp.sum(products, axis=-1, keepdims=True),
        score_variance=xp.sum(variances, axis=(-2, -1))[..., None],
    )


def compute_expected_scatter(model: FactorModel, block: ObservedBlock) -> ProductSums:
    """Return the expected cross-products about `model.mean`, without the missing values' noise."""
    xp, loadings = get_namespace(block.values), model.loadings
    posterior = compute_posterior(block.values, block.observed, model, block.backend)
    missing = 1 - block.observed
    completed = posterior.mean.mT @ loadings.mT
    completed += model.mean[..., None, :]
    completed *= missing
    completed += block.values
    completed -= model.mean[..., None, :]
    products = block.apply_weights(completed.mT) @ completed

    # Imputed values vary less than the true ones, by their posterior covariance. That correction
    # takes k products, for which float32 is more precise than the convergence tolerance.
    covariance, max_weight = posterior.covariance, 1.0
    if block.weights is not None:
        max_weight = xp.max(block.weights, axis=-1, keepdims=True)
        covariance = covariance * safe_divide(block.weights, max_weight)
    covariance, missing = cast(covariance, xp.float32), cast(missing, xp.float32)
    float32_loadings, correction = cast(loadings, xp.float32), 0.0
    for index, entries in enumerate(get_triangle_indices(loadings.shape[-1]).packed):
        terms = take_rows(covariance, entries).mT @ float32_loadings.mT
        terms *= missing
        correction += cast(terms.mT @ missing, loadings.dtype) * loadings[..., None, :, index]
    products = products + correction * max_weight
    return ProductSums((products + products.mT) / 2)
