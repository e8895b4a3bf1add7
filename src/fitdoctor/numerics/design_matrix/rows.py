"""Compiled products with a tile of rows or with one row. Only these differ between dense and sparse passes.

`scores` and `derivatives` have shape (output_count, tile_size); with one output, tile_size is a multiple of 4.
In the tile functions, `weights` and `gradient` are vectors for one output. For several outputs, their shape is
(output_count, column_count) with dense rows and the transpose with sparse rows, so the inner loop is contiguous.
Short rows take the former shape for any number of outputs.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.runtime.blas import add_product, multiply_transposed
from fitdoctor.numerics.runtime.intrinsics import prefetch
from fitdoctor.numerics.runtime.jit import jit_inline_ordered, overload_by_type


class DenseRows(NamedTuple):
    """A C-contiguous array. The tile functions subtract `center`, and the single-row functions do not."""

    values: ndarray
    center: ndarray


class ShortRows(NamedTuple):
    """Dense rows that are too short to fill the vector registers. The tile functions vectorize across rows instead."""

    values: ndarray
    center: ndarray


class SparseRows(NamedTuple):
    """CSR arrays. The indices are unsigned, so Numba emits no wraparound check for negative indices."""

    indptr: ndarray
    indices: ndarray
    values: ndarray

    @classmethod
    def from_csr(cls, matrix: Any, dtype: Any = np.float64) -> "SparseRows":
        indices = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
        return cls(matrix.indptr.astype(np.uint64), indices, matrix.data.astype(dtype, copy=False))


@overload_by_type
def compute_tile_scores(rows: Any, start: Any, count: Any, weights: Any, scores: Any, scratch: Any) -> Any:
    """Compute scores = weights @ rows[start : start + count].T."""
    if rows.instance_class is ShortRows:
        return _score_short_rows
    if weights.ndim == 1:
        return _score_dense_tile if _is_dense(rows) else _score_sparse_tile
    return _score_dense_multioutput if _is_dense(rows) else _score_sparse_multioutput


@overload_by_type
def accumulate_tile_gradient(rows: Any, start: Any, count: Any, derivatives: Any, gradient: Any, scratch: Any) -> Any:
    """Add derivatives @ rows[start : start + count] to `gradient`, reusing `scratch` from `compute_tile_scores`."""
    if rows.instance_class is ShortRows:
        return _accumulate_short_rows
    if gradient.ndim == 1:
        return _accumulate_dense_tile if _is_dense(rows) else _accumulate_sparse_tile
    return _accumulate_dense_multioutput if _is_dense(rows) else _accumulate_sparse_multioutput


@overload_by_type
def compute_row_score(rows: Any, row: Any, weights: Any, output: Any) -> Any:
    """Return rows[row] @ weights[output], without an intercept."""
    return _score_dense_row if _is_dense(rows) else _score_sparse_row


@overload_by_type
def add_row(rows: Any, row: Any, scale: Any, weights: Any, output: Any) -> Any:
    """Add scale * rows[row] to weights[output]."""
    return _add_dense_row if _is_dense(rows) else _add_sparse_row


@overload_by_type
def prefetch_row(rows: Any, next_row: Any, later_row: Any) -> Any:
    """Prefetch the values of `next_row`, and the CSR offset of `later_row`."""
    return _prefetch_dense_row if _is_dense(rows) else _prefetch_sparse_row


@overload_by_type
def get_entry_range(rows: Any, row: Any) -> Any:
    """Return the start and the stop of the stored entries of `row`, for `get_entry`."""
    return _get_dense_range if _is_dense(rows) else _get_sparse_range


@overload_by_type
def get_entry(rows: Any, row: Any, entry: Any) -> Any:
    """Return the column index and the value of a stored entry of `row`."""
    return _get_dense_entry if _is_dense(rows) else _get_sparse_entry


def _is_dense(rows_type: Any) -> bool:
    return rows_type.instance_class is DenseRows


def _score_dense_tile(
    rows: DenseRows, start: int, count: int, weights: ndarray, scores: ndarray, scratch: ndarray
) -> None:
    values, center, last = rows.values, rows.center, start + count - 1
    # Four rows share each load of the weights. The last row is repeated to fill the last group.
    for row in range(start, start + count, 4):
        row0, row1 = values[row], values[min(row + 1, last)]
        row2, row3 = values[min(row + 2, last)], values[min(row + 3, last)]
        sum0 = sum1 = sum2 = sum3 = 0.0
        for column in range(len(center)):
            sum0 += (row0[column] - center[column]) * weights[column]
            sum1 += (row1[column] - center[column]) * weights[column]
            sum2 += (row2[column] - center[column]) * weights[column]
            sum3 += (row3[column] - center[column]) * weights[column]
        index = row - start
        scores[0, index], scores[0, index + 1], scores[0, index + 2], scores[0, index + 3] = sum0, sum1, sum2, sum3


def _accumulate_dense_tile(
    rows: DenseRows, start: int, count: int, derivatives: ndarray, gradient: ndarray, scratch: ndarray
) -> None:
    values, center, last = rows.values, rows.center, start + count - 1
    for index in range(count, min(count + 3, derivatives.shape[1])):
        derivatives[0, index] = 0.0
    for row in range(start, start + count, 4):
        index = row - start
        scale0, scale1 = derivatives[0, index], derivatives[0, index + 1]
        scale2, scale3 = derivatives[0, index + 2], derivatives[0, index + 3]
        if scale0 == 0 and scale1 == 0 and scale2 == 0 and scale3 == 0:
            continue
        row0, row1 = values[row], values[min(row + 1, last)]
        row2, row3 = values[min(row + 2, last)], values[min(row + 3, last)]
        for column in range(len(center)):
            offset = center[column]
            gradient[column] += (scale0 * (row0[column] - offset) + scale1 * (row1[column] - offset)) + (
                scale2 * (row2[column] - offset) + scale3 * (row3[column] - offset)
            )


def _score_dense_multioutput(
    rows: DenseRows, start: int, count: int, weights: ndarray, scores: ndarray, scratch: ndarray
) -> None:
    for index in range(count):
        for column in range(len(rows.center)):
            scratch[index, column] = rows.values[np.uint64(start + index), column] - rows.center[column]
    multiply_transposed(weights, scratch[:count], scores[:, :count])


def _accumulate_dense_multioutput(
    rows: DenseRows, start: int, count: int, derivatives: ndarray, gradient: ndarray, scratch: ndarray
) -> None:
    add_product(derivatives[:, :count], scratch[:count], 1.0, gradient)


def _score_short_rows(
    rows: ShortRows, start: int, count: int, weights: ndarray, scores: ndarray, scratch: ndarray
) -> None:
    values, center = rows
    for column in range(len(center)):
        offset = center[column]
        for index in range(count):
            scratch[column, index] = values[np.uint64(start + index), column] - offset
    for output in range(len(weights)):
        for index in range(count):
            scores[output, index] = 0.0
        for column in range(len(center)):
            weight = weights[output, column]
            for index in range(count):
                scores[output, index] += weight * scratch[column, index]


def _accumulate_short_rows(
    rows: ShortRows, start: int, count: int, derivatives: ndarray, gradient: ndarray, scratch: ndarray
) -> None:
    for output in range(len(gradient)):
        for column in range(len(rows.center)):
            total = 0.0
            for index in range(count):
                total += derivatives[output, index] * scratch[column, index]
            gradient[output, column] += total


def _score_dense_row(rows: DenseRows, row: int, weights: ndarray, output: int) -> float:
    total = 0.0
    for column in range(rows.values.shape[1]):
        total += rows.values[row, column] * weights[output, column]
    return total


def _add_dense_row(rows: DenseRows, row: int, scale: float, weights: ndarray, output: int) -> None:
    for column in range(rows.values.shape[1]):
        weights[output, column] += scale * rows.values[row, column]


def _get_dense_range(rows: DenseRows, row: int) -> tuple[Any, Any]:
    return np.uint64(0), np.uint64(rows.values.shape[1])


def _get_dense_entry(rows: DenseRows, row: int, entry: int) -> tuple[int, float]:
    return entry, rows.values[row, entry]


def _prefetch_dense_row(rows: DenseRows, next_row: int, later_row: int) -> None:
    column_count = rows.values.shape[1]
    for column in range(0, min(column_count + 7, 256), 8):
        prefetch(rows.values, next_row * column_count + column)


@jit_inline_ordered
def _compute_sparse_dot(rows: SparseRows, row: int, weights: ndarray) -> float:
    """Return rows[row] @ weights. Two independent sums hide the latency of addition."""
    one, even_sum, odd_sum = np.uint64(1), 0.0, 0.0
    entry, stop = rows.indptr[row], rows.indptr[row + one]
    while entry + one < stop:
        even_sum += rows.values[entry] * weights[rows.indices[entry]]
        odd_sum += rows.values[entry + one] * weights[rows.indices[entry + one]]
        entry += one + one
    if entry < stop:
        even_sum += rows.values[entry] * weights[rows.indices[entry]]
    return even_sum + odd_sum


def _score_sparse_tile(
    rows: SparseRows, start: int, count: int, weights: ndarray, scores: ndarray, scratch: ndarray
) -> None:
    for index in range(count):
        scores[0, index] = _compute_sparse_dot(rows, np.uint64(start + index), weights)


def _accumulate_sparse_tile(
    rows: SparseRows, start: int, count: int, derivatives: ndarray, gradient: ndarray, scratch: ndarray
) -> None:
    for index in range(count):
        derivative = derivatives[0, index]
        if derivative != 0:
            for entry in range(rows.indptr[start + index], rows.indptr[start + index + 1]):
                gradient[rows.indices[entry]] += derivative * rows.values[entry]


def _score_sparse_multioutput(
    rows: SparseRows, start: int, count: int, weights: ndarray, scores: ndarray, scratch: ndarray
) -> None:
    totals = scratch[0]
    for index in range(count):
        totals[:] = 0.0
        for entry in range(rows.indptr[start + index], rows.indptr[start + index + 1]):
            value, column = rows.values[entry], rows.indices[entry]
            for output in range(len(totals)):
                totals[output] += value * weights[column, output]
        for output in range(len(totals)):
            scores[output, index] = totals[output]


def _accumulate_sparse_multioutput(
    rows: SparseRows, start: int, count: int, derivatives: ndarray, gradient: ndarray, scratch: ndarray
) -> None:
    scales = scratch[0]
    for index in range(count):
        for output in range(len(scales)):
            scales[output] = derivatives[output, index]
        for entry in range(rows.indptr[start + index], rows.indptr[start + index + 1]):
            value, column = rows.values[entry], rows.indices[entry]
            for output in range(len(scales)):
                gradient[column, output] += value * scales[output]


def _score_sparse_row(rows: SparseRows, row: int, weights: ndarray, output: int) -> float:
    return _compute_sparse_dot(rows, row, weights[output])


def _add_sparse_row(rows: SparseRows, row: int, scale: float, weights: ndarray, output: int) -> None:
    for entry in range(rows.indptr[row], rows.indptr[row + np.uint64(1)]):
        weights[output, rows.indices[entry]] += scale * rows.values[entry]


def _get_sparse_range(rows: SparseRows, row: int) -> tuple[int, int]:
    return rows.indptr[row], rows.indptr[np.uint64(row) + np.uint64(1)]


def _get_sparse_entry(rows: SparseRows, row: int, entry: int) -> tuple[int, float]:
    return rows.indices[entry], rows.values[entry]


def _prefetch_sparse_row(rows: SparseRows, next_row: int, later_row: int) -> None:
    prefetch(rows.indptr, later_row)
    start = np.intp(rows.indptr[next_row])
    for entry in range(start, min(np.intp(rows.indptr[next_row + 1]) + 7, start + 128), 8):
        prefetch(rows.values, entry)
        prefetch(rows.indices, entry)
