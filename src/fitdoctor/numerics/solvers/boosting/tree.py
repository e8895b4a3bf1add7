"""One regression tree on binned features, grown best leaf first.

A leaf with gradient sum G and Hessian sum H has the value -G / (H + l2), and its score G^2 / (H + l2) is twice the
decrease in the second-order approximation of the loss. Each node searches a random subset of the features, and of each
numeric feature a random subset of the thresholds. That decorrelates the trees, and smooths their sum.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from fitdoctor.numerics.runtime.blas import allocate_aligned
from fitdoctor.numerics.runtime.intrinsics import add_quadruple
from fitdoctor.numerics.runtime.jit import jit_inline
from fitdoctor.numerics.solvers.boosting.binning import MAX_BINS, BinnedFeatures

# The columns of the row statistics and of the histograms. A fourth is unused, and completes a vector.
GRADIENT, HESSIAN, COUNT = range(3)
# With a smaller Hessian sum, a leaf's value would be the ratio of two rounding errors.
_MIN_HESSIAN = 1e-3
# Average rows that are added to each category for sorting, so that a rare one is not sorted to an end.
_CATEGORY_PRIOR_ROWS = 20.0
# The best of all subsets of categories fits more noise than the best of a few thresholds, with which it competes.
_SUBSET_GAIN_FACTOR = 0.5
# The entry of `Workspace.gains` for a node that is split.
_NOT_A_LEAF = -1.0


class TreeParameters(NamedTuple):
    learning_rate: float
    max_leaf_count: int
    max_depth: int
    min_leaf_rows: int
    l2_penalty: float
    # For each node.
    sampled_feature_count: int
    # For each node and numeric feature. Up to twice as many are searched, at equal steps.
    sampled_threshold_count: int


class Nodes(NamedTuple):
    """Trees in the layout of `Forest`. Row i of `goes_right` is for node i, if it is categorical."""

    features: ndarray
    thresholds: ndarray
    children: ndarray
    values: ndarray
    is_categorical: ndarray
    goes_right: ndarray


class Workspace(NamedTuple):
    """Arrays that successive trees reuse. Those from `ranges` on have a row for each node of the current tree."""

    row_statistics: ndarray
    # A permutation in which the rows of each node are consecutive.
    rows: ndarray
    right_rows: ndarray
    # A permutation that starts with the sampled features, and the start of each one's histogram.
    features: ndarray
    offsets: ndarray
    histograms: ndarray
    # One feature's nonempty bins, in the order in which a split divides them.
    bin_order: ndarray
    sort_keys: ndarray
    ranges: ndarray
    depths: ndarray
    gains: ndarray
    # For each bin of the feature of a node's best split.
    goes_right: ndarray


def make_workspace(data: BinnedFeatures, parameters: TreeParameters) -> Workspace:
    (row_count, feature_count), node_count = data.bins.shape, 2 * parameters.max_leaf_count - 1
    return Workspace(
        row_statistics=_allocate_quadruples(row_count),
        rows=np.empty(row_count, np.uint32),
        right_rows=np.empty(row_count, np.uint32),
        features=np.arange(feature_count, dtype=np.uint32),
        offsets=np.zeros(parameters.sampled_feature_count + 1, np.uint32),
        histograms=_allocate_quadruples(parameters.sampled_feature_count * (MAX_BINS + 1)),
        bin_order=np.empty(MAX_BINS + 1, np.uint32),
        sort_keys=np.empty(MAX_BINS + 1),
        ranges=np.empty((node_count, 2), np.intp),
        depths=np.zeros(node_count, np.intp),
        gains=np.empty(node_count),
        goes_right=np.empty((node_count, MAX_BINS + 1), np.uint8),
    )


def _allocate_quadruples(count: int) -> ndarray:
    """Return zeros of shape (count, 4), aligned so that no row spans two cache lines."""
    return allocate_aligned(1, 4 * count, np.float64)[0, : 4 * count].reshape(count, 4)


@jit_inline
def grow_tree(
    data: BinnedFeatures,
    parameters: TreeParameters,
    work: Workspace,
    generator: Generator,
    nodes: Nodes,
    root: int,
    scores: ndarray,
) -> int:
    """Fit a tree to `work.row_statistics`, store it from index `root`, and add it to `scores`. Return its size."""
    for row in range(len(work.rows)):
        work.rows[row] = row
    work.ranges[0, 0], work.ranges[0, 1], node_count, searched_count = 0, len(work.rows), 1, 0
    while searched_count < node_count:
        is_full, best = node_count == len(work.gains), 0
        for node in range(searched_count, node_count):
            rows, index = work.rows[work.ranges[node, 0] : work.ranges[node, 1]], root + node
            totals = _sum_statistics(work.row_statistics, rows)
            hessian = max(totals[HESSIAN], _MIN_HESSIAN) + parameters.l2_penalty
            nodes.values[index], work.gains[node] = -parameters.learning_rate * totals[GRADIENT] / hessian, 0.0
            nodes.children[index, 0] = nodes.children[index, 1] = nodes.children[index, 2] = index
            if not is_full and len(rows) >= 2 * parameters.min_leaf_rows and work.depths[node] < parameters.max_depth:
                _fill_histograms(data, work, generator, rows)
                work.gains[node] = _search_splits(data, parameters, work, generator, totals, node, nodes, index)
        for node in range(node_count):
            best = node if work.gains[node] > work.gains[best] else best
        searched_count = node_count
        if not is_full and work.gains[best] > 0:
            _split_node(data, work, nodes, root, best, node_count)
            node_count += 2
    for node in range(node_count):
        if work.gains[node] != _NOT_A_LEAF:
            for row in work.rows[work.ranges[node, 0] : work.ranges[node, 1]]:
                scores[row] += nodes.values[root + node]
    return node_count


@jit_inline
def _sum_statistics(row_statistics: ndarray, rows: ndarray) -> tuple[float, float, float]:
    gradient = hessian = 0.0
    for row in rows:
        gradient += row_statistics[row, GRADIENT]
        hessian += row_statistics[row, HESSIAN]
    return gradient, hessian, float(len(rows))


@jit_inline
def _fill_histograms(data: BinnedFeatures, work: Workspace, generator: Generator, rows: ndarray) -> None:
    """Sample the features, and sum the statistics of `rows` by their bins."""
    features, offsets, histograms, row_statistics = work.features, work.offsets, work.histograms, work.row_statistics
    sampled_count = np.uint64(len(offsets) - 1)
    for slot in range(len(offsets) - 1):
        other = slot + int(generator.random() * (len(features) - slot))
        features[slot], features[other] = features[other], features[slot]
        offsets[slot + 1] = offsets[slot] + data.bin_counts[features[slot]] + 1
    for entry in range(offsets[sampled_count]):
        for column in range(4):
            histograms[entry, column] = 0
    for row in rows:
        bins = data.bins[row]
        statistics = (row_statistics[row, 0], row_statistics[row, 1], row_statistics[row, 2], row_statistics[row, 3])
        for each in range(sampled_count):
            add_quadruple(histograms, offsets[each] + bins[features[each]], statistics)


@jit_inline
def _search_splits(
    data: BinnedFeatures,
    parameters: TreeParameters,
    work: Workspace,
    generator: Generator,
    totals: tuple[float, float, float],
    node: int,
    nodes: Nodes,
    index: int,
) -> float:
    """Record the best split of `node`, which is `nodes[index]`, and return its gain in score, or 0 if it has none."""
    unsplit_score = (1 + 1e-9) * totals[GRADIENT] ** 2 / (totals[HESSIAN] + parameters.l2_penalty)
    best_gain, order, goes_right = 0.0, work.bin_order, work.goes_right[node]
    for slot in range(parameters.sampled_feature_count):
        feature, histogram = work.features[slot], work.histograms[work.offsets[slot] : work.offsets[slot + 1]]
        is_categorical, missing_bin = data.is_categorical[feature], len(histogram) - 1
        has_missing, size = histogram[missing_bin, COUNT] > 0, 0
        # A missing category is sorted like any other.
        for bin_index in range(missing_bin + is_categorical):
            order[size] = bin_index
            size += histogram[bin_index, COUNT] > 0
        if is_categorical:
            _sort_categories(histogram, order[:size], totals, work.sort_keys)
        step = 1 if is_categorical else max(1, size // parameters.sampled_threshold_count)
        first_size = 1 + int(generator.random() * step)
        for is_missing_left in range(2 if has_missing and not is_categorical else 1):
            score, left_size, left_count = _scan_bins(
                histogram, order[:size], is_missing_left, first_size, step, totals, parameters
            )
            gain = (score - unsplit_score) * (_SUBSET_GAIN_FACTOR if is_categorical and size > 2 else 1.0)
            if gain > best_gain:
                best_gain, nodes.features[index] = gain, feature
                # A value that this node has not seen follows the majority.
                is_default_right = not is_missing_left if has_missing else left_count < totals[COUNT] / 2
                for bin_index in range(len(histogram)):
                    goes_right[bin_index] = is_default_right
                if is_categorical:
                    for position in range(size):
                        goes_right[order[position]] = position >= left_size
                    continue
                # The threshold is in the middle of any empty bins.
                last = (order[left_size - 1] + order[left_size] - 1) // 2 if left_size < size else missing_bin - 1
                nodes.thresholds[index] = data.thresholds[feature, last]
                for bin_index in range(missing_bin):
                    goes_right[bin_index] = bin_index > last
    return best_gain


@jit_inline
def _scan_bins(
    histogram: ndarray,
    order: ndarray,
    is_missing_left: int,
    first_size: int,
    step: int,
    totals: tuple[float, float, float],
    parameters: TreeParameters,
) -> tuple[float, int, float]:
    """Return the best score, bin count and row count of the prefixes of `order` with `first_size` + k `step` bins.

    The whole of `order` is a candidate too. It separates the missing values.
    """
    missing, penalty, min_rows = histogram[len(histogram) - 1], parameters.l2_penalty, float(parameters.min_leaf_rows)
    gradient, hessian = is_missing_left * missing[GRADIENT], is_missing_left * missing[HESSIAN]
    count, next_size = is_missing_left * missing[COUNT], first_size
    best_score, best_size, best_count = 0.0, 0, 0.0
    for size, bin_index in enumerate(order, 1):
        gradient += histogram[bin_index, GRADIENT]
        hessian += histogram[bin_index, HESSIAN]
        count += histogram[bin_index, COUNT]
        if size == next_size:
            next_size, right_hessian = min(size + step, len(order)), totals[HESSIAN] - hessian
            score = gradient**2 / (hessian + penalty) + (totals[GRADIENT] - gradient) ** 2 / (right_hessian + penalty)
            is_allowed = min_rows <= count <= totals[COUNT] - min_rows and min(hessian, right_hessian) >= _MIN_HESSIAN
            if is_allowed and score > best_score:
                best_score, best_size, best_count = score, size, count
    return best_score, best_size, best_count


@jit_inline
def _sort_categories(histogram: ndarray, order: ndarray, totals: tuple[float, float, float], keys: ndarray) -> None:
    """Sort `order` by gradient per Hessian, by insertion. The best subset of categories is then a prefix."""
    prior_fraction = _CATEGORY_PRIOR_ROWS / totals[COUNT]
    for position in range(len(order)):
        bin_index, target = order[position], position
        gradient = histogram[bin_index, GRADIENT] + prior_fraction * totals[GRADIENT]
        key = gradient / (histogram[bin_index, HESSIAN] + prior_fraction * totals[HESSIAN])
        while target > 0 and keys[target - 1] > key:
            order[target], keys[target] = order[target - 1], keys[target - 1]
            target -= 1
        order[target], keys[target] = bin_index, key


@jit_inline
def _split_node(data: BinnedFeatures, work: Workspace, nodes: Nodes, root: int, node: int, left: int) -> None:
    """Apply the recorded split of `node`, with the new nodes `left` and `left + 1` as its children."""
    index, goes_right, start, stop = root + node, work.goes_right[node], work.ranges[node, 0], work.ranges[node, 1]
    feature, missing_bin = nodes.features[index], data.bin_counts[nodes.features[index]]
    middle = start + _partition_rows(data.bins[:, feature], goes_right, work.rows[start:stop], work.right_rows)
    work.ranges[left, 0], work.ranges[left, 1] = start, middle
    work.ranges[left + 1, 0], work.ranges[left + 1, 1] = middle, stop
    work.depths[left] = work.depths[left + 1] = work.depths[node] + 1
    work.gains[node] = _NOT_A_LEAF
    nodes.children[index, 0], nodes.children[index, 1] = root + left, root + left + 1
    nodes.children[index, 2] = root + left + goes_right[missing_bin]
    if data.is_categorical[feature]:
        nodes.is_categorical[index] = True
        for code in range(nodes.goes_right.shape[1]):
            nodes.goes_right[index, code] = goes_right[min(code, missing_bin)]


@jit_inline
def _partition_rows(bins: ndarray, goes_right: ndarray, rows: ndarray, right_rows: ndarray) -> int:
    """Move the rows that go left to the front, stably and without branches. Return their count."""
    left_count = right_count = np.uint64(0)
    for row in rows:
        is_right = np.uint64(goes_right[bins[row]])
        rows[left_count] = right_rows[right_count] = row
        left_count, right_count = left_count + np.uint64(1) - is_right, right_count + is_right
    for position in range(right_count):
        rows[left_count + position] = right_rows[position]
    return np.intp(left_count)  # type: ignore[return-value]
