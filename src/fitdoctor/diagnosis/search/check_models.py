"""The models that the data checks fit, behind the protocols of `checks.base`."""

from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.pipeline import Pipeline

from fitdoctor.diagnosis.data.dataset import Dataset
from fitdoctor.diagnosis.data.splits import Split, subsample_folds
from fitdoctor.diagnosis.families import BoostedTreesFamily, LinearFamily, ModelFamily, PolynomialFamily
from fitdoctor.diagnosis.families.search_space import Settings
from fitdoctor.diagnosis.plan import ComputePlan
from fitdoctor.diagnosis.results import Estimate
from fitdoctor.diagnosis.search.cross_validation import CrossValidator
from fitdoctor.diagnosis.search.trial import Trial, get_error

_MAX_REFIT_ROWS = 30_000


class _ExtraTreesFamily(ModelFamily):
    """Ten extremely randomized trees: fast and nonlinear, with nothing to tune. It never competes."""

    name = "extra_trees"
    label = "extra trees"
    encoding = "trees"

    def build_pipeline(self, settings: Settings, row_count: int) -> Pipeline:
        forest_type = ExtraTreesClassifier if self.context.class_count else ExtraTreesRegressor
        max_features = 1.0 if self.context.feature_count <= 30 else 0.4 if self.context.feature_count <= 300 else 0.15
        forest = forest_type(10, max_features=max_features, min_samples_leaf=2, random_state=0)
        return self.assemble_pipeline(forest, settings)


class _UnclippedLinearFamily(LinearFamily):
    """A line that extrapolates, so that an exact relationship also holds in the tail of a skewed column."""

    name = "unclipped_linear"
    clip_margin = None


@dataclass(frozen=True, eq=False)
class BaselineTrial:
    """Implements `BaselineResult`."""

    trial: Trial
    validator: CrossValidator

    @property
    def error(self) -> float:
        return self.trial.error

    @property
    def error_estimate(self) -> Estimate:
        return self.validator.bootstrap.estimate_error(self.trial.losses)

    @property
    def constant_error(self) -> float:
        return self.validator.constant_error

    @property
    def residuals(self) -> np.ndarray:
        trial = self.trial
        if trial.calibration is None:
            return (trial.y - trial.outputs)[:, None]
        probabilities = trial.calibration.predict_proba(trial.outputs)
        return np.eye(probabilities.shape[1])[trial.y] - probabilities


@dataclass(frozen=True)
class BaselineTrainer:
    """Implements `BaselineModels`."""

    plan: ComputePlan

    def cross_validate(
        self, dataset: Dataset, folds: list[Split], *, extrapolate: bool = False, quadratic: bool = False
    ) -> BaselineTrial:
        validator, trials = CrossValidator(dataset, folds), []
        context = validator.make_family_context(self.plan)
        if dataset.class_count <= 10:
            penalties = (1.0,) if dataset.class_count else (0.01, 3.0, 300.0)
            trials += validator.try_evaluate(LinearFamily(context), [{"lambda": penalty} for penalty in penalties])
            if extrapolate and not dataset.class_count:
                trials += validator.try_evaluate(_UnclippedLinearFamily(context), [{"lambda": penalties[0]}])
            if quadratic and not context.is_sparse:
                trials += validator.try_evaluate(PolynomialFamily(context), [{"lambda": penalties[0], "degree": 2}])
        trials += validator.evaluate(_ExtraTreesFamily(context), [{}])
        return BaselineTrial(min(trials, key=get_error), validator)

    def rank_columns(self, dataset: Dataset, folds: list[Split]) -> list[list[str]]:
        context, train = CrossValidator(dataset, folds).make_family_context(self.plan), dataset.take_rows(folds[0][0])
        linear_settings = {"lambda": 1.0 if dataset.class_count else 0.01}
        rankings = []
        for family, settings in ((_ExtraTreesFamily(context), {}), (LinearFamily(context), linear_settings)):
            encoder = dataset.make_encoder(family.encoding)
            model = family.build_pipeline(settings, len(train)).fit(encoder.fit_transform(train.X, train.y), train.y)[
                -1
            ]
            scores = np.abs(np.atleast_2d(model.coef_)).max(axis=0) if family.is_linear else model.feature_importances_
            rankings.append(list(dict.fromkeys(encoder.sources_[np.argsort(-scores, kind="stable")])))
        return rankings


@dataclass(frozen=True, eq=False)
class SelectedModelEvaluation:
    """Implements `ModelEvaluation`."""

    trial: Trial
    validator: CrossValidator
    test_error: float
    plan: ComputePlan

    @property
    def validation_error(self) -> float:
        return self.trial.error

    @property
    def folds(self) -> list[Split]:
        return self.validator.folds

    def cross_validate_selected(self, dataset: Dataset, folds: list[Split]) -> float | None:
        validator = CrossValidator(dataset, subsample_folds(folds, _MAX_REFIT_ROWS))
        trials = validator.try_evaluate(self.trial.family, [self.trial.settings])
        return trials[0].error if trials else None

    def cross_validate_untuned(self, dataset: Dataset, folds: list[Split]) -> float:
        validator = CrossValidator(dataset, subsample_folds(folds, _MAX_REFIT_ROWS))
        context = validator.make_family_context(self.plan)
        trials = validator.try_evaluate(LinearFamily(context), [{"lambda": 1.0}])
        if BoostedTreesFamily.is_applicable(context):
            settings = {"max_leaf_nodes": 8 if self.plan.is_small else 32}
            trials += validator.try_evaluate(BoostedTreesFamily(context), [settings])
        return min(map(get_error, trials), default=validator.constant_error)
