"""The `DataCheck` interface, and the protocols through which a check fits models."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import numpy as np

from fitdoctor.diagnosis.data.dataset import Dataset
from fitdoctor.diagnosis.data.preparation import PreparedData
from fitdoctor.diagnosis.data.splits import Split
from fitdoctor.diagnosis.options import Options
from fitdoctor.diagnosis.plan import ComputePlan
from fitdoctor.diagnosis.results import Estimate, Finding

MIN_BASELINE_ROWS = 40  # on fewer rows a baseline model is too noisy to confirm anything
MAX_BASELINE_ROWS = 2500


class BaselineResult(Protocol):
    """The cross-validation result of a baseline model."""

    @property
    def error(self) -> float: ...

    @property
    def error_estimate(self) -> Estimate:
        """The error with its 90% interval."""

    @property
    def constant_error(self) -> float:
        """The error of the best constant prediction."""

    @property
    def residuals(self) -> np.ndarray:
        """One row for each held-out row, in fold order. For classification, one-hot targets minus probabilities."""


class BaselineModels(Protocol):
    """Fast, untuned models, which are available before the model search."""

    def cross_validate(
        self, dataset: Dataset, folds: list[Split], *, extrapolate: bool = False, quadratic: bool = False
    ) -> BaselineResult:
        """Return the result of the best of a linear model, a small forest and, if `quadratic`, a quadratic model.

        With `extrapolate`, a linear regression on unclipped features competes too.
        """

    def rank_columns(self, dataset: Dataset, folds: list[Split]) -> list[list[str]]:
        """Return the columns by decreasing importance, once for each kind of baseline model."""


class ModelEvaluation(Protocol):
    """The selected model's errors, and refits on other data, which are available after the model search."""

    @property
    def validation_error(self) -> float: ...

    @property
    def test_error(self) -> float: ...

    @property
    def folds(self) -> list[Split]:
        """The folds of the model search."""

    def cross_validate_selected(self, dataset: Dataset, folds: list[Split]) -> float | None:
        """Return the error of the selected model on other rows or folds, or None if it cannot be fitted there."""

    def cross_validate_untuned(self, dataset: Dataset, folds: list[Split]) -> float:
        """Return the lower error of an untuned linear model and untuned boosted trees."""


@dataclass(frozen=True)
class CheckContext:
    """The inputs of a check other than the data.

    `keep_columns` and `split_columns` are the options of those names, resolved to exact column names.
    `non_test_indices` are the shuffled rows outside the test set of the splits so far. A check that decides anything
    from the target uses only those. `detected` holds the earlier checks that detected their condition.
    """

    options: Options
    plan: ComputePlan
    baseline: BaselineModels
    keep_columns: frozenset[str]
    split_columns: dict[str, str]
    non_test_indices: np.ndarray
    detected: tuple[DataCheck, ...] = ()

    def get_detected[Check: DataCheck](self, check_type: type[Check]) -> Check | None:
        return next((check for check in self.detected if isinstance(check, check_type)), None)


class DataCheck(ABC):
    """A condition of the data that affects the error estimate. An instance holds what was detected.

    `detect` and `apply` run before the model search, and `report` runs after it.

    Attributes
    ----------
    kind : str
        The value of `Finding.kind`.
    priority : int
        Findings are listed by increasing priority.
    """

    kind: ClassVar[str]
    priority: ClassVar[int]

    @classmethod
    @abstractmethod
    def detect(cls, data: PreparedData, context: CheckContext) -> Self | None:
        """Return an instance that describes the condition, or None if it is absent."""

    def apply(self, data: PreparedData, context: CheckContext) -> PreparedData:
        """Return the data with any change to its features or splits that the condition requires."""
        return data

    def report(self, data: PreparedData, evaluation: ModelEvaluation) -> Finding | None:
        """Return the finding for the user, if any. A change to the splits is reported by `analysis.scope` instead."""
        return None
