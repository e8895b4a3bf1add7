"""Triton programs that evaluate kernel values one tile at a time, in registers, and then store or sum them.

They are the counterpart of `kernels.microkernels`. A set of points is a table of zero-padded rows, an offset for each
row, and the indices of the rows in use. A pairwise value is the inner product plus both offsets.

TF32 has 10 mantissa bits, which is too few for the SVM's error bounds. Each float32 operand is therefore split into
two TF32 terms, and their product takes three matrix instructions ("tf32x3").
"""

import threading
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fitdoctor.numerics.kernels.microkernels import EXPONENTIAL, POWER, KernelTransform
from fitdoctor.numerics.runtime.intrinsics import LOG2_E

_EXPONENTIAL, _POWER = tl.constexpr(EXPONENTIAL), tl.constexpr(POWER)
# 2 ** this is 0 in both precisions.
_MIN_EXPONENT = tl.constexpr(-1100.0)
_RUNTIME_INTEGERS = ["left_count", "right_count", "degree"]


class Operand(NamedTuple):
    table: Tensor
    offsets: Tensor
    # Only the first `size` are in use.
    indices: Tensor
    size: int


class _Tiling(NamedTuple):
    """The points per tile on each side, and the most columns that one matrix product takes."""

    left_size: int
    right_size: int
    max_depth: int
    warp_count: int


_TILINGS = {torch.float32: _Tiling(64, 64, 64, 4), torch.float64: _Tiling(32, 64, 32, 4)}

_compile_lock = threading.Lock()
_compiled_variants: dict[tuple[Any, ...], Any] = {}


