"""The `ModelFamily` interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from math import comb, sqrt
from typing import Any, ClassVar, NamedTuple

lazy from sklearn.feature_selection import SelectKBest, f_classif, f_regression
lazy from sklearn.pipeline import Pipeline

from fitdoctor.diagnosis.families.search_space import HyperparameterRange, Settings
from fitdoctor.diagnosis.results import RemedyName, Task
from fitdoctor.errors import InputError
lazy from fitdoctor.diagnosis.plan import ComputePlan
lazy from fitdoctor.model_selection.streamed import supports_streaming
lazy from fitdoctor.predictor.clipping import Clipper
lazy from fitdoctor.predictor.powers import Powers

type Variation = tuple[RemedyName, Settings]

# Settings that every family accepts. They add feature selection and polynomial expansion before the model.
TRANSFORM_SETTINGS = ("features", "degree")
MANY_CLASSES = 30  # an SVM fits every pair of classes, and boosting fits one tree per class in each iteration
_MAX_NONLINEAR_FEATURES = 2000
# A linear trend continues for this many widths of a feature's training range. Any other model stops at its edge.
LINEAR_CLIP_MARGIN = 1.0

# A name that `set` accepts -> the equivalent hyperparameter, and the conversion of the value.
_SETTING_ALIASES: dict[str, tuple[str, Callable[[float], float]]] = {
    "alpha": ("lambda", float),
    "C": ("lambda", lambda C: 1 / C),
    "lambda": ("C", lambda penalty: 1 / penalty),
    "gamma": ("sigma", lambda gamma: sqrt(0.5 / gamma)),
}


@dataclass(frozen=True)
class FamilyContext:
    """The properties of a dataset that decide which families apply, and their search spaces."""

    plan: ComputePlan
    class_count: int  # 0 for regression
    feature_count: int  # after encoding
    column_count: int  # before encoding; 0 for a matrix without a schema
    is_sparse: bool
    rms_radius: float  # root mean square distance of an encoded row from the mean
    training_loss: str = "squared_error"  # the loss that suits the metric, by scikit-learn's name
    is_chronological: bool = False  # validation rows are later than training rows
    target_scale: float = 1.0  # standard deviation of a numeric target
    forecast_feature: int | None = None  # with a horizon, the index of the feature that is a simple forecast

    @property
    def is_wide(self) -> bool:
        """Whether there are so many features that kernels, polynomials and networks are skipped."""
        return self.feature_count > _MAX_NONLINEAR_FEATURES

    @property
    def max_polynomial_terms(self) -> int:
        max_entries = (2e7 / self.class_count if self.class_count else 3e7) * self.plan.effort_scale
        max_terms = 200 if self.class_count or self.feature_count > 60 else 500
        return int(min(max(max_entries // self.plan.row_count, 50), max_terms))


class Member(NamedTuple):
    """A tuned model that can be part of an ensemble. `refit_settings` adds what early stopping found."""

    family: ModelFamily
    settings: Settings
    refit_settings: Settings


class ModelFamily(ABC):
    """A kind of model with its search space, sized for one dataset.

    A subclass sets `name`, `complexity_rank`, `label` and `search_space`, and implements `build_pipeline`. Its
    constructor raises `InputError` for a dataset that it cannot fit.

    Attributes
    ----------
    name : str
        The value of `--model` and of `family` in diagnosis.json.
    complexity_rank : int
        Among families with statistically tied errors, the lowest rank is selected.
    label : str
        The display name, in lower case.
    search_space : tuple of HyperparameterRange
        The main regularization hyperparameter comes first.
    task : str or None
        The task that naming the family with `--model` implies, if any.
    encoding : {"linear", "trees", "raw"}
        The features that it takes: scaled and imputed, unscaled with missing values, or the caller's own rows.
    raw_columns : tuple or None
        With the "raw" encoding, the labels or indices of the columns that it takes, or None for all.
    path_parameters : mapping of str to str
        Settings along which fits share their work, each mapped to the final estimator's parameter.
    max_train_rows : int or None
        On more rows than this, it is fitted to a sample.
    training_losses : tuple of str
        The losses other than squared error that its setting "loss" can name, for regression.
    portfolio_size : int
        The number of its best trials that an ensemble can draw on.
    stores_rows : bool
        A fitted model holds training rows, so it is selected only if the user names it.
    limits_iterations : bool
        Its iteration limit regularizes it, so reaching that limit is no failure to converge.
    is_linear : bool
        Its score is linear in the encoded features.
    is_opaque : bool
        It has no formula that a person can read, so an ensemble replaces it for a small gain.
    is_baseline : bool
        It always competes, and is never pruned.
    is_simple_forecast : bool
        It is never pruned, and is selected unless another model is better at the level of whole periods.
    clip_margin : float or None
        The `margin` of the `Clipper` before a linear model. None omits that step.
    baseline_remedy : str or None
        The remedy that turns the baseline into this family, such as "polynomial_features".
    is_user_supplied : bool
        It wraps the caller's estimator, which may fail in any way and is fitted only in this process.
    gains_from_rows : bool
        It overtakes other families as rows are added, so successive halving prunes it more leniently.
    relaxes_on_promotion : bool
        On a larger rung, one step less regularization is worth the extra fit.
    """

    name: ClassVar[str]
    complexity_rank: ClassVar[int]
    label: str
    search_space: tuple[HyperparameterRange, ...] = ()
    task: ClassVar[Task | None] = None
    encoding = "linear"
    raw_columns: tuple[Any, ...] | None = None
    path_parameters: Mapping[str, str] = frozendict()
    max_train_rows: int | None = None
    training_losses: tuple[str, ...] = ()
    portfolio_size = 1
    stores_rows = False
    limits_iterations = False
    is_linear = False
    is_opaque = False
    is_baseline = False
    is_simple_forecast = False
    clip_margin: float | None = LINEAR_CLIP_MARGIN
    baseline_remedy: RemedyName | None = None
    is_user_supplied = False
    gains_from_rows = False
    relaxes_on_promotion = True
    # Prepended to TRANSFORM_SETTINGS where those names could collide with the estimator's parameters.
    _transform_prefix = ""

    def __init__(self, context: FamilyContext) -> None:
        self.context = context

    @classmethod
    def is_applicable(cls, context: FamilyContext) -> bool:
        """Return whether the family competes by default. `--model` can name it either way."""
        return True

    @abstractmethod
    def build_pipeline(self, settings: Settings, row_count: int) -> Pipeline:
        """Return an unfitted pipeline for `row_count` encoded training rows. Its last step is named "model"."""

    @property
    def is_slow(self) -> bool:
        """Whether every setting costs a separate fit, so that the search must be sparing."""
        return not self.path_parameters

    def supports_streaming(self, settings: Settings, row_count: int) -> bool:
        """Return whether the model can be fitted in passes over a table that does not fit in memory."""
        return not self.is_user_supplied and supports_streaming(self.build_pipeline(settings, row_count)[-1])

    def resolve_family(self, overrides: Mapping[str, Any]) -> ModelFamily:
        """Return the family that the user means by naming this one together with the `set` of `overrides`."""
        return self

    def list_variants(self) -> list[Settings]:
        """Return the changes outside `search_space` to try on the best settings of the grid, one after another."""
        loss = self.context.training_loss
        return [{"loss": loss}] if loss in self.training_losses else []

    def get_early_stopping_settings(self, settings: Settings) -> Settings:
        """Return the further settings with which a fold's fit stops on its `X_val`, or none for an ordinary fit."""
        return {}

    def declare_categories(self, pipeline: Pipeline, code_counts: Sequence[int]) -> None:  # noqa: B027
        """Tell `pipeline` that the "trees" encoding starts with ordinal features of at most `code_counts` codes."""

    def is_held_at_edge(self, settings: Settings) -> bool:
        """Return whether the model is smooth and nonlinear, so that it would run away outside its training range."""
        is_linear = self.is_linear and settings.get("degree", 1) == 1 and settings.get("loss") != "poisson"
        return self.encoding == "linear" and not self.is_user_supplied and not is_linear

    def list_members(self, settings: Settings) -> list[tuple[Member, float]]:
        """Return an ensemble's members with their weights. Any other model has none."""
        return []

    def drop_path_settings(self, settings: Settings) -> Settings:
        return {name: value for name, value in settings.items() if name not in self.path_parameters}

    def export_settings(self, settings: Settings) -> Settings:
        """Return `settings` under the names that users see."""
        return {name.removeprefix(self._transform_prefix): value for name, value in settings.items()}

    def resolve_overrides(self, overrides: Mapping[str, Any]) -> Settings:
        """Validate the user's `set`, and convert aliases such as `alpha` to the names in `search_space`."""
        tuned_names = {hyperparameter.name for hyperparameter in self.search_space}
        settings = {}
        for name, value in overrides.items():
            is_alias = name not in tuned_names and name in _SETTING_ALIASES and _SETTING_ALIASES[name][0] in tuned_names
            resolved_name, convert = _SETTING_ALIASES[name] if is_alias else (name, None)
            if resolved_name in tuned_names or resolved_name in TRANSFORM_SETTINGS:
                _check_setting(name, value, allow_zero=resolved_name == "lambda" and name != "C")
            settings[resolved_name] = convert(value) if convert else value
        return settings

    def get_surface_point(self, settings: Settings) -> tuple[float, float] | None:
        """Return the (C, sigma) of `settings` if they belong on the report's validation surface."""
        return None

    def make_transform_variations(
        self, settings: Settings, tuned_settings: Mapping[RemedyName, Settings], tried_remedies: Collection[RemedyName]
    ) -> list[Variation]:
        """Return the remedies that put feature selection or polynomial expansion before the model.

        `tuned_settings` holds the best settings of each competing family that has a `baseline_remedy`.
        `tried_remedies` are those that varying `search_space` already covers.
        """
        feature_count, plan = self.context.feature_count, self.context.plan

        def add_transform(name: str, value: int, new_feature_count: int) -> Settings:
            new_settings = settings | {self._transform_prefix + name: value}
            if "sigma" in settings:  # distances grow with the square root of the feature count
                new_settings["sigma"] *= (new_feature_count / feature_count) ** 0.5
            return new_settings

        counts, degrees = set[int](), set[int]()
        if "features" not in settings and feature_count > 1:
            if "fewer_features" in tuned_settings:
                counts.add(tuned_settings["fewer_features"]["features"])
            if plan.is_small or not counts:
                counts.add(feature_count // 2)
        can_expand = "degree" not in settings and "polynomial_features" not in tried_remedies
        if can_expand and "polynomial_features" in tuned_settings:
            if self.is_linear:
                degrees = {2, tuned_settings["polynomial_features"]["degree"]}
            elif feature_count <= 15 and not plan.is_huge:
                degrees = {2}
        variations: list[Variation] = []
        for count in sorted(counts):
            variations.append(("fewer_features", add_transform("features", count, count)))
        for degree in sorted(degrees):
            term_count = comb(feature_count + degree, degree) - 1
            variations.append(("polynomial_features", add_transform("degree", degree, term_count)))
        return variations

    def assemble_pipeline(
        self, model: Any, settings: Settings, consumed: Sequence[str] = (), steps: Sequence[tuple[str, Any]] = ()
    ) -> Pipeline:
        """Chain the transforms that `settings` request, `steps` and `model`. Scaled features are clipped.

        Every other setting that is not in `consumed` is set as a parameter of `model`.
        """
        excluded = (*consumed, *TRANSFORM_SETTINGS)
        model.set_params(**{name: value for name, value in settings.items() if name not in excluded})
        transforms = self._build_transform_steps(settings)
        if self.encoding == "linear" and self.clip_margin is not None:
            clipper = Clipper(0.0 if self.is_held_at_edge(settings) else self.clip_margin)
            transforms.insert(len(transforms) - ("powers" in dict(transforms)), ("clip", clipper))
        return Pipeline([*transforms, *steps, ("model", model)])

    def _build_transform_steps(self, settings: Settings) -> list[tuple[str, Any]]:
        steps: list[tuple[str, Any]] = []
        if count := settings.get(self._transform_prefix + "features"):
            steps.append(("select", SelectKBest(f_classif if self.context.class_count else f_regression, k=count)))
        if (degree := settings.get(self._transform_prefix + "degree", 1)) > 1:
            steps.append(("powers", Powers(degree, self.context.max_polynomial_terms)))
        return steps


def _check_setting(name: str, value: Any, allow_zero: bool) -> None:
    is_integer = name in TRANSFORM_SETTINGS
    if not isinstance(value, int if is_integer else int | float) or not (value > 0 or (allow_zero and value == 0)):
        expected = f"a positive {'integer' if is_integer else 'number'}{' or 0' if allow_zero else ''}"
        raise InputError(f"The setting {name} must be {expected}, not {value!r}.")
