"""The source for Dask arrays and dataframes. Workers read their own blocks and return results."""

import math
from collections.abc import Callable, Hashable
from functools import cached_property, partial, reduce
from operator import methodcaller
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.base import get_scheduler
from dask.callbacks import Callback

from xpca._backends import devices
from xpca._core.value_checks import Labels, describe_row
from xpca._core.weights import as_weight_array, check_weight_shape
from xpca._data.dataframe import as_dataframe, wrap_like_dataframe
from xpca._data.read_options import ReadOptions
from xpca._data.source import ExecutionOptions, MomentsResult
from xpca._data.sparse import is_sparse_input
from xpca._data.streams.base import ChunkOptions, ScoreFunction, StreamSource, make_template
from xpca._data.streams.dask_weights import attach_weight_series, split_weights
from xpca._data.table import Table
from xpca._data.vectors import get_stored_name
from xpca._lib import threads
from xpca._lib.array import Array, get_namespace, is_sparse, map_arrays, to_host
from xpca._lib.chunking import split_range
from xpca._lib.memory import get_memory_limit
from xpca._lib.progress import ProgressCallback, ignore_progress

MERGE_FAN_IN = 8  # results that one task of the reduction tree merges
READ_COST = 2.0  # nanoseconds for each stored value or index
MAX_PERSISTED_FRACTION = 1 / 8  # of the memory, for sparse blocks that are read repeatedly
SAMPLE_ROWS = 1000  # searched for the length of a vector column
COMPOSITE_NAME = "composite"


class _BlockReader(NamedTuple):
    """Converts blocks to tables on a worker."""

    options: ReadOptions
    row_starts: tuple[float, ...]  # of each block, then the total row count; NaN if unknown
    locate_by_index: bool = False  # Dask may merge or drop the partitions of lazy results

    def apply[Result](
        self, function: Callable[[Table], Result], block: Any, index: int, weights: Any = None
    ) -> Result:
        """Return `function` of block number `index`, on this block's share of the threads."""
        locate_row = partial(_locate_by_position, self.row_starts[index], index)
        if self.locate_by_index:
            locate_row = partial(_locate_by_index, block.index)
        table = self.options.read_table(block)
        table = table._replace(locate_row=locate_row, missing=self.options.missing)
        if weights is not None:
            weights = as_weight_array(weights)
            check_weight_shape(tuple(weights.shape), block.shape[:1])
            table = table._replace(weights=weights)
        thread_count = threads.get_thread_count() // (len(self.row_starts) - 1)
        return threads.run_with_thread_limit(thread_count, partial(function, table))


class _BlockResult(NamedTuple):
    row_count: int
    value: Any  # None if there are no rows


