"""The scikit-learn interface that all estimators share."""

import multiprocessing
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, datasets, linear_model, metrics, model_selection, svm
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import fitdoctor as fd
from fitdoctor.numerics.runtime import threads

EXACT_ESTIMATORS = [
    fd.LinearRegression(),
    fd.Ridge(),
    fd.LogisticRegression(),
    fd.LinearSVC(tol=1e-10),
    fd.LinearSVC(loss="hinge", tol=1e-10),
    fd.LinearSVC(penalty="l1", tol=1e-10),
    fd.SVC(tol=1e-10),
    fd.Lasso(0.01),
    fd.ElasticNet(0.01),
    fd.LogisticRegression(l1_ratio=0.5, tol=1e-10),
]
STOCHASTIC_ESTIMATORS = [
    fd.GradientDescentRegressor(random_state=0),
    fd.GradientDescentClassifier(alpha=1, batch_size=5, max_iter=100, random_state=0),
]
X, y = datasets.make_classification(900, 8, n_informative=5, n_classes=3, random_state=0)


def compute_scores(estimator, features=X):
    return estimator.decision_function(features) if is_classifier(estimator) else estimator.predict(features)


def get_expected_failed_checks(estimator):
    if isinstance(estimator, fd.GradientDescentRegressor | fd.GradientDescentClassifier | fd.LandmarkFeatures):
        names = (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse"))
        return dict.fromkeys(names, "repeating a row changes which rows are sampled")
    return {}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [*EXACT_ESTIMATORS, *STOCHASTIC_ESTIMATORS, fd.LandmarkFeatures()],
    expected_failed_checks=get_expected_failed_checks,
)
def test_estimator_passes_sklearn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "name"),
    [
        (fd.LinearRegression(positive="yes"), "positive"),
        (fd.ElasticNet(l1_ratio=2), "l1_ratio"),
        (fd.Lasso(-1), "alpha"),
        (fd.LogisticRegression(penalty="l0"), "penalty"),
        (fd.LogisticRegression(penalty="elasticnet", l1_ratio=None), "l1_ratio"),
        (fd.LinearSVC(penalty="l1", loss="hinge"), "penalty"),
        (fd.LinearSVC(multi_class="crammer_singer"), "multi_class"),
        (fd.SVC(probability=True), "probability"),
        (fd.SVC(kernel="sigmoid"), "kernel"),
        (fd.SVC(gamma=1, sigma=1), "sigma"),
        (fd.SVC(break_ties="no"), "break_ties"),
        (fd.SVC(C=0), "'C'"),
        (fd.Ridge(np.nan), "alpha"),
        (fd.GradientDescentRegressor(learning_rate=-1), "learning_rate"),
    ],
)
def test_fit_names_unsupported_parameter(estimator, name):
    with pytest.raises(ValueError, match=name):
        estimator.fit(X, y)


@pytest.mark.parametrize("estimator", EXACT_ESTIMATORS)
def test_sample_weight_equals_repeated_rows_for_each_container(estimator):
    rng = np.random.default_rng(0)
    counts, features = rng.integers(0, 3, len(y)), X.astype(np.float32)
    row_indices = rng.permutation(np.repeat(np.arange(len(y)), counts))
    expected = compute_scores(clone(estimator).fit(features[row_indices].astype(float), y[row_indices]))
    for convert in (np.asarray, np.asfortranarray, sparse.csr_array, pd.DataFrame):
        assert_allclose(compute_scores(clone(estimator).fit(convert(features), y, counts)), expected, atol=1e-5)


@pytest.mark.parametrize(
    "estimator",
    [*EXACT_ESTIMATORS, *STOCHASTIC_ESTIMATORS, fd.GradientDescentRegressor(learning_rate=0.1, batch_size=1)],
)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_fit_rejects_single_non_finite_value(estimator, convert, value, message):
    features = np.tile(X, (30, 1))
    features[12_345, 3] = value
    with pytest.raises(ValueError, match=message):
        clone(estimator).fit(convert(features), np.tile(y > 0, 30))


@pytest.mark.parametrize("estimator", [*EXACT_ESTIMATORS[:4], fd.SVC(), *STOCHASTIC_ESTIMATORS])
def test_fit_is_independent_of_thread_count(estimator, monkeypatch):
    row_count = 3000 if isinstance(estimator, fd.SVC) else 30_000
    features, labels = datasets.make_classification(row_count, 30, random_state=0)

    def fit_and_predict(_):
        return compute_scores(clone(estimator).fit(features, labels), features[:50])

    with ThreadPoolExecutor(2) as pool:
        concurrent_scores = list(pool.map(fit_and_predict, range(2)))
    monkeypatch.setattr(threads._get_pool(), "idle_count", 0)
    assert_array_equal(concurrent_scores, [fit_and_predict(0)] * 2)


