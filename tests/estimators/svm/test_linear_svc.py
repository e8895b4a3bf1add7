"""The L1 penalty of `LinearSVC`. tests/numerics/solvers/test_linear_svm.py covers the L2 penalty."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets, model_selection, svm

import fitdoctor as fd

pytestmark = pytest.mark.filterwarnings("error::fitdoctor.numerics.solvers.solution.SolverConvergenceWarning")


def make_problem(name):
    if name == "unscaled":
        return datasets.load_breast_cancer(return_X_y=True)
    if name == "sparse":
        X = sparse.random_array((800, 3000), density=0.01, format="csr", rng=0)
        return X, X @ np.random.default_rng(0).normal(size=3000) > 0
    row_count, column_count, separation = {"tall": (5000, 30, 1), "wide": (80, 400, 1), "separable": (300, 10, 9)}[name]
    return datasets.make_classification(row_count, column_count, class_sep=separation, flip_y=0, random_state=0)


@pytest.mark.parametrize("C", [0.01, 1, 30])
@pytest.mark.parametrize("name", ["tall", "wide", "separable", "unscaled", "sparse"])
def test_l1_fit_meets_the_kkt_conditions(name, C):
    X, y = make_problem(name)
    weights, signs = np.random.default_rng(0).uniform(0.5, 2, len(y)), 2.0 * y - 1
    model = fd.LinearSVC(penalty="l1", C=C, tol=1e-8).fit(X, y, weights)
    derivatives = -2 * C * weights * signs * np.maximum(0, 1 - signs * model.decision_function(X))
    gradient, coefficients = X.T @ derivatives, model.coef_[0]
    assert abs(derivatives.sum()) < 1e-4
    assert np.abs(gradient).max() < 1 + 1e-3
    assert_allclose(gradient[coefficients != 0], -np.sign(coefficients[coefficients != 0]), atol=1e-3)


def test_l1_fit_matches_liblinear():
    X, y = datasets.make_classification(600, 20, n_informative=5, n_classes=3, random_state=0)
    parameters = {"penalty": "l1", "C": 0.02, "fit_intercept": False, "tol": 1e-9, "max_iter": 100_000}
    model, expected = fd.LinearSVC(**parameters).fit(X, y), svm.LinearSVC(**parameters).fit(X, y)
    assert_allclose(model.decision_function(X), expected.decision_function(X), atol=1e-4)


def test_search_over_penalties_matches_separate_fits():
    X, y = make_problem("wide")
    grid = {"penalty": ["l1", "l2"], "C": [0.01, 0.1, 1]}
    scores, expected = (
        library.GridSearchCV(fd.LinearSVC(tol=1e-8), grid).fit(X, y).cv_results_["mean_test_score"]
        for library in (fd, model_selection)
    )
    assert_array_equal(scores, expected)