class DaskSource(StreamSource):
    """A `Source` for a Dask array or dataframe, computed on the caller's scheduler."""

    def __init__(self, data: Any, options: ReadOptions) -> None:
        self._is_array, self.options = hasattr(data, "numblocks"), options
        if self._is_array:
            self._open_array(data)
        elif hasattr(data, "columns"):
            self._open_dataframe(data)
        else:
            raise TypeError(f"Expected a Dask array or dataframe; got {type(data).__name__}.")
        self.columns, self.template = self._sample.columns, make_template(self._sample)

    def _open_array(self, data: Any) -> None:
        self._data = _merge_column_blocks(data)
        self._sample = self.options.read_table(_make_empty_block(data))
        row_starts = np.cumsum([0, *data.chunks[0]]).tolist()
        self.row_count = None if math.isnan(row_starts[-1]) else int(row_starts[-1])
        self._reader = _BlockReader(self.options._replace(weights=None), tuple(row_starts))

    def _open_dataframe(self, data: Any) -> None:
        self._sample = _read_sample(data, self.options)
        self.row_count = None
        is_scoring, columns = self.options.model_columns is not None, self._sample.columns
        data, self.options = attach_weight_series(data, self.options)
        options = self.options._replace(weights=self.options.weight_column)
        if not is_scoring:
            options = options._replace(model_columns=columns)
            if columns.selected:  # let Dask read only these columns
                header = set(map(str, data.columns))
                used = {get_stored_name(name, header) for name in columns.labels}
                used.add(options.weight_column)
                data = data[[name for name in data.columns if str(name) in used]]
        self._data = data
        row_starts = (0, *[math.nan] * data.npartitions)
        self._reader = _BlockReader(options, row_starts, locate_by_index=is_scoring)

    @cached_property
    def density(self) -> float | None:
        """The density of the first block, which is computed for this purpose."""
        if not (self._is_array and is_sparse_input(self._data._meta)):
            return None
        return dask.delayed(_get_density)(self._blocks[0]).compute()  # type: ignore[no-any-return]

    @cached_property
    def read_cost(self) -> float:  # type: ignore[override]
        """Zero for sparse blocks that stay in memory between passes, like a list of chunks."""
        if self.density is None:
            return READ_COST
        tasks = self._data.dask.values()
        is_persisted = all(is_sparse_input(task) or hasattr(task, "result") for task in tasks)
        if is_persisted or self._is_small_sparse_array():
            return 0.0
        return READ_COST * 2 * self.density  # a value and an index

    def _is_small_sparse_array(self) -> bool:
        if self.density is None or self.row_count is None:
            return False
        stored_count = self.density * math.prod(self._data.shape)
        size = stored_count * (self._data.dtype.itemsize + np.dtype(np.int64).itemsize)
        return bool(size <= MAX_PERSISTED_FRACTION * get_memory_limit())

    def compute_moments(self, execution: ExecutionOptions, products: bool = True) -> MomentsResult:
        if not products and self._is_small_sparse_array():  # many passes will follow
            self._data = self._data.persist()
            del self._blocks
        return super().compute_moments(execution, products)

    @cached_property
    def _blocks(self) -> list[Any]:
        blocks = self._data.to_delayed()
        return list(np.ravel(blocks) if self._is_array else blocks)

    def should_offload(self, device: devices.Device) -> bool:
        return False  # the workers use their own GPUs

    def get_chunk_device(self, device: devices.Device) -> devices.Device:
        return device

    def reduce_chunks[Result](
        self,
        function: Callable[[Table], Result],
        merge: Callable[[Result, Result], Result],
        progress: ProgressCallback,
        chunk_options: ChunkOptions,
    ) -> Result | None:
        # A delayed function is stored in the graph once, however many tasks call it.
        process = dask.delayed(partial(_process_block, self._reader, function), traverse=False)
        weights = split_weights(self._data, self.options, self.row_count, len(self._blocks))
        leaves = [
            dask.delayed(_call)(process, block, index, weights[index])
            for index, block in enumerate(self._blocks)
        ]
        level = leaves
        while len(level) > 1:
            groups = split_range(len(level), size=MERGE_FAN_IN)
            level = [
                dask.delayed(partial(_merge_results, merge))(*level[group]) for group in groups
            ]
        if progress is ignore_progress:
            total = level[0].compute()
        else:
            total = _compute_with_progress(
                level[0], leaves, lambda completed_rows: progress(completed_rows, self.row_count)
            )
        self.row_count = total.row_count
        return total.value  # type: ignore[no-any-return]

    def compute_scores(self, score: ScoreFunction, names: Labels | None) -> Any:
        function = score if self._is_array else partial(_score_as_dataframe, score, names)
        meta = function(self._sample)
        apply = dask.delayed(partial(self._reader.apply, function), traverse=False)
        if not self._is_array:
            return self._data.map_partitions(_score_partition, apply, meta=meta)
        return self._data.map_blocks(
            _score_block,
            apply,
            chunks=(self._data.chunks[0], *((size,) for size in meta.shape[1:])),
            drop_axis=[1] if names is None else [],
            meta=meta,
        )

    def collect_scores(self, score: ScoreFunction) -> Array:
        scores = self.compute_scores(score, None).compute()
        return scores if self._is_array else np.asarray(scores.to_numpy())


