"""Conversions between column statistics and the working coordinates of the iteration."""

from typing import NamedTuple

from xpca._core.checks import Checks
from xpca._core.em.expectation import Normalizer, PassRunner, compute_expected_scatter
from xpca._core.em.iteration import EMProblem, Estimate
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._core.scaling import Scaling, compute_scaled_variances, compute_shift_scale
from xpca._core.spectrum import Spectrum, estimate_variance_error
from xpca._lib.array import (
    Array,
    cast,
    get_device,
    get_diagonal,
    get_namespace,
    outer_product,
    safe_divide,
)


class WorkingCoordinates(NamedTuple):
    normalizer: Normalizer
    problem: EMProblem
    statistics: ColumnStatistics  # with the shift of `normalizer`
    deviations: Array  # (..., m), of the observed values in `statistics.unit`; NaN if invalid


def make_working_coordinates(
    scaling: Scaling, column_weight: Array, checks: Checks, *, is_zscore: bool, is_centered: bool
) -> WorkingCoordinates:
    """Standardize the observed values. Invalid batch elements get no variables."""
    statistics, xp = scaling.statistics, get_namespace(column_weight)
    shift_scale, offset = compute_shift_scale(statistics, column_weight.dtype)
    deviations = checks.fill_invalid(xp.sqrt(safe_divide(statistics.squares, column_weight)))
    varies, total_weight = (
        (scaling.gain != 0) & (deviations > 0),
        (xp.zeros_like(deviations) + statistics.n)[..., :1],
    )
    scales = cast(varies, deviations.dtype) if is_zscore else xp.abs(scaling.gain) * deviations
    scales = xp.where(varies, scales, 0.0)
    problem = EMProblem(
        varies=varies,
        observed_fractions=xp.where(varies, safe_divide(column_weight, total_weight), 0.0),
        total_weight=total_weight,
        scales=safe_divide(scales, xp.max(scales, axis=-1, keepdims=True)),
        is_zscore=is_zscore,
        is_centered=is_centered,
    )
    return WorkingCoordinates(
        normalizer=Normalizer(shift_scale, xp.where(varies, 1 / deviations, 0.0)),
        problem=problem,
        statistics=statistics._replace(shift=shift_scale.shift, offset=offset),
        deviations=deviations,
    )


def compute_expected_statistics(
    estimate: Estimate, coordinates: WorkingCoordinates
) -> ColumnStatistics:
    """Return the expected means and sums of squares of the complete data."""
    statistics, deviations = coordinates.statistics, coordinates.deviations
    return statistics._replace(
        offset=estimate.model.mean * deviations,
        squares=estimate.variances * statistics.n * deviations * deviations,
    )


def compute_expected_moments(
    run_pass: PassRunner, estimate: Estimate, coordinates: WorkingCoordinates
) -> tuple[ColumnStatistics, Array]:
    """Return the expected statistics and scatter matrix of the complete data. Takes one pass."""
    xp, deviations = get_namespace(coordinates.deviations), coordinates.deviations
    statistics = compute_expected_statistics(estimate, coordinates)
    identity = xp.eye(deviations.shape[-1], dtype=deviations.dtype, device=get_device(deviations))
    scatter = run_pass(compute_expected_scatter, estimate.model).products
    scatter = scatter + identity * (estimate.missing_noise * statistics.n)[..., None]
    scatter = scatter * outer_product(deviations)
    return statistics._replace(squares=get_diagonal(scatter)), scatter


def compute_low_rank_spectrum(
    estimate: Estimate, coordinates: WorkingCoordinates, scaling: Scaling, checks: Checks
) -> Spectrum:
    """Return the k leading eigenpairs of the model's covariance matrix, without forming it."""
    xp, statistics, varies = (
        get_namespace(scaling.gain),
        scaling.statistics,
        coordinates.problem.varies,
    )
    variances, total = compute_scaled_variances(scaling, checks)
    factor = coordinates.deviations * scaling.gain * xp.sqrt(statistics.n / (statistics.n - 1))
    factor = checks.fill_invalid(xp.where(varies, factor, 0.0), 0.0)
    loadings = estimate.model.loadings * factor[..., None]
    _, singular_values, vectors = xp.linalg.svd(loadings.mT, full_matrices=False)
    signal = singular_values * singular_values
    noise = safe_divide(total - xp.sum(signal, axis=-1), xp.sum(cast(varies, total.dtype), axis=-1))
    values = checks.fill_invalid(signal + xp.abs(noise)[..., None])
    return Spectrum(
        values=values,
        vectors=checks.fill_invalid(vectors),
        variances=variances,
        total=total,
        rounding=estimate_variance_error(variances, statistics.dtype),
        solver_error=values[..., 0] * (8 * float(xp.finfo(total.dtype).eps)),
    )
