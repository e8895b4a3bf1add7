"""Ordinary least squares, ridge regression, the lasso, the elastic net and logistic regression."""

__lazy_modules__ = ["sklearn.linear_model"]

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy import ndarray
from sklearn.base import MultiOutputMixin
from sklearn.linear_model import enet_path
from sklearn.utils.metadata_routing import UNUSED

from fitdoctor.estimators.base import LinearClassifier, LinearRegressor, ProbabilisticClassifier, to_sparse
from fitdoctor.estimators.training_data import prepare_classification_data, prepare_regression_data
from fitdoctor.estimators.validation import check_boolean, check_choice, check_number
from fitdoctor.numerics.runtime import cost_model
from fitdoctor.numerics.runtime.memory import require_memory
from fitdoctor.numerics.runtime.threads import run_interruptibly
from fitdoctor.numerics.solvers.l1.solver import solve_elastic_net_path, solve_l1_path
from fitdoctor.numerics.solvers.least_squares.solver import make_squared_loss, solve_least_squares_path
from fitdoctor.numerics.solvers.newton.logistic import make_log_loss, solve_logistic_path
from fitdoctor.numerics.solvers.penalty import Penalty
from fitdoctor.numerics.solvers.solution import Solution


class LeastSquaresRegressor(MultiOutputMixin, LinearRegressor):
    """A regressor that minimizes `sum(sample_weight * (y - X @ w - b) ** 2) / 2` plus a `Penalty`, for each target."""

    fit_intercept: bool
    positive: bool

    def _get_target_penalties(self, target_count: int, total_weight: float) -> list[Penalty]:
        raise NotImplementedError

    def _get_stopping_rule(self) -> tuple[float, int]:
        """Return `tol` and `max_iter` for a penalty that is not smooth."""
        return 1e-12, 1000

    def _check_parameters(self) -> None:
        check_boolean(self, "fit_intercept", "positive")

    def _fit_path(self, estimators: Sequence[Self], X: Any, y: Any, sample_weight: Any) -> list[None]:
        with prepare_regression_data(self, X, y, sample_weight) as ((design, bind_loss), (y_median, total_weight)):
            offsets = design.fit_intercept * y_median.ravel()
            target_count, loss = len(offsets), bind_loss(partial(make_squared_loss, offsets))
            target_penalties = [estimator._get_target_penalties(target_count, total_weight) for estimator in estimators]
            unique_penalties = {penalty for penalties in target_penalties for penalty in penalties}
            # The solution for each penalty and target.
            solutions: dict[Penalty, list[Solution]] = {}
            if smooth := [penalty for penalty in unique_penalties if penalty.is_smooth]:
                path = solve_least_squares_path(design, loss, target_count, [penalty.l2 for penalty in smooth])
                for penalty, solution in zip(smooth, path, strict=True):
                    solutions[penalty] = [replace(solution, coefficients=row[None]) for row in solution.coefficients]
            if others := list(unique_penalties - solutions.keys()):
                paths = solve_elastic_net_path(design, loss, target_count, others, *self._get_stopping_rule())
                solutions.update(zip(others, paths, strict=True))
        self._copy_input_metadata(estimators)
        for estimator, penalties in zip(estimators, target_penalties, strict=True):
            selected = [solutions[penalty][target] for target, penalty in enumerate(penalties)]
            estimator._warn_if_not_converged(*(solution.status for solution in selected))
            coefficients, intercepts = design.unpack_coefficients(np.vstack([each.coefficients for each in selected]))
            estimator._set_coefficients(coefficients, intercepts + offsets, y_median.ndim + 1)
            estimator._set_solver_attributes(selected, total_weight)
        return [None] * len(estimators)

    def _set_solver_attributes(self, solutions: Sequence[Solution], total_weight: float) -> None:
        """Set the fitted attributes that describe the solve, from the solution for each target."""
        solvers = [solution.solver for solution in solutions]
        self.solver_ = "qr" if "qr" in solvers else solvers[0]

    def _set_coefficients(self, coefficients: ndarray, intercepts: ndarray, target_ndim: int) -> None:
        """Set `coef_` and `intercept_`, in the shapes that scikit-learn uses for a y of `target_ndim` dimensions."""
        # Only scikit-learn's LinearRegression leaves coef_ two-dimensional for a y of shape (n_samples, 1).
        is_flat = target_ndim == 1 or (len(coefficients) == 1 and not isinstance(self, LinearRegression))
        self.coef_ = coefficients[0] if is_flat else coefficients
        self.intercept_ = intercepts[0] if target_ndim == 1 else intercepts
        if not self.fit_intercept:
            self.intercept_ = 0.0


