"""Ridge regression and logistic regression: the baseline family."""

from math import inf
from typing import Any

lazy from sklearn.linear_model import PoissonRegressor
lazy from sklearn.pipeline import Pipeline

from fitdoctor.diagnosis.families.base import FamilyContext, ModelFamily
from fitdoctor.diagnosis.families.search_space import HyperparameterRange, Settings, make_open_lambda_range
from fitdoctor.errors import InputError
lazy from fitdoctor.estimators.linear_model import LogisticRegression, Ridge
lazy from fitdoctor.predictor.absolute_error import AbsoluteErrorRidge

TEXTBOOK_LAMBDAS = (0.0, *(round(0.01 * 2**exponent, 2) for exponent in range(11)))
LINEAR_LOSSES = ("absolute_error", "poisson")


class LinearFamily(ModelFamily):
    """A linear model with an L2 penalty of strength `lambda`."""

    name = "linear"
    complexity_rank = 10
    training_losses = LINEAR_LOSSES
    is_linear = True
    is_baseline = True

    def __init__(self, context: FamilyContext) -> None:
        super().__init__(context)
        self.label = "logistic regression" if context.class_count else "linear regression"
        self.search_space = (make_lambda_range(context, stride=1),)
        self.path_parameters = get_lambda_path(context)

    def build_pipeline(self, settings: Settings, row_count: int) -> Pipeline:
        model = build_linear_model(self.context, settings, row_count)
        return self.assemble_pipeline(model, settings, ["lambda", "loss"])


def build_linear_model(context: FamilyContext, settings: Settings, row_count: int) -> Any:
    """Return the estimator for the settings "lambda" and "loss"."""
    penalty = settings["lambda"]
    match settings.get("loss"):
        case None | "log_loss" if context.class_count:
            return LogisticRegression(C=1 / penalty if penalty else inf)
        case loss if context.class_count:
            raise InputError(f"The setting loss must be log_loss for classification, not {loss!r}.")
        case None | "squared_error":
            return Ridge(alpha=penalty)
        case "absolute_error":
            return AbsoluteErrorRidge(alpha=penalty)
        case "poisson":  # its penalty is relative to the mean loss
            solver = "lbfgs" if context.is_wide else "newton-cholesky"
            return PoissonRegressor(alpha=penalty / row_count, solver=solver)
    raise InputError(f"The setting loss must be squared_error, absolute_error or poisson, not {settings['loss']!r}.")


def get_lambda_path(context: FamilyContext) -> dict[str, str]:
    """Return the `path_parameters` of `build_linear_model`'s estimator."""
    return {"lambda": "C" if context.class_count else "alpha"}


def make_lambda_range(context: FamilyContext, stride: int) -> HyperparameterRange:
    """Return the textbook's grid. A `stride` above 1 thins it, for models in which each value is costly."""
    if context.class_count:
        # Separable classes have no optimum at lambda 0.
        return make_open_lambda_range(TEXTBOOK_LAMBDAS[:0:-stride][::-1], 2**stride, (1e-4, 1e6))
    if stride > 1 and context.feature_count > 3:
        # Without a penalty, many collinear terms need a much slower solver.
        return make_open_lambda_range(TEXTBOOK_LAMBDAS[1::2], 4, (1e-4, 1e7))
    return make_open_lambda_range(TEXTBOOK_LAMBDAS, 2, (0.01, 1e7))
