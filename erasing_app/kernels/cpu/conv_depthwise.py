"""Depthwise convolution. PyTorch's backward pass is slow for 5x5 kernels, and for strides in bfloat16.

Channels are processed in blocks of 32. If fewer remain, the last block overlaps the previous one.
"""

from typing import Any

import torch
from numba import njit
from torch import Tensor

from erasing_app.kernels.cpu.openmp import OpenMPKernel, get_thread_index, get_thread_range
from erasing_app.kernels.cpu.simd import load, splat, store
from erasing_app.kernels.support import VECTOR_WIDTH


@njit(inline="always")
def compute_receptive_field(
    output_index: int, input_size: int, kernel_size: int, stride: int, transposed: int
) -> tuple[int, int, int]:
    """Return the first input index, the input count and the first tap index for `output_index`, along one axis."""
    if transposed:
        first_input = max(0, (output_index - kernel_size // 2 + stride - 1) // stride)
        return (
            first_input,
            min(input_size, (output_index + kernel_size // 2) // stride + 1) - first_input,
            output_index + kernel_size // 2 - first_input * stride,
        )
    window_start = output_index * stride - kernel_size // 2
    first_input = max(0, window_start)
    return first_input, min(input_size, window_start + kernel_size) - first_input, first_input - window_start


@OpenMPKernel
def convolution_kernel(arguments: Any) -> None:
    (
        x,
        y,
        weights,
        batch_size,
        channel_count,
        height,
        width,
        output_height,
        output_width,
        kernel_size,
        stride,
        transposed,
    ) = arguments[0]
    start, stop = get_thread_range(batch_size * output_height)
    tap_stride = (-stride if transposed else 1) * channel_count
    for row in range(start, stop):
        top, window_height, tap_y = compute_receptive_field(
            row % output_height, height, kernel_size, stride, transposed
        )
        for column in range(output_width):
            left, window_width, tap_x = compute_receptive_field(column, width, kernel_size, stride, transposed)
            window_offset = ((row // output_height * height + top) * width + left) * channel_count
            tap_offset = (tap_y * kernel_size + tap_x) * channel_count
            for block in range(0, channel_count, 2 * VECTOR_WIDTH):
                low_channel = min(block, channel_count - VECTOR_WIDTH)
                high_channel = min(block + VECTOR_WIDTH, channel_count - VECTOR_WIDTH)
                low_sum = high_sum = splat(0)
                for i in range(window_height):
                    x_offset = window_offset + i * width * channel_count
                    weight_offset = tap_offset + i * kernel_size * tap_stride
                    for _ in range(window_width):
                        low_sum += load(x, x_offset + low_channel) * load(weights, weight_offset + low_channel)
                        high_sum += load(x, x_offset + high_channel) * load(weights, weight_offset + high_channel)
                        x_offset = x_offset + channel_count
                        weight_offset = weight_offset + tap_stride
                store(y, (row * output_width + column) * channel_count + low_channel, low_sum)
                store(y, (row * output_width + column) * channel_count + high_channel, high_sum)


@OpenMPKernel
def weight_gradient_kernel(arguments: Any) -> None:
    x, dy, partial_sums, batch_size, channel_count, height, width, output_height, output_width, kernel_size, stride = (
        arguments[0]
    )
    start, stop = get_thread_range(batch_size * output_height)
    for row in range(start, stop):
        top, window_height, tap_y = compute_receptive_field(row % output_height, height, kernel_size, stride, 0)
        for tap_x in range(kernel_size):
            shift = tap_x - kernel_size // 2
            column_start = max(0, (stride - 1 - shift) // stride)
            column_stop = min(output_width, (width - 1 - shift) // stride + 1)
            for i in range(window_height):
                window_offset = (
                    (row // output_height * height + top + i) * width + column_start * stride + shift
                ) * channel_count
                tap_offset = ((get_thread_index() * kernel_size + tap_y + i) * kernel_size + tap_x) * channel_count
                # Load before any store, so that overlapping blocks accumulate only once.
                last_vector_sum = load(partial_sums, tap_offset + channel_count - VECTOR_WIDTH)
                for block in range(0, channel_count, 2 * VECTOR_WIDTH):
                    low_channel = min(block, channel_count - VECTOR_WIDTH)
                    high_channel = min(block + VECTOR_WIDTH, channel_count - VECTOR_WIDTH)
                    low_sum = (
                        last_vector_sum
                        if low_channel == channel_count - VECTOR_WIDTH
                        else load(partial_sums, tap_offset + low_channel)
                    )
                    high_sum = (
                        last_vector_sum
                        if high_channel == channel_count - VECTOR_WIDTH
                        else load(partial_sums, tap_offset + high_channel)
                    )
                    x_offset = window_offset
                    dy_offset = (row * output_width + column_start) * channel_count
                    for _ in range(column_start, column_stop):
                        low_sum += load(x, x_offset + low_channel) * load(dy, dy_offset + low_channel)
                        high_sum += load(x, x_offset + high_channel) * load(dy, dy_offset + high_channel)
                        x_offset = x_offset + stride * channel_count
                        dy_offset = dy_offset + channel_count
                    store(partial_sums, tap_offset + low_channel, low_sum)
                    store(partial_sums, tap_offset + high_channel, high_sum)


def compute_convolution(x: Tensor, y: Tensor, weight: Tensor, stride: int, transposed: bool) -> None:
    """Write the convolution of `x` to `y`. The `transposed` convolution gives the input gradient."""
    convolution_kernel(
        x, y, weight.flatten(1).T.contiguous(), *x.shape, *y.shape[2:], weight.shape[2], stride, transposed
    )


def compute_weight_gradient(x: Tensor, dy: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Return the gradient of `weight`, given the input `x` and the output gradient `dy`."""
    channel_count, _, kernel_size, _ = weight.shape
    partial_sums = weight.new_zeros(torch.get_num_threads(), kernel_size, kernel_size, channel_count)
    weight_gradient_kernel(x, dy, partial_sums, *x.shape, *dy.shape[2:], kernel_size, stride)
    return torch.empty_like(weight).copy_(partial_sums.sum(0).movedim(2, 0)[:, None])
