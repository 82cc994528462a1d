"""The infinite stream of training batches."""

import atexit
import math
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from erasing_app.datasets.base import BatchDataset
from erasing_app.errors import UserError, check_argument
from erasing_app.packages.hard_mining import expand_group_indices
from erasing_app.packages.identity_sampler import IdentitySampler
from erasing_app.packages.package_dataset import PackageDataset
from erasing_app.packages.samples import Arrays
from erasing_app.packages.workers import prefetch_packages
from erasing_app.runtime import seeds
from erasing_app.runtime.devices import copy_to_device
from erasing_app.runtime.distributed import all_gather_tensor, get_rank_and_world_size
from erasing_app.structures.batch import Batch, TargetType
from erasing_app.transforms.base import ErasingTransform, GeometricTransform
from erasing_app.transforms.letterbox import erase_letterboxed_images

_last_positions: dict[tuple[int, ...], tuple[int | None, int]] = {}
"""Each stream's last epoch (`None` after loading a state) and position, for a loader that replaces another.

Lightning passes no state to a reloaded training loader. The epoch alone does not determine the position:
`limit_train_batches` shortens epochs, and resuming with `max_steps` can insert an epoch of one batch.
"""


class SampleSelector(Protocol):
    """Selects the fraction `share` of each package for training."""

    share: float

    def select_indices(self, package_index: int, shard: Batch, count: int, /) -> Tensor:
        """Return `count` indices into the package: the shards of all ranks, concatenated. `shard` is this rank's."""


