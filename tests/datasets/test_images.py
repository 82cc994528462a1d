import io
import os
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pillow_heif import from_pillow
from torchvision import transforms

from erasing_app.datasets.images import ImageDecodeError, open_image
from erasing_app.datasets.pixel_limit import configure_pillow
from erasing_app.datasets.preprocessing import preprocess_image, read_network_input
from erasing_app.errors import UserError
from erasing_app.io.directories import find_image_files
from erasing_app.structures.spec import Spec

REFERENCE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)).resize(
    (64, 48), Image.BICUBIC
)


def create_spec(size, crop=None, channels=3):
    return Spec(("a",), channels, size, (0.5,) * channels, (0.5,) * channels, crop)


def compute_mean_difference(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("JPEG", "CMYK"), ("PNG", "P"), ("PNG", "RGBA"), ("WEBP", "RGB"), ("TIFF", "CMYK"), ("BMP", "RGB"), ("GIF", "P")],
)
def test_open_image_detects_format_by_content(tmp_path, image_format, mode):
    (REFERENCE_IMAGE.quantize() if mode == "P" else REFERENCE_IMAGE.convert(mode)).save(
        tmp_path / "猫 é.JPEG", image_format
    )
    assert compute_mean_difference(open_image(tmp_path / "猫 é.JPEG"), REFERENCE_IMAGE) < 8


def test_open_image_reads_heic(tmp_path):
    from_pillow(REFERENCE_IMAGE).save(tmp_path / "a.HEIC", quality=95)
    assert compute_mean_difference(open_image(tmp_path / "a.HEIC"), REFERENCE_IMAGE) < 5


@pytest.mark.parametrize("extension", [".png", ".tif", ".pgm"])
def test_open_image_scales_16_bit_gray(tmp_path, extension):
    gray = np.asarray(REFERENCE_IMAGE.convert("L"))
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / f"a{extension}")
    assert compute_mean_difference(open_image(tmp_path / f"a{extension}"), gray[..., None]) == 0


def test_open_image_composites_transparency_unless_rgba(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert open_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)
    assert open_image(tmp_path / "a.png", "RGBA").getpixel((0, 0)) == (9, 9, 9, 0)


@pytest.mark.parametrize("extension", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_open_image_applies_exif_orientation(tmp_path, extension, orientation):
    upright = np.asarray(REFERENCE_IMAGE)
    transposed = upright.swapaxes(0, 1)
    stored = [
        upright,
        upright[:, ::-1],
        upright[::-1, ::-1],
        upright[::-1],
        transposed,
        transposed[::-1],
        transposed[::-1, ::-1],
        transposed[:, ::-1],
    ][orientation - 1]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / f"a{extension}", exif=exif)
    for mode in ("RGB", None):
        assert compute_mean_difference(open_image(tmp_path / f"a{extension}", mode), REFERENCE_IMAGE) < 8
    assert read_network_input(tmp_path / f"a{extension}", create_spec((4, 4)))[1] == (48, 64)


@pytest.mark.parametrize("size", [(64, 48), (45, 97), (20, 20)])
def test_preprocess_image_matches_torchvision_center_crop(size):
    image = REFERENCE_IMAGE.resize(size)
    resize = transforms.Resize(int(24 / 0.875), transforms.InterpolationMode.BICUBIC)
    expected = transforms.Compose([resize, transforms.CenterCrop(24), transforms.PILToTensor()])(image)
    torch.testing.assert_close(preprocess_image(image, create_spec((24, 24), 0.875)), expected, atol=1, rtol=0)
    assert preprocess_image(image, create_spec((10, 30), channels=1)).shape == (1, 10, 30)


def test_open_image_rejects_oversized_header(tmp_path):
    def encode_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    for side in (17_000, 100_000):
        header = encode_chunk(b"IHDR" + struct.pack(">2I5B", side, side, 8, 0, 0, 0, 0))
        (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT"))
        with configure_pillow(), pytest.raises(ImageDecodeError, match="250,000,000 pixels"):
            open_image(tmp_path / "a.png")


def test_open_image_names_truncated_empty_and_missing_files(tmp_path):
    REFERENCE_IMAGE.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-200])
    (tmp_path / "empty.jpg").touch()
    os.mkfifo(tmp_path / "pipe.jpg")
    for name in ("cut.jpg", "empty.jpg", "pipe.jpg", "missing.jpg"):
        with pytest.raises(ImageDecodeError, match=name):
            open_image(tmp_path / name)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["JPEG", "PNG", "WEBP"]), st.dictionaries(st.integers(0, 300), st.integers(0, 255), max_size=3))
def test_open_image_decodes_or_rejects_damaged_files(tmp_path_factory, image_format, changes):
    REFERENCE_IMAGE.save(file := io.BytesIO(), image_format)
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(bytes(changes.get(offset, byte) for offset, byte in enumerate(file.getvalue())))
    try:
        outcome = open_image(path).mode
    except ImageDecodeError as error:
        outcome = str(error)
    assert outcome == "RGB" or str(path) in outcome


def test_find_image_files_skips_system_files_and_link_cycles(tmp_path):
    for name in ("a.JPG", "b/c.webp", "b/._c.webp", ".DS_Store", "Thumbs.db", "__MACOSX/a.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert find_image_files(tmp_path) == [tmp_path / "a.JPG", tmp_path / "b/c.webp"]
    with pytest.raises(UserError, match="does not exist"):
        find_image_files(tmp_path / "none")


def test_open_image_reads_public_edge_cases(real_data_root):
    upright, *oriented = (open_image(path, shorter=100) for path in find_image_files(real_data_root / "awkward/exif"))
    assert max(compute_mean_difference(image, upright) for image in oriented) < 3
    for path in (real_data_root / "awkward/png").glob("basn*.png"):
        pixels = np.asarray(open_image(path))
        assert np.array_equal(pixels, open_image(path.with_name(path.name.replace("basn", "basi"))))
        assert pixels.std() > 20
