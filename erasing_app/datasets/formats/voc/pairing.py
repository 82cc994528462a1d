"""Pair images with PASCAL VOC annotation files, and give each pair the split of its list or directory."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from erasing_app.datasets.formats.voc.image_sets import ImageList, match_list_entries, read_image_lists
from erasing_app.datasets.indexing.index import DatasetIndex
from erasing_app.datasets.indexing.pairing import (
    ImageLabelPairingKey,
    assign_splits,
    normalize_stem,
    pair_annotation_files,
)
from erasing_app.datasets.splits.directory_names import SplitOverrides
from erasing_app.errors import UserError, check_argument
from erasing_app.io.directories import get_stem, list_ancestor_directories, list_files

_MASK_DIRECTORY = re.compile(r"(^|/)Segmentation(Class|Object)[^/]*/")


def pair_annotations(
    root: Path,
    index: DatasetIndex,
    years: Sequence[int],
    overrides: SplitOverrides | None,
    *,
    is_new_run: bool,
    is_recorded: bool,
) -> dict[str, tuple[str, str]]:
    """Return the split and annotation file of each image under `root`. All other files go into `index.skipped`."""
    listing = list_files(root)
    other_files = listing.get_other_files()
    annotations = [name for name in other_files if name.lower().endswith(".xml")]
    lists = read_image_lists(root, other_files, years, overrides, is_new_run=is_new_run, is_recorded=is_recorded)
    split_lists = [image_list for image_list in lists if image_list.split]
    used_files = {*annotations, *(image_list.name for image_list in split_lists)}
    index.skipped |= {name: reason for name, reason in listing.skipped.items() if name not in used_files}
    index.skipped |= {image_list.name: "an unused image list" for image_list in lists if not image_list.split}

    images = _select_files(listing.images, "JPEGImages/", split_lists, index)
    annotations = _select_files(annotations, "Annotations/", split_lists, index)
    keys = {name: ImageLabelPairingKey(False, "train", normalize_stem(get_stem(name))) for name in images}
    keys |= {name: ImageLabelPairingKey(True, "train", normalize_stem(get_stem(name))) for name in annotations}
    # Where lists hold images out, the directories' names do not matter.
    listed_directories = {image_list.directory for image_list in split_lists if image_list.split != "train"}
    unlisted_keys = {
        name: key for name, key in keys.items() if listed_directories.isdisjoint(list_ancestor_directories(name))
    }
    keys |= assign_splits(unlisted_keys, overrides, is_recorded)
    pairs = pair_annotation_files(keys, "label file", "Rename or remove one of them.", index)
    if not pairs:
        _raise_missing_annotations(root, {key.stem for key in keys.values()}, other_files)

    list_by_image = match_list_entries(lists, images)
    training_lists = [image_list for image_list in split_lists if image_list.split == "train" and image_list.entries]
    selected = {}
    for name, annotation in pairs.items():
        image_list = list_by_image.get(name)
        if keys[name].split != "train":
            selected[name] = keys[name].split, annotation
        elif image_list and image_list.split:
            selected[name] = image_list.split, annotation
        elif not training_lists:
            selected[name] = "train", annotation
        else:
            index.skipped[name] = index.skipped[annotation] = _describe_unlisted_image_reason(image_list)
    if is_new_run:
        _check_training_lists(training_lists, images, list_by_image)
    # The order of the lists, which is the order of the official evaluation.
    return {name: selected[name] for name in (*list_by_image, *selected) if name in selected}


def _select_files(
    names: Sequence[str], subdirectory: str, lists: Sequence[ImageList], index: DatasetIndex
) -> list[str]:
    """Skip VOC's masks, and the files that are beside a dataset with lists but outside its standard `subdirectory`."""
    standard_directories = {f"{image_list.directory}{subdirectory}" for image_list in lists}
    standard_directories &= {directory for name in names for directory in list_ancestor_directories(name)}
    directories = {path.removesuffix(subdirectory) for path in standard_directories}
    selected = []
    for name in names:
        ancestors = list_ancestor_directories(name)
        if _MASK_DIRECTORY.search(name):
            index.skipped[name] = "a segmentation mask"
        elif not directories.isdisjoint(ancestors) and standard_directories.isdisjoint(ancestors):
            index.skipped[name] = f"outside {subdirectory}, to which the lists in ImageSets/ refer"
        else:
            selected.append(name)
    return selected


def _describe_unlisted_image_reason(image_list: ImageList | None) -> str:
    if image_list is None:
        return "in no list under ImageSets/"
    return f"in an unused list: {image_list.name}"


def _check_training_lists(
    training_lists: Sequence[ImageList], images: Collection[str], list_by_image: Mapping[str, ImageList]
) -> None:
    if training_lists and not any(image_list.split == "train" for image_list in list_by_image.values()):
        overlapping = sorted({list_by_image[name].name for name in match_list_entries(training_lists, images)})
        raise UserError(
            f"Every image in {training_lists[0].name} is also in {' or '.join(overlapping)}, so none is left to train "
            "on. Make the lists disjoint, or delete the validation and test lists to have the images split for you."
        )


def _raise_missing_annotations(root: Path, stems: Collection[str], other_files: Sequence[str]) -> NoReturn:
    is_yolo = any(name.endswith(".txt") and normalize_stem(get_stem(name)) in stems for name in other_files)
    has_json = any(name.lower().endswith(".json") for name in other_files)
    label_format = "YOLO" if is_yolo else "COCO or other JSON"
    check_argument(
        not is_yolo and not has_json,
        f"{root} appears to contain {label_format} labels, which are not supported yet. Export PASCAL VOC XML.",
    )
    raise UserError(
        f"No image under {root} has an XML file with the same stem. Export one PASCAL VOC XML file per image, and set "
        "--data.root to a directory that contains both."
    )
