"""The conditions of an occlusion evaluation: occluders, levels, and the images that fill the occluders."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from math import inf, prod
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from erasing_app.datasets.synthetic.cutouts import read_backgrounds, read_cutouts
from erasing_app.errors import check_argument
from erasing_app.runtime.seeds import derive_seed
from erasing_app.transforms.occluders.cutouts import MIN_OPAQUE_ALPHA
from erasing_app.transforms.occluders.fills import PHOTO_SCALE, FillResources
from erasing_app.transforms.occluders.occluder import CUTOUT_COLOR_FILL, CUTOUT_SHAPE, Occluder
from erasing_app.transforms.occluders.random_fields import Int64Array, UInt8Array

DEFAULT_OCCLUDERS = (
    *("rectangle-noise", "rectangle-black", "rectangle-white", "rectangle-mean", "rectangle-photo"),
    *("blobs-photo", "patches-mean", "bars-colour", "mesh-colour", "side-black"),
)
DEFAULT_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
# A public-domain portrait from Matplotlib's sample data.
DEFAULT_PHOTO = "matplotlib/mpl-data/sample_data/grace_hopper.jpg"
DEFAULT_PHOTO_CROP_COUNT = 12
MAX_PHOTO_SIZE = 1536
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
CPU_IMAGE_LIMITS = {32: 10_000, 64: 2_000, 128: 400, inf: 100}
"""By maximum side length, the number of images that a CPU evaluates under the default protocol in a few minutes."""
GPU_LIMIT_FACTOR = 100
MAX_GRID_SIZE = 14
"""Occlusion masks are recorded on a grid with at most this many cells on a side."""


@dataclass(frozen=True)
class OcclusionProtocol:
    """Every occluder at every level. Condition 0 is the clean image, and `conditions` are numbered from 1."""

    occluders: tuple[Occluder, ...]
    levels: tuple[float, ...]
    seed: int
    fill_resources: FillResources

    @classmethod
    def create_occlusion_protocol(
        cls,
        shape: tuple[int, int, int],
        mean: Sequence[float],
        occluders: Sequence[str] | None = None,
        levels: Sequence[float] = DEFAULT_LEVELS,
        seed: int = 0,
        photos: Path | str | None = None,
        cutouts: Path | str | None = None,
    ) -> Self:
        """Validate the arguments and load photos and cutouts, for images of `shape` (C,H,W) and mean color `mean`."""
        parsed_occluders = _parse_occluders(occluders, cutouts is not None)
        check_argument(
            all(0 <= level <= 1 for level in levels), f"levels must be fractions between 0 and 1, got {list(levels)}."
        )
        positive_levels = sorted({float(level) for level in levels} - {0})
        check_argument(positive_levels, f"levels must include a value above 0, such as 0.5; got {list(levels)}.")
        needs_photos = photos is not None or any(occluder.fill == "photo" for occluder in parsed_occluders)
        photo_images = _load_occluder_fill_photos(photos, shape) if needs_photos else None
        cutout_images = None if cutouts is None else _load_cutouts(Path(cutouts), shape)
        fill_resources = FillResources(shape, tuple(mean), photo_images, cutout_images)
        return cls(parsed_occluders, tuple(positive_levels), seed, fill_resources)

    @property
    def conditions(self) -> list[tuple[Occluder, float]]:
        return [(occluder, level) for occluder in self.occluders for level in self.levels]

    @property
    def grid_size(self) -> list[int]:
        return [min(length, MAX_GRID_SIZE) for length in self.fill_resources.shape[1:]]

    def occlude_images(
        self,
        condition: tuple[Occluder, float],
        images: UInt8Array,
        indices: Int64Array,
        regions: list[np.ndarray] | None = None,
    ) -> tuple[UInt8Array, UInt8Array]:
        """Return `images` under `condition`, and a mask of the occluded grid cells for each image or region."""
        occluder, level = condition
        if regions is None:
            images, masks = occluder.occlude_images(images, indices, level, self.seed, self.fill_resources)
            return images, self._downsample_masks(masks)
        images, region_masks = occluder.occlude_regions(images, indices, regions, level, self.seed, self.fill_resources)
        cell_masks = np.array([self._downsample_masks(mask) for mask in region_masks], np.uint8)
        return images, cell_masks.reshape(-1, *self.grid_size)

    def _downsample_masks(self, masks: UInt8Array) -> UInt8Array:
        """Return the values of `masks` (...,H,W) at the centers of the grid cells."""
        for axis, cell_count in zip((-2, -1), self.grid_size, strict=True):
            masks = masks.take((2 * np.arange(cell_count) + 1) * masks.shape[axis] // (2 * cell_count), axis)
        return masks

    def get_default_image_limit(self, device: torch.device) -> int:
        """Return an image count that takes a few minutes. It uses no timing, so that a report is reproducible."""
        pixel_count = prod(self.fill_resources.shape[1:])
        limit = next(limit for max_side, limit in CPU_IMAGE_LIMITS.items() if pixel_count <= max_side**2)
        limit *= max(len(DEFAULT_OCCLUDERS) * len(DEFAULT_LEVELS) // len(self.conditions), 1)
        return limit * GPU_LIMIT_FACTOR if device.type == "cuda" else limit

    def sample_indices(self, total_count: int, limit: int | None) -> Int64Array:
        """Return the sorted indices of `limit` random images out of `total_count`, or of all if `limit` is `None`."""
        check_argument(total_count > 0, "There are no test images to evaluate.")
        check_argument(limit is None or limit > 0, f"limit must be 1 or more, got {limit}.")
        return np.sort(np.random.default_rng(derive_seed(self.seed, "subset")).permutation(total_count)[:limit])


def _parse_occluders(names: Sequence[str] | None, has_cutouts: bool) -> tuple[Occluder, ...]:
    """Return the distinct occluders in `names`. If `has_cutouts` is true, they include one of the shape cutout."""
    if names is None:
        names = DEFAULT_OCCLUDERS
    elif isinstance(names, str):
        names = [names]
    occluders = [Occluder.parse_name(name) for name in names]
    if any(occluder.shape == CUTOUT_SHAPE for occluder in occluders):
        check_argument(has_cutouts, "The shape cutout requires a directory of objects. Pass --cutouts.")
    elif has_cutouts:
        occluders.append(Occluder(CUTOUT_SHAPE, CUTOUT_COLOR_FILL))
    check_argument(occluders, "occluders must name at least one occluder, such as rectangle-noise.")
    return tuple(dict.fromkeys(occluders))


def _load_occluder_fill_photos(directory: Path | str | None, shape: tuple[int, int, int]) -> UInt8Array:
    """Load the photos in `directory`, or crops of the default photo, to fill occluders in images of `shape`."""
    path = directory or str(distribution("matplotlib").locate_file(DEFAULT_PHOTO))
    image_size = max(shape[1:])
    photo_size = max(image_size, min(PHOTO_SCALE * image_size, MAX_PHOTO_SIZE))
    crops = read_backgrounds(Path(path), photo_size, 1 if directory else DEFAULT_PHOTO_CROP_COUNT)
    return _convert_channels(crops.flatten(0, 1), shape[0])


def _load_cutouts(directory: Path, shape: tuple[int, int, int]) -> UInt8Array:
    """Load the cutouts in `directory`, with their alpha channel, to occlude images of `shape`."""
    cutouts = _convert_channels(read_cutouts(directory, max(2 * max(shape[1:]), 64)).images, shape[0])
    is_opaque = cutouts[:, -1].max((1, 2)) >= MIN_OPAQUE_ALPHA
    check_argument(is_opaque.all(), f"A cutout in {directory} is too transparent to occlude any pixel. Remove it.")
    return cutouts


def _convert_channels(images: Tensor, channel_count: int) -> UInt8Array:
    """Convert RGB or RGBA `images` (N,3 or 4,H,W) to `channel_count` color channels. An alpha channel is kept."""
    check_argument(
        channel_count in (1, 3),
        f"Photos and cutouts require images with 1 or 3 channels, got {channel_count} channels. Use other occluders.",
    )
    if channel_count == 1:
        luma = torch.einsum("nchw,c->nhw", images[:, :3].float(), torch.tensor(LUMA_WEIGHTS)).round().byte()
        images = torch.cat([luma[:, None], images[:, 3:]], 1)
    return images.contiguous().numpy()
