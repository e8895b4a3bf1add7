"""The proximal Newton method on working sets, for the squared, logistic, softmax and squared hinge losses."""

from math import ceil
from typing import Any

import numpy as np
from numpy import ndarray

from fitdoctor.errors import NotFiniteError
from fitdoctor.numerics.design_matrix import InMemoryDesignMatrix
from fitdoctor.numerics.losses import LOGISTIC, SQUARED, SQUARED_HINGE, Loss
from fitdoctor.numerics.runtime import cost_model
from fitdoctor.numerics.runtime.threads import check_cancelled
from fitdoctor.numerics.solvers.l1.columns import ColumnQuadratic
from fitdoctor.numerics.solvers.l1.gram import GramQuadratic
from fitdoctor.numerics.solvers.newton.preconditioner import compute_hessian_statistics
from fitdoctor.numerics.solvers.newton.solver import Iterate
from fitdoctor.numerics.solvers.penalty import Penalty
from fitdoctor.numerics.solvers.solution import CONVERGED, Solution, SolverStatus, make_max_iter_status

_MAX_INNER_ITER = 200
_MAX_BACKTRACKING_STEPS = 30
# A coefficient whose descent rate is this fraction of the L1 penalty is likely to become nonzero in the next step.
_MIN_CANDIDATE_RATE = 0.85
# A smaller relative change of the objective may be rounding error.
_OBJECTIVE_PRECISION = 1e-13
_STALLED = SolverStatus("stalled", "rounding error stalled the line search. Scale the columns of X, or increase alpha.")


