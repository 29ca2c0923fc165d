"""Group keys: factorization of key columns, and lookup of groups by key."""

import datetime
from collections.abc import Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xpca._core.value_checks import RowLocator
from xpca._lib.array import to_host


class GroupKeys:
    """The key of each batch element. It compares by identity, as the static part of a pytree."""

    def __init__(self, levels: Sequence[np.ndarray], names: tuple[str, ...] = ()) -> None:
        self.levels = levels  # one array for each key column, with one entry for each group
        self.names = names  # of the key columns, if they were given by name

    def __len__(self) -> int:
        return len(self.levels[0])

    def __getitem__(self, index: Any) -> "GroupKeys":
        return GroupKeys([level[index] for level in self.levels], self.names)

    def keys(self) -> np.ndarray:
        """Return a new array of the keys, which are tuples if there are several key columns."""
        if len(self.levels) == 1:
            return self.levels[0].copy()
        return np.fromiter(self._to_tuples(), object, len(self))

    def format_key(self, index: int) -> str:
        """Format the key of one group for a message."""
        parts = [level[index] for level in self.levels]
        texts = [repr(str(part)) if isinstance(part, str) else str(part) for part in parts]
        return texts[0] if len(texts) == 1 else f"({', '.join(texts)})"

    def get_index(self, key: Any) -> int:
        """Return the index of the group with `key`."""
        parts = key if len(self.levels) > 1 and isinstance(key, tuple) else (key,)
        levels = [_infer_dtype(np.fromiter([part], object, 1)) for part in parts]
        return int(self.get_indices(GroupKeys(levels))[0])

    def get_indices(self, others: "GroupKeys") -> np.ndarray:
        """Return the index of each of `others` among these groups."""
        if len(others.levels) != len(self.levels):
            raise ValueError(
                f"The groups of the model have {len(self.levels)} key column(s); got "
                f"{len(others.levels)}."
            )
        indices_by_key, requested = self._indices_by_key, others._to_tuples()
        if list(map(is_string_level, self.levels)) != list(map(is_string_level, others.levels)):
            # A text file holds as strings what a dataframe holds as dates, periods or intervals.
            indices_by_key = dict(zip(self._to_string_tuples(), count()))
            requested = others._to_string_tuples()
        indices = np.array([indices_by_key.get(key, -1) for key in requested], np.intp)
        if (indices < 0).any():
            raise ValueError(
                f"The model has no group {others.format_key(int(np.argmin(indices)))}. Its keys, "
                f"such as {self.format_key(0)}, are in model.groups."
            )
        return indices

    @cached_property
    def _indices_by_key(self) -> dict[Any, int]:
        return dict(zip(self._to_tuples(), count()))

    def _to_tuples(self) -> list[tuple[Any, ...]]:
        return list(zip(*map(_to_python_objects, self.levels), strict=True))

    def _to_string_tuples(self) -> list[tuple[str, ...]]:
        return list(zip(*(map(str, level) for level in self.levels), strict=True))


def is_string_level(level: np.ndarray) -> bool:
    """Return whether the keys in `level` are strings."""
    return not len(level) or isinstance(level[0], str)


def _to_python_objects(level: np.ndarray) -> list[Any]:
    """Convert keys so that equal times are equal objects, whatever their NumPy unit."""
    if level.dtype.kind in "mM":
        microseconds = level.astype(f"{level.dtype.kind}8[us]")
        level = np.where(microseconds == level, microseconds.astype(object), level.astype(object))
    return level.tolist()  # type: ignore[no-any-return]


class _Factorization(NamedTuple):
    level: np.ndarray  # the distinct keys
    codes: np.ndarray  # the index of each row's key in `level`, or -1 if it is missing


