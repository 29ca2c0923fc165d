"""Column lists as people type them: with full-width commas, and with a report's symbols.

A symbol, such as X10, numbers a variable among those that remain after columns are selected by
name. Selecting by symbol does not renumber the others, so the report shows the symbol as typed.
The name of an actual column always takes precedence over a symbol or a separator.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import array_api_compat as compat

from xpca._core.columns import ColumnKey, Columns
from xpca._data.files.source import FileSource
from xpca._data.read_options import ReadOptions
from xpca._lib.array import to_host
from xpca._lib.errors import ReadingWarning, suppress_warnings

SYMBOL_PATTERN = re.compile(r"[Xx][1-9][0-9]*")
SEPARATOR_PATTERN = re.compile(r"\s*[\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}]\s*")


class Selection(NamedTuple):
    """The `columns` and `exclude` arguments. None selects the default variables."""

    columns: Any = None
    exclude: Any = ()


class Variables(NamedTuple):
    labels: list[ColumnKey]  # names, or indices if the columns have no names
    symbols: list[str]
    flip: list[ColumnKey]


class ColumnLists:
    """Interprets column lists, calling `read_header` only if a name is ambiguous."""

    def __init__(self, read_header: Callable[[], Sequence[str]]) -> None:
        self._get_header = cache(lambda: frozenset(read_header()))

    def split(self, keys: Any) -> Any:
        """Split the names in `keys` at full-width commas. Return a list, or None for None."""
        if keys is None or isinstance(keys, Mapping):  # `Columns` rejects a mapping.
            return keys
        if compat.is_array_api_obj(keys):
            keys = to_host(keys).tolist()
        is_collection = isinstance(keys, Iterable) and not isinstance(keys, str)
        return [part for key in (keys if is_collection else [keys]) for part in self._split(key)]

    def plan(self, selection: Selection) -> tuple[Selection, Selection]:
        """Divide `selection` into the part for the reader and the part that needs symbols."""
        columns = self.split(selection.columns)
        exclude = self.split(() if selection.exclude is None else selection.exclude)
        has_symbols = isinstance(columns, list) and any(map(self._is_symbol, columns))
        is_deferred = [not isinstance(key, str) or self._is_symbol(key) for key in exclude]
        pairs = list(zip(exclude, is_deferred, strict=True))
        by_name = Selection(
            columns=None if has_symbols else columns,
            exclude=[key for key, deferred in pairs if not deferred],
        )
        by_symbol = Selection(
            columns=columns if has_symbols else None,
            exclude=[key for key, deferred in pairs if deferred],
        )
        return by_name, by_symbol

    def select_variables(self, columns: Columns, selection: Selection, flip: Any) -> Variables:
        """Apply `selection` to the variables of `columns`, and resolve `flip`."""
        labels = list(columns.labels)
        symbols = make_symbols(labels)
        labels_by_symbol = dict(zip(symbols, labels, strict=True))

        def resolve(key: Any, argument_name: str) -> Any:
            if not self._is_symbol(key):
                return key
            if key.upper() not in labels_by_symbol:
                raise ValueError(
                    f"`{argument_name}`: {key!r} is neither a column nor a variable's symbol. The "
                    f"symbols are {symbols[0]} to {symbols[-1]}."
                )
            return labels_by_symbol[key.upper()]

        def get_indices(keys: Any, argument_name: str) -> list[int]:
            if isinstance(keys, list):
                keys = [resolve(key, argument_name) for key in keys]
            return columns.get_variable_indices(keys, argument_name)

        indices = list(range(len(labels)))
        if selection.columns is not None:
            indices = get_indices(selection.columns, "columns")
        excluded = set(get_indices(selection.exclude, "exclude"))
        indices = [index for index in indices if index not in excluded]
        if not indices:
            raise ValueError("`exclude` removes every variable.")
        flipped = get_indices(self.split(flip), "flip")
        if unselected := set(flipped).difference(indices):
            raise ValueError(
                f"`flip`: column {labels[min(unselected)]!r} is not a selected variable."
            )
        return Variables(
            labels=[labels[index] for index in indices],
            symbols=[symbols[index] for index in indices],
            flip=[labels[index] for index in flipped],
        )

    def _split(self, key: Any) -> list[Any]:
        if not (isinstance(key, str) and SEPARATOR_PATTERN.search(key)):
            return [key]
        header, parts = self._get_header(), []
        while key:
            # Take the longest prefix that is a column name, since a name may contain a separator.
            matches = list(SEPARATOR_PATTERN.finditer(key))
            cuts = [*(match.span() for match in matches), (len(key), len(key))]
            stop, start = next((cut for cut in reversed(cuts) if key[: cut[0]] in header), cuts[0])
            parts.append(type(key)(key[:stop]))
            key = type(key)(key[start:])
        return [part for part in parts if part]

    def _is_symbol(self, key: Any) -> bool:
        is_match = isinstance(key, str) and SYMBOL_PATTERN.fullmatch(key) is not None
        return is_match and key not in self._get_header()


def read_header(data: Any) -> Sequence[str]:
    """Return the column names of files or a dataframe, if they can be read with no options."""
    try:
        with suppress_warnings(ReadingWarning):
            source = FileSource(data, ReadOptions())
    except ValueError:  # If the options do not resolve it, the actual read raises it again.
        return ()
    return (*(source.columns.header or ()), *source.labels)


def make_symbols(labels: Sequence[ColumnKey]) -> list[str]:
    """Return X1, X2, ..., or the variables' own names if all of them are such symbols."""
    if all(isinstance(label, str) and SYMBOL_PATTERN.fullmatch(label) for label in labels):
        symbols = [str(label).upper() for label in labels]
        if len(set(symbols)) == len(symbols):
            return symbols
    return [f"X{index + 1}" for index in range(len(labels))]
