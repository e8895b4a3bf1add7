"""Kernel ridge regression by a float64 Cholesky factorization on the GPU. `solvers.kernel_ridge` states the problem."""

import threading
from contextlib import suppress

import numpy as np
import torch
from numpy import ndarray

from fitdoctor.numerics.gpu.backend import CUDA_BACKEND
from fitdoctor.numerics.gpu.inputs import CudaInput
from fitdoctor.numerics.gpu.transfers import use_thread_stream
from fitdoctor.numerics.kernels.functions import Kernel
from fitdoctor.numerics.kernels.microkernels import KernelTransform
from fitdoctor.numerics.runtime.threads import check_cancelled
from fitdoctor.numerics.solvers.kernel_ridge import solve_kernel_ridge

# Relative to the trace. With a smaller alpha, a singular matrix could pass the factorization through rounding errors.
_MIN_RELATIVE_ALPHA = 1e-14

# One factorization occupies the GPU, so concurrent folds would only multiply the memory.
_factorization_lock = threading.Lock()


def solve_kernel_ridge_on_gpu(
    kernel: Kernel, X: ndarray, weights: ndarray, targets: ndarray, alphas: ndarray
) -> ndarray:
    """Return the result of `solve_kernel_ridge`, which takes over if the matrix is singular or exceeds GPU memory."""
    [points] = kernel.make_inputs([X], np.float64)
    if isinstance(points, CudaInput):
        with _factorization_lock, use_thread_stream(), suppress(np.linalg.LinAlgError, torch.OutOfMemoryError):
            return _solve_systems(points, kernel.transform, np.sqrt(weights), targets, alphas)
    return solve_kernel_ridge(kernel, X, weights, targets, alphas)


def _solve_systems(
    points: CudaInput, transform: KernelTransform, scale: ndarray, targets: ndarray, alphas: ndarray
) -> ndarray:
    backend, solutions = CUDA_BACKEND, np.empty(targets.shape)
    device_scale = backend.to_device(scale, np.float64)
    matrix = points.compute_device_values(points, transform).mul_(device_scale).mul_(device_scale[:, None])
    if not alphas.min() > _MIN_RELATIVE_ALPHA * float(matrix.trace()):
        raise np.linalg.LinAlgError("alpha is negligible relative to the kernel matrix.")
    for alpha in set(alphas):
        check_cancelled()
        rhs = backend.to_device((targets[alphas == alpha] * scale).T, np.float64)
        solutions[alphas == alpha] = backend.to_host(backend.solve(matrix, alpha, rhs)).T
    return solutions * scale
