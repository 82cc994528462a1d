"""Directory layouts: which directories are splits, which are classes, and that every file is accounted for."""

import json
import shlex
import time
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from erasing_app.cli import main
from erasing_app.datamodules import Folder
from erasing_app.datasets.formats.class_directories import index_class_directories
from erasing_app.datasets.indexing.index import DatasetIndex
from erasing_app.datasets.indexing.pairing import ImageLabelPairingKey, assign_splits, pair_annotation_files
from erasing_app.errors import UserError
from erasing_app.io.directories import list_images

FIT_ARGS = ["fit", "-c", "folder", "--model.arch=test_resnet", "--model.pretrained=false", "--data.size=32"]
FIT_ARGS += ["--data.batch_size=4", "--trainer.max_steps=1", "--trainer.accelerator=cpu"]


def write_images(root, directories, count=1):
    for directory in directories.split():
        (root / directory).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            rng = np.random.default_rng(zlib.crc32(f"{root.name}/{directory}/{number}".encode()))
            Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(root / directory / f"{number}.png")
    return root


def expand_templates(*templates):
    return " ".join(template.format(name) for template in templates for name in ("cat", "dog"))


def get_targets(index):
    return {entry.name.rpartition("/")[0]: (entry.split, entry.label) for entry in index.entries}


