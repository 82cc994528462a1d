"""A dataset that decodes image files on demand."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from erasing_app.datasets.filename_array import FilenameArray
from erasing_app.datasets.formats.masks.encoding import MaskEncoding
from erasing_app.datasets.formats.masks.format_1 import Format1Encoding
from erasing_app.datasets.images import ORIGINAL_SIZE_KEY, TRANSPOSITION_KEY, open_image
from erasing_app.datasets.preprocessing import (
    compute_center_crop,
    decode_image_for_input_size,
    get_pil_mode,
    preprocess_image,
)
from erasing_app.io.image_cache import DecodedImageCache
from erasing_app.runtime.concurrency import map_in_threads
from erasing_app.structures.batch import Batch, GeometryFunction, TargetType
from erasing_app.structures.spec import Spec
from erasing_app.transforms.geometry.resized_crop import ResizedCropSampler

_MIN_CACHED_SCALE = 1.5
"""An image that is cached for random cropping keeps at least this multiple of the input's side length."""


@dataclass(frozen=True)
class MaskFiles:
    """The masks of a split's images.

    Attributes:
        names: The mask file of each image.
        coding: The mapping from mask values to class indices.
        is_blended: Whether each mask is lossy or anti-aliased.
        is_stored: Whether each mask refers to its image's stored pixels, and needs the image's EXIF transposition.
    """

    names: FilenameArray
    encoding: MaskEncoding | Format1Encoding
    is_blended: np.ndarray
    is_stored: np.ndarray

    def get_cache_key(self) -> tuple[object, ...]:
        """Return everything apart from the files that determines the decoded masks."""
        flagged_names = (
            [self.names[index] for index in np.flatnonzero(flags).tolist()]
            for flags in (self.is_blended, self.is_stored)
        )
        return replace(self.encoding, classes=()), *flagged_names


