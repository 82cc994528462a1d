"""A Numba type for 16 float32 values, which LLVM maps to the vector registers of any CPU.

Numba has no bfloat16: a uint16 pointer represents a bfloat16 pointer, and `load` and `store` convert. The intrinsics
have the conventional SIMD names; the `emit_*` functions generate LLVM IR.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from erasing_app.kernels.support import VECTOR_WIDTH

# The features of Numba's target: the host CPU, unless NUMBA_CPU_FEATURES is set.
CPU_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
INT32_VECTOR = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)
INT16_VECTOR = ir.VectorType(ir.IntType(16), VECTOR_WIDTH)


class Float32x16Type(types.Type):
    """The Numba type of a vector of 16 float32 values."""


Float32x16 = Float32x16Type("Float32x16")
register_model(Float32x16Type)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, FLOAT32_VECTOR))


def create_int32_constant(value: int) -> ir.Constant:
    return ir.Constant(INT32_VECTOR, [value] * VECTOR_WIDTH)


def emit_call(builder: ir.IRBuilder, name: str, return_type: ir.Type, *values: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def emit_address(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, pointee_type: ir.Type) -> ir.Value:
    return builder.bitcast(builder.gep(pointer, [index]), pointee_type.as_pointer())


def emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first_lane = builder.insert_element(
        ir.Constant(ir.VectorType(scalar.type, VECTOR_WIDTH), None), scalar, ir.IntType(32)(0)
    )
    return builder.shuffle_vector(first_lane, first_lane, create_int32_constant(0))


def emit_bfloat16_cast(builder: ir.IRBuilder, float_vector: ir.Value) -> ir.Value:
    """Round `float_vector` to the nearest bfloat16, with ties to even."""
    if "+avx512bf16" in CPU_FEATURES:
        return emit_call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", INT16_VECTOR, float_vector)
    bits = builder.bitcast(float_vector, INT32_VECTOR)
    lowest_kept_bit = builder.and_(builder.lshr(bits, create_int32_constant(16)), create_int32_constant(1))
    return builder.trunc(
        builder.lshr(
            builder.add(builder.add(bits, create_int32_constant(0x7FFF)), lowest_kept_bit), create_int32_constant(16)
        ),
        INT16_VECTOR,
    )


def emit_store(builder: ir.IRBuilder, dtype: Any, pointer: ir.Value, index: ir.Value, float_vector: ir.Value) -> None:
    vector = float_vector if dtype == types.float32 else emit_bfloat16_cast(builder, float_vector)
    builder.store(vector, emit_address(builder, pointer, index, vector.type), align=2)


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    """Return the vector that starts at `pointer[index]`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        if pointer.dtype == types.float32:
            return builder.load(emit_address(builder, values[0], values[1], FLOAT32_VECTOR), align=4)
        bfloat16_bits = builder.load(emit_address(builder, values[0], values[1], INT16_VECTOR), align=2)
        return builder.bitcast(
            builder.shl(builder.zext(bfloat16_bits, INT32_VECTOR), create_int32_constant(16)), FLOAT32_VECTOR
        )

    return Float32x16(pointer, types.int64), emit_code


@intrinsic
def store(_: Any, pointer: Any, index: Any, vector: Any) -> Any:
    """Write `vector`, starting at `pointer[index]`."""
    signature = types.void(pointer, types.int64, Float32x16)
    return signature, lambda context, builder, _, values: emit_store(builder, pointer.dtype, *values)


@intrinsic
def prefetch_address(_: Any, pointer: Any, index: Any) -> Any:
    """Prefetch `pointer[index]` into the L2 cache. An out-of-bounds `index` is safe."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        cache_line = emit_address(builder, values[0], values[1], ir.IntType(8))
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), cache_line, *map(ir.IntType(32), (0, 2, 1)))

    return types.void(pointer, types.int64), emit_code


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    return Float32x16(types.float32), lambda context, builder, _, values: emit_broadcast(builder, *values)


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    return Float32x16(Float32x16), lambda context, builder, _, values: emit_call(
        builder, "llvm.sqrt.v16f32", FLOAT32_VECTOR, *values
    )


@intrinsic
def select_less_equal(_: Any, left: Any, right: Any, true_value: Any, false_value: Any) -> Any:
    """Return `true_value if left <= right else false_value` for each lane."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.select(builder.fcmp_ordered("<=", *values[:2]), *values[2:])

    return Float32x16(Float32x16, Float32x16, Float32x16, Float32x16), emit_code


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """Return the maximum of each lane. NaN propagates, so that divergence is detectable."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        left_value, right_value = values
        return builder.select(
            builder.or_(
                builder.fcmp_ordered(">", left_value, right_value),
                builder.fcmp_unordered("uno", left_value, left_value),
            ),
            left_value,
            right_value,
        )

    return Float32x16(Float32x16, Float32x16), emit_code


def register_operator(operator_function: Callable[..., Any], instruction: str) -> None:
    """Implement `operator_function` for two vectors with the LLVM `instruction`."""

    @type_callable(operator_function)
    def infer_result_type(context: Any) -> Any:
        return lambda left, right: Float32x16 if left == right == Float32x16 else None

    @lower_builtin(operator_function, Float32x16Type, Float32x16Type)
    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return getattr(builder, instruction)(*values, flags=["contract"])


register_operator(operator.add, "fadd")
register_operator(operator.iadd, "fadd")
register_operator(operator.sub, "fsub")
register_operator(operator.mul, "fmul")
register_operator(operator.truediv, "fdiv")
