"""Transforms that occlude individual pixels: the baselines in Table 4 of the Random Erasing paper."""

from abc import abstractmethod

import torch
from torch import Tensor

from erasing_app.errors import check_argument
from erasing_app.transforms.base import ErasingTransform
from erasing_app.transforms.normalization import Normalization, Statistics
from erasing_app.transforms.rng import create_device_generator, sample_rng_key


class _PixelErasing(ErasingTransform):
    """Base class of transforms that replace independently sampled pixels."""

    def __init__(self, rate: float = 0.01, p: float = 0.5, mean: Statistics = None, std: Statistics = None) -> None:
        super().__init__()
        check_argument(0 <= rate <= 1, f"rate must be a probability in [0, 1], got {rate}.")
        check_argument(0 <= p <= 1, f"p must be a probability in [0, 1], got {p}.")
        self.rate = rate
        self.p = p
        self.normalization = Normalization(mean, std)

    @abstractmethod
    def generate_fill(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Return the replacement values, which broadcast to `images`: uint8, or floats in 0..1."""

    def transform_batch(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        image_count, _, height, width = images.shape
        device_generator = create_device_generator(images.device, sample_rng_key(generator))
        is_image_selected = torch.rand(image_count, 1, 1, 1, generator=device_generator, device=images.device) < self.p
        is_pixel_selected = (
            torch.rand(image_count, 1, height, width, generator=device_generator, device=images.device) < self.rate
        )
        fill = self.normalization.normalize(self.generate_fill(images, device_generator), images)
        return torch.where(~(is_image_selected & is_pixel_selected), images, fill)


class PixelDropout(_PixelErasing):
    """Set random pixels to black, without rescaling the other pixels.

    A baseline from Table 4 of "Random Erasing Data Augmentation" (Zhong et al. 2020, https://arxiv.org/abs/1708.04896).

    Args:
        rate: Probability that a pixel of a selected image is replaced, in all channels.
        p: Probability that an image is selected.
        mean: Per-channel mean with which the input is already normalized, if it is.
        std: Per-channel standard deviation with which the input is already normalized, if it is.

    Example:
        >>> import torch
        >>> from erasing_app import PixelDropout
        >>> images = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
        >>> PixelDropout(rate=0.05)(images).shape
        torch.Size([8, 3, 32, 32])
    """

    def generate_fill(self, images: Tensor, generator: torch.Generator) -> Tensor:
        return images.new_zeros(())


class PixelNoise(_PixelErasing):
    """Replace random pixels with uniform noise.

    A baseline from Table 4 of "Random Erasing Data Augmentation" (Zhong et al. 2020, https://arxiv.org/abs/1708.04896).

    Args:
        rate: Probability that a pixel of a selected image is replaced, in all channels.
        p: Probability that an image is selected.
        mean: Per-channel mean with which the input is already normalized, if it is.
        std: Per-channel standard deviation with which the input is already normalized, if it is.

    Example:
        >>> import torch
        >>> from erasing_app import PixelNoise
        >>> images = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
        >>> PixelNoise(rate=0.05)(images).shape
        torch.Size([8, 3, 32, 32])
    """

    def generate_fill(self, images: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.empty_like(images, dtype=torch.uint8).random_(generator=generator)
        return noise.to(images.dtype) / 255 if images.is_floating_point() else noise
