"""The starting point of the iteration: the leading eigenpairs of a debiased covariance matrix."""

from typing import NamedTuple

import numpy as np

from xpca._core.em.expectation import PassRunner, compute_zero_filled_products
from xpca._core.em.iteration import EMProblem
from xpca._core.em.posterior import FactorModel
from xpca._lib.array import Array, asarray_like, cast, get_device, get_namespace, safe_divide

EXACT_MAX_COLUMNS = 256  # with more columns, subspace iteration finds the leading eigenvectors
SUBSPACE_PASS_COUNT = 3
OVERSAMPLING = 10


class InitialSpectrum(NamedTuple):
    """Of the scaled variables."""

    values: Array  # (..., b), descending; the last ones can be negative
    vectors: Array  # (..., b, m)
    total: Array  # (..., 1)


def estimate_spectrum(run_pass: PassRunner, problem: EMProblem, k: int) -> InitialSpectrum:
    """Estimate at least k eigenpairs, assuming that values are missing independently.

    Filling with zeros multiplies a covariance by the observed fractions of both its columns, and
    a variance by that of one. Dividing by them removes the bias.
    """
    xp, m = get_namespace(problem.varies), problem.varies.shape[-1]
    fractions, scales = problem.observed_fractions[..., None, :], problem.scales[..., None, :]
    gain = safe_divide(scales, fractions)
    diagonal = scales * scales - gain * gain * fractions
    total_weight = problem.total_weight[..., None]
    if m <= max(EXACT_MAX_COLUMNS, 2 * (k + OVERSAMPLING)):
        basis = xp.eye(m, dtype=gain.dtype, device=get_device(gain))
        products = run_pass(compute_zero_filled_products, None).products
        projected = safe_divide(products, total_weight) * gain * gain.mT + basis * diagonal
    else:
        image = asarray_like(np.random.default_rng(0).standard_normal((k + OVERSAMPLING, m)), gain)
        for _ in range(SUBSPACE_PASS_COUNT):
            columns, _ = xp.linalg.qr(image.mT)
            basis = columns.mT
            products = run_pass(compute_zero_filled_products, basis * gain).products
            image = safe_divide(products, total_weight) * gain + basis * diagonal
        projected = image @ basis.mT
    values, vectors = xp.linalg.eigh(projected)
    return InitialSpectrum(
        values=xp.flip(values, axis=-1),
        vectors=xp.flip(vectors, axis=-1).mT @ basis,
        total=xp.sum(scales * scales, axis=-1),
    )


def make_initial_model(spectrum: InitialSpectrum, problem: EMProblem, k: int) -> FactorModel:
    """Return the rank-k model of `spectrum`, in the working coordinates."""
    xp = get_namespace(spectrum.values)
    eps = xp.finfo(spectrum.total.dtype).eps
    values = xp.abs(spectrum.values[..., :k]) + float(eps) * spectrum.total
    column_count = xp.sum(cast(problem.varies, values.dtype), axis=-1, keepdims=True)
    noise = safe_divide(spectrum.total - xp.sum(values, axis=-1, keepdims=True), column_count - k)
    # Sampling error can make that estimate negative, and zero loadings would be a fixed point.
    noise = xp.maximum(noise, 0.01 * values[..., -1:])
    deviations = xp.sqrt(xp.maximum(values - noise, 0.1 * values))
    loadings = spectrum.vectors[..., :k, :].mT * deviations[..., None, :]
    return FactorModel(
        loadings=safe_divide(loadings, problem.scales[..., None]),
        mean=xp.zeros_like(problem.scales),
        noise_variance=safe_divide(noise, problem.scales * problem.scales),
    )
