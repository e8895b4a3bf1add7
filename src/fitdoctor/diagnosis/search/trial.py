"""A candidate model, and its cross-validated result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np

from fitdoctor.diagnosis.families import ModelFamily
from fitdoctor.diagnosis.families.search_space import Settings
from fitdoctor.diagnosis.metrics import Metric
from fitdoctor.diagnosis.metrics.weights import Weights, take_weights
from fitdoctor.diagnosis.search.predictions import apply_calibration, calibrate_scores
from fitdoctor.predictor import Calibration, OutputKind

_MAX_CALIBRATION_SLOPE = 1.5
_REFIT_ITERATION_FACTOR = 1.2  # a refit has more rows than a fold, and so overfits later

get_error = attrgetter("error")


class Candidate(NamedTuple):
    """A family at fixed settings, to be fitted to the first `train_fraction` of each fold's training rows."""

    family: ModelFamily
    settings: Settings
    train_fraction: float = 1.0


@dataclass(frozen=True, eq=False)
class Trial:
    """One candidate's outputs on the validation rows of all folds, and on a sample of their training rows."""

    family: ModelFamily
    settings: Settings
    metric: Metric
    output_kind: OutputKind | None  # None for regression
    train_row_count: int  # per fold
    fit_time: float  # seconds per fold
    y: np.ndarray
    outputs: np.ndarray
    train_y: np.ndarray
    train_outputs: np.ndarray
    sample_weight: Weights = None
    train_weight: Weights = None
    iteration_count: int | None = None  # the folds' mean, if they stopped early

    @property
    def refit_settings(self) -> Settings:
        """The settings for a fit that has no validation rows to stop on."""
        if not self.iteration_count:
            return self.settings
        return self.settings | {"max_iter": round(_REFIT_ITERATION_FACTOR * self.iteration_count)}

    @property
    def is_classifier(self) -> bool:
        return self.output_kind is not None

    @cached_property
    def calibration(self) -> Calibration | None:
        return self._calibrate(preserve_labels=False)

    @cached_property
    def losses(self) -> np.ndarray:
        return self._compute_losses(self.y, self.outputs, self.sample_weight)

    @cached_property
    def error(self) -> float:
        return self.metric.compute_error(self.losses)

    @cached_property
    def train_error(self) -> float:
        return self.metric.compute_error(self._compute_losses(self.train_y, self.train_outputs, self.train_weight))

    @property
    def is_underconfident(self) -> bool:
        """Whether the error relies on a calibration that amplifies the model's own probabilities.

        Such a model ranks well, but a refit to more rows changes the scale of its scores, and so moves the threshold.
        """
        if self.output_kind != "probabilities" or self.metric.uses_argmax_only or self.calibration is None:
            return False
        return bool(self.calibration.slopes[0] > _MAX_CALIBRATION_SLOPE)

    def get_calibration(self, preserve_labels: bool) -> Calibration | None:
        return self._label_preserving_calibration if preserve_labels else self.calibration

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the trial restricted to the validation rows in `mask`."""
        return replace(
            self, y=self.y[mask], outputs=self.outputs[mask], sample_weight=take_weights(self.sample_weight, mask)
        )

    @cached_property
    def _label_preserving_calibration(self) -> Calibration | None:
        return self._calibrate(preserve_labels=True)

    def _calibrate(self, preserve_labels: bool) -> Calibration | None:
        if self.output_kind is None:
            return None
        return calibrate_scores(
            self.outputs, self.y, self.output_kind, self.metric, preserve_labels, self.sample_weight
        )

    def _compute_losses(self, y: np.ndarray, outputs: np.ndarray, sample_weight: Weights) -> np.ndarray:
        if self.metric.uses_argmax_only:
            # Calibration rarely changes the most probable class, and a search has hundreds of candidates.
            labels = np.nan_to_num(outputs, nan=-np.inf).argmax(axis=1)
            return self.metric.compute_losses(y, outputs, labels, sample_weight)
        calibration = self.get_calibration(preserve_labels=self.family.is_user_supplied)
        return self.metric.compute_losses(y, *apply_calibration(outputs, calibration), sample_weight)


def expand_ensembles(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Replace each ensemble by its members."""
    expanded = []
    for candidate in candidates:
        members = candidate.family.list_members(candidate.settings)
        expanded += [Candidate(part.family, part.settings, candidate.train_fraction) for part, _ in members] or [
            candidate
        ]
    return expanded


def combine_trials(family: ModelFamily, weights: Settings, members: Sequence[Trial]) -> Trial:
    """Return the trial of the ensemble of `members`, without any fit."""
    # Streamed and sampled members score prefixes of different lengths of the training rows.
    shortest = min(members, key=lambda trial: len(trial.train_y))
    train_outputs = [trial.train_outputs[: len(shortest.train_y)] for trial in members]
    return replace(
        shortest,
        family=family,
        settings=weights,
        train_row_count=max(zip(weights.values(), (trial.train_row_count for trial in members), strict=True))[1],
        fit_time=sum(trial.fit_time for trial in members),
        outputs=average_outputs([trial.outputs for trial in members], list(weights.values())),
        train_outputs=average_outputs(train_outputs, list(weights.values())),
        iteration_count=None,
    )


def average_outputs(outputs: Sequence[np.ndarray], weights: Any) -> np.ndarray:
    """Return the weighted mean of predictions, or of the probabilities whose logarithms are class scores."""
    if outputs[0].ndim == 1:
        return np.average(outputs, axis=0, weights=weights)
    return np.log(np.average(np.exp(outputs), axis=0, weights=weights))


def select_best_trial(trials: Iterable[Trial]) -> Trial:
    """Return the trial of one family with the lowest error. Break ties toward more regularization.

    An underconfident trial is returned only if all are.
    """

    def get_sort_key(trial: Trial) -> tuple[float, ...]:
        flexibilities = (
            hyperparameter.flexibility_sign * hyperparameter.to_number(trial.settings[hyperparameter.name])
            for hyperparameter in trial.family.search_space
        )
        return (trial.is_underconfident, float(f"{trial.error:.9g}"), *flexibilities)

    return min(trials, key=get_sort_key)
