"""The distribution of the latent scores of each row, given its observed values."""

from typing import NamedTuple

from xpca._backends import dispatch
from xpca._backends.portable.row_systems import get_triangle_indices, pack_matrices, take_rows
from xpca._lib.array import Array, get_namespace

MAX_PRODUCT_TABLE_SIZE = 2**25  # the largest m * k * k for which products of loadings are stored


class FactorModel(NamedTuple):
    """``row = mean + loadings @ scores + noise``, with standard normal scores."""

    loadings: Array  # (..., m, k)
    mean: Array  # (..., m)
    noise_variance: Array  # (..., m), positive


class Posterior(NamedTuple):
    mean: Array  # (..., k, n)
    covariance: Array  # (..., k (k + 1) / 2, n), in packed storage


def estimate_row_size(m: int, k: int) -> int:
    """Return the number of elements for each row in the largest array of `compute_posterior`."""
    return max(m, k * k) if m * k * k <= MAX_PRODUCT_TABLE_SIZE else m * k


def compute_posterior(
    values: Array, observed: Array, model: FactorModel, backend: dispatch.Backend
) -> Posterior:
    """Solve the least-squares problem of each row, regularized by the prior of the scores.

    The prior shrinks the scores of a row with few observed values toward zero.

    Parameters
    ----------
    values : array of shape (..., n, m)
        The rows, with 0 in place of missing values.
    observed : array of shape (..., n, m)
        1.0 for an observed value and 0.0 for a missing one.
    model : FactorModel
    backend : {"auto", "portable"}
    """
    xp, loadings, (m, k) = get_namespace(values), model.loadings, model.loadings.shape[-2:]
    weighted = (loadings / model.noise_variance[..., None]).mT
    weighted_mean = weighted * model.mean[..., None, :]
    if m * k * k <= MAX_PRODUCT_TABLE_SIZE:
        # One product with the mask gives the normal equations of every row.
        triangle = get_triangle_indices(k)
        products = take_rows(weighted, triangle.rows) * take_rows(loadings.mT, triangle.columns)
        masked_sums = xp.concat([weighted_mean, products], axis=-2) @ observed.mT
        mean_term, normal = masked_sums[..., :k, :], masked_sums[..., k:, :]
    else:
        masked = weighted[..., None, :, :] * observed[..., :, None, :]
        normal = pack_matrices(masked @ loadings[..., None, :, :])
        mean_term = weighted_mean @ observed.mT
    kernel = dispatch.select_kernel(dispatch.SOLVE_ROW_SYSTEMS, normal, backend)
    mean, covariance = kernel.run(normal, weighted @ values.mT - mean_term)
    return Posterior(mean, covariance)
