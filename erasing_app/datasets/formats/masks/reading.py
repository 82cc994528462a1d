"""Reading a mask file as one integer per pixel, without interpreting the integers.

A value is a gray level or index as stored, `COLOR_FLAG | 0xRRGGBB` for a color that is not gray, or `TRANSPARENT`.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from erasing_app.datasets.images import TRANSPOSITION_KEY, open_image
from erasing_app.errors import check_argument

COLOR_FLAG = 1 << 24
TRANSPARENT = -COLOR_FLAG
NOISE_RADIUS = 24
"""In a blended file, colors that differ by no more than this in every channel cannot be told apart."""

# An alpha channel with this many nonzero levels or more may have anti-aliased edges.
_MAX_OPACITY_LEVELS = 4
_MIN_OPACITY = 16


class MaskPixels(NamedTuple):
    """The upright content of a mask file.

    Attributes:
        values: (H,W) values, or indices into `palette`.
        palette: The value of each of 256 palette entries, or `None` if the file has no palette.
        is_lossy: Whether the file's compression changes pixel values.
        has_orientation: Whether the file has an EXIF orientation of its own.
        opacity_count: The number of opacities that regions are painted with.
        has_soft_alpha: Whether the alpha channel has anti-aliased edges.
    """

    values: np.ndarray
    palette: np.ndarray | None
    is_lossy: bool
    has_orientation: bool
    opacity_count: int = 1
    has_soft_alpha: bool = False


def read_mask(path: Path | str) -> MaskPixels:
    """Decode the mask at `path`. A 1-bit file has the palette black, white."""
    image = open_image(path, None)
    pixels = MaskPixels(
        np.asarray(image), None, _is_lossy(Path(path), image), image.info[TRANSPOSITION_KEY] is not None
    )
    if image.mode == "1":
        return pixels._replace(values=pixels.values.astype(np.uint8), palette=np.minimum(np.arange(256) * 255, 255))
    if image.mode == "P":
        entries = image.crop((0, 0, 256, 1))
        entries.frombytes(bytes(range(256)))
        rgba = np.asarray(entries.convert("RGBA"))[0]
        return pixels._replace(palette=np.where(rgba[:, 3] < _MIN_OPACITY, TRANSPARENT, pack_colors(rgba)))
    if image.mode == "F":
        check_argument(
            np.array_equal(pixels.values, pixels.values.round()),
            f"The mask {path} has values that are not integers. Save it with one integer for each class.",
        )
    if pixels.values.ndim == 2:
        return pixels if image.mode == "L" else pixels._replace(values=pixels.values.astype(np.int32))
    values = pack_colors(pixels.values if image.mode in ("RGB", "RGBA") else np.asarray(image.convert("RGB")))
    if image.getbands()[-1] == "A" and (alpha := pixels.values[..., -1]).min() < 255:
        opacities = _find_opacities(alpha)
        values[alpha < (min(opacities, default=255) + 1) // 2] = TRANSPARENT
        pixels = pixels._replace(opacity_count=len(opacities), has_soft_alpha=_is_antialiased(alpha, opacities))
    return pixels._replace(values=values)


def pack_colors(colors: np.ndarray) -> np.ndarray:
    """Convert (...,3) RGB colors to values."""
    red, green, blue = (colors[..., channel].astype(np.int32) for channel in range(3))
    return np.where((red == green) & (green == blue), red, COLOR_FLAG | red << 16 | green << 8 | blue)


def unpack_colors(values: np.ndarray | Sequence[int]) -> np.ndarray:
    """Convert values to (...,3) int16 RGB colors. `TRANSPARENT` is far from every color."""
    packed = np.asarray(values, np.int32)
    is_color = packed >= COLOR_FLAG
    grays = packed.clip(-255, 511)
    return np.stack([np.where(is_color, packed >> shift & 255, grays) for shift in (16, 8, 0)], -1).astype(np.int16)


def compute_color_distances(colors: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the largest channel difference (N,M) between (N,3) `colors` and (M,3) `references`."""
    return np.abs(colors[:, None] - references[None]).max(-1)