@pytest.mark.parametrize(
    ("train", "held_out", "split"),
    [
        ("training_set/{}", "test_set/{}", "test"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", "test"),
        ("archive/data/trainset/{}", "archive/data/testset/{}", "test"),
        ("train2017/{}", "val2017/{}", "val"),
        ("Training/{}", "Testing/{}", "test"),
        ("TrainData/images/{}", "ValidationData/images/{}", "val"),
        ("asl_alphabet_train/{}", "asl_alphabet_test/{}", "test"),
        ("train/{}", "test_final_v2/{}", "test"),
        ("train/{}", "holdout/{}", "test"),
        ("train/{}", "dev/{}", "val"),
        ("train/train/{}", "train/val/{}", "val"),
        ("training_data/train/{}/day", "training_data/test/{}/night", "test"),
        ("test_project/train/{}", "test_project/valid/{}", "val"),
        ("{}/train", "{}/test", "test"),
        ("pets/{}/train/images", "pets/{}/val/images", "val"),
        ("{}", "test/{}", "test"),
        ("mytrain/{}", "mytest/{}", "test"),
        ("trainA/{}", "testA/{}", "test"),
        ("trn/{}", "tst/{}", "test"),
        ("训练集/{}", "验证集/{}", "val"),
        ("training_data/{}", "training_data/test/{}", "test"),
        ("train/{}/train", "train/{}/val", "val"),
        ("first/train/{}", "second/test/{}", "test"),
        ("images/{}", "test/{}", "test"),
    ],
)
def test_index_class_directories_reads_split_directories(tmp_path, train, held_out, split):
    index = index_class_directories(write_images(tmp_path, expand_templates(train, held_out)))
    assert get_targets(index) == {
        template.format(name): (expected, name)
        for template, expected in ((train, "train"), (held_out, split))
        for name in ("cat", "dog")
    }


@pytest.mark.parametrize("extra", ["seg_pred/seg_pred", "test", "test/test", "test/unknown", "test1", "docs/figures"])
def test_index_class_directories_lists_unlabeled_images(tmp_path, extra):
    index = index_class_directories(write_images(tmp_path, f"{expand_templates('train/{}', 'val/{}')} {extra}"))
    assert index.classes == ("cat", "dog")
    assert list(index.skipped) == [f"{extra}/0.png"]


@pytest.mark.parametrize(
    "directories", ["bus train", "beaker test_tube", "invalid valid", "bus train/steam", "A a", "contest latest"]
)
def test_index_class_directories_reads_class_names_that_resemble_splits(tmp_path, directories):
    index = index_class_directories(write_images(tmp_path, directories))
    assert get_targets(index) == {path: ("train", path.partition("/")[0]) for path in directories.split()}


def test_index_class_directories_reads_class_named_train_inside_splits(tmp_path):
    index = index_class_directories(
        write_images(tmp_path, "train/bus train/train/a train/train/b test/bus test/train/c")
    )
    assert get_targets(index)["test/train/c"] == ("test", "train")
    assert index.classes == ("bus", "train")


@pytest.mark.parametrize(
    ("directories", "classes"),
    [
        ("bus/a bus/b car/a car/b train/a train/b", ("bus", "car", "train")),
        ("cat dog test", ("cat", "dog", "test")),
        ("beaker/a test_tube/a test_tube/b", ("beaker", "test_tube")),
        ("cat/train/a cat/test/b dog/train/c dog/test/d", ("cat", "dog")),
        ("dataset/cat dataset/dog figures", ("dataset", "figures")),
        ("A/cat A/dog B/Cat B/dog", ("A", "B")),
        ("archive/A/0 archive/A/1 archive/B/0 archive/B/1", ("A", "B")),
    ],
)
def test_index_class_directories_names_flag_that_resolves_ambiguity(tmp_path, directories, classes):
    with pytest.raises(UserError, match="Cannot tell whether") as error:
        index_class_directories(write_images(tmp_path, directories))
    flag, value = shlex.split(str(error.value).rpartition("If a class: ")[2])
    assert flag == "--data.split_directories"
    assert index_class_directories(tmp_path, json.loads(value)).classes == classes


def test_index_class_directories_names_flag_for_inner_classes(tmp_path):
    with pytest.raises(UserError, match="classes are A, B or their subdirectories cat, dog") as error:
        index_class_directories(write_images(tmp_path, expand_templates("A/{}", "B/{}")))
    _, value = shlex.split(str(error.value).splitlines()[1].partition(": ")[2])
    index = index_class_directories(tmp_path, json.loads(value))
    assert get_targets(index) == {f"{site}/{name}": ("train", name) for site in "AB" for name in ("cat", "dog")}
    stored_index = index_class_directories(tmp_path, run_classes=("A", "B"), is_recorded=True)
    assert get_targets(stored_index)["B/cat"] == ("train", "B")


@pytest.mark.parametrize(
    "directories",
    [
        "A/x A/y B/x B/z",
        "A A/x A/y B/x B/y",
        "A/x B/x",
        "A/images A/photos B/images B/photos",
        "A/x A/y B/x B/y test/A test/B",
        "train/A/x train/A/y train/B/x train/B/y",
    ],
)
def test_index_class_directories_reads_nested_images_without_flag(tmp_path, directories):
    assert index_class_directories(write_images(tmp_path, directories)).classes == ("A", "B")


def test_folder_excludes_identical_pixels_with_conflicting_labels(tmp_path):
    write_images(tmp_path, "cat dog", 8)
    Image.open(tmp_path / "cat/0.png").save(tmp_path / "dog/copy.bmp")
    assert Folder(root=tmp_path).index.skipped == {
        "cat/0.png": "conflicting labels: identical to dog/copy.bmp",
        "dog/copy.bmp": "conflicting labels: identical to cat/0.png",
    }


@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_folder_keeps_distinct_images_with_equal_content_key(tmp_path, extension):
    write_images(tmp_path, "cat dog", 8)
    if extension == "jpg":
        # Horizontal and vertical stripes have the same mean in each 8x8 block.
        first = np.tile(np.uint8([64, 192]), (320, 160))
        second = first.T
    else:
        first = np.tile(np.uint16([0, 30000, 30000, 65535]), (16, 4))
        second = first.copy()
        second[0, 1] -= 1
    Image.fromarray(first).save(tmp_path / f"cat/stripes.{extension}")
    Image.fromarray(second).save(tmp_path / f"dog/stripes.{extension}")
    entries = [entry for entry in Folder(root=tmp_path).index.entries if "stripes" in entry.name]
    assert len(entries) == 2
    assert entries[0].content_key == entries[1].content_key


@pytest.mark.parametrize("prefix", ["", "export/"])
def test_fit_rejects_roboflow_csv_export(cli, tmp_path, prefix):
    root = write_images(tmp_path / "data", f"{prefix}train {prefix}valid {prefix}test")
    (root / f"{prefix}train/_classes.csv").write_text("filename, cat, dog\n0.png, 1, 0\n")
    error = cli(*FIT_ARGS, "--data.root", root, "--run_dir", tmp_path / "run", status=2).err
    assert "train/_classes.csv are not supported" in error


def test_folder_matches_class_spellings_across_splits(tmp_path):
    write_images(tmp_path, "train/cat train/caf\u00e9 train/rare test/Cat test/CAFE\u0301", 3)
    index = Folder(root=tmp_path, val_size=0).index
    assert index.classes == ("caf\u00e9", "cat", "rare")
    assert {entry.label for entry in index.get_entries("test")} == {"caf\u00e9", "cat"}


def test_listing_recognizes_images_by_content_and_lists_other_files(tmp_path):
    write_images(tmp_path, "cat dog .thumbnails")
    images = {"cat/download": "JPEG", "cat/e.jpg?width=600": "JPEG", "dog/photo.php": "WEBP", "dog/v1.2": "TIFF"}
    for name, image_format in (images | {"dog/0.png.bak": "PNG", "dog/raw.dng": "TIFF"}).items():
        Image.new("RGB", (8, 8)).save(tmp_path / name, image_format)
    (tmp_path / "cat/LICENSE").write_text("BMW owns these.")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    index = index_class_directories(tmp_path)
    assert {entry.name for entry in index.entries} == {*images, "cat/0.png", "dog/0.png"}
    assert set(index.skipped) == {".thumbnails/", "cat/LICENSE", "cat/loop/", "dog/0.png.bak", "dog/raw.dng"}
    assert [len(part) for part in list_images(tmp_path)] == [6, 5]


@pytest.fixture(scope="module")
def vehicle_run(tmp_path_factory):
    """A run that is stored inside its own data, which has a class named train."""
    root = write_images(tmp_path_factory.mktemp("vehicles"), "bus/a bus/b car/a car/b train/a train/b", 3)
    flags = [f"--data.root={root}", '--data.split_directories={"train": "none"}', f"--run_dir={root}/runs/first"]
    main([*FIT_ARGS, *flags])
    return root / "runs/first"


def test_folder_ignores_run_and_cache_directories(vehicle_run, monkeypatch):
    root = vehicle_run.parents[1]
    monkeypatch.setenv("ERASING_APP_CACHE", str(write_images(root / "cache", "images")))
    index = index_class_directories(root, {"train": "none"})
    assert index.classes == ("bus", "car", "train")
    assert set(index.skipped) == {"runs/", "cache/"}


@pytest.mark.parametrize(
    ("directories", "image_count"),
    [
        ("Train/x Train/y", 4),
        ("north/bus south/car", 4),
        ("archive/test/BUS/x archive/test/BUS/y", 4),
        ("train/bus train/train test/train", 2),
    ],
)
def test_test_matches_other_root_to_run_classes(cli, vehicle_run, tmp_path, directories, image_count):
    root = write_images(tmp_path / "other", directories, 2)
    cli("test", "--ckpt_path", vehicle_run, "--data.root", root, "--out", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["image_count"] == image_count


def test_test_rejects_unknown_class(cli, vehicle_run, tmp_path):
    root = write_images(tmp_path, "bus unknown")
    assert "Unknown class 'unknown'" in cli("test", "--ckpt_path", vehicle_run, "--data.root", root, status=2).err


def pair_files(images, labels, overrides=None):
    keys = {name: ImageLabelPairingKey(name in labels, "train", name.rpartition("/")[2]) for name in (*images, *labels)}
    keys = assign_splits(keys, overrides)
    return {
        name: (keys[name].split, label)
        for name, label in pair_annotation_files(keys, "mask", "", DatasetIndex()).items()
    }


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{}set/images/0", "{}set/masks/0"),
        ("{}/0", "{}annot/0"),
        ("{}_images/0", "{}_masks/0"),
        ("leftImg8bit/{}/bonn/0", "gtFine/{}/bonn/0"),
        ("ISIC_{}ing_Data/0", "ISIC_{}ing_GroundTruth/0"),
        ("{}/train/images/0", "{}/train/masks/0"),
        ("images/a{0}", "labels/{0}/a{0}"),
    ],
)
def test_assign_splits_reads_paired_layouts(image, label):
    expected = {image.format(split): (split, label.format(split)) for split in ("train", "test")}
    assert pair_files(expected, {label for _, label in expected.values()}) == expected


