"""One training run, from its first step or its last checkpoint to its summary."""

from collections.abc import Callable
from typing import Any

import torch
import yaml

from erasing_app.callbacks.checkpoint import AtomicCheckpointIO, RunCheckpoint
from erasing_app.callbacks.csv_logger import ResumableCSVLogger
from erasing_app.callbacks.progress_bar import TrainingProgressBar
from erasing_app.callbacks.step_seeding import StepSeeding
from erasing_app.callbacks.training_monitor import TrainingMonitor
from erasing_app.datamodules import DataModule
from erasing_app.engine.evaluation import count_scored_images, log_scores
from erasing_app.engine.lightning_cli import ErasingAppCLI
from erasing_app.engine.run_data import CheckpointDataMetadata, create_data_metadata, prepare_data_spec_for_new_run
from erasing_app.errors import check_argument, create_unknown_name_error
from erasing_app.runs.checkpoint import read_checkpoint
from erasing_app.runs.directory import RunDirectory
from erasing_app.runtime import hardware
from erasing_app.structures.spec import Spec
from erasing_app.tasks import Task
from erasing_app.tasks.base import MonitoredMetric
from erasing_app.visualization.curves import plot_training_curves


class TrainingSession:
    """The components of one `fit`. The constructor reads the data and validates the settings; it writes nothing.

    `task` is a `Task`, or any other `LightningModule`, which gets no best checkpoint and no test artifacts.
    """

    def __init__(self, cli: ErasingAppCLI, run: RunDirectory, settings: dict[str, Any]) -> None:
        trainer_settings = settings["trainer"]
        _validate_loop_settings(trainer_settings)
        initial_weights = cli.config.get("model.init_args.weights")
        cli.instantiate_components(lambda data: _prepare_data(data, run, initial_weights))
        self.run = run
        self.settings = settings
        self.task = cli.model
        self.data = cli.datamodule
        is_task = isinstance(self.task, Task)
        self.supports_occlusion = is_task and self.task.supports_occlusion
        self.scores_are_fractions = not is_task or self.task.scores_are_fractions
        monitored_metric = _get_monitored_metric(self.task) if is_task else None
        self.score_name = monitored_metric[0] if monitored_metric else None
        self.monitor = TrainingMonitor()
        self.csv_logger = ResumableCSVLogger(run)
        self.checkpoint_callback = RunCheckpoint(run, self.csv_logger, monitored_metric)
        progress_bar = None
        if trainer_settings["enable_progress_bar"] is not False:
            progress_bar = TrainingProgressBar(
                self.monitor, self.data.batch_size, self.score_name, self.scores_are_fractions
            )
        callbacks = [self.monitor, StepSeeding(self.data.seed), cli.selection, progress_bar, self.checkpoint_callback]
        self.has_validation = bool(self.data.val_dataloader()) and trainer_settings["limit_val_batches"] != 0
        validation_overrides = {} if self.has_validation else {"limit_val_batches": 0}
        self.trainer = cli.create_trainer(
            callbacks=filter(None, callbacks),
            logger=[self.csv_logger],
            plugins=[AtomicCheckpointIO({"settings": settings, **create_data_metadata(self.data)})],
            default_root_dir=trainer_settings["default_root_dir"] or run.path,
            **validation_overrides,
        )
        package_loader = self.data.create_package_loader(accumulate=self.trainer.accumulate_grad_batches)
        package_loader.check_batch_size(self.trainer.world_size)
        self.data.check_split_sizes_cover_devices(self.trainer.world_size, "val", "test")
        self._initialization_notes: list[str] = []
        if is_task:
            self._validate_data(self.task)
            self._initialize_task(self.task)

    def _validate_data(self, task: Task) -> None:
        target_type = self.data.splits.test.target_type
        check_argument(
            task.target_type in (None, target_type),
            f"{type(task).__name__} needs {task.target_type} as targets, but this data has {target_type}. "
            "Choose another preset or --model.",
        )
        task.validate_training_batch(self.data.splits.train.get_batch(torch.arange(1)))
        check_argument(
            self.data.flip or not task.arch_options.get("mirror"),
            "--model.arch_options.mirror averages over flipped images, but --data.flip is false. "
            "Add --model.arch_options.mirror false.",
        )

    def _initialize_task(self, task: Task) -> None:
        is_resuming = self.run.last_checkpoint_path.exists()
        if is_resuming:
            task.on_load_checkpoint(read_checkpoint(self.run.last_checkpoint_path))
        task.uses_sync_batch_norm = bool(self.settings["trainer"]["sync_batchnorm"])
        micro_batch_size = self.data.batch_size // (self.trainer.world_size * self.trainer.accumulate_grad_batches)
        sample = self.data.splits.train.get_batch(torch.arange(1))
        task.check_training(self.trainer, sample.select_samples(torch.zeros(micro_batch_size, dtype=torch.int64)))
        if not is_resuming:
            self._initialization_notes += task.load_initial_weights() or []
        self._initialization_notes += task.describe_freezing()

    def format_summary(self) -> str:
        """Return the description of the data, the network and the hardware that precedes training."""
        parameter_count = sum(parameter.numel() for parameter in self.task.parameters())
        trainable_count = sum(parameter.numel() for parameter in self.task.parameters() if parameter.requires_grad)
        network_name = self.task.arch if isinstance(self.task, Task) else type(self.task).__name__
        hardware_info = self._describe_hardware()
        network = f"{network_name}, {parameter_count:,} parameters ({trainable_count:,} trained)"
        devices = f"{self.trainer.precision} on {hardware_info['devices']} x {hardware_info['name']}"
        return "\n".join([self.data.format_summary(), *self._initialization_notes, f"{network}, {devices}"])

    def train(self) -> None:
        """Write the settings, and train from the last checkpoint if there is one."""
        checkpoint_path = self.run.last_checkpoint_path if self.run.last_checkpoint_path.exists() else None
        if self.trainer.is_global_zero:
            self.run.write_config(yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True))
            if checkpoint_path is None:
                self.data.write_split_manifest(self.run.path)
        self.trainer.fit(self.task, datamodule=self.data, ckpt_path=checkpoint_path)

    def finalize_run(self) -> dict[str, Any]:
        """Test the best checkpoint, or else the last one. Write the plots and the summary, and return the summary."""
        trainer = self.trainer
        step_count = trainer.global_step
        summary: dict[str, Any] = {
            "steps": step_count,
            "resumed_from_step": self.checkpoint_callback.resumed_step,
            "seconds": self.monitor.training_seconds,
            "images_per_second": step_count * self.data.batch_size / self.monitor.training_seconds,
        }
        if self.has_validation and self.checkpoint_callback.last_validated_step != step_count:
            log_scores(trainer, self._run_evaluation(trainer.validate), step_count)
        checkpoint_path = self.run.last_checkpoint_path
        if best_result := self.checkpoint_callback.best_result:
            checkpoint_path = self.run.best_checkpoint_path
            state_dict = read_checkpoint(checkpoint_path)["state_dict"] if trainer.is_global_zero else None
            self.task.load_state_dict(trainer.strategy.broadcast(state_dict))
            summary["best_step"] = best_result["step"]
            summary["val"] = best_result["scores"] | count_scored_images(trainer, self.data, "val")
        logged_scores = self._run_evaluation(trainer.test)
        if isinstance(self.task, Task):
            summary |= {"test": self.task.get_scores("test"), **self.task.get_summary_details("test")}
        else:
            summary["test"] = dict(logged_scores)
        summary["test"] |= count_scored_images(trainer, self.data, "test")
        if not self.scores_are_fractions:
            summary["scores_are_fractions"] = False
        summary |= {
            "checkpoint": checkpoint_path.name,
            "precision": trainer.precision,
            "versions": hardware.get_library_versions(),
            "hardware": self._describe_hardware(),
        }
        if trainer.is_global_zero:
            if not self.data.test_curve:
                log_scores(trainer, logged_scores, summary.get("best_step", step_count))
            self.csv_logger.write_metrics_csv()
            plot_training_curves(self.run.read_metrics(), self.score_name or "error", self.run.path / "curves.png")
            if isinstance(self.task, Task):
                self.task.write_test_artifacts(self.task.results["test"], self.run.path)
            self.run.write_summary(summary)
        return summary

    def _run_evaluation(self, evaluate: Callable[..., object]) -> dict[str, float]:
        """Call the trainer's method `evaluate`, and return the scores that the task logged."""
        evaluate(self.task, self.data, verbose=False)
        return {name: float(score) for name, score in self.trainer.callback_metrics.items()}

    def _describe_hardware(self) -> dict[str, Any]:
        return hardware.describe_hardware(self.trainer.strategy.root_device, self.trainer.world_size)