class ProximalNewtonSolver:
    """Minimize `sum(sample_weight * loss) + penalty`, for a penalty that is not smooth.

    Each iteration selects a working set: the nonzero coefficients, and those that most violate the KKT conditions.
    It minimizes the penalty plus a quadratic model of the loss over that set, and backtracks along the step (Yuan, Ho
    and Lin, "An improved GLMNET for L1-regularized logistic regression", 2011). The model is a `GramQuadratic` or a
    `ColumnQuadratic`, whichever costs less. Each `solve` starts from the previous one, and the first from the best
    intercepts.

    It stops when the duality gap and the intercepts' gradient are at most `tol` times the objective, or rounding
    error prevents any progress. An L2 term makes the gap quadratic in the error of the coefficients, so it must then
    be at most `tol ** 2` times the objective.
    """

    def __init__(self, design: Any, loss: Any, output_count: int) -> None:
        self._design, self._loss, self._output_count = design, loss, output_count
        derivatives, total_weight, (self._kind, *_) = design.map_reduce(_summarize_loss, loss, output_count)
        self._is_quadratic = self._kind == SQUARED
        initial_coefficients = np.zeros((output_count, design.column_count + 1))
        if design.fit_intercept:
            initial_coefficients[:, -1] = _compute_null_intercepts(derivatives / total_weight, self._kind)
        self._iterate = self._evaluate(initial_coefficients)
        if not np.isfinite(self._iterate.loss + np.vdot(self._iterate.gradient, self._iterate.gradient)):
            raise NotFiniteError
        # The rounding error of a loss whose minimum is 0.
        self._min_decrease = 1e-26 * self._iterate.loss
        self._epoch_count = 0
        self._leverages: ndarray | None = None
        # A quadratic loss has one Hessian. It is computed for all columns once its blocks have cost as much.
        self._full_hessian: ndarray | None = None
        self._hessian_cost = 0.0

    def solve(self, penalty: Penalty, tol: float, max_iter: int) -> Solution:
        self._penalty, self._oversampling = penalty, np.inf if self._is_quadratic else 1.0
        objective, gap, error = self._measure_progress()
        iteration, min_error, previous_decrease, status = 0, error, np.inf, CONVERGED
        while error > tol:
            if iteration == max_iter:
                status = make_max_iter_status(max_iter)
                break
            iteration += 1
            direction = self._compute_direction(tol / error)
            noise = _OBJECTIVE_PRECISION * objective + self._min_decrease
            step_size, decrease = self._run_line_search(direction, objective, noise)
            previous_objective = objective
            objective, gap, error = self._measure_progress()
            if objective >= previous_objective - noise and error >= 0.9 * min_error:
                if np.isinf(self._oversampling):
                    status = CONVERGED if decrease <= 1e4 * noise else _STALLED
                    break
                self._oversampling = np.inf
            elif step_size < 1 or decrease > previous_decrease / 3:
                # The rows that the Hessian samples may miss a rare column or an outlier.
                self._oversampling *= 1.5 if step_size > 0.1 else 4
                if step_size < 1 and self._leverages is None and self._design.is_in_memory:
                    self._leverages = self._design.estimate_leverages()
            min_error, previous_decrease = min(min_error, error), decrease
        return Solution(self._iterate.coefficients, objective, iteration, status, "proximal_newton", gap)

    def _evaluate(self, coefficients: ndarray) -> Iterate:
        check_cancelled()
        if self._design.is_in_memory:
            scores = np.empty((self._output_count, self._design.row_count))
            loss, gradient = self._design.evaluate(self._loss, coefficients, scores)
        else:
            scores, (loss, gradient) = np.empty(0), self._design.evaluate(self._loss, coefficients)
        return Iterate(coefficients, loss, gradient, scores)

    def _compute_objective(self, iterate: Iterate) -> float:
        return iterate.loss + self._penalty.evaluate(iterate.coefficients[:, :-1])

    def _measure_progress(self) -> tuple[float, float, float]:
        """Return the objective, the duality gap, and the relative error that `tol` bounds."""
        coefficients, loss, gradient, scores = self._iterate
        objective, bound = self._compute_objective(self._iterate), loss
        if self._kind not in (SQUARED, SQUARED_HINGE):
            bound = _sum_error_odds(self._loss, scores) if scores.size else 1e300
        gap = self._penalty.compute_duality_gap(coefficients[:, :-1], gradient[:, :-1], loss, bound)
        # The intercept of a quadratic loss is optimal after each step.
        intercept_error = 0.0 if self._is_quadratic else float(np.abs(gradient[:, -1]).sum())
        error = max(np.sqrt(gap * objective) if self._penalty.l2 else gap, intercept_error)
        return objective, gap, error / (objective or 1)

    def _select_working_set(self) -> tuple[ndarray, ndarray, bool]:
        """Return the output and the column of each selected coefficient, and whether they include all violators."""
        is_nonzero, l1 = self._iterate.coefficients[:, :-1] != 0, self._penalty.l1
        rates = self._penalty.compute_descent_rates(self._iterate.gradient[:, :-1])
        rates = np.where(is_nonzero, np.inf, rates).ravel()
        indices, is_complete = np.flatnonzero(rates > _MIN_CANDIDATE_RATE * l1), True
        max_size = cost_model.select_working_set_size(self._design, int(is_nonzero.sum()))
        if len(indices) > max_size:
            order = np.argpartition(-rates[indices], max_size)
            indices, is_complete = np.sort(indices[order[:max_size]]), rates[indices[order[max_size]]] <= l1
        outputs, columns = np.divmod(indices, self._design.column_count)
        return outputs, columns, is_complete

    def _compute_direction(self, required_reduction: float) -> ndarray:
        """Return the proximal Newton step. The error has yet to shrink by the factor `required_reduction`."""
        coefficients, _, gradient, _ = self._iterate
        outputs, columns, is_complete = self._select_working_set()
        quadratic = self._make_quadratic(outputs, columns)
        intercept_gradient = gradient[:, -1] @ quadratic.inverse_root
        start = coefficients[outputs, columns]
        start_gradient = gradient[outputs, columns] - quadratic.couplings @ intercept_gradient
        # An epoch over the columns is expensive, and an accurate step within an incomplete working set is wasted.
        if isinstance(quadratic, GramQuadratic):
            reduction = min(1e-3, 0.1 * required_reduction) if is_complete else 0.01
        else:
            reduction = min(0.3, max(0.5 * required_reduction, 0.03)) if is_complete else 0.3
        max_violation = reduction * self._penalty.compute_max_violation(start, start_gradient)
        weights, count = quadratic.minimize(self._penalty, start, start_gradient, max_violation, _MAX_INNER_ITER)
        if isinstance(quadratic, ColumnQuadratic):
            self._epoch_count = count
        direction = np.zeros_like(coefficients)
        direction[outputs, columns] = step = weights - start
        direction[:, -1] = -quadratic.inverse_root @ (intercept_gradient + step @ quadratic.couplings)
        return direction

    def _make_quadratic(self, outputs: ndarray, columns: ndarray) -> GramQuadratic | ColumnQuadratic:
        design, output_count = self._design, self._output_count
        unique_columns, positions = columns, np.arange(len(columns))
        if output_count > 1:
            unique_columns, positions = np.unique(columns, return_inverse=True)
        plan = cost_model.select_working_set_hessian(
            design, output_count, len(unique_columns), len(columns), self._epoch_count, self._oversampling
        )
        if plan is None:
            if not design.is_in_memory:
                raise ValueError(
                    f"An L1 penalty on partitioned data needs the Hessian of {len(unique_columns):,} columns, which is "
                    "too large to send. Increase alpha, or load X into memory."
                )
            return ColumnQuadratic(design, self._loss, self._iterate.scores, unique_columns, positions, outputs)
        self._hessian_cost += plan.cost
        should_store = self._is_quadratic and cost_model.should_store_full_hessian(design, self._hessian_cost)
        # Copying most of the columns would cost more than it saves.
        is_full = should_store or self._full_hessian is not None or len(unique_columns) > 0.6 * design.column_count
        if is_full:
            unique_columns, positions = np.arange(design.column_count), columns
        elif not len(columns):
            unique_columns = np.arange(1)
        if (hessian := self._full_hessian) is None:
            arguments = (self._iterate, unique_columns, plan, design.row_count, self._leverages)
            hessian = design.map_reduce(_compute_hessian, self._loss, *arguments)
            self._full_hessian = hessian if is_full and self._is_quadratic else None
        if not np.isfinite(hessian.diagonal()).all():
            raise NotFiniteError
        block_order = len(unique_columns) + 1
        indices = np.append(outputs * block_order + positions, np.arange(block_order - 1, len(hessian), block_order))
        if len(indices) < len(hessian) or output_count > 1:
            hessian = hessian[np.ix_(indices, indices)]
        return GramQuadratic(hessian, output_count)

    def _run_line_search(self, direction: ndarray, objective: float, noise: float) -> tuple[float, float]:
        """Move to a point that satisfies the Armijo condition. Return the step size, and the predicted decrease."""
        start, loss, gradient, _ = self._iterate
        new_penalty = self._penalty.evaluate((start + direction)[:, :-1])
        decrease, step_size = objective - loss - new_penalty - float(np.vdot(gradient, direction)), 1.0
        for _ in range(_MAX_BACKTRACKING_STEPS):
            candidate = self._evaluate(start + step_size * direction)
            change = self._compute_objective(candidate) - objective
            if change <= noise - 0.01 * step_size * decrease:
                self._iterate = candidate
                return step_size, decrease
            # The minimum of the interpolating parabola. NaN selects the lower bound.
            step_size *= min(0.5, max(0.1, 0.5 * step_size * decrease / (abs(change + step_size * decrease) or 1)))
        return 0.0, decrease


