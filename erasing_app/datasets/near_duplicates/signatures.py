"""The perceptual signature of an image: ImageHash's pHash, a thumbnail and a few statistics, as one base64 string.

Signatures are stored in checkpoints, so a change of their layout or of `compute_signature` needs a migration.
"""

import base64
import math
import string
import struct
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import cast

import imagehash
import numpy as np
from PIL import Image

HASH_SIZE = 24
THUMBNAIL_SIZE = 12
MIN_DECODED_SIDE = 40
"""A JPEG may be decoded at a reduced scale down to this shorter side without changing its signature much."""
ENTROPY_SCALE = 16
MAX_LEVEL = 63
"""The largest value in a thumbnail, which has 6 bits per pixel."""
LOSSY = 1
FEW_COLORS = 2
"""The bits of the "flags" field."""

_MAX_FEW_COLORS = 16
_HEADER = struct.Struct("<I2H7B")
_FIELDS = [
    ("checksum", "<u4"),  # CRC-32 of the decoded pixels
    ("width", "<u2"),
    ("height", "<u2"),
    ("flags", "u1"),
    ("entropy", "u1"),  # of the gray levels, in bits times ENTROPY_SCALE
    ("minimum", "u1"),  # the range of gray levels in the thumbnail
    ("maximum", "u1"),
    ("color", "u1", 3),  # mean RGB
    ("hash", "u1", HASH_SIZE**2 // 8),
]
_PACKED_DTYPE = np.dtype(_FIELDS)
_DECODED_DTYPE = np.dtype([*_FIELDS, ("thumbnail", "u1", (THUMBNAIL_SIZE, THUMBNAIL_SIZE))])
_THUMBNAIL_OFFSET = _PACKED_DTYPE.itemsize * 4 // 3
SIGNATURE_LENGTH = _THUMBNAIL_OFFSET + THUMBNAIL_SIZE**2

_ALPHABET = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_LEVEL_BY_CHARACTER = bytes.maketrans(_ALPHABET, bytes(range(len(_ALPHABET))))


def compute_signature(
    image: Image.Image, full_size: tuple[int, int] | None = None, orientation: int = 1, lossy: bool = False
) -> str:
    """Return the signature of an upright 8-bit image: `SIGNATURE_LENGTH` base64 characters, or 195 bytes.

    Args:
        image: The decoded pixels.
        full_size: The width and height in the file, if `image` is a reduced JPEG decode.
        orientation: The EXIF orientation that was applied to a reduced decode.
        lossy: Whether the file is a JPEG.
    """
    image = image if image.mode == "RGB" else image.convert("RGB")
    width, height = full_size or image.size
    box = None if (width, height) == image.size else _get_content_box(image.size, (width, height), orientation)
    gray = image.convert("L").resize((HASH_SIZE, HASH_SIZE), Image.Resampling.BICUBIC, box)
    thumbnail = gray.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BICUBIC)
    levels = thumbnail.tobytes()
    minimum, maximum = cast(tuple[int, int], thumbnail.getextrema())
    header = _HEADER.pack(
        zlib.crc32(image.tobytes()),
        min(width, 0xFFFF),
        min(height, 0xFFFF),
        (LOSSY if lossy else 0) | (FEW_COLORS if image.getcolors(_MAX_FEW_COLORS) else 0),
        round(gray.entropy() * ENTROPY_SCALE),
        minimum,
        maximum,
        *image.reduce(image.size).getpixel((0, 0)),  # type: ignore[misc]
    )
    bits = np.packbits(imagehash.phash(gray, HASH_SIZE, highfreq_factor=1).hash)
    quantized = levels.translate(bytes(minimum) + _create_pixel_to_character_table(maximum - minimum)[: 256 - minimum])
    return (base64.b64encode(header + bits.tobytes()) + quantized).decode()


def is_valid_signature(signature: str) -> bool:
    """Return whether `decode_signatures` accepts `signature`, which may come from a damaged checkpoint."""
    return (
        len(signature) == SIGNATURE_LENGTH and signature.isascii() and not signature.encode().translate(None, _ALPHABET)
    )


def decode_signatures(signatures: Sequence[str]) -> np.ndarray:
    """Return a structured array with the fields of `_FIELDS`, and "thumbnail" with values from 0 to 63."""
    text = np.array(signatures, f"S{SIGNATURE_LENGTH}").view(np.uint8).reshape(-1, SIGNATURE_LENGTH)
    packed = base64.b64decode(text[:, :_THUMBNAIL_OFFSET].tobytes())
    levels = text[:, _THUMBNAIL_OFFSET:].tobytes().translate(_LEVEL_BY_CHARACTER)
    columns = [
        np.frombuffer(packed, np.uint8).reshape(-1, _PACKED_DTYPE.itemsize),
        np.frombuffer(levels, np.uint8).reshape(-1, THUMBNAIL_SIZE**2),
    ]
    return np.hstack(columns).view(_DECODED_DTYPE)[:, 0]


def get_gray_levels(decoded: np.ndarray) -> np.ndarray:
    """Return the thumbnails (N,12,12) of decoded signatures in the images' own gray levels, as float32."""
    minimum = decoded["minimum"].astype(np.float32)[:, None, None]
    maximum = decoded["maximum"].astype(np.float32)[:, None, None]
    return minimum + decoded["thumbnail"] * ((maximum - minimum) / MAX_LEVEL)


def _get_content_box(
    size: tuple[int, int], full_size: tuple[int, int], orientation: int
) -> tuple[float, float, float, float]:
    """Exclude the padding of a reduced decode, whose stored right and bottom edges are rounded up to whole pixels."""
    reduction = 2 ** round(math.log2(max(full_size) / max(size)))
    width, height = (min(side, full_side / reduction) for side, full_side in zip(size, full_size, strict=True))
    left = size[0] - width if orientation in (2, 3, 6, 7) else 0
    top = size[1] - height if orientation in (3, 4, 7, 8) else 0
    return left, top, left + width, top + height


@lru_cache(maxsize=256)
def _create_pixel_to_character_table(value_range: int) -> bytes:
    return bytes(_ALPHABET[min(MAX_LEVEL, round(value * MAX_LEVEL / max(1, value_range)))] for value in range(256))
