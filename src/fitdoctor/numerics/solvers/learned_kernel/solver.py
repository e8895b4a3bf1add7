"""Kernel ridge regression on private landmarks, in the learned metric.

With F = K(X, landmarks), it minimizes sum(weights * |Y - mean - F c|^2) + alpha * c' K(landmarks, landmarks) c. The
kernel is learned from a sample. One pass then sums the Gram statistics of all rows, and each alpha takes one Cholesky
factorization.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.errors import NotFiniteError
from fitdoctor.numerics.kernels.landmarks import make_private_landmarks, project_rows
from fitdoctor.numerics.runtime.threads import parallel_sum
from fitdoctor.numerics.solvers.learned_kernel.backend import ArrayBackend
from fitdoctor.numerics.solvers.learned_kernel.metric import (
    PENALTIES,
    MetricFit,
    compute_squared_error,
    learn_metric,
    make_folds,
    normalize_projection,
    search_penalties,
)
from fitdoctor.numerics.solvers.learned_kernel.model import LearnedKernel, compute_scaling, scale_rows
from fitdoctor.numerics.solvers.learned_kernel.sample import FOLD_COUNT, TrainingRows

# Relative to the mean weight of a row.
_FINAL_PENALTIES = tuple(3 * 10.0 ** (exponent / 2) for exponent in range(-10, 3))
# Private landmarks lie off the rows, so a small table needs several per row to approach the exact fit.
_MAX_LANDMARKS_PER_ROW = 4


class KernelFit(NamedTuple):
    """What is learned from the sample."""

    kernel: LearnedKernel
    feature_importances: ndarray
    target_mean: ndarray
    # The factors that were divided out of the targets and the weights of `metric_fit`.
    target_scale: float
    weight_scale: float
    metric_fit: MetricFit
    iteration_count: int

    @property
    def alpha(self) -> float:
        """The best penalty of the exact fits."""
        return self.weight_scale * PENALTIES[self.metric_fit.penalty_index]


def learn_kernel(
    sample: TrainingRows, max_landmarks: int, max_metric_rows: int, max_iter: int, seed: int, backend: ArrayBackend
) -> KernelFit:
    """Learn the scaling, the metric and the landmarks from dense rows in random order."""
    with np.errstate(over="ignore", invalid="ignore"):
        center, scale = compute_scaling(sample.X)
        target_mean = np.average(sample.Y, axis=0, weights=sample.weights)
    if not np.isfinite([*center, *scale, *target_mean]).all():
        raise NotFiniteError
    is_variable, scale = scale > 0, np.where(scale > 0, scale, 1)
    X = scale_rows(sample.X, center, scale) * is_variable
    target_scale, weight_scale = float(np.abs(sample.Y - target_mean).max()) or 1.0, float(sample.weights.mean())
    normalized = TrainingRows(X, (sample.Y - target_mean) / target_scale, sample.weights / weight_scale)
    metric_fit, iteration_count = learn_metric(make_folds(normalized), is_variable, max_metric_rows, max_iter, backend)
    projection = normalize_projection(X, metric_fit.average_projections())
    landmark_count = min(max_landmarks, _MAX_LANDMARKS_PER_ROW * len(X))
    landmarks = make_private_landmarks(X, landmark_count, np.random.default_rng(seed), sample.weights, projection)
    importances = metric_fit.compute_squared_gradients() * X.var(axis=0)
    kernel = LearnedKernel(center, scale, projection, project_rows(landmarks, projection))
    importances /= importances.sum() or 1
    return KernelFit(kernel, importances, target_mean, target_scale, weight_scale, metric_fit, iteration_count)


def compute_gram(
    kernel: LearnedKernel, target_mean: ndarray, backend: ArrayBackend, rows: TrainingRows
) -> tuple[ndarray, ndarray]:
    """Return F' W F and F' W (Y - target_mean). They are additive over partitions."""

    def sum_range(start: int, stop: int) -> ndarray:
        X, Y, weights = rows.take(slice(start, stop))
        gram: Any = 0
        moments: Any = 0
        for block, features in kernel.iter_blocks(X, backend):
            root_weights = np.sqrt(weights[block])[:, None]
            features *= backend.to_device(root_weights, np.float64)
            gram += features.T @ features
            moments += features.T @ backend.to_device(root_weights * (Y[block] - target_mean), np.float64)
        return np.hstack([backend.to_host(gram), backend.to_host(moments)])

    order = len(kernel.landmarks)
    sums = parallel_sum(sum_range, len(rows.Y), backend.estimate_row_cost(order, order), order**2)
    return sums[:, :order].copy(), sums[:, order:].copy()


class LandmarkRidge:
    """The solutions for any alpha, and their predictions for validation rows.

    Where the metric was validated on one fold, that fold is subtracted from the Gram statistics. Where it took several
    folds, every row has influenced the averaged metric, so only the exact fits give predictions without leakage.
    """

    def __init__(
        self, fit: KernelFit, sample: TrainingRows, statistics: tuple[ndarray, ndarray], backend: ArrayBackend
    ) -> None:
        self._fit, self._backend = fit, backend
        self._statistics = [backend.to_device(array, np.float64) for array in statistics]
        landmarks = backend.to_device(fit.kernel.landmarks, np.float64)
        self._landmark_kernel = backend.compute_kernel(landmarks, landmarks)
        # This exceeds the rounding error of the Gram matrix, which may be singular.
        self._jitter = 1e-14 * statistics[0].trace()
        folds = range(len(fit.metric_fit.fits))
        predict: Callable[[float], ndarray]
        if len(folds) > 1:
            indices = np.concatenate([np.arange(fold, len(sample.Y), FOLD_COUNT) for fold in folds])
            self.validation_rows, predict = sample.take(indices), self._predict_from_exact_fits
        else:
            self.validation_rows = sample.take(slice(0, None, FOLD_COUNT))
            predict = self._make_holdout_predictor()
        # Returns the predictions for `validation_rows`, minus the target's mean.
        self.predict_validation_rows = cache(predict)

    def select_alpha(self) -> float:
        """Return the alpha with the lowest validation error."""
        fit = self._fit
        rows = self.validation_rows._replace(Y=(self.validation_rows.Y - fit.target_mean) / fit.target_scale)

        def compute_error(alpha: float) -> float:
            return compute_squared_error(rows, self.predict_validation_rows(alpha) / fit.target_scale)

        alphas = [fit.weight_scale * penalty for penalty in _FINAL_PENALTIES]
        start = int(np.argmin(np.abs(np.log(np.divide(alphas, fit.alpha)))))
        return alphas[search_penalties(compute_error, alphas, start)[0]]

    def solve(self, alpha: float) -> ndarray:
        """Return the coefficients for all rows, of shape (landmarks, targets)."""
        return self._backend.to_host(self._solve(alpha, *self._statistics))

    def _solve(self, alpha: float, gram: Any, moments: Any) -> Any:
        return self._backend.solve(gram + alpha * self._landmark_kernel, self._jitter + 1e-9 * alpha, moments)

    def _predict_from_exact_fits(self, alpha: float) -> ndarray:
        fit = self._fit
        return fit.target_scale * np.vstack([exact.predict(alpha / fit.weight_scale) for exact in fit.metric_fit.fits])

    def _make_holdout_predictor(self) -> Callable[[float], ndarray]:
        backend, kernel, rows = self._backend, self._fit.kernel, self.validation_rows
        held_out = compute_gram(kernel, self._fit.target_mean, backend, rows)
        gram, moments = (
            total - backend.to_device(part, np.float64) for total, part in zip(self._statistics, held_out, strict=True)
        )
        blocks = [features for _, features in kernel.iter_blocks(rows.X, backend)]

        def predict(alpha: float) -> ndarray:
            coefficients = self._solve(alpha, gram, moments)
            return np.vstack([backend.to_host(features @ coefficients) for features in blocks])

        return predict