@dataclass(kw_only=True, repr=False, eq=False)
class LinearRegression(LeastSquaresRegressor):
    """Ordinary least squares.

    Minimizes `||y - X @ w - b||^2` to rounding error. If the minimizer is not unique, `w` has minimum norm.

    Parameters
    ----------
    fit_intercept : bool, default=True
        Whether to fit the intercept `b`.
    positive : bool, default=False
        Whether to constrain `w` to be non-negative.
    tol : float, default=1e-6
        The fraction of the largest singular value above which one counts toward `rank_`. It has no effect on `coef_`.
    copy_X, n_jobs
        Accepted for compatibility with scikit-learn, and ignored. `X` is never modified, and all cores are used.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    solver_ : {"cholesky", "mixed_cholesky", "dual_cholesky", "qr", "conjugate_gradient", "gram", "proximal_newton"}
        The solver that produced the coefficients.
    singular_ : ndarray of shape (min(n_samples, n_features),)
        The singular values of the centered `X`, from its Gram matrix. Not defined for the iterative solvers.
    rank_ : int
        The rank of the centered `X`. Defined with `singular_`.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only if the column names of `X` are all strings.

    Examples
    --------
    >>> from fitdoctor import LinearRegression
    >>> model = LinearRegression().fit([[0], [1], [2]], [1, 3, 5])
    >>> model.predict([[10]]).round(6)
    array([21.])
    """

    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    n_jobs: int | None = None
    positive: bool = False

    def _get_target_penalties(self, target_count: int, total_weight: float) -> list[Penalty]:
        return [Penalty(positive=bool(self.positive))] * target_count

    def _set_solver_attributes(self, solutions: Sequence[Solution], total_weight: float) -> None:
        super()._set_solver_attributes(solutions, total_weight)
        for name in ("singular_", "rank_"):
            self.__dict__.pop(name, None)
        if compute_gram := solutions[0].compute_gram:
            gram = compute_gram()
            eigenvalues = run_interruptibly(partial(np.linalg.eigvalsh, gram), len(gram) ** 3 / 10)
            self.singular_ = np.sqrt(np.maximum(eigenvalues[::-1], 0))
            self.rank_ = int(np.count_nonzero(self.singular_ > self.tol * self.singular_[0]))


