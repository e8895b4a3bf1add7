"""SMO for many small one-vs-one problems in one compiled loop, which avoids the Python overhead of each.

The module `state` defines the problem and the stopping rule, and `smo` the method.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.kernels.block import KernelBlock, make_computed_block, make_lazy_block
from fitdoctor.numerics.kernels.inputs import KernelInput, compute_kernel_values, supports_lazy_rows
from fitdoctor.numerics.kernels.microkernels import KernelTransform
from fitdoctor.numerics.runtime.jit import jit
from fitdoctor.numerics.runtime.threads import parallel_map_ranges
from fitdoctor.numerics.solvers.kernel_svm.smo import solve_full_problem
from fitdoctor.numerics.solvers.kernel_svm.state import (
    DualState,
    compute_gradient_extremes,
    compute_intercept,
    copy_iterate,
    scale_bounds,
)

# The limit on steps * rows for one pair and one C. A harder problem is solved faster with shrinking.
_MAX_OPERATIONS = 10_000_000


class BatchSolution(NamedTuple):
    """For each C: the coefficients in LIBSVM's layout, and the intercept and step count of each pair of classes."""

    coefficients: ndarray
    intercepts: ndarray
    step_counts: ndarray


def solve_class_pairs(
    points: KernelInput, transform: KernelTransform, class_sizes: ndarray, weights: ndarray, Cs: ndarray, tol: float
) -> BatchSolution | None:
    """Solve every pair of classes for ascending `Cs`. `points` and the sample `weights` must be sorted by class.

    Returns None if a pair does not converge within the operation limit.
    """
    if supports_lazy_rows(points):
        source = (points.values, points.get_partner_values(), transform)
    else:
        matrix = compute_kernel_values(points, points, transform).astype(float, copy=False)
        source = (matrix, np.empty((0, 0)), transform)
    class_count, max_pair_size = len(class_sizes), int(np.sort(class_sizes)[-2:].sum())
    pairs = np.column_stack(np.triu_indices(class_count, 1))
    problem = (np.cumsum([0, *class_sizes]), weights, Cs, tol)
    solution = BatchSolution(
        np.zeros((len(Cs), class_count - 1, len(weights))),
        np.empty((len(Cs), len(pairs))),
        np.empty((len(Cs), len(pairs)), np.int32),
    )

    def solve_range(start: int, stop: int) -> bool:
        buffer = np.empty(max_pair_size**2, source[0].dtype)
        return _solve_pairs(source, buffer, problem, pairs, start, stop, solution)

    pair_cost = len(Cs) * max_pair_size * (200 + max_pair_size / 2)
    return solution if all(parallel_map_ranges(solve_range, len(pairs), pair_cost)) else None


@jit
def _make_pair_block(source: tuple, rows: ndarray, buffer: ndarray) -> KernelBlock:
    """`source` starts with the two operands of a lazy block, or with the full kernel matrix and an empty array."""
    values, partner_values, transform = source
    if len(partner_values):
        return make_lazy_block(values, partner_values, rows, transform, buffer)
    matrix = buffer[: len(rows) ** 2].reshape(len(rows), len(rows))
    for row in range(len(rows)):
        for column in range(len(rows)):
            matrix[row, column] = values[rows[row], rows[column]]
    return make_computed_block(matrix, transform)


@jit
def _solve_pairs(
    source: tuple, buffer: ndarray, problem: tuple, pairs: ndarray, start: int, stop: int, solution: BatchSolution
) -> bool:
    class_offsets, weights, Cs, tol = problem
    for pair in range(start, stop):
        positive, negative = pairs[pair, 0], pairs[pair, 1]
        positive_count = class_offsets[positive + 1] - class_offsets[positive]
        size = positive_count + class_offsets[negative + 1] - class_offsets[negative]
        rows, signs = np.empty(size, np.intp), np.empty(size)
        state = DualState(np.zeros(size), np.empty(size), np.zeros(size), np.zeros(size), 0.0)
        for index in range(size):
            if index < positive_count:
                rows[index], signs[index] = class_offsets[positive] + index, 1
                state.upper[index] = Cs[0] * weights[rows[index]]
            else:
                rows[index], signs[index] = class_offsets[negative] + index - positive_count, -1
                state.lower[index] = -Cs[0] * weights[rows[index]]
            state.gradient[index] = signs[index]
        block = _make_pair_block(source, rows, buffer)
        for path_index in range(len(Cs)):
            scale_bounds(state, signs, Cs[path_index] / Cs[max(0, path_index - 1)])
            step_count = solve_full_problem(block, state, copy_iterate(state), tol, _MAX_OPERATIONS // size)
            solution.step_counts[path_index, pair] = step_count
            up_max, low_min = compute_gradient_extremes(state)
            if not up_max - low_min <= tol:
                return False
            solution.intercepts[path_index, pair] = compute_intercept(state)
            for index in range(size):
                output = negative - 1 if index < positive_count else positive
                solution.coefficients[path_index, output, rows[index]] = state.coefficients[index]
    return True
