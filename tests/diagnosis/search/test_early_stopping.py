import numpy as np
import polars as pl
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

from fitdoctor.predictor import Predictor


def test_boosted_trees_stop_early_and_split_on_categories(diagnose):
    rng = np.random.default_rng(0)
    shop = rng.integers(12, size=800)
    table = pl.DataFrame({"kind": [f"k{code}" for code in shop], "x": rng.normal(size=800)})
    table = table.with_columns(y=pl.col("x").sign() * (2 * (shop % 2) - 1) + rng.normal(size=800))
    results, model = diagnose(table, "y", model="boosted_trees")
    trees = model.estimator[-1]
    assert 20 < results.model.settings["max_iter"] == trees.n_iter_ < 100
    assert trees.forest_.categorical_splits[0].any()
    assert 0.95 < results.test_error.value < 1.1
    assert np.allclose(Predictor.from_bytes(model.to_bytes()).predict(table), model.estimator.predict(table.drop("y")))


def test_default_iteration_count_follows_the_learning_rate(diagnose, make_plane):
    _, model = diagnose(*make_plane(100), model="boosted_trees", set={"learning_rate": 0.01})
    assert model.estimator[-1].max_iter == 600


def test_too_few_iterations_get_a_remedy(diagnose, make_plane):
    results, _ = diagnose(*make_plane(100), model="boosted_trees", set={"max_iter": 2})
    assert {remedy.name: remedy.change for remedy in results.remedies}["lower_lambda"] == "max_iter 2 -> 100"


@pytest.mark.parametrize("settings", [{"monotonic_cst": [1, 0]}, {"loss": "gamma"}, {"early_stopping": True}])
def test_setting_that_only_scikit_learn_has_selects_its_trees(diagnose, settings):
    rng = np.random.default_rng(0)
    X = rng.uniform(1, 2, (650, 2))
    results, model = diagnose(X, X[:, 0] + rng.normal(0, 0.1, 650), model="boosted_trees", set=settings)
    assert isinstance(model.estimator[-1], HistGradientBoostingRegressor)
    assert model.estimator[-1].get_params().items() >= settings.items()
    assert results.test_error.value < 0.13
