"""A dataset of letterboxed images with boxes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torchvision.ops import box_area

from erasing_app.datasets.filename_array import FilenameArray
from erasing_app.datasets.images import ORIGINAL_SIZE_KEY
from erasing_app.datasets.preprocessing import compute_letterbox_region, decode_image_for_input_size, letterbox_image
from erasing_app.datasets.selective_search import MAX_PROPOSALS, compute_region_proposals, convert_proposals_to_boxes
from erasing_app.runtime.concurrency import map_in_threads
from erasing_app.structures.batch import Batch, GeometryFunction, TargetType
from erasing_app.structures.boxes import COLUMN_COUNT, pad_boxes, scale_and_translate_boxes
from erasing_app.structures.spec import Spec
from erasing_app.transforms.geometry.resized_crop import ResizedCropSampler

MIN_VISIBLE_FRACTION = 0.3
"""A box is dropped if a crop contains less than this fraction of its area."""


class DetectionDataset:
    """Image files with annotated objects.

    Args:
        root: The directory that `names` are relative to.
        names: The image files.
        objects: The box rows of each image, in fractions of its width and height.
        spec: The input size and preprocessing.
        crop_sampler: Samples the random crops of training batches. If `None`, images are not cropped.
        has_proposals: Whether selective search proposals follow the objects in each box tensor.
    """

    target_type: TargetType = "boxes"
    device = torch.device("cpu")

    def __init__(
        self,
        root: Path,
        names: FilenameArray,
        objects: Sequence[Sequence[Sequence[float]]],
        spec: Spec,
        crop_sampler: ResizedCropSampler | None = None,
        has_proposals: bool = False,
    ) -> None:
        self.root = root.absolute()
        self.names = names
        self.spec = spec
        self.crop_sampler = crop_sampler
        self.has_proposals = has_proposals
        self._boxes = torch.tensor([row for image_objects in objects for row in image_objects]).view(-1, COLUMN_COUNT)
        self._box_offsets = torch.tensor([0, *map(len, objects)]).cumsum(0)
        self._padded_row_count = max(1, *map(len, objects)) + (MAX_PROPOSALS if has_proposals else 0)

    def __len__(self) -> int:
        return len(self.names)

    def get_batch(
        self, indices: Tensor, warp: GeometryFunction | None = None, generator: torch.Generator | None = None
    ) -> Batch:
        crop_parameters = (
            self.crop_sampler.sample_parameters(len(indices), generator)
            if self.crop_sampler and warp
            else [[]] * len(indices)
        )
        jobs = list(zip(indices.tolist(), crop_parameters, strict=True))
        samples = map_in_threads(lambda job: self._read_sample(*job), jobs, None)
        return Batch(*map(torch.stack, zip(*samples, strict=True))).apply_transform(warp, self.target_type)

    def to(self, device: torch.device) -> Self:
        return self

    def _read_sample(self, index: int, crop_parameters: Sequence[float]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the letterboxed image, boxes, content region and original size of sample `index`."""
        image = decode_image_for_input_size(self.root / self.names[index], self.spec)
        original_size = image.info[ORIGINAL_SIZE_KEY]
        boxes = self._boxes[self._box_offsets[index] : self._box_offsets[index + 1]]
        if self.has_proposals:
            boxes = torch.cat([boxes, convert_proposals_to_boxes(compute_region_proposals(image))])
        crop_box = (0.0, 0.0, 1.0, 1.0)
        if self.crop_sampler and crop_parameters:
            crop_box = self.crop_sampler.compute_crop_box(crop_parameters, *original_size)
            boxes = _crop_boxes(boxes, *crop_box)
        crop_size = (crop_box[2] * original_size[0], crop_box[3] * original_size[1])
        top, left, height, width = compute_letterbox_region(crop_size, self.spec)
        return (
            letterbox_image(image, crop_size, self.spec, crop_box),
            pad_boxes(scale_and_translate_boxes(boxes, left, top, width, height), self._padded_row_count),
            torch.tensor([left, top, left + width, top + height]),
            torch.tensor(original_size),
        )


def _crop_boxes(boxes: Tensor, top: float, left: float, height: float, width: float) -> Tensor:
    """Return the `boxes` that remain visible in a crop, in fractions of the crop's width and height."""
    unclipped = scale_and_translate_boxes(boxes, -left / width, -top / height, 1 / width, 1 / height)
    clipped = torch.cat([unclipped[:, :4].clamp(0, 1), unclipped[:, 4:]], 1)
    return clipped[box_area(clipped[:, :4]) >= MIN_VISIBLE_FRACTION * box_area(unclipped[:, :4]).clamp(max=1)]
