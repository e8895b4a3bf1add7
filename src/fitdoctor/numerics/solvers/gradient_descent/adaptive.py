"""Gradient descent that selects its own preconditioner, learning rate and stopping point.

Method
------
The objective is minimized in whitened coordinates. Full batches take L-BFGS steps [1]_ without a line search, and
smaller batches take SGD steps. An epoch that increases the cost is rejected, and lowers the learning rate. The
curvature of a classification loss changes with the coefficients, so the whitening is recomputed in stages, whenever
the epoch count has doubled. The hinge loss can lack a descent direction at its kink, so it is smoothed, over an
interval that shrinks with each stage.

Stopping rule
-------------
The last half of the epochs has lowered the cost by less than a fraction `tol`, and neither the last step's change nor
the decrease that the gradient predicts exceeds that fraction. If `has_reliable_gradient`, a predicted decrease below
a fraction `tol ** 2` suffices.

References
----------
.. [1] J. Nocedal, "Updating quasi-Newton matrices with limited storage", Mathematics of Computation 35, 1980.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.design_matrix import make_design_matrix
from fitdoctor.numerics.losses import HINGE, LOGISTIC, SOFTMAX, SQUARED, Loss, compute_softmax
from fitdoctor.numerics.runtime import cost_model
from fitdoctor.numerics.runtime.arrays import make_random_permutation
from fitdoctor.numerics.runtime.threads import parallel_map
from fitdoctor.numerics.solvers.gradient_descent.objective import Objective
from fitdoctor.numerics.solvers.gradient_descent.sgd import EpochRunner, LearningRateSchedule
from fitdoctor.numerics.solvers.gradient_descent.state import ROUNDING_TOLERANCE, DescentOptions, DescentState, History
from fitdoctor.numerics.solvers.gradient_descent.whitening import MAX_WHITENED_COLUMNS, ColumnSplit, Moments, Whitening
from fitdoctor.numerics.solvers.newton.lbfgs import LbfgsHistory

_MAX_BACKTRACKING_STEPS = 30
_SHUFFLED_RUN_LENGTH = 64


def minimize_whitened(objective: Objective, state: DescentState, options: DescentOptions) -> bool:
    """Advance `state` by up to `max_iter` epochs, and return whether the stopping rule was met."""
    kind, tol = objective.loss.kind, options.tol
    if kind == HINGE and objective.output_count > 1:
        return _minimize_one_vs_rest(objective, state, options)
    columns, rate_fraction = ColumnSplit(objective.X), 1.0
    empty_moments = Moments.make_empty(objective, columns)
    # Whitening sparse rows costs about as much as ten full-batch steps.
    is_sparse_lbfgs = not objective.design.is_dense and options.batch_size >= objective.row_count and kind != HINGE
    first_stage_epochs = 16 if is_sparse_lbfgs else 4
    state.record(objective.compute_cost(state.coefficients))
    while state.epoch < options.max_iter:
        state.moments = empty_moments.add_rows(objective, columns, _estimate_curvatures(objective, state.coefficients))
        stage = _Stage(objective, columns, state.moments, state, options, rate_fraction)
        last_epoch = max(first_stage_epochs, 2 * state.epoch)
        # A short final stage would not repay its whitening.
        if kind == SQUARED or 1.25 * last_epoch >= options.max_iter:
            last_epoch = options.max_iter
        while state.epoch < last_epoch:
            cost = stage.run_epoch()
            threshold = (tol or 0) * cost + ROUNDING_TOLERANCE * objective.cost_at_zero
            if state.check_plateau(cost, objective.cost_at_zero, tol) and stage.is_stationary(threshold):
                return True
            if tol and has_reliable_gradient(objective) and stage.predicted_decrease <= tol * threshold:
                return True
        rate_fraction = min(1.0, 2 * stage.rate_fraction)
    return False


def minimize_in_row_space(objective: Objective, state: DescentState, options: DescentOptions) -> bool:
    """Run `minimize_whitened` from zero in the row space of a wide X, which has few enough dimensions to whiten."""
    design = make_design_matrix(objective.X, objective.fit_intercept)
    reduced, expand_coefficients = design.reduce_columns()
    state.coefficients = np.zeros((objective.output_count, reduced.column_count + 1))
    converged = minimize_whitened(replace(objective, X=reduced.get_dense_rows(0, reduced.row_count)), state, options)
    state.coefficients = np.column_stack(design.unpack_coefficients(expand_coefficients(state.coefficients)))
    # A later `partial_fit` needs the moments of the original columns.
    state.moments = None
    _update_moments(objective, state)
    return converged


def run_online_epoch(objective: Objective, state: DescentState, options: DescentOptions) -> None:
    """Run one epoch on new rows. The whitening and the rate depend on all rows so far, so that all count equally."""
    columns, moments = _update_moments(objective, state)
    stage = _Stage(objective, columns, moments, state, options, 1.0)
    is_full_batch = options.batch_size >= objective.row_count
    rate = (objective.row_count if is_full_batch else 3 * options.batch_size) / moments.row_count
    stage.rate_fraction = min(1.0, rate / stage.max_rate)
    if not len(state.history):
        state.record(objective.cost_at_zero)
    # A longer step could suit these rows but not the earlier ones, so only a step that raises the cost is retried.
    for _ in range(_MAX_BACKTRACKING_STEPS if is_full_batch else 1):
        rate_fraction = stage.rate_fraction
        stage.run_epoch()
        if stage.rate_fraction >= rate_fraction:
            return


def has_reliable_gradient(objective: Objective) -> bool:
    """Return whether the whitened gradient estimates the suboptimality, as near the minimum of a smooth objective."""
    kind, design = objective.loss.kind, objective.design
    has_smooth_minimum = kind == SQUARED or (kind != HINGE and bool(objective.penalty))
    return has_smooth_minimum and design.is_dense and design.column_count <= MAX_WHITENED_COLUMNS


class _Stage:
    """Epochs under one whitening transform, with a learning rate of `rate_fraction * max_rate / curvature`."""

    def __init__(
        self,
        objective: Objective,
        columns: ColumnSplit,
        moments: Moments,
        state: DescentState,
        options: DescentOptions,
        rate_fraction: float,
    ) -> None:
        self._state, self._options, self.rate_fraction = state, options, rate_fraction
        self._whitening = Whitening(moments, objective.fit_intercept)
        is_memory_bound = cost_model.is_descent_memory_bound(objective.design, options.batch_size)
        # After one shuffle of the rows, an epoch can read them in short runs, which the CPU prefetches.
        generator = state.generator if is_memory_bound else None
        row_order = make_random_permutation(objective.row_count, generator) if generator else None
        dtype = np.float32 if is_memory_bound else np.float64
        self._objective = self._whitening.transform_objective(objective, columns, dtype, row_order)
        self._hinge_loss = self._objective.loss if objective.loss.kind == HINGE else None
        if self._hinge_loss is not None:
            self._objective.loss = self._hinge_loss.smooth_hinge(2 / (2 + state.epoch))
        # The best whitened coefficients so far, with their cost and gradient.
        self._coefficients = self._whitening.transform(state.coefficients)
        self._cost, self._gradient = self._objective.evaluate(self._coefficients)
        self._last_cost_change = np.inf
        self._stepper: EpochRunner | LbfgsHistory
        if options.batch_size < objective.row_count:
            interval = state.compute_record_interval(objective.row_count, options)
            run_length = _SHUFFLED_RUN_LENGTH if is_memory_bound else 1
            self._stepper = EpochRunner(
                self._objective, options.batch_size, interval, state.generator, clip_steps=True, run_length=run_length
            )
            self.max_rate = min(1.0, options.batch_size / (2 * len(objective.penalty_diagonal)))
        else:
            self._stepper, self.max_rate = LbfgsHistory(self._coefficients.size), 1.0

    @property
    def predicted_decrease(self) -> float:
        """The decrease of the cost that a Newton step would give if the whitening were exact."""
        return float(np.vdot(self._gradient, self._gradient)) / (2 * self._whitening.curvature)

    def is_stationary(self, threshold: float) -> bool:
        """Return whether a plateau is due to a small gradient, rather than a rate that is too high or too low."""
        is_hinge = self._hinge_loss is not None
        return self._last_cost_change <= threshold and (is_hinge or self.predicted_decrease <= threshold)

    def run_epoch(self) -> float:
        """Try one epoch, accept it if it lowers the cost, and return the unsmoothed cost."""
        state, objective = self._state, self._objective
        if isinstance(self._stepper, EpochRunner):
            coefficients, cost, gradient = self._try_sgd_epoch(self._stepper)
        else:
            coefficients, cost, gradient = self._try_lbfgs_step(self._stepper)
        self._last_cost_change = abs(cost - self._cost)
        if cost < self._cost:
            self._coefficients, self._cost, self._gradient = coefficients, cost, gradient
            state.coefficients = self._whitening.inverse_transform(coefficients)
        cost = self._cost
        if self._hinge_loss is not None:
            total_loss = objective.design.evaluate(self._hinge_loss, self._coefficients)[0]
            cost = total_loss / objective.row_count + objective.compute_penalty(self._coefficients)
        state.epoch += 1
        state.record(cost)
        return cost

    def _try_lbfgs_step(self, lbfgs: LbfgsHistory) -> tuple[ndarray, float, ndarray]:
        self._state.iteration += 1
        curvature = self._whitening.curvature
        direction = lbfgs.apply_inverse_hessian(-self._gradient, lambda vector: vector / curvature, True)
        step = self.rate_fraction * direction
        coefficients = self._coefficients + step
        cost, gradient = self._objective.evaluate(coefficients)
        if np.isfinite(cost):
            lbfgs.add_pair(step, gradient - self._gradient)
        self.rate_fraction = 1.0 if cost < self._cost else 0.4 * self.rate_fraction
        return coefficients, cost, gradient

    def _try_sgd_epoch(self, runner: EpochRunner) -> tuple[ndarray, float, ndarray]:
        state, objective, whitening = self._state, self._objective, self._whitening
        coefficients, first_iteration = self._coefficients.copy(), state.iteration
        rate = self.rate_fraction * self.max_rate
        for step_count, _ in runner.run_epoch(LearningRateSchedule(rate / whitening.curvature), 0, coefficients):
            state.iteration += step_count
            progress = (state.iteration - first_iteration) * self._options.batch_size / objective.row_count
            if state.history.keeps_weights and progress < 1:
                cost, weights = objective.evaluate(coefficients)[0], whitening.inverse_transform(coefficients)
                state.history.append(state.iteration, state.epoch + progress, cost, weights)
        cost, gradient = objective.evaluate(coefficients)
        # After this many steps, the result is independent of the starting point, and only a lower rate improves it.
        is_noise_dominated = rate * (state.iteration - first_iteration) > 8
        if not cost < self._cost * (0.9 if is_noise_dominated else 1):
            self.rate_fraction *= 0.25 if is_noise_dominated else 0.7
        elif not is_noise_dominated:
            self.rate_fraction = min(1.0, 1.1 * self.rate_fraction)
        return coefficients, cost, gradient


def _minimize_one_vs_rest(objective: Objective, state: DescentState, options: DescentOptions) -> bool:
    """Fit each class separately, because each has its own curvature and needs its own whitening and rate."""
    class_count = objective.output_count
    generators: Any = state.generator.spawn(class_count) if state.generator else [None] * class_count
    class_states = [
        DescentState(coefficients[None], History(state.history.keeps_weights), generator)
        for coefficients, generator in zip(state.coefficients, generators, strict=True)
    ]

    def minimize_class(index: int) -> bool:
        loss = objective.loss._replace(targets=objective.loss.targets[index : index + 1])
        return minimize_whitened(replace(objective, loss=loss, output_count=1), class_states[index], options)

    converged = all(parallel_map(minimize_class, range(class_count)))
    state.coefficients = np.vstack([class_state.coefficients for class_state in class_states])
    state.history = History.merge([class_state.history for class_state in class_states])
    state.iteration, state.epoch = max((class_state.iteration, class_state.epoch) for class_state in class_states)
    return converged


def _update_moments(objective: Objective, state: DescentState) -> tuple[ColumnSplit, Moments]:
    """Add the rows of `objective` to `state.moments`."""
    columns = ColumnSplit(objective.X, state.moments.dense_mask if state.moments else None)
    moments = state.moments or Moments.make_empty(objective, columns)
    state.moments = moments.add_rows(objective, columns, _estimate_curvatures(objective, state.coefficients))
    return columns, state.moments


def _estimate_curvatures(objective: Objective, coefficients: ndarray) -> ndarray:
    """Return one second derivative per row, with a floor that keeps the whitening nonsingular."""
    loss = objective.loss
    if loss.kind == SQUARED:
        return loss.weights
    scores = np.zeros((objective.output_count, objective.row_count))
    if coefficients.any():
        objective.evaluate(coefficients, scores)
    if loss.kind == SOFTMAX:
        probabilities = compute_softmax(scores)
        curvatures = loss.weights * np.max(probabilities * (1 - probabilities), axis=0)
    else:
        # All curvature of the hinge is at margin 1, so a logistic curve centered there approximates it.
        scores = 2 * (scores - loss.targets) if loss.kind == HINGE else scores
        logistic = Loss(LOGISTIC, loss.targets, loss.weights)
        curvatures = np.mean([logistic.compute_curvatures(output_scores[None]) for output_scores in scores], axis=0)
    return curvatures + loss.weights * (1e-3 * curvatures.mean() + 1e-12)
