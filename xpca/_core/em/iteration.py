"""Fit a `FactorModel` to the observed values by alternating regularized least squares.

Each pass solves for the scores of every row, and then for the loadings of every column. This is
the EM algorithm for probabilistic PCA, accelerated by parameter expansion and by squared
extrapolation (SQUAREM). All quantities are in the working coordinates of a `Normalizer`.
"""

from collections.abc import Callable
from typing import NamedTuple

from xpca._backends.portable.row_systems import unpack_matrices
from xpca._core.em.expectation import PassRunner, RegressionSums, compute_regression_sums
from xpca._core.em.posterior import FactorModel
from xpca._lib.array import Array, all_true, cast, get_device, get_namespace, safe_divide, to_host

MAX_PASSES = 1000
# By float width: the estimated RMS error of a column's parameters, in its standard deviations.
TOLERANCE = {64: 3e-5, 32: 1e-3}
NOISE_FLOOR_ULPS = 64  # the smallest noise variance, in eps times the total variance
MIN_RATE, MAX_RATE = 0.1, 0.9  # bounds on the convergence rate that is estimated from two steps
STEP_GROWTH = 4.0  # the factor by which the limit on the extrapolation step grows or shrinks


class EMProblem(NamedTuple):
    varies: Array  # (..., m), the columns that the model describes
    observed_fractions: Array  # (..., m), of the total weight
    total_weight: Array  # (..., 1)
    # (..., m), from working coordinates to scaled variables, whose noise variances are equal.
    scales: Array
    is_zscore: bool  # whether `scales` is estimated along with the model
    is_centered: bool  # False fixes the mean at zero


class Estimate(NamedTuple):
    model: FactorModel
    variances: Array  # (..., m), the expected mean square of each column about the mean
    missing_noise: Array  # (..., m), the part of that due to the noise of the missing values


class IterationResult(NamedTuple):
    estimate: Estimate
    error: float  # an estimate, in the units of TOLERANCE; the largest over a batch
    converged: bool


def run_em(run_pass: PassRunner, model: FactorModel, problem: EMProblem) -> IterationResult:
    """Iterate from `model` until it converges, or for about `MAX_PASSES` passes."""
    xp = get_namespace(model.mean)
    tolerance = TOLERANCE[xp.finfo(model.mean.dtype).bits]
    column_count = xp.sum(cast(problem.varies, model.mean.dtype), axis=-1)

    def update(parameters: Array) -> tuple[Estimate, Array]:
        current = _unpack_model(parameters)
        estimate = _maximize(run_pass(compute_regression_sums, current), current, problem)
        return estimate, _pack_model(estimate.model, problem)

    def compute_norm(difference: Array) -> Array:
        return xp.sqrt(safe_divide(xp.sum(difference * difference, axis=(-2, -1)), column_count))

    return _find_fixed_point(update, compute_norm, _pack_model(model, problem), tolerance)


def _find_fixed_point(
    update: Callable[[Array], tuple[Estimate, Array]],
    compute_norm: Callable[[Array], Array],
    parameters: Array,
    tolerance: float,
) -> IterationResult:
    """Run SQUAREM. Each cycle takes two steps of `update` and extrapolates along them."""
    xp = get_namespace(parameters)
    max_step = xp.ones_like(parameters[..., 0, 0])
    estimate, first = update(parameters)
    pass_count, rate = 1, MAX_RATE
    while True:
        slope = first - parameters
        first_change = compute_norm(slope)
        error = _estimate_error(first_change, rate)
        if error > tolerance:
            estimate, second = update(first)
            second_change = compute_norm(second - first)
            rate = xp.clip(safe_divide(second_change, first_change), MIN_RATE, MAX_RATE)
            error = _estimate_error(second_change, rate)
        if not error > tolerance or pass_count >= MAX_PASSES:
            return IterationResult(estimate, error, error <= tolerance)

        curvature = second - first - slope
        step = safe_divide(first_change, compute_norm(curvature))
        step = xp.minimum(xp.where(step > 1, step, 1.0), max_step)
        length = step[..., None, None]
        extrapolated = parameters + 2 * length * slope + length * length * curvature
        estimate, updated = update(extrapolated)
        pass_count += 2
        is_accepted = (step == 1) | (compute_norm(updated - extrapolated) <= step * first_change)
        if all_true(is_accepted):
            parameters, first = extrapolated, updated
        else:  # after an overshoot, continue from the last plain step
            parameters = xp.where(is_accepted[..., None, None], updated, second)
            estimate, first = update(parameters)
            pass_count += 1
        grown_step = xp.where(step == max_step, max_step * STEP_GROWTH, max_step)
        reduced_step = xp.where(step > STEP_GROWTH, step / STEP_GROWTH, 1.0)
        max_step = xp.where(is_accepted, grown_step, reduced_step)


def _estimate_error(change: Array, rate: Array | float) -> float:
    """Return the largest sum of all remaining steps, at a linear convergence `rate`."""
    return float(to_host(get_namespace(change).max(change * rate / (1 - rate))))


