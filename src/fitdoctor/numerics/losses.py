"""Losses of linear models: the value and the first two derivatives with respect to a row's score.

Arrays of scores, derivatives and targets have shape (output_count, row_count).
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.runtime.intrinsics import exp, log, log1p
from fitdoctor.numerics.runtime.jit import jit, jit_inline

SQUARED, LOGISTIC, SOFTMAX, HINGE, SQUARED_HINGE, SMOOTHED_HINGE = range(6)
# Only boosted trees have these, and `evaluate_tile` does not. A Poisson score is the logarithm of the mean.
ABSOLUTE, POISSON = 6, 7


class Loss(NamedTuple):
    """A loss function with its targets and sample weights, in a form that compiled code accepts.

    Attributes
    ----------
    kind : int
        One of this module's constants.
    targets : ndarray of shape (output_count, row_count)
        Real values for SQUARED, and -1 or 1 for the binary losses. SOFTMAX has a single row of class indices.
        SMOOTHED_HINGE has an extra last row: the margin at which each sample's loss reaches 0.
    weights : ndarray of shape (row_count,)
        Sample weights.
    smoothing_width : float
        The length of the interval of margins on which SMOOTHED_HINGE is quadratic.
    """

    kind: int
    targets: ndarray
    weights: ndarray
    smoothing_width: float = 0.0

    def take(self, row_indices: ndarray, weight_scale: float = 1.0) -> "Loss":
        """Return the loss of the selected rows, with their weights multiplied by `weight_scale`."""
        weights = self.weights[row_indices] * weight_scale
        return self._replace(targets=self.targets.take(row_indices, axis=1), weights=weights)

    def smooth_hinge(self, width: float, fractions: ndarray | float = 0.5) -> "Loss":
        """Return this hinge loss made quadratic on an interval of `width`, of which `fractions` lie above margin 1."""
        zero_margins = np.broadcast_to(1 + width * fractions, self.weights.shape)
        return Loss(SMOOTHED_HINGE, np.vstack([self.targets, zero_margins]), self.weights, width)

    def evaluate(self, scores: ndarray) -> tuple[float, ndarray]:
        """Return the weighted sum of the losses, and its derivative with respect to each score."""
        derivatives = np.empty_like(scores)
        return _evaluate_all_rows(self, scores, derivatives), derivatives

    def compute_curvatures(self, scores: ndarray) -> ndarray:
        """Return each row's weighted second derivative, for a loss with one output."""
        return _compute_curvatures(self, scores[0])


@jit_inline
def _evaluate_squared(score: float, target: float) -> tuple[float, float, float]:
    residual = score - target
    return 0.5 * residual * residual, residual, 1.0


@jit_inline
def _evaluate_logistic(score: float, sign: float) -> tuple[float, float, float]:
    margin = sign * score
    exponential = exp(-abs(margin))
    max_probability = 1 / (1 + exponential)
    error_probability = exponential * max_probability if margin > 0 else max_probability
    value = log1p(exponential) - (0.0 if margin > 0 else margin)
    return value, -sign * error_probability, exponential * max_probability * max_probability


@jit_inline
def _evaluate_hinge(score: float, sign: float) -> tuple[float, float, float]:
    slack = 1 - sign * score
    return (0.0 if slack < 0 else slack), (0.0 if slack <= 0 else -sign), 0.0


@jit_inline
def _evaluate_squared_hinge(score: float, sign: float) -> tuple[float, float, float]:
    slack = 1 - sign * score
    slack = 0.0 if slack < 0 else slack
    return slack * slack, -2 * sign * slack, (2.0 if slack > 0 else 0.0)


@jit_inline
def _evaluate_smoothed_hinge(score: float, sign: float, zero_margin: float, width: float) -> tuple[float, float, float]:
    slack = zero_margin - sign * score
    fraction = 0.0 if slack < 0 else slack / width
    fraction = 1.0 if fraction > 1 else fraction
    is_quadratic = (fraction > 0) & (fraction < 1)
    return fraction * (slack - 0.5 * fraction * width), -sign * fraction, (1 / width if is_quadratic else 0.0)


@jit_inline
def evaluate_row_loss(
    kind: int, score: float, target: float, zero_margin: float, smoothing_width: float
) -> tuple[float, float, float]:
    """Return the value and two derivatives of any loss except SOFTMAX. A constant `kind` compiles to one branch."""
    if kind == SQUARED:
        return _evaluate_squared(score, target)
    if kind == LOGISTIC:
        return _evaluate_logistic(score, target)
    if kind == HINGE:
        return _evaluate_hinge(score, target)
    if kind == SQUARED_HINGE:
        return _evaluate_squared_hinge(score, target)
    return _evaluate_smoothed_hinge(score, target, zero_margin, smoothing_width)


