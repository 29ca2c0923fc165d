"""Read the input of `analyze` as one table in host memory, with its label columns."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xpca._analysis.common.panel import Keys, encode_keys, encode_labels
from xpca._core.columns import ColumnKey, Columns
from xpca._data.files.source import FileSource
from xpca._data.files.spreadsheet.cells import format_cell, to_cell
from xpca._data.materialize import load_table, materialize_for_fit
from xpca._data.open import is_eager_dataframe, is_paths
from xpca._data.read_options import ReadOptions
from xpca._data.table import Table
from xpca._fit.options import DataLike, FitConfig
from xpca._lib.array import is_sparse, take_columns, to_host
from xpca._lib.errors import ReadingWarning, suppress_warnings
from xpca._lib.i18n import Message, make_message
from xpca._report.options import AnalysisOptions
from xpca._report.selection import ColumnLists, Selection, Variables, read_header


class Dataset(NamedTuple):
    table: Table  # may have more columns than `variables`, such as the target
    variables: Variables
    # Every identifying column as text. With no key, the first has row numbers and an empty name.
    label_columns: dict[str, list[str]]
    key_names: tuple[str, ...]  # the label columns that together name a row
    groups: Keys | None
    periods: Keys | None
    notes: list[Message]
    paths: list[Path]


class _Contents(NamedTuple):
    table: Table
    label_columns: dict[str, list[str]]
    key_names: tuple[str, ...]
    notes: list[Message]
    paths: list[Path]


def read_dataset(data: DataLike, config: FitConfig, options: AnalysisOptions) -> Dataset:
    has_header = is_paths(data) or is_eager_dataframe(data)
    lists = ColumnLists(lambda: read_header(data) if has_header else ())
    by_name, by_symbol = lists.plan(Selection(config.columns, options.exclude))
    target = options.target
    if target is not None and by_name.columns is not None and target not in by_name.columns:
        by_name = by_name._replace(columns=[*by_name.columns, target])

    with suppress_warnings(ReadingWarning):  # The notes report the same.
        if has_header:
            contents = _read_labeled(data, config, options, by_name, lists.split(options.label))
        else:
            contents = _read_unlabeled(data, config, options, by_name.columns)
            by_symbol = by_symbol._replace(exclude=[*by_name.exclude, *by_symbol.exclude])
    table = contents.table.without_wrapper()
    if not is_sparse(table.values):
        table = table._replace(values=to_host(table.values))

    candidates = table.columns
    if target is not None:
        candidates.get_variable_indices(target, "target")
        others = [label for label in candidates.labels if label != target]
        if not others:
            raise ValueError(f"There is no variable other than `target={target!r}`.")
        candidates = candidates.select(others)
    label_columns, key_names = contents.label_columns, contents.key_names
    groups = _read_keys(options.group, "group", contents)
    periods = _read_keys(options.rank_by, "rank_by", contents)
    if options.label is None and {keys.title for keys in (groups, periods) if keys} >= {*key_names}:
        key_names = key_names if _are_unique(label_columns, key_names) else ()
    if not key_names and "" not in label_columns:
        row_numbers = [str(row + 1) for row in range(table.values.shape[0])]
        label_columns = {"": row_numbers, **label_columns}
    return Dataset(
        table=table._replace(row_labels=()),
        variables=lists.select_variables(candidates, by_symbol, config.flip),
        label_columns=label_columns,
        key_names=key_names,
        groups=groups,
        periods=periods,
        notes=contents.notes,
        paths=contents.paths,
    )


def select_table_columns(table: Table, labels: Sequence[ColumnKey]) -> Table:
    """Return `table` with only the variables `labels`, without a copy where possible."""
    columns = table.columns
    if list(labels) == list(columns.labels):
        return table
    if table.has_unselected_columns or columns.selected is None:
        return table.with_columns(columns.select(labels))
    if columns.names is not None:
        return table.with_columns(Columns(len(columns.names), columns.names).select(labels))
    indices = columns.get_variable_indices(labels, "columns")
    values = table.values
    values = values[:, indices] if is_sparse(values) else take_columns(values, indices)
    return table._replace(values=values, columns=columns.select(labels), integer_ranges=None)


def _read_labeled(
    data: Any,
    config: FitConfig,
    options: AnalysisOptions,
    selection: Selection,
    label: list[str] | None,
) -> _Contents:
    """Read files or a dataframe. One reader serves both, so the same content gives the same."""
    key_columns = [keys for keys in (options.group, options.rank_by) if isinstance(keys, str)]
    read_options = ReadOptions(
        columns=selection.columns,
        exclude=tuple(selection.exclude),
        label=label,
        passthrough=tuple(dict.fromkeys(key_columns)),
        keep_labels=True,
        weights=config.sample_weight,
        missing=config.missing,
    )
    source = FileSource(data, read_options)
    table = load_table(source, "analyze")
    names = map(_get_display_name, source.labels)
    label_columns = dict(zip(names, map(_to_texts, table.row_labels), strict=True))
    return _Contents(
        table=table,
        label_columns=label_columns,
        key_names=tuple(map(_get_display_name, source.key_labels)),
        notes=list(source.describe_reading()),
        paths=[path.absolute() for path in source.paths],
    )


def _read_unlabeled(
    data: Any, config: FitConfig, options: AnalysisOptions, columns: Any
) -> _Contents:
    """Read any other source, such as an array or chunks."""
    if options.label is not None:
        raise ValueError(
            f"`label={options.label!r}` names a column, but only a dataframe or a file has one."
        )
    table = materialize_for_fit(
        data, columns, config.sample_weight, config.missing, "analyze"
    ).table
    label_columns = {"": _to_texts(table.row_labels[-1])} if table.row_labels else {}
    origin = make_message("rows are numbered from 1")
    if label_columns:
        origin = make_message("row labels are from the index")
    row_count, variable_count = table.values.shape[0], len(table.columns.indices)
    return _Contents(
        table=table,
        label_columns=label_columns,
        key_names=tuple(label_columns),
        notes=[make_message("{:,} rows, {:,} variables; {}.", row_count, variable_count, origin)],
        paths=[],
    )


def _read_keys(keys: Any, argument_name: str, contents: _Contents) -> Keys | None:
    """Encode `keys`, which is a column name or one value for each row."""
    if keys is None:
        return None
    if not isinstance(keys, str):
        name = getattr(keys, "name", None)
        title = name if isinstance(name, str) and name else argument_name
        encoded = encode_keys(keys, contents.table.values.shape[0], argument_name, title)
    elif keys in contents.label_columns:
        encoded = encode_labels(contents.label_columns[keys], keys)
    else:
        raise ValueError(
            f"`{argument_name}={keys!r}` names a column, but only a dataframe or a file has one. "
            "Pass one value for each row."
        )
    if not encoded.names:
        raise ValueError(f"`{argument_name}`: every value of {encoded.title!r} is missing.")
    return encoded


def _are_unique(label_columns: dict[str, list[str]], names: Sequence[str]) -> bool:
    """Return whether the columns `names` identify every row, which a class column does not."""
    keys = list(zip(*(label_columns[name] for name in names), strict=True))
    return len(set(keys)) == len(keys)


def _get_display_name(name: str) -> str:
    """Replace the reader's names for the unnamed levels of a dataframe's index."""
    match = re.fullmatch(r"__index_level_(\d+)__", name)
    if match is None:
        return name
    return "" if match[1] == "0" else f"level_{match[1]}"


def _to_texts(labels: Iterable[Any]) -> list[str]:
    return [label if type(label) is str else format_cell(to_cell(label)) for label in labels]
