"""Trees as flat arrays, and the sum of their leaf values."""

from typing import NamedTuple

import numpy as np

from fitdoctor.numerics.runtime.jit import jit
from fitdoctor.numerics.runtime.threads import parallel_map_ranges

LANE_COUNT = 16
BLOCK_ROWS = 256


class Forest(NamedTuple):
    """Tree t starts at node `roots[t]`, and adds its leaf's value to output `t % output_count`.

    A row moves to `children[node, 0]` if its feature is at most the node's threshold, to `children[node, 1]` if it is
    greater, and to `children[node, 2]` if it is NaN. A leaf is its own child.

    `categorical_splits` is None, or (set_indices, goes_right). A node with `i = set_indices[node] > 0` sends the
    category code c to its second child if `goes_right[i, c]`. The last column is for every other value.
    """

    roots: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    values: np.ndarray
    categorical_splits: tuple[np.ndarray, np.ndarray] | None

    def add_predictions(self, X: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Add the trees' values for the rows of X to `outputs`, of shape (rows, output_count), and return it."""
        X = np.require(X, requirements=["C", "W"])
        # Unsigned indices remove Numba's check for negative ones.
        roots, features, children = (array.view(np.uint64) for array in (self.roots, self.features, self.children))
        arrays = roots, features, self.thresholds, children, self.values, self.categorical_splits

        def predict_range(start: int, stop: int) -> None:
            _add_leaf_values(X[start:stop], *arrays, outputs[start:stop])

        parallel_map_ranges(predict_range, len(X), item_cost=20 * len(roots))
        return outputs


@jit
def _add_leaf_values(
    X: np.ndarray,
    roots: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    children: np.ndarray,
    values: np.ndarray,
    categorical_splits: tuple[np.ndarray, np.ndarray] | None,
    outputs: np.ndarray,
) -> None:
    # LANE_COUNT rows descend each tree together without branches, which hides load latency and avoids branch
    # mispredictions. A block of rows stays in the CPU cache across all trees.
    nodes = np.empty(LANE_COUNT, np.uint64)
    for block_start in range(0, len(X), BLOCK_ROWS):
        for tree in range(len(roots)):
            output_index = tree % outputs.shape[1]
            for first_row in range(block_start, min(block_start + BLOCK_ROWS, len(X)), LANE_COUNT):
                active_count = min(LANE_COUNT, len(X) - first_row)
                nodes[:] = roots[tree]
                has_moved = True
                while has_moved:
                    has_moved = False
                    for lane in range(active_count):
                        node = nodes[lane]
                        x = X[np.uint64(first_row + lane), features[node]]
                        child = np.uint64((x > thresholds[node]) + 2 * (x != x))
                        # Numba compiles this block away for trees without categorical splits.
                        if categorical_splits is not None:
                            set_index, goes_right = categorical_splits[0][node], categorical_splits[1]
                            if set_index:
                                last_code = goes_right.shape[1] - 1
                                code = int(x) if 0 <= x < last_code else last_code
                                child = np.uint64(1 if goes_right[set_index, code] else 0)
                        nodes[lane] = children[node, child]
                        has_moved |= nodes[lane] != node
                for lane in range(active_count):
                    outputs[first_row + lane, output_index] += values[nodes[lane]]
