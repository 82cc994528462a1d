"""The packages paper's preset, its override presets, and the manual's example."""

import pytest
import torch
import yaml

from erasing_app.runs.directory import RunDirectory
from erasing_app.settings import presets
from tests.helpers.dataset_writers import write_cifar
from tests.helpers.manual import read_example

QUIET_FLAGS = "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"


def test_manual_example_trains_with_hard_sample_selection(tmp_path, monkeypatch):
    labels = torch.arange(2000) % 4
    images = (255 * torch.eye(4)[labels].view(-1, 1, 2, 2).kron(torch.ones(14, 14))).byte()  # one bright quarter
    variables = {"images": images, "labels": labels, "__name__": "example"}
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(read_example("python.md", "HardSampleSelection"), variables)
    model = variables["model"].cpu()
    packages = variables["trainer"].train_dataloader
    assert packages.selector in variables["trainer"].callbacks
    assert (
        model.sample_losses(packages.dataset.get_batch(torch.arange(500))).mean() < 0.2
    )  # a uniform prediction gives 1.39


def test_mnist_preset_follows_the_paper_schedule(cli, tiny_mnist_root, tmp_path):
    size_flags = (
        "--data.val_size=50",
        "--data.package_size=100",
        "--trainer.max_steps=40",
        "--trainer.log_every_n_steps=1",
    )
    cli("fit", "-c", "mnist", "--data.root", tiny_mnist_root, "--run_dir", tmp_path, *size_flags, *QUIET_FLAGS)
    rows = RunDirectory(tmp_path).read_metrics()
    # The paper's learning rate, on a run that is 5,000 times shorter than its own.
    learning_rates = {(row["step"] - 1) * 5000: row["lr"] for row in rows if "lr" in row}
    assert len(learning_rates) == 40
    assert learning_rates == pytest.approx({step: 0.006 * 20_000 / max(step, 20_000) for step in learning_rates})
    selection_rows = [row for row in rows if "selection/kept_loss" in row]
    assert len(selection_rows) == 8
    assert all(row["selection/kept_loss"] > row["selection/dropped_loss"] for row in selection_rows)


def test_generation_presets_replace_all_generation_settings(cli):
    def get_generation_config(*arguments):
        config = yaml.safe_load(cli("fit", "-c", "mnist", *arguments, "--print_config").out)
        return config["data"]["init_args"].get("generation")

    preset = yaml.safe_load(presets.find_config_file("with/generation").read_text("utf-8"))
    expected = preset["data"]["init_args"]["generation"]
    assert get_generation_config("-c", "without/generation") is None
    restored = get_generation_config(
        "--data.generation.alpha=99", "--data.generation.rotate=1", "-c", "with/generation"
    )
    assert {name: value for name, value in restored["init_args"].items() if value is not None} == expected["init_args"]


def test_generation_and_selection_presets_combine_with_cifar10(cli, tmp_path):
    flags = "-c", "cifar10", "--data.root", write_cifar(tmp_path / "data"), "--model.arch=maxout", "--model.lr=0.001"
    flags += (
        "-c",
        "with/selection",
        "--data.batch_size=10",
        "--data.package_size=40",
        "--trainer.max_steps=2",
        *QUIET_FLAGS,
    )
    cli("fit", *flags, "--run_dir", tmp_path / "plain")
    cli("fit", *flags, "-c", "with/generation", "--run_dir", tmp_path / "warped")
    plain_loss, warped_loss = (
        RunDirectory(tmp_path / name).read_metrics()[0]["selection/kept_loss"] for name in ("plain", "warped")
    )
    assert plain_loss != warped_loss
