"""The record that a run stores of its data, and the exclusion of training images from the scored splits."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from erasing_app.datamodules.splits import Splits
from erasing_app.datasets.base import BatchDataset, FileDataset
from erasing_app.datasets.fingerprint import compute_file_digests, compute_fingerprint, create_recorded_images
from erasing_app.datasets.image_files import ImageFileDataset
from erasing_app.datasets.record import DataRecord, RecordedImage, find_duplicate_reference_indices
from erasing_app.datasets.subset import FileSubset
from erasing_app.errors import check_argument
from erasing_app.packages.samples import Arrays
from erasing_app.structures.spec import Spec

MAX_HASHED_FILES = 50_000
"""A dataset with official splits and more training files than this, such as ImageNet, is indexed by name alone."""
FINGERPRINT_FILE_COUNT = 64
"""The number of files in each split of such a dataset that its fingerprint reads."""


class RecordedDataModule(LightningDataModule, ABC):
    """The base of `DataModule` that relates its data to stored runs.

    The engine sets the attributes, except `excluded_names`, before any data is read. The defaults describe a new run.

    Attributes:
        run_spec: The spec of the run that is opened or resumed. Its classes and preprocessing apply to this data.
        run_record: That run's record of its data.
        conventions: Decisions on how to read the files, such as the mask encoding. Subclasses add those that they
            make, `data_record` stores them, and they are restored when the run is opened.
        is_resuming: Whether training of that run continues, which requires the same training data.
        is_recorded_root: Whether `root` is the directory that the run was trained on.
        earlier_training_images: The images that trained the run in `--model.weights`.
        earlier_val_size: The `val_size` of that earlier run, if it held out validation images from the same data in
            the same way. This run must not hold out more.
        compared_training_images: The training images of the other runs in a comparison.
        excluded_names: By split, the names of the images that `get_scored_split` has excluded.
    """

    def __init__(self) -> None:
        super().__init__()
        self.run_spec: Spec | None = None
        self.run_record: DataRecord | None = None
        self.conventions: dict[str, Any] = {}
        self.is_resuming = False
        self.is_recorded_root = False
        self.earlier_training_images: list[RecordedImage] = []
        self.earlier_val_size: float | None = None
        self.compared_training_images: list[RecordedImage] = []
        self.excluded_names: dict[str, list[str]] = {}
        self._scored_splits: dict[str, BatchDataset | None] = {}

    @abstractmethod
    def load(self) -> Splits:
        """Read the data. It is called once."""

    @abstractmethod
    def load_split(self, split: str) -> BatchDataset | None:
        """Return the "val" or "test" samples."""

    @cached_property
    def _loaded_splits(self) -> Splits:
        return self.load()

    def get_scored_split(self, split: str) -> BatchDataset | None:
        """Return the "val" or "test" samples without copies of training images, which `excluded_names` lists."""
        if split not in self._scored_splits:
            self._scored_splits[split] = self._exclude_training_images(split, self.load_split(split))
        return self._scored_splits[split]

    def list_unchecked_training_images(self) -> list[RecordedImage]:
        """Return the run's training images of which the scored splits may contain copies."""
        return (self.run_record or self.data_record).training_images

    @cached_property
    def data_record(self) -> DataRecord:
        """The record that a run stores of this data."""
        if self.run_record:
            return self.run_record
        train = self._loaded_splits.train
        images = []
        if isinstance(train, FileDataset) and len(train) <= MAX_HASHED_FILES:
            images = create_recorded_images(train.root, list(train.names), "train", use_signatures=False)
        readable_images = [image for image in images if image.digest]
        return DataRecord([*readable_images, *self.earlier_training_images], self.conventions, self.fingerprint)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the images and targets."""
        splits = self._loaded_splits
        is_large = len(splits.train) > MAX_HASHED_FILES
        return compute_fingerprint(
            part for dataset in splits[:3] for part in _iterate_fingerprint_parts(dataset, is_large)
        )

    def matches_record(self, record: DataRecord) -> bool:
        """Return whether this data has the fingerprint of `record`. A record without one matches any data."""
        return record.fingerprint is None or record.fingerprint == self.fingerprint

    def format_scored_files(self) -> str:
        """Return a note on which files a stored run is scored on, or "" if that is evident."""
        return ""

    def write_split_manifest(self, output_directory: Path) -> None:
        """Write the files that describe the splits into the run directory. By default there are none."""

    def _exclude_training_images(self, split: str, dataset: BatchDataset | None) -> BatchDataset | None:
        training_images = [*self.list_unchecked_training_images(), *self.compared_training_images]
        if not training_images or not isinstance(dataset, FileDataset):
            return dataset
        use_signatures = any(image.signature for image in training_images)
        images = create_recorded_images(dataset.root, list(dataset.names), split, use_signatures)
        is_copy = find_duplicate_reference_indices(images, training_images) >= 0
        unseen_indices = torch.from_numpy(~is_copy).nonzero()[:, 0]
        check_argument(
            len(unseen_indices),
            f"All {len(images):,} {split} image(s) under {dataset.root} are training images or near-duplicates "
            "of them. Set --data.root to a directory of other images.",
        )
        self.excluded_names[split] = [dataset.names[index] for index in is_copy.nonzero()[0].tolist()]
        return FileSubset(dataset, unseen_indices) if is_copy.any() else dataset


def _iterate_fingerprint_parts(dataset: BatchDataset | None, sample_files: bool) -> Iterator[str | Tensor]:
    """Yield the values that identify `dataset` in a fingerprint. With `sample_files`, only a few files are read."""
    if isinstance(dataset, Arrays):
        yield from (dataset.images, dataset.targets)
    elif isinstance(dataset, FileDataset):
        yield torch.from_numpy(dataset.names.encoded_names.copy())
        if isinstance(dataset, ImageFileDataset) and isinstance(dataset.targets, Tensor):
            yield dataset.targets
        step = max(1, len(dataset) // FINGERPRINT_FILE_COUNT) if sample_files else 1
        yield from compute_file_digests(dataset.root, [dataset.names[index] for index in range(0, len(dataset), step)])
    elif dataset:
        yield str(len(dataset))
