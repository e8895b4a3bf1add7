import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVR

from fitdoctor.numerics.kernels.functions import GaussianKernel
from fitdoctor.numerics.kernels.matrix import KernelMatrix
from fitdoctor.numerics.solvers.kernel_svm import decomposition
from fitdoctor.numerics.solvers.kernel_svm.decomposition import DualProblem, Float64Fallback, solve_dual_path


@pytest.mark.parametrize("row_count", [80, 1200])
def test_solve_dual_path_with_l1_term_matches_libsvm(row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    y, epsilon, Cs = np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=row_count), 0.2, [1.0, 0.01, 0.1]
    kernel, problem = GaussianKernel(1 / 3), DualProblem(y, -np.ones(row_count), np.ones(row_count), epsilon)
    matrix = KernelMatrix(kernel.make_inputs([X], np.float64)[0], kernel.transform, cache_bytes=0)
    solutions = solve_dual_path(matrix, problem, Cs, 1e-5, -1, Float64Fallback(0.0, matrix.take))
    for C, solution in zip(Cs, solutions, strict=True):
        coefficients, intercept = solution.coefficients[:-1], solution.coefficients[-1]
        expected = SVR(C=C, epsilon=epsilon, gamma=1 / 3, tol=1e-6).fit(X, y).predict(X)
        assert solution.converged
        assert_allclose(rbf_kernel(X) @ coefficients + intercept, expected, atol=1e-3)


@pytest.mark.parametrize("rows_per_pool_row", [3, 12])
def test_pooled_working_sets_meet_the_kkt_conditions(rows_per_pool_row, monkeypatch):
    monkeypatch.setattr(decomposition, "_ROWS_PER_POOL_ROW", rows_per_pool_row)
    monkeypatch.setattr(decomposition, "_MAX_UNPOOLED_SIZE", 1000)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2500, 3))
    y, kernel = np.sign(X[:, 0] * X[:, 1] + 0.3 * rng.normal(size=2500)), GaussianKernel(1 / 3)
    problem = DualProblem(y, np.minimum(y, 0), np.maximum(y, 0))
    matrix = KernelMatrix(kernel.make_inputs([X], np.float64)[0], kernel.transform, cache_bytes=0)
    [solution] = solve_dual_path(matrix, problem, [1.0], 1e-4, -1, Float64Fallback(0.0, matrix.take))
    coefficients = solution.coefficients[:-1]
    gradient = y - rbf_kernel(X) @ coefficients
    assert abs(coefficients.sum()) < 1e-9
    assert gradient[coefficients < problem.upper].max() - gradient[coefficients > problem.lower].min() < 1.01e-4
