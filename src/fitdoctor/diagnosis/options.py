"""The user's options for a diagnosis. Field names match the command-line flags."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from fitdoctor.diagnosis.families import FAMILIES
from fitdoctor.diagnosis.metrics import COST, METRIC_ALIASES, METRICS, RMSE
from fitdoctor.diagnosis.plan import EFFORT_SCALES
from fitdoctor.errors import InputError
from fitdoctor.formatting import join_with_and
lazy from fitdoctor.numerics.gpu.devices import require_device

TASKS = ("regression", "classification")
EFFORTS = tuple(EFFORT_SCALES)
MAX_CLASSES = 500
_MAX_COST = 1e12
_THRESHOLD_OPTIONS = ("false_negative_cost", "min_recall", "min_precision")


@dataclass(frozen=True)
class Options:
    """The validated keyword arguments of `diagnose`.

    `group` and `time` are a column name, "none" to disable the check, or None to detect the column.
    `model` is a key of `FAMILIES` or a scikit-learn estimator, and `set` fixes its hyperparameters.
    """

    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    group: str | None = None
    time: str | None = None
    task: str | None = None
    metric: str | None = None
    goal: float | None = None
    model: Any = None
    set: Mapping[str, Any] = field(default_factory=dict)
    effort: str = "normal"
    seed: int = 0
    weight: str | None = None
    positive: Any = None
    false_negative_cost: float | None = None
    min_recall: float | None = None
    min_precision: float | None = None
    horizon: int | None = None
    scale: bool = True
    device: str = "cpu"
    derive: Sequence[str] = ()
    drop_suspects: bool = False

    def __post_init__(self) -> None:
        for name in ("drop", "keep", "derive"):
            columns = () if getattr(self, name) is None else getattr(self, name)
            object.__setattr__(self, name, (columns,) if isinstance(columns, str | Integral) else tuple(columns))
        object.__setattr__(self, "set", dict(self.set or {}))
        if self.task is not None:
            _check_choice("task", self.task, TASKS)
        _check_choice("effort", self.effort, EFFORTS)
        self._check_model()
        if self.goal is not None and not (isinstance(self.goal, Real) and 0 <= self.goal < math.inf):
            raise InputError(f"goal must be a finite, non-negative error value, not {self.goal!r}.")
        if self.metric is not None:
            self._resolve_metric()
        self._check_threshold_options()
        if self.horizon is not None and not (isinstance(self.horizon, Integral) and self.horizon >= 1):
            raise InputError(f"horizon must be a number of time steps, 1 or more, not {self.horizon!r}.")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise InputError(f"seed must be an integer from 0 to {2**32 - 1}, not {self.seed!r}.")
        if self.device != "cpu":
            require_device(self.device)

    @property
    def is_model_fixed(self) -> bool:
        """Whether the user specified the model completely, so that not even its decision threshold is tuned."""
        return self.model is not None and (bool(self.set) or not isinstance(self.model, str))

    @property
    def formulas(self) -> list[str]:
        """The distinct formulas of `derive`."""
        return [formula for formula in dict.fromkeys(map(str, self.derive)) if formula.lower() != "none"]

    @property
    def screens_formulas(self) -> bool:
        """Whether to search for derived features, which "none" in `derive` disables."""
        return "none" not in (str(formula).lower() for formula in self.derive)

    @property
    def split_columns(self) -> dict[str, str]:
        """The columns named by `group` and `time`, keyed by option name."""
        requested = {"group": self.group, "time": self.time}
        return {option: name for option, name in requested.items() if name is not None and str(name).lower() != "none"}

    @property
    def decision_options(self) -> list[str]:
        """The names of the given options that need a target of two classes."""
        return [name for name in ("positive", *_THRESHOLD_OPTIONS) if getattr(self, name) is not None]

    @property
    def requested_task(self) -> str | None:
        """The task that `task`, `metric`, `model` and `decision_options` imply, or None if they imply none."""
        implied_tasks = {
            f"the task {self.task}": self.task,
            f"the metric {self.metric}": METRICS[self.metric].task if self.metric else None,
            "the model": _get_model_task(self.model),
            **dict.fromkeys(self.decision_options, "classification"),
        }
        tasks = {option: task for option, task in implied_tasks.items() if task}
        if len(set(tasks.values())) > 1:
            conflicts = "; ".join(f"{option} is for {task}" for option, task in tasks.items())
            raise InputError(f"These options disagree: {conflicts}.")
        return next(iter(tasks.values()), None)

    def _resolve_metric(self) -> None:
        """Replace the name of a score, such as accuracy, with that of its error."""
        _check_choice("metric", self.metric, [*METRICS, *METRIC_ALIASES])
        if self.metric not in METRIC_ALIASES:
            return
        error_name = METRIC_ALIASES[self.metric]
        if self.goal is not None and (0 < self.goal <= 1 if error_name == RMSE.name else self.goal > 0.5):
            raise InputError(
                f"goal is an error, for which lower is better, and {self.goal} looks like a value of {self.metric}. "
                f"Use the metric {error_name}, with a goal in that error."
            )
        object.__setattr__(self, "metric", error_name)

    def _check_threshold_options(self) -> None:
        names = [name for name in _THRESHOLD_OPTIONS if getattr(self, name) is not None]
        for name in names:
            value, is_cost = getattr(self, name), name == "false_negative_cost"
            if not (isinstance(value, Real) and 0 < float(value) <= (_MAX_COST if is_cost else 1)):
                expected = "a positive number" if is_cost else "a fraction above 0 and at most 1"
                raise InputError(f"{name} must be {expected}, not {value!r}.")
        if len(names) > 1:
            raise InputError(f"{join_with_and(names)} each set the decision threshold. Give only one of them.")
        if self.metric == COST.name and self.false_negative_cost is None:
            raise InputError("The metric cost requires false_negative_cost. A false positive costs 1.")

    def _check_model(self) -> None:
        if self.model is None:
            if self.set:
                raise InputError("set fixes the hyperparameters of one model, so it requires --model.")
        elif isinstance(self.model, str):
            _check_choice("model", self.model, FAMILIES)
        elif isinstance(self.model, type):
            raise InputError(f"model is a class. Pass an instance: {self.model.__name__}().")
        elif not all(hasattr(self.model, method) for method in ("fit", "predict", "get_params")):
            raise InputError(f"model must be a scikit-learn estimator or one of: {', '.join(FAMILIES)}.")


def _get_model_task(model: Any) -> str | None:
    if isinstance(model, str):
        return FAMILIES[model].task
    estimator_type = model.__sklearn_tags__().estimator_type if hasattr(model, "__sklearn_tags__") else ""
    return {"classifier": "classification", "regressor": "regression"}.get(estimator_type)


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} cannot be {value!r}. Choose from: {', '.join(choices)}.")
