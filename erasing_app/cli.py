"""The `erasing-app` command. It imports PyTorch only for a subcommand that needs it."""

import sys
from importlib import import_module

from erasing_app.commands.short_help import COMMAND_HELP, format_help
from erasing_app.errors import RunAbortedError, UserError, create_unknown_name_error
from erasing_app.runtime.signals import exit_on_signals, handle_signals, raise_system_exit
from erasing_app.runtime.startup import import_command_module, skip_interpreter_teardown

COMMANDS = {
    "fit": "Train a model, or resume an unfinished run; then test it",
    "validate": "Score a run on its validation data",
    "test": "Score a run on its test data",
    "predict": "Classify, segment, detect or retrieve images with a run",
    "occlusion": "Compare runs on occluded images, and write a report",
    "preview": "Save an image grid of the network's training inputs",
    "export": "Write a run's model as ONNX or torch.export, and verify it",
    "sweep": "Run a grid of settings over seeds, such as a paper's table",
    "presets": "List the presets and sweeps, or print one to edit",
}

HELP_TEMPLATE = """\
usage: erasing-app COMMAND [flags]

Train image models that are robust to occlusion, and measure that robustness.

commands:
{commands}

examples:
  erasing-app fit -c fashion-mnist-fast --run_dir runs/erased
  erasing-app fit -c fashion-mnist-fast -c without/erasing --run_dir runs/plain
  erasing-app occlusion runs/plain runs/erased --out report

`erasing-app COMMAND --help` lists a command's flags."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Invalid input exits with status 2 and a short message; a bug keeps its traceback.

    Args:
        arguments: The command line. If None, it is `sys.argv`, and a signal ends the process instead of raising
            `SystemExit`.
    """
    try:
        with exit_on_signals() if arguments is None else handle_signals(raise_system_exit):
            _dispatch_command(*((sys.argv[1:] if arguments is None else arguments) or ["--help"]))
    except (UserError, RunAbortedError) as error:
        if str(error):
            print(f"erasing-app: {error}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, RunAbortedError) else 2)


def run_process() -> None:
    """Run the command in `sys.argv`, as the whole work of this process."""
    with skip_interpreter_teardown():
        main()


def _dispatch_command(name: str, *arguments: str) -> None:
    if name in ("-h", "--help"):
        print(
            HELP_TEMPLATE.format(
                commands="\n".join(f"  {command:<10} {summary}" for command, summary in COMMANDS.items())
            )
        )
    elif name == "--version":
        print(import_module("importlib.metadata").version("erasing-app"))
    elif name in COMMAND_HELP and {"-h", "--help"} & set(arguments):
        print(format_help(name))
    elif name in COMMANDS:
        command = import_command_module(f"erasing_app.commands.{name}")
        with import_module("erasing_app.datasets.pixel_limit").configure_pillow():
            command.main(list(arguments))
    else:
        raise create_unknown_name_error("command", name, COMMANDS)
