import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn import datasets, linear_model, svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import PolynomialFeatures, scale

import fitdoctor as fd
from fitdoctor import GradientDescentClassifier as Classifier
from fitdoctor import GradientDescentRegressor as Regressor

WITH_BATCH_SIZES = pytest.mark.parametrize("batch_size", [None, 1, 10])


def load_table(data, name, target=None):
    frame = pd.read_csv(data(name))
    y = frame.pop(target or frame.columns[-1]).to_numpy()
    frame = pd.get_dummies(frame)
    return frame.fillna(frame.median()).to_numpy(float), y


def test_regressor_matches_course_coefficients(data):
    model = Regressor(learning_rate=0.01, max_iter=1500).fit(*load_table(data, "course/ex1data1.csv"))
    assert (model.intercept_, *model.coef_) == pytest.approx((-3.6303, 1.1664), abs=5e-5)
    assert model.history_.costs[0] == pytest.approx(32.07, abs=0.005)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("name", "coefficients", "alpha", "cost", "gradient"),
    [
        ("ex1data1", [-1, 2], 0, 54.24, []),
        ("ex2data1", [0, 0, 0], 0, 0.693, [-0.1, -12.0092, -11.2628]),
        ("ex2data1", [-24, 0.2, 0.2], 0, 0.218, [0.043, 2.566, 2.647]),
        ("ex2data2", [0] * 28, 1, 0.693, [0.0085, 0.0188, 0.0001, 0.0503, 0.0115]),
        ("ex2data2", [1] * 28, 10, 3.16, [0.3460, 0.1614, 0.1948, 0.2269, 0.0922]),
        ("ex5data1_train", [1, 1], 1, 303.993192, [-15.303016, 598.250744]),
    ],
)
def test_history_matches_course_costs_and_gradients(data, name, coefficients, alpha, cost, gradient):
    X, y = load_table(data, f"course/{name}.csv")
    X = PolynomialFeatures(6, include_bias=False).fit_transform(X) if name == "ex2data2" else X
    model = (Classifier if "ex2" in name else Regressor)(
        learning_rate=1e-6, max_iter=1, alpha=alpha, record_weights=True
    )
    history = model.fit(X, y, coef_init=coefficients[1:], intercept_init=coefficients[0]).history_
    assert history.costs[0] == pytest.approx(cost, abs=0.005)
    assert_allclose(-np.diff(history.weights[:, 0], axis=0)[0, : len(gradient)] / 1e-6, gradient, atol=5e-4)


