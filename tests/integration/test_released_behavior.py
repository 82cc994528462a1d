"""Compare this code with what tests/fixtures/record_fixtures.py recorded of the released commit."""

import csv
import json
import shutil
import sys
import tarfile

import numpy as np
import pytest
import torch

from erasing_app import Trained
from tests.fixtures import probes
from tests.fixtures.sample_data import write_all

STATE_DICTS = probes.read_recorded("state_dicts")
CONFIGS = probes.read_recorded("configs")
BATCHES = probes.read_recorded("batches")
OCCLUDERS = probes.read_recorded("occluders")
RUNS = probes.read_recorded("runs")
EXAMPLES = probes.read_recorded("examples")

IMAGE_TOLERANCE = 0.1
"""In gray levels. Another crop, occlusion or noise changes an image's summary by about 1."""

UPDATE_TOLERANCE = 0.05
"""Relative to the change in the weights after resuming. It allows for another processor's rounding."""


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("released"))


def extract_run(name, directory):
    with tarfile.open(probes.RECORDED / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", STATE_DICTS)
def test_state_dict_keeps_its_keys_and_shapes(name):
    case = STATE_DICTS[name]
    assert probes.measure_state_dict(case["task"], case["settings"]) == case["expected"]


@pytest.mark.parametrize("presets", CONFIGS)
def test_print_config_keeps_every_released_value(presets):
    config = probes.measure_config(presets.split())
    assert {key: config.get(key, "missing") for key in CONFIGS[presets]} == CONFIGS[presets]


@pytest.mark.parametrize("case", BATCHES)
def test_data_module_keeps_its_batches_and_splits(case, data_root):
    summaries = probes.measure_batches(case, data_root)
    for split, expected in BATCHES[case].items():
        for key in ("images", "targets"):
            np.testing.assert_allclose(
                summaries[split][key], expected[key], 0, IMAGE_TOLERANCE, err_msg=f"{split} {key}"
            )
        assert summaries[split]["digest"] == expected["digest"]


@pytest.mark.parametrize("name", OCCLUDERS)
def test_occluder_keeps_its_output(name, data_root):
    assert probes.measure_occluder(name, data_root) == pytest.approx(OCCLUDERS[name], abs=IMAGE_TOLERANCE)


@pytest.mark.parametrize("name", RUNS)
def test_fit_resumes_a_released_run(name, data_root, tmp_path, recwarn):
    expected = RUNS[name]
    result = probes.measure_resumed_run(extract_run(name, tmp_path), data_root / expected["data"])
    for group, projections in expected["updates"].items():
        error = np.linalg.norm(np.subtract(result["updates"][group], projections))
        assert error <= UPDATE_TOLERANCE * np.linalg.norm(projections), group
    for key in ("steps", "resumed_from_step", "best_step"):
        assert result[key] == expected[key]
    for split in ("val", "test"):
        assert {key: result[split][key] for key in expected[split]} == pytest.approx(expected[split], abs=0.01)
    seconds = [float(row["seconds"]) for row in read_rows(tmp_path / "metrics.csv") if row["seconds"]]
    assert len(seconds) >= expected["steps"]
    assert seconds == sorted(seconds)
    assert not [warning for warning in recwarn if "changed" in str(warning.message)]


def test_trained_opens_a_run_with_full_class_paths(cli, data_root, tmp_path):
    run_directory = extract_run("full-class-paths", tmp_path / "run")
    assert "erasing_app.augment.erasing.RandomErasing" in (run_directory / "config.yaml").read_text()
    assert Trained(run_directory).spec.classes == ("a", "b", "c")
    cli("validate", "--ckpt_path", run_directory, "--data.root", data_root / "classes", "--out", tmp_path / "val.json")
    checkpoint = torch.load(run_directory / "last.ckpt", weights_only=True)
    expected = checkpoint["callbacks"]["Checkpoints"]["best"]["scores"]
    assert json.loads((tmp_path / "val.json").read_bytes())["loss"] == pytest.approx(expected["loss"], abs=1e-3)


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Execute a code block of the released manual, and return its variables."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)

    def run(name, **variables):
        variables["__name__"] = "example"
        exec(EXAMPLES[name], variables)
        return variables

    return run


def test_released_examples_transform_images(run_example):
    assert run_example("readme", images=torch.zeros(16, 3, 32, 32))["images"].any()
    variables = run_example("augmentations")
    assert 32 < (variables["erased"] != variables["images"]).flatten(1).any(1).sum() < 96
    assert variables["warped_masks"].shape == (128, 32, 32)
    assert run_example("detection")["target"]["boxes"].tolist() in ([[20, 30, 120, 200]], [[200, 30, 300, 200]])


def test_released_example_trains_a_lightning_module(run_example):
    labels = torch.arange(2000) % 4
    images = (255 * torch.eye(4)[labels].view(-1, 1, 2, 2).kron(torch.ones(14, 14))).byte()
    model = run_example("lightning_module", images=images, labels=labels)["model"].cpu()
    assert model.head(model.network(images[:4] / 255)).argmax(1).tolist() == [0, 1, 2, 3]


def test_released_example_measures_occlusion(run_example, tmp_path):
    variables = run_example("occlusion")
    assert 0 <= variables["low"] <= variables["value"] <= variables["high"] <= 1
    assert "mine" in (tmp_path / "report/report.html").read_text(encoding="utf-8")


def test_released_example_opens_a_run(run_example, tmp_path):
    shutil.copytree(probes.FORMAT_1_RUN, tmp_path / "runs/mine")
    variables = run_example("trained")
    assert variables["labels"][0] == variables["labels"][1] in variables["run"].spec.classes


def test_released_example_defines_a_data_module(cli, tmp_path, monkeypatch):
    (tmp_path / "released_example.py").write_text(EXAMPLES["data_module"], encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    flags = ["--model", "Classification", "--model.arch", "swift", "--trainer.max_steps", 20, "--data.batch_size", 16]
    cli("fit", "--data", "released_example.Shades", *flags, "--run_dir", tmp_path / "run")
    assert json.loads((tmp_path / "run/summary.json").read_bytes())["test"]["error"] == 0


def test_released_example_runs_an_onnx_export(cli, run_example, data_root, tmp_path, monkeypatch, capsys):
    run_directory = extract_run("full-class-paths", tmp_path / "run")
    cli("export", "--ckpt_path", run_directory, "--out", "model.onnx")
    cli("predict", "--ckpt_path", run_directory, "--images", data_root / "classes/a", "--out", "labels.csv")
    rows = read_rows(tmp_path / "labels.csv")[:4]
    for row in rows:
        monkeypatch.setattr(sys, "argv", ["label.py", row["path"]])
        run_example("onnx")
    assert capsys.readouterr().out.split() == [row["label"] for row in rows]
