"""Hyperparameter search: grid search on a subsample, successive halving of families, and local search."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log
from typing import Any

from fitdoctor.diagnosis.data.splits import subsample_folds
from fitdoctor.diagnosis.families import ModelFamily
from fitdoctor.diagnosis.families.search_space import HyperparameterRange, Settings, expand_grid
from fitdoctor.diagnosis.plan import ComputePlan, ProgressTracker
from fitdoctor.diagnosis.search.cross_validation import CrossValidator
from fitdoctor.diagnosis.search.fit_context import map_fits
from fitdoctor.diagnosis.search.training_objective import drop_target_transform
from fitdoctor.diagnosis.search.trial import Candidate, Trial, get_error, select_best_trial
from fitdoctor.errors import InputError

MIN_RELATIVE_GAIN = 0.01  # the fraction of the error that a change must save to count
NEGLIGIBLE_ERROR_RATIO = 0.002  # an error below this fraction of the constant's counts as 0

# A family survives a rung if its error is at most this multiple of the lowest.
_PRUNING_RATIO = 1.08
_LENIENT_PRUNING_RATIO = 1.25
# The part of a diagnosis's time that precedes the search, and that the search takes.
_START_PERCENT, _SEARCH_PERCENT = 10, 40


@dataclass(frozen=True, eq=False)
class FamilyResult:
    """A family's best trial on the last rung that it reached."""

    trial: Trial
    validator: CrossValidator


