"""The test error: predictions for rows that had no part in model selection, and an interval for the saved model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import exp, inf, sqrt

import numpy as np

from fitdoctor.diagnosis.analysis.learning_curve import LearningCurveAnalysis
from fitdoctor.diagnosis.data.dataset import Dataset
from fitdoctor.diagnosis.data.splits import (
    DataSplits,
    Split,
    assign_time_blocks,
    concatenate_held_out,
    make_inner_folds,
)
from fitdoctor.diagnosis.metrics.bootstrap import PairedBootstrap
from fitdoctor.diagnosis.results import Estimate
from fitdoctor.diagnosis.search.cross_validation import CrossValidator
from fitdoctor.diagnosis.search.fit_context import map_fits
from fitdoctor.diagnosis.search.fitted_model import FittedModel
from fitdoctor.diagnosis.search.predictions import HeldOutPredictions, compute_constant_losses
from fitdoctor.diagnosis.search.selection import ModelSelection, select_simplest
from fitdoctor.diagnosis.search.trial import Candidate, Trial, get_error, select_best_trial

_TESTED_TRAIN_FRACTION = 0.8  # of the saved model's rows, to which the tested model is fitted
# Folds share training rows, so their errors are correlated in a way that the losses do not show.
_NESTED_INFLATION = 1.1
_PERIOD_COUNT = 6  # into which the validation and test rows are divided, to measure the variation between periods
# Standard deviations of that variation below and above. Drift raises the error more often than it lowers it.
_PERIOD_MARGINS = (1.5, 2.5)
# The gain from refitting to all rows is itself a forecast, and often too low.
_REFIT_GAIN_FACTOR = 1.5
_MAX_LEVERAGE = 0.9  # the formulas that use it have a pole at 1
# The note mentions a validation error that lies outside the test error's interval by more than this ratio.
_MAX_DISCREPANCY_RATIO = 1.2

_METHOD_NOTES = {
    "held_out": "Measured on {rows:,} rows that were held back from every choice.",
    "nested": "Measured on all {rows:,} rows by nested cross-validation, as there are too few to hold some back.",
    "later_rows": "Measured on the latest {rows:,} rows, predicted from those before them.",
    "test_file": "Measured on the {rows:,} test rows that you gave.",
    "validation_file": (
        "Measured on the {rows:,} validation rows that you gave. They also selected the model, so the error on new "
        "rows may be higher: measure it with --test."
    ),
}


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The selected model's predictions for the test rows."""

    method: str  # as in `Results.test_method`
    held_out: HeldOutPredictions
    indices: np.ndarray | None  # of the test rows in the dataset; None for the user's test rows
    constant_error: float
    # Fits of the selected model, each with rows that it was not fitted to, for permutation importance.
    held_out_fits: list[tuple[FittedModel, Dataset]]


def evaluate_model(selection: ModelSelection, splits: DataSplits) -> Evaluation | None:
    """Predict the test rows of `splits`, or else use nested cross-validation. Return None if a refit fails."""
    if not splits.tests:
        return _evaluate_nested(selection, splits)
    fits = _refit_on_splits(selection, splits.tests)
    if len(fits) < len(splits.tests):
        return None
    return _evaluate_fits(selection, splits, fits, [train for train, _ in splits.tests])


def evaluate_on_test_dataset(
    selection: ModelSelection, splits: DataSplits, final_model: FittedModel, test_dataset: Dataset
) -> Evaluation:
    """Predict the user's own test rows with the final model."""
    return _evaluate_fits(selection, splits, [(final_model, test_dataset)], [splits.order])


def _refit_on_splits(selection: ModelSelection, splits: list[Split]) -> list[tuple[FittedModel, Dataset]]:
    """Return the selected model's fit to each split, with its held-out rows. A fit that fails is omitted."""
    models = map_fits(selection.try_refit, [train for train, _ in splits], selection.trial.family)
    dataset = selection.validator.dataset
    return [(model, dataset.take_rows(test)) for model, (_, test) in zip(models, splits, strict=True) if model]


def _evaluate_fits(
    selection: ModelSelection, splits: DataSplits, fits: list[tuple[FittedModel, Dataset]], train_sets: list[np.ndarray]
) -> Evaluation:
    dataset = selection.validator.dataset
    parts, constant_losses = [], []
    for (model, test), train in zip(fits, train_sets, strict=True):
        outputs = model.compute_outputs(test.get_features(model.family.encoding))
        parts.append(HeldOutPredictions.from_outputs(outputs, selection.calibration, test))
        constant_losses.append(compute_constant_losses(dataset.take_rows(train), test))
    constant_error = dataset.metric.compute_error(np.concatenate(constant_losses))
    indices = concatenate_held_out(splits.tests) if splits.tests else None
    return Evaluation(splits.method, HeldOutPredictions.concatenate(parts), indices, constant_error, fits)


