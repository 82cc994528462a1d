import shlex

import pytest
import yaml

from erasing_app.engine import ErasingAppCLI
from erasing_app.settings.comparison import flatten_settings
from erasing_app.settings.presets import is_override_preset, list_presets


def print_config(cli, *arguments):
    return yaml.safe_load(cli("fit", *arguments, "--print_config").out)


def parse_settings(arguments):
    return flatten_settings(ErasingAppCLI("fit", None, shlex.split(arguments), lambda parser: None).settings)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--model.arch maxout", {"kernels2": 40}),
        ("--model.arch=resnet-20", None),
        ("--model.arch_options.width 16 --model.arch swift", {"width": 16}),
    ],
)
def test_arch_flag_removes_preset_options_of_other_network(cli, flags, options):
    settings = print_config(cli, "-c", "hands", *flags.split())
    assert settings["model"]["init_args"]["arch_options"] == options


BASE_PRESET_BY_VARIANT = {
    "with/voc2012": "voc",
    **dict.fromkeys(["with/ide", "with/trinet", "with/svdnet"], "market1501"),
    **dict.fromkeys(["with/duke", "with/cuhk03-labeled", "with/cuhk03-detected"], "market1501"),
}


@pytest.mark.parametrize(("override", "preset"), BASE_PRESET_BY_VARIANT.items())
def test_variant_preset_is_idempotent(cli, override, preset):
    once = print_config(cli, "-c", preset, "-c", override)
    assert print_config(cli, "-c", preset, "-c", override, "-c", override) == once
    assert (once == print_config(cli, "-c", preset)) == (override == "with/ide")


@pytest.mark.parametrize(
    "override", [name for name in list_presets() if is_override_preset(name) and name not in BASE_PRESET_BY_VARIANT]
)
def test_override_preset_replaces_feature_and_is_idempotent(cli, override):
    base_arguments = ["-c", "mnist", "-c", "with/erasing", "--data.erasing.count=3", "--data.generation.rotate=9"]
    once = print_config(cli, *base_arguments, "--selection.skip=0.2", "-c", override)
    assert print_config(cli, *base_arguments, "--selection.skip=0.2", "-c", override, "-c", override) == once
    key = "erasing" if override.endswith(("erasing", "robust", "ire", "ore")) else override.partition("/")[2]
    expected = print_config(cli, "-c", "cifar10", "-c", override)
    assert (once | once["data"]["init_args"])[key] == (expected | expected["data"]["init_args"])[key]
    assert ((once | once["data"]["init_args"])[key] is None) == override.startswith("without/")


def test_length_flag_clears_other_length(cli):
    steps = print_config(cli, "-c", "cifar10", "--trainer.max_steps=7")["trainer"]
    epochs = print_config(cli, "-c", "mnist", "--trainer.max_epochs", 2)["trainer"]
    assert [(length["max_epochs"], length["max_steps"]) for length in (steps, epochs)] == [(None, 7), (2, -1)]


def test_flags_before_base_preset_override_it(cli):
    flags = ["--data.root", "images", "--trainer.max_steps=7"]
    assert print_config(cli, *flags, "-c", "cifar10") == print_config(cli, "-c", "cifar10", *flags)


def test_fast_preset_accepts_other_network(cli):
    flags = ["-c", "fashion-mnist-fast", "--model.arch=resnet-20", "--model.arch_options", "{}"]
    assert not print_config(cli, *flags)["model"]["init_args"]["arch_options"]


def test_presets_command_prints_equivalent_file(cli, tmp_path):
    listing = cli("presets").out
    assert all(f"  {name} " in listing for name in list_presets())
    (tmp_path / "custom.yaml").write_text(cli("presets", "cifar100").out)
    assert print_config(cli, "-c", tmp_path / "custom.yaml") == print_config(cli, "-c", "cifar100")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-c folder --model.arch resnet18", {"data.arch": "resnet18"}),
        ("-c folder --data.arch resnet18 --model.arch swift", {"data.arch": "swift"}),
        ("-c cifar10 --trainer.max_epochs 3 --trainer.max_steps 5", {"trainer.max_epochs": 3, "trainer.max_steps": 5}),
        ("-c cifar10 --data.erasing.p 0.1 --data.erasing RobustErasing", {"data.erasing.p": 0.1}),
        ("-c folder --data MNIST", {"data.batch_size": 32, "data.class_path": "erasing_app.datamodules.MNIST"}),
        ("-c cifar10 --data.erasing '{p: 0.1}'", {"data.erasing.p": 0.1, "data.erasing.area": [0.02, 0.4]}),
        ("-c cifar10 --data.generation.rotate 9 --model.lr=1e-3", {"data.generation.rotate": 9, "model.lr": 0.001}),
        (
            "-c hands --model.arch_options '{hidden: 8}' --model.init_args.arch_options.dropout 0.5",
            {"model.arch_options.hidden": 8, "model.arch_options.dropout": 0.5, "model.arch_options.kernels2": None},
        ),
        ("-c mnist --selection null --data.generation=null", {"selection.share": None, "data.generation.zoom": None}),
    ],
)
def test_flags_override_preset(arguments, expected):
    settings = parse_settings(arguments)
    assert {key: settings.get(key) for key in expected} == expected


def test_batch_limits_distinguish_count_from_fraction():
    settings = parse_settings("-c mnist --trainer.limit_val_batches 1 --trainer.limit_test_batches 1.0")
    assert [type(settings[f"trainer.limit_{split}_batches"]) for split in ("val", "test")] == [int, float]


def test_plus_suffix_appends_callback():
    callbacks = parse_settings(
        "-c mnist --trainer.callbacks+=LearningRateMonitor --trainer.callbacks+=EarlyStopping "
        "--trainer.callbacks.monitor val/error"
    )["trainer.callbacks"]
    assert [item["class_path"].rpartition(".")[2] for item in callbacks] == ["LearningRateMonitor", "EarlyStopping"]
    assert callbacks[1]["init_args"]["monitor"] == "val/error"


def test_files_and_flags_apply_in_order(tmp_path):
    path = tmp_path / "overrides.yaml"
    path.write_text("model: {lr: 0.2, momentum: 0.3}\ndata.batch_size: 7\n")
    settings = parse_settings(f"-c cifar10 --model.lr 0.5 -c {shlex.quote(str(path))} --model.momentum 0.6")
    assert [settings[key] for key in ("model.lr", "model.momentum", "data.batch_size")] == [0.2, 0.6, 7]
