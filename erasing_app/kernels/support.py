"""Predicates that decide whether a kernel may run. Importing this module imports neither Numba nor Triton."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor, nn

KERNELS_ENABLED = os.environ.get("ERASING_APP_KERNELS") != "0"
VECTOR_WIDTH = 16
"""The number of float32 values in the widest CPU vector register (AVX-512)."""
# The activations of the fused batch norm, as the integers that the CPU kernel receives.
IDENTITY, RELU, HARDSWISH = range(3)

# A symbol lookup in PyTorch's extension module also searches the libraries that it is linked to.
OPENMP_RUNTIME = ctypes.CDLL(torch._C.__file__)
# Windows builds have a different OpenMP interface.
HAS_OPENMP = hasattr(OPENMP_RUNTIME, "GOMP_parallel")

_cpu_kernels_enabled = ContextVar("cpu_kernels_enabled", default=True)
_cuda_kernels_enabled = ContextVar("cuda_kernels_enabled", default=False)


@contextmanager
def _override_variable(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def disable_cpu_kernels() -> AbstractContextManager[None]:
    """Return a context in which layers use PyTorch's CPU operators.

    It is for isolated forward passes, which are shorter than the import and compilation of the kernels.
    """
    return _override_variable(_cpu_kernels_enabled, False)


def enable_cuda_kernels() -> AbstractContextManager[None]:
    """Return a context in which layers may use the Triton kernels, unless `ERASING_APP_KERNELS` is 0.

    It is for CUDA graph capture. Outside a graph, the launch overhead cancels the speedup of the kernels.
    """
    return _override_variable(_cuda_kernels_enabled, True)


def supports_cpu_kernels(x: Tensor, channel_multiple: int = VECTOR_WIDTH) -> bool:
    """Return whether the CPU kernels are enabled and may read `x` through its data pointer.

    `x` must be a non-empty channels-last CPU batch that is not being traced or transformed, and its channel count must
    be a multiple of `channel_multiple`.
    """
    return (
        KERNELS_ENABLED
        and not torch.compiler.is_compiling()
        and type(x) in (Tensor, nn.Parameter)
        and x.is_cpu
        and HAS_OPENMP
        and _cpu_kernels_enabled.get()
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and x.dtype in (torch.float32, torch.bfloat16)
        and x.ndim == 4
        and x.numel() > 0
        and x.shape[1] % channel_multiple == 0
        and x.is_contiguous(memory_format=torch.channels_last)
    )


def supports_cuda_kernels(x: Tensor) -> bool:
    """Return whether the CUDA kernels, which do not validate their arguments, are enabled and may read `x`."""
    return (
        x.is_cuda
        and not torch.compiler.is_compiling()
        and _cuda_kernels_enabled.get()
        and x.dtype in (torch.float32, torch.bfloat16)
        and x.ndim == 4
        and x.is_contiguous(memory_format=torch.channels_last)
        and 0 < x.numel() < 2**30
        and supports_triton(x.device)
    )


def supports_triton(device: torch.device) -> bool:
    """Return whether Triton kernels are enabled and can run on `device`."""
    return KERNELS_ENABLED and _has_triton(device)


@cache
def _has_triton(device: torch.device) -> bool:
    """Return whether Triton works on `device`. It needs compute capability 8.0, a C compiler and Python's headers."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        from triton.runtime import driver

        return bool(driver.active.get_current_target())
    except Exception:  # each missing requirement raises a different type, and PyTorch's operators cover all cases
        return False
