"""Fused batch norm, shortcut addition and ReLU of a channels-last batch on a GPU: two passes forward, two backward.

A batch is a matrix of pixels by channels. Each program processes one block of channels and a strided subset of the
pixel blocks. In the first pass it stores its partial sums; in the second it reduces those of all programs, in a fixed
order, and writes its blocks.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

BLOCK_SIZE = 4096
MAX_PROGRAM_COUNT = 256


@triton.jit
def _get_channel_indices(channel_count: tl.constexpr, block_channels: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    channel_indices = tl.program_id(1) * block_channels + tl.arange(0, block_channels)
    return channel_indices, channel_indices < channel_count


@triton.jit
def _get_block_offsets(
    start: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.constexpr,
    block_channels: tl.constexpr,
    block_pixels: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    channel_indices, channel_mask = _get_channel_indices(channel_count, block_channels)
    rows = start + tl.arange(0, block_pixels)
    return rows[:, None] * channel_count + channel_indices[None, :], (rows < pixel_count)[:, None] & channel_mask[
        None, :
    ]


@triton.jit
def _store_partial_sums(
    partial_sums: tl.tensor,
    first_sum: tl.tensor,
    second_sum: tl.tensor,
    channel_count: tl.constexpr,
    block_channels: tl.constexpr,
) -> None:
    channel_indices, channel_mask = _get_channel_indices(channel_count, block_channels)
    tl.store(partial_sums + 2 * channel_count * tl.program_id(0) + channel_indices, tl.sum(first_sum, 0), channel_mask)
    tl.store(
        partial_sums + 2 * channel_count * tl.program_id(0) + channel_count + channel_indices,
        tl.sum(second_sum, 0),
        channel_mask,
    )


@triton.jit
def _reduce_partial_sums(
    partial_sums: tl.tensor, channel_count: tl.constexpr, block_channels: tl.constexpr, block_pixels: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    channel_indices, channel_mask = _get_channel_indices(channel_count, block_channels)
    first_sum = tl.zeros((block_pixels, block_channels), tl.float32)
    second_sum = tl.zeros((block_pixels, block_channels), tl.float32)
    for start in range(0, tl.num_programs(0), block_pixels):
        rows = start + tl.arange(0, block_pixels)
        offsets = 2 * channel_count * rows[:, None] + channel_indices[None, :]
        mask = (rows < tl.num_programs(0))[:, None] & channel_mask[None, :]
        first_sum += tl.load(partial_sums + offsets, mask, 0)
        second_sum += tl.load(partial_sums + channel_count + offsets, mask, 0)
    return tl.sum(first_sum, 0), tl.sum(second_sum, 0)


@triton.jit
def _moments_kernel(
    x: tl.tensor,
    partial_sums: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.constexpr,
    block_channels: tl.constexpr,
    block_pixels: tl.constexpr,
) -> None:
    channel_indices, channel_mask = _get_channel_indices(channel_count, block_channels)
    # Subtracting the first pixel avoids catastrophic cancellation in the variance if the mean is large.
    origin = tl.load(x + channel_indices, channel_mask, 0).to(tl.float32)
    first_sum = tl.zeros((block_pixels, block_channels), tl.float32)
    second_sum = tl.zeros((block_pixels, block_channels), tl.float32)
    for start in range(tl.program_id(0) * block_pixels, pixel_count, tl.num_programs(0) * block_pixels):
        offsets, mask = _get_block_offsets(start, pixel_count, channel_count, block_channels, block_pixels)
        value = tl.where(mask, tl.load(x + offsets, mask, 0).to(tl.float32) - origin[None, :], 0)
        first_sum += value
        second_sum += value * value
    _store_partial_sums(partial_sums, first_sum, second_sum, channel_count, block_channels)


@triton.jit
def _forward_kernel(
    x: tl.tensor,
    shortcut: tl.tensor,
    y: tl.tensor,
    partial_sums: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batch_counter: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    pixel_count: tl.tensor,
    relu: tl.constexpr,
    channel_count: tl.constexpr,
    block_channels: tl.constexpr,
    block_pixels: tl.constexpr,
) -> None:
    channel_indices, channel_mask = _get_channel_indices(channel_count, block_channels)
    first_sum, second_sum = _reduce_partial_sums(partial_sums, channel_count, block_channels, block_pixels)
    mean = tl.load(x + channel_indices, channel_mask, 0).to(tl.float32) + first_sum / pixel_count
    variance = tl.maximum(second_sum / pixel_count - first_sum / pixel_count * (first_sum / pixel_count), 0)
    inverse_std = tl.rsqrt(variance + eps)
    if tl.program_id(0) == 0:
        tl.store(statistics + channel_indices, mean, channel_mask)
        tl.store(statistics + channel_count + channel_indices, inverse_std, channel_mask)
        unbiased_variance = variance * pixel_count / (pixel_count - 1)
        tl.store(
            running_mean + channel_indices,
            tl.load(running_mean + channel_indices, channel_mask) * (1 - momentum) + momentum * mean,
            channel_mask,
        )
        tl.store(
            running_var + channel_indices,
            tl.load(running_var + channel_indices, channel_mask) * (1 - momentum) + momentum * unbiased_variance,
            channel_mask,
        )
        if tl.program_id(1) == 0:
            tl.atomic_add(batch_counter, 1)
    scale = tl.load(weight + channel_indices, channel_mask, 0) * inverse_std
    shift = tl.load(bias + channel_indices, channel_mask, 0)
    for start in range(tl.program_id(0) * block_pixels, pixel_count, tl.num_programs(0) * block_pixels):
        offsets, mask = _get_block_offsets(start, pixel_count, channel_count, block_channels, block_pixels)
        value = (tl.load(x + offsets, mask, 0).to(tl.float32) - mean[None, :]) * scale[None, :] + shift[None, :]
        if shortcut is not None:
            value += tl.load(shortcut + offsets, mask, 0).to(tl.float32)
        if relu:
            value = tl.where(value < 0, 0, value)
        tl.store(y + offsets, value.to(y.dtype.element_ty), mask)


@triton.jit
def _load_backward_inputs(
    dy: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    mean: tl.tensor,
    inverse_std: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a block's gradient before the ReLU, and its normalized input."""
    gradient = tl.load(dy + offsets, mask, 0).to(tl.float32)
    if y is not None:
        gradient = tl.where(tl.load(y + offsets, mask, 0) <= 0, 0, gradient)
    return gradient, (tl.load(x + offsets, mask, 0).to(tl.float32) - mean[None, :]) * inverse_std[None, :]