class SuccessiveHalving:
    """Evaluate families on `rungs` of increasing training size, and prune after each. The last is `validator`."""

    def __init__(self, validator: CrossValidator, plan: ComputePlan, progress: ProgressTracker) -> None:
        self.validator, self._plan, self._progress = validator, plan, progress
        rung_sizes = plan.get_rung_sizes(validator.train_row_count)
        self.rungs = [*(validator.with_folds(subsample_folds(validator.folds, size)) for size in rung_sizes), validator]

    def run(self, families: Sequence[ModelFamily]) -> list[FamilyResult]:
        """Return the result of each family that could be fitted. The one with the lowest error gets a local search."""
        results: dict[ModelFamily, FamilyResult] = {}
        survivors: dict[ModelFamily, Trial | None] = dict.fromkeys(families)
        for rung_index, rung in enumerate(self.rungs):
            is_last = rung is self.validator
            rung.schedule_trials(
                Candidate(family, settings)
                for family, previous in survivors.items()
                for settings in self._list_initial_settings(family, {}, previous)
            )
            trials = self._run_families(rung_index, survivors)
            results |= {trial.family: FamilyResult(trial, rung) for trial in trials}
            if all(trial.family.stores_rows for trial in trials):
                causes = " ".join(finding.message for finding in rung.report_failures())
                raise InputError(f"No model could be fitted. {causes}")
            if not is_last:
                survivors = {trial.family: trial for trial in self._prune_families(rung, trials)}
        leader = _find_leader(trials)
        self._progress(f"Tuning {leader.family.label}", _START_PERCENT + _SEARCH_PERCENT)
        results[leader.family] = FamilyResult(self._search_locally(leader, {}), self.validator)
        return list(results.values())

    def start_family(self, family: ModelFamily, fixed: Settings) -> Trial:
        """Return the best trial on the first rung of the user's family, with the `fixed` settings."""
        trial = self._run_named_rung(self.rungs[0], family, fixed, None)
        if len(self.rungs) > 1:
            settings_list = self._list_initial_settings(family, fixed, trial)
            self.validator.schedule_trials(Candidate(family, settings) for settings in settings_list)
        return trial

    def finish_family(self, trial: Trial, fixed: Settings) -> Trial:
        """Continue from the result of `start_family`, and return the family's best trial on the last rung."""
        if len(self.rungs) > 1:
            trial = self._run_named_rung(self.validator, trial.family, fixed, trial)
        return self._search_locally(trial, fixed)

    def get_refit_search_space(self, family: ModelFamily) -> tuple[HyperparameterRange, ...]:
        """Return the hyperparameters worth varying on all rows: on a huge table, only the main one."""
        return family.search_space[:1] if self._plan.is_huge else family.search_space

    def _run_families(self, rung_index: int, survivors: dict[ModelFamily, Trial | None]) -> list[Trial]:
        """Return the best trial on a rung of each family that can be fitted, given its best trial on the one before."""
        rung, families = self.rungs[rung_index], list(survivors)
        size = "" if self._plan.is_streamed and rung is self.validator else f" on {rung.train_row_count:,} rows"

        def run_family(index: int) -> Trial | None:
            # Later families take longer.
            fraction = (rung_index + (index / len(families)) ** 2) / len(self.rungs)
            self._progress(f"Trying {families[index].label}{size}", _START_PERCENT + fraction * _SEARCH_PERCENT)
            return self._run_rung(rung, families[index], {}, survivors[families[index]])

        return list(filter(None, map_fits(run_family, range(len(families)), families[0])))

    def _run_rung(
        self,
        rung: CrossValidator,
        family: ModelFamily,
        fixed: Settings,
        previous: Trial | None,
        may_transform_target: bool = True,
    ) -> Trial | None:
        """Return the family's best trial on `rung`, or None if all of its fits fail."""
        if self._needs_grid_search(family, previous):
            best = search_grid(rung, family, fixed)
            return best and _search_variants(rung, best, fixed, may_transform_target)
        trials = rung.try_evaluate(family, self._list_initial_settings(family, fixed, previous))
        return _select_improvement(*trials) if trials else None

    def _run_named_rung(
        self, rung: CrossValidator, family: ModelFamily, fixed: Settings, previous: Trial | None
    ) -> Trial:
        """Raise the error of a family that cannot be fitted. Its target is transformed only if the metric asks."""
        trial = self._run_rung(rung, family, fixed, previous, rung.dataset.metric.prefers_log_target)
        return trial or rung.evaluate(family, self._list_initial_settings(family, fixed, previous))[0]

    def _needs_grid_search(self, family: ModelFamily, previous: Trial | None) -> bool:
        """A family's grid is searched on its first rung only, but the baseline's on every rung where that is cheap."""
        return previous is None or (family.is_baseline and not (self._plan.is_huge and previous.is_classifier))

    def _list_initial_settings(self, family: ModelFamily, fixed: Settings, previous: Trial | None) -> list[Settings]:
        """Return the settings to evaluate first on a rung. `previous` is the best trial of the rung before."""
        if previous is None or self._needs_grid_search(family, previous):
            return expand_grid(_make_initial_grid(family, fixed))
        # More rows need less regularization, so one step in that direction is evaluated too.
        main = family.search_space[0]
        relaxed_value = main.get_next_value(previous.settings[main.name], main.flexibility_sign)
        if relaxed_value is None or main.name in fixed or not family.relaxes_on_promotion:
            return [previous.settings]
        return [previous.settings, previous.settings | {main.name: relaxed_value}]

    def _prune_families(self, rung: CrossValidator, trials: list[Trial]) -> list[Trial]:
        """Return those of `trials`, one per family, that advance to the next rung."""
        plan, leader = self._plan, _find_leader(trials)
        is_next_rung_costly = plan.is_huge and rung is self.rungs[-2]
        baseline_may_win = any(t.family.is_baseline and t.error <= _PRUNING_RATIO * leader.error for t in trials)
        # A leader that gets no more rows may still be overtaken by a family that does.
        default_ratio = 1.0 if is_next_rung_costly and leader.family.max_train_rows is None else _PRUNING_RATIO

        def is_exempt(family: ModelFamily) -> bool:
            if family.is_simple_forecast or (family.gains_from_rows and plan.is_huge and not is_next_rung_costly):
                return True
            # If the baseline wins, its remedies need these families on all rows, and here they can share passes.
            return family.is_baseline or (family.baseline_remedy is not None and plan.is_streamed and baseline_may_win)

        def is_competitive(trial: Trial) -> bool:
            family = trial.family
            # Passes over a whole streamed table take minutes, in which a model of fixed size gains little.
            needs_passes = (
                is_next_rung_costly
                and plan.is_streamed
                and family.supports_streaming(drop_target_transform(trial.settings), rung.train_row_count)
            )
            max_ratio = _LENIENT_PRUNING_RATIO if family.gains_from_rows and not needs_passes else default_ratio
            if trial.error <= max_ratio * leader.error:
                return True
            return (
                not is_next_rung_costly and rung.bootstrap.estimate_win_probability(leader.losses, trial.losses) < 0.95
            )

        return [trial for trial in trials if is_exempt(trial.family) or is_competitive(trial)]

    def _search_locally(self, trial: Trial, fixed: Settings) -> Trial:
        """Move to the best neighboring settings until none improves, or the plan's step limit is reached."""
        family = trial.family
        step_count = self._plan.local_search_steps - 2 * (family.is_slow and self._plan.row_count < 600)
        for _ in range(step_count):
            neighbors = [
                trial.settings | {hyperparameter.name: value}
                for hyperparameter in self.get_refit_search_space(family)
                if hyperparameter.name not in fixed
                for value in hyperparameter.get_neighbors(trial.settings[hyperparameter.name])
            ]
            best = _select_improvement(trial, *self.validator.try_evaluate(family, neighbors))
            if best is trial:
                break
            trial = best
        return trial


