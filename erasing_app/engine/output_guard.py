"""Creating a command's output guard from the input paths in its flags and its runs."""

from argparse import ArgumentParser
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from erasing_app.engine.trained_run import Trained
from erasing_app.io.output_guard import OutputGuard
from erasing_app.settings.command_line import CONFIG_FLAGS, get_flag_values, split_options
from erasing_app.settings.comparison import flatten_settings

_PATH_SETTINGS = ("root", "weights", "cutouts", "backgrounds", "photos", "labels", "classes")


def add_overwrite_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="Replace existing files that are not unmodified outputs. Inputs and the files of runs are never replaced.",
    )


def create_output_guard(
    overwrite: bool,
    arguments: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    runs: Iterable[Trained] = (),
) -> OutputGuard:
    """Create the guard of a command.

    Args:
        overwrite: The value of `--overwrite`.
        arguments: The command line, for its configuration files.
        settings: The parsed settings, for the data root, the weights and the other paths in them.
        runs: The runs that the command reads, for their checkpoints and the paths in their stored settings.
    """
    guard = OutputGuard(list_configured_paths(arguments, settings or {}), overwrite)
    for run in runs:
        guard.add_inputs([run.checkpoint_path, *list_configured_paths((), run.config)])
    return guard


def list_configured_paths(arguments: Sequence[str], settings: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the configuration files in `arguments` and the paths in `settings`. The latter need not exist."""
    for value in get_flag_values(split_options(arguments), *CONFIG_FLAGS):
        if (path := Path(value).expanduser()).is_file():
            yield path
    for key, value in flatten_settings(settings).items():
        if value and isinstance(value, str | Path) and key.rpartition(".")[2] in _PATH_SETTINGS:
            yield Path(value).expanduser()
