"""Compiled loops that evaluate kernel values one cache-sized tile at a time, and then store or sum them.

A kernel value is an elementwise transform of a pairwise value, which is an inner product or -distance^2 / 2. A tile
has one row per left point and one column per right point. There are two implementations:

- `evaluate_tiles` accepts dense, sparse and precomputed operands.
- The panel functions accept dense points that are packed for vector registers. They are faster than BLAS for few
  points, since BLAS repacks its operands on every call.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.runtime.blas import BLOCK_BYTES, BLOCK_ROWS, add_product, multiply_block, multiply_transposed
from fitdoctor.numerics.runtime.intrinsics import LOG2_E, exp2
from fitdoctor.numerics.runtime.jit import jit, jit_inline, jit_with_gil, jit_without_refcounts, overload_by_type
from fitdoctor.numerics.runtime.threads import parallel_for

IDENTITY, EXPONENTIAL, POWER = range(3)

_PANEL_TILE_ROWS = 16
_PANEL_CACHE_BYTES = 128_000
# The number of points in a set of panels is a multiple of this, so that vectorized loops have no remainder.
_PANEL_ALIGNMENT = 32


class KernelTransform(NamedTuple):
    """The map from a pairwise value v to a kernel value: v, exp(2 * gamma * v) or (gamma * v + coef0) ** degree."""

    kind: int = IDENTITY
    gamma: float = 1.0
    coef0: float = 0.0
    degree: int = 1


@jit_inline
def _get_exp2_rate(transform: KernelTransform) -> float:
    return 2 * LOG2_E * transform.gamma


@jit_inline
def _compute_exponential(value: float, rate: float, zero: float) -> float:
    """Return 2 ** (min(value, 0) * rate).

    Rounding can make `value` positive for near points. Overflow makes it NaN for distant ones, which `exp2` clamps.
    """
    return exp2((zero if value > zero else value) * rate)


@jit_inline
def apply_transform(transform: KernelTransform, values: ndarray, scratch: ndarray) -> None:
    """Convert a vector of pairwise values to kernel values in place, in their own precision."""
    real = values.dtype.type
    if transform.kind == EXPONENTIAL:
        rate = real(_get_exp2_rate(transform))
        for index in range(len(values)):
            values[index] = _compute_exponential(values[index], rate, real(0))
    elif transform.kind == POWER:
        gamma, coef0 = real(transform.gamma), real(transform.coef0)
        for index in range(len(values)):
            scratch[index] = gamma * values[index] + coef0
            values[index] = 1
        for _ in range(transform.degree):
            for index in range(len(values)):
                values[index] *= scratch[index]


class DenseOperand(NamedTuple):
    values: ndarray


class SparseOperand(NamedTuple):
    """CSR rows. A pairwise value is the sum of both `offsets` and, per column, the product or the harmonic mean."""

    indptr: ndarray
    indices: ndarray
    values: ndarray
    offsets: ndarray
    use_harmonic_mean: bool
    column_count: int


class LookupOperand(NamedTuple):
    """Points whose pairwise values are `table[left.indices[i], right.indices[j]]`."""

    table: ndarray
    indices: ndarray


def _fill_dense_tile(
    left: DenseOperand, left_start: int, right: DenseOperand, right_start: int, tile: ndarray, slots: ndarray
) -> None:
    left_values = left.values[left_start : left_start + len(tile)]
    multiply_transposed(left_values, right.values[right_start : right_start + tile.shape[1]], tile)


@jit
def _pack_sparse_panel(operand: SparseOperand, start: int, count: int, slots: ndarray) -> ndarray:
    """Transpose `count` points to a dense panel. `slots` receives the panel row, from 1, of each nonzero column."""
    slot_count = 1
    for entry in range(operand.indptr[start], operand.indptr[start + count]):
        if not slots[operand.indices[entry]]:
            slots[operand.indices[entry]] = slot_count
            slot_count += 1
    panel = np.zeros((slot_count, count), operand.values.dtype)
    for index in range(count):
        for entry in range(operand.indptr[start + index], operand.indptr[start + index + 1]):
            panel[slots[operand.indices[entry]], index] = operand.values[entry]
    return panel


def _fill_sparse_tile(
    left: SparseOperand, left_start: int, right: SparseOperand, right_start: int, tile: ndarray, slots: ndarray
) -> None:
    count = tile.shape[1]
    panel, right_offsets = _pack_sparse_panel(right, right_start, count, slots), right.offsets[right_start:]
    for row in range(len(tile)):
        out, left_offset = tile[row], left.offsets[left_start + row]
        for index in range(count):
            out[index] = right_offsets[index] + left_offset
        for entry in range(left.indptr[left_start + row], left.indptr[left_start + row + 1]):
            slot, value = slots[left.indices[entry]], left.values[entry]
            if slot and left.use_harmonic_mean:
                for index in range(count):
                    out[index] += (value + value) * panel[slot, index] / (value + panel[slot, index])
            elif slot:
                for index in range(count):
                    out[index] += value * panel[slot, index]
    for entry in range(right.indptr[right_start], right.indptr[right_start + count]):
        slots[right.indices[entry]] = 0


def _fill_lookup_tile(
    left: LookupOperand, left_start: int, right: LookupOperand, right_start: int, tile: ndarray, slots: ndarray
) -> None:
    columns = right.indices[right_start:]
    for row in range(len(tile)):
        source = left.table[left.indices[left_start + row]]
        for index in range(tile.shape[1]):
            tile[row, index] = source[columns[index]]


@overload_by_type
def _fill_tile(left: Any, left_start: Any, right: Any, right_start: Any, tile: Any, slots: Any) -> Any:
    functions = {DenseOperand: _fill_dense_tile, SparseOperand: _fill_sparse_tile, LookupOperand: _fill_lookup_tile}
    return functions[left.instance_class]


@overload_by_type
def _count_slots(operand: Any) -> Any:
    return (lambda operand: operand.column_count) if operand.instance_class is SparseOperand else (lambda operand: 0)


@jit_inline
def _add_tile_rows(
    transform: KernelTransform, tile: ndarray, coefficients: ndarray, out: ndarray, sums: ndarray, scratch: ndarray
) -> None:
    """Add `coefficients @ transform(tile)` to `out`."""
    real, count = tile.dtype.type, tile.shape[1]
    rate, zero = real(_get_exp2_rate(transform)), real(0)
    sums[:] = 0
    for row in range(len(tile)):
        coefficient = coefficients[row]
        if transform.kind == EXPONENTIAL:
            for index in range(count):
                sums[index] += coefficient * _compute_exponential(tile[row, index], rate, zero)
        else:
            apply_transform(transform, tile[row], scratch)
            for index in range(count):
                sums[index] += coefficient * tile[row, index]
    for index in range(count):
        out[index] += sums[index]


@jit
def evaluate_tiles(
    left: Any, right: Any, start: int, stop: int, transform: KernelTransform, buffer: ndarray, outputs: tuple
) -> None:
    """Evaluate K between all left points and the right points from `start` to `stop`, in tiles of `buffer`'s shape.

    `outputs` is (coefficients, sums, values, value_rows), of which either the first or the last two are empty. The
    function adds `coefficients @ K` to the float64 array `sums`, or writes K to `values[value_rows]`.
    """
    coefficients, sums, values, value_rows = outputs
    max_rows, max_columns = buffer.shape
    flat_buffer, left_count = buffer.reshape(-1), max(coefficients.shape[1], len(value_rows))
    slots = np.zeros(_count_slots(right), np.uint32)
    tile_sums = np.empty((max(1, len(coefficients)), max_columns), buffer.dtype)
    scratch = np.empty(max_columns, buffer.dtype)
    for right_start in range(start, stop, max_columns):
        column_count = min(max_columns, stop - right_start)
        for left_start in range(0, left_count, max_rows):
            row_count = min(max_rows, left_count - left_start)
            tile = flat_buffer[: row_count * column_count].reshape(row_count, column_count)
            _fill_tile(left, left_start, right, right_start, tile, slots)
            if len(coefficients) == 1:
                tile_coefficients = coefficients[0][left_start:]
                _add_tile_rows(transform, tile, tile_coefficients, sums[0][right_start:], tile_sums[0], scratch)
                continue
            for row in range(row_count):
                apply_transform(transform, tile[row], scratch)
                if len(value_rows):
                    row_values = values[value_rows[left_start + row]][right_start:]
                    for index in range(column_count):
                        row_values[index] = tile[row, index]
            if len(coefficients):
                left_stop = left_start + row_count
                add_product(coefficients[:, left_start:left_stop], tile, 0.0, tile_sums[:, :column_count])
                for output in range(len(coefficients)):
                    output_sums = sums[output][right_start:]
                    for index in range(column_count):
                        output_sums[index] += tile_sums[output, index]


@jit
def add_cached_rows(cache: ndarray, slots: ndarray, coefficients: ndarray, start: int, stop: int, out: ndarray) -> None:
    """Add `coefficients @ cache[slots]` to `out[start:stop]`. Four rows per pass saturate the memory bandwidth."""
    sums, last = np.empty(min(4096, stop - start), cache.dtype), len(slots) - 1
    zero = cache.dtype.type(0)
    for offset in range(start, stop, len(sums)):
        count = min(len(sums), stop - offset)
        sums[:] = 0
        for first in range(0, len(slots), 4):
            row0, row1 = cache[slots[first]][offset:], cache[slots[min(first + 1, last)]][offset:]
            row2, row3 = cache[slots[min(first + 2, last)]][offset:], cache[slots[min(first + 3, last)]][offset:]
            scale0 = coefficients[first]
            scale1 = coefficients[first + 1] if first + 1 <= last else zero
            scale2 = coefficients[first + 2] if first + 2 <= last else zero
            scale3 = coefficients[first + 3] if first + 3 <= last else zero
            for index in range(count):
                sums[index] += (scale0 * row0[index] + scale1 * row1[index]) + (
                    scale2 * row2[index] + scale3 * row3[index]
                )
        target = out[offset:]
        for index in range(count):
            target[index] += sums[index]


@jit
def pack_panels(points: ndarray, swap_last_columns: bool) -> ndarray:
    """Return zero-padded points with shape (panels, columns, lanes), one point per vector lane."""
    lane_count = BLOCK_BYTES // points.itemsize
    padded_count = -(-len(points) // _PANEL_ALIGNMENT) * _PANEL_ALIGNMENT
    panels = np.zeros((padded_count // lane_count, points.shape[1], lane_count), points.dtype)
    for point in range(len(points)):
        panel, lane = point // lane_count, point % lane_count
        for column in range(points.shape[1]):
            panels[panel, column, lane] = points[point, column]
        if swap_last_columns:
            panels[panel, -2, lane], panels[panel, -1, lane] = points[point, -1], points[point, -2]
    return panels


@jit_with_gil
def _pad_coefficients(coefficients: ndarray, panels: ndarray) -> ndarray:
    padded = np.zeros(len(panels) * panels.shape[2], panels.dtype)
    for index in range(len(coefficients)):
        padded[index] = coefficients[index]
    return padded


def add_panel_products(
    points: ndarray, panels: ndarray, transform: KernelTransform, value_cost: float, coefficients: ndarray, out: ndarray
) -> None:
    """Add `K(points, panels) @ coefficients` to `out`. There must be at least BLOCK_ROWS points."""
    padded = _pad_coefficients(np.ascontiguousarray(coefficients, float), panels)
    outputs = (padded, out, np.empty((0, 0), points.dtype), np.empty(0, np.intp))
    _run_panels(points, panels, transform, value_cost, outputs)


def store_panel_values(
    points: ndarray, panels: ndarray, transform: KernelTransform, value_cost: float, out: ndarray, out_rows: ndarray
) -> None:
    """Write K(points, panels) to `out[out_rows]`. There must be at least BLOCK_ROWS points."""
    _run_panels(points, panels, transform, value_cost, (np.empty(0, points.dtype), np.empty(0), out, out_rows))


def _run_panels(
    points: ndarray, panels: ndarray, transform: KernelTransform, value_cost: float, outputs: tuple
) -> None:
    panel_count, column_count, lane_count = panels.shape
    group_count = _PANEL_CACHE_BYTES // (_PANEL_ALIGNMENT * column_count * points.itemsize)
    # The last row of the tile is scratch space.
    tile_shape = (_PANEL_TILE_ROWS + 1, _PANEL_ALIGNMENT * min(16, max(2, group_count)))

    def evaluate_range(start: int, stop: int) -> None:
        _evaluate_panels(points, panels, transform, outputs, start, stop, np.empty(tile_shape, points.dtype))

    parallel_for(evaluate_range, len(points), (panel_count * lane_count + 16) * value_cost)


@jit_inline
def _multiply_panels(points: ndarray, start: int, count: int, panels: ndarray, tile: ndarray) -> None:
    """Write the inner products of `count` points from `start` with the points in `panels` to `tile`."""
    (panel_count, column_count, lane_count), leading_dimension = panels.shape, tile.shape[1]
    for panel in range(panel_count):
        for offset in range(0, count, BLOCK_ROWS):
            row = min(offset, len(points) - start - BLOCK_ROWS)
            multiply_block(
                (points, (start + row) * column_count, column_count, 1),
                (panels, panel * column_count * lane_count, lane_count),
                (tile, row * leading_dimension + panel * lane_count, leading_dimension),
                column_count,
            )


@jit_inline
def _sum_panel_row(transform: KernelTransform, tile: ndarray, row: int, count: int, coefficients: ndarray) -> float:
    real = tile.dtype.type
    rate, total = real(_get_exp2_rate(transform)), real(0)
    if transform.kind == EXPONENTIAL:
        for index in range(count):
            total += coefficients[index] * _compute_exponential(tile[row, index], rate, real(0))
    else:
        apply_transform(transform, tile[row][:count], tile[_PANEL_TILE_ROWS])
        for index in range(count):
            total += coefficients[index] * tile[row, index]
    return total


@jit_inline
def _store_panel_row(transform: KernelTransform, tile: ndarray, row: int, count: int, out: ndarray) -> None:
    real = tile.dtype.type
    rate, count = real(_get_exp2_rate(transform)), min(count, len(out))
    if transform.kind == EXPONENTIAL:
        for index in range(count):
            out[index] = _compute_exponential(tile[row, index], rate, real(0))
    else:
        apply_transform(transform, tile[row][:count], tile[_PANEL_TILE_ROWS])
        for index in range(count):
            out[index] = tile[row, index]


@jit_without_refcounts
def _evaluate_panels(
    points: ndarray, panels: ndarray, transform: KernelTransform, outputs: tuple, start: int, stop: int, tile: ndarray
) -> None:
    """Evaluate K(points[start:stop], panels). `outputs` is as in `evaluate_tiles`, with vectors as its first two."""
    coefficients, sums, values, value_rows = outputs
    lane_count, max_columns = panels.shape[2], tile.shape[1]
    for column_start in range(0, len(panels) * lane_count, max_columns):
        tile_panels = panels[column_start // lane_count : (column_start + max_columns) // lane_count]
        for row_start in range(start, stop, _PANEL_TILE_ROWS):
            row_stop = min(row_start + _PANEL_TILE_ROWS, stop)
            # The last tile overlaps the previous one, so that it does not read past the end of `points`.
            tile_start = min(row_start, max(0, len(points) - _PANEL_TILE_ROWS))
            _multiply_panels(points, tile_start, row_stop - tile_start, tile_panels, tile)
            for row in range(row_start, row_stop):
                tile_row, count = np.uint64(row - tile_start), len(tile_panels) * lane_count
                if len(coefficients):
                    sums[row] += _sum_panel_row(transform, tile, tile_row, count, coefficients[column_start:])
                else:
                    _store_panel_row(transform, tile, tile_row, count, values[value_rows[row]][column_start:])
