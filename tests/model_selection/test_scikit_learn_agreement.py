"""Our sweeps against scikit-learn's, each running the same estimator."""

import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context, datasets, linear_model
from sklearn import model_selection as peer
from sklearn.callback import FitCallback
from sklearn.compose import make_column_transformer
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import fbeta_score, make_scorer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import fitdoctor as fd
from fitdoctor.model_selection.candidates import contains_user_code
from fitdoctor.model_selection.sweep import predict_folds

RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 6)) * [1, 10, 100, 0.1, 1, 1] + [0, 5, 1e4, 0, 0, 0]
Y = X @ [1, 0.2, 0.01, 5, 0, 1] + RNG.normal(size=240)
LABELS = np.array(["low", "mid", "top"])[np.digitize(Y, np.quantile(Y, [0.3, 0.7]))]
GROUPS = np.arange(240) // 8
ALPHAS = {"ridge__alpha": [0, 0.1, 10, 1000]}
SPLITTERS = [
    4,
    peer.KFold(3, shuffle=True, random_state=0),
    peer.ShuffleSplit(6, random_state=0, train_size=0.5, test_size=0.2),
    peer.TimeSeriesSplit(3),
    peer.RepeatedKFold(n_splits=3, n_repeats=3, random_state=0),
    [(RNG.integers(0, 200, 200), np.arange(180, 240))],
]


def make_scaled_pipeline(model):
    return make_pipeline(StandardScaler(), model)


def assert_search_matches(estimator, grid, X, y, fit_params=None, atol=1e-8, **options):
    actual = fd.GridSearchCV(estimator, grid, return_train_score=True, **options).fit(X, y, **(fit_params or {}))
    reference = peer.GridSearchCV(estimator, grid, return_train_score=True, **options).fit(X, y, **(fit_params or {}))
    assert list(actual.cv_results_) == list(reference.cv_results_)
    for key, expected in reference.cv_results_.items():
        if key.startswith("param"):
            assert repr(actual.cv_results_[key]) == repr(expected)
        elif not key.endswith("time"):
            assert_allclose(actual.cv_results_[key], expected, atol=atol, rtol=1e-7, err_msg=key)
    assert {name for name in vars(reference) if name[0] != "_"} == {name for name in vars(actual) if name[0] != "_"}
    return actual, reference


@pytest.mark.parametrize("cv", SPLITTERS)
@pytest.mark.parametrize("scoring", [None, "neg_root_mean_squared_error", "neg_mean_absolute_error"])
def test_grid_search_matches_for_ridge(cv, scoring):
    actual, reference = assert_search_matches(make_scaled_pipeline(fd.Ridge()), ALPHAS, X, Y, cv=cv, scoring=scoring)
    assert actual.best_params_ == reference.best_params_
    assert_allclose(actual.predict(X), reference.predict(X))
    assert vars(actual.best_estimator_[0]).keys() == vars(reference.best_estimator_[0]).keys()


@pytest.mark.parametrize(
    "convert", [np.asfortranarray, pd.DataFrame, lambda X: pd.DataFrame(X).add_prefix("x"), np.ndarray.tolist]
)
@pytest.mark.parametrize("model", [fd.Ridge(), make_scaled_pipeline(fd.Ridge())])
@pytest.mark.filterwarnings("error")
def test_grid_search_accepts_input_container(convert, model):
    grid = ALPHAS if isinstance(model, Pipeline) else {"alpha": [0.1, 10]}
    actual, reference = assert_search_matches(model, grid, convert(X), np.c_[Y, -Y + X[:, 0] ** 2])
    assert_allclose(actual.predict(convert(X)), reference.predict(convert(X)))


def test_grid_search_does_not_modify_x():
    rows = X.copy()
    fd.GridSearchCV(make_scaled_pipeline(fd.LogisticRegression()), {"logisticregression__C": [1, 2]}).fit(rows, LABELS)
    assert np.array_equal(rows, X)


def test_grid_search_handles_exact_fit_and_constant_features():
    rows = np.c_[X, np.arange(240) < 30, np.arange(240) > 100]
    grid = {"ridge__alpha": [0, 1e-6, 1]}
    assert_search_matches(
        make_scaled_pipeline(fd.Ridge()), grid, rows, X[:, 0], cv=2, scoring="neg_root_mean_squared_error", atol=1e-11
    )


