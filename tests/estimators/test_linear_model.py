"""LinearRegression, Ridge and LogisticRegression against published values and scikit-learn."""

import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import datasets, linear_model, metrics, model_selection
from sklearn.preprocessing import PolynomialFeatures

import fitdoctor as fd

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def load_course_data(data, name):
    table = pd.read_csv(data(f"course/{name}.csv")).to_numpy(float)
    return table[:, :-1], table[:, -1]


def compute_objective(model, X, y):
    return metrics.log_loss(y, model.predict_proba(X), normalize=False) + np.sum(model.coef_**2) / (2 * model.C)


def test_linear_regression_matches_course_coefficients(data):
    model = fd.LinearRegression().fit(*load_course_data(data, "ex1data1"))
    assert (model.intercept_, *model.coef_) == pytest.approx((-3.895781, 1.193034), abs=1e-6)
    model = fd.LinearRegression().fit(*load_course_data(data, "ex1data2"))
    assert (model.intercept_, *model.coef_) == pytest.approx((89597.909543, 139.210674, -8738.019112))
    assert model.predict([[1650, 3]]) == pytest.approx(293081.46, abs=0.005)


def test_ridge_search_matches_course_alpha(data):
    train, validation, test = (load_course_data(data, f"ex5data1_{split}") for split in ("train", "val", "test"))
    powers = train[0] ** np.arange(1, 9)

    def make_features(x):
        return (x ** np.arange(1, 9) - powers.mean(axis=0)) / powers.std(axis=0, ddof=1)

    search = fd.GridSearchCV(
        fd.Ridge(),
        {"alpha": [0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10]},
        cv=[(np.arange(12), np.arange(12, 33))],
        scoring="neg_mean_squared_error",
    ).fit(make_features(np.r_[train[0], validation[0]]), np.r_[train[1], validation[1]])
    assert (search.best_params_["alpha"], -search.best_score_ / 2) == pytest.approx((3, 3.822907))
    residuals = fd.Ridge(3).fit(make_features(train[0]), train[1]).predict(make_features(test[0])) - test[1]
    assert np.mean(residuals**2) / 2 == pytest.approx(3.8599, abs=5e-5)


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sparse.csr_matrix, sparse.csc_array, pd.DataFrame])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("shape", [(200, 7), (20, 50), (1500, 260)])
def test_ridge_matches_sklearn(shape, fit_intercept, convert):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape) * (rng.random(shape) < 0.7)
    y = X @ rng.normal(size=shape[1]) + rng.normal(size=shape[0]) + 3
    sample_weight = rng.integers(0, 4, shape[0])
    for targets, alpha in [(y, 2.0), (y[:, None], 2.0), (np.c_[y, -y + X[:, 0]], np.array([0.5, 30]))]:
        actual = fd.Ridge(alpha, fit_intercept=fit_intercept).fit(convert(X), targets, sample_weight)
        expected = linear_model.Ridge(alpha, fit_intercept=fit_intercept).fit(X, targets, sample_weight)
        assert_allclose(actual.coef_, expected.coef_, atol=1e-10, strict=True)
        assert_allclose(actual.predict(convert(X)), expected.predict(X), atol=1e-9, strict=True)


def test_logistic_regression_matches_course_admissions(data):
    X, y = load_course_data(data, "ex2data1")
    model = fd.LogisticRegression(penalty=None).fit(X, y)
    assert (*model.intercept_, *model.coef_[0]) == pytest.approx((-25.161, 0.206, 0.201), abs=5e-4)
    assert (metrics.log_loss(y, model.predict_proba(X)), model.score(X, y)) == pytest.approx((0.203, 0.89), abs=5e-4)
    assert model.predict_proba([[45, 85]])[0, 1] == pytest.approx(0.775, abs=0.002)


def test_logistic_regression_matches_course_microchips(data):
    X, y = load_course_data(data, "ex2data2")
    X = PolynomialFeatures(6, include_bias=False).fit_transform(X)
    model = fd.LogisticRegression().fit(X, y)
    assert compute_objective(model, X, y) / 118 == pytest.approx(0.529003, abs=1e-6)
    assert np.sum(model.predict(X) == y) == 98


def test_logistic_regression_accuracy_on_a9a(data):
    with gzip.open(data("libsvm/a9a.gz")) as train, gzip.open(data("libsvm/a9a.t.gz")) as test:
        X, y, X_test, y_test = datasets.load_svmlight_files([train, test])
    assert fd.LogisticRegression().fit(X, y).score(X_test, y_test) == pytest.approx(0.8495, abs=5e-4)


def test_logistic_regression_converges_on_unscaled_features():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    assert compute_objective(fd.LogisticRegression().fit(X, y), X, y) == pytest.approx(53.7946, abs=5e-5)


@pytest.mark.parametrize("params", [{"class_weight": "balanced"}, {"class_weight": {0: 3}}, {"fit_intercept": False}])
def test_logistic_regression_parameters_match_sklearn(params):
    X, y = datasets.load_iris(return_X_y=True)
    X, y, sample_weight = X[20:], y[20:], 1 + np.arange(130) % 3
    expected = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, **params).fit(X, y, sample_weight)
    actual = fd.LogisticRegression(**params).fit(X, y, sample_weight)
    assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=1e-7)