def _evaluate_nested(selection: ModelSelection, splits: DataSplits) -> Evaluation:
    """Predict each fold with the candidate that is selected, and calibrated, on the other folds alone."""
    validator, trial, preserve_labels = selection.validator, selection.trial, selection.options.is_model_fixed
    dataset, folds = validator.dataset, validator.folds
    fold_indices = np.repeat(np.arange(len(folds)), [len(validation) for _, validation in folds])
    contested_trials = _find_contested_trials(selection)
    is_contested = len(contested_trials) > 1 and len(folds) >= 3
    inner_trials = list(_select_on_inner_folds(validator, contested_trials)) if is_contested else []
    inner_trials = inner_trials or [trial.select_rows(fold_indices != index) for index in range(len(folds))]
    parts = []
    for index, inner_trial in enumerate(inner_trials):
        [outer_trial] = validator.evaluate(inner_trial.family, [inner_trial.settings])
        calibration = inner_trial.get_calibration(preserve_labels or trial.family.context.plan.is_tiny)
        outputs = outer_trial.outputs[fold_indices == index]
        parts.append(HeldOutPredictions.from_outputs(outputs, calibration, dataset, folds[index][1]))
    has_importances = len(dataset.columns) >= 2 and not trial.family.context.plan.is_tiny
    fits = _refit_on_splits(selection, folds[:3]) if has_importances else []
    held_out = HeldOutPredictions.concatenate(parts)
    return Evaluation(splits.method, held_out, validator.validation_indices, validator.constant_error, fits)


def _find_contested_trials(selection: ModelSelection) -> list[Trial]:
    """Return the selected trial, and those that another sample could have selected. A slow family gets only one."""
    leader, bootstrap = min(selection.eligible_trials, key=get_error), selection.validator.bootstrap
    close_trials = [
        trial
        for trial in selection.eligible_trials
        # A difference that rests on one outlier is never significant, however large.
        if (trial.is_classifier or trial.error <= 3 * leader.error)
        and bootstrap.estimate_win_probability(leader.losses, trial.losses) < 0.97
    ]

    def is_contested(trial: Trial) -> bool:
        siblings = (other for other in close_trials if other.family is trial.family)
        return trial is not selection.trial and (not trial.family.is_slow or trial is select_best_trial(siblings))

    return [selection.trial, *filter(is_contested, close_trials)]


def _select_on_inner_folds(validator: CrossValidator, trials: list[Trial]) -> Iterator[Trial]:
    """Yield for each outer fold the inner trial that is selected when that fold is neither fitted nor scored."""
    dataset, fold_sizes = validator.dataset, [len(validation) for _, validation in validator.folds]
    inner_folds = make_inner_folds(validator.folds)
    inner = validator.with_folds([split for _, _, split in inner_folds])
    inner.schedule_trials(Candidate(trial.family, trial.settings) for trial in trials)
    settings_lists = defaultdict(list)
    for trial in trials:
        settings_lists[trial.family].append(trial.settings)
    groups = map_fits(lambda item: inner.try_evaluate(*item), list(settings_lists.items()), trials[0].family)
    trials_by_family = list(filter(None, groups))
    if not trials_by_family:
        return
    # Each inner fit omits two folds. A validation row from one of them serves the other as its outer fold.
    outer_indices = np.concatenate([np.repeat([k, j], [fold_sizes[j], fold_sizes[k]]) for j, k, _ in inner_folds])
    for index in range(len(fold_sizes)):
        mask = outer_indices == index
        best_trials = [select_best_trial(trial.select_rows(mask) for trial in group) for group in trials_by_family]
        bootstrap = PairedBootstrap(dataset.groups[inner.validation_indices[mask]], dataset.metric)
        yield select_simplest(best_trials, bootstrap, validator.constant_error)


