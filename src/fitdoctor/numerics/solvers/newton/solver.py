"""L-BFGS preconditioned by an approximate Hessian, for linear models with a smooth loss."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.errors import NotFiniteError
from fitdoctor.numerics.design_matrix import InMemoryDesignMatrix
from fitdoctor.numerics.losses import Loss
from fitdoctor.numerics.runtime import cost_model
from fitdoctor.numerics.runtime.cost_model import HessianPlan
from fitdoctor.numerics.runtime.threads import check_cancelled
from fitdoctor.numerics.solvers.newton.lbfgs import LbfgsHistory
from fitdoctor.numerics.solvers.newton.line_search import find_step_size, make_directional_derivative
from fitdoctor.numerics.solvers.newton.preconditioner import (
    Preconditioner,
    compute_hessian_statistics,
    make_preconditioner,
)
from fitdoctor.numerics.solvers.solution import (
    CONVERGED,
    Solution,
    SolverStatus,
    make_max_iter_status,
    make_penalty_diagonal,
)

_SAMPLE_STRIDE = 16
# A smaller relative decrease of the objective may be lost to rounding.
_OBJECTIVE_PRECISION = 1e-10
# A step size below this shows that the Hessian underestimates the curvature.
_MIN_RELIABLE_STEP_SIZE = 0.01
_STALLED = SolverStatus("stalled", "rounding error stalled the line search. Scale the columns of X, or decrease C.")


class Iterate(NamedTuple):
    """Coefficients with their loss, gradient and scores. It excludes the penalty, so it is valid for any penalty."""

    coefficients: ndarray
    loss: float
    gradient: ndarray
    scores: ndarray


class NewtonSolver:
    """Minimize `sum(sample_weight * loss) + penalty * ||w||^2 / 2` for a smooth convex loss.

    The method is L-BFGS with a line search (Nocedal and Wright, "Numerical Optimization", 2nd ed., 2006), whose
    initial matrix is an approximate Hessian. That is recomputed once the iterations since the last one have cost as
    much as a new one. Small problems thus get Newton's method, tall ones a Hessian from sampled rows, and very wide
    ones its diagonal. A tall problem starts from the solution for a sample, and each `solve` from the previous one.

    It stops when the suboptimality, estimated from the Newton decrements, is at most `tol` times the objective.
    """

    def __init__(self, design: Any, loss: Any, output_count: int, allow_float32: bool = True) -> None:
        self.design, self.loss, self.output_count = design, loss, output_count
        # The current iterate, from the first call of `solve` onward.
        self.iterate: Iterate
        self._is_initialized = False
        self._history = LbfgsHistory(output_count * (design.column_count + 1))
        self._preconditioner: Preconditioner | None = None
        self._use_float32 = allow_float32 and cost_model.should_use_float32_hessian(design, output_count)
        self._iteration_cost = cost_model.estimate_newton_iteration_cost(design, output_count)
        self._total_cost = self._cost_at_update = 0.0
        self._oversampling = self._step_size = 1.0
        self._leverages: ndarray | None = None
        # If so, the stopping rule is stricter, and the final step is not taken without evaluating it.
        self._is_hessian_unreliable = False

    def restart(self, loss: Loss, coefficients: ndarray | None) -> None:
        """Replace the loss. The next `solve` starts from `coefficients`, or from the default if they are None."""
        self.loss, self._preconditioner = loss, None
        self._is_initialized = coefficients is not None
        if coefficients is not None:
            self.iterate = self._evaluate(coefficients)

    def solve(self, penalty: float, tol: float, max_iter: int) -> Solution:
        self._set_penalty(penalty)
        objective, gradient = self._add_penalty(self.iterate)
        predicted_decreases = [np.inf]
        for iteration in range(max_iter + 1):
            direction = self._compute_direction(gradient, predicted_decreases[-1], 10 * tol * objective)
            derivative = float(np.vdot(gradient, direction))
            predicted_decreases.append(-derivative / 2)
            is_within_tol = self._estimate_suboptimality(predicted_decreases) <= tol * objective
            if derivative >= 0 or (
                is_within_tol and self._estimate_masked_decrease(gradient) <= max(1000 * tol, 1e-6) * objective
            ):
                # The final step is too short to need a line search, and it doubles the number of correct digits.
                is_step_safe = derivative < 0 and not self._is_hessian_unreliable
                return Solution(self.iterate.coefficients + direction * is_step_safe, objective, iteration)
            if iteration == max_iter:
                break
            candidate = self._take_step(direction, objective, derivative)
            new_objective, new_gradient = self._add_penalty(candidate)
            if new_objective < objective:
                self._accept_step(candidate, new_gradient - gradient, new_objective)
                objective, gradient = self._add_penalty(self.iterate)
            elif predicted_decreases[-1] <= _OBJECTIVE_PRECISION * objective and not is_within_tol:
                self.accept_if_lower(self.iterate.coefficients + direction)
                return Solution(self.iterate.coefficients, objective, iteration)
            elif not self._request_better_hessian():
                status = CONVERGED if predicted_decreases[-1] <= 10 * tol * objective else _STALLED
                return Solution(self.iterate.coefficients, objective, iteration, status)
        return Solution(self.iterate.coefficients, objective, max_iter, make_max_iter_status(max_iter))

    def accept_if_lower(self, coefficients: ndarray) -> bool:
        """Move to `coefficients` unless that increases the objective beyond rounding. Return whether it moved."""
        candidate = self._evaluate(coefficients)
        is_lower = self._add_penalty(candidate)[0] <= self._add_penalty(self.iterate)[0] * (1 + 1e-12)
        if is_lower:
            self.iterate = candidate
        return is_lower

    def compute_exact_direction(self) -> ndarray | None:
        """Return the Newton direction from the exact float64 Hessian, or None if that matrix is too large."""
        plan = cost_model.select_hessian_plan(self.design, self.output_count, np.inf, np.inf)
        if plan.structure != "full":
            return None
        self._use_float32 = False
        return self._update_preconditioner(plan).solve(-self._add_penalty(self.iterate)[1])

    def _set_penalty(self, penalty: float) -> None:
        self._penalty, self._penalty_diagonal = penalty, make_penalty_diagonal(self.design.column_count, penalty)
        if not self._is_initialized:
            self.iterate, self._is_initialized = self._compute_initial_iterate(), True
            _, loss, gradient, scores = self.iterate
            if not np.isfinite(loss + np.vdot(gradient, gradient) + scores.sum()):
                raise NotFiniteError
        self._history.clear()
        self._is_hessian_unreliable = False
        # Without a penalty, a step along a direction that the sampled rows do not span would be unbounded.
        self._oversampling = 1.0 if penalty else np.inf
        if self._preconditioner and not self._preconditioner.set_penalty(penalty):
            self._preconditioner = None

    def _add_penalty(self, iterate: Iterate) -> tuple[float, ndarray]:
        """Return the objective and its gradient at `iterate`."""
        penalty_gradient = self._penalty_diagonal * iterate.coefficients
        objective = iterate.loss + 0.5 * float(np.vdot(penalty_gradient, iterate.coefficients))
        return objective, iterate.gradient + penalty_gradient

    def _evaluate(self, coefficients: ndarray) -> Iterate:
        check_cancelled()
        self._total_cost += self._iteration_cost
        scores = np.empty((self.output_count, self.design.row_count))
        loss, gradient = self.design.evaluate(self.loss, coefficients, scores)
        return Iterate(coefficients, loss, gradient, scores)

    def _compute_initial_iterate(self) -> Iterate:
        if cost_model.should_solve_subset_first(self.design, self.output_count, _SAMPLE_STRIDE):
            solver = make_sampled_solver(self.design, self.loss, self.output_count, _SAMPLE_STRIDE)
            iterate = self._evaluate(solver.solve(self._penalty * _SAMPLE_STRIDE**0.5, 1e-3, 12).coefficients)
            if self._add_penalty(iterate)[0] < compute_null_loss(self.loss, self.output_count):
                return iterate
        return self._evaluate(np.zeros((self.output_count, self.design.column_count + 1)))

    def _compute_direction(self, gradient: ndarray, previous_decrease: float, negligible_decrease: float) -> ndarray:
        """Return the search direction, after recomputing the Hessian if convergence is slow and that is amortized."""
        budget = max(12 * self._iteration_cost, self._total_cost)
        plan = cost_model.select_hessian_plan(self.design, self.output_count, budget, self._oversampling)
        if self._preconditioner:
            rescale = self._plan.structure != "full"
            direction = self._history.apply_inverse_hessian(-gradient, self._preconditioner.solve, rescale)
            decrease = -np.vdot(gradient, direction) / 2
            if decrease <= negligible_decrease or decrease < previous_decrease / 20 or not self._is_amortized(plan):
                return direction
            self._oversampling *= 1.5
        return self._update_preconditioner(plan).solve(-gradient)

    def _is_amortized(self, plan: HessianPlan) -> bool:
        """Return whether the iterations since the last Hessian have cost enough to justify computing `plan`."""
        elapsed_cost = self._total_cost - self._cost_at_update
        if plan.structure == "full":
            return elapsed_cost >= plan.cost
        # An update discards the L-BFGS history, on which a partial Hessian depends, so it must be rarer.
        if plan.structure == self._plan.structure and elapsed_cost < self._total_cost / 2:
            return False
        return elapsed_cost >= 2 * plan.cost + 4 * self._iteration_cost

    def _update_preconditioner(self, plan: HessianPlan) -> Preconditioner:
        while True:
            statistics = self._compute_hessian_statistics(plan)
            preconditioner = make_preconditioner(statistics, self.design, plan, self._use_float32)
            if preconditioner.set_penalty(self._penalty):
                break
            self._use_float32 = False
        self._preconditioner, self._plan, self._cost_at_update = preconditioner, plan, self._total_cost
        self._history.clear()
        return preconditioner

    def _compute_hessian_statistics(self, plan: HessianPlan) -> tuple:
        scores = self.iterate.scores
        return compute_hessian_statistics(self.design, self.loss, scores, plan, self._use_float32, self._leverages)

    def _request_better_hessian(self) -> bool:
        """After a failed step, request a current Hessian, then an exact one. Return False if it was both."""
        if not self._history.pair_count and self._cost_at_update > self._total_cost - 4 * self._iteration_cost:
            if self._plan.sample_size == self.design.row_count and not self._use_float32:
                return False
            self._oversampling, self._use_float32 = np.inf, False
        self._preconditioner = None
        return True

    def _take_step(self, direction: ndarray, objective: float, derivative: float) -> Iterate:
        """Return the full step if it satisfies the Wolfe conditions, and otherwise the result of a line search."""
        candidate = self._evaluate(self.iterate.coefficients + direction)
        new_objective, new_gradient = self._add_penalty(candidate)
        if new_objective <= objective + 0.05 * derivative and np.vdot(new_gradient, direction) >= 0.8 * derivative:
            self._step_size = 1.0
            return candidate
        return self._run_line_search(candidate, direction, objective, derivative)

    def _run_line_search(self, full_step: Iterate, direction: ndarray, objective: float, derivative: float) -> Iterate:
        start, penalty_direction = self.iterate.coefficients, self._penalty_diagonal * direction
        penalty_terms = float(np.vdot(penalty_direction, start)), float(np.vdot(penalty_direction, direction))
        loss_derivative = self._make_loss_derivative(full_step)
        # With outliers the objective falls steeply and then rises slowly, so an overshoot can exceed its start.
        for max_overshoot in (0.02, 0.0):
            self._step_size = find_step_size(loss_derivative, derivative, *penalty_terms, max_overshoot)
            candidate = self._evaluate(start + self._step_size * direction)
            if self._add_penalty(candidate)[0] < objective:
                break
        return candidate

    def _make_loss_derivative(self, full_step: Iterate) -> Callable[[float], float]:
        return make_directional_derivative(self.loss, self.iterate.scores, full_step.scores - self.iterate.scores)

    def _accept_step(self, iterate: Iterate, gradient_change: ndarray, objective: float) -> None:
        self._history.add_pair(iterate.coefficients - self.iterate.coefficients, gradient_change)
        self.iterate = iterate
        is_step_short = self._step_size < _MIN_RELIABLE_STEP_SIZE
        # If the loss is negligible, the support vectors lie on the hinge's corner, and any step changes the Hessian.
        self._is_hessian_unreliable |= is_step_short or iterate.loss < 0.01 * objective
        if self._step_size >= 1 or self._plan.sample_size >= self.design.row_count:
            return
        # The sample may have missed a rare column or an outlier. Leverages find those rows, at the cost of a pass.
        if self._leverages is None and self.design.is_in_memory:
            self._leverages, self._preconditioner = self.design.estimate_leverages(), None
        if is_step_short:
            self._oversampling, self._preconditioner = 4 * self._oversampling, None

    def _estimate_suboptimality(self, predicted_decreases: list[float]) -> float:
        """Estimate f - f* after the next step.

        With a full Hessian, a step achieves about 90% of its predicted decrease. With a partial one, a single
        prediction is uninformative, so the last three are summed.
        """
        if self._plan.structure != "full":
            return sum(predicted_decreases[-3:])
        return max(predicted_decreases[-2:] if self._is_hessian_unreliable else predicted_decreases[-1:]) / 10

    def _estimate_masked_decrease(self, gradient: ndarray) -> float:
        """Estimate the largest decrease from one coefficient under the curvature of typical rows.

        The curvature of an outlier masks such a decrease until that row's loss has vanished. If the Hessian is
        unreliable, only the curvature of the penalty is assumed.
        """
        curvature = self._penalty if self._is_hessian_unreliable and self._penalty else self._typical_curvature
        return float(np.max(gradient[:, :-1] ** 2 / curvature))

    @cached_property
    def _typical_curvature(self) -> ndarray:
        sample = self.design.take(np.arange(0, self.design.row_count, 1 + self.design.row_count // 16))
        squares = sample.compute_column_sums(np.full(sample.row_count, self.loss.weights.sum() / sample.row_count))[1]
        return np.where(squares > 0, squares, np.inf)


def make_sampled_solver(design: InMemoryDesignMatrix, loss: Loss, output_count: int, stride: int) -> NewtonSolver:
    """Return a solver for one random row out of every `stride`, which is unbiased for sorted or periodic rows."""
    row_indices = np.arange(0, design.row_count - stride, stride)
    row_indices += np.random.default_rng(0).integers(stride, size=len(row_indices))
    return NewtonSolver(design.take(row_indices), loss.take(row_indices, stride), output_count)


def compute_null_loss(loss: Loss, output_count: int) -> float:
    """Return the log loss of uniform probabilities. An initial guess must have a lower objective to be used."""
    return loss.weights.sum() * np.log(max(2, output_count))
