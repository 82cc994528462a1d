"""The samples of each package, and their geometric transforms."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.data import Dataset

from erasing_app.datasets.base import BatchDataset
from erasing_app.packages.identity_sampler import IdentitySampler
from erasing_app.runtime import seeds
from erasing_app.structures.batch import Batch
from erasing_app.transforms.base import GeometricTransform


@dataclass
class PackageDataset(Dataset[Batch]):
    """Maps a package index to this rank's shard of that package. It is a pure function, so any worker can compute it.

    Attributes:
        dataset: The training samples.
        transforms: The geometric transforms, in order, by the name of their random stream.
        seed: The seed of all random streams.
        batch_count: The number of global batches in a package.
        batch_size: The global batch size.
        rank: This process's rank.
        world_size: The number of processes.
        is_gathered: Whether the shards are concatenated again for selection. Each is then contiguous, so that the
            result does not depend on `world_size`.
        identity_sampler: Orders the samples in groups. If `None`, each epoch is a uniform permutation.
    """

    dataset: BatchDataset
    transforms: Mapping[str, GeometricTransform]
    seed: int
    batch_count: int
    batch_size: int
    rank: int
    world_size: int
    is_gathered: bool = False
    identity_sampler: IdentitySampler | None = None
    _cached_epoch: int | None = field(default=None, init=False)
    _cached_order: Tensor = field(init=False, repr=False)

    def __getitem__(self, package_index: int) -> Batch:
        package_size = self.batch_count * self.batch_size
        start = package_index * package_size
        stop = start + package_size
        indices = self._get_package_shard(self._get_sample_indices(start, stop))
        epochs = self._get_package_shard(torch.arange(start, stop) // self._epoch_length)

        def warp(images: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor | None]:
            for stream, transform in self.transforms.items():
                generator = seeds.create_generator(self.seed, stream, self.rank, package_index)
                bound_transform = transform.bind_sample_indices_and_epochs(indices, epochs)
                if targets is not None and self.dataset.target_type == "boxes":
                    images, targets = bound_transform.move_boxes(images, targets, generator)
                else:
                    images, targets = bound_transform.move(images, targets, generator)
            return images, targets

        dataset_generator = seeds.create_generator(self.seed, "samples", self.rank, package_index)
        return self.dataset.get_batch(indices, warp, dataset_generator)

    def get_rank_shard(self, indices: Tensor) -> Tensor:
        """Return this rank's slice of each global batch in `indices`."""
        return indices.view(-1, self.world_size, self.batch_size // self.world_size)[:, self.rank].flatten()

    @property
    def _epoch_length(self) -> int:
        return len(self.identity_sampler or self.dataset)

    def _get_package_shard(self, values: Tensor) -> Tensor:
        return values.view(self.world_size, -1)[self.rank] if self.is_gathered else self.get_rank_shard(values)

    def _get_sample_indices(self, start: int, stop: int) -> Tensor:
        """Return the slice `start:stop` of the concatenation of all epochs' orders."""
        length = self._epoch_length
        epochs = range(start // length, (stop - 1) // length + 1)
        return torch.cat(
            [
                self._get_epoch_sample_order(epoch)[max(start - epoch * length, 0) : stop - epoch * length]
                for epoch in epochs
            ]
        )

    def _get_epoch_sample_order(self, epoch: int) -> Tensor:
        if self._cached_epoch != epoch:
            generator = seeds.create_generator(self.seed, "order", epoch)
            if self.identity_sampler:
                self._cached_order = self.identity_sampler.shuffle_indices(generator)
            else:
                self._cached_order = torch.randperm(len(self.dataset), generator=generator)
            self._cached_epoch = epoch
        return self._cached_order
