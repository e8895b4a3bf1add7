"""The decomposition method, for dual problems of any size.

It solves

    maximize    p'a - epsilon * |a|_1 - a'Ka / 2
    subject to  sum(a) = 0,  C * lower <= a <= C * upper

along a path of C. Each iteration selects a working set of coefficients, optimizes them by SMO, and updates the
gradient g = p - Ka. As in LIBSVM (Chang and Lin, "LIBSVM: A Library for Support Vector Machines"), shrinking
temporarily excludes coefficients that are likely to stay at a bound, and the method stops when the KKT violation,
max(g[I_up]) - min(g[I_low]), is at most `tol`. The module `state` defines that notation. Each time that the free
coefficients have changed once on average, the iterate is extrapolated.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.kernels.block import KernelBlock
from fitdoctor.numerics.kernels.matrix import KernelMatrix
from fitdoctor.numerics.runtime.jit import jit_with_gil
from fitdoctor.numerics.runtime.threads import check_cancelled, single_threaded_blas
from fitdoctor.numerics.solvers.kernel_svm.selection import find_violators, select_working_set
from fitdoctor.numerics.solvers.kernel_svm.smo import MAX_BLOCK_SIZE, solve_full_problem, solve_subproblem
from fitdoctor.numerics.solvers.kernel_svm.state import (
    DualState,
    compute_intercept,
    copy_iterate,
    extrapolate_iterate,
    scale_bounds,
)
from fitdoctor.numerics.solvers.solution import CONVERGED, Solution, SolverStatus, make_max_iter_status

_MAX_WORKING_SET_SIZE = 768
# A round trip to a GPU has a fixed cost, so large problems take working sets of up to MAX_BLOCK_SIZE there.
_ROWS_PER_GPU_WORKING_SET_ROW = 6
# Selection is a serial pass over all rows. Above this size, it selects a pool for many working sets at once.
_MAX_UNPOOLED_SIZE = 50_000
_ROWS_PER_POOL_ROW, _MAX_POOL_SIZE = 6, 32_000
# A pool of only the largest violators would hold the outliers, but not the rows that balance them.
_POOL_OVERSAMPLING = 8
_MAX_OVERSAMPLING = 64
# Shrinking must exclude more rows to pay off if the active set would recompute kernel values that are cached.
_MAX_ACTIVE_FRACTION, _MAX_UNCACHED_ACTIVE_FRACTION = 0.6, 0.35
# In nanoseconds per kernel value. Almost every row of an active set is used, so lazy rows gain only if they are cheap.
_MAX_LAZY_ACTIVE_SET_COST = 1.0
# Updating a smaller active set's gradient twice costs less than copying the other points.
_MIN_EXCLUDED_FRACTION = 0.1
_DRIFT_SAMPLE_SIZE = 24
# The acceptable error of the gradient, as a multiple of `tol`.
_MAX_RELATIVE_DRIFT = 3

_STALLED = SolverStatus("stalled", "it stalled before reaching tol. Scale the features, or decrease C.")


class DualProblem(NamedTuple):
    """The linear term p, the bounds on the coefficients at C = 1, and the weight of the L1 term."""

    linear_term: ndarray
    lower: ndarray
    upper: ndarray
    epsilon: float = 0.0


class Float64Fallback(NamedTuple):
    """The rounding error of a float32 kernel value, and a factory for the float64 matrix of some rows, or all."""

    rounding_error: float
    make_matrix: Callable[[ndarray | None], KernelMatrix]


def solve_dual_path(
    matrix: KernelMatrix,
    problem: DualProblem,
    Cs: Sequence[float],
    tol: float,
    max_iter: int,
    fallback: Float64Fallback,
) -> list[Solution]:
    """Solve `problem` for each C, in ascending order and with warm starts.

    `max_iter` limits the SMO steps for each C; -1 means 10 million, or 4,000 per row if that is more. If float32
    kernel values have made the gradient drift, it is reconstructed and the solve continues in float64.

    Each `Solution` holds the coefficients followed by the intercept, and the negated objective, as LIBSVM reports it.
    """
    linear_term, previous_C = problem.linear_term, min(Cs)
    bounds = previous_C * problem.lower, previous_C * problem.upper
    state = DualState(np.zeros(matrix.size), linear_term.copy(), *bounds, problem.epsilon)
    max_steps = max_iter if max_iter >= 0 else max(10_000_000, 4000 * matrix.size)
    solver, solutions = DecompositionSolver(matrix, state), {}
    with single_threaded_blas():
        for C in sorted(set(Cs)):
            scale_bounds(state, linear_term, C / previous_C)
            previous_C = C
            converged, step_count = solver.solve(tol, max_steps)
            if matrix.dtype == np.float32 and _has_gradient_drift(state, linear_term, tol, fallback):
                matrix = fallback.make_matrix(None)
                state.gradient[:] = linear_term
                matrix.add_rows(np.arange(matrix.size), -state.coefficients, state.gradient)
                solver = DecompositionSolver(matrix, state)
                converged, extra_steps = solver.solve(tol, max_steps - step_count)
                step_count += extra_steps
            failure = make_max_iter_status(max_iter) if 0 <= max_iter <= step_count else _STALLED
            l1_term = state.epsilon * np.abs(state.coefficients).sum()
            solutions[C] = Solution(
                np.append(state.coefficients, compute_intercept(state)),
                float(l1_term - 0.5 * state.coefficients @ (linear_term + state.gradient)),
                step_count,
                CONVERGED if converged else failure,
            )
    return [solutions[C] for C in Cs]


def is_rounding_negligible(rounding_error: float, coefficient_norm: float, tol: float) -> bool:
    """Return whether kernel values with `rounding_error` give an accurate gradient, for coefficients of this norm."""
    return rounding_error * coefficient_norm < _MAX_RELATIVE_DRIFT * tol


def _has_gradient_drift(state: DualState, linear_term: ndarray, tol: float, fallback: Float64Fallback) -> bool:
    """Compare the gradient of a sample of support vectors with its float64 value."""
    if is_rounding_negligible(fallback.rounding_error, float(np.linalg.norm(state.coefficients)), tol):
        return False
    support = np.flatnonzero(state.coefficients)
    sample = np.unique(np.linspace(0, len(support) - 1, _DRIFT_SAMPLE_SIZE).astype(np.intp))
    errors = (linear_term - state.gradient)[support[sample]]
    fallback.make_matrix(support).add_rows(np.arange(len(support)), -state.coefficients[support], errors, sample)
    return not np.sqrt(np.mean(errors**2)) <= _MAX_RELATIVE_DRIFT * tol


class DecompositionSolver:
    """Optimizes `state` in place. `parent` is the solver of the problem whose active set this one solves."""

    def __init__(self, matrix: KernelMatrix, state: DualState, parent: "DecompositionSolver | None" = None) -> None:
        self._matrix, self._state = matrix, state
        self._min_working_set_size = min(512, max(128, matrix.size // 10))
        gpu_size = min(MAX_BLOCK_SIZE, matrix.size // _ROWS_PER_GPU_WORKING_SET_ROW) if matrix.is_on_gpu else 0
        self._max_working_set_size = max(_MAX_WORKING_SET_SIZE, gpu_size)
        self._working_set_size: int = self._clip_working_set_size(parent._working_set_size if parent else 0)
        self._working_set, self._oversampling = np.empty(0, np.intp), 1
        # All blocks use one buffer, since the page faults of a new one cost as much as filling it.
        self._buffer: Any = parent._buffer if parent else matrix.allocate_buffer(self._max_working_set_size)
        self._full_block: KernelBlock | None = None
        self._use_lazy_rows = matrix.supports_lazy_rows and (
            parent is None or matrix.value_cost < _MAX_LAZY_ACTIVE_SET_COST
        )

    def solve(self, tol: float, max_steps: int) -> tuple[bool, int]:
        """Iterate until the KKT violation is at most `tol`. Return whether it converged, and the SMO step count."""
        min_violation, stagnant_count, step_count, may_shrink = np.inf, 0, 0, False
        self._previous_iterate, self._remaining_changes = copy_iterate(self._state), 2 * self._working_set_size
        while True:
            up_max, low_min, is_active, active_count = find_violators(self._state)
            violation = up_max - low_min
            if not violation > tol:
                return True, step_count
            check_cancelled()
            stagnant_count = 0 if violation < min_violation else stagnant_count + 1
            min_violation = min(min_violation, violation)
            is_at_precision_limit = stagnant_count > 100 and min_violation < 1e-9
            if step_count >= max_steps or not np.isfinite(violation) or is_at_precision_limit:
                return False, step_count
            if may_shrink and self._should_shrink(active_count):
                # If the active set stalls, the next iteration must consider all rows.
                rows, active_tol = np.flatnonzero(is_active), max(tol, violation / 20)
                may_shrink, new_steps = self._solve_active_set(rows, active_tol, max_steps - step_count)
            else:
                new_steps, may_shrink = self._run_iteration(up_max, low_min, tol, max_steps - step_count), True
                if not new_steps:
                    return False, step_count
            step_count += new_steps

    @property
    def _is_small(self) -> bool:
        return self._matrix.size <= max(400, 3 * self._working_set_size // 2)

    def _run_iteration(self, up_max: float, low_min: float, tol: float, max_steps: int) -> int:
        """Optimize one working set, update the gradient, and return the step count."""
        matrix, state = self._matrix, self._state
        if matrix.size > _MAX_UNPOOLED_SIZE:
            return self._solve_pool(up_max, low_min, tol, max_steps)
        if self._full_block or self._is_small or (self._use_lazy_rows and matrix.size <= MAX_BLOCK_SIZE):
            self._full_block = self._full_block or matrix.make_full_block(self._use_lazy_rows)
            # The step limit returns control to `solve`, which can then shrink a hard problem.
            step_limit = 200_000 if self._is_small else 2 * matrix.size
            return solve_full_problem(self._full_block, state, self._previous_iterate, tol, min(max_steps, step_limit))
        self._working_set, rows = select_working_set(
            state, up_max, low_min, self._working_set, self._working_set_size, self._oversampling
        )
        block = matrix.block(rows, self._buffer)
        decreases, step_count = solve_subproblem(block, state, rows, 0.5 * tol, 0.05, min(max_steps, 20 * len(rows)))
        matrix.add_rows(rows, decreases, state.gradient)
        changed_count = _count_nonzeros(decreases)
        self._apply_momentum_if_due(changed_count)
        # If few coefficients changed, the selected rows were redundant, so the next sample has more candidates.
        if 2 * changed_count < len(rows):
            self._oversampling = min(_MAX_OVERSAMPLING, 2 * self._oversampling)
        else:
            self._oversampling = max(1, self._oversampling // 2)
        self._working_set_size = self._clip_working_set_size(5 * changed_count // 2)
        return step_count

    def _solve_pool(self, up_max: float, low_min: float, tol: float, max_steps: int) -> int:
        """Select a large working set, optimize it recursively, and return the step count."""
        size = min(_MAX_POOL_SIZE, self._matrix.size // _ROWS_PER_POOL_ROW)
        self._working_set, rows = select_working_set(
            self._state, up_max, low_min, self._working_set, size, _POOL_OVERSAMPLING
        )
        # The pool's violation can be slightly below that of all rows, so with `tol` itself it could take no step.
        pool_tol = max(0.5 * tol, (up_max - low_min) / 10)
        _, step_count = self._solve_active_set(rows, pool_tol, min(max_steps, size // 2))
        self._apply_momentum_if_due(step_count)
        return step_count

    def _apply_momentum_if_due(self, changed_count: int) -> None:
        self._remaining_changes -= changed_count
        if self._remaining_changes <= 0:
            decreases, free_count = extrapolate_iterate(self._state, self._previous_iterate)
            self._matrix.add_rows(np.arange(len(decreases)), decreases, self._state.gradient)
            self._remaining_changes = max(free_count, 2 * self._working_set_size)

    def _clip_working_set_size(self, size: int) -> int:
        return min(self._max_working_set_size, max(self._min_working_set_size, size))

    def _should_shrink(self, active_count: int) -> bool:
        max_fraction = _MAX_UNCACHED_ACTIVE_FRACTION if self._matrix.has_unshared_cache else _MAX_ACTIVE_FRACTION
        return not self._is_small and active_count <= max_fraction * self._matrix.size

    def _solve_active_set(self, rows: ndarray, tol: float, max_steps: int) -> tuple[bool, int]:
        """Solve for `rows` recursively, and then update the gradient of the shrunk rows."""
        coefficients, gradient, lower, upper, epsilon = self._state
        active_state = DualState(coefficients[rows], gradient[rows], lower[rows], upper[rows], epsilon)
        result = DecompositionSolver(self._matrix.take(rows), active_state, self).solve(tol, max_steps)
        decreases = coefficients[rows] - active_state.coefficients
        coefficients[rows] = active_state.coefficients
        if len(rows) < _MIN_EXCLUDED_FRACTION * len(gradient):
            self._matrix.add_rows(rows, decreases, gradient)
        else:
            shrunk_rows = np.delete(np.arange(len(gradient)), rows)
            shrunk_gradient = gradient[shrunk_rows]
            self._matrix.add_rows(rows, decreases, shrunk_gradient, shrunk_rows)
            gradient[shrunk_rows] = shrunk_gradient
        gradient[rows] = active_state.gradient
        return result


@jit_with_gil
def _count_nonzeros(values: ndarray) -> int:
    count = 0
    for value in values:
        count += value != 0
    return count
