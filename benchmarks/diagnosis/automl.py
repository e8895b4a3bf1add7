"""Compare a whole diagnosis with AutoGluon and CatBoost on real tables, by RMSE or log loss on a held-out third.

Tables alternate, by name, between a tuning half on which settings may be chosen and a held-out half.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.stats import gmean
from sklearn.metrics import log_loss, root_mean_squared_error

import fitdoctor
from benchmarks.speed.harness import time_job
from fitdoctor.tables import read_table

DATA_DIRECTORY = Path(os.environ.get("FITDOCTOR_DATA", Path(__file__).parents[3] / "shared" / "data"))
MAX_ROWS = 8000
PREDICTED_ROWS = 100_000
TARGET = "target"
PEERS = ("autogluon", "catboost", "best_quality")
GOOD_FIT_MARGIN = 0.1  # a verdict of good_fit is contradicted by a peer whose error is lower by this fraction
BEST_QUALITY_TIME_FACTOR = 5  # its time limit, as a multiple of our wall time


class TableSpec(NamedTuple):
    path: str
    target: str
    task: str
    dropped_columns: tuple[str, ...] = ()  # identifiers, free text and leaks


TABLES = {
    "ad_data": TableSpec("suite/ad_data.csv.gz", "Class", "classification"),
    "adult": TableSpec("tables/adult_train.csv", "income", "classification"),
    "ames": TableSpec("tables/ames_housing.tsv", "SalePrice", "regression", ("Order", "PID")),
    "attrition": TableSpec("suite/attrition.csv.gz", "Attrition", "classification"),
    "bank": TableSpec("tables/bank-full.csv", "y", "classification", ("duration",)),
    "bike": TableSpec("tables/bike_hour.csv", "cnt", "regression", ("instant", "dteday", "casual", "registered")),
    "california": TableSpec("tables/california_housing.csv", "median_house_value", "regression"),
    "caravan": TableSpec("suite/Caravan.csv.gz", "Purchase", "classification"),
    "cells": TableSpec("suite/cells.csv.gz", "class", "classification"),
    "chem_proc_yield": TableSpec("suite/chem_proc_yield.csv.gz", "yield", "regression"),
    "college": TableSpec("suite/College.csv.gz", "Apps", "regression"),
    "concrete": TableSpec("suite/concrete.csv.gz", "compressive_strength", "regression"),
    "credit": TableSpec("suite/credit_data.csv.gz", "Status", "classification"),
    "diamonds": TableSpec("suite/diamonds.csv.gz", "price", "regression"),
    "hitters": TableSpec("suite/Hitters.csv.gz", "Salary", "regression"),
    "hpc": TableSpec("suite/hpc_data.csv.gz", "class", "classification"),
    "magic": TableSpec("tables/magic04.csv", "class", "classification"),
    "meats": TableSpec("suite/meats.csv.gz", "fat", "regression"),
    "mlc_churn": TableSpec("suite/mlc_churn.csv.gz", "churn", "classification"),
    "power_plant": TableSpec("tables/power_plant.xlsx", "PE", "regression"),
    "real_estate": TableSpec("tables/real_estate_valuation.xlsx", "Y house price of unit area", "regression", ("No",)),
    "sacramento": TableSpec("suite/Sacramento.csv.gz", "price", "regression"),
    "stackoverflow": TableSpec("suite/stackoverflow.csv.gz", "Salary", "regression"),
    "titanic": TableSpec("tables/titanic.csv", "Survived", "classification", ("PassengerId", "Name", "Ticket")),
    "wine_red": TableSpec("tables/winequality-red.csv", "quality", "regression"),
    "wine_white": TableSpec("tables/winequality-white.csv", "quality", "regression"),
}
HALVES = {"tuning": sorted(TABLES)[::2], "held-out": sorted(TABLES)[1::2]}


class Measurement(NamedTuple):
    error: float
    wall_time: float
    predict_time: float  # for `PREDICTED_ROWS` rows

    def __str__(self) -> str:
        return f"{self.error:<9.4g} {self.wall_time:5.1f} s {self.predict_time:5.2f} s"


@dataclass(frozen=True)
class Problem:
    """One random split of a table without duplicates. Classes are replaced by their indices."""

    name: str
    seed: int
    task: str
    train: pl.DataFrame
    test: pl.DataFrame

    def compute_error(self, predictions: np.ndarray) -> float:
        if self.task == "regression":
            return root_mean_squared_error(self.test[TARGET], predictions.ravel())
        probabilities = predictions / predictions.sum(axis=1, keepdims=True)
        return log_loss(self.test[TARGET], probabilities, labels=range(predictions.shape[1]))


def load_problem(name: str, seed: int) -> Problem:
    path, target, task, dropped_columns = TABLES[name]
    frame = read_table(DATA_DIRECTORY / path, target=target, sheet=1 if path.endswith("xlsx") else None).frame
    y = pl.col(target).cast(pl.Float64) if task == "regression" else pl.col(target).cast(pl.String).rank("dense") - 1
    frame = frame.drop_nulls(target).select(pl.exclude(target, *dropped_columns), y.alias(TARGET))
    frame = frame.unique(maintain_order=True)
    frame = frame[np.random.default_rng(seed).permutation(frame.height)[:MAX_ROWS]]
    train_size = 2 * frame.height // 3
    return Problem(name, seed, task, frame[:train_size], frame[train_size:])


def measure_diagnosis(problem: Problem, effort: str) -> tuple[Measurement, fitdoctor.Diagnosis]:
    is_regression = problem.task == "regression"
    start_time = time.perf_counter()
    diagnosis = fitdoctor.diagnose(
        problem.train, TARGET, metric="rmse" if is_regression else "log_loss", effort=effort, seed=problem.seed
    )
    wall_time, X = time.perf_counter() - start_time, problem.test.drop(TARGET)
    predict = diagnosis.model.predict if is_regression else diagnosis.model.predict_proba
    error = problem.compute_error(predict(X))
    predict_time, _ = time_job(partial(predict, X.sample(PREDICTED_ROWS, with_replacement=True, seed=0)))
    return Measurement(error, wall_time, predict_time), diagnosis


def measure_peer(
    peer: str, problem: Problem, python: str | None, cache_directory: Path, time_limit: float = 0
) -> Measurement | None:
    """Return the cached result, or else run the peer with the interpreter `python` if there is one."""
    result_path = cache_directory / f"{peer}-{problem.name}-{problem.seed}.json"
    if python and not result_path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as directory:
            paths = Path(directory, "train.csv"), Path(directory, "test.csv")
            problem.train.write_csv(paths[0])
            problem.test.write_csv(paths[1])
            arguments = [peer, problem.task, *paths, result_path, time_limit]
            subprocess.run([python, "-I", Path(__file__).with_name("automl_peer.py"), *map(str, arguments)], check=True)
    if not result_path.exists():
        return None
    result = json.loads(result_path.read_text())
    return Measurement(
        problem.compute_error(np.array(result["predictions"])), result["wall_time"], result["predict_time"]
    )


def print_summary(peer: str, ratios_by_table: dict[str, list[np.ndarray]]) -> None:
    """Print geometric means over tables of our measurements over the peer's, each a geometric mean over splits."""
    for half, names in HALVES.items():
        if ratios := [gmean(ratios_by_table[name]) for name in names if name in ratios_by_table]:
            error, wall_time, predict_time = gmean(ratios)
            print(
                f"{half} half, {len(ratios)} tables, against {peer}: error {error:.3f} "
                f"(worst {np.max(ratios, axis=0)[0]:.3f}), speed {1 / wall_time:.2f}x to fit and "
                f"{1 / predict_time:.2f}x to predict {PREDICTED_ROWS:,} rows"
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diagnosis.automl", description=__doc__)
    parser.add_argument("--peer-python", help="an interpreter with the peers; without it, only cached results are used")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS[:2]))
    parser.add_argument("--peers-only", action="store_true", help="fill the cache, and run no diagnosis")
    parser.add_argument("--cache-directory", type=Path, default=Path(".automl_cache"))
    parser.add_argument("--effort", choices=("quick", "normal", "thorough"), default="normal")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES), metavar="TABLE")
    arguments = parser.parse_args()
    if arguments.peers_only and "best_quality" in arguments.peers:
        parser.error("the time limit of best_quality is a multiple of our time, so it cannot go with --peers-only")

    problems = [load_problem(name, seed) for name in arguments.tables for seed in range(arguments.splits)]
    problems.sort(key=lambda problem: (problem.seed, problem.train.height))
    if not arguments.peers_only:
        for name in ("real_estate", "titanic"):  # so that importing and compiling are not timed
            measure_diagnosis(load_problem(name, 0), "quick")
    ratios: dict[str, dict[str, list[np.ndarray]]] = {peer: defaultdict(list) for peer in arguments.peers}
    contradictions = []
    for problem in problems:
        result, cells = None, [f"{problem.name:16} split {problem.seed}"]
        if not arguments.peers_only:
            result, diagnosis = measure_diagnosis(problem, arguments.effort)
            cells.append(f"{diagnosis.results.model.family:15}{diagnosis.verdict:14}{result}")
        time_limit = BEST_QUALITY_TIME_FACTOR * result.wall_time if result else 0
        for peer in arguments.peers:
            if peer_result := measure_peer(peer, problem, arguments.peer_python, arguments.cache_directory, time_limit):
                cells.append(f"{peer} {peer_result}")
                if result:
                    ratios[peer][problem.name].append(np.divide(result, peer_result))
                    if diagnosis.verdict == "good_fit" and peer_result.error < (1 - GOOD_FIT_MARGIN) * result.error:
                        contradictions.append(f"{problem.name} split {problem.seed} ({peer})")
        print(*cells, sep="  ", flush=True)
    for peer, ratios_by_table in ratios.items():
        print_summary(peer, ratios_by_table)
    print(f"good_fit where a peer has {GOOD_FIT_MARGIN:.0%} less error: {', '.join(contradictions) or 'none'}")


if __name__ == "__main__":
    main()
