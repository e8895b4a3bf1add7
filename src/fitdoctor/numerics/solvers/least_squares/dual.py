"""Least squares in the dual, for dense data with more columns than rows."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
from numpy import ndarray

from fitdoctor.errors import NotFiniteError
from fitdoctor.numerics.design_matrix import DenseDesignMatrix
from fitdoctor.numerics.losses import Loss
from fitdoctor.numerics.runtime.threads import single_threaded_blas
from fitdoctor.numerics.solvers.cholesky import Cholesky
from fitdoctor.numerics.solvers.least_squares.qr import compute_svd
from fitdoctor.numerics.solvers.solution import Solution

_MIN_MULTITHREADED_ORDER = 1000


def solve_dual_cholesky(design: DenseDesignMatrix, loss: Loss, penalties: Sequence[float]) -> list[Solution]:
    """Solve `(Z Z' + penalty * I) a = y` for each penalty, and set `w = Z' a`.

    Z is X centered on its weighted mean, with each row multiplied by the square root of its weight. This is kernel
    ridge regression with a linear kernel, as in scikit-learn's `Ridge(solver="cholesky")` for wide data. The method
    is direct: a Cholesky factorization and one step of iterative refinement, or the singular value decomposition of
    Z if the system is ill-conditioned.
    """
    with single_threaded_blas() if design.row_count < _MIN_MULTITHREADED_ORDER else nullcontext():
        problem = _DualProblem(design, loss)
        return [problem.solve(penalty) for penalty in penalties]


class _DualProblem:
    def __init__(self, design: DenseDesignMatrix, loss: Loss) -> None:
        self.design, self.loss = design, loss
        self.mean_weights = design.fit_intercept * loss.weights / loss.weights.sum()
        self.sqrt_weights = np.sqrt(loss.weights)
        gram = design.compute_row_gram()
        if not np.isfinite(gram.diagonal()).all():
            raise NotFiniteError
        self.gram, self.rhs = self._center(self._center(gram).T), self._center(loss.targets)
        self.mean_eigenvalue = self.gram.diagonal().mean()
        self.gram += self._make_null_space_term()
        self.svd: tuple[ndarray, ndarray, ndarray] | None = None

    def solve(self, penalty: float) -> Solution:
        cholesky = Cholesky(self.gram, penalty)
        if cholesky.estimate_min_eigenvalue() > 1e-9:
            dual = cholesky.solve(self.rhs)
            predictions = self._center(self.design.compute_scores(self.loss, self._to_primal(dual)))
            coefficients = self._to_primal(dual + cholesky.solve(self.rhs - predictions - penalty * dual))
        else:
            coefficients = np.pad(self._solve_svd(penalty), [(0, 0), (0, 1)])
        residuals = self.loss.targets - self.design.compute_scores(self.loss, coefficients)
        objective = np.sum(self._center(residuals) ** 2) + penalty * np.sum(coefficients**2)
        coefficients[:, -1] = residuals @ self.mean_weights
        return Solution(coefficients, objective, 1, compute_gram=lambda: self.gram - self._make_null_space_term())

    def _make_null_space_term(self) -> ndarray:
        """Centering puts sqrt_weights in the null space. The rhs is orthogonal to it, so any eigenvalue serves."""
        return np.outer(self.sqrt_weights, self.mean_weights / self.sqrt_weights) * self.mean_eigenvalue

    def _center(self, vectors: ndarray) -> ndarray:
        """Subtract the weighted mean from each row of `vectors`, and multiply it by `sqrt_weights`."""
        return (vectors - (vectors @ self.mean_weights)[:, None]) * self.sqrt_weights

    def _to_primal(self, dual: ndarray) -> ndarray:
        """Return `dual @ Z`, followed by an intercept of 0."""
        weighted = dual * self.sqrt_weights
        coefficients = self.design.multiply_transposed(weighted - np.outer(weighted.sum(axis=1), self.mean_weights))
        coefficients[:, -1] = 0
        return coefficients

    def _solve_svd(self, penalty: float) -> ndarray:
        self.svd = self.svd or compute_svd(self._center(self.design.get_dense_rows(0, self.design.row_count).T))
        left_vectors, singular_values, right_vectors = self.svd
        rank = np.count_nonzero(singular_values > singular_values[0] * np.finfo(float).eps * len(singular_values))
        shrinkage = singular_values[:rank] / (singular_values[:rank] ** 2 + penalty)
        return (self.rhs @ right_vectors[:rank].T * shrinkage) @ left_vectors[:, :rank].T