@jit_inline
def _evaluate_output(kind: int, loss: Loss, output: int, start: int, scores: ndarray, derivatives: ndarray) -> float:
    targets, zero_margins = loss.targets[output][start:], loss.targets[-1][start:]
    weights, width = loss.weights[start:], loss.smoothing_width
    total = 0.0
    for row in range(len(scores)):
        value, derivative, _ = evaluate_row_loss(kind, scores[row], targets[row], zero_margins[row], width)
        total += weights[row] * value
        derivatives[row] = weights[row] * derivative
    return total


@jit_inline
def _compute_shifted_exponentials(scores: ndarray, count: int, out: ndarray, scratch: ndarray) -> None:
    """Store exp(score - max_score) in `out`, each sample's max_score in scratch[0], and its sum in scratch[1]."""
    max_scores, sums = scratch[0], scratch[1]
    for row in range(count):
        max_scores[row], sums[row] = scores[0, row], 0.0
    for output in range(1, len(scores)):
        for row in range(count):
            score = scores[output, row]
            max_scores[row] = score if score > max_scores[row] else max_scores[row]
    for output in range(len(scores)):
        for row in range(count):
            out[output, row] = exp(scores[output, row] - max_scores[row])
            sums[row] += out[output, row]


@jit_inline
def evaluate_cross_entropy(
    loss: Loss, start: int, count: int, scores: ndarray, derivatives: ndarray, scratch: ndarray
) -> float:
    """Compute `evaluate_tile` for SOFTMAX."""
    labels, weights = loss.targets[0][start:], loss.weights[start:]
    _compute_shifted_exponentials(scores, count, derivatives, scratch)
    total = 0.0
    for row in range(count):
        total += weights[row] * log(scratch[1, row])
        scratch[1, row] = weights[row] / scratch[1, row]
    for output in range(len(scores)):
        for row in range(count):
            true_weight = weights[row] if labels[row] == output else 0.0
            total += true_weight * (scratch[0, row] - scores[output, row])
            derivatives[output, row] = derivatives[output, row] * scratch[1, row] - true_weight
    return total


@jit_inline
def evaluate_tile(loss: Loss, start: int, count: int, scores: ndarray, derivatives: ndarray, scratch: ndarray) -> float:
    """Return the weighted loss of `count` rows from `start`, and store its derivatives.

    The first `count` columns of `scores` and `derivatives` are used. `scratch` has shape (2, count) or larger.
    """
    if loss.kind == SOFTMAX:
        return evaluate_cross_entropy(loss, start, count, scores, derivatives, scratch)
    total = 0.0
    for output in range(len(scores)):
        output_scores, out = scores[output][:count], derivatives[output][:count]
        # A separate loop for LOGISTIC keeps its polynomials out of the vectorized loop of the cheaper losses.
        if loss.kind == LOGISTIC:
            total += _evaluate_output(LOGISTIC, loss, output, start, output_scores, out)
        else:
            total += _evaluate_output(loss.kind, loss, output, start, output_scores, out)
    return total


@jit
def _evaluate_all_rows(loss: Loss, scores: ndarray, derivatives: ndarray) -> float:
    # With a literal 0, Numba would compile another specialization of `evaluate_tile`.
    return evaluate_tile(loss, np.intp(0), scores.shape[1], scores, derivatives, np.empty((2, scores.shape[1])))


@jit
def _compute_curvatures(loss: Loss, scores: ndarray) -> ndarray:
    targets, zero_margins, out = loss.targets[0], loss.targets[-1], np.empty(len(scores))
    for row in range(len(scores)):
        curvature = evaluate_row_loss(loss.kind, scores[row], targets[row], zero_margins[row], loss.smoothing_width)[2]
        out[row] = loss.weights[row] * curvature
    return out


@jit
def compute_softmax(scores: ndarray) -> ndarray:
    """Return the class probabilities for `scores` of shape (class_count, row_count)."""
    out, scratch = np.empty_like(scores), np.empty((2, scores.shape[1]))
    _compute_shifted_exponentials(scores, scores.shape[1], out, scratch)
    for output in range(len(scores)):
        for row in range(scores.shape[1]):
            out[output, row] /= scratch[1, row]
    return out
