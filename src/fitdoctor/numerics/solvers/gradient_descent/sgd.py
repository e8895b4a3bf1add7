"""Epochs of stochastic and mini-batch gradient descent, and their compiled loops."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.design_matrix.rows import DenseRows, add_row, compute_row_score, prefetch_row
from fitdoctor.numerics.losses import SOFTMAX, SQUARED, Loss, evaluate_cross_entropy, evaluate_row_loss
from fitdoctor.numerics.runtime.arrays import make_random_permutation
from fitdoctor.numerics.runtime.intrinsics import prefetch
from fitdoctor.numerics.runtime.jit import jit_inline, jit_without_refcounts
from fitdoctor.numerics.runtime.threads import check_cancelled
from fitdoctor.numerics.solvers.gradient_descent.objective import Objective

# In rows. The hardware prefetcher cannot predict a shuffled order.
PREFETCH_DISTANCE = 8
# In columns. A long row is prefetched in chunks between the sums, because a burst of requests stalls the CPU.
_PREFETCH_CHUNK_SIZE = 64
# In nanoseconds. KeyboardInterrupt is delayed until a compiled call returns.
_MAX_CALL_COST = 1e8
_EMPTY = np.empty(0)


class LearningRateSchedule(NamedTuple):
    """The learning rate at iteration t, counted from 0, is numerator / (decay * t + offset)."""

    numerator: float
    decay: float = 0.0
    offset: float = 1.0

    def get_rate(self, iteration: int) -> float:
        return _compute_rate.py_func(self, iteration)


class _UpdateRule(NamedTuple):
    batch_size: int
    schedule: LearningRateSchedule
    intercept_value: float
    # The L2 penalty: either one value for all columns, applied in every step, or one value per column, applied as a
    # proximal step once in `penalty_interval` steps.
    uniform_penalty: float
    column_penalties: ndarray
    penalty_interval: int
    # If not empty, each row's step is clipped so that it cannot overshoot that row's own loss.
    squared_norms: ndarray


class EpochRunner:
    """Runs epochs of `batch_size` rows per step, and yields at least once in `record_interval` steps.

    With a `generator`, each epoch shuffles runs of `run_length` consecutive rows.
    """

    def __init__(
        self,
        objective: Objective,
        batch_size: int,
        record_interval: int,
        generator: np.random.Generator | None,
        clip_steps: bool = False,
        run_length: int = 1,
    ) -> None:
        self._objective, self._generator, self._run_length = objective, generator, run_length
        design, penalties = objective.design, objective.penalty_diagonal
        batch_cost = batch_size * objective.output_count * design.pass_cost / design.row_count
        self._chunk_size = batch_size * max(1, min(record_interval, int(_MAX_CALL_COST / batch_cost)))
        penalty = (float(penalties[0]), _EMPTY, 0)
        if isinstance(objective.penalty, ndarray):
            interval = 1 + int(8 * objective.output_count * design.column_count / batch_cost) if penalties.any() else 0
            penalty = (0.0, penalties, interval)
        squared_norms = objective.compute_squared_norms() if clip_steps else _EMPTY
        intercept_value = float(objective.fit_intercept)
        self._rule = _UpdateRule(batch_size, LearningRateSchedule(0.0), intercept_value, *penalty, squared_norms)
        self._run_steps = _select_step_loop(objective, batch_size)

    def run_epoch(
        self, schedule: LearningRateSchedule, iteration: int, coefficients: ndarray
    ) -> Iterator[tuple[int, float]]:
        """Update `coefficients` in place. Yield the step count and the total loss of each chunk of the epoch."""
        objective, generator, rule = self._objective, self._generator, self._rule._replace(schedule=schedule)
        rows, row_count = objective.design.row_major, objective.row_count
        order = (
            np.arange(row_count)
            if generator is None
            else make_random_permutation(row_count, generator, self._run_length)
        )
        for start in range(0, row_count, self._chunk_size):
            check_cancelled()
            row_indices = order[start : start + self._chunk_size]
            step_count = -(-len(row_indices) // rule.batch_size)
            yield step_count, self._run_steps(rows, objective.loss, rule, row_indices, iteration, coefficients)
            iteration += step_count


def _select_step_loop(objective: Objective, batch_size: int) -> Callable[..., float]:
    output_count = objective.output_count
    if batch_size == output_count == 1 and objective.design.is_dense:
        return _run_pipelined_steps
    scores, derivatives, loss_scratch = np.empty((3, max(2, output_count), batch_size))
    batch_loss = objective.loss._replace(targets=np.empty((1, batch_size)), weights=np.empty(batch_size))
    scratch = (scores[:output_count], derivatives[:output_count], loss_scratch, batch_loss)
    return partial(_run_minibatch_steps, scratch=scratch)


@jit_inline
def _compute_rate(schedule: LearningRateSchedule, iteration: int) -> float:
    return schedule.numerator / (schedule.decay * iteration + schedule.offset)


@jit_inline
def _apply_pending_penalty(coefficients: ndarray, scale: float, penalties: ndarray, pending_rate: float) -> None:
    """Multiply the weights by `scale`, and apply the per-column `penalties` for steps that total `pending_rate`."""
    for output in range(len(coefficients)):
        for column in range(coefficients.shape[1] - 1):
            coefficients[output, column] *= scale / (1 + pending_rate * penalties[column]) if len(penalties) else scale


@jit_inline
def _compute_row_multiplier(loss: Loss, rule: _UpdateRule, row: int, step: float, derivative: float) -> float:
    """Return the multiple of a row to add to the weights."""
    if not len(rule.squared_norms):
        return step * derivative
    sensitivity = step * (loss.weights[row] if loss.kind == SQUARED else derivative)
    return step * derivative / max(1.0, abs(sensitivity) * rule.squared_norms[row])


@jit_without_refcounts
def _run_minibatch_steps(
    rows: Any, loss: Loss, rule: _UpdateRule, order: ndarray, iteration: int, coefficients: ndarray, scratch: tuple
) -> float:
    """Take one step per batch of `order`, and return the sum of the rows' losses, each from before its step.

    The weights are represented as `scale * coefficients`, so the penalty costs O(1) per step for sparse rows.
    """
    scores, derivatives, loss_scratch, batch_loss = scratch
    output_count, intercept_index, last_index = len(coefficients), coefficients.shape[1] - 1, len(order) - 1
    inverse_batch_size, width = 1 / rule.batch_size, loss.smoothing_width
    zero_margin = 1 + width / 2
    scale, total, pending_steps, pending_rate = 1.0, 0.0, 0, 0.0
    for start in range(0, len(order), rule.batch_size):
        count = min(rule.batch_size, len(order) - start)
        for index in range(count):
            future_row = order[min(start + index + PREFETCH_DISTANCE, last_index)]
            prefetch_row(rows, future_row, order[min(start + index + 2 * PREFETCH_DISTANCE, last_index)])
            prefetch(loss.targets, future_row)
            prefetch(loss.weights, future_row)
            prefetch(rule.squared_norms, future_row)
            row = np.uint64(order[start + index])
            weight = loss.weights[row]
            for output in range(output_count):
                intercept = rule.intercept_value * coefficients[output, intercept_index]
                score = scale * compute_row_score(rows, row, coefficients, output) + intercept
                if loss.kind == SOFTMAX:
                    scores[output, index] = score
                    batch_loss.targets[0, index], batch_loss.weights[index] = loss.targets[0, row], weight
                else:
                    target = loss.targets[output, row]
                    value, derivative, _ = evaluate_row_loss(loss.kind, score, target, zero_margin, width)
                    total, derivatives[output, index] = total + weight * value, weight * derivative
        if loss.kind == SOFTMAX:
            total += evaluate_cross_entropy(batch_loss, 0, count, scores, derivatives, loss_scratch)
        rate = _compute_rate(rule.schedule, iteration)
        iteration, pending_steps, pending_rate = iteration + 1, pending_steps + 1, pending_rate + rate
        scale *= 1 - rate * rule.uniform_penalty
        if not 1e-9 < abs(scale) < 1e9 or pending_steps == rule.penalty_interval:
            _apply_pending_penalty(coefficients, scale, rule.column_penalties, pending_rate)
            scale, pending_steps, pending_rate = 1.0, 0, 0.0
        step, inverse_scale = -rate * (inverse_batch_size if count == rule.batch_size else 1 / count), 1 / scale
        for index in range(count):
            row = np.uint64(order[start + index])
            for output in range(output_count):
                multiplier = _compute_row_multiplier(loss, rule, row, step, derivatives[output, index])
                if multiplier != 0:
                    add_row(rows, row, multiplier * inverse_scale, coefficients, output)
                    coefficients[output, intercept_index] += multiplier * rule.intercept_value
    _apply_pending_penalty(coefficients, scale, rule.column_penalties, pending_rate)
    return total


@jit_inline
def _apply_delayed_update(
    values: ndarray, coefficients: ndarray, multiplier: float, pipeline: tuple, start: int, stop: int
) -> tuple[float, float]:
    """Add the previous row in columns `start:stop`. Return the next row's products with the weights and this row."""
    previous_row, row, next_row = pipeline
    score = product = 0.0
    for column in range(start, stop):
        coefficients[0, column] = weight = coefficients[0, column] + multiplier * values[previous_row, column]
        score += weight * values[next_row, column]
        product += np.float64(values[row, column]) * values[next_row, column]
    return score, product