def format_mask_value(value: int) -> str:
    """Return the name of a value: `7`, `#ff0000` or `transparent`."""
    if value == TRANSPARENT:
        return "transparent"
    return f"#{value - COLOR_FLAG:06x}" if value >= COLOR_FLAG else str(value)


def parse_mask_value(name: int | str) -> int | None:
    """Invert `format_mask_value`. Return `None` if `name` is not the name of a value."""
    text = str(name).lower()
    try:
        if text.startswith("#"):
            return int(pack_colors(np.frombuffer(bytes.fromhex(text[1:]), np.uint8).reshape(3)))
        return TRANSPARENT if text == "transparent" else int(text)
    except ValueError:
        return None


def is_evenly_spaced(values: Sequence[int]) -> bool:
    """Whether the sorted `values` have one gap above 1, up to rounding."""
    gaps = [second - first for first, second in pairwise(values)]
    return len(gaps) > 1 and min(gaps) > 1 and max(gaps) - min(gaps) <= 1


def are_values_class_indices(values: Sequence[int]) -> bool:
    """Whether the sorted `values` are class indices, and not gray levels or colors that were chosen to be visible."""
    if not values or values[0] < 0 or values[-1] >= 255:
        return False
    return values[-1] < 32 or (4 * len(values) > values[-1] and not is_evenly_spaced(values))


def map_values_with_lookup_table(values: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply the elementwise function `convert` through a lookup table over the distinct `values`."""
    if values.dtype == np.uint8:
        return convert(np.arange(256)).take(values)
    run_values, run_lengths = run_length_encode_mask(values)
    distinct_values, inverse = np.unique(run_values, return_inverse=True)
    return convert(distinct_values)[inverse].repeat(run_lengths).reshape(values.shape)


def run_length_encode_mask(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the length of each run of equal `values`. A mask has far fewer runs than pixels."""
    flat = values.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    return flat[starts], np.diff(starts, append=flat.size)


def find_uniform_pixels(values: np.ndarray) -> np.ndarray:
    """Return which pixels of (H,W) `values` are part of a 2x2 block of one value."""
    corner = values[:-1, :-1]
    blocks = np.pad((corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:]), 1)
    return blocks[1:, 1:] | blocks[:-1, 1:] | blocks[1:, :-1] | blocks[:-1, :-1]


def _find_opacities(alpha: np.ndarray) -> list[int]:
    """Return the nonzero alpha levels of painted regions, without those of their anti-aliased edges."""
    counts = np.bincount(alpha.ravel(), minlength=256)
    levels = np.flatnonzero(counts[1:]) + 1
    if len(levels) < _MAX_OPACITY_LEVELS:
        return levels.tolist()
    uniform_counts = np.bincount(alpha[find_uniform_pixels(alpha)], minlength=256)
    is_region = (levels >= _MIN_OPACITY) & (2 * uniform_counts[levels] > counts[levels])
    return levels[is_region].tolist() or [int(levels[-1])]


def _is_antialiased(alpha: np.ndarray, opacities: list[int]) -> bool:
    """Whether `alpha` has a level that is none of `opacities`, or a partial one that never fills a 2x2 block."""
    levels = set(np.unique(run_length_encode_mask(alpha)[0]).tolist()) - {0}
    if len(levels) < 2 or levels != set(opacities):
        return len(levels) > 1
    return not levels <= {255, *np.unique(alpha[find_uniform_pixels(alpha)]).tolist()}


def _is_lossy(path: Path, image: Image.Image) -> bool:
    with path.open("rb") as file:
        header = file.read(12)
        if header[8:] == b"WEBP":
            return b"VP8L" not in file.read()
    return header.startswith(b"\xff\xd8") or header[4:8] == b"ftyp" or "jpeg" in str(image.info.get("compression"))


def _create_voc_palette() -> np.ndarray:
    bits = np.arange(256)[:, None, None] >> (3 * np.arange(3) + np.arange(3)[:, None]) & 1
    return pack_colors((bits << (7 - np.arange(3))).sum(-1))


VOC_PALETTE = _create_voc_palette()
"""The value of each index in the palette of PASCAL VOC, labelme and `predict`."""