@triton.jit
def _gradient_sums_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    partial_sums: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.constexpr,
    block_channels: tl.constexpr,
    block_pixels: tl.constexpr,
) -> None:
    channel_indices, channel_mask = _get_channel_indices(channel_count, block_channels)
    mean = tl.load(statistics + channel_indices, channel_mask, 0)
    inverse_std = tl.load(statistics + channel_count + channel_indices, channel_mask, 0)
    first_sum = tl.zeros((block_pixels, block_channels), tl.float32)
    second_sum = tl.zeros((block_pixels, block_channels), tl.float32)
    for start in range(tl.program_id(0) * block_pixels, pixel_count, tl.num_programs(0) * block_pixels):
        offsets, mask = _get_block_offsets(start, pixel_count, channel_count, block_channels, block_pixels)
        gradient, normalized = _load_backward_inputs(dy, x, y, mean, inverse_std, offsets, mask)
        first_sum += gradient
        second_sum += gradient * normalized
    _store_partial_sums(partial_sums, first_sum, second_sum, channel_count, block_channels)


@triton.jit
def _backward_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    partial_sums: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    dshortcut: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.constexpr,
    block_channels: tl.constexpr,
    block_pixels: tl.constexpr,
) -> None:
    channel_indices, channel_mask = _get_channel_indices(channel_count, block_channels)
    mean = tl.load(statistics + channel_indices, channel_mask, 0)
    inverse_std = tl.load(statistics + channel_count + channel_indices, channel_mask, 0)
    first_sum, second_sum = _reduce_partial_sums(partial_sums, channel_count, block_channels, block_pixels)
    if tl.program_id(0) == 0:
        tl.store(dbias + channel_indices, first_sum, channel_mask)
        tl.store(dweight + channel_indices, second_sum, channel_mask)
    scale = tl.load(weight + channel_indices, channel_mask, 0) * inverse_std
    for start in range(tl.program_id(0) * block_pixels, pixel_count, tl.num_programs(0) * block_pixels):
        offsets, mask = _get_block_offsets(start, pixel_count, channel_count, block_channels, block_pixels)
        gradient, normalized = _load_backward_inputs(dy, x, y, mean, inverse_std, offsets, mask)
        if dshortcut is not None:
            tl.store(dshortcut + offsets, gradient.to(dshortcut.dtype.element_ty), mask)
        value = scale[None, :] * (
            gradient - (first_sum / pixel_count)[None, :] - normalized * (second_sum / pixel_count)[None, :]
        )
        tl.store(dx + offsets, value.to(dx.dtype.element_ty), mask)


