"""Dense points in GPU memory, as a `KernelInput`.

The points are uploaded once, and every subset is a list of indices into them. Solvers and predictions are unchanged:
they run on the host, and exchange only indices, coefficients and results with the GPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from fitdoctor.numerics.gpu import transfers
from fitdoctor.numerics.gpu.microkernels import Operand, get_table_width, launch_products, launch_values
from fitdoctor.numerics.gpu.transfers import PinnedBuffer, TermBuffer
from fitdoctor.numerics.kernels.inputs import DenseInput, KernelInput
from fitdoctor.numerics.kernels.microkernels import KernelTransform
from fitdoctor.numerics.runtime.jit import jit_with_gil
from fitdoctor.numerics.runtime.threads import check_cancelled

# The kernel values in one transfer, which bounds the GPU memory and the page-locked memory of a thread.
_MAX_TRANSFER_VALUES = 2**22
# The kernel values in one launch, which cannot be interrupted.
_MAX_LAUNCH_VALUES = 2**35


@dataclass(eq=False)
class CudaInput(KernelInput):
    """The rows `indices` of a table on the GPU. The module `microkernels` describes `table` and `offsets`."""

    table: Tensor
    offsets: Tensor
    # On the host, for each row of `table`.
    magnitudes: ndarray
    indices: ndarray
    is_on_gpu = True
    # Recomputing a value is always faster than reading it from a cache on the host.
    value_cost = 0.01

    def __post_init__(self) -> None:
        self.dtype = self.magnitudes.dtype

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: ndarray) -> "CudaInput":
        return CudaInput(self.table, self.offsets, self.magnitudes, _take_indices(self.indices, rows))

    def compute_magnitudes(self) -> ndarray:
        return self.magnitudes[self.indices]

    @cached_property
    def _operand(self) -> Operand:
        """The operand for repeated use, from any thread."""
        with transfers.use_thread_stream():
            return self._make_operand()

    def _make_operand(self, rows: slice = slice(None)) -> Operand:
        indices = self.indices[rows]
        return Operand(self.table, self.offsets, transfers.copy_to_gpu(indices), len(indices))

    def add_products(self, left: "CudaInput", transform: KernelTransform, coefficients: ndarray, out: ndarray) -> None:
        if not out.size:
            return
        right, sums = self._operand, transfers.get_thread_buffer(PinnedBuffer, out.size, torch.float64)
        for rows in _split_rows(len(left), _MAX_LAUNCH_VALUES // out.size):
            row_count = rows.stop - rows.start
            with transfers.use_thread_stream():
                terms = transfers.get_thread_buffer(TermBuffer, len(out) * row_count, self.table.dtype)
                indices, weights = terms.upload(left.indices[rows], coefficients[:, rows])
                operand = Operand(left.table, left.offsets, indices, row_count)
                launch_products(operand, right, transform, len(out), weights, sums.tensor)
            _add_matrix(sums.array[: out.size].reshape(out.shape), out)

    def allocate_block_buffer(self, max_size: int) -> tuple[PinnedBuffer, PinnedBuffer]:
        return PinnedBuffer(max_size, torch.int64), PinnedBuffer(max_size**2, self.table.dtype)

    def compute_block(self, transform: KernelTransform, buffer: tuple[PinnedBuffer, PinnedBuffer]) -> ndarray:
        (indices, values), size = buffer, len(self)
        transfers.copy_flattened(self.indices, indices.array)
        operand = Operand(self.table, self.offsets, indices.tensor, size)
        with transfers.use_thread_stream():
            launch_values(operand, operand, transform, values.tensor)
        return values.array[: size**2].reshape(size, size)

    def store_values(
        self, left: "CudaInput", transform: KernelTransform, out: ndarray, out_rows: ndarray | None
    ) -> None:
        for rows in _split_rows(len(left) * bool(len(self)), _MAX_TRANSFER_VALUES // max(1, len(self))):
            values = PinnedBuffer((rows.stop - rows.start, len(self)), self.table.dtype)
            with transfers.use_thread_stream():
                launch_values(left._make_operand(rows), self._make_operand(), transform, values.tensor)
            out[rows if out_rows is None else out_rows[rows]] = values.array

    def store_projected_values(
        self, left: "CudaInput", transform: KernelTransform, projection: ndarray, out: ndarray
    ) -> None:
        with transfers.use_thread_stream():
            matrix = transfers.copy_to_gpu(projection)
        for rows in _split_rows(len(left), _MAX_TRANSFER_VALUES // len(self)):
            features = PinnedBuffer((rows.stop - rows.start, out.shape[1]), torch.float64)
            with transfers.use_thread_stream():
                features.tensor.copy_(self.compute_device_values(left, transform, rows) @ matrix, non_blocking=True)
            out[rows] = features.array

    def compute_device_values(self, left: "CudaInput", transform: KernelTransform, rows: slice = slice(None)) -> Tensor:
        """Return K(left[rows], self) in GPU memory, computed on the current stream."""
        values = self.table.new_empty((len(left.indices[rows]), len(self)))
        launch_values(left._make_operand(rows), self._make_operand(), transform, values)
        return values


@jit_with_gil
def _take_indices(indices: ndarray, rows: ndarray) -> ndarray:
    selected = np.empty(len(rows), indices.dtype)
    for position in range(len(rows)):
        selected[position] = indices[rows[position]]
    return selected


@jit_with_gil
def _add_matrix(values: ndarray, out: ndarray) -> None:
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            out[row, column] += values[row, column]


def upload_points(points: DenseInput) -> CudaInput:
    """Copy `points` to the GPU."""
    column_count = points.values.shape[1] - 2 * points.is_distance
    shape, magnitudes = (len(points), get_table_width(column_count)), points.compute_magnitudes()
    with transfers.use_thread_stream():
        offsets = transfers.copy_to_gpu(-magnitudes if points.is_distance else np.zeros_like(magnitudes))
        try:
            table = offsets.new_zeros(shape)
        except torch.OutOfMemoryError:
            size = f"{prod(shape) * points.dtype.itemsize / 1e9:,.1f} GB"
            raise MemoryError(f"X would take {size} of GPU memory, which is not free. Use device='cpu'.") from None
        for rows in _split_rows(len(points), _MAX_TRANSFER_VALUES // shape[1]):
            table[rows, :column_count] = transfers.copy_to_gpu(points.values[rows])[:, :column_count]
    return CudaInput(table, offsets, magnitudes, np.arange(len(points)))


def _split_rows(row_count: int, max_size: int) -> Iterator[slice]:
    """Yield consecutive ranges of at most `max_size` rows, and check for cancellation before each."""
    for start in range(0, row_count, size := max(1, max_size)):
        check_cancelled()
        yield slice(start, min(start + size, row_count))
