"""The elastic net penalty, with its optimality conditions and duality gap."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.runtime.jit import jit, jit_inline


class Penalty(NamedTuple):
    """The function `l1 * ||w||_1 + l2 * ||w||^2 / 2`, restricted to `w >= 0` if `positive`.

    No method takes the intercept, which is not penalized. `gradient` is that of the loss alone.
    """

    l1: float = 0.0
    l2: float = 0.0
    positive: bool = False

    @classmethod
    def from_ratio(cls, strength: float, l1_ratio: float, positive: bool = False) -> "Penalty":
        return cls(float(strength * l1_ratio), float(strength * (1 - l1_ratio)), bool(positive))

    @property
    def is_smooth(self) -> bool:
        return not (self.l1 or self.positive)

    def evaluate(self, weights: ndarray) -> float:
        return evaluate_penalty(self, weights.ravel())

    def compute_descent_rates(self, gradient: ndarray) -> ndarray:
        """Return how fast each coefficient can lower the loss. One whose rate is at most `l1` is optimal at 0."""
        return -gradient if self.positive else np.abs(gradient)

    def compute_max_violation(self, weights: ndarray, gradient: ndarray) -> float:
        """Return the largest violation of the KKT conditions."""
        subgradient = np.abs(gradient + self.l2 * weights + self.l1 * np.sign(weights))
        return float(np.where(weights, subgradient, self.compute_descent_rates(gradient) - self.l1).max(initial=0))

    def compute_duality_gap(self, weights: ndarray, gradient: ndarray, loss: float, quadratic_bound: float) -> float:
        return compute_duality_gap(self, weights.ravel(), gradient.ravel(), float(loss), float(quadratic_bound))


@jit
def evaluate_penalty(penalty: Penalty, weights: ndarray) -> float:
    total, is_negative = 0.0, False
    for index in range(len(weights)):
        total += penalty.l1 * abs(weights[index]) + 0.5 * penalty.l2 * weights[index] * weights[index]
        is_negative |= weights[index] < 0
    return np.inf if penalty.positive and is_negative else total


@jit
def compute_duality_gap(
    penalty: Penalty, weights: ndarray, gradient: ndarray, loss: float, quadratic_bound: float
) -> float:
    """Return an upper bound on the suboptimality of `weights`, given an optimal intercept.

    The dual point is the loss's derivative, times a `scale` that makes it feasible. The loss's term of the gap is
    convex in `scale`, at most `loss` at 0, and 0 at 1, so `(1 - scale) * loss` bounds it. So must
    `(1 - scale)^2 * quadratic_bound`, which is exact for the squared loss with `quadratic_bound=loss`. With an L2
    term, a scale of 1 is feasible too.
    """
    max_rate = product = squared_excess = 0.0
    for index in range(len(weights)):
        rate = -gradient[index] if penalty.positive else abs(gradient[index])
        max_rate, product = max(max_rate, rate), product + gradient[index] * weights[index]
        squared_excess += max(rate - penalty.l1, 0.0) ** 2
    scale, value = penalty.l1 / max_rate if max_rate > penalty.l1 else 1.0, evaluate_penalty(penalty, weights)
    gap = (1 - scale) * min(loss, (1 - scale) * quadratic_bound) + value + scale * product
    if penalty.l2:
        gap = min(gap, value + product + squared_excess / (2 * penalty.l2))
    return max(0.0, gap)


@jit_inline
def minimize_coordinate(penalty: Penalty, weight: float, derivative: float, curvature: float) -> float:
    """Minimize the penalty plus a parabola with `derivative` at `weight`, by soft thresholding."""
    if not curvature + penalty.l2 > 0:
        return 0.0 if abs(derivative) < penalty.l1 else weight
    shifted = curvature * weight - derivative
    excess = (shifted if penalty.positive else abs(shifted)) - penalty.l1
    # Without the margin, rounding would give the duplicate of a selected column a tiny coefficient.
    if excess <= 1e-12 * penalty.l1:
        return 0.0
    return (excess if shifted > 0 else -excess) / (curvature + penalty.l2)
