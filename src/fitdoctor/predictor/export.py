"""Export of a fitted scikit-learn pipeline to an `InferencePipeline`, with only the state that prediction needs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args

import msgspec
import numpy as np

from fitdoctor.predictor.calibration import get_output_kind
from fitdoctor.predictor.heads import Head
from fitdoctor.predictor.inference import InferencePipeline
from fitdoctor.predictor.model_file import SavedModel, deserialize_model, serialize_model
from fitdoctor.predictor.operators.arithmetic import Activation, Clip, Constant, Imputer, Linear, Monomials, Scaler
from fitdoctor.predictor.operators.base import Operator, is_sparse, to_dense
from fitdoctor.predictor.operators.composite import WeightedSum
from fitdoctor.predictor.operators.fusion import fuse_operators
from fitdoctor.predictor.operators.kernels import (
    KernelExpansion,
    KernelFeatures,
    KernelName,
    LearnedKernelSum,
    OneVsOneVotes,
)
from fitdoctor.predictor.operators.trees import CategoricalSplits, TreeEnsemble
from fitdoctor.preprocessing.categorical import CategoricalExtractor
from fitdoctor.preprocessing.encoding import Encoding
from fitdoctor.tables.schema import Schema

_MAX_CATEGORY_CODE = 255


class ExportError(Exception):
    """The estimator cannot be written to a model file. The message gives the reason."""


def export_model(estimator: Any, sample_rows: Any, schema: Schema | None, head: Head) -> SavedModel:
    """Return the model after a round trip through its file, or raise `ExportError` if it differs on `sample_rows`."""
    expected = head.compute_outputs(estimator, sample_rows)
    try:
        pipeline = _convert_pipeline(estimator)
        if schema and pipeline.encoding:
            schema = _prune_schema(schema, pipeline.encodings)
        model = deserialize_model(serialize_model(SavedModel(schema, pipeline, head)), "its file")
        actual = model.pipeline.predict(sample_rows).reshape(expected.shape)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        # A later scikit-learn may change its private attributes, which must not abort the diagnosis.
        raise ExportError(f"its fitted state could not be exported ({error})") from error
    # The tolerance allows for a pipeline that computes in float32.
    if not np.allclose(actual, expected, rtol=1e-6, atol=1e-3 * expected.std()):
        raise ExportError("the exported model would not give the same predictions")
    return model


def _prune_schema(schema: Schema, encodings: tuple[Encoding, ...]) -> Schema:
    """Drop unused columns, and categories that are encoded like unseen ones, since rare names may be private."""
    used_levels: dict[str, set[Any]] = {}
    for extractor in (extractor for encoding in encodings for extractor in encoding.layout.extractors):
        if isinstance(extractor, CategoricalExtractor):
            used_levels.setdefault(extractor.column, set()).update(extractor.levels)
    return schema.select(encodings[0].layout.columns).prune_levels(used_levels)


def _convert_pipeline(estimator: Any) -> InferencePipeline:
    first_step, *later_steps = iter_steps(estimator)
    if type(first_step).__name__ in ("EnsembleRegressor", "EnsembleClassifier"):
        return _merge_pipelines(list(map(_convert_pipeline, first_step.estimators_)), first_step.weights)
    if encoding := getattr(first_step, "encoding_", None):
        return InferencePipeline(encoding, encoding.feature_count, _convert_steps(later_steps))
    operators = _convert_steps([first_step, *later_steps])
    return InferencePipeline(None, int(first_step.n_features_in_), operators)


def _merge_pipelines(members: list[InferencePipeline], weights: Any) -> InferencePipeline:
    """Return the weighted mean of `members`. Equal encodings are computed once, and the "linear" form comes first."""
    keys = [msgspec.msgpack.encode(member.encoding, enc_hook=lambda array: array.tolist()) for member in members]
    distinct_members = dict(zip(keys, members, strict=True))
    ordered = sorted(distinct_members.items(), key=lambda item: [each.layout.form for each in item[1].encodings])
    feature_count, selections = 0, {}
    for key, member in ordered:
        columns = range(feature_count, feature_count := feature_count + member.feature_count)
        selections[key] = [Monomials.from_selection(columns)] if len(ordered) > 1 else []
    branches: Any = tuple((*selections[key], *member.operators) for key, member in zip(keys, members, strict=True))
    encodings = tuple(encoding for _, member in ordered for encoding in member.encodings)
    operators = (WeightedSum(branches, _to_floats(weights) / sum(weights)),)
    return InferencePipeline(encodings[0] if encodings else None, feature_count, operators, encodings[1:])


def iter_steps(estimator: Any) -> Iterator[Any]:
    """Flatten nested pipelines, and skip passthrough steps."""
    if hasattr(estimator, "steps"):
        for _, step in estimator.steps:
            yield from iter_steps(step)
    elif estimator is not None and not isinstance(estimator, str):
        yield estimator


def _convert_steps(steps: Iterable[Any]) -> tuple[Operator, ...]:
    """Return operators that compute a regressor's predictions, or a classifier's output of `get_output_kind`."""
    return tuple(fuse_operators(operator for step in steps for operator in _convert_step(step)))


def _convert_step(step: Any) -> list[Operator]:
    # Dispatch on the class name, so that exporting one model family imports no other.
    name, package = type(step).__name__, type(step).__module__.partition(".")[0]
    if package in ("sklearn", "fitdoctor"):
        if name in CONVERTERS:
            return CONVERTERS[name](step)
        if hasattr(step, "get_support"):
            return [Monomials.from_selection(step.get_support(indices=True))]
    raise _make_unsupported_error(name)


def _make_unsupported_error(description: str) -> ExportError:
    return ExportError(f"the model file does not support {description}")


def _to_floats(values: Any) -> np.ndarray:
    return np.array(values, dtype=np.float64, order="C", ndmin=1)


def _to_indices(values: Any) -> np.ndarray:
    return np.array(values, dtype=np.int64, order="C")


def _convert_standard_scaler(step: Any) -> list[Operator]:
    center = step.mean_ if step.with_mean else np.zeros(step.n_features_in_)
    return [Scaler(_to_floats(center), _to_floats(step.scale_ if step.with_std else np.ones_like(center)))]


def _convert_max_abs_scaler(step: Any) -> list[Operator]:
    return [Scaler(np.zeros(len(step.scale_)), _to_floats(step.scale_))]


def _convert_imputer(step: Any) -> list[Operator]:
    if step.add_indicator or step.missing_values is not np.nan:
        raise _make_unsupported_error("SimpleImputer with add_indicator or missing_values")
    fill_values = _to_floats(step.statistics_)
    is_dropped = np.isnan(fill_values)
    selection = [Monomials.from_selection(np.flatnonzero(~is_dropped))] if is_dropped.any() else []
    return [Imputer(np.nan_to_num(fill_values)), *selection]


def _convert_polynomial(step: Any) -> list[Operator]:
    count = step.n_features_in_
    linear_terms = np.pad(np.arange(1, count + 1)[:, None], [(0, 0), (0, step.degree - 1)])
    monomials = Monomials(_to_indices(np.vstack([linear_terms, step.factors_ + 1])))
    return [monomials, Scaler(np.r_[np.zeros(count), step.means_], np.r_[np.ones(count), step.scales_])]


def _convert_linear_model(model: Any) -> list[Operator]:
    coefficients = np.atleast_2d(model.coef_).T
    return [Linear(_to_floats(coefficients), _to_floats(np.broadcast_to(model.intercept_, coefficients.shape[1])))]


def _make_probability_activation(classifier: Any) -> Activation:
    return Activation("two_classes" if len(classifier.classes_) == 2 else "softmax")


def _get_kernel_fields(model: Any, vectors: Any) -> tuple[KernelName, float, int, float, Any]:
    if model.kernel not in get_args(KernelName) or not hasattr(model, "gamma_"):
        raise _make_unsupported_error(f"{type(model).__name__}(kernel={model.kernel!r})")
    vectors = vectors.tocsr().astype(np.float64) if is_sparse(vectors) else _to_floats(vectors)
    return model.kernel, float(model.gamma_), int(model.degree), float(model.coef0), vectors


def _convert_landmark_features(step: Any) -> list[Operator]:
    features = KernelFeatures(*_get_kernel_fields(step, step.landmarks_))
    if not step.whitening_.size:
        return [features]
    return [features, Linear(_to_floats(step.whitening_), np.zeros(step.whitening_.shape[1]))]


def _convert_learned_kernel(model: Any) -> list[Operator]:
    """Convert the regressor or the classifier, or the transformer whose whitening fuses with the next operator."""
    is_transformer = hasattr(model, "whitening_")
    coefficients = model.whitening_ if is_transformer else np.atleast_2d(model.coef_).T
    intercepts = np.broadcast_to(0 if is_transformer else model.intercept_, coefficients.shape[1])
    expansion = LearnedKernelSum(*map(_to_floats, (*model.kernel_, coefficients, intercepts)))
    return [expansion, _make_probability_activation(model)] if hasattr(model, "classes_") else [expansion]


def _convert_svc(model: Any) -> list[Operator]:
    fields, class_count = _get_kernel_fields(model, model.support_vectors_), len(model.classes_)
    votes = [OneVsOneVotes(class_count)] if class_count > 2 and get_output_kind(model) == "votes" else []
    if model.kernel == "linear":
        # The primal coefficients suffice, so no training row is stored.
        return [*_convert_linear_model(model), *votes]
    counts = model.n_support_ if class_count > 2 and model.multi_class == "ovo" else [model.n_support_.sum()]
    coefficients, intercepts = _to_floats(to_dense(model.dual_coef_)), _to_floats(model.intercept_)
    return [KernelExpansion(*fields, _to_indices(counts), coefficients, intercepts, float(model.tol)), *votes]


def _convert_neural_network(model: Any) -> list[Operator]:
    operators: list[Operator] = []
    for coefficients, intercepts in zip(model.coefs_, model.intercepts_, strict=True):
        operators += [Linear(_to_floats(coefficients), _to_floats(intercepts)), Activation(model.activation)]
    is_classifier = hasattr(model, "classes_")
    operators[-1] = _make_probability_activation(model) if is_classifier else Activation(model.out_activation_)
    return operators


def _convert_boosted_trees(model: Any) -> list[Operator]:
    fields = model.forest_._asdict()
    splits = fields.pop("categorical_splits")
    ensemble = TreeEnsemble(model.intercept_, **fields, categorical_splits=splits and CategoricalSplits(*splits))
    return _add_inverse_link(model, ensemble)


def _convert_scikit_learn_trees(model: Any) -> list[Operator]:
    """Read scikit-learn's private node arrays. `export_model` verifies that they were interpreted correctly."""
    # scikit-learn moves the categorical features to the front.
    has_categories = model.is_categorical_ is not None
    features = np.argsort(~model.is_categorical_, kind="stable") if has_categories else np.arange(model.n_features_in_)
    trees = [tree.nodes for iteration in model._predictors for tree in iteration]
    sizes = [len(tree) for tree in trees]
    nodes, roots = np.concatenate(trees), _to_indices(np.cumsum([0, *sizes[:-1]]))
    missing_children = np.where(nodes["missing_go_to_left"], nodes["left"], nodes["right"])
    children = np.column_stack([nodes["left"], nodes["right"], missing_children]) + np.repeat(roots, sizes)[:, None]
    is_leaf = nodes["is_leaf"] == 1
    children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    ensemble = TreeEnsemble(
        baseline=_to_floats(model._baseline_prediction).ravel(),
        roots=roots,
        features=_to_indices(features[np.where(is_leaf, 0, nodes["feature_idx"])]),
        thresholds=_to_floats(np.where(is_leaf | _is_categorical(nodes), 0, nodes["num_threshold"])),
        children=_to_indices(children),
        values=_to_floats(np.where(is_leaf, nodes["value"], 0)),
        categorical_splits=_convert_categorical_splits(model, nodes) if has_categories else None,
    )
    return _add_inverse_link(model, ensemble)


