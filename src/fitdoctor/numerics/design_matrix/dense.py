"""The design matrix of a dense array."""

from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy import ndarray
from scipy import linalg

from fitdoctor.numerics.design_matrix.base import ExpandCoefficients, InMemoryDesignMatrix, fill_upper_triangle
from fitdoctor.numerics.design_matrix.rows import DenseRows, ShortRows
from fitdoctor.numerics.losses import Loss
from fitdoctor.numerics.runtime.arrays import as_read_only, as_row_major
from fitdoctor.numerics.runtime.blas import allocate_aligned, compute_lower_gram, factorize_pivoted_cholesky
from fitdoctor.numerics.runtime.jit import jit
from fitdoctor.numerics.runtime.threads import parallel_map_ranges, parallel_sum, single_threaded_blas

# Empty arrays stand for None in compiled code, which avoids a specialization for each combination.
_ALL_ROWS, _UNIT_WEIGHTS, _NO_COLUMNS = np.empty(0, np.intp), np.empty((1, 0)), np.empty((0, 0))
# A loop over a shorter row is mostly overhead, so such rows are processed one column at a time.
_MIN_VECTORIZED_COLUMNS = 16
# `reduce_columns` factorizes a square matrix of this order at most.
_MAX_ROW_SPACE_ROWS = 1700
# If a column's sum of squares exceeds the median by this ratio, X @ X.T loses the other columns to rounding.
_MAX_COLUMN_SCALE_RATIO = 1e5


