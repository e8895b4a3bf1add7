"""Least squares by QR factorization, for collinear or nearly collinear columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from scipy import linalg

from fitdoctor.numerics.design_matrix import DesignMatrix, InMemoryDesignMatrix
from fitdoctor.numerics.losses import Loss
from fitdoctor.numerics.runtime.threads import check_cancelled, parallel_map_ranges, run_interruptibly
from fitdoctor.numerics.solvers.solution import Solution

_EPSILON = np.finfo(float).eps


def solve_qr(design: DesignMatrix, loss: Any, penalties: Sequence[float]) -> list[Solution]:
    """Compute the R factor of [1, X, y] in one pass, and solve the triangular problem directly for each penalty.

    The factorization is TSQR (Demmel, Grigori, Hoemmen and Langou, "Communication-optimal parallel and sequential
    QR and LU factorizations", 2012). The intercept's column comes first, so R[0, 0] is the square root of the total
    weight, and R[1:, 1:] is the factor of the centered columns.
    """
    start = int(design.fit_intercept)
    stop = start + design.column_count
    r_factor = design.map_reduce(_compute_r_factor, loss, merge=_merge_r_factors)
    # The rounding error of a column is relative to its uncentered norm.
    column_norms = np.sqrt((design.center * r_factor[0, 0]) ** 2 + np.sum(r_factor[:, start:stop] ** 2, axis=0))
    matrix, rhs = r_factor[start:, start:stop], r_factor[start:, stop:]
    solutions = []
    for penalty in penalties:
        coefficients = _solve_minimum_norm(matrix, rhs, penalty, column_norms, design.row_count)
        objective = np.sum((matrix @ coefficients - rhs) ** 2) + penalty * np.sum(coefficients**2)
        intercepts = np.zeros(rhs.shape[1])
        if design.fit_intercept:
            intercepts = (r_factor[0, stop:] - r_factor[0, start:stop] @ coefficients) / r_factor[0, 0]
        coefficients = np.column_stack([coefficients.T, intercepts])
        solutions.append(Solution(coefficients, float(objective), 1, compute_gram=lambda: matrix.T @ matrix))
    return solutions


def _compute_r_factor(design: InMemoryDesignMatrix, loss: Loss) -> ndarray:
    order = design.fit_intercept + design.column_count + len(loss.targets)
    block_size = max(8 * order, 60_000 // order)
    block_count = -(-design.row_count // block_size)

    def factorize_blocks(start_block: int, stop_block: int) -> ndarray:
        r_factor = np.empty((0, order))
        for index in range(start_block, stop_block):
            check_cancelled()
            start, stop = index * block_size, min((index + 1) * block_size, design.row_count)
            ones = np.ones((stop - start, int(design.fit_intercept)))
            block = np.hstack([ones, design.get_dense_rows(start, stop), loss.targets[:, start:stop].T])
            r_factor = _merge_r_factors(r_factor, block * np.sqrt(loss.weights[start:stop, None]))
        return r_factor

    # Merging costs another factorization, which only several blocks amortize.
    if block_count <= 4:
        return factorize_blocks(0, block_count)
    return _merge_r_factors(*parallel_map_ranges(factorize_blocks, block_count, block_size * order**2 / 10))


def _merge_r_factors(*blocks: ndarray) -> ndarray:
    return _factorize_qr(np.vstack(blocks))


def _factorize_qr(matrix: ndarray) -> ndarray:
    """Return the R factor of `matrix`."""
    # SciPy's dgeqrt is faster, but holds the GIL and so delays KeyboardInterrupt.
    if (cost := len(matrix) * matrix.shape[1] ** 2 / 10) > 3e8:
        return run_interruptibly(lambda: np.asarray(np.linalg.qr(matrix, "r")), cost)
    packed_factors, _, _ = linalg.lapack.dgeqrt(min(32, *matrix.shape), matrix)
    return np.triu(packed_factors[: matrix.shape[1]])


def compute_svd(matrix: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Return the thin singular value decomposition of `matrix`."""
    return run_interruptibly(lambda: np.linalg.svd(matrix, full_matrices=False), matrix.size * min(matrix.shape))


def _solve_minimum_norm(
    matrix: ndarray, rhs: ndarray, penalty: float, column_norms: ndarray, row_count: int
) -> ndarray:
    """Return the least squares solution whose norm, in the original units, is minimal.

    The rank is determined on columns scaled to unit norm, so that it does not depend on their units.
    """
    column_count = matrix.shape[1]
    if penalty or len(matrix) < column_count:
        matrix = np.vstack([matrix, np.sqrt(penalty) * np.eye(column_count)])
        rhs = np.vstack([rhs, np.zeros((column_count, rhs.shape[1]))])
    scales = np.linalg.norm(matrix, axis=0)
    scales[scales == 0] = 1
    left_vectors, singular_values, right_vectors = compute_svd(matrix / scales)
    input_error = 4 * np.linalg.norm(right_vectors * (column_norms / scales), axis=1)
    is_nonzero = singular_values > _EPSILON * (input_error + singular_values[0] * np.sqrt(max(row_count, column_count)))
    if is_nonzero.all():
        # Back substitution is more accurate than multiplying by the singular vectors.
        r_factor = _factorize_qr(np.hstack([matrix, rhs]))[:column_count]
        return linalg.solve_triangular(r_factor[:, :column_count], r_factor[:, column_count:])
    projections = left_vectors[:, is_nonzero].T @ rhs
    coefficients = (right_vectors[is_nonzero].T / singular_values[is_nonzero]) @ projections / scales[:, None]
    null_space = right_vectors[~is_nonzero].T
    null_space = np.where(np.abs(null_space) > 1e-13, null_space, 0) / scales[:, None]
    null_space /= np.linalg.norm(null_space, axis=0)
    cost = null_space.size * column_count
    null_components = run_interruptibly(lambda: np.linalg.lstsq(null_space, coefficients, _EPSILON)[0], cost)
    return coefficients - null_space @ null_components