def _merge_column_blocks(data: Any) -> Any:
    if data.ndim != 2:
        advice = " For a batch, call xpca on each block with map_blocks." if data.ndim > 2 else ""
        raise ValueError(f"A Dask array must have 2 dimensions; got shape {data.shape}.{advice}")
    if math.isnan(data.shape[1]):
        raise ValueError("The number of columns is unknown. Call compute_chunk_sizes() first.")
    return data.rechunk({1: -1}) if data.numblocks[1] > 1 else data


def _make_empty_block(data: Any) -> Any:
    """Return a dense block with no rows, in the namespace that results will have."""
    meta = data._meta
    if is_sparse_input(meta):
        meta = meta.data if is_sparse(meta) else np.empty(0, meta.dtype)
    return np.zeros_like(meta, shape=(0, data.shape[1]))


def _read_sample(data: Any, options: ReadOptions) -> Table:
    """Return a table with the columns of a Dask dataframe, and no rows."""
    try:
        return options.read_table(data._meta)
    except (TypeError, ValueError):
        if not any(dtype == "object" or "list" in str(dtype) for dtype in data.dtypes):
            raise
    # The metadata does not show whether these are vector columns, or their lengths.
    head = data.partitions[0].map_partitions(methodcaller("head", SAMPLE_ROWS), meta=data._meta)
    table = options.read_table(head.compute())
    wrap = partial(wrap_like_dataframe, as_dataframe(data._meta))
    return Table(table.values[:0], table.columns, table.has_unselected_columns, wrap)


def _get_density(block: Any) -> float:
    return block.nnz / max(math.prod(block.shape), 1)  # type: ignore[no-any-return]


def _locate_by_position(row_start: float, block_index: int, row: int) -> str:
    if math.isnan(row_start):
        return f"row {row} of block {block_index} (counting from 0)"
    return describe_row(int(row_start) + row)


def _locate_by_index(index: Any, row: int) -> str:
    return f"the row whose index is {index[row]}"


def _call[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    return function(*arguments)


def _process_block(
    reader: _BlockReader, function: Callable[[Table], Any], block: Any, index: int, weights: Any
) -> _BlockResult:
    """Return the result on the host, since it may be merged on a worker with another GPU."""
    row_count = int(block.shape[0])
    if not row_count:
        return _BlockResult(0, None)
    return _BlockResult(
        row_count, map_arrays(reader.apply(function, block, index, weights), to_host)
    )


def _merge_results(merge: Callable[[Any, Any], Any], *results: _BlockResult) -> _BlockResult:
    values = [result.value for result in results if result.row_count]
    row_count = sum(result.row_count for result in results)
    return _BlockResult(row_count, reduce(merge, values) if values else None)


def _score_as_dataframe(score: ScoreFunction, names: Labels | None, table: Table) -> Any:
    scores = score(table)
    if names is not None:
        return table.wrap(scores, names)
    column = get_namespace(scores).expand_dims(scores, axis=1)
    return table.wrap(column, [COMPOSITE_NAME])[COMPOSITE_NAME]


def _score_block(
    block: Array, apply: Callable[..., Array], block_id: tuple[int, ...] = ()
) -> Array:
    return apply(block, block_id[0])


def _score_partition(frame: Any, apply: Callable[..., Any], partition_info: Any = None) -> Any:
    return apply(frame, partition_info["number"])


def _compute_with_progress(root: Any, leaves: list[Any], report: Callable[[int], object]) -> Any:
    """Compute `root`, and call `report` with the total row count of the finished `leaves`."""
    completed_rows = 0

    def add_rows(row_count: int) -> None:
        nonlocal completed_rows
        completed_rows += row_count
        report(completed_rows)

    client = getattr(get_scheduler(), "__self__", None)
    if client is None:
        leaf_keys = {leaf.key for leaf in leaves}

        def handle_task(key: Hashable, result: Any, *_: Any) -> None:
            if key in leaf_keys:
                add_rows(result.row_count)

        with Callback(posttask=handle_task):
            return root.compute()

    from distributed import as_completed

    total, *row_counts = client.compute([root, *(leaf.row_count for leaf in leaves)])
    try:
        for _, row_count in as_completed(row_counts, with_results=True):
            add_rows(row_count)
        return total.result()
    finally:
        client.cancel([total, *row_counts])
