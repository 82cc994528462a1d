"""Intensity scales, crop modes and the absence of global effects on Pillow."""

import json
import logging
import re
import shutil
import struct
import subprocess
import sys
import warnings
import zlib
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pillow_heif import from_pillow
from timm.data import create_transform

from erasing_app.cli import main
from erasing_app.datamodules.folder import Folder
from erasing_app.datasets.images import ImageDecodeError, open_image
from erasing_app.datasets.pixel_limit import configure_pillow
from erasing_app.datasets.preprocessing import preprocess_image, read_network_input
from erasing_app.engine import Trained, export
from erasing_app.errors import UserError
from erasing_app.structures.spec import Spec
from tests.helpers.runs import read_csv_rows

RAMP = np.tile(np.linspace(0, 1, 64), (64, 1))
FORMAT_1_SPEC = Spec(("a",), 3, (64, 64), (0.5,) * 3, (0.5,) * 3)


def save_image(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(samples).save(path)
    return path


def write_dataset(root, convert, size=(32, 32), count=20):
    """Write noise in 0..0.3 (dark) and 0..1 (bright), after `convert(values, index)`."""
    rng = np.random.default_rng(0)
    for index in range(count):
        name, maximum = ("bright", 1) if index % 2 else ("dark", 0.3)
        save_image(root / name / f"{index:02}.tif", convert(rng.random(size) * maximum, index))
    return root


def to_uint8(values, index):
    return (values * 255).astype(np.uint8)


def write_16_bit_png(path, samples):
    height, width, channel_count = samples.shape
    color_type = {2: 4, 3: 2, 4: 6}[channel_count]
    header = b"IHDR" + struct.pack(">2I5B", width, height, 16, color_type, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    write_png_chunks(path, header, data, b"IEND")


def write_png_chunks(path, *chunks):
    encoded = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))


