"""Hyperparameter ranges, and settings as points in them."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from fitdoctor.diagnosis.results import RemedyName

type Settings = dict[str, Any]
type Bounds = tuple[float, float]


@dataclass(frozen=True)
class HyperparameterRange:
    """One hyperparameter: its initial grid, how to step beyond it, and the remedy that each direction stands for."""

    name: str
    initial_values: tuple[Any, ...]
    increase_remedy: RemedyName
    decrease_remedy: RemedyName
    step_factor: float | None  # ratio of neighboring values; None steps by adding 1
    bounds: Bounds
    rule_value: float | None = None  # the number that a rule such as gamma="scale" evaluates to
    # The values share one fit, and the error can be flat at the largest, though the best is far above it.
    is_open_path: bool = False

    @property
    def flexibility_sign(self) -> int:
        """1 if a larger value makes the model more flexible, and -1 if it regularizes more."""
        return -1 if self.increase_remedy == "higher_lambda" else 1

    def to_number(self, value: Any) -> float:
        """Return `value` as a float. Without a `rule_value`, None means no limit, as for `max_depth`."""
        if value is None or isinstance(value, str):
            return math.inf if self.rule_value is None else self.rule_value
        return float(value)

    def get_next_value(self, value: Any, direction: int) -> Any:
        """Return the next value up (`direction` 1) or down (-1), or None if it is out of bounds."""
        number = self.to_number(value)
        if not 0 < number < math.inf:
            return None
        next_value = number + direction if self.step_factor is None else number * self.step_factor**direction
        next_value = round(next_value) if isinstance(self.initial_values[0], int) else float(f"{next_value:.6g}")
        return next_value if next_value != number and self.bounds[0] <= next_value <= self.bounds[1] else None

    def get_neighbors(self, value: Any) -> list[Any]:
        return [neighbor for direction in (-1, 1) if (neighbor := self.get_next_value(value, direction)) is not None]

    def get_remedy(self, old_value: Any, new_value: Any) -> RemedyName:
        return self.increase_remedy if self.to_number(new_value) > self.to_number(old_value) else self.decrease_remedy


def make_penalty_range(name: str, values: tuple[Any, ...], step_factor: float, bounds: Bounds) -> HyperparameterRange:
    """Return the range of a hyperparameter that regularizes more as it grows."""
    return HyperparameterRange(name, values, "higher_lambda", "lower_lambda", step_factor, bounds)


def make_open_lambda_range(values: tuple[float, ...], step_factor: float, bounds: Bounds) -> HyperparameterRange:
    """Return the range of a linear model's lambda, whose `values` may all be negligible on a large table."""
    return replace(make_penalty_range("lambda", values, step_factor, bounds), is_open_path=True)


def make_capacity_range(name: str, values: tuple[Any, ...], step_factor: float, bounds: Bounds) -> HyperparameterRange:
    """Return the range of a hyperparameter that regularizes less as it grows."""
    return HyperparameterRange(name, values, "lower_lambda", "higher_lambda", step_factor, bounds)


def make_feature_count_range(name: str, values: tuple[int, ...], bounds: Bounds) -> HyperparameterRange:
    return HyperparameterRange(name, values, "more_features", "fewer_features", 2, bounds)


def make_degree_range(name: str, values: tuple[int, ...], bounds: Bounds) -> HyperparameterRange:
    return HyperparameterRange(name, values, "polynomial_features", "fewer_features", None, bounds)


def expand_grid(grid: dict[str, list[Any]]) -> list[Settings]:
    return [dict(zip(grid, point, strict=True)) for point in product(*grid.values())]


def make_settings_key(settings: Settings) -> str:
    """Return a cache key that is equal for settings that differ only by rounding."""
    rounded = {name: f"{value:.5g}" if isinstance(value, int | float) else value for name, value in settings.items()}
    return repr(sorted(rounded.items()))


def format_setting(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
