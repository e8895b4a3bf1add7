"""A linear model on Gaussian kernel features, whose landmarks are no training rows."""

from collections.abc import Mapping
from math import sqrt
from typing import Any

lazy from sklearn.pipeline import Pipeline

from fitdoctor.diagnosis.families.base import FamilyContext, ModelFamily
from fitdoctor.diagnosis.families.kernel_svm import KernelSvmFamily, make_sigma_range, to_gamma
from fitdoctor.diagnosis.families.linear import LINEAR_LOSSES, build_linear_model, get_lambda_path
from fitdoctor.diagnosis.families.search_space import Settings, make_open_lambda_range, make_penalty_range
lazy from fitdoctor.estimators.kernel_approximation import LandmarkFeatures


class KernelFamily(ModelFamily):
    """The linear family on whitened similarities to private landmarks, with bandwidth `sigma`."""

    name = "kernel"
    complexity_rank = 50
    is_opaque = True
    training_losses = LINEAR_LOSSES

    def __init__(self, context: FamilyContext) -> None:
        super().__init__(context)
        if context.class_count:
            self.label = "Gaussian kernel logistic regression"
            lambda_range = make_penalty_range("lambda", (0.01, 0.04, 0.16, 0.64), 4, (5e-4, 1e4))
        else:
            self.label = "Gaussian kernel regression"
            lambda_range = make_open_lambda_range(tuple(0.01 * 4.0**k for k in range(-3, 6)), 4, (1e-8, 1e4))
        self.search_space = (lambda_range, make_sigma_range(context))
        self.path_parameters = get_lambda_path(context)

    @classmethod
    def is_applicable(cls, context: FamilyContext) -> bool:
        return not context.is_wide

    def resolve_family(self, overrides: Mapping[str, Any]) -> ModelFamily:
        """`C` is the parameter of the exact SVM, so setting it names that model where it can use every row."""
        names_svm = "C" in overrides and self.context.class_count and not self.context.plan.is_huge
        return KernelSvmFamily(self.context) if names_svm else self

    def build_pipeline(self, settings: Settings, row_count: int) -> Pipeline:
        plan = self.context.plan
        max_landmarks = 150 if plan.row_count < 600 else 250 if plan.is_small or plan.is_huge else 350
        landmarks = LandmarkFeatures(
            gamma=to_gamma(settings["sigma"]),
            n_landmarks=min(row_count, int(max_landmarks * sqrt(plan.effort_scale))),
            private=True,
            whiten=True,
            random_state=plan.seed,
            device=plan.device,
        )
        model = build_linear_model(self.context, settings, row_count)
        return self.assemble_pipeline(model, settings, ["sigma", "lambda", "loss"], [("landmarks", landmarks)])

    def get_surface_point(self, settings: Settings) -> tuple[float, float] | None:
        return (
            (1 / (settings["lambda"] or 1e-12), settings["sigma"]) if settings.keys() == {"lambda", "sigma"} else None
        )
