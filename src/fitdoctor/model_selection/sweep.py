"""The sweep: every parameter candidate fitted to every training set, with shared work done once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np
from numpy import ndarray
from sklearn import config_context, get_config
from sklearn.base import clone
from sklearn.utils import get_tags, indexable

from fitdoctor.model_selection.candidates import (
    CandidateGroup,
    contains_user_code,
    copy_native_estimator,
    get_final_step,
    group_candidates,
    has_callbacks,
    is_native_estimator,
)
from fitdoctor.model_selection.fitted_candidate import FittedCandidate, cache_by_view
from fitdoctor.model_selection.gram_statistics import ALL_ROWS, GramStatistics, supports_gram_statistics
from fitdoctor.model_selection.splits import Fold, take_rows
from fitdoctor.model_selection.transformers import FittedTransformers
from fitdoctor.numerics.distributed.cluster import Cluster
from fitdoctor.numerics.distributed.dask_collections import compute_if_dask
from fitdoctor.numerics.runtime.threads import parallel_map

type Candidates = Sequence[Mapping[str, Any]]
type Evaluator[T] = Callable[[Sweep, FittedCandidate], T]


class Sweep:
    """An estimator, its parameter candidates and the data to fit them to.

    A pipeline's transformers are fitted once for each training set and setting of their own parameters. A native
    model then fits a path of candidates in one call, and scores rows for that path in another. Least squares works
    from Gram statistics that all training sets share.
    """

    def __init__(self, estimator: Any, candidates: Candidates, X: Any, y: Any, sample_weight: Any = None) -> None:
        self.X, self.y = indexable(*compute_if_dask(X, y))
        self.sample_weight = None if sample_weight is None else np.asarray(sample_weight, float)
        self.groups = group_candidates(estimator, candidates)
        self._candidate_count = len(candidates)
        first_step = [*self.groups[0].transformers, self.groups[0].models[0]][0]
        self._is_pairwise = get_tags(first_step).input_tags.pairwise
        self._statistics: GramStatistics | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The statistics hold a second reference to the rows, and Dask workers do not use them.
        return vars(self) | {"_statistics": None}

    @cached_property
    def y_array(self) -> ndarray:
        return np.asarray(self.y)

    def run[T](
        self, folds: Sequence[Fold], evaluate: Evaluator[T], cluster: Cluster | None = None
    ) -> list[list[T | Exception]]:
        """Return the result of `evaluate`, or the fit's error, by candidate and then by fold and training size."""
        if self.sample_weight is None and any(map(supports_gram_statistics, self.groups)):
            self._statistics = GramStatistics.from_data(self.X, self.y, folds)
        splits = [(fold.train[:size], fold.test) for fold in folds for size in fold.train_sizes]
        largest_first = sorted(range(len(splits)), key=lambda index: -len(splits[index][0]))
        evaluate_split = partial(_evaluate_split, evaluate, get_config())
        # Both map a group's index and a split's index to the result of each candidate in that group.
        finished: dict[tuple[int, int], dict[int, Any]] = {}
        futures: dict[tuple[int, int], Any] = {}
        remote_arguments = None
        for group_index, group in enumerate(self.groups):
            pending = []
            for index in largest_first:
                if self._statistics and (fits := self._statistics.fit_group(group, index, *splits[index])):
                    finished[group_index, index] = {key: evaluate(self, fit) for key, fit in fits.items()}
                else:
                    pending.append(index)
            if cluster and pending:
                remote_arguments = remote_arguments or (cluster.broadcast(self), cluster.broadcast(splits))
                for index in pending:
                    task = partial(evaluate_split, group_index, None, index)
                    futures[group_index, index] = cluster.submit(task, *remote_arguments)
            elif pending:
                task = partial(evaluate_split, group_index, self._precompute_input(group), sweep=self, splits=splits)
                # Other libraries' models have their own threads, and receive Ctrl-C only on the main thread.
                is_thread_safe = group.is_native and not contains_user_code(
                    [group.transformers, group.models, evaluate]
                )
                outputs = parallel_map(task, pending) if is_thread_safe else map(task, pending)
                finished |= {(group_index, index): output for index, output in zip(pending, outputs, strict=True)}
        if cluster:
            finished |= cluster.client.gather(futures)
        results: list[list[Any]] = [[None] * len(splits) for _ in range(self._candidate_count)]
        for (_, split_index), output in finished.items():
            for candidate_index, result in output.items():
                results[candidate_index][split_index] = result
        return results

    def refit(self, candidate_index: int) -> Any:
        """Return the estimator with the parameters of one candidate, fitted to all rows."""
        [group] = [
            CandidateGroup(group.template, {None: {candidate_index: path[candidate_index]}})
            for group in self.groups
            for path in group.paths.values()
            if candidate_index in path
        ]
        indices = np.arange(len(self.y))
        fits = self._statistics and self._statistics.fit_group(group, ALL_ROWS, indices, indices)
        [(_, fit)] = fits.items() if fits else self._fit_group(group, self.X, indices, indices)
        if isinstance(fit, Exception):
            raise fit
        return fit.get_estimator()

    def select_rows(self, X: Any, indices: ndarray, train: ndarray) -> Any:
        """Return the rows of X at `indices`. For a precomputed kernel, only the columns at `train` remain."""
        return np.asarray(X)[np.ix_(indices, train)] if self._is_pairwise else take_rows(X, indices)

    def _precompute_input(self, group: CandidateGroup) -> Any:
        """Return X together with whatever the models can compute once for all folds, such as pairwise distances."""
        if group.transformers or not group.is_native or self._is_pairwise:
            return self.X
        return group.models[0]._precompute(group.models, self.X)

    def _fit_group(
        self, group: CandidateGroup, X: Any, train: ndarray, test: ndarray
    ) -> Iterator[tuple[int, FittedCandidate | Exception]]:
        start_time = perf_counter()
        y = take_rows(self.y, train)
        sample_weight = None if self.sample_weight is None else self.sample_weight[train]
        try:
            fitted = FittedTransformers(group.transformers, self.select_rows(X, train, train), y)
        except Exception as error:
            yield from ((index, error) for path in group.paths.values() for index in path)
            return
        transform_time = (perf_counter() - start_time) / len(group.models)

        @cache_by_view
        def get_features(indices: ndarray) -> Any:
            return fitted.X_train if indices is train else fitted.transform(self.select_rows(X, indices, train))

        for path in group.paths.values():
            start_time = perf_counter()
            models = _fit_path(list(path.values()), fitted.X_train, y, sample_weight)
            fit_time = transform_time + (perf_counter() - start_time) / len(path)
            get_input = _make_input_getter(
                [model for model in models if not isinstance(model, Exception)], get_features
            )
            for index, model in zip(path, models, strict=True):
                if isinstance(model, Exception):
                    yield index, model
                else:
                    get_estimator = partial(group.assemble_estimator, fitted.transformers, model)
                    yield index, FittedCandidate(model, train, test, fit_time, get_estimator, partial(get_input, model))


