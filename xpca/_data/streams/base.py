"""Sources that provide their rows in chunks. Each chunk is processed as a table in memory."""

from abc import abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial, reduce
from operator import add, methodcaller
from typing import Any, NamedTuple

from xpca._backends import devices, transfer
from xpca._core.checks import Checks
from xpca._core.moments.accumulation import check_matrix_order
from xpca._core.moments.moments import Moments
from xpca._core.operator import StandardizedOperator, merge_qr_r
from xpca._core.scaling import Scaling
from xpca._core.value_checks import Labels
from xpca._core.weights import check_weight_shape
from xpca._data.in_memory import TableSource
from xpca._data.integers import check_integer_ranges, get_integer_ranges, merge_integer_ranges
from xpca._data.read_options import ReadOptions
from xpca._data.source import ExecutionOptions, MomentsResult, Source
from xpca._data.streams.concatenation import concatenate_tables, retain_chunk
from xpca._data.table import IntegerRanges, Table
from xpca._lib.array import Array, get_device, get_namespace
from xpca._lib.parallel import Job, run_jobs
from xpca._lib.progress import ProgressCallback, ignore_progress
from xpca._lib.tracing import is_tracked

type ScoreFunction = Callable[[Table], Array]
type ChunkJobs = Generator[Job[Table], None, None]

CHUNK_BYTES = 2**23
# Minimum chunk heights, at which merging the results costs less than computing them.
ROWS_PER_COLUMN = 4  # for an m x m result
MIN_STATISTICS_ROWS = 64  # for column statistics
NO_ROWS_MESSAGE = "The data has no rows. An iterator is exhausted after one pass."


