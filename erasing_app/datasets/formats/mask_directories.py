"""Index a directory of images and masks that are paired by name."""

import re
from pathlib import Path

from erasing_app.datasets.formats.masks.inspection import inspect_mask
from erasing_app.datasets.indexing.index import DatasetIndex, IndexEntry, create_index_entry
from erasing_app.datasets.indexing.inspection import FileMetadata, inspect_files, inspect_image
from erasing_app.datasets.indexing.label_orientation import ImageAndLabelGeometry
from erasing_app.datasets.indexing.pairing import (
    ImageLabelPairingKey,
    assign_splits,
    get_directory_words,
    normalize_stem,
    pair_annotation_files,
)
from erasing_app.datasets.splits.directory_names import SplitOverrides
from erasing_app.errors import check_argument
from erasing_app.io.directories import FileListing, get_stem, list_files
from erasing_app.io.output_directories import is_output_directory

_ROLE_WORD = re.compile(
    r"(?P<image>image|img|photo|picture|frame)|mask|label|annot|trimap|truth|target|\b(gt|ann|seg)s?\b|segmentation"
)
_MASK_SUFFIX = re.compile(r"[-_. ](mask|label|gt|seg|segmentation)s?$", re.IGNORECASE)
_IMAGE_SUFFIX = re.compile(r"[-_. ](image|img)$", re.IGNORECASE)


def index_mask_directories(
    root: Path, masks: str | None = None, split_overrides: SplitOverrides | None = None, is_recorded: bool = False
) -> tuple[DatasetIndex, dict[str, FileMetadata]]:
    """Index the readable images under `root` that have a readable mask. An entry's label is the name of its mask.

    Args:
        root: The data directory.
        masks: The value of `--data.masks`.
        split_overrides: The value of `--data.split_directories`.
        is_recorded: Whether a stored run has recorded the splits of `root`.

    Returns:
        The index, and the result of `inspect_mask` for each mask in it.
    """
    listing = _list_data_files(root, masks)
    index = DatasetIndex(skipped=listing.skipped)
    keys = {name: _create_pairing_key(name, masks) for name in listing.images}
    image_stems = {
        key.stem for name, key in keys.items() if not key.is_label and not _create_pairing_key(name, None).is_label
    }
    for name, key in list(keys.items()):
        # With --data.masks, an image directory may have any name. It holds other masks only if its files have images.
        if (
            masks
            and not key.is_label
            and (default := _create_pairing_key(name, None)).is_label
            and default.stem in image_stems
        ):
            index.skipped[name] = f"a mask outside --data.masks {masks}"
            del keys[name]
    keys = assign_splits(keys, split_overrides, is_recorded)
    pairs = pair_annotation_files(keys, "mask", "Name their directory with --data.masks.", index)
    check_argument(
        pairs,
        f"No image under {root} has a mask. Name them images/NAME.jpg and masks/NAME.png (or NAME_mask.png), "
        "or name the masks' directory with --data.masks.",
    )
    image_metadata = inspect_files(root, list(pairs), inspect_image)
    mask_metadata = inspect_files(root, list(pairs.values()), inspect_mask)
    for name, mask_name in pairs.items():
        metadata = {name: image_metadata[name], mask_name: mask_metadata[mask_name]}
        if problems := {
            file: f"unreadable: {metadata[file]['problem']}" for file in metadata if "problem" in metadata[file]
        }:
            index.skipped |= {name: f"its mask {mask_name} is unreadable", mask_name: f"its image {name} is unreadable"}
            index.skipped |= problems
        else:
            index.entries.append(create_index_entry(name, keys[name].split, mask_name, image_metadata[name]))
    check_argument(index.entries, f"No image under {root} can be read together with its mask. Check the files.")
    return index, {entry.label: mask_metadata[entry.label] for entry in index.entries}


def get_mask_geometry(entry: IndexEntry, mask: FileMetadata, is_format_1: bool) -> ImageAndLabelGeometry:
    """Return the geometry of `entry` and its inspected `mask`. Raise `UserError` if their sizes do not match."""
    orientation = entry.metadata["orientation"]
    height, width = mask["size"]
    orientation_note = " after its EXIF orientation" if mask["has_orientation"] else ""
    has_same_size = (height, width) == entry.size
    may_be_stored = orientation >= 5 and (is_format_1 or not mask["has_orientation"])
    check_argument(
        has_same_size or (may_be_stored and (width, height) == entry.size),
        f"The mask {entry.label} is {width}x{height}{orientation_note}, "
        f"but its image {entry.name} is {entry.size[1]}x{entry.size[0]}. Save them at the same size.",
    )
    # A uniform mask is the same in both conventions, but its size may still show the convention of the other masks.
    is_invariant = len(mask["values"]) == 1 and (orientation < 5 or height == width)
    is_upright = has_same_size and (mask["has_orientation"] or is_invariant)
    return ImageAndLabelGeometry(1 if is_upright else orientation, entry.size, (height, width))


def _list_data_files(root: Path, masks: str | None) -> FileListing:
    """List the files under `root`. Masks that `predict` wrote are data if they are the only ones."""
    listing = list_files(root)
    if any(_create_pairing_key(name, masks).is_label for name in listing.images):
        return listing
    for directory in [name for name in listing.skipped if name.endswith("/")]:
        if _create_pairing_key(directory, masks).is_label and is_output_directory(root / directory):
            del listing.skipped[directory]
            images, skipped = list_files(root / directory)
            listing.images.extend(directory + name for name in images)
            listing.skipped.update({directory + name: reason for name, reason in skipped.items()})
    return listing


def _create_pairing_key(name: str, masks: str | None) -> ImageLabelPairingKey:
    stem = get_stem(name)
    if masks:
        is_mask = f"/{masks.strip('/')}/" in f"/{name}"
    else:
        roles = list(_ROLE_WORD.finditer(get_directory_words(name)))
        is_in_mask_directory = bool(roles and not roles[-1]["image"])
        is_mask = bool(_MASK_SUFFIX.search(stem)) or (is_in_mask_directory and not _IMAGE_SUFFIX.search(stem))
    stem = (_MASK_SUFFIX if is_mask else _IMAGE_SUFFIX).sub("", stem)
    return ImageLabelPairingKey(is_mask, "train", normalize_stem(stem))
