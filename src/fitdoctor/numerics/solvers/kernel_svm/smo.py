"""Sequential minimal optimization (SMO) for a dual problem whose kernel matrix is a `KernelBlock`.

The module `state` defines the problem, its notation and the stopping rule.

Each step optimizes the pair (i, j), where i maximizes g in I_up, and j in I_low maximizes the second-order gain
(g_i - g_j)^2 / (K_ii + K_jj - 2 K_ij). This is the working set selection of LIBSVM (Fan et al., JMLR 6 (2005),
1889-1918). A step ends where a coefficient reaches a bound or 0.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from fitdoctor.numerics.kernels.block import KernelBlock, load_row
from fitdoctor.numerics.runtime.jit import jit, jit_inline
from fitdoctor.numerics.solvers.kernel_svm.state import (
    DualState,
    compute_gradient_extremes,
    extrapolate_iterate,
    get_low_gradient,
    get_up_gradient,
)

# An index into a block fits in the low bits of a float32, so that one integer maximum gives the argmax.
MAX_BLOCK_SIZE = 1 << 11
_MASK_OFFSET = 1e30
_STEPS_PER_CONVERGENCE_CHECK = 8
_MIN_STEPS_PER_ROUND = 64


@intrinsic
def _pack_sort_key(_: Any, value: Any, index: Any) -> Any:
    """Return an int32 that sorts like the positive float32 `value`, with `index` in its low bits."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        return builder.or_(builder.and_(builder.bitcast(arguments[0], word), word(-MAX_BLOCK_SIZE)), arguments[1])

    return types.int32(types.float32, types.int32), generate


@jit_inline
def _update_gradient_and_select_up(
    gradient: ndarray, up_mask: ndarray, kernel_rows: ndarray, up_slot: int, low_slot: int, step_size: float
) -> int:
    """Apply the previous step to `gradient`, and return its argmax in I_up."""
    best_key = np.int32(-(2**31))
    for index in range(len(gradient)):
        gradient[index] -= step_size * (kernel_rows[up_slot, index] - kernel_rows[low_slot, index])
        best_key = max(best_key, _pack_sort_key(np.float32(gradient[index] + up_mask[index]), np.int32(index)))
    return int(best_key & (MAX_BLOCK_SIZE - 1))


@jit_inline
def _select_low(
    gradient: ndarray,
    low_mask: ndarray,
    half_diagonal: ndarray,
    kernel_rows: ndarray,
    up_slot: int,
    up: int,
    up_gradient: float,
    min_curvature: float,
) -> int:
    """Return the index in I_low with the largest second-order gain when paired with `up`."""
    best_key, up_half_diagonal = np.int32(-(2**31)), half_diagonal[up]
    for index in range(len(gradient)):
        violation = up_gradient - (gradient[index] + low_mask[index])
        curvature = up_half_diagonal + half_diagonal[index] - kernel_rows[up_slot, index]
        curvature = curvature if curvature > min_curvature else min_curvature
        best_key = max(best_key, _pack_sort_key(np.float32(violation * abs(violation) / curvature), np.int32(index)))
    return int(best_key & (MAX_BLOCK_SIZE - 1))


@jit_inline
def _has_gradient_below(gradient: ndarray, low_mask: ndarray, threshold: float) -> bool:
    result = np.int32(0)
    for index in range(len(gradient)):
        result |= np.int32(gradient[index] + low_mask[index] < threshold)
    return result != 0


@jit_inline
def _compute_masks(coefficient: float, lower: float, upper: float, epsilon: float) -> tuple[float, float]:
    """Return the terms that turn g into g[I_up] and g[I_low]. Outside those sets, they prevent selection."""
    up_mask = max(get_up_gradient(0.0, coefficient, upper, epsilon), -_MASK_OFFSET)
    return up_mask, min(get_low_gradient(0.0, coefficient, lower, epsilon), _MASK_OFFSET)


