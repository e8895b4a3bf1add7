"""Array layouts and index permutations for compiled loops."""

import math

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.runtime.jit import jit, jit_without_refcounts
from fitdoctor.numerics.runtime.threads import parallel_map_ranges


def as_read_only(array: ndarray) -> ndarray:
    """Return a read-only view. Data frames give read-only arrays, so this avoids a second Numba specialization."""
    view = array.view()
    view.flags.writeable = False
    return view


def as_row_major(values: ndarray) -> ndarray:
    """Return `np.ascontiguousarray(values)`, copied in parallel in cache-sized blocks."""
    if values.flags.c_contiguous:
        return values
    out = np.empty(values.shape, values.dtype)
    block_size = max(64, 30_000 // values.shape[1])

    def copy_rows(start: int, stop: int) -> None:
        for block_start in range(start, stop, block_size):
            block = slice(block_start, min(block_start + block_size, stop))
            out[block] = values[block]

    parallel_map_ranges(copy_rows, len(values), 2 * values.shape[1])
    return out


@jit_without_refcounts
def shuffle_indices(indices: ndarray, seed: int) -> int:
    """Shuffle `indices` in place (Fisher-Yates, with a linear congruential generator), and return the next seed."""
    state = np.uint64(seed)
    for index in range(1, len(indices)):
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        swap_index = (state >> np.uint64(32)) * np.uint64(index + 1) >> np.uint64(32)
        indices[index], indices[swap_index] = indices[swap_index], indices[index]
    return np.int64(state)  # type: ignore[return-value]


def make_random_permutation(count: int, generator: np.random.Generator, run_length: int = 1) -> ndarray:
    """Return `range(count)` with its runs of `run_length` in random order. It is faster than NumPy's shuffle."""
    starts = np.arange(0, count, run_length)
    shuffle_indices(starts, int(generator.integers(2**63)))
    if run_length == 1:
        return starts
    indices = (starts[:, None] + np.arange(run_length)).ravel()
    return indices[indices < count]


@jit
def make_strided_permutation(count: int) -> ndarray:
    """Return a deterministic permutation with a golden-ratio stride.

    It interleaves rows that are sorted by class, so float32 partial sums of signed coefficients stay small.
    """
    stride = max(1, int(0.618 * count))
    while count and math.gcd(stride, count) > 1:
        stride += 1
    indices, index = np.empty(count, np.intp), 0
    for position in range(count):
        indices[position] = index
        index = index + stride - count * (index + stride >= count)
    return indices
