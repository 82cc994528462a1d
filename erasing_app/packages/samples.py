"""The in-memory dataset."""

from typing import Self, get_args

import torch
from torch import Tensor

from erasing_app.errors import check_argument
from erasing_app.runtime.devices import copy_to_device
from erasing_app.structures import boxes
from erasing_app.structures.batch import Batch, GeometryFunction, TargetType


class Arrays:
    """A dataset of tensors in memory.

    Args:
        images: uint8 (N,C,H,W).
        targets: A tensor (N,...).
        target_type: "labels", "masks", "boxes", "people", or "values" for targets that no transform may modify. If
            `None`, it is inferred from the shape and dtype of `targets`.
        content_regions: For letterboxed images with boxes, int64 (N,4) as in `Batch`.

    Example:
        >>> Arrays(torch.zeros(8, 1, 16, 16, dtype=torch.uint8), torch.rand(8)).target_type
        'values'
    """

    def __init__(
        self,
        images: Tensor,
        targets: Tensor,
        target_type: TargetType | None = None,
        content_regions: Tensor | None = None,
    ) -> None:
        check_argument(images.ndim == 4, f"images must have shape (N,C,H,W), got {tuple(images.shape)}.")
        check_argument(
            len(images) == len(targets),
            f"images and targets must have the same length, got {len(images)} images and {len(targets)} targets.",
        )
        check_argument(
            target_type is None or target_type in get_args(TargetType),
            f"target_type must be one of {', '.join(get_args(TargetType))}, got {target_type!r}.",
        )
        self.images = images
        self.targets = targets
        self.target_type = target_type or _infer_target_type(images, targets)
        self.content_regions = content_regions
        check_argument(
            content_regions is None or (self.target_type == "boxes" and content_regions.shape == (len(images), 4)),
            f"content_regions must have shape ({len(images)}, 4) and requires the target_type 'boxes'.",
        )

    @classmethod
    def from_batch(cls, batch: Batch, target_type: TargetType) -> Self:
        """Return a dataset of the samples in `batch`."""
        return cls(batch.images, batch.targets, target_type, batch.content_regions)

    def __len__(self) -> int:
        return len(self.images)

    def get_batch(
        self, indices: Tensor, warp: GeometryFunction | None = None, generator: torch.Generator | None = None
    ) -> Batch:
        indices = copy_to_device(indices, self.device)
        batch = self._all_samples.map_tensors(lambda tensor: tensor.index_select(0, indices))
        return batch.apply_transform(warp, self.target_type)

    def to(self, device: torch.device) -> Self:
        return self.from_batch(self._all_samples.to(device), self.target_type)

    @property
    def device(self) -> torch.device:
        return self.images.device

    @property
    def _all_samples(self) -> Batch:
        return Batch(self.images, self.targets, self.content_regions)


def _infer_target_type(images: Tensor, targets: Tensor) -> TargetType:
    is_float = targets.is_floating_point()
    if targets.ndim == 1:
        return "values" if is_float else "labels"
    if targets.ndim == 2:
        return "people" if not is_float and targets.shape[1] == 3 else "values"
    has_box_shape = targets.shape[2:] == (boxes.COLUMN_COUNT,) and targets.shape[1:] != images.shape[2:]
    return "boxes" if is_float and has_box_shape else "masks"
