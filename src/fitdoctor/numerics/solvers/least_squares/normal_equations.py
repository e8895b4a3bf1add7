"""Least squares by Cholesky factorization of the normal equations, with iterative refinement."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from fitdoctor.errors import NotFiniteError
from fitdoctor.numerics.design_matrix import DesignMatrix, InMemoryDesignMatrix
from fitdoctor.numerics.losses import Loss
from fitdoctor.numerics.solvers.cholesky import Cholesky
from fitdoctor.numerics.solvers.solution import Solution, make_penalty_diagonal

_RELATIVE_TOLERANCE = 3e-12


def solve_cholesky(
    design: DesignMatrix, loss: Any, penalties: Sequence[float], use_float32: bool = False
) -> list[Solution | None]:
    """Solve `(A' W A + penalty * I) w = A' W y` for each penalty, from a Gram matrix computed in one pass.

    The normal equations square the condition number, so the solution is improved by iterative refinement with
    float64 residuals from the rows (as in LAPACK's DSPOSV). Refinement stops when the estimated relative error is
    below 3e-12 or the corrections stop shrinking. The result is None where refinement would not converge.
    """
    gram = design.map_reduce(compute_augmented_gram, loss, use_float32)
    if use_float32 and not design.map_reduce(_is_within_float32_range, loss, gram.diagonal()):
        return [None] * len(penalties)
    if not np.isfinite(gram.diagonal()).all():
        raise NotFiniteError
    solutions = (_solve_with_refinement(design, loss, gram, penalty, use_float32) for penalty in penalties)
    compute_gram = partial(center_gram, gram, design.column_count)
    return [solution and replace(solution, compute_gram=compute_gram) for solution in solutions]


def center_gram(gram: ndarray, column_count: int) -> ndarray:
    """Return the Gram matrix of the columns about their means, from an augmented one. Without an intercept, about 0."""
    sums, total_weight = gram[column_count, :column_count], gram[column_count, column_count]
    return gram[:column_count, :column_count] - np.outer(sums, sums / (total_weight or 1))


def compute_augmented_gram(design: InMemoryDesignMatrix, loss: Loss, use_float32: bool = False) -> ndarray:
    """Return the weighted Gram matrix of [A, targets]."""
    sqrt_weights = None if (loss.weights == 1).all() else np.sqrt(loss.weights)[None]
    return design.compute_gram(None, sqrt_weights, loss.targets, use_float32)


def solve_normal_equations(gram: ndarray, penalty_diagonal: ndarray) -> tuple[ndarray, Cholesky, float]:
    """Return the coefficients, the factorization and a relative error bound, from an augmented Gram matrix."""
    order = len(penalty_diagonal)
    cholesky = Cholesky(gram[:order, :order], penalty_diagonal)
    error_bound = np.finfo(float).eps / max(cholesky.estimate_min_eigenvalue(), 1e-100)
    return cholesky.solve(gram[order:, :order]), cholesky, error_bound


def solve_from_gram(gram: ndarray, penalty: float) -> ndarray:
    """Return the coefficients for one target from an augmented Gram matrix alone, without refinement.

    An ill-conditioned system gets a relative penalty of 1e-10, whose effect on predictions is far below their noise.
    """
    order = len(gram) - 1
    diagonal = make_penalty_diagonal(order - 1, penalty)
    coefficients, _, error_bound = solve_normal_equations(gram, diagonal)
    if error_bound < 1e-5:
        return coefficients
    return solve_normal_equations(gram, diagonal + 1e-10 * gram.diagonal()[:order])[0]


def _is_within_float32_range(design: InMemoryDesignMatrix, loss: Loss, gram_diagonal: ndarray) -> bool:
    """Return whether no column overflowed, and every column that underflowed is constant."""
    has_underflow = gram_diagonal[: design.column_count] < 1e-20
    if has_underflow.any() and design.compute_column_sums(loss.weights)[1][has_underflow].any():
        return False
    return bool(np.all(gram_diagonal < 1e30))


def _solve_with_refinement(
    design: DesignMatrix, loss: Any, gram: ndarray, penalty: float, use_float32: bool
) -> Solution | None:
    diagonal = make_penalty_diagonal(design.column_count, penalty)
    coefficients, cholesky, error = solve_normal_equations(gram, diagonal)
    if use_float32:
        error *= np.finfo(np.float32).eps / np.finfo(float).eps
    # Without a penalty, rounding can make a singular matrix appear positive definite, so the bound is stricter.
    if error > (0.3 if use_float32 else 1e-3 if penalty else 1e-5):
        return None
    order = len(diagonal)
    objective = np.trace(gram[order:, order:]) - np.vdot(coefficients, gram[order:, :order])
    column_norms = np.sqrt(gram.diagonal()[:order] + diagonal)
    iteration_count, previous_change = 1, 1.0
    while error > _RELATIVE_TOLERANCE:
        correction = cholesky.solve(design.evaluate(loss, coefficients)[1] + diagonal * coefficients)
        coefficients -= correction
        iteration_count += 1
        magnitudes = np.abs(coefficients * column_norms).max(axis=1) + 1e-300
        change = float(np.max(np.abs(correction * column_norms).max(axis=1) / magnitudes))
        if change > previous_change / 4:
            # In float64 only rounding error remains. In float32 the factorization may be too inaccurate.
            return None if use_float32 else Solution(coefficients, objective, iteration_count)
        error, previous_change = 100 * change * change / previous_change, change
    return Solution(coefficients, objective, iteration_count)
