"""A shared thread pool for serial loops that release the GIL, with cooperative cancellation.

Numba's `parallel=True` is unsafe after a fork and under concurrent callers, so all parallel work uses this pool.
Ranges are split by their estimated cost and never by the core count, so sums are identical on every machine.
All costs are in nanoseconds on one core.
"""

__lazy_modules__ = ["joblib", "threadpoolctl"]

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from math import ceil, sqrt
from typing import Any

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

# KeyboardInterrupt is delayed until a compiled call returns.
_MAX_CALL_COST = 200_000_000
# Waking a thread takes tens of microseconds.
_MIN_RANGE_COST = 300_000
# Ranges beyond the first 16 serve only machines with many cores, so they must cost the others next to nothing.
_MIN_EXTRA_RANGE_COST, _MAX_RANGE_COUNT = 3_000_000, 128
# Workers start one after another, since each needs the GIL.
_WORKER_START_COST = 150_000


class _Cancelled(BaseException):
    """Unwinds a worker. It is not an Exception, so no handler mistakes it for a failed fit."""


class _ThreadState(threading.local):
    # One event for each enclosing `parallel_map` call.
    cancel_events: tuple[threading.Event, ...] = ()


_thread_state = _ThreadState()


class _ThreadPool:
    def __init__(self) -> None:
        # joblib sets OMP_NUM_THREADS in its workers to divide the cores among them.
        requested = os.environ.get("OMP_NUM_THREADS", "")
        self.size = max(1, int(requested)) if requested.isdigit() else cpu_count()
        self.idle_count = self.size - 1
        # A stack of single-thread executors. The most recently used thread still has its own core and a warm cache,
        # whereas one taken from a FIFO queue often wakes on the caller's core.
        self._idle_workers: list[ThreadPoolExecutor] = []
        self._lock = threading.Lock()

    def acquire(self, max_count: int) -> list[ThreadPoolExecutor]:
        with self._lock:
            count = max(0, min(max_count, self.idle_count))
            self.idle_count -= count
            idle = self._idle_workers
            return [idle.pop() if idle else ThreadPoolExecutor(1, "fitdoctor") for _ in range(count)]

    def release(self, core_count: int, *workers: ThreadPoolExecutor) -> None:
        with self._lock:
            self.idle_count += core_count
            self._idle_workers += workers


@dataclass
class _BlasLimit:
    library: Any
    original_thread_count: int
    reference_count: int = 0


class _BlasLimiter:
    """Reference-counted limits of one thread, which concurrent callers can release in any order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._libraries: list[Any] = []
        self._includes_scipy: bool | None = None
        self._limits: dict[tuple[str, int | None], _BlasLimit] = {}

    def acquire(self) -> list[tuple[str, int | None]]:
        """Limit every loaded BLAS library, and return the keys to pass to `release`."""
        with self._lock:
            # threadpoolctl finds only loaded libraries, and SciPy's BLAS can be loaded after NumPy's.
            if self._includes_scipy != (is_loaded := "scipy.linalg._fblas" in sys.modules):
                self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
                self._includes_scipy = is_loaded
            keys = [(library.filepath, _get_limit_scope(library)) for library in self._libraries]
            for key, library in zip(keys, self._libraries, strict=True):
                if key not in self._limits:
                    self._limits[key] = _BlasLimit(library, library.num_threads)
                    _set_blas_thread_count(library, 1)
                self._limits[key].reference_count += 1
            return keys

    def release(self, keys: list[tuple[str, int | None]]) -> None:
        with self._lock:
            for key in keys:
                limit = self._limits[key]
                limit.reference_count -= 1
                if not limit.reference_count:
                    del self._limits[key]
                    _set_blas_thread_count(limit.library, limit.original_thread_count)


def _get_limit_scope(library: Any) -> int | None:
    """Return the current thread's id if the thread count of `library` is thread-local, or None if it is global."""
    uses_openmp = library.internal_api == "openblas" and library.threading_layer == "openmp"
    # The OpenMP runtime of Visual C++ has one thread count for the process.
    is_thread_local = library.internal_api == "mkl" or (uses_openmp and sys.platform != "win32")
    return threading.get_ident() if is_thread_local else None


def _set_blas_thread_count(library: Any, thread_count: int) -> None:
    # For OpenBLAS, `set_num_threads` makes its first caller the controlling thread and ignores all other threads.
    # That would drop a restore from another thread, and the user's own `threadpool_limits`.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(thread_count)


_get_pool = cache(_ThreadPool)
_get_blas_limiter = cache(_BlasLimiter)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
    os.register_at_fork(after_in_child=_get_blas_limiter.cache_clear)


def get_thread_count() -> int:
    return _get_pool().size


