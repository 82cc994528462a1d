"""A grid of misclassified images."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from erasing_app.datasets.base import BatchDataset
from erasing_app.visualization.fonts import format_label
from erasing_app.visualization.image_grid import CELL_SPACING, GRID_WIDTH, save_image_grid

COLUMN_COUNT = 4
MAX_CLASS_NAME_LENGTH = 40


class Misclassification(NamedTuple):
    """A misclassified sample. `confidence` is the probability of `predicted_class`."""

    sample_index: int
    true_class: str
    predicted_class: str
    confidence: float


def save_misclassification_grid(mistakes: Sequence[Misclassification], samples: BatchDataset, path: Path) -> None:
    """Save the image of each misclassified sample with its two classes, and its file name if `samples` has `names`."""
    if not mistakes:
        save_image_grid({"No misclassified test images": (torch.empty(0, 1, 1, 1), [])}, path)
        return
    images = samples.get_batch(torch.tensor([mistake.sample_index for mistake in mistakes])).images
    captions = [_format_caption(mistake, getattr(samples, "names", None)) for mistake in mistakes]
    sections = {"Misclassified test images with the highest confidence": (images, captions)}
    save_image_grid(sections, path, COLUMN_COUNT, min_column_width=GRID_WIDTH // COLUMN_COUNT - CELL_SPACING)


def _format_caption(mistake: Misclassification, file_names: Sequence[str] | None) -> str:
    true_class = format_label(mistake.true_class, MAX_CLASS_NAME_LENGTH)
    predicted_class = format_label(mistake.predicted_class, MAX_CLASS_NAME_LENGTH)
    source = file_names[mistake.sample_index] if file_names else f"test image {mistake.sample_index}"
    return f"true: {true_class}, predicted: {predicted_class} ({mistake.confidence:.0%})\n{source}"