def run_reference_descent(X, targets, weights, derivative, rate, batch_size, alpha, epoch_count):
    A, coefficients, iteration = np.c_[np.ones(len(X)), X], np.zeros((X.shape[1] + 1, targets.shape[1])), 0
    for _ in range(epoch_count):
        for start in range(0, len(X), batch_size):
            rows = slice(start, start + batch_size)
            derivatives = derivative(A[rows] @ coefficients, targets[rows]) * weights[rows, None] / weights.mean()
            penalty = alpha / weights.sum() * np.r_[0 * coefficients[:1], coefficients[1:]]
            coefficients = coefficients - rate(iteration) * (A[rows].T @ derivatives / len(derivatives) + penalty)
            iteration += 1
    return coefficients


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("to_container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("batch_size", [None, 1, 10])
@pytest.mark.parametrize("rate", [0.03, (2, 50)])
@pytest.mark.parametrize("loss", ["squared", "two classes", "log_loss", "hinge"])
def test_scheduled_descent_matches_reference_updates(loss, rate, batch_size, to_container):
    X, y = datasets.load_wine(return_X_y=True)
    X, weights, one_hot = np.maximum(scale(X), 0), 1 + np.arange(178) % 3, np.eye(3)[y]
    make_estimator, labels, targets, derivative = {
        "squared": (Regressor, y, y[:, None], lambda z, t: z - t),
        "two classes": (Classifier, y == 1, one_hot[:, 1:2], lambda z, t: special.expit(z) - t),
        "log_loss": (Classifier, y, one_hot, lambda z, t: special.softmax(z, 1) - t),
        "hinge": (lambda **options: Classifier("hinge", **options), y, 2 * one_hot - 1, lambda z, t: -t * (t * z < 1)),
    }[loss]
    order = np.random.default_rng(0).permutation(178)
    X, labels, targets = X[order], labels[order], targets[order]
    schedule = (lambda t: rate) if np.isscalar(rate) else (lambda t: 2 / (t + 50))
    expected = run_reference_descent(X, targets, weights, derivative, schedule, batch_size or 178, 5, 3)
    options = {"learning_rate": rate, "batch_size": batch_size, "alpha": 5, "shuffle": False, "tol": None}
    fitted, incremental = (
        make_estimator(max_iter=3, **options).fit(to_container(X), labels, weights),
        make_estimator(**options),
    )
    for _ in range(3):
        incremental.partial_fit(
            to_container(X), labels, sample_weight=weights, **({} if loss == "squared" else {"classes": labels})
        )
    for model in (fitted, incremental):
        assert_allclose(np.c_[np.ravel(model.intercept_), np.atleast_2d(model.coef_)].T, expected, atol=1e-11)


def test_random_state_determines_row_order():
    X, y = datasets.load_diabetes(return_X_y=True)
    first, repeated, other = (Regressor(batch_size=1, random_state=seed).fit(X, y).coef_ for seed in (0, 0, 1))
    assert first.tolist() == repeated.tolist() != other.tolist()


@WITH_BATCH_SIZES
@pytest.mark.parametrize("to_container", [np.asarray, sparse.csr_array])
def test_auto_rate_reaches_least_squares_optimum(data, batch_size, to_container):
    X, y = load_table(data, "tables/california_housing.csv", "median_house_value")
    model = Regressor(batch_size=batch_size, random_state=0).fit(to_container(X), y)
    assert 1 - model.score(X, y) < 1.01 * (1 - linear_model.Ridge(1e-6).fit(X, y).score(X, y))


@WITH_BATCH_SIZES
@pytest.mark.parametrize("load", [datasets.load_breast_cancer, datasets.load_wine])
def test_auto_rate_reaches_log_loss_optimum(load, batch_size):
    X, y = load(return_X_y=True)
    exact = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10)
    actual_cost, optimal_cost = (
        -np.log(model.fit(X, y).predict_proba(X)[np.arange(len(y)), y]).sum() + np.sum(model.coef_**2) / 2
        for model in (Classifier(alpha=1, batch_size=batch_size, random_state=0), exact)
    )
    assert actual_cost < 1.01 * optimal_cost


@WITH_BATCH_SIZES
def test_auto_rate_reaches_hinge_optimum(batch_size):
    X, y = datasets.load_iris(return_X_y=True)
    model = Classifier("hinge", alpha=1, batch_size=batch_size, random_state=0).fit(X, y)
    exact = [svm.SVC(kernel="linear", tol=1e-8).fit(X, y == label) for label in range(3)]

    def compute_cost(scores, weights):
        return np.maximum(0, 1 - (2 * np.eye(3)[y] - 1) * scores).sum() + np.sum(np.square(weights)) / 2

    optimal_cost = compute_cost(
        np.transpose([binary_model.decision_function(X) for binary_model in exact]),
        [binary_model.coef_ for binary_model in exact],
    )
    assert compute_cost(model.decision_function(X), model.coef_) == pytest.approx(150 * model.history_.costs[-1])
    assert 150 * model.history_.costs[-1] < 1.01 * optimal_cost


