"""Features of numeric columns, and the standardization of dense features."""

import math
import sys
from typing import NamedTuple, Self

import msgspec
import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from fitdoctor.preprocessing.base import Extractor, Feature, has_enough_values_for_trees, to_float_array

MIN_LOG_SKEWNESS = 3
MAX_Z_SCORE = 20


class NumericFeatures(Extractor, frozen=True, tag="numbers"):
    """The values of `columns`, a log transform of `skewed_columns`, and missing indicators for `nullable_columns`.

    `medians` holds the median positive value of each skewed column.
    """

    column_kind = "number"

    columns: tuple[str, ...]
    skewed_columns: tuple[str, ...] = msgspec.field(name="long_tailed")
    medians: tuple[float, ...]
    nullable_columns: tuple[str, ...] = msgspec.field(name="with_gaps")

    def __post_init__(self) -> None:
        if len(self.medians) != len(self.skewed_columns) or any(median <= 0 for median in self.medians):
            raise ValueError("each log-transformed column needs a positive median")

    @classmethod
    def fit(cls, columns: list[pl.Series], for_trees: bool, scale: bool) -> Self:
        if for_trees:
            return cls(tuple(values.name for values in columns if has_enough_values_for_trees(values)), (), (), ())
        medians = {values.name: median for values in columns if scale and (median := _find_median_if_skewed(values))}
        nullable_columns = tuple(values.name for values in columns if values.has_nulls())
        return cls(tuple(values.name for values in columns), tuple(medians), tuple(medians.values()), nullable_columns)

    def list_features(self) -> list[Feature]:
        skewed = zip(self.skewed_columns, self.medians, strict=True)
        return [
            *(Feature(name, name, is_continuous=True) for name in self.columns),
            *(Feature(f"log(1 + {name} / {median:g})", name) for name, median in skewed),
            *(Feature(f"{name} is missing", name) for name in self.nullable_columns),
        ]

    def transform(self, frame: pl.DataFrame) -> list[np.ndarray]:
        skewed = zip(self.skewed_columns, self.medians, strict=True)
        return [
            *(frame.get_column(name).to_numpy() for name in self.columns),
            *(apply_log_transform(to_float_array(frame.get_column(name)), median) for name, median in skewed),
            *(np.isnan(to_float_array(frame.get_column(name))) for name in self.nullable_columns),
        ]


def apply_log_transform(values: np.ndarray, medians: ArrayLike) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.log1p(np.maximum(values, 0) / medians)


def _find_median_if_skewed(values: pl.Series) -> float | None:
    """Return the median positive value of a nonnegative, strongly right-skewed column, and otherwise None."""
    x = (values.drop_nulls() if values.has_nulls() else values).to_numpy()
    if len(x) < 200 or (maximum := x.max()) <= 1e-300 or x.min() < 0 or (maximum == 1 and x.dtype.kind == "i"):
        return None
    centered = x / maximum
    if (mean := centered.mean()) > 0.25:
        return None
    centered -= mean
    squares = centered * centered
    if np.einsum("i,i", squares, centered) <= MIN_LOG_SKEWNESS * len(x) * squares.mean() ** 1.5:
        return None
    positive = x[x > 0]
    median = float(f"{np.median(positive):.2g}")
    return median if 5 * median < maximum < 1e100 * median and len(np.unique(positive[:2000])) > 10 else None


class Standardization(NamedTuple):
    fill_value: float
    offset: float
    scale: float
    has_over_two_values: bool


def fit_standardization(
    values: np.ndarray, preserve_zeros: bool, min_frequency: int, sample_weight: np.ndarray | None = None
) -> Standardization:
    """Fit one feature's imputation and scaling, without overflow for any finite `values`.

    With `preserve_zeros`, a feature that is mostly zero is not centered, so that it stays sparse. No result reveals an
    extreme value that fewer than `min_frequency` rows hold.
    """
    if np.isnan(values.min()):
        is_present = ~np.isnan(values)
        values, sample_weight = values[is_present], None if sample_weight is None else sample_weight[is_present]
    low, high = float(values.min()), float(values.max())
    half_range = high / 2 - low / 2  # high - low can overflow.
    if half_range <= max(2e-16 * abs(low), 2e-16 * abs(high), sys.float_info.min):  # Constant up to rounding error.
        return Standardization(low, low, max(1.0, abs(low)), False)
    normalized = values / 2
    normalized -= low / 2
    normalized /= half_range
    normalized_mean = float(np.average(normalized, weights=sample_weight))
    mean = min(high, low + normalized_mean * half_range + normalized_mean * half_range)
    is_binary = not np.einsum("i,i", normalized, 1 - normalized)
    if is_binary:
        # Give it a range of 1 like a one-hot feature, since standardizing would inflate a rare value.
        offset, scale = low, 2 * half_range
        if min(high_count := np.count_nonzero(normalized), len(values) - high_count) < min_frequency:
            mean = offset = high if 2 * high_count > len(values) else low
            scale = _round_up_to_power_of_two(scale)
    else:
        normalized -= normalized_mean
        deviation = float(np.average(normalized * normalized, weights=sample_weight)) ** 0.5
        min_scale = 2 * max(normalized_mean, 1 - normalized_mean) / MAX_Z_SCORE * half_range
        offset, scale = mean, 2 * deviation * half_range
        if scale < min_scale:
            scale = _round_up_to_power_of_two(min_scale)
    if half_range > sys.float_info.max / 2 or (preserve_zeros and 2 * np.count_nonzero(values) < len(values)):
        offset = 0.0
    return Standardization(mean, offset, min(scale, sys.float_info.max), not is_binary)


def _round_up_to_power_of_two(value: float) -> float:
    return 2.0 ** math.ceil(min(math.log2(value), sys.float_info.max_exp - 1))
