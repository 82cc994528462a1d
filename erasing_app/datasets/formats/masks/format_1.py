"""The mask decoding of format 1 runs, which store class names but no encoding.

A format 1 run reads its own data with these per-file rules, so that it sees the targets that it was trained on. New
runs use `MaskEncoding`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from erasing_app.datasets.formats.masks.reading import COLOR_FLAG, format_mask_value
from erasing_app.datasets.images import open_image
from erasing_app.datasets.indexing.inspection import FileMetadata
from erasing_app.errors import check_argument
from erasing_app.structures.batch import IGNORE_INDEX


def read_raw_mask_values(path: Path | str) -> np.ndarray:
    """Return a mask's values (H,W): palette indices, gray levels, or packed colors with `COLOR_FLAG` set."""
    image = open_image(path, None)
    if len(image.getbands()) == 1:
        values = np.asarray(image).astype(np.int32)
    else:
        red, green, blue, alpha = np.asarray(image.convert("RGBA")).astype(np.int32).transpose(2, 0, 1)
        values = np.where((red == green) & (green == blue), red, COLOR_FLAG | red << 16 | green << 8 | blue)
        if alpha.min() == 0:  # Painted on a transparent layer, perhaps in black.
            values = np.where(alpha < 128, 0, np.where(values == 0, 255, values))
    # JPEG ringing and soft brush edges add many grays to a black and white mask, but on few pixels.
    if image.mode != "P" and 224 <= values.max() <= 255 and len(np.unique(values)) > 8:
        is_intermediate = (values >= 32) & (values < 224)
        is_nearly_white = (values >= 224) & (values < 255)
        if is_intermediate.mean() < 0.2 and is_nearly_white.any():
            return np.where(values < 128, 0, 255)
    return values


def inspect_format_1_mask(path: Path) -> FileMetadata:
    """Return a mask's "size" and its distinct "values", truncated just above the maximum class count."""
    values = read_raw_mask_values(path)
    return {"size": list(values.shape), "values": np.unique(values)[: IGNORE_INDEX + 2].tolist()}


@dataclass(frozen=True)
class Format1Encoding:
    """The class names, the class index of each stored value, and a description for the summary."""

    classes: tuple[str, ...]
    indices: dict[int, int]
    note: str

    def decode(self, values: np.ndarray) -> np.ndarray:
        stored = np.array(sorted(self.indices))
        return np.array([self.indices[value] for value in stored], np.uint8)[np.searchsorted(stored, values)]

    def read_class_index_mask(self, path: Path | str, is_blended: bool) -> np.ndarray:
        """Return the class indices (H,W) of a mask. `is_blended` is unused: blending is detected per file."""
        return self.decode(read_raw_mask_values(path))


def infer_format_1_encoding(
    masks: Sequence[Sequence[int]], names: Sequence[str] | None, ignore: int | None
) -> Format1Encoding:
    """Infer the encoding from each mask's distinct values, the class `names` and the value to `ignore`."""
    present = {value for mask in masks for value in mask}
    # 255 is the object, and not a border to ignore, where some masks are 0/1 and the others 0/255.
    is_binary = present <= {0, 1, 255} and not any({1, 255} <= set(mask) for mask in masks)
    if ignore is None and not is_binary and all(value < 64 or value > 254 for value in present):
        ignore = 255
    used = sorted(present - {ignore})
    check_argument(
        len(used) >= 2, f"The masks have only the value(s) {sorted(present)}. They must mark two or more classes."
    )
    has_instances = names is None and _are_instance_numbers(
        [[value for value in mask if value != ignore] for mask in masks]
    )
    class_names: tuple[str, ...]
    if used[0] == 0 and (len(names) == 2 if names else is_binary or has_instances or len(used) == 2):
        class_names = ("background", "foreground")
        indices = {value: int(value > 0) for value in used}
        note = "In the masks, 0 is background and every other value is foreground"
    else:
        is_dense = used[-1] < (len(names) if names else max(64, 2 * len(used)))
        values = range(max(used[-1] + 1, len(names or ()))) if is_dense else used
        class_names = tuple(map(format_mask_value, values))
        indices = {value: index for index, value in enumerate(values)}
        note = f"In the masks, each of {len(class_names)} values is a class"
    check_argument(
        len(class_names) <= IGNORE_INDEX,
        f"The masks have over {IGNORE_INDEX} values. Save them as PNG, with one value per class.",
    )
    check_argument(
        not names or len(names) == len(class_names),
        f"--data.classes names {len(names or ())} classes, but the masks have "
        f"{', '.join(class_names[:20])}. Give one name for each.",
    )
    if ignore is not None and ignore in present:
        indices[ignore] = IGNORE_INDEX
        note = f"{note}; {ignore} is ignored"
    return Format1Encoding(tuple(names or class_names), indices, f"{note}.")


def _are_instance_numbers(masks: list[list[int]]) -> bool:
    """Return whether every mask has consecutive values from 0, which is unlikely for class indices."""
    are_consecutive = all(mask == list(range(len(mask))) for mask in masks)
    return are_consecutive and len({len(mask) for mask in masks if len(mask) > 1}) >= 4
