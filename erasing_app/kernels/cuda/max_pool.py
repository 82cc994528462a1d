"""2x2 max pooling of a channels-last batch of even height and width on a GPU. Indices are int8, not int64."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 2048


@triton.jit
def _get_block_offsets(
    element_count: tl.tensor, channel_count: tl.constexpr, width: tl.constexpr, block_size: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return a block's output offsets, the input offsets of their windows and the mask. `width` is the output's."""
    output_offsets = tl.program_id(0) * block_size + tl.arange(0, block_size)
    pixel = output_offsets // channel_count
    return (
        output_offsets,
        (pixel // width * 2 * width + pixel % width) * 2 * channel_count + output_offsets % channel_count,
        output_offsets < element_count,
    )


@triton.jit
def _forward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    argmax: tl.tensor,
    element_count: tl.tensor,
    channel_count: tl.constexpr,
    width: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    output_offsets, window_offsets, mask = _get_block_offsets(element_count, channel_count, width, block_size)
    max_value = tl.load(x + window_offsets, mask)
    max_index = tl.zeros((block_size,), tl.int8)
    for corner in tl.static_range(1, 4):
        value = tl.load(x + window_offsets + (corner // 2 * 2 * width + corner % 2) * channel_count, mask)
        is_greater = (value > max_value) | (value != value)
        max_value = tl.where(is_greater, value, max_value)
        max_index = tl.where(is_greater, corner, max_index).to(tl.int8)
    tl.store(y + output_offsets, max_value, mask)
    tl.store(argmax + output_offsets, max_index, mask)


@triton.jit
def _backward_kernel(
    dy: tl.tensor,
    argmax: tl.tensor,
    dx: tl.tensor,
    element_count: tl.tensor,
    channel_count: tl.constexpr,
    width: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    output_offsets, window_offsets, mask = _get_block_offsets(element_count, channel_count, width, block_size)
    gradient = tl.load(dy + output_offsets, mask)
    max_index = tl.load(argmax + output_offsets, mask)
    for corner in tl.static_range(4):
        corner_gradient = tl.where(max_index == corner, gradient, tl.zeros_like(gradient))
        tl.store(dx + window_offsets + (corner // 2 * 2 * width + corner % 2) * channel_count, corner_gradient, mask)


class MaxPool(torch.autograd.Function):
    """2x2 max pooling. On a tie, the first maximum receives the gradient, as in PyTorch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        batch_size, channel_count, height, width = x.shape
        y = x.new_empty(batch_size, height // 2, width // 2, channel_count)
        ctx.argmax = torch.empty_like(y, dtype=torch.int8)
        _forward_kernel[(triton.cdiv(y.numel(), BLOCK_SIZE),)](
            x, y, ctx.argmax, y.numel(), channel_count, width // 2, BLOCK_SIZE, enable_fp_fusion=True
        )
        return y.permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        batch_size, channel_count, height, width = dy.shape
        dy = dy.permute(0, 2, 3, 1).contiguous()
        dx = dy.new_empty(batch_size, 2 * height, 2 * width, channel_count)
        _backward_kernel[(triton.cdiv(dy.numel(), BLOCK_SIZE),)](
            dy, ctx.argmax, dx, dy.numel(), channel_count, width, BLOCK_SIZE, enable_fp_fusion=True
        )
        return dx.permute(0, 3, 1, 2)
