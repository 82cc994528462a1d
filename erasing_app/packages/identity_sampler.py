"""Batches of P identities with K images each, for the triplet loss (Hermans et al. 2017)."""

import torch
from torch import Tensor


class IdentitySampler:
    """Orders samples in groups of `group_size` with one label. A label's last group is completed with repeats."""

    def __init__(self, labels: Tensor, group_size: int) -> None:
        self.labels = labels
        self.group_size = group_size
        self._sample_counts = labels.bincount()
        self._group_counts = (self._sample_counts + group_size - 1) // group_size

    def __len__(self) -> int:
        return int(self._group_counts.sum()) * self.group_size

    def shuffle_indices(self, generator: torch.Generator) -> Tensor:
        """Return one epoch's sample indices. A label's groups are evenly spaced, so that two rarely share a batch."""
        sample_counts = self._sample_counts
        group_counts = self._group_counts
        shuffled_indices = torch.randperm(len(self.labels), generator=generator)
        indices_by_label = shuffled_indices[self.labels[shuffled_indices].argsort(stable=True)]
        group_labels = torch.arange(len(group_counts)).repeat_interleave(group_counts)
        index_within_label = torch.arange(len(group_labels)) - (group_counts.cumsum(0) - group_counts)[group_labels]
        member_offsets = index_within_label[:, None] * self.group_size + torch.arange(self.group_size)
        member_offsets %= sample_counts[group_labels, None]
        label_offsets = (sample_counts.cumsum(0) - sample_counts)[group_labels, None]
        label_phases = torch.rand(len(group_counts), generator=generator)
        epoch_fractions = (index_within_label + label_phases[group_labels]) / group_counts[group_labels]
        return indices_by_label[label_offsets + member_offsets][epoch_fractions.argsort(stable=True)].flatten()
