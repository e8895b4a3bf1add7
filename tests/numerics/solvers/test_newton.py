import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn import datasets, linear_model
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

import fitdoctor as fd
from fitdoctor.numerics.design_matrix import make_design_matrix
from fitdoctor.numerics.losses import LOGISTIC, Loss
from fitdoctor.numerics.runtime import cost_model
from fitdoctor.numerics.solvers.newton.preconditioner import compute_hessian_statistics
from fitdoctor.numerics.solvers.newton.screening import ScreeningSolver

pytestmark = pytest.mark.filterwarnings("error:LogisticRegression did not converge", "error:LinearSVC did not")


def make_ill_conditioned_data(row_count, column_count, class_count, seed=0):
    """Return correlated, heavy-tailed and unscaled features with one rare column, sorted by class."""
    rng = np.random.default_rng(seed)
    X = rng.standard_t(4, (row_count, column_count)) + 2 * rng.normal(size=(row_count, 1))
    logits = X @ rng.normal(size=(column_count, class_count)) * 2 / column_count**0.5
    y = np.argmax(logits + rng.gumbel(size=logits.shape), 1)
    X = X * 10 ** rng.uniform(-2, 3, column_count) + rng.uniform(-100, 100, column_count)
    X[:, 0] = 50 * (rng.random(row_count) < 5 / row_count)
    return X[np.argsort(y)], np.sort(y)


def make_outlier_data(kind, seed):
    """Return features with a few large values, which a sample of the rows would miss."""
    rng = np.random.default_rng(seed)
    normal = rng.normal(size=(6000, 20))
    y = (normal @ rng.normal(size=20) + rng.logistic(size=6000) > 0).astype(int)
    if kind == "sentinels":
        return np.where(rng.random(normal.shape) < 1e-3, -999_999, normal), y
    if kind == "rare_indicators":
        return (normal > rng.uniform(1, 3.5, 20)) * 10 ** rng.uniform(0, 3, 20), y
    return normal / rng.normal(size=normal.shape), y


def evaluate_log_loss(margins):
    """Return the values and the first and second derivatives."""
    error_probability = special.expit(-margins)
    return np.logaddexp(0, -margins), -error_probability, error_probability * (1 - error_probability)


def evaluate_squared_hinge(margins):
    slacks = np.maximum(0, 1 - margins)
    return slacks**2, -2 * slacks, 2.0 * (slacks > 0)


def compute_binary_objective(model, X, y, evaluate_loss):
    return evaluate_loss((2 * y - 1) * model.decision_function(X))[0].sum() + np.sum(model.coef_**2) / 2


def compute_logistic_objective(model, X, y, C, sample_weight=1):
    log_probabilities = np.log(model.predict_proba(X)[np.arange(len(y)), np.searchsorted(model.classes_, y)])
    return -np.sum(sample_weight * log_probabilities) + np.sum(model.coef_**2) / (2 * C)


def compute_reference_optimum(X, y, evaluate_loss):
    """Return the minimum objective for C=1, by exact Newton steps with backtracking."""
    signed_rows, penalty = np.c_[X, np.ones(len(X))] * (2 * y - 1)[:, None], np.r_[np.ones(X.shape[1]), 0]
    coefficients = np.zeros(signed_rows.shape[1])

    def compute_objective(coefficients):
        return evaluate_loss(signed_rows @ coefficients)[0].sum() + penalty @ coefficients**2 / 2

    for _ in range(300):
        _, derivatives, curvatures = evaluate_loss(signed_rows @ coefficients)
        hessian = (signed_rows.T * curvatures) @ signed_rows + np.diag(penalty + 1e-12)
        step = np.linalg.solve(hessian, derivatives @ signed_rows + penalty * coefficients)
        objective = compute_objective(coefficients)
        candidates = (coefficients - step / 2**exponent for exponent in range(45))
        accepted = next((candidate for candidate in candidates if compute_objective(candidate) < objective), None)
        if accepted is None:
            break
        coefficients = accepted
    return compute_objective(coefficients)


