"""The learning curve of the selected model, and its extrapolation."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import hypot

from fitdoctor.diagnosis.forecasting import MAX_GROWTH_FACTOR, estimate_required_rows, forecast
from fitdoctor.diagnosis.plan import MIN_VERDICT_ROWS
from fitdoctor.diagnosis.results import Estimate, Forecast, Goal, LearningCurve
from fitdoctor.diagnosis.search.cross_validation import CrossValidator
from fitdoctor.diagnosis.search.fit_context import map_fits
from fitdoctor.diagnosis.search.trial import Candidate, Trial

_TRAIN_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
_FORECAST_FACTORS = (2, 4, 10)


@dataclass(frozen=True, eq=False)
class LearningCurveAnalysis:
    """The selected model's `trials` on growing fractions of the training rows. The last uses all of them."""

    validator: CrossValidator
    trials: list[Trial]
    row_count: int  # training rows of the saved model, from which forecasts start
    is_sampled: bool  # the saved model is fitted to a sample, so forecasts are for larger samples

    @cached_property
    def curve(self) -> LearningCurve:
        return LearningCurve(
            rows=tuple(trial.train_row_count for trial in self.trials),
            train_errors=tuple(trial.train_error for trial in self.trials),
            errors=tuple(self.validator.bootstrap.estimate_error(trial.losses) for trial in self.trials),
        )

    @property
    def can_forecast(self) -> bool:
        return len(self.trials) >= 3

    @property
    def is_decreasing(self) -> bool:
        """Whether the last quadrupling of the rows significantly helped, and a generalization gap remains."""
        last, earlier = self.trials[-1], self.trials[max(0, len(self.trials) - 3)]
        is_significant = self.validator.bootstrap.estimate_win_probability(last.losses, earlier.losses) > 0.95
        return is_significant and last.train_error < 0.9 * last.error

    def estimate_error(self, row_count: int) -> float:
        return self._forecast_errors(row_count)[0].value

    def estimate_gain(self, start_row_count: int, end_row_count: int) -> Estimate:
        """Forecast the decrease in error from `start_row_count` to `end_row_count` training rows."""
        if not self.can_forecast:
            return Estimate(0.0, 0.0, 0.0)
        start, end = self._forecast_errors(max(start_row_count, self.curve.rows[0]), end_row_count)
        return Estimate(start.value - end.value, start.value - end.high, start.value - end.low)

    def make_forecasts(self) -> tuple[Forecast, ...]:
        """Forecast the error for larger tables."""
        return tuple(filter(None, map(self.make_forecast, _FORECAST_FACTORS)))

    def make_forecast(self, factor: int) -> Forecast | None:
        """Forecast the error for `factor` times the rows, with the uncertainty in the curve's shape and its level."""
        if not self.can_forecast:
            return None
        current, [future] = self.curve.errors[-1], self._forecast_errors(factor * self.row_count)
        scale = min(1.0, future.value / current.value) if current.value else 1.0
        low = max(0.0, future.value - hypot(future.value - future.low, scale * (current.value - current.low)))
        high = future.value + hypot(future.high - future.value, scale * (current.high - current.value))
        return Forecast(factor * self.row_count, factor, future.value, low, high, rough=factor > 4)

    def evaluate_goal(self, goal: float, test_error: float) -> Goal:
        """Return whether `test_error` meets `goal`, or how many rows would be needed."""
        goal_text = self.validator.dataset.metric.format_error(goal)
        if test_error <= goal:
            return Goal(goal, "met", None, f"The goal of {goal_text} is already met.")
        # The goal is for the test error, so it is rescaled to the level of the validation curve.
        scale = self.estimate_error(self.row_count) / test_error if self.can_forecast else 0.0
        required = estimate_required_rows(*self._curve_arrays, goal=goal * scale) if scale else None
        if required is None or required.value is None:
            message = f"More rows alone, even {MAX_GROWTH_FACTOR} times as many, are not forecast to reach {goal_text}."
            return Goal(goal, "out_of_reach", None, message)
        row_count = max(int(float(f"{required.value:.2g}")), self.row_count + 1)
        caveat = "though it may never be"
        if required.high is not None:
            caveat = f"and very likely by {max(required.high, row_count):,}"
        message = f"The goal of {goal_text} should be met at about {row_count:,} rows, {caveat}."
        return Goal(goal, "reachable", row_count, message)

    @property
    def _curve_arrays(self) -> tuple[tuple[int, ...], list[float], tuple[float, ...]]:
        return self.curve.rows, [trial.error for trial in self.trials], self.curve.train_errors

    def _forecast_errors(self, *row_counts: int) -> list[Estimate]:
        return forecast(*self._curve_arrays, at=row_counts)


def list_curve_candidates(validator: CrossValidator, trial: Trial) -> list[Candidate]:
    """Return the model of `trial` at each fraction of the training rows that the learning curve needs."""
    if validator.dataset.is_validation is not None and (row_count := validator.train_row_count) <= MIN_VERDICT_ROWS:
        # The user's validation rows make each point precise, however few rows it is fitted to.
        return [Candidate(trial.family, trial.settings, size / row_count) for size in range(2, row_count)]
    min_rows = max(10, 2 * validator.dataset.class_count)
    all_fractions = _TRAIN_FRACTIONS[1:] if trial.family.context.plan.is_quick else _TRAIN_FRACTIONS
    fractions = [fraction for fraction in all_fractions if fraction * validator.train_row_count >= min_rows]
    if len(fractions) < 3 and validator.train_row_count >= 8:
        fractions = sorted({*fractions, 1 / 2, 3 / 4})
    return [Candidate(trial.family, trial.settings, fraction) for fraction in fractions]


def measure_learning_curve(validator: CrossValidator, trial: Trial) -> LearningCurveAnalysis:
    def evaluate_candidate(candidate: Candidate) -> list[Trial]:
        return validator.try_evaluate(candidate.family, [candidate.settings], candidate.train_fraction)

    trials = list(chain(*map_fits(evaluate_candidate, list_curve_candidates(validator, trial), trial.family)))
    row_count = validator.count_refit_rows(trial)
    # In memory, the dataset may lack rows that no model can use, such as those without lags.
    plan = trial.family.context.plan
    available_count = plan.row_count if plan.is_streamed else validator.dataset.train_row_count
    return LearningCurveAnalysis(validator, [*trials, trial], row_count, is_sampled=row_count < available_count)