def _plan_launch(x: Tensor) -> tuple[tuple[int, int], int, dict[str, int], Tensor]:
    """Return the launch grid, the pixel count, the launch options and a buffer for each program's partial sums."""
    channel_count = x.shape[1]
    pixel_count = x.numel() // channel_count
    block_channels = min(64, triton.next_power_of_2(channel_count))
    channel_block_count = triton.cdiv(channel_count, block_channels)
    block_pixels = BLOCK_SIZE // block_channels
    shard_count = max(1, min(pixel_count // (2 * block_pixels), MAX_PROGRAM_COUNT // channel_block_count))
    launch_options = {
        "channel_count": channel_count,
        "block_channels": block_channels,
        "block_pixels": block_pixels,
        "num_warps": 8,
        "enable_fp_fusion": True,
    }
    return (
        (shard_count, channel_block_count),
        pixel_count,
        launch_options,
        x.new_empty(shard_count, 2, channel_count, dtype=torch.float32),
    )


class BatchNorm(torch.autograd.Function):
    """The training-mode forward and backward pass of `layer`. It updates the running statistics."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, layer: nn.BatchNorm2d, relu: bool
    ) -> Tensor:
        grid, pixel_count, launch_options, partial_sums = _plan_launch(x)
        y = torch.empty_like(x)
        statistics = partial_sums.new_empty(2, x.shape[1])
        running_state = layer.running_mean, layer.running_var, layer.num_batches_tracked, layer.momentum, layer.eps
        _moments_kernel[grid](x, partial_sums, pixel_count, **launch_options)
        _forward_kernel[grid](
            x, shortcut, y, partial_sums, statistics, weight, bias, *running_state, pixel_count, relu, **launch_options
        )
        ctx.save_for_backward(x, y if relu else None, statistics, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, y, statistics, weight = ctx.saved_tensors
        grid, pixel_count, launch_options, partial_sums = _plan_launch(x)
        dy = dy.contiguous(memory_format=torch.channels_last)
        dx = torch.empty_like(x)
        dweight = torch.empty_like(weight)
        dbias = torch.empty_like(weight)
        dshortcut = torch.empty_like(x) if ctx.needs_input_grad[1] else None
        _gradient_sums_kernel[grid](dy, x, y, statistics, partial_sums, pixel_count, **launch_options)
        _backward_kernel[grid](
            dy, x, y, statistics, partial_sums, weight, dx, dshortcut, dweight, dbias, pixel_count, **launch_options
        )
        return dx, dshortcut, dweight, dbias, None, None
