from dataclasses import replace

import numpy as np
import pytest

from fitdoctor.diagnosis.families import FAMILIES, FamilyContext, PolynomialFamily, make_applicable_families
from fitdoctor.diagnosis.plan import ComputePlan


def make_context(row_count=1000, class_count=0, feature_count=20, is_sparse=False, effort="normal"):
    return FamilyContext(ComputePlan(row_count, effort, 0), class_count, feature_count, 0, is_sparse, 1.0)


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({}, "linear few_features lasso polynomial kernel learned_kernel boosted_trees"),
        (
            {"feature_count": 3, "effort": "thorough"},
            "linear polynomial kernel learned_kernel boosted_trees neural_network",
        ),
        ({"row_count": 19}, "linear"),
        ({"row_count": 49, "feature_count": 3}, "linear polynomial kernel"),
        ({"class_count": 11}, "linear few_features kernel kernel_svm learned_kernel boosted_trees"),
        ({"class_count": 11, "effort": "quick"}, "linear few_features kernel learned_kernel boosted_trees"),
        ({"class_count": 2, "feature_count": 2001, "is_sparse": True}, "linear few_features lasso linear_svm"),
    ],
)
def test_make_applicable_families_follows_the_documented_rules(properties, expected):
    assert [family.name for family in make_applicable_families(make_context(**properties))] == expected.split()


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("linear", {"alpha": 0}, {"lambda": 0}),
        ("linear", {"C": 4}, {"lambda": 0.25}),
        ("linear_svm", {"lambda": 4}, {"C": 0.25}),
        ("kernel", {"gamma": 2, "tol": 0.1}, {"sigma": 0.5, "tol": 0.1}),
    ],
)
def test_resolve_overrides_converts_aliases(name, overrides, expected):
    assert FAMILIES[name](make_context(class_count=2)).resolve_overrides(overrides) == expected


def test_polynomial_family_selects_the_relevant_product_under_a_term_limit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(9000, 20))
    y = X[:, :12].sum(axis=1) + 2 * X[:, 15] * X[:, 18] + rng.normal(size=len(X))
    family = PolynomialFamily(make_context(row_count=1_000_000, effort="quick"))
    model = family.build_pipeline({"lambda": 1.0, "degree": 2}, 5000).fit(X[:5000], y[:5000])
    assert len(model["powers"].factors_) <= 50
    assert np.std(model.predict(X[5000:]) - y[5000:]) == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("name", ["linear", "polynomial", "kernel", "boosted_trees"])
@pytest.mark.parametrize("loss", ["absolute_error", "poisson"])
def test_family_follows_the_training_loss_and_the_weights(name, loss):
    rng = np.random.default_rng(0)
    X, is_counted = rng.uniform(-1, 1, (3000, 1)), np.arange(3000) % 3 > 0
    mean = np.exp(1.5 * X[:, 0]) if loss == "poisson" else 2 + X[:, 0]
    # The outliers move the mean by 10, and the median hardly at all.
    y = rng.poisson(mean) if loss == "poisson" else rng.normal(mean, 0.2) + 100 * (rng.random(3000) < 0.1)
    family = FAMILIES[name](replace(make_context(500, feature_count=1), training_loss=loss))
    settings = {hyperparameter.name: hyperparameter.initial_values[0] for hyperparameter in family.search_space}
    [variant] = family.list_variants()
    model = family.build_pipeline(settings | variant, 3000)
    model.fit(X, np.where(is_counted, y, 50), model__sample_weight=is_counted + 1e-9)
    assert np.abs(model.predict(X) - mean).mean() < 0.2
