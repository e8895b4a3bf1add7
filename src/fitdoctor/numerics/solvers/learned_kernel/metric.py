"""Metric learning by the average gradient outer product (AGOP).

Each iteration fits exact kernel ridge regression, and replaces the metric by the mean of g g' over the gradients g of
that fit at its training rows. This is the recursive feature machine of Radhakrishnan et al. (Science, 2024). A diagonal
and a full metric are each iterated until the validation error increases or converges. The best iterates are averaged.
"""

from collections.abc import Callable, Sequence
from functools import cache
from math import ceil, isclose
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.kernels.landmarks import project_rows
from fitdoctor.numerics.runtime.threads import check_cancelled
from fitdoctor.numerics.solvers.learned_kernel.backend import ArrayBackend
from fitdoctor.numerics.solvers.learned_kernel.sample import FOLD_COUNT, TrainingRows

# Relative to the mean weight of a row.
PENALTIES = (0.003, 0.03, 0.3, 2.0)
_MIN_VALIDATION_ROWS, _MAX_VALIDATION_ROWS = 250, 1000
_MAX_FULL_METRIC_COLUMNS = 300
_BANDWIDTH_SAMPLE_SIZE = 80
_AVERAGED_METRIC_COUNT = 3
# Validation errors within this ratio are not distinguishable.
_ERROR_TOLERANCE = 1.03
_MAX_SHRINKAGE = 0.2
# Below this, the rounding error of a float32 kernel matrix dominates the penalty.
_MIN_DIAGONAL = 5e-4


class Fold(NamedTuple):
    train: TrainingRows
    validation: TrainingRows

    def take_window(self, index: int, size: int) -> "Fold":
        """Keep the `index`th run of `size` training rows, wrapping around at the end."""
        row_count = len(self.train.Y)
        return self._replace(train=self.train.take((index * size + np.arange(min(size, row_count))) % row_count))


class ExactFit:
    """Exact kernel ridge regression on one fold for one metric, in float32."""

    def __init__(self, fold: Fold, projection: ndarray, backend: ArrayBackend) -> None:
        check_cancelled()
        self.fold, self._backend = fold, backend
        self.projection = normalize_projection(fold.train.X, projection)
        self._points, validation_points = (
            backend.to_device(project_rows(rows.X, self.projection), np.float32) for rows in fold
        )
        self._kernel, self._derivatives = backend.compute_kernel_with_derivatives(self._points)
        self._validation_kernel = backend.compute_kernel(validation_points, self._points)
        self._solutions: dict[float, ndarray] = {}

    def predict(self, penalty: float) -> ndarray:
        """Return the predictions for the validation rows."""
        return self._backend.to_host(self._validation_kernel @ self._solve(penalty))

    def compute_gradient_moments(self, penalty: float, is_full: bool) -> ndarray:
        """Return the AGOP, or only its diagonal, normalized to a trace of 1."""
        backend, points = self._backend, self._points
        root_weights = backend.to_device(np.sqrt(self.fold.train.weights)[:, None], np.float32)
        projection, moments = backend.to_device(self.projection.T, np.float32), 0
        for coefficients in self._solve(penalty).T:
            # The gradient at a row is a weighted sum of its differences from the other rows.
            totals = self._derivatives @ coefficients
            gradients = self._derivatives @ (points * coefficients[:, None]) - totals[:, None] * points
            gradients = project_rows(gradients * root_weights, projection)
            moments = moments + (gradients.T @ gradients if is_full else (gradients**2).sum(0))
        result = backend.to_host(moments)
        return result / (get_diagonal(result).sum() or 1)

    def _solve(self, penalty: float) -> ndarray:
        min_diagonal = _MIN_DIAGONAL
        while penalty not in self._solutions:
            diagonal = np.clip(penalty / self.fold.train.weights, min_diagonal, 1e20)
            arguments = (self._backend.to_device(array, np.float32) for array in (diagonal, self.fold.train.Y))
            try:
                self._solutions[penalty] = self._backend.solve(self._kernel, *arguments)
            except np.linalg.LinAlgError:
                # Rounding errors add up over equal points. A diagonal above the row count dominates any finite kernel.
                if min_diagonal > len(diagonal):
                    raise
                min_diagonal *= 10
        return self._solutions[penalty]


class MetricFit(NamedTuple):
    """The fits of all folds at one iteration, and their best penalty."""

    fits: Sequence[ExactFit]
    penalty_index: int
    error: float

    def average_projections(self) -> ndarray:
        """Return the projection for the mean of the folds' metrics."""
        return _average_projections([fit.projection for fit in self.fits])

    def compute_squared_gradients(self) -> ndarray:
        """Return each column's share of the mean squared gradient."""
        return np.mean([fit.compute_gradient_moments(PENALTIES[self.penalty_index], False) for fit in self.fits], 0)


def make_folds(rows: TrainingRows) -> list[Fold]:
    """Return as many of the five folds as give enough validation rows. A single row validates on itself."""
    indices = np.arange(len(rows.Y))
    if len(indices) == 1:
        return [Fold(rows, rows)]
    fold_count = min(FOLD_COUNT, len(indices), ceil(FOLD_COUNT * _MIN_VALIDATION_ROWS / len(indices)))
    masks = [indices % FOLD_COUNT == fold for fold in range(fold_count)]
    return [Fold(rows.take(indices[~mask]), rows.take(indices[mask][:_MAX_VALIDATION_ROWS])) for mask in masks]


