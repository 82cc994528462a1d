"""Input normalization, the first layer of every network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    """Convert images (N,C,H,W), uint8 or floats in 0..1, to normalized channels-last floats.

    Args:
        mean: Each channel's mean, in 0..1.
        std: Each channel's standard deviation, in 0..1.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        means, stds = (torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1) for values in (mean, std))
        # Avoid a division by zero for a constant channel.
        scale = 1 / torch.where(stds > 0, stds, 1)
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("shift", -means * scale, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        scale = self.scale if images.is_floating_point() else self.scale / 255
        pixels = torch.addcmul(self.shift, images.to(self.scale.dtype), scale)
        return pixels.contiguous(memory_format=torch.channels_last)
