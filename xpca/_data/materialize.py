"""Load any source as one table in memory, for work that needs random access to the rows."""

import math
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

from xpca._core.columns import ColumnKeys, Columns
from xpca._core.moments.moments import Moments
from xpca._core.weights import Missing
from xpca._data.anndata import is_anndata
from xpca._data.dataframe import as_dataframe, make_named_columns
from xpca._data.in_memory import TableSource
from xpca._data.open import (
    check_index_alignment,
    is_dask,
    is_eager_dataframe,
    is_paths,
    open_source,
    open_stream,
)
from xpca._data.read_options import ReadOptions, match_model_columns
from xpca._data.source import Source
from xpca._data.table import Table
from xpca._lib.array import get_namespace, get_working_dtype, is_sparse
from xpca._lib.memory import get_memory_limit


class MaterializedData(NamedTuple):
    """A source in memory, with the group keys of its rows."""

    table: Table
    key_columns: Sequence[Any]
    key_names: tuple[str, ...]  # empty unless the keys were given by name
    source: Source


class _Keys(NamedTuple):
    columns: Sequence[Any] = ()  # empty for a file, whose keys are read with its rows
    names: tuple[str, ...] = ()


def materialize_for_fit(
    data: Any,
    columns: ColumnKeys | None,
    weights: Any,
    missing: Missing,
    function_name: str,
    by: Any = None,
    label: str | None = None,
) -> MaterializedData:
    """Return the rows that `fit` would read. Columns that `by` names are not variables."""
    if isinstance(data, Moments):
        raise TypeError(f"{function_name} requires the rows, and Moments do not hold them.")
    data = _compute_if_keyed_by_name(data, by)
    keys = _find_keys(data, by)
    options = ReadOptions(
        columns=columns,
        label=keys.names[0] if keys.names else label,
        keep_labels=is_paths(data),
        weights=weights,
        missing=missing,
        reserved=keys.names if keys.columns else (),
    )
    return _materialize(data, open_source(data, options), keys, function_name)


def materialize_for_scoring(
    data: Any, fitted: Columns, missing: Missing, function_name: str, by: Any = None
) -> MaterializedData:
    """Return the rows that a model with the columns `fitted` would score."""
    data = _compute_if_keyed_by_name(data, by)
    keys = _find_keys(data, by)
    options = ReadOptions(
        model_columns=fitted,
        label=keys.names[0] if keys.names else None,
        keep_labels=is_paths(data),
        missing=missing,
    )
    stream = None if is_eager_dataframe(data) else open_stream(data, options)
    source = stream or TableSource(match_model_columns(data, fitted))
    return _materialize(data, source, keys, function_name)


def require_dense(table: Table, function_name: str) -> Table:
    """Return `table`, or raise `TypeError` if it is sparse."""
    if is_sparse(table.values):
        raise TypeError(
            f"{function_name} requires dense rows. Convert the sparse matrix with toarray()."
        )
    return table


def load_table(source: Source, function_name: str) -> Table:
    """Return ``source.materialize()``, unless it would take more than a third of the memory."""
    if not source.is_zero_copy:
        bits = get_namespace(source.template).finfo(get_working_dtype(source.template)).bits
        size = source.estimated_row_count * len(source.columns.indices) * bits / 8
        if get_memory_limit() / 3 < size < math.inf:
            raise ValueError(
                f"{function_name} requires all rows in memory, which would take about "
                f"{size / 2**30:,.1f} GiB; the limit is a third of the "
                f"{get_memory_limit() / 2**30:,.1f} GiB available. Pass fewer rows, or one npy "
                "file, which is memory-mapped."
            )
    return source.materialize()


def _materialize(data: Any, source: Source, keys: _Keys, function_name: str) -> MaterializedData:
    table = load_table(source, function_name)
    if table.values.ndim > 2:
        raise ValueError(
            f"{function_name} takes one matrix; got a batch of shape {tuple(table.values.shape)}. "
            "Pass one batch element."
        )
    key_columns = keys.columns
    if keys.names and not key_columns:
        labels = table.row_labels[source.labels.index(keys.names[0])] if table.row_labels else []
        key_columns = [_parse_keys(labels) if source.has_text_labels else labels]
    index = data.obs_names if is_anndata(data) else getattr(data, "index", None)
    if hasattr(index, "dtype") and not is_dask(index):
        table = table._replace(row_labels=(index,))
    return MaterializedData(table, key_columns, keys.names, source)


def _as_list(by: Any) -> list[Any]:
    return list(by) if isinstance(by, list | tuple) else [by]


def _is_names(by: Any) -> bool:
    items = _as_list(by)
    return bool(items) and all(isinstance(item, str) for item in items)


def _compute_if_keyed_by_name(data: Any, by: Any) -> Any:
    is_dask_dataframe = is_dask(data) and hasattr(data, "columns")
    return data.compute() if is_dask_dataframe and _is_names(by) else data


def _find_keys(data: Any, by: Any) -> _Keys:
    """Interpret `by`: names of columns in `data`, one array of keys, or several such arrays."""
    if by is None:
        return _Keys()
    items, is_names = _as_list(by), _is_names(by)
    frame = data.obs if is_anndata(data) else data
    if is_eager_dataframe(frame) and (is_names or isinstance(by, Integral)):
        if (keys := _find_key_columns(frame, items)) is not None:
            return keys
    elif is_names and len(items) == 1 and is_paths(data):
        return _Keys(names=(items[0],))
    if isinstance(by, str):
        raise ValueError(
            f"`by` names column {by!r}, which can be read only from one dataframe or from files. "
            "Pass the keys, one for each row."
        )
    if is_dask(by):
        by = by.compute()
    if is_eager_dataframe(by):
        items = [column.to_native() for column in as_dataframe(by).iter_columns()]
    elif not (isinstance(by, list | tuple) and by and getattr(by[0], "shape", ())):
        items = [by]  # one column of keys, not a list of columns
    for column in items:
        check_index_alignment(column, data, "by")
    return _Keys(columns=items)


def _find_key_columns(data: Any, keys: list[Any]) -> _Keys | None:
    """Look up columns or pandas index levels. Return None if `keys` is one key for each row."""
    frame, index = as_dataframe(data), getattr(data, "index", None)
    header, level_names = make_named_columns(frame.columns), getattr(index, "names", ())
    if 1 < len(keys) == len(frame) and not {*header.labels, *level_names}.issuperset(keys):
        return None
    columns, names = [], []
    for key in keys:
        if isinstance(key, str) and key not in header.labels and key in level_names:
            columns.append(data.index.get_level_values(key))
            names.append(key)
        else:
            (column_index,) = header.get_indices(key, "by")
            columns.append(frame[:, column_index].to_native())
            names.append(str(header.labels[column_index]))
    return _Keys(columns, tuple(names))


def _parse_keys(texts: list[str]) -> list[Any]:
    """Parse text keys as integers, unless that would change one, such as "007". "" is missing."""
    distinct = set(texts) - {""}
    are_integers = all(re.fullmatch("0|-?[1-9][0-9]{0,17}", text) for text in distinct)
    parsed = {text: int(text) if are_integers else text for text in distinct}
    return list(map(parsed.get, texts))
