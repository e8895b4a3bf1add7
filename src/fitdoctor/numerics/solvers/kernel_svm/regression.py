"""The entry point for epsilon-insensitive support vector regression. The module `state` defines the dual problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter

from numpy import ndarray

from fitdoctor.numerics.kernels.functions import Kernel
from fitdoctor.numerics.kernels.matrix import KernelDataset
from fitdoctor.numerics.solvers.kernel_svm.decomposition import DualProblem
from fitdoctor.numerics.solvers.kernel_svm.paths import DualPathSolver, solve_for_each_kernel
from fitdoctor.numerics.solvers.solution import Solution


@dataclass(frozen=True)
class RegressionSolver:
    """Solves for the target `y`. The coefficient of sample i is bounded in magnitude by C * weights[i]."""

    y: ndarray
    weights: ndarray
    tol: float
    max_iter: int
    cache_bytes: float

    def solve(self, dataset: KernelDataset, settings: Sequence[tuple[Kernel, tuple[float, float]]]) -> list[Solution]:
        """Return the solution for each (kernel, (epsilon, C))."""
        return solve_for_each_kernel(self._solve_paths, dataset, settings, self.cache_bytes)

    def _solve_paths(self, dataset: KernelDataset, keys: list[tuple[float, float]]) -> list[Solution]:
        paths = [
            (DualProblem(self.y, -self.weights, self.weights, epsilon), [C for _, C in group])
            for epsilon, group in groupby(keys, itemgetter(0))
        ]
        # SMO adds epsilon to gradients in the precision of the kernel values, and the sum must resolve `tol`.
        max_epsilon, _ = max(keys)
        points, rounding_error = dataset.make_solver_input(self.tol / max(1, max_epsilon))
        solver = DualPathSolver(dataset, points, rounding_error, self.tol, self.max_iter, self.cache_bytes)
        return list(chain.from_iterable(solver.solve(paths)))
