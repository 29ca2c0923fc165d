"""Ordered parallel map on the shared thread pool, with a bound on the memory in flight."""

__lazy_modules__ = ["concurrent.futures"]

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial, reduce
from itertools import chain, islice
from operator import add, iadd
from typing import NamedTuple

from xpca._lib import threads
from xpca._lib.array import Array, is_numpy

# Combined size of the pending jobs. Two jobs may be pending regardless of their size.
MAX_PENDING_BYTES = 2**26


class Job[Result](NamedTuple):
    """A deferred call and its scheduling requirements."""

    run: Callable[[], Result]
    size: int  # approximate bytes held until the result is consumed
    on_calling_thread: bool = False  # run synchronously, before the next job is requested


def map_ordered[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], template: Array, item_bytes: int = 0
) -> Iterator[Result]:
    """Lazily yield ``function(item)`` for each item, in order.

    Parameters
    ----------
    template : array or None
        An array of the namespace that `function` computes in. Only NumPy work runs in parallel,
        with single-threaded BLAS. Other libraries have their own threads or thread-local state.
    item_bytes : int
        Approximate memory of one call. Very large calls run sequentially, with threaded BLAS.
    """

    def call_with_serial_blas(item: Item) -> Result:
        with threads.serial_blas():
            return function(item)

    remaining = iter(items)
    leading = list(islice(remaining, 2))
    items = chain(leading, remaining)
    if not is_numpy(template) or len(leading) < 2 or item_bytes > MAX_PENDING_BYTES // 2:
        return map(function, items)
    return run_jobs(Job(partial(call_with_serial_blas, item), item_bytes) for item in items)


def map_sum[Item](
    function: Callable[[Item], Array], items: Iterable[Item], template: Array, item_bytes: int = 0
) -> Array:
    """Sum the results of `map_ordered`. `function` must return newly allocated arrays."""
    results = map_ordered(function, items, template, item_bytes)
    return reduce(iadd if is_numpy(template) else add, results)


def run_jobs[Result](jobs: Iterable[Job[Result]]) -> Generator[Result, None, None]:
    """Yield the result of each job, in order. This is the scheduler behind `map_ordered`.

    `jobs` is advanced on the calling thread while earlier jobs run, so it may read a stream.
    Closing the generator cancels the jobs that have not started and waits for the others.
    """
    pending: deque[Future[Result]] = deque()
    thread_count = threads.get_thread_count()
    try:
        for job in jobs:
            concurrency = max(1, min(thread_count, MAX_PENDING_BYTES // max(job.size, 1)))
            future = None
            if thread_count > 1 and not job.on_calling_thread:
                job_threads = thread_count // concurrency
                future = threads.submit_job(threads.run_with_thread_limit, job_threads, job.run)
            if future is None:
                while pending:
                    yield _pop_result(pending)
                yield threads.run_with_thread_limit(thread_count, job.run)
                continue
            pending.append(future)
            while len(pending) > concurrency:
                yield _pop_result(pending)
        while pending:
            yield _pop_result(pending)
    finally:
        wait([future for future in pending if not future.cancel()])


def _pop_result[Result](pending: deque[Future[Result]]) -> Result:
    while not pending[0].done():  # Poll: Ctrl-C cannot interrupt a blocking wait on Windows.
        with suppress(TimeoutError):
            pending[0].exception(timeout=0.1)
    return pending.popleft().result()