def test_grid_search_supports_sparse_groups_and_weights():
    fit_params = {"groups": GROUPS, "sample_weight": RNG.integers(0, 3, 240)}
    assert_search_matches(fd.Ridge(), {"alpha": [0.1, 10]}, sparse.csr_array(X), Y, fit_params, cv=peer.GroupKFold(3))
    assert_search_matches(
        make_scaled_pipeline(fd.Ridge()), ALPHAS, X, Y, {"ridge__sample_weight": fit_params["sample_weight"]}
    )


def test_grid_search_tunes_transformers():
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=LABELS)
    encode = make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler())
    steps = [
        ("encode", encode),
        ("poly", PolynomialFeatures()),
        ("scale", "passthrough"),
        ("ridge", fd.Ridge()),
    ]
    grid = [
        {"poly__degree": [1, 2], "scale": ["passthrough", MinMaxScaler()], "ridge__alpha": [0.1, 10]},
        {"ridge": [fd.LinearRegression()], "poly": [None]},
    ]
    actual, reference = assert_search_matches(Pipeline(steps), grid, frame, Y)
    assert_allclose(actual.predict(frame), reference.predict(frame))


@pytest.mark.parametrize(
    "scoring",
    [
        None,
        "neg_log_loss",
        "roc_auc_ovr",
        make_scorer(fbeta_score, beta=2, average="macro"),
        lambda model, X, y: model.score(X, y) - abs(model[-1].coef_).sum(),
    ],
)
def test_grid_search_matches_for_classifier_scorers(scoring):
    grid = {"logisticregression__C": [10, 0.01, 1], "logisticregression__class_weight": [None, "balanced"]}
    assert_search_matches(
        make_scaled_pipeline(fd.LogisticRegression()), grid, X, LABELS, cv=3, scoring=scoring, atol=1e-6
    )


@pytest.mark.parametrize(
    ("scoring", "refit"),
    [
        (["r2", "neg_max_error"], "r2"),
        ({"a": "r2", "b": "explained_variance"}, False),
        (lambda model, X, y: {"a": model.score(X, y), "b": 1}, "a"),
        ("r2", lambda results: 2),
    ],
)
def test_grid_search_supports_multiple_metrics_and_refit(scoring, refit):
    actual, reference = assert_search_matches(
        make_scaled_pipeline(fd.Ridge()), ALPHAS, X, Y, scoring=scoring, refit=refit
    )
    if refit:
        assert actual.score(X, Y) == pytest.approx(reference.score(X, Y))


@pytest.mark.filterwarnings("ignore:One or more")
def test_grid_search_isolates_invalid_candidate():
    with pytest.warns(FitFailedWarning):
        actual, _ = assert_search_matches(fd.Ridge(), {"alpha": [1, -1, 2]}, X, Y)
    assert np.isnan(actual.cv_results_["mean_test_score"]).tolist() == [False, True, False]
    with pytest.raises(ValueError, match="alpha"):
        fd.GridSearchCV(fd.Ridge(), {"alpha": [1, -1]}, error_score="raise").fit(X, Y)
    with pytest.raises(ValueError, match="All the 5 fits failed"):
        fd.GridSearchCV(fd.Ridge(), {"alpha": [-1]}).fit(X, Y)


def test_grid_search_delegates_other_estimators():
    assert_search_matches(DecisionTreeClassifier(random_state=0), {"max_depth": [1, 3]}, X, LABELS)


