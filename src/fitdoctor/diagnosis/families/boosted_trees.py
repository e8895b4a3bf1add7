"""Histogram gradient boosting."""

from collections.abc import Mapping, Sequence
from math import sqrt
from typing import Any

lazy from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
lazy from sklearn.impute import SimpleImputer
lazy from sklearn.pipeline import Pipeline, make_pipeline
lazy from sklearn.preprocessing import StandardScaler

from fitdoctor.diagnosis.families.base import (
    LINEAR_CLIP_MARGIN,
    MANY_CLASSES,
    TRANSFORM_SETTINGS,
    FamilyContext,
    ModelFamily,
)
from fitdoctor.diagnosis.families.search_space import Settings, make_capacity_range, make_feature_count_range
from fitdoctor.errors import InputError
lazy from fitdoctor.estimators.boosted_trees import REGRESSION_LOSSES, BoostedTreesClassifier, BoostedTreesRegressor
lazy from fitdoctor.estimators.linear_model import Ridge
lazy from fitdoctor.predictor.clipping import Clipper
lazy from fitdoctor.predictor.ensembles import DetrendedRegressor

_SELECTED_FEATURE_COUNT = 200  # of a wide table, since the fit time is linear in the features
_MIN_LEAF_ROWS = 5  # also of a bin, so that no leaf or pair of thresholds singles out a row
_MIN_EARLY_STOPPING_ROWS = 600  # with fewer, a fold's validation loss is too noisy to stop on
_MAX_CODES = 32  # a split on more categories overfits, so trees rely on the column's target encoding
_LEARNING_RATES = frozendict(quick=0.12, normal=0.06, thorough=0.025)
# Iteration counts times the learning rate: without early stopping, and after the best validation loss.
_TOTAL_STEP, _STALLED_STEP = 6.0, 1.5
_MAX_DEFAULT_ITER = 3000
_SHALLOW_LEAF_COUNT, _DEEP_LEAF_COUNT = 6, 24


