"""The description of a dataset that a task depends on."""

from dataclasses import dataclass
from typing import Literal

IntensityRange = tuple[str, float, float]
"""A sample type ("integer" or "float"), and the sample values that become 0 and 255."""


@dataclass(frozen=True)
class Spec:
    """A dataset's classes and preprocessing. It is stored in checkpoints, so that inference needs no training data.

    Attributes:
        classes: Class names, by index.
        channels: 1 for grayscale, 3 for color.
        size: Height and width of the network's input.
        mean: Each channel's mean, in 0..1.
        std: Each channel's standard deviation, in 0..1.
        crop: The center crop fraction: an image is resized to `size / crop`, then cropped to `size`. If `None`, the
            full image is resized to `size`.
        shorter: If set, images are letterboxed instead: resized with their aspect ratio until the shorter side has
            this length or the image just fits in `size`, then centered and padded.
        crop_mode: How an image is scaled to `size / crop`, as in timm: "center" covers it, "squash" stretches to it,
            and "border" fits inside it and pads with `border_color`.
        border_color: The padding of the "border" mode, in 0..255 for each channel.
        intensity_ranges: The dataset's scale for images with more than 8 bits per sample. An image of a sample type
            that is not listed is scaled by its own values. `None`, in runs of format 1, selects that format's scale.
        max_object_count: The largest number of objects in one image of a detection dataset. `None` for other tasks
            and in runs of format 1.
    """

    classes: tuple[str, ...]
    channels: int
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float | None = None
    shorter: int | None = None
    crop_mode: Literal["center", "squash", "border"] = "center"
    border_color: tuple[int, ...] = ()
    intensity_ranges: tuple[IntensityRange, ...] | None = None
    max_object_count: int | None = None
