"""Cheap out-of-fold predictions for use before the search: a blend of an untuned linear model and small trees."""

from dataclasses import replace

import numpy as np
from sklearn.pipeline import Pipeline

from fitdoctor.diagnosis.data.dataset import Dataset
from fitdoctor.diagnosis.data.splits import Split
from fitdoctor.diagnosis.families import LinearFamily, ModelFamily
from fitdoctor.diagnosis.families.search_space import Settings
from fitdoctor.diagnosis.metrics import LOG_LOSS, RMSE
from fitdoctor.diagnosis.plan import ComputePlan
from fitdoctor.diagnosis.search.cross_validation import CrossValidator
from fitdoctor.diagnosis.search.predictions import apply_calibration
from fitdoctor.diagnosis.search.trial import Trial
from fitdoctor.estimators.boosted_trees import BoostedTreesClassifier, BoostedTreesRegressor

MAX_PROXY_CLASSES = 10  # boosting fits one tree per class in each iteration
_MAX_TREE_FEATURES = 300
_BLEND_WEIGHTS = np.linspace(0, 1, 5)


class _SmallTreesFamily(ModelFamily):
    """A few iterations of boosting at a high learning rate. It never competes."""

    name = "small_trees"
    label = "small boosted trees"
    encoding = "trees"

    def build_pipeline(self, settings: Settings, row_count: int) -> Pipeline:
        class_count = self.context.class_count
        model = (BoostedTreesClassifier if class_count else BoostedTreesRegressor)(
            max_iter=15 if class_count > 2 else 25,
            learning_rate=0.25,
            max_leaf_nodes=6 if row_count < 1200 else 12,
            min_samples_leaf=10,
            n_thresholds=32,
            l2_regularization=1.0,
        )
        return self.assemble_pipeline(model, settings)


def predict_with_proxy(dataset: Dataset, folds: list[Split], plan: ComputePlan) -> np.ndarray | None:
    """Return the predictions or class probabilities for the held-out rows of `folds`, or None if no model fits."""
    validator = CrossValidator(replace(dataset, metric=LOG_LOSS if dataset.class_count else RMSE), folds)
    context = validator.make_family_context(plan)
    penalties = (1.0,) if dataset.class_count else (0.01, 3.0, 300.0)
    linear_trials = validator.try_evaluate(LinearFamily(context), [{"lambda": penalty} for penalty in penalties])
    trials = sorted(linear_trials, key=lambda trial: trial.error)[:1]
    is_narrow = 0 < len(dataset.columns) <= _MAX_TREE_FEATURES
    if is_narrow and dataset.class_count <= MAX_PROXY_CLASSES:
        trials += validator.try_evaluate(_SmallTreesFamily(context), [{}])
    if not trials:
        return None
    first, last = get_predictions(trials[0]), get_predictions(trials[-1])
    blends = [(1 - weight) * first + weight * last for weight in _BLEND_WEIGHTS]
    return min(blends, key=lambda blend: np.square(compute_residuals(trials[0].y, blend)).sum())


def get_predictions(trial: Trial) -> np.ndarray:
    """Return the out-of-fold predictions of `trial`, or its calibrated class probabilities."""
    return apply_calibration(trial.outputs, trial.calibration)[0]


def compute_residuals(y: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return actual minus predicted, as one column, or as one for each class if `predictions` are probabilities."""
    if predictions.ndim == 1:
        return (y - predictions)[:, None]
    return (y[:, None] == np.arange(predictions.shape[1])) - predictions


def split_in_halves(groups: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of every other group. Group labels are random, or number the blocks of time."""
    is_even = groups % 2 == 0
    if 0.25 < is_even.mean() < 0.75:
        return is_even
    labels, indices = np.unique(groups, return_inverse=True)
    return (indices if len(labels) > 1 else np.arange(len(groups))) % 2 == 0
