"""Retaining the highest-priority samples of an evaluation for visualization."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class TopKSamples(Metric):
    """The `count` samples with the largest `priority`, each with its rows of the tensors named in `columns`."""

    full_state_update = False

    def __init__(self, count: int, columns: tuple[str, ...]) -> None:
        super().__init__()
        self.count = count
        self.columns = ("priority", *columns)
        for name in self.columns:
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, **columns: Tensor) -> None:
        concatenated = {name: torch.cat([*getattr(self, name), columns[name]]) for name in self.columns}
        for name, column in self._select_top_priority_samples(concatenated).items():
            setattr(self, name, [column])

    def compute(self) -> dict[str, list[Tensor]]:
        concatenated = {name: dim_zero_cat(getattr(self, name)) for name in self.columns}
        return {name: list(column.cpu()) for name, column in self._select_top_priority_samples(concatenated).items()}

    def _select_top_priority_samples(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        order = columns["priority"].argsort(descending=True, stable=True)[: self.count]
        return {name: column[order] for name, column in columns.items()}
