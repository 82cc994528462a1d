"""The occluder: parsing of its name, and its application to a batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from erasing_app.errors import check_argument, create_unknown_name_error
from erasing_app.runtime.seeds import derive_seed
from erasing_app.transforms.occluders.cutouts import render_cutouts
from erasing_app.transforms.occluders.fills import FILLS, FillResources, apply_masked_fill
from erasing_app.transforms.occluders.random_fields import Int64Array, UInt8Array, derive_per_image_rng_keys
from erasing_app.transforms.occluders.shapes import SHAPES, convert_fractions_to_pixel_counts

CUTOUT_SHAPE = "cutout"
CUTOUT_COLOR_FILL = "own"


class Occluder(NamedTuple):
    """A shape and a fill, named `shape-fill`. The shape `cutout` also accepts the fill `own`, the cutout's colors."""

    shape: str
    fill: str

    @classmethod
    def parse_name(cls, name: str) -> Self:
        """Parse `shape-fill`. Raise `UserError` if `name` is malformed or either part is unknown."""
        shape, separator, fill = name.partition("-")
        shapes = [*SHAPES, CUTOUT_SHAPE]
        fills = [*FILLS, CUTOUT_COLOR_FILL] if shape == CUTOUT_SHAPE else [*FILLS]
        check_argument(
            separator,
            f"The occluder {name!r} must be SHAPE-FILL, such as rectangle-noise.\n"
            f"Shapes: {', '.join(shapes)}. Fills: {', '.join(fills)}.",
        )
        if shape not in shapes:
            raise create_unknown_name_error("shape", shape, shapes)
        if fill not in fills:
            raise create_unknown_name_error("fill", fill, fills)
        return cls(shape, fill)

    def __str__(self) -> str:
        return f"{self.shape}-{self.fill}"

    def occlude_images(
        self, images: UInt8Array, indices: Int64Array, level: float, seed: int, resources: FillResources
    ) -> tuple[UInt8Array, UInt8Array]:
        """Occlude the fraction `level` of each image (N,C,H,W), and return the new images and the masks (N,H,W).

        The occlusion depends on `seed` and the image's dataset index in `indices`, not on the batch. Occluders with
        the same shape have the same masks.
        """
        height, width = images.shape[2:]
        pixel_counts = convert_fractions_to_pixel_counts(np.full(len(images), level), height, width)
        shape_keys, fill_keys = (
            derive_per_image_rng_keys(derive_seed(seed, name, round(level * 1e6)), indices) for name in self
        )
        if self.shape == CUTOUT_SHAPE:
            assert resources.cutouts is not None
            masks, fills = render_cutouts(shape_keys, pixel_counts, height, width, resources.cutouts)
        else:
            masks = SHAPES[self.shape](shape_keys, pixel_counts, height, width)
        if self.fill != CUTOUT_COLOR_FILL:
            fills = FILLS[self.fill](fill_keys, resources)
        return apply_masked_fill(images, masks, fills), masks

    def occlude_regions(
        self,
        images: UInt8Array,
        indices: Int64Array,
        regions: Sequence[np.ndarray],
        level: float,
        seed: int,
        resources: FillResources,
    ) -> tuple[UInt8Array, list[UInt8Array]]:
        """Occlude the fraction `level` of each box in `regions`, (M,4) per image. Also return one mask per box."""
        images = images.copy()
        masks = []
        for image, index, boxes in zip(images, indices, regions, strict=True):
            for box_index, (left, top, right, bottom) in enumerate(boxes.tolist()):
                top = min(round(top), image.shape[1] - 1)
                left = min(round(left), image.shape[2] - 1)
                region = image[None, :, top : max(round(bottom), top + 1), left : max(round(right), left + 1)]
                region_resources = replace(resources, shape=region.shape[1:])
                region[:], mask = self.occlude_images(
                    region, np.array([index * 2**20 + box_index]), level, seed, region_resources
                )
                masks.append(mask[0])
        return images, masks
