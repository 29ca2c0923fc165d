"""Repeated passes over the observed values of a source, for ``missing="em"``."""

import math
import typing
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from operator import call
from typing import Any

from xpca._backends.transfer import convert_record
from xpca._core.dense import DenseMatrix
from xpca._core.em.expectation import Normalizer, ObservedBlock, add_sums, read_block
from xpca._core.em.posterior import estimate_row_size
from xpca._data.in_memory import TableSource
from xpca._data.source import ExecutionOptions, Source
from xpca._data.streams.base import ChunkOptions, StreamSource
from xpca._lib.array import Array, is_on_host, is_sparse
from xpca._lib.chunking import BLOCK_SIZE, DEVICE_BLOCK_SIZE, split_range
from xpca._lib.parallel import map_ordered

# Data with at most this many values is normalized once and kept in memory (16 bytes a value).
MAX_CACHED_SIZE = 2**22
MIN_BLOCK_ROWS = 64  # the sums of a block have about k² / 2 rows, which fewer would not amortize

type BlockFunction = Callable[[Any, ObservedBlock], Any]


class ObservedBlocks:
    """The rows of `source` in the working coordinates, in blocks that suit a model of rank `k`."""

    def __init__(
        self, source: Source, normalizer: Normalizer, execution: ExecutionOptions, k: int
    ) -> None:
        self._normalizer, self._execution, self._k = normalizer, execution, k
        self._cached_blocks: list[ObservedBlock] | None = None
        batch_size = math.prod(source.template.shape[:-2])
        size = batch_size * source.estimated_row_count * len(source.columns.indices)
        if source.is_in_memory or size <= MAX_CACHED_SIZE:
            source = TableSource(source.materialize())
            if size <= MAX_CACHED_SIZE:
                readers = _iter_block_readers(source, normalizer, execution, k)
                template = _get_thread_template(source, execution)
                self._cached_blocks = list(map_ordered(call, readers, template))
        self._source = source

    def run_pass(self, function: BlockFunction, parameters: Any) -> Any:
        """Return the sum of ``function(parameters, block)``, on the device of the normalizer."""
        source, execution = self._source, self._execution
        sum_chunk = partial(_sum_chunk, function, parameters, self._normalizer, self._k)
        if self._cached_blocks is not None:
            apply = partial(_apply_to_block, function, parameters)
            total = _sum_results(apply, self._cached_blocks, self._cached_blocks[0].values)
        elif source.is_in_memory:
            total = sum_chunk(typing.cast(TableSource, source), execution)
        else:
            stream = typing.cast(StreamSource, source)
            total = stream.reduce_sources(
                sum_chunk, add_sums, execution, ChunkOptions(MIN_BLOCK_ROWS)
            )
        if source.is_in_memory:
            execution.progress(source.row_count or 0, source.row_count)
        return convert_record(total, self._normalizer.gain)


def _apply_to_block(function: BlockFunction, parameters: Any, block: ObservedBlock) -> Any:
    return function(convert_record(parameters, block.values), block)


def _sum_results(function: Callable[[Any], Any], items: Iterable[Any], template: Any) -> Any:
    return reduce(add_sums, map_ordered(function, items, template, 16 * BLOCK_SIZE))


def _sum_chunk(
    function: BlockFunction,
    parameters: Any,
    normalizer: Normalizer,
    k: int,
    source: TableSource,
    execution: ExecutionOptions,
) -> Any:
    return _sum_results(
        lambda read: _apply_to_block(function, parameters, read()),
        _iter_block_readers(source, normalizer, execution, k),
        _get_thread_template(source, execution),
    )


def _get_thread_template(source: Source, execution: ExecutionOptions) -> Array | None:
    """Return the `template` for `map_ordered`. Uploads to a GPU must use the calling thread."""
    return None if source.should_offload(execution.device) else source.template


def _iter_block_readers(
    source: TableSource, normalizer: Normalizer, execution: ExecutionOptions, k: int
) -> Iterator[Callable[[], ObservedBlock]]:
    """Yield functions that each load one block. Sparse rows are densified a block at a time."""
    table, on_host = source.table, is_on_host(source.template)
    block_size = BLOCK_SIZE // 4
    if not on_host or source.should_offload(execution.device):
        block_size = DEVICE_BLOCK_SIZE
    batch_size = math.prod(source.template.shape[:-2])
    row_size = batch_size * estimate_row_size(len(source.columns.indices), k)
    block_count = math.ceil(source.row_count / max(block_size // row_size, MIN_BLOCK_ROWS))
    matrix: DenseMatrix | None = (
        None if is_sparse(table.values) else source.build_dense_matrix(execution)
    )

    def read_sparse_rows(rows: slice) -> ObservedBlock:
        part = table.slice_rows(rows.start, rows.stop)
        dense = TableSource(part._replace(values=part.values.toarray()))
        return read_block(dense.build_dense_matrix(execution), slice(None), normalizer)

    for rows in split_range(source.row_count, block_count):
        if matrix is None:
            yield partial(read_sparse_rows, rows)
        else:
            yield partial(read_block, matrix, rows, normalizer)
