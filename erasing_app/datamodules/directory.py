"""The base class of data modules that index a user's directory."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from lightning.pytorch.utilities import rank_zero_warn

from erasing_app.datamodules.image_files import ImageFileDataModule
from erasing_app.datamodules.splits import Splits
from erasing_app.datasets.base import BatchDataset
from erasing_app.datasets.fingerprint import compute_file_digests, compute_fingerprint
from erasing_app.datasets.indexing.index import DatasetIndex, IndexEntry
from erasing_app.datasets.indexing.inspection import FileMetadata
from erasing_app.datasets.indexing.summary import format_dataset_summary, format_skipped_files, write_split_manifest
from erasing_app.datasets.record import EXCLUDED, INHERITED, DataRecord, RecordedImage
from erasing_app.datasets.splits.assignment import create_missing_splits_without_leaks
from erasing_app.datasets.splits.restoration import restore_splits, select_scored_splits
from erasing_app.errors import check_argument


class DirectoryDataModule(ImageFileDataModule):
    """A directory whose missing splits are taken from its training images, by a hash of their content.

    Args:
        val_size: Count or fraction of the training images that become the validation split, if there is none.
        test_size: The same for the test split, if there is neither a test nor a validation split.
        split_directories: The split of directories whose role is ambiguous, by name or path, such as
            {test_track: none, holdout_2: test}. `none` is a class or ordinary data.
        group_near_duplicates: Keep near-duplicate images in one split. If false, only identical files are.
    """

    stratified: ClassVar[bool] = False
    """Whether `IndexEntry.label` is a class name, so that each class is split separately, or an annotation file."""

    def __init__(
        self,
        val_size: int | float = 0.1,
        test_size: int | float = 0.2,
        split_directories: dict[str, Literal["train", "val", "test", "none"]] | None = None,
        group_near_duplicates: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(val_size=val_size, **kwargs)
        is_valid = 0 < test_size < 1 or (test_size >= 1 and test_size % 1 == 0)
        check_argument(is_valid, f"--data.test_size must be a fraction in (0, 1) or an integer >= 1, got {test_size}.")
        self.sizes = {"val": val_size, "test": test_size}
        self.split_directories = split_directories
        self.group_near_duplicates = group_near_duplicates
        self._is_other_data = False

    @abstractmethod
    def index_files(self) -> DatasetIndex:
        """List every usable image with the split that the directory layout gives it, or "train" if it gives none."""

    @abstractmethod
    def create_dataset(self, split: str, entries: list[IndexEntry]) -> BatchDataset:
        """Create the dataset of one split."""

    def count_targets(self, entries: Sequence[IndexEntry]) -> Counter[tuple[str, str]]:
        """Count the images or objects of each (class, split), for the summary."""
        return Counter((entry.label, entry.split) for entry in entries if self.stratified)

    def check_splits(self, index: DatasetIndex) -> None:
        """Raise `UserError` if a new run cannot be trained on the completed splits."""

    @cached_property
    def index(self) -> DatasetIndex:
        """The index with its final splits: decided here for a new run, and read from the record of a stored one."""
        index = self.index_files()
        if self.run_record:
            self._apply_recorded_splits(index, self.run_record)
        else:
            create_missing_splits_without_leaks(
                index, self.sizes, self.stratified, self.group_near_duplicates, self.earlier_training_images
            )
        index.counts = self.count_targets(index.entries)
        if not self.run_record:
            self.check_splits(index)
        return index

    def _apply_recorded_splits(self, index: DatasetIndex, record: DataRecord) -> None:
        is_own_root = self.is_recorded_root or self.is_resuming
        if not record.images and is_own_root:
            # A checkpoint of format 1 without its splits.csv: that format split by file digests alone.
            create_missing_splits_without_leaks(index, self.sizes, self.stratified, use_signatures=False)
        elif restore_splits(index, record, is_own_root) and (index.get_entries("train") or not self.is_resuming):
            if index.changes and self.is_resuming:
                rank_zero_warn(f"The images in {self.root} have changed. {' '.join(index.changes)}")
        else:
            check_argument(
                not self.is_resuming, f"{self.root} is not the data that the run started on. Check --data.root."
            )
            check_argument(
                record.images or index.get_entries("test") or index.get_entries("val"),
                "This checkpoint of format 1 does not record its training images. Put its run's splits.csv beside it.",
            )
            select_scored_splits(index)
            self._is_other_data = True

    @property
    def classes(self) -> tuple[str, ...]:
        return self.run_spec.classes if self.run_spec else self.index.classes

    def get_image_metadata(self) -> list[FileMetadata]:
        return [entry.metadata for entry in self.index.entries]

    def load(self) -> Splits:
        test_entries = self.index.get_entries("test")
        train = self.create_dataset("train", self.index.get_entries("train") or test_entries)
        val = self.create_dataset("val", entries) if (entries := self.index.get_entries("val")) else None
        return Splits(train, val, self.create_dataset("test", test_entries), self.classes)

    def load_split(self, split: str) -> BatchDataset | None:
        entries = self.index.get_entries(split)
        if self._is_other_data:
            entries = entries or self.index.get_entries("test")
        return self.create_dataset(split, entries) if entries else None

    def list_unchecked_training_images(self) -> list[RecordedImage]:
        return self.run_record.training_images if self.run_record and self._is_other_data else []

    @cached_property
    def data_record(self) -> DataRecord:
        if self.run_record and self.run_record.images:
            return replace(self.run_record, conventions=self.conventions)
        entries = [*self.index.entries, *(entry._replace(split=EXCLUDED) for entry in self.index.excluded)]
        images = [entry.to_recorded_image(self.group_near_duplicates) for entry in entries]
        return DataRecord([*images, *self.earlier_training_images], self.conventions, self.fingerprint)

    @cached_property
    def fingerprint(self) -> str:
        entries = sorted([*self.index.entries, *self.index.excluded], key=lambda entry: entry.name)
        labels = [entry.label for entry in entries]
        targets = labels if self.stratified else compute_file_digests(self.directory, labels)
        return compute_fingerprint([*(f"{entry.name} {entry.split} {entry.digest}" for entry in entries), *targets])

    def matches_record(self, record: DataRecord) -> bool:
        if record.fingerprint:
            return super().matches_record(record)
        current = {(entry.name, entry.digest) for entry in (*self.index.entries, *self.index.excluded)}
        recorded = {(image.name, image.digest) for image in record.images if image.split != INHERITED}
        return recorded <= current and len(recorded) >= len(self.index.entries)

    def format_summary(self) -> str:
        return f"{format_dataset_summary(self.index)}\n{super().format_summary()}"

    def format_scored_files(self) -> str:
        if not self._is_other_data:
            return "\n".join(self.index.changes)
        lines = [*self.index.notes, *format_skipped_files(self.index.skipped)]
        if unused_count := len(self.index.get_entries("train")):
            lines.append(f"{unused_count:,} image(s) outside the validation and test directories are not scored.")
        return "\n".join(lines)

    def write_split_manifest(self, directory: Path) -> None:
        write_split_manifest(self.index, directory / "splits.csv")
