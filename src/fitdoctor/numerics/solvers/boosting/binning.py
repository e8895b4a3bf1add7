"""Features as small integers, which index the histograms."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.runtime.jit import jit
from fitdoctor.numerics.runtime.threads import parallel_map_ranges

# One more bin holds the missing values.
MAX_BINS = 255
_MAX_SAMPLE_SIZE = 50_000


class BinnedFeatures(NamedTuple):
    """Bin b of a numeric feature holds the values above `thresholds[feature, b - 1]` and up to the next threshold.

    The bin of a categorical feature is its code. Bin `bin_counts[feature]` holds NaN.
    """

    bins: ndarray  # of shape (rows, features)
    bin_counts: ndarray
    thresholds: ndarray  # of shape (features, MAX_BINS + 1), padded with infinity
    is_categorical: ndarray


def bin_features(
    X: ndarray, max_bins: int, min_bin_rows: int, is_categorical: ndarray, generator: np.random.Generator
) -> BinnedFeatures:
    """Divide each numeric feature into at most `max_bins` bins of similar row counts, none below `min_bin_rows`."""
    row_count, feature_count = X.shape
    sample = X if row_count <= _MAX_SAMPLE_SIZE else X[generator.choice(row_count, _MAX_SAMPLE_SIZE, replace=False)]
    thresholds = np.full((feature_count, MAX_BINS + 1), np.inf)
    _select_thresholds(np.sort(sample.T.copy()), max_bins, min_bin_rows, thresholds)
    for feature in np.flatnonzero(is_categorical):
        max_code = np.fmax.reduce(X[:, feature], initial=0)
        thresholds[feature] = np.where(np.arange(MAX_BINS + 1) < max_code, np.arange(MAX_BINS + 1), np.inf)
    bins, bin_counts = np.empty(X.shape, np.uint8), (thresholds < np.inf).sum(axis=1) + 1

    def bin_range(start: int, stop: int) -> None:
        _find_bins(X[start:stop], thresholds, bin_counts, bins[start:stop])

    parallel_map_ranges(bin_range, row_count, item_cost=10 * feature_count)
    return BinnedFeatures(bins, bin_counts, thresholds, is_categorical)


@jit
def _select_thresholds(sorted_columns: ndarray, max_bins: int, min_bin_rows: int, thresholds: ndarray) -> None:
    """Store midpoints of neighboring values: all of them, or else the first at or after each quantile."""
    for feature, values in enumerate(sorted_columns):
        value_count, distinct_count = 0, 1
        for index in range(len(values)):
            value_count += values[index] == values[index]
            distinct_count += index > 0 and values[index] > values[index - 1]
        count, bin_start = 0, 0
        for index in range(1, value_count - min_bin_rows + 1):
            size = index - bin_start
            is_full = distinct_count <= max_bins or size * (max_bins - count) >= value_count - bin_start
            if is_full and size >= min_bin_rows and values[index] > values[index - 1]:
                midpoint = values[index - 1] / 2 + values[index] / 2
                thresholds[feature, count] = midpoint if midpoint < values[index] else values[index - 1]
                count, bin_start = count + 1, index


@jit
def _find_bins(X: ndarray, thresholds: ndarray, bin_counts: ndarray, bins: ndarray) -> None:
    for row in range(len(X)):
        for feature in range(X.shape[1]):
            x, index = X[row, feature], np.uint64(0)
            # A binary search of fixed length has no branches.
            for level in range(8):
                step = np.uint64(128 >> level)
                index += step * np.uint64(x > thresholds[feature, index + step - np.uint64(1)])
            bins[row, feature] = index if x == x else np.uint64(bin_counts[feature])
