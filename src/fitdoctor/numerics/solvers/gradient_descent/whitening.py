"""A change of coordinates that makes the Hessian of the objective approximately a multiple of the identity."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray
from scipy import sparse

from fitdoctor.errors import NotFiniteError
from fitdoctor.numerics.design_matrix import DenseDesignMatrix
from fitdoctor.numerics.design_matrix.centering import estimate_median
from fitdoctor.numerics.design_matrix.rows import DenseRows, prefetch_row
from fitdoctor.numerics.runtime.arrays import as_read_only, as_row_major
from fitdoctor.numerics.runtime.jit import jit
from fitdoctor.numerics.runtime.threads import parallel_map
from fitdoctor.numerics.solvers.gradient_descent.objective import Objective
from fitdoctor.numerics.solvers.gradient_descent.sgd import PREFETCH_DISTANCE

# With more dense columns than this, they are only standardized.
MAX_WHITENED_COLUMNS = 1000


class ColumnSplit:
    """X as a `dense_part`, which is centered and whitened, and a `sparse_part` or None, which is only scaled.

    By default, the dense columns of a sparse matrix are those in which over a quarter of the values are nonzero.
    """

    def __init__(self, X: Any, dense_mask: ndarray | None = None) -> None:
        self.dense_mask = mask = _find_dense_columns(X) if dense_mask is None else dense_mask
        dense_part = X if mask.all() else X[:, mask]
        self.dense_part = dense_part.toarray() if sparse.issparse(dense_part) else dense_part
        self.sparse_part = None if mask.all() else sparse.csr_array(X[:, ~mask] if mask.any() else X)


def _find_dense_columns(X: Any) -> ndarray:
    if not sparse.issparse(X):
        return np.ones(X.shape[1], bool)
    return np.bincount(X.indices, minlength=X.shape[1]) > X.shape[0] / 4


@dataclass(frozen=True)
class Moments:
    """Second moments of the columns, as sums over rows that are weighted by the curvature of their loss."""

    dense_mask: ndarray
    center: ndarray
    # The Gram matrix of [dense_part - center, 1]; above MAX_WHITENED_COLUMNS, only its diagonal and its last row.
    gram: Any = 0.0
    sparse_squared_sums: Any = 0.0
    row_count: int = 0
    penalty: float = 0.0

    @classmethod
    def make_empty(cls, objective: Objective, columns: ColumnSplit) -> "Moments":
        return cls(columns.dense_mask, objective.fit_intercept * estimate_median(columns.dense_part))

    def add_rows(self, objective: Objective, columns: ColumnSplit, curvatures: ndarray) -> "Moments":
        """Return these moments plus those of the rows of `objective`."""
        design = DenseDesignMatrix(columns.dense_part, self.center, fit_intercept=True)
        if design.column_count <= MAX_WHITENED_COLUMNS:
            gram = design.compute_gram(sqrt_weights=np.sqrt(curvatures)[None])
        else:
            gram = np.column_stack([design.compute_column_sums(curvatures)[::-1], [curvatures.sum()] * 2])
        squared_sums = np.empty(0)
        if not self.dense_mask.all():
            squared_sums = objective.design.compute_column_sums(curvatures)[1][~self.dense_mask]
        if not np.isfinite(gram.sum() + squared_sums.sum()):
            raise NotFiniteError
        return replace(
            self,
            gram=self.gram + gram,
            sparse_squared_sums=self.sparse_squared_sums + squared_sums,
            row_count=self.row_count + objective.row_count,
            penalty=self.penalty + float(objective.penalty),
        )


class Whitening:
    """The transform Z = [(dense_part - mean) @ matrix, sparse_part * sparse_scales].

    In Z, the Hessian that `moments` and the penalty imply is `curvature` times the identity, and the penalty remains
    diagonal.
    """

    def __init__(self, moments: Moments, fit_intercept: bool) -> None:
        gram, penalty = moments.gram, moments.penalty
        sums, total_weight = gram[-1, :-1], gram[-1, -1]
        offsets = fit_intercept * sums / total_weight
        self._dense_mask, self._mean = moments.dense_mask, moments.center + offsets
        # The intercept's column is all ones, so the other columns are scaled to match it.
        self.curvature = total_weight / moments.row_count
        self._sparse_scales = _compute_inverse_sqrt((moments.sparse_squared_sums + penalty) / total_weight)
        if len(sums) > MAX_WHITENED_COLUMNS:
            # A vector stands for a diagonal matrix.
            self._matrix = _compute_inverse_sqrt((gram[0, :-1] - sums * offsets + penalty) / total_weight)
            self._inverse, self._is_float32_safe = 1 / self._matrix, False
        else:
            covariance = (gram[:-1, :-1] - np.outer(sums, offsets) + penalty * np.eye(len(sums))) / total_weight
            self._matrix, self._inverse = _compute_whitening_matrix(covariance, bool(penalty))
            # The product must neither amplify the rounding of its input, nor leave the range of float32.
            deviations = 1 / _compute_inverse_sqrt(covariance.diagonal())
            is_well_conditioned = np.abs(deviations[:, None] * self._matrix).max(initial=0) < 100
            self._is_float32_safe = bool(is_well_conditioned and np.all((deviations > 1e-15) & (deviations < 1e15)))

    def transform_objective(
        self, objective: Objective, columns: ColumnSplit, dtype: Any = np.float64, row_order: ndarray | None = None
    ) -> Objective:
        """Return the equivalent objective on Z, which is stored in `dtype`. `row_order` permutes a dense X."""
        squared_norms = np.sum(np.atleast_2d(self._matrix) ** 2, axis=0)
        penalty = objective.penalty * np.concatenate([squared_norms, self._sparse_scales**2])
        loss = objective.loss if row_order is None else objective.loss.take(row_order)
        design = objective.design
        # A dense design has its rows in C order already, even if X is column-major.
        dense_part = design.row_major.values if design.is_dense else as_read_only(as_row_major(columns.dense_part))
        Z = self._transform_rows(dense_part, columns.sparse_part, dtype, row_order)
        return replace(objective, X=Z, loss=loss, penalty=penalty)

    def transform(self, coefficients: ndarray) -> ndarray:
        """Convert coefficients for X to coefficients for Z."""
        weights, intercepts = coefficients[:, :-1], coefficients[:, -1]
        dense_weights, sparse_weights = weights[:, self._dense_mask], weights[:, ~self._dense_mask]
        return np.column_stack(
            [
                _multiply(dense_weights, self._inverse.T),
                sparse_weights / self._sparse_scales,
                intercepts + dense_weights @ self._mean,
            ]
        )

    def inverse_transform(self, whitened: ndarray) -> ndarray:
        """Convert coefficients for Z to coefficients for X."""
        coefficients, dense_count = np.empty_like(whitened), len(self._mean)
        coefficients[:, :-1][:, self._dense_mask] = dense_weights = _multiply(whitened[:, :dense_count], self._matrix.T)
        coefficients[:, :-1][:, ~self._dense_mask] = whitened[:, dense_count:-1] * self._sparse_scales
        coefficients[:, -1] = whitened[:, -1] - dense_weights @ self._mean
        return coefficients

    def _transform_rows(self, dense_part: ndarray, sparse_part: Any, dtype: Any, row_order: ndarray | None) -> Any:
        row_count, dense_count = dense_part.shape
        whitened, block_size = np.empty(dense_part.shape, dtype), max(256, 100_000 // max(1, dense_count))
        row_indices = np.arange(row_count) if row_order is None else row_order
        matrix = self._matrix.astype(dtype if self._is_float32_safe else np.float64)

        def transform_block(start: int) -> None:
            block = slice(start, start + block_size)
            centered = np.empty(whitened[block].shape, matrix.dtype)
            _center_rows(dense_part, row_indices[block], self._mean, centered)
            _multiply(centered, matrix, whitened[block])

        parallel_map(transform_block, range(0, row_count, block_size))
        if sparse_part is None:
            return whitened
        scaled_values = sparse_part.data * self._sparse_scales.take(sparse_part.indices)
        scaled = sparse.csr_array((scaled_values, sparse_part.indices, sparse_part.indptr), sparse_part.shape)
        # Given an array, SciPy would scan it for zeros, which takes longer than an epoch.
        indices, indptr = np.tile(np.arange(dense_count), row_count), dense_count * np.arange(row_count + 1)
        whitened_csr = sparse.csr_array((whitened.ravel(), indices, indptr), whitened.shape)
        return sparse.hstack([whitened_csr, scaled], format="csr")


@jit
def _center_rows(values: ndarray, row_indices: ndarray, mean: ndarray, out: ndarray) -> None:
    rows, last_index = DenseRows(values, mean), len(row_indices) - 1
    for index, row in enumerate(row_indices):
        future_row = row_indices[min(index + PREFETCH_DISTANCE, last_index)]
        prefetch_row(rows, future_row, future_row)
        for column in range(len(mean)):
            out[index, column] = values[np.uint64(row), column] - mean[column]


def _multiply(left: ndarray, right: ndarray, out: ndarray | None = None) -> ndarray:
    return np.multiply(left, right, out=out) if right.ndim == 1 else np.matmul(left, right, out=out)


def _compute_inverse_sqrt(variances: ndarray) -> ndarray:
    return 1 / np.sqrt(np.where(variances > 0, variances, 1))


def _compute_whitening_matrix(covariance: ndarray, is_penalized: bool) -> tuple[ndarray, ndarray]:
    """Return M and its inverse, with M.T @ covariance @ M = I on its range. If penalized, M.T @ M is diagonal too."""
    scales = _compute_inverse_sqrt(covariance.diagonal())
    # With one scale for all columns, M.T @ M is diagonal without a second decomposition.
    use_common_scale = is_penalized and len(scales) and scales.max() < 1e3 * scales.min()
    scales = np.full_like(scales, scales.min()) if use_common_scale else scales
    eigenvalues, eigenvectors = np.linalg.eigh(covariance * np.outer(scales, scales))
    deviations = np.sqrt(np.where(eigenvalues > 1e-13 * len(eigenvalues), eigenvalues, 1))
    matrix, inverse = scales[:, None] * eigenvectors / deviations, (eigenvectors * deviations).T / scales
    if use_common_scale or not is_penalized or not len(eigenvalues):
        return matrix, inverse
    rotation = np.linalg.svd(matrix)[2]
    return matrix @ rotation.T, rotation @ inverse
