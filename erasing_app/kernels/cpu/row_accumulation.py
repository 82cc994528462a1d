"""A weighted sum of rows, accumulated in vector registers. A Numba loop would store the sum after every row."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from erasing_app.kernels.cpu.simd import emit_address
from erasing_app.kernels.support import VECTOR_WIDTH


@intrinsic(prefer_literal=True)
def accumulate_rows(
    _: Any, target: Any, target_offset: Any, source: Any, source_offset: Any, terms: Any, length: Any
) -> Any:
    """Add `factors[i] * source[source_offset + starts[i]:][:length]` to `target[target_offset:][:length]` for each i.

    `terms` is `(starts, factors, term_count)`. `target` and `source` are float32 pointers, and `length` is a
    compile-time constant.
    """
    # LLVM scalarizes a vector unless its length is a power of two.
    widths = [VECTOR_WIDTH] * (length.literal_value // VECTOR_WIDTH) + [
        width for width in (8, 4, 2, 1) if length.literal_value & width
    ]
    segments = [(sum(widths[:i]), ir.VectorType(ir.FloatType(), width)) for i, width in enumerate(widths)]

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        def emit_row_pointers(pointer: ir.Value, start: ir.Value) -> list[ir.Value]:
            return [
                emit_address(builder, pointer, builder.add(start, start.type(i)), vector_type)
                for i, vector_type in segments
            ]

        *arrays, term_count = cgutils.unpack_tuple(builder, values[4])
        starts, factors = (context.make_array(terms[i])(context, builder, arrays[i]).data for i in range(2))
        target_pointers = emit_row_pointers(*values[:2])
        accumulators = [
            cgutils.alloca_once_value(builder, builder.load(segment_pointer, align=4))
            for segment_pointer in target_pointers
        ]
        with cgutils.for_range(builder, term_count) as loop:
            start, factor = (builder.load(builder.gep(array, [loop.index])) for array in (starts, factors))
            for accumulator, segment_pointer in zip(
                accumulators, emit_row_pointers(values[2], builder.add(values[3], start)), strict=True
            ):
                segment = builder.load(segment_pointer, align=4)
                first_lane = builder.insert_element(segment, factor, ir.IntType(32)(0))
                factor_vector = builder.shuffle_vector(
                    first_lane, first_lane, ir.VectorType(ir.IntType(32), segment.type.count)(None)
                )
                term = builder.fmul(factor_vector, segment, flags=["contract"])
                builder.store(builder.fadd(builder.load(accumulator), term, flags=["contract"]), accumulator)
        for accumulator, segment_pointer in zip(accumulators, target_pointers, strict=True):
            builder.store(builder.load(accumulator), segment_pointer, align=4)

    return types.void(target, types.int64, source, types.int64, terms, length), emit_code
