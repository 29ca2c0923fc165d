"""Files whose values are held in memory as one matrix."""

from abc import abstractmethod
from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np

from xpca._data.arrays import as_real_array
from xpca._data.dataframe import make_named_columns
from xpca._data.files.base import File, ReadPlan, RowBlock, annotate_read_errors
from xpca._data.files.sheet_options import Sheet
from xpca._data.files.spreadsheet.cells import format_cell
from xpca._data.files.spreadsheet.columns import ColumnSample
from xpca._data.streams.base import choose_chunk_rows
from xpca._lib.array import is_sparse
from xpca._lib.chunking import split_range
from xpca._lib.i18n import make_message
from xpca._lib.parallel import Job


class MatrixFile(File):
    @abstractmethod
    def load_matrix(self) -> Any:
        """Return a dense or sparse matrix with one column for each name in the header."""

    def get_labels(self, name: str, values: np.ndarray, rows: slice) -> list[str]:
        (index,) = self.columns.get_indices(name, "label")
        return list(map(format_cell, values[:, index].tolist()))

    def iter_blocks(self, plan: ReadPlan, min_rows: int) -> Generator[Job[RowBlock]]:
        matrix = self.load_matrix()
        matrix = matrix.tocsr() if is_sparse(matrix) else matrix

        def read_block(rows: slice) -> RowBlock:
            with annotate_read_errors(self.path):
                values = as_real_array(
                    matrix[rows].toarray() if is_sparse(matrix) else matrix[rows]
                )
            labels = tuple(self.get_labels(name, values, rows) for name in plan.labels)
            values = values[:, plan.columns.indices]
            if values.dtype.kind not in "iu":  # integers are checked before they are rounded
                values = values.astype(np.float64, copy=False)
            return RowBlock(values, range(rows.start + 1, rows.stop + 1), labels)

        row_bytes = 8 * matrix.shape[1]
        height = choose_chunk_rows(row_bytes, min_rows)
        for rows in split_range(matrix.shape[0], size=height):
            yield Job(partial(read_block, rows), height * row_bytes)


class TransposedFile(MatrixFile):
    """A file with samples in columns. Its row labels name the variables."""

    row_unit = "Sample"

    def __init__(
        self, file: File, values: np.ndarray, names: list[str], samples: list[str], label: str
    ) -> None:
        """`values` has shape (n_variables, n_samples), and `label` names the sample labels."""
        # Numbers refer to the rows of the file, and labels to the samples.
        skip = [item for item in file.sheet.skip if isinstance(item, str)]
        keep = [item for item in file.sheet.keep if isinstance(item, str)]
        self.path, self.sheet = file.path, Sheet(file.path, skip=skip, keep=keep)
        self.description, self._values, self._labels = file.description, values.T, samples
        self.columns, self.index_names = make_named_columns(names), (label,)
        self.row_count = len(samples)
        self.notes.update(file.notes)
        self.add_note(make_message("Transposed: each column of the file is a sample."))
        self.samples = [*(ColumnSample(name, None) for name in names), ColumnSample(label, samples)]

    def load_matrix(self) -> np.ndarray:
        return self._values

    def get_labels(self, name: str, values: np.ndarray, rows: slice) -> list[str]:
        if name in self.index_names:
            return self._labels[rows]
        return super().get_labels(name, values, rows)

    def is_text_column(self, name: str) -> bool:
        return name in self.index_names

    def get_row_key(self, row_number: int) -> str:
        return self._labels[row_number - 1]

    def describe_row(self, row_number: int, row_offset: int | None) -> str:
        return f"sample {self._labels[row_number - 1]!r} of {self.path}"
