import json
import shutil

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

from erasing_app.datamodules import Folder
from erasing_app.datasets.indexing.index import DatasetIndex, IndexEntry
from erasing_app.datasets.splits.assignment import create_missing_splits_without_leaks
from erasing_app.engine import ErasingAppCLI, Trained
from erasing_app.errors import UserError
from erasing_app.runs.checkpoint import read_checkpoint
from tests.helpers.dataset_writers import write_class_directories
from tests.helpers.image_runs import CLASSES, TINY_ARGS
from tests.helpers.runs import read_csv_rows

SIZES = {"val": 0.1, "test": 0.2}


def get_splits(root):
    return {entry.name: entry.split for entry in Folder(root=root).index.entries}


def create_initialized_task(*flags):
    """Return the task with the initial weights that `fit` would load."""
    application = ErasingAppCLI("fit", None, ["-c", "folder", *TINY_ARGS, *map(str, flags)], lambda parser: None)
    application.instantiate_components()
    application.model.load_initial_weights()
    return application.model


def test_fit_learns_directory_and_records_splits(classification_run, classification_root):
    summary = json.loads((classification_run / "summary.json").read_text())
    splits = read_csv_rows(classification_run / "splits.csv")
    assert summary["test"]["error"] <= 0.2
    assert {row["path"].lstrip("'") for row in splits} == {
        str(path.relative_to(classification_root)) for path in classification_root.glob("*/*")
    }
    assert len({(row["target"], row["split"]) for row in splits}) == 9
    class_rows = read_csv_rows(classification_run / "classes.csv")
    assert [row["class"] for row in class_rows] == ["'=cat", "dög", "猫"]
    assert sum(int(row["images"]) for row in class_rows) == sum(row["split"] == "test" for row in splits)
    assert summary["test"]["balanced_error"] == pytest.approx(sum(summary["error_by_class"].values()) / 3)


def test_fit_keeps_weights_and_statistics_of_frozen_layers(classification_run, timm_weights_path):
    before = load_file(timm_weights_path)
    after = read_checkpoint(classification_run / "last.ckpt")["state_dict"]
    unchanged_keys = {key for key in before if torch.equal(before[key], after[f"network.1.model.{key}"])}
    assert {key for key in before if key.startswith(("conv1.", "bn1."))} <= unchanged_keys
    assert not {"layer4.0.conv1.weight", "layer1.0.bn1.running_mean"} & unchanged_keys


def test_folder_uses_normalization_and_crop_of_network(classification_run):
    spec = Trained(classification_run).spec
    reference = timm.get_pretrained_cfg("test_resnet")
    assert (spec.mean, spec.std, spec.crop) == (reference.mean, reference.std, reference.crop_pct)
    assert spec.mean != timm.get_pretrained_cfg("resnet18").mean


def test_fit_prints_skipped_files_and_resumes_without_initial_weights(cli, tmp_path, timm_weights_path):
    root = write_class_directories(tmp_path / "data" / "Train", CLASSES[1:], 20).parent
    write_class_directories(root / "VALID", CLASSES[1:], 6, seed=1)
    shutil.copy(next((root / "VALID" / "dög").iterdir()), root / "Train" / "dög" / "leak.PNG")
    (root / "Train" / "猫" / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    (root / "Train" / "猫" / "._0001.png").write_bytes(b"junk")
    before = set(root.rglob("*"))
    weights_copy = shutil.copy(timm_weights_path, tmp_path)
    command = [
        "fit",
        "-c",
        "folder",
        *TINY_ARGS,
        "--data.root",
        root,
        "--model.weights",
        weights_copy,
        "--run_dir",
        tmp_path / "run",
    ]
    out = cli(*command, "--trainer.max_steps", 1).out
    assert "Train/dög/leak.PNG: excluded from train" in out
    assert "Train/猫/cut.jpg: unreadable" in out
    assert "._0001" not in out
    assert "and 6 test images, 32x32" in out
    assert set(root.rglob("*")) == before
    (tmp_path / timm_weights_path.name).unlink()
    (tmp_path / "run" / "summary.json").unlink()
    assert "Resuming" in cli(*command, "--trainer.max_steps", 1).out


def test_load_initial_weights_matches_head_rows_by_class(classification_run, tmp_path):
    root = write_class_directories(tmp_path, ("ant", "bee", "猫"), 30)
    old = Trained(classification_run).weights
    new = create_initialized_task("--data.root", root, "--model.weights", classification_run).state_dict()
    head = "network.1.model.fc.weight"
    assert all(torch.equal(old[key], new[key]) for key in old if ".fc." not in key)
    assert torch.equal(new[head][2], old[head][2])
    assert not new[head][:2].any()


def test_load_initial_weights_rejects_other_network(
    classification_run, classification_root, timm_weights_path, tmp_path
):
    with pytest.raises(UserError, match=r"Add --model\.arch test_resnet"):
        create_initialized_task(
            "--data.root", classification_root, "--model.weights", classification_run, "--model.arch", "resnet-20"
        )
    torch.save(dict(list(load_file(timm_weights_path).items())[:20]), tmp_path / "part.pth")
    (tmp_path / "text.pth").write_text("no weights")
    for name in ("part.pth", "text.pth"):
        with pytest.raises(UserError, match="holds no weights of test_resnet"):
            create_initialized_task("--data.root", classification_root, "--model.weights", tmp_path / name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.arch", "resnet18.nothing"], "Unknown set of weights"),
        (["--model.arch", "resnett50"], "Did you mean 'resnet50"),
        (["--model.weights", "nowhere.pth"], "There is no run or file"),
        (["--data.test_size", "0.95"], "No images are left"),
    ],
)
def test_fit_rejects_invalid_flags_before_writing(cli, classification_root, tmp_path, flags, message):
    error = cli(
        "fit",
        "-c",
        "folder",
        *TINY_ARGS,
        "--data.root",
        classification_root,
        "--run_dir",
        tmp_path / "run",
        *flags,
        status=2,
    ).err
    assert message in error
    assert not (tmp_path / "run").exists()


