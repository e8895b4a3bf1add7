"""The kernel support vector regressor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn.utils import column_or_1d

from fitdoctor.estimators.kernel_model import KernelRegressor
from fitdoctor.estimators.svm.base import KernelSVM
from fitdoctor.estimators.validation import check_number
from fitdoctor.numerics.solvers.kernel_svm.regression import RegressionSolver


@dataclass(kw_only=True, repr=False, eq=False)
class SVR(KernelRegressor, KernelSVM):
    """Support vector regressor: minimizes `C * sum(max(0, |error| - epsilon)) + |w|^2 / 2` in a kernel's feature space.

    Parameters
    ----------
    C : float, default=1.0
        The inverse of the regularization strength.
    epsilon : float, default=0.1
        The largest error that has no loss, in the units of y.
    kernel, degree, gamma, sigma, coef0, k, decay, normalize
        The kernel and its parameters, as in `SVC`.
    tol : float, default=1e-3
        The solver stops when the largest KKT violation of a pair of rows is at most `tol`, in the units of y.
    device, cache_size, max_iter, shrinking, verbose
        As in `SVC`.

    Attributes
    ----------
    support_ : ndarray of shape (n_SV,)
        The row indices of the support vectors.
    support_vectors_ : ndarray or sparse matrix
        The support vectors. Empty for a precomputed kernel.
    n_support_ : ndarray of shape (1,)
        The number of support vectors.
    dual_coef_ : ndarray or sparse matrix of shape (1, n_SV)
        The signed dual coefficients.
    coef_ : ndarray of shape (1, n_features)
        The primal weights. Only for the linear kernel.
    intercept_ : ndarray of shape (1,)
        The intercept.
    n_iter_ : int
        The number of SMO steps.
    gamma_, fit_status_, shape_fit_, n_features_in_
        As in `SVC`.

    Examples
    --------
    >>> from fitdoctor import SVR
    >>> model = SVR(kernel="linear", C=100, epsilon=0.5).fit([[0], [1], [2]], [0, 2, 4])
    >>> model.predict([[0], [2]]).round(2).tolist()
    [0.5, 3.5]
    """

    _path_parameters = ("C", "epsilon", "gamma", "sigma")

    epsilon: float = 0.1

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number(self, "epsilon")

    def _fit_path(self, estimators: Sequence[Self], X: Any, y: Any, sample_weight: Any) -> list[None]:
        X, pairwise_cache = self._validate_training_input(estimators, X)
        rows, y, weights = self._validate_target(y, sample_weight, X.shape[0])
        dataset = self._make_dataset(X, pairwise_cache, rows)
        settings = [
            (kernel, (float(estimator.epsilon), C))
            for estimator, (kernel, C) in zip(
                estimators, self._make_settings(estimators, dataset.X, weights), strict=True
            )
        ]
        cache_bytes = self._get_cache_bytes(is_sweep=pairwise_cache is not None or len(estimators) > 1)
        solver = RegressionSolver(column_or_1d(y, warn=True), weights, self.tol, self.max_iter, cache_bytes)
        for estimator, solution in zip(estimators, solver.solve(dataset, settings), strict=True):
            coefficients, intercepts = solution.coefficients[None, :-1], solution.coefficients[-1:].copy()
            support = np.flatnonzero(coefficients)
            estimator._set_status(solution.status, intercepts)
            estimator.n_support_, estimator.n_iter_ = np.array([len(support)], np.int32), solution.iteration_count
            estimator._set_support(dataset, rows, support, coefficients, intercepts)
        return [None] * len(estimators)

    def _convert_scores(self, method: str, scores: ndarray) -> ndarray:
        return scores[:, 0]
