"""Select the variables and the label columns of a file."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xpca._core.columns import ColumnKeys, Columns
from xpca._core.value_checks import format_labels
from xpca._data.files.base import File
from xpca._data.files.spreadsheet.columns import (
    ColumnSample,
    Role,
    classify_columns,
    find_unnamed_identifier,
    has_merged_cells,
    select_key_labels,
)
from xpca._data.read_options import MODEL_OPTION_NAME, ReadOptions
from xpca._data.vectors import check_vector_length
from xpca._lib.i18n import Message, make_message

MAX_SPARE_COLUMNS = 8


class ColumnSelection(NamedTuple):
    variables: Columns
    labels: tuple[str, ...] = ()  # every identifying column, in the order of the file
    key_labels: tuple[str, ...] = ()  # those that name a row
    merged_labels: tuple[str, ...] = ()  # those in which an empty cell repeats the one above
    spare_indices: tuple[int, ...] = ()  # other columns in which a summary can be labeled
    detected_label: str = ""  # a key label that the user did not name or rule out


def get_label_names(options: ReadOptions) -> tuple[str, ...]:
    label = options.label
    return () if label is None else (label,) if isinstance(label, str) else tuple(label)


def select_columns(file: File, options: ReadOptions) -> ColumnSelection:
    columns, header, model_columns = file.columns, file.columns.header, options.model_columns
    keys, option = options.columns, "columns"
    if model_columns and model_columns.header and header:
        keys, option = model_columns.names, MODEL_OPTION_NAME
    label_names = get_label_names(options)
    requested = {
        *_resolve_names(file, label_names, "label"),
        *_resolve_names(file, options.passthrough, "passthrough"),
    }
    excluded = {
        *_resolve_names(file, options.exclude, "exclude"),
        *options.reserved_columns,
    } - requested
    if file.vector_lengths:
        columns, keys = _select_vectors(file, keys, option, {*requested, *excluded}, model_columns)
    else:
        columns = columns.select(keys, option)
    if not header:
        return ColumnSelection(columns)

    samples = file.samples
    roles = classify_columns(samples[: len(header)])
    for sample in samples[len(header) :]:  # index levels and vector columns
        (role,) = classify_columns([sample])
        roles.append(Role.CODE if role in (Role.VARIABLE, Role.EMPTY) else role)
    available = [index for index, each in enumerate(samples) if each.name not in excluded]
    if keys is None:
        candidates = [index for index in available if samples[index].name not in requested]
        variables = _select_variables(file, samples, roles, candidates, options)
    else:
        variables = [index for index in columns.indices if header[index] not in options.exclude]
    if not variables:
        raise ValueError("The table has no column of numbers.")
    columns = columns._replace(
        selected=None if variables == [*range(len(header))] else tuple(variables)
    )

    unused = sorted({*available} - {*variables})
    detected = [
        index
        for index in unused
        if roles[index] not in (Role.VARIABLE, Role.EMPTY, Role.OPAQUE)
        and not samples[index].is_long_text
    ]
    if option == MODEL_OPTION_NAME and not (detected or requested) and 0 in unused and header[0]:
        detected = [0]  # a first column that a model does not use helps to identify the scores
    named = [index for index, each in enumerate(samples) if each.name in requested]
    indices = [index for index in named if samples[index].name or roles[index] is not Role.EMPTY]
    if file.index_names:  # even one that cannot be formatted, which is then an error
        indices += range(len(header), len(header) + len(file.index_names))
    indices = sorted({*detected, *indices}, key=lambda index: (index < len(header), index))
    labels = {samples[index].name: index for index in reversed(indices)}
    names = tuple(dict.fromkeys(samples[index].name for index in indices))

    leading = [labels[name] for name in names if labels[name] < min(variables)]
    merged = tuple(
        samples[index].name
        for index in leading[:-1]
        if has_merged_cells(samples[index], samples[leading[-1]])
    )
    key_labels = label_names or select_key_labels(
        {
            name: (roles[labels[name]], _get_label_cells(samples[labels[name]], name in merged))
            for name in names
            if labels[name] in detected
        }
    )
    detected_label = ""
    if keys is None:
        if key_labels and not label_names and key_labels[0] in header:
            detected_label = key_labels[0]
        for index in unused:
            name = samples[index].name
            if index < len(header) and name not in {detected_label, *requested}:
                _note_excluded_column(file, samples[index], roles[index])
    spare = [
        index
        for index in unused
        if index not in indices and (roles[index] is Role.EMPTY or index == 0)
    ]
    return ColumnSelection(
        variables=columns,
        labels=names,
        key_labels=key_labels,
        merged_labels=merged,
        spare_indices=tuple(spare[:MAX_SPARE_COLUMNS]),
        detected_label=detected_label,
    )


def _select_vectors(
    file: File,
    keys: ColumnKeys | None,
    option: str,
    unavailable: set[str],
    model_columns: Columns | None,
) -> tuple[Columns, ColumnKeys | None]:
    """Return the columns for `keys`, and the keys. By default, vector columns are the data."""
    if keys is None:
        available = [name for name in file.stored_columns.header or () if name not in unavailable]
        vectors = [name for name in available if name in file.vector_lengths]
        others = [name for name in available if name not in vectors]
        if not vectors:
            raise ValueError("The vector columns are excluded. List the variables in `columns`.")
        if others and len(vectors) > 1:
            raise ValueError(
                f"The data has several vector columns: {format_labels(vectors)}. Select the "
                "variables with `columns`."
            )
        if others:
            note = make_message(
                "The vector column {!r} is used as the data; excluded: {}.",
                vectors[0],
                format_labels(others),
            )
            file.add_note(note, is_warning=True)
        keys = vectors
    for name, length in file.vector_lengths.items() if model_columns else ():
        check_vector_length(name, length, model_columns or file.columns)
    key_list = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    return file.expand_vectors(key_list, option), key_list


def _resolve_names(file: File, names: Sequence[str], option: str) -> Sequence[str]:
    """Check that the file has these columns or index levels."""
    file.columns.get_indices([name for name in names if not file.has_label(name)], option)
    return names


def _select_variables(
    file: File,
    samples: Sequence[ColumnSample],
    roles: Sequence[Role],
    candidates: Sequence[int],
    options: ReadOptions,
) -> list[int]:
    variables = []
    for index in candidates:
        sample, role = samples[index], roles[index]
        # Values can start below the sampled rows.
        may_start_later = role is Role.EMPTY and sample.name and not sample.is_complete
        if role is Role.VARIABLE or (may_start_later and options.missing != "raise"):
            if not sample.name:
                raise ValueError(
                    f"Column {index + 1} has numbers but no name. Name it, or select the "
                    "variables with `columns`."
                )
            variables.append(index)
    if not file.has_header and options.label is None and options.model_columns is None:
        name = find_unnamed_identifier(samples, roles)
        if any(samples[index].name == name for index in variables):
            raise ValueError(
                f"The file has no header, and column {name!r} could be an ID or a variable. Pass "
                f"`label={name!r}`, or list the variables in `columns`."
            )
    return variables


def _get_label_cells(sample: ColumnSample, is_merged: bool) -> list[object]:
    cells = list(sample.cells or ())
    return fill_merged_cells(cells, "") if is_merged else cells


def fill_merged_cells(cells: list[object], previous: object) -> list[object]:
    """Replace each empty cell with the nearest one above it."""
    filled = []
    for cell in cells:
        if cell is not None and cell != "" and cell == cell:
            previous = cell
        filled.append(previous)
    return filled


def _note_excluded_column(file: File, sample: ColumnSample, role: Role) -> None:
    if not sample.name:  # a spare column, or the index of a dataframe
        return
    reasons: dict[Role, Message] = {
        Role.EMPTY: make_message("it is empty"),
        Role.TEXT: make_message("it holds text"),
        Role.TIME: make_message("it holds years or dates"),
        Role.CODE: make_message("it holds codes"),
        Role.ROW_NUMBER: make_message("it only numbers the rows"),
        Role.OPAQUE: make_message("its type is not numeric"),
    }
    if role is Role.EMPTY and not sample.is_complete:
        reasons[role] = make_message("its first {:,} rows are empty", len(sample.cells or ()))
    note = make_message("Column {!r} is not a variable: {}.", sample.name, reasons[role])
    file.add_note(note, is_warning=True)
