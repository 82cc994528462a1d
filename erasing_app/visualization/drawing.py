"""Rendering of images, masks and boxes with Pillow."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from erasing_app.structures.boxes import ATTRIBUTE_COLUMN, LABEL_COLUMN, select_ground_truth_boxes
from erasing_app.visualization.fonts import format_label, get_default_font_path, resolve_drawable_text_and_font

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
"""The color-blind-safe palette of Okabe and Ito."""
BOX_COLORS = (*COLORS, "#332288", "#882255", "#117733", "#999933", "#AA4499", "#333333")
THUMBNAIL_SIZE = 240
"""The side length of a detection thumbnail."""


@cache
def load_font(size: int, path: Path | None = None) -> ImageFont.FreeTypeFont:
    """Load the font at `path`, or the default font."""
    return ImageFont.truetype(path or get_default_font_path(), size)


def load_font_for_text(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """Return a drawable form of `text`, and the font to draw it with."""
    text, path = resolve_drawable_text_and_font(text)
    return text, load_font(size, path)


def convert_to_pil_image(image: np.ndarray | Tensor) -> Image.Image:
    """Convert `image` (C,H,W) to RGB if it has three channels, else to the grayscale of its first channel."""
    pixels = np.asarray(image)
    return Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0])


def create_mask_palette() -> Tensor:
    """Return RGB colors (256,3): black, white, `COLORS`, random colors, and gray for the ignored index."""
    palette = torch.randint(40, 256, (256, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    fixed_colors = torch.tensor([ImageColor.getrgb(color) for color in ("black", "white", *COLORS)])
    palette[: len(fixed_colors)] = fixed_colors
    palette[-1] = 128
    return palette


def render_mask(indices: np.ndarray) -> Image.Image:
    """Convert class `indices` (H,W) to a palette image."""
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(create_mask_palette().numpy().tobytes())
    return image


def draw_boxes(
    image: Image.Image, boxes: np.ndarray, classes: Sequence[str], notes: Sequence[str] | None = None
) -> Image.Image:
    """Return a copy of `image` with the outline and the class name of each of `boxes`.

    `notes` are appended to the names. If `notes` is `None`, difficult objects are marked.
    """
    annotated = image.convert("RGB")
    rows = select_ground_truth_boxes(boxes).tolist()
    draw = ImageDraw.Draw(annotated)
    font_size = max(10, max(annotated.size) // 50)
    if notes is None:
        notes = ["(difficult)" if row[ATTRIBUTE_COLUMN] else "" for row in rows]
    colors = [BOX_COLORS[int(row[LABEL_COLUMN]) % len(BOX_COLORS)] for row in rows]
    for row, color in zip(rows, colors, strict=True):
        draw.rectangle(row[:4], outline=color, width=max(2, max(annotated.size) // 300))
    caption_height = 1.25 * font_size
    caption_positions: list[tuple[float, float, float]] = []
    for (left, top, _, _, label, _), note, color in zip(rows, notes, colors, strict=True):
        name, name_font = load_font_for_text(format_label(classes[int(label)], 30), font_size)
        suffix = f" {note}".rstrip()
        name_width = name_font.getlength(name)
        caption_width = name_width + load_font(font_size).getlength(suffix) + 4
        left = max(0, min(left, annotated.width - caption_width))
        top = max(0, top - caption_height)
        for other_top, other_left, other_right in sorted(caption_positions):  # move below overlapping captions
            if abs(top - other_top) < caption_height and left < other_right and other_left < left + caption_width:
                top = other_top + caption_height
        caption_positions.append((top, left, left + caption_width))
        draw.rectangle((left, top, left + caption_width, top + caption_height), color)
        baseline = top + 0.95 * font_size
        draw.text((left + 2, baseline), name, "white", name_font, anchor="ls")
        draw.text((left + 2 + name_width, baseline), suffix, "white", load_font(font_size), anchor="ls")
    return annotated


def render_detection_thumbnail(
    image: np.ndarray | Tensor, boxes: np.ndarray, classes: Sequence[str], notes: Sequence[str] | None = None
) -> Image.Image:
    """Return `image` (C,H,W), which has no letterbox padding, with `boxes` drawn, resized into a white square."""
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    thumbnail = ImageOps.contain(convert_to_pil_image(image), size)
    scaled_boxes = boxes.copy()
    scaled_boxes[:, :4] *= thumbnail.width / image.shape[2]
    return ImageOps.pad(draw_boxes(thumbnail, scaled_boxes, classes, notes), size, color="white", centering=(0, 1))
