import shlex
import shutil

import pytest
import torch

from erasing_app.cli import main
from erasing_app.runs.directory import RunDirectory
from tests.helpers.runs import ALL_FEATURES_ARGS

FIT_COMMAND = "fit -c fashion-mnist --data.root tiny --run_dir new"
INVALID_COMMANDS = {
    "unknown command": ("fti", "Did you mean 'fit'"),
    "no preset": ("fit", "-c cifar10"),
    "preset without -c": ("fit -c cifar10 with/erasing", "needs -c"),
    "unknown preset": ("fit -c cifar-10", "Did you mean 'cifar10'"),
    "missing file": ("fit -c custom.yaml", "no file custom.yaml"),
    "unknown flag": (f"{FIT_COMMAND} --model.lrr 1", "Did you mean '--model.lr'"),
    "flag without a close match": (f"{FIT_COMMAND} --out here", "'--out'. See --help."),
    "abbreviated flag": (f"{FIT_COMMAND} --trainer.max_epoch 1", "Did you mean '--trainer.max_epochs'"),
    "unknown key": (f"{FIT_COMMAND} -c typo.yaml", "Did you mean '--data.padding'"),
    "repeated key": (f"{FIT_COMMAND} -c duplicate.yaml", "line 3: 'lr' is set twice"),
    "wrong type": (
        f"{FIT_COMMAND} --data.batch_size many",
        "--data.batch_size many is not valid:\n  Expected an integer",
    ),
    "wrong choice": (f"{FIT_COMMAND} --model.optimizer lion", "one of 'sgd', 'adam', 'adamw', 'muon'"),
    "flag without a value": (f"{FIT_COMMAND} --model.lr", "--model.lr needs a value"),
    "two values": (f"{FIT_COMMAND} --model.lr 1 2", "Unexpected argument '2'"),
    "scalar for a group": (f"{FIT_COMMAND} --trainer 3", "--trainer must be a mapping"),
    "unknown flag expected_paths a class change": (
        f"{FIT_COMMAND} --model.lrr 1 --model Segmentation",
        "'--model.lrr'",
    ),
    "empty value": (f"{FIT_COMMAND} -c empty.yaml", "--model.schedule is empty"),
    "null in a feature": (f"{FIT_COMMAND} -c with/selection --selection.share null", "--selection.share is empty"),
    "no interval": (f"{FIT_COMMAND} --trainer.val_check_interval 0", "must be > 0, got 0"),
    "out of range": (f"{FIT_COMMAND} --data.erasing.p 50", "[0, 1], got 50"),
    "negative learning rate": (f"{FIT_COMMAND} --model.lr -1", "--model.lr"),
    "no length": (f"{FIT_COMMAND} --trainer.max_epochs 0", "must be >= 1, got 0"),
    "override preset alone": ("fit -c with/erasing", "-c cifar10 -c with/erasing"),
    "override file alone": ("fit -c empty.yaml --data.root tiny", "-c cifar10 -c empty.yaml"),
    "no space after a colon": (f"{FIT_COMMAND} -c unspaced.yaml", "unspaced.yaml: under trainer, put a space"),
    "mirror without flips": ("fit -c fashion-mnist-fast --data.root tiny --data.flip false", "mirror false"),
    "timm's spelling": (f"{FIT_COMMAND} --model.arch resnet-50", "Did you mean 'resnet50'"),
    "feature that is off": (f"{FIT_COMMAND} -c without/erasing --data.erasing.p 0.3", "--data.erasing is off"),
    "fill for other data": (f"{FIT_COMMAND} --data.erasing.fill [1,2,3]", "1 channels"),
    "missing data": (f"{FIT_COMMAND} --data.root nowhere", "nowhere is not a directory"),
    "truncated data": (f"{FIT_COMMAND} --data.root truncated", "train-images-idx3-ubyte.gz"),
    "wrong data": ("fit -c cifar10 --data.root tiny --run_dir new", "no cifar10 under"),
    "validation too large": (f"{FIT_COMMAND} --data.val_size 200", "leaves none"),
    "unknown network": (f"{FIT_COMMAND} --model.arch resnet20", "Did you mean 'resnet-20'"),
    "network for masks": (f"{FIT_COMMAND} --model.arch unet", "unet"),
    "network for larger images": (f"{FIT_COMMAND} --model.arch swift --model.arch_options.stages 6", "or more"),
    "missing GPUs": (f"{FIT_COMMAND} --trainer.accelerator cuda --trainer.devices 64", "do not work here"),
    "too many processes": (f"{FIT_COMMAND} --trainer.accelerator cpu --trainer.devices 4096", "CPU cores"),
    "indivisible batch": (f"{FIT_COMMAND} --trainer.accelerator cpu --trainer.devices 3", "126 or 129"),
    "more devices than images": (
        f"{FIT_COMMAND} --trainer.accelerator cpu --trainer.devices 2 --data.val_size 1",
        "Use fewer",
    ),
    "unwritable run directory": (f"{FIT_COMMAND} --run_dir typo.yaml/run", "Cannot create the directory"),
    "user's directory": (f"{FIT_COMMAND} --run_dir project", "is not a recorded output"),
    "test without a checkpoint": ("test -c fashion-mnist", "--ckpt_path"),
    "no such run": ("test --ckpt_path runs/none", "no run directory"),
    "directory that is no run": ("test --ckpt_path tiny", "holds no checkpoint"),
    "text as a checkpoint": ("test --ckpt_path typo.yaml", "not an erasing-app checkpoint"),
    "bare weights as a checkpoint": ("test --ckpt_path bare.ckpt", "did not write it"),
    "truncated checkpoint": ("test --ckpt_path truncated.ckpt", "truncated"),
    "another network": ("test --ckpt_path run --model.arch_options.hidden 3", "do not fit"),
    "unwritable scores": ("test --ckpt_path run --out tiny", "it is a directory"),
    "user's labels": ("predict --ckpt_path run --images run/curves.png", "is not a recorded output"),
    "unwritable preview": ("preview -c mnist --data.root tiny --out typo.yaml/grid.png", "Cannot create"),
}


