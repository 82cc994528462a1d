"""Random Erasing."""

from collections.abc import Sequence
from copy import copy
from typing import Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor

from erasing_app.errors import UserError, create_unknown_name_error
from erasing_app.structures.spec import Spec
from erasing_app.transforms.base import ErasingTransform
from erasing_app.transforms.erasing.fill_values import (
    FillConfig,
    FillName,
    compute_fill_values,
    compute_reference_code_fill_color,
    convert_to_channel_values,
)
from erasing_app.transforms.erasing.rectangle_fill import fill_rectangles
from erasing_app.transforms.erasing.rectangle_sampler import AspectDistribution, Placement, RectangleSampler
from erasing_app.transforms.rng import sample_rng_key

Within = Literal["image", "objects", "both"]


class RandomErasing(ErasingTransform):
    """Erase a random rectangle in each image.

    The defaults are Algorithm 1 of "Random Erasing Data Augmentation"
    (Zhong et al. 2020, https://arxiv.org/abs/1708.04896).

    Args:
        p: Probability that an image is erased.
        area: Range of the rectangle's area, as a fraction of the image area.
        aspect: Range of the rectangle's aspect ratio, height / width.
        fill: `noise`; `mean` (the ImageNet mean color or, in a run, the dataset's); a number or a color in 0..255, for
            every image dtype; or `released` (the constant that the authors' code writes after normalization).
        placement: `paper` samples the corner anywhere and rejects rectangles that exceed the image, which favors small
            ones. `fit` samples only valid corners, as the authors' code and other libraries do.
        inplace: Modify the input tensor instead of a copy.
        aspect_law: Distribution of the aspect ratio: `uniform` as in the paper, or `log` as in torchvision and timm.
        count: Number of independently sampled rectangles in an erased image.
        mean: Per-channel mean with which the input is already normalized, if it is.
        std: Per-channel standard deviation with which the input is already normalized, if it is.
        within: For inputs with boxes, erase in the full `image` (IRE), independently in each of the `objects` (ORE),
            or in `both` (I+ORE).

    Example:
        >>> import torch
        >>> from erasing_app import RandomErasing
        >>> images = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
        >>> erase = RandomErasing(p=0.5, area=(0.02, 0.4), fill="noise")
        >>> erase(images).shape
        torch.Size([8, 3, 32, 32])
    """

    def __init__(
        self,
        p: float = 0.5,
        area: tuple[float, float] = (0.02, 0.4),
        aspect: tuple[float, float] = (0.3, 3.33),
        fill: FillName | float | Sequence[float] = "noise",
        placement: Placement = "paper",
        inplace: bool = False,
        aspect_law: AspectDistribution = "uniform",
        count: int = 1,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        within: Within = "image",
    ) -> None:
        super().__init__()
        self.rectangle_sampler = RectangleSampler(
            p, convert_to_channel_values(area), convert_to_channel_values(aspect), placement, aspect_law, count
        )
        self.fill = FillConfig(
            fill if isinstance(fill, str) else convert_to_channel_values(fill),
            None if mean is None else convert_to_channel_values(mean),
            None if std is None else convert_to_channel_values(std),
        )
        if within not in get_args(Within):
            raise create_unknown_name_error("value of within", within, get_args(Within))
        self.fill_name = self.fill.name
        self.inplace = inplace
        self.within = within

    @property
    def needs_boxes(self) -> bool:
        return self.within != "image"

    def transform_batch(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        if self.within != "image":
            raise UserError(
                f"within={self.within!r} erases in objects and needs their boxes, but the input has none. "
                "Provide boxes, or set within='image'."
            )
        image_count, channel_count, height, width = images.shape
        fill_values = compute_fill_values(self.fill, channel_count, images.dtype == torch.uint8)
        key = sample_rng_key(generator)
        rectangles = self.rectangle_sampler.sample_rectangles(image_count, height, width, key)
        return fill_rectangles(images, rectangles, fill_values, ~key, self.inplace)

    def transform_image_with_boxes(self, image: Tensor, boxes: Tensor, generator: torch.Generator | None) -> Tensor:
        _, channel_count, height, width = image.shape
        image_region = np.array([[0.0, 0.0, width, height]])
        object_regions = boxes.double().numpy()
        regions = {"image": image_region, "objects": object_regions, "both": np.vstack([image_region, object_regions])}
        key = sample_rng_key(generator)
        rectangles = self.rectangle_sampler.sample_rectangles_in_regions(regions[self.within], height, width, key)
        fill_values = compute_fill_values(self.fill, channel_count, image.dtype == torch.uint8)
        return fill_rectangles(image, rectangles, fill_values, ~key, self.inplace)

    def bind_dataset_spec(self, spec: Spec) -> Self:
        bound = copy(self)
        if self.fill.color == "mean":
            bound.fill = FillConfig(tuple(255 * value for value in spec.mean))
        elif self.fill.color == "released":
            bound.fill = FillConfig(compute_reference_code_fill_color(spec.mean, spec.std, spec.channels))
        # Reject a fill that does not match the dataset before training starts.
        compute_fill_values(bound.fill, spec.channels, is_uint8=True)
        return bound

    def get_training_occluders(self) -> set[tuple[str, str]]:
        return {("rectangle", self.fill_name)} if self.rectangle_sampler.p else set()

    def extra_repr(self) -> str:
        settings = {
            **vars(self.rectangle_sampler),
            "fill": self.fill.color,
            "inplace": self.inplace,
            "within": self.within,
        }
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())
