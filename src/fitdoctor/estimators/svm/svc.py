"""The kernel support vector classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy import ndarray

from fitdoctor.estimators.base import PathClassifier
from fitdoctor.estimators.svm.base import KernelSVM
from fitdoctor.estimators.validation import (
    EncodedTarget,
    check_boolean,
    check_choice,
    check_class_count,
    encode_target,
)
from fitdoctor.numerics.kernels.matrix import KernelDataset
from fitdoctor.numerics.runtime.memory import require_memory
from fitdoctor.numerics.solvers.kernel_svm.decision import compute_ovr_scores, count_votes
from fitdoctor.numerics.solvers.kernel_svm.multiclass import MulticlassSolution, MulticlassSolver

_MAX_CLASS_COUNT = 2000


@dataclass(kw_only=True, repr=False, eq=False)
class SVC(PathClassifier, KernelSVM):
    """Support vector classifier: minimizes `C * sum(hinge loss) + |w|^2 / 2` in a kernel's feature space.

    `fit` raises ValueError if `sigma`, `k`, `decay` or `normalize` is set for a kernel that does not use it.

    Parameters
    ----------
    C : float, default=1.0
        The inverse of the regularization strength. Infinity gives a hard margin.
    kernel : str or callable, default="rbf"
        - "linear": x . z
        - "poly": (gamma * x . z + coef0) ** degree
        - "rbf": exp(-gamma * |x - z|^2)
        - "chi2": exp(-gamma * sum((x - z)^2 / (x + z))), for histograms
        - "spectrum": the number of pairs of equal substrings of length `k`, for lists of strings
        - "subsequence": the common subsequences of length `k`, weighted by `decay`, for lists of strings
        - "precomputed": X is the kernel matrix against the training rows
        - a function from two batches of rows to their kernel matrix
    degree : int, default=3
        The degree of "poly".
    gamma : {"scale", "auto"} or float, default="scale"
        The coefficient of "poly", "rbf" and "chi2". "auto" is 1 / n_features. "scale" is 1 / (n_features * X.var()),
        or for "chi2", 1 / (the mean row sum).
    sigma : float, default=None
        The bandwidth of "rbf", as an alternative to `gamma` = 1 / (2 * sigma^2).
    coef0 : float, default=0.0
        The constant term of "poly".
    k : int or (int, int), default=3
        The length for the string kernels, or the minimum and maximum of the lengths to sum over.
    decay : float, default=0.5
        For "subsequence", the factor per character that an occurrence spans.
    normalize : bool, default=True
        Whether to scale the string kernels so that K(x, x) = 1.
    device : {"cpu", "cuda"}, default="cpu"
        Where to evaluate "linear", "poly" and "rbf". With "cuda", `fit` requires an NVIDIA GPU and the extra `gpu`,
        and prediction uses the GPU if there is one.
    tol : float, default=1e-3
        The solver stops when the largest KKT violation of a pair of rows is at most `tol`.
    cache_size : float, default=200
        The size of the kernel cache in MiB, up to an eighth of the memory limit. A sweep uses 8 times as much.
    class_weight : dict or "balanced", default=None
        A factor on C for each class.
    max_iter : int, default=-1
        The maximum number of SMO steps for each binary classifier. -1 selects 10 million, or 4,000 per row if that
        is more.
    multi_class : {"ovo", "ovr"}, default="ovo"
        Whether to fit a binary classifier for each pair of classes, or for each class against all others.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether `decision_function` has one column per class or per pair of classes.
    break_ties : bool, default=False
        Whether `predict` breaks tied one-vs-one votes by the decision values. Otherwise the first class wins.
    probability : bool, default="deprecated"
        Must not be True. Use scikit-learn's `CalibratedClassifierCV` for probabilities.
    shrinking, verbose, random_state
        Accepted for compatibility with scikit-learn, and ignored.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    class_weight_ : ndarray of shape (n_classes,)
        The factor on C for each class.
    support_ : ndarray of shape (n_SV,)
        The row indices of the support vectors, grouped by class.
    support_vectors_ : ndarray or sparse matrix
        The support vectors. Empty for a precomputed kernel.
    n_support_ : ndarray of shape (n_classes,)
        The number of support vectors of each class.
    dual_coef_ : ndarray or sparse matrix of shape (n_classes - 1, n_SV)
        The signed dual coefficients, in scikit-learn's layout. With multi_class="ovr", one row per class.
    coef_ : ndarray of shape (n_classifiers, n_features)
        The primal weights of each binary classifier. Only for the linear kernel.
    intercept_ : ndarray of shape (n_classifiers,)
        The intercept of each binary classifier.
    gamma_ : float
        The value of gamma that was used.
    solver_ : {"decomposition", "batched_smo"}
        The solver that was used.
    n_iter_ : ndarray of shape (n_classifiers,)
        The number of SMO steps of each binary classifier.
    fit_status_ : int
        0 if the solver converged, and otherwise 1.
    shape_fit_ : tuple of int
        The shape of the training data.
    n_features_in_ : int
        The number of columns seen in `fit`, for numeric input.

    Examples
    --------
    >>> from fitdoctor import SVC
    >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], ["even", "even", "odd", "odd"]
    >>> SVC(sigma=0.5).fit(X, y).predict([[0.9, 0.1]]).tolist()
    ['odd']
    """

    _path_parameters = ("C", "gamma", "sigma")

    probability: Any = "deprecated"
    class_weight: Any = None
    multi_class: str = "ovo"
    decision_function_shape: str = "ovr"
    break_ties: bool = False
    random_state: Any = None

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice(self, "multi_class", ("ovo", "ovr"))
        check_boolean(self, "break_ties")
        shapes = ("ovr",) if self.multi_class == "ovr" or self.break_ties else ("ovr", "ovo")
        check_choice(self, "decision_function_shape", shapes)
        if self.probability not in (False, "deprecated"):
            raise ValueError("SVC does not support probability=True. Wrap it in CalibratedClassifierCV instead.")

    def _fit_path(self, estimators: Sequence[Self], X: Any, y: Any, sample_weight: Any) -> list[None]:
        X, pairwise_cache = self._validate_training_input(estimators, X)
        target = encode_target(self, y, sample_weight, X.shape[0])
        self._check_problem_size(len(target.classes), len(target.labels), len(estimators))
        dataset = self._make_dataset(X, pairwise_cache, target.row_indices)
        # Sample weights affect gamma="scale", but class weights do not.
        weights = None if sample_weight is None else target.sample_weight / target.class_weight[target.labels]
        settings = self._make_settings(estimators, dataset.X, weights)
        cache_bytes = self._get_cache_bytes(is_sweep=pairwise_cache is not None or len(estimators) > 1)
        one_vs_rest = self.multi_class == "ovr" and len(target.classes) > 2
        solver = MulticlassSolver(
            target.labels, target.sample_weight, one_vs_rest, self.tol, self.max_iter, cache_bytes
        )
        for estimator, solution in zip(estimators, solver.solve(dataset, settings), strict=True):
            estimator._set_solution(solution, dataset, target)
        return [None] * len(estimators)

    def _check_problem_size(self, class_count: int, row_count: int, estimator_count: int) -> None:
        check_class_count(self, class_count, _MAX_CLASS_COUNT)
        # Each row belongs to class_count - 1 binary problems, and has a coefficient in each for every estimator.
        require_memory(
            8 * (class_count - 1) * row_count * (4 + 3 * estimator_count),
            f"An SVC for {row_count:,} rows of {class_count:,} classes",
            "Use fewer rows, or LinearSVC.",
        )

    def _set_solution(self, solution: MulticlassSolution, dataset: KernelDataset, target: EncodedTarget) -> None:
        self._set_status(solution.status, solution.intercepts)
        support = np.flatnonzero(solution.coefficients.any(axis=0))
        support = support[np.argsort(target.labels[support], kind="stable")]
        self.classes_, self.class_weight_ = target.classes, target.class_weight
        self.n_support_ = np.bincount(target.labels[support], minlength=len(target.classes)).astype(np.int32)
        # With two classes, scikit-learn's positive class is the second.
        sign = -1 if len(target.classes) == 2 else 1
        self._set_support(
            dataset, target.row_indices, support, sign * solution.coefficients, sign * solution.intercepts
        )
        self.solver_, self.n_iter_ = solution.solver, solution.step_counts

    def _convert_scores(self, method: str, scores: ndarray) -> ndarray:
        class_count = len(self.classes_)
        if class_count > 2 and self.multi_class == "ovo":
            if method == "predict" and not self.break_ties:
                scores = count_votes(scores, class_count)
            elif self.decision_function_shape == "ovr":
                scores = compute_ovr_scores(scores, class_count)
        return super()._convert_scores(method, scores)