@triton.jit
def _evaluate_tile(
    row_table: tl.tensor,
    row_offsets: tl.tensor,
    rows: tl.tensor,
    column_table: tl.tensor,
    column_offsets: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    coef0: tl.tensor,
    degree: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    values = tl.zeros((rows.shape[0], columns.shape[0]), row_table.dtype.element_ty)
    for start in range(0, WIDTH, DEPTH):
        features = start + tl.arange(0, DEPTH)
        row_points = tl.load(row_table + rows[:, None] * WIDTH + features[None, :])
        column_points = tl.load(column_table + columns[None, :] * WIDTH + features[:, None])
        if values.dtype == tl.float32:
            values = tl.dot(row_points, column_points, values, input_precision="tf32x3")
        else:
            values = tl.dot(row_points, column_points, values, input_precision="ieee", out_dtype=tl.float64)
    values += tl.load(row_offsets + rows)[:, None] + tl.load(column_offsets + columns)[None, :]
    if KIND == _EXPONENTIAL:
        # Rounding can make a value positive for near points, and overflow makes it NaN for distant ones.
        exponents = tl.where(values > 0, 0.0, values) * tl.cast(scale, values.dtype)
        values = tl.exp2(tl.where(exponents > _MIN_EXPONENT, exponents, _MIN_EXPONENT))
    elif KIND == _POWER:
        bases = values * tl.cast(scale, values.dtype) + tl.cast(coef0, values.dtype)
        values = tl.full(bases.shape, 1, bases.dtype)
        for _ in range(degree):
            values *= bases
    return values


@triton.jit(do_not_specialize=_RUNTIME_INTEGERS)
def _add_products(
    left_table: tl.tensor,
    left_offsets: tl.tensor,
    left_indices: tl.tensor,
    right_table: tl.tensor,
    right_offsets: tl.tensor,
    right_indices: tl.tensor,
    coefficients: tl.tensor,
    out: tl.tensor,
    left_count: tl.tensor,
    right_count: tl.tensor,
    scale: tl.float64,
    coef0: tl.float64,
    degree: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    LEFT_SIZE: tl.constexpr,
    RIGHT_SIZE: tl.constexpr,
) -> None:
    """Each program sums over all left points, for one tile of right points and one row of coefficients."""
    right, output = tl.program_id(0) * RIGHT_SIZE + tl.arange(0, RIGHT_SIZE), tl.program_id(1).to(tl.int64)
    # Positions beyond the end repeat the last point. Their coefficients are 0, and their results are not stored.
    right_rows = tl.load(right_indices + tl.minimum(right, right_count - 1))
    sums = tl.zeros((RIGHT_SIZE,), tl.float64)
    for start in range(0, left_count, LEFT_SIZE):
        left = start + tl.arange(0, LEFT_SIZE)
        left_rows = tl.load(left_indices + tl.minimum(left, left_count - 1))
        weights = tl.load(coefficients + output * left_count + left, left < left_count, 0.0)
        values = _evaluate_tile(
            right_table, right_offsets, right_rows, left_table, left_offsets, left_rows, scale, coef0, degree,
            KIND, WIDTH, DEPTH,
        )  # fmt: skip
        sums += tl.sum(values * weights[None, :], axis=1).to(tl.float64)
    tl.store(out + output * right_count + right, sums, right < right_count)


@triton.jit(do_not_specialize=_RUNTIME_INTEGERS)
def _store_values(
    left_table: tl.tensor,
    left_offsets: tl.tensor,
    left_indices: tl.tensor,
    right_table: tl.tensor,
    right_offsets: tl.tensor,
    right_indices: tl.tensor,
    out: tl.tensor,
    left_count: tl.tensor,
    right_count: tl.tensor,
    scale: tl.float64,
    coef0: tl.float64,
    degree: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    LEFT_SIZE: tl.constexpr,
    RIGHT_SIZE: tl.constexpr,
) -> None:
    tiles_per_row = tl.cdiv(right_count, RIGHT_SIZE)
    left = tl.program_id(0) // tiles_per_row * LEFT_SIZE + tl.arange(0, LEFT_SIZE)
    right = tl.program_id(0) % tiles_per_row * RIGHT_SIZE + tl.arange(0, RIGHT_SIZE)
    left_rows = tl.load(left_indices + tl.minimum(left, left_count - 1))
    right_rows = tl.load(right_indices + tl.minimum(right, right_count - 1))
    values = _evaluate_tile(
        left_table, left_offsets, left_rows, right_table, right_offsets, right_rows, scale, coef0, degree,
        KIND, WIDTH, DEPTH,
    )  # fmt: skip
    is_inside = (left < left_count)[:, None] & (right < right_count)[None, :]
    tl.store(out + left.to(tl.int64)[:, None] * right_count + right[None, :], values, is_inside)


def get_table_width(column_count: int) -> int:
    """Return the padded row length: a whole number of matrix products, whose depth is a power of 2 from 16 to 64."""
    return max(16, triton.next_power_of_2(column_count)) if column_count <= 64 else 64 * triton.cdiv(column_count, 64)


def launch_products(
    left: Operand, right: Operand, transform: KernelTransform, output_count: int, coefficients: Tensor, out: Tensor
) -> None:
    """Queue `out = coefficients @ K(left, right)`, which has `output_count` rows in float64. K is never stored."""
    tile_count = -(-right.size // _TILINGS[left.table.dtype].right_size)
    _launch(_add_products, (tile_count, output_count, 1), left, right, transform, coefficients, out)


def launch_values(left: Operand, right: Operand, transform: KernelTransform, out: Tensor) -> None:
    """Queue `out = K(left, right)`."""
    tiling = _TILINGS[left.table.dtype]
    tile_count = -(-left.size // tiling.left_size) * -(-right.size // tiling.right_size)
    _launch(_store_values, (tile_count, 1, 1), left, right, transform, out)


def _launch(
    program: Any, grid: tuple[int, ...], left: Operand, right: Operand, transform: KernelTransform, *tensors: Tensor
) -> None:
    """Launch the compiled variant directly, without Triton's dispatch. All tensors must be aligned to 16 bytes."""
    dtype, width = left.table.dtype, left.table.shape[1]
    tiling = _TILINGS[dtype]
    scale = 2 * LOG2_E * transform.gamma if transform.kind == EXPONENTIAL else transform.gamma
    scalars = (left.size, right.size, scale, transform.coef0, transform.degree)
    constants = (transform.kind, width, min(width, tiling.max_depth), tiling.left_size, tiling.right_size)
    arguments = (*left[:3], *right[:3], *tensors, *scalars, *constants)
    if compiled := _compiled_variants.get(variant := (id(program), dtype, constants)):
        compiled[grid](*arguments)
    else:
        # Otherwise, every thread of a sweep would compile the same variant.
        with _compile_lock:
            _compiled_variants[variant] = program[grid](*arguments, num_warps=tiling.warp_count, enable_fp_fusion=True)
