"""The batch that datasets produce and tasks consume."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

IGNORE_INDEX = 255
"""The class index of pixels that the loss and the metrics ignore."""

JUNK_IDENTITY = -1
"""The identity of gallery images that re-identification metrics ignore."""

TargetType = Literal["labels", "masks", "boxes", "people", "values"]
"""What the targets of a dataset are.

- "labels": int64 class indices (N,).
- "masks": uint8 class indices (N,H,W).
- "boxes": float box tensors (N,M,6), as `structures.boxes` describes.
- "people": int64 re-identification records (N,3).
- "values": any other tensor (N,...), such as regression targets. No transform modifies it.
"""

SPATIAL_TARGET_TYPES: tuple[TargetType, ...] = ("masks", "boxes")
"""The target types that a geometric transform must transform together with the images."""

GeometryFunction = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]]
"""Applies all geometric transforms of one package to images and, if given, to their masks or boxes."""


# Not a named tuple: DataLoader, DDP and Lightning rebuild those from their items, which would be only the first two
# fields. Not frozen: Lightning's precision plugins reject frozen dataclasses.
@dataclass(eq=False)
class Batch:
    """Images with their targets. It unpacks and indexes as the pair `(images, targets)`.

    Attributes:
        images: uint8 (N,C,H,W).
        targets: A tensor (N,...) of the dataset's `target_type`.
        content_regions: For letterboxed images, the part of each that is not padding: int64 (N,4) as left, top, right
            and bottom.
        original_sizes: The height and width of each image in its file, int64 (N,2), if the dataset reports them.
        indices: In prediction, the position of each image in the list of input files, int64 (N,).
    """

    images: Tensor
    targets: Tensor
    content_regions: Tensor | None = None
    original_sizes: Tensor | None = None
    indices: Tensor | None = None

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.targets))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int) -> Tensor:
        return (self.images, self.targets)[index]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The fields that are not `None`."""
        return tuple([tensor for tensor in vars(self).values() if tensor is not None])

    def get_content_regions(self) -> Tensor:
        """Return `content_regions`, or the full extent of each image if the batch is not letterboxed."""
        if self.content_regions is not None:
            return self.content_regions
        image_count, _, height, width = self.images.shape
        return torch.tensor([0, 0, width, height], device=self.images.device).expand(image_count, 4)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a batch with `function` applied to each field that is not `None`."""
        return type(self)(**{name: function(tensor) for name, tensor in vars(self).items() if tensor is not None})

    def to(self, device: torch.device | str) -> Self:
        """Return the batch on `device`. Lightning calls this method to transfer a batch."""
        if self.images.device == self.targets.device == device:
            return self
        is_cuda = torch.device(device).type == "cuda"
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=is_cuda))

    def pin_memory(self) -> Self:
        """Return the batch in page-locked memory. A DataLoader with `pin_memory=True` calls this method."""
        return self.map_tensors(lambda tensor: tensor.pin_memory())

    def select_samples(self, indices: Tensor | slice) -> Self:
        """Return the samples at `indices`."""
        return self.map_tensors(lambda tensor: tensor[indices])

    def split(self, batch_size: int) -> list[Self]:
        """Return consecutive views of `batch_size` samples. The last one may be smaller."""
        columns = [repeat(None) if tensor is None else tensor.split(batch_size) for tensor in vars(self).values()]
        return list(map(type(self), *columns))

    def apply_transform(self, transform: GeometryFunction | None, target_type: TargetType) -> Self:
        """Apply `transform` to the images, and to the targets and content regions if `target_type` is spatial."""
        if transform is None:
            return self
        if target_type not in SPATIAL_TARGET_TYPES:
            return replace(self, images=transform(self.images, None)[0])
        if self.content_regions is None:
            images, targets = transform(self.images, self.targets)
            assert targets is not None
            return replace(self, images=images, targets=targets)
        # The content region is transformed as one more box of each image.
        assert target_type == "boxes"
        region_rows = pad(self.content_regions.to(self.targets), (0, self.targets.shape[2] - 4))
        images, rows = transform(self.images, torch.cat([self.targets, region_rows[:, None]], 1))
        assert rows is not None
        content_regions = rows[:, -1, :4].round().long()
        return replace(self, images=images, targets=rows[:, :-1].contiguous(), content_regions=content_regions)


def concatenate_batches(batches: Iterable[Batch]) -> Batch:
    """Return one batch with the samples of `batches`, which must have the same fields."""
    first, *others = batches
    return type(first)(
        **{
            name: torch.cat([tensor, *(vars(other)[name] for other in others)])
            for name, tensor in vars(first).items()
            if tensor is not None
        }
    )
