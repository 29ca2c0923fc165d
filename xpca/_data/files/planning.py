"""Match the columns of several files, and decide how each one is read."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from xpca._core.columns import Columns
from xpca._core.value_checks import format_labels
from xpca._data.files.base import File, ReadPlan, annotate_read_errors
from xpca._data.files.spreadsheet.cells import NumberFormat
from xpca._data.files.spreadsheet.number_parser import FormatEvidence, NumberParser
from xpca._data.files.spreadsheet.screening import RowScreen
from xpca._data.files.spreadsheet.selection import ColumnSelection, get_label_names, select_columns
from xpca._data.read_options import ReadOptions
from xpca._data.streams.chunks import check_no_extra_columns
from xpca._data.vectors import check_vector_length
from xpca._lib.array import get_working_dtype
from xpca._lib.i18n import make_message

MANY_FILES = 8


class FilePlans(NamedTuple):
    selection: ColumnSelection
    screens: list[RowScreen]  # one for each file that has rows
    dtype: np.dtype


def get_known_names(options: ReadOptions) -> list[str]:
    """Return the column names in `options`. A row of numbers that holds them is a header."""
    keys = options.columns if isinstance(options.columns, Iterable) else ()
    names = [keys] if isinstance(keys, str) else list(keys)
    model_names = options.model_columns.names if options.model_columns else None
    others = (
        *get_label_names(options),
        *options.passthrough,
        *options.exclude,
        options.weight_column,
    )
    return [name for name in (*names, *others, *(model_names or ())) if isinstance(name, str)]


def plan_files(
    files: Iterable[File], options: ReadOptions, file_count: int, *, is_transposed: bool
) -> FilePlans:
    """Select columns from the first file that has rows, and find them in the others."""
    matched: list[tuple[File, Columns]] = []
    evidence, row_offset = FormatEvidence(), 0
    for file in _skip_empty_files(files):
        location = f", which starts at row {row_offset} of all the files" if row_offset > 0 else ""
        with annotate_read_errors(file.path, location):
            if not matched:
                first, selection = file, select_columns(file, options)
                columns = selection.variables
            else:
                columns = _match_columns(file, first, selection, options)
            columns = _add_weight_column(columns, options)
            _add_evidence(evidence, file, columns)
        if matched:
            file.release_samples()
            file.release_contents()
        matched.append((file, columns))
        row_offset = -1 if file.row_count is None or row_offset < 0 else row_offset + file.row_count

    selection = _select_shared_labels(selection, [file for file, _ in matched], options)
    used_decimals, screens = set[str](), []
    for file, columns in matched:
        parser = NumberParser(
            evidence,
            used_decimals,
            delimiter=file.delimiter,
            decimal=file.sheet.decimal,
            na_values=list(map(str, file.sheet.na_values)),
            allow_missing=options.missing != "raise",
            allow_mixed_percent=is_transposed,
        )
        text_labels = tuple(
            name for name in selection.labels if file.has_label(name) and file.is_text_column(name)
        )
        has_same_layout = file.is_spreadsheet and file.columns == first.columns
        plan = ReadPlan(
            columns,
            labels=selection.labels if options.keep_labels else text_labels,
            parser=parser,
            is_fitting=options.model_columns is None and not is_transposed,
            spare_indices=selection.spare_indices if has_same_layout and not is_transposed else (),
            is_one_of_many=file_count > MANY_FILES,
        )
        screens.append(RowScreen(file, plan, () if is_transposed else text_labels))
    _note_number_format(first, screens[0].plan)
    dtypes = (get_working_dtype(np.empty(0, file.get_dtype(columns))) for file, columns in matched)
    return FilePlans(selection, screens, np.result_type(*set(dtypes)))


def _skip_empty_files(files: Iterable[File]) -> Iterable[File]:
    """Yield the files that have rows, or else the first. Others can lack columns or types."""
    first, has_rows = None, False
    for file in files:
        first = first or file
        if file.row_count != 0:
            has_rows = True
            yield file
    if first and not has_rows:
        yield first


def _match_columns(
    file: File, first: File, selection: ColumnSelection, options: ReadOptions
) -> Columns:
    variables, header = selection.variables, file.columns.header
    if bool(header) != bool(variables.header):
        raise ValueError(f"The file cannot be matched to {first.path}: only one has column names.")
    if not header:
        if file.columns.width != variables.width:
            raise ValueError(
                f"Expected {variables.width} columns, as in {first.path}; got {file.columns.width}."
            )
        return variables
    for name, length in file.vector_lengths.items():
        check_vector_length(name, length, variables)
    if missing := sorted({*(variables.names or ())} - {*header}):
        raise ValueError(f"The file lacks columns of {first.path}: {format_labels(missing)}.")
    columns = file.columns.select(variables.names)
    if options.columns is None and options.model_columns is None and not first.vector_lengths:
        known = [*(variables.header or ()), *selection.labels]
        check_no_extra_columns(header, known, str(first.path))
    return columns


def _add_weight_column(columns: Columns, options: ReadOptions) -> Columns:
    if options.weight_column is None:
        return columns
    if not columns.header:
        raise ValueError("`sample_weight` names a column, but the file has no column names.")
    indices = [*columns.indices, *columns.get_indices(options.weight_column, "sample_weight")]
    return columns._replace(selected=tuple(dict.fromkeys(indices)))


def _add_evidence(evidence: FormatEvidence, file: File, columns: Columns) -> None:
    is_text = list(map(file.is_text_column, columns.names or ()))
    if not any(is_text):
        return
    markers, samples = {*map(str, file.sheet.na_values)}, file.samples
    cells = [
        samples[index].present if has_text else []
        for index, has_text in zip(columns.indices, is_text, strict=True)
    ]
    if markers:
        cells = [[cell for cell in column if cell not in markers] for column in cells]
    if file.sheet.decimal:  # the file's separators say nothing about the other files
        own = FormatEvidence()
        own.add_columns(cells)
        evidence.percent_columns |= own.percent_columns
        return
    evidence.add_columns(cells)
    if not evidence.decimal_counts:
        unselected = FormatEvidence()
        indices = {*range(len(samples))} - {*columns.indices}
        unselected.add_columns([samples[index].present for index in indices])
        evidence.suggests_decimal_comma |= file.delimiter == ";" or "," in unselected.decimal_counts


def _select_shared_labels(
    selection: ColumnSelection, files: list[File], options: ReadOptions
) -> ColumnSelection:
    """Keep the labels that every file has. A label that names the rows must be among them."""
    # The first slice of a dataframe has a default index, which is only a label beside the others.
    index_names = next((file.index_names for file in files if file.index_names), ())
    if index_names and not files[0].index_names and all(map(files[0].has_label, index_names)):
        labels = tuple(dict.fromkeys([*index_names, *selection.labels]))
        selection = selection._replace(
            labels=labels, key_labels=selection.key_labels or index_names
        )
    if not options.keep_labels:
        return selection
    for file in files:
        for name in *selection.key_labels, *options.passthrough:
            if not file.has_label(name):
                raise ValueError(f"{file.path}: The file lacks the label column {name!r}.")
    labels = tuple(name for name in selection.labels if all(file.has_label(name) for file in files))
    return selection._replace(labels=labels)


def _note_number_format(file: File, plan: ReadPlan) -> None:
    number_format: NumberFormat = plan.parser.detect_format()
    if number_format.decimal == ",":
        file.add_note(make_message("Commas are read as decimal separators."))
    if number_format.has_thousands and not file.sheet.decimal:
        example = "1,234" if number_format.decimal == "." else "1.234"
        file.add_note(make_message("Numbers such as {} are read as thousands.", example))
    if indices := sorted(plan.parser.evidence.percent_columns):
        names = ", ".join(str(plan.columns.labels[index]) for index in indices)
        file.add_note(make_message("Percentages are read as fractions: {}.", names))
