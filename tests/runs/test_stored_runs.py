"""Runs that released versions stored must open in every later one. Never record a fixture again: add one per format."""

import json
import shutil
from pathlib import Path

import pytest

from erasing_app import Trained
from erasing_app.runs.checkpoint import FORMAT_VERSION, METADATA_KEY, read_checkpoint
from erasing_app.runs.directory import RunDirectory
from tests.runs.record_format_2 import FIT_ARGS, STOP_STEP, read_results, write_images

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED_AND_FINAL_STEPS = {1: [18, 40], 2: [STOP_STEP, 12]}


@pytest.fixture(scope="module")
def data_roots(tiny_mnist_root, tmp_path_factory):
    return {1: tiny_mnist_root, 2: write_images(tmp_path_factory.mktemp("images"))}


def copy_run(version, directory):
    return RunDirectory(shutil.copytree(FIXTURES / f"format-{version}", directory / "run"))


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_run_keeps_its_scores_and_resumes(cli, data_roots, tmp_path, version):
    run = copy_run(version, tmp_path)
    assert read_checkpoint(run.last_checkpoint_path)[METADATA_KEY]["format"] == version
    cli("test", "--ckpt_path", run.path, "--data.root", data_roots[version], "--out", tmp_path / "scores.json")
    expected = read_json(run.path / "scores.json")
    actual = read_json(tmp_path / "scores.json")
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)

    stored_metrics = run.read_metrics()
    cli("fit", "-c", run.config_path, "--run_dir", run.path, "--data.root", data_roots[version])
    assert [run.read_summary()[key] for key in ("resumed_from_step", "steps")] == STORED_AND_FINAL_STEPS[version]
    for stored_row, row in zip(stored_metrics, run.read_metrics()[: len(stored_metrics)], strict=True):
        assert {name: row[name] for name in row if not name.startswith("test/")} == stored_row


def test_format_2_run_restores_callback_and_loader_state(cli, data_roots, tmp_path):
    run = copy_run(2, tmp_path)
    cli("fit", *FIT_ARGS, "--run_dir", run.path, "--data.root", data_roots[2])
    expected = read_json(run.path / "uninterrupted.json")
    actual = read_results(run)
    assert actual["best_step"] == expected["best_step"] < STOP_STEP
    assert {name: actual["test"][name] for name in expected["test"]} == pytest.approx(expected["test"], rel=1e-3)
    for row, expected_row in zip(actual["metrics"], expected["metrics"], strict=True):
        assert {name: row.get(name) for name in expected_row} == pytest.approx(expected_row, rel=1e-3)


def test_format_2_checkpoint_holds_its_splits(data_roots, tmp_path):
    run = copy_run(2, tmp_path)
    manifest_lines = (run.path / "splits.csv").read_text().splitlines()
    (run.path / "splits.csv").unlink()
    trained = Trained(run.path)
    expected = {line.partition(",")[0] for line in manifest_lines if ",test," in line}
    assert set(trained.data(data_roots[2]).get_scored_split("test").names) == expected
    assert len(trained.training_images) == sum(",train," in line for line in manifest_lines) > 0
