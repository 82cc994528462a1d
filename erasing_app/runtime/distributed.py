"""Collective operations that also work in a single process."""

from typing import Any

import torch
from torch import Tensor, distributed


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the number of processes: (0, 1) without a process group."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def all_gather_tensor(shard: Tensor) -> Tensor:
    """Return the concatenation of each rank's `shard`, in rank order. The shards must have the same shape."""
    _, world_size = get_rank_and_world_size()
    if world_size == 1:
        return shard
    shard = shard.contiguous()
    shards = [torch.empty_like(shard) for _ in range(world_size)]
    distributed.all_gather(shards, shard)
    return torch.cat(shards)


def all_gather_objects(value: Any) -> list[Any]:
    """Return each rank's picklable `value`, in rank order."""
    _, world_size = get_rank_and_world_size()
    values = [value] * world_size
    if world_size > 1:
        distributed.all_gather_object(values, value)
    return values
