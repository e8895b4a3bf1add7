"""The kernel matrix of a training set, and its caches.

Cached and recomputed values are summed in different orders, so a cache's size affects a fit's rounding errors. The
size therefore never depends on the thread count or the free memory. Instead, `reserve_cache_memory` limits how many
caches exist at once.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.kernels.block import KernelBlock, make_computed_block, make_lazy_block
from fitdoctor.numerics.kernels.functions import Kernel, NumericKernel
from fitdoctor.numerics.kernels.inputs import (
    KernelInput,
    LookupInput,
    compute_kernel_values,
    supports_lazy_rows,
)
from fitdoctor.numerics.kernels.microkernels import KernelTransform, add_cached_rows
from fitdoctor.numerics.runtime.arrays import make_strided_permutation
from fitdoctor.numerics.runtime.cost_model import select_kernel_cache_rows, should_cache_pairwise_values
from fitdoctor.numerics.runtime.jit import jit_with_gil
from fitdoctor.numerics.runtime.memory import get_memory_limit
from fitdoctor.numerics.runtime.threads import check_cancelled, parallel_map_ranges

# In nanoseconds per kernel value. Above it, gathering values from cached rows is faster than recomputing them.
_MIN_GATHERED_VALUE_COST = 2.5
_MAX_ROWS_PER_PRODUCT = 1024
# Float32 kernel values are used only if their estimated error is below the first and `tol` is at least the second.
_MAX_FLOAT32_ROUNDING_ERROR, _MIN_FLOAT32_TOL = 2e-3, 1e-5
# The fractions of the memory limit for one cache, and for all concurrent caches of one type.
_MAX_CACHE_FRACTION, _MAX_TOTAL_CACHE_FRACTION = 1 / 8, 1 / 4


def clamp_cache_bytes(nbytes: float) -> float:
    """Reduce a cache size to what the memory limit allows for one cache."""
    return min(nbytes, _MAX_CACHE_FRACTION * get_memory_limit())


def estimate_row_cache_bytes(points: KernelInput, row_count: int, cache_bytes: float, is_reused: bool) -> float:
    """Bound the bytes that a `KernelMatrix` of `row_count` of these points and its submatrices cache."""
    itemsize = points.dtype.itemsize
    cached_row_count = select_kernel_cache_rows(
        row_count=row_count,
        itemsize=itemsize,
        value_cost=points.value_cost,
        cache_bytes=cache_bytes,
        is_reused=is_reused,
    )
    return min(cache_bytes, 2 * cached_row_count * row_count * itemsize)


@cache
def _get_reservations(cache_type: str, process_id: int) -> tuple[threading.Condition, list[float]]:
    """Return a lock and the sizes of the current reservations. A forked process starts with none."""
    return threading.Condition(), []


@contextmanager
def reserve_cache_memory(cache_type: Literal["pairwise", "rows"], nbytes: float) -> Iterator[None]:
    """Wait until a cache of `nbytes` fits beside the other threads' caches of that type, and reserve the bytes.

    Each type has its own limit, so the holder of a "pairwise" reservation can wait for "rows" without deadlock.
    """
    condition, sizes = _get_reservations(cache_type, os.getpid())
    with condition:
        while nbytes and any(sizes) and sum(sizes) + nbytes > _MAX_TOTAL_CACHE_FRACTION * get_memory_limit():
            check_cancelled()
            condition.wait(timeout=0.1)
        sizes.append(nbytes)
    try:
        yield
    finally:
        with condition:
            sizes.remove(nbytes)
            condition.notify_all()


class KernelMatrix:
    """The square matrix K of a set of points, accessed through `block`, `add_rows` and `take`.

    Rows that are expensive to compute are held in an LRU cache of at most `cache_bytes`. `is_reused` means that
    several problems will be solved on this matrix, which makes cheaper rows worth caching too.
    """

    def __init__(
        self,
        points: KernelInput,
        transform: KernelTransform,
        cache_bytes: float,
        is_reused: bool = False,
        parent: "tuple[KernelMatrix, ndarray] | None" = None,
    ) -> None:
        self.size, self.dtype, self.value_cost = len(points), points.dtype, points.value_cost
        self.supports_lazy_rows, self.is_on_gpu = supports_lazy_rows(points), points.is_on_gpu
        self._points, self._transform, self._cache_bytes = points, transform, cache_bytes
        # A matrix whose cached rows can be gathered, and the indices of these points in it.
        self._parent = parent
        self._capacity = select_kernel_cache_rows(
            row_count=self.size,
            itemsize=self.dtype.itemsize,
            value_cost=self.value_cost,
            cache_bytes=cache_bytes,
            is_reused=is_reused,
        )
        self._should_gather = self._capacity > 0 and self.value_cost > _MIN_GATHERED_VALUE_COST
        # Whether rows are cached, but a submatrix would compute its own values.
        self.has_unshared_cache = self._capacity > 0 and not self._should_gather
        self._cache = np.empty((self._capacity, self.size), self.dtype)
        if self._capacity:
            self._slot_by_row, self._row_by_slot = np.full(self.size, -1), np.full(self._capacity, -1)
            self._access_times = np.zeros(self._capacity, int)
            self._used_slot_count = self._time = 0

    def take(self, rows: ndarray) -> "KernelMatrix":
        """Return K[rows][:, rows], which reads this matrix's cached rows and uses the remainder of its cache size."""
        parent = (self, rows) if self._should_gather else None
        cache_bytes = self._cache_bytes - self._cache.nbytes
        return KernelMatrix(self._points.take(rows), self._transform, cache_bytes, parent=parent)

    def allocate_buffer(self, max_size: int) -> Any:
        """Return a buffer for blocks of up to `max_size` rows."""
        return self._points.allocate_block_buffer(max_size)

    def block(self, rows: ndarray, buffer: Any) -> KernelBlock:
        """Compute K[rows][:, rows] in a `buffer` from `allocate_buffer`."""
        points = self._points.take(rows)
        if self._should_gather:
            values = buffer[: len(rows) ** 2].reshape(len(rows), -1)
            self._gather(rows, rows, points, values, np.arange(len(rows)))
        else:
            values = points.compute_block(self._transform, buffer)
        return make_computed_block(values, self._transform)

    def make_full_block(self, lazy: bool) -> KernelBlock:
        """Return all of K. With `lazy`, and if `supports_lazy_rows`, each row is computed on first access."""
        points, rows, buffer = self._points, np.arange(self.size), self.allocate_buffer(self.size)
        if lazy and supports_lazy_rows(points):
            return make_lazy_block(points.values, points.get_partner_values(), rows, self._transform, buffer)
        return self.block(rows, buffer)

    def add_rows(self, rows: ndarray, coefficients: ndarray, out: ndarray, columns: ndarray | None = None) -> None:
        """Add `coefficients @ K[rows][:, columns]` to `out`. By default, all columns are used."""
        rows, coefficients = _interleave_nonzeros(rows, coefficients)
        if self._capacity and len(rows):
            if columns is None:
                self._cache_rows(rows)
            is_cached = self._slot_by_row[rows] >= 0
            self._add_cached_rows(rows[is_cached], coefficients[is_cached], out, columns)
            rows, coefficients = rows[~is_cached], coefficients[~is_cached]
        if len(rows):
            right = self._points if columns is None else self._points.take(columns)
            batch_size = len(rows) if self.is_on_gpu else _MAX_ROWS_PER_PRODUCT
            for start in range(0, len(rows), batch_size):
                batch = slice(start, start + batch_size)
                left = self._points.take(rows[batch])
                right.add_products(left, self._transform, coefficients[None, batch], out[None])

    def _add_cached_rows(self, rows: ndarray, coefficients: ndarray, out: ndarray, columns: ndarray | None) -> None:
        sums = out if columns is None else np.zeros(self.size)
        slots, coefficients = self._slot_by_row[rows], coefficients.astype(self.dtype)
        parallel_map_ranges(
            lambda start, stop: add_cached_rows(self._cache, slots, coefficients, start, stop, sums),
            self.size,
            0.3 * len(slots),
        )
        if columns is not None:
            out += sums[columns]

    def _cache_rows(self, rows: ndarray) -> None:
        """Load as many of `rows` as fit into the cache, evicting the least recently used rows."""
        self._time += 1
        slots = self._slot_by_row[rows]
        self._access_times[slots[slots >= 0]] = self._time
        missing = rows[slots < 0][: self._capacity - np.count_nonzero(slots >= 0)]
        if not len(missing):
            return
        if self._used_slot_count + len(missing) <= self._capacity:
            slots = np.arange(self._used_slot_count, self._used_slot_count + len(missing))
        else:
            slots = np.argpartition(self._access_times, len(missing) - 1)[: len(missing)]
            evicted = self._row_by_slot[slots]
            self._slot_by_row[evicted[evicted >= 0]] = -1
        self._used_slot_count = min(self._capacity, self._used_slot_count + len(missing))
        if self._parent:
            parent, parent_rows = self._parent
            parent._gather(parent_rows[missing], parent_rows, self._points, self._cache, slots)
        else:
            compute_kernel_values(self._points.take(missing), self._points, self._transform, self._cache, slots)
        self._slot_by_row[missing], self._row_by_slot[slots], self._access_times[slots] = slots, missing, self._time

    def _gather(
        self, rows: ndarray, columns: ndarray, column_points: KernelInput, out: ndarray, out_rows: ndarray
    ) -> None:
        """Write K[rows][:, columns] to `out[out_rows]`, reading the cached rows and computing the others."""
        slots = self._slot_by_row[rows]
        is_cached = slots >= 0
        cached_rows, cached_columns = LookupInput(self._cache, slots[is_cached]), LookupInput(self._cache, columns)
        compute_kernel_values(cached_rows, cached_columns, KernelTransform(), out, out_rows[is_cached])
        missing_points = self._points.take(rows[~is_cached])
        compute_kernel_values(missing_points, column_points, self._transform, out, out_rows[~is_cached])