@pytest.fixture(scope="module")
def invalid_input_directory(tiny_mnist_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("invalid_input_directory")
    shutil.copytree(tiny_mnist_root, directory / "tiny")
    images = shutil.copytree(tiny_mnist_root, directory / "truncated") / "train-images-idx3-ubyte.gz"
    images.write_bytes(images.read_bytes()[:5000])
    (directory / "typo.yaml").write_text("data:\n  init_args:\n    paddding: 2\n")
    (directory / "duplicate.yaml").write_text("model:\n  lr: 1\n  lr: 2\n")
    (directory / "empty.yaml").write_text("model:\n  init_args:\n    schedule:\n")
    (directory / "unspaced.yaml").write_text("trainer:\n  max_steps:2\n")
    (directory / "labels.csv").write_text("file,label\n")
    (directory / "project").mkdir()
    (directory / "project/config.yaml").write_text("custom: true\n")
    torch.save({"weight": torch.zeros(1)}, directory / "bare.ckpt")
    main(["fit", *ALL_FEATURES_ARGS, f"--data.root={tiny_mnist_root}", f"--run_dir={directory / 'run'}"])
    (directory / "truncated.ckpt").write_bytes(RunDirectory(directory / "run").last_checkpoint_path.read_bytes()[:9000])
    return directory


@pytest.mark.parametrize("case", INVALID_COMMANDS)
def test_invalid_input_prints_short_error_and_writes_nothing(cli, invalid_input_directory, monkeypatch, case):
    monkeypatch.chdir(invalid_input_directory)
    expected_paths = set(invalid_input_directory.rglob("*"))
    command, expected_message = INVALID_COMMANDS[case]
    error = cli(*shlex.split(command), status=2).err
    assert expected_message in error
    assert error.count("\n") <= 4
    assert set(invalid_input_directory.rglob("*")) == expected_paths


def test_internal_error_propagates(cli, invalid_input_directory, monkeypatch):
    monkeypatch.chdir(invalid_input_directory)
    monkeypatch.setattr("erasing_app.datamodules.builtin.load_builtin_dataset", lambda *arguments: int("internal"))
    with pytest.raises(ValueError, match="internal"):
        cli(*shlex.split(FIT_COMMAND))