def choose_chunk_rows(row_bytes: int, min_rows: int) -> int:
    """Return the number of rows in a chunk of about `CHUNK_BYTES`."""
    return max(CHUNK_BYTES // max(row_bytes, 1), min_rows, 1)


def make_template(table: Table) -> Array:
    """Return a dense array with no rows that is like `table`, without keeping it alive."""
    x = table.template
    return get_namespace(x).zeros((0, x.shape[-1]), dtype=x.dtype, device=get_device(x))


def make_completed_job(table: Table, *, on_calling_thread: bool) -> Job[Table]:
    """Return the job for a chunk that is already in memory."""
    return Job(lambda: table, getattr(table.values, "nbytes", 0), on_calling_thread)


class ChunkOptions(NamedTuple):
    """The chunking requirements of an operation."""

    min_rows: int = 1  # applies if the source can choose its chunk size
    on_calling_thread: bool = False  # whether it needs the caller's current GPU and stream
    allow_continuation: bool = False  # whether it also reads `Table.continuation`


class StreamSource(Source):
    """A `Source` whose operations are reductions over its chunks."""

    row_count: int | None
    options = ReadOptions()
    scores_on_calling_thread = False  # whether `compute_scores` may use a model on a GPU
    is_convertible_to_table = False  # whether `as_table` also accepts the data

    @abstractmethod
    def reduce_chunks[Result](
        self,
        function: Callable[[Table], Result],
        merge: Callable[[Result, Result], Result],
        progress: ProgressCallback,
        chunk_options: ChunkOptions,
    ) -> Result | None:
        """Merge ``function(chunk)`` over the non-empty chunks, in a deterministic order.

        A `function` whose result refers to the chunk's memory must call `Table.to_owned`.
        """

    @abstractmethod
    def compute_scores(self, score: ScoreFunction, names: Labels | None) -> Any:
        """Score every chunk, and return the results in the container type of the input.

        `names` labels the result columns. It is None if `score` returns one number per row.
        """

    @abstractmethod
    def collect_scores(self, score: ScoreFunction) -> Array:
        """Score every chunk, and return the results as one array in memory."""

    @property
    def is_tracked(self) -> bool:
        return is_tracked(self.options.weights)

    def should_offload(self, device: devices.Device) -> bool:
        if device == "auto" and self.density is not None:
            return False
        product_count = float(self.row_count or 0) * len(self.columns.indices) ** 2
        return devices.should_offload_to_gpu(self.template, device, product_count)

    def get_chunk_device(self, device: devices.Device) -> devices.Device:
        """Return the `device` option under which each chunk is processed."""
        return "cuda" if self.should_offload(device) else None

    def compute_moments(self, execution: ExecutionOptions, products: bool = True) -> MomentsResult:
        chunk_options = ChunkOptions(MIN_STATISTICS_ROWS)
        if products:
            variable_count = len(self.columns.indices)
            check_matrix_order(variable_count)
            chunk_options = ChunkOptions(
                ROWS_PER_COLUMN * variable_count, allow_continuation=self.options.is_unweighted
            )
        total = self.reduce_sources(
            partial(compute_chunk_moments, products), ChunkMoments.merge, execution, chunk_options
        )
        check_integer_ranges(total.integer_ranges, self.columns.labels, self.options.is_partial)
        moments = replace(total.moments, _columns=self.columns)
        checks = Checks(moments._statistics.squares, ())
        return MomentsResult(moments, checks, total.kernel, total.device)

    def build_operator(
        self, execution: ExecutionOptions, scaling: Scaling, total_variance: Array
    ) -> StandardizedOperator:
        return _StreamOperator(self, execution, scaling, total_variance)  # type: ignore[return-value]

    def reduce_sources[Result](
        self,
        function: Callable[[TableSource, ExecutionOptions], Result],
        merge: Callable[[Result, Result], Result],
        execution: ExecutionOptions,
        chunk_options: ChunkOptions,
    ) -> Result:
        """Like `reduce_chunks`, for a `function` that takes each chunk as a source."""
        chunk_execution = ExecutionOptions(
            execution.backend, self.get_chunk_device(execution.device)
        )
        total = self.reduce_chunks(
            partial(_call_with_source, function, chunk_execution),
            merge,
            execution.progress,
            chunk_options._replace(on_calling_thread=self.should_offload(execution.device)),
        )
        if total is None:
            raise ValueError(NO_ROWS_MESSAGE)
        return total

    def materialize(self, progress: ProgressCallback = ignore_progress) -> Table:
        chunk_options = ChunkOptions(MIN_STATISTICS_ROWS)
        tables = self.reduce_chunks(retain_chunk, add, progress, chunk_options)
        tables = tables or retain_chunk(self.make_empty_table())
        if self.options.model_columns is None:
            ranges = reduce(merge_integer_ranges, (table.integer_ranges or {} for table in tables))
            check_integer_ranges(ranges, self.columns.labels)
        table = concatenate_tables(tables)
        return table._replace(columns=self.columns, missing=self.options.missing)

    def make_empty_table(self) -> Table:
        """Return a chunk with no rows."""
        has_unselected_columns = self.template.shape[-1] != len(self.columns.indices)
        return Table(self.template, self.columns, has_unselected_columns)


def _call_with_source[Result](
    function: Callable[[TableSource, ExecutionOptions], Result],
    execution: ExecutionOptions,
    table: Table,
) -> Result:
    source = TableSource(table)
    with devices.device_context(source.template, source.should_offload(execution.device)):
        return function(source, execution)


class ChunkMoments(NamedTuple):
    """The moments of one or more chunks, whose values have been checked."""

    moments: Moments
    kernel: str | None
    device: str
    integer_ranges: IntegerRanges

    def merge(self, other: "ChunkMoments") -> "ChunkMoments":
        """Return the result for the rows of both."""
        return self._replace(
            moments=self.moments + other.moments,
            integer_ranges=merge_integer_ranges(self.integer_ranges, other.integer_ranges),
        )


def compute_chunk_moments(
    products: bool, source: TableSource, execution: ExecutionOptions
) -> ChunkMoments:
    """Compute the moments of one chunk, and raise for invalid values."""
    result = source.compute_moments(execution, products)
    result.checks.report()
    integer_ranges = get_integer_ranges(source.table)
    return ChunkMoments(result.moments, result.kernel, result.device, integer_ranges)


class _StreamOperator(NamedTuple):
    """The row-wise products of `StandardizedOperator`. Each is one pass over the chunks."""

    stream: StreamSource
    execution: ExecutionOptions
    scaling: Scaling
    total_variance: Array

    def apply_covariance(self, vectors: Array) -> Array:
        min_rows = ROWS_PER_COLUMN * vectors.shape[0]
        return self._reduce(methodcaller("apply_covariance", vectors), add, min_rows)

    def compute_qr_r(self) -> Array:
        min_rows = ROWS_PER_COLUMN * len(self.stream.columns.indices)
        return self._reduce(methodcaller("compute_qr_r"), merge_qr_r, min_rows)

    def _reduce(
        self,
        product: Callable[[StandardizedOperator], Array],
        merge: Callable[[Array, Array], Array],
        min_rows: int,
    ) -> Array:
        function = partial(_apply_to_chunk, product, self.scaling, self.total_variance)
        result = self.stream.reduce_sources(function, merge, self.execution, ChunkOptions(min_rows))
        return transfer.convert_array(result, self.total_variance)


def _apply_to_chunk(
    product: Callable[[StandardizedOperator], Array],
    scaling: Scaling,
    total_variance: Array,
    source: TableSource,
    execution: ExecutionOptions,
) -> Array:
    return product(source.build_operator(execution, scaling, total_variance))


class _ChunkResult(NamedTuple):
    row_count: int
    value: Any  # the result, or the table if the function is still to be called


class LocalChunkSource(StreamSource):
    """Chunks that this process reads in order, while its threads process the previous ones."""

    @abstractmethod
    def iter_chunks(self, chunk_options: ChunkOptions) -> ChunkJobs:
        """Yield jobs that each load one chunk, with the columns of this source.

        The job of a chunk that does not own its memory must run on the calling thread.
        """

    def map_chunks[Result](
        self,
        function: Callable[[Table], Result],
        progress: ProgressCallback,
        chunk_options: ChunkOptions = ChunkOptions(),
    ) -> Generator[Result, None, None]:
        """Yield ``function(chunk)`` for each non-empty chunk, in order."""
        is_deferred = chunk_options.on_calling_thread

        def process(load: Callable[[], Table]) -> _ChunkResult:
            table = load()
            if self.options.missing != "raise":
                table = table._replace(missing=self.options.missing)
            row_count = TableSource(table).row_count
            return _ChunkResult(
                row_count, table if is_deferred or not row_count else function(table)
            )

        chunks = self.iter_chunks(chunk_options)
        if self.options.weights is not None and self.options.weight_column is None:
            chunks = _attach_weights(chunks, self.options.weights)
        jobs = (Job(partial(process, job.run), job.size, job.on_calling_thread) for job in chunks)
        completed_rows = 0
        with closing(chunks), closing(run_jobs(jobs)) as results:
            for result in results:
                if result.row_count:
                    yield function(result.value) if is_deferred else result.value
                    completed_rows += result.row_count
                    progress(completed_rows, self.row_count)
        self.row_count = completed_rows

    def reduce_chunks[Result](
        self,
        function: Callable[[Table], Result],
        merge: Callable[[Result, Result], Result],
        progress: ProgressCallback,
        chunk_options: ChunkOptions,
    ) -> Result | None:
        total = None
        with closing(self.map_chunks(function, progress, chunk_options)) as results:
            for result in results:
                total = result if total is None else merge(total, result)
        return total

    def compute_scores(self, score: ScoreFunction, names: Labels | None) -> Any:
        return self.collect_scores(score)

    def collect_scores(self, score: ScoreFunction) -> Array:
        parts = list(self.map_chunks(score, ignore_progress)) or [score(self.make_empty_table())]
        return get_namespace(parts[0]).concat(parts, axis=0)


def _attach_weights(chunks: ChunkJobs, weights: Array) -> ChunkJobs:
    """Slice `weights` for each chunk. The chunks are loaded first, to learn their row counts."""

    def make_load_job(job: Job[Table]) -> Job[tuple[Table, bool]]:
        return Job(lambda: (job.run(), job.on_calling_thread), job.size, job.on_calling_thread)

    start = 0
    with closing(chunks), closing(run_jobs(map(make_load_job, chunks))) as tables:
        for table, on_calling_thread in tables:
            stop = start + table.values.shape[0]
            if weights.ndim != 1 or stop > weights.shape[0]:
                raise ValueError(
                    f"`sample_weight` must have one weight for each row; got shape "
                    f"{tuple(weights.shape)} for at least {stop:,} rows."
                )
            weighted = table._replace(weights=weights[start:stop])
            yield make_completed_job(weighted, on_calling_thread=on_calling_thread)
            start = stop
    check_weight_shape(tuple(weights.shape), (start,))