def _add_inverse_link(model: Any, ensemble: TreeEnsemble) -> list[Operator]:
    if hasattr(model, "classes_"):
        return [ensemble, _make_probability_activation(model)]
    return [ensemble, Activation("exp")] if model.loss in ("poisson", "gamma") else [ensemble]


def _convert_categorical_splits(model: Any, nodes: np.ndarray) -> CategoricalSplits:
    """Expand the bitsets, which index each feature's sorted categories, to a table that is indexed by their values."""
    categories = [values[~np.isnan(values)] for values in model._preprocessor["encoder"].categories_]
    if not np.isin(np.concatenate(categories), np.arange(_MAX_CATEGORY_CODE + 1)).all():
        raise _make_unsupported_error(f"categorical_features other than integers from 0 to {_MAX_CATEGORY_CODE}")
    trees = [tree for iteration in model._predictors for tree in iteration]
    bitsets = np.vstack(
        [tree.raw_left_cat_bitsets[tree.nodes["bitset_idx"][_is_categorical(tree.nodes)]] for tree in trees]
    )
    is_left = np.unpackbits(bitsets.astype("<u4").view(np.uint8), axis=1, bitorder="little")
    splits, code_count = nodes[_is_categorical(nodes)], int(np.concatenate(categories).max(initial=0)) + 2
    # An unknown category follows the missing values.
    goes_right = np.repeat(splits["missing_go_to_left"][:, None] == 0, code_count, axis=1)
    for feature, values in enumerate(categories):
        indices = np.flatnonzero(splits["feature_idx"] == feature)
        goes_right[np.ix_(indices, values.astype(int))] = is_left[indices, : len(values)] == 0
    set_indices = np.cumsum(_is_categorical(nodes)) * _is_categorical(nodes)
    return CategoricalSplits(_to_indices(set_indices), np.pad(goes_right, [(1, 0), (0, 0)]))


