import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import xpca
from tests.references import run_python
from xpca._lib import parallel, threads

with_optimized_kernels = pytest.mark.parametrize("kernels", ["numba", "blas"], indirect=True)


@pytest.fixture
def set_thread_count(monkeypatch):
    with ThreadPoolExecutor(64) as pool:
        monkeypatch.setattr(threads._get_state(), "pool", pool)
        yield lambda count: monkeypatch.setattr(threads, "get_thread_count", lambda: count)


@pytest.fixture
def blas():
    """A BLAS library with a process-wide thread limit, set to 4 for the test."""
    libraries = threads._get_state().global_blas
    if not libraries:
        pytest.skip("BLAS has a thread-local limit")
    library, original_limit = libraries[0], libraries[0].get_num_threads()
    threads._set_global_limit(library, 4)
    yield library
    threads._set_global_limit(library, original_limit)


@with_optimized_kernels
@pytest.mark.parametrize("shape", [(400_000, 7), (700_000, 2), (3000, 700), (5000, 30, 4)])
def test_result_is_bitwise_independent_of_thread_count(kernels, rng, set_thread_count, shape):
    x, results = rng.standard_normal(shape, "float32").astype(float) / 3, []
    for count in 1, 3, 16:
        set_thread_count(count)
        results.append(xpca.covariance(x))
    assert all(np.array_equal(result, results[0]) for result in results)


@with_optimized_kernels
def test_concurrent_fits_agree_and_restore_the_blas_limit(kernels, rng, blas):
    x = rng.standard_normal((200_000, 6))
    expected = xpca.fit(x).composite(x)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: xpca.fit(x).composite(x), [x] * 12))
    assert all(np.array_equal(actual, expected) for actual in results)
    assert blas.get_num_threads() == 4


def test_thread_count_follows_user_limits(monkeypatch, blas):
    default_count = threads.get_thread_count()
    with threads.serial_blas():
        assert (threads.get_thread_count(), blas.get_num_threads()) == (default_count, 1)
    with threadpool_limits(1):
        assert threads.get_thread_count() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    thread_ids = set()
    threads.run_tasks(lambda _: thread_ids.add(threading.get_ident()), range(1000))
    assert thread_ids == {threading.get_ident()}


def test_blas_limit_is_restored_by_the_last_thread_to_exit(blas):
    context = threads.serial_blas()
    with ThreadPoolExecutor(1) as pool:
        with threads.serial_blas():
            pool.submit(context.__enter__).result()
        assert blas.get_num_threads() == 1
        pool.submit(context.__exit__, None, None, None).result()
        assert blas.get_num_threads() == 4


@pytest.mark.parametrize("user_limit", [1, 2])
@pytest.mark.parametrize("first_to_enter", ["xpca", "user"])
@pytest.mark.parametrize("first_to_exit", ["xpca", "user"])
def test_overlapping_threadpool_limits_restores_the_blas_limit(
    blas, user_limit, first_to_enter, first_to_exit
):
    serial_context, limiters = threads.serial_blas(), []
    with ThreadPoolExecutor(1) as pool:
        enter_actions = {
            "xpca": lambda: pool.submit(serial_context.__enter__).result(),
            "user": lambda: limiters.append(threadpool_limits(user_limit).__enter__()),
        }
        exit_actions = {
            "xpca": lambda: pool.submit(serial_context.__exit__, None, None, None).result(),
            "user": lambda: limiters.pop().__exit__(None, None, None),
        }
        for actions, first in (enter_actions, first_to_enter), (exit_actions, first_to_exit):
            actions.pop(first)()
            _, remaining_action = actions.popitem()
            remaining_action()
    assert blas.get_num_threads() == 4


def test_thread_local_blas_limit_is_set_on_every_worker(monkeypatch, set_thread_count):
    class ThreadLocalBlas(threading.local):
        limit = 4

        def get_num_threads(self):
            return self.limit

        def set_num_threads(self, limit):
            self.limit = limit

    def record_limit(_):
        barrier.wait()
        observed.append(library.limit)

    library, barrier, observed = ThreadLocalBlas(), threading.Barrier(2, timeout=60), []
    monkeypatch.setattr(threads._get_state(), "thread_local_blas", [library])
    set_thread_count(2)
    with threads.serial_blas():
        threads.run_tasks(record_limit, range(2))
    assert (observed, library.limit) == ([1, 1], 4)


def test_worker_exception_propagates_to_the_caller(set_thread_count):
    set_thread_count(2)
    barrier, caller_id = threading.Barrier(2, timeout=60), threading.get_ident()

    def fail_on_worker(_):
        barrier.wait()
        if threading.get_ident() != caller_id:
            raise MemoryError

    with pytest.raises(MemoryError):
        threads.run_tasks(fail_on_worker, range(2))


def test_map_ordered_keeps_the_order_when_a_later_item_finishes_first(set_thread_count):
    set_thread_count(2)
    second_finished = threading.Event()

    def return_after_second(item):
        if item == 0:
            assert second_finished.wait(timeout=60)
        second_finished.set()
        return item

    assert list(parallel.map_ordered(return_after_second, range(5), np.empty(0))) == [0, 1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_kernels_run_after_fork_and_at_exit():
    script = """if True:
        import atexit, os, numpy as np, xpca
        x = np.random.default_rng(0).random((500_000, 4))
        expected = xpca.covariance(x)
        if not os.fork():
            os._exit(0 if np.array_equal(xpca.covariance(x), expected) else 1)
        print(os.wait()[1])
        atexit.register(lambda: print(np.array_equal(xpca.covariance(x), expected)))
    """
    assert run_python("-c", script).stdout.split() == ["0", "True"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (lambda x: x.astype("f4"), {}),
        (lambda x: x, {}),
        (lambda x: x.astype(">f4")[::-1], {}),
        (lambda x: np.asfortranarray(x.astype("f2")), {}),
        (lambda x: x.reshape(4, 5, -1, 30).swapaxes(0, 1), {}),
        (lambda x: x.reshape(-1, 300), {}),
        (lambda x: x, {"columns": range(1, 30)}),
    ],
)
def test_fit_does_not_copy_its_input(kernels, rng, set_thread_count, convert, options):
    x = convert(rng.integers(0, 200, (1_000_000, 30), "uint8"))
    xpca.fit(x[..., :5000, :], **options)
    set_thread_count(64)
    tracemalloc.start()
    xpca.fit(x, **options)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 64e6


@pytest.mark.slow
def test_serial_blas_covers_the_library_that_scipy_loads_later():
    script = """if True:
        import threadpoolctl, xpca
        from xpca._backends.cpu import lapack
        from xpca._lib import threads
        libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        for library in libraries:
            library.set_num_threads(2)
        with threads.serial_blas():
            print(*{library.get_num_threads() for library in libraries})
        print(*{library.get_num_threads() for library in libraries})
    """
    assert run_python("-c", script).stdout.split() == ["1", "2"]
