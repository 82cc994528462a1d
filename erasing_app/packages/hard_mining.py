"""The selection of the samples with the largest losses."""

import torch
from torch import Tensor


def select_hard_samples(losses: Tensor, count: int, skip: float = 0.0, group_size: int = 1) -> Tensor:
    """Return the indices of the `count` largest `losses`, after skipping the largest fraction `skip` of all.

    Each group of `group_size` consecutive samples is ranked by its total loss, and is kept or dropped as a unit.
    """
    group_losses = losses.view(-1, group_size).sum(1)
    kept_count = count // group_size
    skipped_count = min(round(skip * len(group_losses)), len(group_losses) - kept_count)
    ranking = group_losses.argsort(descending=True, stable=True)
    return expand_group_indices(ranking[skipped_count : skipped_count + kept_count], group_size)


def expand_group_indices(group_indices: Tensor, group_size: int) -> Tensor:
    """Return the sample indices of the groups at `group_indices`. A group is `group_size` consecutive samples."""
    return (group_indices[:, None] * group_size + torch.arange(group_size, device=group_indices.device)).flatten()
