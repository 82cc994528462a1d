"""Deciding one mask encoding from all the masks of a dataset."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from erasing_app.datasets.formats.masks.blending import check_lossy_colors, select_mask_rounding_values
from erasing_app.datasets.formats.masks.encoding import MaskEncoding, format_mask_values
from erasing_app.datasets.formats.masks.palettes import PaletteMode, collect_color_indices, infer_palette_mode
from erasing_app.datasets.formats.masks.reading import (
    COLOR_FLAG,
    TRANSPARENT,
    VOC_PALETTE,
    are_values_class_indices,
    format_mask_value,
    is_evenly_spaced,
    parse_mask_value,
)
from erasing_app.datasets.indexing.inspection import FileMetadata
from erasing_app.errors import check_argument
from erasing_app.structures.batch import IGNORE_INDEX

BINARY_CLASSES = ("background", "foreground")

_VOID_VALUES = frozenset({-1, 255, 65535})
_FOREGROUND_VALUES = frozenset({1, 255, 65535})
_MAX_UNNAMED_GRAYS = 64
_CLASSES_HINT = (
    'Set --data.classes "[background, object]" to make every value but 0 one class, or give --data.classes one name '
    "for each value."
)


@dataclass(frozen=True)
class MaskOptions:
    """The values of `--data.classes`, `--data.ignore` and `--data.palette`."""

    classes: Sequence[str] | None = None
    ignore: int | str | None = None
    palette: PaletteMode | None = None

    def __post_init__(self) -> None:
        check_argument(
            self.ignore in (None, "none") or self.ignored_values,
            f"--data.ignore must be an integer, a color such as '#e0e0c0', transparent or none, got {self.ignore}.",
        )
        check_argument(
            not self.classes or len(self.classes) >= 2,
            f"--data.classes must have two or more names, including the background, got {self.classes}.",
        )

    @property
    def ignored_values(self) -> set[int]:
        value = None if self.ignore is None else parse_mask_value(self.ignore)
        return set() if value is None else {value}


def infer_mask_encoding(
    masks: Mapping[str, FileMetadata], options: MaskOptions, min_value_count: int = 2
) -> MaskEncoding:
    """Decide the encoding of `masks`, the results of `inspect_mask` by file name.

    Raises:
        UserError: If the masks admit two encodings and `options` does not decide, or have fewer than `min_value_count`
            class values.
    """
    encoding = _create_classless_mask_encoding(masks.values(), options.palette)
    values_by_name, blended_names = encoding.list_class_values_by_mask(masks)
    value_sets = list(values_by_name.values())
    # Black is a class only where it is painted on a transparent layer.
    paints_black = any({TRANSPARENT, 0} <= values for values in value_sets)
    is_transparent_zero = not paints_black and TRANSPARENT not in options.ignored_values
    if is_transparent_zero:
        value_sets = [{0 if value == TRANSPARENT else value for value in values} for values in value_sets]
    present = set().union(*value_sets)
    ignored = _find_ignored_values(value_sets, options)
    used = sorted(present - ignored)
    advice = " Lossy compression destroys class indices: export the masks as PNG." if blended_names else ""
    check_argument(
        len(used) >= min_value_count,
        f"The masks have only the value(s) {format_mask_values(present)}, but must have two or more classes.{advice}",
    )
    if len(options.classes or ()) != 2:
        check_lossy_colors({name: masks[name] for name in masks if name in blended_names}, present)
    if not options.classes:
        _check_mask_values_are_classes([values - ignored for values in value_sets], used, masks.values())
    encoding = _assign_classes_to_mask_values(
        encoding, used, _are_masks_binary([values - ignored for values in value_sets]), options.classes
    )
    indices = encoding.indices | dict.fromkeys(sorted(ignored), IGNORE_INDEX)
    if (
        options.ignore is None
        and are_values_class_indices(used)
        and (len(encoding.classes) > 2 or encoding.merges_foreground)
    ):
        indices.setdefault(255, IGNORE_INDEX)
    if is_transparent_zero and 0 in indices:
        indices[TRANSPARENT] = indices[0]
    blended_values = set().union(*(values_by_name[name] for name in blended_names))
    if _are_masks_binary(value_sets) and 0 in indices and 255 in indices:
        blended_values |= {0, 255}
    if not any(metadata["palette"] for metadata in masks.values()) and are_values_class_indices(used):
        encoding = replace(encoding, palette_mode="index", color_indices={})
    return replace(encoding, indices=indices, blend_targets=select_mask_rounding_values(blended_values, indices))


def _create_classless_mask_encoding(masks: Collection[FileMetadata], requested: PaletteMode | None) -> MaskEncoding:
    """Return an encoding without classes, which can list the values of `masks`."""
    if not any(metadata["palette"] for metadata in masks) or (requested or infer_palette_mode(masks)) == "color":
        return MaskEncoding((), {})
    return MaskEncoding((), {}, "index", None if requested else collect_color_indices(masks))


def _are_masks_binary(value_sets: Sequence[set[int]]) -> bool:
    """Whether each mask has 0 and at most one of 1, 255 and 65535, which then all mean foreground."""
    return all(values - {0} <= _FOREGROUND_VALUES and len(values - {0}) <= 1 for values in value_sets)


def _find_ignored_values(value_sets: Sequence[set[int]], options: MaskOptions) -> set[int]:
    if options.ignore is not None:
        return options.ignored_values
    present = set().union(*value_sets)
    voc_border = int(VOC_PALETTE[255])
    if voc_border in present and present <= {*VOC_PALETTE.tolist()}:
        return {voc_border}
    # Among several hundred consecutive values, 255 has no special meaning.
    void_values = present & (_VOID_VALUES - {255} if {254, 256} <= present else _VOID_VALUES)
    others = sorted(present - void_values)
    if not void_values or not others or _are_masks_binary(value_sets) or others[0] < 0 or others[-1] >= COLOR_FLAG:
        return present & {-1}
    name_count = len(options.classes or ())
    message = (
        f"The masks have the values {format_mask_values(others)} and {format_mask_values(void_values)}, "
        "which may be a class or "
        f"mark unlabeled pixels. Set --data.ignore none if it is a class, or else --data.ignore {max(void_values)}."
    )
    if name_count > 2 and name_count == len(present):
        check_argument(others[-1] >= name_count, message)
        return set()
    if are_values_class_indices(others) or 1 in others or others[-1] < name_count or name_count == len(others) > 2:
        return void_values
    has_small_value = any(0 < value < 16 for value in others)
    check_argument(not has_small_value or is_evenly_spaced(sorted(present)), message)
    return present & {-1}


def _check_mask_values_are_classes(
    value_sets: Sequence[set[int]], used: Sequence[int], masks: Collection[FileMetadata]
) -> None:
    """Raise `UserError` if the values may be something other than classes."""
    object_sets = [values - {0} for values in value_sets if values - {0}]
    consecutive_sets = [values for values in object_sets if min(values) == 1 and max(values) == len(values)]
    distinct_count = len({len(values) for values in consecutive_sets})
    # An instance that is completely occluded leaves a gap in the numbers of an occasional mask.
    min_fraction = 0.9 if distinct_count >= 4 else 1
    check_argument(
        used[0] != 0 or distinct_count < 2 or len(consecutive_sets) < min_fraction * len(object_sets),
        f"The mask values are consecutive, up to {format_mask_value(used[-1])}, so their values may be class indices "
        f"or instance numbers. {_CLASSES_HINT}",
    )
    file_counts = Counter(value for values in object_sets for value in values)
    unique_count = sum(count == 1 for count in file_counts.values())
    check_argument(
        are_values_class_indices(used) or len(object_sets) < 4 or unique_count <= max(8, 0.8 * len(used)),
        f"Most of the {len(used):,} values occur in one mask only, so they may identify instances. {_CLASSES_HINT}",
    )
    check_argument(
        are_values_class_indices(used)
        or is_evenly_spaced(used)
        or sum(value < COLOR_FLAG for value in used) <= _MAX_UNNAMED_GRAYS,
        f"The masks have {len(used):,} or more gray levels, which may not be classes. {_CLASSES_HINT}",
    )
    check_argument(
        len(used) > 2
        or used[-1] >= COLOR_FLAG
        or all(metadata["opacity_count"] < 2 or metadata["opacity_count"] > 8 for metadata in masks),
        "The masks have one gray level at several opacities, which may be one class or several. Set --data.classes "
        '"[background, object]" if it is one, or else save the masks with one color for each class.',
    )


def _assign_classes_to_mask_values(
    encoding: MaskEncoding, used: Sequence[int], is_binary: bool, names: Sequence[str] | None
) -> MaskEncoding:
    if is_binary and len(names or BINARY_CLASSES) == 2:
        indices = {0: 0} | dict.fromkeys(sorted({1, 255, *used} - {0}), 1)
        return replace(encoding, classes=tuple(names or BINARY_CLASSES), indices=indices)
    if used[0] in (0, TRANSPARENT) and len(names or used) == 2:
        indices = {value: int(value != used[0]) for value in used}
        return replace(
            encoding, classes=tuple(names or BINARY_CLASSES), indices=indices, merges_foreground=len(used) > 2
        )
    values = used
    if names and used[0] >= 0 and used[-1] < len(names):
        values = range(len(names))
    elif not names and are_values_class_indices(used) and not is_evenly_spaced(used) and used[0] == 0:
        # An index that no mask has keeps its class, so that predicted masks have the indices of the annotations.
        values = range(used[-1] + 1)
    check_argument(
        len(values) <= IGNORE_INDEX,
        f"The masks have over {IGNORE_INDEX} values, the maximum class count. {_CLASSES_HINT}",
    )
    check_argument(
        not names or len(names) == len(values),
        f"--data.classes names {len(names or ())} classes, but the masks have the {len(used)} values "
        f"{format_mask_values(used)}. Give one name for each.",
    )
    classes = tuple(names or map(format_mask_value, values))
    return replace(encoding, classes=classes, indices={value: index for index, value in enumerate(values)})
