"""Eigenvalues of independent normal columns, simulated without generating rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from xpca._analysis.common.rows import map_batches
from xpca._analysis.common.weights import get_pair_weights
from xpca._backends import dispatch
from xpca._backends.transfer import convert_array
from xpca._data.groupby import get_batch_size
from xpca._fit.eigh import eigh
from xpca._lib.array import Array, to_host
from xpca._lib.chunking import split_range
from xpca._model.state import ModelState


def simulate_normal_eigenvalues(
    state: ModelState, simulation_count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield batches of descending eigenvalues, for the sample size and variances of a fit."""
    template, variances = state.spectrum.values, to_host(state.spectrum.variances)
    varies = variances > 0
    degrees_of_freedom = float(state.statistics.n_samples) - 1
    pair_factors = None
    pair_weights = get_pair_weights(state)
    if pair_weights is not None:
        # The correlation of a pair with fewer rows has a larger standard error.
        pair_factors = np.sqrt(degrees_of_freedom / (pair_weights[np.ix_(varies, varies)] - 1))
        np.fill_diagonal(pair_factors, 1)
        pair_factors = convert_array(pair_factors, template)

    factor_size = np.count_nonzero(varies) * template.shape[0]
    batch_size = max(get_batch_size(template) // (4 * factor_size), 1)
    batches = split_range(simulation_count, size=batch_size)
    draw_factors = partial(_draw_wishart_factors, np.sqrt(variances[varies]), degrees_of_freedom)

    def simulate_batch(task: tuple[slice, np.random.Generator]) -> np.ndarray:
        batch, batch_rng = task
        factors = convert_array(draw_factors(batch.stop - batch.start, batch_rng), template)
        if pair_factors is None:
            return _compute_eigenvalues(state, factors.mT @ factors)
        return _compute_eigenvalues(state, factors @ factors.mT * pair_factors)

    return map_batches(simulate_batch, zip(batches, rng.spawn(len(batches)), strict=True), template)


def _draw_wishart_factors(
    deviations: np.ndarray, degrees_of_freedom: float, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw Cholesky factors (count, m, rank) of covariance matrices with these `deviations`.

    The Bartlett decomposition of a Wishart matrix costs the same for any number of rows.
    """
    rank = min(len(deviations), int(np.ceil(degrees_of_freedom - 1e-6)))
    factors = np.tril(rng.standard_normal((count, len(deviations), rank)), -1)
    diagonal = np.arange(rank)
    chi_squares = rng.chisquare(degrees_of_freedom - diagonal, (count, rank))
    factors[:, diagonal, diagonal] = np.sqrt(chi_squares)
    factors *= (deviations / np.sqrt(np.vecdot(factors, factors)))[..., None]
    return factors


def _compute_eigenvalues(state: ModelState, matrices: Array) -> np.ndarray:
    if dispatch.select_fastest_solver(matrices, state.solution.backend) == "library":
        ascending = state.xp.linalg.eigvalsh(matrices)
    else:
        ascending = eigh(matrices).eigenvalues
    return to_host(ascending)[:, ::-1]
