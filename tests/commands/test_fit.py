import json
import shutil

import pytest
import torch
from PIL import Image

from erasing_app import Trained
from erasing_app.runs.directory import RunDirectory
from tests.helpers.dataset_writers import generate_learnable_images, write_cifar
from tests.helpers.runs import ALL_FEATURES_ARGS, assert_same_run, load_weights

SHORT_RUN_ARGS = ["-c", "fashion-mnist", "--data.batch_size=16", "--trainer.max_steps=4", "--trainer.accelerator=cpu"]


@pytest.mark.filterwarnings("error")
def test_fit_learns_and_writes_run_directory(cli, tiny_mnist_root, tmp_path):
    flags = ["--data.root", tiny_mnist_root, "--data.batch_size=32", "--data.val_size=0.1", "--trainer.max_epochs=8"]
    result = cli("fit", "-c", "fashion-mnist-fast", *flags, "--run_dir", tmp_path / "my run")
    run = RunDirectory(tmp_path / "my run")
    assert result.err == ""
    assert f"Next: erasing-app occlusion '{run.path}'" in result.out
    files = {"config.yaml", "metrics.csv", "last.ckpt", "best.ckpt", "summary.json", "classes.csv"}
    assert {path.name for path in run.path.glob("[!.]*")} == files | {"curves.png", "confusion.png", "mistakes.png"}
    summary = run.read_summary()
    assert (summary["format"], summary["steps"], summary["resumed_from_step"]) == (2, 48, 0)
    assert summary["images_per_second"] == pytest.approx(48 * 32 / summary["seconds"])
    assert summary["val"]["error"] == pytest.approx(min(row.get("val/error", 1) for row in run.read_metrics()))

    images, labels = map(torch.from_numpy, generate_learnable_images(50, seed=1))
    is_misclassified = Trained(run.path).task.cpu()(images).argmax(1) != labels
    assert summary["test"]["error"] == is_misclassified.sum().item() / 50 < 0.2
    for command, split in (("test", "test"), ("validate", "val")):
        cli(command, "--ckpt_path", run.path, "--out", tmp_path / "scores.json")
        scores = json.loads((tmp_path / "scores.json").read_text())
        assert scores.pop("checkpoint") == str(run.best_checkpoint_path)
        assert scores == pytest.approx(summary[split], rel=1e-4)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_fit_trains_cifar_presets(cli, tmp_path, name):
    root = write_cifar(tmp_path / "data", name, packed=True)
    cli(
        "fit",
        "-c",
        name,
        "-c",
        "with/released-erasing",
        *SHORT_RUN_ARGS[2:],
        "--data.root",
        root,
        "--run_dir",
        tmp_path / "r",
    )
    assert len(Trained(tmp_path / "r").spec.classes) == int(name[5:])
    assert not RunDirectory(tmp_path / "r").best_checkpoint_path.exists()


def test_fit_reproduces_run_from_config_and_keeps_finished_run(cli, tiny_mnist_root, tmp_path):
    first = tmp_path / "first"
    second = tmp_path / "second"
    cli("fit", *ALL_FEATURES_ARGS, "--data.root", tiny_mnist_root, "--run_dir", first)
    cli("fit", "-c", first / "config.yaml", "--run_dir", second, "--data.num_workers=2")
    assert_same_run(first, second)
    assert str(first) not in (first / "config.yaml").read_text()

    expected_contents = {path: path.read_bytes() for path in first.iterdir()}
    assert "already finished" in cli("fit", *ALL_FEATURES_ARGS, "--data.root", "moved", "--run_dir", first).out
    result = cli(
        "fit", *ALL_FEATURES_ARGS, "--model.lr=0.5", "--data.root", tiny_mnist_root, "--run_dir", first, status=2
    )
    assert "model.lr: 0.006 stored, 0.5 requested" in result.err
    assert {path: path.read_bytes() for path in first.iterdir()} == expected_contents


