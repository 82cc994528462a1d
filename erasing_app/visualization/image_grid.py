"""Grids of thumbnails with captions."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from erasing_app.io.files import write_file_atomically
from erasing_app.visualization.drawing import convert_to_pil_image, load_font_for_text
from erasing_app.visualization.fonts import shorten_text

CELL_SIZE = 112
GRID_WIDTH = 992
CELL_SPACING = 8
LINE_HEIGHT = 15
HEADING_HEIGHT = 34
TEXT_COLOR = "#222222"
MAX_LINE_LENGTH = 80
MAX_WRAPPED_LINES = 3
"""A line of a caption is shortened if its characters would fill more lines than this."""


def save_image_grid(
    sections: Mapping[str, tuple[Tensor, Sequence[str]]], path: Path, columns: int = 8, min_column_width: int = 0
) -> None:
    """Save a grid for each heading, of uint8 images (N,C,H,W) with a caption under each, or with no captions."""
    grids = [
        _render_grid(heading, images.cpu(), captions, columns, min_column_width)
        for heading, (images, captions) in sections.items()
    ]
    stacked_grids = Image.new("RGB", (grids[0].width, sum(grid.height for grid in grids)), "white")
    top = 0
    for grid in grids:
        stacked_grids.paste(grid, (0, top))
        top += grid.height
    with write_file_atomically(path) as temporary_path:
        stacked_grids.save(temporary_path)


def _render_grid(
    heading: str, images: Tensor, captions: Sequence[str], columns: int, min_column_width: int
) -> Image.Image:
    height, width = images.shape[-2:]
    cell_size = (
        GRID_WIDTH // columns - CELL_SPACING if columns < 8 and max(height, width) > 2 * CELL_SIZE else CELL_SIZE
    )
    scale = cell_size / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    column_width = max(cell_size, min_column_width)
    wrapped_lines = [_wrap_caption(caption, column_width + CELL_SPACING / 2) for caption in captions]
    row_height = size[1] + CELL_SPACING + LINE_HEIGHT * max(map(len, wrapped_lines), default=0)
    row_count = math.ceil(len(images) / columns)
    grid = Image.new(
        "RGB",
        (CELL_SPACING + columns * (column_width + CELL_SPACING), HEADING_HEIGHT + row_count * row_height),
        "white",
    )
    draw = ImageDraw.Draw(grid)
    heading, heading_font = load_font_for_text(heading, 15)
    draw.text((CELL_SPACING, CELL_SPACING), heading, TEXT_COLOR, heading_font)
    for index, image in enumerate(images):
        left = CELL_SPACING + index % columns * (column_width + CELL_SPACING)
        top = HEADING_HEIGHT + index // columns * row_height
        thumbnail = convert_to_pil_image(image)
        grid.paste(thumbnail.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX), (left, top))
        for line_index, (line, line_font) in enumerate(wrapped_lines[index] if captions else ()):
            draw.text((left, top + size[1] + 13 + line_index * LINE_HEIGHT), line, TEXT_COLOR, line_font, anchor="ls")
    return grid


def _wrap_caption(caption: str, max_width: float) -> list[tuple[str, ImageFont.FreeTypeFont]]:
    """Split `caption` into lines of at most `max_width` pixels, each with its font."""
    lines = []
    for paragraph in caption.split("\n"):
        text, text_font = load_font_for_text(paragraph, 11)
        line_length = min(max(len(text), 1), MAX_LINE_LENGTH)
        while True:
            wrapped_lines = textwrap.wrap(shorten_text(text, MAX_WRAPPED_LINES * line_length), line_length) or [""]
            if all(text_font.getlength(line) <= max_width for line in wrapped_lines):
                break
            line_length -= 1
        lines += [(line, text_font) for line in wrapped_lines]
    return lines
