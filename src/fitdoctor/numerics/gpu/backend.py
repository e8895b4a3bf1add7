"""The array operations of the learned kernel and of kernel ridge regression, on PyTorch tensors."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from fitdoctor.numerics.gpu import transfers
from fitdoctor.numerics.solvers.learned_kernel.backend import MIN_SQUARED_DISTANCE, ArrayBackend


class CudaBackend(ArrayBackend):
    """Tensors on the GPU. They are always float64, since a program can make PyTorch multiply float32 in TF32."""

    block_entries = 2**24

    def estimate_row_cost(self, landmark_count: int, output_count: int) -> float:
        # One thread keeps the GPU busy, and each further one would hold its own block.
        return 0.0

    def to_device(self, array: ndarray, dtype: Any) -> Tensor:
        return transfers.copy_to_gpu(array).double()

    def to_host(self, array: Tensor) -> ndarray:
        return array.cpu().numpy()

    def compute_kernel(self, left: Tensor, right: Tensor) -> Tensor:
        return _compute_squared_distances(left, right).pow_(0.75).neg_().exp_()

    def compute_kernel_with_derivatives(self, points: Tensor) -> tuple[Tensor, Tensor]:
        values, squared_distances = self.compute_kernel(points, points), _compute_squared_distances(points, points)
        return values, torch.where(squared_distances > MIN_SQUARED_DISTANCE, values / squared_distances**0.25, 0)

    def solve(self, matrix: Tensor, diagonal: Any, rhs: Tensor) -> Tensor:
        shifted = matrix.clone()
        shifted.diagonal().add_(diagonal)
        factor, status = torch.linalg.cholesky_ex(shifted)
        if status:
            raise np.linalg.LinAlgError(f"The penalized kernel matrix of order {len(matrix)} is not positive definite.")
        return torch.cholesky_solve(rhs, factor)


CUDA_BACKEND = CudaBackend()
# PyTorch loads its linear algebra library on first use, which fails if several threads do so at once.
torch.linalg.cholesky_ex(transfers.copy_to_gpu(np.eye(1)))


def _compute_squared_distances(left: Tensor, right: Tensor) -> Tensor:
    values = torch.addmm(right.square().sum(1), left, right.T, alpha=-2)
    return values.add_(left.square().sum(1, keepdim=True)).clamp_(min=0)