class BoostedTreesFamily(ModelFamily):
    """Histogram gradient boosting, with shallow and with deep trees.

    Its features are unscaled, and keep their missing values. Unless the setting "max_iter" is given, each fold stops
    early, and a refit takes the folds' mean number of iterations.
    """

    name = "boosted_trees"
    complexity_rank = 70
    is_opaque = True
    label = "boosted trees"
    encoding = "trees"
    training_losses = ("absolute_error", "poisson")
    portfolio_size = 2
    gains_from_rows = True

    def __init__(self, context: FamilyContext) -> None:
        if context.is_sparse and not context.column_count:
            raise InputError("The model 'boosted_trees' cannot take a sparse matrix. Pass a dense X or another model.")
        super().__init__(context)
        is_shallow_only = context.class_count > 5
        leaf_counts = (_SHALLOW_LEAF_COUNT,) if is_shallow_only else (_SHALLOW_LEAF_COUNT, _DEEP_LEAF_COUNT)
        max_leaf_count = 128 if context.plan.row_count * context.plan.effort_scale > 10_000 else 32
        self.search_space = (make_capacity_range("max_leaf_nodes", leaf_counts, 4, (3, max_leaf_count)),)
        if (context.column_count or context.feature_count) > 2 * _SELECTED_FEATURE_COUNT:
            # Empty bounds fix the value.
            self.search_space += (make_feature_count_range("features", (_SELECTED_FEATURE_COUNT,), (0, 0)),)

    @classmethod
    def is_applicable(cls, context: FamilyContext) -> bool:
        min_rows = 100 * context.class_count if context.class_count > MANY_CLASSES else 50
        has_dense_encoding = context.column_count > 0 or not (context.is_wide or context.is_sparse)
        return context.plan.row_count >= min_rows and has_dense_encoding

    def resolve_family(self, overrides: Mapping[str, Any]) -> ModelFamily:
        """A fixed number of iterations joins the search space, from which the remedies take others."""
        if "max_iter" not in overrides:
            return self
        family = type(self)(self.context)
        family.search_space += (make_capacity_range("max_iter", (100,), 3, (10, 1000)),)
        return family

    def list_variants(self) -> list[Settings]:
        """Trees predict no level beyond those of their training rows, so on later rows a linear trend may help."""
        context, variants = self.context, super().list_variants()
        if not context.is_chronological or context.class_count:
            return variants
        # Residuals can be negative, which the Poisson loss does not allow.
        loss = {"loss": "squared_error"} if context.training_loss == "poisson" else {}
        return [*variants, {"detrend": True, **loss}]

    def get_early_stopping_settings(self, settings: Settings) -> Settings:
        plan = self.context.plan
        if settings.keys() & {"max_iter", "early_stopping"} or plan.row_count < _MIN_EARLY_STOPPING_ROWS:
            return {}
        # Each iteration fits one tree per class, and the time of a tree is linear in its leaves.
        tree_count = self.context.class_count if self.context.class_count > 2 else 1
        max_iter = 15_000 * plan.effort_scale / tree_count / ((settings.get("max_leaf_nodes") or 128) + 6)
        max_iter = 100 * plan.effort_scale if plan.is_huge else max_iter
        stopping = {
            "n_iter_no_change": self._count_iterations(_STALLED_STEP, settings),
            "max_iter": max(100, round(max_iter)),
        }
        return stopping | ({"early_stopping": True, "tol": 0.0} if self._needs_scikit_learn(settings) else {})

    def declare_categories(self, pipeline: Pipeline, code_counts: Sequence[int]) -> None:
        model = getattr(pipeline[-1], "regressor", pipeline[-1])
        categorical = [index for index, count in enumerate(code_counts) if count <= _MAX_CODES]
        # scikit-learn would import pandas for them, which is unsafe on concurrent threads.
        is_native = isinstance(model, BoostedTreesClassifier | BoostedTreesRegressor)
        if categorical and is_native and len(pipeline) == 1:  # a transform would move the features
            model.set_params(categorical_features=categorical)

    def build_pipeline(self, settings: Settings, row_count: int) -> Pipeline:
        context, plan, is_classifier = self.context, self.context.plan, self.context.class_count > 0
        if self._needs_scikit_learn(settings):
            model_type = HistGradientBoostingClassifier if is_classifier else HistGradientBoostingRegressor
            model = model_type(early_stopping=False, max_bins=min(max(row_count // _MIN_LEAF_ROWS, 2), 255))
        else:
            model = BoostedTreesClassifier() if is_classifier else BoostedTreesRegressor()
        model.set_params(
            max_iter=self._count_iterations(_TOTAL_STEP, settings),
            learning_rate=self._learning_rate,
            min_samples_leaf=20 if plan.is_huge else _MIN_LEAF_ROWS,
            max_features=min(1.0, max(0.3, round(1.7 / sqrt(context.column_count or context.feature_count), 2))),
            l2_regularization=1.0 if is_classifier else 0.0,
            random_state=plan.seed,
        )
        pipeline = self.assemble_pipeline(model, settings, ["detrend"])
        if settings.get("detrend"):
            if is_classifier or model.loss not in ("squared_error", "absolute_error"):
                raise InputError(f"The setting detrend needs squared or absolute error, not the loss {model.loss!r}.")
            trend_steps = SimpleImputer(keep_empty_features=True), StandardScaler(), Clipper(LINEAR_CLIP_MARGIN)
            pipeline.set_params(model=DetrendedRegressor(make_pipeline(*trend_steps, Ridge()), model))
        # Trees accept missing values, but the transforms before them do not.
        return Pipeline([("impute", SimpleImputer()), *pipeline.steps]) if len(pipeline) > 1 else pipeline

    @property
    def _learning_rate(self) -> float:
        """On a huge table, the iterations are rationed, so they take larger steps."""
        plan = self.context.plan
        return _LEARNING_RATES[plan.effort] * (1.6 if plan.is_huge else 1)

    def _count_iterations(self, total_step: float, settings: Settings) -> int:
        """Return how many iterations at the learning rate in force add up to `total_step`."""
        rate = settings.get("learning_rate")
        # The estimator rejects any other value, with a better message.
        rate = rate if isinstance(rate, int | float) and rate > 0 else self._learning_rate
        return min(max(round(total_step / rate), 5), _MAX_DEFAULT_ITER)

    def _needs_scikit_learn(self, settings: Settings) -> bool:
        """Return whether the user has set a parameter or a loss that only scikit-learn's estimator has."""
        model = BoostedTreesClassifier() if self.context.class_count else BoostedTreesRegressor()
        own_names = {*model.get_params(), *TRANSFORM_SETTINGS, "detrend", "target_transform"} - {"categorical_features"}
        return not settings.keys() <= own_names or settings.get("loss", "poisson") not in REGRESSION_LOSSES
