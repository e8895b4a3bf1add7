import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import model_selection
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import fitdoctor as fd
from fitdoctor.numerics.kernels.landmarks import hash_rows
from fitdoctor.numerics.solvers.learned_kernel.sample import TrainingRows, draw_sample

GENERATOR = np.random.default_rng(0)
X, X_TEST = GENERATOR.normal(size=(400, 8)), GENERATOR.normal(size=(2000, 8))
Y = X[:, 0] * X[:, 1] + 0.1 * GENERATOR.normal(size=400)
LABELS = np.array(["low", "middle", "high"])[np.digitize(Y, [-0.3, 0.3])]
MODELS = [(fd.LearnedKernelRegressor(), Y), (fd.LearnedKernelClassifier(), LABELS)]


def compute_scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def scale_rows(model, X):
    scaled = (X - model.kernel_.center) / model.kernel_.scale
    return scaled / np.hypot(1, scaled / 3)


@parametrize_with_checks([fd.LearnedKernelRegressor(), fd.LearnedKernelClassifier(), fd.LearnedKernelFeatures()])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_coefficients_minimize_the_objective():
    weights = np.linspace(0.5, 2, 400)
    model = fd.LearnedKernelRegressor(0.1, n_landmarks=60).fit(X, Y, weights)
    projection, landmarks = model.kernel_.projection, model.kernel_.landmarks
    points = scale_rows(model, X) @ (np.diag(projection) if projection.ndim == 1 else projection)
    features, penalty = np.exp(-(cdist(points, landmarks) ** 1.5)), np.exp(-(cdist(landmarks, landmarks) ** 1.5))
    assert_allclose(model.predict(X), features @ model.coef_ + np.average(Y, weights=weights), atol=1e-8)
    assert_allclose(features.T @ (weights * (Y - model.predict(X))), 0.1 * penalty @ model.coef_, atol=1e-6)


def test_metric_ignores_irrelevant_columns():
    model, euclidean = fd.LearnedKernelRegressor().fit(X, Y), fd.LearnedKernelRegressor(max_iter=0).fit(X, Y)
    # Neither model extrapolates, so both have the same large errors in the tails.
    rows = X_TEST[np.abs(X_TEST[:, :2]).max(axis=1) < 2]
    errors = [1 - each.score(rows, rows[:, 0] * rows[:, 1]) for each in (model, euclidean)]
    assert errors[0] < errors[1] / 4
    assert model.feature_importances_[:2].sum() > 0.98


def test_full_metric_finds_an_oblique_direction():
    metric = fd.LearnedKernelRegressor().fit(X, np.sin(X.sum(axis=1) / 2)).metric_
    assert abs(np.linalg.eigh(metric).eigenvectors[:, -1].sum()) / np.sqrt(8) > 0.98


@pytest.mark.parametrize("row_count", [400, 2000])
def test_probabilities_approach_the_bayes_log_loss(row_count):
    generator = np.random.default_rng(1)
    rows = generator.normal(size=(row_count + 3000, 4))
    probabilities = 1 / (1 + np.exp(1 - 2 * rows[:, 0]))
    labels = generator.random(len(rows)) < probabilities
    model = fd.LearnedKernelClassifier(n_landmarks=200).fit(rows[3000:], labels[3000:])
    bayes_loss = log_loss(labels[:3000], probabilities[:3000])
    assert log_loss(labels[:3000], model.predict_proba(rows[:3000])) < bayes_loss + 0.03


def test_duplicated_noise_gives_no_confidence():
    generator = np.random.default_rng(2)
    rows, labels = generator.normal(size=(150, 30)), generator.integers(2, size=150)
    model = fd.LearnedKernelClassifier().fit(rows.repeat(3, axis=0), labels.repeat(3))
    assert np.abs(model.predict_proba(generator.normal(size=(500, 30))) - 0.5).mean() < 0.12


def test_classifier_learns_a_lookup_table():
    rows, labels = np.eye(30), np.random.default_rng(3).integers(2, size=30)
    model = fd.LearnedKernelClassifier().fit(rows.repeat(10, axis=0), labels.repeat(10))
    assert log_loss(labels, model.predict_proba(rows)) < 0.1


