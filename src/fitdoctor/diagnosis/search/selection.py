"""Select the model to diagnose: the one that the user named, or the simplest that is tied with the best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np
lazy from scipy.stats import ttest_rel

from fitdoctor.diagnosis.data.preparation import PreparedData
from fitdoctor.diagnosis.data.splits import DataSplits
from fitdoctor.diagnosis.families import FAMILIES, EnsembleFamily, FamilyContext, ModelFamily, make_applicable_families
from fitdoctor.diagnosis.families.search_space import Settings
from fitdoctor.diagnosis.metrics.bootstrap import PairedBootstrap
from fitdoctor.diagnosis.options import Options
from fitdoctor.diagnosis.plan import ComputePlan, ProgressCallback, ProgressTracker
from fitdoctor.diagnosis.results import Finding, RemedyName
from fitdoctor.diagnosis.search.cross_validation import CrossValidator
from fitdoctor.diagnosis.search.distributed import DistributedCrossValidator
from fitdoctor.diagnosis.search.ensembling import build_ensemble
from fitdoctor.diagnosis.search.fitted_model import FittedModel
from fitdoctor.diagnosis.search.halving import (
    MIN_RELATIVE_GAIN,
    NEGLIGIBLE_ERROR_RATIO,
    FamilyResult,
    SuccessiveHalving,
)
from fitdoctor.diagnosis.search.streamed import StreamedCrossValidator
from fitdoctor.diagnosis.search.trial import Candidate, Trial, combine_trials, get_error
from fitdoctor.diagnosis.search.user_estimator import prepare_user_estimator
from fitdoctor.errors import InputError
from fitdoctor.numerics.distributed.cluster import Cluster
from fitdoctor.predictor import Calibration

_MIN_ENSEMBLE_GAIN = 0.002  # as a fraction of an opaque model's error
_MAX_CROSS_FITTED_RATIO = 1.1  # of the ensemble's error to that model's; beyond it, the verdict would fault it
_FEW_GROUPS_CONFIDENCE = 0.95
_DECISIVE_ERROR_RATIO = 2 / 3
_STORED_ROWS_MESSAGE = (
    "The model file holds training rows and their labels, as the support vectors of the exact SVM. Share it only "
    "with people who may see the table, or use --model kernel with lambda in place of C."
)


@dataclass(frozen=True, eq=False)
class ModelSelection:
    """The selected model's trial, and the search that led to it."""

    trial: Trial
    # The trials that could have been selected. Remedies are evaluated later, and never become the saved model.
    eligible_trials: list[Trial]
    family_results: list[FamilyResult]
    search: SuccessiveHalving
    options: Options
    findings: Sequence[Finding]

    @property
    def validator(self) -> CrossValidator:
        return self.search.validator

    @property
    def calibration(self) -> Calibration | None:
        """The saved model's. On a tiny table, calibration is as likely to invert the labels as to improve them."""
        return self.trial.get_calibration(self.options.is_model_fixed or self.trial.family.context.plan.is_tiny)

    @property
    def main_trial(self) -> Trial:
        """The selected trial, or that of an ensemble's heaviest member, which is cheaper to refit."""
        if not (members := self.trial.family.list_members(self.trial.settings)):
            return self.trial
        member, _ = max(members, key=itemgetter(1))
        return self.validator.evaluate(member.family, [member.settings])[0]

    @property
    def is_named(self) -> bool:
        """Whether the user named or supplied the model."""
        return self.options.model is not None

    @property
    def finalists(self) -> list[Trial]:
        """The best trial of each family that reached the last rung."""
        return [result.trial for result in self.family_results if result.validator is self.validator]

    @property
    def baseline_variants(self) -> dict[RemedyName, Trial]:
        """The best trial of each family that has a `baseline_remedy`, by that remedy."""
        trials = (result.trial for result in self.family_results)
        return {trial.family.baseline_remedy: trial for trial in trials if trial.family.baseline_remedy}

    def try_refit(self, indices: np.ndarray) -> FittedModel | None:
        """Fit the selected model to the rows `indices`. Return None on failure, if `select_next_best` can follow."""
        others = [trial for trial in self.finalists if trial is not self.trial and not trial.family.stores_rows]
        has_fallback = others and not self.is_named
        return (self.validator.try_refit if has_fallback else self.validator.refit)(self.trial, indices)

    def select_next_best(self) -> ModelSelection:
        """Return the selection that the search would have made without the selected family."""
        results = [result for result in self.family_results if result.trial.family is not self.trial.family]
        trial, eligible_trials = _select_finalist(self.validator, results)
        return replace(self, trial=trial, eligible_trials=eligible_trials, family_results=results)


