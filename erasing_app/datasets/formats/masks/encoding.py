"""The mapping from mask values to class indices that a run decides once and stores."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from erasing_app.datasets.formats.masks.blending import find_blended_masks, find_class_values, round_blended_pixels
from erasing_app.datasets.formats.masks.palettes import PaletteMode, resolve_palette
from erasing_app.datasets.formats.masks.reading import (
    COLOR_FLAG,
    TRANSPARENT,
    format_mask_value,
    map_values_with_lookup_table,
    read_mask,
    run_length_encode_mask,
)
from erasing_app.datasets.indexing.inspection import FileMetadata
from erasing_app.errors import UserError, check_argument
from erasing_app.structures.batch import IGNORE_INDEX

_UNKNOWN = -1


@dataclass(frozen=True)
class MaskEncoding:
    """How every mask of a dataset is decoded.

    Attributes:
        classes: Class names, by index.
        indices: The class index, or `IGNORE_INDEX`, of each value.
        palette_mode: Whether a palette file's values are its indices or its colors.
        color_indices: In the mode "index", the index of each palette color, or `None` if colors have no meaning.
        blend_targets: The values that the pixels of a lossy or anti-aliased mask are rounded to.
        merges_foreground: Whether every value that is not in `indices` has class index 1.
    """

    classes: tuple[str, ...]
    indices: dict[int, int]
    palette_mode: PaletteMode = "color"
    color_indices: dict[int, int] | None = None
    blend_targets: list[int] = field(default_factory=list)
    merges_foreground: bool = False

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values, in which a mapping with integer keys is a list of pairs."""
        fields = asdict(self) | {"classes": list(self.classes)}
        return {
            name: [list(pair) for pair in value.items()] if isinstance(value, dict) else value
            for name, value in fields.items()
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Invert `to_json`."""
        try:
            converted = {name: dict(fields[name]) for name in ("indices", "color_indices") if fields[name] is not None}
            return cls(**{**fields, **converted, "classes": tuple(fields["classes"])})
        except (KeyError, TypeError, ValueError) as error:
            raise UserError("The mask encoding in the checkpoint is damaged.") from error

    def read_class_index_mask(self, path: Path | str, is_blended: bool) -> np.ndarray:
        """Return the uint8 class indices (H,W) of the mask at `path`, which has passed `check_masks`."""
        pixels = read_mask(path)
        values = pixels.values
        if is_blended:
            colors = values if pixels.palette is None else pixels.palette.take(values)
            target_indices = np.array([self.indices[value] for value in self.blend_targets], np.uint8)
            return target_indices.take(round_blended_pixels(colors, self.blend_targets))
        stored_values = np.unique(run_length_encode_mask(values)[0])
        entries = (
            None if pixels.palette is None else np.stack([stored_values, pixels.palette[stored_values]], 1).tolist()
        )
        colors = stored_values if pixels.palette is None else pixels.palette[stored_values]
        resolved = self.resolve_mask_values(colors.tolist(), entries)
        table = np.array([self._get_class_index(value) for value in resolved])
        check_argument(
            (table != _UNKNOWN).all(), f"The mask {path} has changed since it was inspected. Run the command again."
        )
        return map_values_with_lookup_table(
            values, lambda keys: table.astype(np.uint8).take(stored_values.searchsorted(keys), mode="clip")
        )

    def resolve_mask_values(self, colors: list[int], palette_entries: list[list[int]] | None) -> list[int]:
        """Return the value of each of one file's `palette_entries` or, if it has no palette, of its `colors`."""
        if palette_entries and self.palette_mode == "index":
            return resolve_palette(palette_entries, self.color_indices)
        if self.color_indices and max(colors) >= COLOR_FLAG and set(colors) <= set(self.color_indices):
            return [self.color_indices[color] for color in colors]
        return colors

    def list_class_values_by_mask(self, masks: Mapping[str, FileMetadata]) -> tuple[dict[str, set[int]], set[str]]:
        """Return the class values in each of `masks`, and the names of those that are blended."""
        for name, metadata in masks.items():
            check_argument(
                not metadata["is_dithered"],
                f"The mask {name} is dithered, so its classes cannot be recovered. Save the masks as RGB, or convert "
                "them to a palette without dithering.",
            )
        has_colors = self.palette_mode == "color"
        blended_names = find_blended_masks(
            {name: metadata for name, metadata in masks.items() if has_colors or not metadata["palette"]}
        )
        values = {
            name: set(self.resolve_mask_values(metadata["values"], metadata["palette"]))
            for name, metadata in masks.items()
            if name not in blended_names
        }
        blended_masks = {name: metadata for name, metadata in masks.items() if name in blended_names}
        for name, metadata in blended_masks.items():
            check_argument(
                not metadata.get("has_close_regions"),
                f"The mask {name} has lossy compression and regions with nearly equal values, so its classes cannot "
                "be recovered. Export the masks again as PNG.",
            )
        known_values = set(self.blend_targets) if self.indices else set().union(*values.values())
        return values | find_class_values(blended_masks, known_values), blended_names

    def check_masks(self, masks: Mapping[str, FileMetadata]) -> set[str]:
        """Raise `UserError` if one of `masks` has a value without a class. Return the names of the blended masks."""
        values_by_name, blended_names = self.list_class_values_by_mask(masks)
        for name, values in values_by_name.items():
            is_blended = name in blended_names
            unknown = [
                value
                for value in sorted(values)
                if (value not in self.blend_targets if is_blended else self._get_class_index(value) == _UNKNOWN)
            ]
            # Two spellings of one class in a single file have different meanings there.
            for first, second in ((TRANSPARENT, 0), (1, 255)):
                if {first, second} <= values and self.indices.get(first) == self.indices.get(second, _UNKNOWN):
                    unknown += [] if self.merges_foreground and first == 1 else [second]
            if unknown:
                raise UserError(
                    f"The {'lossy or anti-aliased ' if is_blended else ''}mask {name} has the value(s) "
                    f"{format_mask_values(unknown)}, for which the run has no class. {self.describe()} "
                    "Save the masks as "
                    "PNG with these values, or exclude one value with --data.ignore."
                )
        return blended_names

    def describe(self) -> str:
        """Return one sentence that gives the values of each class."""
        names = dict(enumerate(self.classes)) | {IGNORE_INDEX: "ignored"}
        values_by_index: dict[int, list[int]] = {}
        for value, index in self.indices.items():
            if value != TRANSPARENT or self.indices.get(0) != index:
                values_by_index.setdefault(index, []).append(value)
        parts = []
        for index, values in sorted(values_by_index.items()):
            text = (
                "every other value"
                if self.merges_foreground and index == 1
                else " or ".join(map(format_mask_value, values))
            )
            parts.append(text if text == names[index] else f"{text} = {names[index]}")
        shown = parts if len(parts) <= 24 else [*parts[:20], "...", *parts[-2:]]
        return f"Mask values of the {len(self.classes)} classes: {', '.join(shown)}."

    def _get_class_index(self, value: int) -> int:
        return self.indices.get(value, 1 if self.merges_foreground else _UNKNOWN)


def format_mask_values(values: Collection[int]) -> str:
    """Return the names of the first of `values`, for a message."""
    return ", ".join(map(format_mask_value, sorted(values)[:12])) + (", ..." if len(values) > 12 else "")
