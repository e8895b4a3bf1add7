"""Points in the memory layout that the microkernels require, and kernel evaluation between two sets of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeGuard

import numpy as np
from numpy import ndarray

from fitdoctor.numerics.design_matrix.centering import subtract_center
from fitdoctor.numerics.design_matrix.rows import SparseRows
from fitdoctor.numerics.kernels.microkernels import (
    DenseOperand,
    KernelTransform,
    LookupOperand,
    SparseOperand,
    add_panel_products,
    evaluate_tiles,
    pack_panels,
    store_panel_values,
)
from fitdoctor.numerics.runtime.arrays import as_read_only
from fitdoctor.numerics.runtime.blas import BLOCK_ROWS
from fitdoctor.numerics.runtime.jit import jit
from fitdoctor.numerics.runtime.threads import parallel_map_ranges, single_threaded_blas

# With more columns, computing kernel rows one at a time costs more than the skipped rows save.
_MAX_LAZY_COLUMNS = 96
# In nanoseconds per kernel value. Above it, BLAS computes a block faster than the panel microkernel.
_MAX_PANEL_VALUE_COST = 4.0
# In nanoseconds. A single tile that costs more is split, so that two threads can work on it.
_MAX_SERIAL_TILE_COST = 1e6
# In nanoseconds. BLAS runs smaller products on one thread anyway, and setting its thread count would take longer.
_MIN_BLAS_LIMIT_COST = 5e3

# Maps a range of right points to the left operand, the right operand, and the index of the latter's first point.
type OperandFactory = Callable[[int, int], tuple[Any, Any, int]]


class KernelInput(ABC):
    """A set of points that is prepared for kernel evaluation."""

    dtype: np.dtype
    # Nanoseconds of one core per kernel value.
    value_cost: float
    is_on_gpu = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: ndarray) -> "KernelInput":
        """Return the points with the indices `rows`."""

    @abstractmethod
    def compute_magnitudes(self) -> ndarray:
        """Return the scale of the terms in each point's pairwise values, which determines their rounding error."""

    @abstractmethod
    def add_products(self, left: Any, transform: KernelTransform, coefficients: ndarray, out: ndarray) -> None:
        """Add `coefficients @ K(left, self)` to the float64 matrix `out`."""

    @abstractmethod
    def store_values(self, left: Any, transform: KernelTransform, out: ndarray, out_rows: ndarray | None) -> None:
        """Write K(left, self) to `out[out_rows]`, or to `out` if `out_rows` is None."""

    def allocate_block_buffer(self, max_size: int) -> Any:
        """Return memory for `compute_block`, on any subset of up to `max_size` points."""
        return np.empty(max_size**2, self.dtype)

    def compute_block(self, transform: KernelTransform, buffer: Any) -> ndarray:
        """Return K(self, self) as a view of `buffer`."""
        return compute_kernel_values(self, self, transform, buffer[: len(self) ** 2].reshape(len(self), -1))

    def store_projected_values(self, left: Any, transform: KernelTransform, projection: ndarray, out: ndarray) -> None:
        """Write `K(left, self) @ projection` to `out`."""
        np.matmul(compute_kernel_values(left, self, transform), projection, out=out)


class HostInput(KernelInput):
    """Points in main memory, which `evaluate_tiles` evaluates."""

    tile_shape: tuple[int, int] = (128, 256)

    @abstractmethod
    def make_operand_factory(self, left: Any) -> OperandFactory:
        """Return the source of operands for `evaluate_tiles`, with these points on the right."""

    def add_products(self, left: Any, transform: KernelTransform, coefficients: ndarray, out: ndarray) -> None:
        coefficients = np.ascontiguousarray(coefficients, self.dtype)
        _run_tiles(left, self, transform, (coefficients, out, np.empty((0, 0), self.dtype), np.empty(0, np.intp)))

    def store_values(self, left: Any, transform: KernelTransform, out: ndarray, out_rows: ndarray | None) -> None:
        out_rows = np.arange(len(left)) if out_rows is None else out_rows
        _run_tiles(left, self, transform, (np.empty((0, 0), self.dtype), np.empty((0, 0)), out, out_rows))


