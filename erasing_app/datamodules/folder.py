"""A user's directory of images, with one subdirectory for each class."""

import torch

from erasing_app.datamodules.directory import DirectoryDataModule
from erasing_app.datasets.base import BatchDataset
from erasing_app.datasets.filename_array import FilenameArray
from erasing_app.datasets.formats.class_directories import index_class_directories
from erasing_app.datasets.indexing.class_names import check_known_classes
from erasing_app.datasets.indexing.index import DatasetIndex, IndexEntry


class Folder(DirectoryDataModule):
    """Images with one subdirectory per class, optionally under train/, val/ and test/."""

    stratified = True

    def index_files(self) -> DatasetIndex:
        run_classes = self.run_spec.classes if self.run_spec else ()
        return index_class_directories(
            self.directory, self.split_directories, run_classes, self.is_recorded_root or self.is_resuming
        )

    def create_dataset(self, split: str, entries: list[IndexEntry]) -> BatchDataset:
        check_known_classes({entry.label: entry.name for entry in entries}, self.classes)
        labels = {name: label for label, name in enumerate(self.classes)}
        targets = torch.tensor([labels[entry.label] for entry in entries])
        return self.create_image_dataset(
            split, self.directory, FilenameArray.from_names(entry.name for entry in entries), targets
        )
