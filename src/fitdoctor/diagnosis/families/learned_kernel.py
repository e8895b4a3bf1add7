"""The kernel that learns which directions of the input matter."""

from collections.abc import Collection, Mapping
from math import sqrt
from typing import Any

lazy from sklearn.pipeline import Pipeline

from fitdoctor.diagnosis.families.base import MANY_CLASSES, FamilyContext, ModelFamily, Variation
from fitdoctor.diagnosis.families.linear import build_linear_model, get_lambda_path
from fitdoctor.diagnosis.families.search_space import Settings, make_penalty_range
from fitdoctor.diagnosis.results import RemedyName
lazy from fitdoctor.estimators.learned_kernel import (
    LearnedKernelClassifier,
    LearnedKernelFeatures,
    LearnedKernelRegressor,
)

_MIN_ROWS = 50
_MAX_FEATURES = 500  # rows are made dense, and the time is linear in the features
_LAMBDA_GRID = (0.003, 0.03, 0.3)


class LearnedKernelFamily(ModelFamily):
    """`LearnedKernelRegressor` or `LearnedKernelClassifier`, which selects its own `lambda` unless `tunes_lambda`.

    On a streamed table, the kernel is learned from a sample, and a linear model on its features from every row.
    """

    name = "learned_kernel"
    complexity_rank = 65
    is_opaque = True
    label = "learned kernel"
    gains_from_rows = True

    def __init__(self, context: FamilyContext, tunes_lambda: bool = False) -> None:
        super().__init__(context)
        penalties = _LAMBDA_GRID if tunes_lambda or context.plan.is_streamed else ("auto",)
        self.search_space = (make_penalty_range("lambda", penalties, 10, (1e-5, 1e3)),)
        if context.plan.is_streamed:
            self.path_parameters = get_lambda_path(context)
        elif tunes_lambda:
            self.path_parameters = {"lambda": "alpha"}

    @classmethod
    def is_applicable(cls, context: FamilyContext) -> bool:
        is_affordable = context.feature_count <= _MAX_FEATURES and context.class_count <= MANY_CLASSES
        return is_affordable and context.plan.row_count >= _MIN_ROWS

    def resolve_family(self, overrides: Mapping[str, Any]) -> ModelFamily:
        """A fixed penalty needs a grid of numbers, from which the remedies take others."""
        is_fixed = any(overrides.get(name, "auto") != "auto" for name in ("lambda", "alpha", "C"))
        return type(self)(self.context, tunes_lambda=True) if is_fixed else self

    def resolve_overrides(self, overrides: Mapping[str, Any]) -> Settings:
        return super().resolve_overrides({name: value for name, value in overrides.items() if value != "auto"})

    def make_transform_variations(
        self, settings: Settings, tuned_settings: Mapping[RemedyName, Settings], tried_remedies: Collection[RemedyName]
    ) -> list[Variation]:
        """It weights and combines the features by itself."""
        return []

    def build_pipeline(self, settings: Settings, row_count: int) -> Pipeline:
        plan, is_classifier = self.context.plan, self.context.class_count > 0
        # The time per row is quadratic in the landmarks.
        landmark_count = 300 if plan.is_streamed else 500 if plan.is_huge else min(max(row_count // 6, 500), 1000)
        parameters: dict[str, Any] = {
            "n_landmarks": round(landmark_count * sqrt(plan.effort_scale)),
            "max_metric_rows": round(900 * sqrt(plan.effort_scale)),
            "max_iter": 1 if plan.is_quick else 3,
            "random_state": plan.seed,
            "device": plan.device,
        }
        if not plan.is_streamed:
            model_type = LearnedKernelClassifier if is_classifier else LearnedKernelRegressor
            return self.assemble_pipeline(model_type(alpha=settings["lambda"], **parameters), settings, ["lambda"])
        features = LearnedKernelFeatures(task="classification" if is_classifier else "regression", **parameters)
        model = build_linear_model(self.context, settings, row_count)
        return self.assemble_pipeline(model, settings, ["lambda", "loss"], [("landmarks", features)])
