"""A grid search and a learning curve behind a scaler, against scikit-learn's tools on all cores."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn import linear_model, model_selection, svm
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearnex import linear_model as intel
from sklearnex.svm import SVC

import fitdoctor as fd
from benchmarks.speed import data
from benchmarks.speed.harness import Case
from benchmarks.speed.kernel import sample_table

LAMBDAS = 0.01 * 2.0 ** np.arange(12)


def make_svm_grid(column_count: int) -> dict[str, Any]:
    return {"model__C": np.logspace(-1, 2, 7), "model__gamma": np.logspace(-1.5, 1, 6) / column_count}


def run_sweep(library: Any, model: Any, grid: dict[str, Any], X: Any, y: Any, jobs: int | None) -> float:
    """Return one minus the mean test score, by which two sweeps are compared."""
    pipeline = Pipeline([("scale", StandardScaler()), ("model", model)])
    search = library.GridSearchCV(pipeline, grid, cv=5, n_jobs=jobs).fit(X, y)
    pipeline.set_params(**search.best_params_)
    curve = library.learning_curve(pipeline, X, y, train_sizes=np.linspace(0.125, 1, 8), cv=5, n_jobs=jobs)
    return 1 - float(np.r_[search.cv_results_["mean_test_score"], curve[2].mean(axis=1)].mean())


def make_sweep_case(problem: data.Problem, grid: dict[str, Any], estimator: Any, peers: dict[str, Any]) -> Case:
    name, X, y = problem
    jobs = {
        f"{peer}, n_jobs={jobs}": [partial(run_sweep, model_selection, model, grid, X, y, jobs)]
        for peer, (model, job_counts) in peers.items()
        for jobs in job_counts
    }
    return Case(
        f"{type(estimator).__name__}, {name}",
        partial(run_sweep, fd, estimator, grid, X, y, None),
        jobs,
        float,
        0.01,
        True,
    )


def make_linear_sweep_cases() -> Iterator[Case]:
    """Scaler and linear model: 12 lambdas x 5 folds, then a learning curve of 8 sizes"""
    peers = {"scikit-learn": (linear_model.Ridge(), [-1]), "intelex": (intel.Ridge(), [-1])}
    yield make_sweep_case(data.make_correlated(200_000, 50), {"model__alpha": LAMBDAS}, fd.Ridge(), peers)
    peers = {
        "lbfgs": (linear_model.LogisticRegression(), [-1]),
        "newton-cholesky": (linear_model.LogisticRegression(solver="newton-cholesky"), [-1]),
    }
    yield make_sweep_case(
        data.make_correlated(50_000, 50, 2), {"model__C": 1 / LAMBDAS}, fd.LogisticRegression(), peers
    )


def make_svm_sweep_cases() -> Iterator[Case]:
    """Scaler and SVC: 7 C x 6 gamma x 5 folds, then a learning curve of 8 sizes"""
    magic = sample_table("tables/magic04.csv", "class", 6340)
    for problem in [data.make_clusters(4000, 20, 0.1), *magic, data.make_clusters(20_000, 20, 0)]:
        # LIBSVM would take most of an hour on the larger tables, where a single fit already shows it far behind.
        peers = {"intelex": (SVC(), [-1]), **({"LIBSVM": (svm.SVC(), [-1])} if len(problem[2]) < 5000 else {})}
        yield make_sweep_case(problem, make_svm_grid(problem[1].shape[1]), fd.SVC(), peers)


def make_real_svm_sweep_cases() -> Iterator[Case]:
    """Scaler and SVC on real tables with skewed columns: 7 C x 6 gamma x 5 folds, then a learning curve"""
    letters = [
        data.label_problem("letter", X[y < 6], y[y < 6])
        for _, X, y in data.load_table("tables/letter.csv", "lettr", standardize=False)
    ]
    for problem in [
        *sample_table("suite/Caravan.csv.gz", "Purchase", 4600, 57),
        *sample_table("suite/cells.csv.gz", "class", 4600),
        *letters,
    ]:
        peers = {"intelex": (SVC(), [-1]), "LIBSVM": (svm.SVC(), [-1])}
        yield make_sweep_case(problem, make_svm_grid(problem[1].shape[1]), fd.SVC(), peers)
