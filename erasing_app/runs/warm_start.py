"""Initializing a network with the weights of an earlier run."""

from collections.abc import Collection, Sequence
from pathlib import Path

from torch import nn

from erasing_app.errors import UserError, check_argument
from erasing_app.networks.head_transfer import describe_head_transfer, select_head_weights_by_class
from erasing_app.runs.checkpoint import METADATA_KEY, read_checkpoint
from erasing_app.runs.directory import find_checkpoint


def is_run_path(path: Path) -> bool:
    return path.is_dir() or path.suffix == ".ckpt"


def load_weights_from_run(path: Path, task: nn.Module, arch: str, classes: Sequence[str], head: Collection[str]) -> str:
    """Load the weights of the run at `path` into `task`. The rows of the `head` parameters are matched by class name.

    Returns:
        A sentence that states whether the head was kept or replaced.
    """
    checkpoint = read_checkpoint(find_checkpoint(path))
    source_state = checkpoint["state_dict"]
    target_state = task.state_dict()
    metadata = checkpoint[METADATA_KEY]
    try:
        source_arch = str(metadata["settings"]["model"]["init_args"]["arch"])
        source_classes = list(metadata["spec"]["classes"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} does not record its network. Pass another run in --model.weights.") from error
    check_argument(
        source_arch.partition(".")[0] == arch.partition(".")[0],
        f"{path} holds the weights of {source_arch}, not of {arch}. Add --model.arch {source_arch}.",
    )
    description = describe_head_transfer(source_classes, classes)
    try:
        if source_classes != list(classes):
            if all(
                (len(source_state[key]), len(target_state[key])) == (len(source_classes), len(classes)) for key in head
            ):
                source_state = source_state | {
                    key: select_head_weights_by_class(source_state[key], source_classes, classes) for key in head
                }
            else:
                source_state = source_state | {key: target_state[key] for key in head}
                description = "The head was replaced: the run has other classes."
        task.load_state_dict(source_state)
    except (KeyError, TypeError, RuntimeError) as error:
        remedy = "Use the task, --model.arch_options and image shape of that run."
        raise UserError(f"The weights in {path} do not fit this network. {remedy}") from error
    return description if head else "The head was kept: it does not depend on the classes."