def learn_metric(
    folds: Sequence[Fold], is_variable: ndarray, train_size: int, max_iter: int, backend: ArrayBackend
) -> tuple[MetricFit, int]:
    """Return the fits for the selected metric, and the number of metrics that were evaluated.

    The rows are scaled, the targets are centered, and the mean weight is 1.
    """
    # The validation error and the projection of each fold, for each metric.
    history: list[tuple[float, list[ndarray]]] = []

    def fit_folds(
        projections: Sequence[ndarray], iteration: int, penalty_index: int, steps: Sequence[int]
    ) -> MetricFit:
        # With new rows in each iteration, the metric does not reinforce the noise of one subsample.
        windows = [fold.take_window(iteration, train_size) for fold in folds]
        fits = [ExactFit(fold, projection, backend) for fold, projection in zip(windows, projections, strict=True)]

        def compute_error(penalty: float) -> float:
            return sum(compute_squared_error(fit.fold.validation, fit.predict(penalty)) for fit in fits)

        result = MetricFit(fits, *search_penalties(compute_error, PENALTIES, penalty_index, steps))
        history.append((result.error, [fit.projection for fit in fits]))
        return result

    best = initial = fit_folds([is_variable.astype(float)] * len(folds), 0, 2, (-1, 1))
    null_error = sum(compute_squared_error(fold.validation, np.zeros(1)) for fold in folds) or 1.0
    for is_full in (False, True) if 1 < len(is_variable) <= _MAX_FULL_METRIC_COLUMNS else (False,):
        previous = initial
        for iteration in range(1, max_iter + 1):
            penalty, shrinkage = PENALTIES[previous.penalty_index], min(_MAX_SHRINKAGE, 2 * previous.error / null_error)
            metrics = [fit.compute_gradient_moments(penalty, is_full) for fit in previous.fits]
            if is_full:
                # Gradients of a noisy fit have spurious correlations.
                metrics = [(1 - shrinkage) * metric + shrinkage * np.diag(metric.diagonal()) for metric in metrics]
            # A better metric rarely needs a stronger penalty.
            current = fit_folds(list(map(_factorize_metric, metrics)), iteration, previous.penalty_index, (-1,))
            best = current if current.error < best.error else best
            has_converged = isclose(current.error, previous.error, rel_tol=1e-3, abs_tol=1e-6 * null_error)
            if has_converged or current.error > _ERROR_TOLERANCE * previous.error:
                break
            previous = current
    if len(history) > 1:
        _, selected = zip(*sorted(history, key=lambda entry: entry[0])[:_AVERAGED_METRIC_COUNT], strict=True)
        averaged = fit_folds(list(map(_average_projections, zip(*selected, strict=True))), 0, best.penalty_index, ())
        best = averaged if averaged.error < _ERROR_TOLERANCE * best.error else best
    return best, len(history)


def search_penalties(
    compute_error: Callable[[float], float], penalties: Sequence[float], index: int, steps: Sequence[int] = (-1, 1)
) -> tuple[int, float]:
    """Return the index and error of the local minimum that `steps` along `penalties` reach from `index`."""
    get_error = cache(lambda index: compute_error(penalties[index]))
    for step in steps:
        while 0 <= index + step < len(penalties) and get_error(index + step) < get_error(index):
            index += step
    return index, get_error(index)


def compute_squared_error(rows: TrainingRows, predictions: ndarray) -> float:
    return float(rows.weights @ np.sum((predictions - rows.Y) ** 2, axis=1))


def normalize_projection(X: ndarray, projection: ndarray) -> ndarray:
    """Scale `projection` so that the median distance between distinct rows is half of the bandwidth."""
    points = project_rows(X[:_BANDWIDTH_SAMPLE_SIZE], projection)
    squared_norms = np.sum(points**2, axis=1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * points @ points.T
    positive = squared_distances[squared_distances > 1e-12 * squared_norms.max()]
    if not positive.size:
        return projection
    # If most rows nearly coincide, the median would put the others too far out for float32.
    return projection / (2 * np.sqrt(max(np.sort(positive)[len(positive) // 2], positive.mean() / 100)))


def compute_metric(projection: ndarray) -> ndarray:
    """Return P P', or its diagonal for a diagonal projection P."""
    return projection**2 if projection.ndim == 1 else projection @ projection.T


def get_diagonal(metric: ndarray) -> ndarray:
    return metric if metric.ndim == 1 else metric.diagonal()


def _average_projections(projections: Sequence[ndarray]) -> ndarray:
    """Return the projection of the mean metric, which is diagonal only if all the metrics are."""
    metrics = list(map(compute_metric, projections))
    if any(metric.ndim == 2 for metric in metrics):
        metrics = [np.diag(metric) if metric.ndim == 1 else metric for metric in metrics]
    return _factorize_metric(np.mean(metrics, axis=0))


def _factorize_metric(metric: ndarray) -> ndarray:
    """Invert `compute_metric`, omitting the directions whose eigenvalues are rounding errors."""
    if metric.ndim == 1:
        return np.sqrt(metric)
    eigenvalues, eigenvectors = np.linalg.eigh(metric)
    rank = max(1, np.count_nonzero(eigenvalues > 1e-7 * eigenvalues[-1]))
    return (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)))[:, ::-1][:, :rank]
