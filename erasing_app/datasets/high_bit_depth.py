"""Reading all bits of images with more than 8 bits per sample."""

import re
import sys
from typing import IO

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def read_high_bit_depth_gray_pixels(image: Image.Image) -> np.ndarray | None:
    """Return the samples (H,W) of an integer or floating-point grayscale image, or None for any other mode."""
    if not image.mode.startswith(("I", "F")):
        return None
    samples = np.asarray(image)
    # Pillow stores unsigned 32-bit TIFF samples in a signed type.
    tags = getattr(image, "tag_v2", None)
    if tags and image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
        return samples.view(np.uint32)
    return samples


def read_16_bit_color_pixels(image: ImageFile, file: IO[bytes]) -> np.ndarray | None:
    """Return the samples (H,W,3) of a 16-bit color PNG or TIFF that is not loaded yet, or None for any other image.

    Pillow keeps the high byte of each sample. Decoding `file` again in the opposite byte order yields the low byte.
    """
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    arguments = image.tile[0].args
    raw_mode = str(arguments[0] if isinstance(arguments, tuple) else arguments)
    if not re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", raw_mode):
        return None
    high_bytes = np.asarray(image)[..., :3]
    if raw_mode.startswith("LA"):
        # Read as four 8-bit channels, the second is the low byte of the luminance.
        low_bytes = _decode_with_raw_mode(file, image.format, "RGBA")[..., 1:2]
    else:
        swapped_mode = raw_mode[:-1] + _OPPOSITE_BYTE_ORDERS[raw_mode[-1]]
        low_bytes = _decode_with_raw_mode(file, image.format, swapped_mode)[..., :3]
    return high_bytes.astype(np.uint16) << 8 | low_bytes


def _decode_with_raw_mode(file: IO[bytes], image_format: str, raw_mode: str) -> np.ndarray:
    image = Image.open(file, formats=[image_format])
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    return np.asarray(image)
