"""A sample of distinct rows that does not depend on their order or partitioning.

It consists of the rows with the smallest hashes. Copies of a row are merged, so that a weight is equivalent to copies
and a duplicate does not leak into a validation fold.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.kernels.landmarks import hash_rows
from fitdoctor.numerics.runtime.memory import require_memory
from fitdoctor.numerics.runtime.threads import parallel_map
from fitdoctor.numerics.solvers.learned_kernel.model import to_dense

FOLD_COUNT = 5
_HASH_BLOCK_ENTRIES = 500_000


class TrainingRows(NamedTuple):
    X: Any
    # Of shape (rows, targets).
    Y: ndarray
    weights: ndarray

    def take(self, indices: ndarray | slice) -> "TrainingRows":
        return TrainingRows(self.X[indices], self.Y[indices], self.weights[indices])


class RowSample(NamedTuple):
    """Distinct rows in increasing order of `keys`, each with its total weight and its number of copies."""

    rows: TrainingRows
    keys: ndarray
    copy_counts: ndarray

    def split_recurring_rows(self, max_size: int) -> TrainingRows:
        """Return the rows, with each one that has a copy for every fold divided into that many consecutive rows.

        Such rows are cells of a discrete table, which new data will repeat, so every fold should train on them.
        """
        repeats = np.where(self.copy_counts >= FOLD_COUNT, FOLD_COUNT, 1)
        indices = np.repeat(np.arange(len(repeats)), repeats)[:max_size]
        return self.rows._replace(weights=self.rows.weights / repeats).take(indices)


def draw_sample(max_size: int, seed: int, rows: TrainingRows) -> RowSample:
    """Return the `max_size` distinct rows with the smallest hashes, as dense arrays."""
    row_count, column_count = rows.X.shape
    size = min(max_size, row_count)
    # Scaling, clipping and clustering hold several copies of the sample.
    require_memory(32 * size * column_count, f"A dense sample of {size:,} x {column_count:,}", "Use fewer columns.")
    block_size = max(1, _HASH_BLOCK_ENTRIES // column_count)

    def hash_block(start: int) -> ndarray:
        block = rows.take(slice(start, start + block_size))
        return hash_rows(np.hstack([to_dense(block.X), block.Y]), seed)

    keys = np.concatenate(parallel_map(hash_block, range(0, row_count, block_size)))
    return _select_smallest_keys(max_size, RowSample(rows, keys, np.ones(row_count)))


def merge_samples(max_size: int, left: RowSample, right: RowSample) -> RowSample:
    """Return the sample of two partitions together."""
    rows = TrainingRows(*map(np.concatenate, zip(left.rows, right.rows, strict=True)))
    keys, copy_counts = map(np.concatenate, zip(left[1:], right[1:], strict=True))
    return _select_smallest_keys(max_size, RowSample(rows, keys, copy_counts))


def _select_smallest_keys(max_size: int, sample: RowSample) -> RowSample:
    # Only the smallest keys need sorting, unless they have so many copies that too few are distinct.
    rank = min(4 * max_size, len(sample.keys) - 1)
    indices = np.flatnonzero(sample.keys <= np.partition(sample.keys, rank)[rank])
    if len(indices) < len(sample.keys) and len(np.unique(sample.keys[indices])) < max_size:
        indices = np.arange(len(sample.keys))
    keys, first_indices, groups = np.unique(sample.keys[indices], return_index=True, return_inverse=True)
    X, Y, _ = sample.rows.take(indices[first_indices[:max_size]])
    weights, copy_counts = (
        np.bincount(groups, values[indices])[:max_size] for values in (sample.rows.weights, sample.copy_counts)
    )
    return RowSample(TrainingRows(np.asarray(to_dense(X), float), Y, weights), keys[:max_size], copy_counts)
