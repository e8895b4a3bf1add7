"""By default, no training row can be read from a model file."""

import io
import zipfile

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from fitdoctor.diagnosis.families import BoostedTreesFamily, FamilyContext
from fitdoctor.diagnosis.plan import ComputePlan
from fitdoctor.predictor.powers import Powers


def count_stored_rows(model, X):
    """Count the rows of `X`, raw or standardized, that are a row of an array in the model file."""
    with zipfile.ZipFile(io.BytesIO(model.to_bytes())) as archive:
        arrays = [np.load(io.BytesIO(archive.read(name))) for name in archive.namelist() if name.endswith(".npy")]
    stored = np.vstack([array for array in arrays if array.ndim == 2 and array.shape[1] == X.shape[1]] or [X * np.inf])
    rows = np.vstack([X, StandardScaler().fit_transform(X)])
    return np.count_nonzero(np.abs(rows[:, None] - stored).max(axis=2).min(axis=1) < 1e-4)


@pytest.mark.parametrize("options", [{}, {"model": "kernel"}])
def test_kernel_classifier_is_saved_without_training_rows(diagnose, options):
    X = np.random.default_rng(0).uniform(-2, 2, (300, 2))
    results, model = diagnose(X, np.sin(2.5 * X[:, 0]) * np.sin(2.5 * X[:, 1]) > 0, effort="normal", **options)
    assert results.test_error.value < 0.25
    assert "kernel_svm" in [entry.family for entry in results.contenders]
    assert count_stored_rows(model, X) == 0
    assert "privacy" not in [finding.kind for finding in results.findings]


@pytest.mark.parametrize("options", [{"model": "kernel_svm"}, {"model": "kernel", "set": {"C": 1, "sigma": 0.5}}])
def test_named_svm_is_saved_with_a_finding(diagnose, make_ring, options):
    X, y = make_ring(100)
    results, model = diagnose(X, y, **options)
    assert count_stored_rows(model, X) == len(model.estimator[-1].support_)
    assert "holds training rows" in {finding.kind: finding.message for finding in results.findings}["privacy"]


def test_every_leaf_and_bin_holds_five_rows():
    X = np.random.default_rng(0).normal(size=(60, 2))
    family = BoostedTreesFamily(FamilyContext(ComputePlan(60, "normal", 0), 0, 2, 2, False, 1.0))
    trees = family.build_pipeline({"max_leaf_nodes": 64}, 60).fit(X, X[:, 0] ** 3)[-1]
    forest = trees.forest_
    thresholds = np.unique(forest.thresholds[(forest.children[:, 0] != forest.children[:, 1]) & (forest.features == 0)])
    assert np.bincount(np.searchsorted(thresholds, X[:, 0])).min() >= 5
    for root in forest.roots:
        leaf_values = forest._replace(roots=root[None]).add_predictions(X, np.zeros((60, 1)))
        assert np.unique(leaf_values, return_counts=True)[1].min() >= 5


def test_powers_omits_a_product_of_indicators_that_few_rows_have():
    X = np.column_stack([np.arange(40) < 21, np.arange(40) >= 19]).astype(float)
    assert [0, 1] not in Powers(2).fit(X, np.arange(40.0)).factors_.tolist()
