"""Index and concatenate records along their single batch axis."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xpca._core.moments.moments import Moments
from xpca._core.moments.pairwise import PairwiseMoments
from xpca._lib.array import Array, get_device, get_namespace, is_numpy, map_arrays


def take_batch_elements(record: Any, index: np.ndarray) -> Any:
    """Copy the batch elements at `index` from every array of `record`."""

    def take_elements(array: Array) -> Array:
        if is_numpy(array) and array.strides[0] == array.itemsize:  # keep the batch axis innermost
            return np.moveaxis(np.moveaxis(array, 0, -1).take(index, axis=-1), -1, 0)
        xp = get_namespace(array)
        return xp.take(array, xp.asarray(index, device=get_device(array)), axis=0)

    return map_arrays(record, take_elements)


def concatenate_moments(parts: Sequence[Moments]) -> Moments:
    """Return one batch with the elements of all `parts`, in order."""
    if len(parts) == 1:
        return parts[0]
    weights = [part._statistics.n for part in parts]
    has_common_count = all(isinstance(weight, int) and weight == weights[0] for weight in weights)
    has_units = any(part._statistics.unit is not None for part in parts)
    has_pairs = any(part._pairs is not None for part in parts)
    parts = [
        expand_implicit_fields(part, n=not has_common_count, units=has_units, pairs=has_pairs)
        for part in parts
    ]
    return replace(
        parts[0],
        _statistics=concatenate_records([part._statistics for part in parts]),
        _scatter=concatenate_records([part._scatter for part in parts]),
        _pairs=concatenate_records([part._pairs for part in parts]),
    )


def expand_implicit_fields(
    moments: Moments, *, n: bool, units: bool = False, pairs: bool = False
) -> Moments:
    """Store the requested fields as arrays, where they are a scalar or None by default."""
    statistics = moments._statistics
    xp = get_namespace(statistics.squares)
    if n and isinstance(statistics.n, int):
        statistics = statistics._replace(n=xp.ones_like(statistics.squares) * statistics.n)
    if units and statistics.unit is None:
        statistics = statistics._replace(unit=xp.ones_like(statistics.squares))
    if pairs and moments._pairs is None:
        pairwise = PairwiseMoments.from_complete_data(statistics, moments._scatter)
        column_weight = xp.ones_like(statistics.squares) * statistics.n
        statistics = statistics._replace(column_weight=column_weight)
        moments = replace(moments, _scatter=None, _pairs=pairwise)
    return replace(moments, _statistics=statistics)


def concatenate_records(parts: list[Any]) -> Any:
    """Concatenate arrays, or named tuples of one type field by field."""
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, int):  # the row count of a batch is that of its largest element
        return max(parts)
    if hasattr(first, "_fields"):
        fields = {
            name: concatenate_records([getattr(part, name) for part in parts])
            for name in first._fields
        }
        return type(first)(**fields)
    return get_namespace(first).concat(parts, axis=0)
