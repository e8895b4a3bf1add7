"""The iterate of the dual solvers, and the operations on it that need no kernel values.

The quadratic program is

    maximize    p'a - epsilon * |a|_1 - a'Ka / 2
    subject to  sum(a) = 0,  lower <= a <= upper,

where g = p - Ka is the gradient of the smooth terms. For classification, a = y * alpha, p = y and epsilon = 0, and the
bounds are [0, C] for y = 1 and [-C, 0] for y = -1. For regression, p = y and the bounds are [-C, C]. The L1 term
replaces LIBSVM's two variables per row, so the kernel matrix has one row per sample.

Let I_up = {i: a_i < upper_i} and I_low = {i: a_i > lower_i}. In g[I_up] and g[I_low], g includes the derivative of the
L1 term from the right and from the left, respectively. The KKT conditions are max(g[I_up]) <= min(g[I_low]), and the
difference of these two is the KKT violation. Every solver stops when it is at most `tol`.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.runtime.intrinsics import from_sort_key, to_sort_key
from fitdoctor.numerics.runtime.jit import jit, jit_inline

# Momentum pays off only if this fraction of the coefficients that moved can move further.
_MIN_FREE_FRACTION = 0.9


class DualState(NamedTuple):
    """The float64 vectors a, g, lower and upper, which solvers update in place, and the weight of the L1 term."""

    coefficients: ndarray
    gradient: ndarray
    lower: ndarray
    upper: ndarray
    epsilon: float


@jit_inline
def get_up_gradient(gradient: float, coefficient: float, upper: float, epsilon: float) -> float:
    """Return the objective's derivative from the right, or -inf outside I_up."""
    return gradient - (epsilon if coefficient >= 0 else -epsilon) if coefficient < upper else -np.inf


@jit_inline
def get_low_gradient(gradient: float, coefficient: float, lower: float, epsilon: float) -> float:
    """Return the objective's derivative from the left, or inf outside I_low."""
    return gradient - (epsilon if coefficient > 0 else -epsilon) if coefficient > lower else np.inf


@jit_inline
def is_free(coefficient: float, lower: float, upper: float) -> bool:
    """Return whether the objective is smooth on both sides of `coefficient`."""
    return (lower < coefficient) & (coefficient < upper) & (coefficient != 0)


@jit
def compute_gradient_extremes(state: DualState) -> tuple[float, float]:
    """Return max(g[I_up]) and min(g[I_low])."""
    coefficients, gradient, lower, upper, epsilon = state
    up_key = low_key = to_sort_key(-np.inf)
    for row in range(len(gradient)):
        value, coefficient = gradient[row], coefficients[row]
        up_key = max(up_key, to_sort_key(get_up_gradient(value, coefficient, upper[row], epsilon)))
        low_key = max(low_key, to_sort_key(-get_low_gradient(value, coefficient, lower[row], epsilon)))
    return from_sort_key(up_key), -from_sort_key(low_key)


@jit
def compute_intercept(state: DualState) -> float:
    """Return the mean gradient of the free coefficients or, if there are none, the midpoint of the feasible range."""
    coefficients, gradient, lower, upper, epsilon = state
    total, free_count = 0.0, 0
    for row in range(len(gradient)):
        if is_free(coefficients[row], lower[row], upper[row]):
            total += get_up_gradient(gradient[row], coefficients[row], upper[row], epsilon)
            free_count += 1
    up_max, low_min = compute_gradient_extremes(state)
    return total / free_count if free_count else (up_max + low_min) / 2


@jit
def scale_bounds(state: DualState, linear_term: ndarray, ratio: float) -> None:
    """Warm-start the problem whose bounds are `ratio` >= 1 times as large, without evaluating the kernel.

    Scaling the coefficients too keeps the bounded ones at their bounds, but overshoots if most are free. It is done
    only if the optimal scale, (p'a - epsilon * |a|_1) / a'Ka, is at least 40% of the way from 1 to `ratio`.
    """
    coefficients, gradient, lower, upper, epsilon = state
    linear = quadratic = 0.0
    for row in range(len(gradient)):
        linear += coefficients[row] * linear_term[row] - epsilon * abs(coefficients[row])
        quadratic += coefficients[row] * (linear_term[row] - gradient[row])
    scale = ratio if linear >= quadratic * (1 + 0.4 * (ratio - 1)) else 1.0
    for row in range(len(gradient)):
        gradient[row] += (scale - 1) * (gradient[row] - linear_term[row])
        coefficients[row], lower[row], upper[row] = coefficients[row] * scale, lower[row] * ratio, upper[row] * ratio


@jit
def copy_iterate(state: DualState) -> ndarray:
    """Return a and g as the rows of a new matrix."""
    iterate = np.empty((2, len(state.gradient)))
    for row in range(len(state.gradient)):
        iterate[0, row], iterate[1, row] = state.coefficients[row], state.gradient[row]
    return iterate


@jit
def extrapolate_iterate(state: DualState, previous: ndarray) -> tuple[ndarray, int]:
    """Continue the move from the iterate `previous`, and store the current iterate there.

    This is Nesterov's momentum, with the weight from a line search. Since g is linear in a, it needs kernel values
    only for the coefficients that the constraints hold back. Returns by how much each falls short, for which the
    caller must update `state.gradient`, and the number of free coefficients that moved.
    """
    coefficients, gradient, lower, upper, epsilon = state
    derivative, curvature, moved_count, free_count = 0.0, 0.0, 0, 0
    for row in range(len(gradient)):
        change = coefficients[row] - previous[0, row]
        derivative += change * gradient[row] - epsilon * (abs(coefficients[row]) - abs(previous[0, row]))
        curvature += change * (previous[1, row] - gradient[row])
        moved_count += change != 0
        free_count += (change != 0) & is_free(coefficients[row], lower[row], upper[row])
    decreases = np.zeros(len(gradient))
    # The objective is still below its previous value. Waiting until it is above prevents cycles.
    if derivative + curvature / 2 < 0:
        return decreases, free_count
    is_useful = derivative > 0 and curvature > 0 and free_count > _MIN_FREE_FRACTION * moved_count
    weight, excess = min(1.0, derivative / curvature) if is_useful else 0.0, 0.0
    for row in range(len(gradient)):
        value, value_gradient = coefficients[row], gradient[row]
        target = value + weight * (value - previous[0, row])
        coefficients[row] = min(max(target, lower[row] if value < 0 else 0.0), upper[row] if value > 0 else 0.0)
        gradient[row] += weight * (value_gradient - previous[1, row])
        previous[0, row], previous[1, row], decreases[row] = value, value_gradient, target - coefficients[row]
        excess += coefficients[row] - value
    # Restore sum(a) by undoing moves in the direction of the excess.
    for row in range(len(gradient)):
        change = coefficients[row] - previous[0, row]
        if change * excess > 0:
            decrease = change if abs(change) < abs(excess) else excess
            coefficients[row] = previous[0, row] if decrease == change else coefficients[row] - decrease
            decreases[row], excess = decreases[row] + decrease, excess - decrease
    return decreases, free_count