def make_cross_validator(
    data: PreparedData, splits: DataSplits, cluster: Cluster | None, progress: ProgressCallback
) -> CrossValidator:
    if splits.streamed is not None and data.sample is not None:
        return StreamedCrossValidator(data.dataset, splits.folds, data.sample, splits.streamed, progress)
    if cluster is not None:
        return DistributedCrossValidator(data.dataset, splits.folds, cluster)
    return CrossValidator(data.dataset, splits.folds)


def select_model(
    data: PreparedData, validator: CrossValidator, options: Options, plan: ComputePlan, progress: ProgressTracker
) -> ModelSelection:
    """Tune every applicable family, combine them into an ensemble, and select the model to diagnose."""
    search = SuccessiveHalving(validator, plan, progress)
    context = search.rungs[0].make_family_context(plan)
    families = make_applicable_families(context)
    findings: list[Finding] = []
    # The user's model is fitted first, so that an error in it is raised before the long search.
    if options.model in (None, EnsembleFamily.name):
        results = _run_search(search, families, options)
        trial, eligible_trials = _select_finalist(validator, results[-1:] if options.model else results)
    elif isinstance(options.model, str):
        family = _get_named_family(options.model, families, context).resolve_family(options.set)
        fixed = family.resolve_overrides(options.set)
        trial = _start_named_family(search, family, fixed)
        results = _run_search(search, families, options)
        trial = search.finish_family(trial, fixed)
        eligible_trials = [
            other
            for other in validator.list_trials(family)
            if other.settings | fixed == other.settings and other.settings.keys() == trial.settings.keys()
        ]
    else:
        progress("Trying your model")
        candidate, findings = prepare_user_estimator(data, options, validator.folds[0][0], context)
        trial = _evaluate_user_estimator(validator, candidate)
        results = _run_search(search, families, options)
        eligible_trials = [trial]
    if trial.family.stores_rows:
        findings.append(Finding("privacy", (), _STORED_ROWS_MESSAGE))
    return ModelSelection(trial, eligible_trials, results, search, options, findings)


def _run_search(search: SuccessiveHalving, families: list[ModelFamily], options: Options) -> list[FamilyResult]:
    """Return each family's result. The ensemble's comes last, if it is named or has several members."""
    results, is_named = search.run(families), options.model == EnsembleFamily.name
    finalists = [result.trial for result in results if result.validator is search.validator]
    ensemble = build_ensemble(search.validator, finalists, options.set if is_named else {})
    if ensemble is None and is_named:
        raise InputError("The model 'ensemble' has no members, since no model with probabilities could be fitted.")
    if ensemble and (is_named or len(ensemble.settings) > 1):
        results.append(FamilyResult(ensemble, search.validator))
    return results


def _select_finalist(validator: CrossValidator, results: list[FamilyResult]) -> tuple[Trial, list[Trial]]:
    """Return the trial to save, and the trials among which nested cross-validation has to repeat the selection."""
    finalists = [result.trial for result in results if result.validator is validator]
    ensemble = finalists.pop() if isinstance(finalists[-1].family, EnsembleFamily) else None
    finalists = [trial for trial in finalists if not trial.family.stores_rows]
    forecast = next((trial for trial in finalists if trial.family.is_simple_forecast), None)
    if forecast and not _wins_across_periods(min(finalists, key=get_error), forecast, validator):
        return forecast, [forecast]
    finalists = [trial for trial in finalists if trial is not forecast]
    if ensemble and (not finalists or _prefers_ensemble(ensemble, finalists, validator)):
        return ensemble, [ensemble]  # its outputs allow for its selection already
    families = {trial.family for trial in finalists}
    trial = select_simplest(finalists, validator.bootstrap, validator.constant_error)
    return trial, [other for other in validator.list_trials() if other.family in families]


def _wins_across_periods(trial: Trial, forecast: Trial, validator: CrossValidator) -> bool:
    """Return whether `trial` beats `forecast` by a wide margin, or by a t-test of their log errors over the folds.

    Forecasts from one origin share their errors, so the rows of a fold count as one observation.
    """
    if trial.error <= _DECISIVE_ERROR_RATIO * forecast.error:
        return trial is not forecast
    offsets = np.cumsum([len(validation) for _, validation in validator.folds])[:-1]
    errors = [list(map(each.metric.compute_error, np.split(each.losses, offsets))) for each in (trial, forecast)]
    if len(offsets) == 0 or np.min(errors) <= 0:
        return trial.error < forecast.error
    return bool(ttest_rel(*np.log(errors), alternative="less").pvalue < 1 - _FEW_GROUPS_CONFIDENCE)