@WITH_BATCH_SIZES
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_auto_rate_converges_on_wide_correlated_features(batch_size, fit_intercept):
    X, y = datasets.make_regression(60, 1500, effective_rank=5, noise=1, random_state=0)
    X = 50 * X + 1
    actual_cost, optimal_cost = (
        np.sum((model.fit(X, y).predict(X) - y) ** 2) + np.sum(model.coef_**2)
        for model in (
            Regressor(alpha=1, batch_size=batch_size, fit_intercept=fit_intercept, random_state=0),
            linear_model.Ridge(fit_intercept=fit_intercept),
        )
    )
    assert actual_cost < 1.01 * optimal_cost


@WITH_BATCH_SIZES
def test_auto_rate_handles_unscaled_feature(batch_size):
    x = np.arange(100.0, 1001, 100)
    model = Regressor(batch_size=batch_size, random_state=0).fit(x[:, None], 2 * x + 1)
    assert (*model.coef_, model.intercept_) == pytest.approx((2, 1))


@WITH_BATCH_SIZES
def test_auto_rate_fits_large_intercept_on_sparse_input(batch_size):
    X = sparse.random_array((2000, 30), density=0.1, rng=0, format="csr")
    y = X @ np.arange(30) + 100
    dense_model, sparse_model = (
        Regressor(batch_size=batch_size, random_state=0).fit(rows, y) for rows in (X.toarray(), X)
    )
    assert (sparse_model.intercept_, dense_model.intercept_) == pytest.approx((100, 100))


@WITH_BATCH_SIZES
@pytest.mark.parametrize("chunk_size", [1, 50])
def test_partial_fit_approaches_batch_optimum(batch_size, chunk_size):
    X, y = datasets.make_regression(1000, 4, noise=30, bias=50, effective_rank=2, random_state=0)
    X = X * [1, 1e3, 1e6, 1] + 100
    models = Regressor(batch_size=batch_size, random_state=0), Classifier(batch_size=batch_size, random_state=0)
    for start in range(0, 1000, chunk_size):
        models[0].partial_fit(X[start : start + chunk_size], y[start : start + chunk_size])
        models[1].partial_fit(X[start : start + chunk_size], y[start : start + chunk_size] > 50, [False, True])
    assert 1 - models[0].score(X, y) < 1.05 * (1 - fd.LinearRegression().fit(X, y).score(X, y))
    assert models[1].score(X, y > 50) > fd.LogisticRegression().fit(X, y > 50).score(X, y > 50) - 0.04


@WITH_BATCH_SIZES
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("make_estimator", [Regressor, Classifier])
def test_divergence_error_reports_safe_rate(make_estimator, batch_size):
    X, y = datasets.load_breast_cancer(return_X_y=True)
    model = make_estimator(learning_rate=0.5, batch_size=batch_size, max_iter=20, random_state=0)
    with pytest.raises(fd.DivergenceError, match="diverged") as raised:
        model.fit(X, y)
    assert not hasattr(model, "coef_")
    rate = raised.value.safe_rate
    assert f"learning_rate={rate:g} " in str(raised.value)
    costs = model.set_params(learning_rate=rate).fit(X, y).history_.costs
    assert costs[-1] < costs[0]


def test_fit_detects_slow_divergence():
    with pytest.raises(fd.DivergenceError):
        Regressor(learning_rate=2.001, max_iter=5, tol=None).fit([[-1], [1]], [0, 2])


@pytest.mark.parametrize("row_count", [100, 100_000])
@pytest.mark.parametrize("tol", [None, 1e-3])
def test_small_learning_rate_warns_with_suboptimality(row_count, tol):
    X, y = datasets.make_regression(row_count, 3, noise=80, random_state=0)
    with pytest.warns(ConvergenceWarning, match=r"still (at least )?[\d.]+% above the optimum.*too small") as caught:
        Regressor(learning_rate=1e-7, max_iter=20, tol=tol).fit(X, y)
    assert caught[0].message.status.code == "learning_rate_too_small"


