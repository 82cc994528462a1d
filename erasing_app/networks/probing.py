"""Check that a network accepts a training batch, without changing the network or any random state."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from erasing_app.errors import UserError, check_argument
from erasing_app.kernels import disable_cpu_kernels

SHAPE_ERRORS = (RuntimeError, ValueError, AssertionError, IndexError, ZeroDivisionError)
"""The exception types that PyTorch's and timm's layers raise for an input of an unsupported shape."""


def check_network_accepts_batch(network: nn.Module, images: Tensor, arch: str) -> None:
    """Raise a `UserError` if `network`, in training mode, rejects a batch with the shape and dtype of `images`."""
    # Only a batch of one sample differs from larger ones: batch norm needs two values for each channel.
    sample_count, _, height, width = images.shape
    images = torch.zeros(2, *images.shape[1:], dtype=images.dtype)
    cause = find_forward_error(network, images[:sample_count])
    if cause is None:
        return
    check_argument(
        sample_count > 1 or find_forward_error(network, images),
        f"{arch} cannot train on one {height}x{width} image at a time: a batch norm would get one value per channel. "
        "Raise --data.batch_size to at least 2 x --trainer.devices x --trainer.accumulate_grad_batches.",
    )
    raise UserError(
        f"{arch} cannot process images of {height}x{width} pixels ({cause}). "
        "Set a larger --data.size that is a multiple of the network's stride, or choose another --model.arch."
    )


def find_forward_error(network: nn.Module, images: Tensor) -> str | None:
    """Return the first line of the error that a copy of `network` raises for `images`, or `None`."""
    # The meta device computes only shapes. It also rejects data-dependent code, so the CPU confirms a failure.
    if _probe_network_copy_for_error(network, images, lambda tensor: torch.empty_like(tensor, device="meta")) is None:
        return None
    return _probe_network_copy_for_error(network, images, lambda tensor: tensor.detach().to("cpu", copy=True))


def _probe_network_copy_for_error(
    network: nn.Module, images: Tensor, convert: Callable[[Tensor], Tensor]
) -> str | None:
    copies: dict[int, Any] = {id(buffer): convert(buffer) for buffer in network.buffers()}
    copies |= {id(parameter): nn.Parameter(convert(parameter), False) for parameter in network.parameters()}
    network_copy = deepcopy(network, copies).train()
    try:
        with torch.no_grad(), torch.random.fork_rng([]), disable_cpu_kernels():
            network_copy(convert(images))
    except SHAPE_ERRORS as error:
        return str(error).strip().partition("\n")[0][:160].rstrip(".: ") or type(error).__name__
    return None
