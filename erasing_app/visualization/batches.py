"""Training samples with their targets, as sections of an image grid."""

from collections.abc import Sequence

import torch
from torch import Tensor

from erasing_app.datasets.preprocessing import convert_to_tensor
from erasing_app.structures.batch import Batch, TargetType
from erasing_app.transforms.letterbox import crop_to_region
from erasing_app.visualization.drawing import render_detection_thumbnail
from erasing_app.visualization.fonts import shorten_text

GridSections = dict[str, tuple[Tensor, list[str]]]
MAX_VALUE_CAPTION_LENGTH = 40


def create_image_grid_sections(
    heading: str, samples: Batch, classes: Sequence[str], notes: list[str], target_type: TargetType
) -> GridSections:
    """Return the images of `samples`, captioned with `notes`. Masks and boxes get a separate section."""
    if target_type not in ("masks", "boxes"):
        captions = [
            f"{_format_target(target, classes, target_type)}\n{note}".strip()
            for target, note in zip(samples.targets, notes, strict=True)
        ]
        return {heading: (samples.images, captions)}
    input_section = {heading: (samples.images, notes if any(notes) else [])}
    if target_type == "masks":
        gray_masks = (samples.targets[:, None].float() * 255 / (len(classes) - 1)).clamp(max=255).byte()
        return input_section | {f"{heading}: masks": (gray_masks, [])}
    thumbnails = []
    for image, boxes, region in zip(*samples, samples.get_content_regions().tolist(), strict=True):
        content, content_boxes = crop_to_region(image, boxes, region)
        thumbnails.append(convert_to_tensor(render_detection_thumbnail(content, content_boxes.numpy(), classes)))
    return {f"{heading}: boxes": (torch.stack(thumbnails), [])} | input_section


def _format_target(target: Tensor, classes: Sequence[str], target_type: TargetType) -> str:
    if target_type == "labels":
        return classes[int(target)]
    if target_type == "people":
        return f"identity {int(target[0])}"
    return shorten_text(", ".join(f"{value:.4g}" for value in target.flatten().tolist()), MAX_VALUE_CAPTION_LENGTH)
