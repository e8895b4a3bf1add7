"""Target leakage: a few columns that determine the target, in all rows or in a large part of them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from fitdoctor.diagnosis.checks.base import (
    MAX_BASELINE_ROWS,
    MIN_BASELINE_ROWS,
    BaselineModels,
    CheckContext,
    DataCheck,
    ModelEvaluation,
)
from fitdoctor.diagnosis.data.column_names import is_id_name
from fitdoctor.diagnosis.data.dataset import Dataset
from fitdoctor.diagnosis.data.preparation import PreparedData
from fitdoctor.diagnosis.data.splits import Split, make_random_folds, subsample_folds
from fitdoctor.diagnosis.metrics import BALANCED_ERROR, RMSE
from fitdoctor.diagnosis.results import Finding
from fitdoctor.formatting import quote_values

MAX_SET_SIZE = 3  # columns that leak the target jointly
MAX_LEAKING_COLUMNS = 6  # over all sets
MAX_RELATIVE_ERROR = 0.3  # a higher baseline error, relative to a constant prediction's, rules leakage out
# A partial leak determines the target in this fraction of the rows or of a class, and lowers the error by this ratio.
MIN_PARTIAL_FRACTION = 0.3
MIN_PARTIAL_ERROR_RATIO = 1.15
MIN_PARTIAL_ROWS = 15
_MAX_SCREENED_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class LeakageCheck(DataCheck):
    """Find columns that predict all rows or many with almost no error, where the other columns do far worse.

    `indices` are the rows that were examined, and `columns` is empty if nothing leaks.
    """

    kind = "leak"
    priority = 10

    columns: list[str]
    indices: np.ndarray

    @classmethod
    def detect(cls, data: PreparedData, context: CheckContext) -> Self | None:
        dataset, indices, baseline = data.dataset, context.non_test_indices, context.baseline
        if len(dataset.columns) < 2 or len(indices) < MIN_BASELINE_ROWS:
            return None
        if (earlier := context.get_detected(cls)) and np.array_equal(earlier.indices, indices):
            return earlier
        dataset = replace(dataset, metric=BALANCED_ERROR if dataset.class_count else RMSE)
        if dataset.time is not None and not data.group_columns:  # there are too few blocks of time to stratify
            dataset = replace(dataset, groups=np.argsort(data.order))
        folds = subsample_folds(make_random_folds(dataset, indices, 3), MAX_BASELINE_ROWS)
        folds = folds[: 3 if len(dataset) < 300 else 1]
        full_error = _compute_relative_error(dataset, folds, baseline)
        columns = _find_exact_leaks(dataset, folds, baseline, full_error)
        remaining = dataset.drop_columns(columns)
        rows = remaining.take_rows(indices[:_MAX_SCREENED_ROWS])
        # An untuned model may gain little from a copy of the target in some rows, but no honest column is one.
        copies, indicators = _list_partial_copies(rows), _list_class_indicators(rows)
        if 0 < len(candidates := {*copies, *indicators}) <= min(MAX_LEAKING_COLUMNS, len(remaining.columns) - 1):
            error = _compute_relative_error(remaining, folds, baseline) if columns else full_error
            error_without = _compute_relative_error(remaining.drop_columns(candidates), folds, baseline)
            if error_without > max(0.1, 0 if copies else MIN_PARTIAL_ERROR_RATIO * error):
                columns += candidates
        return cls([name for name in dataset.columns if name in columns], indices)

    def report(self, data: PreparedData, evaluation: ModelEvaluation) -> Finding | None:
        # A leaking column may since have become the group column, which is not a feature.
        columns = [name for name in self.columns if name in data.dataset.columns]
        columns = [name for name in columns if not _is_known_id(data, name)]
        if not 0 < len(columns) < len(data.dataset.columns):
            return None
        errors = {
            "with": evaluation.validation_error,
            "without": evaluation.cross_validate_untuned(data.dataset.drop_columns(columns), evaluation.folds),
        }
        error_with, error_without = map(data.dataset.metric.format_error, errors.values())
        verb, subject, pronoun = ("give", "they are", "them") if len(columns) > 1 else ("gives", "it is", "it")
        message = (
            f"{quote_values(columns)} {verb} the target away: the validation error is {error_with} with {pronoun} and "
            f"{error_without} without. That is either an exact relationship or target leakage, and the data cannot "
            f"say which. Unless {subject} known before the target is, leave {pronoun} out with --drop."
        )
        return Finding(self.kind, tuple(columns), message, serious=True, errors=errors)


def drop_leaking_columns(dataset: Dataset, context: CheckContext) -> Dataset:
    """Remove detected leakage, which makes every row easy and so hides group and time effects."""
    leakage = context.get_detected(LeakageCheck)
    remaining = dataset.drop_columns(leakage.columns if leakage else ())
    return remaining if remaining.columns else dataset


def _is_known_id(data: PreparedData, name: str) -> bool:
    """Return whether a column is known before the target by its nature: an id, or the series of a panel."""
    if name not in data.known_columns or data.time_column is None:
        return name in data.known_columns and is_id_name(name)
    return is_id_name(name) or data.input_dataset.X[[name, data.time_column]].n_unique() > 0.9 * len(data.dataset)


def _find_exact_leaks(dataset: Dataset, folds: list[Split], baseline: BaselineModels, full_error: float) -> list[str]:
    """Remove sets of columns that determine the target, and return them if the error then rises threefold."""
    remaining, error = dataset, full_error
    while error < MAX_RELATIVE_ERROR and (columns := _find_leaking_set(remaining, folds, baseline)):
        remaining = remaining.drop_columns(columns)
        if not remaining.columns or len(dataset.columns) - len(remaining.columns) > MAX_LEAKING_COLUMNS:
            return []
        error = _compute_relative_error(remaining, folds, baseline)
    return (
        [name for name in dataset.columns if name not in remaining.columns] if error > max(3 * full_error, 0.1) else []
    )


def _list_partial_copies(dataset: Dataset) -> list[str]:
    """Return the columns that equal a numeric target in many rows, or determine it wherever they have a value."""
    targets, counts = np.unique(dataset.y, return_counts=True)
    if dataset.class_count or len(targets) <= 20:
        return []
    ranks, is_varied = pl.Series(dataset.y).rank().to_numpy(), dataset.y != targets[counts.argmax()]

    def is_copy(values: pl.Series) -> bool:
        if values.dtype.is_numeric() and (values.to_numpy() == dataset.y)[is_varied].mean() >= MIN_PARTIAL_FRACTION:
            return True
        return any(_determines_ranks(ranks, indices) for indices in _split_by_default_value(values))

    return [values.name for values in dataset.X if is_copy(values)]


def _list_class_indicators(dataset: Dataset) -> list[str]:
    """Return the columns that give away the class of many rows, or whether a numeric target has its mode, such as 0."""
    labels = dataset.y
    if not dataset.class_count:
        targets, counts = np.unique(dataset.y, return_counts=True)
        if counts.max() < 0.1 * len(labels):
            return []
        labels = (dataset.y == targets[counts.argmax()]).astype(int)
    return [
        values.name
        for values in dataset.X
        if any(_determines_labels(labels, indices) for indices in _split_by_default_value(values))
    ]


def _split_by_default_value(values: pl.Series) -> list[np.ndarray]:
    """Return the rows with a default value, and the others sorted by value. The defaults are null and the mode."""
    codes = values.rank("dense").fill_null(0).to_numpy()
    counts, subsets = np.bincount(codes), []
    for default in {0, int(counts.argmax())}:
        if counts[default] >= max(MIN_PARTIAL_ROWS, 0.1 * len(codes) * bool(default)):
            order = np.argsort(codes, kind="stable")
            subsets += [np.flatnonzero(codes == default), order[codes[order] != default]]
    return [indices for indices in subsets if len(indices) >= MIN_PARTIAL_ROWS]


def _determines_labels(labels: np.ndarray, indices: np.ndarray) -> bool:
    """Return whether the rows `indices` hold much of a class, and neighbors among them almost always share a class."""
    counts = np.bincount(labels)
    subset_counts = np.bincount(labels[indices], minlength=len(counts))
    chance_mismatches = len(indices) - subset_counts @ counts / len(labels)
    is_large = (subset_counts >= np.maximum(MIN_PARTIAL_FRACTION * counts, MIN_PARTIAL_ROWS)).any()
    mismatches = np.count_nonzero(np.diff(labels[indices]))
    return bool(is_large and chance_mismatches >= MIN_PARTIAL_ROWS and mismatches <= 0.05 * chance_mismatches)


def _determines_ranks(ranks: np.ndarray, indices: np.ndarray) -> bool:
    """Return whether the rows `indices` are many, and neighbors among them have nearly the same target."""
    subset = ranks[indices]
    return len(subset) >= MIN_PARTIAL_FRACTION * len(ranks) and np.square(np.diff(subset)).mean() < 0.02 * subset.var()


def _find_leaking_set(dataset: Dataset, folds: list[Split], baseline: BaselineModels) -> list[str]:
    """Return the fewest top-ranked columns that leave almost no error, or an empty list."""
    rankings = baseline.rank_columns(dataset, folds)
    # Most of a few columns often separate classes exactly, as the three channels of a color do.
    max_size = (len(dataset.columns) - 1) // 2 if dataset.class_count else MAX_SET_SIZE
    for size in range(1, np.clip(max_size, 1, MAX_SET_SIZE) + 1):
        # One column may be a noisy copy of the target. A larger set counts only if it is nearly exact.
        max_error = 0.04 if size > 1 else 0.05 if dataset.class_count else 0.12
        for columns in dict.fromkeys(tuple(sorted(ranking[:size])) for ranking in rankings):
            if _compute_relative_error(dataset.select_columns(columns), folds, baseline, size > 1) < max_error:
                return list(columns)
    return []


def _compute_relative_error(
    dataset: Dataset, folds: list[Split], baseline: BaselineModels, quadratic: bool = False
) -> float:
    """Return the baseline model's error divided by that of a constant prediction."""
    result = baseline.cross_validate(dataset, folds, extrapolate=True, quadratic=quadratic)
    return result.error / result.constant_error if result.constant_error else 1.0
