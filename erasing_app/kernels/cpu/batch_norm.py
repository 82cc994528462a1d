"""Fused batch norm, shortcut addition and activation of a channels-last batch: two passes forward, two backward."""

from typing import Any

import torch
from numba import njit
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from erasing_app.kernels.cpu.openmp import (
    OpenMPKernel,
    get_thread_count,
    get_thread_index,
    get_thread_range,
    synchronize_threads,
)
from erasing_app.kernels.cpu.simd import load, maximum, select_less_equal, splat, sqrt, store
from erasing_app.kernels.support import HARDSWISH, RELU, VECTOR_WIDTH, supports_cpu_kernels

# Pixels are summed in registers in blocks of this size, which also limits rounding errors.
PIXELS_PER_BLOCK = 32
# A thread's scratch buffer has one value per channel in each row: two shared sums and two private coefficients.
SCRATCH_ROWS = 4


@njit(inline="always")
def apply_activation(value: Any, activation: int) -> Any:
    zero = splat(0)
    if activation == HARDSWISH:
        middle_branch = select_less_equal(splat(3), value, value, value * (value * splat(1 / 6) + splat(0.5)))
        return select_less_equal(value, splat(-3), zero, middle_branch)
    return select_less_equal(value, zero, zero, value) if activation == RELU else value


@njit(inline="always")
def backpropagate_activation(gradient: Any, value: Any, activation: int) -> Any:
    """Return the gradient of the activation's input `value`, given the `gradient` of its output."""
    zero = splat(0)
    if activation == HARDSWISH:
        middle_branch = select_less_equal(splat(3), value, gradient, gradient * (value * splat(1 / 3) + splat(0.5)))
        return select_less_equal(value, splat(-3), zero, middle_branch)
    return select_less_equal(value, zero, zero, gradient)


@njit(inline="always")
def reduce_thread_sums(scratch: Any, channel_count: int, channel: int) -> tuple[Any, Any]:
    first_sum = second_sum = splat(0)
    for thread in range(get_thread_count()):
        first_sum += load(scratch, thread * SCRATCH_ROWS * channel_count + channel)
        second_sum += load(scratch, (thread * SCRATCH_ROWS + 1) * channel_count + channel)
    return first_sum, second_sum


@OpenMPKernel
def forward_kernel(arguments: Any) -> None:
    (
        x,
        shortcut,
        y,
        weight,
        bias,
        running_mean,
        running_var,
        statistics,
        scratch,
        pixel_count,
        channel_count,
        has_shortcut,
        activation,
        training,
        momentum,
        eps,
    ) = arguments[0]
    start, stop = get_thread_range(pixel_count)
    sum_offset = get_thread_index() * SCRATCH_ROWS * channel_count
    square_offset = sum_offset + channel_count
    scale_offset = sum_offset + 2 * channel_count
    shift_offset = sum_offset + 3 * channel_count
    zero = splat(0)
    if training:
        for block_start in range(start, stop, PIXELS_PER_BLOCK):
            for channel in range(0, channel_count, VECTOR_WIDTH):
                # Subtracting the first pixel avoids catastrophic cancellation in the variance if the mean is large.
                origin = load(x, channel)
                total = zero
                square_sum = zero
                for pixel in range(block_start, min(block_start + PIXELS_PER_BLOCK, stop)):
                    deviation = load(x, pixel * channel_count + channel) - origin
                    total += deviation
                    square_sum += deviation * deviation
                store(scratch, sum_offset + channel, load(scratch, sum_offset + channel) + total)
                store(scratch, square_offset + channel, load(scratch, square_offset + channel) + square_sum)
        synchronize_threads()
    for channel in range(0, channel_count, VECTOR_WIDTH):
        if training:
            total, square_sum = reduce_thread_sums(scratch, channel_count, channel)
            mean_deviation = total / splat(pixel_count)
            mean = load(x, channel) + mean_deviation
            variance = maximum(square_sum / splat(pixel_count) - mean_deviation * mean_deviation, zero)
        else:
            mean = load(running_mean, channel)
            variance = load(running_var, channel)
        inverse_std = splat(1) / sqrt(variance + splat(eps))
        scale = load(weight, channel) * inverse_std
        store(scratch, scale_offset + channel, scale)
        store(scratch, shift_offset + channel, load(bias, channel) - mean * scale)
        if training and get_thread_index() == 0:
            store(statistics, channel, mean)
            store(statistics, channel_count + channel, inverse_std)
            store(statistics, 2 * channel_count + channel, scale)
            store(statistics, 3 * channel_count + channel, load(scratch, shift_offset + channel))
            old_weight = splat(1 - momentum)
            new_weight = splat(momentum)
            unbiased_variance = variance * splat(pixel_count / (pixel_count - 1))
            store(running_mean, channel, old_weight * load(running_mean, channel) + new_weight * mean)
            store(running_var, channel, old_weight * load(running_var, channel) + new_weight * unbiased_variance)
    for pixel in range(start, stop):
        for channel in range(0, channel_count, VECTOR_WIDTH):
            element_offset = pixel * channel_count + channel
            value = load(x, element_offset) * load(scratch, scale_offset + channel) + load(
                scratch, shift_offset + channel
            )
            if has_shortcut:
                value += load(shortcut, element_offset)
            store(y, element_offset, apply_activation(value, activation))


