"""The data module for person re-identification."""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from erasing_app.datamodules.image_files import ImageFileDataModule
from erasing_app.datamodules.splits import Splits, create_validation_mask
from erasing_app.datasets.base import BatchDataset
from erasing_app.datasets.filename_array import FilenameArray
from erasing_app.datasets.formats.reidentification import (
    ReIDDatasetName,
    ReIDIndex,
    ReIDRecord,
    count_matched_queries,
    index_reid_dataset,
)
from erasing_app.datasets.image_files import ImageFileDataset
from erasing_app.datasets.indexing.summary import format_skipped_files
from erasing_app.errors import UserError, check_argument
from erasing_app.io.files import write_csv
from erasing_app.packages.identity_sampler import IdentitySampler


class People(ImageFileDataModule):
    """Market-1501, DukeMTMC-reID, CUHK03-NP, or custom images in their layout.

    A training target is the class index of an identity. The other splits have their queries first and then their
    gallery, with the target (identity, camera, is_query).

    Args:
        name: The dataset to use, if the root contains several.
        per_person: The number of images of each identity in a batch, as a triplet loss requires.
        val_size: The count or fraction of the training identities that are held out for validation.
        size: The input size, as [height, width]. Images are stretched to it.
        cache_gb: The maximum decoded size in GB of a split that is cached on disk. 0 disables the cache.
        shared_identities: For identities that occur in both training and query images: `exclude` them from training,
            or `keep` them, as when each directory numbers its identities from 1.
    """

    def __init__(
        self,
        name: ReIDDatasetName | None = None,
        per_person: int | None = None,
        val_size: int | float = 0,
        size: int | list[int] | None = None,
        cache_gb: float = 0.0,
        shared_identities: Literal["exclude", "keep"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(val_size=val_size, size=size or [256, 128], cache_gb=cache_gb, crop="stretch", **kwargs)
        check_argument(self.batch_size >= 2, f"--data.batch_size must be >= 2, got {self.batch_size}.")
        is_valid = per_person is None or (
            per_person >= 2 and self.batch_size % per_person == 0 and self.batch_size > per_person
        )
        check_argument(
            is_valid,
            "--data.per_person must be >= 2, and --data.batch_size a larger multiple of it, "
            f"got {per_person} and {self.batch_size}.",
        )
        self.name: ReIDDatasetName | None = name
        self.per_person = per_person
        self.shared_identities = shared_identities

    @cached_property
    def index(self) -> ReIDIndex:
        index = index_reid_dataset(self.directory, self.name, needs_training=self.is_resuming or not self.run_spec)
        shared = {query.identity for query in index.queries} & {record.identity for record in index.train}
        if shared and self.shared_identities is None and not self.run_spec:
            raise UserError(
                f"{len(shared):,} identity number(s), such as {min(shared)}, are in both bounding_box_train and query. "
                "If they are the same people, set --data.shared_identities exclude to leave them out of training. If "
                "each directory numbers its own people, set --data.shared_identities keep."
            )
        if self.shared_identities != "exclude":
            return index
        reason = "excluded from train: the identity is among the queries"
        excluded = {record.name: reason for record in index.train if record.identity in shared}
        train = [record for record in index.train if record.name not in excluded]
        return index._replace(train=train, skipped=index.skipped | excluded)

    @cached_property
    def _label_by_identity(self) -> dict[int, int]:
        """The class index of each training identity that is not held out."""
        if self.run_spec:
            return {int(name): label for label, name in enumerate(self.run_spec.classes)}
        identities = torch.tensor(sorted({record.identity for record in self.index.train}))
        if self.val_size:
            check_argument(
                self.val_size < len(identities),
                f"--data.val_size must be less than the {len(identities):,} identities, got {self.val_size}.",
            )
            identities = identities[~create_validation_mask(len(identities), self.val_size)]
        check_argument(
            len(identities) >= 2, "Training needs two or more identities. Check bounding_box_train and --data.val_size."
        )
        return {identity: label for label, identity in enumerate(identities.tolist())}

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(f"{identity:04}" for identity in self._label_by_identity)

    @cached_property
    def _labels(self) -> dict[str, int]:
        return {
            name: self._label_by_identity[identity]
            for name, identity, _ in self.index.train
            if identity in self._label_by_identity
        }

    def load(self) -> Splits:
        labels = self._labels
        val = None
        check_argument(
            labels, f"{self.index.directory} has no training images of the run's identities. Check --data.root."
        )
        train = self.create_image_dataset(
            "train", self.index.directory, FilenameArray.from_names(labels), torch.tensor(list(labels.values()))
        )
        held_out = [record for record in self.index.train if record.name not in labels]
        if held_out and self.val_size:
            queries = list({record[1:]: record for record in held_out}.values())
            check_argument(
                count_matched_queries(queries, held_out),
                "No held-out identity has images from two cameras. Increase --data.val_size.",
            )
            val = self._create_retrieval_dataset("val", queries, held_out)
        return Splits(
            train, val, self._create_retrieval_dataset("test", self.index.queries, self.index.gallery), self.classes
        )

    def load_split(self, split: str) -> BatchDataset | None:
        if split == "test":
            return self._create_retrieval_dataset("test", self.index.queries, self.index.gallery)
        return super().load_split(split)

    def create_identity_sampler(self) -> IdentitySampler | None:
        return IdentitySampler(torch.tensor(list(self._labels.values())), self.per_person) if self.per_person else None

    def format_summary(self) -> str:
        index = self.index
        height, width = self.spec.size
        lines = [
            f"{len(self._labels):,} training images of {len(self.classes):,} people, {len(index.queries):,} queries "
            f"and {len(index.gallery):,} gallery images without junk, {height} high and {width} wide"
        ]
        if held_out := len(index.train) - len(self._labels):
            lines.append(f"{held_out:,} images of other identities are held out for validation.")
        if unmatched_count := len(index.queries) - count_matched_queries(index.queries, index.gallery):
            lines.append(
                f"{unmatched_count:,} of the queries have no match from another camera, and will not be scored."
            )
        return "\n".join([*format_skipped_files(index.skipped), *lines])

    def format_scored_files(self) -> str:
        return "" if self.is_recorded_root else "\n".join(format_skipped_files(self.index.skipped))

    def write_split_manifest(self, directory: Path) -> None:
        index = self.index
        records_by_split = {"train": index.train, "query": index.queries, "gallery": index.gallery}
        rows: list[tuple[object, ...]] = [
            (name, "val" if split == "train" and name not in self._labels else split, identity)
            for split, records in records_by_split.items()
            for name, identity, _ in records
        ]
        rows += [(name, "skipped", reason) for name, reason in index.skipped.items()]
        write_csv(directory / "splits.csv", ("path", "split", "target"), rows)

    def _create_retrieval_dataset(
        self, split: str, queries: list[ReIDRecord], gallery: list[ReIDRecord]
    ) -> ImageFileDataset:
        records = queries + gallery
        targets = torch.tensor(
            [(identity, camera, position < len(queries)) for position, (_, identity, camera) in enumerate(records)]
        )
        return self.create_image_dataset(
            split, self.index.directory, FilenameArray.from_names(record.name for record in records), targets, "people"
        )
