"""Backend selection and the autograd function of the CPU convolution kernels."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from erasing_app.kernels.cpu import conv_depthwise, conv_direct, conv_single_channel, conv_winograd, gemm_tiles
from erasing_app.kernels.support import VECTOR_WIDTH, supports_cpu_kernels

# Every thread holds a full weight gradient, and with more weights PyTorch's convolution is as fast.
MAX_WEIGHT_COUNT = 600_000
# Winograd's method is faster up to this weight count, given MIN_PIXELS_PER_THREAD pixels per thread.
MAX_WINOGRAD_WEIGHT_COUNT = 2_400_000
MIN_PIXELS_PER_THREAD = 512
# With fewer pixels per batch, the weight transform costs more than Winograd's method saves.
MIN_WINOGRAD_PIXELS = 1024


def select_conv_backend(x: Tensor, weight: Tensor, stride: int, groups: int) -> ModuleType | None:
    """Return the module whose kernels compute this size-preserving convolution, or None if there is none.

    `x` and the float32 `weight` must satisfy `supports_cpu_kernels`. The kernels do not validate their arguments.
    """
    if groups > 1:
        is_depthwise = groups == len(weight) == x.shape[1]
        return conv_depthwise if is_depthwise and _is_depthwise_faster(x, weight, stride) else None
    has_large_shards = (
        x.dtype == torch.float32 and x.numel() // x.shape[1] >= MIN_PIXELS_PER_THREAD * torch.get_num_threads()
    )
    if weight.numel() > (MAX_WINOGRAD_WEIGHT_COUNT if has_large_shards else MAX_WEIGHT_COUNT):
        return None
    out_channels, in_channels, kernel_size, kernel_width = weight.shape
    if (in_channels, kernel_width) != (x.shape[1], kernel_size) or out_channels % VECTOR_WIDTH:
        return None
    dtype = get_output_dtype()
    min_side = min(x.shape[2:])
    if in_channels == 1 and x.dtype == torch.float32 and dtype != torch.float16:
        is_supported = kernel_size <= conv_single_channel.UNROLL_FACTOR <= min_side // stride
        return conv_single_channel if is_supported and not x.requires_grad else None
    if in_channels % VECTOR_WIDTH or x.dtype != dtype:
        return None
    if dtype == torch.bfloat16:
        is_supported = len(x) % VECTOR_WIDTH == 0 and kernel_size % 2 == 1 and stride <= 2
        return conv_direct if gemm_tiles.SUPPORTS_BFLOAT16 and is_supported else None
    is_supported = gemm_tiles.SUPPORTS_FLOAT32 and (kernel_size, stride) == (3, 1) and min_side >= kernel_size
    return conv_winograd if is_supported and x.numel() // in_channels >= MIN_WINOGRAD_PIXELS else None


def _is_depthwise_faster(x: Tensor, weight: Tensor, stride: int) -> bool:
    """Return whether the depthwise kernels apply and PyTorch's backward pass is slow. Its forward pass is faster."""
    kernel_size = weight.shape[2]
    is_supported = (
        len(weight) >= VECTOR_WIDTH
        and kernel_size % 2 == 1
        and kernel_size == weight.shape[3]
        and x.dtype == get_output_dtype()
    )
    is_slow_in_pytorch = kernel_size > 3 or (stride > 1 and x.dtype == torch.bfloat16)
    return is_supported and is_slow_in_pytorch and torch.is_grad_enabled() and weight.requires_grad


def get_output_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


class Convolution(torch.autograd.Function):
    """A convolution by the `backend` that `select_conv_backend` returned. The output dtype follows autocast."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, backend: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        ctx.backend = backend
        kernel_size = weight.shape[2]
        output_shape = (len(x), len(weight), *((side - 2 + kernel_size % 2) // stride + 1 for side in x.shape[2:]))
        y = torch.empty(output_shape, dtype=get_output_dtype(), device=x.device, memory_format=torch.channels_last)
        backend.compute_convolution(x, y, weight, stride, transposed=False)
        return y

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        stride = ctx.stride
        dy = dy.contiguous(memory_format=torch.channels_last)
        dx = dweight = None
        if torch.is_grad_enabled() or not supports_cpu_kernels(dy, 1):
            # Double backward needs operators that autograd can record.
            padding = (weight.shape[2] - 1) // 2
            groups = x.shape[1] // weight.shape[1]
            geometry = ([stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups)
            dx, dweight, _ = torch.ops.aten.convolution_backward(
                dy, x.to(dy.dtype), weight.to(dy.dtype), None, *geometry, [*ctx.needs_input_grad[:2], False]
            )
            return dx, dweight, None, None
        if ctx.needs_input_grad[1]:
            dweight = ctx.backend.compute_weight_gradient(x, dy, weight, stride)
        if ctx.needs_input_grad[0]:
            dx = torch.empty_like(x)
            ctx.backend.compute_convolution(dy, dx, weight, stride, transposed=True)
        return dx, dweight, None, None