def write_16_bit_tiff(path, samples, byte_order, compression):
    height, width, channel_count = samples.shape
    data = samples.astype(f"{byte_order}u2").tobytes()
    data = zlib.compress(data) if compression == 8 else data
    tags = {256: width, 257: height, 258: 16, 259: compression, 262: 2, 273: 8, 277: channel_count, 279: len(data)}
    entries = b"".join(struct.pack(f"{byte_order}2HI2H", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HI", 42, 8 + len(data))
    path.write_bytes(header + data + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("float32", 0, 1.01),
        ("float32", 0, 256),
        ("float32", -80, 0),
        ("float32", 1e-7, 3e-7),
        ("int32", -1000, 3000),
        ("int32", 0, 2_000_000_000),
        ("uint16", 0, 4095),
        ("uint16", 29000, 31000),
    ],
)
def test_folder_scales_all_images_by_one_range(tmp_path, dtype, low, high):
    def convert(values, index):
        samples = (low + values * (high - low)).astype(dtype)
        if high < 65535:
            samples[0, 0] = 60000  # a hot pixel
        return samples

    spec = Folder(root=write_dataset(tmp_path, convert), size=32, crop="stretch").spec
    dark = read_network_input(tmp_path / "dark/00.tif", spec)[0].float()
    bright = read_network_input(tmp_path / "bright/01.tif", spec)[0].float()
    assert dark.mean() == pytest.approx(0.15 * 255, abs=4)
    assert bright.mean() == pytest.approx(0.5 * 255, abs=8)


def test_folder_gives_equal_brightness_to_mixed_sample_types(tmp_path):
    def convert(values, index):
        dtype, maximum = [("uint8", 255), ("uint16", 65535), ("float32", 1)][index % 3]
        return (values * 0.45 * maximum).astype(dtype)

    spec = Folder(root=write_dataset(tmp_path, convert), size=32, crop="stretch").spec
    means = [read_network_input(path, spec)[0].float().mean().item() for path in (tmp_path / "bright").iterdir()]
    assert means == pytest.approx([0.225 * 255] * 10, abs=4)


def test_folder_ignores_no_data_values_and_an_outlier_image(tmp_path):
    def convert(values, index):
        samples = (values * (1e6 if index == 4 else 40)).astype(np.float32)
        samples[:8] = -9999
        samples[8:10] = np.nan
        samples[10:12] = np.finfo(np.float32).min
        return samples

    [(_, low, high)] = Folder(root=write_dataset(tmp_path, convert)).spec.intensity_ranges
    assert (low, high) == pytest.approx((0, 40), abs=0.1)


def test_folder_requires_a_flag_for_mixed_units(tmp_path):
    write_dataset(tmp_path, lambda values, index: (values * (255 if index < 10 else 1)).astype(np.float32))
    with pytest.raises(UserError, match=r"--data\.intensity_range per_image"):
        Folder(root=tmp_path).spec  # noqa: B018
    spec = Folder(root=tmp_path, size=32, intensity_range="per_image").spec
    assert read_network_input(tmp_path / "bright/11.tif", spec)[0].float().mean() == pytest.approx(128, abs=8)
    assert ("float", 0, 9) in Folder(root=tmp_path, intensity_range=[0, 9]).spec.intensity_ranges


@pytest.mark.parametrize("variant", ["RGB", "RGBA", "LA", ("<", 1), (">", 1), ("<", 8), (">", 8)], ids=str)
def test_open_image_reads_the_low_byte_of_color_samples(tmp_path, variant):
    samples = np.random.default_rng(0).integers(0, 4096, (8, 12, 1 if variant == "LA" else 3))
    path = tmp_path / "image"
    if isinstance(variant, tuple):
        write_16_bit_tiff(path, samples, *variant)
    else:
        write_16_bit_png(path, samples if variant == "RGB" else np.dstack([samples, np.full((8, 12), 65535)]))
    pixels = np.asarray(open_image(path, intensity_ranges=[("integer", 0, 4095)]))
    assert np.abs(pixels - samples * 255 / 4095).max() <= 0.501


@settings(max_examples=20)
@given(st.floats(-1e3, 1e3), st.floats(0.01, 1e6))
def test_read_input_keeps_contrast_without_a_stored_range(tmp_path_factory, low, span):
    path = save_image(tmp_path_factory.getbasetemp() / "ramp.tif", (low + span * RAMP).astype(np.float32))
    pixels, _ = read_network_input(path, replace(FORMAT_1_SPEC, intensity_ranges=()))
    assert len(pixels.unique()) >= 32


def test_read_input_keeps_the_scale_of_format_1(tmp_path):
    path = save_image(tmp_path / "ramp.png", (4095 * RAMP).astype(np.uint16))
    assert read_network_input(path, FORMAT_1_SPEC)[0].max() == 16


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop", [0.8, 0.875, 1.0])
def test_preprocess_image_matches_timm(crop_mode, crop):
    rng = np.random.default_rng(0)
    mean = (0.4, 0.6, 0.8)
    spec = Spec(("a",), 3, (24, 24), mean, mean, crop, crop_mode=crop_mode, border_color=(102, 153, 204))
    transform = create_transform(
        24, interpolation="bicubic", mean=mean, crop_pct=crop, crop_mode=crop_mode, normalize=False
    )
    for height, width in rng.integers(10, 100, (20, 2)):
        image = Image.fromarray(rng.integers(64, 192, (height, width, 3), np.uint8))
        torch.testing.assert_close(preprocess_image(image, spec), transform(image), atol=2, rtol=0)


def test_folder_uses_the_crop_mode_of_the_network(tmp_path):
    write_dataset(tmp_path, to_uint8, size=(32, 48))
    spec = Folder(root=tmp_path, arch="convnext_base.fb_in22k_ft_in1k_384").spec
    assert (spec.crop, spec.crop_mode) == (1.0, "squash")
    assert "Resize the whole image to 384x384, then" in export.create_export_metadata(spec)["resize"]
    assert Folder(root=tmp_path, arch="convnext_base.fb_in22k_ft_in1k_384", crop=0.9).spec.crop_mode == "center"


@pytest.fixture(scope="module")
def elongated_root(tmp_path_factory):
    """12-bit 4:1 images whose class is the brightness of the left quarter."""
    root = tmp_path_factory.mktemp("elongated")
    rng = np.random.default_rng(0)
    for index in range(60):
        samples = rng.integers(0, 1000, (16, 64), np.uint16)
        samples[:, :16] += 3000 if index % 2 else 0
        save_image(root / ("bright" if index % 2 else "dark") / f"{index:02}.png", samples)
    return root


@pytest.fixture(scope="module")
def elongated_run(tmp_path_factory, elongated_root):
    run = tmp_path_factory.mktemp("run")
    flags = ["--model.arch=maxout", '--model.arch_options={"kernels1": 4, "kernels2": 8, "hidden": 16}']
    flags += ["--data.size=32", "--data.batch_size=8", "--trainer.precision=32-true", "--trainer.max_steps=60"]
    main(["fit", "-c", "folder", "-c", "without/erasing", *flags, f"--data.root={elongated_root}", f"--run_dir={run}"])
    return run


def test_predict_uses_whole_images_and_the_stored_range(cli, elongated_run, elongated_root, tmp_path):
    cli("predict", "--ckpt_path", elongated_run, "--images", elongated_root, "--out", tmp_path / "labels.csv")
    table = read_csv_rows(tmp_path / "labels.csv")
    assert [row["label"] for row in table] == [re.search(r"(\w+)/\d+\.png", row["path"])[1] for row in table]
    assert len(table) == 60


def test_training_crops_follow_the_stored_spec(elongated_run):
    datamodule = Trained(elongated_run).data()
    assert "resized whole" in datamodule.format_summary()
    assert "0..4095" in datamodule.format_summary()
    train = datamodule.splits.train
    batch = train.get_batch(torch.arange(len(train)), lambda *batch: batch, torch.Generator().manual_seed(0))
    maxima = batch.images.flatten(1).amax(1)
    assert maxima[batch.targets == 1].max() < 70
    assert (maxima[batch.targets == 0] > 180).float().mean() > 0.8


def test_export_writes_a_named_data_file(cli, elongated_run, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_EMBEDDED_BYTES", 1000)
    level = logging.getLogger("onnxscript").level
    cli("export", "--ckpt_path", elongated_run, "--out", tmp_path / "first/model.onnx")
    assert logging.getLogger("onnxscript").level == level
    assert not list(tmp_path.rglob("*partial*"))
    (tmp_path / "moved").mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        shutil.move(tmp_path / "first" / name, tmp_path / "moved")
    session = onnxruntime.InferenceSession(tmp_path / "moved/model.onnx")
    images = torch.randint(256, (2, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
    expected = Trained(elongated_run).task(images).softmax(1).detach().numpy()
    assert session.run(None, {"images": images.numpy()})[0] == pytest.approx(expected, abs=1e-4)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["intensity_ranges"]) == {"integer": [0, 4095]}


def test_open_image_leaves_pillow_unchanged(tmp_path):
    from_pillow(Image.new("RGB", (16, 16))).save(tmp_path / "image.heic")
    program = """
import sys, warnings
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
from erasing_app.datasets.images import open_image
assert open_image(sys.argv[1]).size == (16, 16)
assert Image.MAX_IMAGE_PIXELS == limit
assert "HEIF" not in Image.OPEN
assert "PIL" not in repr(warnings.filters)
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "image.heic"]).returncode == 0


def test_configure_pillow_accepts_200_million_pixels(tmp_path):
    path = tmp_path / "header.png"
    write_png_chunks(path, b"IHDR" + struct.pack(">2I5B", 16000, 12500, 1, 0, 0, 0, 0), b"IDAT")
    with (
        warnings.catch_warnings(action="error"),
        configure_pillow(),
        pytest.raises(ImageDecodeError, match="truncated"),
    ):
        open_image(path, None)
    with pytest.raises(ImageDecodeError, match="more than 178,956,970 pixels"):
        open_image(path, None)