@dataclass
class DenseInput(HostInput):
    """Centered dense points.

    With `is_distance`, a point x has the extra columns (-|x|^2 / 2, 1). Its inner product with a row of
    `get_partner_values()` is then -|x - z|^2 / 2.
    """

    values: ndarray
    is_distance: bool

    def __post_init__(self) -> None:
        self.dtype, column_count = self.values.dtype, self.values.shape[1]
        self.value_cost = (0.4 + column_count / 45) * self.dtype.itemsize / 4
        self.tile_shape = (128, 256) if column_count < 100 else (512, 256)

    @classmethod
    def from_array(cls, X: ndarray, center: ndarray, is_distance: bool, dtype: Any) -> "DenseInput":
        source = as_read_only(np.ascontiguousarray(X))
        values = np.empty((len(X), X.shape[1] + 2 * is_distance), dtype)
        parallel_map_ranges(
            lambda start, stop: _center_points(source[start:stop], center, values[start:stop]), len(X), 2 * X.shape[1]
        )
        return cls(values, is_distance)

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: ndarray) -> "DenseInput":
        return DenseInput(self.values.take(rows, axis=0), self.is_distance)

    def compute_magnitudes(self) -> ndarray:
        return -self.values[:, -2] if self.is_distance else np.einsum("ij,ij->i", self.values, self.values)

    def get_partner_values(self) -> ndarray:
        """Return `values` as the other operand of the product: for distances, with the extra columns swapped."""
        if not self.is_distance:
            return self.values
        swapped = self.values.copy()
        swapped[:, -2], swapped[:, -1] = 1, self.values[:, -2]
        return swapped

    @cached_property
    def panels(self) -> ndarray:
        return pack_panels(self.values, self.is_distance)

    def make_operand_factory(self, left: "DenseInput") -> OperandFactory:
        # `get_partner_values` copies, so it is applied to the smaller set.
        if len(left) < len(self):
            operands = (DenseOperand(left.get_partner_values()), DenseOperand(self.values), 0)
        else:
            operands = (DenseOperand(left.values), DenseOperand(self.get_partner_values()), 0)
        return lambda start, stop: operands

    def add_products(self, left: "DenseInput", transform: KernelTransform, coefficients: ndarray, out: ndarray) -> None:
        if len(coefficients) == 1 and len(self) >= BLOCK_ROWS:
            add_panel_products(self.values, left.panels, transform, self.value_cost, coefficients[0], out[0])
        else:
            super().add_products(left, transform, coefficients, out)

    def store_values(
        self, left: "DenseInput", transform: KernelTransform, out: ndarray, out_rows: ndarray | None
    ) -> None:
        if len(left) >= BLOCK_ROWS and left.value_cost < _MAX_PANEL_VALUE_COST:
            out_rows = np.arange(len(left)) if out_rows is None else out_rows
            store_panel_values(left.values, self.panels, transform, self.value_cost, out, out_rows)
        else:
            super().store_values(left, transform, out, out_rows)


# Copies points to a GPU.
type Upload = Callable[[DenseInput], KernelInput]


@jit
def _center_points(X: ndarray, center: ndarray, out: ndarray) -> None:
    for row in range(len(X)):
        squared_norm = 0.0
        for column in range(len(center)):
            out[row, column] = X[row, column] - center[column]
            squared_norm += np.float64(out[row, column]) ** 2
        if out.shape[1] > len(center):
            out[row, -2], out[row, -1] = -0.5 * squared_norm, 1


