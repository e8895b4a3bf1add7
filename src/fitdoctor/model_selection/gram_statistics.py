"""Least-squares sweeps from Gram matrices, which read the rows once for all folds, sizes and penalties."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np
from numpy import ndarray

from fitdoctor.estimators.linear_model import LeastSquaresRegressor
from fitdoctor.estimators.validation import extract_numeric_matrix
from fitdoctor.model_selection.candidates import CandidateGroup
from fitdoctor.model_selection.fitted_candidate import FittedCandidate, SquaredErrors, cache_by_view
from fitdoctor.model_selection.partition_cells import find_partition_cells
from fitdoctor.model_selection.splits import Fold
from fitdoctor.model_selection.transformers import is_default_scaler, make_fitted_scaler
from fitdoctor.numerics.design_matrix.centering import estimate_median
from fitdoctor.numerics.design_matrix.dense import DenseDesignMatrix
from fitdoctor.numerics.runtime.threads import parallel_map, single_threaded_blas
from fitdoctor.numerics.solvers.l1.gram import solve_gram_path
from fitdoctor.numerics.solvers.least_squares.normal_equations import center_gram, solve_normal_equations
from fitdoctor.numerics.solvers.solution import Solution, make_penalty_diagonal

ALL_ROWS = -1
"""The split index under which `GramStatistics` holds the Gram matrix of all rows."""

_MAX_ENTRIES = 5e7
# Coefficients or squared errors with a larger relative rounding error are computed from the rows instead.
_MAX_RELATIVE_ERROR = 1e-9


def supports_gram_statistics(group: CandidateGroup) -> bool:
    """Return whether `group` is least squares with an intercept, after at most a default `StandardScaler`."""
    return (
        len(group.transformers) <= 1
        and all(map(is_default_scaler, group.transformers))
        and group.is_native
        and all(isinstance(model, LeastSquaresRegressor) and model.fit_intercept is True for model in group.models)
    )


@dataclass
class GramStatistics:
    """The Gram matrix of `[X - center, 1, y - target_offsets]` for the training and test rows of each split.

    Each is a sum over partition cells about one common center, so no cancellation comes from a subtraction.
    """

    design: DenseDesignMatrix
    feature_names: list[str] | None
    target_offsets: ndarray
    target_ndim: int
    train_grams: ndarray
    test_grams: ndarray

    @classmethod
    def from_data(cls, X: Any, y: Any, folds: Sequence[Fold]) -> "GramStatistics | None":
        """Return the statistics, or None unless X and y are dense and finite, with more rows than features."""
        (values, feature_names), y = extract_numeric_matrix(X), np.asarray(y)
        if not isinstance(values, ndarray) or y.dtype.kind not in "fiu" or y.ndim > 2:
            return None
        targets = np.array(y.reshape(len(y), -1).T, float, order="C")
        target_offsets = estimate_median(targets.T)
        targets -= target_offsets[:, None]
        design = DenseDesignMatrix(values, estimate_median(values), True)
        row_count, feature_count = values.shape
        order = feature_count + 1 + len(targets)
        split_count = sum(len(fold.train_sizes) for fold in folds)
        if feature_count >= row_count or 3 * split_count * order**2 > _MAX_ENTRIES:
            return None
        # A shuffled learning curve has too many cells to share between folds, so each fold shares among its sizes.
        shared = find_partition_cells(folds, row_count, 2 * split_count + 1)
        partitions = (
            [shared] if shared else [find_partition_cells([fold], row_count, split_count + 2) for fold in folds]
        )
        train_grams, test_grams = [], []
        for cells in partitions:
            if cells is None:
                return None
            grams = np.array(
                parallel_map(lambda indices: design.compute_gram(indices, None, targets).ravel(), cells.indices)
            )
            if not np.isfinite(grams).all():
                return None
            with single_threaded_blas():
                train_grams.append(cells.train_mask @ grams)
                test_grams.append(cells.test_mask @ grams)
        total = grams.sum(axis=0, keepdims=True)
        stacks = (np.vstack([*side, total]).reshape(-1, order, order) for side in (train_grams, test_grams))
        return cls(design, feature_names, target_offsets, y.ndim, *stacks)

    @single_threaded_blas()
    def fit_group(
        self, group: CandidateGroup, split_index: int, train: ndarray, test: ndarray
    ) -> dict[int, FittedCandidate] | None:
        """Fit the candidates of `group` to one split. Return None if that needs the rows, or would be inaccurate."""
        if not (supports_gram_statistics(group) and group.has_valid_parameters and len(train) and len(test)):
            return None
        start_time = perf_counter()
        gram, center = self.train_grams[split_index], self.design.center
        feature_count = len(center)
        mean_offsets = gram[feature_count, :feature_count] / len(train)
        second_moments = gram.diagonal()[:feature_count] / len(train)
        variances = second_moments - mean_offsets**2
        if np.any(variances < 1e-5 * second_moments):
            return None
        scalers = [
            make_fitted_scaler(template, len(train), center + mean_offsets, variances, self.feature_names)
            for template in group.transformers
        ]
        scales = scalers[0].scale_ if scalers else np.ones(feature_count)
        origin = center - (scalers[0].mean_ if scalers else 0)
        templates = {index: model for path in group.paths.values() for index, model in path.items()}
        if (solutions := _solve_candidates(list(templates.values()), gram, scales)) is None:
            return None
        coefficients = np.array([[solution.coefficients[0] for solution in by_target] for by_target in solutions])
        weights = coefficients[:, :, :-1].copy()
        coefficients[:, :, :-1] /= scales
        intercepts = coefficients[:, :, -1] + self.target_offsets - coefficients[:, :, :-1] @ origin
        fit_time = (perf_counter() - start_time) / len(templates)
        get_scores = cache_by_view(partial(self._compute_scores, coefficients))

        @cache_by_view
        def get_squared_errors(indices: ndarray) -> list[SquaredErrors | None]:
            if indices is not train and indices is not test:
                return [None] * len(coefficients)
            return _compute_squared_errors(coefficients, gram if indices is train else self.test_grams[split_index])

        def make_candidate(position: int, template: Any) -> FittedCandidate:
            model = copy(template)
            model._set_coefficients(weights[position], intercepts[position], self.target_ndim)
            model._set_solver_attributes(solutions[position], len(train))
            model.n_features_in_ = feature_count
            if self.feature_names is not None and not scalers:
                model.feature_names_in_ = np.array(self.feature_names, object)
            return FittedCandidate(
                model,
                train,
                test,
                fit_time,
                get_estimator=partial(group.assemble_estimator, scalers, model),
                get_scorer_input=lambda indices: get_scores(indices)[:, position],
                get_squared_errors=lambda indices: get_squared_errors(indices)[position],
            )

        return {index: make_candidate(position, templates[index]) for position, index in enumerate(templates)}

    def _compute_scores(self, coefficients: ndarray, indices: ndarray) -> ndarray:
        """Return predictions of shape (n_rows, n_candidates, n_targets)."""
        centered = self.design.values[indices] - self.design.center
        products = centered @ coefficients[:, :, :-1].reshape(-1, centered.shape[1]).T
        return products.reshape(len(indices), *coefficients.shape[:2]) + (coefficients[:, :, -1] + self.target_offsets)


def _solve_candidates(models: list[Any], gram: ndarray, scales: ndarray) -> list[list[Solution]] | None:
    """Return the solutions by model and target, or None if a model needs the ordinary fit.

    The solutions are for the features divided by `scales`.
    """
    order = len(scales) + 1
    penalties = []
    try:
        for model in models:
            [penalty] = set(model._get_target_penalties(len(gram) - order, gram[order - 1, order - 1]))
            penalties.append(penalty)
    except ValueError:  # A penalty for each target.
        return None
    factors = np.append(1 / scales, np.ones(len(gram) - len(scales)))
    gram, solutions = gram * np.outer(factors, factors), {}
    compute_gram = partial(center_gram, gram, order - 1)
    for penalty in {penalty for penalty in penalties if penalty.is_smooth}:
        coefficients, _, relative_error = solve_normal_equations(gram, make_penalty_diagonal(order - 1, penalty.l2))
        if not relative_error < _MAX_RELATIVE_ERROR:
            return None
        solutions[penalty] = [
            Solution(row[None], np.nan, 1, solver="cholesky", compute_gram=compute_gram) for row in coefficients
        ]
    if others := [penalty for penalty in penalties if not penalty.is_smooth]:
        max_iter = min(model._get_stopping_rule()[1] for model in models)
        solutions.update(zip(others, solve_gram_path(gram, order, others, max_iter), strict=True))
    if not all(solution.converged for solution in chain.from_iterable(solutions.values())):
        return None
    return [solutions[penalty] for penalty in penalties]


def _compute_squared_errors(coefficients: ndarray, gram: ndarray) -> list[SquaredErrors | None]:
    """Return each candidate's errors on the rows that `gram` sums, or None where cancellation spoils them."""
    size = coefficients.shape[2]
    row_count, target_squares = gram[size - 1, size - 1], gram.diagonal()[size:]
    products = coefficients @ gram[:size, :size] - 2 * gram[size:, :size]
    residual_squares = target_squares + np.sum(coefficients * products, axis=2)
    total_squares = target_squares - gram[size:, size - 1] ** 2 / row_count
    rounding_errors = np.finfo(float).eps * (target_squares + coefficients**2 @ gram.diagonal()[:size])
    accurate = np.all(np.minimum(residual_squares, total_squares) * _MAX_RELATIVE_ERROR > rounding_errors, axis=1)
    constant_errors = total_squares / row_count
    return [
        SquaredErrors(errors, constant_errors) if is_accurate else None
        for errors, is_accurate in zip(residual_squares / row_count, accurate.tolist(), strict=True)
    ]
