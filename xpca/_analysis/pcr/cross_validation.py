"""Cross-validated prediction errors of a regression, for every number of components at once."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from xpca._analysis.common.rows import fit_state
from xpca._analysis.pcr.score_moments import RegressionData, ScoreMoments, project_joint_moments
from xpca._core.moments.moments import Moments
from xpca._core.value_checks import RowLocator
from xpca._data.group_keys import factorize_keys
from xpca._data.groupby import Grouping
from xpca._data.table import Table
from xpca._fit.options import FitConfig
from xpca._lib.array import (
    Array,
    asarray_like,
    get_diagonal,
    get_namespace,
    is_sparse,
    outer_product,
    safe_divide,
    to_host,
)
from xpca._lib.errors import XpcaWarning, suppress_warnings
from xpca._lib.memory import get_memory_limit
from xpca._model.state import ModelState

MAX_FOLDS = 10_000


class CrossValidation(NamedTuple):
    best_component_count: int
    errors: np.ndarray  # (K, t), the root mean squared error with 1 to K components


class FoldMoments(NamedTuple):
    """Moments of the scores of a model that was fitted to the training rows."""

    training: ScoreMoments
    held_out: ScoreMoments


def split_folds(
    folds: Any, is_usable: np.ndarray, rng: np.random.Generator, locate_row: RowLocator
) -> list[np.ndarray]:
    """Return the row indices of each fold. `folds` is a count, or the fold key of each row."""
    if np.ndim(folds) == 0:
        shuffled = rng.permutation(np.flatnonzero(is_usable))
        fold_count, codes = min(int(folds), len(shuffled)), np.full(len(is_usable), -1)
        codes[shuffled] = np.arange(len(shuffled)) % max(fold_count, 1)
    else:
        keys, codes = factorize_keys(
            [folds], len(is_usable), locate_row, drop=False, option="folds"
        )
        fold_count, codes = len(keys), np.where(is_usable, codes, -1)
    grouping = Grouping(codes, fold_count)
    sizes = grouping.sizes[grouping.sizes > 0]
    if not 2 <= len(sizes) <= MAX_FOLDS or sizes.sum() - sizes.max() < 2:
        raise ValueError(
            f"`folds` must give between 2 and {MAX_FOLDS:,} folds, each with at least 2 training "
            f"rows; got {len(sizes):,} folds of {sizes.sum():,} rows in total."
        )
    return [grouping.get_row_indices(fold) for fold in np.flatnonzero(grouping.sizes).tolist()]


def cross_validate(
    data: RegressionData, folds: list[np.ndarray], max_components: int | None, config: FitConfig
) -> CrossValidation:
    """Choose the number of components with the smallest error on the held-out rows."""
    table, row_count = data.table, sum(map(len, folds))
    variable_count = len(table.columns.indices)
    min_training_rows = row_count - max(map(len, folds))
    component_count = min(variable_count, min_training_rows - 1, max_components or variable_count)
    config = config._replace(n_components=component_count, progress=None, device=None)
    can_merge = (
        variable_count <= row_count
        and not is_sparse(table.values)
        and table.missing != "mean"
        and config.method in ("auto", "covariance")
        and 32 * len(folds) * variable_count**2 < get_memory_limit() / 4
    )
    iter_folds = _iter_merged_folds if can_merge else _iter_refitted_folds
    squared_errors, total_weight = np.zeros((component_count + 1, data.targets.shape[1])), 0.0
    with suppress_warnings(XpcaWarning):
        for fold in iter_folds(data, folds, config):
            squared_errors += to_host(_sum_squared_errors(fold.training, fold.held_out))
            total_weight += fold.held_out.total_weight

    # Each target counts relative to the error of its mean. Ties go to the fewest components.
    relative_errors = safe_divide(squared_errors[1:], squared_errors[:1]).mean(axis=1)
    eps = float(get_namespace(table.template).finfo(data.targets.dtype).eps)
    is_best = relative_errors <= relative_errors.min() * (1 + eps**0.5) + 100 * eps
    return CrossValidation(
        best_component_count=int(np.argmax(is_best)) + 1,
        errors=np.sqrt(squared_errors[1:].clip(0) / total_weight),
    )


def _iter_merged_folds(
    data: RegressionData, folds: list[np.ndarray], config: FitConfig
) -> Iterator[FoldMoments]:
    """Read the rows once, and fit the merged moments of the folds before and after each fold."""
    fold_moments = [data.compute_joint_moments(row_indices) for row_indices in folds]
    prefixes = [None, *accumulate(fold_moments[:-1])]
    suffixes = [None, *accumulate(reversed(fold_moments[1:]))][::-1]
    config = config._replace(columns=data.table.columns.labels)
    for held_out, prefix, suffix in zip(fold_moments, prefixes, suffixes, strict=True):
        first, *others = (part for part in (prefix, suffix) if part is not None)
        training = sum(others, start=first)
        state = _fit_training_data(training, config)
        yield FoldMoments(
            training=project_joint_moments(state, training),
            held_out=project_joint_moments(state, held_out),
        )


def _iter_refitted_folds(
    data: RegressionData, folds: list[np.ndarray], config: FitConfig
) -> Iterator[FoldMoments]:
    """Refit the rows for each fold, where m x m moments are unavailable or too costly."""
    table, all_indices = data.table, np.sort(np.concatenate(folds))
    for held_out_indices in folds:
        training_indices = np.setdiff1d(all_indices, held_out_indices, assume_unique=True)
        weights = np.zeros(table.values.shape[0])
        weights[training_indices] = 1
        weights = asarray_like(weights, data.targets)
        if table.weights is not None:
            weights = weights * table.weights
        state = _fit_training_data(table._replace(weights=weights), config)
        yield FoldMoments(
            training=data.compute_score_moments(state, training_indices),
            held_out=data.compute_score_moments(state, held_out_indices),
        )


def _fit_training_data(data: Moments | Table, config: FitConfig) -> ModelState:
    try:
        return fit_state(data, config)
    except ValueError as error:
        raise ValueError(
            f"Cross-validation cannot fit the training rows of a fold. {error}"
        ) from None


def _sum_squared_errors(training: ScoreMoments, held_out: ScoreMoments) -> Array:
    """Return the held-out sums of squared errors (k + 1, t) with 0 to k components."""
    xp, weight = get_namespace(training.cross_products), held_out.total_weight
    slopes = safe_divide(training.cross_products, get_diagonal(training.score_products)[:, None])
    # Center the held-out products on the training means.
    score_shift = held_out.score_mean - training.score_mean
    target_shift = held_out.target_mean - training.target_mean
    score_products = held_out.score_products + weight * outer_product(score_shift)
    cross_products = held_out.cross_products + weight * score_shift[:, None] * target_shift
    baseline = held_out.target_squares + weight * target_shift**2

    residual_products = cross_products - xp.tril(score_products, k=-1) @ slopes
    increments = slopes * (slopes * get_diagonal(score_products)[:, None] - 2 * residual_products)
    return baseline + xp.cumulative_sum(increments, axis=0, include_initial=True)
