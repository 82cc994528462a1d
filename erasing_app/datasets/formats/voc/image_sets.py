"""Read the lists under ImageSets/, which assign the images of a PASCAL VOC dataset to splits."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from erasing_app.datasets.indexing.index import SPLITS
from erasing_app.datasets.splits.directory_names import (
    SplitOverrides,
    find_split_directories,
    format_split_overrides_flag,
    to_casefolded_key,
)
from erasing_app.errors import UserError, check_argument
from erasing_app.io.directories import get_stem, has_image_extension, list_ancestor_directories

_LIST_PATH = re.compile(r"(.*/|)ImageSets/(?:Main/)?([^/]+)\.txt", re.IGNORECASE)
_YEAR_DIRECTORY = re.compile(r"VOC(2007|2012)$", re.IGNORECASE)
_CLASS_ENTRY = re.compile(r"(.*\S)\s+(?:-1|0|1)")
"""A line of a per-class list such as cat_train.txt: an image, and whether it shows the class."""
_OFFICIAL_TRAINVAL_COUNT = 5011


class ImageList(NamedTuple):
    """A file under ImageSets/.

    Attributes:
        name: Its path under the root.
        directory: The path of the directory that contains ImageSets/, with a final "/", or "".
        subset: Its stem in lower case, such as "trainval", without the class if it is a per-class list.
        entries: The names of its images.
        split: The split that it defines, or `None` if it is unused.
    """

    name: str
    directory: str
    subset: str
    entries: list[str]
    split: str | None = None


def read_image_lists(
    root: Path,
    file_names: Collection[str],
    years: Sequence[int],
    overrides: SplitOverrides | None,
    *,
    is_new_run: bool,
    is_recorded: bool,
) -> list[ImageList]:
    """Read the lists among `file_names`, each with its split.

    The official datasets train on trainval of `years` and test on 2007's test list. Other lists are assigned by name.
    """
    lists = list(_read_image_set_files(root, file_names))
    year_by_directory = {
        directory: int(match[1])
        for directory in {image_list.directory for image_list in lists}
        if (match := _YEAR_DIRECTORY.search((root / directory).resolve().name))
    }
    keys = [(year_by_directory.get(image_list.directory), image_list.subset) for image_list in lists]
    official_splits: dict[tuple[int | None, str], str] = {(year, "trainval"): "train" for year in years}
    official_splits[2007, "test"] = "test"
    missing_keys = [key for key in official_splits if key not in keys]
    if not missing_keys:
        return [
            image_list._replace(split=official_splits.get(key)) for image_list, key in zip(lists, keys, strict=True)
        ]
    if is_new_run:
        year, subset = missing_keys[0]
        missing = f"{root} lacks VOC{year}/ImageSets/Main/{subset}.txt. Unpack VOC {year}'s {subset} set there"
        check_argument(
            2012 not in years, f"--data.years {list(years)} needs the directory VOC2012 and VOC2007, but {missing}."
        )
        for image_list, key in zip(lists, keys, strict=True):
            if key == (2007, "trainval") and "trainval" not in (overrides or {}):
                is_alone_in_devkit = len(lists) == 1 and (root / image_list.directory).parent.name == "VOCdevkit"
                check_argument(
                    len(image_list.entries) != _OFFICIAL_TRAINVAL_COUNT and not is_alone_in_devkit,
                    f"{missing}. If this is your own data, rename VOC2007 or set "
                    f"{format_split_overrides_flag({'trainval': 'train'})}.",
                )
    # Parse list names like directory names. The file at the root keeps a single list from counting as a wrapper.
    tree = find_split_directories(
        ["-", *(f"{image_list.subset}/-" for image_list in lists)], overrides, is_recorded=is_recorded
    )
    return [image_list._replace(split=tree.children[image_list.subset].split) for image_list in lists]


def _read_image_set_files(root: Path, file_names: Collection[str]) -> Iterator[ImageList]:
    plain_directories = set()
    class_lists = []
    for name in file_names:
        if not (match := _LIST_PATH.fullmatch(name)):
            continue
        directory = match[1]
        subset = match[2].lower()
        entries = _read_image_set_entries(root, name)
        class_entries = [entry[1] for entry in map(_CLASS_ENTRY.fullmatch, entries) if entry]
        if "_" in subset and len(class_entries) == len(entries):
            class_lists.append(ImageList(name, directory, subset.rpartition("_")[2] or subset, class_entries))
        else:
            plain_directories.add(directory)
            yield ImageList(name, directory, subset, entries)
    # VoTT writes nothing but per-class lists.
    yield from (image_list for image_list in class_lists if image_list.directory not in plain_directories)


def _read_image_set_entries(root: Path, name: str) -> list[str]:
    try:
        text = (root / name).read_text("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise UserError(f"Cannot read {root / name}: {error.strerror}.") from error
    check_argument("\0" not in text, f"{root / name} is not UTF-8 text. Save it as UTF-8.")
    return [entry for line in text.splitlines() if (entry := line.strip().strip('"'))]


def match_list_entries(lists: Sequence[ImageList], images: Collection[str]) -> dict[str, ImageList]:
    """Map each listed image to its list. Of several, a test list has priority, then a validation list."""
    indices = _index_images_by_path_suffix({image_list.directory for image_list in lists}, images)
    list_by_image = {}
    for image_list in sorted(lists, key=lambda image_list: SPLITS.index(image_list.split) if image_list.split else -1):
        for entry in image_list.entries:
            matches = _find_images_for_list_entry(indices[image_list.directory], entry)
            if image_list.split and len(matches) != 1 and not entry.startswith("#"):
                cause = f"which matches {matches[0]} and {matches[1]}" if matches else "but there is no such image"
                raise UserError(f"{image_list.name} names {entry[:60]!r}, {cause}. Correct or remove that line.")
            list_by_image.update(dict.fromkeys(matches, image_list))
    return list_by_image


def _index_images_by_path_suffix(
    directories: Collection[str], images: Collection[str]
) -> dict[str, dict[str, list[str]]]:
    """Index the images under each of `directories` by each suffix of their paths, without the extension."""
    indices: dict[str, dict[str, list[str]]] = {directory: defaultdict(list) for directory in directories}
    for name in images:
        # A dataset inside another one has lists of its own.
        containing = [directory for directory in list_ancestor_directories(name) if directory in indices]
        if containing:
            for key in _list_path_suffixes([*name.removeprefix(containing[-1]).split("/")[:-1], get_stem(name)]):
                indices[containing[-1]][key].append(name)
    return indices


def _find_images_for_list_entry(index: dict[str, list[str]], entry: str) -> list[str]:
    """Look up a list entry, which may have directories, an extension or a second column."""
    spellings = [entry]
    if has_image_extension(entry) or entry.lower().endswith(".xml"):
        spellings.append(entry.rpartition(".")[0])
    if match := _CLASS_ENTRY.fullmatch(entry):
        spellings.append(match[1])
    keys = (key for spelling in spellings for key in _list_path_suffixes(re.split(r"[/\\]", spelling)))
    return next((index[key] for key in keys if key in index), [])


def _list_path_suffixes(parts: Sequence[str]) -> list[str]:
    return [to_casefolded_key("/".join(parts[start:])) for start in range(len(parts))]
