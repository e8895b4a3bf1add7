"""The warning filters and threads under which candidates are fitted."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from operator import call
from typing import Any

from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import ThreadpoolController

from fitdoctor.diagnosis.families import ModelFamily
from fitdoctor.numerics.runtime.threads import parallel_map, single_threaded_blas

_SKLEARN_INTERRUPT_WARNING = "Training interrupted by user"
_MIN_LIBRARY_THREAD_ROWS = 50_000
_convergence_warnings: ContextVar[list[str] | None] = ContextVar("convergence_warnings", default=None)


class _WarningSuppressor:
    """A reference-counted context: filters are process-wide, so the first thread sets them and the last restores them.

    A search tries bad settings on purpose, so its warnings mean nothing to the user.
    """

    def __init__(self) -> None:
        self._lock, self._entry_count, self._exit_stack = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._entry_count:
                self._exit_stack.enter_context(warnings.catch_warnings(action="ignore"))
                warnings.filterwarnings("always", _SKLEARN_INTERRUPT_WARNING)
                warnings.filterwarnings("always", category=ConvergenceWarning)
                warnings.showwarning = _handle_warning
            self._entry_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._entry_count -= 1
                if not self._entry_count:
                    self._exit_stack.close()


def _handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    """Raise the KeyboardInterrupt that scikit-learn's MLP turns into a warning, and record convergence warnings.

    Others arrive here despite the filters, because scikit-learn's forests reset those from any thread, and are dropped.
    """
    if _SKLEARN_INTERRUPT_WARNING in str(message):
        raise KeyboardInterrupt
    if isinstance(message, ConvergenceWarning) and (messages := _convergence_warnings.get()) is not None:
        messages.append(str(message))


suppress_fit_warnings = _WarningSuppressor()


@contextmanager
def record_convergence_warnings() -> Iterator[list[str]]:
    """Suppress warnings, and collect the text of each `ConvergenceWarning` from the calling thread."""
    messages: list[str] = []
    with suppress_fit_warnings(), _convergence_warnings.set(messages):
        yield messages


def disable_openmp() -> AbstractContextManager:
    """Limit OpenMP to one thread, for the calling thread only."""
    return _get_openmp_controller().limit(limits=1)


@contextmanager
def limit_library_threads(row_count: int) -> Iterator[None]:
    """Limit OpenMP and BLAS to one thread unless `row_count` is large, since concurrent fits use the cores better.

    Their threads synchronize often and spin while they wait. On few rows that gains little, takes cores from the
    other fits, and on a busy machine can be 100 times slower.
    """
    if row_count >= _MIN_LIBRARY_THREAD_ROWS:
        yield
    else:
        with disable_openmp(), single_threaded_blas():
            yield


def map_fits[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], family: ModelFamily
) -> list[Result]:
    """Return `[function(item) for item in items]`, computed concurrently where that is safe for the fits of `family`.

    A user-supplied estimator may not be thread-safe. On a huge table, each fit uses the cores and the memory itself.
    """
    if family.is_user_supplied or family.context.plan.is_huge:
        return list(map(function, items))
    return map_without_openmp(function, items)


def map_without_openmp[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `parallel_map`, with OpenMP limited to one thread in each call."""

    def call_single_threaded(item: Item) -> Result:
        with disable_openmp():
            return function(item)

    return parallel_map(call_single_threaded, items)


def run_steps(family: ModelFamily, *steps: Callable[[], Any]) -> list[Any]:
    """Return the results of independent `steps` that fit or apply a model of `family`. See `map_fits`."""
    return map_fits(call, steps, family)


@cache
def _get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
