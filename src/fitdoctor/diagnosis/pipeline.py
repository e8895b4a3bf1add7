"""The steps of a diagnosis, in order."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from math import inf
from typing import Any, NamedTuple

import polars as pl

from fitdoctor.diagnosis.analysis.baselines import compare_with_baselines, summarize_over_time
from fitdoctor.diagnosis.analysis.code_generation import generate_code
from fitdoctor.diagnosis.analysis.data_remedies import evaluate_data_remedies
from fitdoctor.diagnosis.analysis.effects import compute_effects
from fitdoctor.diagnosis.analysis.error_analysis import (
    compute_calibration_curve,
    compute_confusion_matrix,
    summarize_residuals,
)
from fitdoctor.diagnosis.analysis.evaluation import (
    Evaluation,
    estimate_test_error,
    evaluate_model,
    evaluate_on_test_dataset,
)
from fitdoctor.diagnosis.analysis.feature_screening import add_derived_features
from fitdoctor.diagnosis.analysis.fit_plots import compute_decision_boundary, compute_fitted_curves
from fitdoctor.diagnosis.analysis.importance import compute_importances, extract_equation
from fitdoctor.diagnosis.analysis.leaderboard import build_leaderboard, summarize_model, summarize_sampling
from fitdoctor.diagnosis.analysis.learning_curve import (
    LearningCurveAnalysis,
    list_curve_candidates,
    measure_learning_curve,
)
from fitdoctor.diagnosis.analysis.overlap import report_test_overlap
from fitdoctor.diagnosis.analysis.remedies import evaluate_remedies, rank_remedies
from fitdoctor.diagnosis.analysis.saved_model import build_predictor, report_stored_data
from fitdoctor.diagnosis.analysis.scope import analyze_scope
from fitdoctor.diagnosis.analysis.scores import estimate_metrics, report_unmet_requirement, summarize_decision
from fitdoctor.diagnosis.analysis.segments import find_weak_segments
from fitdoctor.diagnosis.analysis.suspect_labels import build_out_of_fold_table, drop_suspect_rows, predict_out_of_fold
from fitdoctor.diagnosis.analysis.validation_curves import build_validation_curves, build_validation_surface
from fitdoctor.diagnosis.analysis.verdict import BiasVarianceAnalysis
from fitdoctor.diagnosis.checks.registry import report_findings, run_data_checks
from fitdoctor.diagnosis.data.loading import DataSource
from fitdoctor.diagnosis.data.preparation import PreparedData, prepare_data
from fitdoctor.diagnosis.data.splits import DataSplits, make_splits
from fitdoctor.diagnosis.data.target import report_task_choice
from fitdoctor.diagnosis.options import Options
from fitdoctor.diagnosis.plan import ComputePlan, ProgressCallback, ProgressTracker
from fitdoctor.diagnosis.results import Remedy, RemedyName, Results
from fitdoctor.diagnosis.search.check_models import BaselineTrainer, SelectedModelEvaluation
from fitdoctor.diagnosis.search.fit_context import limit_library_threads, run_steps, suppress_fit_warnings
from fitdoctor.diagnosis.search.fitted_model import FittedModel
from fitdoctor.diagnosis.search.selection import ModelSelection, make_cross_validator, select_model
from fitdoctor.diagnosis.search.trial import Trial, get_error
from fitdoctor.errors import InputError, NoOptimumError
from fitdoctor.numerics.distributed.cluster import Cluster
from fitdoctor.numerics.runtime.memory import release_freed_memory
from fitdoctor.numerics.runtime.threads import limit_threads
from fitdoctor.predictor import Predictor

_MAX_PLOTTED_ROWS = 3000


def run_diagnosis(
    source: DataSource,
    options: Options,
    cluster: Cluster | None = None,
    progress: ProgressCallback = lambda stage: None,
) -> tuple[Results, Predictor, pl.DataFrame]:
    """Diagnose `source`, and return the results, the final model and the out-of-fold table."""
    with suppress_fit_warnings(), limit_threads(source.thread_limit) if source.thread_limit else nullcontext():
        tracker = ProgressTracker(progress)
        data = prepare_data(source, options, tracker)
        try:
            with limit_library_threads(len(data.dataset)):
                return _diagnose_data(source, data, options, cluster, tracker)
        except NoOptimumError as error:
            raise InputError(str(error)) from error


class _SelectionFits(NamedTuple):
    """What is measured by refitting the selected model."""

    remedy_trials: dict[RemedyName, list[Trial]]
    data_remedies: list[Remedy]
    learning: LearningCurveAnalysis
    final_model: FittedModel
    evaluation: Evaluation


def _refit_selection(
    selection: ModelSelection, data: PreparedData, splits: DataSplits, progress: ProgressTracker
) -> _SelectionFits | None:
    """Return None if the final model, or one that measures its test error, cannot be fitted."""
    validator, trial, test_dataset = selection.validator, selection.trial, data.test_dataset

    def make_step(stage: str, percent: int, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        def run_step() -> Any:
            progress(stage, percent)
            return function(*arguments)

        return run_step

    # Announced first, so that all these fits share their passes or start on the cluster.
    validator.schedule_trials(list_curve_candidates(validator, trial))
    validator.schedule_refits(trial)
    remedy_trials, data_remedies, learning, final_model, evaluation = run_steps(
        trial.family,
        make_step("Trying remedies", 55, evaluate_remedies, selection),
        partial(evaluate_data_remedies, selection, data),
        make_step("Measuring the learning curve", 60, measure_learning_curve, validator, trial),
        make_step("Fitting the final model", 70, selection.try_refit, splits.order),
        make_step(
            "Measuring the test error", 75, lambda: evaluate_model(selection, splits) if test_dataset is None else None
        ),
    )
    if final_model and test_dataset is not None:
        evaluation = evaluate_on_test_dataset(selection, splits, final_model, test_dataset)
    return (
        final_model and evaluation and _SelectionFits(remedy_trials, data_remedies, learning, final_model, evaluation)
    )


def _diagnose_data(
    source: DataSource, data: PreparedData, options: Options, cluster: Cluster | None, progress: ProgressTracker
) -> tuple[Results, Predictor, pl.DataFrame]:
    validation_row_count = len(data.dataset) - data.dataset.train_row_count
    plan = ComputePlan(
        data.row_count, options.effort, int(options.seed), data.sample is not None, validation_row_count, options.device
    )
    progress("Checking for identifiers, duplicates, leakage and time order", 3)
    data, checks = run_data_checks(data, options, plan, BaselineTrainer(plan))
    _ = data.test_dataset  # raises for a missing column, which should not wait for the search
    splits = make_splits(data, plan)
    progress("Screening derived features", 5)
    data = add_derived_features(data, splits.folds, options, plan)
    if options.drop_suspects:
        progress("Finding suspect labels", 7)
        splits = drop_suspect_rows(data.dataset, splits, plan)
    validator = make_cross_validator(data, splits, cluster, progress)
    selection = select_model(data, validator, options, plan, progress)
    while not (fits := _refit_selection(selection, data, splits, progress)):
        selection = selection.select_next_best()
    remedy_trials, data_remedies, learning, final_model, evaluation = fits
    dataset, trial, calibration = data.dataset, selection.trial, selection.calibration
    test_error, test_note = estimate_test_error(evaluation, trial, final_model, learning)
    baselines, baseline_note = compare_with_baselines(data, splits, evaluation)
    scope = analyze_scope(data, splits, selection, test_error, plan)
    split_findings = [*scope.findings, *report_test_overlap(data, evaluation.held_out)]

    # A named model is also compared with the best that each remedy made of it.
    remedied = [min(trials, key=get_error) for trials in remedy_trials.values() if selection.is_named]
    reference_trials = list(dict.fromkeys([trial, *selection.finalists, *remedied]))
    forecast_error = min(baseline.error for baseline in baselines) if baseline_note else inf
    analysis = BiasVarianceAnalysis(
        validator,
        reference_trials,
        options.goal,
        test_error,
        evaluation.constant_error,
        scope.has_signal,
        forecast_error,
    )
    verdict = analysis.classify_trial(trial, learning)
    sampling, sampling_findings = summarize_sampling(selection, data.sample)

    release_freed_memory()  # that of the fits, which the analysis and the report would add to
    progress("Measuring column importance, and finding suspect labels", 88)
    out_of_fold, importances = run_steps(
        trial.family,
        partial(predict_out_of_fold, selection, splits, evaluation.held_out),
        partial(compute_importances, evaluation.held_out_fits, calibration, plan.seed),
    )
    progress("Finding weak segments", 95)
    segments = find_weak_segments(selection, out_of_fold, learning)
    check_evaluation = SelectedModelEvaluation(trial, validator, test_error.value, plan)
    plotted_rows = dataset.take_rows(splits.order[:_MAX_PLOTTED_ROWS])
    metrics = estimate_metrics(evaluation.held_out, test_error)
    fit_findings = [
        *final_model.report_convergence(),
        *validator.report_failures(),
        *report_stored_data(data, final_model),
        *report_task_choice(dataset, options),
        *report_unmet_requirement(dataset.metric.decision, metrics),
    ]
    typed_source = source.declare_types(data.declared_types)
    results = Results(
        task=dataset.metric.task,
        target=dataset.target_name,
        rows=plan.row_count,
        metric=dataset.metric.name,
        model=summarize_model(selection),
        test_error=test_error,
        test_rows=len(evaluation.held_out.y),
        test_method=splits.method,
        test_note=test_note,
        constant_error=evaluation.constant_error,
        verdict=verdict,
        explanation=analysis.explain_verdict(verdict, trial),
        train_error=trial.train_error,
        validation_error=trial.error,
        floor=analysis.reference_error,
        remedies=rank_remedies(selection, data, remedy_trials, data_remedies, learning, verdict),
        forecast=() if verdict == "too_few_rows" else learning.make_forecasts(),
        current_forecast=None if verdict == "too_few_rows" else learning.make_forecast(1),
        goal=None if options.goal is None else learning.evaluate_goal(float(options.goal), test_error.value),
        findings=report_findings(
            checks,
            data,
            check_evaluation,
            extra=[*selection.findings, *sampling_findings, *fit_findings, *split_findings],
        ),
        contenders=build_leaderboard(selection, analysis, verdict),
        columns=data.describe_columns(),
        classes=dataset.class_names,
        threshold=calibration.threshold if calibration and dataset.metric.sets_thresholds(2) else None,
        learning_curve=learning.curve if len(learning.trials) > 1 else None,
        validation_curves=build_validation_curves(selection),
        surface=build_validation_surface(selection.search.rungs[0]),
        metrics=metrics,
        decision=summarize_decision(evaluation.held_out, calibration),
        residuals=summarize_residuals(evaluation.held_out),
        confusion=compute_confusion_matrix(evaluation.held_out),
        calibration=compute_calibration_curve(evaluation.held_out),
        importances=importances,
        effects=compute_effects(final_model, calibration, plotted_rows, importances),
        segments=segments,
        equation=extract_equation(final_model, calibration, plotted_rows),
        one_feature=compute_fitted_curves(final_model, calibration, plotted_rows),
        boundary=compute_decision_boundary(final_model, calibration, dataset, plotted_rows),
        sampling=sampling,
        code="" if data.history else generate_code(final_model, dataset, typed_source, data.weight_column),
        effort=options.effort,
        seed=plan.seed,
        test_scope=scope.scope,
        other_errors=scope.other_errors,
        model_rows=learning.row_count,
        baselines=baselines,
        baseline_note=baseline_note,
        time_series=summarize_over_time(data, evaluation),
    )
    return (
        results,
        build_predictor(data, selection, final_model, evaluation, test_error.value),
        build_out_of_fold_table(selection, out_of_fold),
    )
