"""Pair each image with its annotation file by name."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from erasing_app.datasets.indexing.index import DatasetIndex
from erasing_app.datasets.splits.directory_names import SplitOverrides, find_split_directories, to_casefolded_key
from erasing_app.errors import UserError
from erasing_app.io.directories import has_image_extension


class ImageLabelPairingKey(NamedTuple):
    """The role that a file's path implies. An image and its label have the same `split` and `stem`."""

    is_label: bool
    split: str
    stem: str


def get_directory_words(name: str) -> str:
    """Return the lowercase words in the directory part of the path `name`, separated by spaces."""
    return re.sub(r"[\W_\d]+", " ", name.rpartition("/")[0].lower())


def normalize_stem(stem: str) -> str:
    """Remove an image extension from `stem` (as in a.jpg.xml) and normalize its case and Unicode form."""
    return to_casefolded_key(stem.rpartition(".")[0] if has_image_extension(stem) else stem)


def assign_splits(
    keys: Mapping[str, ImageLabelPairingKey], overrides: SplitOverrides | None = None, is_recorded: bool = False
) -> dict[str, ImageLabelPairingKey]:
    """Return `keys` with the split that each file's directories give it, or "train" if they give none.

    Images may be in split directories while their labels share one directory, or the reverse. A file outside the split
    directories then gets the split of its counterpart. The other arguments are those of `find_split_directories`.
    """
    tree = find_split_directories(keys, overrides, is_recorded=is_recorded)
    splits = {name: directory.split for directory in tree.list_descendants() for name in directory.file_names}
    splits_by_file = defaultdict(set)
    for name, key in keys.items():
        splits_by_file[key.is_label, key.stem].add(splits[name])
    assigned = {}
    for name, key in keys.items():
        split = splits[name]
        if split is None:
            unmatched = splits_by_file[not key.is_label, key.stem] - (splits_by_file[key.is_label, key.stem] - {None})
            split = unmatched.pop() if len(unmatched) == 1 else None
        assigned[name] = key._replace(split=split or "train")
    return assigned


def pair_annotation_files(
    keys: Mapping[str, ImageLabelPairingKey], label_type: str, remedy: str, index: DatasetIndex
) -> dict[str, str]:
    """Map each image to its label, a `label_type` such as "mask", and add unpaired files to `index.skipped`.

    Files with the same split and stem are distinguished by the words in their directory names that occur for both
    images and labels: `video7` in `images/video7/0.jpg` and `masks/video7/0.png`. `remedy` ends the error
    message for an image with several labels.
    """
    words_by_directory = {
        directory: tuple(re.findall(r"[^\W_]+", to_casefolded_key(directory)))
        for directory in set(map(_get_directory, keys))
    }

    def find_shared_words(names: Iterable[str]) -> dict[str, tuple[str, ...]]:
        roles = {(_get_directory(name), keys[name].is_label) for name in names}
        image_words = {word for path, is_label in roles if not is_label for word in words_by_directory[path]}
        label_words = {word for path, is_label in roles if is_label for word in words_by_directory[path]}
        shared = image_words & label_words
        return {path: tuple(word for word in words_by_directory[path] if word in shared) for path, _ in roles}

    def match_files(names: Iterable[str], group_keys: Mapping[str, Hashable]) -> Iterator[tuple[list[str], list[str]]]:
        groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for name in names:
            images, labels = groups[group_keys[_get_directory(name)]]
            (labels if keys[name].is_label else images).append(name)
        return filter(all, groups.values())

    dataset_words = find_shared_words(keys)

    def are_compatible(image: str, label: str) -> bool:
        image_words, label_words = (set(dataset_words[_get_directory(name)]) for name in (image, label))
        return image_words <= label_words or label_words <= image_words

    names_by_stem = defaultdict(list)
    for name, key in keys.items():
        names_by_stem[key.split, key.stem].append(name)
    pairs = {}
    for names in names_by_stem.values():
        groups = list(match_files(names, dataset_words))
        matched = {name for images, labels in groups for name in images + labels}
        # Parts of a dataset may have different layouts, so what is left is compared on its own.
        if remaining := [name for name in names if name not in matched]:
            group_keys = {path: frozenset(words) for path, words in find_shared_words(remaining).items()}
            groups += [
                group for group in match_files(remaining, group_keys) if are_compatible(group[0][0], group[1][0])
            ]
        for images, labels in groups:
            if len(labels) > 1:
                raise UserError(f"{images[0]} has the {label_type}s {' and '.join(labels[:3])}. {remedy}")
            if len(images) > 1:
                raise UserError(
                    f"{labels[0]} could be the {label_type} of {images[0]} or of {images[1]}. "
                    "Rename or remove one of them."
                )
            pairs[images[0]] = labels[0]
    paired_labels = set(pairs.values())
    for name, key in keys.items():
        if name not in pairs and name not in paired_labels:
            index.skipped[name] = f"a {label_type} with no image" if key.is_label else f"an image with no {label_type}"
    return {name: pairs[name] for name in keys if name in pairs}


def _get_directory(name: str) -> str:
    return name.rpartition("/")[0]
