"""Products of 16x16 blocks, accumulated in a *tile*: as many result rows as fit in the registers.

Blocks are row-major. The bfloat16 instruction multiplies pairs of adjacent values, so it needs some blocks
*interleaved*: rows 0 and 1 element by element, then rows 2 and 3, and so on.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from erasing_app.kernels.cpu.simd import (
    CPU_FEATURES,
    FLOAT32_VECTOR,
    INT32_VECTOR,
    Float32x16,
    emit_address,
    emit_bfloat16_cast,
    emit_broadcast,
    emit_call,
    emit_store,
)
from erasing_app.kernels.support import VECTOR_WIDTH

# Tiles need a fused multiply-add. With AMX, PyTorch has a faster bfloat16 instruction.
SUPPORTS_FLOAT32 = "+fma" in CPU_FEATURES
SUPPORTS_BFLOAT16 = "+avx512bf16" in CPU_FEATURES and "+amx-bf16" not in CPU_FEATURES
BLOCK_SIZE = VECTOR_WIDTH * VECTOR_WIDTH
TILE_ROWS = VECTOR_WIDTH if "+avx512f" in CPU_FEATURES else 4
Tile = types.UniTuple(Float32x16, TILE_ROWS)


def emit_strided_index(builder: ir.IRBuilder, index: ir.Value, count: int, stride: ir.Value) -> ir.Value:
    return builder.add(index, builder.mul(index.type(count), stride))


@intrinsic
def create_zero_tile(_: Any) -> Any:
    return Tile(), lambda context, *_: context.get_constant_null(Tile)


@intrinsic
def store_tile(_: Any, pointer: Any, index: Any, stride: Any, tile: Any) -> Any:
    """Write the rows of `tile` from `pointer[index]`, `stride` elements apart."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        target, index, stride, tile = values
        for row in range(TILE_ROWS):
            emit_store(
                builder,
                pointer.dtype,
                target,
                emit_strided_index(builder, index, row, stride),
                builder.extract_value(tile, row),
            )

    return types.void(pointer, types.int64, types.int64, Tile), emit_code


@intrinsic
def load_tile(_: Any, pointer: Any, index: Any) -> Any:
    """Return the row-major float32 tile that starts at `pointer[index]`."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load(emit_address(builder, values[0], values[1], context.get_value_type(Tile)), align=4)

    return Tile(types.CPointer(types.float32), types.int64), emit_code


@intrinsic
def gather_vector(_: Any, pointer: Any, index: Any, stride: Any) -> Any:
    """Return 16 float32 values from `pointer[index]`, `stride` elements apart."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        source, index, stride = values
        vector = ir.Constant(FLOAT32_VECTOR, None)
        for lane in range(VECTOR_WIDTH):
            scalar = builder.load(builder.gep(source, [emit_strided_index(builder, index, lane, stride)]))
            vector = builder.insert_element(vector, scalar, ir.IntType(32)(lane))
        return vector

    return Float32x16(types.CPointer(types.float32), types.int64, types.int64), emit_code


@intrinsic
def store_interleaved(_: Any, pointer: Any, index: Any, even_row: Any, odd_row: Any) -> Any:
    """Write `even_row` and `odd_row` of an interleaved bfloat16 block."""

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        target, index, even_row, odd_row = values
        shuffle_mask = ir.VectorType(ir.IntType(32), 2 * VECTOR_WIDTH)(
            [position // 2 + position % 2 * VECTOR_WIDTH for position in range(2 * VECTOR_WIDTH)]
        )
        interleaved = builder.shuffle_vector(
            emit_bfloat16_cast(builder, even_row), emit_bfloat16_cast(builder, odd_row), shuffle_mask
        )
        builder.store(interleaved, emit_address(builder, target, index, interleaved.type), align=2)

    return types.void(pointer, types.int64, Float32x16, Float32x16), emit_code


def create_product_intrinsic(transposed: bool) -> Any:
    """Return an intrinsic that adds the product of the blocks at `left[left_index]` and `right[right_index]` to `tile`.

    If `transposed` is true, the left block is transposed first.
    """

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        tile, left, left_index, right, right_index = values
        is_float32 = signature.args[1].dtype == types.float32
        depth, vector_type = (VECTOR_WIDTH, FLOAT32_VECTOR) if is_float32 else (VECTOR_WIDTH // 2, INT32_VECTOR)
        rows = [builder.extract_value(tile, row) for row in range(TILE_ROWS)]
        left_elements = emit_address(builder, left, left_index, vector_type.element)
        right_vectors = emit_address(builder, right, right_index, vector_type)
        for k in range(depth):
            right_row = builder.load(builder.gep(right_vectors, [left_index.type(k)]), align=4)
            for row in range(TILE_ROWS):
                position = left_index.type(k * VECTOR_WIDTH + row if transposed else row * depth + k)
                factor = emit_broadcast(builder, builder.load(builder.gep(left_elements, [position])))
                if is_float32:
                    rows[row] = emit_call(builder, "llvm.fma.v16f32", FLOAT32_VECTOR, right_row, factor, rows[row])
                else:
                    rows[row] = emit_call(
                        builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOAT32_VECTOR, rows[row], right_row, factor
                    )
        return context.make_tuple(builder, Tile, rows)

    @intrinsic
    def add_block_product(_: Any, tile: Any, left: Any, left_index: Any, right: Any, right_index: Any) -> Any:
        return Tile(Tile, left, types.int64, right, types.int64), emit_code

    return add_block_product


# In bfloat16, the right block must be interleaved, and so must a left block that is transposed.
add_product = create_product_intrinsic(transposed=False)
add_transposed_product = create_product_intrinsic(transposed=True)
