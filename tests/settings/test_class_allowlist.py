import os
import sys
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from erasing_app import Trained
from erasing_app.cli import main
from erasing_app.errors import UserError
from erasing_app.runs.checkpoint import METADATA_KEY
from erasing_app.runs.directory import RunDirectory
from tests.helpers.runs import ALL_FEATURES_ARGS

EXTERNAL_MODULE_SOURCE = "from erasing_app import RandomErasing\nclass CustomErasing(RandomErasing):\n    pass\n"
COMMANDS = [
    ["test", "--ckpt_path"],
    ["preview", "--ckpt_path"],
    ["predict", "--images", ".", "--ckpt_path"],
    ["export", "--ckpt_path"],
    ["occlusion"],
]


@pytest.fixture(scope="module")
def valid_run(tiny_mnist_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("valid_run")
    main(["fit", *ALL_FEATURES_ARGS, f"--data.root={tiny_mnist_root}", f"--run_dir={directory}"])
    return RunDirectory(directory)


@pytest.fixture
def modify_checkpoint(valid_run, tmp_path, monkeypatch):
    """Save the valid checkpoint with one value replaced, where the module `external` can be imported."""
    (tmp_path / "external.py").write_text(EXTERNAL_MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)

    def modify(path, value):
        checkpoint = torch.load(valid_run.last_checkpoint_path)
        node = checkpoint
        *parent_keys, leaf_key = path.split("/")
        for key in parent_keys:
            node = node[key]
        node[leaf_key] = value
        torch.save(checkpoint, tmp_path / "last.ckpt")
        return tmp_path

    yield modify
    sys.modules.pop("external", None)


class DirectoryCreatingPickle:
    def __reduce__(self):
        return os.mkdir, ("created",)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda arguments: arguments[0])
def test_commands_reject_pickled_code_and_external_classes(cli, modify_checkpoint, tmp_path, command):
    assert "could run code" in cli(*command, modify_checkpoint("epoch", DirectoryCreatingPickle()), status=2).err
    run = modify_checkpoint(f"{METADATA_KEY}/settings/data/init_args/erasing/class_path", "external.CustomErasing")
    assert "--trust external.CustomErasing" in cli(*command, run, status=2).err
    assert "external" not in sys.modules
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("model/class_path", "external.CustomErasing", "--trust external.CustomErasing"),
        ("model/class_path", "erasing_app.io.files.Path", "is not a subclass of Task"),
        ("model/dict_kwargs", {"arch": {"class_path": "external.CustomErasing"}}, "must have only a class_path"),
        ("model/init_args/spec", {"class_path": "external.CustomErasing"}, "--trust external.CustomErasing"),
        ("model/init_args/arch_options", {"class_path": "external.CustomErasing"}, "--trust external.CustomErasing"),
        ("data/init_args/erasing", "external.CustomErasing", "expected a mapping with a class_path"),
        (
            "data/init_args/generation",
            [{"class_path": "external.CustomErasing"}],
            "expected a mapping with a class_path",
        ),
        ("data/init_args/erasing.class_path", "external.CustomErasing", "has no setting 'erasing.class_path'"),
        ("data/erasing", {"class_path": "external.CustomErasing"}, "must have only a class_path"),
        ("data/init_args.erasing", "external.CustomErasing", "must have only a class_path"),
        ("data/init_args/erasing/init_args", "external.CustomErasing", "a mapping init_args"),
    ],
)
def test_validate_class_paths_rejects_external_class_at_any_key(cli, modify_checkpoint, path, value, message):
    run = modify_checkpoint(f"{METADATA_KEY}/settings/{path}", value)
    assert message in cli("test", "--ckpt_path", run, status=2).err
    assert "external" not in sys.modules


@pytest.mark.parametrize(
    "path", ["hyper_parameters", f"{METADATA_KEY}/settings/trainer/logger", f"{METADATA_KEY}/settings/selection"]
)
def test_test_command_ignores_training_only_settings(cli, modify_checkpoint, path):
    cli(
        "test",
        "--ckpt_path",
        modify_checkpoint(path, {"class_path": "external.CustomErasing", "_instantiator": "external.CustomErasing"}),
    )
    assert "external" not in sys.modules


def test_trust_flag_allows_external_class(cli, modify_checkpoint):
    run = modify_checkpoint(f"{METADATA_KEY}/settings/data/init_args/erasing/class_path", "external.CustomErasing")
    cli("test", "--ckpt_path", run, "--trust", "external.CustomErasing")
    assert type(Trained(run, ["external.CustomErasing"]).erasing_transform).__module__ == "external"


def test_read_checkpoint_rejects_later_format(cli, modify_checkpoint):
    assert "Upgrade" in cli("test", "--ckpt_path", modify_checkpoint(f"{METADATA_KEY}/format", 999), status=2).err


@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1, max_size=4))
def test_trained_rejects_damaged_checkpoint_or_loads_identical_weights(valid_run, changes):
    content = bytearray(valid_run.best_checkpoint_path.read_bytes())
    damaged_path = valid_run.path / "damaged.ckpt"
    for position, byte in changes:
        content[int(position * len(content))] = byte
    damaged_path.write_bytes(content)
    with suppress(UserError):
        torch.testing.assert_close(
            Trained(damaged_path).weights, Trained(valid_run.best_checkpoint_path).weights, rtol=0, atol=0
        )
