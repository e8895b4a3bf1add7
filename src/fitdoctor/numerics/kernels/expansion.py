"""Kernel values between new rows and fixed vectors, such as support vectors or landmarks."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from numpy import ndarray
from scipy import sparse

from fitdoctor.numerics.kernels.functions import Kernel, NumericKernel
from fitdoctor.numerics.kernels.inputs import (
    CallableInput,
    DenseInput,
    KernelInput,
    compute_kernel_values,
)
from fitdoctor.numerics.runtime.arrays import as_read_only, make_strided_permutation
from fitdoctor.numerics.runtime.blas import add_product
from fitdoctor.numerics.runtime.jit import jit
from fitdoctor.numerics.runtime.memory import require_memory
from fitdoctor.numerics.runtime.threads import parallel_map, single_threaded_blas

# With no more vectors than this, float32 is not measurably faster.
_MAX_FLOAT64_VECTORS = 200
# Up to either limit, storing the kernel values is faster than one fused call per group.
_MAX_UNFUSED_ROWS, _MAX_UNFUSED_VALUES = 16, 50_000
# In nanoseconds. Short chunks balance well across threads, and their points stay in the CPU cache.
_MAX_CHUNK_COST = 2e6
_MAX_CHUNK_VALUES, _MAX_GPU_CHUNK_VALUES = 250_000, 16_000_000


class ReferenceVectors:
    """Fixed vectors that are prepared once for evaluation against any number of new rows."""

    def __init__(self, kernel: Kernel, vectors: Any, dtype: Any) -> None:
        self._kernel, self._vectors = kernel, vectors
        self._numeric_kernel: NumericKernel | None = None
        if isinstance(kernel, NumericKernel):
            self._center = kernel.compute_center(vectors)
            [self.points] = kernel.make_inputs([vectors], dtype, self._center)
            self._numeric_kernel = None if isinstance(self.points, CallableInput) else kernel
        else:
            [self.points] = kernel.make_inputs([vectors], dtype)

    def can_reuse_points(self, X: Any) -> bool:
        """Return whether X can be prepared separately. Strings, for example, need a joint vocabulary."""
        return self._numeric_kernel is not None and sparse.issparse(X) == sparse.issparse(self._vectors)

    def make_inputs(self, X: Any) -> Sequence[KernelInput]:
        """Return the points of the vectors and those of X."""
        if self._numeric_kernel and self.can_reuse_points(X):
            return self.points, self._numeric_kernel.make_input(X, self._center, self.points.dtype)
        return self._kernel.make_inputs([self._vectors, X], self.points.dtype)


class KernelExpansion:
    """The function from X to `coefficients[:, group] @ K(vectors[group], X)`, for consecutive groups of vectors.

    It uses float32 if a conservative bound on the error is below `2 * tol`. The bound does not depend on X, so a
    row is evaluated in the same precision in every batch.
    """

    def __init__(self, kernel: Kernel, vectors: Any, coefficients: ndarray, group_sizes: ndarray, tol: float) -> None:
        self._kernel, self._transform = kernel, kernel.transform
        self._coefficients = as_read_only(np.ascontiguousarray(coefficients, float))
        self._group_offsets = np.cumsum([0, *group_sizes], dtype=np.intp)
        dtype = np.float32 if vectors.shape[0] > _MAX_FLOAT64_VECTORS else np.float64
        self._references = ReferenceVectors(kernel, vectors, dtype)
        if self._references.points.dtype == np.float32 and not self._estimate_rounding_error() < 2 * tol:
            self._references = ReferenceVectors(kernel, vectors, np.float64)

    def __call__(self, X: Any) -> ndarray:
        """Return the sums, with shape (groups, rows of `coefficients`, rows of X)."""
        vectors, points = self._references.make_inputs(X)
        offsets = self._group_offsets
        sums = np.zeros((len(offsets) - 1, len(self._coefficients), len(points)))

        def add_group(group: int) -> None:
            # Interleaving coefficients of opposite signs keeps the float32 partial sums small.
            rows = offsets[group] + make_strided_permutation(offsets[group + 1] - offsets[group])
            points.add_products(vectors.take(rows), self._transform, self._coefficients[:, rows], sums[group])

        if len(points) > _MAX_UNFUSED_ROWS and len(vectors) * len(points) > _MAX_UNFUSED_VALUES:
            with single_threaded_blas():
                parallel_map(add_group, range(len(sums)))
            return sums
        # Dense tiles are vectorized along the right operand, whereas sparse tiles convert that operand to dense.
        if isinstance(vectors, DenseInput):
            values = compute_kernel_values(points, vectors, self._transform).T
        else:
            values = compute_kernel_values(vectors, points, self._transform)
        _multiply_groups(self._coefficients, np.ascontiguousarray(values, float), offsets, sums)
        return sums

    def _estimate_rounding_error(self) -> float:
        """Return the larger of two errors: the random sum over typical vectors, and that of the worst outlier."""
        kernel, magnitudes = self._kernel, self._references.points.compute_magnitudes()
        typical_error = kernel.estimate_rounding_error(kernel.get_typical_magnitude(magnitudes))
        max_error = kernel.estimate_rounding_error(float(magnitudes.max()))
        max_norm = np.linalg.norm(self._coefficients, axis=1).max()
        return max(typical_error * max_norm, max_error * np.abs(self._coefficients).max())


@jit
def _multiply_groups(coefficients: ndarray, values: ndarray, group_offsets: ndarray, out: ndarray) -> None:
    for group in range(len(out)):
        start, stop = group_offsets[group], group_offsets[group + 1]
        add_product(coefficients[:, start:stop], values[start:stop], 0.0, out[group])


def compute_kernel_features(kernel: Kernel, X: Any, landmarks: Any, projection: ndarray | None = None) -> ndarray:
    """Return K(X, landmarks) in float64, multiplied by the square matrix `projection` if there is one."""
    row_count, landmark_count = X.shape[0], landmarks.shape[0]
    description = f"Features for {row_count:,} rows and {landmark_count:,} landmarks"
    require_memory(8 * row_count * landmark_count, description, "Use fewer rows or a smaller n_landmarks.")
    references, out = ReferenceVectors(kernel, landmarks, np.float64), np.empty((row_count, landmark_count))
    joint_inputs = None if references.can_reuse_points(X) else references.make_inputs(X)
    row_cost = landmark_count * references.points.value_cost
    max_values = _MAX_GPU_CHUNK_VALUES if references.points.is_on_gpu else _MAX_CHUNK_VALUES
    chunk_size = max(64, min(max_values // landmark_count, int(_MAX_CHUNK_COST / row_cost)))
    if row_count > chunk_size:
        # With an even number of equal chunks, two threads finish together.
        chunk_size = ceil(row_count / (2 * ceil(row_count / chunk_size / 2)))

    def fill_chunk(start: int) -> None:
        stop = min(start + chunk_size, row_count)
        if joint_inputs:
            landmark_points, points = joint_inputs[0], joint_inputs[1].take(np.arange(start, stop))
        else:
            landmark_points, points = references.make_inputs(X[start:stop])
        if projection is None:
            compute_kernel_values(points, landmark_points, kernel.transform, out[start:stop])
        else:
            landmark_points.store_projected_values(points, kernel.transform, projection, out[start:stop])

    parallel_map(fill_chunk, range(0, row_count, chunk_size))
    return out
