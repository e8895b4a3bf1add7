"""Kernel models that learn which directions of the input matter."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy import ndarray
from scipy import optimize, special
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted

from fitdoctor.estimators.base import LinearClassifier, LinearModel, LinearRegressor, ProbabilisticClassifier, to_dense
from fitdoctor.estimators.validation import (
    check_choice,
    check_class_count,
    check_finite,
    check_number,
    drop_zero_weight_rows,
    encode_labels,
    encode_target,
    rollback_on_error,
    validate_features,
    validate_numeric_target,
)
from fitdoctor.numerics.distributed.dask_collections import is_dask, make_partitions
from fitdoctor.numerics.distributed.partitions import Merge, StreamedPartitions, add_summaries
from fitdoctor.numerics.gpu.devices import get_array_backend, require_device
from fitdoctor.numerics.kernels.landmarks import CLUSTER_SIZE, compute_whitening
from fitdoctor.numerics.runtime.memory import require_memory
from fitdoctor.numerics.runtime.threads import single_threaded_blas
from fitdoctor.numerics.solvers.learned_kernel.backend import CPU_BACKEND
from fitdoctor.numerics.solvers.learned_kernel.metric import compute_metric
from fitdoctor.numerics.solvers.learned_kernel.model import LearnedKernel
from fitdoctor.numerics.solvers.learned_kernel.sample import TrainingRows, draw_sample, merge_samples
from fitdoctor.numerics.solvers.learned_kernel.solver import KernelFit, LandmarkRidge, compute_gram, learn_kernel

_MIN_SAMPLE_SIZE, _MIN_METRIC_ROWS = 10_000, 1000
# Each class is a dense target column.
_MAX_CLASS_COUNT = 1000


@dataclass(frozen=True)
class _Partition:
    """Validated rows with positive weights. For classification, y holds indices in the partition's own `classes`."""

    X: Any
    y: ndarray
    weights: ndarray
    classes: ndarray | None
    # The copy of the estimator that validated the partition, and so has its feature names.
    estimator: Any


class _TrainingSet:
    """Rows in memory or in Dask partitions, whose classes are encoded as indicator columns."""

    def __init__(self, estimator: Any, X: Any, y: Any, sample_weight: Any, is_classification: bool) -> None:
        validate = partial(_validate_partition, estimator, is_classification)
        if is_dask(X):
            self._partitions: Any = make_partitions(partial(_validate_dask_block, validate), X, y, sample_weight)
        else:
            partition = validate(X, y, sample_weight)
            self._partitions = StreamedPartitions(lambda: [lambda: partition])
        if not (descriptions := self._partitions.reduce(_describe_partition)):
            raise ValueError("Found 0 sample(s) with a weight above zero, while a minimum of 1 is required.")
        estimators, target_dimensions, classes, class_totals = zip(*descriptions, strict=True)
        self.validator, self.target_ndim = estimators[0], target_dimensions[0]
        self.classes: Any = None
        self._class_weight: Any = None
        if is_classification:
            labels = np.concatenate(classes)
            target = encode_target(estimator, labels, np.concatenate(class_totals), len(labels))
            check_class_count(estimator, len(target.classes), _MAX_CLASS_COUNT)
            self.classes, self._class_weight = target.classes, target.class_weight

    def reduce(self, function: Callable[[TrainingRows], Any], merge: Merge = add_summaries) -> Any:
        return self._partitions.reduce(partial(_apply_to_rows, function, self.classes, self._class_weight), merge)


def _validate_dask_block(
    validate: Callable[..., _Partition], _: int, X: Any, y: Any, sample_weight: Any
) -> _Partition | None:
    is_empty = not X.shape[0] or not (sample_weight is None or np.any(sample_weight))
    return None if is_empty else validate(X, y, sample_weight)


def _validate_partition(estimator: Any, is_classification: bool, X: Any, y: Any, sample_weight: Any) -> _Partition:
    estimator = copy(estimator)
    X = validate_features(estimator, X, reset=True)
    check_finite(estimator, X)
    if is_classification:
        classes, y = encode_labels(estimator, y, X.shape[0])
    else:
        classes, y = None, validate_numeric_target(estimator, y, X.shape[0])
    return _Partition(*drop_zero_weight_rows(estimator, X, y, sample_weight), classes, estimator)


def _describe_partition(partition: _Partition | None) -> list[Any] | None:
    if partition is None:
        return None
    classes = partition.classes
    class_totals = None if classes is None else np.bincount(partition.y, partition.weights, len(classes))
    return [(partition.estimator, partition.y.ndim, classes, class_totals)]