class DenseDesignMatrix(InMemoryDesignMatrix):
    """A float32 or float64 array, which each pass centers as it reads."""

    is_dense = True

    def __init__(self, values: ndarray, center: ndarray, fit_intercept: bool) -> None:
        self.values = values if values.flags.f_contiguous else np.ascontiguousarray(values)
        self.center, self.fit_intercept = center, bool(fit_intercept)
        self.row_count, self.column_count = values.shape
        self.pass_cost = self.row_count * (8 + 0.7 * self.column_count)
        self.gram_row_cost = _estimate_gram_row_cost(self.column_count)

    @cached_property
    def row_major(self) -> DenseRows:
        """The rows in C order. For column-major `values`, this is the only copy that is made."""
        return DenseRows(as_read_only(as_row_major(self.values)), self.center)

    def take(self, row_indices: ndarray) -> "DenseDesignMatrix":
        return DenseDesignMatrix(self.row_major.values.take(row_indices, axis=0), self.center, self.fit_intercept)

    def take_columns(self, column_indices: ndarray) -> "DenseDesignMatrix":
        values, out = self.row_major.values, np.empty((self.row_count, len(column_indices)), self.values.dtype)
        parallel_map_ranges(
            lambda start, stop: values[start:stop].take(column_indices, axis=1, out=out[start:stop], mode="clip"),
            self.row_count,
            2 * len(column_indices),
        )
        return DenseDesignMatrix(out, self.center[column_indices], self.fit_intercept)

    def get_columns(self, column_indices: ndarray) -> DenseRows:
        selected = self.take_columns(column_indices)
        return DenseRows(np.subtract(selected.values.T, selected.center[:, None], order="C"), np.empty(0))

    def get_dense_rows(self, start: int, stop: int) -> ndarray:
        return self.values[start:stop] - self.center

    def evaluate(self, loss: Loss, coefficients: ndarray, scores: ndarray | None = None) -> tuple[float, ndarray]:
        rows: DenseRows | ShortRows = self.row_major
        if self.column_count < _MIN_VECTORIZED_COLUMNS:
            rows, tile_size, scratch_shape = ShortRows(*rows), 128, (self.column_count, 136)
        elif len(coefficients) == 1:
            tile_size, scratch_shape = 4 * min(64, max(1, 800 // self.column_count)), (0, 0)
        else:
            tile_size = min(256, max(32, 32_000 // self.column_count))
            scratch_shape = (tile_size, self.column_count)
        return self._run_fused_pass(rows, loss, coefficients, scores, tile_size, scratch_shape)

    def compute_gram(
        self,
        row_indices: ndarray | None = None,
        sqrt_weights: ndarray | None = None,
        extra_columns: ndarray | None = None,
        use_float32: bool = False,
    ) -> ndarray:
        extra_columns = _NO_COLUMNS if extra_columns is None else extra_columns
        scales = _UNIT_WEIGHTS if sqrt_weights is None else np.ascontiguousarray(sqrt_weights)
        size = len(scales) * (self.column_count + 1 + len(extra_columns))
        indices, row_count = (_ALL_ROWS, self.row_count) if row_indices is None else (row_indices, len(row_indices))
        # A single pass does not justify a row-major copy.
        values = self.row_major.values if "row_major" in vars(self) else as_read_only(self.values)
        data = (values, self.center, float(self.fit_intercept), extra_columns)
        dtype = np.dtype(np.float32 if use_float32 else np.float64)
        tile_size = max(1, min(row_count, 2048 // dtype.itemsize if size < 270 else 1024))

        def sum_rows(start: int, stop: int) -> ndarray:
            scratch = allocate_aligned(tile_size + size + 3, size, dtype)
            return _sum_lower_gram(data, indices, scales, start, stop, scratch[:tile_size], scratch[tile_size:])

        row_cost = _estimate_gram_row_cost(size) / (1 + use_float32)
        with single_threaded_blas():
            return fill_upper_triangle(parallel_sum(sum_rows, row_count, row_cost, size * size))

    def compute_row_gram(self) -> ndarray:
        """Return (X - center) @ (X - center).T."""

        def sum_columns(start: int, stop: int) -> ndarray:
            total = np.zeros((self.row_count, self.row_count))
            for block_start in range(start, stop, 1024):
                columns = slice(block_start, min(block_start + 1024, stop))
                block = self.values[:, columns] - self.center[columns]
                total += block @ block.T
            return total

        column_cost = _estimate_gram_row_cost(self.row_count)
        return parallel_sum(sum_columns, self.column_count, column_cost, 20 * self.row_count**2)

    def compute_column_sums(self, weights: ndarray) -> tuple[ndarray, ndarray]:
        rows = self.row_major
        sums, squared_sums = parallel_sum(
            lambda start, stop: _sum_columns(rows, weights, start, stop),
            self.row_count,
            self.column_count,
            2 * self.column_count,
        )
        return sums, squared_sums

    def compute_squared_norms(self) -> ndarray:
        return self._sum_scaled_squares(np.zeros(self.column_count), np.ones(self.column_count))

    def _sum_scaled_squares(self, center: ndarray, scales: ndarray) -> ndarray:
        """Return `(values - center) ** 2 @ scales`."""
        out = np.empty(self.row_count)
        fill = partial(_fill_scaled_squares, self.row_major.values, center, scales, out)
        parallel_map_ranges(fill, self.row_count, self.column_count)
        return out

    def estimate_leverages(self) -> ndarray:
        squares = np.square(self.values[:: self.row_count // 128 | 1] - self.center)
        # The median of a squared normal variable is about half of its mean.
        variances = 2 * np.median(squares, axis=0)
        variances = np.where(variances > 0, variances, squares.mean(axis=0))
        scales = 1 / np.maximum(variances, 1e-100)
        scales /= max(1.0, float(np.median(squares @ scales)))
        return self._sum_scaled_squares(self.center, scales).clip(1, 1e12)

    def reduce_columns(self) -> tuple[Self, ExpandCoefficients]:
        """Replace a wide X by a Cholesky factor of X @ X.T, whose rows have the same inner products."""
        if self.column_count < 2 * self.row_count or self.row_count > _MAX_ROW_SPACE_ROWS:
            return super().reduce_columns()
        squared_sums = self.compute_column_sums(np.ones(self.row_count))[1]
        if not 0 < squared_sums.max() < _MAX_COLUMN_SCALE_RATIO * np.median(squared_sums):
            return super().reduce_columns()
        row_gram = self.compute_row_gram()
        with single_threaded_blas():
            pivots, factor = factorize_pivoted_cholesky(row_gram, 1e-12 * row_gram.diagonal().max())
        rank = len(factor)

        @single_threaded_blas()
        def expand_coefficients(reduced: ndarray) -> ndarray:
            dual = np.zeros((len(reduced), self.row_count))
            dual[:, pivots[:rank]] = linalg.solve_triangular(factor[:, :rank], reduced[:, :-1].T).T
            coefficients = self.multiply_transposed(dual)
            coefficients[:, -1] = reduced[:, -1]
            return coefficients

        return type(self)(factor.T[np.argsort(pivots)], np.zeros(rank), self.fit_intercept), expand_coefficients


def _estimate_gram_row_cost(size: int) -> float:
    return 10 + 0.8 * size + size**2 / 45


@jit
def _sum_lower_gram(
    data: tuple, row_indices: ndarray, scales: ndarray, start: int, stop: int, tile: ndarray, tile_gram: ndarray
) -> ndarray:
    """Pack the centered and scaled rows into `tile`, and sum the tiles' Gram matrices in float64."""
    values, center, intercept_value, extra_columns = data
    column_count = len(center)
    copy_size = column_count + 1 + len(extra_columns)
    size = len(scales) * copy_size
    total, rows, factors = np.zeros((size, size)), np.empty(len(tile), np.uint64), np.empty(len(tile))
    vector_count = column_count if column_count >= _MIN_VECTORIZED_COLUMNS else 0
    for tile_start in range(start, stop, len(tile)):
        count = min(len(tile), stop - tile_start)
        for index in range(count):
            rows[index] = row_indices[tile_start + index] if len(row_indices) else tile_start + index
        for copy in range(len(scales)):
            for index in range(count):
                factors[index] = scales[copy, tile_start + index] if scales.size else 1.0
            offset = np.uint64(copy * copy_size)
            for index in range(count if vector_count else 0):
                row, factor = rows[index], factors[index]
                for column in range(vector_count):
                    tile[index, offset + np.uint64(column)] = (values[row, column] - center[column]) * factor
            for column in range(vector_count, column_count):
                source, shift, destination = np.uint64(column), center[column], offset + np.uint64(column)
                for index in range(count):
                    tile[index, destination] = (values[rows[index], source] - shift) * factors[index]
            destination = offset + np.uint64(column_count)
            for index in range(count):
                tile[index, destination] = intercept_value * factors[index]
            for column in range(len(extra_columns)):
                destination = offset + np.uint64(column_count + 1 + column)
                for index in range(count):
                    tile[index, destination] = extra_columns[column, rows[index]] * factors[index]
        compute_lower_gram(tile[:count], size, tile_gram)
        for left in range(size):
            for right in range(left + 1):
                total[left, right] += tile_gram[left, right]
    return total


@jit
def _fill_scaled_squares(
    values: ndarray, center: ndarray, scales: ndarray, out: ndarray, start: int, stop: int
) -> None:
    for row in range(start, stop):
        row_values, total = values[row], 0.0
        for column in range(len(scales)):
            total += scales[column] * (row_values[column] - center[column]) ** 2
        out[row] = total


@jit
def _sum_columns(rows: DenseRows, weights: ndarray, start: int, stop: int) -> ndarray:
    out = np.zeros((2, len(rows.center)))
    for row in range(start, stop):
        values, weight = rows.values[row], weights[row]
        for column in range(len(rows.center)):
            value = values[column] - rows.center[column]
            out[0, column] += weight * value
            out[1, column] += weight * value * value
    return out
