"""The base class of all tasks: a network for uint8 images, its optimizer, and the training and evaluation steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torchmetrics import Metric

from erasing_app.datasets.base import BatchDataset
from erasing_app.errors import UserError, check_argument
from erasing_app.networks.brisk import Whitening
from erasing_app.networks.head_transfer import read_class_names, transfer_head
from erasing_app.networks.layers.input_normalization import Normalize
from erasing_app.networks.probing import check_network_accepts_batch
from erasing_app.networks.timm_models import TimmModel
from erasing_app.occlusion.scorers.base import Scorer
from erasing_app.optim.factory import OptimizerConfig, OptimizerName, ScheduleName
from erasing_app.packages.evaluation_loader import EvaluationLoader
from erasing_app.prediction.base import PredictionOptions, PredictionWriter
from erasing_app.prediction.raw_outputs import RawOutputWriter
from erasing_app.runs.warm_start import is_run_path, load_weights_from_run
from erasing_app.structures.batch import Batch, TargetType
from erasing_app.structures.spec import Spec
from erasing_app.tasks.cuda_graph import CUDAGraphStep

ArchOptions = dict[str, bool | int | float | str]
Metrics = dict[str, Metric]
MonitoredMetric = tuple[str, Literal["min", "max"]]
STARTED_AS_FORMAT_1 = "started_as_format_1"
"""The checkpoint key that records whether the run began in format 1, whose checkpoints lack the key."""


class OcclusionSetup(NamedTuple):
    """Task-specific inputs of an occlusion evaluation.

    The first `image_count` samples are occluded and passed to `predict_batch`, with their `content_regions` if the
    batch has them. `scorer` converts the outputs to a metric.
    """

    scorer: Scorer
    predict_batch: Callable[..., Tensor]
    image_count: int


class Task(LightningModule, ABC):
    """A network with its loss and metrics.

    A subclass implements `build_network`, `compute_losses` and `create_metrics`. All other hooks have defaults.

    Args:
        spec: The description of the data, which the data module provides.
        arch: The network's name, such as resnet-20, preact-resnet-18, wrn-28-10, resnext-29-8x64 or swift; or any timm
            model, such as resnet50 or convnext_atto.d2_in1k.
        arch_options: The network's options, such as its width.
        pretrained: Initialize a timm model from its published weights. The built-in networks have none.
        weights: Initialize from an earlier run, which may have other classes, or from a timm weights file.
        freeze: If a timm model is initialized from weights, freeze its layers up to this stride; 32 is nearly all of
            them. In a network with one resolution, such as a ViT, `freeze` / 32 of the blocks are frozen.
        body_lr: The learning rate of its other backbone layers, as a fraction of `lr`. The head or decoder uses `lr`.
        optimizer: SGD, Adam, AdamW, or Muon for the hidden layers with Adam for the rest.
        lr: The learning rate.
        aux_lr: With Muon, the learning rate of the parameters that Adam updates.
        momentum: The momentum of SGD or Muon.
        nesterov: Use Nesterov momentum with SGD.
        weight_decay: The weight decay.
        schedule: `steps` divides the learning rate by 10 at each milestone. After `hold`, `linear` and `cosine` decay
            it to 0, `exponential` to a thousandth, and `inverse` as 1/t.
        milestones: When `steps` divides the learning rate, as fractions of the run.
        warmup: The fraction of the run over which the learning rate rises from 0.
        hold: The fraction of the run before the learning rate starts to decay.
        cuda_graph: On one GPU, replay a small training step as a CUDA graph. If `None`, this is enabled for built-in
            classifiers of up to 16 million parameters, unless the run has a custom task or callback.
        weights_classes: A text file that names the classes of the head in the file `weights`, one on each line, in
            the order of its outputs. The head is then kept for the classes of the same name. If `None`, it is replaced.
    """

    target_type: ClassVar[TargetType | None] = None
    """The target type that the data must have. `None` accepts any."""

    scores_are_fractions: ClassVar[bool] = False
    """Whether the scores other than losses are fractions, which reports format as percentages."""

    open_set: ClassVar[bool] = False
    """Whether the test data may have other classes than the training data."""

    exportable: ClassVar[bool] = True
    """Whether `export` supports the task."""

    def __init__(
        self,
        spec: Spec,
        arch: str = "resnet-20",
        arch_options: ArchOptions | None = None,
        pretrained: bool = False,
        weights: Path | None = None,
        freeze: int = 0,
        body_lr: float = 1.0,
        optimizer: OptimizerName = "sgd",
        lr: float = 0.1,
        aux_lr: float = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        weight_decay: float = 5e-4,
        schedule: ScheduleName = "steps",
        milestones: tuple[float, ...] = (0.5, 0.75),
        warmup: float = 0.0,
        hold: float = 0.0,
        cuda_graph: bool | None = None,
        weights_classes: Path | None = None,
    ) -> None:
        super().__init__()
        check_argument(freeze >= 0, f"--model.freeze must be a stride such as 8, or 0 to freeze nothing, got {freeze}.")
        check_argument(0 <= body_lr <= 1, f"--model.body_lr must be a fraction of --model.lr in [0, 1], got {body_lr}.")
        check_argument(
            self._overrides_hook("compute_losses") or self._overrides_hook("compute_step_outputs"),
            f"{type(self).__name__} has no loss. Implement compute_losses(outputs, targets).",
        )
        self.spec = spec
        self.arch = arch
        self.arch_options = arch_options or {}
        self.pretrained = pretrained
        self.weights = weights
        self.weights_classes = weights_classes
        self.body_lr = body_lr
        self.cuda_graph = cuda_graph
        self._freeze_stride = freeze
        self._started_as_format_1 = False
        self.optimizer_config = OptimizerConfig(
            optimizer, lr, aux_lr, momentum, nesterov, weight_decay, schedule, milestones, warmup, hold
        )
        self.network = nn.Sequential(Normalize(spec.mean, spec.std), self.build_network(self.output_count))
        if self._fine_tuned_model:
            self._fine_tuned_model.freeze_layers(freeze)
            check_argument(
                optimizer != "muon" or body_lr == 1,
                f"--model.body_lr must be 1 with Muon, whose learning rates are lr and aux_lr, got {body_lr}.",
            )
        self.uses_sync_batch_norm = False
        self.results: dict[str, dict[str, Any]] = {}
        self._metrics: dict[str, Metrics] = {}
        self._graph_step: CUDAGraphStep | None = None
        self._is_first_step = True

    # Required hooks

    @abstractmethod
    def build_network(self, output_count: int) -> nn.Module:
        """Return a network that maps normalized float images (N,C,H,W) to `output_count` outputs."""

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the unreduced loss, with samples along axis 0. Without selection, a scalar is sufficient.

        A task whose loss needs more than `outputs` and `targets` overrides `compute_step_outputs` and `sample_losses`
        instead.
        """
        raise UserError(f"{type(self).__name__} has no per-sample loss. Implement sample_losses(batch).")

    @abstractmethod
    def create_metrics(self) -> Metrics:
        """Return new torchmetrics metrics, by name, for one pass over one split."""

    # Optional hooks: training

    @property
    def output_count(self) -> int:
        """The number of network outputs. The default is one for each name in `spec.classes`."""
        return len(self.spec.classes)

    def compute_step_outputs(self, batch: Batch) -> dict[str, Tensor]:
        """Return the training "loss" of `batch`, and other scalars to log."""
        outputs = self.network(batch.images).float()
        return {
            "loss": self.compute_losses(outputs, batch.targets).mean(),
            **self.compute_batch_metrics(outputs.detach(), batch.targets),
        }

    def compute_batch_metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return cheap scalars to log with the training loss. They must not synchronize with a GPU."""
        return {}

    def sample_losses(self, batch: Batch) -> Tensor:
        """Return one loss for each sample of `batch`, by which hard-sample selection ranks them."""
        losses = self.compute_losses(self.network(batch.images).float(), batch.targets)
        return losses.flatten(1).mean(1) if losses.ndim > 1 else losses

    def validate_training_batch(self, batch: Batch) -> None:
        """Raise a `UserError` if `batch`, a sample of the training data, lacks something that the task needs."""

    def check_training(self, trainer: Trainer, batch: Batch) -> None:
        """Raise a `UserError` if `trainer` cannot train this task on micro-batches with the shape of `batch`."""

    # Optional hooks: evaluation

    @property
    def score_names(self) -> tuple[str, ...]:
        """The names of all scores that `compute_scores` may return. The default is the names of the metrics."""
        return tuple(self.create_metrics())

    @property
    def monitored_metric(self) -> MonitoredMetric:
        """The score that selects the best checkpoint, and "min" or "max".

        The default is the first metric that defines `higher_is_better`.
        """
        for name, metric in self.create_metrics().items():
            if metric.higher_is_better is not None:
                return name, "max" if metric.higher_is_better else "min"
        raise UserError(
            f"No metric of {type(self).__name__} defines higher_is_better, so none can select the best checkpoint. "
            'Set the class attribute monitored_metric = (NAME, "min" or "max").'
        )

    def update_metrics(self, metrics: Metrics, batch: Batch, outputs: Tensor) -> None:
        """Update `metrics` with the `outputs` for `batch`."""
        for metric in metrics.values():
            metric.update(outputs, batch.targets)

    def compute_metrics(self, metrics: Metrics) -> dict[str, Any]:
        """Return the results of a pass over a split."""
        return {name: metric.compute() for name, metric in metrics.items()}

    def compute_scores(self, results: dict[str, Any]) -> dict[str, float]:
        """Return the scalar scores for the `results` of `compute_metrics`."""
        for name, result in results.items():
            check_argument(
                isinstance(result, int | float) or (isinstance(result, Tensor) and result.numel() == 1),
                f"The metric {name!r} of {type(self).__name__} must return a scalar. "
                "Average it, or implement compute_scores(results).",
            )
        return {name: float(result) for name, result in results.items()}

    def get_summary_details(self, split: str) -> dict[str, Any]:
        """Return further entries of `summary.json` for the latest pass over `split`."""
        return {}

    def write_test_artifacts(self, results: dict[str, Any], output_directory: Path) -> None:
        """Write plots and tables of the test `results`. The default adds none to the training curves."""

    # Optional hooks: other commands

    def create_prediction_writer(self, options: PredictionOptions) -> PredictionWriter:
        """Return the writer for `predict`. The default writes the raw outputs as CSV."""
        return RawOutputWriter(options, self.spec.classes)

    def get_export_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return the outputs of an exported model by name. The default is the raw `outputs`."""
        return {"outputs": outputs}

    def create_occlusion_setup(self, samples: BatchDataset) -> OcclusionSetup:
        """Return the inputs with which `occlusion` evaluates `samples`. By default that command is not supported."""
        raise UserError(
            f"`occlusion` is not supported for {type(self).__name__}. Implement create_occlusion_setup(samples)."
        )

    # Methods that the commands and subclasses call

    @property
    def supports_occlusion(self) -> bool:
        """Whether the task implements `create_occlusion_setup`."""
        return self._overrides_hook("create_occlusion_setup")

    def _overrides_hook(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Task, name)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def run_inference(self, images: Tensor, *inputs: Tensor) -> Tensor:
        """Return the outputs for `images` and any further `inputs` of `forward`, always in full precision."""
        without_tf32 = torch.backends.cudnn.flags(True, allow_tf32=False) if images.is_cuda else nullcontext()
        with torch.autocast(images.device.type, enabled=False), without_tf32:
            return self.forward(images, *inputs)

    def run_batch_inference(self, batch: Batch) -> Tensor:
        """Return the outputs for `batch` that evaluation and prediction use."""
        return self.run_inference(batch.images)

    def get_scores(self, split: str) -> dict[str, float]:
        """Return the scores of the latest pass over `split`, which is "val" or "test"."""
        return self.compute_scores(self.results[split])

    def get_evaluation_loaders(self) -> dict[str, EvaluationLoader]:
        """Return the loaders of the current validation or test loop, by split."""
        loaders: Any = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        return loaders

    def check_network(self, trainer: Trainer, batch: Batch) -> None:
        """Raise a `UserError` if the network rejects `spec.size`, or the sample count of the micro-batch `batch`."""
        shape = self.count_batch_norm_samples(trainer, batch), self.spec.channels, *self.spec.size
        check_network_accepts_batch(self.network, torch.empty(shape, dtype=torch.uint8, device="meta"), self.arch)

    def count_batch_norm_samples(self, trainer: Trainer, batch: Batch) -> int:
        """Return the number of samples over which a batch norm computes its statistics for the micro-batch `batch`."""
        return len(batch.images) * (trainer.world_size if self.uses_sync_batch_norm else 1)

    # Fine-tuning

    @property
    def _fine_tuned_model(self) -> TimmModel | None:
        """The timm model in the network, if it is initialized from weights."""
        timm_models = (module for module in self.network.modules() if isinstance(module, TimmModel))
        return next(timm_models, None) if self.pretrained or self.weights else None

    def load_initial_weights(self) -> list[str]:
        """Load the initial weights of a new run, and return lines that state what was loaded."""
        weights_path = self.weights
        if weights_path:
            check_argument(weights_path.exists(), f"There is no run or file at {weights_path}. Check --model.weights.")
        check_argument(
            not self.weights_classes or (weights_path and not is_run_path(weights_path)),
            "--model.weights_classes needs a weights file in --model.weights. Omit it for a run or published weights.",
        )
        if weights_path and is_run_path(weights_path):
            head_keys = self._find_head_state_dict_keys()
            head_description = load_weights_from_run(weights_path, self, self.arch, self.spec.classes, head_keys)
        elif self._fine_tuned_model:
            head_description = self._load_timm_weights(self._fine_tuned_model)
        else:
            check_argument(
                not weights_path,
                f"--model.weights must be a run directory or a checkpoint for {self.arch}, got {weights_path}.",
            )
            return []
        return [f"Loaded {weights_path or f'the published weights of {self.arch}'}. {head_description}"]

    def _find_head_state_dict_keys(self) -> list[str]:
        """Return the state-dict keys whose shapes depend on `output_count`."""
        state = self.network[1].state_dict()
        wider_state = self.build_network(self.output_count + 1).state_dict()
        return [f"network.1.{key}" for key in state if state[key].shape != wider_state[key].shape]

    def _load_timm_weights(self, network: TimmModel) -> str:
        source_classes = read_class_names(self.weights_classes) if self.weights_classes else None
        source_head = network.load_pretrained(self.weights)
        if source_head is None:
            check_argument(
                not source_classes, f"{type(self).__name__} uses no classifier head. Omit --model.weights_classes."
            )
            return "The head was replaced: this task uses only the backbone."
        return transfer_head(network, source_head, self.spec.classes, self.weights, source_classes)

    def describe_freezing(self) -> list[str]:
        """Return a line that states which layers `freeze` froze, or no line if it does not apply."""
        if not (self._fine_tuned_model and self._freeze_stride):
            return []
        reason = f"since {self.arch} has no stage with so small a stride"
        if self._started_as_format_1:
            reason = "as when the run began"
        description = self._fine_tuned_model.frozen_description or f"nothing, {reason}"
        return [f"--model.freeze {self._freeze_stride} freezes {description}."]

    # Lightning hooks

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[STARTED_AS_FORMAT_1] = self._started_as_format_1

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the frozen parameters of a format 1 run: its optimizer state has entries only for the others."""
        self._started_as_format_1 = bool(checkpoint.get(STARTED_AS_FORMAT_1, True))
        if self._started_as_format_1 and self._fine_tuned_model:
            self._fine_tuned_model.freeze_layers_by_declaration_order(self._freeze_stride)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        if self._is_first_step:
            self._is_first_step = False
            is_enabled = self._is_cuda_graph_enabled()
            if is_enabled and batch.images.is_cuda and CUDAGraphStep.supports_cuda_graph_capture(self.trainer, batch):
                self._graph_step = CUDAGraphStep(self.network, self.compute_step_outputs, batch)
        return (self._graph_step or self.compute_step_outputs)(batch)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._graph_step:
            self._graph_step.assign_gradients()
        else:
            loss.backward(*args, **kwargs)

    def on_train_end(self) -> None:
        self._graph_step = None
        self._is_first_step = True

    def _is_cuda_graph_enabled(self) -> bool:
        if self.cuda_graph is not None:
            return self.cuda_graph
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return self.target_type == "labels" and CUDAGraphStep.is_cuda_graph_safe_by_default(self, callbacks)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        timm_model = self._fine_tuned_model if self.body_lr < 1 else None
        backbone_parameters = (
            set(timm_model.parameters()) - set(timm_model.get_head_parameters()) if timm_model else set()
        )
        trainable_parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = self.optimizer_config.build_optimizer(
            [parameter for parameter in trainable_parameters if parameter not in backbone_parameters],
            has_whitening=any(isinstance(module, Whitening) for module in self.modules()),
            clips_gradients=bool(self.trainer.gradient_clip_val),
        )
        if backbone_group := [parameter for parameter in trainable_parameters if parameter in backbone_parameters]:
            optimizer.add_param_group({"params": backbone_group, "lr": self.optimizer_config.lr * self.body_lr})
        step_count = max(1, int(self.trainer.estimated_stepping_batches))
        scheduler = LambdaLR(optimizer, lambda step: self.optimizer_config.compute_lr_factor(step, step_count))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_validation_epoch_start(self) -> None:
        self._metrics = {
            split: {name: metric.to(self.device) for name, metric in self.create_metrics().items()}
            for split in self.get_evaluation_loaders()
        }

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        with torch.autocast(self.device.type, enabled=False):
            self.update_metrics(list(self._metrics.values())[dataloader_idx], batch, self.run_batch_inference(batch))

    def on_validation_epoch_end(self) -> None:
        for split, metrics in self._metrics.items():
            self.results[split] = self.compute_metrics(metrics)
            scores = {f"{split}/{name}": score for name, score in self.get_scores(split).items()}
            self.log_dict(scores, logger=False)
            if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
                for logger in self.trainer.loggers:
                    logger.log_metrics(scores, self.trainer.global_step)

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.run_batch_inference(batch)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """Move `batch` to `device`. Lightning's generic traversal of collections costs as much as a small step."""
        return batch.to(device)
