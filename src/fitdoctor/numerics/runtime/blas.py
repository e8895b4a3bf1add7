"""BLAS and LAPACK bindings, and a register-blocked microkernel for narrow matrices.

The compiled functions take row-major views. The other LAPACK functions are called from Python and can be interrupted,
whereas SciPy's wrappers hold the GIL until they return.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import scipy
from llvmlite import binding, ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic
from numpy import ndarray

from fitdoctor.numerics.runtime.jit import jit_inline, jit_with_gil
from fitdoctor.numerics.runtime.threads import run_interruptibly

VECTOR_BYTES = 64 if binding.get_host_cpu_features().get("avx512f") else 32
# Eight independent accumulators keep two fused multiply-add units busy.
BLOCK_ROWS, _BLOCK_VECTORS = 4, 2
BLOCK_BYTES = _BLOCK_VECTORS * VECTOR_BYTES
# Tiles with longer rows exceed the cache, and then the packing that BLAS does is worth its cost.
_MAX_MICROKERNEL_ROW_BYTES = 1100

_USES_ILP64 = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"].get("cython blas ilp64", False)
_INTEGER_DTYPE = np.dtype(np.int64 if _USES_ILP64 else np.int32)
_NO_TRANSPOSE, _TRANSPOSE, _UPPER, _LOWER = map(np.uint8, b"NTUL")

for _name in ("sgemm", "dgemm", "ssyrk", "dsyrk"):
    binding.add_symbol(f"fitdoctor_{_name}", get_cython_function_address("scipy.linalg.cython_blas", _name))
binding.add_symbol("fitdoctor_dpotrf", get_cython_function_address("scipy.linalg.cython_lapack", "dpotrf"))


@intrinsic(prefer_literal=True)
def _call_blas(_: Any, routine: Any, arguments: Any) -> Any:
    """Call `routine` in the precision of its array arguments, passing every argument by reference."""
    if not isinstance(routine, types.StringLiteral):
        return None
    float_type = next(argument.dtype for argument in arguments if isinstance(argument, types.Array))
    symbol = f"fitdoctor_{'s' if float_type == types.float32 else 'd'}{routine.literal_value}"

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointers = []
        for value_type, value in zip(arguments, cgutils.unpack_tuple(builder, values[1]), strict=True):
            if isinstance(value_type, types.Array):
                pointer = context.make_array(value_type)(context, builder, value).data
            else:
                stored_type = float_type if isinstance(value_type, types.Float) else from_dtype(_INTEGER_DTYPE)
                stored_type = value_type if value_type == types.uint8 else stored_type
                pointer = cgutils.alloca_once_value(builder, context.cast(builder, value, value_type, stored_type))
            pointers.append(builder.bitcast(pointer, cgutils.voidptr_t))
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
        builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), pointers)

    return types.void(routine, arguments), codegen


@intrinsic
def multiply_block(_: Any, left: Any, right: Any, out: Any, count: Any) -> Any:
    """Set out[i, j] to the sum over k < count of left[i, k] * right[k, j], for BLOCK_ROWS rows of BLOCK_BYTES each.

    The accumulators stay in vector registers, which avoids the packing that dominates BLAS on narrow matrices.
    Each matrix is (array, offset, row_stride), in elements. `left` has its stride along k as a fourth item.
    """
    float_type = out[0].dtype

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        int32 = ir.IntType(32)
        itemsize = float_type.bitwidth // 8
        lane_count = VECTOR_BYTES // itemsize
        vector_type = ir.VectorType(context.get_value_type(float_type), lane_count)

        def unpack_matrix(argument_index: int) -> list[Any]:
            array_type = signature.args[argument_index][0]
            array, offset, *strides = cgutils.unpack_tuple(builder, values[argument_index])
            return [builder.gep(context.make_array(array_type)(context, builder, array).data, [offset]), *strides]

        def shift_pointer(pointer: Any, stride: Any, index: Any) -> Any:
            return builder.gep(pointer, [builder.mul(stride, stride.type(index) if isinstance(index, int) else index)])

        def get_vector_pointers(pointer: Any) -> list[Any]:
            return [
                builder.bitcast(builder.gep(pointer, [int32(lane_count * index)]), vector_type.as_pointer())
                for index in range(_BLOCK_VECTORS)
            ]

        left_data, left_stride, left_inner_stride = unpack_matrix(0)
        (right_data, right_stride), (out_data, out_stride) = unpack_matrix(1), unpack_matrix(2)
        zero = ir.Constant(vector_type, None)
        broadcast_mask = ir.Constant(ir.VectorType(int32, lane_count), None)
        accumulators = [
            [cgutils.alloca_once_value(builder, zero) for _ in range(_BLOCK_VECTORS)] for _ in range(BLOCK_ROWS)
        ]
        with cgutils.for_range(builder, values[3]) as loop:
            right_row = shift_pointer(right_data, right_stride, loop.index)
            right_vectors = [builder.load(pointer, align=itemsize) for pointer in get_vector_pointers(right_row)]
            left_column = shift_pointer(left_data, left_inner_stride, loop.index)
            for row, row_accumulators in enumerate(accumulators):
                factor = builder.load(shift_pointer(left_column, left_stride, row))
                factor = builder.shuffle_vector(builder.insert_element(zero, factor, int32(0)), zero, broadcast_mask)
                for accumulator, vector in zip(row_accumulators, right_vectors, strict=True):
                    product = builder.fmul(factor, vector, flags=("contract",))
                    builder.store(builder.fadd(builder.load(accumulator), product, flags=("contract",)), accumulator)
        for row, row_accumulators in enumerate(accumulators):
            pointers = get_vector_pointers(shift_pointer(out_data, out_stride, row))
            for accumulator, pointer in zip(row_accumulators, pointers, strict=True):
                builder.store(builder.load(accumulator), pointer, align=itemsize)

    return types.void(left, right, out, types.intp), codegen


@jit_inline
def _get_leading_dimension(matrix: ndarray) -> int:
    return max(matrix.strides[0] // matrix.itemsize, matrix.shape[1], 1)


@jit_inline
def add_product(left: ndarray, right: ndarray, beta: float, out: ndarray) -> None:
    """Compute out = beta * out + left @ right."""
    shape = (_NO_TRANSPOSE, _NO_TRANSPOSE, out.shape[1], out.shape[0], left.shape[1])
    operands = (right, _get_leading_dimension(right), left, _get_leading_dimension(left))
    _call_blas("gemm", (*shape, 1.0, *operands, beta, out, _get_leading_dimension(out)))


@jit_inline
def multiply_transposed(left: ndarray, right: ndarray, out: ndarray) -> None:
    """Compute out = left @ right.T."""
    shape = (_TRANSPOSE, _NO_TRANSPOSE, out.shape[1], out.shape[0], left.shape[1])
    operands = (right, _get_leading_dimension(right), left, _get_leading_dimension(left))
    _call_blas("gemm", (*shape, 1.0, *operands, 0.0, out, _get_leading_dimension(out)))


@jit_inline
def compute_lower_gram(tile: ndarray, column_count: int, out: ndarray) -> None:
    """Compute the lower triangle of out = tile.T @ tile, for `column_count` columns of `allocate_aligned` arrays."""
    if column_count * tile.itemsize > _MAX_MICROKERNEL_ROW_BYTES:
        shape = (_UPPER, _NO_TRANSPOSE, column_count, len(tile))
        _call_blas("syrk", (*shape, 1.0, tile, _get_leading_dimension(tile), 0.0, out, _get_leading_dimension(out)))
        return
    stride = tile.shape[1]
    for column in range(0, column_count, BLOCK_BYTES // tile.itemsize):
        for row in range(column, column_count, BLOCK_ROWS):
            out_block = (out, row * stride + column, stride)
            multiply_block((tile, row, 1, stride), (tile, column, stride), out_block, len(tile))


@jit_with_gil
def factorize_upper(matrix: ndarray) -> bool:
    """Overwrite the upper triangle of a float64 matrix with its Cholesky factor. Return False if it is indefinite."""
    status = np.empty(1, _INTEGER_DTYPE)
    _call_blas("potrf", (_LOWER, len(matrix), matrix, _get_leading_dimension(matrix), status))
    return status[0] == 0


def allocate_aligned(row_count: int, column_count: int, dtype: Any) -> ndarray:
    """Return zeros whose rows start on a cache line and are padded to a multiple of BLOCK_BYTES."""
    itemsize = np.dtype(dtype).itemsize
    # An odd number of cache lines per row prevents the rows of a tile from mapping to the same cache sets.
    stride = (-(-column_count * itemsize // BLOCK_BYTES) * BLOCK_BYTES | 64) // itemsize
    buffer = np.zeros(row_count * stride + 64, dtype)
    start = -buffer.__array_interface__["data"][0] % 64 // itemsize
    return buffer[start : start + row_count * stride].reshape(row_count, stride)


def factorize_pivoted_cholesky(matrix: ndarray, tol: float) -> tuple[ndarray, ndarray]:
    """Return `pivots` and an upper trapezoidal U with U.T @ U = matrix[pivots][:, pivots], to within `tol`.

    U has as many rows as the numerical rank, and the linearly independent rows come first in `pivots`.
    """
    size, factor = len(matrix), np.array(matrix.T, float, order="F")
    pivots, rank = np.empty(size, _INTEGER_DTYPE), np.zeros((), _INTEGER_DTYPE)
    _call_lapack("dpstrf", size, b"U", size, factor, size, pivots, rank, float(tol), np.empty(2 * size), 0)
    return pivots - 1, np.triu(factor[:rank])


def factorize_cholesky(lower: ndarray) -> bool:
    """Overwrite the lower triangle of a Fortran-ordered matrix with its factor. Return False if it is indefinite."""
    size, status = len(lower), np.zeros((), _INTEGER_DTYPE)
    _call_lapack("spotrf" if lower.dtype == np.float32 else "dpotrf", size, b"L", size, lower, size, status)
    return not status


def invert_triangular(upper: ndarray) -> ndarray:
    """Return the inverse of an upper triangular matrix."""
    size, lower = len(upper), np.array(upper.T, float, order="F")
    _call_lapack("dtrtri", size, b"L", b"N", size, lower, max(1, size), 0)
    return lower.T


def _call_lapack(name: str, size: int, *arguments: Any) -> None:
    """Call a routine that takes about size**3 / 3 operations, passing every argument by reference."""
    arrays = [np.asarray(value, _INTEGER_DTYPE if isinstance(value, int) else None) for value in arguments]
    routine = _load_lapack_routine(name, len(arrays))
    run_interruptibly(lambda: routine(*(array.ctypes.data for array in arrays)), size**3 / 50)


@cache
def _load_lapack_routine(name: str, argument_count: int) -> Any:
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)