def estimate_test_error(
    evaluation: Evaluation, trial: Trial, final_model: FittedModel, learning: LearningCurveAnalysis
) -> tuple[Estimate, str]:
    """Return the test error with an interval for the saved model, and a note on how it was measured.

    The lower bound allows for what the saved model gains from being fitted to all rows. For least squares with mean
    leverage h, and Gaussian features and noise, the squared error is the noise variance over 1 - h, and its
    cross-validated estimate has (1 + h) / (1 - h) times the variance that independent rows would give.
    """
    method, held_out = evaluation.method, evaluation.held_out
    coefficient_count = _count_regression_coefficients(final_model)
    leverage = _estimate_leverage(trial, coefficient_count)
    nested_inflation = max(_NESTED_INFLATION, sqrt((1 + leverage) / (1 - leverage)))
    inflation = nested_inflation if method == "nested" else 1.0
    extra_variance = trial.metric.estimate_extra_variance(held_out.y, held_out.labels)
    extra_variance += _estimate_crossed_variance(evaluation, learning.validator.dataset)
    error = PairedBootstrap(held_out.groups, trial.metric).estimate_error(held_out.losses, inflation, extra_variance)
    note = _describe_method(method, len(held_out.y), error, trial)
    if method in ("test_file", "validation_file"):
        return error, note
    if method == "later_rows":
        error = _add_period_variation(error, evaluation, trial, learning.validator)

    refit_gain = learning.estimate_gain(round(_TESTED_TRAIN_FRACTION * learning.row_count), learning.row_count).value
    low = max(error.low - _REFIT_GAIN_FACTOR * max(refit_gain, 0.0), error.low / 2)
    if coefficient_count < trial.train_row_count:
        refit_error_ratio = sqrt((1 - leverage) / (1 - _TESTED_TRAIN_FRACTION * leverage))
        low = min(low, refit_error_ratio * error.low)
        if refit_error_ratio < 0.9:
            note += " With so few rows for each feature, the saved model, which has them all, should do clearly better."
    return Estimate(error.value, low, error.high), note


def _estimate_crossed_variance(evaluation: Evaluation, dataset: Dataset) -> float:
    """Return the variance of the mean loss from crossed groups, which a bootstrap of the main groups omits."""
    if dataset.crossed_groups is None or evaluation.indices is None:
        return 0.0
    deviations = evaluation.held_out.losses - evaluation.held_out.losses.mean()
    sums = [np.bincount(labels, deviations) for labels in dataset.crossed_groups[evaluation.indices].T]
    return (
        sum(max(0.0, group_sums @ group_sums - deviations @ deviations) for group_sums in sums) / len(deviations) ** 2
    )


def _add_period_variation(error: Estimate, evaluation: Evaluation, trial: Trial, validator: CrossValidator) -> Estimate:
    """Add to the interval the variation of the log error between periods.

    The lower bound takes only what exceeds their sampling error. The upper bound takes all of it, since so few periods
    can agree by chance.
    """
    assert validator.dataset.time is not None
    assert evaluation.indices is not None
    time = validator.dataset.time[np.concatenate([validator.validation_indices, evaluation.indices])]
    losses, periods = (
        np.concatenate([trial.losses, evaluation.held_out.losses]),
        assign_time_blocks(time, _PERIOD_COUNT),
    )
    period_losses = [losses[periods == period] for period in np.unique(periods)]
    means = np.array([[part.mean(), part.mean() + part.std() / sqrt(len(part))] for part in period_losses])
    errors = trial.metric.transform_mean_loss(means)
    if len(errors) < 2 or not (error.low > 0 and errors.min() > 0):
        return error
    log_errors, shifted_log_errors = np.log(errors).T
    variance = log_errors.var(ddof=1)
    excess_variance = max(0.0, variance - np.square(shifted_log_errors - log_errors).mean())
    margins = np.sqrt([excess_variance, variance]) * _PERIOD_MARGINS
    low, high = np.hypot(np.log([error.low / error.value, error.high / error.value]), margins)
    return Estimate(
        error.value, error.value / exp(low), min(error.value * exp(high), 1 if trial.metric.is_rate else inf)
    )


def _count_regression_coefficients(model: FittedModel) -> int:
    """Return the number of coefficients of a linear regression, with the intercept, or 0 for any other model."""
    estimator = getattr(model.pipeline[-1], "regressor_", model.pipeline[-1])
    # A learned kernel's features depend on the target, which the formulas for leverage do not allow.
    is_linear = hasattr(estimator, "coef_") and not hasattr(estimator, "kernel_")
    return estimator.coef_.size + 1 if model.output_kind is None and is_linear else 0


def _estimate_leverage(trial: Trial, coefficient_count: int) -> float:
    """Estimate the mean leverage as the relative generalization gap, bounded by the coefficients per row."""
    if not coefficient_count or not trial.error:
        return 0.0
    coefficients_per_row = coefficient_count / trial.train_row_count
    max_leverage = min(coefficients_per_row, 1 / coefficients_per_row, _MAX_LEVERAGE)
    return max(0.0, min(1 - trial.train_error / trial.error, max_leverage))


def _describe_method(method: str, row_count: int, test_error: Estimate, trial: Trial) -> str:
    note = _METHOD_NOTES[method].format(rows=row_count)
    is_consistent = test_error.low / _MAX_DISCREPANCY_RATIO <= trial.error <= test_error.high * _MAX_DISCREPANCY_RATIO
    if is_consistent or not test_error.value or method == "nested":
        return note
    cause = "a few hard rows weigh heavily" if method == "held_out" else "the test rows may be unlike the others"
    return f"{note} The validation rows gave {trial.metric.format_error(trial.error)}, so {cause}."
