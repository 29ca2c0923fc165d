"""Vector columns: columns of equal-length numeric lists, such as embeddings.

A selected vector column "v" of length d is expanded to the variables "v[0]", ..., "v[d-1]".
"""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from xpca._core.columns import ColumnKeys, Columns

_ELEMENT_NAME = re.compile(r"(.*)\[\d+\]", re.DOTALL)


def make_element_names(name: str, length: int) -> list[str]:
    """Return the variable names of the vector column `name`."""
    return [f"{name}[{index}]" for index in range(length)]


def get_vector_name(names: Sequence[str] | None) -> str | None:
    """Return the name of the vector column that all `names` are elements of, if there is one."""
    matches = [_ELEMENT_NAME.fullmatch(name) for name in names or ()]
    vector_names = {match[1] if match else None for match in matches}
    return vector_names.pop() if len(vector_names) == 1 else None


def get_stored_name(key: Any, header: Container[str]) -> Any:
    """Return the column of `header` that `key` is an element of, and otherwise `key` itself."""
    if isinstance(key, str) and key not in header:
        match = _ELEMENT_NAME.fullmatch(key)
        if match and match[1] in header:
            return match[1]
    return key


def collapse_element_names(keys: ColumnKeys | None, header: Sequence[str]) -> ColumnKeys | None:
    """Replace element names in `keys` by their column's name. Return `keys` if there are none."""
    if not isinstance(keys, str | list | tuple):
        return keys
    known = set(header)
    key_list = [keys] if isinstance(keys, str) else keys
    if known.issuperset([key for key in key_list if isinstance(key, str)]):
        return keys
    stored_keys = [get_stored_name(key, known) for key in key_list]
    if all(stored is key for stored, key in zip(stored_keys, key_list, strict=True)):
        return keys
    return list(dict.fromkeys(stored_keys))


def expand_columns(
    stored: Columns, lengths: Mapping[int, int], keys: Sequence[Any] | None, option_name: str
) -> Columns:
    """Return `stored` with each vector column replaced by its elements.

    `lengths` maps the index of each vector column to its length. If `keys` is given, it may name
    single elements and replaces the selection of `stored`.
    """
    header = stored.header or ()
    groups = [
        make_element_names(name, lengths[index]) if index in lengths else [name]
        for index, name in enumerate(header)
    ]
    expanded = tuple(name for group in groups for name in group)
    if len(set(expanded)) < len(expanded):
        duplicate = next(name for name in header if expanded.count(name) > 1)
        raise ValueError(f"Column {duplicate!r} has the name of a vector element. Rename it.")
    known, names = set(header), []
    for key in stored.labels if keys is None else keys:
        if isinstance(key, str) and key not in known:
            names.append(key)
        else:
            (index,) = stored.get_indices(key, option_name)
            names.extend(groups[index])
    return Columns(len(expanded), expanded).select(names, option_name)


def check_vector_length(name: str, length: int, expected: Columns) -> None:
    """Raise `ValueError` unless the vector column `name` has the same length as in `expected`."""
    expected_length = count_elements(name, expected)
    if expected_length not in (0, length):
        raise ValueError(
            f"Column {name!r} holds vectors of length {length:,}, but the model or an earlier "
            f"chunk has length {expected_length:,}."
        )


def count_elements(name: str, columns: Columns) -> int:
    """Return the length of the vector column `name` in the expanded `columns`, or 0."""
    header, length = set(columns.header or ()), 0
    while f"{name}[{length}]" in header:
        length += 1
    return length


def make_ragged_error(name: str, location: str, length: int, expected_length: int) -> ValueError:
    """Return the error for a vector whose length differs from that of its column."""
    return ValueError(
        f"Column {name!r} holds a vector of length {length:,} in {location}, but its first vector "
        f"has length {expected_length:,}. All vectors must have the same length."
    )
