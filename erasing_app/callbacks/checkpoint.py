"""Checkpoint scheduling and atomic checkpoint files."""

import signal
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from erasing_app.callbacks.csv_logger import ResumableCSVLogger
from erasing_app.errors import RunAbortedError, check_argument
from erasing_app.runs.checkpoint import FORMAT_VERSION, METADATA_KEY, read_checkpoint, write_checkpoint
from erasing_app.runs.directory import RunDirectory
from erasing_app.runtime.distributed import all_gather_tensor
from erasing_app.runtime.signals import STOP_SIGNALS, GracefulSignalHandler

SAVE_INTERVAL_SECONDS = 180
PARAMETERS_PER_INTERVAL_STEP = 100_000
"""Saving a large network takes several steps' time, so the save interval grows by one step per this many parameters."""
SYNC_INTERVAL_STEPS = 10
"""All processes must agree to save or stop, and synchronizing at every step would slow them down."""
SHORT_VALIDATION_SECONDS = 3.0
"""A signal waits for a validation of this length. A longer one is aborted, so a checkpoint is written before it."""


class AtomicCheckpointIO(TorchCheckpointIO):
    """Write checkpoints atomically, and read them without executing code.

    Args:
        metadata: The settings and the data description, which make a checkpoint self-contained.
    """

    def __init__(self, metadata: dict[str, Any]) -> None:
        self.metadata = {"format": FORMAT_VERSION, **metadata}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(Path(path), checkpoint | {METADATA_KEY: self.metadata})

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class RunCheckpoint(Checkpoint):
    """Write `last.ckpt` every tenth of the run, every few minutes and on a signal, and `best.ckpt` after validations.

    Args:
        run: The directory of the checkpoints.
        csv_logger: Flushed before each `last.ckpt`, so that `metrics.csv` always covers the checkpoint's steps.
        monitored_metric: The score that selects the best checkpoint, and "min" or "max". If `None`, there is no best.
    """

    def __init__(
        self, run: RunDirectory, csv_logger: ResumableCSVLogger, monitored_metric: tuple[str, str] | None
    ) -> None:
        self.run = run
        self.csv_logger = csv_logger
        self.monitored_metric = monitored_metric
        self.best_result: dict[str, Any] = {}
        self.resumed_step = 0
        self.last_saved_step = 0
        self.last_validated_step = 0
        self._local_signal = 0
        self._synchronized_signal = 0
        self._is_save_due = False
        self._validation_start_time = 0.0
        self._is_validation_long = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = all_gather_tensor(torch.tensor([trainer.global_step], device=pl_module.device))
        check_argument(
            steps.min() == steps.max(), f"{self.run.path} is not visible on every node. Use a shared file system."
        )
        parameter_count = sum(parameter.numel() for parameter in pl_module.parameters())
        self._save_interval_steps = max(
            1, int(trainer.estimated_stepping_batches) // 10, parameter_count // PARAMETERS_PER_INTERVAL_STEP
        )
        self._save_deadline = time.monotonic() + SAVE_INTERVAL_SECONDS
        # Lightning restores the previous handlers when the fit ends.
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, GracefulSignalHandler(self._record_signal))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        step = trainer.global_step
        precedes_validation = _validates_after_next_step(trainer, batch_idx)
        if trainer.world_size == 1 or step % SYNC_INTERVAL_STEPS == 0 or precedes_validation:
            self._synchronize_checkpoint_requests(
                trainer, request_save=precedes_validation and self._is_validation_long
            )
        if step % self._save_interval_steps == 0:
            self._is_save_due = True
        # Resuming from immediately before a validation would skip it, and so a candidate for the best checkpoint.
        if self._is_save_due and not trainer.is_last_batch and not _validates_after_this_step(trainer, batch_idx):
            self._save_last_checkpoint(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._synchronize_checkpoint_requests(trainer)
        if self._is_save_due:
            self._save_last_checkpoint(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.last_saved_step != trainer.global_step:
            self._save_last_checkpoint(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_start_time = time.monotonic()

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # Processes have different numbers of validation batches and cannot synchronize, so each stops independently.
        is_saved = self.last_saved_step >= max(1, trainer.global_step - 1)
        if self._local_signal and is_saved and self._get_elapsed_validation_seconds() > SHORT_VALIDATION_SECONDS:
            raise self._create_stop_error(self._local_signal)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # After a signal, an error is the effect of another process that has stopped first.
        if self._local_signal and self.last_saved_step and isinstance(exception, RuntimeError):
            raise self._create_stop_error(self._local_signal) from None

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop for a signal that arrived after the last checkpoint of a completed training loop."""
        if self._local_signal:
            raise self._create_stop_error(self._local_signal)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._is_validation_long = self._get_elapsed_validation_seconds() > SHORT_VALIDATION_SECONDS
        self.last_validated_step = trainer.global_step
        if trainer.sanity_checking or not self.monitored_metric or "val" not in pl_module.results:
            return
        score_name, mode = self.monitored_metric
        scores = pl_module.get_scores("val")
        cost = scores[score_name] if mode == "min" else -scores[score_name]
        if not self.best_result or cost <= self.best_result["cost"]:
            self.best_result = {"cost": cost, "step": trainer.global_step, "scores": scores}
            trainer.save_checkpoint(self.run.best_checkpoint_path, weights_only=True)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.resumed_step = self.last_saved_step = checkpoint["global_step"]
        if trainer.is_global_zero:
            self.csv_logger.restore_metric_rows(self.resumed_step)

    @property
    def state_key(self) -> str:
        """The key of this callback's state in stored checkpoints."""
        return "Checkpoints"

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best_result, "validated_at": self.last_validated_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_result = state_dict["best"]
        self.last_validated_step = state_dict["validated_at"]

    def _get_elapsed_validation_seconds(self) -> float:
        return time.monotonic() - self._validation_start_time

    def _record_signal(self, signal_number: int) -> None:
        self._local_signal = signal_number

    def _create_stop_error(self, signal_number: int) -> RunAbortedError:
        signal_name = signal.Signals(signal_number).name
        message = f"Stopped by {signal_name}, and saved at step {self.last_saved_step}."
        return RunAbortedError(message, 128 + signal_number)

    def _synchronize_checkpoint_requests(self, trainer: Trainer, request_save: bool = False) -> None:
        """Schedule a save in all processes if any has a signal, has passed its deadline or sets `request_save`."""
        signal_number = self._local_signal
        should_save = request_save or time.monotonic() > self._save_deadline
        if trainer.world_size > 1:
            requests = torch.tensor([[signal_number, should_save]], device=trainer.strategy.root_device)
            signal_number, should_save = all_gather_tensor(requests).amax(0).tolist()
        self._synchronized_signal = signal_number
        if signal_number or should_save:
            self._is_save_due = True

    def _save_last_checkpoint(self, trainer: Trainer) -> None:
        self.csv_logger.write_metrics_csv()
        trainer.save_checkpoint(self.run.last_checkpoint_path, weights_only=False)
        self.last_saved_step = trainer.global_step
        self._is_save_due = False
        self._save_deadline = time.monotonic() + SAVE_INTERVAL_SECONDS
        self._synchronize_checkpoint_requests(trainer)
        if self._synchronized_signal:
            raise self._create_stop_error(self._synchronized_signal)


def _validates_after_next_step(trainer: Trainer, batch_idx: int) -> bool:
    """Return whether a validation follows the next optimizer step."""
    batch_interval = trainer.val_check_batch
    if not trainer.enable_validation or batch_interval is None:
        return False
    batches_per_step = trainer.accumulate_grad_batches
    if not (epoch_interval := trainer.check_val_every_n_epoch):
        return (trainer.global_step + 1) * batches_per_step % batch_interval == 0
    is_validated_epoch = (trainer.current_epoch + 1) % epoch_interval == 0
    return is_validated_epoch and (batch_idx + 1 + batches_per_step) % batch_interval == 0


def _validates_after_this_step(trainer: Trainer, batch_idx: int) -> bool:
    """Return whether a validation follows the batch `batch_idx`, unless one follows every batch."""
    batch_interval = trainer.val_check_batch
    if not trainer.enable_validation or batch_interval is None or batch_interval <= 1:
        return False
    if trainer.check_val_every_n_epoch:
        return (batch_idx + 1) % batch_interval == 0
    return trainer.global_step * trainer.accumulate_grad_batches % batch_interval == 0
