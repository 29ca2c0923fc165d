"""The thread pool shared by all CPU kernels, and control of the BLAS thread count."""

__lazy_modules__ = ["concurrent.futures"]

import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

# Multiply-adds from which BLAS threads gain more than they then cost by busy-waiting.
THREADED_BLAS_MIN_COST = 2**30

_is_blas_serial = contextvars.ContextVar("is_blas_serial", default=False)
_thread_limit = contextvars.ContextVar("thread_limit", default=0)  # 0 outside a job


class _ProcessState:
    """The thread pool and BLAS libraries of one process."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.serial_depth = 0  # number of active `serial_blas` contexts, over all threads
        self.overridden_limits: dict[str, int] = {}  # by library path, while xpca has set 1
        self.find_blas_libraries()

    def find_blas_libraries(self) -> None:
        libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        with self.lock:
            self.thread_local_blas = [blas for blas in libraries if _has_thread_local_limit(blas)]
            self.global_blas = [blas for blas in libraries if blas not in self.thread_local_blas]

    @cached_property
    def pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(os.cpu_count() or 1, thread_name_prefix="xpca")

    def get_user_limit(self, blas: Any) -> Any:
        """Return the thread limit of `blas`, disregarding the override by `serial_blas`."""
        with self.lock:
            limit = blas.get_num_threads()
            return self.overridden_limits.get(blas.filepath, 1) if limit == 1 else limit

    def override_limits(self) -> None:
        for blas in self.global_blas:
            if (limit := blas.get_num_threads() or 1) > 1:
                _set_global_limit(blas, 1)
                if blas.get_num_threads() == 1:  # Another thread's `threadpool_limits` blocks it.
                    self.overridden_limits[blas.filepath] = limit

    def restore_limits(self) -> None:
        for blas in self.global_blas:
            limit = self.overridden_limits.pop(blas.filepath, None)
            if limit and blas.get_num_threads() == 1:  # Otherwise the user has since changed it.
                _set_global_limit(blas, limit)


def _has_thread_local_limit(blas: Any) -> bool:
    uses_openmp = blas.internal_api == "openblas" and blas.threading_layer == "openmp"
    return bool(blas.internal_api == "mkl" or (uses_openmp and os.name != "nt"))


def _set_global_limit(blas: Any, limit: int) -> None:
    blas.set_num_threads(limit)
    # Otherwise threadpoolctl ignores all other threads, including the one that restores the limit.
    OpenBLASController.clear_controlling_thread()


_state = _ProcessState()


def _get_state() -> _ProcessState:
    global _state
    if _state.pid != os.getpid():  # A forked child inherits none of its parent's threads.
        _state.restore_limits()
        _state = _ProcessState()
    return _state


# `threadpool_limits` saves `num_threads` on entry and restores it on exit. If it were entered
# during `serial_blas` and saved the override, it would leave BLAS on one thread permanently.
# OpenBLAS has no thread-local limit and threadpoolctl has no hook, so the property is replaced.
# It differs from the original only while `serial_blas` is active.
LibController.num_threads = property(lambda blas: _get_state().get_user_limit(blas))


def register_loaded_blas() -> None:
    """Extend `serial_blas` to the libraries loaded since xpca's import, such as SciPy's."""
    _get_state().find_blas_libraries()


def get_thread_count() -> int:
    """Return the minimum of the usable cores, `OMP_NUM_THREADS` and the BLAS thread limits."""
    if limit := _thread_limit.get():
        return limit
    state = _get_state()
    get_affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(get_affinity(0)) if get_affinity else os.cpu_count() or 1]
    if openmp_limits := os.environ.get("OMP_NUM_THREADS"):
        with suppress(ValueError):
            limits.append(int(openmp_limits.partition(",")[0]))
    limits += [state.get_user_limit(blas) or 1 for blas in state.global_blas]
    limits += [blas.get_num_threads() or 1 for blas in state.thread_local_blas]
    return max(1, min(limits))


def run_with_thread_limit[Result](thread_count: int, job: Callable[[], Result]) -> Result:
    """Run `job` with at most `thread_count` threads, leaving the others to concurrent jobs."""
    token = _thread_limit.set(max(1, thread_count))
    try:
        return job()
    finally:
        _thread_limit.reset(token)


def submit_job[Result](job: Callable[..., Result], *args: Any) -> Future[Result] | None:
    """Start `job` on the pool, or return None if the interpreter is shutting down."""
    try:
        return _get_state().pool.submit(contextvars.copy_context().run, job, *args)
    except RuntimeError:
        return None


def run_tasks[Task](
    function: Callable[[Task], object], tasks: Iterable[Task], max_threads: int | None = None
) -> None:
    """Call `function` on every task, in any order, and wait for completion.

    This is the fork-join primitive of kernels that write to preallocated outputs. The calling
    thread takes tasks too, so a nested call cannot deadlock on a full pool.
    """
    queue = deque(tasks)

    def drain_queue() -> None:
        try:
            while True:
                try:
                    task = queue.popleft()
                except IndexError:
                    return
                function(task)
        finally:
            queue.clear()  # stops the other threads after an exception or Ctrl-C

    def run_worker() -> None:
        with serial_blas() if _is_blas_serial.get() else nullcontext():
            drain_queue()

    thread_count = 1
    if len(queue) > 1:
        thread_count = min(get_thread_count(), len(queue), max_threads or len(queue))
    workers = [submit_job(run_worker) for _ in range(thread_count - 1)]
    try:
        drain_queue()
    finally:
        for worker in workers:
            if worker and not worker.cancel():
                worker.result()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Limit BLAS to one thread. A process-wide limit is restored when the last context exits."""
    state = _get_state()
    limit_token = _thread_limit.set(get_thread_count())
    serial_token = _is_blas_serial.set(True)
    local_limits = [(blas, blas.get_num_threads() or 1) for blas in state.thread_local_blas]
    for blas, _ in local_limits:
        blas.set_num_threads(1)
    with state.lock:
        if not state.serial_depth:
            state.override_limits()
        state.serial_depth += 1
    try:
        yield
    finally:
        with state.lock:
            state.serial_depth -= 1
            if not state.serial_depth:
                state.restore_limits()
        for blas, limit in local_limits:
            blas.set_num_threads(limit)
        _thread_limit.reset(limit_token)
        _is_blas_serial.reset(serial_token)


def limit_blas_threads(multiply_adds: float) -> AbstractContextManager[None]:
    """Return the context for a BLAS call that xpca's own threads will immediately follow.

    BLAS threads busy-wait on the same cores after a call, so only a long call uses them.
    """
    return serial_blas() if multiply_adds < THREADED_BLAS_MIN_COST else nullcontext()
