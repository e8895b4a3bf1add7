import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import kernel_ridge, svm
from sklearn.base import clone
from sklearn.datasets import make_classification, make_friedman1
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import scale

import fitdoctor as fd
from fitdoctor.numerics.gpu import devices

requires_gpu = pytest.mark.usefixtures("cuda")
ESTIMATORS = [
    fd.SVC(),
    fd.SVR(),
    fd.KernelRidge(kernel="rbf"),
    fd.LandmarkFeatures(whiten=True, n_landmarks=50),
    fd.LearnedKernelRegressor(n_landmarks=50),
    fd.LearnedKernelClassifier(n_landmarks=50),
    fd.LearnedKernelFeatures(n_landmarks=50),
]
for_each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)


def make_classes(row_count, class_count=2):
    X, y = make_classification(row_count, 12, n_informative=6, n_classes=class_count, flip_y=0.1, random_state=0)
    return scale(X), y


def get_output_method(estimator):
    return next(name for name in ("decision_function", "predict", "transform") if hasattr(estimator, name))


def compute_outputs(estimator, X):
    return getattr(estimator, get_output_method(estimator))(X)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(devices, "find_cuda_error", lambda: "there is none")


@for_each_estimator
@pytest.mark.usefixtures("no_gpu")
def test_fit_rejects_missing_or_unknown_device(estimator):
    with pytest.raises(ValueError, match="'cuda' requires an NVIDIA GPU, but there is none"):
        clone(estimator).set_params(device="cuda").fit(*make_classes(40))
    with pytest.raises(ValueError, match="device must be 'cpu' or 'cuda', not 'gpu'"):
        clone(estimator).set_params(device="gpu").fit(*make_classes(40))


@for_each_estimator
@pytest.mark.usefixtures("no_gpu")
def test_prediction_uses_the_cpu_without_a_gpu(estimator):
    X, y = make_classes(60)
    model = clone(estimator).fit(X, y)
    copy = pickle.loads(pickle.dumps(model)).set_params(device="cuda")
    assert_array_equal(compute_outputs(copy, X), compute_outputs(model, X))


def test_find_cuda_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    assert 'pip install ".[gpu]"' in devices.find_cuda_error.__wrapped__()


