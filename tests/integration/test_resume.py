import errno
import io
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from erasing_app.cli import main
from erasing_app.runs.checkpoint import read_checkpoint
from erasing_app.runs.directory import RunDirectory
from erasing_app.tasks import Classification
from tests.helpers.dataset_writers import write_idx
from tests.helpers.runs import ALL_FEATURES_ARGS, assert_same_run, load_weights


@pytest.fixture(scope="module")
def uninterrupted_run(tiny_mnist_root, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("uninterrupted_run")
    main(["fit", *ALL_FEATURES_ARGS, f"--data.root={tiny_mnist_root}", f"--run_dir={run_directory}"])
    return run_directory


@pytest.fixture
def fit(cli, tiny_mnist_root, tmp_path):
    return lambda *flags, status=0: cli(
        "fit", *ALL_FEATURES_ARGS, "--data.root", tiny_mnist_root, "--run_dir", tmp_path / "run", *flags, status=status
    )


def raise_out_of_memory():
    raise torch.OutOfMemoryError


def test_fit_resumes_exactly_after_signals(fit, run_at_step, uninterrupted_run, tmp_path):
    # Mid-package, at a package's end, at a validation, at an epoch's end, just after it, and at the very last step.
    for step, signal_number in zip([3, 5, 8, 15, 16, 30, 40], [signal.SIGTERM, signal.SIGINT] * 4, strict=False):
        run_at_step(step, lambda signal_number=signal_number: signal.raise_signal(signal_number))
        assert "erasing-app fit -c mnist" in fit(status=128 + signal_number).err
        assert read_checkpoint(RunDirectory(tmp_path / "run").last_checkpoint_path)["global_step"] in (step, step + 1)
    fit()
    assert_same_run(tmp_path / "run", uninterrupted_run)
    assert RunDirectory(tmp_path / "run").read_summary()["resumed_from_step"] == 40


@pytest.mark.parametrize("validation_flags", [[], ["--data.val_size=0", "--data.batch_size=14"]])
def test_fit_with_max_epochs_resumes_exactly(cli, run_at_step, tiny_mnist_root, tmp_path, validation_flags):
    fit_args = [
        "fit",
        "-c",
        "fashion-mnist",
        "--model.arch=maxout",
        "--model.arch_options.kernels2=8",
        "--model.lr=0.01",
    ]
    fit_args += ["--data.root", tiny_mnist_root, "--data.val_size=20", "--data.batch_size=12", *validation_flags]
    fit_args += ["--trainer.max_epochs=3", "--trainer.accelerator=cpu"]
    cli(*fit_args, "--run_dir", tmp_path / "uninterrupted_run")
    for step in (7, 15, 16, 29, 45):
        run_at_step(step, lambda: signal.raise_signal(signal.SIGTERM))
        cli(*fit_args, "--run_dir", tmp_path / "stopped", status=143)
    cli(*fit_args, "--run_dir", tmp_path / "stopped")
    assert_same_run(tmp_path / "stopped", tmp_path / "uninterrupted_run")


def test_fit_resumes_copied_run_with_moved_data_and_other_workers(
    cli, fit, run_at_step, uninterrupted_run, tiny_mnist_root, tmp_path
):
    run_at_step(13, lambda: signal.raise_signal(signal.SIGTERM))
    fit(status=143)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    data = shutil.copytree(tiny_mnist_root, tmp_path / "data")
    other_data = write_idx(tmp_path / "other", train=300)
    assert "not the data" in fit("--data.root", other_data, status=2).err
    cli("fit", "-c", copy / "config.yaml", "--run_dir", copy, "--data.root", data, "--data.num_workers=1")
    assert_same_run(copy, uninterrupted_run)
    assert RunDirectory(copy).read_summary()["resumed_from_step"] == 13


def test_fit_rejects_locked_run_directory(fit, tmp_path):
    with RunDirectory(tmp_path / "run").acquire_write_lock():
        assert "Another process" in fit(status=2).err


def test_fit_stops_on_nonfinite_loss_and_keeps_last_checkpoint(fit, run_at_step, monkeypatch, tmp_path):
    compute_losses = Classification.compute_losses
    run_at_step(
        14,
        lambda: monkeypatch.setattr(Classification, "compute_losses", lambda *args: compute_losses(*args) * torch.nan),
    )
    assert "not finite at step 14" in fit(status=1).err
    run = RunDirectory(tmp_path / "run")
    assert (read_checkpoint(run.last_checkpoint_path)["global_step"], run.is_finished) == (12, False)
    assert all(weight.isfinite().all() for weight in load_weights(run.last_checkpoint_path).values())


@pytest.mark.parametrize("free_fraction", [0, 0.5, 0.999])
def test_fit_keeps_last_checkpoint_on_full_disk(
    fit, run_at_step, monkeypatch, uninterrupted_run, tmp_path, free_fraction
):
    original_open = Path.open

    class SizeLimitedFile(io.FileIO):
        def write(self, content):
            if self.tell() + len(content) > free_fraction * (tmp_path / "run/last.ckpt").stat().st_size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(content)

    def open_with_limit(path, mode="r", *args, **kwargs):
        return (
            SizeLimitedFile(path, "w")
            if (path.suffix, mode) == (".ckpt", "wb")
            else original_open(path, mode, *args, **kwargs)
        )

    with monkeypatch.context() as patch:
        run_at_step(18, lambda: patch.setattr(Path, "open", open_with_limit))
        assert "The disk is full" in fit(status=1).err
    assert not list((tmp_path / "run").glob("*partial*"))
    fit()
    assert_same_run(tmp_path / "run", uninterrupted_run)


def test_fit_stops_and_cleans_up_after_worker_death(fit, run_at_step, uninterrupted_run, tmp_path):
    existing_children = set(multiprocessing.active_children())
    run_at_step(6, lambda: (set(multiprocessing.active_children()) - existing_children).pop().kill())
    assert "worker died" in fit("--data.num_workers=2", status=1).err
    assert set(multiprocessing.active_children()) <= existing_children
    fit()
    assert_same_run(tmp_path / "run", uninterrupted_run)


@pytest.mark.parametrize("exhaust_memory", [lambda: torch.empty(2**60, dtype=torch.uint8), raise_out_of_memory])
def test_fit_names_batch_size_on_out_of_memory(fit, run_at_step, exhaust_memory):
    run_at_step(2, exhaust_memory)
    assert "--data.batch_size" in fit(status=1).err