@jit
def solve_subproblem(
    block: KernelBlock, state: DualState, rows: ndarray, tol: float, relative_tol: float, max_steps: int
) -> tuple[ndarray, int]:
    """Optimize the coefficients of `rows`, whose kernel matrix is `block`, with all others fixed.

    It stops when their KKT violation is below `tol`, or below `relative_tol` times its initial value. `relative_tol`
    must exceed 0.001, since the selection compares only 12 mantissa bits.

    Returns the decrease of each coefficient, and the step count. The caller must update `state.gradient`.
    """
    kernel_rows = block.values
    size, real = len(rows), kernel_rows.dtype.type
    coefficients, lower, upper = np.empty(size), np.empty(size), np.empty(size)
    gradient, half_diagonal = np.empty(size, real), np.empty(size, real)
    up_mask, low_mask = np.empty(size, real), np.empty(size, real)
    up_max, low_min, max_half_diagonal = -np.inf, np.inf, 1e-30
    for index in range(size):
        row = rows[index]
        coefficients[index], lower[index], upper[index] = state.coefficients[row], state.lower[row], state.upper[row]
        up_max = max(up_max, get_up_gradient(state.gradient[row], coefficients[index], upper[index], state.epsilon))
        low_min = min(low_min, get_low_gradient(state.gradient[row], coefficients[index], lower[index], state.epsilon))
        half_diagonal[index] = block.diagonal[index] / 2
        max_half_diagonal = max(max_half_diagonal, abs(half_diagonal[index]))
    # The local gradient is shifted and scaled, so that the float32 sort keys are positive and within range.
    scale = np.sqrt(max_half_diagonal) / max(up_max - low_min, 1e-30)
    epsilon = state.epsilon * scale
    for index in range(size):
        gradient[index] = (state.gradient[rows[index]] - low_min) * scale
        up_mask[index], low_mask[index] = _compute_masks(coefficients[index], lower[index], upper[index], epsilon)
    scaled_tol = real(max(tol, relative_tol * (up_max - low_min)) * scale)
    min_curvature = real(max_half_diagonal * np.finfo(real).eps)

    up_slot = low_slot = load_row(block, np.intp(0))
    step_count, step_size = 0, 0.0
    while step_count < max_steps:
        up = _update_gradient_and_select_up(gradient, up_mask, kernel_rows, up_slot, low_slot, real(step_size * scale))
        up_gradient = gradient[up] + up_mask[up]
        should_check = step_count % _STEPS_PER_CONVERGENCE_CHECK == 0
        if should_check and not _has_gradient_below(gradient, low_mask, up_gradient - scaled_tol):
            break
        up_slot = load_row(block, up)
        low = _select_low(gradient, low_mask, half_diagonal, kernel_rows, up_slot, up, up_gradient, min_curvature)
        violation = (up_gradient - (gradient[low] + low_mask[low])) / scale
        if not violation > 0:
            break
        step_count, low_slot = step_count + 1, load_row(block, low)
        half_curvature = np.float64(half_diagonal[up]) + half_diagonal[low] - kernel_rows[up_slot, low]
        up_limit = 0.0 if coefficients[up] < 0 else upper[up]
        low_limit = 0.0 if coefficients[low] > 0 else lower[low]
        up_slack, low_slack = up_limit - coefficients[up], coefficients[low] - low_limit
        step_size = min(violation / (2 * max(half_curvature, min_curvature)), up_slack, low_slack)
        coefficients[up] = up_limit if step_size == up_slack else coefficients[up] + step_size
        coefficients[low] = low_limit if step_size == low_slack else coefficients[low] - step_size
        for index in (up, low):
            up_mask[index], low_mask[index] = _compute_masks(coefficients[index], lower[index], upper[index], epsilon)

    decreases = np.empty(size)
    for index in range(size):
        decreases[index] = state.coefficients[rows[index]] - coefficients[index]
        state.coefficients[rows[index]] = coefficients[index]
    return decreases, step_count


@jit
def solve_full_problem(block: KernelBlock, state: DualState, previous: ndarray, tol: float, max_steps: int) -> int:
    """Optimize all coefficients and return the step count. `previous` is for `extrapolate_iterate`.

    Each round ends by updating the float64 gradient. One that has not reduced the KKT violation 100-fold within its
    steps is extrapolated.
    """
    rows, total_steps = np.arange(len(state.gradient)), 0
    steps_per_round = max(_MIN_STEPS_PER_ROUND, len(rows) // 2)
    while True:
        up_max, low_min = compute_gradient_extremes(state)
        if not up_max - low_min > tol or total_steps >= max_steps:
            return total_steps
        step_limit = min(steps_per_round, max_steps - total_steps)
        decreases, step_count = solve_subproblem(block, state, rows, 0.9 * tol, 0.01, step_limit)
        if not step_count:
            return total_steps
        total_steps += step_count
        _add_block_rows(block, decreases, state.gradient)
        if step_count == steps_per_round:
            _add_block_rows(block, extrapolate_iterate(state, previous)[0], state.gradient)


@jit
def _add_block_rows(block: KernelBlock, weights: ndarray, out: ndarray) -> None:
    for row in range(len(weights)):
        if weights[row]:
            kernel_row = block.values[load_row(block, row)]
            for index in range(len(out)):
                out[index] += weights[row] * kernel_row[index]
