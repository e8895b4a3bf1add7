"""`diagnose`, `load`, and the `Diagnosis` that users hold."""

import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from functools import cached_property
from pathlib import Path
from typing import Any

lazy import polars as pl

from fitdoctor.diagnosis.invocation import Invocation
from fitdoctor.diagnosis.options import Options
from fitdoctor.errors import InputError
from fitdoctor.numerics.runtime.memory import MemoryBudget
from fitdoctor.predictor.fork_safety import make_fork_safe
from fitdoctor.report.output_directory import check_output_directory, write_files_atomically
lazy from fitdoctor import predictor
lazy from fitdoctor.diagnosis.data.loading import open_data_source
lazy from fitdoctor.diagnosis.pipeline import run_diagnosis
lazy from fitdoctor.diagnosis.results import Remedy, Results
lazy from fitdoctor.numerics.distributed.cluster import connect_cluster
lazy from fitdoctor.numerics.runtime.memory import limit_memory
lazy from fitdoctor.predictor import Predictor
lazy from fitdoctor.report.page import Report, render_report
lazy from fitdoctor.report.terminal import render_summary

REPORT_FILE, JSON_FILE, MODEL_FILE = OUTPUT_FILES = ("report.html", "diagnosis.json", "model.fitdoctor")


class Diagnosis:
    """A finished diagnosis. It prints as a summary, and shows as its report in a notebook.

    Attributes
    ----------
    task : {"regression", "classification"}
    rows : int
        The number of rows used.
    metric : str
        The metric of every error. Lower is always better.
    test_error : Estimate
        The error on rows that had no part in model selection: its `value`, and `low` and `high` for a 90% interval.
    verdict : {"high_bias", "high_variance", "both", "good_fit", "no_signal", "too_few_rows"}
    remedies : tuple of Remedy
        The changes that were tried, best first.
    forecast : tuple of Forecast
        The error expected with more rows.
    findings : tuple of Finding
        The results of the data checks, such as leakage and duplicates.
    results : Results
        These and every other figure, under the keys of diagnosis.json.
    model : Predictor
        The selected model, refitted for prediction.
    out_of_fold : polars.DataFrame
        For each labeled `row` (0-based, in the input), the `prediction` of a fit that did not see it, its `loss`, and
        a `label_error_score` from 0 to 1. It is as private as the table, and `save` does not write it.
    """

    def __init__(
        self,
        results: Results,
        model: Predictor,
        out_of_fold: pl.DataFrame,
        invocation: Invocation,
        source_name: str | None = None,
        input_paths: Sequence[Path] = (),
    ) -> None:
        results = replace(results, remedies=tuple(map(invocation.add_command, results.remedies)))
        self.results, self.model, self.out_of_fold, self._invocation = results, model, out_of_fold, invocation
        self.task, self.rows, self.metric = results.task, results.rows, results.metric
        self.test_error, self.verdict = results.test_error, results.verdict
        self.remedies, self.forecast, self.findings = results.remedies, results.forecast, results.findings
        self._source_name, self._input_paths = source_name, tuple(input_paths)

    def apply(self, remedy: Remedy | str, **options: Any) -> Diagnosis:
        """Diagnose the same rows again with `remedy` in force. Nothing is written unless `options` holds `out`.

        Parameters
        ----------
        remedy : Remedy or str
            One of `remedies`, or its name.
        **options
            Further keyword arguments of `diagnose`.

        Raises
        ------
        InputError
            If the remedy needs new data, or if the rows came from standard input or were left out of a pickle.

        Examples
        --------
        >>> import fitdoctor as fd
        >>> from fitdoctor.examples import TAIPEI_HOUSES
        >>> diagnosis = fd.diagnose(TAIPEI_HOUSES, "price", model="linear", set={"lambda": 1e4}, effort="quick")
        >>> diagnosis.apply("lower_lambda").test_error.value < diagnosis.test_error.value
        True
        """
        remedies: dict[str, Remedy] = {each.name: each for each in self.remedies}
        if isinstance(remedy, str) and remedy not in remedies:
            raise InputError(f"There is no remedy named {remedy!r}. The remedies are: {', '.join(remedies)}.")
        return diagnose(
            **self._invocation.resolve_arguments(remedies[remedy] if isinstance(remedy, str) else remedy, options)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the content of diagnosis.json."""
        return self.results.to_dict()

    def to_json(self) -> str:
        """Return the text of diagnosis.json."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    def to_html(self) -> str:
        """Return the text of report.html."""
        return self._report.to_document()

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write report.html, diagnosis.json and model.fitdoctor into `folder`, and return the report's path.

        The files replace those of an earlier run atomically. If the model cannot be saved, the report says why
        and an earlier model file is removed, so that it cannot be mistaken for this model.
        """
        directory = Path(folder).expanduser()
        check_output_directory(directory, OUTPUT_FILES, self._input_paths)
        model = None if self.model.why_unsaved else self.model.to_bytes()
        write_files_atomically(
            directory, {MODEL_FILE: model, JSON_FILE: self.to_json().encode(), REPORT_FILE: self.to_html().encode()}
        )
        return directory / REPORT_FILE

    @cached_property
    def _report(self) -> Report:
        return render_report(self.results, source_name=self._source_name, why_unsaved=self.model.why_unsaved)

    def _repr_html_(self) -> str:
        return str(self._report.body)

    def __repr__(self) -> str:
        return render_summary(self.results).plain


@make_fork_safe
def diagnose(
    data: Any,
    target: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    derive: Sequence[str] = (),
    drop_suspects: bool = False,
    group: str | None = None,
    time: str | None = None,
    test: Any = None,
    validation: Any = None,
    task: str | None = None,
    metric: str | None = None,
    weight: str | None = None,
    positive: Any = None,
    false_negative_cost: float | None = None,
    min_recall: float | None = None,
    min_precision: float | None = None,
    horizon: int | None = None,
    goal: float | None = None,
    model: Any = None,
    set: Mapping[str, Any] | None = None,
    scale: bool = True,
    effort: str = "normal",
    seed: int = 0,
    sheet: str | int | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    type: Mapping[str, str] | None = None,
    memory: str | float | None = None,
    scheduler: Any = None,
    device: str = "cpu",
    progress: Callable[[str], None] | None = None,
) -> Diagnosis:
    """Find how good a model can get, what holds it back, and what to try next.

    Parameters
    ----------
    data : path, data frame, array or sparse matrix
        A file or directory, or a pandas, Polars or Dask frame. With an array as `target`, the features X.
    target : str or array-like
        The name of the column to predict, or y with one value for each row of X.
    out : path, default=None
        The output directory. By default nothing is written.
    drop : sequence of str, default=()
        Columns to exclude.
    keep : sequence of str, default=()
        Columns to use although they look like identifiers.
    derive : sequence of str, default=()
        Formulas to add as features, such as "debt / income". "none" disables the search for others.
    drop_suspects : bool, default=False
        Whether to train without the rows whose labels the others contradict. Held-out rows are not filtered.
    group : str, default=None
        The column of groups that no split may separate, or "none". By default it is detected.
    time : str, default=None
        The column that orders the rows in time, or "none". By default it is detected.
    test : path, data frame or tuple (X, y), default=None
        The test rows. By default they are held out from `data`.
    validation : path, data frame or tuple (X, y), default=None
        The rows on which models are compared and tuned, and never fitted. By default `data` is cross-validated.
    task : {"regression", "classification"}, default=None
        By default it is inferred from the target.
    metric : str, default=None
        For regression "rmse", "mae", "mape", "rmsle" or "poisson_deviance". For classification "error_rate",
        "balanced_error", "log_loss", "auc_error", "cost", "f1_error" or "average_precision_error".
        By default "rmse" or "error_rate", or "balanced_error" if a class is rare.
    weight : str, default=None
        The column of sample weights. A weight of k counts as k copies of the row.
    positive : label, default=None
        Of two classes, the one to detect.
    false_negative_cost : float, default=None
        The cost of missing a `positive` row, where a false positive costs 1.
    min_recall, min_precision : float, default=None
        The recall or precision for `positive` that the decision threshold must reach.
    horizon : int, default=None
        The number of time steps ahead to forecast.
    goal : float, default=None
        The error that you need, in that metric.
    model : str or estimator, default=None
        The family to diagnose, such as "linear" or "boosted_trees", or any scikit-learn estimator.
    set : mapping, default=None
        Hyperparameters of that model to fix, such as `{"alpha": 10}`.
    scale : bool, default=True
        Whether to standardize numeric features. False passes them to the model as they are.
    effort : {"quick", "normal", "thorough"}, default="normal"
        The size of the search.
    seed : int, default=0
        The same data and seed give the same diagnosis.
    sheet : str or int, default=None
        The sheet of a workbook.
    header : bool, default=None
        Whether the file's first row holds column names. By default it is detected.
    encoding : str, default=None
        The file's text encoding, such as "cp1251". By default it is detected.
    type : mapping, default=None
        Column types, such as `{"zip": "category"}`. By default they are inferred.
    memory : str or float, default=None
        A memory budget, such as "800MB". A file or Dask table that needs more is streamed.
    scheduler : dask.distributed.Client or str, default=None
        The cluster, or its scheduler's address, whose workers fit the models.
    device : {"cpu", "cuda"}, default="cpu"
        Where the kernel models are fitted. "cuda" requires an NVIDIA GPU and the extra `gpu`.
    progress : callable, default=None
        Called with the description of each stage as it begins.

    Returns
    -------
    diagnosis : Diagnosis

    Raises
    ------
    InputError
        If an argument or the data cannot be used. The message names the cause.

    Examples
    --------
    >>> import fitdoctor as fd
    >>> from fitdoctor.examples import TAIPEI_HOUSES
    >>> diagnosis = fd.diagnose(TAIPEI_HOUSES, "price", model="linear", effort="quick")
    >>> diagnosis.metric, diagnosis.rows
    ('rmse', 414)
    """
    invocation = Invocation.from_call(inspect.signature(diagnose), locals())
    options = Options(
        drop=drop,
        keep=keep,
        derive=derive,
        drop_suspects=drop_suspects,
        group=group,
        time=time,
        task=task,
        metric=metric,
        weight=weight,
        positive=positive,
        false_negative_cost=false_negative_cost,
        min_recall=min_recall,
        min_precision=min_precision,
        horizon=horizon,
        goal=goal,
        model=model,
        set=set or {},
        scale=scale,
        effort=effort,
        seed=seed,
        device=device,
    )
    budget = MemoryBudget.from_size(memory)
    input_paths = [
        Path(item).expanduser().absolute() for item in (data, test, validation) if isinstance(item, str | os.PathLike)
    ]
    if out is not None:
        check_output_directory(Path(out).expanduser(), OUTPUT_FILES, input_paths)

    progress = progress or (lambda stage: None)
    read_options = {"sheet": sheet, "header": header, "encoding": encoding, "types": type}
    with limit_memory(budget.data_bytes), connect_cluster(scheduler) as cluster:
        progress("Reading the table")
        with open_data_source(data, target, test, read_options, options, budget, cluster, validation) as source:
            results, predictor, out_of_fold = run_diagnosis(source, options, cluster, progress)
    file_name = "Standard input" if source.file_name == "-" else source.file_name
    diagnosis = Diagnosis(results, predictor, out_of_fold, invocation, file_name, input_paths)
    if out is not None:
        diagnosis.save(out)
    return diagnosis


def load(path: str | os.PathLike[str]) -> Predictor:
    """Load a saved model. No code in the file is run.

    Parameters
    ----------
    path : str or path-like
        A model file, or the directory that a diagnosis was saved to.

    Returns
    -------
    model : Predictor
        Has `predict`, and either `predict_interval` or `predict_proba` and `classes_`.

    Raises
    ------
    InputError
        If the file is not a valid model file.

    Examples
    --------
    >>> import fitdoctor as fd
    >>> model = fd.load("fitdoctor-out/model.fitdoctor")  # doctest: +SKIP
    >>> model.predict("new_houses.csv")  # doctest: +SKIP
    """
    path = Path(path).expanduser()
    return predictor.load(path / MODEL_FILE if path.is_dir() else path)
