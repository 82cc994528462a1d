"""The unrolled product of a small constant matrix and a column of vectors, without the terms that are zero."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from erasing_app.kernels.cpu.gemm_tiles import emit_strided_index
from erasing_app.kernels.cpu.simd import FLOAT32_VECTOR, emit_address, emit_store
from erasing_app.kernels.support import VECTOR_WIDTH


def create_transform_intrinsic(matrix: Sequence[Sequence[int]]) -> Any:
    """Return an intrinsic that multiplies `matrix` by a column of vectors from `source` and writes to `target`.

    Entries of the column outside `range(start, stop)` count as zero and are not read. Only the first `output_count`
    results are written.
    """

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        source, index, stride, start, stop, target, target_index, target_stride, output_count = values
        index_type = index.type
        column = []
        zeros = cgutils.global_constant(builder, "zeros", FLOAT32_VECTOR(None))
        for j in range(len(matrix[0])):
            in_range = builder.and_(
                builder.icmp_signed("<=", start, index_type(j)), builder.icmp_signed(">", stop, index_type(j))
            )
            entry = emit_address(builder, source, emit_strided_index(builder, index, j, stride), FLOAT32_VECTOR)
            column.append(builder.load(builder.select(in_range, entry, zeros), align=4))
        for i, row in enumerate(matrix):
            # A coefficient of 1 comes first, so that each further term is one fused multiply-add.
            pairs = sorted(zip(row, column, strict=True), key=lambda pair: pair[0] != 1)
            total, *terms = (
                builder.fmul(x, FLOAT32_VECTOR([coefficient] * VECTOR_WIDTH), flags=["contract"])
                for coefficient, x in pairs
                if coefficient
            )
            for term in terms:
                total = builder.fadd(total, term, flags=["contract"])
            with builder.if_then(builder.icmp_signed(">", output_count, index_type(i)), likely=True):
                emit_store(
                    builder, types.float32, target, emit_strided_index(builder, target_index, i, target_stride), total
                )

    @intrinsic
    def apply_transform(
        _: Any,
        source: Any,
        index: Any,
        stride: Any,
        start: Any,
        stop: Any,
        target: Any,
        target_index: Any,
        target_stride: Any,
        output_count: Any,
    ) -> Any:
        return types.void(source, *[types.int64] * 4, target, *[types.int64] * 3), emit_code

    return apply_transform
