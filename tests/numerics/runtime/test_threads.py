import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg  # noqa: F401 (loads SciPy's BLAS)
from threadpoolctl import threadpool_info, threadpool_limits

from fitdoctor.numerics.runtime import threads


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def run_script(script):
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)


def test_run_interruptibly_does_not_block_keyboard_interrupt():
    released, timer = threading.Event(), threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.run_interruptibly(released.wait, 1e12)
    finally:
        released.set()
        timer.join()
    assert threads.run_interruptibly(lambda: 7, 1e12) == 7
    with pytest.raises(ZeroDivisionError):
        threads.run_interruptibly(lambda: 1 / 0, 1e12)


def test_parallel_map_preserves_order_and_releases_threads_after_error():
    assert threads.parallel_map(lambda item: threads.parallel_map(abs, [-item, 1]), range(20)) == [
        [item, 1] for item in range(20)
    ]
    with pytest.raises(ZeroDivisionError):
        threads.parallel_map(lambda item: 1 / (item - 7), range(20))
    assert threads._get_pool().idle_count == threads.get_thread_count() - 1


@pytest.mark.parametrize("max_threads", [1, 2])
@pytest.mark.parametrize(("count", "item_cost"), [(0, 1), (3, 1e8), (1001, 10), (1001, 1e3), (1001, 1e5)])
def test_parallel_for_covers_each_index_once(count, item_cost, max_threads):
    indices = []
    with threads.limit_threads(max_threads):
        threads.parallel_for(lambda start, stop: indices.extend(range(start, stop)), count, item_cost)
    assert sorted(indices) == list(range(count))


def test_parallel_map_frees_results_without_garbage_collection():
    gc.disable()
    try:
        with threads.limit_threads(1):
            reference = weakref.ref(threads.parallel_map(np.zeros, [1, 2])[0])
        assert reference() is None
    finally:
        gc.enable()


def test_parallel_map_respects_max_workers():
    def get_thread_id(_):
        threading.Event().wait(0.005)
        return threading.get_ident()

    assert set(threads.parallel_map(get_thread_id, range(10), max_workers=1)) == {threading.get_ident()}


def test_parallel_sum_is_independent_of_thread_count():
    values = np.random.default_rng(0).normal(size=(10_000, 3))

    def compute_sum():
        return threads.parallel_sum(lambda start, stop: values[start:stop].sum(axis=0), len(values), 1000, 3)

    with threads.limit_threads(1):
        serial_sum = compute_sum()
    assert compute_sum().tolist() == serial_sum.tolist() == pytest.approx(values.sum(axis=0))


def test_single_threaded_blas_limits_library_loaded_later():
    run_script("""
import numpy, threadpoolctl
from fitdoctor.numerics.runtime.threads import single_threaded_blas
def get_counts():
    return {info["num_threads"] for info in threadpoolctl.threadpool_info() if info["user_api"] == "blas"}
expected = get_counts()
with single_threaded_blas():
    import scipy.linalg
    with single_threaded_blas():
        assert get_counts() <= {1}
assert get_counts() == expected
""")


def test_single_threaded_blas_restores_count_after_overlapping_threads():
    with threadpool_limits(3, "blas"), ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        expected = get_blas_thread_counts()
        contexts = {executor: threads.single_threaded_blas() for executor in (first, second)}
        for executor, context in contexts.items():
            executor.submit(context.__enter__).result()
        first.submit(contexts[first].__exit__, None, None, None).result()
        limited = second.submit(get_blas_thread_counts).result()
        second.submit(contexts[second].__exit__, None, None, None).result()
        assert limited <= {1}
        assert get_blas_thread_counts() == expected


def test_single_threaded_blas_leaves_user_limits_effective_in_other_threads():
    def get_limited_counts():
        with threadpool_limits(3, "blas"):
            return get_blas_thread_counts()

    with threads.single_threaded_blas():
        pass
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(get_limited_counts).result() <= {3}


def test_single_threaded_blas_restores_thread_local_counts(monkeypatch):
    class ThreadLocalLibrary(threading.local):
        internal_api, filepath, num_threads = "mkl", "libmkl_rt.so", 4

        def set_num_threads(self, count):
            self.num_threads = count

    library = ThreadLocalLibrary()
    limiter = threads._get_blas_limiter()
    limiter.release(limiter.acquire())
    monkeypatch.setattr(limiter, "_libraries", [library])
    with ThreadPoolExecutor(1) as executor:
        context = threads.single_threaded_blas()
        with threads.single_threaded_blas():
            executor.submit(context.__enter__).result()
        assert (library.num_threads, executor.submit(lambda: library.num_threads).result()) == (4, 1)
        executor.submit(context.__exit__, None, None, None).result()
        assert executor.submit(lambda: library.num_threads).result() == 4
