"""Kernel ridge regression."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn.metrics.pairwise import PAIRWISE_KERNEL_FUNCTIONS, pairwise_kernels

from fitdoctor.estimators.kernel_model import KernelRegressor, ScoreFunction
from fitdoctor.numerics.gpu.devices import get_kernel_ridge_solver
from fitdoctor.numerics.kernels.expansion import KernelExpansion
from fitdoctor.numerics.kernels.functions import KERNELS, CallableKernel, Kernel, LinearKernel, PrecomputedKernel


@dataclass(repr=False, eq=False)
class KernelRidge(KernelRegressor):
    """Kernel ridge regression: minimizes `sum(error^2) + alpha * |w|^2` in a kernel's feature space.

    There is no intercept. `fit` stores the kernel matrix, and raises MemoryError if that would not fit in memory.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,), default=1
        The regularization strength.
    kernel : str or callable, default="linear"
        A kernel name of `SVC` or of scikit-learn's `pairwise_kernels`. As in scikit-learn, and unlike in `SVC`, a
        callable takes two single rows and returns a number.
    gamma : {"scale", "auto"} or float, default=None
        As in `SVC`. None is 1 / n_features.
    coef0 : float, default=1
        The constant term of "poly" and "sigmoid".
    degree, sigma, k, decay, normalize, device
        As in `SVC`.
    kernel_params : dict, default=None
        Keyword arguments for a callable kernel.

    Attributes
    ----------
    dual_coef_ : ndarray of shape (n_samples,) or (n_samples, n_targets)
        The coefficient of each training row.
    X_fit_ : ndarray or sparse matrix
        The training data.
    gamma_, n_features_in_
        As in `SVC`.

    Examples
    --------
    >>> from fitdoctor import KernelRidge
    >>> model = KernelRidge(alpha=1e-6, kernel="poly", degree=2).fit([[0], [1], [2]], [0, 1, 4])
    >>> model.predict([[3]]).round(2).tolist()
    [9.0]
    """

    _path_parameters = ("alpha", "gamma", "sigma")
    _kernel_names = tuple(KERNELS | PAIRWISE_KERNEL_FUNCTIONS)

    alpha: Any = 1
    _: KW_ONLY
    kernel: Any = "linear"
    gamma: Any = None
    coef0: float = 1
    kernel_params: dict[str, Any] | None = None

    def _check_parameters(self) -> None:
        self._check_kernel_parameters()
        alphas = np.asarray(self.alpha)
        if alphas.dtype.kind not in "iuf" or alphas.ndim > 1 or not np.all(np.isfinite(alphas) & (alphas >= 0)):
            raise ValueError(
                "The 'alpha' parameter of KernelRidge must be a number of at least 0, or one such number per target. "
                f"Got {self.alpha!r}."
            )
        if isinstance(self.gamma, str) and not callable(self.kernel) and self.kernel not in KERNELS:
            raise ValueError(f"With kernel={self.kernel!r}, gamma must be a number or None. Got {self.gamma!r}.")

    def _compute_gamma(self, X: Any, sample_weight: ndarray | None) -> float:
        if callable(self.kernel) or self.kernel in KERNELS:
            return super()._compute_gamma(X, sample_weight)
        return 1 / X.shape[1] if self.gamma is None else float(self.gamma)

    def _make_kernel(self, gamma: float = 1.0, allow_centering: bool = False) -> Kernel:
        if callable(self.kernel):
            return CallableKernel(partial(pairwise_kernels, metric=self.kernel, **(self.kernel_params or {})))
        if self.kernel in KERNELS:
            return super()._make_kernel(gamma)
        parameters = {"gamma": gamma, "degree": self.degree, "coef0": self.coef0}
        return CallableKernel(partial(pairwise_kernels, metric=self.kernel, filter_params=True, **parameters))

    def _fit_path(self, estimators: Sequence[Self], X: Any, y: Any, sample_weight: Any) -> list[None]:
        X = self._validate_kernel_input(X, reset=True)
        self._copy_input_metadata(estimators)
        rows, y, weights = self._validate_target(y, sample_weight, X.shape[0])
        targets, training_rows = y.reshape(len(y), -1).T, self._make_kernel().take_training_rows(X, rows)
        gammas = self._compute_path_gammas(estimators, training_rows, weights)
        for gamma in set(gammas):
            group = [estimator for estimator, other in zip(estimators, gammas, strict=True) if other == gamma]
            alphas = np.concatenate([estimator._get_target_alphas(len(targets)) for estimator in group])
            coefficients = np.zeros((len(alphas), X.shape[0]))
            coefficients[:, rows] = get_kernel_ridge_solver(self.device)(
                self._make_kernel(gamma), training_rows, weights, np.tile(targets, (len(group), 1)), alphas
            )
            for estimator, block in zip(group, np.split(coefficients, len(group)), strict=True):
                estimator.dual_coef_ = block.T.reshape(-1, *y.shape[1:]).copy()
                estimator.X_fit_, estimator.gamma_ = X, gamma
        return [None] * len(estimators)

    def _get_target_alphas(self, target_count: int) -> ndarray:
        if np.size(self.alpha) not in (1, target_count):
            raise ValueError(f"alpha has {np.size(self.alpha)} values, but y has {target_count} target(s).")
        return np.full(target_count, self.alpha, float)

    def _make_score_function(self, estimators: Sequence[Self]) -> ScoreFunction:
        kernel = self._make_kernel(self.gamma_)
        coefficients = np.column_stack([estimator.dual_coef_ for estimator in estimators])
        if isinstance(kernel, LinearKernel | PrecomputedKernel):
            weights = coefficients if self._is_precomputed else self.X_fit_.T @ coefficients
            return lambda X: X @ weights
        expansion = KernelExpansion(kernel, self.X_fit_, coefficients.T, np.array([len(coefficients)]), tol=0)
        return lambda X: expansion(X)[0].T

    def _get_intercepts(self) -> ndarray:
        return np.zeros(self.dual_coef_[0].size)

    def _convert_scores(self, method: str, scores: ndarray) -> ndarray:
        return scores[:, 0] if self.dual_coef_.ndim == 1 else scores

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