@jit_with_gil
def _interleave_nonzeros(rows: ndarray, coefficients: ndarray) -> tuple[ndarray, ndarray]:
    """Drop the rows whose coefficient is 0, and mix those of opposite signs, which keeps float32 partial sums small."""
    new_rows, new_coefficients, count = np.empty(len(rows), np.intp), np.empty(len(rows)), 0
    for index in make_strided_permutation(len(rows)):
        new_rows[count], new_coefficients[count] = rows[index], coefficients[index]
        count += coefficients[index] != 0
    return new_rows[:count], new_coefficients[:count]


@dataclass(frozen=True)
class PairwiseCache:
    """X with all its pairwise values, which every gamma, C, fold and pair of classes of a sweep can read.

    A GPU recomputes values faster than it could read them, so there the cache holds only the uploaded points.
    Indexing it selects rows, so that it can replace X in cross-validation.
    """

    X: Any
    points: KernelInput
    max_magnitude: float

    def __getitem__(self, rows: ndarray) -> "PairwiseCache":
        return PairwiseCache(self.X[rows], self.points.take(rows), self.max_magnitude)


@contextmanager
def open_pairwise_cache(kernel: Kernel, X: Any, cache_bytes: float) -> Iterator[PairwiseCache | None]:
    """Reserve memory and compute the pairwise values. Yield None if they are cheap or exceed `cache_bytes`."""
    [points] = kernel.make_inputs([X], np.float32)
    if points.is_on_gpu:
        yield PairwiseCache(X, points, float(points.compute_magnitudes().max()))
        return
    row_count, itemsize = len(points), points.dtype.itemsize
    if not should_cache_pairwise_values(
        row_count=row_count, itemsize=itemsize, value_cost=points.value_cost, cache_bytes=cache_bytes
    ):
        del points
        yield None
        return
    with reserve_cache_memory("pairwise", row_count**2 * itemsize):
        max_magnitude = float(points.compute_magnitudes().max())
        points = LookupInput(compute_kernel_values(points, points, KernelTransform()), np.arange(row_count))
        yield PairwiseCache(X, points, max_magnitude)


