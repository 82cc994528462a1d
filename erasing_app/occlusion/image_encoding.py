"""How the images of a user's dataset map to uint8 pixels, and those to the input of the user's models."""

from collections.abc import Sequence

import torch
from torch import Tensor

from erasing_app.errors import UserError, check_argument

ChannelValues = float | Sequence[float]
MAX_OVERSHOOT = 0.25
"""How far bicubic resizing may push a pixel outside 0..1."""
ROUNDING_TOLERANCE = 0.01
MAX_UNIT_STD = 8
"""A `std` above this, like a `mean` above 1, is in units of 0..255."""
MIN_PIXEL_RANGE = 0.5
"""The pixels of a whole dataset span at least this fraction of 0..1, unless its contrast is unusually low."""
MAX_RELATIVE_ERROR = 0.1
"""The largest accepted error of the conversion to uint8, as a fraction of the images' standard deviation."""


class ImageEncoding:
    """The conversions for one dataset, inferred once from a sample of its images.

    Args:
        images: The sample (N,C,H,W), as the dataset returns it.
        is_pil: Whether the dataset returns PIL images.
        mean: The mean of the normalization that the models expect, or `None`.
        std: Its standard deviation.
        normalized: Whether float images have that normalization already. `None` infers it from `images`.
    """

    def __init__(
        self,
        images: Tensor,
        is_pil: bool,
        mean: ChannelValues | None,
        std: ChannelValues | None,
        normalized: bool | None,
    ) -> None:
        check_argument((mean is None) == (std is None), f"Pass both mean and std, or neither; got {mean=} and {std=}.")
        is_float = images.is_floating_point()
        check_argument(is_float or images.dtype == torch.uint8, f"Images must be uint8 or float, got {images.dtype}.")
        check_argument(
            not normalized or (is_float and mean is not None), "normalized=True needs float images, mean and std."
        )
        self.dtype = torch.float32 if not is_float and (is_pil or mean is not None) else images.dtype
        self.mean, self.std = _parse_mean_and_std(mean, std, images.shape[1])
        # A pixel in 0..1 is `value * scale + offset`.
        self.scale = torch.tensor(1.0)
        self.offset = torch.tensor(0.0)
        if not is_float:
            return
        values = images.float()
        check_argument(values.isfinite().all(), "The images contain NaN or infinite values.")
        if normalized is None:
            normalized = mean is not None and self._is_normalized(values)
        if normalized:
            self.scale = self.std
            self.offset = self.mean
        elif _is_in_0_to_255_range(values):
            self.scale = torch.tensor(1 / 255)
            if mean is None:
                self.std = self.scale
        self._check_pixel_value_precision(values)

    def convert_to_uint8_pixels(self, images: Tensor) -> Tensor:
        """Convert a batch of the dataset to uint8."""
        if not images.is_floating_point():
            return images
        pixels = images.float() * self.scale + self.offset
        if not _is_in_unit_range(pixels, MAX_OVERSHOOT):
            raise UserError(
                f"The images have values from {images.min():.3g} to {images.max():.3g}, which do not map to 0..1. "
                "Pass the mean and std that they were normalized with, and normalized=True."
            )
        return pixels.mul_(255).round_().clamp_(0, 255).to(torch.uint8)

    def to_model_input(self, pixels: Tensor) -> Tensor:
        """Convert uint8 `pixels` to a new tensor in the units and dtype that the models take."""
        if self.dtype == torch.uint8:
            return pixels.clone()
        return (pixels / 255).sub_(self.mean.to(pixels.device)).div_(self.std.to(pixels.device)).to(self.dtype)

    def _is_normalized(self, values: Tensor) -> bool:
        denormalized = values * self.std + self.mean
        if torch.allclose(denormalized, values) or not _is_in_unit_range(denormalized, MAX_OVERSHOOT):
            return False
        if not _is_in_unit_range(values, MAX_OVERSHOOT):
            return True
        if _is_integral(denormalized * 255) != _is_integral(values * 255):  # decoded files have 256 levels
            return _is_integral(denormalized * 255)
        if _is_in_unit_range(values, ROUNDING_TOLERANCE):
            return False
        check_argument(
            denormalized.max() - denormalized.min() < MIN_PIXEL_RANGE,
            f"Images with values from {values.min():.3g} to {values.max():.3g} may or may not be normalized already. "
            "Pass normalized=True or normalized=False.",
        )
        return False

    def _check_pixel_value_precision(self, values: Tensor) -> None:
        error = (self.convert_to_uint8_pixels(values) / 255 - self.offset) / self.scale - values
        image_std = values.std(correction=0)
        check_argument(
            values.min() == values.max() or error.square().mean().sqrt() <= MAX_RELATIVE_ERROR * image_std,
            f"Images with values from {values.min():.3g} to {values.max():.3g} lose too much precision in 8 bits. "
            "Pass the mean and std that map them onto 0..1, and normalized=True.",
        )


def _parse_mean_and_std(
    mean: ChannelValues | None, std: ChannelValues | None, channel_count: int
) -> tuple[Tensor, Tensor]:
    """Return `mean` and `std` as (C,1,1) or (1,1,1), in units of 0..1."""
    means = torch.as_tensor(0 if mean is None else mean).float().cpu().reshape(-1, 1, 1)
    stds = torch.as_tensor(1 if std is None else std).float().cpu().reshape(-1, 1, 1)
    check_argument(
        {len(means), len(stds)} <= {1, channel_count},
        f"mean and std must have 1 or {channel_count} values, got {len(means)} and {len(stds)}.",
    )
    check_argument(
        means.isfinite().all() and stds.isfinite().all() and (stds > 0).all(),
        f"mean must be finite and std positive, got {mean} and {std}.",
    )
    if means.max() > 1 or stds.max() > MAX_UNIT_STD:
        return means / 255, stds / 255
    return means, stds


def _is_in_unit_range(values: Tensor, tolerance: float) -> bool:
    return bool(values.min() >= -tolerance and values.max() <= 1 + tolerance)


def _is_integral(values: Tensor) -> bool:
    return bool((values - values.round()).abs().max() < ROUNDING_TOLERANCE)


def _is_in_0_to_255_range(values: Tensor) -> bool:
    """Return whether float `values` are pixels in 0..255."""
    max_value = values.max()
    is_plausible = max_value > 127 or (max_value > 1 and values.min() >= 0 and _is_integral(values))
    return bool(is_plausible) and _is_in_unit_range(values / 255, MAX_OVERSHOOT)
