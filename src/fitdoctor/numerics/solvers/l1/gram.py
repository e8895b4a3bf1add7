"""Penalized quadratic problems with an explicit Hessian, such as the lasso from a Gram matrix.

Method
------
Cyclic coordinate descent updates the gradient from the rows of the Hessian [1]_. It finds the support quickly, but
converges slowly on correlated columns. Once its epochs have cost as much as a Cholesky factorization, an active-set
step therefore solves for the nonzero coefficients exactly, and removes those that reach 0 on the way.

Stopping rule
-------------
The largest violation of the KKT conditions is within the tolerance, or rounding error prevents any further decrease.

References
----------
.. [1] J. Friedman, T. Hastie and R. Tibshirani, "Regularization Paths for Generalized Linear Models via Coordinate
   Descent", Journal of Statistical Software 33, 2010.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.runtime.blas import factorize_upper
from fitdoctor.numerics.runtime.jit import jit, jit_inline, jit_without_refcounts
from fitdoctor.numerics.runtime.threads import run_interruptibly
from fitdoctor.numerics.solvers.cholesky import equilibrate_matrix
from fitdoctor.numerics.solvers.penalty import Penalty, compute_duality_gap, evaluate_penalty, minimize_coordinate
from fitdoctor.numerics.solvers.solution import CONVERGED, Solution, make_max_iter_status

# With a jitter, the step along a null direction is long but finite, and ends by removing a dependent column.
_JITTERS = (1e-13, 1e-10, 1e-7, 1e-4)
_RELATIVE_KKT_TOLERANCE = 1e-10
# A column that retains less of its curvature after centering is constant to within rounding error.
MIN_RELATIVE_CURVATURE = 1e-13


def compute_inverse_root(intercept_hessian: ndarray) -> ndarray:
    """Return R such that `R @ R.T` is the pseudoinverse of the intercepts' Hessian, which is singular for softmax."""
    if len(intercept_hessian) == 1:
        return np.array([[(intercept_hessian.item() or np.inf) ** -0.5]])
    eigenvalues, eigenvectors = np.linalg.eigh(intercept_hessian)
    return eigenvectors / np.sqrt(np.where(eigenvalues > 1e-12 * eigenvalues[-1], eigenvalues, np.inf))


class GramQuadratic:
    """A quadratic, from a `hessian` whose last `intercept_count` variables are unpenalized.

    Those are eliminated by a Schur complement, which for one intercept is the centering of the columns.

    Attributes
    ----------
    inverse_root : ndarray of shape (intercept_count, intercept_count)
        See `compute_inverse_root`.
    couplings : ndarray of shape (size, intercept_count)
        The mixed derivatives of the coefficients and the intercepts, multiplied by `inverse_root`.
    """

    def __init__(self, hessian: ndarray, intercept_count: int) -> None:
        size = len(hessian) - intercept_count
        self.inverse_root = compute_inverse_root(hessian[size:, size:])
        self.couplings = hessian[:size, size:] @ self.inverse_root
        self.hessian = hessian[:size, :size] - np.dot(self.couplings, self.couplings.T)
        min_curvatures = MIN_RELATIVE_CURVATURE * hessian.diagonal()[:size]
        np.fill_diagonal(self.hessian, np.maximum(self.hessian.diagonal(), min_curvatures))

    def minimize(
        self, penalty: Penalty, start: ndarray, start_gradient: ndarray, max_violation: float, max_iter: int
    ) -> tuple[ndarray, int]:
        """Return the minimizer, and the number of rounds of coordinate descent and an active-set step."""
        minimize = partial(_minimize, self.hessian, penalty, start, start_gradient, max_violation, max_iter)
        return run_interruptibly(minimize, np.count_nonzero(start) ** 3 / 20 + 20 * len(start) ** 2)