@pytest.mark.parametrize("cv", SPLITTERS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_learning_curve_matches_for_ridge(cv, shuffle):
    options = {"cv": cv, "shuffle": shuffle, "random_state": 3, "train_sizes": [0.1, 0.3, 0.7, 1.0]}
    actual = fd.learning_curve(make_scaled_pipeline(fd.Ridge()), X, Y, **options)
    reference = peer.learning_curve(make_scaled_pipeline(linear_model.Ridge()), X, Y, **options)
    for actual_array, expected in zip(actual, reference, strict=True):
        assert_allclose(actual_array, expected, atol=1e-8)


@pytest.mark.parametrize("model", [fd.LogisticRegression(), DecisionTreeClassifier(random_state=0)])
def test_learning_curve_stratifies_rows_sorted_by_class(model):
    _, train, test, *times = fd.learning_curve(model, *datasets.load_iris(return_X_y=True), return_times=True)
    assert test.min() > 0.6
    assert train.shape == test.shape == times[0].shape == times[1].shape == (5, 5)


def test_validation_curve_matches_exact_solver():
    options = {
        "param_name": "logisticregression__C",
        "param_range": [1, 0.01, 100],
        "scoring": "neg_log_loss",
    }
    exact = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    actual = fd.validation_curve(make_scaled_pipeline(fd.LogisticRegression()), X, LABELS, **options)
    assert_allclose(actual, peer.validation_curve(make_scaled_pipeline(exact), X, LABELS, **options), atol=1e-6)


@pytest.mark.parametrize("model", [fd.Ridge(), linear_model.Ridge()])
def test_predict_folds_matches_separate_fits(model):
    splits = list(peer.KFold(3).split(X))
    [predictions] = predict_folds(make_scaled_pipeline(model), [{"ridge__alpha": 3}], X, Y, splits, max_train_rows=7)
    for prediction, (train, test) in zip(predictions, splits, strict=True):
        separate_fit = make_scaled_pipeline(linear_model.Ridge(3)).fit(X[train], Y[train])
        assert_allclose(prediction.test, separate_fit.predict(X[test]))
        assert_allclose(prediction.train, separate_fit.predict(X[train[:7]]))


@pytest.mark.parametrize("location", ["transformer", "nested_transformer", "scorer", "metric"])
def test_grid_search_calls_user_code_on_calling_thread(location):
    thread_ids = set()

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        return arguments[0] if len(arguments) == 1 else 0.0

    transformer = {
        "transformer": FunctionTransformer(record_thread),
        "nested_transformer": make_column_transformer((FunctionTransformer(record_thread), [0, 1])),
    }.get(location, StandardScaler())
    scoring = {"scorer": record_thread, "metric": make_scorer(record_thread)}.get(location)
    pipeline = make_pipeline(transformer, fd.LogisticRegression())
    fd.GridSearchCV(pipeline, {"logisticregression__C": [1, 2]}, scoring=scoring, cv=10, n_jobs=1).fit(X, LABELS)
    assert thread_ids == {threading.get_ident()}


def test_contains_user_code_accepts_library_callables():
    library_objects = [FunctionTransformer(np.log1p), OneHotEncoder(), fd.SVC(), make_scorer(fbeta_score, beta=2)]
    assert not contains_user_code(library_objects)


def test_grid_search_copies_random_state_for_each_fit():
    model = fd.GradientDescentRegressor(batch_size=1, max_iter=3, tol=None, random_state=np.random.RandomState(0))
    assert_search_matches(make_scaled_pipeline(model), {"gradientdescentregressor__alpha": [0.1, 1]}, X, Y)


@pytest.mark.parametrize("model", [fd.Ridge(), make_scaled_pipeline(fd.Ridge())])
def test_grid_search_accepts_pyarrow_table(model):
    table = pa.table({f"x{index}": column for index, column in enumerate(X.T)})
    assert_search_matches(model, ALPHAS if isinstance(model, Pipeline) else {"alpha": [0.1, 10]}, table, pa.array(Y))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("y", [Y, np.c_[Y, X[:, 4]]])
def test_grid_search_matches_for_elastic_net(y, scale, convert):
    steps = [StandardScaler(with_mean=convert is np.asarray)] * scale
    grid = {"elasticnet__alpha": [0.01, 0.3, 0.7], "elasticnet__l1_ratio": [0, 0.5, 1]}
    actual, reference = assert_search_matches(make_pipeline(*steps, fd.ElasticNet()), grid, convert(X), y, cv=3)
    assert vars(actual.best_estimator_[-1]).keys() == vars(reference.best_estimator_[-1]).keys()
    assert_allclose(actual.best_estimator_[-1].coef_, reference.best_estimator_[-1].coef_, atol=1e-8)


def test_lasso_search_matches_lasso_cv():
    reference = linear_model.LassoCV(alphas=np.geomspace(3, 1e-3, 8), tol=1e-12, max_iter=10**5).fit(X, Y)
    search = fd.GridSearchCV(fd.Lasso(), {"alpha": reference.alphas_}, scoring="neg_mean_squared_error").fit(X, Y)
    assert_allclose(-search.cv_results_["mean_test_score"], reference.mse_path_.mean(axis=1))
    assert_allclose(search.best_estimator_.coef_, reference.coef_, atol=1e-8)


def test_grid_search_matches_for_l1_logistic_regression():
    grid = {"logisticregression__alpha": [0.3, 10], "logisticregression__l1_ratio": [0, 0.5, 1]}
    pipeline = make_scaled_pipeline(fd.LogisticRegression())
    assert_search_matches(pipeline, grid, X, LABELS, atol=1e-6, cv=3, scoring="neg_log_loss")


@pytest.mark.parametrize(
    ("estimator", "y", "options"),
    [
        (make_scaled_pipeline(fd.Lasso(0.1)), Y, {"scoring": ["r2", "neg_mean_absolute_error"]}),
        (fd.Ridge(), Y, {"cv": peer.GroupKFold(3), "groups": GROUPS, "params": {"sample_weight": 1.0 + GROUPS}}),
        (fd.Ridge(), Y, {"scoring": lambda model, X, y: {"first": model.coef_[0], "size": len(y)}}),
        (fd.LogisticRegression(), LABELS, {"scoring": {"loss": "neg_log_loss", "f1": "f1_macro"}}),
        (make_scaled_pipeline(fd.SVC()), LABELS, {}),
        (DecisionTreeClassifier(random_state=0), LABELS, {}),
    ],
)
def test_cross_validate_matches(estimator, y, options):
    options = {"return_train_score": True, "return_estimator": True, "return_indices": True, **options}
    actual, expected = (library.cross_validate(estimator, X, y, **options) for library in (fd, peer))
    assert list(actual) == list(expected)
    np.testing.assert_equal(actual["indices"], expected["indices"])
    for key in (key for key in expected if key.startswith(("test", "train"))):
        assert_allclose(actual[key], expected[key], atol=1e-8, err_msg=key)
    for model, reference in zip(actual["estimator"], expected["estimator"], strict=True):
        assert model.score(X, y) == pytest.approx(reference.score(X, y))


def test_cross_val_score_matches_with_failed_fit():
    cv = [(np.flatnonzero(LABELS == "low"), np.arange(9)), (np.arange(200), np.arange(200, 240))]
    with pytest.warns(FitFailedWarning):
        actual, expected = (each.cross_val_score(fd.LogisticRegression(), X, LABELS, cv=cv) for each in (fd, peer))
    assert_allclose(actual, expected, strict=True)
    with pytest.raises(ValueError, match="one score"):
        fd.cross_val_score(fd.Ridge(), X, Y, scoring=["r2", "neg_mean_absolute_error"])


@pytest.mark.parametrize("is_routing_enabled", [False, True])
@pytest.mark.parametrize("name", ["Ridge", "Lasso"])
def test_weighted_sweeps_match_sklearn_estimators(name, is_routing_enabled):
    params, grid = {"sample_weight": 1.0 + GROUPS % 5}, {"alpha": [0.1, 1.0]}

    def run_sweeps(library, estimator):
        return [
            library.GridSearchCV(estimator, grid).fit(X, Y, **params).cv_results_["mean_test_score"],
            library.cross_val_score(estimator, X, Y, params=params),
            library.learning_curve(estimator, X, Y, train_sizes=[50, 100], params=params)[2],
            library.validation_curve(estimator, X, Y, param_name="alpha", param_range=[0.1], params=params)[1],
        ]

    with config_context(enable_metadata_routing=is_routing_enabled):
        expected = run_sweeps(peer, getattr(linear_model, name)(tol=1e-12))
        for actual_scores, expected_scores in zip(run_sweeps(fd, getattr(fd, name)()), expected, strict=True):
            assert_allclose(actual_scores, expected_scores)


def test_predict_folds_applies_sample_weight():
    sample_weight, train, test = 1.0 + GROUPS, np.arange(200), np.arange(200, 240)
    [[predictions]] = predict_folds(fd.Lasso(0.1), [{}], X, Y, [(train, test)], sample_weight=sample_weight)
    expected = linear_model.Lasso(0.1, tol=1e-12).fit(X[train], Y[train], sample_weight[train])
    assert_allclose(predictions.test, expected.predict(X[test]))


@pytest.mark.parametrize("owner", ["search", "pipeline", "scaler"])
def test_search_calls_callbacks(owner):
    X, y = datasets.make_regression(60, 3, random_state=0)
    pipeline = make_pipeline(scaler := StandardScaler(), fd.Ridge())
    search = fd.GridSearchCV(pipeline, {"ridge__alpha": [1, 10]}, cv=2)
    task_names = []

    class Recorder(FitCallback):
        def on_fit_task_end(self, estimator, context):
            task_names.append(context.task_name)

    {"search": search, "pipeline": pipeline, "scaler": scaler}[owner].set_callbacks(Recorder())
    search.fit(X, y)
    assert len(task_names) >= 5
