"""The facade of the CPU (Numba) and CUDA (Triton) kernels, and the only module of this package to import from outside.

A kernel module, and with it Numba, llvmlite or Triton, is imported by the first call whose arguments it may support.
The `try_*` functions return None if no kernel applies, and the caller then uses PyTorch's operators.

If the environment variable `ERASING_APP_KERNELS` is 0 when this package is imported, no kernel ever applies.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from erasing_app.kernels.support import (
    HARDSWISH,
    IDENTITY,
    RELU,
    VECTOR_WIDTH,
    disable_cpu_kernels,
    enable_cuda_kernels,
    supports_cpu_kernels,
    supports_cuda_kernels,
    supports_triton,
)

__all__ = [
    "VECTOR_WIDTH",
    "apply_max_pool",
    "disable_cpu_kernels",
    "enable_cuda_kernels",
    "supports_triton",
    "try_batch_norm",
    "try_conv_pool_maxout",
    "try_convolution",
]


def apply_max_pool(x: Tensor) -> Tensor:
    """Return `F.max_pool2d(x, 2)`, computed by a kernel if one applies."""
    if supports_cuda_kernels(x) and x.shape[2] % 2 == x.shape[3] % 2 == 0:
        import erasing_app.kernels.cuda.max_pool as cuda_max_pool

        return cuda_max_pool.MaxPool.apply(x)
    if supports_cpu_kernels(x) and min(x.shape[2:]) >= 2:
        import erasing_app.kernels.cpu.max_pool as cpu_max_pool

        return cpu_max_pool.MaxPool.apply(x)
    return F.max_pool2d(x, 2)


def try_convolution(x: Tensor, weight: Tensor, stride: int, groups: int) -> Tensor | None:
    """Return the convolution of `x` with padding `(kernel_size - 1) // 2` and no bias, or None if no kernel applies."""
    if not (supports_cpu_kernels(x, 1) and supports_cpu_kernels(weight, 1) and weight.dtype == torch.float32):
        return None
    import erasing_app.kernels.cpu.conv_dispatch as conv_dispatch

    backend = conv_dispatch.select_conv_backend(x, weight, stride, groups)
    return None if backend is None else conv_dispatch.Convolution.apply(x, weight, stride, backend)


def try_conv_pool_maxout(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Return the unpadded 5x5 convolution of `x` after 2x2 max pooling and maxout, or None if no kernel applies."""
    if not supports_cpu_kernels(x, 1) or len(weight) < 2 * VECTOR_WIDTH:
        return None
    import erasing_app.kernels.cpu.maxout as maxout

    return maxout.ConvPoolMaxout.apply(x, weight, bias)


def try_batch_norm(
    x: Tensor, shortcut: Tensor | None, layer: nn.BatchNorm2d, relu: bool, hardswish: bool
) -> Tensor | None:
    """Return the activation of `batch_norm(x) + shortcut`, or None if no kernel applies.

    In training mode, a kernel also updates the running statistics of `layer`. `hardswish` overrides `relu` and does not
    support a `shortcut`.
    """
    if layer.training and not hardswish and _supports_batch_norm_kernel(x, shortcut, layer, supports_cuda_kernels):
        import erasing_app.kernels.cuda.batch_norm as cuda_batch_norm

        return cuda_batch_norm.BatchNorm.apply(x, shortcut, layer.weight, layer.bias, layer, relu)
    supports_tensor = supports_cpu_kernels if layer.training else _supports_cpu_evaluation
    if not _supports_batch_norm_kernel(x, shortcut, layer, supports_tensor):
        return None
    import erasing_app.kernels.cpu.batch_norm as cpu_batch_norm

    activation = HARDSWISH if hardswish else RELU if relu else IDENTITY
    if layer.training:
        layer.get_buffer("num_batches_tracked").add_(1)
        return cpu_batch_norm.BatchNorm.apply(x, shortcut, layer.weight, layer.bias, layer, activation)
    return cpu_batch_norm.compute_batch_norm(x, shortcut, layer, activation)[0]


def _supports_batch_norm_kernel(
    x: Tensor, shortcut: Tensor | None, layer: nn.BatchNorm2d, supports_tensor: Callable[[Tensor], bool]
) -> bool:
    """Return whether a batch norm kernel, which does not validate its arguments, supports this call."""
    return (
        supports_tensor(x)
        and (shortcut is None or (supports_tensor(shortcut) and (shortcut.shape, shortcut.dtype) == (x.shape, x.dtype)))
        and (x.numel() > x.shape[1] if layer.training else not _needs_gradient(x, shortcut, *layer.parameters()))
        and not isinstance(layer, nn.SyncBatchNorm)
        and layer.track_running_stats
        and layer.momentum is not None
        and all(
            vector is not None
            and vector.device == x.device
            and vector.dtype == torch.float32
            and vector.shape == x.shape[1:2]
            for vector in (layer.weight, layer.bias, layer.running_mean, layer.running_var)
        )
    )


def _supports_cpu_evaluation(x: Tensor) -> bool:
    """Return whether the channels of one pixel of `x`, or of each pair of pixels, fill an integer number of vectors."""
    return supports_cpu_kernels(x) or (supports_cpu_kernels(x, VECTOR_WIDTH // 2) and x.numel() // x.shape[1] % 2 == 0)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