def supports_lazy_rows(points: KernelInput) -> TypeGuard[DenseInput]:
    """Return whether a `KernelBlock` can compute the kernel rows of `points` efficiently one at a time."""
    return isinstance(points, DenseInput) and points.values.shape[1] <= _MAX_LAZY_COLUMNS


@dataclass
class SparseInput(HostInput):
    """Centered sparse points."""

    operand: SparseOperand
    is_distance: bool
    tile_shape = (512, 128)

    def __post_init__(self) -> None:
        self.dtype = self.operand.values.dtype
        entries_per_row = len(self.operand.values) / max(1, len(self))
        entry_cost = 0.16 if self.operand.use_harmonic_mean else 0.06
        self.value_cost = (0.5 + entries_per_row * entry_cost) * self.dtype.itemsize / 4

    @classmethod
    def from_csr(
        cls, X: Any, center: ndarray, metric: Literal["inner_product", "euclidean", "chi2"], dtype: Any
    ) -> "SparseInput":
        """Prepare CSR rows.

        The chi-squared distance is evaluated as sum(x) + sum(z) - 4 * sum(x * z / (x + z)), which skips zeros.
        """
        rows = SparseRows.from_csr(subtract_center(X, center), dtype)
        indptr, indices, values = rows.indptr, rows.indices, rows.values
        offsets = np.zeros(X.shape[0], dtype)
        if metric == "chi2":
            # An explicitly stored 0 would give 0 / 0 against an absent entry.
            values = np.maximum(values, np.finfo(dtype).tiny ** 0.4)
            offsets[:] = -0.5 * _sum_rows(indptr, values)
        elif metric == "euclidean":
            offsets[:] = -0.5 * _sum_rows(indptr, np.square(values, dtype=float))
        operand = SparseOperand(
            indptr, as_read_only(indices), as_read_only(values), offsets, metric == "chi2", X.shape[1]
        )
        return cls(operand, metric != "inner_product")

    def __len__(self) -> int:
        return len(self.operand.offsets)

    def take(self, rows: ndarray) -> "SparseInput":
        indptr, indices, values = _take_sparse_rows(self.operand, rows)
        offsets = self.operand.offsets[rows]
        operand = self.operand._replace(
            indptr=indptr, indices=as_read_only(indices), values=as_read_only(values), offsets=offsets
        )
        return SparseInput(operand, self.is_distance)

    def compute_magnitudes(self) -> ndarray:
        return -self.operand.offsets if self.is_distance else _sum_rows(self.operand.indptr, self.operand.values**2)

    def make_operand_factory(self, left: "SparseInput") -> OperandFactory:
        return lambda start, stop: (left.operand, self.operand, 0)


@jit
def _sum_rows(indptr: ndarray, values: ndarray) -> ndarray:
    sums = np.zeros(len(indptr) - 1)
    for row in range(len(sums)):
        for entry in range(indptr[row], indptr[row + 1]):
            sums[row] += values[entry]
    return sums


@jit
def _take_sparse_rows(operand: SparseOperand, rows: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    indptr = np.zeros(len(rows) + 1, np.uint64)
    for index, row in enumerate(rows):
        indptr[index + 1] = indptr[index] + operand.indptr[row + 1] - operand.indptr[row]
    indices, values = np.empty(indptr[-1], np.uint32), np.empty(indptr[-1], operand.values.dtype)
    for index, row in enumerate(rows):
        for entry in range(indptr[index + 1] - indptr[index]):
            indices[indptr[index] + entry] = operand.indices[operand.indptr[row] + entry]
            values[indptr[index] + entry] = operand.values[operand.indptr[row] + entry]
    return indptr, indices, values


@dataclass
class LookupInput(HostInput):
    """Points whose pairwise values are stored in `table`, at the rows and columns `indices`."""

    table: ndarray
    indices: ndarray
    value_cost = 0.9
    tile_shape = (16, 2048)

    def __post_init__(self) -> None:
        self.dtype = self.table.dtype

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: ndarray) -> "LookupInput":
        return LookupInput(self.table, self.indices[rows])

    def compute_magnitudes(self) -> ndarray:
        return np.abs(self.table.diagonal()[self.indices])

    @cached_property
    def operand(self) -> LookupOperand:
        return LookupOperand(as_read_only(self.table), self.indices.astype(np.uint32))

    def make_operand_factory(self, left: "LookupInput") -> OperandFactory:
        operands = (left.operand, self.operand, 0)
        return lambda start, stop: operands


