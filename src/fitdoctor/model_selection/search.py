"""Grid search."""

import warnings
from numbers import Integral
from time import perf_counter
from typing import Any, Self

import numpy as np
from numpy import ndarray
from sklearn import model_selection
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring

from fitdoctor.model_selection.candidates import has_callbacks
from fitdoctor.model_selection.scoring import SweepScores, parse_scoring, score_sweep
from fitdoctor.model_selection.splits import make_folds
from fitdoctor.model_selection.sweep import Candidates, make_shared_sweep

# These are known to accept `sample_weight`. A weighted search with any other scorer is delegated to scikit-learn.
_WEIGHTED_SCORERS = (
    None,
    "accuracy",
    "balanced_accuracy",
    "f1",
    "neg_log_loss",
    "neg_mean_squared_error",
    "r2",
    "roc_auc",
)


class GridSearchCV(model_selection.GridSearchCV):
    """Exhaustive search over a parameter grid, with the arguments and results of scikit-learn's `GridSearchCV`.

    A fitdoctor estimator, alone or at the end of a `Pipeline`, shares work between candidates and folds, and uses
    all cores whatever `n_jobs` is. The search of any other estimator is delegated to scikit-learn.

    Parameters
    ----------
    estimator : estimator
        The estimator or pipeline to tune.
    param_grid : dict or list of dict
        The values to try for each parameter name.
    scoring : str, callable, list or dict, default=None
        The scorer or scorers. None uses the estimator's `score` method.
    refit : bool, str or callable, default=True
        Whether to refit the best candidate to all rows. With several scorers, the name of the one that selects it.
    cv : int, splitter or iterable, default=None
        The splits. None is 5-fold, stratified for a classifier.
    error_score : "raise" or float, default=np.nan
        The score of a failed fit.
    return_train_score : bool, default=False
        Whether `cv_results_` includes training scores.
    n_jobs, pre_dispatch, verbose
        As in scikit-learn. A shared search ignores the first two, and prints one line for `verbose`.

    Attributes
    ----------
    cv_results_ : dict
        The parameters, scores, ranks and times of every candidate.
    best_estimator_ : estimator
        The refitted estimator, to which `predict` and its relatives delegate.
    best_params_ : dict
    best_score_ : float
    best_index_ : int
        The parameters, mean test score and index in `cv_results_` of the best candidate.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fitdoctor import GridSearchCV, Ridge
    >>> X, y = load_diabetes(return_X_y=True)
    >>> GridSearchCV(Ridge(), {"alpha": [0.01, 1, 100]}).fit(X, y).best_params_
    {'alpha': 0.01}
    """

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Score every candidate on every split, then refit the best to all rows.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
        **params
            `groups` for the splitter, and parameters for the estimator's `fit`, such as `sample_weight`.

        Returns
        -------
        self : GridSearchCV
        """
        fit_params = {name: value for name, value in params.items() if name != "groups"}
        candidates = list(model_selection.ParameterGrid(self.param_grid))
        scorings = parse_scoring(self.scoring, self.error_score)
        is_weighted = fit_params.get("sample_weight") is not None
        can_score = scorings and (not is_weighted or all(each in _WEIGHTED_SCORERS for each in scorings.values()))
        can_share = can_score and not has_callbacks(self)
        sweep = make_shared_sweep(self.estimator, candidates, X, y, fit_params) if can_share else None
        if sweep is None:
            return super().fit(X, y, **params)
        scorers = {name: check_scoring(self.estimator, scoring) for name, scoring in scorings.items()}
        folds = make_folds(self.cv, sweep.X, sweep.y, params.get("groups"), is_classifier(self.estimator))
        if self.verbose:
            print(f"Fitting {len(folds)} folds for each of {len(candidates)} candidates")
        scores = score_sweep(sweep, folds, scorings, self.return_train_score, self.error_score, is_weighted)
        has_named_scorers = isinstance(self.scoring, list | tuple | set | dict)
        self.scorer_ = scorers if has_named_scorers else scorers["score"]
        self.multimetric_, self.n_splits_ = has_named_scorers or scores.callable_returned_dict, len(folds)
        self.cv_results_ = _build_cv_results(candidates, scores)
        if self.refit or not self.multimetric_:
            self._select_best_candidate(list(scores.test))
        if self.refit:
            start_time = perf_counter()
            self.best_estimator_ = sweep.refit(self.best_index_)
            self.refit_time_ = perf_counter() - start_time
            if hasattr(self.best_estimator_, "feature_names_in_"):
                self.feature_names_in_ = self.best_estimator_.feature_names_in_
        return self

    def _select_best_candidate(self, scorer_names: list[str]) -> None:
        if callable(self.refit):
            self.best_index_ = self.refit(self.cv_results_)
            if not isinstance(self.best_index_, Integral):
                raise TypeError("best_index_ returned is not an integer")
            if not 0 <= int(self.best_index_) < len(self.cv_results_["params"]):
                raise IndexError("best_index_ index out of range")
        else:
            name = self.refit if self.multimetric_ else "score"
            if name not in scorer_names:
                raise ValueError(
                    f"For multi-metric scoring, refit must be one of {scorer_names}, a callable or False. Got {name!r}."
                )
            self.best_index_ = self.cv_results_[f"rank_test_{name}"].argmin()
            self.best_score_ = self.cv_results_[f"mean_test_{name}"][self.best_index_]
        self.best_params_ = self.cv_results_["params"][self.best_index_]


def _build_cv_results(candidates: Candidates, scores: SweepScores) -> dict[str, Any]:
    results = _summarize_splits("fit_time", scores.fit_time) | _summarize_splits("score_time", scores.score_time)
    for name in dict.fromkeys(name for candidate in candidates for name in candidate):
        results[f"param_{name}"] = _build_parameter_column(candidates, name)
    results["params"] = candidates
    subsets = {"test": scores.test} | ({"train": scores.train} if scores.train else {})
    for name in scores.test:
        for subset, subset_scores in subsets.items():
            key = f"{subset}_{name}"
            results |= {f"split{index}_{key}": column for index, column in enumerate(subset_scores[name].T)}
            results |= _summarize_splits(key, subset_scores[name])
            means = results[f"mean_{key}"]
            if not np.isfinite(means).all():
                warnings.warn(f"One or more of the {subset} scores are non-finite: {means}", stacklevel=3)
            if subset == "test":
                losses = np.where(np.isnan(means), np.inf, -means)
                results[f"rank_{key}"] = (1 + np.searchsorted(np.sort(losses), losses)).astype(np.int32)
    return results


def _summarize_splits(key: str, values: ndarray) -> dict[str, Any]:
    return {f"mean_{key}": values.mean(axis=1), f"std_{key}": values.std(axis=1)}


def _build_parameter_column(candidates: Candidates, name: str) -> ndarray:
    """Return each candidate's value of the parameter `name`, masked where the candidate does not set it."""
    values = {index: candidate[name] for index, candidate in enumerate(candidates) if name in candidate}
    is_numeric = all(isinstance(value, int | float | np.number) for value in values.values())
    column = np.ma.masked_all(len(candidates), np.array(list(values.values())).dtype if is_numeric else object)
    for index, value in values.items():
        column[index] = value
    return column
