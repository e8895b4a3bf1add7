"""The entry point for linear SVMs, which runs the solvers that the cost model selects."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.design_matrix import DesignMatrix
from fitdoctor.numerics.losses import SQUARED_HINGE, Loss
from fitdoctor.numerics.runtime import cost_model
from fitdoctor.numerics.runtime.threads import single_threaded_blas
from fitdoctor.numerics.solvers.linear_svm.coordinate_descent import CoordinateDescentSolver
from fitdoctor.numerics.solvers.linear_svm.smoothed_hinge import AugmentedLagrangianSolver, solve_by_smoothing
from fitdoctor.numerics.solvers.newton.partitioned import PartitionedNewtonSolver
from fitdoctor.numerics.solvers.newton.solver import NewtonSolver
from fitdoctor.numerics.solvers.solution import Solution


def make_one_vs_rest_loss(
    kind: int, positive_label: int, class_weight: ndarray, labels: ndarray, sample_weight: ndarray
) -> Loss:
    """Return the loss of one class against the rest. `sample_weight` already includes `class_weight`.

    As in LIBLINEAR, with more than two classes a class's weight applies only where it is the positive class.
    """
    is_positive = labels == positive_label
    if len(class_weight) > 2 and (class_weight != 1).any():
        sample_weight = sample_weight / np.where(is_positive, 1, class_weight[labels])
    return Loss(kind, 2.0 * is_positive[None] - 1, sample_weight)


@single_threaded_blas()
def solve_linear_svm_path(
    design: DesignMatrix, loss: Any, kind: int, penalties: Sequence[float], tol: float, max_iter: int
) -> list[Solution]:
    """Minimize a loss of `kind` HINGE or SQUARED_HINGE plus `penalty * ||w||^2 / 2`, for each penalty.

    Penalties are solved in decreasing order with warm starts, each to a relative error of at most `tol`.
    """
    names = cost_model.select_linear_svm_solvers(design, kind == SQUARED_HINGE, tol)
    solvers = {name: _make_solver(name, design, loss, tol, has_fallback=name != names[-1]) for name in names}
    solutions = {}
    for penalty in sorted(set(penalties), reverse=True):
        for name, solve in solvers.items():
            if solution := solve(penalty, max_iter=max_iter):
                solutions[penalty] = replace(solution, solver=name)
                break
    return [solutions[penalty] for penalty in penalties]


def _make_solver(
    name: cost_model.LinearSvmSolverName, design: Any, loss: Any, tol: float, has_fallback: bool
) -> Callable[..., Solution | None]:
    """Return a function of (penalty, max_iter). The tolerance is tightened where more digits cost little."""
    match name:
        case "coordinate_descent":
            # In place of the Newton solver, it should return coefficients of comparable accuracy.
            tol = tol**1.5 if has_fallback and loss.kind == SQUARED_HINGE else tol
            return partial(CoordinateDescentSolver(design, loss, has_fallback).solve, tol=tol)
        case "newton":
            solver_type = NewtonSolver if design.is_in_memory else PartitionedNewtonSolver
            return partial(solver_type(design, loss, 1).solve, tol=tol**2)
        case "augmented_lagrangian":
            return partial(AugmentedLagrangianSolver(design, loss).solve, tol=tol)
        case "smoothing":
            return partial(solve_by_smoothing, design, loss, tol=tol)
