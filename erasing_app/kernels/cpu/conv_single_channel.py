"""Convolution of single-channel images, for which PyTorch's weight gradient is slow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from erasing_app.kernels.cpu.openmp import OpenMPKernel, get_thread_index, get_thread_range
from erasing_app.kernels.cpu.simd import load, splat, store
from erasing_app.kernels.support import VECTOR_WIDTH

# The number of independent accumulators, which hide the latency of the multiply-add.
UNROLL_FACTOR = 4


@OpenMPKernel
def convolution_kernel(arguments: Any) -> None:
    x, y, weights, batch_size, height, width, out_channels, output_height, output_width, kernel_size, stride = (
        arguments[0]
    )
    start, stop = get_thread_range(batch_size * output_height)
    for row in range(start, stop):
        row_offset = (row // output_height * height + row % output_height * stride) * width
        for group_start in range(0, output_width, UNROLL_FACTOR):
            column = min(group_start, output_width - UNROLL_FACTOR)
            for out_channel in range(0, out_channels, VECTOR_WIDTH):
                sum0 = sum1 = sum2 = sum3 = splat(0)
                for tap_y in range(kernel_size):
                    for tap_x in range(kernel_size):
                        weight = load(weights, (tap_y * kernel_size + tap_x) * out_channels + out_channel)
                        offset = row_offset + tap_y * width + column * stride + tap_x
                        sum0 += splat(x[offset]) * weight
                        sum1 += splat(x[offset + stride]) * weight
                        sum2 += splat(x[offset + 2 * stride]) * weight
                        sum3 += splat(x[offset + 3 * stride]) * weight
                offset = (row * output_width + column) * out_channels + out_channel
                store(y, offset, sum0)
                store(y, offset + out_channels, sum1)
                store(y, offset + 2 * out_channels, sum2)
                store(y, offset + 3 * out_channels, sum3)


@OpenMPKernel
def weight_gradient_kernel(arguments: Any) -> None:
    """Accumulate `UNROLL_FACTOR` taps of each filter row, even if `kernel_size` is smaller."""
    x, dy, partial_sums, batch_size, height, width, out_channels, output_height, output_width, kernel_size, stride = (
        arguments[0]
    )
    start, stop = get_thread_range(batch_size * output_height)
    for row in range(start, stop):
        row_offset = (row // output_height * height + row % output_height * stride) * width
        for out_channel in range(0, out_channels, VECTOR_WIDTH):
            for tap_y in range(kernel_size):
                sum0 = sum1 = sum2 = sum3 = splat(0)
                for column in range(output_width):
                    gradient = load(dy, (row * output_width + column) * out_channels + out_channel)
                    offset = row_offset + tap_y * width + column * stride
                    sum0 += splat(x[offset]) * gradient
                    sum1 += splat(x[offset + 1]) * gradient
                    sum2 += splat(x[offset + 2]) * gradient
                    sum3 += splat(x[offset + 3]) * gradient
                offset = (get_thread_index() * kernel_size + tap_y) * UNROLL_FACTOR * out_channels + out_channel
                store(partial_sums, offset, load(partial_sums, offset) + sum0)
                store(partial_sums, offset + out_channels, load(partial_sums, offset + out_channels) + sum1)
                store(partial_sums, offset + 2 * out_channels, load(partial_sums, offset + 2 * out_channels) + sum2)
                store(partial_sums, offset + 3 * out_channels, load(partial_sums, offset + 3 * out_channels) + sum3)


def pad_input(x: Tensor, kernel_size: int) -> Tensor:
    """Return `x` as (N,H,W) with the convolution's padding, extended on the right to `UNROLL_FACTOR` taps."""
    padding = (kernel_size - 1) // 2
    return F.pad(x[:, 0].float(), (padding, padding + UNROLL_FACTOR - kernel_size, padding, padding)).contiguous()


def compute_convolution(x: Tensor, y: Tensor, weight: Tensor, stride: int, transposed: bool) -> None:
    """Write the convolution of `x` to `y`. `transposed` is unsupported: inputs that need a gradient use PyTorch."""
    kernel_size = weight.shape[2]
    padded_images = pad_input(x, kernel_size)
    convolution_kernel(
        padded_images, y, weight.flatten(1).T.contiguous(), *padded_images.shape, *y.shape[1:], kernel_size, stride
    )


def compute_weight_gradient(x: Tensor, dy: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Return the gradient of `weight`, given the input `x` and the output gradient `dy`."""
    kernel_size = weight.shape[2]
    padded_images = pad_input(x, kernel_size)
    partial_sums = weight.new_zeros(torch.get_num_threads(), kernel_size, UNROLL_FACTOR, len(weight))
    weight_gradient_kernel(padded_images, dy, partial_sums, *padded_images.shape, *dy.shape[1:], kernel_size, stride)
    return torch.empty_like(weight).copy_(partial_sums.sum(0)[None, :, :kernel_size].movedim(3, 0))
