"""Features of categorical columns: one-hot encoding, and ordinal and target encoding for trees."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import repeat
from typing import Self

import msgspec
import numpy as np
import polars as pl

from fitdoctor.preprocessing.base import Extractor, Feature, SparseEntries, TargetMatrix
from fitdoctor.tables.limits import MAX_CATEGORIES
from fitdoctor.tables.schema import Schema

MAX_LOW_CARDINALITY = 30
MAX_ONE_HOT_LEVELS = 1000
# scikit-learn's boosted trees take at most 255 categories, and one code is for infrequent values.
MAX_ORDINAL_LEVELS = 254
MAX_TARGET_COMPONENTS = 3
PRIOR_ROW_COUNT = 10
# Below this row count, starting a Polars query takes longer than a dict lookup of every value.
MIN_VECTORIZED_ROWS = 3000


class CategoricalExtractor(Extractor, frozen=True):
    """Ordinal codes for `levels`, where None is the missing value. Any other value has the code `len(levels)`."""

    column_kind = "category"

    column: str
    levels: tuple[str | None, ...]

    def __post_init__(self) -> None:
        if len(self._code_by_level) < len(self.levels):
            raise ValueError(f"column {self.column!r} has a duplicate category")

    @cached_property
    def _code_by_level(self) -> dict[str | None, int]:
        return {level: code for code, level in enumerate(self.levels)}

    def compute_codes(self, frame: pl.DataFrame) -> np.ndarray:
        values, unknown_code = frame.get_column(self.column).cast(pl.String), len(self.levels)
        if len(values) < MIN_VECTORIZED_ROWS:
            return np.fromiter(
                map(self._code_by_level.get, values.to_list(), repeat(unknown_code)), np.intp, len(values)
            )
        names = [level for level in self.levels if level is not None]
        indices = values.cast(pl.Enum(names), strict=False).to_physical().to_numpy()
        indices = np.where(np.isnan(indices), len(names), indices).astype(np.intp)
        codes = np.array([*map(self._code_by_level.get, names), unknown_code])[indices]
        codes[values.is_null().to_numpy()] = self._code_by_level.get(None, unknown_code)
        return codes


class OneHotEncoding(CategoricalExtractor, frozen=True, tag="one_hot"):
    """An indicator per frequent category. With `pools_infrequent`, infrequent and unseen ones share one more."""

    is_dense = False

    pools_infrequent: bool = msgspec.field(name="pooled")

    @classmethod
    def fit(cls, values: pl.Series, min_frequency: int) -> Self:
        counts = count_levels(values)
        levels = _select_levels(counts, min_frequency, MAX_ONE_HOT_LEVELS)
        # A binary column needs one indicator. Dropping the mode's maps unseen values to the mode.
        is_binary = len(levels) == len(counts) <= 2
        return cls(values.name, levels[1:] if is_binary else levels, 0 < len(levels) < len(counts))

    def list_features(self) -> list[Feature]:
        suffixes = ["is missing" if level is None else f"= {level}" for level in self.levels]
        suffixes += ["is rare"] * self.pools_infrequent
        return [Feature(f"{self.column} {suffix}", self.column) for suffix in suffixes]

    def transform(self, frame: pl.DataFrame) -> SparseEntries:
        codes = self.compute_codes(frame)
        row_indices = np.flatnonzero(codes < len(self.levels) + self.pools_infrequent)
        return SparseEntries(row_indices, codes[row_indices], np.ones(len(row_indices)))


class OrdinalEncoding(CategoricalExtractor, frozen=True, tag="codes"):
    """The code itself, which is the category's frequency rank. Trees can split on it as a native category."""

    @classmethod
    def fit(cls, values: pl.Series, min_frequency: int) -> Self:
        return cls(values.name, _select_levels(count_levels(values), min_frequency, MAX_ORDINAL_LEVELS))

    def list_features(self) -> list[Feature]:
        return [Feature(f"{self.column} code", self.column)]

    def transform(self, frame: pl.DataFrame) -> list[np.ndarray]:
        return [self.compute_codes(frame)]


def list_ordinal_columns(schema: Schema, columns: Iterable[str]) -> list[str]:
    """Return the columns whose ordinal codes are the first features of the "trees" form, for any training rows."""
    categorical_columns = (schema[name] for name in columns if schema[name].kind == "category")
    return [column.name for column in categorical_columns if 2 < len(column.levels) <= MAX_ORDINAL_LEVELS]


class TargetEncoding(CategoricalExtractor, frozen=True, tag="scores"):
    """A few numbers per category, on which a tree can split. Feature i of a row is `scores[i][code]`."""

    scores: tuple[tuple[float, ...], ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(len(scores) != len(self.levels) + 1 for scores in self.scores):
            raise ValueError(f"column {self.column!r} needs one score per category and one for unseen values")

    @classmethod
    def fit(cls, values: pl.Series, y: TargetMatrix | None, min_frequency: int, has_ordinal_codes: bool) -> Self:
        """Fit each category's mean target, shrunk to the global mean; for classes, its principal components.

        In a high-cardinality column, infrequent categories share a score, which would otherwise leak their targets.
        """
        counts = count_levels(values)
        is_high_cardinality = len(counts) > MAX_LOW_CARDINALITY
        levels = _select_levels(counts, max(min_frequency, PRIOR_ROW_COUNT * is_high_cardinality), MAX_CATEGORIES)
        scores = []
        if y is not None:
            codes = CategoricalExtractor(values.name, levels).compute_codes(values.to_frame())
            totals, sums = y.sum_by_code(np.arange(len(codes)), codes, len(levels) + 1)
            if np.count_nonzero(codes == len(levels)) < min_frequency:
                sums[-1] = 0  # The shared score would reveal the targets of these few rows.
            means = sums / (totals + PRIOR_ROW_COUNT)[:, None]
            components = np.linalg.svd(means * np.sqrt(totals)[:, None], full_matrices=False)[2]
            component_count = max(1, min(MAX_TARGET_COMPONENTS, means.shape[1] - 1, len(counts) - 1))
            scores = list(components[:component_count] @ means.T)
        # Categories that act only through interactions have equal means, so add the frequency rank.
        needs_rank = not scores or len(counts) > 2 or np.ptp(scores[0][: max(1, len(levels))]) == 0
        if needs_rank and not has_ordinal_codes:
            scores.append(np.arange(len(levels) + 1, dtype=np.float64))
        return cls(values.name, levels, tuple(tuple(score.tolist()) for score in scores))

    @cached_property
    def _score_matrix(self) -> np.ndarray:
        return np.array(self.scores)

    def list_features(self) -> list[Feature]:
        return [Feature(f"{self.column} score {index + 1}", self.column) for index in range(len(self.scores))]

    def transform(self, frame: pl.DataFrame) -> list[np.ndarray]:
        codes = self.compute_codes(frame)
        return [scores[codes] for scores in self._score_matrix]


def count_levels(values: pl.Series) -> Counter[str | None]:
    """Return the count of each level, in order of first occurrence, so that renaming categories changes no feature."""
    values = values.cast(pl.String)
    if len(values) < MIN_VECTORIZED_ROWS:
        return Counter(values.to_list())
    return Counter(dict(values.to_frame("level").group_by("level", maintain_order=True).len("count").rows()))


def _select_levels(counts: Counter[str | None], min_frequency: int, max_levels: int) -> tuple[str | None, ...]:
    return tuple(level for level, count in counts.most_common(max_levels) if count >= min_frequency)
