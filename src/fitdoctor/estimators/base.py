"""Base classes of the estimators.

A fit is a regularization path of length one, and every prediction method is a function of raw scores. `fit` and the
sweeps in `fitdoctor.model_selection` therefore run the same code: `_fit_path`, `_compute_path_scores` and
`_convert_scores`.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy import ndarray
from scipy import sparse, special
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.metadata_routing import AutoRequestMixin

from fitdoctor.estimators.validation import check_finite, rollback_on_error, validate_features
from fitdoctor.numerics.distributed.dask_collections import compute_if_dask, is_dask, map_row_blocks
from fitdoctor.numerics.solvers.solution import SolverConvergenceWarning, SolverStatus, find_failure


class PathEstimator(AutoRequestMixin, BaseEstimator):
    """An estimator that can be fitted for several values of `_path_parameters` in one call."""

    # Estimators that differ only in these parameters share one call of `_fit_path`.
    _path_parameters: ClassVar[tuple[str, ...]] = ()

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the estimator. A fit that raises an exception leaves it unchanged.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training data. Linear models also accept a Dask array or data frame.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Target values.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. A weight of k is equivalent to k copies of the row.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        self._check_parameters()
        with rollback_on_error(self):
            [error] = self._fit_path([self], X, y, sample_weight)
            if error:
                raise error
        return self

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        # Inspecting the constructor's signature takes as long as a small fit.
        return super()._get_param_names()

    def __copy__(self) -> Self:
        # The default goes through scikit-learn's pickling hooks, which a sweep would run for every fit.
        duplicate = object.__new__(type(self))
        duplicate.__dict__ = self.__dict__.copy()
        return duplicate

    def _check_parameters(self) -> None:
        """Raise ValueError if a constructor parameter is invalid or unsupported."""
        raise NotImplementedError

    def _fit_path(self, estimators: Sequence[Self], X: Any, y: Any, sample_weight: Any) -> Sequence[Exception | None]:
        """Fit `estimators`, of which `self` is the first. Return for each one None, or why it has no solution."""
        raise NotImplementedError

    def _precompute(self, estimators: Sequence[Self], X: Any) -> Any:
        """Return `X`, or a substitute that caches what all cross-validation folds of `X` have in common."""
        return X

    def _compute_path_scores(self, estimators: Sequence[Self], X: Any) -> list[ndarray]:
        """Return the raw scores, of shape (n_samples, n_outputs), of each estimator from one call of `_fit_path`."""
        raise NotImplementedError

    def _convert_scores(self, method: str, scores: ndarray) -> ndarray:
        """Convert raw scores to the output of the prediction method named `method`."""
        raise NotImplementedError

    def _compute_response(self, method: str, X: Any) -> ndarray:
        """Return the output of the prediction method named `method` for `X`."""
        return self._convert_scores(method, self._compute_path_scores([self], X)[0])

    def _copy_input_metadata(self, estimators: Sequence[Self]) -> None:
        """Copy `n_features_in_` and `feature_names_in_` to `estimators`."""
        for name in {"n_features_in_", "feature_names_in_"} & vars(self).keys():
            for estimator in estimators:
                setattr(estimator, name, getattr(self, name))

    def _check_is_fitted(self) -> None:
        # scikit-learn's check_is_fitted builds the estimator's tags, which takes longer than predicting one row.
        if not hasattr(self, "intercept_"):
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first.")

    def _warn_if_not_converged(self, *statuses: SolverStatus) -> None:
        if not (status := find_failure(statuses)).converged:
            warnings.warn(SolverConvergenceWarning(type(self).__name__, status), stacklevel=4)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class LinearModel(PathEstimator):
    """An estimator whose raw scores are `X @ coef_.T + intercept_`."""

    coef_: Any
    intercept_: Any

    def _compute_response(self, method: str, X: Any) -> ndarray:
        if not is_dask(X):
            return super()._compute_response(method, X)
        self._check_is_fitted()
        sample_output = self._convert_scores(method, np.zeros((1, len(np.atleast_2d(to_dense(self.coef_))))))
        return map_row_blocks(partial(self._compute_response, method), X, sample_output)

    def _compute_path_scores(self, estimators: Sequence[Self], X: Any) -> list[ndarray]:
        self._check_is_fitted()
        X = validate_features(self, X, reset=False)
        coefficients = np.vstack([to_dense(estimator.coef_) for estimator in estimators]).T
        with np.errstate(invalid="ignore"):
            scores = _multiply_in_float64(X, coefficients)
        # NaN and infinity in X propagate to the scores, unless BLAS skips a column whose coefficient is 0.
        if not (np.isfinite(scores).all() and (sparse.issparse(X) or coefficients.all())):
            check_finite(self, X)
        output_count = scores.shape[1] // len(estimators)
        return [
            scores[:, index * output_count : (index + 1) * output_count] + estimator.intercept_
            for index, estimator in enumerate(estimators)
        ]


def to_dense(coefficients: Any) -> ndarray:
    """Return `coefficients` as an array, also after `sparsify`."""
    return coefficients.toarray() if hasattr(coefficients, "toarray") else coefficients


def to_sparse(coefficients: Any) -> Any:
    """Return `coefficients` as a CSR matrix or array, whichever scikit-learn is configured to return."""
    uses_arrays = get_config()["sparse_interface"] == "sparray"
    return (sparse.csr_array if uses_arrays else sparse.csr_matrix)(np.atleast_2d(to_dense(coefficients)))


def _multiply_in_float64(X: Any, coefficients: ndarray) -> ndarray:
    """Return `X @ coefficients`. Dense float32 input is converted in blocks, where NumPy would copy all of it."""
    if sparse.issparse(X) or X.dtype == np.float64:
        return X @ coefficients
    block_size = max(1, 50_000 // X.shape[1])
    return np.vstack([X[start : start + block_size] @ coefficients for start in range(0, len(X), block_size)])


def _compute_metric(metric: Callable[..., float], y_true: Any, y_pred: Any, sample_weight: Any) -> float:
    # scikit-learn's metrics reject Dask collections whose chunk sizes are unknown.
    y_true, sample_weight = compute_if_dask(y_true, sample_weight)
    return metric(y_true, np.asarray(y_pred), sample_weight=sample_weight)


class LinearRegressor(RegressorMixin, LinearModel):
    """A linear model whose predictions are its raw scores."""

    def predict(self, X: Any) -> ndarray:
        """Predict the target of each row.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
        """
        return self._compute_response("predict", X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R squared of `predict(X)` against `y`. The arguments are as in `fit`."""
        return _compute_metric(r2_score, y, self.predict(X), sample_weight)

    def _convert_scores(self, method: str, scores: ndarray) -> ndarray:
        return scores[:, 0] if self.coef_.ndim == 1 else scores