def _evaluate_split(
    evaluate: Evaluator[Any],
    sklearn_config: dict[str, Any],
    group_index: int,
    precomputed_input: Any,
    split_index: int,
    sweep: Sweep,
    splits: list[tuple[ndarray, ndarray]],
) -> dict[int, Any]:
    """Fit one group to one split, on a thread or a Dask worker. Return each candidate's result or error."""
    X = sweep.X if precomputed_input is None else precomputed_input
    with config_context(**sklearn_config):
        fits = sweep._fit_group(sweep.groups[group_index], X, *splits[split_index])
        return {index: fit if isinstance(fit, Exception) else evaluate(sweep, fit) for index, fit in fits}


def _fit_path(templates: list[Any], X: Any, y: Any, sample_weight: ndarray | None) -> list[Any]:
    """Return a fitted copy of each of `templates`, or the error that its fit raised."""
    try:
        if not is_native_estimator(templates[0]):
            fit_params = {} if sample_weight is None else {"sample_weight": sample_weight}
            return [clone(templates[0]).fit(X, y, **fit_params)]
        models = [copy_native_estimator(template) for template in templates]
        for model in models:
            model._check_parameters()
        errors = models[0]._fit_path(models, X, y, sample_weight)
        return [error or model for model, error in zip(models, errors, strict=True)]
    except Exception as error:
        if len(templates) == 1:
            return [error]
        # An invalid candidate must not fail the rest of its path.
        return [_fit_path([template], X, y, sample_weight)[0] for template in templates]


def _make_input_getter(models: list[Any], get_features: Callable[[ndarray], Any]) -> Callable[[Any, ndarray], Any]:
    """Return `FittedCandidate.get_scorer_input` for the models of one path, with the model as first argument."""

    @cache_by_view
    def get_scores(indices: ndarray) -> dict[int, ndarray]:
        return dict(zip(map(id, models), models[0]._compute_path_scores(models, get_features(indices)), strict=True))

    return lambda model, indices: (
        get_scores(indices)[id(model)] if is_native_estimator(model) else get_features(indices)
    )


def make_shared_sweep(
    estimator: Any, candidates: Candidates, X: Any, y: Any, fit_params: Mapping[str, Any]
) -> Sweep | None:
    """Return a sweep whose results equal scikit-learn's, or None if the call must be delegated to scikit-learn."""
    prefix, model = get_final_step(estimator)
    if not is_native_estimator(model) or y is None or not candidates or has_callbacks(estimator):
        return None
    weight_name = f"{prefix}sample_weight"
    if fit_params and (get_config()["enable_metadata_routing"] or fit_params.keys() != {weight_name}):
        return None
    sample_weight = fit_params.get(weight_name)
    if sample_weight is not None and np.shape(sample_weight) != np.shape(y)[:1]:
        return None
    sweep = Sweep(estimator, candidates, X, y, sample_weight)
    return sweep if all(group.is_shareable for group in sweep.groups) else None


@dataclass(frozen=True)
class FoldPredictions:
    """A fitted model's outputs for the test rows of a split, and for a prefix of its training rows."""

    test: ndarray
    train: ndarray
    classes: ndarray | None
    fit_time: float


def predict_folds(
    estimator: Any,
    candidates: Candidates,
    X: Any,
    y: Any,
    splits: Sequence[tuple[ndarray, ndarray]],
    *,
    method: str = "predict",
    max_train_rows: int = 0,
    sample_weight: ndarray | None = None,
) -> list[list[FoldPredictions]]:
    """Return the outputs of `method` by candidate and then by split. A failed fit raises its error.

    `sample_weight` has one value per row of `X`, and is passed to the final model alone.
    """

    def predict_split(_: Sweep, fit: FittedCandidate) -> FoldPredictions:
        test_outputs = fit.call_method(method, fit.test)
        indices = fit.train if max_train_rows >= len(fit.train) else fit.train[:max_train_rows]
        train_outputs = fit.call_method(method, indices) if max_train_rows else test_outputs[:0]
        return FoldPredictions(test_outputs, train_outputs, getattr(fit.model, "classes_", None), fit.fit_time)

    folds = [Fold.from_split(*split) for split in splits]
    results = Sweep(estimator, candidates, X, y, sample_weight).run(folds, predict_split)
    return [[_raise_if_error(result) for result in candidate_results] for candidate_results in results]


def _raise_if_error[T](result: T | Exception) -> T:
    if isinstance(result, Exception):
        raise result
    return result