@jit_without_refcounts
def _run_pipelined_steps(
    rows: DenseRows, loss: Loss, rule: _UpdateRule, order: ndarray, iteration: int, coefficients: ndarray
) -> float:
    """Compute `_run_minibatch_steps` for single dense rows and one output, with a software pipeline.

    Each update is applied one step late, so that a dot product need not wait for the previous row's derivative.
    The next score is corrected exactly by the inner product of the two rows.
    """
    values, column_count, last_index = rows.values, np.uint64(coefficients.shape[1] - 1), len(order) - 1
    width, intercept = loss.smoothing_width, coefficients[0, column_count]
    zero_margin = 1 + width / 2
    scale, total, pending_steps, pending_rate = 1.0, 0.0, 0, 0.0
    previous_row = row = np.uint64(order[0])
    multiplier, score = 0.0, compute_row_score(rows, row, coefficients, 0)
    for index in range(len(order)):
        next_row = np.uint64(order[min(index + 1, last_index)])
        future_row = order[min(index + PREFETCH_DISTANCE, last_index)]
        prefetch(loss.targets, future_row)
        prefetch(loss.weights, future_row)
        prefetch(rule.squared_norms, future_row)
        value, derivative, _ = evaluate_row_loss(
            loss.kind, scale * score + rule.intercept_value * intercept, loss.targets[0, row], zero_margin, width
        )
        pipeline = (previous_row, row, next_row)
        if column_count <= 2 * _PREFETCH_CHUNK_SIZE:
            prefetch_row(rows, future_row, future_row)
            score, product = _apply_delayed_update(
                values, coefficients, multiplier, pipeline, np.uint64(0), column_count
            )
        else:
            score = product = 0.0
            for start in range(0, values.shape[1], _PREFETCH_CHUNK_SIZE):
                stop = min(start + _PREFETCH_CHUNK_SIZE, values.shape[1])
                for column in range(start, stop, 8):
                    prefetch(values, future_row * values.shape[1] + column)
                sums = _apply_delayed_update(
                    values, coefficients, multiplier, pipeline, np.uint64(start), np.uint64(stop)
                )
                score, product = score + sums[0], product + sums[1]
        rate = _compute_rate(rule.schedule, iteration + index)
        scale *= 1 - rate * rule.uniform_penalty
        pending_steps, pending_rate = pending_steps + 1, pending_rate + rate
        if not 1e-9 < abs(scale) < 1e9 or pending_steps == rule.penalty_interval:
            _apply_pending_penalty(coefficients, scale, rule.column_penalties, pending_rate)
            scale, pending_steps, pending_rate = 1.0, 0, 0.0
            score = compute_row_score(rows, next_row, coefficients, 0)
        multiplier = _compute_row_multiplier(loss, rule, row, -rate, loss.weights[row] * derivative)
        total, intercept = total + loss.weights[row] * value, intercept + multiplier * rule.intercept_value
        multiplier *= 1 / scale
        score, previous_row, row = score + multiplier * product, row, next_row
    add_row(rows, previous_row, multiplier, coefficients, 0)
    coefficients[0, column_count] = intercept
    _apply_pending_penalty(coefficients, scale, rule.column_penalties, pending_rate)
    return total
