"""Rank rows by their composite score."""

import math

import numpy as np

from xpca._lib.array import Array, cast, get_device, get_namespace, is_known_true, is_numpy


def rank_scores(scores: Array) -> Array:
    """Rank `scores` (..., n) from 1 for the highest. Ties share the smallest rank; NaN gets 0."""
    xp, n = get_namespace(scores), scores.shape[-1]
    if not math.prod(scores.shape):
        return xp.argsort(scores, axis=-1)
    is_missing = xp.isnan(scores)
    keys = xp.where(is_missing, xp.inf, -scores)
    order = xp.argsort(keys, axis=-1, stable=False)
    sorted_keys = xp.take_along_axis(keys, order, axis=-1)
    differs_from_previous = sorted_keys[..., 1:] != sorted_keys[..., :-1]
    if is_known_true(differs_from_previous):
        return xp.where(is_missing, 0, _restore_order(np.arange(1, n + 1), order))

    # Number the runs of equal scores across the whole batch, and look up the start of each run.
    first_column = xp.ones((*scores.shape[:-1], 1), dtype=xp.bool, device=get_device(scores))
    is_run_start = xp.reshape(xp.concat([first_column, differs_from_previous], axis=-1), (-1,))
    run_indices = xp.cumulative_sum(xp.astype(is_run_start, order.dtype)) - 1
    if is_numpy(run_indices):
        run_starts = np.flatnonzero(is_run_start)[run_indices]
    else:  # slower than `nonzero`, but with a static shape and no synchronization
        run_starts = xp.searchsorted(run_indices, run_indices)
    ranks = xp.reshape(cast(run_starts, order.dtype) % n + 1, scores.shape)
    return xp.where(is_missing, 0, _restore_order(ranks, order))


def _restore_order(sorted_values: Array, order: Array) -> Array:
    """Apply the inverse of the permutation `order` along the last axis."""
    xp = get_namespace(sorted_values)
    if not is_numpy(sorted_values):  # the array API has no scatter, so this takes a second sort
        return xp.take_along_axis(sorted_values, xp.argsort(order, axis=-1), axis=-1)
    result = np.empty_like(order)
    np.put_along_axis(result, order, sorted_values, axis=-1)
    return result
