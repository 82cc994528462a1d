"""Predicted masks as PNG files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from erasing_app.errors import check_argument
from erasing_app.io.files import write_file_atomically
from erasing_app.prediction.base import PredictionOptions, PredictionWriter


class SegmentationWriter(PredictionWriter):
    """Writes a PNG mask with each image's size and name. Its values are 0 and 255 for two classes, else indices."""

    def __init__(self, options: PredictionOptions, classes: Sequence[str]) -> None:
        super().__init__(options)
        check_argument(
            options.top_k in (None, 1), f"--top_k must be 1 for a segmentation model, got {options.top_k}. Omit it."
        )
        self.classes = classes
        self.mask_paths = self.plan_output_image_paths(options, options.out or Path("predicted-masks"), "--out", ".png")
        self.palette = [_compute_palette_value(index, channel) for index in range(256) for channel in range(3)]

    def process_prediction(self, index: int, original_size: tuple[int, int], probabilities: Tensor) -> None:
        class_indices = _compute_resized_argmax(probabilities.numpy(), original_size)
        mask = Image.fromarray(class_indices * np.uint8(255) if len(self.classes) == 2 else class_indices)
        if len(self.classes) > 2:
            mask.putpalette(self.palette)
        with self.record_output_image(self.mask_paths[index]) as path, write_file_atomically(path) as temporary_path:
            mask.save(temporary_path)

    def write_results(self, predictions: Mapping[int, None]) -> str:
        return f"Wrote the masks of {len(predictions):,} image(s) to {self.image_directory}"


def _compute_resized_argmax(probabilities: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the most probable class at each pixel of `size`. One class is resized at a time, to bound the memory."""
    max_probabilities = np.full(size, -1, np.float32)
    class_indices = np.zeros(size, np.uint8)
    for class_index, plane in enumerate(probabilities):
        if plane.max() >= 1 / len(probabilities):
            resized = np.asarray(Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR))
            class_indices[resized > max_probabilities] = class_index
            np.maximum(max_probabilities, resized, out=max_probabilities)
    return class_indices


def _compute_palette_value(index: int, channel: int) -> int:
    """Return one RGB `channel` of PASCAL VOC's palette: every third bit of `index`, in reverse order."""
    return sum(((index >> (3 * bit + channel)) & 1) << (7 - bit) for bit in range(3))