def factorize_keys(
    columns: Sequence[Any],
    row_count: int,
    locate_row: RowLocator,
    *,
    drop: bool,
    option: str = "by",
) -> tuple[GroupKeys, Any]:
    """Return the sorted distinct keys, and the index of each row's key among them.

    A row with a missing key gets -1 if `drop` is true, and is an error otherwise.
    """
    levels: list[np.ndarray] = []
    codes = np.empty(0, np.intp)
    for column in columns:
        current = _factorize_column(column, row_count, option)
        if not drop and (current.codes < 0).any():
            raise ValueError(
                f"`{option}` has no key for {locate_row(int(np.argmin(current.codes)))}. Fill it "
                "in, or fit with `missing='drop'` to exclude such rows."
            )
        if not levels:
            levels, codes = [current.level], current.codes
            continue
        key_count = len(current.level)
        is_missing = (codes < 0) | (current.codes < 0)
        pair_codes = np.ma.masked_array(codes * key_count + current.codes, is_missing)
        pairs = _factorize_column(pair_codes, row_count, option)
        levels = [level[pairs.level // key_count] for level in levels]
        levels.append(current.level[pairs.level % key_count])
        codes = pairs.codes
    return GroupKeys(levels), codes


def _factorize_column(keys: Any, row_count: int, option: str) -> _Factorization:
    if not hasattr(keys, "factorize"):
        keys = _as_key_array(keys)
    if tuple(keys.shape) != (row_count,):
        raise ValueError(
            f"`{option}` must have one key for each row, shape ({row_count},); got shape "
            f"{tuple(keys.shape)}. For several keys per row, pass a list of such columns."
        )
    if hasattr(keys, "factorize"):  # pandas handles its own categories, nulls and time zones
        codes, uniques = keys.factorize()
        level = np.asarray(uniques)
    elif keys.dtype == object:
        first_rows: dict[Any, int] = {}
        row_codes = np.fromiter(map(first_rows.setdefault, keys, count()), np.intp, row_count)
        level = np.fromiter(first_rows, object, len(first_rows))
        codes = _find_unique(row_codes).codes
    elif keys.dtype.kind in "iub" and not np.ma.isMaskedArray(keys):
        return _find_unique(keys)  # no key can be missing
    else:
        unique = _find_unique(np.asarray(keys))
        level, codes = unique.level, unique.codes
    if isinstance(keys, np.ma.MaskedArray):
        codes = np.where(np.ma.getmaskarray(keys), -1, codes)
    return _sort_level(level, codes)


def _as_key_array(keys: Any) -> np.ndarray:
    if isinstance(keys, list | tuple):  # `asarray` would convert numbers beside strings to strings
        return np.fromiter(keys, object, len(keys))
    if isinstance(keys, np.ndarray):
        return keys
    return to_host(keys) if compat.is_array_api_obj(keys) else np.asarray(keys)


def _find_unique(keys: np.ndarray) -> _Factorization:
    if keys.dtype.kind == "i" and len(keys):
        minimum = int(keys.min())
        if int(keys.max()) - minimum < 4 * len(keys):  # counting is then faster than sorting
            offsets = np.subtract(keys, minimum, dtype=np.intp)
            is_present = np.bincount(offsets) > 0
            level = (np.flatnonzero(is_present) + minimum).astype(keys.dtype)
            return _Factorization(level, (is_present.cumsum() - 1)[offsets])
    level, codes = np.unique(keys, return_inverse=True)
    return _Factorization(level, codes)


def _sort_level(level: np.ndarray, codes: np.ndarray) -> _Factorization:
    """Sort the keys that occur and are not missing. Rows with any other key get -1."""
    is_kept = np.bincount(codes + 1, minlength=len(level) + 1)[1:] > 0
    if level.dtype == object:
        is_kept &= np.array([not _is_missing(key) for key in level], bool)
    else:
        is_kept &= level == level
    kept_codes, level = np.flatnonzero(is_kept), _infer_dtype(level[is_kept])
    try:
        order = np.argsort(level, kind="stable")
    except TypeError:
        type_names = " and ".join(sorted({type(key).__name__ for key in level}))
        raise TypeError(
            f"The keys mix {type_names}, which cannot be sorted. Convert them to one type."
        ) from None
    new_codes = np.full(len(is_kept) + 1, -1)  # the last entry maps -1 to itself
    new_codes[kept_codes[order]] = np.arange(len(kept_codes))
    return _Factorization(level[order], new_codes[codes])


def _is_missing(key: Any) -> bool:
    return key is None or type(key).__name__ == "NAType" or bool(key != key)


def _infer_dtype(level: np.ndarray) -> np.ndarray:
    """Convert object keys to a numeric or datetime dtype, if that preserves their values."""
    if level.dtype != object or not len(level):
        return level
    keys = level.tolist()
    if all(isinstance(key, int | float | np.number | np.bool_ | np.datetime64) for key in keys):
        converted = np.array(keys)  # a mix of large integers and other numbers is rounded
        return converted if converted.dtype.kind != "f" or converted.tolist() == keys else level
    if all(isinstance(key, datetime.date) and not getattr(key, "tzinfo", None) for key in keys):
        return np.array(keys, "M8")
    return level
