"""Parquet files, with row groups of any size."""

from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from xpca._data.files.arrow import ColumnarFile
from xpca._data.files.base import ReadPlan, RowBlock, annotate_read_errors, import_pyarrow
from xpca._data.files.sheet_options import Sheet
from xpca._data.frames.arrow import copy_arrow_column
from xpca._data.streams.base import CHUNK_BYTES, choose_chunk_rows
from xpca._lib import threads
from xpca._lib.chunking import split_range
from xpca._lib.parallel import Job

BUFFER_BYTES = 2**16  # for each column. Without a buffer, Arrow reads a whole row group at once.
# Reading in batches holds up to 3 MB of pages for each column. A row group up to this size takes
# less memory, and less time, when it is read whole, a few columns at a time.
MAX_WHOLE_GROUP_ROWS = 2**17
MAX_WHOLE_GROUP_BYTES = 2**25  # for vector or text variables, which are read in one call
MIN_VALUES_PER_CALL = 2**17  # each call into Arrow has a fixed cost


class ParquetFile(ColumnarFile):
    read_cost = 3.0

    def __init__(self, path: Path, sheet: Sheet) -> None:
        self.path = path
        with self._open() as file:
            super().__init__(path, sheet, file.schema_arrow, file.metadata.num_rows)

    def iter_blocks(self, plan: ReadPlan, min_rows: int) -> Generator[Job[RowBlock]]:
        with annotate_read_errors(self.path), self._open() as file:
            metadata = file.metadata
        sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        names, label_bytes = plan.columns.names or (), self.estimate_label_bytes(plan)
        max_size = max(sizes, default=0)
        row_bytes = self.get_value_bytes(plan) + label_bytes
        is_scalar = self.get_stored_names(plan.columns) == [*names] and all(
            map(self.is_numeric_column, names)
        )
        if (
            max_size > MAX_WHOLE_GROUP_ROWS
            or max_size * label_bytes > 2 * CHUNK_BYTES
            or (not is_scalar and max_size * row_bytes > MAX_WHOLE_GROUP_BYTES)
        ):
            yield from super().iter_blocks(plan, min_rows)
            return
        height = choose_chunk_rows(row_bytes, min_rows)
        first_group = start = row_count = 0
        for group_stop, size in enumerate(sizes, 1):
            row_count += size
            if 2 * row_count > height or (row_count and group_stop == len(sizes)):
                groups = range(first_group, group_stop)
                read = partial(self._read_groups, plan, metadata, groups, start)
                if is_scalar:
                    read = partial(
                        self._read_scalar_groups, plan, metadata, groups, start, row_count
                    )
                yield Job(read, row_count * row_bytes)
                first_group, start, row_count = group_stop, start + row_count, 0

    def _read_groups(self, plan: ReadPlan, metadata: Any, groups: range, start: int) -> RowBlock:
        with annotate_read_errors(self.path), self._open(metadata) as file:
            table = file.read_row_groups(groups, self.get_read_names(plan), use_threads=False)
        return self.convert_table(plan, table, start)

    def _read_scalar_groups(
        self, plan: ReadPlan, metadata: Any, groups: range, start: int, row_count: int
    ) -> RowBlock:
        names = plan.columns.names or ()
        values = np.empty((row_count, len(names)), self.get_dtype(plan.columns), order="F")
        columns_per_call = max(1, MIN_VALUES_PER_CALL // row_count)

        def read_columns(task: slice) -> None:
            with self._open(metadata) as file:
                for part in split_range(task.stop, size=columns_per_call, start=task.start):
                    table = file.read_row_groups(groups, names[part], use_threads=False)
                    for column, name in zip(values.T[part], names[part], strict=True):
                        copy_arrow_column(table[name], column)

        task_count = min(threads.get_thread_count(), values.size // MIN_VALUES_PER_CALL or 1)
        with annotate_read_errors(self.path), self._open(metadata) as file:
            threads.run_tasks(read_columns, split_range(len(names), task_count))
            labels = file.read_row_groups(groups, self.get_stored_labels(plan), use_threads=False)
            return self.make_block(plan, values, labels, start)

    def iter_batches(self, names: list[str], max_rows: int) -> Generator[Any]:
        # Each of Arrow's threads keeps its own memory, and a second core is busy accumulating.
        use_threads = threads.get_thread_count() > 2
        with self._open() as file:
            yield from file.iter_batches(max_rows, columns=names, use_threads=use_threads)

    def _open(self, metadata: Any = None) -> Any:
        return import_pyarrow("pyarrow.parquet").ParquetFile(
            self.path,
            metadata=metadata,
            buffer_size=BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
