"""Row keys, ranks within groups, and the entity-by-period layout of panel data, in NumPy."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xpca._core.ranking import rank_scores
from xpca._core.value_checks import describe_row
from xpca._data.group_keys import factorize_keys
from xpca._lib.array import to_host

# A table with more cells per row of data than this is mostly empty: the keys are not a panel's.
MAX_CELLS_PER_ROW = 20


class Keys(NamedTuple):
    """A categorical column."""

    title: str  # the column's name, or empty
    names: list[str]  # the distinct values, sorted
    codes: np.ndarray  # (n,) indices into `names`; -1 where the value is missing


class Panel(NamedTuple):
    """The row of each entity and period."""

    entities: Keys
    periods: Keys
    row_indices: np.ndarray  # (entities, periods); -1 where there is no row

    def pivot(self, values: np.ndarray, fill_value: float) -> np.ndarray:
        """Arrange `values` (n,) as an (entities, periods) matrix."""
        return np.where(self.row_indices >= 0, values[self.row_indices], fill_value)

    def sort_entities(self, scores: np.ndarray) -> np.ndarray:
        """Return the entity indices by descending mean of `scores` (n,)."""
        return np.argsort(-compute_group_means(scores[:, None], self.entities)[:, 0], kind="stable")


def encode_keys(values: Any, row_count: int, argument_name: str, title: str = "") -> Keys:
    """Encode one value for each row."""
    keys, codes = factorize_keys([values], row_count, describe_row, drop=True, option=argument_name)
    return Keys(title=title, names=[str(name) for name in keys.levels[0]], codes=to_host(codes))


def encode_labels(labels: Sequence[str], title: str) -> Keys:
    """Encode text in natural order, so that "Q9" precedes "Q10". An empty label is missing."""
    names = sorted(set(labels) - {""}, key=_make_natural_sort_key)
    codes_by_name = {name: code for code, name in enumerate(names)} | {"": -1}
    codes = np.fromiter(map(codes_by_name.__getitem__, labels), np.intp, len(labels))
    return Keys(title=title, names=names, codes=codes)


def _make_natural_sort_key(label: str) -> tuple[str, str]:
    return re.sub(r"(?<![\d.])\d+", lambda digits: digits[0].zfill(20), label), label


def build_panel(entities: Keys, periods: Keys) -> Panel | None:
    """Return the layout, or None if a pair of keys repeats or the table would be mostly empty."""
    shape = len(entities.names), len(periods.names)
    rows = np.flatnonzero((entities.codes >= 0) & (periods.codes >= 0))
    if not 0 < shape[0] * shape[1] <= MAX_CELLS_PER_ROW * len(rows):
        return None
    row_indices = np.full(shape, -1)
    row_indices[entities.codes[rows], periods.codes[rows]] = rows
    if np.count_nonzero(row_indices >= 0) < len(rows):
        return None
    return Panel(entities=entities, periods=periods, row_indices=row_indices)


def rank_within_groups(scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Rank `scores` (n,) within each value of `codes` (n,). NaN or a code of -1 gets rank 0."""
    pooled_ranks = rank_scores(np.where(codes >= 0, scores, np.nan))
    # Sorting by group and then by pooled rank puts each group in one run, in rank order.
    group_starts = codes.astype(np.int64) * (len(scores) + 1)
    sort_keys = group_starts + pooled_ranks
    ordered = np.sort(sort_keys[pooled_ranks > 0])
    ranks = np.searchsorted(ordered, sort_keys) - np.searchsorted(ordered, group_starts) + 1
    return np.where(pooled_ranks > 0, ranks, 0)


def count_group_rows(values: np.ndarray, groups: Keys) -> np.ndarray:
    """Count the rows of `values` (n, k) that have no NaN in each group: (groups,)."""
    return np.bincount(groups.codes[_is_counted(values, groups)], minlength=len(groups.names))


def compute_group_means(values: np.ndarray, groups: Keys) -> np.ndarray:
    """Average the rows of `values` (n, k) that have no NaN in each group: (groups, k)."""
    is_counted = _is_counted(values, groups)
    sums = np.zeros((len(groups.names), values.shape[1]))
    np.add.at(sums, groups.codes[is_counted], values[is_counted])
    counts = count_group_rows(values, groups)[:, None]
    return np.asarray(sums / np.where(counts > 0, counts, np.nan))


def _is_counted(values: np.ndarray, groups: Keys) -> np.ndarray:
    return np.asarray((groups.codes >= 0) & ~np.isnan(values).any(axis=1))