@dataclass(repr=False, eq=False)
class Ridge(LeastSquaresRegressor):
    """Least squares with an L2 penalty.

    Minimizes `||y - X @ w - b||^2 + alpha * ||w||^2` to rounding error.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,), default=1.0
        The non-negative penalty strength, for all targets or for each.
    fit_intercept : bool, default=True
        Whether to fit the intercept `b`, which is not penalized.
    positive : bool, default=False
        Whether to constrain `w` to be non-negative.
    copy_X, max_iter, tol, solver, random_state
        Accepted for compatibility with scikit-learn, and ignored.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    solver_ : {"cholesky", "mixed_cholesky", "dual_cholesky", "qr", "conjugate_gradient", "gram", "proximal_newton"}
        The solver that produced the coefficients, or "qr" if any target needed that.
    n_iter_ : ndarray of shape (n_targets,)
        Always 1.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only if the column names of `X` are all strings.

    Examples
    --------
    >>> from fitdoctor import Ridge
    >>> Ridge(alpha=2).fit([[0], [1], [2]], [1, 3, 5]).coef_.round(6)
    array([1.])
    """

    _path_parameters = ("alpha",)

    alpha: Any = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    solver: str = "auto"
    positive: bool = False
    random_state: Any = None

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not np.ndim(self.alpha):
            check_number(self, "alpha")
        elif not np.all(np.isfinite(self.alpha) & (np.asarray(self.alpha) >= 0)):
            raise ValueError(f"The 'alpha' parameter of Ridge must contain numbers of at least 0. Got {self.alpha!r}.")

    def _get_target_penalties(self, target_count: int, total_weight: float) -> list[Penalty]:
        penalties = [Penalty.from_ratio(alpha, 0, self.positive) for alpha in np.asarray(self.alpha, float).flat]
        if len(penalties) not in (1, target_count):
            raise ValueError(f"alpha has {len(penalties)} values, but y has {target_count} targets.")
        return penalties * (target_count // len(penalties))

    def _set_solver_attributes(self, solutions: Sequence[Solution], total_weight: float) -> None:
        super()._set_solver_attributes(solutions, total_weight)
        self.n_iter_ = np.ones(len(solutions), int)


@dataclass(repr=False, eq=False)
class ElasticNet(LeastSquaresRegressor):
    """Least squares with L1 and L2 penalties.

    Minimizes `mean((y - X @ w - b) ** 2) / 2 + alpha * (l1_ratio * ||w||_1 + (1 - l1_ratio) * ||w||^2 / 2)` for each
    target. The mean is weighted by `sample_weight`.

    Parameters
    ----------
    alpha : float, default=1.0
        The non-negative penalty strength.
    l1_ratio : float, default=0.5
        The fraction of the penalty that is L1, from 0 to 1.
    fit_intercept : bool, default=True
        Whether to fit the intercept `b`, which is not penalized.
    max_iter : int or None, default=1000
        The maximum number of solver iterations, each of which has many epochs of coordinate descent.
    tol : float, default=1e-4
        The solver stops when the duality gap is at most `tol` times the objective, or `tol ** 2` times with an L2 term.
    positive : bool, default=False
        Whether to constrain `w` to be non-negative.
    precompute, copy_X, warm_start, random_state, selection
        Accepted for compatibility with scikit-learn, and ignored.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
    sparse_coef_ : sparse matrix of shape (n_targets, n_features)
    intercept_ : float or ndarray of shape (n_targets,)
    dual_gap_ : float or ndarray of shape (n_targets,)
        An upper bound on the error of the objective.
    n_iter_ : int or list of int
    solver_ : str
        "gram" or "proximal_newton". Without an L1 penalty or `positive`, one of the solvers of `Ridge`.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only if the column names of `X` are all strings.

    Examples
    --------
    >>> from fitdoctor import ElasticNet
    >>> ElasticNet(alpha=2 / 3).fit([[0, 1], [1, 0], [2, 1]], [1, 3, 5]).coef_.round(6)
    array([1., 0.])
    """

    _path_parameters = ("alpha", "l1_ratio")
    __metadata_request__fit: ClassVar = {"check_input": UNUSED}

    alpha: float = 1.0
    _: KW_ONLY
    l1_ratio: float = 0.5
    fit_intercept: bool = True
    precompute: Any = False
    max_iter: int | None = 1000
    copy_X: bool = True
    tol: float = 1e-4
    warm_start: bool = False
    positive: bool = False
    random_state: Any = None
    selection: str = "cyclic"

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Fit the estimator, as `Ridge.fit` does. The input is checked whatever `check_input` is."""
        return super().fit(X, y, sample_weight)

    @staticmethod
    def path(X: Any, y: Any, **parameters: Any) -> tuple:
        """Return the result of scikit-learn's `enet_path`."""
        return enet_path(X, y, **parameters)

    @property
    def sparse_coef_(self) -> Any:
        return to_sparse(self.coef_)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number(self, "alpha")
        check_number(self, "l1_ratio", max_value=1)
        check_number(self, "tol")
        if self.max_iter is not None:
            check_number(self, "max_iter", 1, integer=True)

    def _get_target_penalties(self, target_count: int, total_weight: float) -> list[Penalty]:
        return [Penalty.from_ratio(float(self.alpha) * total_weight, self.l1_ratio, self.positive)] * target_count

    def _get_stopping_rule(self) -> tuple[float, int]:
        return self.tol, self.max_iter or 1000

    def _set_solver_attributes(self, solutions: Sequence[Solution], total_weight: float) -> None:
        super()._set_solver_attributes(solutions, total_weight)
        counts = [max(1, solution.iteration_count) for solution in solutions]
        gaps = [solution.duality_gap / total_weight for solution in solutions]
        self.n_iter_ = counts[0] if len(solutions) == 1 else counts
        self.dual_gap_ = gaps[0] if len(solutions) == 1 else np.array(gaps)


@dataclass(repr=False, eq=False)
class Lasso(ElasticNet):
    """Least squares with an L1 penalty, which sets some coefficients to exactly 0.

    Minimizes `mean((y - X @ w - b) ** 2) / 2 + alpha * ||w||_1` for each target.

    Parameters
    ----------
    alpha, fit_intercept, max_iter, tol, positive, precompute, copy_X, warm_start, random_state, selection
        See `ElasticNet`.

    Attributes
    ----------
    coef_, sparse_coef_, intercept_, dual_gap_, n_iter_, solver_, n_features_in_, feature_names_in_
        See `ElasticNet`.

    Examples
    --------
    >>> from fitdoctor import Lasso
    >>> Lasso(alpha=1 / 3).fit([[0, 1], [1, 0], [2, 1]], [1, 3, 5]).coef_.round(6)
    array([1.5, 0. ])
    """

    l1_ratio: float = field(default=1.0, init=False)


@dataclass(repr=False, eq=False)
class LogisticRegression(ProbabilisticClassifier, LinearClassifier):
    """Logistic regression with L1 and L2 penalties, multinomial for more than two classes.

    Minimizes `sum(sample_weight * log_loss) + alpha * (l1_ratio * ||w||_1 + (1 - l1_ratio) * ||w||^2 / 2)`, where
    `alpha = 1 / C`.

    Parameters
    ----------
    penalty : {"l2", "l1", "elasticnet", None}, default="l2"
        "l1" is equivalent to `l1_ratio=1`, and "l2" and "elasticnet" leave `l1_ratio` in effect. None removes the
        penalty. Completely separable classes then raise `NoOptimumError`.
    alpha : float, default=1.0
        The non-negative penalty strength. Set either `alpha` or `C`.
    C : float, default=1.0
        The inverse of `alpha`. "deprecated", scikit-learn's default, is equivalent to leaving it unset.
    l1_ratio : float, default=0.0
        The fraction of the penalty that is L1, from 0 to 1. None is equivalent to 0.
    tol : float, default=1e-4
        The solver stops when the estimated relative error of the objective is at most `tol ** 2`. With an L1
        penalty, it stops when the duality gap is at most `tol` times the objective.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is not penalized.
    class_weight : dict or "balanced", default=None
        A factor on the sample weights of each class. "balanced" gives all classes the same total weight.
    max_iter : int, default=5000
        The maximum number of solver iterations.
    dual, intercept_scaling, random_state, solver, verbose, warm_start, n_jobs
        Accepted for compatibility with scikit-learn, and ignored.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    n_iter_ : ndarray of shape (1,)
    solver_ : {"newton", "proximal_newton"}
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only if the column names of `X` are all strings.

    Examples
    --------
    >>> from fitdoctor import LogisticRegression
    >>> model = LogisticRegression().fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    >>> model.predict_proba([[1.5], [3]]).round(2)
    array([[0.5 , 0.5 ],
           [0.19, 0.81]])
    """

    _path_parameters = ("C", "alpha", "penalty", "l1_ratio")

    penalty: str | None = "l2"
    _: KW_ONLY
    alpha: float = 1.0
    C: float = 1.0
    l1_ratio: float | None = 0.0
    dual: bool = False
    tol: float = 1e-4
    fit_intercept: bool = True
    intercept_scaling: float = 1
    class_weight: Any = None
    random_state: Any = None
    solver: str = "auto"
    max_iter: int = 5000
    verbose: int = 0
    warm_start: bool = False
    n_jobs: int | None = None

    def _check_parameters(self) -> None:
        if self.penalty != "deprecated":
            check_choice(self, "penalty", ("l2", "l1", "elasticnet", None))
        if self.l1_ratio is not None or self.penalty == "elasticnet":
            check_number(self, "l1_ratio", max_value=1)
        check_boolean(self, "fit_intercept")
        if self.C != "deprecated":
            check_number(self, "C", exclusive=True, allow_infinite=True)
        check_number(self, "alpha")
        if self.alpha != 1 and self.C not in (1, "deprecated"):
            raise ValueError(f"Set either alpha or C = 1 / alpha, not both. Got alpha={self.alpha!r} and C={self.C!r}.")
        check_number(self, "tol")
        check_number(self, "max_iter", integer=True)

    def _get_penalty_strength(self) -> float:
        """Return the strength from whichever of `alpha` and `C` differs from its default."""
        if self.penalty is None:
            return 0.0
        return float(self.alpha) if self.C in (1, "deprecated") else 1 / self.C

    def _get_penalty(self) -> Penalty:
        return Penalty.from_ratio(self._get_penalty_strength(), 1 if self.penalty == "l1" else self.l1_ratio or 0)

    def _fit_path(self, estimators: Sequence[Self], X: Any, y: Any, sample_weight: Any) -> list[Exception | None]:
        penalties = [estimator._get_penalty() for estimator in estimators]
        with prepare_classification_data(self, X, y, sample_weight) as ((design, bind_loss), target):
            class_count = len(target.classes)
            if class_count > 2 and design.is_in_memory:
                nbytes = 8 * class_count * (6 * design.row_count + 30 * design.column_count)
                require_memory(nbytes, f"A fit of {class_count:,} classes", "Merge rare classes, or use LinearSVC.")
            loss = bind_loss(partial(make_log_loss, class_count))
            solutions: dict[Penalty, Solution | Exception] = {}
            if smooth := [penalty for penalty in penalties if penalty.is_smooth]:
                tol = min(self.tol**2, 1e-14) if cost_model.should_solve_exactly(design) else self.tol**2
                path = solve_logistic_path(design, loss, class_count, [each.l2 for each in smooth], tol, self.max_iter)
                solutions.update(zip(smooth, path, strict=True))
            if others := [penalty for penalty in penalties if not penalty.is_smooth]:
                output_count = 1 if class_count == 2 else class_count
                l1_path = solve_l1_path(design, loss, output_count, others, self.tol, self.max_iter)
                solutions.update(zip(others, l1_path, strict=True))
        results = [solutions[penalty] for penalty in penalties]
        self._copy_input_metadata(estimators)
        for estimator, penalty, result in zip(estimators, penalties, results, strict=True):
            if isinstance(result, Solution):
                estimator._warn_if_not_converged(result.status)
                estimator.classes_, estimator.solver_ = target.classes, result.solver
                estimator.n_iter_ = np.array([result.iteration_count], np.int32)
                estimator.coef_, estimator.intercept_ = design.unpack_coefficients(result.coefficients)
                if class_count > 2:
                    # Softmax is invariant to a common shift. As in scikit-learn, the intercepts sum to 0.
                    estimator.intercept_ -= estimator.intercept_.mean()
                    if penalty.is_smooth:  # so do the coefficients at the optimum, whatever the solver's residual
                        estimator.coef_ -= estimator.coef_.mean(axis=0)
        return [None if isinstance(result, Solution) else result for result in results]
