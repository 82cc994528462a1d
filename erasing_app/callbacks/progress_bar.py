"""Progress output during training."""

import math
import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich import progress
from rich.console import Console

from erasing_app.callbacks.training_monitor import TrainingMonitor
from erasing_app.reports.terminal import format_score

REDRAW_INTERVAL_SECONDS = 0.5
LINE_INTERVAL_SECONDS = 15
FIRST_LINE_DELAY_SECONDS = 3


class TrainingProgressBar(ProgressBar):
    """One bar for the entire run, redrawn at fixed time intervals. Without a terminal, it prints lines instead.

    Args:
        monitor: The source of the training metrics and the training time.
        batch_size: The number of samples in one optimizer step.
        score_name: The validation or test score to show with the training metrics.
        scores_are_fractions: Whether to format scores other than losses as percentages.
    """

    def __init__(
        self,
        monitor: TrainingMonitor,
        batch_size: int,
        score_name: str | None = None,
        scores_are_fractions: bool = True,
    ) -> None:
        super().__init__()
        self.monitor = monitor
        self.batch_size = batch_size
        self.score_name = score_name
        self.scores_are_fractions = scores_are_fractions
        self._is_enabled = True
        self._bar: progress.Progress | None = None
        self._next_update_time = math.inf

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_enabled:
            return
        self._step_count = int(trainer.estimated_stepping_batches)
        self._start_step = trainer.global_step
        self._start_time = time.monotonic()
        self._start_training_seconds = self.monitor.training_seconds
        if (console := Console()).is_terminal:
            columns = progress.BarColumn(None), progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(*columns, console=console, auto_refresh=False, expand=True)
            self._bar_task_id = self._bar.add_task("starting", total=self._step_count, completed=trainer.global_step)
            self._bar.start()
        self._next_update_time = time.monotonic() + (0 if self._bar else FIRST_LINE_DELAY_SECONDS)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if time.monotonic() >= self._next_update_time:
            self._update_progress_display(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_enabled:
            self._update_progress_display(trainer)
        self._close_bar()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close_bar()

    def _close_bar(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
        self._next_update_time = math.inf

    def _update_progress_display(self, trainer: Trainer) -> None:
        step = trainer.global_step
        if step == self._start_step:
            return
        status = self._format_training_status(trainer)
        if self._bar:
            description = f"{step / self._step_count:.0%}  {status}"
            self._bar.update(self._bar_task_id, completed=step, description=description, refresh=True)
        else:
            print(f"step {step}/{self._step_count}  {status}", flush=True)
        self._next_update_time = time.monotonic() + (REDRAW_INTERVAL_SECONDS if self._bar else LINE_INTERVAL_SECONDS)

    def _format_training_status(self, trainer: Trainer) -> str:
        """Return the recent metrics, the throughput and the estimated remaining time."""
        metrics = self.monitor.get_recent_metrics() | self._get_latest_score(trainer)
        fields = [f"{name} {format_score(name, value, self.scores_are_fractions)}" for name, value in metrics.items()]
        completed_steps = trainer.global_step - self._start_step
        training_seconds = self.monitor.training_seconds - self._start_training_seconds
        throughput = completed_steps * self.batch_size / training_seconds
        decimal_places = 1 if throughput < 10 else 0
        seconds_per_step = (time.monotonic() - self._start_time) / completed_steps
        remaining_time = timedelta(seconds=round(seconds_per_step * (self._step_count - trainer.global_step)))
        return "  ".join([*fields, f"{throughput:,.{decimal_places}f} images/s", f"{remaining_time} left"])

    def _get_latest_score(self, trainer: Trainer) -> dict[str, float]:
        """Return the latest value of `score_name` on the validation data, or else on the test data."""
        for split in ("val", "test"):
            if (score := trainer.callback_metrics.get(f"{split}/{self.score_name}")) is not None:
                return {f"{split} {self.score_name}": score.item()}
        return {}