def _apply_to_rows(
    function: Callable[[TrainingRows], Any], classes: Any, class_weight: Any, partition: _Partition | None
) -> Any:
    if partition is None:
        return None
    X, y, weights = partition.X, partition.y, partition.weights
    if partition.classes is None:
        return function(TrainingRows(X, y.reshape(len(y), -1), weights))
    # A class whose weight is 0 is absent from `classes`. Two classes need only one indicator.
    indicators = partition.classes[:, None] == classes
    rows = TrainingRows(X, indicators[y, int(len(classes) == 2) :], weights * (indicators @ class_weight)[y])
    if not rows.weights.all():
        rows = rows.take(np.flatnonzero(rows.weights))
    return function(rows) if len(rows.Y) else None


@dataclass(kw_only=True, repr=False, eq=False)
class _LearnedKernelMixin:
    """The parameters and attributes of the kernel, which `LearnedKernelRegressor` documents."""

    n_landmarks: int = 1000
    max_metric_rows: int | None = None
    max_iter: int = 3
    random_state: Any = 0
    device: str = "cpu"

    @property
    def metric_(self) -> ndarray:
        """The matrix M of the squared distance (x - z)' M (x - z) between scaled rows."""
        metric = compute_metric(self.kernel_.projection)
        return np.diag(metric) if metric.ndim == 1 else metric

    def _check_kernel_parameters(self) -> None:
        check_number(self, "n_landmarks", 1, integer=True)
        if self.max_metric_rows is not None:
            check_number(self, "max_metric_rows", 2, integer=True)
        check_number(self, "max_iter", integer=True)
        require_device(self.device)

    def _learn_kernel(self, data: _TrainingSet) -> tuple[KernelFit, TrainingRows]:
        """Return the kernel, and the sample that it is learned from."""
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        size = max(_MIN_SAMPLE_SIZE, CLUSTER_SIZE * self.n_landmarks, 2 * (self.max_metric_rows or 0))
        sample = data.reduce(partial(draw_sample, size, seed), partial(merge_samples, size)).split_recurring_rows(size)
        metric_rows = self.max_metric_rows or max(_MIN_METRIC_ROWS, min(len(sample.Y), _MIN_SAMPLE_SIZE) // 5)
        order = min(len(sample.Y), max(self.n_landmarks, metric_rows))
        require_memory(48 * order**2, f"Kernel matrices of order {order:,}", "Decrease n_landmarks or max_metric_rows.")
        backend = get_array_backend(self.device)
        return learn_kernel(sample, self.n_landmarks, metric_rows, self.max_iter, seed, backend), sample

    def _set_kernel(self, fit: KernelFit, data: _TrainingSet) -> None:
        self.kernel_: LearnedKernel = fit.kernel
        self.feature_importances_, self.n_iter_ = fit.feature_importances, fit.iteration_count
        self.n_features_in_ = data.validator.n_features_in_
        vars(self).pop("feature_names_in_", None)
        if hasattr(data.validator, "feature_names_in_"):
            self.feature_names_in_ = data.validator.feature_names_in_

    def _multiply_kernel(self, X: Any, coefficients: ndarray) -> ndarray:
        X = validate_features(self, X, reset=False)
        # scikit-learn's check takes longer than predicting one row.
        if not np.isfinite(X if isinstance(X, ndarray) else X.data).all():
            check_finite(self, X)
        return self.kernel_.multiply(X, coefficients, get_array_backend(self.device))


@dataclass(repr=False, eq=False)
class _LearnedKernelModel(_LearnedKernelMixin, LinearModel):
    """A model that is linear in the learned kernel's values against the landmarks."""

    _path_parameters = ("alpha",)

    alpha: Any = "auto"

    def _check_parameters(self) -> None:
        self._check_kernel_parameters()
        if isinstance(self.alpha, str):
            check_choice(self, "alpha", ("auto",))
        else:
            check_number(self, "alpha", exclusive=True)

    # NumPy and SciPy each have a BLAS, whose idle threads would spin against each other's and the pool's.
    @single_threaded_blas()
    def _fit_path(self, estimators: Sequence[Self], X: Any, y: Any, sample_weight: Any) -> list[None]:
        data = _TrainingSet(self, X, y, sample_weight, isinstance(self, LinearClassifier))
        fit, sample = self._learn_kernel(data)
        backend = get_array_backend(self.device)
        statistics = data.reduce(partial(compute_gram, fit.kernel, fit.target_mean, backend))
        ridge = LandmarkRidge(fit, sample, statistics, backend)
        for estimator in estimators:
            estimator._set_kernel(fit, data)
            estimator.alpha_ = ridge.select_alpha() if estimator.alpha == "auto" else float(estimator.alpha)
            estimator._set_coefficients(ridge, fit.target_mean, data)
        return [None] * len(estimators)

    def _set_coefficients(self, ridge: LandmarkRidge, target_mean: ndarray, data: _TrainingSet) -> None:
        raise NotImplementedError

    def _compute_path_scores(self, estimators: Sequence[Self], X: Any) -> list[ndarray]:
        self._check_is_fitted()
        scores = self._multiply_kernel(X, np.vstack([to_dense(estimator.coef_) for estimator in estimators]).T)
        parts = np.hsplit(scores, len(estimators))
        return [part + estimator.intercept_ for part, estimator in zip(parts, estimators, strict=True)]


@dataclass(repr=False, eq=False)
class LearnedKernelRegressor(LinearRegressor, _LearnedKernelModel):
    """Kernel ridge regression that learns its own metric, and stores no training row.

    The columns are robustly scaled and smoothly clipped. The kernel is exp(-distance ** 1.5), and its metric is the
    average outer product of the model's own gradients [1]_.

    Parameters
    ----------
    alpha : float or "auto", default="auto"
        The penalty on the kernel norm. "auto" selects it on validation rows.
    n_landmarks : int, default=1000
        The maximum number of landmarks. The time per row is quadratic in it.
    max_metric_rows : int or None, default=None
        The maximum number of rows in each update of the metric. The time is cubic in it. None selects a fifth of the
        rows, from 1,000 to 2,000.
    max_iter : int, default=3
        The maximum number of updates of the diagonal metric, and of the full one. With 0, the metric is Euclidean.
    random_state : int, RandomState or None, default=0
        The seed for the sample, the validation rows and the landmarks.
    device : {"cpu", "cuda"}, default="cpu"
        With "cuda", `fit` requires an NVIDIA GPU and the extra `gpu`, and prediction uses the GPU if there is one.

    Attributes
    ----------
    feature_importances_ : ndarray of shape (n_features,)
        Each column's mean squared gradient times its variance, normalized to a sum of 1.
    metric_ : ndarray of shape (n_features, n_features)
        The matrix M of the squared distance (x - z)' M (x - z) between scaled rows.
    kernel_ : LearnedKernel
        The arrays `center`, `scale`, `projection` and `landmarks`.
    coef_ : ndarray of shape (n_landmarks,) or (n_targets, n_landmarks)
        The coefficients of the kernel values.
    intercept_ : float or ndarray of shape (n_targets,)
        The mean of the target.
    alpha_ : float
        The penalty that is used.
    n_iter_ : int
        The number of metrics that were evaluated.
    n_features_in_ : int
        The number of columns seen in `fit`.

    References
    ----------
    .. [1] Radhakrishnan, Beaglehole, Pandit and Belkin, "Mechanism for feature learning in neural networks and
       backpropagation-free machine learning models", Science 383(6690), 2024.

    Examples
    --------
    >>> import numpy as np
    >>> from fitdoctor import LearnedKernelRegressor
    >>> X = np.random.default_rng(0).normal(size=(300, 6))
    >>> model = LearnedKernelRegressor().fit(X, X[:, 0] * X[:, 1])
    >>> model.feature_importances_[2:].round(2)
    array([0., 0., 0., 0.])
    """

    def _set_coefficients(self, ridge: LandmarkRidge, target_mean: ndarray, data: _TrainingSet) -> None:
        self.coef_, self.intercept_ = ridge.solve(self.alpha_).T, target_mean
        if data.target_ndim == 1:
            self.coef_, self.intercept_ = self.coef_[0], float(target_mean[0])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@dataclass(kw_only=True, repr=False, eq=False)
class LearnedKernelClassifier(ProbabilisticClassifier, LinearClassifier, _LearnedKernelModel):
    """`LearnedKernelRegressor` on class indicators, with probabilities that are calibrated on validation rows.

    Parameters
    ----------
    alpha, n_landmarks, max_metric_rows, max_iter, random_state, device
        As in `LearnedKernelRegressor`.
    class_weight : dict, "balanced" or None, default=None
        A factor for the weight of each class.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    coef_ : ndarray of shape (n_classes, n_landmarks), or (1, n_landmarks) for two classes
        The coefficients of the kernel values in the logits.
    intercept_ : ndarray of shape (n_classes,), or (1,) for two classes
        The intercepts of the logits.
    feature_importances_, metric_, kernel_, alpha_, n_iter_, n_features_in_
        As in `LearnedKernelRegressor`.

    Examples
    --------
    >>> import numpy as np
    >>> from fitdoctor import LearnedKernelClassifier
    >>> X = np.random.default_rng(0).normal(size=(300, 4))
    >>> model = LearnedKernelClassifier().fit(X, X[:, 0] * X[:, 1] > 0)
    >>> model.predict([[1, 1, 0, 0], [1, -1, 0, 0]])
    array([ True, False])
    """

    class_weight: Any = None

    def _set_coefficients(self, ridge: LandmarkRidge, target_mean: ndarray, data: _TrainingSet) -> None:
        scores = ridge.predict_validation_rows(self.alpha_)
        slope, self.intercept_ = _calibrate_scores(scores, ridge.validation_rows, target_mean)
        self.classes_, self.coef_ = data.classes, slope * ridge.solve(self.alpha_).T


def _calibrate_scores(scores: ndarray, rows: TrainingRows, class_frequencies: ndarray) -> tuple[float, ndarray]:
    """Return the slope and the intercepts that turn `scores` into the logits with the lowest log loss.

    As in Platt scaling, the labels are smoothed by about one row, so that separable classes have a finite optimum.
    """
    indicators, weights = rows.Y.astype(float), rows.weights / rows.weights.mean()
    if is_binary := scores.shape[1] == 1:
        scores, indicators = np.hstack([0 * scores, scores]), np.hstack([1 - indicators, indicators])
        class_frequencies = np.append(1 - class_frequencies, class_frequencies)
    smoothing, scale = 1 / (len(scores) + 2), np.abs(scores).max() or 1.0
    priors = (1 - smoothing) * class_frequencies + smoothing / len(class_frequencies)
    targets = (1 - smoothing) * indicators + smoothing * priors

    def compute_loss(parameters: ndarray) -> tuple[float, ndarray]:
        # The penalty keeps the intercept of a class with few validation rows near its prior.
        slope, offsets = parameters[0], parameters[1:]
        log_probabilities = special.log_softmax(slope * scores / scale + offsets + np.log(priors), axis=1)
        residuals = weights[:, None] * (np.exp(log_probabilities) - targets)
        loss = offsets @ offsets / 2 - weights @ np.sum(targets * log_probabilities, axis=1)
        return loss, np.append(np.sum(residuals * scores) / scale, residuals.sum(axis=0) + offsets)

    bounds = [(0.01, None)] + [(None, None)] * len(priors)
    initial = np.append(1.0, np.zeros(len(priors)))
    solution = optimize.minimize(compute_loss, initial, jac=True, method="L-BFGS-B", bounds=bounds).x
    intercepts = solution[1:] + np.log(priors)
    return solution[0] / scale, np.diff(intercepts) if is_binary else intercepts


@dataclass(kw_only=True, repr=False, eq=False)
class LearnedKernelFeatures(
    _LearnedKernelMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, AutoRequestMixin, BaseEstimator
):
    """Whitened features whose inner products approximate the kernel of `LearnedKernelRegressor`.

    Fit it to a sample, and a linear model to its output on any number of rows.

    Parameters
    ----------
    n_landmarks, max_metric_rows, max_iter, random_state, device
        As in `LearnedKernelRegressor`.
    task : {"regression", "classification"}, default="regression"
        Whether y holds numbers or class labels.

    Attributes
    ----------
    whitening_ : ndarray of shape (n_landmarks, n_landmarks)
        The matrix that multiplies the kernel values.
    alpha_ : float
        A starting value for the `alpha` of a `Ridge` on these features.
    feature_importances_, metric_, kernel_, n_iter_, n_features_in_
        As in `LearnedKernelRegressor`.

    Examples
    --------
    >>> import numpy as np
    >>> from fitdoctor import LearnedKernelFeatures
    >>> X = np.random.default_rng(0).normal(size=(300, 4))
    >>> LearnedKernelFeatures(n_landmarks=50).fit_transform(X, X[:, 0] * X[:, 1]).shape
    (300, 50)
    """

    task: str = "regression"
    # Read by `encode_target`. Without an annotation, it is not a parameter.
    class_weight = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the metric and the landmarks. The arguments are as in `LearnedKernelRegressor.fit`."""
        self._check_kernel_parameters()
        check_choice(self, "task", ("regression", "classification"))
        with rollback_on_error(self):
            data = _TrainingSet(self, X, y, sample_weight, self.task == "classification")
            fit, _ = self._learn_kernel(data)
            self._set_kernel(fit, data)
            self.alpha_, landmarks = fit.alpha, fit.kernel.landmarks
            self.whitening_ = compute_whitening(CPU_BACKEND.compute_kernel(landmarks, landmarks))
        return self

    def transform(self, X: Any) -> ndarray:
        """Compute the features.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_landmarks)
        """
        check_is_fitted(self)
        return self._multiply_kernel(X, self.whitening_)

    @property
    def _n_features_out(self) -> int:
        return len(self.whitening_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.required = True
        return tags
