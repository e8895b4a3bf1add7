"""Fit one peer to one split, and write its predictions and times as JSON.

`automl.py` runs this script with the peers' own interpreter, so it needs only Python 3.12 and the peers.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
from autogluon.tabular import TabularPredictor
from catboost import CatBoostClassifier, CatBoostRegressor

TARGET = "target"
PREDICTED_ROWS = 100_000

type Predict = Callable[[pd.DataFrame], Any]


def fit_autogluon(train: pd.DataFrame, is_classification: bool, output_directory: str, **options: Any) -> Predict:
    problem_type = ("binary" if train[TARGET].nunique() == 2 else "multiclass") if is_classification else "regression"
    metric = "log_loss" if is_classification else "root_mean_squared_error"
    predictor = TabularPredictor(TARGET, problem_type, metric, path=output_directory, verbosity=0)
    predictor.fit(train, num_cpus=len(os.sched_getaffinity(0)), **options)
    if not is_classification:
        return predictor.predict
    return lambda X: predictor.predict_proba(X).reindex(columns=sorted(train[TARGET].unique()), fill_value=0.0)


def fit_catboost(train: pd.DataFrame, is_classification: bool, output_directory: str) -> Predict:
    categorical = dict.fromkeys(train.select_dtypes(exclude=["number", "bool"]).columns, "missing")
    model = (CatBoostClassifier if is_classification else CatBoostRegressor)(verbose=0, train_dir=output_directory)
    model.fit(train.drop(columns=TARGET).fillna(categorical), train[TARGET], cat_features=list(categorical))
    return lambda X: (model.predict_proba if is_classification else model.predict)(X.fillna(categorical))


def main() -> None:
    peer, task, train_path, test_path, result_path, time_limit = sys.argv[1:]
    train, test = pd.read_csv(train_path), pd.read_csv(test_path).drop(columns=TARGET)
    options = {"presets": "best_quality", "time_limit": float(time_limit)} if peer == "best_quality" else {}
    fit: Any = fit_catboost if peer == "catboost" else fit_autogluon
    for name in ("lightgbm", "xgboost"):  # AutoGluon would import them during its timed fit
        import_module(name)
    with tempfile.TemporaryDirectory() as output_directory:
        start_wall_time = time.perf_counter()
        predict = fit(train, task == "classification", output_directory, **options)
        times = {"wall_time": time.perf_counter() - start_wall_time}
        predictions = pd.DataFrame(predict(test)).to_numpy().tolist()
        rows = test.sample(PREDICTED_ROWS, replace=True, random_state=0, ignore_index=True)
        start_wall_time = time.perf_counter()
        predict(rows)
        times["predict_time"] = time.perf_counter() - start_wall_time
    Path(result_path).write_text(json.dumps({"predictions": predictions, **times}))


if __name__ == "__main__":
    main()
