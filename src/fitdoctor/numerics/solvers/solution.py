"""The result and the termination status that all solvers return."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray
from sklearn.exceptions import ConvergenceWarning


@dataclass(frozen=True)
class SolverStatus:
    """The reason that a solver terminated.

    Attributes
    ----------
    code : str
        A stable identifier, such as "converged", "max_iter" or "stalled".
    message : str
        The cause and the remedy, for users. Programs read `code` and `values` instead.
    values : mapping
        The quantities that `message` states, by name.
    """

    code: str
    message: str = ""
    values: Mapping[str, Any] = field(default_factory=dict)

    @property
    def converged(self) -> bool:
        return self.code == "converged"


CONVERGED = SolverStatus("converged")


def make_max_iter_status(max_iter: int) -> SolverStatus:
    """Return the status of a solver that reached its iteration limit."""
    return SolverStatus("max_iter", f"it reached max_iter={max_iter}. Increase max_iter.", {"max_iter": max_iter})


def find_failure(statuses: Iterable[SolverStatus]) -> SolverStatus:
    """Return the first status that is not converged, or `CONVERGED` if there is none."""
    return next((status for status in statuses if not status.converged), CONVERGED)


class SolverConvergenceWarning(ConvergenceWarning):
    """A `ConvergenceWarning` that carries the solver's `status`."""

    def __init__(self, estimator_name: str, status: SolverStatus) -> None:
        super().__init__(estimator_name, status)
        self.estimator_name, self.status = estimator_name, status

    def __str__(self) -> str:
        return f"{self.estimator_name} did not converge: {self.status.message}"


@dataclass(frozen=True)
class Solution:
    """The result of a solver.

    Attributes
    ----------
    coefficients : ndarray
        One row per output, with the intercept in the last column.
    objective : float
        The value of the objective function.
    iteration_count : int
    status : SolverStatus
    solver : str
        The name of the algorithm, for problems that have several.
    duality_gap : float
        An upper bound on the error of `objective`, from the solvers for an L1 penalty.
    compute_gram : callable or None
        From a direct least squares solver: returns the Gram matrix of the columns or rows of the centered X.
    """

    coefficients: ndarray
    objective: float
    iteration_count: int
    status: SolverStatus = CONVERGED
    solver: str = ""
    duality_gap: float = 0.0
    compute_gram: Callable[[], ndarray] | None = None

    @property
    def converged(self) -> bool:
        return self.status.converged


def make_penalty_diagonal(column_count: int, penalty: float | ndarray) -> ndarray:
    """Return the L2 penalty of each coefficient, followed by 0 for the intercept."""
    diagonal = np.zeros(column_count + 1)
    diagonal[:-1] = penalty
    return diagonal


def compute_l2_penalty(coefficients: ndarray, penalty: float) -> float:
    """Return `penalty * ||w||^2 / 2`, where w is `coefficients` without the intercepts."""
    return 0.5 * penalty * float(np.vdot(coefficients[:, :-1], coefficients[:, :-1]))