@OpenMPKernel
def backward_kernel(arguments: Any) -> None:
    """Compute the gradients. Without a shortcut, `y` is recomputed from `x`, which saves memory bandwidth."""
    (
        dy,
        x,
        y,
        statistics,
        dx,
        dshortcut,
        dweight,
        dbias,
        scratch,
        pixel_count,
        channel_count,
        has_shortcut,
        activation,
    ) = arguments[0]
    start, stop = get_thread_range(pixel_count)
    sum_offset = get_thread_index() * SCRATCH_ROWS * channel_count
    product_offset = sum_offset + channel_count
    slope_offset = sum_offset + 2 * channel_count
    shift_offset = sum_offset + 3 * channel_count
    zero = splat(0)
    for block_start in range(start, stop, PIXELS_PER_BLOCK):
        for channel in range(0, channel_count, VECTOR_WIDTH):
            mean = load(statistics, channel)
            total = zero
            product_sum = zero
            scale = load(statistics, 2 * channel_count + channel)
            shift = load(statistics, 3 * channel_count + channel)
            for pixel in range(block_start, min(block_start + PIXELS_PER_BLOCK, stop)):
                element_offset = pixel * channel_count + channel
                gradient = load(dy, element_offset)
                if activation:
                    value = load(y, element_offset) if has_shortcut else load(x, element_offset) * scale + shift
                    gradient = backpropagate_activation(gradient, value, activation)
                if has_shortcut:
                    store(dshortcut, element_offset, gradient)
                total += gradient
                product_sum += gradient * (load(x, element_offset) - mean)
            store(scratch, sum_offset + channel, load(scratch, sum_offset + channel) + total)
            store(scratch, product_offset + channel, load(scratch, product_offset + channel) + product_sum)
    synchronize_threads()
    for channel in range(0, channel_count, VECTOR_WIDTH):
        total, product_sum = reduce_thread_sums(scratch, channel_count, channel)
        inverse_std = load(statistics, channel_count + channel)
        slope = product_sum * inverse_std * inverse_std / splat(pixel_count)
        store(scratch, slope_offset + channel, slope)
        store(scratch, shift_offset + channel, total / splat(pixel_count) - slope * load(statistics, channel))
        if get_thread_index() == 0:
            store(dweight, channel, product_sum * inverse_std)
            store(dbias, channel, total)
    for pixel in range(start, stop):
        for channel in range(0, channel_count, VECTOR_WIDTH):
            element_offset = pixel * channel_count + channel
            value = load(x, element_offset)
            gradient = load(dshortcut if has_shortcut else dy, element_offset)
            scale = load(statistics, 2 * channel_count + channel)
            if activation and not has_shortcut:
                gradient = backpropagate_activation(
                    gradient, value * scale + load(statistics, 3 * channel_count + channel), activation
                )
            store(
                dx,
                element_offset,
                (gradient - (value * load(scratch, slope_offset + channel) + load(scratch, shift_offset + channel)))
                * scale,
            )


def allocate_scratch(weight: Tensor) -> Tensor:
    return weight.new_zeros(torch.get_num_threads(), SCRATCH_ROWS, len(weight))


def compute_batch_norm(x: Tensor, shortcut: Tensor | None, layer: Any, activation: int) -> tuple[Tensor, Tensor]:
    """Return the output of `layer` and, in training, the mean, inverse std, scale and shift of each channel.

    In evaluation, a channel count that is an odd multiple of half a vector is processed two pixels at a time.
    """
    vectors = [layer.weight, layer.bias, layer.running_mean, layer.running_var]
    has_shortcut = shortcut is not None
    if x.shape[1] % VECTOR_WIDTH:
        vectors = [vector.repeat(2) for vector in vectors]
    channel_count = len(vectors[0])
    y = torch.empty_like(x)
    statistics = vectors[0].new_empty(4, channel_count)
    forward_kernel(
        x,
        x if shortcut is None else shortcut,
        y,
        *vectors,
        statistics,
        allocate_scratch(vectors[0]),
        x.numel() // channel_count,
        channel_count,
        has_shortcut,
        activation,
        layer.training,
        float(layer.momentum),
        float(layer.eps),
    )
    return y, statistics


class BatchNorm(torch.autograd.Function):
    """`compute_batch_norm` in training mode, with its gradients. `HARDSWISH` does not support a shortcut."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, layer: nn.Module, activation: int
    ) -> Tensor:
        y, statistics = compute_batch_norm(x, shortcut, layer, activation)
        ctx.save_for_backward(x, y if activation == RELU else x, weight, bias, statistics)
        ctx.activation = activation
        ctx.has_shortcut = shortcut is not None
        ctx.eps = layer.eps
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, y, weight, bias, statistics = ctx.saved_tensors
        dy = dy.contiguous(memory_format=torch.channels_last)
        if torch.is_grad_enabled() or not supports_cpu_kernels(dy):
            # Double backward needs operators that autograd can record.
            if ctx.activation == HARDSWISH:
                dy = torch.ops.aten.hardswish_backward(dy, batch_norm(x, None, None, weight, bias, True, eps=ctx.eps))
            dshortcut = dy * (y > 0) if ctx.activation == RELU else dy
            dx, dweight, dbias = torch.ops.aten.native_batch_norm_backward(
                dshortcut, x, weight, None, None, *statistics[:2], True, ctx.eps, [True] * 3
            )
        else:
            dx = torch.empty_like(x)
            dweight = torch.empty_like(weight)
            dbias = torch.empty_like(weight)
            dshortcut = torch.empty_like(x) if ctx.has_shortcut else dx
            channel_count = len(weight)
            backward_kernel(
                dy,
                x,
                y,
                statistics,
                dx,
                dshortcut,
                dweight,
                dbias,
                allocate_scratch(weight),
                x.numel() // channel_count,
                channel_count,
                ctx.has_shortcut,
                ctx.activation,
            )
        return dx, dshortcut if ctx.has_shortcut else None, dweight, dbias, None, None