def fit_in_child_process():
    os._exit(int(fd.SVC().fit(np.tile(X, (3, 1)), np.tile(y, 3)).score(X, y) < 0.7))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_fit_succeeds_after_fork():
    fd.SVC().fit(np.tile(X, (3, 1)), np.tile(y, 3))
    child = multiprocessing.get_context("fork").Process(target=fit_in_child_process)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_estimators_support_joblib_search_and_set_output():
    search = model_selection.GridSearchCV(fd.SVC(), {"C": [0.01, 1]}, n_jobs=2).fit(X, y)
    assert search.best_params_ == {"C": 1}
    assert fd.LandmarkFeatures(n_landmarks=3).set_output(transform="pandas").fit_transform(X).shape == (900, 3)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        *product(["LinearRegression", "Ridge", "Lasso", "ElasticNet", "LogisticRegression"], [linear_model]),
        ("LinearSVC", svm),
        ("SVC", svm),
    ],
)
def test_constructor_accepts_all_sklearn_parameters(name, module):
    params = getattr(module, name)().get_params()
    assert getattr(fd, name)(**params).fit(X, y).get_params().items() >= params.items()


@pytest.mark.parametrize("estimator", [*EXACT_ESTIMATORS[1:4], fd.SVC(), *STOCHASTIC_ESTIMATORS])
def test_pipeline_routes_sample_weight_and_pickles(estimator):
    sample_weight = 1.0 + (y == 0)
    transformer = fd.LandmarkFeatures(n_landmarks=20)
    features = transformer.fit_transform(X, y, sample_weight=sample_weight)
    expected = compute_scores(clone(estimator).fit(features, y, sample_weight), features)
    with config_context(enable_metadata_routing=True):
        steps = (clone(step).set_fit_request(sample_weight=True) for step in (transformer, estimator))
        pipeline = make_pipeline(*steps).set_output(transform="polars").fit(X, y, sample_weight=sample_weight)
        assert_allclose(compute_scores(pickle.loads(pickle.dumps(pipeline))), expected, atol=1e-6)


@pytest.mark.parametrize("estimator", [*EXACT_ESTIMATORS[:4], fd.SVC(), *STOCHASTIC_ESTIMATORS])
def test_search_routes_sample_weight_without_request(estimator):
    sample_weight, train, test = 1.0 + 4 * (y == 0), np.arange(300), np.arange(300, 900)
    search = model_selection.GridSearchCV(estimator, {"tol": [estimator.tol]}, cv=[(train, test)], refit=False)
    with config_context(enable_metadata_routing=True):
        search.fit(X, y, sample_weight=sample_weight)
    fitted = clone(estimator).fit(X[train], y[train], sample_weight[train])
    assert search.best_score_ == pytest.approx(fitted.score(X[test], y[test], sample_weight[test]))


@pytest.mark.parametrize("classifier", [fd.LogisticRegression(), fd.LinearSVC(), fd.SVC(), STOCHASTIC_ESTIMATORS[1]])
def test_classifier_supports_accuracy_and_calibration(classifier):
    labels = np.array(["a", "b", "c"])[y]
    classifier = clone(classifier).fit(X, labels)
    for y_true in (labels, pd.Series(labels), np.where(y, labels, "new")):
        assert classifier.score(X, y_true) == metrics.accuracy_score(y_true, classifier.predict(X))
    with pytest.raises(ValueError, match="continuous"):
        classifier.score(X, y + 0.5)
    assert_allclose(CalibratedClassifierCV(classifier, cv=2).fit(X, y).predict_proba(X).sum(axis=1), 1)


@pytest.mark.parametrize("labels", [y, y > 0])
def test_predict_proba_is_accurate_for_small_probabilities(labels):
    model = fd.LogisticRegression().fit(X, labels)
    assert_allclose(np.log(model.predict_proba(30 * X)), model.predict_log_proba(30 * X), atol=1e-12)


@pytest.mark.parametrize("y_true", [y, 1e9 + y, np.full(900, 0.1), np.c_[y, -2 * y]])
def test_regressor_score_is_r2(y_true):
    model = fd.Ridge().fit(X, y_true)
    assert model.score(X, y_true) == pytest.approx(metrics.r2_score(y_true, model.predict(X)))


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_predict_checks_feature_names(make_frame):
    model = fd.Ridge().fit(make_frame({"a": y > 0, "b": X[:, 0]}), y)
    assert model.feature_names_in_.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(make_frame({"b": X[:, 0], "a": y > 0}))
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize("estimator", [*EXACT_ESTIMATORS[:4], fd.SVC(), *STOCHASTIC_ESTIMATORS])
@pytest.mark.parametrize("convert", [xr.DataArray, lambda values: xr.DataArray(values).chunk(300)])
def test_estimator_accepts_xarray(estimator, convert):
    sample_weight = 1.0 + (y == 0)
    expected = clone(estimator).fit(X, y, sample_weight)
    actual = clone(estimator).fit(convert(X), convert(y), convert(sample_weight))
    assert_allclose(compute_scores(actual, convert(X)), compute_scores(expected), atol=1e-9)
    assert actual.score(convert(X), convert(y)) == pytest.approx(expected.score(X, y))


def test_svc_refit_discards_cached_support_vectors():
    model = fd.SVC().fit(X, y)
    model.predict(X)
    assert_array_equal(model.fit(-X, y == 1).predict(X), fd.SVC().fit(-X, y == 1).predict(X))
    reference = weakref.ref(model)
    del model
    assert reference() is None