@pytest.mark.parametrize("structure", ["full", "block_diagonal", "diagonal"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("class_count", [2, 4])
def test_forced_hessian_structure_reaches_zero_gradient(structure, convert, class_count, monkeypatch):
    monkeypatch.setattr(cost_model, "select_hessian_plan", lambda *_: cost_model.HessianPlan(structure, 400, 1e5))
    X, y = datasets.make_classification(400, 8, n_informative=5, n_classes=class_count, random_state=0)
    model = fd.LogisticRegression().fit(convert(X), y)
    residuals = (model.predict_proba(X) - np.eye(class_count)[y])[:, -len(model.coef_) :]
    assert model.solver_ == "newton"
    assert_allclose(residuals.T @ X + model.coef_, 0, atol=1e-4)
    assert_allclose(residuals.sum(axis=0), 0, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["sentinels", "rare_indicators", "heavy_tails"])
def test_newton_converges_despite_outliers(kind, seed):
    X, y = make_outlier_data(kind, seed)
    for model, loss, rtol in [
        (fd.LogisticRegression(), evaluate_log_loss, 1e-5),
        (fd.LinearSVC(), evaluate_squared_hinge, 1e-4),
    ]:
        assert compute_binary_objective(model.fit(X, y), X, y, loss) < compute_reference_optimum(X, y, loss) * (
            1 + rtol
        )


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_screening_reaches_the_optimum_of_all_rows(seed, class_count, convert, monkeypatch):
    rng = np.random.default_rng(seed)
    X, weights = rng.standard_t(2, (20_000, 6)), rng.integers(3, size=20_000)
    y = np.argmax(30 * X @ rng.normal(size=(6, class_count)) + rng.gumbel(size=(20_000, class_count)), 1)
    selections, select = [], ScreeningSolver._select_active_rows
    monkeypatch.setattr(
        ScreeningSolver, "_select_active_rows", lambda s: selections.append(select(s)) or selections[-1]
    )
    model = fd.LogisticRegression(C=100).fit(convert(X), y, weights)
    assert any(rows is not None for rows in selections)
    expected = linear_model.LogisticRegression(C=100, solver="newton-cholesky", tol=1e-10).fit(X, y, weights)
    objective, expected_objective = (compute_logistic_objective(each, X, y, 100, weights) for each in (model, expected))
    assert objective <= expected_objective * (1 + 1e-6)


def test_squared_hinge_converges_when_all_rows_reach_margin():
    rng = np.random.default_rng(0)
    X, y = 30 * rng.standard_cauchy((140, 250)), rng.integers(0, 2, 140)
    objective = compute_binary_objective(fd.LinearSVC().fit(X, y), X, y, evaluate_squared_hinge)
    assert objective < compute_reference_optimum(X, y, evaluate_squared_hinge) * (1 + 1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_squared_hinge_solution_has_zero_gradient(seed):
    X, y = make_ill_conditioned_data(1000, 10, 2, seed)
    model = fd.LinearSVC(tol=1e-8).fit(X, y)
    multipliers = 2 * (2 * y - 1) * np.maximum(0, 1 - (2 * y - 1) * model.decision_function(X))
    assert abs(multipliers.sum()) < 1e-6
    assert_allclose((multipliers @ (X - X.mean(axis=0)) - model.coef_[0]) / X.std(axis=0), 0, atol=1e-5)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("row_count", "column_count", "class_count", "C"),
    [(300, 5, 2, 1), (40_000, 20, 2, 100), (30_000, 8, 4, 1), (3000, 200, 2, 1), (2000, 50, 12, 0.1), (60, 400, 3, 1)],
)
def test_logistic_objective_matches_sklearn(row_count, column_count, class_count, C, convert):
    X, y = make_ill_conditioned_data(row_count, column_count, class_count)
    sample_weight = np.arange(row_count) % 3
    reference = linear_model.LogisticRegression(alpha=1 / C, solver="newton-cholesky", tol=1e-11)
    with threadpool_limits(1):  # BLAS threads contend with those of the other test workers
        expected = compute_logistic_objective(reference.fit(X, y, sample_weight), X, y, C, sample_weight)
    model = fd.LogisticRegression(C=C).fit(convert(X), y, sample_weight)
    assert compute_logistic_objective(model, X, y, C, sample_weight) <= expected * (1 + 1e-6)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("C", [1, 1000])
def test_logistic_objective_matches_sklearn_on_wide_sparse_data(class_count, C):
    rng = np.random.default_rng(0)
    coordinates = (np.repeat(np.arange(2000), 20), (20_000 * rng.random(40_000) ** 4).astype(int))
    X = sparse.csr_matrix((rng.random(40_000), coordinates), (2000, 20_000))
    y = np.argmax(X @ rng.normal(size=(20_000, class_count)), axis=1)
    reference = linear_model.LogisticRegression(alpha=1 / C, solver="newton-cg", tol=1e-10).fit(X, y)
    expected = compute_logistic_objective(reference, X, y, C)
    assert compute_logistic_objective(fd.LogisticRegression(C=C).fit(X, y), X, y, C) <= expected * (1 + 1e-6)


def test_unpenalized_logistic_reports_separation():
    with pytest.raises(fd.NoOptimumError, match=r"separation.*finite C"):
        fd.LogisticRegression(C=np.inf).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    with pytest.warns(ConvergenceWarning, match=r"separation.*finite C") as records:
        fd.LogisticRegression(C=np.inf).fit(*datasets.load_iris(return_X_y=True))
    assert records[0].message.status.code == "quasi_complete_separation"
    X, y = make_ill_conditioned_data(50_000, 4, 2)
    X[:, 0] = np.arange(50_000) == 7
    with pytest.warns(ConvergenceWarning, match="separation"):
        fd.LogisticRegression(C=np.inf).fit(X, y)


@pytest.mark.parametrize("seed", range(10))
def test_unpenalized_logistic_reports_one_separable_class(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(2000, 6)), rng.integers(0, 3, 2000)
    with pytest.warns(ConvergenceWarning, match="separa"):
        fd.LogisticRegression(C=np.inf).fit(X, np.where(X[:, 0] > 1, 3, y))


def test_unpenalized_logistic_solution_has_zero_gradient():
    X, y = make_ill_conditioned_data(5000, 6, 3)
    X[:, 0] = X[:, 1] + X[:, 2]
    residuals = special.softmax(fd.LogisticRegression(C=np.inf).fit(X, y).decision_function(X), 1) - np.eye(3)[y]
    assert_allclose(residuals.T @ ((X - X.mean(axis=0)) / X.std(axis=0)), 0, atol=1e-4)


def test_max_iter_warning_carries_picklable_status():
    with pytest.warns(ConvergenceWarning, match="max_iter=2") as records:
        fd.LogisticRegression(max_iter=2).fit(*datasets.load_breast_cancer(return_X_y=True))
    status = pickle.loads(pickle.dumps(records[0].message)).status
    assert (status.code, status.values, status.converged) == ("max_iter", {"max_iter": 2}, False)


def test_leverages_make_sampled_hessian_include_outliers():
    rng = np.random.default_rng(0)
    X, scores = rng.normal(size=(20_000, 4)), rng.normal(size=(1, 20_000))
    X[:, 3] = 0
    X[[11, 5002, 17_003], 0], X[[40, 9001], 3] = 1e4, 1
    design, loss = make_design_matrix(X, True), Loss(LOGISTIC, np.ones((1, len(X))), np.ones(len(X)))
    plan = cost_model.HessianPlan("full", 500, 0)
    [hessian] = compute_hessian_statistics(design, loss, scores, plan, False, design.estimate_leverages())
    augmented = np.c_[X - design.center, np.ones(len(X))]
    assert hessian.diagonal() == pytest.approx(loss.compute_curvatures(scores) @ augmented**2, rel=0.2)
