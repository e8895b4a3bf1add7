import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_classification, make_friedman1
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, mean_absolute_error, root_mean_squared_error
from sklearn.utils.estimator_checks import parametrize_with_checks

import fitdoctor as fd

# Without randomized splits, and on features with few distinct values, the trees must equal scikit-learn's.
EXHAUSTIVE = {"n_thresholds": 255}
SHARED = {"max_iter": 15, "max_leaf_nodes": 7, "min_samples_leaf": 10, "l2_regularization": 0.5}


def make_discrete_rows(row_count=1500):
    rng = np.random.default_rng(0)
    X = rng.integers(12, size=(row_count, 4)).astype(float)
    signal = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 50 + rng.normal(0, 0.3, row_count)
    X[(signal > 1) & (rng.random(row_count) < 0.3), 3] = np.nan
    return X, signal, rng.uniform(0.5, 2, row_count)


@parametrize_with_checks([fd.BoostedTreesRegressor(), fd.BoostedTreesClassifier()])
def test_estimator_passes_sklearn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
@pytest.mark.parametrize("max_depth", [None, 2])
def test_exhaustive_regressor_matches_scikit_learn(loss, max_depth):
    X, signal, weights = make_discrete_rows()
    parameters, y = SHARED | {"loss": loss, "max_depth": max_depth}, np.exp(signal / 2)
    expected = HistGradientBoostingRegressor(**parameters).fit(X, y, weights).predict(X)
    assert_allclose(fd.BoostedTreesRegressor(**parameters, **EXHAUSTIVE).fit(X, y, weights).predict(X), expected, 1e-5)


@pytest.mark.parametrize("class_count", [2, 4])
def test_exhaustive_classifier_matches_scikit_learn(class_count):
    X, signal, weights = make_discrete_rows()
    y = np.array(list("abcd"))[np.digitize(signal, [0.5, 1, 1.5][: class_count - 1])]
    expected = HistGradientBoostingClassifier(**SHARED).fit(X, y, weights).predict_proba(X)
    model = fd.BoostedTreesClassifier(**SHARED, **EXHAUSTIVE).fit(X, y, weights)
    assert_allclose(model.predict_proba(X), expected, atol=1e-5)


def test_default_splits_are_as_accurate_as_scikit_learn():
    X, y = make_friedman1(6000, noise=1, random_state=0)
    error, expected = (
        root_mean_squared_error(y[2000:], model.fit(X[:2000], y[:2000]).predict(X[2000:]))
        for model in (fd.BoostedTreesRegressor(), HistGradientBoostingRegressor())
    )
    assert error < expected


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize("zero_fraction", [0, 0.4])
def test_absolute_error_is_as_low_as_scikit_learn(scale, zero_fraction):
    X, signal = make_friedman1(8000, random_state=0)
    rng = np.random.default_rng(0)
    y = scale * signal * rng.lognormal(0, 0.7, len(X)) * (rng.random(len(X)) > 2 * zero_fraction * X[:, 5])
    y[0] = 1e6 * scale
    error, expected = (
        mean_absolute_error(y[3000:], model.set_params(max_leaf_nodes=8).fit(X[:3000], y[:3000]).predict(X[3000:]))
        for model in (fd.BoostedTreesRegressor("absolute_error"), HistGradientBoostingRegressor("absolute_error"))
    )
    assert error < 1.01 * expected


def test_one_categorical_split_separates_any_subset():
    codes = np.tile([*range(20), np.nan], 30)
    y = np.isin(codes, [0, 3, 4, 11, 18]) | np.isnan(codes)
    model = fd.BoostedTreesRegressor(max_iter=1, learning_rate=1, max_leaf_nodes=2, categorical_features=[0])
    assert_allclose(model.fit(codes[:, None], y).predict(codes[:, None]), y, atol=1e-12)
    # An unseen code is treated as missing.
    assert_allclose(model.predict([[20], [250], [-1]]), 1)


@pytest.mark.parametrize("code", [-1, 0.5, 255, np.inf])
def test_fit_rejects_invalid_category_code(code):
    with pytest.raises(ValueError, match="integers from 0 to 254"):
        fd.BoostedTreesRegressor(categorical_features=[0]).fit([[0], [code]], [0, 1])


def test_infinite_features_are_ordered_values():
    X, y = np.repeat([-np.inf, 0, np.inf, np.nan], 10)[:, None], np.repeat([1.0, 5, 2, 7], 10)
    model = fd.BoostedTreesRegressor(max_iter=1, learning_rate=1, min_samples_leaf=5).fit(X, y)
    assert_allclose(model.predict(X), y)


def test_unseen_missing_value_follows_the_majority():
    X, y = np.arange(100.0)[:, None], np.arange(100) >= 30
    model = fd.BoostedTreesRegressor(max_iter=1, learning_rate=1, max_leaf_nodes=2, **EXHAUSTIVE).fit(X, y)
    assert_allclose(model.predict([[np.nan]]), 1)


def test_no_bin_or_leaf_has_fewer_than_five_rows():
    rng = np.random.default_rng(0)
    X = np.where(rng.random((300, 1)) < 0.5, 0, rng.normal(size=(300, 1)))
    model = fd.BoostedTreesRegressor(min_samples_leaf=5).fit(X, rng.normal(size=300))
    assert np.unique(model.predict(X), return_counts=True)[1].min() >= 5


def test_early_stopping_ends_near_the_lowest_validation_loss():
    X, y = make_classification(1500, flip_y=0.3, random_state=0)
    model = fd.BoostedTreesClassifier(max_iter=500).fit(X[:700], y[:700], X_val=X[700:], y_val=y[700:])

    def compute_loss(iteration_count):
        refit = fd.BoostedTreesClassifier(max_iter=iteration_count).fit(X[:700], y[:700])
        return log_loss(y[700:], refit.predict_proba(X[700:]))

    best_count = min(range(5, 80, 5), key=compute_loss)
    assert model.n_iter_ == best_count + model.n_iter_no_change
    assert log_loss(y[700:], model.predict_proba(X[700:])) == compute_loss(model.n_iter_)


def test_rows_of_zero_weight_have_no_effect():
    X, signal, _ = make_discrete_rows(600)
    y, weights = np.digitize(signal, [0.5, 1.5]), np.arange(600) % 2
    model = fd.BoostedTreesClassifier(max_iter=5).fit(X, y, weights * (y > 0))
    rows = weights * (y > 0) > 0
    assert_array_equal(
        model.predict_proba(X), fd.BoostedTreesClassifier(max_iter=5).fit(X[rows], y[rows]).predict_proba(X)
    )
