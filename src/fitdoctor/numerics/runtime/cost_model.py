"""Cost estimates, and the choice of a solver from them.

Every function is pure and reads only the dimensions of a problem, never the clock, so that a result does not depend
on the machine's load. Costs are in nanoseconds of one core. Where a selector returns several solvers, they are tried
in order, and all but the last may decline the problem.
"""

from typing import Literal, NamedTuple, Protocol

type LeastSquaresSolverName = Literal["cholesky", "mixed_cholesky", "dual_cholesky", "qr", "conjugate_gradient"]
type LinearSvmSolverName = Literal["coordinate_descent", "newton", "augmented_lagrangian", "smoothing"]

# The interpreter's overhead for one Newton iteration, and for one call that computes a Gram matrix.
_NEWTON_OVERHEAD = 60_000
_GRAM_OVERHEAD = 80_000
# From this column count, a float32 Gram matrix and iterative refinement cost less than a float64 Gram matrix.
_MIN_MIXED_PRECISION_COLUMNS = 180
_MAX_SPARSE_QR_FLOPS = 2e10


class DesignProfile(Protocol):
    """The attributes of a design matrix that determine costs."""

    @property
    def row_count(self) -> int: ...
    @property
    def column_count(self) -> int: ...
    @property
    def is_dense(self) -> bool: ...
    @property
    def is_in_memory(self) -> bool: ...
    @property
    def pass_cost(self) -> float: ...
    @property
    def gram_row_cost(self) -> float: ...
    @property
    def max_hessian_entries(self) -> float: ...


def select_least_squares_solvers(
    design: DesignProfile, output_count: int, penalty_count: int
) -> tuple[LeastSquaresSolverName, ...]:
    """Select the solvers for least squares with `output_count` targets and `penalty_count` penalties."""
    row_count, column_count = design.row_count, design.column_count
    # Each partition would send its augmented Gram matrix or R factor.
    if not design.is_in_memory and (column_count + 1 + output_count) ** 2 > design.max_hessian_entries:
        return ("conjugate_gradient",)
    if not design.is_dense:
        if _is_factorization_expensive(design, 3000):
            return ("conjugate_gradient",)
        return "cholesky", "qr" if row_count * column_count**2 < _MAX_SPARSE_QR_FLOPS else "conjugate_gradient"
    if design.is_in_memory and column_count > row_count:
        return ("dual_cholesky",)
    # Refinement takes passes over the data for each target and penalty.
    is_single_problem = design.is_in_memory and output_count == penalty_count == 1
    if is_single_problem and row_count > 4 * column_count >= 4 * _MIN_MIXED_PRECISION_COLUMNS:
        return "mixed_cholesky", "cholesky", "qr"
    return "cholesky", "qr"


def select_linear_svm_solvers(design: DesignProfile, is_smooth: bool, tol: float) -> tuple[LinearSvmSolverName, ...]:
    """Select the solvers for a linear SVM with the squared hinge (`is_smooth`) or the hinge loss."""
    if not design.is_in_memory:
        return ("newton" if is_smooth else "smoothing",)
    primal_solver: LinearSvmSolverName = "newton" if is_smooth else "augmented_lagrangian"
    if not design.is_dense:
        return ("coordinate_descent" if _is_factorization_expensive(design, 200) else primal_solver,)
    # Coordinate descent is fastest where few rows are support vectors, but it converges only linearly. It is tried
    # where the Hessian is expensive, the tolerance is moderate, and a failed attempt costs little.
    is_hessian_expensive = design.row_count * design.column_count**2 > 1e6
    is_attempt_cheap = 2 * design.column_count >= design.row_count or design.pass_cost < 1e5
    if is_hessian_expensive and is_attempt_cheap and tol >= 1e-6:
        return "coordinate_descent", primal_solver
    return (primal_solver,)


def _is_factorization_expensive(design: DesignProfile, pass_count: int) -> bool:
    return design.column_count**3 > max(1e8, pass_count * design.pass_cost)


class HessianPlan(NamedTuple):
    """An approximation of the Hessian: its structure, the number of rows that it samples, and its cost."""

    structure: Literal["full", "block_diagonal", "diagonal"]
    sample_size: int
    cost: float


