"""Pair `sample_weight` with the blocks of a Dask collection.

The row order after a shuffle or a join differs between executions. Rows and weights therefore
match only if they come from one execution of it.
"""

from typing import Any

import dask.array
from dask.utils import key_split

from xpca._core.weights import check_weight_shape
from xpca._data.read_options import ReadOptions
from xpca._lib.array import to_host

WEIGHT_COLUMN = "__xpca_sample_weight__"


def attach_weight_series(frame: Any, options: ReadOptions) -> tuple[Any, ReadOptions]:
    """Make a Dask Series of weights a column of `frame`, so that Dask optimizes them together."""
    weights = options.weights
    if not (hasattr(weights, "dask") and hasattr(weights, "to_frame")):
        return frame, options
    if frame.known_divisions and weights.known_divisions:
        frame = frame.assign(**{WEIGHT_COLUMN: weights})
    else:
        _check_block_count(weights, frame.npartitions)
        meta = _assign_weights(frame._meta, weights._meta)
        frame = frame.map_partitions(_assign_weights, weights, meta=meta, align_dataframes=False)
    return frame, options._replace(weights=WEIGHT_COLUMN)


def _assign_weights(partition: Any, weights: Any) -> Any:
    if not partition.index.equals(weights.index):
        raise ValueError(
            "`sample_weight` does not have the index of the data in every partition. Add the "
            "weights to the dataframe, and pass the name of that column."
        )
    return partition.assign(**{WEIGHT_COLUMN: weights.array})


def split_weights(data: Any, options: ReadOptions, row_count: int | None, count: int) -> list[Any]:
    """Return the delayed weights for each of the `count` blocks of `data`, or None for each."""
    weights = options.weights
    if weights is None or options.weight_column is not None:
        return [None] * count
    is_lazy = hasattr(weights, "dask")
    if is_lazy and not get_shuffle_keys(weights) <= get_shuffle_keys(data):
        raise ValueError(
            "`sample_weight` comes from a shuffle or a join that is executed separately from the "
            "data, so its rows may be in another order. Pass a Dask dataframe, and the name of its "
            "weight column."
        )
    if row_count is not None and hasattr(data, "chunks") and isinstance(weights.shape[0], int):
        check_weight_shape(tuple(weights.shape), (row_count,))
        weights = dask.array.asarray(weights if is_lazy else to_host(weights))
        return list(weights.rechunk(data.chunks[:1]).to_delayed())
    _check_block_count(weights, count)
    return list(weights.to_delayed())


def _check_block_count(weights: Any, count: int) -> None:
    if getattr(weights, "npartitions", None) != count:
        raise ValueError(
            "The block lengths are unknown, so `sample_weight` cannot be split to match them. Name "
            "a column, or pass Dask weights that have the same blocks."
        )


def get_shuffle_keys(collection: Any) -> set[Any]:
    """Return the tasks of `collection` whose output rows have no deterministic order."""
    graph = (collection.optimize() if hasattr(collection, "optimize") else collection).dask
    return {key for key in graph if any(word in key_split(key) for word in ("shuffle", "join"))}
