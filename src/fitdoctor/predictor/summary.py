"""A summary of each training column, and the cells of later rows that lie outside it."""

import sys
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
import polars as pl

from fitdoctor.predictor.operators.base import check_floats, check_indices, is_sparse, require
from fitdoctor.preprocessing.categorical import CategoricalExtractor, count_levels
from fitdoctor.preprocessing.datetime import MICROSECONDS_PER_DAY, to_epoch_days
from fitdoctor.preprocessing.robust_range import MIN_SHARED_ROWS, compute_robust_range
from fitdoctor.tables.limits import MAX_CATEGORIES
from fitdoctor.tables.schema import Schema
from fitdoctor.tables.values import DATETIME

# The kinds of deviation. `OUTSIDE + i` counts the values that are more than `DISTANCES[i]` outside the range.
MISSING, UNSEEN, OUTSIDE = 0, 1, 2
DISTANCES = (0, 1, 10, 100)
KIND_COUNT = OUTSIDE + len(DISTANCES)
MAX_DISTANCE = 1e6
CONSTANT_COLUMN_DISTANCE = 2.0
MAX_QUANTILES = 16
MAX_QUANTILE_ROWS = 100_000
UNSEEN_CATEGORY = ""
"""Parsing never yields this category, since an empty cell is missing."""

type PositiveInt = Annotated[int, msgspec.Meta(gt=0)]


class Deviations(NamedTuple):
    """Cells that lie outside a summary, in coordinate format.

    A distance is NaN for a missing value and infinite for an unseen category. Otherwise it is measured from the range
    in units of the range's width, and is negative below it.
    """

    row_indices: np.ndarray
    column_indices: np.ndarray
    distances: np.ndarray

    def count_by_column(self, column_count: int) -> np.ndarray:
        """Return the number of cells of each kind, with shape (column_count, KIND_COUNT)."""
        kinds = OUTSIDE - 1 + np.searchsorted(DISTANCES, np.abs(self.distances))
        kinds[np.isinf(self.distances)], kinds[np.isnan(self.distances)] = UNSEEN, MISSING
        indices = self.column_indices * KIND_COUNT + kinds
        counts = np.bincount(indices, minlength=column_count * KIND_COUNT).reshape(column_count, KIND_COUNT)
        counts[:, : OUTSIDE - 1 : -1] = counts[:, : OUTSIDE - 1 : -1].cumsum(axis=1)
        return counts


_NO_DEVIATIONS = Deviations(np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0))


