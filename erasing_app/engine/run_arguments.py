"""Parsing the command line of a command that starts from a stored run."""

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_warn

from erasing_app.datamodules.image_files import parse_intensity_range
from erasing_app.engine.lightning_cli import ErasingAppCLI
from erasing_app.engine.pretrained_model import open_run_or_pretrained_model
from erasing_app.engine.trained_run import Trained
from erasing_app.errors import UserError, check_argument
from erasing_app.settings.command_line import get_flag_values, is_help_option, split_options
from erasing_app.settings.comparison import diff_settings

RECORDED_SETTINGS = ("val_size", "test_size", "mean", "std")


def add_run_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--ckpt_path", help="A run directory, or a checkpoint in one.")
    parser.add_argument(
        "--trust", nargs="+", default=[], metavar="CLASS", help="External classes that the run may instantiate."
    )


def parse_run_arguments(
    command: str,
    description: str | None,
    arguments: Sequence[str],
    add_command_flags: Callable[[LightningArgumentParser], None],
) -> tuple[ErasingAppCLI, Trained]:
    """Return the settings of the run that `--ckpt_path` names, overridden by `arguments`, and that run."""

    def add_flags(parser: LightningArgumentParser) -> None:
        add_run_flags(parser)
        add_command_flags(parser)

    options = split_options(arguments)
    checkpoint_paths = get_flag_values(options, "--ckpt_path")
    if not any(checkpoint_paths):
        if any(map(is_help_option, options)):
            ErasingAppCLI(command, description, arguments, add_flags)  # prints the help and exits
        raise UserError(f"`{command}` needs a trained model. Add --ckpt_path with the directory that `fit` wrote.")
    run = open_run_or_pretrained_model(checkpoint_paths[-1], get_flag_values(options, "--trust"))
    stored_settings = {"seed_everything": run.seed, "model": run.config["model"], "data": run.config["data"]}
    cli = ErasingAppCLI(command, description, arguments, add_flags, stored_settings)
    _apply_recorded_settings(cli, run)
    return cli, run


def _apply_recorded_settings(cli: ErasingAppCLI, run: Trained) -> None:
    """Reconcile the `--data.*` flags with what `fit` recorded. Only the crop and the intensity range can change."""
    changes = diff_settings({"data": run.config["data"]}, {"data": cli.settings["data"]})
    for name, recorded in (("size", run.spec.size), ("shorter", run.spec.shorter)):
        if f"data.{name}" in changes:
            check_argument(
                set(np.atleast_1d(changes[f"data.{name}"][1])) == set(np.atleast_1d(np.array(recorded))),
                f"{run.path} was trained on {name} {recorded}. Remove --data.{name}.",
            )
    if "data.crop" in changes and (crop := changes["data.crop"][1]) is not None:
        run.run_data.spec = replace(run.run_data.spec, crop=None if crop == "stretch" else crop)
    if "data.intensity_range" in changes and (setting := changes["data.intensity_range"][1]) is not None:
        run.run_data.spec = replace(run.run_data.spec, intensity_ranges=parse_intensity_range(setting))
    for name in RECORDED_SETTINGS:
        if f"data.{name}" in changes:
            cli.config[f"data.init_args.{name}"] = changes[f"data.{name}"][0]
            rank_zero_warn(f"--data.{name} is ignored: the run's recorded splits and normalization are used.")