def select_hessian_plan(design: DesignProfile, output_count: int, budget: float, oversampling: float) -> HessianPlan:
    """Select the most accurate approximation within `budget`. `oversampling` multiplies the sample size."""
    block_order = design.column_count + 1
    order = block_order * output_count
    row_cost = design.gram_row_cost * (0.6 if design.is_dense else 1)
    # A sample would miss the rare columns of sparse data.
    min_sample_size = (8 + 4 * output_count) * block_order if design.is_dense else design.row_count
    affordable_sample_size = min(300 * block_order, design.pass_cost / (2 * row_cost * output_count**0.8))
    sample_size = int(min(design.row_count, oversampling * max(min_sample_size, affordable_sample_size)))

    full_cost = _GRAM_OVERHEAD + sample_size * row_cost * output_count**1.8 + 8 * order**2 + order**3 / 100
    plan = HessianPlan("full", sample_size, full_cost)
    if order**2 < design.max_hessian_entries and plan.cost <= budget:
        return plan
    if output_count > 1:
        block_cost = _GRAM_OVERHEAD + sample_size * row_cost + 4 * block_order**2 + block_order**3 / 100
        plan = HessianPlan("block_diagonal", sample_size, output_count * (block_cost + 10 * design.row_count))
    # Dense columns are nearly always correlated, which makes the diagonal a poor preconditioner for them.
    if order * block_order < design.max_hessian_entries and plan.cost <= budget * (5 if design.is_dense else 1):
        return plan
    if design.is_dense and oversampling > 1:
        return select_hessian_plan(design, output_count, budget, max(1.0, min(oversampling, 64) / 2))
    return HessianPlan("diagonal", design.row_count, _GRAM_OVERHEAD + 4 * design.pass_cost)


def estimate_newton_iteration_cost(design: DesignProfile, output_count: int) -> float:
    """Estimate the cost of one evaluation of the loss and its gradient, and of the update that follows it."""
    vector_cost = 8 * output_count * (design.row_count + 4 * design.column_count)
    return _NEWTON_OVERHEAD + design.pass_cost * (2 + output_count) / 3 + vector_cost


def should_use_float32_hessian(design: DesignProfile, output_count: int) -> bool:
    return design.is_dense and design.row_count * design.gram_row_cost * output_count > 2e5


def should_solve_subset_first(design: DesignProfile, output_count: int, stride: int) -> bool:
    """Return whether Newton's method gains from first solving for one row in every `stride`."""
    has_enough_rows = design.row_count >= 12 * stride * (design.column_count + output_count)
    # The passes over the subset must save more than its iterations add in overhead.
    return has_enough_rows and estimate_newton_iteration_cost(design, output_count) > stride / 2 * _NEWTON_OVERHEAD


def should_screen_rows(design: DesignProfile) -> bool:
    """Return whether a pass is expensive enough to justify copying the rows near an SVM's margin."""
    return design.pass_cost > 300_000


def should_parallelize_classes(design: DesignProfile) -> bool:
    """Return whether one-vs-rest problems gain from threads. Small ones mostly contend for the GIL."""
    return design.pass_cost > 20_000


def select_epoch_count(design: DesignProfile, active_count: int) -> int:
    """Select how many epochs coordinate descent runs over `active_count` rows between two full passes."""
    interval = min(max(3 * design.pass_cost, 2e5), 2e8)
    return max(1, min(200, round(interval * design.row_count / (design.pass_cost * max(1, active_count)))))


def should_solve_exactly(design: DesignProfile) -> bool:
    """Return whether an iteration takes only microseconds, so that a loose tolerance would save nothing."""
    return design.row_count * design.column_count <= 10_000


def select_elastic_net_solver(
    design: DesignProfile, target_count: int, penalty_count: int
) -> Literal["gram", "proximal_newton"]:
    """Select the Gram matrix of all columns if it costs less than the passes that working sets would take."""
    order, solve_count = design.column_count + 1 + target_count, target_count * penalty_count
    gram_cost = design.row_count * design.gram_row_cost + solve_count * (20 * order**2 + order**3 / 100)
    is_affordable = gram_cost <= (18 + 6 * solve_count) * (design.pass_cost + _NEWTON_OVERHEAD)
    return "gram" if is_affordable and order**2 <= design.max_hessian_entries else "proximal_newton"


def select_working_set_size(design: DesignProfile, support_size: int) -> int:
    """Select the maximum size of the next working set. Sparse columns cost little relative to a pass."""
    return max(100, 2 * support_size) if design.is_dense else max(1000, 4 * support_size)


