"""Cross-validation in this process. Each fold is encoded once, and each candidate is fitted once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from math import sqrt
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fitdoctor.diagnosis.data.dataset import Dataset
from fitdoctor.diagnosis.data.splits import Split
from fitdoctor.diagnosis.families import FamilyContext, ModelFamily
from fitdoctor.diagnosis.families.base import Member
from fitdoctor.diagnosis.families.search_space import Settings, make_settings_key
from fitdoctor.diagnosis.metrics import Metric
from fitdoctor.diagnosis.metrics.bootstrap import PairedBootstrap
from fitdoctor.diagnosis.metrics.weights import rescale_weights, take_weights
from fitdoctor.diagnosis.plan import ComputePlan
from fitdoctor.diagnosis.results import Finding
from fitdoctor.diagnosis.search.early_stopping import predict_with_early_stopping
from fitdoctor.diagnosis.search.failures import FailureLog, is_fatal_error
from fitdoctor.diagnosis.search.fit_context import limit_library_threads, map_fits, map_without_openmp
from fitdoctor.diagnosis.search.fitted_model import (
    FittedModel,
    convert_response,
    count_ordinal_codes,
    get_class_labels,
    get_output_method,
    make_encoder_params,
)
from fitdoctor.diagnosis.search.predictions import get_scoring_weights
from fitdoctor.diagnosis.search.training_objective import (
    TARGET_TRANSFORM,
    TrainingObjective,
    build_bare_pipeline,
    get_fit_weights,
    select_target_transform,
)
from fitdoctor.diagnosis.search.trial import Candidate, Trial, combine_trials
from fitdoctor.model_selection.splits import take_rows
from fitdoctor.model_selection.sweep import predict_folds
from fitdoctor.predictor import OutputKind, get_output_kind
from fitdoctor.predictor.target_transform import MAX_CORRECTION_ROWS

_MAX_SCORED_TRAIN_ROWS = 4000  # over all folds, for the training error


class FoldOutputs(NamedTuple):
    """One candidate's outputs on one fold."""

    validation: np.ndarray
    train: np.ndarray
    fit_time: float
    iteration_count: int | None = None  # if it stopped early