def test_folder_keeps_splits_when_copies_and_files_are_added(tmp_path):
    before = get_splits(write_class_directories(tmp_path, "ab", 120, (1, 4, 4)))
    for name in before:
        shutil.copy(tmp_path / name, (tmp_path / name).with_stem(f"copy of {name[2:6]}"))
    write_class_directories(tmp_path, "ab", 30, (1, 4, 4), ".bmp", seed=1)
    after = get_splits(tmp_path)
    assert all(after[name] == after[f"{name[:2]}copy of {name[2:]}"] == split for name, split in before.items())


def test_folder_names_class_that_is_too_small(tmp_path):
    write_class_directories(tmp_path, "ab", 20)
    write_class_directories(tmp_path, ["rare"], 2, seed=1)
    with pytest.raises(UserError, match="The class 'rare' is too small"):
        get_splits(tmp_path)


def test_folder_accepts_class_named_train(tmp_path):
    assert Folder(root=write_class_directories(tmp_path, ["bus", "train"], 20)).classes == ("bus", "train")


@given(st.sets(st.integers(8, 60), max_size=20), st.lists(st.integers(0, 60), max_size=80))
def test_complete_splits_puts_each_file_in_one_split_and_each_class_in_all(test_keys, training_keys):
    files = [("train", key) for key in (*range(8), *training_keys)] + [("test", key) for key in test_keys]
    entries = [
        IndexEntry(
            str(index), split, "ab"[key % 2], f"{key * 2654435761 % 2**32:08x}0000", (1, 1), {"signature": str(key)}
        )
        for index, (split, key) in enumerate(files)
    ]
    dataset_index = DatasetIndex(entries, classes=("a", "b"))
    create_missing_splits_without_leaks(dataset_index, SIZES, stratified=True, use_signatures=False)
    assert len({(entry.digest, entry.split) for entry in dataset_index.entries}) == len(
        {entry.digest for entry in entries}
    )
    taken_splits = ("train", "val") if test_keys else ("train", "val", "test")
    assert {(entry.label, entry.split) for entry in dataset_index.entries} >= {
        (label, split) for label in "ab" for split in taken_splits
    }


def test_image_cache_detects_changed_file(tmp_path):
    data = Folder(root=write_class_directories(tmp_path, "ab", 20), size=16)
    first = torch.tensor([0])
    batches = [data.splits.test.get_batch(first).images for _ in range(3)]
    assert torch.equal(batches[0], batches[2])
    assert any(entry.stat().st_size for entry in data.splits.test.image_cache.directory.iterdir())
    Image.new("RGB", (32, 32), "white").save(tmp_path / data.index.get_entries("test")[0].name)
    assert data.splits.test.get_batch(first).images.min() == 255


def test_folder_batches_are_independent_of_workers_and_cache(classification_root):
    def load_epoch(worker_count):
        loader = Folder(
            root=classification_root, size=16, batch_size=8, package_size=16, flip=True, num_workers=worker_count
        ).create_package_loader()
        images = torch.cat([batch.images for batch in loader])
        loader.close()
        return images

    assert torch.equal(load_epoch(0), load_epoch(2))


@pytest.mark.gpu
def test_folder_trains_and_predicts_on_gpu(cli, classification_root, timm_weights_path, tmp_path):
    flags = [
        "--model.weights",
        timm_weights_path,
        "--model.body_lr",
        0.5,
        "--model.lr",
        0.01,
        "--trainer.max_steps",
        100,
    ]
    cli("fit", "-c", "folder", *TINY_ARGS[:6], *flags, "--data.root", classification_root, "--run_dir", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["hardware"]["device"] == "cuda"
    assert summary["test"]["error"] <= 0.34
    for device in ("gpu", "cpu"):
        out = tmp_path / f"{device}.csv"
        cli(
            "predict",
            "--ckpt_path",
            tmp_path,
            "--images",
            classification_root,
            "--out",
            out,
            "--trainer.accelerator",
            device,
        )
    assert [row["label"] for row in read_csv_rows(tmp_path / "gpu.csv")] == [
        row["label"] for row in read_csv_rows(tmp_path / "cpu.csv")
    ]