def test_erasing_changes_neither_initial_weights_nor_crops(cli, tiny_mnist_root, tmp_path):
    zero_lr_arguments = [*SHORT_RUN_ARGS, "--data.root", tiny_mnist_root, "--model.lr=0"]
    for name, flags in {"on": ["--data.erasing.fill=255"], "off": ["-c", "without/erasing"]}.items():
        cli("fit", *zero_lr_arguments, *flags, "--run_dir", tmp_path / name)
        cli("preview", *zero_lr_arguments, *flags, "--out", tmp_path / f"{name}.png")
    erased, unerased = (dict(Trained(tmp_path / name).task.named_parameters()) for name in ("on", "off"))
    torch.testing.assert_close(erased, unerased, rtol=0, atol=0)
    erased, unerased = (
        torch.tensor(bytearray(Image.open(tmp_path / f"{name}.png").tobytes())) for name in ("on", "off")
    )
    assert erased[erased != unerased].unique().tolist() == [255]


def test_preview_shows_hardest_and_easiest_samples_of_run(cli, tiny_mnist_root, tmp_path):
    cli("fit", *ALL_FEATURES_ARGS, "--data.root", tiny_mnist_root, "--run_dir", tmp_path)
    cli("preview", "--ckpt_path", tmp_path, "--count=16", "--out", tmp_path / "hard.png")
    cli("preview", *ALL_FEATURES_ARGS, "--data.root", tiny_mnist_root, "--count=8", "--out", tmp_path / "row.png")
    assert Image.open(tmp_path / "hard.png").height > 2 * Image.open(tmp_path / "row.png").height
    logged = [row for row in RunDirectory(tmp_path).read_metrics() if "selection/kept_loss" in row]
    assert logged
    assert all(row["selection/kept_loss"] > row["selection/dropped_loss"] for row in logged)


def test_max_steps_rescales_lr_schedule(cli, tiny_mnist_root, tmp_path):
    flags = ["--trainer.max_steps=8", "--trainer.log_every_n_steps=1", "--model.arch=swift"]
    cli("fit", *SHORT_RUN_ARGS, *flags, "--data.root", tiny_mnist_root, "--run_dir", tmp_path)
    assert "test/error" in RunDirectory(tmp_path).read_metrics()[-1]
    assert [row["lr"] for row in RunDirectory(tmp_path).read_metrics()] == pytest.approx(
        [0.1] * 4 + [0.01] * 2 + [0.001] * 2
    )


def test_gradient_accumulation_gives_same_weights(cli, tiny_mnist_root, tmp_path):
    arguments = [
        *ALL_FEATURES_ARGS,
        "--model.arch_options.dropout=0",
        "--trainer.precision=32-true",
        "--trainer.max_steps=16",
    ]
    for accumulation_count in (1, 3):
        flags = [
            "--trainer.accumulate_grad_batches",
            accumulation_count,
            "--run_dir",
            tmp_path / str(accumulation_count),
        ]
        cli("fit", *arguments, "--data.root", tiny_mnist_root, *flags)
    torch.testing.assert_close(*(load_weights(RunDirectory(tmp_path / name).last_checkpoint_path) for name in "13"))


def test_custom_logger_is_added_to_csv_logger(cli, tiny_mnist_root, tmp_path):
    logger = ["--trainer.logger=TensorBoardLogger", f"--trainer.logger.save_dir={tmp_path / 'board'}"]
    cli("fit", *ALL_FEATURES_ARGS, *logger, "--data.root", tiny_mnist_root, "--run_dir", tmp_path / "run")
    assert RunDirectory(tmp_path / "run").read_metrics()[-1]["step"] == 40
    logged = b"".join(path.read_bytes() for path in (tmp_path / "board").rglob("events.*"))
    assert all(name in logged for name in (b"train/loss", b"val/error", b"test/error"))


def test_fit_creates_movable_default_run_directory(cli, tiny_mnist_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_mnist_root, "data")
    cli("fit", *ALL_FEATURES_ARGS, "--data.root", "data")
    (directory,) = (tmp_path / "runs").glob("mnist-*")
    moved = RunDirectory(directory.rename(tmp_path / "moved"))
    monkeypatch.chdir(tmp_path / "runs")
    cli("test", "--ckpt_path", moved.path, "--out", "scores.json")
    scores = json.loads((tmp_path / "runs/scores.json").read_text())
    assert scores.pop("checkpoint") == str(moved.best_checkpoint_path)
    assert scores == pytest.approx(moved.read_summary()["test"])
