"""Scores of a sweep, equal to scikit-learn's but without predicting or validating anything twice."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from sklearn.base import is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import get_scorer

from fitdoctor.model_selection.fitted_candidate import FittedCandidate, SquaredErrors
from fitdoctor.model_selection.splits import Fold, take_rows
from fitdoctor.model_selection.sweep import Sweep
from fitdoctor.numerics.distributed.cluster import get_joblib_cluster

# Computing these takes less time than scikit-learn's validation of their input.
_SCORES_FROM_SQUARED_ERRORS: dict[str, Callable[[SquaredErrors], ndarray]] = {
    "r2": lambda errors: 1 - errors.model / errors.constant,
    "neg_mean_squared_error": lambda errors: -errors.model,
    "neg_root_mean_squared_error": lambda errors: -np.sqrt(errors.model),
}
# The class that `make_scorer` returns. Its instances use only the outputs of a model.
_SKLEARN_SCORER = type(get_scorer("accuracy"))


class SweepScores(NamedTuple):
    """Arrays of shape (n_candidates, n_splits). The scores are keyed by the scorer's name."""

    test: dict[str, ndarray]
    train: dict[str, ndarray]
    fit_time: ndarray
    score_time: ndarray
    callable_returned_dict: bool
    # By candidate and then by split. None for a failed fit, or unless they are requested.
    estimators: list[Any]


class _FitScores(NamedTuple):
    test: dict[str, float]
    train: dict[str, float]
    fit_time: float
    score_time: float
    estimator: Any = None


def parse_scoring(scoring: Any, error_score: Any) -> dict[str, Any]:
    """Return each scoring by name, or {} for invalid arguments, for which scikit-learn raises its own error."""
    if isinstance(error_score, str) and error_score != "raise":
        return {}
    if scoring is None or isinstance(scoring, str) or callable(scoring):
        return {"score": scoring}
    if isinstance(scoring, list | tuple | set) and len(set(scoring)) == len(scoring):
        scoring = {name: name for name in scoring}
    return scoring if isinstance(scoring, dict) and all(isinstance(name, str) for name in scoring) else {}


def score_sweep(
    sweep: Sweep,
    folds: Sequence[Fold],
    scorings: Mapping[str, Any],
    return_train_score: bool,
    error_score: Any,
    is_weighted: bool = False,
    return_estimator: bool = False,
) -> SweepScores:
    """Run and score `sweep`. Each value of `scorings` is None, the name of a scorer, or a callable."""
    evaluate = partial(_score_fit, scorings, return_train_score, error_score, is_weighted, return_estimator)
    results_by_candidate = sweep.run(folds, evaluate, get_joblib_cluster())
    results = [result for candidate_results in results_by_candidate for result in candidate_results]
    _report_failed_fits([result for result in results if isinstance(result, Exception)], len(results), error_score)
    fits = [_FitScores({}, {}, 0.0, 0.0) if isinstance(result, Exception) else result for result in results]
    returned_names = dict.fromkeys(name for fit in fits for name in fit.test)
    callable_returned_dict = not returned_names.keys() <= scorings.keys()
    names = returned_names if callable_returned_dict else scorings

    def to_array(values: list[Any]) -> ndarray:
        return np.array(values, float).reshape(len(results_by_candidate), -1)

    def collect_scores(scores: list[dict[str, float]]) -> dict[str, ndarray]:
        return {name: to_array([score.get(name, error_score) for score in scores]) for name in names}

    return SweepScores(
        collect_scores([fit.test for fit in fits]),
        collect_scores([fit.train for fit in fits]) if return_train_score else {},
        to_array([fit.fit_time for fit in fits]),
        to_array([fit.score_time for fit in fits]),
        callable_returned_dict,
        [fit.estimator for fit in fits],
    )


def _score_fit(
    scorings: Mapping[str, Any],
    return_train_score: bool,
    error_score: Any,
    is_weighted: bool,
    return_estimator: bool,
    sweep: Sweep,
    fit: FittedCandidate,
) -> _FitScores:
    def score_rows(indices: ndarray) -> dict[str, float]:
        scores: dict[str, float] = {}
        for name, scoring in scorings.items():
            try:
                score = _compute_score(sweep, fit, indices, scoring, is_weighted)
            except Exception as error:
                if error_score == "raise":
                    raise
                warnings.warn(f"Scoring failed, so this score is set to {error_score}: {error!r}", stacklevel=2)
            else:
                scores.update(score if isinstance(score, dict) else {name: score})
        return scores

    start_time = perf_counter()
    test_scores = score_rows(fit.test)
    score_time = perf_counter() - start_time
    train_scores = score_rows(fit.train) if return_train_score else {}
    estimator = fit.get_estimator() if return_estimator else None
    return _FitScores(test_scores, train_scores, fit.fit_time, score_time, estimator)


def _compute_score(sweep: Sweep, fit: FittedCandidate, indices: ndarray, scoring: Any, is_weighted: bool) -> Any:
    if not isinstance(scoring, str | _SKLEARN_SCORER | None):
        return scoring(fit.get_estimator(), sweep.select_rows(sweep.X, indices, fit.train), take_rows(sweep.y, indices))
    y, scoring = sweep.y_array, scoring or ("accuracy" if is_classifier(fit.model) else "r2")
    score_params = {}
    if is_weighted and sweep.sample_weight is not None:
        score_params["sample_weight"] = sweep.sample_weight[indices]
    elif scoring == "accuracy" and y.ndim == 1 and hasattr(fit.model, "classes_"):
        return np.count_nonzero(fit.call_method("predict", indices) == y[indices]) / len(indices)
    elif scoring in _SCORES_FROM_SQUARED_ERRORS and y.dtype.kind in "fiu":
        errors = fit.get_squared_errors(indices)
        if errors is None:
            y_true = y[indices].reshape(len(indices), -1).astype(float)
            residuals = fit.call_method("predict", indices).reshape(y_true.shape) - y_true
            errors = SquaredErrors(np.mean(residuals**2, axis=0), y_true.var(axis=0))
        if all(errors.constant.tolist()):
            return fmean(_SCORES_FROM_SQUARED_ERRORS[scoring](errors).tolist())
    scorer = get_scorer(scoring)
    return scorer(fit.get_scorer_model(), fit.get_scorer_input(indices), take_rows(sweep.y, indices), **score_params)


def _report_failed_fits(errors: list[Exception], fit_count: int, error_score: Any) -> None:
    if not errors:
        return
    if error_score == "raise":
        raise errors[0]
    causes = "\n".join(f"{count} x {cause}" for cause, count in Counter(map(repr, errors)).items())
    if len(errors) == fit_count:
        raise ValueError(f"All the {fit_count} fits failed:\n{causes}") from errors[0]
    message = f"{len(errors)} fits failed out of a total of {fit_count}, and score {error_score}:\n{causes}"
    warnings.warn(message, FitFailedWarning, stacklevel=4)
