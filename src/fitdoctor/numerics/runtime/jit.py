"""Numba decorators with shared options, and a disk cache that tracks each function's dependencies."""

import hashlib
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, EnumType
from functools import partial, wraps
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.registry import CPUDispatcher

from fitdoctor.numerics.runtime.threads import run_interruptibly

# Full fastmath assumes that NaN never occurs, but solvers detect invalid input by propagating NaN.
_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
_INLINE_OPTIONS: dict[str, Any] = {
    **_OPTIONS,
    "forceinline": True,
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_SCALAR_TYPES = (int, float, complex, str, bytes, NoneType, slice, range, Enum, np.generic, np.dtype, numba.types.Type)


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile `function` on first use, release the GIL in calls, and cache the machine code on disk if possible."""
    return _Dispatcher(function, targetoptions={**_OPTIONS, **options, "nopython": True, "no_cfunc_wrapper": True})


def jit_without_refcounts(function: Callable[..., Any]) -> Callable[..., Any]:
    """Apply `jit` to a function that allocates no arrays. Reference counting costs more than a short row does."""
    return jit(function, _nrt=False)


def jit_with_gil(function: Callable[..., Any]) -> Callable[..., Any]:
    """Apply `jit` to a function that takes microseconds, and keep the GIL during its calls.

    While other threads wait for the GIL, each release costs all of them up to 40 microseconds. NumPy releases it in
    nearly every operation on more than 500 elements, so such functions replace those in a solver's inner loop.
    """
    return jit(function, nogil=False)


# For functions that only compiled code calls. Inlining lets the caller's loop vectorize. They count no references,
# so they must neither allocate arrays nor receive new arrays from a callee.
jit_inline: Callable[..., Any] = numba.njit(**_INLINE_OPTIONS)
# Without reassociation, sums stay scalar, which is faster than vector gathers for short sparse rows.
jit_inline_ordered: Callable[..., Any] = numba.njit(**{**_INLINE_OPTIONS, "fastmath": {"contract"}})


def overload_by_type(select_implementation: Callable[..., Any]) -> Callable[..., Any]:
    """Define an inlined function whose implementation is selected from the Numba types of its arguments.

    Use this instead of `numba.extending.overload`, whose implementations the disk cache cannot track.
    """

    @wraps(select_implementation)
    def wrapper(*arguments: Any) -> Any:
        raise TypeError(f"{select_implementation.__name__} can be called only from compiled code.")

    register = numba.extending.overload(wrapper, jit_options={**_OPTIONS, "forceinline": True}, strict=False)
    register(select_implementation)
    return wrapper


class _Dispatcher(CPUDispatcher):
    _cache: Any

    def compile(self, signature: Any) -> Any:
        # The cache is opened here, where all dependencies are defined, and so costs nothing at import.
        if isinstance(self._cache, NullCache):
            with suppress(RuntimeError):  # No cache directory is writable.
                self._cache = _DependencyCache(self.py_func, hash_dependencies(self))
        # KeyboardInterrupt is raised on the main thread, and inside LLVM's bindings it can crash the process.
        is_main_thread = threading.current_thread() is threading.main_thread()
        return run_interruptibly(partial(super().compile, signature), math.inf if is_main_thread else 0)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().__call__(*arguments, **keywords)
        except SystemError as error:
            # Numba wraps a KeyboardInterrupt that is raised while it boxes a tuple of arrays.
            cause: BaseException | None = error
            while isinstance(cause, SystemError):
                cause = cause.__cause__
            raise cause or error from None


class _DependencyCache(FunctionCache):
    """A cache whose file names include `checksum`. Numba itself detects only changes to a function's own file."""

    def __init__(self, function: Callable[..., Any], checksum: str) -> None:
        super().__init__(function)
        filename = f"{self._impl.filename_base}.{checksum}"
        self._cache_file = IndexDataCacheFile(self.cache_path, filename, self._impl.locator.get_source_stamp())

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:
            # A truncated or corrupt file is a cache miss. Unpickling one can raise any exception.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        # A full disk or an unreadable index costs the next process a compilation, and must not fail this one.
        with suppress(Exception):
            super().save_overload(signature, result)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return (*super()._index_key(signature, codegen), _get_field_names(signature))


def _get_field_names(numba_type: Any) -> tuple[Any, ...]:
    """Return the fields of nested named tuples. Numba's type equality ignores their order; machine code does not."""
    if not isinstance(numba_type, tuple | numba.types.BaseTuple):
        return ()
    return (getattr(numba_type, "fields", ()), *map(_get_field_names, numba_type))


def hash_dependencies(dispatcher: Any) -> str:
    """Hash the bytecode and options of a compiled function, and every function and constant that it references.

    Numba freezes global constants into machine code, so their values count too, such as the host's vector width.
    Loaded objects are hashed, not source files, which can change while a process runs.
    """
    packages = {name.partition(".")[0] for name in (__name__, dispatcher.py_func.__module__ or "")}
    visited_functions: set[FunctionType] = set()

    def describe(value: Any) -> Any:
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.shape, value.tobytes()
        if isinstance(value, tuple | list | EnumType):
            return getattr(value, "_fields", None), [describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, dict):
            return describe(list(value.items()))
        if isinstance(value, CodeType):
            return value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames, describe(value.co_consts)
        if isinstance(value, CPUDispatcher):
            return describe(value.targetoptions), describe(value.py_func)
        if not isinstance(value, ModuleType | type) and hasattr(value, "__wrapped__"):  # An intrinsic or an overload.
            return describe(value.__wrapped__)
        if isinstance(value, FunctionType) and value not in visited_functions and _is_defined_in(value, packages):
            visited_functions.add(value)
            return describe([value.__code__, value.__defaults__, *_iter_references(value, packages)])
        return getattr(value, "__name__", type(value).__name__), isinstance(value, type) and vars(value).get("_fields")

    return hashlib.sha256(repr(describe(dispatcher)).encode()).hexdigest()[:12]


def _is_defined_in(value: FunctionType | ModuleType, packages: set[str]) -> bool:
    module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    return module_name.partition(".")[0] in packages


def _iter_references(function: FunctionType, packages: set[str]) -> Iterator[Any]:
    """Yield the closure values, globals, and attributes of modules in `packages` that `function` can read."""
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    names = list(_iter_names(function.__code__))
    namespaces = [function.__globals__]
    for namespace in namespaces:
        for value in (namespace[name] for name in names if name in namespace):
            yield value
            if isinstance(value, ModuleType) and _is_defined_in(value, packages) and vars(value) not in namespaces:
                namespaces.append(vars(value))


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)
