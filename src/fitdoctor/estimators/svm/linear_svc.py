"""The linear support vector classifier."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from fitdoctor.estimators.base import LinearClassifier
from fitdoctor.estimators.training_data import prepare_classification_data
from fitdoctor.estimators.validation import check_boolean, check_choice, check_number
from fitdoctor.numerics.losses import HINGE, SQUARED_HINGE
from fitdoctor.numerics.runtime import cost_model
from fitdoctor.numerics.runtime.threads import parallel_map
from fitdoctor.numerics.solvers.l1.solver import solve_l1_path
from fitdoctor.numerics.solvers.linear_svm.solver import make_one_vs_rest_loss, solve_linear_svm_path
from fitdoctor.numerics.solvers.penalty import Penalty
from fitdoctor.numerics.solvers.solution import Solution

_LOSS_KINDS = {"hinge": HINGE, "squared_hinge": SQUARED_HINGE}


@dataclass(repr=False, eq=False)
class LinearSVC(LinearClassifier):
    """A linear support vector classifier, one-vs-rest for more than two classes.

    Minimizes `C * sum(sample_weight * loss) + ||w||^2 / 2`, or with `||w||_1`. Unlike in LIBLINEAR, the intercept is
    not penalized.

    Parameters
    ----------
    penalty : {"l1", "l2"}, default="l2"
        "l1" requires the squared hinge loss.
    loss : {"hinge", "squared_hinge"}, default="squared_hinge"
    tol : float, default=1e-4
        An upper bound on the relative error of the objective.
    C : float, default=1.0
        The inverse of the penalty strength. It must be positive and finite.
    multi_class : {"ovr"}, default="ovr"
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    class_weight : dict or "balanced", default=None
        A factor on the sample weights of each class. "balanced" gives all classes the same total weight.
    max_iter : int, default=10000
        The maximum number of Newton iterations or coordinate descent epochs for each binary problem.
    dual, intercept_scaling, verbose, random_state
        Accepted for compatibility with scikit-learn, and ignored.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    n_iter_ : int
        The largest iteration count among the binary problems.
    solver_ : {"newton", "augmented_lagrangian", "coordinate_descent", "smoothing", "proximal_newton"}
        The solver of the binary problem that took the most iterations.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only if the column names of `X` are all strings.

    Examples
    --------
    >>> from fitdoctor import LinearSVC
    >>> LinearSVC().fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[1.4], [1.6]])
    array([0, 1])
    """

    _path_parameters = ("C",)

    penalty: str = "l2"
    loss: str = "squared_hinge"
    _: KW_ONLY
    dual: bool | str = "auto"
    tol: float = 1e-4
    C: float = 1.0
    multi_class: str = "ovr"
    fit_intercept: bool = True
    intercept_scaling: float = 1
    class_weight: Any = None
    verbose: int = 0
    random_state: Any = None
    max_iter: int = 10_000

    def _check_parameters(self) -> None:
        check_choice(self, "loss", _LOSS_KINDS)
        check_choice(self, "penalty", ("l2",) if self.loss == "hinge" else ("l1", "l2"))
        check_choice(self, "multi_class", ("ovr",))
        check_boolean(self, "fit_intercept")
        check_number(self, "C", exclusive=True)
        check_number(self, "tol", exclusive=True)
        check_number(self, "max_iter", 1, integer=True)

    def _get_penalty_strength(self) -> float:
        return 1 / self.C

    def _fit_path(self, estimators: Sequence[Self], X: Any, y: Any, sample_weight: Any) -> list[None]:
        penalties, kind = [estimator._get_penalty_strength() for estimator in estimators], _LOSS_KINDS[self.loss]
        with prepare_classification_data(self, X, y, sample_weight) as ((design, bind_loss), target):
            reduced_design, expand_coefficients = (
                (design, np.asarray) if self.penalty == "l1" else design.reduce_columns()
            )

            def solve_binary_path(positive_label: int) -> list[Solution]:
                loss = bind_loss(partial(make_one_vs_rest_loss, kind, positive_label, target.class_weight))
                if self.penalty == "l1":
                    l1_penalties = [Penalty(l1=float(strength)) for strength in penalties]
                    return solve_l1_path(design, loss, 1, l1_penalties, self.tol, self.max_iter)
                return solve_linear_svm_path(reduced_design, loss, kind, penalties, self.tol, self.max_iter)

            labels = [1] if len(target.classes) == 2 else range(len(target.classes))
            if cost_model.should_parallelize_classes(design):
                paths = parallel_map(solve_binary_path, labels)
            else:
                paths = [solve_binary_path(label) for label in labels]
        self._copy_input_metadata(estimators)
        for estimator, solutions in zip(estimators, zip(*paths, strict=True), strict=True):
            estimator._warn_if_not_converged(*(solution.status for solution in solutions))
            slowest = max(solutions, key=lambda solution: solution.iteration_count)
            estimator.classes_, estimator.solver_ = target.classes, slowest.solver
            estimator.n_iter_ = max(1, slowest.iteration_count)
            coefficients = expand_coefficients(np.vstack([solution.coefficients for solution in solutions]))
            estimator.coef_, estimator.intercept_ = design.unpack_coefficients(coefficients)
        return [None] * len(estimators)