@requires_gpu
def test_models_fitted_on_a_gpu_predict_in_a_process_without_one():
    X, y = make_classes(600)
    models = [clone(estimator).set_params(device="cuda").fit(X, y) for estimator in ESTIMATORS]
    expected = [compute_outputs(model, X) for model in models]
    payload = pickle.dumps((X, [(model, get_output_method(model)) for model in models]))
    assert b"torch" not in payload
    script = (
        "import pickle, sys; X, models = pickle.load(sys.stdin.buffer);"
        "pickle.dump([getattr(model, method)(X) for model, method in models], sys.stdout.buffer)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=payload, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    for outputs, expected_outputs in zip(pickle.loads(output), expected, strict=True):
        assert_allclose(outputs, expected_outputs, atol=1e-4)


@requires_gpu
@pytest.mark.parametrize(
    ("row_count", "class_count", "parameters"),
    [
        (150, 2, {}),
        (150, 3, {}),
        (5000, 2, {}),
        (3000, 2, {"C": 300}),
        (3000, 2, {"tol": 1e-7}),
        (3000, 4, {"class_weight": "balanced"}),
        (2000, 2, {"kernel": "poly", "coef0": 1}),
        (2000, 2, {"kernel": "linear"}),
    ],
)
def test_svc_matches_libsvm(row_count, class_count, parameters):
    X, y = make_classes(row_count, class_count)
    parameters = {"decision_function_shape": "ovo"} | parameters
    model, expected = fd.SVC(device="cuda", **parameters).fit(X, y), svm.SVC(**parameters | {"tol": 1e-7}).fit(X, y)
    # LIBSVM stores kernel values in float32.
    atol = max(20 * model.tol, 1e-4)
    assert_allclose(model.decision_function(X), expected.decision_function(X), atol=atol)
    assert_allclose(model.decision_function(X[:1]), expected.decision_function(X[:1]), atol=atol)


@requires_gpu
@pytest.mark.parametrize(("row_count", "C"), [(150_000, 1), (10_000, 1000)])
def test_svc_meets_the_kkt_conditions_in_float64(row_count, C):
    X, y = make_classes(row_count)
    model, rows = fd.SVC(C=C, device="cuda").fit(X, y), np.arange(0, row_count, row_count // 1000)
    scores = rbf_kernel(X[rows], model.support_vectors_, model.gamma_) @ model.dual_coef_[0] + model.intercept_
    alphas = np.zeros(row_count)
    alphas[model.support_] = np.abs(model.dual_coef_[0])
    margins = (2 * y[rows] - 1) * scores
    assert margins[alphas[rows] < C].min() > 1 - 10 * model.tol
    assert margins[alphas[rows] > 0].max() < 1 + 10 * model.tol


@requires_gpu
def test_svr_matches_libsvm():
    X, y = make_friedman1(3000, noise=1, random_state=0)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    model, expected = fd.SVR(gamma=1, device="cuda").fit(X, y, weights), svm.SVR(gamma=1, tol=1e-6).fit(X, y, weights)
    assert_allclose(model.predict(X), expected.predict(X), atol=0.01)


@requires_gpu
@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear", "laplacian"])
def test_kernel_ridge_matches_scikit_learn(kernel):
    X, y = make_friedman1(1500, noise=1, random_state=0)
    Y, weights = np.column_stack([y, X[:, 0] ** 2]), np.random.default_rng(0).uniform(0.5, 2, len(y))
    parameters = {"kernel": kernel, "alpha": np.array([0.01, 1])}
    model = fd.KernelRidge(device="cuda", **parameters).fit(X, Y, weights)
    assert_allclose(model.predict(X), kernel_ridge.KernelRidge(**parameters).fit(X, Y, weights).predict(X), atol=1e-6)


@requires_gpu
def test_kernel_ridge_solves_a_singular_system_by_least_squares():
    X, y = make_friedman1(200, random_state=0)
    assert_allclose(fd.KernelRidge(0, device="cuda").fit(X, y).predict(X), X @ np.linalg.lstsq(X, y)[0], atol=1e-6)


@requires_gpu
@pytest.mark.parametrize("whiten", [False, True])
def test_landmark_features_match_the_kernel(whiten):
    X, _ = make_classes(50_000)
    model = fd.LandmarkFeatures(gamma=0.1, whiten=whiten, device="cuda").fit(X)
    features = model.transform(X)
    values = features @ model.transform(model.landmarks_).T if whiten else features
    assert_allclose(values, rbf_kernel(X, model.landmarks_, 0.1), atol=1e-9)


@requires_gpu
@pytest.mark.parametrize(("kernel", "column_count"), [("rbf", 30), ("rbf", 2000), ("chi2", 30)])
def test_sparse_input_gives_the_cpu_result(kernel, column_count):
    X = sparse.random_array((1000, column_count), density=0.2, format="csr", rng=0)
    y = X[:, :10].sum(axis=1) > 1
    model, expected = (fd.SVC(kernel=kernel, device=device).fit(X, y) for device in ("cuda", "cpu"))
    assert_allclose(model.decision_function(X), expected.decision_function(X), atol=0.01)
    assert_allclose(model.decision_function(X.toarray()), expected.decision_function(X), atol=0.01)


@requires_gpu
@pytest.mark.parametrize("row_count", [400, 30_000])
def test_learned_kernel_gives_the_cpu_result(row_count):
    X, y = make_friedman1(row_count, noise=1, random_state=0)
    model, expected = (fd.LearnedKernelRegressor(device=device).fit(X, y) for device in ("cuda", "cpu"))
    # The CPU learns the metric in float32, which can move a row to another landmark's cluster.
    assert np.std(model.predict(X) - expected.predict(X)) < 0.03 * y.std()
    assert_allclose(model.feature_importances_, expected.feature_importances_, atol=0.005)


@requires_gpu
@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (fd.SVC(), {"C": [0.1, 1, 10], "gamma": [0.01, 0.1, 0.5]}),
        (fd.SVC(multi_class="ovr"), {"C": [1, 10]}),
        (fd.KernelRidge(kernel="rbf"), {"alpha": [0.1, 1], "gamma": [0.01, 0.1]}),
        (fd.LearnedKernelRegressor(n_landmarks=100), {"alpha": [0.1, 1]}),
    ],
)
def test_grid_search_gives_the_cpu_scores(estimator, grid):
    X, y = make_classes(4000, 3)
    scores, expected = (
        fd.GridSearchCV(clone(estimator).set_params(device=device), grid).fit(X, y).cv_results_["mean_test_score"]
        for device in ("cuda", "cpu")
    )
    assert_allclose(scores, expected, atol=0.003)


@requires_gpu
def test_svc_is_deterministic():
    first, second = (fd.SVC(device="cuda").fit(*make_classes(20_000, 3)) for _ in range(2))
    assert_array_equal(first.dual_coef_, second.dual_coef_)
