"""`fitdoctor diagnose`: from a file to a summary, a report and a model."""

import ast
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import polars as pl
lazy from rich.console import Console

from fitdoctor.cli import options
from fitdoctor.cli.options import make_option
from fitdoctor.cli.progress import ProgressReporter
from fitdoctor.diagnosis.families import FAMILIES
from fitdoctor.diagnosis.metrics import METRICS
from fitdoctor.diagnosis.options import EFFORTS, TASKS
from fitdoctor.report.text import escape_unprintable
lazy from fitdoctor import api
lazy from fitdoctor.predictor.atomic import open_atomically
lazy from fitdoctor.predictor.batch_prediction import CsvWriter
lazy from fitdoctor.report.messages import list_applicable_remedies
lazy from fitdoctor.report.output_directory import check_output_directory
lazy from fitdoctor.report.terminal import render_summary

_NAMED_LITERALS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}


def diagnose(
    context: typer.Context,
    file: options.File,
    target: options.Target,
    out: options.Out = options.DEFAULT_OUTPUT_DIRECTORY,
    as_json: options.Json = False,
    out_of_fold: Annotated[
        Path | None, make_option("FILE", "Write each row's prediction, loss and label error score, as CSV or Parquet.")
    ] = None,
    drop: options.Drop = None,
    keep: Annotated[list[str] | None, make_option("COLUMN", "Use a column that looks like an id. Repeatable.")] = None,
    derive: Annotated[
        list[str] | None, make_option("FORMULA|none", "Add a feature, such as 'debt / income'. Repeatable.")
    ] = None,
    drop_suspects: Annotated[
        bool, typer.Option("--drop-suspects", help="Train without the rows whose labels the others contradict.")
    ] = False,
    group: Annotated[
        str | None, make_option("COLUMN|none", "Keep each group on one side of every split. Detected by default.")
    ] = None,
    time: Annotated[
        str | None, make_option("COLUMN|none", "Test on the latest rows, by this column. Detected by default.")
    ] = None,
    test: Annotated[str | None, make_option("FILE", "Test on these rows, instead of holding some out.")] = None,
    validation: Annotated[str | None, make_option("FILE", "Tune on these rows, instead of cross-validating.")] = None,
    task: Annotated[str | None, make_option("TASK", f"{' or '.join(TASKS)}. Detected by default.", "--task")] = None,
    metric: Annotated[str | None, make_option("NAME", f"One of: {', '.join(METRICS)}.")] = None,
    weight: Annotated[str | None, make_option("COLUMN", "Sample weights. A weight of k counts as k rows.")] = None,
    positive: Annotated[str | None, make_option("LABEL", "Of two classes, the one to detect.")] = None,
    false_negative_cost: Annotated[
        float | None, make_option("C", "The cost of missing a positive row. A false positive costs 1.")
    ] = None,
    min_recall: Annotated[float | None, make_option("R", "Set the threshold to reach this recall.")] = None,
    min_precision: Annotated[float | None, make_option("P", "Set the threshold to reach this precision.")] = None,
    horizon: Annotated[int | None, make_option("N", "Forecast N time steps ahead.")] = None,
    goal: Annotated[float | None, make_option("ERROR", "The error that you need, such as 0.05 for 5% wrong.")] = None,
    model: Annotated[str | None, make_option("FAMILY", f"Diagnose this model: {', '.join(FAMILIES)}.")] = None,
    set: Annotated[
        list[str] | None, make_option("NAME=VALUE", "Fix a hyperparameter of that model. Repeatable.")
    ] = None,
    scale: Annotated[bool, typer.Option("--scale/--no-scale", help="Whether to standardize numeric features.")] = True,
    effort: Annotated[str, make_option("|".join(EFFORTS), "How widely to search.")] = "normal",
    seed: options.Seed = 0,
    sheet: options.Sheet = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    type: options.Types = None,
    memory: options.Memory = None,
    scheduler: Annotated[str | None, make_option("ADDRESS", "Do the work on this Dask cluster.")] = None,
    device: Annotated[str, make_option("cpu|cuda", "Where to fit the kernel models.")] = "cpu",
    quiet: options.Quiet = False,
) -> None:
    """Find how good a model can get, and what holds it back.

    Prints a summary, and writes report.html, diagnosis.json and model.fitdoctor.
    """
    settings = {name: _parse_literal(text) for name, text in options.parse_assignments("--set", set).items()}
    parsed: dict[str, Any] = {
        "out": out,
        "out_of_fold": out_of_fold,
        "set": settings,
        "type": options.parse_assignments("--type", type),
    }
    # The other options pass unchanged, because they have the names of the Python keywords.
    diagnose_and_report(**context.params | parsed)


def diagnose_and_report(
    file: str, target: str, out: Path, *, as_json: bool, quiet: bool, out_of_fold: Path | None = None, **keywords: Any
) -> None:
    """Diagnose with progress, save into `out`, and print the summary or the JSON."""
    input_paths = [file, keywords.get("test"), keywords.get("validation")]
    check_output_directory(out.expanduser(), api.OUTPUT_FILES, input_paths)
    if out_of_fold is not None:
        check_output_directory(out_of_fold.expanduser().parent, [out_of_fold.name], input_paths)
    with ProgressReporter(quiet=quiet) as progress:
        diagnosis = progress.run_in_thread(lambda: api.diagnose(file, target, progress=progress, **keywords))
        progress("Drawing the report")
        progress.run_in_thread(diagnosis.to_html)
    report_path = diagnosis.save(out)
    if out_of_fold is not None:
        _write_table(diagnosis.out_of_fold, out_of_fold.expanduser())
    if as_json:
        sys.stdout.write(diagnosis.to_json())
        return
    console = Console()
    console.print(render_summary(diagnosis.results, console.width), soft_wrap=True)
    for remedy in list_applicable_remedies(diagnosis.results)[:1]:
        print(f"Apply    {escape_unprintable(remedy.command)}")
    other_files = (
        f"{api.JSON_FILE} (no model file)" if diagnosis.model.why_unsaved else f"{api.JSON_FILE} and {api.MODEL_FILE}"
    )
    print(f"\nReport   {escape_unprintable(report_path)}, beside {other_files}")


def _write_table(frame: pl.DataFrame, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as file:
        if path.suffix.lower() == ".parquet":
            frame.write_parquet(file)
        else:
            CsvWriter(file).write(frame)


def _parse_literal(text: str) -> Any:
    """Parse a `--set` value as a Python literal, or else return it as a string."""
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError:
        return _NAMED_LITERALS.get(text.lower(), text)