class ColumnSummary(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A named column. `level_counts` omits private categories, and only the absence of "text" is monitored."""

    name: str
    kind: Literal["number", "category", "date", "text"]
    level_counts: dict[str, PositiveInt]
    grows_with_time: bool


class TrainingSummary(msgspec.Struct, frozen=True, eq=False, dict=True, forbid_unknown_fields=True):
    """Statistics of the training columns, none of which is the value of one row. Dates are days since 1970.

    Attributes
    ----------
    columns : tuple of ColumnSummary
        Empty for a model of a matrix.
    row_count, group_count : int
        The number of rows summarized, and of independent groups among them.
    lower, upper : ndarray of shape (n_columns,)
        The robust range of each column.
    quantile_means : ndarray of shape (n_columns, n_quantiles)
        The means of equal parts of a column's sorted values.
    deviation_counts : ndarray of shape (n_columns, KIND_COUNT)
        The training rows' own deviations: missing values, private categories, and values outside the range.
    """

    columns: tuple[ColumnSummary, ...]
    row_count: PositiveInt
    group_count: PositiveInt
    lower: np.ndarray
    upper: np.ndarray
    quantile_means: np.ndarray
    deviation_counts: np.ndarray

    @classmethod
    def from_rows(
        cls, X: Any, schema: Schema | None = None, groups: np.ndarray | None = None, time: np.ndarray | None = None
    ) -> Self:
        """Summarize a typed frame, or a matrix if `schema` is None. `time` orders the rows of a time split."""
        row_count = X.shape[0]
        time_order = None if time is None else np.argsort(time, kind="stable")
        columns = tuple(_summarize_column(values, schema, time_order) for values in X) if schema else ()
        group_count = row_count if groups is None else len(np.unique(groups))
        summary = cls(columns, row_count, group_count, *np.empty((4, 0)))
        values = summary.to_matrix(X)
        lower, upper = compute_robust_range(values)
        is_categorical = [index for index, column in enumerate(columns) if column.kind == "category"]
        lower[is_categorical] = upper[is_categorical] = 0
        quantile_means = _compute_quantile_means(values, lower, upper)
        summary = msgspec.structs.replace(summary, lower=lower, upper=upper, quantile_means=quantile_means)
        return msgspec.structs.replace(
            summary, deviation_counts=summary.find_deviations(values).count_by_column(len(lower))
        )

    @property
    def is_sparse(self) -> bool:
        return self.quantile_means.shape[1] == 1

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns] or [f"x{index + 1}" for index in range(len(self.lower))]

    @cached_property
    def _level_encoders(self) -> dict[str, tuple[CategoricalExtractor, np.ndarray]]:
        """For each categorical column, its codes and the matrix entry of each code."""
        return {
            column.name: (
                CategoricalExtractor(column.name, (None, *column.level_counts)),
                np.r_[np.nan, np.zeros(len(column.level_counts)), np.inf],
            )
            for column in self.columns
            if column.kind == "category"
        }

    @cached_property
    def _expected_upper(self) -> np.ndarray:
        return np.where([column.grows_with_time for column in self.columns] or False, np.inf, self.upper)

    def to_matrix(self, X: Any) -> Any:
        """Return one number per cell of a typed frame: NaN if it is missing, inf if unseen, and 0 for other text."""
        if not self.columns:
            return X.tocsr() if is_sparse(X) else X
        matrix = np.empty((len(self.columns), X.height))
        for row, column in zip(matrix, self.columns, strict=True):
            match column.kind:
                case "number":
                    row[:] = X.get_column(column.name).to_numpy()
                case "date":
                    row[:] = to_epoch_days(X.get_column(column.name))
                case "category":
                    encoder, entries = self._level_encoders[column.name]
                    row[:] = entries[encoder.compute_codes(X)]
                case "text":
                    row[:] = np.where(X.get_column(column.name).is_null().to_numpy(), np.nan, 0)
        return matrix.T

    def find_deviations(self, values: Any) -> Deviations:
        """Return the deviations in a result of `to_matrix`. Later times under a time split are not among them."""
        if is_sparse(values):
            is_within = (values.data >= self.lower[values.indices]) & (values.data <= self.upper[values.indices])
            entries = np.flatnonzero(~is_within)
            row_indices = np.searchsorted(values.indptr, entries, side="right") - 1
            column_indices, cells = values.indices[entries].astype(np.intp), values.data[entries]
        else:
            is_within = values >= self.lower
            is_within &= values <= self._expected_upper
            if np.count_nonzero(is_within) == is_within.size:  # The usual case for a single row.
                return _NO_DEVIATIONS
            row_indices, column_indices = np.divmod(np.flatnonzero(~is_within), values.shape[1])
            cells = values[row_indices, column_indices]
        return Deviations(row_indices, column_indices, self._measure_distances(cells, column_indices))

    def make_rows(self, row_count: int) -> Any:
        """Return synthetic rows, as a typed frame or an array, with independent columns distributed as in training."""
        rng, columns = np.random.default_rng(0), []
        for index, name in enumerate(self.names):
            kind = self.columns[index].kind if self.columns else "number"
            missing_count, rare_count = self.deviation_counts[index, [MISSING, UNSEEN]]
            if kind == "category":
                counts = self.columns[index].level_counts | {UNSEEN_CATEGORY: rare_count, None: missing_count}
                positions = (np.arange(row_count) + 0.5) * self.row_count / row_count
                codes = np.searchsorted(np.cumsum(list(counts.values()))[:-1], positions)
                values = pl.Series(name, list(counts), pl.String)[codes]
            elif kind == "text":
                values = pl.Series(name, [None] * row_count, pl.String)
            else:
                present_count = row_count - round(row_count * missing_count / self.row_count)
                values = pl.Series(name, _compute_part_means(self.quantile_means[index], present_count))
                values = values.extend_constant(None, row_count - present_count)
                values = (values * MICROSECONDS_PER_DAY).cast(pl.Int64).cast(DATETIME) if kind == "date" else values
            columns.append(values[rng.permutation(row_count)])
        return pl.DataFrame(columns) if self.columns else pl.DataFrame(columns).to_numpy()

    def validate(self, schema: Schema | None, feature_count: int) -> None:
        """Raise `ValueError` unless a deserialized summary fits `schema`, or else `feature_count` matrix columns."""
        if schema:
            is_consistent = (column.kind in (schema[column.name].kind, "text") for column in self.columns)
            require(self.names == schema.names and all(is_consistent), "the summary's columns differ from the schema's")
        require(bool(self.columns) == bool(schema), "only a model with a schema has named columns")
        column_count = len(self.columns) or feature_count
        check_floats("lower", self.lower, column_count, allow_infinite=True)
        check_floats("upper", self.upper, column_count, allow_infinite=True)
        check_floats("quantile_means", self.quantile_means, column_count, None)
        check_indices("deviation_counts", self.deviation_counts, self.row_count + 1, column_count, KIND_COUNT)
        require(np.all(self.lower <= self.upper) and self.group_count <= self.row_count, "the summary is inconsistent")

    @np.errstate(all="ignore")
    def _measure_distances(self, cells: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
        lower, upper = self.lower[column_indices], self.upper[column_indices]
        excess = cells - np.where(cells < lower, lower, upper)
        magnitudes = np.where(upper > lower, np.abs(excess) / (upper - lower), CONSTANT_COLUMN_DISTANCE)
        magnitudes = np.maximum(np.minimum(magnitudes, MAX_DISTANCE), sys.float_info.min)
        return np.where(np.isfinite(cells), np.copysign(magnitudes, excess), np.abs(cells))


def _summarize_column(values: pl.Series, schema: Schema, time_order: np.ndarray | None) -> ColumnSummary:
    kind = schema[values.name].kind if values.count() >= MIN_SHARED_ROWS else "text"
    counts = count_levels(values.drop_nulls()).most_common(MAX_CATEGORIES) if kind == "category" else []
    level_counts = {str(level): count for level, count in counts if count >= MIN_SHARED_ROWS}
    grows_with_time = False
    if time_order is not None and kind in ("number", "date"):
        # A counter or a year grows with the time column, and so does any other date of the same event.
        ordered = values[time_order].drop_nulls()
        grows_with_time = kind == "date" or (ordered[0] < ordered[-1] and ordered.is_sorted())
    return ColumnSummary(values.name, kind, level_counts, grows_with_time)


def _compute_quantile_means(values: Any, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Values are clipped to the range first. The only quantile of a sparse matrix is zero."""
    if is_sparse(values):
        return np.zeros((values.shape[1], 1))
    means = np.zeros((values.shape[1], MAX_QUANTILES))
    for index, column in enumerate(values[:: 1 + len(values) // MAX_QUANTILE_ROWS].T):
        ordered = np.sort(column[np.isfinite(column)]).astype(np.float64).clip(lower[index], upper[index])
        if len(ordered) >= MIN_SHARED_ROWS:
            # A short column has fewer parts, which repeat: a power of two divides MAX_QUANTILES.
            part_count = min(MAX_QUANTILES, 1 << (len(ordered) // MIN_SHARED_ROWS).bit_length() - 1)
            means[index] = np.repeat(_compute_part_means(ordered, part_count), MAX_QUANTILES // part_count)
    return means


def _compute_part_means(ordered: np.ndarray, part_count: int) -> np.ndarray:
    """Return the means of `part_count` equal parts of sorted values. Neighboring parts may share a value."""
    cumulative = np.r_[0, np.cumsum(ordered / len(ordered) / 2)]  # Halving prevents overflow in the differences.
    boundaries = np.interp(np.linspace(0, len(ordered), part_count + 1), np.arange(len(cumulative)), cumulative)
    return (np.diff(boundaries) * part_count).clip(ordered[0] / 2, ordered[-1] / 2) * 2
