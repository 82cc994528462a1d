"""Fused convolution, max pooling and maxout on a CPU.

Pooling and maxout select one of eight convolution outputs, so only that one has a gradient. The backward pass visits
only the selected outputs, whereas a dense one would also multiply by the seven zeros. `argmax` holds three bits: 4 for
the second filter of the pair, 2 for the lower row, 1 for the right column.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from erasing_app.kernels.cpu.maxout_winograd import convolve_and_pool
from erasing_app.kernels.cpu.openmp import OpenMPKernel, get_thread_range
from erasing_app.kernels.cpu.row_accumulation import accumulate_rows
from erasing_app.kernels.cpu.simd import load, maximum, select_less_equal, splat, store
from erasing_app.kernels.support import VECTOR_WIDTH

PIXELS_PER_CHUNK = 2**15
"""Large enough to amortize the weight transform, and small enough for the transformed inputs to fit in the cache."""


class ConvPoolMaxout(torch.autograd.Function):
    """`MaxoutConv` for at least `VECTOR_WIDTH` filter pairs. It computes in float32 even under autocast."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        images = _convert_to_channels_last_float(images)
        weight = _convert_to_channels_last_float(weight)
        batch_size, _, height, width = images.shape
        filter_count, _, kernel_size, _ = weight.shape
        output_height = (height - kernel_size + 1) // 2
        output_width = (width - kernel_size + 1) // 2
        output, argmax = (
            _allocate_channels_last(batch_size, filter_count // 2, output_height, output_width) for _ in range(2)
        )
        chunk_size = math.ceil(PIXELS_PER_CHUNK / (height * width))
        for start in range(0, batch_size, chunk_size):
            chunk = images[start : start + chunk_size]
            pooled, pool_indices = (
                _allocate_channels_last(len(chunk), filter_count, output_height, output_width) for _ in range(2)
            )
            convolve_and_pool(chunk, weight, bias.float(), pooled, pool_indices)
            _maxout_kernel(
                pooled,
                pool_indices,
                output,
                argmax,
                start * output_height * output_width,
                len(chunk) * output_height * output_width,
                filter_count // 2,
            )
        ctx.save_for_backward(images, weight, argmax)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        gradient = _convert_to_channels_last_float(gradient)
        images, weight, argmax = ctx.saved_tensors
        weight_gradient_kernel, input_gradient_kernel = _create_backward_kernels(weight.shape[2], weight.shape[1])
        sizes = *gradient.shape, *images.shape[2:]
        weight_gradient = torch.zeros_like(weight)
        bias_gradient = weight.new_zeros(len(weight))
        input_gradient = None
        weight_gradient_kernel(gradient, argmax, images, weight_gradient, bias_gradient, *sizes)
        if ctx.needs_input_grad[0]:
            input_gradient = torch.zeros_like(images)
            input_gradient_kernel(gradient, argmax, weight, input_gradient, *sizes)
        return input_gradient, weight_gradient, bias_gradient


def _convert_to_channels_last_float(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous(memory_format=torch.channels_last)


def _allocate_channels_last(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)


@OpenMPKernel
def _maxout_kernel(arguments: Any) -> None:
    pooled, pool_indices, output, argmax, first_pixel, pixel_count, pair_count = arguments[0]
    for pixel in range(*get_thread_range(pixel_count)):
        for block in range(0, pair_count, VECTOR_WIDTH):
            pair = min(block, pair_count - VECTOR_WIDTH)
            offset = 2 * pixel * pair_count + pair
            output_offset = (first_pixel + pixel) * pair_count + pair
            first_value = load(pooled, offset)
            second_value = load(pooled, offset + pair_count)
            store(output, output_offset, maximum(first_value, second_value))
            store(
                argmax,
                output_offset,
                select_less_equal(
                    second_value,
                    first_value,
                    load(pool_indices, offset),
                    load(pool_indices, offset + pair_count) + splat(4),
                ),
            )


@cache
def _create_backward_kernels(kernel_size: int, channel_count: int) -> tuple[OpenMPKernel, OpenMPKernel]:
    """Return the kernels specialized for `kernel_size` and `channel_count`, which make the row length a constant."""
    row_length = kernel_size * channel_count

    def weight_gradient_kernel(arguments: Any) -> None:
        """Compute each filter's gradient as the weighted sum of the patches where it was the maximum."""
        (
            gradient,
            argmax,
            images,
            weight_gradient,
            bias_gradient,
            batch_size,
            pair_count,
            output_height,
            output_width,
            height,
            width,
        ) = arguments[0]
        starts = np.empty((2, batch_size * output_height * output_width), np.int64)
        factors = np.empty(starts.shape, np.float32)
        term_counts = np.zeros(2, np.int64)
        for pair in range(*get_thread_range(pair_count)):
            offset = pair
            for image in range(batch_size):
                for row in range(output_height):
                    for column in range(output_width):
                        max_index = np.int64(argmax[offset])
                        y = 2 * row + (max_index >> 1 & 1)
                        x = 2 * column + (max_index & 1)
                        max_member = np.uint64(max_index >> 2)
                        term_index = np.uint64(term_counts[max_member])
                        starts[max_member, term_index] = ((image * height + y) * width + x) * channel_count
                        factors[max_member, term_index] = gradient[offset]
                        term_counts[max_member] += 1
                        offset += pair_count
            for member in range(2):
                filter_index = pair + member * pair_count
                terms = (starts[member], factors[member], term_counts[member])
                total = np.float32(0)
                for i in range(term_counts[member]):
                    total += factors[member, i]
                bias_gradient[filter_index] = total
                for kernel_row in range(kernel_size):
                    accumulate_rows(
                        weight_gradient,
                        (filter_index * kernel_size + kernel_row) * row_length,
                        images,
                        kernel_row * width * channel_count,
                        terms,
                        row_length,
                    )
                term_counts[member] = 0

    def input_gradient_kernel(arguments: Any) -> None:
        """Compute each patch's gradient as the weighted sum of the filters that were the maximum there."""
        gradient, argmax, weight, input_gradient, batch_size, pair_count, output_height, output_width, height, width = (
            arguments[0]
        )
        starts = np.empty((4, pair_count), np.int64)
        factors = np.empty((4, pair_count), np.float32)
        term_counts = np.zeros(4, np.int64)
        for image in range(*get_thread_range(batch_size)):
            for row in range(output_height):
                for column in range(output_width):
                    offset = ((image * output_height + row) * output_width + column) * pair_count
                    for pair in range(pair_count):
                        max_index = np.int64(argmax[offset + pair])
                        pool_index = np.uint64(max_index & 3)
                        term_index = np.uint64(term_counts[pool_index])
                        starts[pool_index, term_index] = (
                            (pair + (max_index >> 2) * pair_count) * kernel_size * row_length
                        )
                        factors[pool_index, term_index] = gradient[offset + pair]
                        term_counts[pool_index] += 1
                    for corner in range(4):
                        terms = starts[corner], factors[corner], term_counts[corner]
                        start = (
                            (image * height + 2 * row + corner // 2) * width + 2 * column + corner % 2
                        ) * channel_count
                        for kernel_row in range(kernel_size):
                            accumulate_rows(
                                input_gradient,
                                start + kernel_row * width * channel_count,
                                weight,
                                kernel_row * row_length,
                                terms,
                                row_length,
                            )
                        term_counts[corner] = 0

    # Numba links cached code by name, so each shape needs unique names.
    for function in (weight_gradient_kernel, input_gradient_kernel):
        function.__qualname__ += f"_{kernel_size}x{channel_count}"
    return OpenMPKernel(weight_gradient_kernel), OpenMPKernel(input_gradient_kernel)
