"""Linear models on a Dask cluster of two worker processes, against dask-ml."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import dask
import dask.array as da
import numpy as np
from dask_ml import linear_model
from distributed import Client, wait
from scipy.optimize import fmin_l_bfgs_b

import fitdoctor as fd
from benchmarks.speed.harness import Case

SHAPES = ((2_000_000, 30, 0.0), (1_000_000, 100, 0.7), (8_000_000, 10, 0.3))
# Each of dask-ml's solvers, from its loosest useful setting to a tight one.
PEER_SETTINGS = {
    "newton": [{"max_iter": steps, "tol": 1e-12} for steps in (0, 3, 4, 5, 6, 8, 12)],
    "lbfgs": [{"max_iter": steps, "tol": 1e-12} for steps in (3, 6, 12, 25, 50, 100)],
    "admm": [{"max_iter": steps} for steps in (1, 10, 100)],
}


def start_local_cluster() -> Any:
    return Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def make_distributed_data(
    row_count: int, column_count: int, correlation: float, is_classification: bool
) -> tuple[Any, Any]:
    rng, chunk_size = da.random.default_rng(0), 64_000_000 // (8 * column_count)
    independent, common = (rng.normal(size=(row_count, size), chunks=(chunk_size, size)) for size in (column_count, 1))
    X = np.sqrt(1 - correlation) * independent + np.sqrt(correlation) * common
    score = X @ np.random.default_rng(1).normal(size=column_count) * (2 / np.sqrt(column_count))
    noise = rng.logistic(size=row_count, chunks=chunk_size)
    X, y = dask.persist(X, (score + noise > 0).astype(float) if is_classification else score + noise)
    wait([X, y])
    return X, y


def _compute_objective(X: Any, y: Any, is_classification: bool, model: Any) -> float:
    coefficients = np.ravel(model.coef_)
    losses = da.logaddexp(0, (1 - 2 * y) * (X @ coefficients)) if is_classification else (y - X @ coefficients) ** 2
    return float(losses.sum().compute() + coefficients @ coefficients / 2)


def _run_lbfgs(*arguments: Any, iprint: int, **keywords: Any) -> Any:
    """dask-glm 0.4 passes `iprint`, a logging option that SciPy 1.18 does not have."""
    return fmin_l_bfgs_b(*arguments, **keywords)


def make_dask_cases() -> Iterator[Case]:
    """Logistic and ridge regression on Dask arrays"""
    with start_local_cluster(), patch("dask_glm.algorithms.fmin_l_bfgs_b", _run_lbfgs):
        for is_classification in (True, False):
            model = (
                fd.LogisticRegression(fit_intercept=False) if is_classification else fd.Ridge(0.5, fit_intercept=False)
            )
            peer = linear_model.LogisticRegression if is_classification else linear_model.LinearRegression
            for row_count, column_count, correlation in SHAPES:
                X, y = make_distributed_data(row_count, column_count, correlation, is_classification)
                peers = {
                    f"dask-ml {solver}": [
                        partial(peer(solver=solver, fit_intercept=False, **settings).fit, X, y)
                        for settings in settings_list
                    ]
                    for solver, settings_list in PEER_SETTINGS.items()
                }
                name = f"{type(model).__name__}, {row_count:,} x {column_count}, correlation {correlation}"
                yield Case(
                    name, partial(model.fit, X, y), peers, partial(_compute_objective, X, y, is_classification), 1e-6
                )
