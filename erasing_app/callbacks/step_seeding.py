"""Seeding of the random stream that dropout uses."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from erasing_app.runtime import seeds


class StepSeeding(Callback):
    """Seed the default generator from `seed`, the rank and the step, so that a resumed run samples the same values."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        device = pl_module.device
        self._rank = trainer.global_rank
        # torch.manual_seed seeds every device type, which costs as much as a small step.
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        self._set_seed = torch.manual_seed if device.type == "mps" else generator.manual_seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        micro_batch_index = batch_idx % trainer.accumulate_grad_batches
        self._set_seed(seeds.derive_seed(self.seed, "dropout", self._rank, trainer.global_step, micro_batch_index))
