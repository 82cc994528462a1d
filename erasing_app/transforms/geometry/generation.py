"""Sample generation by elastic distortion, affine transformation and brightness change (Yamashita et al. 2015)."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from erasing_app.errors import check_argument
from erasing_app.runtime.devices import copy_to_device
from erasing_app.runtime.jit import jit_compile_with_cache
from erasing_app.transforms.base import GeometricTransform
from erasing_app.transforms.geometry.displacement_field import compute_displacement_field, sample_displacement_noise
from erasing_app.transforms.geometry.resampling import WarpParameters, resample_batch
from erasing_app.transforms.normalization import Normalization, Statistics
from erasing_app.transforms.rng import sample_rng_key, sample_uniform

CPU_CHUNK_PIXELS = 2**17
GPU_CHUNK_PIXELS = 2**23
"""Pixels warped per chunk: the data fits in a core's cache, or in a small fraction of a GPU's memory."""


class Generation(GeometricTransform):
    """Apply a random elastic distortion, affine transformation and brightness change to each image.

    The image is resampled once. Out-of-bounds pixels are black, and class 0 in a mask. A float mask is an alpha
    channel: it is interpolated like the image, without the brightness change.

    From "Improving Quality of Training Samples Through Exhaustless Generation and Effective Selection for Deep
    Convolutional Neural Networks" (Yamashita et al., VISAPP 2015). The elastic distortion is that of Simard et al.
    (2003, https://doi.org/10.1109/ICDAR.2003.1227801).

    Args:
        alpha: Strength of the elastic distortion; 0 disables it. Pixels move by about `alpha / sigma / 6` along each
            axis. By default, that is 1/40 of the shorter image side.
        sigma: Standard deviation of the Gaussian that smooths the distortion, in pixels. By default, 1/7 of the
            shorter image side.
        translate: Maximum translation along each axis, in pixels.
        scale: Maximum relative change of size.
        rotate: Maximum rotation, in degrees.
        brightness: Maximum relative change of brightness.
        mean: Per-channel mean with which the input is already normalized, if it is.
        std: Per-channel standard deviation with which the input is already normalized, if it is.

    Example:
        >>> import torch
        >>> from erasing_app import Generation
        >>> images = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
        >>> masks = (images[:, 0] > 127).byte()
        >>> images, masks = Generation(rotate=10).move(images, masks)
        >>> masks.shape
        torch.Size([8, 32, 32])
    """

    def __init__(
        self,
        alpha: float | None = None,
        sigma: float | None = None,
        translate: float = 3.0,
        scale: float = 0.05,
        rotate: float = 5.0,
        brightness: float = 0.1,
        mean: Statistics = None,
        std: Statistics = None,
    ) -> None:
        super().__init__()
        check_argument(alpha is None or 0 <= alpha <= 1e6, f"alpha must be in [0, 1e6], got {alpha}.")
        check_argument(sigma is None or 0.01 <= sigma <= 1e6, f"sigma must be in [0.01, 1e6] pixels, got {sigma}.")
        check_argument(0 <= translate <= 1e6, f"translate must be in [0, 1e6] pixels, got {translate}.")
        check_argument(0 <= scale < 1, f"scale must be a fraction in [0, 1) (0.05 is ±5%), got {scale}.")
        check_argument(0 <= rotate <= 180, f"rotate must be in [0, 180] degrees, got {rotate}.")
        check_argument(
            0 <= brightness <= 1, f"brightness must be a fraction in [0, 1] (0.1 is ±10%), got {brightness}."
        )
        self.alpha = alpha
        self.sigma = sigma
        self.translate = translate
        self.scale = scale
        self.rotate = rotate
        self.brightness = brightness
        self.normalization = Normalization(mean, std)

    def extra_repr(self) -> str:
        names = "alpha", "sigma", "translate", "scale", "rotate", "brightness"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def transform_images_and_masks(
        self, images: Tensor, masks: Tensor | None, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor | None]:
        moved, moved_masks = self._warp_batch(self.normalization.denormalize(images), masks, generator)
        return self.normalization.normalize(moved, images), moved_masks

    def transform_index_masks(self, indices: Tensor, generator: torch.Generator | None) -> Tensor:
        blank_images = torch.zeros_like(indices[:, None], dtype=torch.uint8)
        moved = self._warp_batch(blank_images, indices, generator)[1]
        assert moved is not None
        return moved

    def transform_coordinates(self, coordinates: Any, generator: torch.Generator | None) -> Any:
        from erasing_app.transforms.geometry.coordinates import warp_coordinates  # torchvision takes a second to import

        parameters = self.sample_parameters(
            sample_rng_key(generator), range(1), tuple(coordinates.canvas_size), torch.device("cpu")
        )
        return warp_coordinates(coordinates, parameters)

    def _warp_batch(
        self, images: Tensor, masks: Tensor | None, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor | None]:
        count, _, height, width = images.shape
        key = sample_rng_key(generator)
        moved = images.new_empty(images.shape)
        moved_masks = None if masks is None else masks.new_empty(masks.shape)
        chunk_size = math.ceil((CPU_CHUNK_PIXELS if images.is_cpu else GPU_CHUNK_PIXELS) / (height * width))
        for start in range(0, count, chunk_size):
            chunk = slice(start, start + chunk_size)
            parameters = self.sample_parameters(key, range(count)[chunk], (height, width), images.device)
            moved[chunk], chunk_masks = resample_batch(
                images[chunk], None if masks is None else masks[chunk], parameters
            )
            if moved_masks is not None and chunk_masks is not None:
                moved_masks[chunk] = chunk_masks
        return moved, moved_masks

    def sample_parameters(
        self, key: int, sample_indices: range, size: tuple[int, int], device: torch.device
    ) -> WarpParameters:
        """Return the warps of `sample_indices` of a batch. Each depends only on `key` and on the sample's index."""
        limits = np.array([self.translate, self.translate, self.scale, math.radians(self.rotate), self.brightness])
        matrices, gains = _sample_affine_and_gains(key, sample_indices.start, len(sample_indices), *size, limits)
        sigma = min(size) / 7 if self.sigma is None else self.sigma
        alpha = min(size) / 7 * sigma if self.alpha is None else self.alpha
        fields = None
        if alpha:
            noise = copy_to_device(sample_displacement_noise(~key, sample_indices, size), device)
            fields = compute_displacement_field(noise, alpha, sigma)
        return WarpParameters(copy_to_device(matrices, device), fields, copy_to_device(gains, device))


@jit_compile_with_cache(nogil=True)
def _sample_affine_and_gains(
    key: int, first_index: int, count: int, height: int, width: int, limits: NDArray[np.float64]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the inverse matrices of a rotation and scaling about the center, then a translation, and the gains."""
    matrices = np.empty((count, 2, 3), np.float32)
    gains = np.empty(count, np.float32)
    values = np.empty(5)
    center_y = (height - 1) / 2
    center_x = (width - 1) / 2
    for index in range(count):
        for column in range(5):
            values[column] = limits[column] * (2 * sample_uniform(key, 5 * (first_index + index) + column) - 1)
        shift_y, shift_x, scale_change, angle, brightness_change = values
        cos = math.cos(angle) / (1 + scale_change)
        sin = math.sin(angle) / (1 + scale_change)
        matrices[index, 0, 0] = cos
        matrices[index, 0, 1] = sin
        matrices[index, 0, 2] = center_y - cos * (center_y + shift_y) - sin * (center_x + shift_x)
        matrices[index, 1, 0] = -sin
        matrices[index, 1, 1] = cos
        matrices[index, 1, 2] = center_x + sin * (center_y + shift_y) - cos * (center_x + shift_x)
        gains[index] = 1 + brightness_change
    return matrices, gains
