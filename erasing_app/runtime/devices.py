"""Device-dependent batch sizes and host-to-device copies."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_UNPINNED_ASYNC_BYTES = 2**15
"""CUDA copies up to this many bytes asynchronously, even from memory that is not pinned."""


def get_inference_batch_size(height: int, width: int, device: torch.device) -> int:
    """Return a batch size for `height` x `width` images that saturates a GPU, or fits in a CPU's caches."""
    pixel_budget, max_batch_size = (2**23, 2048) if device.type == "cuda" else (2**18, 256)
    # The CPU kernels process 16 images at a time, and in smaller batches Python overhead dominates a deep network.
    min_batch_size = 16 if height * width <= 2**17 else 4
    return max(min_batch_size, min(max_batch_size, pixel_budget // (height * width)) // 16 * 16)


def copy_to_device(values: NDArray[np.generic] | Tensor, device: torch.device) -> Tensor:
    """Copy `values` to `device` without synchronizing with it."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return (tensor if tensor.nbytes <= MAX_UNPINNED_ASYNC_BYTES else tensor.pin_memory()).to(
            device, non_blocking=True
        )
    return tensor.to(device)
