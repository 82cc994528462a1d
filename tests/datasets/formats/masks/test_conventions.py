"""A run decides its mask encoding and label orientation once, and applies them to any data that it scores."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from erasing_app import Trained
from erasing_app.cli import main
from erasing_app.datamodules import FolderSegmentation
from erasing_app.datasets.formats.mask_directories import index_mask_directories
from erasing_app.datasets.indexing.label_orientation import ImageAndLabelGeometry, find_labels_needing_exif_transpose
from erasing_app.errors import UserError
from erasing_app.runs.checkpoint import METADATA_KEY
from tests.datasets.formats.masks.test_encodings import COLORS, compress, to_colors, to_palette

FIT_ARGS = ["fit", "-c", "folder-segmentation", "--model.arch", "test_resnet", "--model.pretrained", "false"]
FIT_ARGS += ["--data.size", "32", "--data.batch_size", "4", "--trainer.max_steps", "2"]


def create_class_map(*labels):
    class_map = np.zeros((32, 32), np.uint8)
    for index, label in enumerate(labels):
        class_map[2:14, 8 * index : 8 * index + 8] = label
    return class_map


def write_dataset(root, masks, seed=0, orientation=1):
    """Write a random image for each of `masks`."""
    rng = np.random.default_rng(seed)
    exif = Image.Exif()
    exif[0x0112] = orientation
    for directory in ("images", "masks"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    for index, mask in enumerate(masks):
        mask_image = Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask
        image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize(mask_image.size)
        image.save(root / "images" / f"{seed}-{index}.png", exif=exif)
        mask_image.save(root / "masks" / f"{seed}-{index}.png")
    return root


def read_targets(datamodule):
    samples = datamodule.load_split("test")
    return samples.get_batch(torch.arange(len(samples))).targets.numpy()


def convert_to_format_1(run, directory):
    checkpoint = torch.load(run / "best.ckpt")
    del checkpoint[METADATA_KEY]["data_record"]
    checkpoint[METADATA_KEY]["format"] = 1
    directory.mkdir()
    shutil.copy(run / "splits.csv", directory)
    torch.save(checkpoint, directory / "best.ckpt")
    return directory


@pytest.fixture(scope="module")
def color_run(tmp_path_factory):
    """A run on RGB masks with the classes black, white and red."""
    root = write_dataset(tmp_path_factory.mktemp("colors"), [to_colors(create_class_map(2, 1))] * 10)
    directory = tmp_path_factory.mktemp("runs") / "colors"
    main([*FIT_ARGS, "--data.root", str(root), "--run_dir", str(directory)])
    return directory


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize(
    "convert", [lambda image: image, lambda image: image.quantize(), lambda image: compress(image, 95)]
)
def test_run_decodes_subset_of_classes(color_run, tmp_path, convert, is_format_1):
    run = convert_to_format_1(color_run, tmp_path / "run") if is_format_1 else color_run
    root = write_dataset(tmp_path / "data", [convert(to_colors(create_class_map(1, 1)))] * 2, seed=1)
    assert (read_targets(Trained(run).data(root)) == create_class_map(2, 2)).mean() > 0.99


def test_run_decodes_masks_with_one_class(color_run, tmp_path):
    root = write_dataset(tmp_path, [np.full((32, 32), 255, np.uint8)] * 2, seed=1)
    assert (read_targets(Trained(color_run).data(root)) == 1).all()


def test_test_command_rejects_unknown_value(cli, color_run, tmp_path):
    root = write_dataset(tmp_path, [to_colors(create_class_map(1, 3))] * 2, seed=1)
    result = cli("test", "--ckpt_path", color_run, "--data.root", root, status=2)
    assert "#0082c8" in result.err


def test_fit_command_names_flag_for_nested_values(cli, tmp_path):
    root = write_dataset(tmp_path / "data", [create_class_map(*range(1, 2 + index % 3)) for index in range(9)])
    assert "--data.classes" in cli(*FIT_ARGS, "--data.root", root, "--run_dir", tmp_path / "run", status=2).err
    for names, expected in ((["background", "person"], 1), (["a", "b", "c", "d"], 3)):
        samples = FolderSegmentation(root=root, size=32, classes=names, val_size=0).splits.train
        assert samples.get_batch(torch.arange(len(samples))).targets.max() == expected


def test_format_1_run_reads_instance_numbers_as_foreground(tmp_path):
    masks = [create_class_map(*range(1, 2 + index % 4)) for index in range(8)]
    datamodule = FolderSegmentation(root=write_dataset(tmp_path, masks, orientation=3), size=32)
    named = FolderSegmentation(
        root=tmp_path, size=32, classes=["background", "foreground"], label_orientation="upright"
    )
    datamodule.run_spec = named.spec
    datamodule.is_recorded_root = True
    assert np.array_equal(read_targets(datamodule), read_targets(named))
    assert datamodule.conventions["label_orientation"] == "upright"


def test_run_maps_reordered_palette_by_color(tmp_path):
    root = write_dataset(tmp_path / "first", [to_palette(create_class_map(1, 2, 3), COLORS)] * 8)
    first = FolderSegmentation(root=root, size=32)
    expected = create_class_map(3, 1)
    second = FolderSegmentation(root=write_dataset(tmp_path / "second", [to_colors(expected).quantize()] * 8), size=32)
    second.run_spec = first.spec
    second.conventions = first.conventions
    assert (read_targets(second) == expected).all()


@pytest.mark.parametrize("orientation", range(2, 9))
def test_label_orientation_decides_square_images(tmp_path, orientation):
    stored = Image.fromarray(create_class_map(1))
    write_dataset(tmp_path, [stored] * 6, orientation=orientation)
    with pytest.raises(UserError, match=r"--data\.label_orientation"):
        FolderSegmentation(root=tmp_path, size=32).index_files()
    stored.getexif()[0x0112] = orientation
    for convention, expected in (("upright", stored), ("stored", ImageOps.exif_transpose(stored))):
        datamodule = FolderSegmentation(root=tmp_path, size=32, label_orientation=convention)
        # The second read fills the cache of decoded images, which the other convention must not use.
        for _ in range(2):
            assert (read_targets(datamodule) == np.array(expected)).all()


def test_label_orientation_follows_unambiguous_images(tmp_path):
    write_dataset(tmp_path / "test", [create_class_map(1)] * 2, orientation=3)
    write_dataset(tmp_path / "train", [create_class_map(1)[:24]] * 4, seed=1, orientation=6)
    assert (read_targets(FolderSegmentation(root=tmp_path, size=32)) == create_class_map(1)[::-1, ::-1]).all()


def test_mask_with_own_orientation_is_unambiguous(tmp_path):
    for path in write_dataset(tmp_path, [create_class_map(1)] * 6, orientation=3).glob("masks/*"):
        Image.open(path).copy().save(path, exif=Image.open(tmp_path / "images" / path.name).getexif())
    assert (read_targets(FolderSegmentation(root=tmp_path, size=32)) == create_class_map(1)[::-1, ::-1]).all()


@pytest.mark.parametrize(
    ("is_run_data", "has_upright_image", "expected"),
    [(True, True, {"ambiguous"}), (False, True, set()), (False, False, {"ambiguous"})],
)
@pytest.mark.parametrize("requested", [None, "stored"])
def test_find_stored_labels_ranks_recorded_convention(requested, is_run_data, has_upright_image, expected):
    geometries = {"ambiguous": ImageAndLabelGeometry(3, (4, 6), (4, 6))}
    if has_upright_image:
        geometries["upright"] = ImageAndLabelGeometry(6, (4, 6), (4, 6))
    conventions = {"label_orientation": "stored"}
    assert find_labels_needing_exif_transpose(geometries, requested, conventions, is_run_data=is_run_data) == expected
    assert conventions == {"label_orientation": "stored"}


def test_index_mask_directories_lists_every_unused_file(tmp_path):
    write_dataset(tmp_path, [create_class_map(1)] * 4)
    shutil.copytree(tmp_path / "masks", tmp_path / "instance_masks")
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / "masks" / "0-0.png").write_bytes(b"damaged")
    (tmp_path / "images" / "0-1.png").write_bytes(b"damaged")
    dataset_index, _ = index_mask_directories(tmp_path, "masks")
    used_names = [name for entry in dataset_index.entries for name in (entry.name, entry.label)]
    all_names = [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")]
    assert sorted([*used_names, *dataset_index.skipped]) == sorted(all_names)
    assert dataset_index.skipped["images/0-0.png"] == "its mask masks/0-0.png is unreadable"
    assert dataset_index.skipped["masks/0-1.png"] == "its image images/0-1.png is unreadable"
    assert dataset_index.skipped["instance_masks/0-2.png"] == "a mask outside --data.masks masks"
