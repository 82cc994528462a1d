"""The mask encoding of a stored run, for its own data or for another directory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from erasing_app.datasets.formats.masks.blending import select_mask_rounding_values
from erasing_app.datasets.formats.masks.encoding import MaskEncoding, format_mask_values
from erasing_app.datasets.formats.masks.format_1 import Format1Encoding, infer_format_1_encoding, inspect_format_1_mask
from erasing_app.datasets.formats.masks.inference import MaskOptions, infer_mask_encoding
from erasing_app.datasets.formats.masks.reading import (
    TRANSPARENT,
    are_values_class_indices,
    format_mask_value,
    parse_mask_value,
)
from erasing_app.datasets.indexing.inspection import FileMetadata, inspect_files
from erasing_app.errors import check_argument
from erasing_app.structures.batch import IGNORE_INDEX

FORMAT_1_KEY = "format_1_indices"


def restore_mask_encoding(recorded: Mapping[str, Any], options: MaskOptions) -> MaskEncoding:
    """Return the `recorded` encoding. `options` may add an ignored value that has no class in it."""
    encoding = MaskEncoding.from_json(recorded)
    for value in options.ignored_values:
        check_argument(
            encoding.indices.get(value, IGNORE_INDEX) == IGNORE_INDEX,
            f"--data.ignore {format_mask_value(value)} is a class of the run. {encoding.describe()}",
        )
    check_argument(
        not options.classes or tuple(options.classes) == encoding.classes,
        f"--data.classes must be the run's classes, got {options.classes}. {encoding.describe()}",
    )
    encoding = replace(encoding, indices=encoding.indices | dict.fromkeys(options.ignored_values, IGNORE_INDEX))
    if options.palette == "index":
        return replace(encoding, palette_mode="index", color_indices=None)
    return encoding


def restore_format_1_encoding(
    root: Path, mask_names: Sequence[str], classes: tuple[str, ...], options: MaskOptions, recorded: Mapping[str, Any]
) -> Format1Encoding:
    """Return the encoding that a format 1 run with `classes` used for its own data under `root`."""
    metadata = inspect_files(root, mask_names, inspect_format_1_mask)
    value_lists = [mask["values"] for mask in metadata.values()]
    if recorded:
        encoding = Format1Encoding(
            classes, dict(recorded[FORMAT_1_KEY]), "The masks are read as in the run's first version."
        )
    else:
        encoding = infer_format_1_encoding(value_lists, options.classes, min(options.ignored_values, default=None))
    unknown_values = set().union(*value_lists) - set(encoding.indices)
    check_argument(
        encoding.classes == classes and not unknown_values,
        f"The masks under {root} have changed since the run: they have the values "
        f"{format_mask_values(set().union(*value_lists))}, and the run has the classes {', '.join(classes[:20])}.",
    )
    return encoding


def derive_format_1_encoding(
    masks: Mapping[str, FileMetadata], classes: tuple[str, ...], options: MaskOptions
) -> MaskEncoding:
    """Return the encoding of `masks`, which a format 1 run was not trained on, from the run's `classes`."""
    values = [value for value in map(parse_mask_value, classes) if value is not None]
    if options.classes or len(values) < len(classes):
        # The class names are not values. Their count and order must fit the masks.
        encoding = infer_mask_encoding(masks, replace(options, classes=classes), min_value_count=1)
        present = set().union(*encoding.list_class_values_by_mask(masks)[0].values())
        check_argument(
            len(classes) == 2 or 0 in present or len(present) >= len(classes),
            f"The masks have only the values {format_mask_values(present)}, "
            "and a format 1 run does not record whether its "
            "classes start at value 0 or 1. Add a mask that has the first class.",
        )
        return encoding
    indices = {value: index for index, value in enumerate(values)} | dict.fromkeys(options.ignored_values, IGNORE_INDEX)
    if 0 in indices:
        indices[TRANSPARENT] = indices[0]
    if not are_values_class_indices(values):
        return MaskEncoding(classes, indices, blend_targets=select_mask_rounding_values((), indices))
    return MaskEncoding(classes, {255: IGNORE_INDEX} | indices, options.palette or "index")