def _is_categorical(nodes: np.ndarray) -> np.ndarray:
    return (nodes["is_categorical"] == 1) & (nodes["is_leaf"] == 0)


def _convert_detrended_regressor(model: Any) -> list[Operator]:
    branches: Any = tuple(_convert_steps(iter_steps(part)) for part in (model.trend_, model.regressor_))
    return [WeightedSum(branches, np.ones(2))]


def _convert_corrected_regressor(model: Any) -> list[Operator]:
    is_log, max_output, scale, offset, bounds = model.correction_
    operators = list(_convert_steps(iter_steps(model.regressor_)))
    if is_log:
        operators += [Clip(_to_floats(-np.inf), _to_floats(max_output)), Activation("exp")]
    if (scale, offset) != (1, 0):
        operators.append(Linear(_to_floats([[scale]]), _to_floats(offset)))
    return operators if bounds is None else [*operators, Clip(*map(_to_floats, bounds))]


def _convert_transformed_target(model: Any) -> list[Operator]:
    match _convert_step(model.transformer_):
        case [Scaler(center, scale)]:
            return [*_convert_steps(iter_steps(model.regressor_)), Linear(np.diag(scale), center)]
    raise _make_unsupported_error(f"a target transformed by {type(model.transformer_).__name__}")


CONVERTERS: dict[str, Callable[[Any], list[Operator]]] = {
    "StandardScaler": _convert_standard_scaler,
    "MaxAbsScaler": _convert_max_abs_scaler,
    "SparseScaler": _convert_max_abs_scaler,
    "SimpleImputer": _convert_imputer,
    "Clipper": lambda step: [Clip(_to_floats(step.lower_), _to_floats(step.upper_))],
    "Powers": _convert_polynomial,
    "LinearRegression": _convert_linear_model,
    "Lasso": _convert_linear_model,
    "Ridge": _convert_linear_model,
    "AbsoluteErrorRidge": _convert_linear_model,
    "PoissonRegressor": lambda model: [*_convert_linear_model(model), Activation("exp")],
    "LinearSVC": _convert_linear_model,
    "LogisticRegression": lambda model: [*_convert_linear_model(model), _make_probability_activation(model)],
    "SVC": _convert_svc,
    "LandmarkFeatures": _convert_landmark_features,
    "LearnedKernelFeatures": _convert_learned_kernel,
    "LearnedKernelRegressor": _convert_learned_kernel,
    "LearnedKernelClassifier": _convert_learned_kernel,
    "MLPRegressor": _convert_neural_network,
    "MLPClassifier": _convert_neural_network,
    "BoostedTreesRegressor": _convert_boosted_trees,
    "BoostedTreesClassifier": _convert_boosted_trees,
    "HistGradientBoostingRegressor": _convert_scikit_learn_trees,
    "HistGradientBoostingClassifier": _convert_scikit_learn_trees,
    "CorrectedRegressor": _convert_corrected_regressor,
    "DetrendedRegressor": _convert_detrended_regressor,
    "DummyRegressor": lambda model: [Constant(_to_floats(model.constant_).ravel())],
    "DummyClassifier": lambda model: [Constant(_to_floats(model.class_prior_))],
    "TransformedTargetRegressor": _convert_transformed_target,
}