class CrossValidator:
    """Evaluate candidates on fixed folds of a dataset, and cache the trials.

    A "path" is a list of one family's settings that differ only in its `path_parameters`, and so share their work.
    """

    def __init__(self, dataset: Dataset, folds: list[Split], failures: FailureLog | None = None) -> None:
        self.dataset, self.folds, self.failures = dataset, folds, failures or FailureLog()
        self.scoring_weights = get_scoring_weights(dataset)
        self.validation_indices = np.concatenate([validation for _, validation in folds])
        self.train_row_count = round(np.mean([len(train) for train, _ in folds]))
        self._trials: dict[tuple[str, str, float], Trial] = {}
        self._errors: dict[tuple[str, str, float], Exception] = {}
        self._encoded_folds: dict[tuple[str, int], Any] = {}

    @cached_property
    def bootstrap(self) -> PairedBootstrap:
        """The bootstrap of the validation rows, for the `losses` of any trial."""
        return PairedBootstrap(self.dataset.groups[self.validation_indices], self.dataset.metric)

    @cached_property
    def constant_error(self) -> float:
        return self.dataset.metric.compute_error(self.compute_constant_losses(self.dataset.metric))

    def compute_constant_losses(self, metric: Metric) -> np.ndarray:
        """Return the validation losses of the best constant for each fold's training rows."""
        y, weights, validation = self.dataset.y, self.scoring_weights, self.validation_indices
        # Constants that differ between folds would rank the rows, and a single fold may lack a class.
        folds = self.folds if metric.is_row_mean else [(np.arange(len(y)), validation)]
        constants = [
            metric.predict_constant(y[train], len(test), self.dataset.class_count, take_weights(weights, train))
            for train, test in folds
        ]
        predictions, labels = zip(*constants, strict=True)
        all_labels = np.concatenate(labels) if self.dataset.class_count else None
        sample_weight = take_weights(weights, validation)
        return metric.compute_losses(y[validation], np.concatenate(predictions), all_labels, sample_weight)

    def make_family_context(self, plan: ComputePlan) -> FamilyContext:
        """Describe the dataset by the encoded training rows of the first fold."""
        X = self._encode_fold(0, "linear")[: len(self.folds[0][0])]
        is_sparse = sparse.issparse(X)
        mean_squared_norm = (X.multiply(X) if is_sparse else X**2).sum() / X.shape[0]
        total_variance = float(mean_squared_norm - np.square(X.mean(axis=0)).sum())
        rms_radius = sqrt(total_variance) if total_variance > 1e-9 else 1.0
        dataset = self.dataset
        return FamilyContext(
            plan,
            dataset.class_count,
            X.shape[1],
            len(dataset.columns),
            is_sparse,
            rms_radius,
            dataset.metric.training_loss,
            is_chronological=dataset.time is not None,
            target_scale=float(dataset.y.std()) or 1.0,
            forecast_feature=dataset.find_forecast_feature(),
        )

    def with_folds(self, folds: list[Split]) -> CrossValidator:
        """Return a validator for other folds of the same dataset."""
        return CrossValidator(self.dataset, folds, self.failures)

    def list_target_transforms(self, family: ModelFamily, settings: Settings) -> list[Settings]:
        """Return `settings` with each target transform that is worth trying."""
        if TARGET_TRANSFORM in settings or (transform := select_target_transform(self.dataset)) is None:
            return []
        if family.list_members(settings):  # each member has had its own try
            return []
        model = family.build_pipeline(settings, self.train_row_count)[-1]
        has_log_link = {settings.get("loss"), getattr(model, "loss", None)} & {"poisson", "gamma"}
        return [] if has_log_link else [settings | {TARGET_TRANSFORM: transform}]

    def evaluate(
        self, family: ModelFamily, settings_list: Sequence[Settings], train_fraction: float = 1.0
    ) -> list[Trial]:
        """Return one trial per settings, fitted to the first `train_fraction` of each fold's training rows."""
        self._cache_trials(family, settings_list, train_fraction)
        keys = [(family.name, make_settings_key(settings), train_fraction) for settings in settings_list]
        for key in keys:
            if key in self._errors:
                raise self._errors[key]
        return [self._trials[key] for key in keys]

    def try_evaluate(
        self, family: ModelFamily, settings_list: Sequence[Settings], train_fraction: float = 1.0
    ) -> list[Trial]:
        """Like `evaluate`, but omit the settings that fail, and record the failure."""
        self._cache_trials(family, settings_list, train_fraction)
        trials = []
        for settings in settings_list:
            # Variations of a user's estimator are guesses, such as more neighbors than a fold has rows.
            with suppress(Exception) if family.is_user_supplied else self.failures.suppress(family):
                trials += self.evaluate(family, [settings], train_fraction)
        return trials

    def report_failures(self) -> list[Finding]:
        return self.failures.report_findings()

    def list_trials(self, family: ModelFamily | None = None) -> list[Trial]:
        """Return the trials so far that used all training rows, of `family` or of every family."""
        trials = [trial for (_, _, train_fraction), trial in self._trials.copy().items() if train_fraction == 1]
        # Families are evaluated concurrently, so only the order within each is reproducible.
        trials.sort(key=lambda trial: trial.family.name)
        return [trial for trial in trials if family is None or trial.family is family]

    def add_trial(self, trial: Trial) -> None:
        """Cache a `trial` of all training rows, which was computed from others."""
        self._trials[trial.family.name, make_settings_key(trial.settings), 1.0] = trial

    def schedule_trials(self, candidates: Iterable[Candidate]) -> None:
        """Announce candidates that will be evaluated, so that a subclass can batch them or start early."""

    def schedule_refits(self, trial: Trial | Member) -> None:
        """Announce that `trial` will be refitted, with and without the test rows."""

    def refit(self, trial: Trial | Member, indices: np.ndarray) -> FittedModel:
        """Fit the model of `trial` to the rows `indices`, or to a prefix of them if its family limits the rows."""
        family, settings = trial.family, trial.refit_settings
        if members := family.list_members(settings):
            models = map_fits(lambda member: self.refit(member[0], indices), members, family)
            return FittedModel.from_members(family, settings, models)
        dataset = self.dataset.take_rows(indices[: family.max_train_rows])
        return FittedModel.fit(family, settings, dataset, self._get_objective(family, settings))

    def try_refit(self, trial: Trial, indices: np.ndarray) -> FittedModel | None:
        """Like `refit`, but record a failure and return None."""
        with self.failures.suppress(trial.family):
            return self.refit(trial, indices)
        return None

    def count_refit_rows(self, trial: Trial | Member) -> int:
        """Return the number of rows that the final model of `trial` is fitted to."""
        if members := trial.family.list_members(trial.settings):
            return self.count_refit_rows(max(members, key=itemgetter(1))[0])
        return min(self.dataset.train_row_count, trial.family.max_train_rows or len(self.dataset))

    def fit_fold(
        self, family: ModelFamily, path: list[Settings], train_fraction: float, fold_index: int
    ) -> list[FoldOutputs]:
        """Fit every settings in `path` on one fold."""
        (train, validation), y, class_count = self.folds[fold_index], self.dataset.y, self.dataset.class_count
        train_sizes = self._get_train_sizes(family, train_fraction)
        train_size, scored_size = train_sizes[fold_index], _get_scored_sizes(train_sizes)[fold_index]
        if (y[train[:train_size]] == y[train[0]]).all():
            # Most estimators reject a constant target, and any model would predict that constant.
            output = np.eye(class_count)[y[train[0]]] if class_count else y[train[0]]
            return [FoldOutputs(np.array([output] * len(validation)), np.array([output] * scored_size), 0.0)] * len(
                path
            )

        stopping = family.get_early_stopping_settings(path[0])
        pipelines = [build_bare_pipeline(family, settings | stopping, min(train_sizes)) for settings in path]
        family.declare_categories(pipelines[0], count_ordinal_codes(self.dataset))
        kind, class_labels = self._get_output_kind(pipelines[0]), get_class_labels(family, self.dataset)
        objective, indices = self._get_objective(family, path[0]), np.concatenate([train, validation])
        fold_y, fold_weights = y[indices], get_fit_weights(family, take_weights(self.dataset.sample_weight, indices))
        results = (predict_with_early_stopping if stopping else predict_folds)(
            pipelines[0],
            [
                {f"model__{name}": getattr(pipeline[-1], name) for name in family.path_parameters.values()}
                for pipeline in pipelines
            ],
            self._encode_fold(fold_index, family.encoding, family.raw_columns),
            objective.transform_target(fold_y) if class_labels is None else class_labels[fold_y],
            [(np.arange(train_size), np.arange(len(train), len(fold_y)))],
            method=get_output_method(kind),
            max_train_rows=MAX_CORRECTION_ROWS if objective.statistic else scored_size,
            sample_weight=fold_weights,
        )
        fold_outputs = []
        for (result,) in results:
            outputs, train_outputs = objective.correct_outputs(
                convert_response(result.test, kind, result.classes, class_labels),
                convert_response(result.train, kind, result.classes, class_labels),
                fold_y[:train_size],
                fold_weights,
            )
            iteration_count = getattr(result, "iteration_count", None)
            fold_outputs.append(FoldOutputs(outputs, train_outputs[:scored_size], result.fit_time, iteration_count))
        return fold_outputs

    def _get_objective(self, family: ModelFamily, settings: Settings) -> TrainingObjective:
        return TrainingObjective.from_candidate(family, settings, self.dataset)

    def _encode_fold(self, fold_index: int, encoding: str, raw_columns: tuple[Any, ...] | None = None) -> Any:
        """Return the fold's training rows and then its validation rows, encoded by a fit to the training rows."""
        if (encoding, fold_index) not in self._encoded_folds:
            train, validation = self.folds[fold_index]
            X = take_rows(self.dataset.get_features(encoding), np.concatenate([train, validation]))
            encoder = self.dataset.make_encoder(encoding, raw_columns)
            fit_params = make_encoder_params(encoder, rescale_weights(take_weights(self.dataset.sample_weight, train)))
            encoder.fit(X[: len(train)], self.dataset.y[train], **fit_params)
            self._encoded_folds[encoding, fold_index] = encoder.transform(X)
        return self._encoded_folds[encoding, fold_index]

    def _find_pending_paths(
        self, family: ModelFamily, settings_list: Sequence[Settings], train_fraction: float
    ) -> list[list[Settings]]:
        """Group the settings that have no cached result into paths."""
        paths: dict[str, dict[str, Settings]] = defaultdict(dict)
        for settings in settings_list:
            key = family.name, make_settings_key(settings), train_fraction
            if key not in self._trials and key not in self._errors:
                paths[make_settings_key(family.drop_path_settings(settings))][key[1]] = settings
        return [list(path.values()) for path in paths.values()]

    def _cache_trials(self, family: ModelFamily, settings_list: Sequence[Settings], train_fraction: float) -> None:
        for path in self._find_pending_paths(family, settings_list, train_fraction):
            self._cache_path(family, path, train_fraction)

    def _cache_path(self, family: ModelFamily, path: list[Settings], train_fraction: float) -> None:
        """Cache the trial of each settings in `path`, or the error that it raised."""
        keys = [(family.name, make_settings_key(settings), train_fraction) for settings in path]
        try:
            evaluate_path = self._evaluate_ensembles if family.list_members(path[0]) else self._evaluate_path
            self._trials |= zip(keys, evaluate_path(family, path, train_fraction), strict=True)
        except Exception as error:
            if is_fatal_error(error) and not family.is_user_supplied:
                raise
            if len(path) == 1:
                self._errors[keys[0]] = error
                return
            for settings in path:
                self._cache_path(family, [settings], train_fraction)

    def _evaluate_ensembles(self, family: ModelFamily, path: list[Settings], train_fraction: float) -> list[Trial]:
        [weights] = path
        members = family.list_members(weights)
        trials = [self.evaluate(member.family, [member.settings], train_fraction)[0] for member, _ in members]
        return [combine_trials(family, weights, trials)]

    def _evaluate_path(self, family: ModelFamily, path: list[Settings], train_fraction: float) -> list[Trial]:
        train_sizes = self._get_train_sizes(family, train_fraction)
        kind = self._get_output_kind(build_bare_pipeline(family, path[0], min(train_sizes)))
        scored_sizes = _get_scored_sizes(train_sizes)
        scored_train = np.concatenate([train[:size] for (train, _), size in zip(self.folds, scored_sizes, strict=True)])
        trials = []
        for settings, *folds in zip(path, *self._fit_folds(family, path, train_fraction), strict=True):
            outputs, train_outputs, fit_times, iteration_counts = zip(*folds, strict=True)
            pooled = FoldOutputs(np.concatenate(outputs), np.concatenate(train_outputs), float(np.mean(fit_times)))
            if stopped_counts := list(filter(None, iteration_counts)):
                pooled = pooled._replace(iteration_count=round(np.mean(stopped_counts)))
            trials.append(self._make_trial(family, settings, kind, pooled, scored_train, round(np.mean(train_sizes))))
        return trials

    def _make_trial(
        self,
        family: ModelFamily,
        settings: Settings,
        kind: OutputKind | None,
        outputs: FoldOutputs,
        scored_train: np.ndarray,
        train_row_count: int,
    ) -> Trial:
        """Return the trial of `outputs`, which are for all validation rows and for the rows `scored_train`."""
        # A class score is NaN where a fold's training rows lack that class.
        if not np.isfinite(outputs.validation).reshape(len(outputs.validation), -1).any(axis=1).all():
            raise FloatingPointError("its predictions are NaN or infinite")
        return Trial(
            family,
            settings,
            self.dataset.metric,
            kind,
            train_row_count,
            outputs.fit_time,
            y=self.dataset.y[self.validation_indices],
            outputs=outputs.validation,
            train_y=self.dataset.y[scored_train],
            train_outputs=outputs.train,
            sample_weight=take_weights(self.scoring_weights, self.validation_indices),
            train_weight=take_weights(self.scoring_weights, scored_train),
            iteration_count=outputs.iteration_count,
        )

    def _fit_folds(self, family: ModelFamily, path: list[Settings], train_fraction: float) -> list[list[FoldOutputs]]:
        fit_fold, fold_indices = partial(self.fit_fold, family, path, train_fraction), range(len(self.folds))
        # A user-supplied estimator may start its own threads, or not be thread-safe.
        if len(self.folds) == 1 or family.is_user_supplied:
            with limit_library_threads(min(self._get_train_sizes(family, train_fraction))):
                return list(map(fit_fold, fold_indices))
        return map_without_openmp(fit_fold, fold_indices)

    def _get_train_sizes(self, family: ModelFamily, train_fraction: float) -> list[int]:
        return [max(1, round(train_fraction * len(train[: family.max_train_rows]))) for train, _ in self.folds]

    def _get_output_kind(self, estimator: Any) -> OutputKind | None:
        return get_output_kind(estimator) if self.dataset.class_count else None


def _get_scored_sizes(train_sizes: list[int]) -> list[int]:
    """Return the number of rows of each fold on which the training error is measured."""
    return [min(size, _MAX_SCORED_TRAIN_ROWS // len(train_sizes)) for size in train_sizes]
