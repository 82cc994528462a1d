"""Pixel counts for each class, from which all segmentation metrics are computed."""

import torch
from torch import Tensor
from torchmetrics import Metric

from erasing_app.structures.batch import IGNORE_INDEX


class ClassPixelCounts(Metric):
    """The numbers of correct, predicted and target pixels of each class, as rows of a (3, `class_count`) tensor."""

    full_state_update = False
    counts: Tensor

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(3, class_count, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        """Add masks of class indices. Pixels whose target is `IGNORE_INDEX` are not counted."""
        is_valid = targets != IGNORE_INDEX
        groups = (targets[predictions == targets], predictions[is_valid], targets[is_valid])
        self.counts += torch.stack([torch.bincount(group, minlength=self.counts.shape[1]) for group in groups])

    def compute(self) -> Tensor:
        return self.counts
