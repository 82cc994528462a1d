"""VOC datasets: image lists, split directories, box conventions and class names."""

import numpy as np
import pytest
import torch
from PIL import Image

from erasing_app.datamodules import VOC
from erasing_app.errors import UserError
from erasing_app.structures.boxes import select_ground_truth_boxes
from tests.datasets.formats.voc.test_annotations import assert_boxes_match_pixels, create_datamodule, index_annotation
from tests.helpers.annotation_writers import format_voc_annotation, write_detection_dataset, write_detection_sample


def write_listed_dataset(root, lists, count=8, entry="{}"):
    for index in range(count):
        write_detection_sample(root / f"JPEGImages/{index}.jpg", root / f"Annotations/{index}.xml", index)
    (root / "ImageSets/Main").mkdir(parents=True)
    for name, indices in lists.items():
        (root / f"ImageSets/Main/{name}.txt").write_text("".join(f"{entry.format(index)}\n" for index in indices))
    return root


def get_splits(root, **settings):
    dataset_index = create_datamodule(root, **settings).index_files()
    used = {name for entry in dataset_index.entries for name in (entry.name, entry.label)}
    files = {path.relative_to(root).as_posix() for path in root.rglob("*.*") if path.suffix != ".txt"}
    assert files <= used | set(dataset_index.skipped)
    stems = {
        split: sorted(entry.name[-5] for entry in dataset_index.get_entries(split))
        for split in ("train", "val", "test")
    }
    return tuple("".join(split_stems) for split_stems in stems.values())


@pytest.mark.parametrize(
    ("lists", "entry", "expected"),
    [
        ({"Train": "0123", "validation": "45", "TEST": "67"}, "{}", ("0123", "45", "67")),
        ({"train": "012", "test": "67"}, "{}.jpg", ("012", "", "67")),
        ({"train": "01", "trainval": "012345", "valid": "45"}, "C:\\voc\\JPEGImages\\{}.jpg", ("0123", "45", "")),
        ({"default": "012345", "test": "67"}, "{}", ("012345", "", "67")),
        ({"default": "01234567"}, "{}", ("01234567", "", "")),
        ({"red_train": "0123", "red_val": "45", "blue_train": "0123"}, "{} -1", ("0123", "45", "")),
    ],
)
def test_voc_reads_image_lists(tmp_path, lists, entry, expected):
    assert get_splits(write_listed_dataset(tmp_path, lists, entry=entry)) == expected


def test_voc_ignores_class_lists_beside_plain_lists(tmp_path):
    write_listed_dataset(tmp_path, {"train": "0123", "test": "45"})
    (tmp_path / "ImageSets/Main/train_val.txt").write_text("0  1\n1 -1\n")
    assert get_splits(tmp_path) == ("0123", "", "45")
    assert create_datamodule(tmp_path).index.skipped["JPEGImages/7.jpg"] == "in no list under ImageSets/"


def test_voc_names_identical_lists(tmp_path):
    write_listed_dataset(tmp_path, dict.fromkeys(("train", "val", "trainval", "test"), range(8)))
    with pytest.raises(UserError, match=r"Main/train\.txt is also in ImageSets/Main/test\.txt"):
        create_datamodule(tmp_path).index_files()


def test_voc_splits_own_data_named_voc2007(tmp_path):
    write_listed_dataset(tmp_path / "VOC2007", {"trainval": range(8)})
    dataset_index = create_datamodule(tmp_path).index
    assert len(dataset_index.entries) == 8
    assert {entry.split for entry in dataset_index.entries} == {"train", "test"}


def test_voc_reads_trainset_and_testset(tmp_path):
    for index in range(4):
        directory = tmp_path / ("trainset" if index < 3 else "testset")
        write_detection_sample(directory / f"{index}.png", directory / f"{index}.xml", index)
    assert get_splits(tmp_path) == ("012", "", "3")


