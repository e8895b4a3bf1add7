"""Vectorizable primitives for compiled loops: polynomial exp and log, float sort keys, and prefetching.

A loop that calls the C library's exp or log does not vectorize, whereas these branch-free polynomials do.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fitdoctor.numerics.runtime.jit import jit_inline, overload_by_type

LOG2_E = math.log2(math.e)

# Polynomial coefficients, highest power first.
_EXP2_FLOAT32 = tuple(
    np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5))
    .convert(kind=np.polynomial.Polynomial)
    .coef[::-1]
    .astype(np.float32)
)
_EXP2_FLOAT64 = tuple(math.log(2) ** power / math.factorial(power) for power in range(12, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(29, 0, -2))


@intrinsic
def _evaluate_polynomial(_: Any, coefficients: Any, x: Any) -> Any:
    """Evaluate a polynomial as straight-line code. Numba would index the `coefficients` tuple in a loop."""

    def codegen(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        def emit_horner(terms: list[Any], point: Any) -> Any:
            total = terms[0]
            for term in terms[1:]:
                total = builder.fadd(builder.fmul(total, point, flags=("contract",)), term, flags=("contract",))
            return total

        terms = cgutils.unpack_tuple(builder, values[0])
        if len(terms) < 8:
            return emit_horner(terms, values[1])
        # Two independent chains halve the latency, which matters where each row's update depends on the previous one.
        square = builder.fmul(values[1], values[1])
        odd_part, even_part = emit_horner(terms[-2::-2][::-1], square), emit_horner(terms[::-2][::-1], square)
        return emit_horner([odd_part, even_part], values[1])

    return x(coefficients, x), codegen


@intrinsic
def _scale_by_power_of_two(_: Any, value: Any, exponent: Any) -> Any:
    """Return value * 2**exponent by adding to the exponent bits. The result must be a normal number."""
    mantissa_bits = 23 if value == types.float32 else 52

    def codegen(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        int_type = ir.IntType(value.bitwidth)
        increment = builder.sext(builder.fptosi(values[1], ir.IntType(32)), int_type)
        bits = builder.add(builder.bitcast(values[0], int_type), builder.shl(increment, int_type(mantissa_bits)))
        return builder.bitcast(bits, values[0].type)

    return value(value, exponent), codegen


@overload_by_type
def exp2(x: Any) -> Any:
    """Return 2**x for x < 127, in the precision of x. Small x is clamped to avoid slow subnormal arithmetic."""
    coefficients, min_exponent = (_EXP2_FLOAT32, np.float32(-60)) if x == types.float32 else (_EXP2_FLOAT64, -500.0)

    def impl(x: Any) -> Any:
        x = x if x > min_exponent else min_exponent
        exponent = np.rint(x)
        return _scale_by_power_of_two(_evaluate_polynomial(coefficients, x - exponent), exponent)

    return impl


@jit_inline
def exp(x: float) -> float:
    return exp2(x * LOG2_E)


@jit_inline
def log1p(x: float) -> float:
    """Return log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x))."""
    ratio = x / (2 + x)
    return ratio * _evaluate_polynomial(_ATANH_SERIES, ratio * ratio)


@jit_inline
def log(x: float) -> float:
    """Return the logarithm of a finite x >= 1."""
    exponent = np.float64(np.int32(to_sort_key(x) >> 52) - 1023)
    return exponent / LOG2_E + log1p(_scale_by_power_of_two(x, -exponent) - 1)


def _invert_negative_bits(builder: Any, bits: Any) -> Any:
    """Convert a float's bits to an integer with the same sort order. The conversion is its own inverse."""
    int_type = bits.type
    return builder.xor(bits, builder.lshr(builder.ashr(bits, int_type(int_type.width - 1)), int_type(1)))


@intrinsic
def to_sort_key(_: Any, value: Any) -> Any:
    """Return an int64 that sorts as `value` does. An integer maximum vectorizes; NaN prevents that for floats."""

    def codegen(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _invert_negative_bits(builder, builder.bitcast(values[0], ir.IntType(64)))

    return types.int64(types.float64), codegen


@intrinsic
def from_sort_key(_: Any, key: Any) -> Any:
    """Invert `to_sort_key`."""

    def codegen(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.bitcast(_invert_negative_bits(builder, values[0]), ir.DoubleType())

    return types.float64(types.int64), codegen


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line that holds element `offset` of a contiguous array."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
        int32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), int32(0), int32(3), int32(1)])

    return types.void(array, types.intp), codegen


@intrinsic
def add_quadruple(_: Any, out: Any, row: Any, quadruple: Any) -> Any:
    """Add a tuple of 4 floats to a row of a C-contiguous float64 array of 4 columns, as one vector."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        vector_type = ir.VectorType(ir.DoubleType(), 4)
        vector = vector_type(ir.Undefined)
        for lane, value in enumerate(cgutils.unpack_tuple(builder, values[2])):
            vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
        data = builder.bitcast(context.make_array(out)(context, builder, values[0]).data, vector_type.as_pointer())
        address = builder.gep(data, [values[1]], source_etype=vector_type)
        builder.store(builder.fadd(builder.load(address, align=8, typ=vector_type), vector), address, align=8)

    return types.void(out, types.uintp, quadruple), codegen
