"""The fitted kernel, as plain arrays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from scipy import sparse

from fitdoctor.numerics.kernels.landmarks import clip_extreme_values, project_rows
from fitdoctor.numerics.runtime.threads import check_cancelled, parallel_map_ranges
from fitdoctor.numerics.solvers.learned_kernel.backend import CPU_BACKEND, ArrayBackend

# In interquartile ranges. For a normal distribution, this is four standard deviations.
_MAX_SCALED_VALUE = 3.0


class LearnedKernel(NamedTuple):
    """The map from a row x to exp(-|scale_rows(x) @ projection - landmark| ** 1.5), for each landmark."""

    center: ndarray
    scale: ndarray
    # Of shape (features, rank), or (features,) for a diagonal metric.
    projection: ndarray
    # Already scaled and projected.
    landmarks: ndarray

    def iter_blocks(self, X: Any, backend: ArrayBackend) -> Iterator[tuple[slice, Any]]:
        """Yield consecutive ranges of the rows of X, each with its kernel values as an array of `backend`."""
        center, scale, projection, landmarks = (backend.to_device(array, np.float64) for array in self)
        block_size = max(1, backend.block_entries // max(len(landmarks), X.shape[1]))
        for start in range(0, X.shape[0], block_size):
            check_cancelled()
            rows = slice(start, start + block_size)
            scaled = scale_rows(backend.to_device(to_dense(X[rows]), np.float64), center, scale)
            yield rows, backend.compute_kernel(project_rows(scaled, projection), landmarks)

    def multiply(self, X: Any, coefficients: ndarray, backend: ArrayBackend = CPU_BACKEND) -> ndarray:
        """Return K(X, landmarks) @ coefficients, for a finite array or CSR matrix X."""
        out = np.empty((X.shape[0], coefficients.shape[1]))
        coefficients = backend.to_device(coefficients, np.float64)

        def multiply_range(start: int, stop: int) -> None:
            for rows, values in self.iter_blocks(X[start:stop], backend):
                out[start:stop][rows] = backend.to_host(values @ coefficients)

        parallel_map_ranges(multiply_range, len(out), backend.estimate_row_cost(*coefficients.shape))
        return out


def to_dense(X: Any) -> ndarray:
    return X.toarray() if sparse.issparse(X) else X


def compute_scaling(X: ndarray) -> tuple[ndarray, ndarray]:
    """Return a robust center and scale for each column. Neither depends on its four most extreme values.

    The scale is the interquartile range, or the range of an indicator. It is 0 for a constant column.
    """
    clipped = clip_extreme_values(X)
    columns = np.sort(clipped.T)
    low, lower_tail, lower, upper, upper_tail, high = np.quantile(columns, [0, 0.05, 0.25, 0.75, 0.95, 1], axis=1)
    is_indicator = np.all((clipped == low) | (clipped == high), axis=0)
    scale = np.where(upper > lower, np.maximum(upper - lower, (upper_tail - lower_tail) / 10), 2 * clipped.std(axis=0))
    scale = np.where(is_indicator, high - low, scale)
    return clipped.clip(lower, upper).mean(axis=0), scale


def scale_rows(X: Any, center: Any, scale: Any) -> Any:
    """Standardize the columns, and clip them smoothly to within `_MAX_SCALED_VALUE` of 0."""
    with np.errstate(over="ignore"):
        scaled = ((X - center) / scale).clip(-1e100, 1e100)
    return scaled / (1 + (scaled / _MAX_SCALED_VALUE) ** 2) ** 0.5
