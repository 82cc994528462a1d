"""Session fixtures: small image directories, and runs trained on them."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from erasing_app.cli import main
from tests.helpers.dataset_writers import write_class_directories, write_masks

CLASSES = ("=cat", "dög", "猫")
TINY_ARGS = [
    "--model.arch",
    "test_resnet",
    "--data.size",
    "32",
    "--data.batch_size",
    "8",
    "--trainer.precision",
    "32-true",
]


@pytest.fixture(scope="session")
def timm_weights_path(tmp_path_factory):
    """A file of weights for timm's smallest ResNet."""
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    torch.manual_seed(1)
    save_file(timm.create_model("test_resnet").state_dict(), path)
    return path


@pytest.fixture(scope="session")
def classification_root(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("photos"), CLASSES, 60, (3, 36, 44))


@pytest.fixture(scope="session")
def classification_run(tmp_path_factory, classification_root, timm_weights_path):
    """A finished run of the `directory` preset."""
    run = tmp_path_factory.mktemp("labeller")
    flags = ["--model.weights", timm_weights_path, "--model.freeze", 2, "--model.body_lr", 1, "--model.lr", 0.01]
    flags += ["--data.root", classification_root, "--run_dir", run, "--trainer.max_steps", 40]
    main(["fit", "-c", "folder", "-c", "without/erasing", *TINY_ARGS, *map(str, flags)])
    return run


@pytest.fixture(scope="session")
def segmentation_root(tmp_path_factory):
    return write_masks(tmp_path_factory.mktemp("scenes"), 30, classes=3)


@pytest.fixture(scope="session")
def segmentation_run(tmp_path_factory, segmentation_root, timm_weights_path):
    """A finished run of the `folder-segmentation` preset."""
    run = tmp_path_factory.mktemp("segmenter")
    flags = [
        "--model.weights",
        timm_weights_path,
        "--model.lr",
        0.02,
        "--data.root",
        segmentation_root,
        "--run_dir",
        run,
    ]
    flags += ["--trainer.max_steps", 40, "--data.classes", "[ground, green, blue]"]
    main(["fit", "-c", "folder-segmentation", "-c", "without/erasing", *TINY_ARGS, *map(str, flags)])
    return run