def test_classifier_warns_on_separable_classes():
    with pytest.warns(ConvergenceWarning, match="separable.*alpha") as caught:
        Classifier().fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    assert caught[0].message.status.code == "separable"


def test_history_is_bounded_and_retains_endpoints():
    model = Regressor(learning_rate=0.01, max_iter=9001, tol=None, record_weights=True).fit([[0], [1], [2]], [1, 3, 4])
    history = model.history_
    assert 1000 <= len(history) <= 2000
    assert (history.iterations[0], history.iterations[-1]) == (0, 9001)
    assert len(set(np.diff(history.iterations[:-1]))) == 1
    assert history.weights[-1, 0].tolist() == [model.intercept_, *model.coef_]


@pytest.mark.parametrize("batch_size", [1, 10, 32])
def test_stopping_rule_holds_for_many_seeds(data, batch_size):
    X, y = load_table(data, "course/ex2data1.csv")
    costs = [Classifier(batch_size=batch_size, random_state=seed).fit(X, y).history_.costs[-1] for seed in range(25)]
    assert max(costs) < 1.01 * 0.2035


@WITH_BATCH_SIZES
@pytest.mark.parametrize("learning_rate", ["auto", 0.01])
@pytest.mark.parametrize(
    ("model", "sample_weight"),
    [(Regressor(), np.zeros(4)), (Regressor(), 0), (Classifier(), [0] * 4), (Classifier(class_weight={2: 0}), None)],
)
def test_partial_fit_skips_batch_with_zero_total_weight(model, sample_weight, learning_rate, batch_size):
    X, y = datasets.load_iris(return_X_y=True)
    options = {"classes": [0, 1, 2]} if isinstance(model, Classifier) else {}
    expected, actual = (
        clone(model).set_params(learning_rate=learning_rate, batch_size=batch_size, random_state=0) for _ in range(2)
    )
    for _ in range(2):
        actual.partial_fit(X[-4:], y[-4:], sample_weight=sample_weight, **options)
        for estimator in (expected, actual):
            estimator.partial_fit(X, y, **options)
    assert actual.coef_.tolist() == expected.coef_.tolist()
    with pytest.raises(ValueError, match="NaN"):
        actual.partial_fit(X[-4:] * np.nan, y[-4:], sample_weight=sample_weight)


@pytest.mark.parametrize("batch_size", [1, 10])
def test_stochastic_descent_on_large_unscaled_data_reports_true_cost(batch_size):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 20)).cumsum(axis=1) * np.geomspace(1e-4, 1e4, 20) + 1e6
    y = scale(X - 1e6) @ rng.normal(size=20) + rng.normal(size=len(X))
    model = Regressor(batch_size=batch_size, max_iter=8, tol=None, random_state=0).fit(X, y)
    cost = np.mean((model.predict(X) - y) ** 2) / 2
    assert model.history_.costs[-1] == pytest.approx(cost, rel=1e-5)
    assert cost == pytest.approx(np.mean((fd.LinearRegression().fit(X, y).predict(X) - y) ** 2) / 2, rel=0.01)


@pytest.mark.parametrize("scale", [1, 1e20])
@pytest.mark.parametrize("loss", ["log_loss", "hinge"])
def test_shuffled_runs_of_a_large_sorted_table_descend_as_fast_as_shuffled_rows(monkeypatch, loss, scale):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150_000, 10))
    y = X.sum(axis=1) + 2 * rng.logistic(size=len(X)) > 0
    X, y = scale * X[np.argsort(y)], np.sort(y)
    model = fd.GradientDescentClassifier(loss, batch_size=1, max_iter=12, tol=None, random_state=0)
    cost = model.fit(X, y).history_.costs[-1]
    monkeypatch.setattr("fitdoctor.numerics.runtime.cost_model.is_descent_memory_bound", lambda *_: False)
    assert cost == pytest.approx(model.fit(X, y).history_.costs[-1], rel=0.005)
