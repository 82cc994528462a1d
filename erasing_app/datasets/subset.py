"""A subset of a dataset of image files."""

from typing import Self

import torch
from torch import Tensor

from erasing_app.datasets.base import FileDataset
from erasing_app.datasets.filename_array import FilenameArray
from erasing_app.structures.batch import Batch, GeometryFunction


class FileSubset:
    """The samples of `dataset` at `indices`, in that order."""

    def __init__(self, dataset: FileDataset, indices: Tensor) -> None:
        self.dataset = dataset
        self.indices = indices
        self.root = dataset.root
        self.target_type = dataset.target_type
        self.names = FilenameArray.from_names(dataset.names[index] for index in indices.tolist())

    def __len__(self) -> int:
        return len(self.indices)

    def get_batch(
        self, indices: Tensor, warp: GeometryFunction | None = None, generator: torch.Generator | None = None
    ) -> Batch:
        return self.dataset.get_batch(self.indices[indices], warp, generator)

    def to(self, device: torch.device) -> Self:
        return self

    @property
    def device(self) -> torch.device:
        return self.dataset.device