@pytest.mark.parametrize(("model", "y"), MODELS)
def test_weights_equal_copies(model, y):
    weights = np.arange(400) % 4
    weighted = clone(model).fit(X, y, weights)
    repeated = clone(model).fit(sparse.csr_array(X.repeat(weights, axis=0)[::-1]), y.repeat(weights)[::-1])
    assert_allclose(compute_scores(weighted, X_TEST), compute_scores(repeated, X_TEST), atol=1e-6)


@pytest.mark.parametrize(("model", "y"), MODELS)
def test_dask_array_gives_the_in_memory_model(model, y):
    dask_array = pytest.importorskip("dask.array")
    order = np.argsort(y)
    partitioned = clone(model).fit(dask_array.from_array(X[order], chunks=(90, 8)), y[order])
    scores = compute_scores(partitioned, dask_array.from_array(X_TEST, chunks=(700, 8))).compute()
    assert_allclose(scores, compute_scores(clone(model).fit(X, y), X_TEST), atol=1e-6)


@pytest.mark.parametrize("copy_count", [1, 3, 40])
def test_sample_holds_the_distinct_rows_with_the_smallest_keys(copy_count):
    X = np.tile(np.random.default_rng(0).normal(size=(300, 2)), (copy_count, 1))
    sample = draw_sample(20, 0, TrainingRows(X, X[:, :1], np.ones(len(X))))
    assert sample.keys.tolist() == sorted(hash_rows(np.c_[X, X[:, 0]][:300]))[:20]
    assert (sample.rows.weights == copy_count).all()


def test_rows_outside_the_sample_are_fitted():
    rows = np.random.default_rng(4).normal(size=(25_000, 2))
    y = np.sin(rows[:, 0]) + np.random.default_rng(5).normal(size=25_000)
    model = fd.LearnedKernelRegressor(0.5, n_landmarks=20, max_metric_rows=100).fit(rows, y)
    features = FrozenEstimator(fd.LearnedKernelFeatures(n_landmarks=20, max_metric_rows=100).fit(rows, y))
    pipeline = make_pipeline(features, fd.Ridge(0.5, fit_intercept=False)).fit(rows, y - model.intercept_)
    assert_allclose(model.predict(X[:, :2]), pipeline.predict(X[:, :2]) + model.intercept_, atol=1e-5)


def test_alpha_path_matches_separate_fits():
    arguments = fd.LearnedKernelRegressor(n_landmarks=50), {"alpha": ["auto", 0.01, 1]}
    shared, separate = (module.GridSearchCV(*arguments, cv=2).fit(X, Y) for module in (fd, model_selection))
    assert_allclose(shared.cv_results_["mean_test_score"], separate.cv_results_["mean_test_score"])


def test_predictions_are_bounded_outside_the_training_range():
    model = fd.LearnedKernelRegressor().fit(X, X[:, 0])
    assert np.abs(model.predict(np.vstack([1e3 * X, 1e307 * X]))).max() < 2 * np.abs(X[:, 0]).max()


@pytest.mark.parametrize("row_count", [3, 11, 400])
def test_fitted_model_contains_no_training_row(row_count):
    rows = X[:row_count].repeat(6, axis=0)
    model = fd.LearnedKernelRegressor(max_iter=0).fit(rows, Y[:row_count].repeat(6))
    assert cdist(model.kernel_.landmarks / model.kernel_.projection, scale_rows(model, rows)).min() > 0.05
    saved = pickle.dumps(model)
    assert not any(all(value.tobytes() in saved for value in row) for row in rows)


@pytest.mark.parametrize(("rows", "y"), [(np.ones((30, 3)), Y[:30]), (X[:30], np.full(30, 2.0)), (X[:1], Y[:1])])
def test_degenerate_data_predicts_the_mean(rows, y):
    assert_allclose(fd.LearnedKernelRegressor().fit(rows, y).predict(rows), y.mean(), atol=1e-6)


@pytest.mark.parametrize("parameters", [{"alpha": 0}, {"alpha": "best"}, {"n_landmarks": 0}, {"max_iter": -1}])
def test_invalid_parameter_is_named(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        fd.LearnedKernelRegressor(**parameters).fit(X, Y)


@pytest.mark.parametrize("row_count", [300, 3000])
def test_regressor_fits_a_rare_indicator_exactly(row_count):
    rows = np.random.default_rng(6).normal(size=(row_count, 3))
    rows[:, 0] = np.arange(row_count) % 20 == 0
    assert fd.LearnedKernelRegressor(max_iter=6, n_landmarks=100).fit(rows, rows[:, 0]).score(rows, rows[:, 0]) > 0.99