@contextmanager
def limit_threads(max_threads: int) -> Iterator[None]:
    """Use at most `max_threads` threads of the pool, in the whole process."""
    pool = _get_pool()
    reserved_count = max(0, pool.size - max_threads)
    pool.release(-reserved_count)
    try:
        yield
    finally:
        pool.release(reserved_count)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread. Its idle threads spin-wait, and would take cores from the pool."""
    limiter = _get_blas_limiter()
    keys = limiter.acquire()
    try:
        yield
    finally:
        limiter.release(keys)


def check_cancelled() -> None:
    """Unwind this worker if its caller failed or was interrupted. Long Python loops call this in each iteration."""
    for event in _thread_state.cancel_events:
        if event.is_set():
            raise _Cancelled


def run_interruptibly[Result](function: Callable[[], Result], cost: float) -> Result:
    """Call a library function that releases the GIL but cannot be interrupted.

    If `cost` is high, the call runs on its own thread, which KeyboardInterrupt abandons. The thread is not a daemon,
    because BLAS would crash if the interpreter unloaded it during the call.
    """
    if cost < _MAX_CALL_COST:
        return function()
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run_function]).start()
    while not wait([future], timeout=0.1).done:
        check_cancelled()
    return future.result()


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_workers: int | None = None
) -> list[Result]:
    """Return `[function(item) for item in items]`, computed on this thread and any idle cores. Calls can nest.

    At most `max_workers` items are processed at once.
    """
    if len(items) < 2:
        check_cancelled()
        return [function(item) for item in items]
    pool, cancel_event = _get_pool(), threading.Event()
    cancel_events = (*_thread_state.cancel_events, cancel_event)
    results: list[Any] = [None] * len(items)
    queue, max_running = enumerate(items), max_workers or sys.maxsize
    workers: dict[Future[None], ThreadPoolExecutor] = {}

    # `before_item` is a parameter, because a cycle among these closures would keep `function` and its arrays alive.
    def process_queue(before_item: Callable[[int], None]) -> None:
        outer_events, _thread_state.cancel_events = _thread_state.cancel_events, cancel_events
        try:
            for index, item in queue:
                before_item(index)
                check_cancelled()
                results[index] = function(item)
        except _Cancelled:
            pass
        except BaseException:
            cancel_event.set()
            raise
        finally:
            _thread_state.cancel_events = outer_events

    def run_worker(worker: ThreadPoolExecutor) -> None:
        try:
            with single_threaded_blas():  # The caller's limit can be thread-local.
                process_queue(lambda _: None)
        finally:
            pool.release(1, worker)

    def start_idle_workers(index: int) -> None:
        if pool.idle_count > 0:
            for worker in pool.acquire(min(len(items) - index, max_running - len(workers)) - 1):
                workers[worker.submit(copy_context().run, run_worker, worker)] = worker

    with single_threaded_blas():
        try:
            process_queue(start_idle_workers)
        finally:
            unstarted = [workers.pop(future) for future in list(workers) if future.cancel()]
            pool.release(len(unstarted), *unstarted)
            _join_workers(pool, list(workers), cancel_event)
    check_cancelled()
    return results


def _join_workers(pool: _ThreadPool, futures: list[Future[None]], cancel_event: threading.Event) -> None:
    """Wait for `futures`, and let their nested calls use this thread's core meanwhile."""
    pool.release(1)
    try:
        for future in futures:
            future.result()
    except BaseException:
        cancel_event.set()
        wait(futures)
        raise
    finally:
        pool.release(-1)


def parallel_map_ranges[Result](function: Callable[[int, int], Result], count: int, item_cost: float) -> list[Result]:
    """Call `function(start, stop)` on consecutive ranges that cover `range(count)`."""
    if count * item_cost < 2 * _MIN_RANGE_COST:
        return [function(0, count)]
    max_ranges = int(min(_MAX_RANGE_COUNT, max(16, count * item_cost / _MIN_EXTRA_RANGE_COST)))
    ranges = _split_range(count, item_cost, max_ranges)
    return parallel_map(lambda bounds: function(*bounds), ranges, _select_worker_count(count * item_cost))


def parallel_for(function: Callable[[int, int], None], count: int, item_cost: float) -> None:
    """Apply `parallel_map_ranges` to a `function` whose effect, rounding included, does not depend on the ranges.

    The ranges can then follow the number of idle cores, so a busy machine makes fewer calls.
    """
    total_cost = count * item_cost
    if total_cost < 2 * _MIN_RANGE_COST:
        function(0, count)
        return
    max_workers = _select_worker_count(total_cost)
    worker_count = min(max_workers, 1 + max(0, _get_pool().idle_count))
    # A long call is split further, so that cores which become idle can join it.
    range_count = min(count, worker_count * ceil(total_cost / worker_count / _MIN_EXTRA_RANGE_COST))
    parallel_map(lambda bounds: function(*bounds), _make_equal_ranges(count, range_count), max_workers)


def parallel_sum(function: Callable[[int, int], Any], count: int, item_cost: float, result_size: int) -> Any:
    """Sum `function(start, stop)`, a new array of `result_size` elements, over ranges that cover `range(count)`."""
    if count * item_cost < 2 * _MIN_RANGE_COST:
        return function(0, count)
    # Each range zeroes and returns a full result, which must be cheap relative to its work.
    ranges = _split_range(count, item_cost, int(min(16, max(2, count * item_cost / (40 * result_size)))))
    batch_size = max(get_thread_count(), 2**22 // result_size)
    total, max_workers = None, _select_worker_count(count * item_cost)
    for start in range(0, len(ranges), batch_size):
        batch = ranges[start : start + batch_size]
        for partial_sum in parallel_map(lambda bounds: function(*bounds), batch, max_workers):
            if total is None:
                total = partial_sum
            else:
                total += partial_sum
    return total


def _select_worker_count(total_cost: float) -> int:
    """Return the count n that minimizes `total_cost / n + n * _WORKER_START_COST`."""
    return max(2, round(sqrt(total_cost / _WORKER_START_COST)))


def _split_range(count: int, item_cost: float, max_ranges: int) -> list[tuple[int, int]]:
    """Split `range(count)` into 2**k equal ranges, exceeding `max_ranges` only to keep each call interruptible."""
    total_cost = count * item_cost
    target_count = int(min(total_cost / _MIN_RANGE_COST, max(max_ranges, total_cost / _MAX_CALL_COST), count))
    return _make_equal_ranges(count, 1 << (max(1, target_count).bit_length() - 1))


def _make_equal_ranges(count: int, range_count: int) -> list[tuple[int, int]]:
    return list(pairwise(count * index // range_count for index in range(range_count + 1)))
