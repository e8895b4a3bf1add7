"""Gradient-boosted trees as flat arrays."""

from typing import Any

import msgspec
import numpy as np

from fitdoctor.predictor.operators.base import Operator, check_booleans, check_floats, check_indices, require, to_dense
lazy from fitdoctor.numerics.solvers.boosting.traversal import Forest


class CategoricalSplits(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """As in `Forest`. Row 0 of `goes_right` is unused."""

    set_indices: np.ndarray
    goes_right: np.ndarray


class TreeEnsemble(Operator, frozen=True, tag="trees", omit_defaults=True):
    """Add the predictions of a `Forest` to `baseline`."""

    baseline: np.ndarray
    roots: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    values: np.ndarray
    categorical_splits: CategoricalSplits | None = None

    def infer_output_count(self, input_count: int) -> int:
        check_floats("baseline", self.baseline, None)
        check_floats("values", self.values, None)
        node_count = len(self.values)
        check_floats("thresholds", self.thresholds, node_count, allow_infinite=True)
        # The compiled traversal has no bounds checks, and would not terminate on a cycle.
        check_indices("roots", self.roots, node_count, None)
        check_indices("features", self.features, input_count, node_count)
        check_indices("children", self.children, node_count, node_count, 3)
        require(np.all(self.children >= np.arange(node_count)[:, None]), "a tree has a cycle")
        if splits := self.categorical_splits:
            check_booleans("goes_right", splits.goes_right, None, None)
            check_indices("set_indices", splits.set_indices, len(splits.goes_right), node_count)
        return len(self.baseline)

    def transform(self, X: Any) -> np.ndarray:
        splits = msgspec.structs.astuple(self.categorical_splits) if self.categorical_splits else None
        forest = Forest(self.roots, self.features, self.thresholds, self.children, self.values, splits)
        return forest.add_predictions(to_dense(X), np.tile(self.baseline, (X.shape[0], 1)))
