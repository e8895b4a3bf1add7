"""The array operations that take nearly all the time of a fit.

The rest of the package applies only arithmetic operators, `@`, `.T`, `.sum` and slices to a backend's arrays. To run
on another array library, subclass `ArrayBackend`.
"""

from typing import Any

import numpy as np
from numpy import ndarray
from scipy.linalg import get_lapack_funcs

from fitdoctor.numerics.runtime.blas import factorize_cholesky
from fitdoctor.numerics.runtime.intrinsics import LOG2_E, exp2
from fitdoctor.numerics.runtime.jit import jit
from fitdoctor.numerics.runtime.threads import parallel_map_ranges

# Smaller squared distances are mostly rounding error in float32.
MIN_SQUARED_DISTANCE = 1e-5
# In nanoseconds.
_VALUE_COST = 2.0


class ArrayBackend:
    """NumPy arrays on the CPU."""

    # The number of kernel values that a pass over the rows computes at once.
    block_entries = 1_000_000

    def estimate_row_cost(self, landmark_count: int, output_count: int) -> float:
        """Return the nanoseconds of one core to compute a row of kernel values and multiply it by a matrix."""
        return landmark_count * (_VALUE_COST + output_count / 30)

    def to_device(self, array: ndarray, dtype: Any) -> Any:
        return np.ascontiguousarray(array, dtype)

    def to_host(self, array: Any) -> ndarray:
        return np.asarray(array, float)

    def compute_kernel(self, left: Any, right: Any) -> Any:
        """Return exp(-distance ** 1.5) between each row of `left` and each row of `right`."""
        return _evaluate_kernel(left, right, None)

    def compute_kernel_with_derivatives(self, points: Any) -> tuple[Any, Any]:
        """Return the kernel matrix K of `points`, and K / sqrt(distance), which is set to 0 for equal points."""
        derivatives = np.empty((len(points), len(points)), points.dtype)
        return _evaluate_kernel(points, points, derivatives), derivatives

    def solve(self, matrix: Any, diagonal: Any, rhs: Any) -> Any:
        """Solve (matrix + diag(diagonal)) @ x = rhs by Cholesky factorization. `diagonal` may be a scalar."""
        shifted = matrix.copy()
        shifted.flat[:: len(matrix) + 1] += diagonal
        if not factorize_cholesky(shifted.T):
            raise np.linalg.LinAlgError(f"The penalized kernel matrix of order {len(matrix)} is not positive definite.")
        return get_lapack_funcs("potrs", [shifted])(shifted.T, rhs, lower=True)[0]


CPU_BACKEND = ArrayBackend()


def _evaluate_kernel(left: ndarray, right: ndarray, derivatives: ndarray | None) -> ndarray:
    values = (-2 * left) @ right.T
    left_norms, right_norms = np.einsum("ij,ij->i", left, left), np.einsum("ij,ij->i", right, right)
    constants = np.array([0, -LOG2_E, MIN_SQUARED_DISTANCE], values.dtype)

    def transform_rows(start: int, stop: int) -> None:
        rows = slice(start, stop)
        row_derivatives = None if derivatives is None else derivatives[rows]
        _transform_products(values[rows], left_norms[rows], right_norms, constants, row_derivatives)

    parallel_map_ranges(transform_rows, len(left), _VALUE_COST * len(right))
    return values


@jit
def _transform_products(
    values: ndarray, left_norms: ndarray, right_norms: ndarray, constants: ndarray, derivatives: ndarray | None
) -> None:
    """Replace -2 x . z by the kernel value. Literals in place of `constants` would promote float32 to float64."""
    zero, exponent_scale, min_squared_distance = constants[0], constants[1], constants[2]
    for row in range(len(values)):
        left_norm = left_norms[row]
        for column in range(len(right_norms)):
            squared_distance = values[row, column] + left_norm + right_norms[column]
            distance = np.sqrt(squared_distance if squared_distance > zero else zero)
            root = np.sqrt(distance)
            values[row, column] = value = exp2(exponent_scale * distance * root)
            if derivatives is not None:
                derivatives[row, column] = value / root if squared_distance > min_squared_distance else zero