def _search_variants(validator: CrossValidator, best: Trial, fixed: Settings, may_transform_target: bool) -> Trial:
    """Try a transformed target and then each of the family's variants, and keep every change that helps."""
    family, original = best.family, best
    for settings in validator.list_target_transforms(family, best.settings) if may_transform_target else []:
        # The penalty is tuned again where its values share one fit.
        best = _select_improvement(
            best, search_grid(validator, family, fixed | family.drop_path_settings(settings)) or best
        )
    for variant in family.list_variants():
        if not variant.keys() & fixed.keys():
            # The Poisson loss has a logarithm of its own.
            start = original if variant.get("loss") == "poisson" else best
            best = _select_improvement(best, *validator.try_evaluate(family, [start.settings | variant]))
    return best


def search_grid(validator: CrossValidator, family: ModelFamily, fixed: Settings) -> Trial | None:
    """Return the best trial on the family's grid, which is extended while the best value is on its boundary."""
    grid = _make_initial_grid(family, fixed)
    while trials := validator.try_evaluate(family, expand_grid(grid)):
        best = select_best_trial(trials)
        extensions = {
            hyperparameter.name: _find_grid_extension(hyperparameter, grid[hyperparameter.name], best, trials)
            for hyperparameter in family.search_space
            if not family.is_slow and len(grid[hyperparameter.name]) > 1
        }
        if not any(extensions.values()) or best.error < NEGLIGIBLE_ERROR_RATIO * validator.constant_error:
            return best
        grid |= {name: sorted(grid[name] + values) for name, values in extensions.items()}
    return None


def _find_leader(trials: list[Trial]) -> Trial:
    """Return the trial with the lowest error among those that can be saved by default."""
    return min((trial for trial in trials if not trial.family.stores_rows), key=get_error)


def _make_initial_grid(family: ModelFamily, fixed: Settings) -> dict[str, list[Any]]:
    grid = {hyperparameter.name: list(hyperparameter.initial_values) for hyperparameter in family.search_space}
    return grid | {name: [value] for name, value in fixed.items()}


def _find_grid_extension(
    hyperparameter: HyperparameterRange, values: list[Any], best: Trial, trials: list[Trial]
) -> list[Any]:
    """Return values beyond the end of `values` at which `best` lies, if the error is still decreasing there."""
    value = best.settings[hyperparameter.name]
    if value not in (values[0], values[-1]):
        return []
    direction, inner_value = (1, values[-2]) if value == values[-1] else (-1, values[1])
    inner_errors = [trial.error for trial in trials if trial.settings[hyperparameter.name] == inner_value]
    is_decreasing = best.error < min(inner_errors, default=0) * (1 - MIN_RELATIVE_GAIN / 2)
    if not is_decreasing and not (hyperparameter.is_open_path and direction == 1):
        return []
    extension = []
    # Further values on a path cost little, so each extension spans a factor of 16.
    for _ in range(round(log(16, hyperparameter.step_factor or 16)) if hyperparameter.is_open_path else 1):
        if (value := hyperparameter.get_next_value(value, direction)) is None:
            break
        extension.append(value)
    return extension


def _select_improvement(current: Trial, *others: Trial) -> Trial:
    """Return the best trial if it clearly improves on `current`. A slow family's gain must also pay for its time."""
    best = select_best_trial([current, *others])
    min_gain = MIN_RELATIVE_GAIN if current.family.is_slow else MIN_RELATIVE_GAIN / 2
    return best if best.error < (1 - min_gain) * current.error else current
