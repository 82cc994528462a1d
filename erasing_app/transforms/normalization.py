"""Conversion between floats in 0..1 and the normalized floats that a transform may receive."""

from collections.abc import Sequence

import torch
from torch import Tensor

from erasing_app.runtime.devices import copy_to_device
from erasing_app.transforms.erasing.fill_values import FillConfig, compute_fill_values, convert_to_channel_values

Statistics = float | Sequence[float] | None


class Normalization:
    """The `mean` and `std` that input images are already normalized with. If both are `None`, it is the identity."""

    def __init__(self, mean: Statistics = None, std: Statistics = None) -> None:
        # The noise fill maps each byte to its normalized value, and validates both parameters.
        self._fill = FillConfig(
            "noise",
            None if mean is None else convert_to_channel_values(mean),
            None if std is None else convert_to_channel_values(std),
        )
        self.is_identity = mean is None

    def normalize(self, pixels: Tensor, like: Tensor) -> Tensor:
        """Convert `pixels` in 0..1 to the units and dtype of the batch `like`."""
        if self.is_identity:
            return pixels
        black, scale = self._get_normalized_black_and_range(like)
        return (black + scale * pixels).to(like.dtype)

    def denormalize(self, images: Tensor) -> Tensor:
        """Convert a normalized batch to 0..1, in at least float32."""
        if self.is_identity:
            return images
        black, scale = self._get_normalized_black_and_range(images)
        return (images - black) / scale

    def _get_normalized_black_and_range(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalized value of black and its distance to white, each of shape (C,1,1)."""
        fill_values = compute_fill_values(self._fill, images.shape[1], images.dtype == torch.uint8)
        dtype = torch.promote_types(images.dtype, torch.float32)
        black = copy_to_device(torch.tensor(fill_values.base, dtype=dtype), images.device)
        scale = copy_to_device(torch.tensor(255 * fill_values.step, dtype=dtype), images.device)
        return black[:, None, None], scale[:, None, None]
