"""Letterboxed images: images of any aspect ratio, centered and padded to one size so that they can be batched."""

from collections.abc import Sequence

import torch
from torch import Tensor

from erasing_app.structures.batch import Batch
from erasing_app.structures.boxes import scale_and_translate_boxes, select_ground_truth_boxes
from erasing_app.transforms.base import ErasingTransform

PADDING_COLOR = (123, 117, 104)
"""ImageNet's mean color, which is about zero after normalization."""


def crop_image(image: Tensor, region: Sequence[int]) -> Tensor:
    """Return a view of `image` (C,H,W) in `region` (left, top, right, bottom)."""
    left, top, right, bottom = region
    return image[:, top:bottom, left:right]


def crop_to_region(image: Tensor, boxes: Tensor, region: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return a view of `image` (C,H,W) in `region` (left, top, right, bottom), and `boxes` relative to that view."""
    left, top, _, _ = region
    return crop_image(image, region), scale_and_translate_boxes(boxes, -left, -top)


def erase_letterboxed_images(transform: ErasingTransform, batch: Batch, generator: torch.Generator) -> Tensor:
    """Return the images of a detection `batch`, each erased within its content region. The padding is unchanged."""
    erased = batch.images.clone()
    for image, boxes, region in zip(erased, batch.targets.cpu(), batch.get_content_regions().tolist(), strict=True):
        content, objects = crop_to_region(image, select_ground_truth_boxes(boxes), region)
        content.copy_(transform.transform_image_with_boxes(content[None].contiguous(), objects[:, :4], generator)[0])
    return erased


def infer_content_regions(images: Tensor) -> Tensor:
    """Return the bounding box (N,4) of the pixels of each image (3,H,W) that differ from `PADDING_COLOR`.

    This is for images that a user letterboxed. The batches of datasets have `content_regions`.
    """
    is_content = (images != torch.tensor(PADDING_COLOR, device=images.device)[:, None, None].to(images)).any(1)
    columns = is_content.any(1).byte()
    rows = is_content.any(2).byte()
    # argmax returns the first maximum, so an image that is all padding gets its full extent.
    right = columns.shape[1] - columns.flip(1).argmax(1)
    bottom = rows.shape[1] - rows.flip(1).argmax(1)
    return torch.stack([columns.argmax(1), rows.argmax(1), right, bottom], 1)
