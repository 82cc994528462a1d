"""The `--help` of the commands that accept Lightning's settings. It lists the common flags and imports no PyTorch."""

from collections.abc import Iterable
from textwrap import fill
from typing import NamedTuple

from erasing_app.settings.presets import is_override_preset, list_presets

_LINE_WIDTH = 80
_FLAG_WIDTH = 28


class CommandHelp(NamedTuple):
    """The content of a help page. `flags` maps a flag and its placeholder to a description."""

    usage: str
    description: str
    flags: dict[str, str]
    example: str


_CONFIG_FLAG = {"-c, --config NAME": "A preset or YAML file; later ones take priority."}
_ROOT_FLAG = {"--data.root DIR": "The dataset directory. It is only read."}
_OVERWRITE_FLAG = {"--overwrite": "Replace files that are not unmodified outputs."}
_RUN_FLAGS = {
    "--ckpt_path RUN": "A run directory, or a checkpoint in one.",
    "--trust CLASS ...": "External classes that the run may instantiate.",
}
_DEVICE_FLAGS = {
    "--trainer.accelerator NAME": "cpu or gpu. Default: a GPU if there is one.",
    "--trainer.devices N": "The number of GPUs, or of CPU processes.",
}
_HELP_FLAGS = {
    "--print_config": "Print every setting and its value, and exit.",
    "--help-all": "List all flags, including every --trainer.* flag.",
    "--data.help CLASS": "List the --data.* flags (CLASS: Folder, ...).",
    "--model.help CLASS": "List the --model.* flags (Classification, ...).",
}


def _create_evaluation_help(command: str, split: str) -> CommandHelp:
    return CommandHelp(
        "--ckpt_path RUN [flags]",
        f"Score a run on its {split} data. Flags override the run's stored settings.",
        _RUN_FLAGS | _ROOT_FLAG | {"--out FILE": "A JSON file for the scores."} | _OVERWRITE_FLAG | _DEVICE_FLAGS,
        f"erasing-app {command} --ckpt_path runs/erased --out scores.json",
    )


COMMAND_HELP = {
    "fit": CommandHelp(
        "-c PRESET [-c OVERRIDE ...] [flags]",
        "Train a model, then test it. If --run_dir holds an unfinished run, resume it.",
        {
            **_CONFIG_FLAG,
            "--run_dir DIR": "The run directory. Default: a new one in runs/.",
            **_OVERWRITE_FLAG,
            **_ROOT_FLAG,
            "--data.size N": 'The input size: a side, or "[height, width]".',
            "--data.batch_size N": "The batch size, summed over all devices.",
            "--data.val_size N": "The count or fraction of validation images.",
            "--data.erasing.p P": "The probability that an image is erased.",
            "--model.arch NAME": "The network: resnet-20, swift, a timm name, ...",
            "--model.weights PATH": "Initial weights: a run or a weights file.",
            "--model.lr RATE": "The learning rate.",
            "--trainer.max_epochs N": "The length in epochs; replaces the preset's.",
            "--trainer.max_steps N": "The length in steps; replaces the preset's.",
            **_DEVICE_FLAGS,
            "--seed_everything N": "The random seed. Default: 0.",
        },
        "erasing-app fit -c folder -c with/robust --data.root images --run_dir runs/new",
    ),
    "validate": _create_evaluation_help("validate", "validation"),
    "test": _create_evaluation_help("test", "test"),
    "predict": CommandHelp(
        "--ckpt_path RUN --images PATH ... [flags]",
        "Classify, segment, detect or retrieve images with a trained model. The training data is not needed.",
        {
            **_RUN_FLAGS,
            "--images PATH ...": "Image files, or directories to search.",
            "--out PATH": "Default: labels.csv, boxes.csv, matches.csv, or the directory predicted-masks.",
            **_OVERWRITE_FLAG,
            "--top_k N": "The labels (1) or matches (10) for each image.",
            "--min_confidence P": "The minimum confidence of a box. Default: 0.5.",
            "--gallery PATH ...": "For re-identification, the images to search.",
            "--draw DIR": "A directory for images of the boxes or matches.",
            **_DEVICE_FLAGS,
        },
        "erasing-app predict --ckpt_path runs/new --images new-images --out labels.csv",
    ),
    "preview": CommandHelp(
        "(-c PRESET | --ckpt_path RUN) [flags]",
        "Save an image grid of the first training samples, exactly as the network receives them. With --ckpt_path, "
        "show the hardest and the easiest samples of a package for that run's model.",
        {
            **_CONFIG_FLAG,
            **_RUN_FLAGS,
            **_ROOT_FLAG,
            "--out FILE": "The image to write. Default: preview.png.",
            "--count N": "The sample count. Default: 48, or 16 with boxes.",
            **_OVERWRITE_FLAG,
        },
        "erasing-app preview -c folder -c with/robust --data.root images",
    ),
}


def format_help(command: str) -> str:
    """Return the help page of `command`, a key of `COMMAND_HELP`."""
    usage, description, flags, example = COMMAND_HELP[command]
    sections = [f"usage: erasing-app {command} {usage}", fill(description, _LINE_WIDTH)]
    if _CONFIG_FLAG.keys() <= flags.keys():
        names = list_presets()
        base_names = [name for name in names if not is_override_preset(name)]
        sections.append(f"presets (`erasing-app presets` describes them):\n{_format_names(base_names)}")
        sections.append(f"override presets:\n{_format_names(filter(is_override_preset, names))}")
    sections.append(f"common flags:\n{_format_flag_help(flags)}")
    sections.append(f"more help:\n{_format_flag_help(_HELP_FLAGS)}")
    sections.append(f"example:\n  {example}")
    return "\n\n".join(sections)


def _format_names(names: Iterable[str]) -> str:
    return fill(", ".join(names), _LINE_WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _format_flag_help(flags: dict[str, str]) -> str:
    indent = " " * (_FLAG_WIDTH + 2)
    return "\n".join(
        fill(description, _LINE_WIDTH, initial_indent=f"  {flag:<{_FLAG_WIDTH}}", subsequent_indent=indent)
        for flag, description in flags.items()
    )
