"""The loader of evaluation batches."""

import math
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, Dataset

from erasing_app.datasets.base import BatchDataset
from erasing_app.runtime.concurrency import get_worker_start_method
from erasing_app.runtime.distributed import get_rank_and_world_size
from erasing_app.structures.batch import Batch


class EvaluationLoader(Dataset[Batch]):
    """This rank's shard of `dataset`, in order. Shards are not padded, so each sample is evaluated exactly once."""

    def __init__(self, dataset: BatchDataset, batch_size: int, num_workers: int = 0) -> None:
        rank, world_size = get_rank_and_world_size()
        self.dataset = dataset
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.indices = torch.arange(len(dataset)).tensor_split(world_size)[rank]

    def __len__(self) -> int:
        return math.ceil(len(self.indices) / self.batch_size)

    def __getitem__(self, batch_index: int) -> Batch:
        start = batch_index * self.batch_size
        return self.dataset.get_batch(self.indices[start : start + self.batch_size])

    def __iter__(self) -> Iterator[Batch]:
        yield from DataLoader(
            self,
            batch_size=None,
            num_workers=self.num_workers,
            multiprocessing_context=get_worker_start_method(self.num_workers),
            generator=torch.Generator(),
        )
