"""A small square kernel matrix for compiled code, whose rows can be computed on first access."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.kernels.microkernels import KernelTransform, apply_transform
from fitdoctor.numerics.runtime.jit import jit, jit_inline, jit_with_gil, jit_without_refcounts


class KernelBlock(NamedTuple):
    """A square kernel matrix whose row i is `values[load_row(block, i)]`."""

    values: ndarray
    # The position of each row in `values`, or -1 if it is not computed yet. The last entry counts the computed rows.
    slots: ndarray
    diagonal: ndarray
    # The transposed operands whose product gives the missing rows. The last row of `left` is scratch space.
    left: ndarray
    right: ndarray
    transform: KernelTransform


@jit_with_gil
def make_computed_block(matrix: ndarray, transform: KernelTransform) -> KernelBlock:
    """Wrap a kernel matrix whose rows are all computed."""
    diagonal, empty = np.empty(len(matrix), matrix.dtype), np.empty((0, 0), matrix.dtype)
    for index in range(len(matrix)):
        diagonal[index] = matrix[index, index]
    return KernelBlock(matrix, np.arange(len(matrix) + 1), diagonal, empty, empty, transform)


@jit
def make_lazy_block(
    values: ndarray, partner_values: ndarray, rows: ndarray, transform: KernelTransform, buffer: ndarray
) -> KernelBlock:
    """Return the block `transform(partner_values[rows] @ values[rows].T)` in a flat `buffer`, with no row computed."""
    # `_compute_row` takes four columns per pass.
    size, column_count = len(rows), -(-values.shape[1] // 4) * 4
    left, right = np.zeros((column_count + 1, size), values.dtype), np.zeros((column_count, size), values.dtype)
    diagonal, slots = np.zeros(size, values.dtype), np.full(size + 1, -1)
    for index in range(size):
        for column in range(values.shape[1]):
            left[column, index], right[column, index] = partner_values[rows[index], column], values[rows[index], column]
    for column in range(column_count):
        for index in range(size):
            diagonal[index] += left[column, index] * right[column, index]
    apply_transform(transform, diagonal, left[-1])
    slots[-1] = 0
    return KernelBlock(buffer[: size * size].reshape(size, size), slots, diagonal, left, right, transform)


@jit_inline
def load_row(block: KernelBlock, row: int) -> int:
    """Compute `row` if it is missing, and return its position in `block.values`."""
    if block.slots[row] < 0:
        _compute_row(block, row)
    return block.slots[row]


@jit_without_refcounts
def _compute_row(block: KernelBlock, row: int) -> None:
    values, slots, diagonal, left, right, transform = block
    out = values[slots[-1]]
    slots[row], slots[-1] = slots[-1], slots[-1] + 1
    for index in range(len(out)):
        out[index] = 0
    for column in range(0, len(right), 4):
        x0, x1, x2, x3 = left[column, row], left[column + 1, row], left[column + 2, row], left[column + 3, row]
        z0, z1, z2, z3 = right[column], right[column + 1], right[column + 2], right[column + 3]
        for index in range(len(out)):
            out[index] += (x0 * z0[index] + x1 * z1[index]) + (x2 * z2[index] + x3 * z3[index])
    apply_transform(transform, out, left[-1])
    out[row] = diagonal[row]
