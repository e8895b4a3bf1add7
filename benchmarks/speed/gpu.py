"""Time the kernel models on a GPU, transfers included, and on the CPU with several core counts."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.datasets import make_friedman1
from threadpoolctl import threadpool_limits

import fitdoctor as fd
from benchmarks.speed import data
from benchmarks.speed.harness import time_job
from fitdoctor.numerics.runtime.threads import get_thread_count, limit_threads

_WARM_UP_ROWS, _SCORED_ROWS = 3000, 2000


class Workload(NamedTuple):
    row_count: int
    make_data: Callable[[int], tuple[Any, Any]]
    # From the device, X and y to a function that scores the result, which is not timed.
    run: Callable[[str, Any, Any], Callable[[], float]]


def _make_classes(row_count: int) -> tuple[Any, Any]:
    return data.make_clusters(row_count, 50, 0.2)[1:]


def _make_regression(row_count: int) -> tuple[Any, Any]:
    return make_friedman1(row_count, 50, noise=1, random_state=0)


def _fit(estimator: Any, device: str, X: Any, y: Any) -> Callable[[], float]:
    return partial(estimator.set_params(device=device).fit(X, y).score, X[:_SCORED_ROWS], y[:_SCORED_ROWS])


def _search(device: str, X: Any, y: Any) -> Callable[[], float]:
    grid = {"C": np.logspace(-1, 2, 7), "gamma": np.logspace(-1.5, 1, 6) / X.shape[1]}
    search = fd.GridSearchCV(fd.SVC(device=device), grid, cv=5, refit=False).fit(X, y)
    return search.cv_results_["mean_test_score"].mean


def _fit_and_predict(device: str, X: Any, y: Any) -> Callable[[], float]:
    train = slice(len(y) // 20)
    return (fd.SVC(device=device).fit(X[train], y[train]).predict(X) == y).mean


def _transform(device: str, X: Any, y: Any) -> Callable[[], float]:
    features = fd.LandmarkFeatures(n_landmarks=2000, whiten=True, device=device).fit_transform(X)
    return lambda: np.square(features[:_SCORED_ROWS]).sum(axis=1).mean()


WORKLOADS = {
    "svc": Workload(500_000, _make_classes, partial(_fit, fd.SVC())),
    "sweep": Workload(50_000, _make_classes, _search),
    "learned_kernel": Workload(1_000_000, _make_regression, partial(_fit, fd.LearnedKernelRegressor())),
    "svr": Workload(200_000, _make_regression, partial(_fit, fd.SVR())),
    "prediction": Workload(1_000_000, _make_classes, _fit_and_predict),
    "kernel_ridge": Workload(30_000, _make_regression, partial(_fit, fd.KernelRidge(kernel="rbf"))),
    "landmarks": Workload(200_000, _make_classes, _transform),
}


def print_timings(name: str, row_count: int, core_counts: list[int]) -> None:
    """Print one table row: seconds and score on the GPU, and then on the CPU with each of `core_counts`."""
    workload = WORKLOADS[name]
    X, y = workload.make_data(row_count)
    print(f"| {name}, {row_count:,} x {X.shape[1]} |", end="")
    for device, core_count in [("cuda", get_thread_count()), *(("cpu", count) for count in core_counts)]:
        with limit_threads(core_count), threadpool_limits(core_count):
            workload.run(device, X[:_WARM_UP_ROWS], y[:_WARM_UP_ROWS])  # This call may compile.
            seconds, compute_score = time_job(partial(workload.run, device, X, y))
        print(f" {seconds:.3g} s ({compute_score():.4f}) |", end="", flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--cores", nargs="*", type=int, default=[get_thread_count()], help="CPU core counts to time")
    parser.add_argument("--rows", type=int, help="replace each workload's row count")
    arguments = parser.parse_args()
    headings = ["Workload", torch.cuda.get_device_name(), *(f"{count} cores" for count in arguments.cores)]
    print(f"| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for name in arguments.names or WORKLOADS:
        print_timings(name, arguments.rows or WORKLOADS[name].row_count, arguments.cores)
