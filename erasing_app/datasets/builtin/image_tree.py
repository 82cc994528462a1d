"""Read built-in datasets that are stored as `train|test/<class>/*.png`."""

import re
from pathlib import Path
from typing import Self

import numpy as np

from erasing_app.datasets.builtin.registry import BUILTIN_DATASETS, MNIST_TEST_COUNTS
from erasing_app.datasets.images import ImageDecodeError, open_image
from erasing_app.errors import check_argument
from erasing_app.io.cache import compute_file_fingerprint, get_or_create_cache_file
from erasing_app.io.directories import has_image_extension, list_directory, walk_files
from erasing_app.runtime.concurrency import track_progress

_SYNONYMS = {"tshirt": "tshirttop", "top": "tshirttop", "plane": "airplane", "car": "automobile"}


def to_alphanumeric_key(name: str) -> str:
    """Return `name` in lowercase, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


class ImageDirectoryTree:
    """A training and a test directory, each with one subdirectory per class."""

    def __init__(self, train: Path, test: Path) -> None:
        self.splits = (train, test)
        self.classes = sorted({name for split in self.splits for name in list_directory(split)[0]})

    @classmethod
    def find_in_directory(cls, directory: Path, subdirectory_names: list[str]) -> Self | None:
        path_by_split = {name.lower().removesuffix("ing"): directory / name for name in subdirectory_names}
        tree = cls(path_by_split["train"], path_by_split["test"]) if {"train", "test"} <= path_by_split.keys() else None
        return tree if tree and tree.classes else None

    def identify_datasets(self) -> frozenset[str]:
        """Return the datasets that match the class names, the image size and the test image counts."""
        names = {name for name in BUILTIN_DATASETS if self._map_directories_to_labels(name)}
        if not names:
            return frozenset()
        if (
            len(complete_names := {name for name in names if len(BUILTIN_DATASETS[name].classes) == len(self.classes)})
            > 0
        ):
            names = complete_names
        if size := self._read_image_size():
            names = {name for name in names if BUILTIN_DATASETS[name].shape[1:] == size}
        if "mnist" in names:
            counts = [len(_list_image_paths(self.splits[1] / name)) for name in list_directory(self.splits[1])[0]]
            if counts == MNIST_TEST_COUNTS:
                return frozenset(["mnist"])
            if counts == [1000] * 10:
                names.remove("mnist")
        return frozenset(names)

    def read_splits(self, name: str) -> list[tuple[np.ndarray, np.ndarray]]:
        labels = self._map_directories_to_labels(name)
        splits = []
        for split in self.splits:
            paths_by_class = {directory: _list_image_paths(split / directory) for directory in list_directory(split)[0]}
            paths = [
                path
                for directory in sorted(paths_by_class, key=labels.__getitem__)
                for path in paths_by_class[directory]
            ]
            check_argument(paths, f"There are no images in {split}. Download {name} again.")
            targets = np.sort(
                np.repeat(
                    [labels[directory] for directory in paths_by_class],
                    [len(class_paths) for class_paths in paths_by_class.values()],
                )
            )
            splits.append((_load_images(split, paths, name), targets))
        return splits

    def _map_directories_to_labels(self, name: str) -> dict[str, int]:
        """Return each class directory's label in the dataset `name`, or {} if one is not a class of that dataset."""
        label_by_class = {
            to_alphanumeric_key(class_name): label for label, class_name in enumerate(BUILTIN_DATASETS[name].classes)
        }
        labels = {}
        for directory in self.classes:
            number, class_name = re.fullmatch(r"(?:class)?([0-9]*)(.*)", to_alphanumeric_key(directory)).groups()  # type: ignore[union-attr]
            label = label_by_class.get(_SYNONYMS.get(class_name, class_name), -1) if class_name else int(number or -1)
            if not 0 <= label < len(label_by_class):
                return {}
            labels[directory] = label
        return labels

    def _read_image_size(self) -> tuple[int, int] | None:
        first_name = next((name for name in walk_files(self.splits[1]) if has_image_extension(name)), None)
        try:
            return open_image(self.splits[1] / first_name).size if first_name else None
        except ImageDecodeError:  # The error is reported only if this location is selected.
            return None


def _list_image_paths(directory: Path) -> list[str]:
    return [f"{directory}/{name}" for name in walk_files(directory) if has_image_extension(name)]


def _load_images(split: Path, paths: list[str], name: str) -> np.ndarray:
    channels, height, width = BUILTIN_DATASETS[name].shape

    def decode_image(path: str) -> np.ndarray:
        image = open_image(path, "L" if channels == 1 else "RGB")
        check_argument(image.size == (width, height), f"{path} must be {width}x{height} for {name}. Remove it.")
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def write_cache_file(cache_path: Path) -> None:
        # Threads cost more than they save on files this small.
        images = [decode_image(path) for path in track_progress(paths, "Decoding and caching images")]
        np.save(cache_path, np.ascontiguousarray(np.stack(images)))

    return np.load(
        get_or_create_cache_file((name, split.resolve()), compute_file_fingerprint(paths), ".npy", write_cache_file)
    )
