"""Erasing with a mixture of shapes and fills, so that robustness generalizes beyond one occluder."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from erasing_app.errors import check_argument, create_unknown_name_error
from erasing_app.runtime.devices import copy_to_device
from erasing_app.structures.spec import Spec
from erasing_app.transforms.base import ErasingTransform
from erasing_app.transforms.normalization import Normalization, Statistics
from erasing_app.transforms.occluders.fills import FILLS, FillResources, apply_masked_fill
from erasing_app.transforms.occluders.random_fields import UInt8Array, derive_per_image_rng_keys
from erasing_app.transforms.occluders.shapes import (
    SHAPES,
    ShapeFunction,
    convert_fractions_to_pixel_counts,
    generate_rectangle_masks,
)
from erasing_app.transforms.rng import sample_rng_key

IMAGE_FILL = "image"
DEFAULT_FILLS = ("noise", "black", "white", "colour", "colour", "texture", "marble", "grain", IMAGE_FILL, IMAGE_FILL)
OCCLUDER_CACHE_BYTES = 2**27
# A rectangle that spans the image would resemble the shapes `bars` and `side`, which are held out for evaluation.
TRAINING_SHAPES: dict[str, ShapeFunction] = {
    **SHAPES,
    "rectangle": partial(generate_rectangle_masks, max_side_fraction=0.9),
}


class RobustErasing(ErasingTransform):
    """Occlude part of each image with a random shape and a random fill.

    It extends "Random Erasing Data Augmentation" (Zhong et al. 2020, https://arxiv.org/abs/1708.04896), which uses
    one shape and one fill.

    Args:
        p: Probability that an image is occluded.
        area: Range of the occluded area, as a fraction of the image area.
        shapes: Shapes to sample from. Repeating a name increases its probability.
        fills: Fills to sample from, likewise. `image` is an upsampled crop of another image in the batch.
        mean: Per-channel mean with which the input is already normalized, if it is.
        std: Per-channel standard deviation with which the input is already normalized, if it is.

    Example:
        >>> import torch
        >>> from erasing_app import RobustErasing
        >>> images = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
        >>> erase = RobustErasing(shapes=["blobs", "strokes"], fills=["noise", "texture"])
        >>> erase(images).shape
        torch.Size([8, 3, 32, 32])
    """

    def __init__(
        self,
        p: float = 0.5,
        area: tuple[float, float] = (0.05, 0.6),
        shapes: Sequence[str] = ("rectangle", "blobs", "specks", "strokes", "threads"),
        fills: Sequence[str] = DEFAULT_FILLS,
        mean: Statistics = None,
        std: Statistics = None,
    ) -> None:
        super().__init__()
        check_argument(0 <= p <= 1, f"p must be a probability in [0, 1], got {p}.")
        check_argument(
            len(area) == 2 and 0 < area[0] <= area[1] <= 1,
            f"area must be fractions (min, max) with 0 < min <= max <= 1, got {area}.",
        )
        known_fills = [IMAGE_FILL, *(name for name in FILLS if name != "photo")]
        for category, names, choices in (("shape", shapes, list(SHAPES)), ("fill", fills, known_fills)):
            check_argument(
                names and not isinstance(names, str),
                f"{category}s must be a non-empty list, got {names!r}. Choose from: {', '.join(choices)}.",
            )
            for name in names:
                if name not in choices:
                    raise create_unknown_name_error(category, name, choices)
        self.p = p
        self.area = area
        self.shapes = tuple(shapes)
        self.fills = tuple(fills)
        self.normalization = Normalization(mean, std)
        self.dataset_mean: tuple[float, ...] = (0.5,)
        self._occluder_cache: tuple[Tensor, Tensor] | None = None

    def bind_dataset_spec(self, spec: Spec) -> Self:
        bound = copy(self)
        bound.dataset_mean = spec.mean
        bound._occluder_cache = None
        return bound

    def get_training_occluders(self) -> set[tuple[str, str]]:
        # Random colors approximate every constant fill.
        fills = {*self.fills, *(("black", "white", "mean") if "colour" in self.fills else ())}
        return {(shape, fill) for shape in self.shapes for fill in fills if self.p > 0}

    def transform_batch(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        rng = np.random.default_rng(sample_rng_key(generator) % 2**64)
        selected = rng.permutation(len(images))[: rng.binomial(len(images), self.p)]
        if len(selected) == 0 or images.numel() == 0:
            return images.clone()
        masks, fills = self._get_occluders(rng, len(selected), images)
        if images.is_floating_point():
            fills = fills.to(images.dtype) / 255
        fills = self.normalization.normalize(fills, images)
        indices = copy_to_device(selected, images.device)
        if image_fill_count := rng.binomial(len(selected), self.fills.count(IMAGE_FILL) / len(self.fills)):
            source_indices = (indices[:image_fill_count] + 1) % len(images)
            fills[:image_fill_count] = _sample_upsampled_crops(images.index_select(0, source_indices), rng)
        occluded = apply_masked_fill(images.index_select(0, indices), masks, fills)
        return images.clone().index_copy_(0, indices, occluded)

    def _get_occluders(self, rng: np.random.Generator, count: int, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return `count` masks and fills on the device of `images`.

        A GPU trains faster than the host generates occluders, so they are sampled from a cache on the device.
        """
        shape = (images.shape[1], images.shape[2], images.shape[3])
        if images.is_cpu:
            masks, fills = self._sample_occluders(rng, count, shape)
            return torch.from_numpy(masks), torch.from_numpy(fills)
        cache = self._occluder_cache
        if cache is None or cache[1].shape[1:] != shape or cache[1].device != images.device:
            cache_size = int(np.clip(OCCLUDER_CACHE_BYTES // np.prod(shape), 64, 2**14))
            masks, fills = self._sample_occluders(np.random.default_rng(0), cache_size, shape)
            cache = copy_to_device(masks, images.device), copy_to_device(fills, images.device)
            self._occluder_cache = cache
        cached_masks, cached_fills = cache
        cache_indices = copy_to_device(rng.integers(len(cached_masks), size=(2, count)), images.device)
        return cached_masks.index_select(0, cache_indices[0]), cached_fills.index_select(0, cache_indices[1])

    def _sample_occluders(
        self, rng: np.random.Generator, count: int, shape: tuple[int, int, int]
    ) -> tuple[UInt8Array, UInt8Array]:
        """Return `count` new masks (N,H,W) and fills (N,C,H,W) for images of `shape`."""
        size = shape[1:]
        masks = np.empty((count, *size), np.uint8)
        fills = np.zeros((count, *shape), np.uint8)
        shape_keys, fill_keys = derive_per_image_rng_keys(int(rng.integers(2**63)), np.arange(2 * count)).reshape(
            2, count
        )
        pixel_counts = convert_fractions_to_pixel_counts(rng.uniform(*self.area, count), *size)
        for name, group in _partition_images_among_names(rng, self.shapes, count):
            masks[group] = TRAINING_SHAPES[name](shape_keys[group], pixel_counts[group], *size)
        for name, group in _partition_images_among_names(
            rng, [name for name in self.fills if name != IMAGE_FILL], count
        ):
            fills[group] = FILLS[name](fill_keys[group], FillResources(shape, self.dataset_mean))
        return masks, fills


def _partition_images_among_names(
    rng: np.random.Generator, names: Sequence[str], count: int
) -> list[tuple[str, np.ndarray]]:
    """Assign each of `count` images to a random one of `names`, and return (name, image indices) pairs."""
    assigned = rng.choice(names, count) if names else np.array([])
    return [(str(name), np.flatnonzero(assigned == name)) for name in np.unique(assigned)]


def _sample_upsampled_crops(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Return an upsampled crop of each image, flipped vertically so that it does not resemble its class."""
    size = images.shape[2:]
    height, width = (max(round(length * rng.uniform(0.3, 1)), 1) for length in size)
    top = rng.integers(size[0] - height + 1)
    left = rng.integers(size[1] - width + 1)
    crops = interpolate(images[:, :, top : top + height, left : left + width].flip(2).float(), size, mode="bilinear")
    return crops if images.is_floating_point() else crops.round_()