@pytest.mark.parametrize("offset", [100, 1.7e9])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_linear_classifiers_do_not_penalize_intercept(offset, convert):
    X, y = convert(offset + np.arange(4.0)[:, None]), [0, 0, 1, 1]
    assert fd.LogisticRegression().fit(X, y).coef_ == pytest.approx(0.95829, abs=5e-6)
    for model in (fd.LogisticRegression(), fd.LinearSVC(), fd.LinearSVC(loss="hinge")):
        assert model.fit(X, y).predict(X).tolist() == y


@pytest.mark.parametrize(
    "params", [{"alpha": 10}, {"alpha": 10, "C": "deprecated"}, {"C": 0.1}, {"C": 0.1, "alpha": 1.0}]
)
def test_logistic_regression_alpha_is_inverse_of_c(params):
    X, y = datasets.load_iris(return_X_y=True)
    expected = linear_model.LogisticRegression(alpha=10, solver="newton-cholesky", tol=1e-12).fit(X, y)
    assert_allclose(fd.LogisticRegression(**params).fit(X, y).coef_, expected.coef_, atol=1e-7)


def test_sparsify_preserves_predictions():
    X, y = datasets.load_iris(return_X_y=True)
    model = fd.LogisticRegression(l1_ratio=1).fit(X, y)
    coefficients, expected = model.coef_, model.predict_proba(X)
    assert model.sparsify().coef_.nnz == np.count_nonzero(coefficients) < coefficients.size
    assert_allclose(model.predict_proba(X), expected)
    assert_allclose(model.densify().coef_, coefficients, strict=True)


def test_logistic_regression_zero_alpha_removes_penalty():
    X, y = datasets.make_classification(300, 4, n_redundant=0, flip_y=0.2, random_state=0)
    expected = linear_model.LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y)
    assert_allclose(fd.LogisticRegression(alpha=0).fit(X, y).coef_, expected.coef_, atol=1e-7)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"alpha": 10, "C": 2}, "not both"),
        ({"alpha": -1}, "'alpha'"),
        ({"alpha": np.inf}, "'alpha'"),
        ({"C": "1"}, "'C'"),
    ],
)
def test_logistic_regression_rejects_invalid_penalty_strength(params, message):
    with pytest.raises(ValueError, match=message):
        fd.LogisticRegression(**params).fit([[0], [1]], [0, 1])


def test_logistic_regression_alpha_sweeps_share_one_path_per_fold(monkeypatch):
    path_lengths, fit_path = [], fd.LogisticRegression._fit_path

    def record_path(self, estimators, *args):
        path_lengths.append(len(estimators))
        return fit_path(self, estimators, *args)

    monkeypatch.setattr(fd.LogisticRegression, "_fit_path", record_path)
    X, y = datasets.make_classification(300, 4, n_redundant=0, flip_y=0.2, random_state=0)
    alphas, options = [0, 0.1, 1, 100], {"cv": 3, "scoring": "neg_log_loss"}
    curve_options = {"param_name": "alpha", "param_range": alphas, **options}
    reference = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    expected = model_selection.validation_curve(reference, X, y, **curve_options)

    assert_allclose(fd.validation_curve(fd.LogisticRegression(), X, y, **curve_options), expected, atol=1e-7)
    search = fd.GridSearchCV(fd.LogisticRegression(C="deprecated"), {"alpha": alphas}, refit=False, **options).fit(X, y)
    assert_allclose(search.cv_results_["mean_test_score"], expected[1].mean(axis=1), atol=1e-7)
    assert path_lengths == [4] * 6


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("row_count", "column_count", "copy_count"), [(200, 6, 0), (200, 6, 2), (15, 40, 0)])
def test_singular_values_and_rank_match_scikit_learn(row_count, column_count, copy_count, fit_intercept):
    X, y = datasets.make_regression(row_count, column_count, noise=1, random_state=0)
    X, weights = 3 + np.hstack([X, X[:, :copy_count]]), np.random.default_rng(0).uniform(0.5, 2, row_count)
    model, expected = (
        library.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights) for library in (fd, linear_model)
    )
    assert model.rank_ == expected.rank_
    assert_allclose(model.singular_, expected.singular_, atol=1e-7 * expected.singular_[0])


def test_search_refit_has_singular_values():
    X, y = datasets.make_regression(200, 6, noise=1, random_state=0)
    model = fd.GridSearchCV(fd.LinearRegression(), {"positive": [False]}).fit(X, y).best_estimator_
    assert_allclose(model.singular_, np.linalg.svdvals(X - X.mean(axis=0)))
    assert not hasattr(model.set_params(positive=True).fit(X, y), "singular_")


def test_lasso_accepts_check_input_and_agrees_with_its_path():
    X = np.random.default_rng(0).normal(size=(50, 4))
    y = X @ [1, 0, -2, 0.05]
    model = fd.Lasso(0.1, fit_intercept=False).fit(X, y, check_input=False)
    assert_allclose(model.coef_, model.path(X, y, l1_ratio=1, alphas=[0.1], tol=1e-12)[1][:, 0], atol=1e-8)
    assert "check_input" not in model.get_metadata_routing().fit.requests
