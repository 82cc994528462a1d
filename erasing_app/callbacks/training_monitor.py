"""Low-overhead monitoring of a run: training metrics, training time and divergence."""

import time
from collections.abc import Mapping
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from erasing_app.errors import RunAbortedError
from erasing_app.runtime.distributed import all_gather_objects, get_rank_and_world_size

DIVERGENCE_REMEDY = "The last checkpoint precedes that step. Start a new run with a lower --model.lr."
MIN_RECENT_BATCH_COUNT = 5
MAX_RECENT_BATCH_COUNT = 50


class TrainingMonitor(Callback):
    """Log the mean outputs of `training_step` every `log_every_n_steps`, and stop if the loss is not finite.

    Until then the outputs stay on their device, since reading one synchronizes with a GPU, and `self.log` costs as
    much as a small step. The timer starts at the setup of training, and is paused during evaluation.
    """

    def __init__(self) -> None:
        self._pending_outputs: list[Mapping[str, Tensor]] = []
        self._logged_metrics: dict[str, float] = {}
        self._accumulated_seconds = 0.0
        self._timer_start: float | None = None
        self._learning_rate = 0.0

    @property
    def training_seconds(self) -> float:
        """The training time, including that of earlier attempts of a resumed run."""
        if self._timer_start is None:
            return self._accumulated_seconds
        return self._accumulated_seconds + time.perf_counter() - self._timer_start

    def get_recent_metrics(self) -> dict[str, float]:
        """Return this process's mean step outputs over the last few steps."""
        if len(self._pending_outputs) < MIN_RECENT_BATCH_COUNT and self._logged_metrics:
            return self._logged_metrics
        return _average_outputs(self._pending_outputs[-MAX_RECENT_BATCH_COUNT:])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._timer_start = time.perf_counter()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_count = trainer.estimated_stepping_batches
        self._pending_outputs = [
            {name: value.to(pl_module.device) for name, value in outputs.items()} for outputs in self._pending_outputs
        ]

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._learning_rate = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(
        self, trainer: Any, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if outputs:
            self._pending_outputs.append(outputs)
        batches_per_row = trainer.accumulate_grad_batches * (trainer.log_every_n_steps or 1000)
        if len(self._pending_outputs) >= batches_per_row or trainer.global_step == self._step_count:
            self._log_pending_outputs(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_losses_are_finite(trainer)
        self._pause_timer()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._timer_start = time.perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_pending_outputs(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause_timer()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._check_losses_are_finite(trainer)
        if not all(tensor.isfinite().all() for tensor in pl_module.state_dict().values()):
            raise RunAbortedError(f"The weights are not finite at step {trainer.global_step}. {DIVERGENCE_REMEDY}")

    @property
    def state_key(self) -> str:
        """The key of this callback's state in stored checkpoints."""
        return "Meter"

    def state_dict(self) -> dict[str, Any]:
        local_rows = [
            {name: value.item() for name, value in _select_scalars(outputs).items()}
            for outputs in self._pending_outputs
        ]
        return {
            "seconds": self.training_seconds,
            "pending": all_gather_objects(local_rows),
            "lr": float(self._learning_rate),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._accumulated_seconds = state_dict["seconds"]
        self._learning_rate = state_dict["lr"]
        rank, _ = get_rank_and_world_size()
        local_rows = state_dict["pending"][rank % len(state_dict["pending"])]
        self._pending_outputs = [{name: torch.tensor(value) for name, value in row.items()} for row in local_rows]

    def _pause_timer(self) -> None:
        self._accumulated_seconds = self.training_seconds
        self._timer_start = None

    def _check_losses_are_finite(self, trainer: Trainer) -> None:
        """Raise a `RunAbortedError` that names the first pending step whose loss is not finite, if there is one."""
        if not self._pending_outputs:
            return
        losses = trainer.strategy.reduce(torch.stack([outputs["loss"] for outputs in self._pending_outputs]))
        is_finite = losses.isfinite()
        if not is_finite.all():
            later_batch_count = len(losses) - 1 - int(is_finite.int().argmin())
            step = trainer.global_step - later_batch_count // trainer.accumulate_grad_batches
            raise RunAbortedError(f"The loss is not finite at step {step}. {DIVERGENCE_REMEDY}")

    def _log_pending_outputs(self, trainer: Trainer) -> None:
        if not self._pending_outputs:
            return
        self._check_losses_are_finite(trainer)
        self._logged_metrics = _average_outputs(self._pending_outputs)
        self._pending_outputs = []
        local_values = torch.tensor(list(self._logged_metrics.values()), device=trainer.strategy.root_device)
        global_values = trainer.strategy.reduce(local_values).tolist()
        row = {f"train/{name}": value for name, value in zip(self._logged_metrics, global_values, strict=True)}
        row["lr"] = float(self._learning_rate)
        row["seconds"] = self.training_seconds
        row["memory_mb"] = psutil.Process().memory_info().rss / 2**20
        for logger in trainer.loggers:
            logger.log_metrics(row, trainer.global_step)


def _select_scalars(outputs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in outputs.items() if isinstance(value, Tensor) and value.ndim == 0}


def _average_outputs(rows: list[Mapping[str, Tensor]]) -> dict[str, float]:
    """Return the mean of each scalar in `rows`, with the loss first."""
    names = sorted(_select_scalars(rows[0]), key=lambda name: name != "loss") if rows else []
    return {name: torch.stack([row[name] for row in rows]).float().mean().item() for name in names}