@dataclass(frozen=True)
class KernelDataset:
    """Training rows with their kernel: the source of `KernelInput`s in either precision."""

    kernel: Kernel
    X: Any
    pairwise_cache: PairwiseCache | None = None

    def make_input(self, dtype: Any, rows: ndarray | None = None) -> KernelInput:
        """Prepare `rows`, or all rows. Every subset has the same center."""
        if self.pairwise_cache and self.pairwise_cache.points.dtype.itemsize >= np.dtype(dtype).itemsize:
            points = self.pairwise_cache.points
        elif rows is not None and isinstance(self.kernel, NumericKernel):
            return self.kernel.make_inputs([self.X[rows]], dtype, self.kernel.compute_center(self.X))[0]
        else:
            [points] = self.kernel.make_inputs([self.X], dtype)
        return points if rows is None else points.take(rows)

    def make_solver_input(self, tol: float) -> tuple[KernelInput, float]:
        """Return all points, in float32 unless that is too coarse, and the rounding error of a kernel value."""
        if tol >= _MIN_FLOAT32_TOL:
            points, cache = self.make_input(np.float32), self.pairwise_cache
            max_magnitude = cache.max_magnitude if cache else float(points.compute_magnitudes().max())
            rounding_error = self.kernel.estimate_rounding_error(max_magnitude)
            if rounding_error < _MAX_FLOAT32_ROUNDING_ERROR or points.dtype == np.float64:
                return points, rounding_error
            del points
        return self.make_input(np.float64), 0.0
