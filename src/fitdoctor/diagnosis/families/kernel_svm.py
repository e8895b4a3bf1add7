"""The exact support vector machine with a Gaussian kernel."""

from math import sqrt

lazy from sklearn.pipeline import Pipeline

from fitdoctor.diagnosis.families.base import MANY_CLASSES, FamilyContext, ModelFamily
from fitdoctor.diagnosis.families.search_space import (
    HyperparameterRange,
    Settings,
    make_capacity_range,
    make_penalty_range,
)
from fitdoctor.errors import InputError
lazy from fitdoctor.estimators.svm.svc import SVC

_MAX_TRAIN_ROWS = 20_000  # of a huge table, since the fit time is quadratic in the rows


class KernelSvmFamily(ModelFamily):
    """`SVC` with bandwidth `sigma`. Its support vectors are training rows."""

    name = "kernel_svm"
    complexity_rank = 60
    label = "Gaussian SVM"
    path_parameters = frozendict(C="C", sigma="gamma")
    stores_rows = True

    def __init__(self, context: FamilyContext) -> None:
        if not context.class_count:
            raise InputError("The model 'kernel_svm' is for classification. For regression, use 'kernel'.")
        super().__init__(context)
        C_values = (4.0, 16.0) if context.class_count > MANY_CLASSES else (0.25, 1.0, 4.0, 16.0, 64.0)
        self.search_space = (make_capacity_range("C", C_values, 4, (0.01, 1100)), make_sigma_range(context))
        self.max_train_rows = round(_MAX_TRAIN_ROWS * context.plan.effort_scale) if context.plan.is_huge else None

    @classmethod
    def is_applicable(cls, context: FamilyContext) -> bool:
        plan = context.plan
        is_affordable = not (context.is_wide or plan.is_quick) and (plan.is_streamed or not plan.is_huge)
        return context.class_count > 0 and is_affordable

    def build_pipeline(self, settings: Settings, row_count: int) -> Pipeline:
        model = SVC(gamma=to_gamma(settings["sigma"]), device=self.context.plan.device)
        return self.assemble_pipeline(model, settings, ["sigma"])

    def get_surface_point(self, settings: Settings) -> tuple[float, float] | None:
        return (settings["C"], settings["sigma"]) if settings.keys() == {"C", "sigma"} else None


def make_sigma_range(context: FamilyContext) -> HyperparameterRange:
    """Return bandwidths around the one that scikit-learn's `gamma="scale"` would use."""
    center = float(f"{context.rms_radius / sqrt(2):.2g}")
    # The search extends a grid as far as it pays, so only a cheap one starts wide.
    is_cheap = context.plan.is_small and context.class_count <= MANY_CLASSES and not context.plan.is_quick
    factors = (0.5, 1, 2, 4) if is_cheap else (1, 2)
    return make_penalty_range("sigma", tuple(center * factor for factor in factors), 2, (center / 17, center * 17))


def to_gamma(sigma: float) -> float:
    return 1 / (2 * sigma**2)