def solve_gram_path(gram: ndarray, order: int, penalties: Sequence[Penalty], max_iter: int) -> list[list[Solution]]:
    """Minimize `||A @ w - y||^2 / 2 + penalty` to rounding error, and return the solutions by penalty and by target.

    `gram` is the Gram matrix of [A, targets]. A has `order` columns, of which the last is the intercept's.
    """
    quadratic = GramQuadratic(gram[:order, :order], 1)
    couplings, inverse_root = quadratic.couplings[:, 0], quadratic.inverse_root[0, 0]
    solutions: dict[Penalty, list[Solution]] = {penalty: [] for penalty in sorted(penalties, reverse=True)}
    for target in range(order, len(gram)):
        target_coupling = gram[target, order - 1] * inverse_root
        gradient = couplings * target_coupling - gram[target, : order - 1]
        null_loss = (gram[target, target] - target_coupling**2) / 2
        solve = partial(_solve_path, quadratic.hessian, gradient, null_loss, np.array(list(solutions), float), max_iter)
        weights, statistics = run_interruptibly(solve, len(solutions) * order**3 / 20)
        coefficients = np.column_stack([weights, (target_coupling - weights @ couplings) * inverse_root])[:, None]
        for path, row, (objective, gap, count) in zip(
            solutions.values(), coefficients, statistics.tolist(), strict=True
        ):
            status = CONVERGED if count <= max_iter else make_max_iter_status(max_iter)
            path.append(Solution(row, objective, min(int(count), max_iter), status, "gram", gap))
    return [solutions[penalty] for penalty in penalties]


@jit
def _solve_path(
    hessian: ndarray, null_gradient: ndarray, null_loss: float, penalties: ndarray, max_iter: int
) -> tuple[ndarray, ndarray]:
    """For each row of `penalties`, return the weights, and a row of the objective, duality gap and round count."""
    zeros = np.zeros(len(hessian))
    path, statistics = np.empty((len(penalties), len(hessian))), np.empty((len(penalties), 3))
    weights, gradient = zeros, null_gradient
    for index in range(len(penalties)):
        penalty = Penalty(penalties[index, 0], penalties[index, 1], penalties[index, 2] != 0)
        weights, count = _minimize(hessian, penalty, weights, gradient, _RELATIVE_KKT_TOLERANCE * penalty.l1, max_iter)
        gradient = _compute_gradient(hessian, weights, zeros, null_gradient)
        loss = max(0.0, null_loss + _compute_change(weights, gradient, zeros, null_gradient))
        statistics[index, 0], statistics[index, 2] = loss + evaluate_penalty(penalty, weights), count
        statistics[index, 1] = compute_duality_gap(penalty, weights, gradient, loss, loss)
        for column in range(len(weights)):
            path[index, column] = weights[column]
    return path, statistics


@jit
def _minimize(
    hessian: ndarray, penalty: Penalty, start: ndarray, start_gradient: ndarray, max_violation: float, max_iter: int
) -> tuple[ndarray, int]:
    weights, gradient, previous_value, size = start.copy(), start_gradient.copy(), np.inf, len(start)
    for iteration in range(1, max_iter + 1):
        # In nanoseconds. The epochs of a round cost as much as its active-set step.
        support_size = len(_find_support(weights)) or size
        step_cost, epoch_cost = 1000 + 2 * support_size**2 + support_size**3 / 100, 1 + size * (10 + 0.3 * support_size)
        if _run_epochs(hessian, penalty, weights, gradient, max(2, int(step_cost / epoch_cost)), max_violation):
            return weights, iteration
        value = _compute_change(weights, gradient, start, start_gradient) + evaluate_penalty(penalty, weights)
        if not value < previous_value - 1e-15 * abs(value):
            return weights, iteration
        previous_value = value
        _solve_support(hessian, penalty, weights, gradient)
        gradient = _compute_gradient(hessian, weights, start, start_gradient)
    return weights, max_iter + 1


@jit
def _find_support(weights: ndarray) -> ndarray:
    support, count = np.empty(len(weights) + 1, np.uint64), 0
    for index in range(len(weights)):
        support[count] = index
        count += weights[index] != 0
    return support[:count]


@jit
def _compute_gradient(hessian: ndarray, weights: ndarray, start: ndarray, start_gradient: ndarray) -> ndarray:
    gradient = start_gradient.copy()
    for index in range(len(weights)):
        step = weights[index] - start[index]
        if step != 0:
            for column in range(len(weights)):
                gradient[column] += step * hessian[index, column]
    return gradient


@jit_inline
def _compute_change(weights: ndarray, gradient: ndarray, start: ndarray, start_gradient: ndarray) -> float:
    """Return the quadratic's value at `weights` minus its value at `start`."""
    total = 0.0
    for index in range(len(weights)):
        total += (start_gradient[index] + gradient[index]) * (weights[index] - start[index])
    return total / 2