def test_voc_requires_flag_for_site_names(tmp_path):
    for index, site in enumerate(("harbor", "test_track")):
        write_detection_sample(tmp_path / f"{site}/{index}.png", tmp_path / f"{site}/{index}.xml", index)
    with pytest.raises(UserError, match=r"--data\.split_directories"):
        get_splits(tmp_path)
    assert get_splits(tmp_path, split_directories={"test_track": "none"}) == ("01", "", "")


ROTATION = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes></object>"


@pytest.mark.parametrize(
    ("corners", "suffix", "expected"),
    [
        ((31, 24, 70, 27), ROTATION.format(90.0), (48, 5, 52, 45)),
        ((31, 24, 70, 27), ROTATION.format(180), (30, 23, 70, 27)),
        ((41, 16, 60, 35), ROTATION.format(45), (35.858, 10.858, 64.142, 39.142)),
        ((31, 24, 70, 27), ROTATION.format("clockwise"), (30, 23, 70, 27)),
        ((10, 5, 10, 25), "</object>", (9, 4, 10, 25)),
        ((0, 50, 0, 50), "</object>", (0, 49, 1, 50)),
    ],
)
def test_voc_reads_rotated_and_thin_boxes(tmp_path, corners, suffix, expected):
    ((_, box, _),) = index_annotation(
        tmp_path, format_voc_annotation([("cat", *corners)]).replace("</object>", suffix)
    )[1]
    assert np.array(box) * (100, 50, 100, 50) == pytest.approx(expected, abs=1e-3)


def write_oriented_sample(root, stem, orientation, seed):
    path = root / f"{stem}.png"
    write_detection_sample(path, path.with_suffix(".xml"), seed)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.array(Image.open(path))).save(path, exif=exif)


@pytest.mark.parametrize("orientation", [2, 3, 4])
def test_voc_applies_label_orientation_of_dataset(tmp_path, orientation):
    write_detection_dataset(tmp_path, 2, 0)
    write_oriented_sample(tmp_path, "test/x", orientation, 4)
    with pytest.raises(UserError, match=r"--data\.label_orientation"):
        create_datamodule(tmp_path).index_files()
    assert_boxes_match_pixels(
        create_datamodule(tmp_path, label_orientation="stored").splits.test.get_batch(torch.arange(1))
    )
    write_oriented_sample(tmp_path, "train/y", 6, 6)
    assert_boxes_match_pixels(create_datamodule(tmp_path).splits.test.get_batch(torch.arange(1)))


def rename_class(path, name):
    path.write_text(path.read_text().replace(">red<", f">{name}<"))


def test_voc_matches_or_queries_class_spellings(tmp_path):
    write_detection_dataset(tmp_path, 6, 2)
    rename_class(tmp_path / "test/06.xml", "RED")
    assert create_datamodule(tmp_path).classes == ("blue", "red")
    rename_class(tmp_path / "train/00.xml", "Red")
    with pytest.raises(UserError, match=r"'red' and 'Red' differ only in letter case.*case_sensitive_classes"):
        create_datamodule(tmp_path).index_files()
    assert create_datamodule(tmp_path, case_sensitive_classes=False).classes == ("blue", "red")
    assert create_datamodule(tmp_path, case_sensitive_classes=True).classes == ("RED", "Red", "blue", "red")


def test_voc_matches_other_root_to_run_classes(tmp_path):
    trained = create_datamodule(write_detection_dataset(tmp_path / "own", 4, 2))

    def load_other():
        datamodule = VOC(root=tmp_path / "other", shorter=64, size=96)
        datamodule.run_spec = trained.spec
        datamodule.run_record = trained.data_record
        return datamodule.get_scored_split("test")

    xml_path = tmp_path / "other/a.xml"
    write_detection_sample(xml_path.with_suffix(".png"), xml_path, 20)
    rename_class(xml_path, "Red")
    assert select_ground_truth_boxes(load_other().get_batch(torch.arange(1)).targets[0])[:, 4].tolist() == [1]
    xml_path.write_text(xml_path.read_text().replace("Red", "green"))
    with pytest.raises(UserError, match=r"Unknown class 'green' \(in a\.xml\)"):
        load_other()
