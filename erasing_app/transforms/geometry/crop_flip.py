"""Random pad-and-crop and horizontal flip of batches."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from erasing_app.errors import check_argument
from erasing_app.runtime.devices import copy_to_device
from erasing_app.transforms.base import GeometricTransform
from erasing_app.transforms.normalization import Normalization, Statistics
from erasing_app.transforms.rng import create_device_generator, sample_rng_key

_CPU = torch.device("cpu")


class PadCrop(GeometricTransform):
    """Pad each side with black pixels, and take a random crop of the original size.

    Args:
        padding: Number of pixels added to each side.
        mean: Per-channel mean with which the input is already normalized, if it is.
        std: Per-channel standard deviation with which the input is already normalized, if it is.

    Example:
        >>> import torch
        >>> from erasing_app import PadCrop
        >>> images = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
        >>> masks = torch.zeros(8, 32, 32, dtype=torch.uint8)
        >>> images, masks = PadCrop(padding=4).move(images, masks)
        >>> images.shape
        torch.Size([8, 3, 32, 32])
    """

    preserves_values = True

    def __init__(self, padding: int = 4, mean: Statistics = None, std: Statistics = None) -> None:
        super().__init__()
        check_argument(padding >= 0, f"padding must be >= 0, got {padding}.")
        self.padding = padding
        self.normalization = Normalization(mean, std)

    def transform_images_and_masks(
        self, images: Tensor, masks: Tensor | None, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor | None]:
        corners = copy_to_device(self._sample_crop_offsets(len(images), generator), images.device)
        cropped = self._crop(images, corners)
        if not self.normalization.is_identity:
            is_inside = self._crop(torch.ones_like(images[:, :1], dtype=torch.bool), corners)
            cropped = cropped.where(is_inside, self.normalization.normalize(images.new_zeros(()), images))
        return cropped, None if masks is None else self._crop(masks[:, None], corners)[:, 0]

    def transform_index_masks(self, indices: Tensor, generator: torch.Generator | None) -> Tensor:
        corners = copy_to_device(self._sample_crop_offsets(len(indices), generator), indices.device)
        return self._crop(indices[:, None], corners)[:, 0]

    def transform_coordinates(self, coordinates: Any, generator: torch.Generator | None) -> Any:
        from torchvision.transforms.v2.functional import crop

        top, left = (self._sample_crop_offsets(1, generator)[:, 0] - self.padding).tolist()
        return crop(coordinates, top, left, *coordinates.canvas_size)

    def extra_repr(self) -> str:
        return f"padding={self.padding}"

    def _sample_crop_offsets(self, count: int, generator: torch.Generator | None) -> Tensor:
        return torch.randint(
            2 * self.padding + 1, (2, count), generator=create_device_generator(_CPU, sample_rng_key(generator))
        )

    def _crop(self, images: Tensor, corners: Tensor) -> Tensor:
        image_count, _, height, width = images.shape
        windows = pad(images, [self.padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
        return windows[torch.arange(image_count, device=images.device), :, corners[0], corners[1]]


class Flip(GeometricTransform):
    """Flip each image horizontally with probability `p`.

    Args:
        p: Probability that an image is flipped.

    Example:
        >>> import torch
        >>> from erasing_app import Flip
        >>> images = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
        >>> torch.equal(Flip(p=1)(images), images.flip(-1))
        True
    """

    preserves_values = True

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        check_argument(0 <= p <= 1, f"p must be a probability in [0, 1], got {p}.")
        self.p = p

    def transform_images_and_masks(
        self, images: Tensor, masks: Tensor | None, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor | None]:
        flip_indices = self._sample_flip_indices(images, generator)
        return _flip_selected_images(images, flip_indices), None if masks is None else _flip_selected_images(
            masks, flip_indices
        )

    def move_boxes(self, images: Tensor, boxes: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        flip_indices = self._sample_flip_indices(images, generator)
        flipped_boxes = boxes.index_select(0, flip_indices)
        flipped_boxes[..., [0, 2]] = images.shape[-1] - flipped_boxes[..., [2, 0]]
        return _flip_selected_images(images, flip_indices), boxes.index_copy(0, flip_indices, flipped_boxes)

    def transform_index_masks(self, indices: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.transform_batch(indices, generator)

    def transform_coordinates(self, coordinates: Any, generator: torch.Generator | None) -> Any:
        from torchvision.transforms.v2.functional import horizontal_flip

        return horizontal_flip(coordinates) if self._sample_flip_mask(1, generator) else coordinates

    def extra_repr(self) -> str:
        return f"p={self.p}"

    def _sample_flip_indices(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        return copy_to_device(self._sample_flip_mask(len(images), generator).nonzero()[:, 0], images.device)

    def _sample_flip_mask(self, count: int, generator: torch.Generator | None) -> Tensor:
        return torch.rand(count, generator=create_device_generator(_CPU, sample_rng_key(generator))) < self.p


class AlternatingFlip(Flip):
    """Flip each sample in alternate epochs, so that two consecutive epochs contain both orientations.

    From "94% on CIFAR-10 in 3.29 Seconds on a Single GPU" (Jordan 2024, https://arxiv.org/abs/2404.00498).

    Args:
        p: Probability that an image is flipped in a call without `bind_sample_indices_and_epochs`.

    Example:
        >>> import torch
        >>> images = torch.tensor([[[[0.0, 1.0]]]])
        >>> flip = AlternatingFlip().bind_sample_indices_and_epochs(indices=torch.tensor([0]), epochs=torch.tensor([1]))
        >>> flip(images)
        tensor([[[[1., 0.]]]])
    """

    def bind_sample_indices_and_epochs(self, indices: Tensor, epochs: Tensor) -> GeometricTransform:
        return _FixedFlip((indices + epochs) % 2 == 1)


class _FixedFlip(Flip):
    """Flip exactly the images for which `flip_mask` (N,) is true."""

    def __init__(self, flip_mask: Tensor) -> None:
        super().__init__()
        self.flip_mask = flip_mask

    def _sample_flip_mask(self, count: int, generator: torch.Generator | None) -> Tensor:
        return self.flip_mask


def _flip_selected_images(images: Tensor, flip_indices: Tensor) -> Tensor:
    return images.index_copy(0, flip_indices, images.index_select(0, flip_indices).flip(-1))
