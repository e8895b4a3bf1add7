"""The `device` parameter: whether a GPU can be used, and the implementations that it selects.

PyTorch is optional and takes seconds to import, so it is imported inside functions. Python 3.12 has no `lazy import`.
"""

import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

from numpy import ndarray

from fitdoctor.errors import InputError
from fitdoctor.numerics.kernels.inputs import Upload
from fitdoctor.numerics.solvers.kernel_ridge import solve_kernel_ridge
from fitdoctor.numerics.solvers.learned_kernel.backend import CPU_BACKEND, ArrayBackend

DEVICES = ("cpu", "cuda")
# The first architecture with TF32 matrix instructions.
_MIN_COMPUTE_CAPABILITY = (8, 0)


@cache
def find_cuda_error() -> str | None:
    """Return why no GPU can be used, or None if one can."""
    if not (find_spec("torch") and find_spec("triton")):
        return 'PyTorch or Triton is not installed (`pip install ".[gpu]"` in the fitdoctor clone, on Linux)'
    import torch

    with warnings.catch_warnings(action="ignore"):
        if not (torch.version.cuda and torch.cuda.is_available()):
            return f"PyTorch {torch.__version__} finds none (check the driver with `nvidia-smi`)"
    if torch.cuda.get_device_capability(0) < _MIN_COMPUTE_CAPABILITY:
        return f"the {torch.cuda.get_device_name(0)} has a compute capability below 8.0"
    return None


def require_device(device: str) -> None:
    """Raise InputError unless `device` is one of `DEVICES` and can be used."""
    if device not in DEVICES:
        raise InputError(f"device must be 'cpu' or 'cuda', not {device!r}.")
    if device == "cuda" and (error := find_cuda_error()):
        raise InputError(f"device 'cuda' requires an NVIDIA GPU, but {error}. Use device 'cpu' to run without one.")


def get_upload(device: str) -> Upload | None:
    """Return the function that copies points to `device`. Without a GPU it is None, so that a model still predicts."""
    if device != "cuda" or find_cuda_error():
        return None
    from fitdoctor.numerics.gpu.inputs import upload_points

    return upload_points


def get_array_backend(device: str) -> ArrayBackend:
    """Return the array operations of `device`. Without a GPU they are the CPU's, so that a model still predicts."""
    if device != "cuda" or find_cuda_error():
        return CPU_BACKEND
    from fitdoctor.numerics.gpu.backend import CUDA_BACKEND

    return CUDA_BACKEND


def get_kernel_ridge_solver(device: str) -> Callable[..., ndarray]:
    """Return `solve_kernel_ridge`, or its equivalent on the GPU."""
    if device != "cuda":
        return solve_kernel_ridge
    from fitdoctor.numerics.gpu.kernel_ridge import solve_kernel_ridge_on_gpu

    return solve_kernel_ridge_on_gpu
