"""Held-out people, cut-outs and ImageNet labels are what they claim to be."""

import shutil

import pytest
import torch
from PIL import Image
from timm.data import ImageNetInfo

from erasing_app.datamodules import Hands, People
from erasing_app.datasets.formats.imagenet.index import index_imagenet_validation_split
from erasing_app.errors import UserError
from tests.datamodules.test_hands import write_cutouts
from tests.helpers.annotation_writers import write_reid_dataset


def restore_run(datamodule, trained):
    datamodule.run_spec = trained.spec
    datamodule.run_record = trained.data_record
    datamodule.conventions = dict(trained.data_record.conventions)
    return datamodule


def test_people_requires_flag_for_shared_identities(tmp_path):
    write_reid_dataset(tmp_path)
    for path in tmp_path.glob("bounding_box_train/0001_*"):
        path.rename(path.with_name(path.name.replace("0001_", "0011_", 1)))
    with pytest.raises(UserError, match=r"such as 11.*--data\.shared_identities"):
        People(root=tmp_path).format_summary()
    assert People(root=tmp_path, shared_identities="keep").classes[-1] == "0011"
    excluding = People(root=tmp_path, shared_identities="exclude")
    assert excluding.classes == tuple(f"{person:04}" for person in range(2, 9))
    assert sum("among the queries" in reason for reason in excluding.index.skipped.values()) == 5


def test_people_scores_root_without_training_directory(tmp_path):
    trained = People(root=write_reid_dataset(tmp_path / "own"), val_size=2)
    other_root = write_reid_dataset(tmp_path / "other", "cuhk03")
    shutil.rmtree(other_root / "bounding_box_train")
    datamodule = restore_run(People(root=other_root, val_size=2), trained)
    assert len(datamodule.get_scored_split("test")) == 5 + 15
    assert datamodule.classes == trained.classes


def create_hands(cutouts, **settings):
    return Hands(cutouts=cutouts, grey=False, per_class=12, test_per_class=1, val_size=2, **settings)


def get_object_colors(samples):
    return set(samples.get_batch(torch.arange(len(samples))).images[:, 0, 20, 20].tolist())


def test_hands_keeps_copies_out_of_held_out_splits(tmp_path):
    root = write_cutouts(tmp_path, count=3)
    for index in range(9):
        Image.open(root / f"disc/{index % 3}.png").save(root / f"disc/copy{index}.png", compress_level=index)
    train, val, test, _ = create_hands(root).splits
    colors = [get_object_colors(samples) for samples in (train, val, test)]
    assert sum(map(len, colors)) == len(set.union(*colors)) == 6


def test_hands_scores_recorded_files_or_all_unseen_files(tmp_path):
    root = write_cutouts(tmp_path / "own")
    trained = create_hands(root)
    expected = get_object_colors(trained.splits.test)
    larger_root = write_cutouts(tmp_path / "larger", count=12)
    assert get_object_colors(restore_run(create_hands(larger_root), trained).get_scored_split("test")) == expected

    shutil.rmtree(larger_root / "bar")
    for index in range(7):
        (larger_root / f"disc/{index}.png").unlink()
    samples = restore_run(create_hands(larger_root), trained).get_scored_split("test")
    assert get_object_colors(samples) == set(range(107, 112))
    assert samples.targets.unique().tolist() == [1]


STEMS = ["ILSVRC2012_val_00000001", "ILSVRC2012_val_00000002"]
WORDNET_IDS = ["n01751748", "n09193705"]


def read_labels(root, file_name, text, subset):
    (root / "val").mkdir()
    for stem in STEMS:
        (root / f"val/{stem}.JPEG").touch()
    (root / file_name).write_text(text.format(*STEMS, *WORDNET_IDS))
    classes = ImageNetInfo(subset).label_names()
    return [classes[label] for label in index_imagenet_validation_split(root, classes).labels]


@pytest.mark.parametrize("subset", ["imagenet-1k", "imagenet-12k", "imagenet-22k"])
def test_caffe_labels_index_imagenet_1k(tmp_path, subset):
    assert read_labels(tmp_path, "val.txt", "{0}.JPEG 65\n{1}.JPEG 970\n", subset) == WORDNET_IDS


@pytest.mark.parametrize(
    "text",
    [
        '"ImageId","PredictionString"\n"{0}","{2} 1 2 3 4"\n"{1}","{3} 1 2 3 4"\n',
        "ImageId;PredictionString\n{0};{2} 1 2 3 4\n{1};{3} 1 2 3 4\n",
        ",PredictionString,ImageId\n0,{2} 1 2 3 4,{0}\n1,{3} 1 2 3 4,{1}\n",
    ],
)
def test_kaggle_labels_are_read_in_spreadsheet_dialects(tmp_path, text):
    assert read_labels(tmp_path, "LOC_val_solution.csv", text, "imagenet-1k") == WORDNET_IDS


@pytest.mark.parametrize(
    ("text", "message"),
    [("{0} 66\n{1} 1000\n", "indices are 0 to 999"), ("{0} 65\n{0} 66\n{1} 970\n", "two classes, 65 and 66")],
)
def test_inconsistent_labels_are_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path, "val.txt", text, "imagenet-22k")