def _summarize_loss(design: InMemoryDesignMatrix, loss: Loss, output_count: int) -> tuple[ndarray, float, list[int]]:
    """Return the intercepts' gradient at 0, the total weight, and the kind of loss for each partition."""
    derivatives = loss.evaluate(np.zeros((output_count, design.row_count)))[1]
    return derivatives.sum(axis=1), loss.weights.sum(), [loss.kind]


def _sum_error_odds(loss: Loss, scores: ndarray) -> float:
    """Return the weighted sum of the odds against each row's class, for `Penalty.compute_duality_gap`.

    A log loss's term of the gap is a Kullback-Leibler divergence, and this gives the chi-squared one above it.
    """
    if loss.kind == LOGISTIC:
        return float(loss.weights @ np.exp(np.minimum(-loss.targets[0] * scores[0], 500)))
    true_scores = np.take_along_axis(scores, loss.targets.astype(np.intp), axis=0)
    return float(loss.weights @ (np.exp(np.minimum(scores - true_scores, 500)).sum(axis=0) - 1))


def _compute_null_intercepts(mean_derivatives: ndarray, kind: int) -> ndarray:
    """Return the optimal intercepts for zero coefficients. The derivatives at 0 are predictions minus targets."""
    if kind in (SQUARED, SQUARED_HINGE):
        return -mean_derivatives / (1 if kind == SQUARED else 2)
    is_binary = len(mean_derivatives) == 1
    derivatives = np.append(-mean_derivatives, mean_derivatives) if is_binary else mean_derivatives
    log_priors = np.log(np.maximum(1 / len(derivatives) - derivatives, 1e-12))
    return np.diff(log_priors) if is_binary else log_priors - log_priors.mean()


def _compute_hessian(
    design: InMemoryDesignMatrix,
    loss: Loss,
    iterate: Iterate,
    columns: ndarray,
    plan: cost_model.HessianPlan,
    total_row_count: int,
    leverages: ndarray | None,
) -> ndarray:
    """Return one partition's share of the Hessian for `columns` and the intercept, in all outputs."""
    design = design if len(columns) == design.column_count else design.take_columns(columns)
    scores = iterate.scores
    if not scores.size:
        scores = design.compute_scores(loss, iterate.coefficients.take(np.append(columns, -1), axis=1))
    plan = plan._replace(sample_size=ceil(plan.sample_size * design.row_count / total_row_count))
    return compute_hessian_statistics(design, loss, scores, plan, False, leverages)[0]