def _prefers_ensemble(ensemble: Trial, finalists: list[Trial], validator: CrossValidator) -> bool:
    """Return whether `ensemble` really beats the simplest good model among `finalists`."""
    bootstrap, constant_error = validator.bootstrap, validator.constant_error
    if bootstrap.has_few_groups:  # its weights may suit only these groups or periods
        single = select_simplest(finalists, bootstrap, constant_error)
        is_significant = bootstrap.estimate_win_probability(ensemble.losses, single.losses) >= _FEW_GROUPS_CONFIDENCE
        return is_significant and single.error - ensemble.error > get_min_gain(ensemble.error, constant_error)
    simplest = select_simplest([*finalists, ensemble], bootstrap, constant_error)
    # An opaque model is no easier to use than an ensemble, so a tie does not favor it.
    # On a huge table, the gain must also pay for refitting every member.
    min_fraction = MIN_RELATIVE_GAIN if ensemble.family.context.plan.is_huge else _MIN_ENSEMBLE_GAIN
    min_gain = max(min_fraction * simplest.error, get_min_gain(0, constant_error))
    # A single model's error gains from its tuning, so the ensemble too is compared without cross-fitting.
    members = [
        validator.evaluate(each.family, [each.settings])[0]
        for each, _ in ensemble.family.list_members(ensemble.settings)
    ]
    error = combine_trials(ensemble.family, ensemble.settings, members).error
    is_contradicted = ensemble.error > _MAX_CROSS_FITTED_RATIO * simplest.error
    return simplest is ensemble or (
        simplest.family.is_opaque and simplest.error - error > min_gain and not is_contradicted
    )


def select_simplest(trials: Sequence[Trial], bootstrap: PairedBootstrap, constant_error: float) -> Trial:
    """Return the trial of lowest `complexity_rank` whose error is not significantly above the lowest."""
    leader = min(trials, key=get_error)

    def is_tied(trial: Trial) -> bool:
        excess = trial.error - leader.error
        if excess <= get_min_gain(leader.error, constant_error):
            return True
        if bootstrap.has_few_groups and excess < 0.5 * leader.error:
            # A flexible model can match the levels of a few groups by chance, and then fail badly on new groups.
            # Between two flexible models, that is no reason to take the one with the higher error.
            if not trial.family.is_linear:
                return False
            confidence = _FEW_GROUPS_CONFIDENCE
        elif excess < 0.03 * leader.error:
            confidence = 0.9
        # A larger excess needs less confidence. One that rests on a few huge residuals is never significant, yet the
        # model that makes them is the worse one.
        elif excess < 0.08 * leader.error:
            confidence = 0.8 if leader.is_classifier else 0.75
        else:
            confidence = 0.75 if leader.is_classifier else 0.55
        return bootstrap.estimate_win_probability(leader.losses, trial.losses) < confidence

    return next(filter(is_tied, sorted(trials, key=lambda trial: trial.family.complexity_rank)))


def get_min_gain(error: float, constant_error: float) -> float:
    """Return the decrease from `error` below which two models count as equal."""
    return max(MIN_RELATIVE_GAIN * error, NEGLIGIBLE_ERROR_RATIO * constant_error / 10)


def _get_named_family(name: str, families: list[ModelFamily], context: FamilyContext) -> ModelFamily:
    """Reuse the competing instance if there is one, since trials refer to their family by identity."""
    return next((family for family in families if family.name == name), None) or FAMILIES[name](context)


def _start_named_family(search: SuccessiveHalving, family: ModelFamily, fixed: Settings) -> Trial:
    try:
        return search.start_family(family, fixed)
    except (TypeError, ValueError) as error:
        if isinstance(error, InputError) or not fixed:
            raise
        raise InputError(f"The model {family.name!r} cannot be fitted with these settings: {error}") from error


def _evaluate_user_estimator(validator: CrossValidator, candidate: Candidate) -> Trial:
    try:
        return validator.evaluate(candidate.family, [candidate.settings])[0]
    except Exception as error:
        raise InputError(f"Your model failed on a cross-validation fold: {error}") from error
