"""The task in examples/regression.py, which implements only the three required hooks, through the command line."""

import json
import signal
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torchmetrics import MeanMetric, R2Score

from erasing_app import Trained
from erasing_app.cli import main
from erasing_app.runs.directory import RunDirectory
from erasing_app.visualization.drawing import convert_to_pil_image
from tests.helpers.runs import COUNT_KEYS, assert_same_run, read_csv_rows

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/regression.py"
CLASS_PATHS = ["regression.Regression", "regression.Squares"]
FIT_ARGS = [
    *("fit", "--model=regression.Regression", "--data=regression.Squares", "--model.arch=swift"),
    *("--model.arch_options.width=16", "--model.optimizer=adam", "--model.lr=0.02", "--data.val_size=100"),
    *("--data.batch_size=32", "--trainer.max_epochs=6", "--trainer.accelerator=cpu", "--trainer.precision=32-true"),
]


@pytest.fixture(scope="module", autouse=True)
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE_PATH.parent)
        yield import_module("regression")


@pytest.fixture(scope="module")
def run(example, tmp_path_factory):
    run = RunDirectory(tmp_path_factory.mktemp("regression"))
    main([*FIT_ARGS, f"--run_dir={run.path}"])
    return run


@pytest.fixture
def run_flags(run):
    return ["--ckpt_path", run.path, "--trust", *CLASS_PATHS]


def test_example_has_fewer_than_40_lines():
    assert len(EXAMPLE_PATH.read_text().splitlines()) < 40


def test_fit_beats_constant_predictor(example, run):
    targets = example.Squares().splits.test.targets
    constant_error = (targets - targets.median()).abs().mean()
    scores = run.read_summary()["test"]
    assert tuple(scores) == ("mae", "r2", *COUNT_KEYS)
    assert scores["mae"] < constant_error / 4


def test_fit_selects_best_checkpoint_by_first_metric(run):
    errors = {row["step"]: row["val/mae"] for row in run.read_metrics() if "val/mae" in row}
    assert len(errors) == 6
    assert run.read_summary()["best_step"] == min(errors, key=errors.get)


def test_fit_resumes_exactly_and_prints_plain_scores(cli, run_at_step, run, tmp_path):
    run_at_step(30, lambda: signal.raise_signal(signal.SIGTERM))
    cli(*FIT_ARGS, "--run_dir", tmp_path, status=128 + signal.SIGTERM)
    output = cli(*FIT_ARGS, "--run_dir", tmp_path).out
    assert RunDirectory(tmp_path).read_summary()["resumed_from_step"] == 30
    assert_same_run(tmp_path, run.path)
    assert f"{run.read_summary()['test']['mae']:.4f}" in output
    assert "val mae" in output
    assert "%" not in output
    assert "erasing-app occlusion" not in output


def test_test_command_reproduces_scores(cli, run, run_flags, tmp_path):
    output = cli("test", *run_flags, "--out", tmp_path / "scores.json").out
    expected = run.read_summary()["test"]
    assert json.loads((tmp_path / "scores.json").read_text()) == expected | {"checkpoint": str(run.checkpoint_path)}
    assert f"{expected['mae']:.4f}" in output
    assert "%" not in output


def test_test_command_requires_trust(cli, run):
    assert "--trust regression.Regression" in cli("test", "--ckpt_path", run.path, status=2).err


def test_predict_writes_raw_outputs(cli, example, run, run_flags, tmp_path):
    images = example.Squares().splits.test.images[:3]
    image_paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, image_paths, strict=True):
        convert_to_pil_image(image).save(path)
    cli("predict", *run_flags, "--images", *image_paths, "--out", tmp_path / "outputs.csv")
    rows = read_csv_rows(tmp_path / "outputs.csv")
    assert [row["path"] for row in rows] == list(map(str, image_paths))
    expected = Trained(run.path, CLASS_PATHS).task(images)[:, 0].tolist()
    assert [float(row["side"]) for row in rows] == pytest.approx(expected, abs=1e-4)


def test_export_writes_raw_outputs(cli, example, run, run_flags, tmp_path):
    cli("export", *run_flags, "--out", tmp_path / "model.pt2")
    images = example.Squares().splits.test.images[:5]
    actual = torch.export.load(tmp_path / "model.pt2").module()(images)
    torch.testing.assert_close(actual, Trained(run.path, CLASS_PATHS).task(images), atol=1e-3, rtol=0)


def test_occlusion_reports_missing_hook(cli, run, tmp_path):
    error = cli("occlusion", run.path, "--out", tmp_path / "report", "--trust", *CLASS_PATHS, status=2).err
    assert "not supported for Regression. Implement create_occlusion_setup" in error
    assert not (tmp_path / "report").exists()


def test_selection_ranks_samples_by_task_loss(cli, tmp_path):
    cli(*FIT_ARGS, "-c", "with/selection", "--trainer.max_steps=2", "--run_dir", tmp_path)
    row = RunDirectory(tmp_path).read_metrics()[0]
    assert row["selection/kept_loss"] > 2 * row["selection/dropped_loss"]


def test_scalar_loss_trains_only_without_selection(cli, example, tmp_path, monkeypatch):
    monkeypatch.setattr(example.Regression, "compute_losses", staticmethod(torch.nn.functional.mse_loss))
    fit_args = [*FIT_ARGS, "--trainer.max_steps=2", "--run_dir", tmp_path]
    assert "reduction='none'" in cli(*fit_args, "-c", "with/selection", status=2).err
    cli(*fit_args)


def test_monitored_metric_follows_higher_is_better(example, monkeypatch):
    monkeypatch.setattr(example.Regression, "create_metrics", lambda task: {"mean": MeanMetric(), "r2": R2Score()})
    task = example.Regression(example.Squares().spec)
    assert task.monitored_metric == ("r2", "max")
    assert task.score_names == ("mean", "r2")


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("create_metrics", lambda task: {"mean": MeanMetric()}, "Set the class attribute monitored_metric"),
        ("monitored_metric", ("mse", "min"), "Unknown monitored_metric 'mse'"),
        ("monitored_metric", ("mae", "lowest"), "got 'lowest'"),
        ("target_type", "labels", "needs labels as targets, but this data has values"),
    ],
)
def test_fit_rejects_invalid_task(cli, example, tmp_path, monkeypatch, attribute, value, message):
    monkeypatch.setattr(example.Regression, attribute, value)
    assert message in cli(*FIT_ARGS, "--run_dir", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()


def test_fit_rejects_task_without_loss(cli, example, tmp_path, monkeypatch):
    monkeypatch.delattr(example.Regression, "compute_losses")
    assert "Implement compute_losses" in cli(*FIT_ARGS, "--run_dir", tmp_path, status=2).err