class ImageFileDataset:
    """Image files with a target tensor or with mask files. Pixels stay uint8 throughout.

    Args:
        root: The directory that `names` are relative to.
        names: The image files.
        targets: A tensor with one row for each image, or the mask files.
        spec: The input size and preprocessing.
        crop_sampler: Samples the random crops of training batches. If `None`, images are preprocessed as in `predict`.
        cache_gb: The decoded images are cached on disk if they fit in this many gigabytes.
        split: The name of the split, which is part of the cache key.
        target_type: The type of a `targets` tensor. With mask files, the type is "masks".
    """

    device = torch.device("cpu")

    def __init__(
        self,
        root: Path,
        names: FilenameArray,
        targets: Tensor | MaskFiles,
        spec: Spec,
        crop_sampler: ResizedCropSampler | None = None,
        cache_gb: float = 0,
        split: str = "train",
        target_type: TargetType = "labels",
    ) -> None:
        self.root = root.absolute()
        self.names = names
        self.targets = targets
        self.spec = spec
        self.crop_sampler = crop_sampler
        self.masks = targets if isinstance(targets, MaskFiles) else None
        self.target_type: TargetType = "masks" if self.masks else target_type
        self._min_cached_side = math.ceil(_MIN_CACHED_SCALE * max(spec.size))
        # After reduction by an integer factor, a 4:3 image has about three times the pixels of a square of that side.
        pixel_count = 3 * self._min_cached_side**2 if crop_sampler else math.prod(spec.size)
        self.image_cache = None
        if len(names) * pixel_count * spec.channels <= cache_gb * 1e9:
            preprocessing = replace(spec, classes=(), mean=(), std=())
            mask_key = self.masks.get_cache_key() if self.masks else None
            cache_key = (root.resolve(), split, preprocessing, bool(crop_sampler), mask_key)
            self.image_cache = DecodedImageCache(cache_key, map(self._get_paths, range(len(names))))

    def __len__(self) -> int:
        return len(self.names)

    def get_batch(
        self, indices: Tensor, warp: GeometryFunction | None = None, generator: torch.Generator | None = None
    ) -> Batch:
        channel_count = self.spec.channels
        crop_sampler = self.crop_sampler if warp else None
        plane_count = channel_count + 1 if self.masks else channel_count
        planes = torch.empty(len(indices), *self.spec.size, plane_count, dtype=torch.uint8)
        crop_parameters = crop_sampler.sample_parameters(len(indices), generator) if crop_sampler else []
        sample_indices = indices.tolist()

        def read_row(row: int) -> np.ndarray:
            index = sample_indices[row]
            if crop_sampler:
                return self._read_randomly_cropped_sample(index, crop_sampler, crop_parameters[row])
            if self.image_cache and not self.crop_sampler:
                decode_image = partial(self._read_preprocessed_sample, index)
                return self.image_cache.get_or_decode_image(self._get_paths(index), decode_image)
            return self._read_preprocessed_sample(index)

        for row, pixels in enumerate(map_in_threads(read_row, range(len(sample_indices)), None)):
            planes.numpy()[row] = pixels
        images = planes[..., :channel_count].contiguous().permute(0, 3, 1, 2)
        targets = self.targets[indices] if isinstance(self.targets, Tensor) else planes[..., channel_count].contiguous()
        return Batch(images, targets).apply_transform(warp, self.target_type)

    def to(self, device: torch.device) -> Self:
        return self

    def _get_paths(self, index: int) -> list[str]:
        """Return the image path of sample `index`, followed by its mask path if it has one."""
        image_path = f"{self.root}/{self.names[index]}"
        return [image_path, f"{self.root}/{self.masks.names[index]}"] if self.masks else [image_path]

    def _read_preprocessed_sample(self, index: int) -> np.ndarray:
        image = decode_image_for_input_size(self._get_paths(index)[0], self.spec)
        pixels = preprocess_image(image, self.spec).permute(1, 2, 0).numpy()
        if not self.masks:
            return pixels
        mask = self._read_mask(index, image)
        crop_box = compute_center_crop(mask.size, self.spec)
        return _append_mask(pixels, mask.resize(self.spec.size[::-1], Image.Resampling.NEAREST, crop_box))

    def _read_randomly_cropped_sample(
        self, index: int, crop_sampler: ResizedCropSampler, parameters: Sequence[float]
    ) -> np.ndarray:
        input_height, input_width = self.spec.size

        def compute_min_side(height: int, width: int) -> int:
            """Return the shortest side length of the image at which the crop needs no upsampling."""
            _, _, height_fraction, width_fraction = crop_sampler.compute_crop_box(parameters, height, width)
            scale = max(input_height / (height_fraction * height), input_width / (width_fraction * width))
            return math.ceil(min(height, width) * scale)

        if self.image_cache:
            pixels = self.image_cache.get_or_decode_image(
                self._get_paths(index), lambda: self._read_downscaled_sample(index, lambda *_: self._min_cached_side)
            )
        else:
            pixels = self._read_downscaled_sample(index, compute_min_side)
        height, width = pixels.shape[:2]
        top, left, height_fraction, width_fraction = crop_sampler.compute_crop_box(parameters, height, width)
        y_start = int(top * height)
        x_start = int(left * width)
        y_stop = max(y_start + 1, round((top + height_fraction) * height))
        x_stop = max(x_start + 1, round((left + width_fraction) * width))
        crop = pixels[y_start:y_stop, x_start:x_stop]
        # PyTorch resizes channels-last uint8 several times faster than Pillow.
        image = torch.from_numpy(crop[..., : self.spec.channels].copy())[None].permute(0, 3, 1, 2)
        resized = interpolate(image, self.spec.size, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()
        if not self.masks:
            return resized
        mask = Image.fromarray(crop[..., -1]).resize((input_width, input_height), Image.Resampling.NEAREST)
        return _append_mask(resized, mask)

    def _read_downscaled_sample(self, index: int, compute_min_side: Callable[[int, int], int]) -> np.ndarray:
        """Decode sample `index`, reduced by an integer factor to no less than `compute_min_side(height, width)`."""
        path = self._get_paths(index)[0]
        image = open_image(path, get_pil_mode(self.spec), compute_min_side, self.spec.intensity_ranges)
        factor = min(image.size) // compute_min_side(*image.info[ORIGINAL_SIZE_KEY])
        reduced = image.reduce(factor) if factor > 1 else image
        if not self.masks:
            return np.atleast_3d(np.asarray(reduced))
        return _append_mask(reduced, self._read_mask(index, image).resize(reduced.size, Image.Resampling.NEAREST))

    def _read_mask(self, index: int, image: Image.Image) -> Image.Image:
        assert self.masks
        mask = Image.fromarray(
            self.masks.encoding.read_class_index_mask(self._get_paths(index)[1], self.masks.is_blended[index])
        )
        return mask.transpose(image.info[TRANSPOSITION_KEY]) if self.masks.is_stored[index] else mask


def _append_mask(image: np.ndarray | Image.Image, mask: Image.Image) -> np.ndarray:
    """Return `image` with `mask` as its last channel, so that both share one crop and one cache entry."""
    return np.dstack([np.asarray(image), np.asarray(mask)])
