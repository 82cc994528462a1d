"""A score covers the images that it claims to cover, and never a training image."""

import csv
import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

from erasing_app import Trained
from erasing_app.cli import main
from erasing_app.datamodules import Folder
from erasing_app.engine.model_groups import SharedEvaluationData
from erasing_app.runs.checkpoint import METADATA_KEY

TINY_ARGS = ["-c", "folder", "--model.arch", "test_resnet", "--model.pretrained", "false", "--data.size", "32"]
TINY_ARGS += ["--data.batch_size", "8", "--trainer.max_steps", "2", "--trainer.val_check_interval", "2"]
OCCLUSION_ARGS = ["--occluders", "rectangle-noise", "--levels", "0.3"]


def write_images(root, count, seed, classes=("cat", "dog")):
    """Write `count` distinct smooth JPEG files for each class."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image = Image.fromarray(rng.integers(40, 200, (8, 8, 3), dtype=np.uint8))
            image.resize((64, 64), Image.Resampling.BICUBIC).save(root / name / f"{seed}-{index}.jpg", quality=95)
    return root


def add_comment(source, target):
    content = source.read_bytes()
    target.write_bytes(content[:2] + b"\xff\xfe\x00\x04hi" + content[2:])


def read_splits(run):
    names_by_split = defaultdict(set)
    with (run / "splits.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            names_by_split[row["split"]].add(row["path"])
    return names_by_split


def list_scored_names(run, root):
    return set(Trained(run).data(root).get_scored_split("test").names)


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), 40, seed=0)


@pytest.fixture(scope="module")
def run(tmp_path_factory, data_root):
    directory = tmp_path_factory.mktemp("runs") / "first"
    main(["fit", *TINY_ARGS, "--data.root", str(data_root), "--run_dir", str(directory)])
    return directory


@pytest.fixture
def evaluate(cli, tmp_path):
    def run_command(checkpoint, *arguments, command="test"):
        result = cli(command, "--ckpt_path", checkpoint, "--out", tmp_path / "scores.json", *arguments)
        return json.loads((tmp_path / "scores.json").read_text()), result.out

    return run_command


def test_fit_reports_image_count_and_checkpoint(run):
    summary = json.loads((run / "summary.json").read_text())
    splits = read_splits(run)
    assert summary["test"]["image_count"] == len(splits["test"])
    assert summary["val"]["image_count"] == len(splits["val"])
    assert summary["checkpoint"] == "best.ckpt"


def test_other_root_is_scored_in_full(run, evaluate, cli, tmp_path):
    other_root = write_images(tmp_path / "other_root", 13, seed=1)
    scores, output = evaluate(run, "--data.root", other_root)
    assert scores["image_count"] == 26
    assert scores["checkpoint"] == str(run / "best.ckpt")
    assert " 26" in output
    assert str(run / "best.ckpt") in output
    cli("predict", "--ckpt_path", run, "--images", other_root, "--out", tmp_path / "labels.csv")
    with (tmp_path / "labels.csv").open(newline="") as file:
        errors = [f"/{row['label']}/" not in row["path"] for row in csv.DictReader(file)]
    assert scores["error"] == pytest.approx(np.mean(errors))


def test_other_root_with_test_directory_and_class_subset_is_matched_by_name(run, tmp_path):
    write_images(tmp_path / "test", 3, seed=1, classes=["dog"])
    samples = Trained(run).data(tmp_path).get_scored_split("test")
    assert samples.get_batch(torch.arange(3)).targets.tolist() == [1, 1, 1]
    assert len(samples) == 3


def test_other_root_with_unknown_class_is_rejected(run, cli, tmp_path):
    write_images(tmp_path, 3, seed=1, classes=["dog", "wolf"])
    assert "wolf" in cli("test", "--ckpt_path", run, "--data.root", tmp_path, status=2).err


def test_other_root_excludes_and_counts_copies_of_training_images(run, data_root, evaluate, tmp_path):
    other_root = write_images(tmp_path / "other_root", 5, seed=1)
    first, second, third = (data_root / name for name in sorted(read_splits(run)["train"])[:3])
    shutil.copy(first, other_root / "cat" / "copy.jpg")
    add_comment(second, other_root / "cat" / "commented.jpg")
    Image.open(third).resize((96, 96)).save(other_root / "cat" / "resized.png")
    scores, output = evaluate(run, "--data.root", other_root)
    assert (scores["image_count"], scores["excluded_image_count"]) == (10, 3)
    assert "Excluded from test: 3 " in output
    assert "cat/resized.png: a training image" in output


def test_recorded_split_survives_moving_and_rewriting_files(run, data_root, tmp_path):
    copy = shutil.copytree(data_root, tmp_path / "copy")
    for path in copy.glob("*/*.jpg"):
        add_comment(path, path)
    checkpoint = shutil.copy(run / "best.ckpt", tmp_path)
    assert list_scored_names(checkpoint, copy) == read_splits(run)["test"]


def test_split_size_flag_does_not_change_recorded_split(run, evaluate):
    expected = json.loads((run / "summary.json").read_text())["test"]
    with pytest.warns(UserWarning, match="--data.test_size is ignored"):
        scores, _ = evaluate(run, "--data.test_size", 0.5)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_validate_ignores_val_size_flag_on_builtin_data(cli, tiny_mnist_root, evaluate, tmp_path):
    arguments = ["-c", "mnist", "--data.root", tiny_mnist_root, "--trainer.max_steps", 1, "--data.package_size", 20]
    cli("fit", *arguments, "--data.val_size", 20, "--run_dir", tmp_path / "run")
    with pytest.warns(UserWarning, match="--data.val_size is ignored"):
        scores, _ = evaluate(tmp_path / "run", "--data.val_size", 100, command="validate")
    assert scores["image_count"] == 20
    arguments += ["--model.weights", tmp_path / "run", "--run_dir", tmp_path / "next"]
    assert "Set --data.val_size 20" in cli("fit", *arguments, "--data.val_size", 50, status=2).err


def test_image_count_follows_batch_limit(run, evaluate, tmp_path):
    other_root = write_images(tmp_path / "other_root", 130, seed=1)
    scores, _ = evaluate(run, "--data.root", other_root, "--trainer.limit_test_batches", 1)
    assert scores["image_count"] == 256


def test_occlusion_excludes_training_images_of_every_run(run, data_root, cli, tmp_path):
    wide_split_run = tmp_path / "wide_split_run"
    cli(
        "fit",
        *TINY_ARGS,
        "--data.root",
        data_root,
        "--data.test_size",
        0.5,
        "--data.crop",
        0.6,
        "--run_dir",
        wide_split_run,
    )
    cli("occlusion", wide_split_run, run, *OCCLUSION_ARGS, "--out", tmp_path / "report")
    expected = read_splits(wide_split_run)["test"] - read_splits(run)["train"]
    assert len(expected) < len(read_splits(wide_split_run)["test"])
    with (tmp_path / "report" / "summary.csv").open(newline="") as file:
        assert {int(row["image_count"]) for row in csv.DictReader(file)} == {len(expected)}


def test_occlusion_uses_preprocessing_of_each_run(run, data_root, cli, tmp_path):
    cli("fit", *TINY_ARGS, "--data.root", data_root, "--data.crop", 0.5, "--run_dir", tmp_path)
    runs = [Trained(run), Trained(tmp_path)]
    indices = torch.arange(4)
    actual = SharedEvaluationData(runs, None, "test").get_samples(runs[1].spec).get_batch(indices).images
    assert torch.equal(actual, runs[1].data().splits.test.get_batch(indices).images)
    assert not torch.equal(actual, runs[0].data().splits.test.get_batch(indices).images)


def test_fine_tuning_keeps_earlier_training_images_out_of_held_out_splits(run, data_root, cli, evaluate, tmp_path):
    extended_root = write_images(shutil.copytree(data_root, tmp_path / "extended_root"), 10, seed=1)
    for path in extended_root.glob("*/*.jpg"):
        add_comment(path, path)
    arguments = ["--model.weights", run, "--model.arch", "test_resnet.r160_in1k"]
    cli("fit", *TINY_ARGS, *arguments, "--data.root", extended_root, "--run_dir", tmp_path / "second")
    assert read_splits(run)["train"] <= read_splits(tmp_path / "second")["train"]

    arguments = ["--model.weights", tmp_path / "second", "--data.root", write_images(tmp_path / "new", 8, seed=2)]
    cli("fit", *TINY_ARGS, *arguments, "--run_dir", tmp_path / "third")
    assert not list_scored_names(tmp_path / "third", data_root) & read_splits(run)["train"]


def test_fine_tuning_keeps_normalization_of_earlier_run(data_root, cli, tmp_path):
    arguments = [*TINY_ARGS, "--data.root", data_root]
    cli("fit", *arguments, "--data.mean", "[0.1, 0.2, 0.3]", "--run_dir", tmp_path / "first")
    cli("fit", *arguments, "--model.weights", tmp_path / "first", "--run_dir", tmp_path / "second")
    assert Trained(tmp_path / "second").spec.mean == (0.1, 0.2, 0.3)


def test_format_1_run_keeps_its_splits(run, data_root, tmp_path):
    checkpoint = torch.load(run / "best.ckpt")
    del checkpoint[METADATA_KEY]["data_record"]
    checkpoint[METADATA_KEY]["format"] = 1
    torch.save(checkpoint, tmp_path / "best.ckpt")
    assert list_scored_names(tmp_path, None) == read_splits(run)["test"]
    manifest = (run / "splits.csv").read_text().replace(",val,", ",test,")
    (tmp_path / "splits.csv").write_text(manifest)
    assert list_scored_names(tmp_path, None) == read_splits(run)["test"] | read_splits(run)["val"]


def test_near_duplicates_share_a_split(tmp_path):
    for path in list(write_images(tmp_path, 30, seed=0).glob("*/*.jpg")):
        add_comment(path, path.with_stem(f"{path.stem}_commented"))
        for index, factor in enumerate((0.8, 1.2)):
            ImageEnhance.Brightness(Image.open(path)).enhance(factor).save(path.with_stem(f"{path.stem}_{index}"))
    splits_by_source = defaultdict(list)
    for entry in Folder(root=tmp_path).index.entries:
        splits_by_source[entry.name.removesuffix(".jpg").partition("_")[0]].append(entry.split)
    assert len(splits_by_source) == 60
    assert {(len(splits), len(set(splits))) for splits in splits_by_source.values()} == {(4, 1)}


def test_training_copy_of_given_test_image_is_dropped(tmp_path):
    write_images(tmp_path / "train", 10, seed=0)
    write_images(tmp_path / "test", 2, seed=1)
    Image.open(tmp_path / "test/cat/1-0.jpg").resize((48, 48)).save(tmp_path / "train/cat/small.png")
    data = Folder(root=tmp_path)
    assert list(data.index.skipped) == ["train/cat/small.png"]
    assert "near-duplicate of test/cat/1-0.jpg" in data.format_summary()
    assert len(data.splits.test) == 4


def test_identical_images_with_different_labels_are_excluded(tmp_path):
    write_images(tmp_path, 10, seed=0)
    shutil.copy(tmp_path / "cat/0-0.jpg", tmp_path / "dog/same.jpg")
    index = Folder(root=tmp_path).index
    assert index.skipped == {
        "cat/0-0.jpg": "conflicting labels: identical to dog/same.jpg",
        "dog/same.jpg": "conflicting labels: identical to cat/0-0.jpg",
    }
    assert len(index.entries) == 19


def test_sweep_reuses_runs_only_for_same_data_content(cli, tmp_path):
    root = write_images(tmp_path / "data", 10, seed=0)
    grid = tmp_path / "grid.yaml"
    grid.write_text("base: -c folder\nseeds: 1\ngrid:\n  --model.lr: [0.01]\n")

    def run_sweep_check(name):
        return cli("sweep", grid, *TINY_ARGS[2:], "--data.root", root, "--out", tmp_path / name, "--check").out

    finished = tmp_path / "first" / "runs" / "finished"
    cli("fit", *TINY_ARGS, "--model.lr", 0.01, "--data.root", root, "--run_dir", finished)
    assert " 0 run(s) to train" in run_sweep_check("second")
    Image.new("RGB", (64, 64), "white").save(root / "cat/0-0.jpg")
    assert " 1 run(s) to train" in run_sweep_check("second")
    assert " 1 run(s) to train" in run_sweep_check("first")


def test_crop_flag_overrides_recorded_crop_and_size_flag_is_rejected(run, evaluate, cli):
    assert evaluate(run, "--data.crop", 0.3)[0]["loss"] != evaluate(run)[0]["loss"]
    assert "Remove --data.size" in cli("test", "--ckpt_path", run, "--data.size", 64, status=2).err
