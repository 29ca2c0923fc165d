"""Resolve column names and indices."""

__lazy_modules__ = ["difflib"]

import difflib
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import count, takewhile
from numbers import Integral
from typing import NamedTuple

import array_api_compat as compat
import numpy as np

from xpca._core.value_checks import Labels, format_labels
from xpca._lib.array import to_host

type ColumnKey = str | int
type ColumnKeys = ColumnKey | Iterable[ColumnKey]


class CommandLineColumn(str):
    """A column given on the command line: a name, or an index if the columns have no names."""


def suggest_name(name: str, known_names: Sequence[str]) -> str:
    """Return a sentence that suggests the closest of `known_names`, or else lists them."""
    names_by_casefold = {known.casefold(): known for known in known_names}
    # A cutoff of 0.5 accepts one wrong character in a name of two.
    matches = difflib.get_close_matches(name.casefold(), names_by_casefold, n=1, cutoff=0.5)
    if matches:
        return f"Did you mean {names_by_casefold[matches[0]]!r}?"
    return f"Available columns: {format_labels(known_names)}."


def _expand_vector(key: object, header: Container[str]) -> list[object]:
    """Return the elements "v[0]", "v[1]", ... if `key` names a vector column, else `key` itself."""
    if not isinstance(key, str) or key in header:
        return [key]
    element_names = (f"{key}[{index}]" for index in count())
    return [*takewhile(header.__contains__, element_names)] or [key]


class Columns(NamedTuple):
    """The columns of the input, and the selection of them that forms the variables.

    In each method, `option` is the name of the argument that an error message cites.
    """

    width: int
    header: tuple[str, ...] | None = None
    selected: tuple[int, ...] | None = None  # None for all columns, in order

    @property
    def indices(self) -> Sequence[int]:
        return range(self.width) if self.selected is None else self.selected

    @property
    def names(self) -> tuple[str, ...] | None:
        if self.header is None or self.selected is None:
            return self.header
        return tuple(self.header[index] for index in self.selected)

    @property
    def labels(self) -> Labels:
        return self.names or self.indices

    def select(self, keys: ColumnKeys | None, option: str = "columns") -> "Columns":
        """Return these columns with `keys` as the selection; None keeps the current one."""
        if keys is None:
            return self
        indices = self.get_indices(keys, option)
        if not indices:
            raise ValueError(f"`{option}` is empty. Select at least one column, or omit it.")
        return self._replace(selected=None if indices == tuple(range(self.width)) else indices)

    def get_variable_indices(self, keys: ColumnKeys, option: str) -> list[int]:
        """Return the indices of `keys` among the selected columns."""
        column_indices = self.get_indices(keys, option)
        return self.to_variable_indices(column_indices, option) if column_indices else []

    def to_variable_indices(self, column_indices: Sequence[int], option: str) -> list[int]:
        """Convert indices among all columns to indices among the selected columns."""
        if self.selected is None and all(0 <= index < self.width for index in column_indices):
            return list(column_indices)
        variable_indices = {column: variable for variable, column in enumerate(self.indices)}
        for index in column_indices:
            if index not in variable_indices:
                label = self.header[index] if self.header else index
                raise ValueError(f"`{option}`: column {label!r} is not a selected variable.")
        return [variable_indices[index] for index in column_indices]

    def get_indices(self, keys: ColumnKeys, option: str) -> tuple[int, ...]:
        """Return the indices of `keys` among all columns."""
        if isinstance(keys, tuple) and not keys:
            return ()
        if compat.is_array_api_obj(keys):
            keys = to_host(keys).tolist()
        if isinstance(keys, Mapping):
            raise TypeError(f"`{option}` must be a list of column names or indices; got a mapping.")
        key_list: list[object] = [keys]
        if isinstance(keys, Iterable) and not isinstance(keys, str):
            key_list = list(keys)
            if key_list and all(isinstance(key, bool | np.bool_) for key in key_list):
                return self._resolve_mask(key_list, getattr(keys, "index", None), option)
        indices_by_name = {name: index for index, name in enumerate(self.header or ())}
        if {key for key in key_list if isinstance(key, str)} - indices_by_name.keys():
            key_list = [name for key in key_list for name in _expand_vector(key, indices_by_name)]
        indices = tuple(self._resolve_key(key, indices_by_name, option) for key in key_list)
        for index, occurrences in Counter(indices).items():
            if occurrences > 1:
                key = key_list[indices.index(index)]
                raise ValueError(f"`{option}` lists column {key!r} more than once.")
        return indices

    def _resolve_mask(self, mask: list[object], labels: object, option: str) -> tuple[int, ...]:
        """Return the indices of the true entries. `labels` is the index of a pandas Series."""
        if len(mask) != self.width:
            raise ValueError(
                f"`{option}`: a boolean mask must have one entry for each of the {self.width} "
                f"columns; got {len(mask)}."
            )
        if self.header and isinstance(labels, Iterable):
            entries = dict(zip(map(str, labels), mask, strict=True))
            if entries.keys() == set(self.header):  # align by label, as pandas does
                mask = [entries[name] for name in self.header]
        return tuple(index for index, is_selected in enumerate(mask) if is_selected)

    def _resolve_key(self, key: object, indices_by_name: dict[str, int], option: str) -> int:
        if isinstance(key, CommandLineColumn) and self.header is None and key.isdecimal():
            key = int(key)
        if isinstance(key, str):
            if self.header is None:
                raise ValueError(
                    f"`{option}`: column {key!r} not found, as the data has no column names. "
                    "Use indices, counting from 0."
                )
            if key not in indices_by_name:
                suggestion = suggest_name(key, self.header)
                raise ValueError(f"`{option}`: column {key!r} not found. {suggestion}")
            return indices_by_name[key]
        if isinstance(key, bool) or not isinstance(key, Integral):
            raise TypeError(f"`{option}` must contain column names or indices; got {key!r}.")
        index = int(key)
        if indices_by_name.get(str(index), index) != index:
            raise ValueError(
                f"`{option}`: {index} is ambiguous, as it is the index of one column and the name "
                f"of another. Pass the name as a string, such as '{index}'."
            )
        if not -self.width <= index < self.width:
            raise ValueError(
                f"`{option}`: index {index} is out of range; the columns are 0 to {self.width - 1}."
            )
        return index % self.width
