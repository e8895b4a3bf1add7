"""The Newton solver for partitioned data, where a pass is expensive and no per-row state can be stored."""

from collections.abc import Callable
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.design_matrix import DesignMatrix, InMemoryDesignMatrix
from fitdoctor.numerics.losses import Loss
from fitdoctor.numerics.runtime import cost_model
from fitdoctor.numerics.runtime.cost_model import HessianPlan
from fitdoctor.numerics.runtime.threads import check_cancelled
from fitdoctor.numerics.solvers.newton.line_search import make_directional_derivative
from fitdoctor.numerics.solvers.newton.preconditioner import compute_hessian_statistics
from fitdoctor.numerics.solvers.newton.solver import Iterate, NewtonSolver, compute_null_loss, make_sampled_solver

# Hessian rows are cheap relative to a pass, and a larger sample saves passes.
_OVERSAMPLING = 8.0
_MAX_FUSED_ORDER = 600
_MIN_ROWS_PER_COEFFICIENT = 30
_MAX_BACKTRACKING_STEPS = 4
_STEP_SIZE_GRID = np.r_[0, 2 ** np.arange(-16, -4, 2.0), 2 ** np.arange(-4, 4.1, 0.5)]


class _CachedHessian(NamedTuple):
    coefficients: ndarray
    plan: HessianPlan
    is_float32: bool
    statistics: tuple


class PartitionedNewtonSolver(NewtonSolver):
    """A `NewtonSolver` that computes the Hessian in the same pass as the gradient, if it is small enough to send.

    Without `initial_coefficients`, it starts from the weighted mean of the partitions' own solutions.
    """

    def __init__(
        self,
        design: DesignMatrix,
        loss: Any,
        output_count: int,
        initial_coefficients: ndarray | None = None,
        allow_float32: bool = True,
    ) -> None:
        super().__init__(design, loss, output_count, allow_float32)
        self._initial_coefficients = initial_coefficients
        plan = cost_model.select_hessian_plan(design, output_count, 12 * self._iteration_cost, _OVERSAMPLING)
        can_fuse = plan.structure == "full" and output_count * (design.column_count + 1) <= _MAX_FUSED_ORDER
        self._fused_plan = plan if can_fuse else None
        self._cached_hessian: _CachedHessian | None = None

    def _evaluate(self, coefficients: ndarray) -> Iterate:
        return self._run_pass(coefficients, self._fused_plan)[0]

    def _run_pass(self, coefficients: ndarray, plan: HessianPlan | None) -> tuple[Iterate, tuple]:
        """Return the iterate at `coefficients`, and the Hessian statistics if there is a `plan`."""
        check_cancelled()
        self._total_cost += self._iteration_cost
        arguments = (coefficients, plan, self.design.row_count, self._use_float32)
        loss, gradient, statistics = self.design.map_reduce(_evaluate_partition, self.loss, *arguments)
        self._cached_hessian = _CachedHessian(coefficients, plan, self._use_float32, statistics) if plan else None
        return Iterate(coefficients, loss, gradient, np.empty(0)), statistics

    def _compute_initial_iterate(self) -> Iterate:
        if self._initial_coefficients is not None:
            return self._evaluate(self._initial_coefficients)
        arguments = (self.output_count, self._penalty / self.design.row_count)
        coefficient_sum, row_count, null_loss = self.design.map_reduce(_solve_partition, self.loss, *arguments)
        # If the rows are sorted, the partitions' solutions can be so different that their mean is worse than 0.
        if row_count and self._add_penalty(iterate := self._evaluate(coefficient_sum / row_count))[0] < null_loss:
            return iterate
        return self._evaluate(np.zeros_like(coefficient_sum))

    def _compute_direction(self, gradient: ndarray, previous_decrease: float, negligible_decrease: float) -> ndarray:
        if not (plan := self._fused_plan):
            return super()._compute_direction(gradient, previous_decrease, negligible_decrease)
        direction = self._update_preconditioner(plan).solve(-gradient)
        if -np.vdot(gradient, direction) / 2 > previous_decrease / 4:
            # Slow convergence may mean that the sample misses a rare column.
            self._fused_plan = plan._replace(sample_size=min(self.design.row_count, 4 * plan.sample_size))
        return direction

    def _compute_hessian_statistics(self, plan: HessianPlan) -> tuple:
        cached, coefficients = self._cached_hessian, self.iterate.coefficients
        is_current = cached and cached.coefficients is coefficients and cached.is_float32 == self._use_float32
        if cached and is_current and plan in (cached.plan, self._fused_plan):
            return cached.statistics
        return self._run_pass(coefficients, plan)[1]

    def _take_step(self, direction: ndarray, objective: float, derivative: float) -> Iterate:
        if self._step_size > 0.7:
            return super()._take_step(direction, objective, derivative)
        # After a damped step the next full step is likely to be rejected too, so its pass is skipped.
        full_step = self.iterate._replace(coefficients=self.iterate.coefficients + direction)
        return self._run_line_search(full_step, direction, objective, derivative)

    def _run_line_search(self, full_step: Iterate, direction: ndarray, objective: float, derivative: float) -> Iterate:
        candidate = super()._run_line_search(full_step, direction, objective, derivative)
        # The interpolation overshoots where the derivative jumps between two grid points, so backtrack.
        for _ in range(_MAX_BACKTRACKING_STEPS):
            if self._add_penalty(candidate)[0] < objective:
                break
            self._step_size /= 4
            candidate = self._evaluate(self.iterate.coefficients + self._step_size * direction)
        return candidate

    def _make_loss_derivative(self, full_step: Iterate) -> Callable[[float], float]:
        """Return an interpolation of the derivative, from one pass that evaluates it on a grid of step sizes."""
        endpoints = (self.iterate.coefficients, full_step.coefficients)
        derivatives = self.design.map_reduce(_compute_grid_derivatives, self.loss, *endpoints)
        return lambda step_size: float(np.interp(step_size, _STEP_SIZE_GRID, derivatives, right=np.inf))

    def _estimate_masked_decrease(self, gradient: ndarray) -> float:
        """Return 0, because the estimate needs rows in memory."""
        return 0.0