def _pack_model(model: FactorModel, problem: EMProblem) -> Array:
    """Return the parameters (..., m, k + 2): the loadings, the mean and the noise."""
    xp = get_namespace(model.mean)
    # The noise variance of a small column can far exceed its own variance. asinh keeps such a
    # column from dominating the convergence test.
    noise = xp.asinh(xp.sqrt(model.noise_variance))
    parameters = xp.concat([model.loadings, model.mean[..., None], noise[..., None]], axis=-1)
    return xp.where(problem.varies[..., None], parameters, 0.0)


def _unpack_model(parameters: Array) -> FactorModel:
    xp, loadings = get_namespace(parameters), parameters[..., :-2]
    floor = float(xp.finfo(parameters.dtype).eps) * xp.sum(loadings * loadings, axis=-1)
    noise = xp.maximum(xp.sinh(parameters[..., -1]) ** 2, floor)  # extrapolation can reach zero
    return FactorModel(loadings, parameters[..., -2], xp.where(noise > 0, noise, 1.0))


def _maximize(sums: RegressionSums, model: FactorModel, problem: EMProblem) -> Estimate:
    """The maximization step: regress each column on the scores, then standardize the scores."""
    xp, varies, k = get_namespace(model.mean), problem.varies, model.loadings.shape[-1]
    order = k + 1 if problem.is_centered else k
    normal = unpack_matrices(sums.normal, k + 1)[..., :order, :order]
    right_side = sums.right_side[..., :order, :].mT[..., None]
    # The noise of a column's missing values is limited to its observed variance, which is 1.
    column_noise = xp.where(model.noise_variance < 1, model.noise_variance, 1.0)
    missing_noise = xp.where(varies, column_noise * (1 - problem.observed_fractions), 0.0)

    # A weak prior on the loadings keeps a column with few observed values from overfitting.
    identity = xp.eye(order, dtype=normal.dtype, device=get_device(normal))
    regularized = normal + missing_noise[..., None, None] * (k * identity[:, :k] @ identity[:k, :])
    coefficients = xp.linalg.solve(
        xp.where(varies[..., None, None], regularized, identity), right_side
    )
    residuals = xp.sum(coefficients * (normal @ coefficients - 2 * right_side), axis=(-2, -1))
    residuals = safe_divide(sums.squares + residuals, problem.total_weight)
    residuals = xp.where(varies & (residuals > 0), residuals, 0.0)

    # Parameter expansion. Without it, the scale of the loadings converges slowly at low noise.
    moments = unpack_matrices(safe_divide(sums.total, sums.total[..., -1:, :]), k + 1)[..., 0, :, :]
    loadings, mean, score_covariance = coefficients[..., :k, 0], model.mean, moments[..., :k, :k]
    if problem.is_centered:
        score_mean = moments[..., :k, k:]
        mean = coefficients[..., k, 0] + (loadings @ score_mean)[..., 0]
        score_covariance = score_covariance - score_mean * score_mean.mT
    values, vectors = xp.linalg.eigh(score_covariance)
    loadings = loadings @ (vectors * xp.sqrt(xp.abs(values))[..., None, :])
    # Loadings are defined only up to a rotation, which must not count as a change (Procrustes).
    left, _, right = xp.linalg.svd(loadings.mT @ model.loadings)
    loadings = loadings @ (left @ right)

    variances = xp.sum(loadings * loadings, axis=-1) + residuals + missing_noise
    noise_variance = _update_noise(sums, model, problem, residuals, variances)
    return Estimate(FactorModel(loadings, mean, noise_variance), variances, missing_noise)


def _update_noise(
    sums: RegressionSums, model: FactorModel, problem: EMProblem, residuals: Array, variances: Array
) -> Array:
    """Return the noise variances (..., m), which are equal among the scaled variables."""
    xp, varies, k = get_namespace(variances), problem.varies, model.loadings.shape[-1]
    squared_scales = problem.scales * problem.scales
    if problem.is_zscore:
        squared_scales = safe_divide(cast(varies, variances.dtype), variances)
    values_per_row = xp.sum(problem.observed_fractions, axis=-1, keepdims=True)

    def pool_columns(values: Array) -> Array:
        return safe_divide(xp.sum(values * squared_scales, axis=-1, keepdims=True), values_per_row)

    # The expected residuals contain the previous noise variance, times the fraction of degrees of
    # freedom that the scores use. Removing it keeps the fixed point and reaches it sooner.
    plain = pool_columns(residuals)
    previous = pool_columns(model.noise_variance * problem.observed_fractions)
    degrees = k - safe_divide(sums.score_variance, problem.total_weight)
    fraction = xp.clip(safe_divide(degrees, values_per_row), 0.0, 0.5)
    noise = xp.maximum((plain - fraction * previous) / (1 - fraction), 0.01 * plain)
    total_variance = xp.sum(variances * squared_scales, axis=-1, keepdims=True)
    noise = xp.maximum(noise, NOISE_FLOOR_ULPS * float(xp.finfo(noise.dtype).eps) * total_variance)
    return xp.where(varies, safe_divide(noise, squared_scales), 1.0)
