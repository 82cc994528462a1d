"""The protocols that datasets implement."""

from pathlib import Path
from typing import Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from erasing_app.datasets.filename_array import FilenameArray
from erasing_app.structures.batch import Batch, GeometryFunction, TargetType


@runtime_checkable
class BatchDataset(Protocol):
    """One split of a dataset, indexed by a tensor of sample indices."""

    def __len__(self) -> int: ...

    def get_batch(
        self, indices: Tensor, warp: GeometryFunction | None = None, generator: torch.Generator | None = None
    ) -> Batch:
        """Return a copy of the samples at `indices`.

        In training, `warp` is the geometric transform to apply, and `generator` serves the dataset's random sampling.
        """

    def to(self, device: torch.device) -> Self:
        """Return the dataset on `device`, or itself if it cannot be transferred."""

    @property
    def device(self) -> torch.device:
        """The device of the batches that `get_batch` returns."""

    @property
    def target_type(self) -> TargetType:
        """The type of the targets, which selects how they are transformed and which tasks accept them."""


@runtime_checkable
class FileDataset(BatchDataset, Protocol):
    """A dataset whose sample `index` is read from `root / names[index]`."""

    root: Path
    names: FilenameArray