def _get_monitored_metric(task: Task) -> MonitoredMetric:
    """Return `task.monitored_metric`, or raise a `UserError` if it does not name a score and a direction."""
    name, mode = task.monitored_metric
    if name not in task.score_names:
        raise create_unknown_name_error("monitored_metric", name, task.score_names)
    check_argument(mode in ("min", "max"), f'The mode of monitored_metric must be "min" or "max", got {mode!r}.')
    return name, mode


def _prepare_data(data: DataModule, run: RunDirectory, initial_weights: object) -> Spec:
    """Give `data` the record of the run that is resumed, or of the run in `initial_weights`, and return its spec."""
    if not run.last_checkpoint_path.exists():
        return prepare_data_spec_for_new_run(data, initial_weights)
    run_data = CheckpointDataMetadata.read(run.last_checkpoint_path)
    run_data.restore_datamodule_state(data, resuming=True)
    if initial_weights:
        run_data.copy_normalization_to_datamodule(data)
    check_argument(
        run_data.spec == data.spec, f"This is not the data that {run.path} was started on. Check --data.root."
    )
    return data.spec


def _validate_loop_settings(settings: dict[str, Any]) -> None:
    """Raise a `UserError` if the trainer's `settings` define no finite training loop."""
    lengths = [length for length in (settings["max_epochs"], settings["max_steps"]) if length not in (None, -1)]
    check_argument(
        lengths and min(lengths) >= 1,
        f"--trainer.max_epochs or --trainer.max_steps must be >= 1, got {min(lengths, default='neither')}.",
    )
    micro_batch_count = settings["accumulate_grad_batches"]
    check_argument(micro_batch_count >= 1, f"--trainer.accumulate_grad_batches must be >= 1, got {micro_batch_count}.")
    for key in ("val_check_interval", "check_val_every_n_epoch"):
        check_argument(
            settings[key] != 0,
            f"--trainer.{key} must be > 0, got 0. To disable validation, add --trainer.limit_val_batches 0.",
        )
    check_argument(not settings["fast_dev_run"], "--trainer.fast_dev_run is not supported. Use --trainer.max_steps 5.")
