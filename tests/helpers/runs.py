"""Helpers for tests of complete runs."""

import csv

import torch

from erasing_app.runs.checkpoint import read_checkpoint
from erasing_app.runs.directory import RunDirectory

COUNT_KEYS = ("image_count", "excluded_image_count")
"""The keys that accompany the scores of a split."""

ALL_FEATURES_ARGS = [
    *("-c", "mnist", "-c", "with/erasing", "--model.arch_options", '{"kernels1": 4, "kernels2": 8, "hidden": 16}'),
    *("--model.momentum=0.9", "--data.batch_size=12", "--data.package_size=120", "--data.val_size=20"),
    *("--trainer.max_steps=40", "--trainer.val_check_interval=8", "--trainer.log_every_n_steps=3"),
    "--trainer.accelerator=cpu",
]
"""A run with generation, selection, erasing, dropout and validation. On `tiny_mnist_root`, an epoch has 15 steps."""


def load_weights(checkpoint):
    return read_checkpoint(checkpoint)["state_dict"]


def assert_same_run(path, other_path):
    """Assert that the last and best weights, the scores and the logged metrics are bit-identical."""
    run = RunDirectory(path)
    other_run = RunDirectory(other_path)
    for name in ("last_checkpoint_path", "checkpoint_path"):
        torch.testing.assert_close(
            load_weights(getattr(run, name)), load_weights(getattr(other_run, name)), rtol=0, atol=0
        )
    assert run.read_summary()["test"] == other_run.read_summary()["test"]
    assert _read_deterministic_metrics(run) == _read_deterministic_metrics(other_run)


def _read_deterministic_metrics(run):
    return [{key: row[key] for key in row.keys() - {"seconds", "memory_mb"}} for row in run.read_metrics()]


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
