"""2x2 max pooling of a channels-last batch. No indices are saved: the backward pass locates the maxima again."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from erasing_app.kernels.cpu.openmp import OpenMPKernel, get_thread_range
from erasing_app.kernels.cpu.simd import load, maximum, select_less_equal, splat, store
from erasing_app.kernels.support import VECTOR_WIDTH, supports_cpu_kernels


@OpenMPKernel
def forward_kernel(arguments: Any) -> None:
    x, y, batch_size, channel_count, height, width = arguments[0]
    start, stop = get_thread_range(batch_size * (height // 2))
    row_stride = width * channel_count
    for row in range(start, stop):
        row_offset = (row // (height // 2) * height + row % (height // 2) * 2) * row_stride
        for column in range(width // 2):
            for channel in range(0, channel_count, VECTOR_WIDTH):
                input_offset = row_offset + 2 * column * channel_count + channel
                upper_max = maximum(load(x, input_offset), load(x, input_offset + channel_count))
                lower_max = maximum(
                    load(x, input_offset + row_stride), load(x, input_offset + row_stride + channel_count)
                )
                store(y, (row * (width // 2) + column) * channel_count + channel, maximum(upper_max, lower_max))


@OpenMPKernel
def backward_kernel(arguments: Any) -> None:
    dy, x, y, dx, batch_size, channel_count, height, width = arguments[0]
    start, stop = get_thread_range(batch_size * (height // 2))
    row_stride = width * channel_count
    zero = splat(0)
    for row in range(start, stop):
        row_offset = (row // (height // 2) * height + row % (height // 2) * 2) * row_stride
        for column in range(width // 2):
            for channel in range(0, channel_count, VECTOR_WIDTH):
                output_offset = (row * (width // 2) + column) * channel_count + channel
                max_value = load(y, output_offset)
                remaining_gradient = load(dy, output_offset)
                # On a tie, the first maximum receives the gradient, as in PyTorch.
                for corner in range(4):
                    input_offset = (
                        row_offset + corner // 2 * row_stride + (2 * column + corner % 2) * channel_count + channel
                    )
                    gradient = select_less_equal(max_value, load(x, input_offset), remaining_gradient, zero)
                    store(dx, input_offset, gradient)
                    remaining_gradient = remaining_gradient - gradient


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        batch_size, channel_count, height, width = x.shape
        y = x.new_empty(batch_size, height // 2, width // 2, channel_count).permute(0, 3, 1, 2)
        forward_kernel(x, y, *x.shape)
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        x, y = ctx.saved_tensors
        dy = dy.contiguous(memory_format=torch.channels_last)
        if torch.is_grad_enabled() or not supports_cpu_kernels(dy):
            # Double backward needs operators that autograd can record.
            return F.max_unpool2d(dy, F.max_pool2d(x, 2, return_indices=True)[1], (2, 2), output_size=x.shape)
        # An odd last row or column belongs to no window.
        dx = torch.zeros_like(x) if x.shape[2] % 2 or x.shape[3] % 2 else torch.empty_like(x)
        backward_kernel(dy, x, y, dx, *x.shape)
        return dx