@dataclass
class CallableInput(HostInput):
    """Points whose pairwise values are `function(left.items, right.items)`, in float64."""

    function: Callable[[Any, Any], ndarray]
    items: Any
    value_cost: float
    dtype = np.dtype(np.float64)

    def __len__(self) -> int:
        return self.items.shape[0]

    def take(self, rows: ndarray) -> "CallableInput":
        return replace(self, items=self.items[rows])

    def compute_magnitudes(self) -> ndarray:
        batches = (self.items[start : start + 32] for start in range(0, len(self), 32))
        return np.abs(np.concatenate([self.function(batch, batch).diagonal() for batch in batches]))

    def make_operand_factory(self, left: "CallableInput") -> OperandFactory:
        def make_operands(start: int, stop: int) -> tuple[Any, Any, int]:
            table = self.function(left.items, self.items[start:stop])
            left_operand, right_operand = (LookupInput(table, np.arange(count)).operand for count in table.shape)
            return left_operand, right_operand, start

        return make_operands


def compute_kernel_values(
    left: KernelInput,
    right: KernelInput,
    transform: KernelTransform,
    out: ndarray | None = None,
    out_rows: ndarray | None = None,
) -> ndarray:
    """Write K(left, right) to `out[out_rows]` and return `out`. By default, `out` is a new array."""
    out = np.empty((len(left), len(right)), right.dtype) if out is None else out
    right.store_values(left, transform, out, out_rows)
    return out


def _run_tiles(left: HostInput, right: HostInput, transform: KernelTransform, outputs: tuple) -> None:
    """Call `evaluate_tiles` on ranges of the right points, in parallel."""
    left_count, right_count = len(left), len(right)
    if not left_count or not right_count:
        return
    make_operands = right.make_operand_factory(left)
    tile_rows, tile_columns = min(right.tile_shape[0], left_count), min(right.tile_shape[1], right_count)
    if tile_columns == right_count >= 64 and right_count * left_count * right.value_cost > _MAX_SERIAL_TILE_COST:
        tile_columns = -(-tile_columns // 2)

    def evaluate_range(start_tile: int, stop_tile: int) -> None:
        start, stop = start_tile * tile_columns, min(stop_tile * tile_columns, right_count)
        left_operand, right_operand, offset = make_operands(start, stop)
        buffer = np.empty((tile_rows, tile_columns), right.dtype)
        if not offset:
            evaluate_tiles(left_operand, right_operand, start, stop, transform, buffer, outputs)
            return
        # The right operand covers this range only, so its results go through temporary arrays.
        coefficients, sums, values, value_rows = outputs
        range_sums = np.zeros((len(sums), stop - start))
        range_values = np.empty((len(value_rows), stop - start), right.dtype)
        range_outputs = (coefficients, range_sums, range_values, np.arange(len(value_rows)))
        evaluate_tiles(left_operand, right_operand, 0, stop - start, transform, buffer, range_outputs)
        if len(value_rows):
            values[value_rows, start:stop] = range_values
        else:
            sums[:, start:stop] += range_sums

    tile_cost = tile_columns * (left_count + 8) * right.value_cost
    is_small = left_count * right_count * right.value_cost < _MIN_BLAS_LIMIT_COST
    with nullcontext() if is_small else single_threaded_blas():
        parallel_map_ranges(evaluate_range, -(-right_count // tile_columns), tile_cost)