@jit
def _solve_support(hessian: ndarray, penalty: Penalty, weights: ndarray, gradient: ndarray) -> None:
    """Take the active-set step, which updates the nonzero `weights`."""
    support = _find_support(weights)
    size = len(support)
    block, diagonal, values, residual = np.empty((size, size)), np.empty(size), np.empty(size), np.empty(size)
    for row in range(size):
        for column in range(row, size):
            block[row, np.uint64(column)] = hessian[support[row], support[np.uint64(column)]]
        diagonal[row], values[row] = block[row, row] + penalty.l2, weights[support[row]]
    for jitter in _JITTERS:
        upper, scale = equilibrate_matrix(block, diagonal, 1 + jitter)
        if factorize_upper(upper):
            for row in range(size):
                penalty_gradient = penalty.l2 * values[row] + (penalty.l1 if values[row] > 0 else -penalty.l1)
                residual[row] = (gradient[support[row]] + penalty_gradient) * scale[row]
            _descend_in_orthant(upper, scale, residual, values)
            for row in range(size):
                weights[support[row]] = values[row]
            return


@jit_without_refcounts
def _run_epochs(
    hessian: ndarray, penalty: Penalty, weights: ndarray, gradient: ndarray, epoch_count: int, max_violation: float
) -> bool:
    """Update `weights` and `gradient`. Return whether an epoch found no violation above `max_violation`."""
    for _ in range(epoch_count):
        violation = 0.0
        for index in range(len(weights)):
            curvature = hessian[index, index]
            weight = minimize_coordinate(penalty, weights[index], gradient[index], curvature)
            step = weight - weights[index]
            if step != 0:
                weights[index], violation = weight, max(violation, abs(step) * (curvature + penalty.l2))
                for column in range(len(weights)):
                    gradient[column] += step * hessian[index, column]
        if violation <= max_violation:
            return True
    return False


@jit
def _descend_in_orthant(upper: ndarray, scale: ndarray, residual: ndarray, weights: ndarray) -> None:
    """Take Newton steps, each up to the first weight that reaches 0, which is removed, until one step is complete.

    `upper` is the Cholesky factor of the Hessian and `residual` is the objective's gradient, both scaled by `scale`.
    """
    direction = np.empty(len(weights))
    for _ in range(len(weights)):
        _solve_factorized(upper, residual, direction)
        step_size, blocking_index = 1.0, -1
        for index in range(len(weights)):
            direction[index] *= scale[index]
            if weights[index] * (weights[index] - step_size * direction[index]) < 0:
                step_size, blocking_index = weights[index] / direction[index], index
        for index in range(len(weights)):
            weight = weights[index] - step_size * direction[index]
            weights[index] = weight if weight * weights[index] > 0 else 0.0
            residual[index] *= 1 - step_size
        if blocking_index < 0:
            return
        weights[blocking_index] = residual[blocking_index] = 0.0
        _remove_variable(upper, blocking_index)


@jit_without_refcounts
def _solve_factorized(upper: ndarray, rhs: ndarray, out: ndarray) -> None:
    """Solve `upper.T @ upper @ out = rhs`."""
    for row in range(len(rhs)):
        out[row] = rhs[row]
    for row in range(len(rhs)):
        out[row] /= upper[row, row]
        factors, tail, value = upper[row][row + 1 :], out[row + 1 :], out[row]
        for column in range(len(tail)):
            tail[column] -= value * factors[column]
    for row in range(len(rhs) - 1, -1, -1):
        factors, tail, total = upper[row][row + 1 :], out[row + 1 :], 0.0
        for column in range(len(tail)):
            total += factors[column] * tail[column]
        out[row] = (out[row] - total) / upper[row, row]


@jit_without_refcounts
def _remove_variable(upper: ndarray, index: int) -> None:
    """Decouple variable `index` in a Cholesky factor, by rotating its row into the later rows."""
    for row in range(index + 1, len(upper)):
        retained, removed = upper[row][row:], upper[index][row:]
        norm = np.sqrt(retained[0] ** 2 + removed[0] ** 2)
        cosine, sine = retained[0] / norm, removed[0] / norm
        for column in range(len(retained)):
            left, right = retained[column], removed[column]
            retained[column], removed[column] = cosine * left + sine * right, cosine * right - sine * left
    for other in range(len(upper)):
        upper[index, other], upper[other, index] = 0.0, 0.0
    upper[index, index] = 1.0
