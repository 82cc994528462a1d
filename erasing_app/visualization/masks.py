"""Grids of input images above their target and predicted masks."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from erasing_app.visualization.drawing import create_mask_palette
from erasing_app.visualization.image_grid import save_image_grid


def save_mask_grid(
    examples: Mapping[str, tuple[Tensor, ...]], format_score: Callable[[np.ndarray, np.ndarray], str], path: Path
) -> None:
    """Save three rows for each heading: its uint8 images (N,C,H,W), target masks and predicted masks (N,H,W)."""
    palette = create_mask_palette()
    sections = {}
    image_count = 0
    for heading, (images, masks, predictions) in examples.items():
        image_count = len(images)
        colored_masks = palette[torch.cat([masks, predictions]).long()].permute(0, 3, 1, 2)
        scores = [
            format_score(prediction, mask) for prediction, mask in zip(predictions.numpy(), masks.numpy(), strict=True)
        ]
        captions = (
            ["input"] * image_count + ["ground truth"] * image_count + [f"predicted, {score}" for score in scores]
        )
        sections[heading] = torch.cat([images.expand(-1, 3, -1, -1), colored_masks]), captions
    save_image_grid(sections, path, columns=image_count)