class PathClassifier(ClassifierMixin, PathEstimator):
    """A classifier with one raw score per class, or a single score for two classes."""

    classes_: ndarray

    def predict(self, X: Any) -> ndarray:
        """Predict the class of each row.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        return self._compute_response("predict", X)

    def decision_function(self, X: Any) -> ndarray:
        """Compute the confidence scores of each row.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            One score per class or pair of classes. For two classes, one score that is positive for `classes_[1]`.
        """
        return self._compute_response("decision_function", X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict(X)` against `y`. The arguments are as in `fit`."""
        return _compute_metric(accuracy_score, y, self.predict(X), sample_weight)

    def _convert_scores(self, method: str, scores: ndarray) -> ndarray:
        is_binary = scores.shape[1] == 1
        if method == "decision_function":
            return scores[:, 0] if is_binary else scores
        if method == "predict":
            return self.classes_.take(scores[:, 0] > 0 if is_binary else scores.argmax(axis=1))
        if method == "predict_log_proba":
            return special.log_expit(scores * [-1, 1]) if is_binary else special.log_softmax(scores, axis=1)
        return _compute_probabilities(scores)


class ProbabilisticClassifier(PathClassifier):
    """A classifier whose raw scores are logits."""

    def predict_proba(self, X: Any) -> ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns are in the order of `classes_`.
        """
        return self._compute_response("predict_proba", X)

    def predict_log_proba(self, X: Any) -> ndarray:
        """Return the natural logarithm of `predict_proba(X)`, without underflow."""
        return self._compute_response("predict_log_proba", X)


def _compute_probabilities(scores: ndarray) -> ndarray:
    """Return the softmax of each row, or of (0, score) for a single column.

    SciPy's softmax adds a quarter to the time of a one-row prediction, and the solvers' compiled one truncates small
    probabilities.
    """
    if scores.shape[1] == 1:
        # Computing one probability as 1 minus the other would lose the digits of a small one.
        exponentials = np.exp(np.minimum(scores[:, 0], 700))
        normalizer = 1 + exponentials
        return np.column_stack([1 / normalizer, exponentials / normalizer])
    # NumPy reduces slowly along a short last axis, hence the transposition.
    transposed = scores.T.copy()
    transposed -= transposed.max(axis=0)
    np.exp(transposed, out=transposed)
    transposed /= transposed.sum(axis=0)
    return np.ascontiguousarray(transposed.T)


class LinearClassifier(PathClassifier, LinearModel):
    """A classifier whose raw scores are linear in `X`."""

    def sparsify(self) -> Self:
        """Convert `coef_` to a sparse matrix, which makes a model with an L1 penalty smaller to store."""
        self._check_is_fitted()
        self.coef_ = to_sparse(self.coef_)
        return self

    def densify(self) -> Self:
        """Convert `coef_` back to an array."""
        self._check_is_fitted()
        self.coef_ = to_dense(self.coef_)
        return self
