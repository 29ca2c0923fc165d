"""One fit for each group of rows."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack

import numpy as np

from xpca._analysis.common.options import make_analysis_config, require_covariance_method
from xpca._analysis.common.rows import (
    clear_read_options,
    get_effective_weights,
    open_dense_context,
)
from xpca._analysis.common.subset_fitter import SubsetFitter, Subsets
from xpca._core.batches import concatenate_moments, expand_implicit_fields, take_batch_elements
from xpca._core.components.count import NComponents
from xpca._core.moments.moments import Moments
from xpca._data.group_keys import GroupKeys, factorize_keys
from xpca._data.groupby import GroupBatch, Grouping, gather_batch, merge_row_ranges
from xpca._data.materialize import materialize_for_fit
from xpca._data.table import Table
from xpca._data.types import SupportsShape
from xpca._fit.options import DataLike, FitOptions
from xpca._lib.array import Array
from xpca._lib.progress import ProgressCallback, open_progress
from xpca._model.model import Model, build_model


def fit_groups(
    data: DataLike,
    by: SupportsShape | Iterable[Any] | str | int,
    n_components: NComponents = 0.85,
    **options: Unpack[FitOptions],
) -> Model:
    """Fit each group of rows separately, and return one batched model.

    Parameters
    ----------
    data : array of shape (n_samples, n_features), dataframe, chunks or path
        Dense rows, which are loaded into memory.
    by : array of shape (n_samples,), str, or list of either
        The group key of each row, or the names of the key columns, which are not variables.
    n_components : float, int, "kaiser" or "all", default 0.85
        As in `fit`, for each group.
    **options
        Passed to `fit`.

    Returns
    -------
    Model
        One batch element for each of the sorted keys in `Model.groups`. A group with invalid
        data, or with too few rows for `n_components`, has NaN results and ``valid=False``.

    Examples
    --------
    >>> X = [[1, 1], [2, 2], [3, 3], [1, 3], [2, 2], [3, 1]]
    >>> models = xpca.fit_groups(X, ["up"] * 3 + ["down"] * 3, 1)
    >>> models.groups.tolist()
    ['down', 'up']
    >>> models.group("up").loadings.round(6).tolist()
    [[1.0], [1.0]]
    """
    if by is None:
        raise TypeError("`by` must be a key for each row or the name of a column; got None.")
    config = make_analysis_config("fit_groups", options, n_components)
    require_covariance_method("fit_groups", config)
    loaded = materialize_for_fit(
        data, config.columns, config.sample_weight, config.missing, "fit_groups", by
    )
    table, config = loaded.table, clear_read_options(config)
    keys, codes = factorize_keys(
        loaded.key_columns, table.values.shape[0], table.locate_row, drop=table.missing == "drop"
    )
    if not len(keys):
        raise ValueError("There are no groups: every key in `by` is missing.")

    with open_dense_context("fit_groups", table, config), open_progress(config.progress) as report:
        fitter, grouping = SubsetFitter(table, config), Grouping(codes, len(keys))
        fitter.check_memory(
            fitter.estimate_working_bytes(len(keys)),
            f"{len(keys):,} groups",
            "Fit a subset of the groups at a time.",
        )
        subsets = Subsets(
            sample_sizes=_compute_sample_sizes(fitter, grouping, codes),
            row_counts=grouping.sizes,
            get_row_indices=grouping.get_row_indices,
            gather_batch=partial(_gather_groups, fitter.table, grouping),
        )
        state = fitter.fit_moments(_compute_group_moments(fitter, grouping, report), subsets)
        named_keys = GroupKeys(keys.levels, loaded.key_names)
        return build_model(fitter.finalize_state(state, subsets, named_keys, "group"))


def _compute_sample_sizes(fitter: SubsetFitter, grouping: Grouping, codes: np.ndarray) -> Array:
    """Return the smaller of each group's total weight and its count of rows with weight."""
    if fitter.table.is_unweighted:
        return grouping.sizes
    weights = get_effective_weights(fitter.table, fitter.config.backend)
    bins = codes + 1  # Bin 0 collects the rows without a key.
    return np.minimum(np.bincount(bins, weights), np.bincount(bins, weights > 0))[1:]


def _gather_groups(table: Table, grouping: Grouping, group_indices: np.ndarray) -> Table:
    row_stop = int(grouping.sizes[group_indices].max())
    return _gather_rows(table, grouping, GroupBatch(group_indices, row_start=0, row_stop=row_stop))


def _gather_rows(table: Table, grouping: Grouping, batch: GroupBatch) -> Table:
    row_indices, is_used = grouping.get_batch_rows(batch)
    return gather_batch(table, row_indices, is_used)


def _compute_group_moments(
    fitter: SubsetFitter, grouping: Grouping, progress: ProgressCallback
) -> Moments:
    """Accumulate batches of groups of similar size, and restore the order of the keys."""
    batches = grouping.split_batches(fitter.row_size, fitter.matrix_size, fitter.block_size)
    partial_moments = fitter.map_batches(
        lambda batch: fitter.compute_moments(_gather_rows(fitter.table, grouping, batch)), batches
    )
    moments, group_indices = [], []
    processed_rows, total_rows = 0, int(grouping.sizes.sum())
    for batch, (first, *others) in merge_row_ranges(batches, partial_moments):
        moments.append(expand_implicit_fields(sum(others, start=first), n=True))
        group_indices.append(batch.group_indices)
        processed_rows += int(grouping.sizes[batch.group_indices].sum())
        progress(processed_rows, total_rows)
    key_order = np.argsort(np.concatenate(group_indices))
    return take_batch_elements(concatenate_moments(moments), key_order)  # type: ignore[no-any-return]
