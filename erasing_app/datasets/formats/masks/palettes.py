"""Whether the indices or the colors of palette masks identify the classes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from erasing_app.datasets.formats.masks.reading import TRANSPARENT, VOC_PALETTE, are_values_class_indices
from erasing_app.datasets.indexing.inspection import FileMetadata
from erasing_app.errors import check_argument

PaletteMode = Literal["index", "color"]


def infer_palette_mode(masks: Collection[FileMetadata]) -> PaletteMode:
    """Decide how the palette files among `masks` are read. Raise `UserError` if both modes fit."""
    palette_masks = [metadata for metadata in masks if metadata["palette"]]
    entries = {(index, color) for metadata in palette_masks for index, color in metadata["palette"]}
    indices = {index for index, _ in entries}
    colors = {color for _, color in entries}
    other_values = {value for metadata in masks if not metadata["palette"] for value in metadata["values"]}
    if len(entries) > len(indices):
        file_counts = Counter(color for metadata in palette_masks for color in metadata["values"])
        has_random_colors = len(colors) > 8 and 2 * sum(count == 1 for count in file_counts.values()) > len(colors)
        has_two_palettes = len(entries) == len(colors) and all(
            metadata["has_unused_colors"] for metadata in palette_masks
        )
        check_argument(
            any(len(metadata["ramps"]) > 2 for metadata in palette_masks)
            or not (has_random_colors or has_two_palettes),
            "The masks have different palettes, in which one index has several colors. Set --data.palette index if the "
            "indices identify the classes, or --data.palette color if the colors do.",
        )
        return "color"
    if other_values - {0} and (other_values <= colors or not are_values_class_indices(sorted(other_values - {255}))):
        return "color"
    if len(entries) > len(colors):
        is_shared = len({metadata["palette_checksum"] for metadata in palette_masks}) == 1
        repeats_color = any(len(metadata["palette"]) > len(metadata["values"]) for metadata in palette_masks)
        return "index" if is_shared or repeats_color else "color"
    if other_values - {0}:
        return "index"
    # GIF encoders and PNG optimizers store gray levels in a palette, and quantizers put black at any index.
    has_black_background = 2 * sum(metadata["commonest"] == 0 for metadata in palette_masks) > len(palette_masks)
    is_quantized = not any(metadata["has_unused_colors"] for metadata in palette_masks)
    is_reordered = (0, 0) not in entries and has_black_background and (is_quantized or len(colors) == 2)
    is_antialiased = is_quantized and any(len(metadata["ramps"]) > 2 for metadata in palette_masks)
    has_voc_border = int(VOC_PALETTE[255]) in colors and 255 not in indices and colors <= set(VOC_PALETTE.tolist())
    has_small_grays = all(0 <= color < 64 or color == 255 for color in colors) and 255 not in indices
    is_gray = has_small_grays or all(index == color for index, color in entries)
    return "color" if is_gray or is_reordered or is_antialiased or has_voc_border else "index"


def collect_color_indices(masks: Collection[FileMetadata]) -> dict[int, int] | None:
    """Return the index of each palette color in `masks`, or `None` if colors and indices are not one-to-one."""
    entries = {(color, index) for metadata in masks for index, color in metadata["palette"] or ()}
    color_indices = dict(sorted(entries))
    return color_indices if len(entries) == len(color_indices) == len(set(color_indices.values())) else None


def resolve_palette(entries: Sequence[Sequence[int]], color_indices: Mapping[int, int] | None) -> list[int]:
    """Return the value of each (index, color) in use in one file of a dataset that is read by index.

    Known colors take precedence, because saving a file again may reorder its palette. A file with unknown colors keeps
    them, so that it is rejected, unless its palette is that of PASCAL VOC.
    """
    if color_indices is not None and all(color in color_indices for _, color in entries):
        return [color_indices[color] for _, color in entries]
    if color_indices is None or all(color in (VOC_PALETTE[index], TRANSPARENT) for index, color in entries):
        return [index for index, _ in entries]
    return [color for _, color in entries]
