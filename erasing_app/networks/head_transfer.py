"""Keep the rows of a loaded classifier head for the classes that have the same name in the new data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from erasing_app.errors import UserError, check_argument
from erasing_app.networks import timm_models


def read_class_names(path: Path) -> list[str]:
    """Read the file given as `weights_classes`: one class name on each line, in the order of the head's outputs."""
    try:
        names = [line.strip() for line in path.read_text(encoding="utf-8-sig").strip().splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read --model.weights_classes {path} as UTF-8 text: {error}.") from error
    check_argument(names and all(names), f"--model.weights_classes {path} must have one class name on each line.")
    name, count = Counter(names).most_common(1)[0]
    check_argument(count == 1, f"--model.weights_classes {path} lists the class {name!r} {count} times.")
    return names


def select_head_weights_by_class(source: Tensor, source_classes: Sequence[str], classes: Sequence[str]) -> Tensor:
    """Return the row of `source` for each name in `classes`, and zeros for a name that `source_classes` lacks."""
    rows = dict(zip(source_classes, source, strict=True))
    zeros = torch.zeros_like(source[0])
    return torch.stack([rows.get(name, zeros) for name in classes])


def describe_head_transfer(source_classes: Sequence[str], classes: Sequence[str]) -> str:
    """Return a sentence that states for how many of `classes` the head was kept."""
    kept_count = len(set(source_classes) & set(classes))
    if not kept_count:
        return "The head was replaced: none of its class names is in this data."
    if kept_count == len(classes):
        return f"The head was kept for all {kept_count:,} classes, matched by name."
    return f"The head was kept for {kept_count:,} of {len(classes):,} classes, matched by name; the rest start at zero."


def transfer_head(
    network: timm_models.TimmModel,
    source_head: Mapping[str, Tensor],
    classes: Sequence[str],
    weights_path: Path | None,
    source_classes: Sequence[str] | None,
) -> str:
    """Copy the rows of `source_head` into `network` by class name, and return a sentence that states the result.

    Args:
        network: A classifier whose output layers are zero.
        source_head: The output layers of the loaded weights, by parameter name. Empty if they have none.
        classes: The class names of the data.
        weights_path: The weights file, or `None` for published weights.
        source_classes: The class names of `source_head`, if the user gave them.
    """
    row_count = len(next(iter(source_head.values()), ()))
    if source_classes is not None:
        check_argument(
            len(source_classes) == row_count,
            f"--model.weights_classes lists {len(source_classes)} classes, "
            f"but the head in {weights_path} has {row_count} outputs.",
        )
        check_argument(
            set(source_classes) & set(classes),
            f"No class in --model.weights_classes (such as {source_classes[0]!r}) is a class of the data "
            f"(such as {classes[0]!r}). Correct the names, or omit the flag to replace the head.",
        )
    elif not row_count:
        return "The weights have no head: a new one starts at zero."
    else:
        source_classes = timm_models.find_pretrained_wordnet_ids(network.name)
        # A file does not name its classes. Only ImageNet's own class list identifies them, by its size.
        is_identified = weights_path is None or tuple(classes) == source_classes
        if len(source_classes) != row_count or not is_identified:
            remedy = " To keep it, list its class names in --model.weights_classes FILE." if weights_path else ""
            return f"The head was replaced: the names of its {row_count:,} classes are unknown.{remedy}"
    rows = {name: select_head_weights_by_class(tensor, source_classes, classes) for name, tensor in source_head.items()}
    network.model.load_state_dict(network.model.state_dict() | rows)
    return describe_head_transfer(source_classes, classes)
