"""Kernel values against landmarks, as features for a linear model."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils import check_random_state
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted

from fitdoctor.estimators.kernel_parameters import KernelMixin
from fitdoctor.estimators.mercer import check_mercer_condition
from fitdoctor.estimators.validation import check_boolean, check_number, rollback_on_error, validate_sample_weight
from fitdoctor.numerics.kernels.expansion import compute_kernel_features
from fitdoctor.numerics.kernels.functions import NumericKernel
from fitdoctor.numerics.kernels.landmarks import compute_whitening, make_private_landmarks

_MAX_WHITENED_LANDMARKS = 10_000


@dataclass(repr=False, eq=False)
class LandmarkFeatures(KernelMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, AutoRequestMixin, BaseEstimator):
    """Transform each row to its kernel values against a set of landmarks.

    Parameters
    ----------
    kernel : str or callable, default="rbf"
        The kernel, as in `SVC`.
    degree, gamma, sigma, coef0, k, decay, normalize
        The kernel parameters, as in `SVC`.
    device : {"cpu", "cuda"}, default="cpu"
        Where to evaluate the kernel, as in `SVC`.
    landmarks : array-like, default=None
        The landmarks or, for a precomputed kernel, their row indices. None samples them from the training rows.
    n_landmarks : int or None, default=500
        The number of landmarks to sample. None selects every training row.
    private : bool, default=False
        Whether to use random points around the means of five neighboring distinct rows, instead of training rows.
        No training row can then be recovered from `landmarks_`. It requires a numeric kernel and `landmarks=None`.
    whiten : bool, default=False
        Whether to whiten the features, so that their inner products approximate the kernel. This is the Nystroem
        method [1]_. An L2 penalty on a linear model of these features is then the kernel's own norm.
    random_state : int, RandomState or None, default=0
        The seed for sampling.

    Attributes
    ----------
    landmarks_ : ndarray or sparse matrix
        The landmarks or, for a precomputed kernel, their row indices.
    gamma_ : float
        The value of gamma that is used.
    whitening_ : ndarray of shape (n_landmarks, n_landmarks)
        The matrix that multiplies the kernel values. Empty if `whiten` is False.
    n_features_in_ : int
        The number of columns seen in `fit`, for numeric input.

    References
    ----------
    .. [1] Williams and Seeger, "Using the Nystroem method to speed up kernel machines", Advances in Neural
       Information Processing Systems, 2001.

    Examples
    --------
    >>> from fitdoctor import LandmarkFeatures
    >>> LandmarkFeatures(landmarks=[[0.0], [2.0]], sigma=1).fit_transform([[0.0], [1.0]]).round(2)
    array([[1.  , 0.14],
           [0.61, 0.61]])
    """

    kernel: Any = "rbf"
    _: KW_ONLY
    landmarks: Any = None
    n_landmarks: int | None = 500
    private: bool = False
    whiten: bool = False
    random_state: Any = 0

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Select the landmarks.

        Parameters
        ----------
        X : array-like, sparse matrix or list
            Training rows, of the type that the kernel accepts.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Rows are sampled in proportion to these weights.

        Returns
        -------
        self : object
            The fitted transformer.
        """
        self._check_kernel_parameters()
        check_boolean(self, "private", "whiten")
        with rollback_on_error(self):
            X = self._validate_kernel_input(X, reset=True)
            sample_weight = validate_sample_weight(sample_weight, X.shape[0])
            self.gamma_ = self._compute_gamma(X, sample_weight)
            self.landmarks_ = self._select_landmarks(X, sample_weight)
            self.whitening_ = self._compute_whitening(X) if self.whiten else np.empty((0, 0))
        return self

    def transform(self, X: Any) -> ndarray:
        """Compute the features.

        Parameters
        ----------
        X : array-like, sparse matrix or list
            Rows of the type that the kernel accepts.

        Returns
        -------
        ndarray of shape (n_samples, n_landmarks)
        """
        check_is_fitted(self)
        X, whitening = self._validate_kernel_input(X, reset=False), self.whitening_ if self.whitening_.size else None
        if self._is_precomputed:
            return X[:, self.landmarks_] if whitening is None else X[:, self.landmarks_] @ whitening
        return compute_kernel_features(self._make_kernel(self.gamma_), X, self.landmarks_, whitening)

    def _select_landmarks(self, X: Any, sample_weight: ndarray | None) -> Any:
        if self.landmarks is None and self.n_landmarks is not None:
            check_number(self, "n_landmarks", 1, integer=True)
        if self.private:
            return self._make_private_landmarks(X, sample_weight)
        if self.landmarks is None:
            rows = self._sample_rows(X.shape[0], sample_weight)
            return rows if self._is_precomputed else X[rows]
        if self._is_precomputed:
            return np.array(self.landmarks, np.intp)
        landmarks = clone(self)._validate_kernel_input(self.landmarks, reset=True).copy()
        if landmarks.shape[1:] != X.shape[1:]:
            raise ValueError(f"landmarks has shape {landmarks.shape}, whose columns do not match X's {X.shape}.")
        return landmarks

    def _make_private_landmarks(self, X: Any, sample_weight: ndarray | None) -> Any:
        kernel = self._make_kernel()
        if not isinstance(kernel, NumericKernel):
            raise ValueError(f"private=True averages rows, so it does not support kernel={self.kernel!r}.")
        if self.landmarks is not None:
            raise ValueError("Set private=True or landmarks, not both.")
        row_count = X.shape[0] if sample_weight is None else int(np.count_nonzero(sample_weight))
        generator = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        landmarks = make_private_landmarks(X, min(row_count, self.n_landmarks or row_count), generator, sample_weight)
        return abs(landmarks) if kernel.requires_nonnegative else landmarks

    def _sample_rows(self, row_count: int, sample_weight: ndarray | None) -> ndarray:
        candidates = np.arange(row_count) if sample_weight is None else np.flatnonzero(sample_weight)
        if self.n_landmarks is None or self.n_landmarks >= len(candidates):
            return candidates
        probabilities = None if sample_weight is None else sample_weight / sample_weight.sum()
        generator = check_random_state(self.random_state)
        return np.sort(generator.choice(row_count, self.n_landmarks, replace=False, p=probabilities))

    def _compute_whitening(self, X: Any) -> ndarray:
        if (landmark_count := self.landmarks_.shape[0]) > _MAX_WHITENED_LANDMARKS:
            raise ValueError(
                f"whiten=True supports at most {_MAX_WHITENED_LANDMARKS:,} landmarks, and got {landmark_count:,}. "
                "Decrease n_landmarks."
            )
        kernel = self._make_kernel(self.gamma_)
        check_mercer_condition(kernel, X)
        landmarks = kernel.take_training_rows(X, self.landmarks_) if self._is_precomputed else self.landmarks_
        return compute_whitening(kernel.compute_matrix(landmarks))

    @property
    def _n_features_out(self) -> int:
        return self.landmarks_.shape[0]
