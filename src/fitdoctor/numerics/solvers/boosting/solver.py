"""Gradient boosting with Newton steps.

It minimizes sum(weights * loss(target, score)), where a score is a constant plus a sum of trees. Each iteration fits
one tree per output to the loss's gradient and diagonal Hessian (Friedman, "Greedy function approximation: a gradient
boosting machine", Annals of Statistics 29(5), 2001). It stops after `max_iter` iterations, or when the loss on the
validation rows has not decreased for `max_stalled_iter`. Many iterations run in one compiled call, without the GIL.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from fitdoctor.numerics.losses import ABSOLUTE, POISSON, SOFTMAX, SQUARED, Loss, evaluate_tile
from fitdoctor.numerics.runtime.jit import jit, jit_inline
from fitdoctor.numerics.runtime.threads import check_cancelled
from fitdoctor.numerics.solvers.boosting.binning import BinnedFeatures
from fitdoctor.numerics.solvers.boosting.traversal import Forest
from fitdoctor.numerics.solvers.boosting.tree import (
    COUNT,
    GRADIENT,
    HESSIAN,
    Nodes,
    TreeParameters,
    Workspace,
    grow_tree,
    make_workspace,
)

# The absolute error is made quadratic within this fraction of the median absolute residual.
_SMOOTHING_FRACTION = 0.3
# In nanoseconds. KeyboardInterrupt is delayed until a compiled call returns.
_MAX_CALL_COST = 1e8
_MAX_ITERATIONS_PER_CALL = 16


class ValidationSet(NamedTuple):
    X: ndarray
    loss: Loss
    max_stalled_iter: int


def fit_boosted_trees(
    data: BinnedFeatures,
    loss: Loss,
    parameters: TreeParameters,
    max_iter: int,
    validation: ValidationSet | None,
    generator: Generator,
) -> tuple[ndarray, Forest]:
    """Return the constant of each output, and the trees. Those after the best validation loss are included."""
    intercepts, work = _compute_best_constants(loss), make_workspace(data, parameters)
    scores = np.repeat(intercepts[:, None], len(data.bins), axis=1)
    iteration_cost = 10 * scores.size * (parameters.sampled_feature_count + 2)
    batch_size = int(np.clip(_MAX_CALL_COST / iteration_cost, 1, _MAX_ITERATIONS_PER_CALL))
    if validation:
        batch_size = min(batch_size, max(1, validation.max_stalled_iter // 2))
        validation_scores = np.tile(intercepts, (len(validation.X), 1))
    forests, best_loss, best_stop = [], np.inf, 0
    for start in range(0, max_iter, batch_size):
        check_cancelled()
        stop = min(start + batch_size, max_iter)
        forests.append(
            _grow_forest(data, _update_smoothing(loss, scores), parameters, work, generator, scores, stop - start)
        )
        if validation:
            value = _compute_loss(validation.loss, forests[-1].add_predictions(validation.X, validation_scores).T)
            if value < best_loss:
                best_loss, best_stop = value, stop
            elif stop - best_stop >= validation.max_stalled_iter:
                break
    return intercepts, _concatenate_forests(forests)


def _compute_best_constants(loss: Loss) -> ndarray:
    targets, weights = loss.targets[0], loss.weights
    if loss.kind == SOFTMAX:
        return np.log(np.bincount(targets.astype(np.intp), weights) / weights.sum())
    if loss.kind == ABSOLUTE:
        return np.quantile(targets, [0.5], weights=weights, method="inverted_cdf")
    if loss.kind in (SQUARED, POISSON):
        mean = np.average(targets, weights=weights, keepdims=True)
        return np.log(mean) if loss.kind == POISSON else mean
    return np.log([weights[targets > 0].sum() / weights[targets < 0].sum()])


def _compute_loss(loss: Loss, scores: ndarray) -> float:
    if loss.kind == ABSOLUTE:
        return loss.weights @ np.abs(scores - loss.targets)[0]
    if loss.kind == POISSON:
        return loss.weights @ (np.exp(scores) - loss.targets * scores)[0]
    return loss.evaluate(np.ascontiguousarray(scores))[0]


def _update_smoothing(loss: Loss, scores: ndarray) -> Loss:
    if loss.kind != ABSOLUTE:
        return loss
    residuals = np.abs(scores - loss.targets)
    typical_residual = np.median(residuals[residuals > 0]) if residuals.any() else 1.0
    return loss._replace(smoothing_width=_SMOOTHING_FRACTION * float(typical_residual))


def _grow_forest(
    data: BinnedFeatures,
    loss: Loss,
    parameters: TreeParameters,
    work: Workspace,
    generator: Generator,
    scores: ndarray,
    iteration_count: int,
) -> Forest:
    """Run `iteration_count` iterations, and add their trees to `scores`."""
    roots = np.empty(iteration_count * len(scores), np.int64)
    capacity, code_count = len(roots) * len(work.gains), data.bin_counts[data.is_categorical].max(initial=-1) + 1
    nodes = Nodes(
        features=np.empty(capacity, np.int64),
        thresholds=np.empty(capacity),
        children=np.empty((capacity, 3), np.int64),
        values=np.empty(capacity),
        is_categorical=np.zeros(capacity, bool),
        goes_right=np.empty((capacity, code_count), bool),
    )
    buffers = np.empty(scores.shape), np.empty((2, scores.shape[1]))
    size = _run_iterations(data, loss, parameters, work, generator, scores, *buffers, nodes, roots)
    features, thresholds, children, values, is_categorical, goes_right = (array[:size] for array in nodes)
    is_leaf = children[:, 0] == children[:, 1]
    features[is_leaf], thresholds[is_leaf | is_categorical], values[~is_leaf] = 0, 0, 0
    splits = _index_categorical_splits(is_categorical, goes_right[is_categorical]) if code_count else None
    return Forest(roots, features, thresholds, children, values, splits)


@jit
def _run_iterations(
    data: BinnedFeatures,
    loss: Loss,
    parameters: TreeParameters,
    work: Workspace,
    generator: Generator,
    scores: ndarray,
    gradients: ndarray,
    scratch: ndarray,
    nodes: Nodes,
    roots: ndarray,
) -> int:
    # With a literal 0, Numba would compile another specialization of `grow_tree`.
    node_count: Any = np.intp(0)
    for tree in range(len(roots)):
        output = tree % len(scores)
        if output == 0 and loss.kind != ABSOLUTE and loss.kind != POISSON:
            evaluate_tile(loss, np.intp(0), scores.shape[1], scores, gradients, scratch)
        _store_row_statistics(loss, scores[output], gradients[output], work.row_statistics)
        roots[tree] = node_count
        node_count += grow_tree(data, parameters, work, generator, nodes, node_count, scores[output])
    return node_count


@jit_inline
def _store_row_statistics(loss: Loss, scores: ndarray, gradients: ndarray, out: ndarray) -> None:
    """`gradients` is read for the losses that the linear solvers share."""
    targets, width = loss.targets[0], loss.smoothing_width
    for row in range(len(scores)):
        weight, gradient = loss.weights[row], gradients[row]
        if loss.kind == SQUARED:
            hessian = weight
        elif loss.kind == POISSON:
            hessian = weight * np.exp(scores[row])
            gradient = hessian - weight * targets[row]
        elif loss.kind == ABSOLUTE:
            # As in iteratively reweighted least squares, this quadratic bounds the smoothed loss from above.
            hessian = weight * width / max(abs(scores[row] - targets[row]), width)
            gradient = hessian * (scores[row] - targets[row])
        else:
            # For a probability p, the gradient's size is the weight times p or 1 - p.
            hessian = abs(gradient) * max(1 - abs(gradient) / weight, 1e-16)
        out[row, GRADIENT], out[row, HESSIAN], out[row, COUNT] = gradient, hessian, 1.0


def _index_categorical_splits(is_categorical: ndarray, goes_right: ndarray) -> tuple[ndarray, ndarray]:
    """Return `Forest.categorical_splits`, from one row of `goes_right` for each categorical node."""
    return np.cumsum(is_categorical) * is_categorical, np.vstack([np.zeros(goes_right.shape[1], bool), goes_right])


def _concatenate_forests(forests: list[Forest]) -> Forest:
    offsets = np.cumsum([0, *(len(forest.values) for forest in forests[:-1])])
    shifted = [
        forest._replace(roots=forest.roots + offset, children=forest.children + offset)
        for forest, offset in zip(forests, offsets, strict=True)
    ]
    *columns, splits = zip(*shifted, strict=True)
    roots, features, thresholds, children, values = map(np.concatenate, columns)
    if splits[0] is None:
        return Forest(roots, features, thresholds, children, values, None)
    is_categorical = np.concatenate([set_indices for set_indices, _ in splits]) > 0
    goes_right = np.concatenate([table[1:] for _, table in splits])
    return Forest(roots, features, thresholds, children, values, _index_categorical_splits(is_categorical, goes_right))
