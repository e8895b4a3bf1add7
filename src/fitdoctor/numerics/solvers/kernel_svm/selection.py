"""The rows that the decomposition method optimizes next: an active set, or a working set."""

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.runtime.jit import jit
from fitdoctor.numerics.solvers.kernel_svm.state import (
    DualState,
    compute_gradient_extremes,
    get_low_gradient,
    get_up_gradient,
    is_free,
)

_BIN_COUNT = 1024


@jit
def find_violators(state: DualState) -> tuple[float, float, ndarray, int]:
    """Return max(g[I_up]), min(g[I_low]), and the mask and the count of the rows that remain after shrinking.

    These are the rows in I_up above the lowest quarter of that range, and those in I_low below its highest quarter.
    """
    coefficients, gradient, lower, upper, epsilon = state
    up_max, low_min = compute_gradient_extremes(state)
    margin = (up_max - low_min) / 4
    is_active, count = np.empty(len(gradient), np.bool_), 0
    for row in range(len(gradient)):
        up_gradient = get_up_gradient(gradient[row], coefficients[row], upper[row], epsilon)
        low_gradient = get_low_gradient(gradient[row], coefficients[row], lower[row], epsilon)
        is_active[row] = is_violator = (up_gradient >= low_min + margin) | (low_gradient <= up_max - margin)
        count += is_violator
    return up_max, low_min, is_active, count


@jit
def select_working_set(
    state: DualState, up_max: float, low_min: float, previous: ndarray, size: int, oversampling: int
) -> tuple[ndarray, ndarray]:
    """Select at most `size` rows: violators in I_up, violators in I_low, then free coefficients of `previous`.

    Returns them in that order, and in ascending order.
    """
    coefficients, gradient, lower, upper, epsilon = state
    row_count = len(gradient)
    free_rows, free_count = np.empty(size, np.intp), 0
    for row in previous:
        if is_free(coefficients[row], lower[row], upper[row]) and free_count < 0.4 * size:
            free_rows[free_count] = row
            free_count += 1
    # Binning replaces a sort. Bin 0 holds the largest violations, and bin _BIN_COUNT the ineligible rows.
    up_bins, low_bins = np.empty(row_count, np.uint16), np.empty(row_count, np.uint16)
    scale = (_BIN_COUNT - 1) / (up_max - low_min)
    for row in range(row_count):
        up_bin = (up_max - get_up_gradient(gradient[row], coefficients[row], upper[row], epsilon)) * scale
        low_bin = (get_low_gradient(gradient[row], coefficients[row], lower[row], epsilon) - low_min) * scale
        up_bins[row] = np.int32(up_bin if up_bin < _BIN_COUNT else _BIN_COUNT)
        low_bins[row] = np.int32(low_bin if low_bin < _BIN_COUNT else _BIN_COUNT)
    is_selected, selected = np.zeros(row_count, np.bool_), np.empty(size, np.intp)
    count = _append_violators(up_bins, (size - free_count) // 2, oversampling, is_selected, selected, np.intp(0))
    count = _append_violators(low_bins, size - free_count - count, oversampling, is_selected, selected, count)
    for row in free_rows[:free_count]:
        if not is_selected[row]:
            is_selected[row], selected[count] = True, row
            count += 1
    ascending, position = np.empty(count + 1, np.intp), 0
    for row in range(row_count):
        ascending[position] = row
        position += is_selected[row]
    return selected[:count], ascending[:count]


@jit
def _append_violators(
    bins: ndarray, max_count: int, oversampling: int, is_selected: ndarray, selected: ndarray, count: int
) -> int:
    """Append up to `max_count` rows to `selected[:count]`, and return the new count.

    Up to a quarter are the largest violators. The remainder is a systematic sample from `oversampling` times as many
    of the next largest, because large violators tend to be neighbors, and a step on one of them corrects the others.
    """
    bin_sizes = np.zeros(_BIN_COUNT + 1, np.intp)
    for row in range(len(bins)):
        bin_sizes[bins[row]] += 1
    first_pool_bin = top_count = 0
    while first_pool_bin < _BIN_COUNT - 1 and top_count + bin_sizes[first_pool_bin] <= max_count // 4:
        top_count, first_pool_bin = top_count + bin_sizes[first_pool_bin], first_pool_bin + 1
    sample_size, last_pool_bin, pool_size = max_count - top_count - 1, first_pool_bin, bin_sizes[first_pool_bin]
    while last_pool_bin < _BIN_COUNT - 1 and pool_size < oversampling * sample_size:
        last_pool_bin += 1
        pool_size += bin_sizes[last_pool_bin]
    # Progress requires a row from the first nonempty bin.
    accumulator, has_max_violator = 0, top_count > 0
    for row in range(len(bins)):
        if bins[row] > last_pool_bin:
            continue
        if not has_max_violator and bins[row] == first_pool_bin:
            has_max_violator = True
        elif bins[row] >= first_pool_bin:
            accumulator += sample_size
            if accumulator < pool_size:
                continue
            accumulator -= pool_size
        if not is_selected[row]:
            is_selected[row], selected[count] = True, row
            count += 1
    return count
