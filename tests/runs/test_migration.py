"""Format 1 stored class paths as they were typed, so a run may name any class by its former module."""

import json
import tarfile
from pkgutil import resolve_name

import pytest
import yaml

from erasing_app.engine import ErasingAppCLI
from erasing_app.runs.directory import RunDirectory
from erasing_app.runs.migration import migrate_class_paths
from erasing_app.settings.class_allowlist import validate_class_paths
from erasing_app.settings.comparison import diff_settings
from erasing_app.settings.yaml_loader import read_settings
from tests.fixtures import probes, record_fixtures
from tests.fixtures.sample_data import write_all

FORMAT_1_CLASSES = {
    "model": [
        "tasks.classification.Classification",
        "tasks.detection.Detection",
        "tasks.reidentification.ReIdentification",
        "tasks.segmentation.Segmentation",
    ],
    "data": [
        "datamodules.folder.Folder",
        "datamodules.folder.FolderSegmentation",
        "datamodules.hands.Hands",
        "datamodules.imagenet.ImageNet",
        "datamodules.imagenet.ImageNetValidation",
        "datamodules.people.People",
        "datamodules.standard.CIFAR10",
        "datamodules.standard.CIFAR100",
        "datamodules.standard.FashionMNIST",
        "datamodules.standard.MNIST",
        "datamodules.voc.VOC",
    ],
    "data.erasing": [
        "augment.erasing.RandomErasing",
        "augment.pixels.PixelDropout",
        "augment.pixels.PixelNoise",
        "augment.robust.RobustErasing",
    ],
    "data.generation": ["augment.generation.Generation"],
    "selection": ["callbacks.selection.HardSampleSelection"],
}
"""Every concrete class that these settings accepted in commit 51945d7, by the module that defined it."""


def parse_settings(*arguments):
    return ErasingAppCLI("fit", None, arguments, lambda parser: None).settings


@pytest.mark.parametrize(
    ("key", "class_path"),
    [(key, f"erasing_app.{path}") for key, paths in FORMAT_1_CLASSES.items() for path in paths],
)
def test_format_1_class_path_matches_its_config_and_its_command_line(key, class_path, tmp_path):
    arguments = ["--model=Classification", "--data=MNIST", f"--{key}={class_path}"]
    requested = parse_settings(*arguments)
    stored = json.loads(json.dumps(requested))
    group, _, feature = key.partition(".")
    specification = stored[group]["init_args"][feature] if feature else stored[group]
    assert resolve_name(specification["class_path"]).__name__ == class_path.rpartition(".")[2]
    specification["class_path"] = class_path
    config_path = tmp_path / "config.yaml"
    config_path.write_text(yaml.safe_dump(stored))

    validate_class_paths(migrate_class_paths(stored)[group], object, [], config_path)
    assert diff_settings(read_settings(config_path), requested) == {}
    assert diff_settings(read_settings(config_path), parse_settings(f"--config={config_path}")) == {}


def test_fit_resumes_format_1_run_with_original_command_line(cli, tmp_path):
    name = "full-class-paths"
    run = RunDirectory(tmp_path / "run")
    with tarfile.open(probes.RECORDED / f"{name}.tar.xz") as archive:
        archive.extractall(run.path, filter="data")
    data_directory, flags = record_fixtures.RUNS[name]
    root = write_all(tmp_path / "data") / data_directory
    expected = probes.read_recorded("runs")[name]
    flags = [*flags, *record_fixtures.COMMON_FLAGS, f"--trainer.max_steps={expected['steps']}"]
    cli("fit", *flags, "--data.root", root, "--run_dir", run.path)
    summary = run.read_summary()
    assert summary["resumed_from_step"] == expected["resumed_from_step"] > 0
    assert {key: summary["test"][key] for key in expected["test"]} == pytest.approx(expected["test"], abs=0.01)