class Packages:
    """A loader of `(images, targets)` batches from an infinite stream of packages (Yamashita et al. 2015).

    Each package is sampled, geometrically transformed, reduced by `HardSampleSelection` if that callback is present,
    erased, and split into batches. One iteration yields as many samples as the dataset has, and continues where the
    previous one stopped. Use it in place of a DataLoader: it shards itself in distributed training, and Lightning's
    checkpoints store its position.

    Args:
        images: uint8 images (N,C,H,W), or any `BatchDataset`.
        targets: Labels (N,), masks (N,H,W) or (N,K,H,W), or other values (N,...). Omit it with a `BatchDataset`.
        target_type: "masks" or "boxes" for targets that are transformed with the images; "labels", "people" or
            "values" for those that are not. If `None`, it is inferred from the shape and dtype of `targets`.
        batch_size: The number of samples in one optimizer step, over all processes and accumulated batches.
        size: The number of samples in a package, rounded to a multiple of `batch_size`.
        generation: The first geometric transform, usually `Generation`.
        erasing: The erasing transform, which is applied after selection.
        geometry: Further geometric transforms, such as crops and flips, by the name of their random stream.
        seed: The seed of all random streams.
        num_workers: The number of processes that prefetch packages. The batches do not depend on it.
        accumulate: The number of batches that each step's samples are split into, for gradient accumulation.
        device: The device of the batches. If `None`, that of `images`.
        groups: A sampler that keeps samples with the same label together.

    Example:
        >>> images = torch.zeros(100, 1, 28, 28, dtype=torch.uint8)
        >>> labels = torch.arange(100) % 10
        >>> loader = Packages(images, labels, batch_size=20, generation=Generation(), erasing=RandomErasing())
        >>> batch_images, batch_labels = next(iter(loader))
        >>> batch_images.shape
        torch.Size([20, 1, 28, 28])
    """

    def __init__(
        self,
        images: Tensor | BatchDataset,
        targets: Tensor | None = None,
        *,
        target_type: TargetType | None = None,
        batch_size: int = 10,
        size: int = 1000,
        generation: GeometricTransform | None = None,
        erasing: ErasingTransform | None = None,
        geometry: Mapping[str, GeometricTransform] | None = None,
        seed: int = 0,
        num_workers: int = 0,
        accumulate: int = 1,
        device: torch.device | None = None,
        groups: IdentitySampler | None = None,
    ) -> None:
        self.dataset = _create_dataset(images, targets, target_type, has_geometry=bool(generation or geometry))
        check_argument(len(self.dataset), "images must contain at least one training sample, got 0.")
        check_argument(
            batch_size >= 1 and size >= 1, f"batch_size and size must be at least 1, got {batch_size} and {size}."
        )
        self.batch_size = batch_size
        self.size = size
        self.erasing = erasing
        self.geometry = ({"warp": generation} if generation else {}) | dict(geometry or {})
        self.seed = seed
        self.num_workers = num_workers
        self.accumulate = accumulate
        self.device = device or self.dataset.device
        self.identity_sampler = groups
        self.group_size = groups.group_size if groups else 1
        self.selector: SampleSelector | None = None
        self.position = 0
        self._epoch: int | None = None
        self._stream_key = (seed, len(self.dataset), batch_size, accumulate)
        self._batches: Generator[Batch, None, None] | None = None
        atexit.register(_close_loader, weakref.ref(self))

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size) * self.accumulate

    def __iter__(self) -> Iterator[Batch]:
        # No package is created before the first batch is requested. By then `selector` is set, and it scores with the
        # weights of that step.
        for _ in range(len(self)):
            # Without a reference cycle, the workers stop as soon as this loader is replaced.
            self._batches = self._batches or type(self)._generate_batches(weakref.proxy(self))
            batch = next(self._batches)
            self.position += 1
            if self._epoch is not None:
                self._record_stream_position()
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """Begin `epoch`. A new loader continues the stream of the equivalent loader of the previous epoch."""
        if self.position == 0 and epoch > 0:
            last_epoch, position = _last_positions.get(self._stream_key, (epoch, 0))
            self.position = position if last_epoch in (epoch - 1, None) else epoch * len(self)
        self._epoch = epoch
        self._record_stream_position()

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """Lightning calls `batch_sampler.sampler.set_epoch` on its training loader before each epoch."""
        return SimpleNamespace(sampler=self)

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.close()
        self.position = state["position"]
        self._record_stream_position()

    def close(self) -> None:
        """Stop the workers. The next iteration starts new ones."""
        self._batches = None

    @property
    def steps_per_package(self) -> int:
        """The number of optimizer steps that one package supplies."""
        return max(1, round(self.size * self._kept_fraction / self.batch_size))

    def create_package_dataset(self) -> PackageDataset:
        """Return the dataset of this rank's package shards, before selection and erasing."""
        rank, world_size = get_rank_and_world_size()
        self.check_batch_size(world_size)
        batch_count = round(self.steps_per_package / self._kept_fraction)
        if self._kept_fraction < 1:
            batch_count = max(batch_count, self.steps_per_package + 1)
        return PackageDataset(
            self.dataset,
            self.geometry,
            self.seed,
            batch_count,
            self.batch_size,
            rank,
            world_size,
            is_gathered=self.selector is not None,
            identity_sampler=self.identity_sampler,
        )

    def check_batch_size(self, world_size: int) -> None:
        """Raise `UserError` unless `batch_size` divides evenly among processes, accumulated batches and groups."""
        divisor = world_size * self.accumulate * self.group_size
        lower_size = self.batch_size - self.batch_size % divisor
        if lower_size == self.batch_size:
            return
        partition = f"{world_size} device(s)"
        if self.accumulate > 1:
            partition += f" and {self.accumulate} accumulated batches"
        if self.identity_sampler:
            partition += f" in groups of {self.group_size}"
        nearest_sizes = " or ".join(str(size) for size in (lower_size, lower_size + divisor) if size)
        remedy = f"Use a batch_size of {nearest_sizes}" + (", or fewer devices" if world_size > 1 else "")
        raise UserError(f"A batch of {self.batch_size} cannot be split over {partition}. {remedy}.")

    @property
    def _kept_fraction(self) -> float:
        return self.selector.share if self.selector else 1.0

    def _record_stream_position(self) -> None:
        _last_positions[self._stream_key] = (self._epoch, self.position)

    def _generate_batches(self) -> Generator[Batch, None, None]:
        dataset = self.create_package_dataset()
        start_index, skipped_batch_count = divmod(self.position, self.steps_per_package * self.accumulate)
        micro_batch_size = self.batch_size // dataset.world_size // self.accumulate
        shards = prefetch_packages(dataset, start_index, self.num_workers, pin_memory=self.device.type == "cuda")
        with closing(shards):
            for package_index, shard in enumerate(shards, start_index):
                selected = self._select_samples(package_index, shard.to(self.device), dataset)
                erased = self._erase_images(package_index, selected, dataset.rank)
                yield from erased.split(micro_batch_size)[skipped_batch_count:]
                skipped_batch_count = 0

    def _select_samples(self, package_index: int, shard: Batch, dataset: PackageDataset) -> Batch:
        """Return this rank's part of the samples that `selector` keeps of the package, shuffled."""
        if self.selector is None:
            return shard
        kept_indices = self.selector.select_indices(package_index, shard, self.steps_per_package * self.batch_size)
        generator = seeds.create_generator(self.seed, "shuffle", package_index)
        group_order = torch.randperm(len(kept_indices) // self.group_size, generator=generator)
        local_order = dataset.get_rank_shard(expand_group_indices(group_order, self.group_size))
        local_indices = copy_to_device(kept_indices, self.device)[copy_to_device(local_order, self.device)]
        return shard.map_tensors(all_gather_tensor).select_samples(local_indices)

    def _erase_images(self, package_index: int, batch: Batch, rank: int) -> Batch:
        if self.erasing is None:
            return batch
        generator = seeds.create_generator(self.seed, "erase", rank, package_index)
        if self.dataset.target_type == "boxes":
            return replace(batch, images=erase_letterboxed_images(self.erasing, batch, generator))
        return replace(batch, images=self.erasing(batch.images, generator))


def _create_dataset(
    images: Tensor | BatchDataset, targets: Tensor | None, target_type: TargetType | None, has_geometry: bool
) -> BatchDataset:
    """Return the dataset that the arguments of `Packages` describe."""
    check_argument(not isinstance(images, np.ndarray), "images must be a tensor. Convert it with torch.from_numpy.")
    if not isinstance(images, Tensor):
        check_argument(target_type is None, "A dataset declares its own target type. Omit target_type.")
        return images
    if not isinstance(targets, Tensor):
        raise UserError(f"targets must be a tensor, such as the labels or masks, got {type(targets).__name__}.")
    dataset = Arrays(images, targets, target_type)
    if has_geometry:
        # A geometric transform would leave these targets misaligned with their images.
        check_argument(
            not hasattr(targets, "canvas_size"), f"Packages cannot move {type(targets).__name__}. Use a DataLoader."
        )
        check_argument(
            dataset.target_type != "masks" or (targets.ndim >= 3 and targets.shape[-2:] == images.shape[2:]),
            f"Masks must have shape (N,H,W) or (N,K,H,W) for images of shape {tuple(images.shape)}, "
            f"got {tuple(targets.shape)}. For targets that must not be transformed, pass target_type='values'.",
        )
    return dataset


def _close_loader(reference: "weakref.ref[Packages]") -> None:
    """Stop a loader's workers at exit. Python would send them SIGTERM, which they ignore, and wait forever."""
    if (loader := reference()) is not None:
        loader.close()
