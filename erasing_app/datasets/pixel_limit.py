"""The command line's process-wide Pillow settings. The Python interface leaves them to the calling program."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

PIXEL_LIMIT = 250_000_000
"""Larger images are rejected from their header. The largest phone cameras produce 200 million pixels."""


@contextmanager
def configure_pillow() -> Iterator[None]:
    """Raise Pillow's limit to `PIXEL_LIMIT` and suppress its warnings about malformed metadata."""
    previous_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = PIXEL_LIMIT
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous_limit


def get_pixel_limit() -> int:
    """Return the largest pixel count that can be decoded. Pillow raises at twice its `MAX_IMAGE_PIXELS`."""
    return min(PIXEL_LIMIT, 2 * (Image.MAX_IMAGE_PIXELS or PIXEL_LIMIT))
