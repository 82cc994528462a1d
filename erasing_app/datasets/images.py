"""Decode image files to upright 8-bit images."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from erasing_app.datasets import intensity
from erasing_app.datasets.high_bit_depth import read_16_bit_color_pixels, read_high_bit_depth_gray_pixels
from erasing_app.datasets.pixel_limit import get_pixel_limit
from erasing_app.errors import UserError
from erasing_app.structures.spec import IntensityRange

ORIGINAL_SIZE_KEY = "full_size"
"""The key in `Image.info` of the upright height and width before a reduced JPEG decode."""

TRANSPOSITION_KEY = "turn"
"""The key in `Image.info` of the transposition that was applied for the EXIF orientation, or `None`."""

_MEASURED_RANGE_KEY = "measured_range"

# Pillow supports more formats, but some of them run external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageDecodeError(UserError):
    """A file cannot be decoded as an image. `cause` is the reason without the path."""

    cause = ""

    def __init__(self, message: str) -> None:
        # A DataLoader re-raises a worker's exception with the full traceback as its message.
        super().__init__(message.rpartition(f"{__name__}.{type(self).__name__}: ")[2].strip())


def open_image(
    path: Path | str,
    mode: str | None = "RGB",
    shorter: int | Callable[[int, int], int] | None = None,
    intensity_ranges: Sequence[IntensityRange] | None = (),
) -> Image.Image:
    """Decode an image, detecting its format by content, and apply its EXIF orientation.

    Args:
        path: The image file.
        mode: "RGB" or "L", which composite transparency onto white; "RGBA"; or None for the stored values of a mask.
        shorter: The minimum shorter side, down to which a JPEG may be decoded at 1/2, 1/4 or 1/8 scale.
            It may be a function of the upright height and width.
        intensity_ranges: See `Spec`. By default, a high-bit-depth image is scaled by its own values.
    """
    with _open_image_file(path) as (image, file):
        samples = read_16_bit_color_pixels(image, file) if mode and intensity_ranges is not None else None
        is_jpeg = isinstance(image, JpegImageFile)
        if not is_jpeg:
            image.load()  # In other formats, the metadata may follow the pixels.
        orientation = _read_orientation(image)
        size = image.size if 5 <= orientation <= 8 else image.size[::-1]
        if is_jpeg and shorter:
            side = shorter(*size) if callable(shorter) else shorter
            image.draft(None, (side, side))
        image.load()
        reduced = reduce_bit_depth(image, samples, intensity_ranges) if mode else image
        upright = convert_image_mode(reduced, mode) if mode else image
        if _MEASURED_RANGE_KEY in reduced.info:
            upright.info[_MEASURED_RANGE_KEY] = reduced.info[_MEASURED_RANGE_KEY]
        if orientation in EXIF_TRANSPOSITIONS:
            upright = upright.transpose(EXIF_TRANSPOSITIONS[orientation])
        upright.info |= {ORIGINAL_SIZE_KEY: size, TRANSPOSITION_KEY: EXIF_TRANSPOSITIONS.get(orientation)}
        return upright


def compute_pixel_digest(path: Path | str) -> str:
    """Return a digest of the upright pixels of the file `path` at full resolution and bit depth."""
    decoded = open_image(path)
    digest = hashlib.sha256(f"{decoded.size}".encode() + decoded.tobytes())
    with _open_image_file(path) as (image, file):
        samples = read_16_bit_color_pixels(image, file)
        if samples is None:
            samples = read_high_bit_depth_gray_pixels(image)
    if samples is not None:
        digest.update(samples.astype(np.float64).tobytes())
    return digest.hexdigest()


def inspect_intensity(image: Image.Image) -> dict[str, Any]:
    """Return JSON values that describe the result of `open_image` with the default `intensity_ranges`.

    A high-bit-depth image has an "intensity_range": its sample type, minimum and maximum.
    """
    return {"intensity_range": list(image.info[_MEASURED_RANGE_KEY])} if _MEASURED_RANGE_KEY in image.info else {}


@contextmanager
def _open_image_file(path: Path | str) -> Iterator[tuple[ImageFile, IO[bytes]]]:
    def create_error(cause: object) -> ImageDecodeError:
        error = ImageDecodeError(f"Cannot read the image {path}: {cause}. Replace or remove it.")
        error.cause = str(cause)
        return error

    size_limit_message = f"it has more than {get_pixel_limit():,} pixels"
    try:
        # Without O_NONBLOCK, opening a named pipe would block indefinitely.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0))) as file:
            image = _read_header(file)
            if image.width * image.height > get_pixel_limit():
                raise Image.DecompressionBombError
            yield image, file
    except Image.DecompressionBombError as error:
        raise create_error(size_limit_message) from error
    except UnidentifiedImageError as error:
        raise create_error("it is empty, damaged or in an unsupported format") from error
    except ImportError:
        raise
    except Exception as error:  # Damaged files make decoders raise many exception types.
        raise create_error(getattr(error, "strerror", None) or str(error).strip().rstrip(".")) from error


def _read_header(file: IO[bytes]) -> ImageFile:
    is_iso_media = file.read(8)[4:] == b"ftyp"
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError as error:
        if not is_iso_media:
            raise
        # Registering the plugin would change `Image.open` for the whole process.
        from pillow_heif import HeifImageFile

        file.seek(0)
        try:
            return HeifImageFile(file)
        except SyntaxError:
            raise error from None


def _read_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Like image viewers, ignore damaged metadata.
        return 1


def convert_image_mode(image: Image.Image, mode: str) -> Image.Image:
    """Convert `image` to `mode`. Apply a CMYK profile, and composite transparency onto white unless `mode` is RGBA."""
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile", b""))[16:20] == b"CMYK":
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), 0, "RGB")  # type: ignore[assignment,arg-type]
    if mode != "RGBA" and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def reduce_bit_depth(
    image: Image.Image, color_samples: np.ndarray | None, ranges: Sequence[IntensityRange] | None
) -> Image.Image:
    """Scale a high-bit-depth image to 8 bits. Any other image is returned unchanged."""
    samples = read_high_bit_depth_gray_pixels(image) if color_samples is None else color_samples
    if samples is None:
        return image
    sample_type = intensity.get_pixel_type_name(samples)
    measured = None
    if ranges is None:
        bounds = intensity.choose_format_1_intensity_range(samples)
    elif stored := [(low, high) for stored_type, low, high in ranges if stored_type == sample_type]:
        bounds = stored[0]
    else:
        measured = (sample_type, *intensity.measure_intensity_range(samples))
        bounds = intensity.choose_image_intensity_range(measured, ranges)
    reduced = Image.fromarray(intensity.scale_to_uint8(samples, *bounds))
    if image.mode == "RGBA":
        reduced.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        reduced.putalpha(Image.fromarray(np.atleast_3d(samples != image.info["transparency"]).any(axis=2)))
    if measured:
        reduced.info[_MEASURED_RANGE_KEY] = measured
    return reduced
