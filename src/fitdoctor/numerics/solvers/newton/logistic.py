"""Logistic regression by the Newton solver, with detection of separation when there is no penalty."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from fitdoctor.errors import NoOptimumError
from fitdoctor.numerics.design_matrix import DesignMatrix, InMemoryDesignMatrix
from fitdoctor.numerics.losses import LOGISTIC, SOFTMAX, Loss
from fitdoctor.numerics.runtime.threads import single_threaded_blas
from fitdoctor.numerics.solvers.newton.partitioned import PartitionedNewtonSolver
from fitdoctor.numerics.solvers.newton.screening import ScreeningSolver
from fitdoctor.numerics.solvers.newton.solver import NewtonSolver
from fitdoctor.numerics.solvers.solution import Solution, SolverStatus

_SEPARATION_CHECK_INTERVAL = 15
_MAX_EXACT_STEPS = 4
_REMEDY = "Without a penalty the coefficients are unbounded. Set a finite C or a positive alpha, such as C=1."
_POSSIBLE_SEPARATION = SolverStatus("possible_separation", f"the classes may be separable. {_REMEDY}")
_QUASI_COMPLETE_SEPARATION = SolverStatus(
    "quasi_complete_separation",
    f"some rows are perfectly separable from another class (quasi-complete separation). {_REMEDY}",
)


def make_log_loss(class_count: int, labels: ndarray, sample_weight: ndarray) -> Loss:
    """Return the binary or multinomial log loss of the class indices `labels`."""
    if class_count == 2:
        return Loss(LOGISTIC, 2.0 * labels[None] - 1, sample_weight)
    return Loss(SOFTMAX, labels[None].astype(float), sample_weight)


def solve_logistic_path(
    design: DesignMatrix, loss: Any, class_count: int, penalties: Sequence[float], tol: float, max_iter: int
) -> list[Solution | NoOptimumError]:
    """Minimize `log loss + penalty * ||w||^2 / 2` for each penalty, with warm starts in decreasing order.

    See `NewtonSolver` for the method and the stopping rule.
    """
    design, expand_coefficients = design.reduce_columns()
    solver_type = ScreeningSolver if design.is_in_memory else PartitionedNewtonSolver
    solver = solver_type(design, loss, 1 if class_count == 2 else class_count)
    results: dict[float, Solution | NoOptimumError] = {}
    for penalty in sorted(set(penalties), reverse=True):
        with single_threaded_blas():
            result = solver.solve(penalty, tol, max_iter) if penalty else _solve_unpenalized(solver, tol, max_iter)
        if isinstance(result, Solution):
            result = replace(result, coefficients=expand_coefficients(result.coefficients), solver="newton")
        results[penalty] = result
    return [results[penalty] for penalty in penalties]


def _solve_unpenalized(solver: NewtonSolver, tol: float, max_iter: int) -> Solution | NoOptimumError:
    iteration_count = 0
    while True:
        solution = solver.solve(0.0, tol, min(_SEPARATION_CHECK_INTERVAL, max_iter - iteration_count))
        iteration_count += max(1, solution.iteration_count)
        if _compute_margin_range(solver, solver.iterate.coefficients)[0] > 0:
            return NoOptimumError(f"The classes are perfectly separable (complete separation). {_REMEDY}")
        if solution.status.code != "max_iter" or iteration_count >= max_iter:
            break
    solution = replace(solution, iteration_count=iteration_count)
    return (
        _check_quasi_separation(solver, solution)
        if solution.converged
        else replace(solution, status=_POSSIBLE_SEPARATION)
    )


def _check_quasi_separation(solver: NewtonSolver, solution: Solution) -> Solution:
    """Take exact Newton steps, which vanish near an optimum but under separation keep increasing some margins."""
    for iteration in range(1, _MAX_EXACT_STEPS + 1):
        if (direction := solver.compute_exact_direction()) is None:
            break
        min_change, max_change = _compute_margin_range(solver, direction)
        if max_change > 0.5 and (min_change > -1e-3 * max_change or iteration == _MAX_EXACT_STEPS):
            return replace(solution, status=_QUASI_COMPLETE_SEPARATION)
        if solver.accept_if_lower(solver.iterate.coefficients + direction):
            solution = replace(solution, coefficients=solver.iterate.coefficients, objective=solver.iterate.loss)
        if max(max_change, -min_change) < 0.1:
            break
    return solution


def _compute_margin_range(solver: NewtonSolver, coefficients: ndarray) -> tuple[float, float]:
    """Return the minimum and maximum, over all rows, of the true class's score minus another class's."""
    bounds = solver.design.map_reduce(_compute_margin_bounds, solver.loss, coefficients)
    return min(bounds), max(bounds)


def _compute_margin_bounds(design: InMemoryDesignMatrix, loss: Loss, coefficients: ndarray) -> list[float]:
    scores = design.compute_scores(loss, coefficients)
    if loss.kind == LOGISTIC:
        margins = loss.targets[0] * scores[0]
    else:
        is_true_class = np.arange(len(scores))[:, None] == loss.targets[0]
        margins = (np.sum(scores * is_true_class, axis=0) - scores)[~is_true_class]
    return [margins.min(), margins.max()]