def select_working_set_hessian(
    design: DesignProfile, output_count: int, column_count: int, size: int, epoch_count: int, oversampling: float
) -> HessianPlan | None:
    """Select the Hessian for `size` coefficients in `column_count` columns, or None if epochs over those cost less.

    `epoch_count` is the number of epochs that the last such solve took, which grows with the condition number.
    """
    order, fraction = output_count * (column_count + 1), (column_count + 1) / (design.column_count + 1)
    if order**2 > design.max_hessian_entries:
        return None
    if design.is_dense:
        row_cost, epoch_cost = 10 + 0.8 * order + order**2 / 45, 0.4 * size * design.row_count
        sample_size = int(min(design.row_count, oversampling * max(20 * order, design.pass_cost / row_cost)))
    else:
        # The selected columns tend to be the densest. A sample would miss the rare ones.
        row_cost, sample_size = design.gram_row_cost * fraction**0.3 * output_count**2, design.row_count
        epoch_cost = design.pass_cost * fraction**0.2 * (1 + size) / (1 + column_count)
    cost = _GRAM_OVERHEAD + sample_size * row_cost + 8 * order**2 + size**3 / 50
    # Dense columns are nearly always correlated, and copying them costs as much as many epochs.
    expected_epochs = (40 if design.is_dense else 12) + output_count + 2 * epoch_count
    if design.is_in_memory and cost > expected_epochs * (epoch_cost + _NEWTON_OVERHEAD / 2):
        return None
    return HessianPlan("full", sample_size, cost)


def should_store_full_hessian(design: DesignProfile, spent_cost: float) -> bool:
    """Return whether blocks of a constant Hessian, at `spent_cost` so far, have cost as much as all of it would."""
    entry_count = (design.column_count + 1) ** 2
    full_cost = design.row_count * design.gram_row_cost + 8 * entry_count
    # The blocks of a sparse matrix can cost far less than their estimate, whereas the whole misses the CPU cache.
    is_reliable = design.is_dense or not design.is_in_memory
    return is_reliable and entry_count <= design.max_hessian_entries and full_cost <= spent_cost


def is_descent_memory_bound(design: DesignProfile, batch_size: int) -> bool:
    """Return whether epochs are bound by memory traffic, and their sampling noise far exceeds float32 rounding."""
    return design.is_dense and design.pass_cost > 2e6 and batch_size < design.row_count


def select_kernel_svm_solver(
    *, class_count: int, row_count: int, max_pair_size: int, path_length: int, has_lazy_rows: bool, cache_bytes: float
) -> Literal["batched_smo", "decomposition"]:
    """Select batched SMO where Python overhead would dominate the solve of each pair of classes.

    `max_pair_size` is the row count of the two largest classes, and `path_length` the number of values of C. Batched
    SMO takes at most 2,048 rows per pair, and fewer on a path, where a large C is likely to need shrinking. Without
    lazily computed kernel rows, it needs the full float64 kernel matrix.
    """
    if has_lazy_rows:
        is_small = max_pair_size <= (2048 if path_length == 1 else 800)
    else:
        is_small = max_pair_size <= 200 and 8 * row_count**2 <= cache_bytes
    return "batched_smo" if class_count > 2 and is_small else "decomposition"


def select_kernel_cache_rows(
    *, row_count: int, itemsize: int, value_cost: float, cache_bytes: float, is_reused: bool
) -> int:
    """Select how many kernel matrix rows to cache, for kernel values that cost `value_cost` nanoseconds each.

    Above 2.5 ns, reading a value is faster than recomputing it. Reuse by several solves lowers that to 0.6 ns, up to
    9,000 rows, where page faults outweigh the gain. A partial cache leaves a quarter of `cache_bytes` to submatrices.
    """
    max_rows = int(cache_bytes / (row_count * itemsize))
    is_complete = max_rows >= row_count
    if value_cost < (0.6 if is_reused and is_complete and row_count < 9000 else 2.5):
        return 0
    return row_count if is_complete else 3 * max_rows // 4


def should_cache_pairwise_values(*, row_count: int, itemsize: int, value_cost: float, cache_bytes: float) -> bool:
    """Return whether a sweep should store all pairwise products or distances: they cost 3 ns or more each, and fit."""
    return value_cost >= 3 and row_count**2 * itemsize <= cache_bytes


def select_kernel_ridge_iterations(row_count: int, system_count: int, penalty_count: int) -> int:
    """Return how many conjugate gradient iterations cost as much as one Cholesky factorization per penalty."""
    factorization_cost = row_count**3 / 100 + 4 * row_count**2
    iteration_cost = _NEWTON_OVERHEAD + row_count**2 * (0.3 + system_count / 20)
    return int(penalty_count * factorization_cost / iteration_cost) if row_count >= 500 else 0
