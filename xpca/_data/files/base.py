"""The interface that every file format implements."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from xpca._core.columns import Columns
from xpca._data.dataframe import make_named_columns
from xpca._data.files.sheet_options import Sheet
from xpca._data.files.spreadsheet.columns import ColumnSample
from xpca._data.files.spreadsheet.number_parser import NumberParser, ParseFailure
from xpca._data.vectors import expand_columns
from xpca._lib.errors import import_optional, make_file_error
from xpca._lib.i18n import Message
from xpca._lib.parallel import Job

MAX_LISTED_RANGES = 10


class ReadPlan(NamedTuple):
    """What to read from one file."""

    columns: Columns  # the variables, and then any column of weights
    labels: tuple[str, ...]
    parser: NumberParser
    is_fitting: bool = True  # False if the rows are scored
    # Columns of a spreadsheet that are read, after `labels`, only to find summary labels in them.
    spare_indices: tuple[int, ...] = ()
    is_one_of_many: bool = False  # whether even a small file must be read quickly


class RowBlock(NamedTuple):
    values: np.ndarray  # (n_rows, n_selected_columns)
    row_numbers: Sequence[int]  # in the file, from 1
    labels: tuple[Any, ...] = ()  # a list or an Arrow array for each label column
    failures: Sequence[ParseFailure] = ()

    def get_label_list(self, index: int) -> list[Any]:
        column = self.labels[index]
        return column if isinstance(column, list) else list(column.to_pylist())

    def select_rows(self, mask: np.ndarray) -> "RowBlock":
        indices = np.flatnonzero(mask).tolist()
        labels = tuple(
            [column[index] for index in indices]
            if isinstance(column, list)
            else column.filter(mask)
            for column in self.labels
        )
        row_numbers = [self.row_numbers[index] for index in indices]
        return RowBlock(self.values[mask], row_numbers, labels)


class File(ABC):
    """A table in a file. Opening one keeps no handle and, where possible, reads only its head."""

    path: Path
    sheet: Sheet
    columns: Columns  # all of them
    row_count: int | None  # None until the rows have been counted
    stored_columns: Columns  # only with vector columns: `columns` before they are expanded
    vector_lengths: Mapping[str, int] = MappingProxyType({})  # by vector column
    index_names: tuple[str, ...] = ()  # a dataframe's index, which is not among the columns
    read_cost = 1.0  # nanoseconds for each value
    is_spreadsheet = False  # whether it has a header row, and its labels are always text
    has_header = True
    takes_options = True  # whether the user can pass it as a `Sheet`
    delimiter = ""
    row_unit = "Row"
    description: Message | str = ""  # its encoding, or the sheet that is read

    @cached_property
    def notes(self) -> dict[Message, bool]:
        """How the file was interpreted. The value says whether a note is also a warning."""
        return {}

    def add_note(self, note: Message, *, is_warning: bool = False) -> None:
        self.notes[note] = is_warning

    @abstractmethod
    def iter_blocks(self, plan: ReadPlan, min_rows: int) -> Generator[Job[RowBlock]]:
        """Yield jobs that read the rows in order."""

    def get_dtype(self, columns: Columns) -> np.dtype:
        """Return the dtype in which `columns` are read."""
        return np.dtype(np.float64)

    @property
    def estimated_row_count(self) -> float:
        if self.row_count is None:
            return self.path.stat().st_size / 4 / self.columns.width
        return self.row_count

    @cached_property
    def samples(self) -> list[ColumnSample]:
        """The first cells of each column, and then of each index level and vector column."""
        return [ColumnSample(name, None) for name in self.columns.header or ()]

    def release_samples(self) -> None:
        """Free the first rows, so that memory does not grow with the number of files."""
        vars(self).pop("samples", None)

    def release_contents(self) -> None:  # noqa: B027
        """Free the contents of a format that is loaded whole. They are loaded again to be read."""

    def has_label(self, name: str) -> bool:
        return name in (*(self.columns.header or ()), *self.index_names, *self.vector_lengths)

    def set_columns(self, names: Iterable[object], vector_lengths: Mapping[str, int]) -> None:
        """Set `columns` from the stored `names`, with one column for each element of a vector."""
        self.columns = self.stored_columns = make_named_columns(names)
        self.vector_lengths = vector_lengths
        if vector_lengths:
            self.columns = self.expand_vectors(None, "columns")

    def expand_vectors(self, keys: Sequence[Any] | None, option: str) -> Columns:
        """Select `keys`, which can name stored columns or elements of vectors."""
        names = enumerate(self.stored_columns.header or ())
        lengths = {
            index: self.vector_lengths[name] for index, name in names if name in self.vector_lengths
        }
        return expand_columns(self.stored_columns, lengths, keys, option)

    def is_text_column(self, name: str) -> bool:
        """Return whether the column can hold text."""
        return False

    def get_row_key(self, row_number: int) -> int | str:
        """Return how `skip` and `keep` refer to a row."""
        return row_number

    def describe_row(self, row_number: int, row_offset: int | None) -> str:
        """Locate a row for an error. `row_offset` rows of other files precede this file."""
        index = row_number - 1
        overall = f", which is row {row_offset + index} of all the files" if row_offset else ""
        return f"row {index} of {self.path}{overall} (counting from 0)"


def import_pyarrow(module: str = "pyarrow") -> Any:
    return import_optional(module, extra="cli", purpose="This file format")


def format_row_ranges(row_numbers: Iterable[int]) -> str:
    """Format 1, 2, 3, 7 as "1-3, 7"."""
    ordered = np.array(sorted(row_numbers))
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(ranges[:MAX_LISTED_RANGES]) + (", ..." if ranges[MAX_LISTED_RANGES:] else "")


@contextmanager
def annotate_read_errors(path: Path, location: str = "") -> Iterator[None]:
    """Prefix an error with the path of the file that caused it."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{path}{location}: {error}") from None
    except (ValueError, OSError, EOFError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno:
            raise make_file_error("read", path, error) from None
        is_intact = type(error) is ValueError or isinstance(error, NotImplementedError)
        diagnosis = "" if is_intact else "The file is damaged or truncated. "
        raise ValueError(f"{path}{location}: {diagnosis}{error}") from None
