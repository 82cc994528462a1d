"""Validation of a sweep's runs and estimation of their training time, before any run starts."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from erasing_app.engine.fit import TrainingSession
from erasing_app.errors import check_argument, create_unknown_name_error
from erasing_app.sweeps.grid import Grid
from erasing_app.sweeps.planning import PlannedRun, parse_fit_arguments, prefix_errors_with_sweep_cell

MIN_TIMED_SECONDS = 2.0
MIN_TIMED_STEPS = 2


def check_planned_run(planned_run: PlannedRun, grid: Grid) -> None:
    """Load the data, build the model and download its weights, as `fit` would. No run directory is written."""
    with prefix_errors_with_sweep_cell(planned_run.cell):
        cli = parse_fit_arguments([*planned_run.flags, "--trainer.devices=1"])
        session = TrainingSession(cli, planned_run.run, cli.settings)
        check_argument(
            grid.split == "test" or (session.data.splits.val and session.has_validation),
            "The sweep has split: val, but the run has no validation data. Add --data.val_size 0.1.",
        )
        check_argument(
            not grid.curve or grid.split == "val" or session.data.test_curve,
            "A curve on test data needs --data.test_curve true.",
        )
        known_metrics = list(session.task.score_names)
        if grid.occlusion:
            known_metrics += [f"occluded_{name}" for name in known_metrics]
        unknown_metrics = {*grid.metrics, *filter(None, [grid.curve])} - set(known_metrics)
        if known_metrics and unknown_metrics:
            raise create_unknown_name_error("metric", unknown_metrics.pop(), known_metrics)


def estimate_training_seconds(planned_run: PlannedRun) -> float:
    """Return the training time of `planned_run` on one device, extrapolated from a few steps."""
    cli = parse_fit_arguments([*planned_run.flags, "--trainer.devices=1"])
    cli.instantiate_components()
    cli.config.trainer.logger = None
    cli.config.trainer.callbacks = None
    timer = _StepTimer()
    trainer = cli.create_trainer(
        callbacks=filter(None, [cli.selection, timer]),
        enable_checkpointing=False,
        enable_progress_bar=False,
        limit_val_batches=0,
    )
    trainer.fit(cli.model, datamodule=cli.datamodule)
    return timer.seconds_per_step * trainer.estimated_stepping_batches


class _StepTimer(Callback):
    """Times the steps after the first, which includes compilation, and stops training after `MIN_TIMED_SECONDS`."""

    def __init__(self) -> None:
        self.seconds_per_step = 0.0
        self._start_time = 0.0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        outputs["loss"].item()  # synchronizes with a GPU
        if trainer.global_step <= 1:
            self._start_time = time.perf_counter()
            return
        elapsed_seconds = time.perf_counter() - self._start_time
        step_count = trainer.global_step - 1
        self.seconds_per_step = elapsed_seconds / step_count
        trainer.should_stop = elapsed_seconds > MIN_TIMED_SECONDS and step_count >= MIN_TIMED_STEPS