def test_assign_splits_requires_flag_for_site_names():
    sites = ("test_track", "val_d_isere", "harbor")
    images, labels = ([f"{site}/{role}/0" for site in sites] for role in ("images", "masks"))
    with pytest.raises(UserError, match=r"test_track/, val_d_isere/\n.*--data\.split_directories"):
        pair_files(images, labels)
    pairs = pair_files(images, labels, {"test_track": "test", "val_d_isere": "none"})
    assert [split for split, _ in pairs.values()] == ["test", "train", "train"]


@given(st.data(), st.sampled_from(["{site}/{role}/{frame}", "{role}/{site}/{frame}", "{site}_{role}/{frame}"]))
def test_pair_annotation_files_never_pairs_across_sites(data, template):
    keys = [(site, frame) for site in ("s1/c2", "s2/c1", "s1/c1", "s2/c2") for frame in range(3)]
    image_keys, label_keys = ({*data.draw(st.sets(st.sampled_from(keys))), *keys[::3]} for _ in range(2))

    def format_name(role, key):
        return template.format(role=role, site=key[0], frame=key[1])

    pairs = pair_files([format_name("rgb", key) for key in image_keys], {format_name("gt", key) for key in label_keys})
    assert pairs == {format_name("rgb", key): ("train", format_name("gt", key)) for key in image_keys & label_keys}


def test_pair_annotation_files_is_fast_for_shared_frame_names():
    images = [f"video{video}/images/{frame}" for video in range(1000) for frame in range(10)]
    labels = {name.replace("images", "masks") for name in images}
    start = time.process_time()
    pairs = pair_files(images, labels)
    assert time.process_time() - start < 3
    assert pairs == {name: ("train", name.replace("images", "masks")) for name in images}
