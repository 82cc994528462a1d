"""The random resized crop (Szegedy et al. 2015)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from erasing_app.errors import check_argument

_MAX_ATTEMPTS = 10
_MAX_ASPECT = 4 / 3


@dataclass(frozen=True)
class ResizedCropSampler:
    """Samples crops of `min_area_fraction` to 1 of the image area, with an aspect ratio from 3:4 to 4:3.

    With `stretched`, for inputs that are resized without cropping, the ratio is relative to that of the image.
    """

    min_area_fraction: float
    stretched: bool = False

    def __post_init__(self) -> None:
        check_argument(
            0 < self.min_area_fraction <= 1,
            f"--data.smallest_crop must be a fraction of the area in (0, 1], got {self.min_area_fraction}.",
        )

    def sample_parameters(self, count: int, generator: torch.Generator | None) -> list[list[float]]:
        """Return the uniform values of `count` images, for `compute_crop_box` once the image sizes are known."""
        return torch.rand(count, 2 + 2 * _MAX_ATTEMPTS, generator=generator).tolist()

    def compute_crop_box(
        self, parameters: Sequence[float], height: int, width: int
    ) -> tuple[float, float, float, float]:
        """Return the crop's top, left, height and width, as fractions of the image's `height` and `width`."""
        image_aspect = 1 if self.stretched else width / height
        for area_quantile, aspect_quantile in zip(parameters[2::2], parameters[3::2], strict=True):
            area = self.min_area_fraction + area_quantile * (1 - self.min_area_fraction)
            aspect = _MAX_ASPECT ** (2 * aspect_quantile - 1) / image_aspect
            crop_height = math.sqrt(area / aspect)
            crop_width = math.sqrt(area * aspect)
            if crop_height <= 1 and crop_width <= 1:
                return parameters[0] * (1 - crop_height), parameters[1] * (1 - crop_width), crop_height, crop_width
        crop_height = min(1, image_aspect * _MAX_ASPECT)
        crop_width = min(1, _MAX_ASPECT / image_aspect)
        return (1 - crop_height) / 2, (1 - crop_width) / 2, crop_height, crop_width
