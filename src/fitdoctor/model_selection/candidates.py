"""Parameter candidates, grouped by the work that they can share."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from fitdoctor.estimators.base import PathEstimator

# Transformers from these modules are thread-safe, and fit the same way every time.
_SHAREABLE_MODULES = (
    "fitdoctor.",
    "sklearn.compose.",
    "sklearn.decomposition.",
    "sklearn.feature_extraction.",
    "sklearn.feature_selection.",
    "sklearn.impute.",
    "sklearn.preprocessing.",
)
_THREAD_SAFE_PACKAGES = {"builtins", "fitdoctor", "numpy", "scipy", "sklearn"}


@dataclass
class CandidateGroup:
    """The candidates whose pipelines have the same transformers, and so differ in the final model alone.

    Attributes
    ----------
    template : estimator
        The unfitted estimator, with the transformers' parameters set.
    paths : dict
        Each value maps a candidate's index to its unfitted final model. The models of one path differ only in
        parameters such as `alpha`, and are fitted in one call.
    """

    template: Any
    paths: dict[Hashable, dict[int, Any]] = field(default_factory=dict)

    @property
    def transformers(self) -> list[Any]:
        """The steps before the model, without those set to None or "passthrough"."""
        return [step for _, step in _get_named_steps(self.template)[:-1] if _is_active(step)]

    @property
    def models(self) -> list[Any]:
        return [model for path in self.paths.values() for model in path.values()]

    @cached_property
    def is_native(self) -> bool:
        return all(is_native_estimator(model) for model in self.models)

    @cached_property
    def has_valid_parameters(self) -> bool:
        """Whether every model, which must be native, accepts its parameters."""
        try:
            for model in self.models:
                model._check_parameters()
        except ValueError:
            return False
        return True

    @property
    def is_shareable(self) -> bool:
        """Whether sharing work gives the results of separate fits."""
        return self.is_native and all(
            type(step).__module__.startswith(_SHAREABLE_MODULES) for step in self.transformers
        )

    def assemble_estimator(self, fitted_transformers: Sequence[Any], fitted_model: Any) -> Any:
        """Return the estimator that `template.fit` would have given."""
        if type(self.template) is not Pipeline:
            return fitted_model
        fitted, pipeline = iter(fitted_transformers), copy(self.template)
        *leading_steps, (final_name, _) = self.template.steps
        pipeline.steps = [(name, next(fitted) if _is_active(step) else step) for name, step in leading_steps]
        pipeline.steps.append((final_name, fitted_model))
        return pipeline


def group_candidates(estimator: Any, candidates: Sequence[Mapping[str, Any]]) -> list[CandidateGroup]:
    """Group `candidates`, which are arguments for `estimator.set_params`, by transformers and then by path."""
    prefix, _ = get_final_step(estimator)
    groups: dict[Hashable, CandidateGroup] = {}
    for index, candidate in enumerate(candidates):
        model_params = {
            name.removeprefix(prefix): value for name, value in candidate.items() if name.startswith(prefix)
        }
        other_params = {name: value for name, value in candidate.items() if not name.startswith(prefix)}
        if (group_key := _make_key(other_params.items())) not in groups:
            groups[group_key] = CandidateGroup(clone(estimator).set_params(**clone(other_params, safe=False)))
        _, model = get_final_step(groups[group_key].template)
        path_key: Hashable
        if is_native_estimator(model):
            model = copy(model)
            if model_params.keys() <= vars(model).keys():
                # `set_params` inspects the constructor's signature, which takes as long as a fit from Gram statistics.
                vars(model).update(model_params)
            else:
                model.set_params(**model_params)
            path_key = _make_key(item for item in model_params.items() if item[0] not in model._path_parameters)
        else:
            model, path_key = clone(model).set_params(**clone(model_params, safe=False)), index
        groups[group_key].paths.setdefault(path_key, {})[index] = model
    return list(groups.values())


def is_native_estimator(model: Any) -> bool:
    """Return whether `model` is fitdoctor's. A user's subclass is not: a shared fit would bypass its methods."""
    return isinstance(model, PathEstimator) and type(model).__module__.startswith("fitdoctor.")


def copy_native_estimator(model: Any) -> Any:
    """Return an unfitted copy of `model` with its own random generator. This is a faster `sklearn.base.clone`."""
    model = copy(model)
    if isinstance(getattr(model, "random_state", None), np.random.RandomState | np.random.Generator):
        model.random_state = deepcopy(model.random_state)
    return model


def contains_user_code(value: Any) -> bool:
    """Return whether an estimator, a scorer or a parameter holds a user's callable, which may not be thread-safe."""
    if isinstance(value, str | int | float | np.ufunc | None):
        return False
    if isinstance(value, list | tuple):
        return any(map(contains_user_code, value))
    if isinstance(value, dict):
        return any(map(contains_user_code, value.values()))
    if isinstance(value, partial):
        return contains_user_code([value.func, value.args, value.keywords])
    if not (callable(value) or hasattr(value, "fit")):
        return False
    if str(getattr(value, "__module__", None)).partition(".")[0] not in _THREAD_SAFE_PACKAGES:
        return True
    return not isinstance(value, type | FunctionType) and contains_user_code(getattr(value, "__dict__", None))


def has_callbacks(estimator: Any) -> bool:
    """Return whether `set_callbacks` was called on `estimator` or one of its steps. A shared fit would skip them."""
    return any(hasattr(each, "_skl_callbacks") for _, each in [("", estimator), *_get_named_steps(estimator)])


def get_final_step(estimator: Any) -> tuple[str, Any]:
    """Return the prefix of the final model's parameter names, and that model."""
    name, model = _get_named_steps(estimator)[-1]
    return f"{name}__" if name else "", model


def _get_named_steps(estimator: Any) -> list[tuple[str, Any]]:
    return estimator.steps if type(estimator) is Pipeline else [("", estimator)]


def _is_active(step: Any) -> bool:
    return step is not None and not isinstance(step, str)


def _make_key(params: Iterable[tuple[str, Any]]) -> Hashable:
    return frozenset(
        (name, type(value), value if isinstance(value, str | int | float | None) else id(value))
        for name, value in params
    )
