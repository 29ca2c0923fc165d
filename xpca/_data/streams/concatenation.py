"""Collect the chunks of a stream into one table."""

from bisect import bisect_right
from functools import partial
from itertools import accumulate
from typing import Any

from xpca._backends import transfer
from xpca._core.value_checks import RowLocator
from xpca._data.integers import get_integer_ranges
from xpca._data.table import Table
from xpca._lib.array import Array, get_namespace, is_sparse
from xpca._lib.tracing import is_tracked


def retain_chunk(table: Table) -> list[Table]:
    """Return the dense variables of a chunk, in memory that later chunks do not overwrite."""
    values = table.select_columns()
    retained = Table(
        values.toarray() if is_sparse(values) else values,
        table.columns,
        locate_row=table.locate_row,
        row_labels=table.row_labels,
        weights=table.weights,
        owns_memory=table.owns_memory,
        integer_ranges=get_integer_ranges(table),
    )
    return [retained.to_owned()]


def concatenate_tables(tables: list[Table]) -> Table:
    """Concatenate the rows of tables from `retain_chunk`."""
    # A tracked chunk cannot leave its namespace, so the other chunks are converted to it.
    template = next((table for table in tables if is_tracked(table.values)), tables[0]).values

    def concatenate(arrays: list[Array]) -> Array:
        converted = [transfer.convert_array(array, template) for array in arrays]
        return get_namespace(template).concat(converted, axis=0)

    weights = [table.weights for table in tables if table.weights is not None]
    label_columns = zip(*(table.row_labels for table in tables), strict=True)
    row_starts = [0, *accumulate(table.values.shape[0] for table in tables)]
    return Table(
        concatenate([table.values for table in tables]),
        tables[0].columns,
        locate_row=partial(_locate_in_chunks, row_starts, [table.locate_row for table in tables]),
        row_labels=tuple(
            [label for part in parts for label in _to_list(part)] for parts in label_columns
        ),
        weights=concatenate(weights) if weights else None,
    )


def _to_list(labels: Any) -> list[Any]:
    return labels.to_pylist() if hasattr(labels, "to_pylist") else list(labels)


def _locate_in_chunks(row_starts: list[int], locators: list[RowLocator], row: int) -> str:
    index = bisect_right(row_starts, row) - 1
    return locators[index](row - row_starts[index])
