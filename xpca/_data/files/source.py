"""One or more files as a single table, with their columns matched by name."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from xpca._core.value_checks import format_labels
from xpca._core.weights import check_weight_shape
from xpca._data.files.base import File, RowBlock, annotate_read_errors
from xpca._data.files.dataframe import DataFrameFile
from xpca._data.files.discovery import FileListing, discover_files, open_file
from xpca._data.files.integers import extend_ranges, find_large_integers
from xpca._data.files.matrix import TransposedFile
from xpca._data.files.npy import NpyFile
from xpca._data.files.planning import MANY_FILES, get_known_names, plan_files
from xpca._data.files.sheet_options import Sheet
from xpca._data.files.spreadsheet.cells import format_cell
from xpca._data.files.spreadsheet.columns import SAMPLE_ROW_COUNT
from xpca._data.files.spreadsheet.dialect import SCORED_ROW_COUNT
from xpca._data.files.spreadsheet.failures import MAX_FAILURE_COUNT, make_failure_error
from xpca._data.files.spreadsheet.screening import RowScreen
from xpca._data.files.spreadsheet.selection import fill_merged_cells, get_label_names
from xpca._data.read_options import ReadOptions
from xpca._data.streams.base import ChunkOptions, LocalChunkSource
from xpca._data.table import Table
from xpca._data.vectors import get_vector_name
from xpca._lib.array import get_working_dtype
from xpca._lib.errors import LabelColumnWarning, ReadingWarning, suppress_warnings, warn
from xpca._lib.i18n import Message, make_message
from xpca._lib.memory import get_memory_limit
from xpca._lib.parallel import Job
from xpca._lib.paths import expand_path
from xpca._lib.progress import ProgressCallback, ignore_progress

MAX_NOTES = 20  # about files other than the first


class FileSource(LocalChunkSource):
    """Reads paths, or one dataframe that is to be interpreted as a file would be."""

    row_count: int | None
    labels: tuple[str, ...]  # every identifying column; `Table.row_labels` has their values
    key_labels: tuple[str, ...]  # those that name a row

    def __init__(self, data: Any, options: ReadOptions, *, is_transposed: bool = False) -> None:
        self.options = options
        if isinstance(data, str | list | tuple) or hasattr(data, "__fspath__"):
            self._listing = discover_files(data)
            files = _open_files(self._listing.sheets, options)
        else:
            self._listing, files = FileListing([], [], []), iter([DataFrameFile(data)])
        self.paths = list(map(expand_path, self._listing.sheets))
        plans = plan_files(files, options, len(self.paths), is_transposed=is_transposed)
        self._selection, self._screens, self._dtype = plans.selection, plans.screens, plans.dtype
        self._files = [screen.file for screen in self._screens]
        self.labels, self.key_labels = self._selection.labels, self._selection.key_labels
        first, variables = self._files[0], self._selection.variables
        self.has_text_labels, self.read_cost = first.is_spreadsheet, first.read_cost
        with annotate_read_errors(first.path):
            empty = np.empty((0, len(variables.indices)), self._dtype)
            table = options.read_table(Table(empty, variables))
        self.columns, self.template = table.columns, table.values
        counts = [file.row_count for file in self._files]
        self.row_count = None if None in counts else sum(filter(None, counts))
        self._integer_ranges = find_large_integers(first, variables)
        self._has_warned = False

    @property
    def estimated_row_count(self) -> float:
        if self.row_count is None:
            return sum(file.estimated_row_count for file in self._files)
        return self.row_count

    @property
    def vector_name(self) -> str | None:
        """The name of the vector column that holds all the variables, if there is one."""
        name = get_vector_name(self.columns.names)
        return name if name in self._files[0].vector_lengths else None

    @property
    def index_names(self) -> tuple[str, ...]:
        """Those of `labels` that are levels of a saved index."""
        return tuple(
            name for name in self.labels if any(name in file.index_names for file in self._files)
        )

    @property
    def is_zero_copy(self) -> bool:
        file = self._files[0]
        is_plain = not (file.sheet.na_values or file.sheet.skip)
        return len(self._files) == 1 and isinstance(file, NpyFile) and is_plain

    def materialize(self, progress: ProgressCallback = ignore_progress) -> Table:
        file, variables = self._files[0], self._selection.variables
        if not (self.is_zero_copy and isinstance(file, NpyFile) and file.row_count):
            return super().materialize(progress)
        if self.options.weights is not None:
            check_weight_shape(tuple(self.options.weights.shape), (file.row_count,))
        self._emit_warnings()
        table = self.options.read_table(Table(file.map_array(), variables).with_columns(variables))
        return table._replace(
            locate_row=lambda row: file.describe_row(row + 1, 0),
            weights=self.options.weights,
            missing=self.options.missing,
        )

    def iter_chunks(self, chunk_options: ChunkOptions) -> Generator[Job[Table]]:
        # The label above each empty merged cell is known only if the blocks are read in order.
        merged = self._selection.merged_labels if self.options.keep_labels else ()
        row_offset: int | None = 0
        for screen in self._screens:
            previous_labels: dict[str, object] = dict.fromkeys(merged, "")
            for job in screen.file.iter_blocks(screen.plan, chunk_options.min_rows):
                load = partial(self._load_table, job.run, screen, row_offset, previous_labels)
                yield Job(load, job.size, job.on_calling_thread or bool(merged))
            row_count = screen.file.row_count
            row_offset = None if row_offset is None or row_count is None else row_offset + row_count

    def _load_table(
        self,
        read_block: Callable[[], RowBlock],
        screen: RowScreen,
        row_offset: int | None,
        previous_labels: dict[str, object],
    ) -> Table:
        block = screen.screen_block(read_block())
        if block is None:
            raise self._make_failure_error()
        variables, values, weights = self._selection.variables, block.values, None
        if (weight_column := self.options.weight_column) is not None:
            weights = values[:, (screen.plan.columns.names or ()).index(weight_column)]
            values = values[:, : len(variables.indices)]
        if get_working_dtype(values) != self._dtype:
            values = values.astype(self._dtype)
        labels = list(block.labels[: len(self.labels)]) if self.options.keep_labels else []
        for name, previous in previous_labels.items():
            if name in self.labels and len(values):
                index = self.labels.index(name)
                labels[index] = fill_merged_cells(block.get_label_list(index), previous)
                previous_labels[name] = labels[index][-1]
        locate_row = partial(_locate_row, screen.file, block.row_numbers, row_offset)
        table = Table(
            values,
            variables,
            locate_row=locate_row,
            row_labels=tuple(labels),
            weights=weights,
            integer_ranges=extend_ranges(self._integer_ranges, values),
        )
        return self.options.read_table(table)

    def _make_failure_error(self) -> ValueError:
        failures = []
        for screen in self._screens:
            failures += screen.run_audit().failures
            if len(failures) >= MAX_FAILURE_COUNT:
                break
        return make_failure_error(failures)

    def map_chunks(self, *arguments: Any, **options: Any) -> Generator[Any]:
        yield from super().map_chunks(*arguments, **options)
        for screen in self._screens:
            screen.check_totals()
        self._emit_warnings()

    def _emit_warnings(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        if label := self._selection.detected_label:
            warn(
                f"Column {label!r} of {self._files[0].path} is read as row labels, not as a "
                "variable. List the variables in `columns` to change this or to silence it.",
                LabelColumnWarning,
            )
        is_selected = self.options.columns is not None or self.options.model_columns is not None
        if self._listing.partition_keys and not is_selected:
            warn(
                f"{format_labels(self._listing.partition_keys)} occurs only in directory names, "
                "and is not a variable. List the variables in `columns` to silence this.",
                LabelColumnWarning,
            )
        for note in self._describe_ignored_files():
            warn(str(note), ReadingWarning)
        for file in self._files:
            for note, is_warning in file.notes.items():
                if is_warning:
                    warn(f"{file.path}: {note}", ReadingWarning)

    def _describe_ignored_files(self) -> list[Message]:
        names = format_labels(list(map(str, self._listing.ignored)))
        note = make_message(
            "Files that hold numbers but are not read, or not read twice: {}.", names
        )
        return [note] if self._listing.ignored else []

    def describe_reading(self) -> list[Message]:
        """Return notes on how the data was interpreted. They are complete after one pass."""
        first, paths = self._files[0], self.paths
        labels = make_message("rows are numbered from 1")
        if {*self.key_labels} & {"", *first.index_names} and not first.takes_options:
            labels = make_message("row labels are from the index")
        elif self.key_labels:
            labels = make_message("row labels are from column {}", format_labels(self.key_labels))
        row_count, variable_count = self.row_count or 0, len(self.columns.indices)
        summary = make_message("{:,} rows, {:,} variables; {}.", row_count, variable_count, labels)
        if paths:
            origin: Message | Path = (
                make_message("{:,} files", len(paths)) if paths[1:] else paths[0]
            )
            if first.description:
                origin = make_message("{} ({})", origin, first.description)
            summary = make_message("Read {}: {}", origin, summary)
        others = [
            make_message("{}: {}", file.path.name, note)
            for file in self._files[1:]
            for note, is_warning in file.notes.items()
            if is_warning
        ]
        return [summary, *first.notes, *self._describe_ignored_files(), *others[:MAX_NOTES]]


def _locate_row(file: File, row_numbers: Any, row_offset: int | None, row: int) -> str:
    return file.describe_row(row_numbers[row], row_offset)


def _open_files(sheets: list[Sheet], options: ReadOptions) -> Iterator[File]:
    known_names, max_rows = get_known_names(options), SAMPLE_ROW_COUNT
    for sheet in sheets:
        file = (
            _open_transposed(sheet, options)
            if sheet.transpose
            else open_file(sheet, known_names, max_rows)
        )
        if file.row_count != 0 and len(sheets) > MANY_FILES:  # the columns are now decided
            max_rows = SCORED_ROW_COUNT
        yield file


def _open_transposed(sheet: Sheet, options: ReadOptions) -> TransposedFile:
    label = next(iter(get_label_names(options)), None)
    source = FileSource(
        replace(sheet, transpose=False),
        ReadOptions(label=label, keep_labels=True, missing="drop"),
        is_transposed=True,
    )
    if 8 * source.estimated_row_count * len(source.columns.indices) > get_memory_limit() / 3:
        raise ValueError(f"{sheet}: `transpose=True` would need over a third of the memory.")
    with suppress_warnings(LabelColumnWarning, ReadingWarning):  # its notes are copied
        table = source.materialize()
    values = table.select_columns()
    names = [f"X{index + 1}" for index in range(len(values))]
    if source.key_labels and len(values):
        keys = [table.row_labels[source.labels.index(name)] for name in source.key_labels]
        names = [" ".join(map(format_cell, cells)) for cells in zip(*keys, strict=True)]
    with annotate_read_errors(source.paths[0]):
        samples = list(map(str, table.columns.labels))
        return TransposedFile(source._files[0], values, names, samples, label or "sample")
