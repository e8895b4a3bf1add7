"""Newton's method with row screening, for the log loss of nearly separable classes."""

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.losses import SOFTMAX
from fitdoctor.numerics.runtime import cost_model
from fitdoctor.numerics.solvers.newton.solver import Iterate, NewtonSolver, compute_null_loss

_ROWS_PER_ACTIVE_ROW = 8
# Screening is considered below this fraction of the null loss.
_MAX_RELATIVE_LOSS = 0.15
# The largest fraction of the total error probability that the excluded rows may hold.
_MAX_EXCLUDED_ERROR = 0.1
# Screening is repeated only after the loss has fallen by this factor.
_MIN_PROGRESS = 0.9
_ACTIVE_TOL, _MAX_ACTIVE_ITER = 1e-7, 60


class ScreeningSolver(NewtonSolver):
    """During a cold start, it also solves for the rows near the decision boundary, and steps towards that solution.

    The other rows add almost nothing to the loss, so most iterations need not read them. Convergence is still decided
    on all rows.
    """

    def _set_penalty(self, penalty: float) -> None:
        # Without a penalty, the active rows alone could have no optimum.
        is_useful = not self._is_initialized and penalty > 0
        is_useful &= cost_model.should_solve_subset_first(self.design, self.output_count, _ROWS_PER_ACTIVE_ROW)
        null_loss = compute_null_loss(self.loss, self.output_count) if is_useful else 0.0
        self._max_screened_loss = _MAX_RELATIVE_LOSS * null_loss
        super()._set_penalty(penalty)
        self._take_screened_step()

    def _accept_step(self, iterate: Iterate, gradient_change: ndarray, objective: float) -> None:
        super()._accept_step(iterate, gradient_change, objective)
        self._take_screened_step()

    def _take_screened_step(self) -> None:
        if self.iterate.loss >= self._max_screened_loss:
            return
        if (rows := self._select_active_rows()) is not None:
            start, (objective, gradient) = self.iterate.coefficients, self._add_penalty(self.iterate)
            solver = NewtonSolver(self.design.take(rows), None, self.output_count)
            solver.restart(self.loss.take(rows), start)
            direction = solver.solve(self._penalty, _ACTIVE_TOL, _MAX_ACTIVE_ITER).coefficients - start
            if (derivative := float(np.vdot(gradient, direction))) < 0:
                candidate = self._take_step(direction, objective, derivative)
                if self._add_penalty(candidate)[0] < objective:
                    self.iterate, self._preconditioner = candidate, None
        self._max_screened_loss = _MIN_PROGRESS * self.iterate.loss

    def _select_active_rows(self) -> ndarray | None:
        """Return the rows that are nearest to being misclassified, or None if the others' loss is not negligible."""
        loss = self.loss
        derivatives = loss._replace(weights=np.ones_like(loss.weights)).evaluate(self.iterate.scores)[1]
        # The probability of the likeliest wrong class.
        errors = derivatives.max(axis=0) if loss.kind == SOFTMAX else np.abs(derivatives[0])
        if self._leverages is None:
            self._leverages = self.design.estimate_leverages()
        # A step moves the margin of an outlier further, in proportion to the root of its leverage.
        squared_distances = np.log(errors) ** 2 / (1 if self._leverages is None else self._leverages)
        count = len(errors) // _ROWS_PER_ACTIVE_ROW
        rows = np.sort(np.argpartition(squared_distances, count)[:count])
        errors *= loss.weights
        return rows if errors[rows].sum() >= (1 - _MAX_EXCLUDED_ERROR) * errors.sum() else None
