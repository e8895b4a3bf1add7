import threading
from datetime import date

import numpy as np
import polars as pl
import pytest
from sklearn.datasets import make_friedman1
from sklearn.metrics import root_mean_squared_error

import fitdoctor
from fitdoctor.diagnosis.families import FamilyContext, LinearFamily, PolynomialFamily
from fitdoctor.diagnosis.metrics import RMSE
from fitdoctor.diagnosis.metrics.bootstrap import PairedBootstrap
from fitdoctor.diagnosis.plan import ComputePlan
from fitdoctor.diagnosis.search.cross_validation import CrossValidator
from fitdoctor.diagnosis.search.selection import select_simplest
from fitdoctor.diagnosis.search.trial import Trial
from fitdoctor.numerics.runtime.threads import limit_threads


def test_select_simplest_rarely_prefers_an_equal_complex_model_on_few_groups():
    rng, groups, y = np.random.default_rng(0), np.arange(400) // 16, np.zeros(400)
    context = FamilyContext(ComputePlan(400, "normal", 0), 0, 2, 2, False, 1.0)
    bootstrap, complex_count = PairedBootstrap(groups, RMSE), 0
    for _ in range(200):
        trials = []
        for family in (LinearFamily(context), PolynomialFamily(context)):
            outputs = rng.normal(size=25)[groups]
            trials.append(Trial(family, {}, RMSE, None, 400, 0.0, y, outputs, y, outputs))
        complex_count += select_simplest(trials, bootstrap, 2.0).family.name != "linear"
    assert complex_count / 200 < 0.1


@pytest.mark.filterwarnings("ignore::fitdoctor.DriftWarning")
def test_trees_follow_the_latest_level_of_each_store(data):
    sales = pl.read_csv(data("suite/txhousing.csv.gz"), try_parse_dates=True).drop_nulls()
    sales = sales.select("date", "sales", store_id=pl.col("city").rank("dense"))
    is_later = sales["date"] > date(2014, 7, 31)
    predictions = fitdoctor.diagnose(sales.filter(~is_later), "sales").model.predict(sales.filter(is_later))
    assert root_mean_squared_error(sales.filter(is_later)["sales"], predictions) < 120


@pytest.mark.filterwarnings("ignore::fitdoctor.DriftWarning")
def test_forecast_beats_the_seasonal_last_value(data):
    sales = pl.read_csv(data("suite/txhousing.csv.gz"), try_parse_dates=True).drop_nulls()
    sales = sales.select("date", "sales", store_id=pl.col("city").rank("dense"))
    history = sales.filter(pl.col("date") <= date(2013, 7, 31))
    seasonal = history.select("store_id", pl.col("date").dt.offset_by("1y"), seasonal="sales")
    later = sales.filter(pl.col("date") > date(2013, 7, 31)).join(seasonal, on=["store_id", "date"])
    model = fitdoctor.diagnose(history, "sales", horizon=12, effort="quick").model
    error = root_mean_squared_error(later["sales"], model.predict(later.select("store_id", "date")))
    assert error < 0.9 * root_mean_squared_error(later["sales"], later["seasonal"])


def test_select_model_fixes_set_hyperparameters_and_tunes_the_others(diagnose, make_ring):
    results, _ = diagnose(*make_ring(), model="kernel", set={"gamma": 2})
    assert results.model.settings["sigma"] == pytest.approx(0.5)
    assert results.test_error.value < 0.15
    assert results.surface is not None


def test_search_grid_extends_lambda_beyond_the_boundary(diagnose):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 80))
    results, _ = diagnose(X, X.sum(axis=1) / 9 + rng.normal(size=150), model="linear")
    # The optimal lambda is the noise variance over the coefficient variance, which is 81.
    assert 20 < results.model.settings["lambda"] < 400


def test_successive_halving_prunes_weak_families_on_a_large_table(diagnose):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (4000, 2))
    results, _ = diagnose(X, 3.0 * (X[:, 0] * X[:, 1] > 0) + 0.2 * rng.normal(size=4000))
    assert (results.test_method, results.test_rows, results.model.family) == ("held_out", 800, "boosted_trees")
    assert {entry.family: entry.verdict for entry in results.contenders}["polynomial"] is None


def test_failed_final_fit_falls_back_to_the_next_best_model(monkeypatch, diagnose, make_plane):
    build_pipeline = LinearFamily.build_pipeline

    def fail_on_all_rows(family, settings, row_count):
        if family.is_baseline and row_count == 100:
            raise ArithmeticError("mock failure")
        return build_pipeline(family, settings, row_count)

    monkeypatch.setattr(LinearFamily, "build_pipeline", fail_on_all_rows)
    results, _ = diagnose(*make_plane(100))
    assert results.model.family != "linear"
    assert results.test_error.value < 0.7
    assert any("mock failure" in finding.message for finding in results.findings)


def test_failed_fit_for_the_test_error_falls_back_to_the_next_best_model(monkeypatch, diagnose, make_plane):
    refit = CrossValidator.refit

    def fail_without_test_rows(validator, trial, indices):
        if trial.family.is_baseline and len(indices) < 1600:
            raise ArithmeticError("mock failure")
        return refit(validator, trial, indices)

    monkeypatch.setattr(CrossValidator, "refit", fail_without_test_rows)
    results, _ = diagnose(*make_plane(1600))
    assert results.model.family != "linear"
    assert results.test_error.value < 0.7


def test_concurrent_diagnosis_equals_a_serial_one_and_reports_progress_on_the_calling_thread(diagnose):
    X, y = make_friedman1(300, 6, noise=1, random_state=0)
    threads = set()
    results, model = diagnose(X, y, progress=lambda _: threads.add(threading.current_thread()))
    with limit_threads(1):
        expected_results, expected_model = diagnose(X, y)
    assert threads == {threading.current_thread()}
    assert (results.test_error, results.remedies) == (expected_results.test_error, expected_results.remedies)
    assert (model.predict(X) == expected_model.predict(X)).all()


def test_lasso_drops_irrelevant_features_and_progress_increases(diagnose):
    rng, stages = np.random.default_rng(0), []
    X = rng.normal(size=(120, 40))
    _, model = diagnose(
        X, 1000 * (X[:, 0] - X[:, 1] + 0.3 * rng.normal(size=120)), model="lasso", progress=stages.append
    )
    coefficients = model.estimator[-1].coef_
    assert coefficients[:2] == pytest.approx([1000, -1000], rel=0.2)
    assert np.count_nonzero(coefficients) < 25
    percents = [int(stage[1 : stage.index("%]")]) for stage in stages[1:]]
    assert percents == sorted(percents)
    assert percents[0] < 10 < 90 < percents[-1] < 100
