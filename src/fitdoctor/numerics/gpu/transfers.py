"""Copies between the host and the GPU, and one CUDA stream per thread, so that concurrent fits overlap.

Nearly every PyTorch call releases the GIL, which is slow while other threads wait for it. A solver's iterations
therefore reuse their buffers, and fill them in compiled code.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from fitdoctor.numerics.runtime.jit import jit_with_gil

# Not the current device, which differs between threads. CUDA_VISIBLE_DEVICES selects the card.
DEVICE = "cuda:0"


class PinnedBuffer:
    """Page-locked host memory, as a tensor and as an array. Kernels can access it directly, which saves a copy."""

    def __init__(self, shape: int | tuple[int, ...], dtype: torch.dtype) -> None:
        self.tensor = torch.empty(shape, dtype=dtype, pin_memory=True)
        self.array = self.tensor.numpy()


class TermBuffer:
    """The row indices and the coefficients of a sum, which reach the GPU in one copy."""

    def __init__(self, capacity: int, dtype: torch.dtype) -> None:
        self._host = PinnedBuffer((2, capacity), torch.int64).tensor
        self._device = torch.empty_like(self._host, device=DEVICE)
        self._host_views = self._host[0].numpy(), self._host[1].view(dtype).numpy()
        self._device_views = self._device[0], self._device[1].view(dtype)

    def upload(self, indices: ndarray, coefficients: ndarray) -> tuple[Tensor, Tensor]:
        """Queue the copy, and return two flat tensors that start with `indices` and `coefficients`."""
        copy_flattened(indices, self._host_views[0])
        copy_flattened(coefficients, self._host_views[1])
        self._device.copy_(self._host, non_blocking=True)
        return self._device_views


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stream = torch.cuda.Stream(DEVICE)
        self.buffers: dict[tuple[Any, int, torch.dtype], Any] = {}


_get_thread_state = cache(_ThreadState)


@contextmanager
def use_thread_stream() -> Iterator[None]:
    """Queue the block's work on this thread's stream, and wait for it at the end. Other threads can then read it."""
    with _get_thread_state().stream as stream:
        try:
            yield
        finally:
            stream.synchronize()


def get_thread_buffer[Buffer](
    buffer_type: Callable[[int, torch.dtype], Buffer], size: int, dtype: torch.dtype
) -> Buffer:
    """Return this thread's buffer of `buffer_type` for at least `size` elements."""
    buffers, capacity = _get_thread_state().buffers, 1 << max(11, (size - 1).bit_length())
    if (key := (buffer_type, capacity, dtype)) not in buffers:
        buffers[key] = buffer_type(capacity, dtype)
    return buffers[key]


@jit_with_gil
def copy_flattened(source: ndarray, destination: ndarray) -> None:
    """Copy `source` to the start of the vector `destination`."""
    for index, value in enumerate(source.flat):
        destination[index] = value


def copy_to_gpu(array: ndarray) -> Tensor:
    """Queue a copy of `array` to the GPU. The driver stages it before returning, so `array` may then change."""
    return torch.from_numpy(np.require(array, requirements=("C", "W"))).to(DEVICE, non_blocking=True)
