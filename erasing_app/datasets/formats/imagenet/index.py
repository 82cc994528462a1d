"""Index ImageNet by file name, without opening the images."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from erasing_app.datasets.filename_array import FilenameArray
from erasing_app.datasets.formats.imagenet.validation_labels import read_validation_labels
from erasing_app.datasets.splits.directory_names import parse_split_name
from erasing_app.errors import UserError, check_argument
from erasing_app.io.cache import compute_file_fingerprint, get_or_create_cache_file
from erasing_app.io.directories import has_image_extension, list_directory
from erasing_app.io.output_directories import is_output_directory


class ImageNetIndex(NamedTuple):
    """A split's directory, the relative paths of its images, and their int64 labels."""

    directory: Path
    names: FilenameArray
    labels: np.ndarray

    def select_images(self, is_selected: np.ndarray) -> "ImageNetIndex":
        """Return the index of the images for which `is_selected` is true."""
        is_selected_byte = np.repeat(is_selected, np.diff(self.names.end_offsets, prepend=-1))
        return ImageNetIndex(
            self.directory, FilenameArray(self.names.encoded_names[is_selected_byte]), self.labels[is_selected]
        )


def index_imagenet(root: Path) -> tuple[ImageNetIndex, ImageNetIndex, tuple[str, ...]]:
    """Return the training index, the validation index and the class names."""
    split_paths = _find_split_paths(root, ["train", "val"])
    check_argument(split_paths, f"There are no train/ and val/ directories under {root}. Check --data.root.")
    train_directory, val_directory = split_paths
    classes = _exclude_output_directories(train_directory, list_directory(train_directory)[0])
    check_argument(
        len(classes) >= 2,
        f"{train_directory} has no class directories. Unpack each class's archive into a directory of its name.",
    )
    labels = {name: label for label, name in enumerate(classes)}
    held_out = _index_held_out_split(
        root, val_directory, labels, f"has no directory in {train_directory}. Add it, or remove its images"
    )
    return _index_class_directories(train_directory, classes, labels), held_out, tuple(classes)


def index_imagenet_validation_split(root: Path, classes: Sequence[str]) -> ImageNetIndex:
    """Index images of `classes` in the validation or test directory under `root`, or else in `root` itself."""
    split_paths = _find_split_paths(root, ["val"]) or _find_split_paths(root, ["test"])
    directory = split_paths[0] if split_paths else root
    labels = {name: label for label, name in enumerate(classes)}
    return _index_held_out_split(
        root, directory, labels, "is not a class of the network. Name directories by WordNet id, such as n01440764"
    )


def _index_held_out_split(
    root: Path, val_directory: Path, labels: dict[str, int], unknown_class_message: str
) -> ImageNetIndex:
    subdirectory_names, files = list_directory(val_directory)
    subdirectory_names = _exclude_output_directories(val_directory, subdirectory_names)
    image_names = list(filter(has_image_extension, files))
    is_flat = len(image_names) > len(subdirectory_names)
    check_argument(
        is_flat or subdirectory_names, f"There are no images in {val_directory}. Unpack the validation archive there."
    )
    class_names = (
        read_validation_labels(root, val_directory, image_names, list(labels)) if is_flat else subdirectory_names
    )
    if unknown_names := set(class_names) - labels.keys():
        raise UserError(f"The class {min(unknown_names)} in {val_directory} {unknown_class_message}.")
    if not is_flat:
        return _index_class_directories(val_directory, class_names, labels)
    targets = np.array([labels[name] for name in class_names])
    return ImageNetIndex(val_directory, FilenameArray.from_names(image_names), targets)


def _exclude_output_directories(directory: Path, names: Sequence[str]) -> list[str]:
    """Remove run and report directories from `names`. A WordNet id is a class, and needs no disk access."""
    return [name for name in names if re.fullmatch("n[0-9]{8}", name) or not is_output_directory(directory / name)]


def _find_split_paths(root: Path, required_splits: Sequence[str]) -> list[Path]:
    """Return the paths of `required_splits` in the shallowest directory under `root` that has all of them."""
    current_level = [root]
    for _ in range(4):
        next_level = []
        for directory in current_level:
            subdirectories = [directory / name for name in list_directory(directory)[0]]
            # The shortest name comes last and wins, as val/ does over val_annotations/.
            splits = {
                parsed.split: path
                for path in sorted(subdirectories, key=lambda path: -len(path.name))
                if (parsed := parse_split_name(path.name.removeprefix("ILSVRC2012_img_"))) and parsed.is_definite
            }
            if splits.keys() >= set(required_splits):
                return [splits[split] for split in required_splits]
            # Kaggle's copy has train/ and val/ under Annotations/ too.
            next_level += [
                path for path in subdirectories if path.name != "Annotations" and path != splits.get("train")
            ]
        current_level = next_level
    return []


def _index_class_directories(split: Path, class_names: list[str], labels: dict[str, int]) -> ImageNetIndex:
    def write_index(path: Path) -> None:
        name_arrays = []
        for directory in class_names:
            names = FilenameArray.from_names(
                f"{directory}/{file}" for file in list_directory(split / directory)[1] if has_image_extension(file)
            )
            check_argument(len(names), f"There are no images in {split / directory}. Unpack that class again.")
            name_arrays.append(names)
        np.savez(
            path,
            text=np.concatenate([names.encoded_names for names in name_arrays]),
            counts=[len(names) for names in name_arrays],
        )

    # Adding, removing or renaming a file changes its directory's timestamps, so the files need no fingerprint.
    fingerprint = compute_file_fingerprint(split / name for name in class_names)
    with np.load(get_or_create_cache_file(("index", split.resolve()), fingerprint, ".npz", write_index)) as index:
        return ImageNetIndex(
            split, FilenameArray(index["text"]), np.repeat([labels[name] for name in class_names], index["counts"])
        )
