"""Load MNIST, Fashion-MNIST, CIFAR-10 or CIFAR-100 from disk, and download it if necessary."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock

import erasing_app
from erasing_app.datasets.builtin.discovery import DatasetLocation, find_dataset_locations
from erasing_app.datasets.builtin.registry import BUILTIN_DATASETS
from erasing_app.errors import UserError, check_argument, create_unknown_name_error
from erasing_app.io.download import download_file
from erasing_app.io.files import create_writable_directory, get_cache_directory
from erasing_app.structures.batch import Batch


class BuiltinDataset(NamedTuple):
    """A dataset in memory."""

    train: Batch
    test: Batch
    classes: tuple[str, ...]


def load_builtin_dataset(name: str, root: Path | None = None) -> BuiltinDataset:
    """Load the dataset `name` from under `root`. If `root` is `None`, download it to its default root if missing."""
    if name not in BUILTIN_DATASETS:
        raise create_unknown_name_error("dataset", name, BUILTIN_DATASETS)
    location = _select_dataset_location(name, _download_dataset(name) if root is None else root.expanduser().absolute())
    train, test = (
        _create_validated_batch(images, labels, name, location.path) for images, labels in location.read_splits(name)
    )
    return BuiltinDataset(train, test, BUILTIN_DATASETS[name].classes)


def get_default_root(name: str) -> Path:
    """Return `data/<name>` in a source checkout, and `<name>` in the cache directory otherwise."""
    checkout = Path(erasing_app.__file__).parents[1]
    return (checkout / "data" if (checkout / "data" / "README.md").exists() else get_cache_directory()) / name


def _download_dataset(name: str) -> Path:
    root = get_default_root(name)
    metadata = BUILTIN_DATASETS[name]
    missing_files = [file_name for file_name in metadata.files if not (root / file_name).exists()]
    if not missing_files or (
        root.is_dir() and len(missing_files) == len(metadata.files) and find_dataset_locations(root)
    ):
        return root
    try:
        create_writable_directory(root)
    except UserError as error:
        remedy = (
            "Set ERASING_APP_CACHE to a writable directory, or pass" if root.parent == get_cache_directory() else "Pass"
        )
        raise UserError(f"Cannot download {name}: {root} is not writable. {remedy} --data.root.") from error
    with FileLock(root / ".lock"):
        for file_name in missing_files:
            if not (root / file_name).exists():  # Another process may have downloaded it before the lock was acquired.
                download_file(
                    [url.format(name=name) + file_name for url in metadata.mirrors],
                    metadata.files[file_name],
                    root / file_name,
                )
    return root


def _select_dataset_location(name: str, root: Path) -> DatasetLocation:
    remedy = f"Set --data.root to the directory that contains {name}, or omit it to download the dataset."
    check_argument(root.is_dir(), f"{root} is not a directory. {remedy}")
    locations = find_dataset_locations(root)
    if exact_matches := [location for location in locations if location.candidate_names == {name}]:
        return exact_matches[0]
    candidates = [location for location in locations if name in location.candidate_names]
    paths = sorted({str(location.path) for location in candidates})
    check_argument(
        len(paths) < 2, f"Cannot tell which of {' and '.join(paths[:3])} is {name}. Set --data.root to one of them."
    )
    if candidates:
        return candidates[0]
    descriptions = [
        f"{location.path} contains {' or '.join(sorted(location.candidate_names)) or 'other images'}"
        for location in locations[:3]
    ]
    details = (
        "; ".join(descriptions)
        or f"searched for {', '.join(BUILTIN_DATASETS[name].files)}, compressed or not, and train|test/<class>/"
    )
    raise UserError(f"There is no {name} under {root} ({details}). {remedy}")


def _create_validated_batch(images: np.ndarray, labels: np.ndarray, name: str, path: Path) -> Batch:
    metadata = BUILTIN_DATASETS[name]
    message_prefix = f"The files in {path} are not {name}"
    remedy = "Download them again, or change --data.root."
    check_argument(
        len(images) == len(labels), f"{message_prefix}: {len(images):,} images have {len(labels):,} labels. {remedy}"
    )
    check_argument(
        images.shape[1:] == metadata.shape,
        f"{message_prefix}: expected shape {metadata.shape}, got {images.shape[1:]}. {remedy}",
    )
    min_label = labels.min()
    max_label = labels.max()
    check_argument(
        min_label >= 0 and max_label < len(metadata.classes),
        f"{message_prefix}: labels must be in [0, {len(metadata.classes)}), got {min_label} to {max_label}. {remedy}",
    )
    return Batch(torch.from_numpy(images), torch.from_numpy(labels.astype(np.int64)))
