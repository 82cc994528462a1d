"""Find and identify the built-in datasets under a root directory, in any supported layout."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from erasing_app.datasets.builtin.cifar import BATCH_NAMES, read_cifar
from erasing_app.datasets.builtin.idx import read_idx
from erasing_app.datasets.builtin.image_tree import ImageDirectoryTree, to_alphanumeric_key
from erasing_app.datasets.builtin.registry import BUILTIN_DATASETS, FIRST_LABELS
from erasing_app.errors import UserError, check_argument
from erasing_app.io.directories import list_directory

_MAX_SEARCH_DEPTH = 6
_IDX_FILE_NAME = re.compile(r"(train|t10k|test)[-_](images|labels)[-._]idx[13][-._]ubyte(\.gz)?", re.IGNORECASE)
_ARCHIVE_NAME = re.compile(r"cifar[-_]?(100?)\b.*\.(tar|tar\.gz|tgz|zip)", re.IGNORECASE)
_DATASET_DIRECTORY_NAME = re.compile(
    r"(fashionmnist|fashion|fmnist|[keq]?mnist|cifar100?)(png|data|dataset|master|main|raw|images)*"
)


class DatasetLocation(NamedTuple):
    """A dataset on disk: its path, the datasets that it may be, and a reader that takes one of their names."""

    path: Path
    candidate_names: frozenset[str]
    read_splits: Callable[[str], list[tuple[np.ndarray, np.ndarray]]]


def find_dataset_locations(root: Path) -> list[DatasetLocation]:
    """Return every dataset under `root`, the fastest to read first."""
    ranked_locations = sorted(_search_directory(root, 0), key=lambda ranked: ranked[0])
    return [_filter_dataset_candidates(location, root) for _, location in ranked_locations]


def _search_directory(directory: Path, depth: int) -> Iterator[tuple[int, DatasetLocation]]:
    """Yield each location at or below `directory`, with a rank that increases with the cost of reading it."""
    try:
        subdirectory_names, files = list_directory(directory)
    except UserError:
        if depth == 0:
            raise
        return
    # Some archives put each IDX file in a directory of its own name.
    wrappers = [name for name in subdirectory_names if _IDX_FILE_NAME.fullmatch(name)]
    paths = [directory / name / file for name in wrappers for file in list_directory(directory / name)[1]]
    paths += [directory / name for name in reversed(files) if _IDX_FILE_NAME.fullmatch(name)]
    idx_paths = {
        (match[1].lower().replace("test", "t10k"), match[2].lower()): path
        for path in paths
        if (match := _IDX_FILE_NAME.fullmatch(path.name))
    }
    if idx_paths:
        yield (
            0,
            DatasetLocation(
                directory, _identify_idx_dataset(idx_paths), partial(_read_idx_splits, directory, idx_paths)
            ),
        )
    for name, (train, test) in BATCH_NAMES.items():
        if any(file.removesuffix(".bin") in train + test for file in files):
            yield 0, DatasetLocation(directory, frozenset([name]), partial(read_cifar, directory))
    for file in files:
        if match := _ARCHIVE_NAME.fullmatch(file):
            yield (
                1,
                DatasetLocation(
                    directory / file, frozenset([f"cifar{match[1]}"]), partial(read_cifar, directory / file)
                ),
            )
    if tree := ImageDirectoryTree.find_in_directory(directory, subdirectory_names):
        yield 2, DatasetLocation(directory, tree.identify_datasets(), tree.read_splits)
    if depth < _MAX_SEARCH_DEPTH:
        for name in subdirectory_names:
            if name not in wrappers and not (tree and directory / name in tree.splits):
                yield from _search_directory(directory / name, depth + 1)


def _identify_idx_dataset(files: dict[tuple[str, str], Path]) -> frozenset[str]:
    try:
        return frozenset([FIRST_LABELS[tuple(read_idx(files["train", "labels"], 1)[:10].tolist())]])
    except (KeyError, UserError):  # A damaged file is reported only if this location is selected.
        return frozenset(name for name in BUILTIN_DATASETS if name not in BATCH_NAMES)


def _read_idx_splits(
    directory: Path, files: dict[tuple[str, str], Path], name: str
) -> list[tuple[np.ndarray, np.ndarray]]:
    for split in ("train", "t10k"):
        for content, dimension_count in (("images", 3), ("labels", 1)):
            check_argument(
                (split, content) in files,
                f"{directory} lacks {split}-{content}-idx{dimension_count}-ubyte. Download {name} again.",
            )
    return [
        (read_idx(files[split, "images"], 3)[:, None], read_idx(files[split, "labels"], 1))
        for split in ("train", "t10k")
    ]


def _filter_dataset_candidates(location: DatasetLocation, root: Path) -> DatasetLocation:
    """If the content fits several datasets, select the one that the innermost directory below `root` is named after."""
    if len(location.candidate_names) > 1:
        for part in reversed(location.path.relative_to(root).parts):
            if match := _DATASET_DIRECTORY_NAME.fullmatch(to_alphanumeric_key(part)):
                return location._replace(
                    candidate_names=frozenset(["fashion-mnist" if match[1][0] == "f" else match[1]])
                )
    return location