def _evaluate_partition(
    design: InMemoryDesignMatrix,
    loss: Loss,
    coefficients: ndarray,
    plan: HessianPlan | None,
    total_row_count: int,
    use_float32: bool,
) -> tuple:
    if plan is None:
        return *design.evaluate(loss, coefficients), 0
    scores = np.empty((len(coefficients), design.row_count))
    value, gradient = design.evaluate(loss, coefficients, scores)
    partition_plan = plan._replace(sample_size=ceil(plan.sample_size * design.row_count / total_row_count))
    return value, gradient, compute_hessian_statistics(design, loss, scores, partition_plan, use_float32)


def _solve_partition(
    design: InMemoryDesignMatrix, loss: Loss, output_count: int, penalty_per_row: float
) -> tuple[ndarray, int, float]:
    """Return a partition's solution times its row count, that count, and its null loss.

    A partition with too few rows for a solution contributes only its null loss.
    """
    zeros, null_loss = np.zeros((output_count, design.column_count + 1)), compute_null_loss(loss, output_count)
    min_row_count = _MIN_ROWS_PER_COEFFICIENT * zeros.size
    if design.row_count < min_row_count:
        return zeros, 0, null_loss
    solver = make_sampled_solver(design, loss, output_count, max(1, min(16, design.row_count // (10 * min_row_count))))
    solution = solver.solve(max(penalty_per_row * design.row_count, 1e-3), 1e-3, 12)
    return design.row_count * solution.coefficients, design.row_count, null_loss


def _compute_grid_derivatives(design: InMemoryDesignMatrix, loss: Loss, start: ndarray, end: ndarray) -> ndarray:
    scores = design.compute_scores(loss, start)
    derivative = make_directional_derivative(loss, scores, design.compute_scores(loss, end) - scores)
    return np.array([derivative(step_size) for step_size in _STEP_SIZE_GRID])
