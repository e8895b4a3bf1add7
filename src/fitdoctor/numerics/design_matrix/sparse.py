"""The design matrix of a CSR matrix, which is never densified."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy import ndarray
from scipy import sparse

from fitdoctor.numerics.design_matrix.base import ExpandCoefficients, InMemoryDesignMatrix, fill_upper_triangle
from fitdoctor.numerics.design_matrix.rows import SparseRows
from fitdoctor.numerics.losses import Loss
from fitdoctor.numerics.runtime.jit import jit
from fitdoctor.numerics.runtime.threads import parallel_sum


class SparseDesignMatrix(InMemoryDesignMatrix):
    """A CSR matrix `centered`, from which `center` has already been subtracted."""

    is_dense = False

    def __init__(self, centered: Any, center: ndarray, fit_intercept: bool) -> None:
        # Summing only the lower triangle of the Gram matrix requires sorted column indices.
        centered.sort_indices()
        self.centered, self.center, self.fit_intercept = centered, center, bool(fit_intercept)
        self.row_count, self.column_count = centered.shape
        self.row_major = SparseRows.from_csr(centered)
        self.pass_cost = 15 * self.row_count + 2 * centered.nnz
        self.gram_row_cost = 20 + 0.6 * float(np.mean((np.diff(centered.indptr) + 1.0) ** 2))

    def take(self, row_indices: ndarray) -> "SparseDesignMatrix":
        return SparseDesignMatrix(self.centered[row_indices], self.center, self.fit_intercept)

    def take_columns(self, column_indices: ndarray) -> "SparseDesignMatrix":
        return SparseDesignMatrix(self.centered[:, column_indices], self.center[column_indices], self.fit_intercept)

    def get_columns(self, column_indices: ndarray) -> SparseRows:
        return SparseRows.from_csr(self._transposed[column_indices])

    @cached_property
    def _transposed(self) -> Any:
        return self.centered.T.tocsr()

    def get_dense_rows(self, start: int, stop: int) -> ndarray:
        return self.centered[start:stop].toarray().astype(np.float64, copy=False)

    def evaluate(self, loss: Loss, coefficients: ndarray, scores: ndarray | None = None) -> tuple[float, ndarray]:
        return self._run_fused_pass(self.row_major, loss, coefficients, scores, 64, (1, len(coefficients)))

    def compute_gram(
        self,
        row_indices: ndarray | None = None,
        sqrt_weights: ndarray | None = None,
        extra_columns: ndarray | None = None,
        use_float32: bool = False,
    ) -> ndarray:
        extra = np.empty((0, 0)) if extra_columns is None else extra_columns
        indices = np.arange(self.row_count) if row_indices is None else row_indices
        intercept_value, size = float(self.fit_intercept), self.column_count + 1 + len(extra)
        if sqrt_weights is not None and len(sqrt_weights) > 1:
            dense_columns = np.vstack([np.full(len(indices), intercept_value), *(column[indices] for column in extra)])
            augmented = sparse.hstack([self.centered[indices], dense_columns.T], format="csr")
            copies = sparse.hstack([sparse.diags_array(scales) @ augmented for scales in sqrt_weights], format="csr")
            return SparseDesignMatrix(copies, np.zeros(copies.shape[1]), False).compute_gram()[:-1, :-1]
        weights = np.ones(len(indices)) if sqrt_weights is None else sqrt_weights[0] ** 2

        def sum_rows(start: int, stop: int) -> ndarray:
            rows = slice(start, stop)
            return _sum_lower_gram(self.row_major, intercept_value, extra, indices[rows], weights[rows], size)

        return fill_upper_triangle(parallel_sum(sum_rows, len(indices), self.gram_row_cost, size * size))

    def compute_column_sums(self, weights: ndarray) -> tuple[ndarray, ndarray]:
        sums, squared_sums = parallel_sum(
            lambda start, stop: _sum_columns(self.row_major, weights, start, stop, self.column_count),
            self.row_count,
            self.pass_cost / self.row_count,
            2 * self.column_count,
        ).T
        return sums, squared_sums

    def compute_squared_norms(self) -> ndarray:
        return _compute_squared_norms(self.row_major)

    def reduce_columns(self) -> tuple[Self, ExpandCoefficients]:
        """Drop the empty columns, whose coefficients are 0, if they are the majority, as with hashed features."""
        matrix = self.centered
        if self.column_count <= 2 * matrix.nnz:
            return super().reduce_columns()
        # Column 0 is always retained, so that the result has at least one column.
        columns, indices = np.unique(np.append(matrix.indices, matrix.indices.dtype.type(0)), return_inverse=True)
        shape = (self.row_count, len(columns))
        reduced_matrix = type(matrix)((matrix.data, indices[:-1].astype(columns.dtype), matrix.indptr), shape)

        def expand_coefficients(reduced: ndarray) -> ndarray:
            coefficients = np.zeros((len(reduced), self.column_count + 1))
            coefficients[:, np.append(columns, -1)] = reduced
            return coefficients

        return type(self)(reduced_matrix, self.center[columns], self.fit_intercept), expand_coefficients


@jit
def _sum_lower_gram(
    rows: SparseRows, intercept_value: float, extra_columns: ndarray, row_indices: ndarray, weights: ndarray, size: int
) -> ndarray:
    total = np.zeros((size, size))
    dense_offset = size - 1 - len(extra_columns)
    dense_values = np.full(1 + len(extra_columns), intercept_value)
    for index in range(len(row_indices)):
        row, weight = row_indices[index], weights[index]
        start, stop = rows.indptr[row], rows.indptr[row + 1]
        for left in range(start, stop):
            gram_row, scaled = total[rows.indices[left]], weight * rows.values[left]
            for right in range(start, left + np.uint64(1)):
                gram_row[rows.indices[right]] += scaled * rows.values[right]
        for left in range(len(dense_values)):
            if left:
                dense_values[left] = extra_columns[left - 1, row]
            gram_row, scaled = total[dense_offset + left], weight * dense_values[left]
            for right in range(start, stop):
                gram_row[rows.indices[right]] += scaled * rows.values[right]
            for right in range(left + 1):
                gram_row[dense_offset + right] += scaled * dense_values[right]
    return total


@jit
def _sum_columns(rows: SparseRows, weights: ndarray, start: int, stop: int, column_count: int) -> ndarray:
    out = np.zeros((column_count, 2))
    for row in range(start, stop):
        for entry in range(rows.indptr[row], rows.indptr[row + 1]):
            scaled = weights[row] * rows.values[entry]
            out[rows.indices[entry], 0] += scaled
            out[rows.indices[entry], 1] += scaled * rows.values[entry]
    return out


@jit
def _compute_squared_norms(rows: SparseRows) -> ndarray:
    squared_norms = np.zeros(len(rows.indptr) - 1)
    for row in range(len(squared_norms)):
        for entry in range(rows.indptr[row], rows.indptr[row + 1]):
            squared_norms[row] += rows.values[entry] ** 2
    return squared_norms
