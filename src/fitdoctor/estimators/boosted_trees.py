"""Gradient-boosted trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, Self

import numpy as np
from numpy import ndarray
from scipy import sparse
from sklearn.base import RegressorMixin
from sklearn.utils import check_random_state, column_or_1d

from fitdoctor.estimators.base import PathEstimator, ProbabilisticClassifier
from fitdoctor.estimators.validation import (
    check_choice,
    check_number,
    encode_target,
    rollback_on_error,
    validate_features,
    validate_numeric_target,
    validate_sample_weight,
)
from fitdoctor.numerics.losses import ABSOLUTE, LOGISTIC, POISSON, SOFTMAX, SQUARED, Loss
from fitdoctor.numerics.solvers.boosting.binning import MAX_BINS, bin_features
from fitdoctor.numerics.solvers.boosting.solver import ValidationSet, fit_boosted_trees
from fitdoctor.numerics.solvers.boosting.tree import TreeParameters

REGRESSION_LOSSES = {"squared_error": SQUARED, "absolute_error": ABSOLUTE, "poisson": POISSON}
# With this many rows in a bin, no pair of thresholds singles out a row.
_MIN_BIN_ROWS = 5


@dataclass(kw_only=True, repr=False, eq=False)
class _BoostedTrees(PathEstimator):
    """The parameters and the fit, which `BoostedTreesRegressor` documents."""

    learning_rate: float = 0.1
    max_iter: int = 100
    max_leaf_nodes: int = 31
    max_depth: int | None = None
    min_samples_leaf: int = 20
    l2_regularization: float = 0.0
    max_features: float = 1.0
    max_bins: int = MAX_BINS
    n_thresholds: int = 8
    categorical_features: Sequence[int] | None = None
    n_iter_no_change: int = 10
    random_state: Any = 0

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Fit the trees. A fit that raises an exception leaves the estimator unchanged.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training data, in which NaN is a missing value.
        y : array-like of shape (n_samples,)
            Target values.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. `min_samples_leaf` and the bins count rows, whatever their weights.
        X_val, y_val, sample_weight_val : array-like, default=None
            Validation rows for early stopping.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        self._check_parameters()
        with rollback_on_error(self):
            X, validation = self._validate_rows(X, reset=True), None
            loss = self._make_loss(y, sample_weight, len(X), reset=True)
            if not loss.weights.all():
                X, loss = X[loss.weights > 0], loss.take(np.flatnonzero(loss.weights))
            if X_val is not None:
                X_val = self._validate_rows(X_val, reset=False)
                validation_loss = self._make_loss(y_val, sample_weight_val, len(X_val), reset=False)
                validation = ValidationSet(X_val, validation_loss, self.n_iter_no_change)
            generator = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
            min_bin_rows = min(int(self.min_samples_leaf), _MIN_BIN_ROWS)
            data = bin_features(X, int(self.max_bins), min_bin_rows, self._mask_categorical_features(X), generator)
            self.intercept_, self.forest_ = fit_boosted_trees(
                data, loss, self._make_tree_parameters(*X.shape), self.max_iter, validation, generator
            )
            self.n_iter_ = len(self.forest_.roots) // len(self.intercept_)
        return self

    def _check_parameters(self) -> None:
        check_number(self, "learning_rate", exclusive=True)
        check_number(self, "l2_regularization")
        check_number(self, "max_features", max_value=1, exclusive=True)
        check_number(self, "max_leaf_nodes", 2, integer=True)
        check_number(self, "max_bins", 2, max_value=MAX_BINS, integer=True)
        for name in ("max_iter", "min_samples_leaf", "n_thresholds", "n_iter_no_change"):
            check_number(self, name, 1, integer=True)
        if self.max_depth is not None:
            check_number(self, "max_depth", 1, integer=True)

    def _make_loss(self, y: Any, sample_weight: Any, row_count: int, reset: bool) -> Loss:
        """Validate the target of the training rows, or without `reset` that of the validation rows."""
        raise NotImplementedError

    def _make_tree_parameters(self, row_count: int, feature_count: int) -> TreeParameters:
        return TreeParameters(
            learning_rate=float(self.learning_rate),
            max_leaf_count=int(min(self.max_leaf_nodes, row_count)),
            max_depth=int(self.max_depth or row_count),
            min_leaf_rows=int(self.min_samples_leaf),
            l2_penalty=float(self.l2_regularization),
            sampled_feature_count=ceil(self.max_features * feature_count),
            sampled_threshold_count=int(self.n_thresholds),
        )

    def _mask_categorical_features(self, X: ndarray) -> ndarray:
        mask = np.zeros(X.shape[1], bool)
        if self.categorical_features is not None:
            mask[list(self.categorical_features)] = True
        codes = X[:, mask]
        if not np.all(np.isnan(codes) | ((codes >= 0) & (codes < MAX_BINS) & (codes == np.rint(codes)))):
            raise ValueError(f"The categorical_features of X must hold integers from 0 to {MAX_BINS - 1}, or NaN.")
        return mask

    def _validate_rows(self, X: Any, reset: bool) -> ndarray:
        if sparse.issparse(X):
            raise TypeError(f"{type(self).__name__} requires dense data, but X is sparse. Use X.toarray().")
        return np.require(validate_features(self, X, reset=reset), np.float64, ["C", "W"])

    def _fit_path(self, estimators: Sequence[Self], X: Any, y: Any, sample_weight: Any) -> list[None]:
        for estimator in estimators:
            estimator.fit(X, y, sample_weight)
        return [None] * len(estimators)

    def _compute_path_scores(self, estimators: Sequence[Self], X: Any) -> list[ndarray]:
        self._check_is_fitted()
        X = self._validate_rows(X, reset=False)
        return [each.forest_.add_predictions(X, np.tile(each.intercept_, (len(X), 1))) for each in estimators]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = False, True
        return tags


@dataclass(repr=False, eq=False)
class BoostedTreesRegressor(RegressorMixin, _BoostedTrees):
    """Histogram gradient boosting with randomized splits, for the many small fits of a diagnosis.

    The parameters that it shares with scikit-learn's `HistGradientBoostingRegressor` have the same meaning. A fit uses
    one core and releases the GIL, so fits run in parallel on threads.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "poisson"}, default="squared_error"
        The absolute error is smoothed near a residual of 0.
    learning_rate : float, default=0.1
        The factor on each leaf's value.
    max_iter : int, default=100
        The number of iterations, unless early stopping ends the fit before.
    max_leaf_nodes : int, default=31
        The maximum number of leaves of a tree.
    max_depth : int or None, default=None
        The maximum number of splits above a leaf.
    min_samples_leaf : int, default=20
        The minimum number of rows in a leaf.
    l2_regularization : float, default=0.0
        The penalty on the leaves' values.
    max_features : float, default=1.0
        The fraction of the features that each node searches, drawn at random.
    max_bins : int, default=255
        The maximum number of bins of a feature, apart from the one for missing values.
    n_thresholds : int, default=8
        The number of thresholds of a feature that each node searches, at equal steps from a random start. Up to twice
        as many are taken. With `max_bins` or more, the search is exhaustive.
    categorical_features : sequence of int or None, default=None
        The indices of the features that hold category codes, from 0 to 254.
    n_iter_no_change : int, default=10
        With `X_val`, the fit stops when the validation loss has not decreased for this many iterations.
    random_state : int, RandomState or None, default=0
        The seed for the features and thresholds.

    Attributes
    ----------
    intercept_ : ndarray of shape (1,)
        The score before the first tree.
    forest_ : Forest
        The trees, as flat arrays.
    n_iter_ : int
        The number of iterations.
    n_features_in_ : int
        The number of columns seen in `fit`.

    Examples
    --------
    >>> import numpy as np
    >>> from fitdoctor import BoostedTreesRegressor
    >>> X = np.arange(100.0)[:, None]
    >>> BoostedTreesRegressor().fit(X, 1 + 2 * (X[:, 0] >= 50)).predict([[10], [90]]).round(1)
    array([1., 3.])
    """

    loss: str = "squared_error"

    def predict(self, X: Any) -> ndarray:
        """Return one prediction for each row of `X`."""
        return self._compute_response("predict", X)

    def _make_loss(self, y: Any, sample_weight: Any, row_count: int, reset: bool) -> Loss:
        check_choice(self, "loss", REGRESSION_LOSSES)
        y, weights = validate_numeric_target(self, y, row_count), validate_sample_weight(sample_weight, row_count)
        y, weights = y if y.ndim == 1 else column_or_1d(y, warn=True), np.ones(len(y)) if weights is None else weights
        if self.loss == "poisson" and (y.min() < 0 or (reset and not weights @ y)):
            raise ValueError("loss='poisson' requires y to be non-negative, with a positive sum.")
        return Loss(REGRESSION_LOSSES[self.loss], np.array([y]), weights)

    def _convert_scores(self, method: str, scores: ndarray) -> ndarray:
        return np.exp(scores[:, 0]) if self.loss == "poisson" else scores[:, 0]


@dataclass(kw_only=True, repr=False, eq=False)
class BoostedTreesClassifier(ProbabilisticClassifier, _BoostedTrees):
    """`BoostedTreesRegressor` with the log loss. With three classes or more, an iteration fits one tree for each.

    Parameters
    ----------
    learning_rate, max_iter, max_leaf_nodes, max_depth, min_samples_leaf, l2_regularization
        As in `BoostedTreesRegressor`.
    max_features, max_bins, n_thresholds, categorical_features, n_iter_no_change, random_state
        As in `BoostedTreesRegressor`.
    class_weight : dict, "balanced" or None, default=None
        A factor for the weight of each class.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    intercept_ : ndarray of shape (n_classes,), or (1,) for two classes
        The logits before the first trees.
    forest_, n_iter_, n_features_in_
        As in `BoostedTreesRegressor`.

    Examples
    --------
    >>> import numpy as np
    >>> from fitdoctor import BoostedTreesClassifier
    >>> X = np.random.default_rng(0).normal(size=(300, 4))
    >>> BoostedTreesClassifier().fit(X, X[:, 0] * X[:, 1] > 0).predict([[1, 1, 0, 0], [1, -1, 0, 0]])
    array([ True, False])
    """

    class_weight: Any = None

    def _make_loss(self, y: Any, sample_weight: Any, row_count: int, reset: bool) -> Loss:
        target = encode_target(self, y, sample_weight, row_count, None if reset else self.classes_)
        self.classes_, labels, weights = target.classes, np.zeros(row_count), np.zeros(row_count)
        rows = slice(None) if target.row_indices is None else target.row_indices
        labels[rows], weights[rows] = target.labels, target.sample_weight
        if len(self.classes_) == 2:
            return Loss(LOGISTIC, 2 * labels[None] - 1, weights)
        return Loss(SOFTMAX, labels[None], weights)
