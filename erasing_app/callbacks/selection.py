"""Hard-sample selection."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, distributed

from erasing_app.errors import check_argument
from erasing_app.packages.hard_mining import select_hard_samples
from erasing_app.packages.package_loader import Packages
from erasing_app.runtime.devices import get_inference_batch_size
from erasing_app.runtime.distributed import all_gather_tensor
from erasing_app.runtime.module_modes import use_eval_mode
from erasing_app.structures.batch import Batch


class HardSampleSelection(Callback):
    """Score each package with the current network, and train only on its hardest samples (Yamashita et al. 2015).

    The training data must be `Packages`, and the module must implement `sample_losses(batch)`, which returns one loss
    for each sample.

    Args:
        share: The fraction of each package that is kept.
        skip: The fraction with the highest losses, which is skipped. Mislabeled samples concentrate there, so set it
            to about the expected fraction of wrong labels.
        size: The number of samples in a package. If `None`, the `size` of `Packages` is used.
    """

    def __init__(self, share: float = 0.5, skip: float = 0.0, size: int | None = None) -> None:
        check_argument(0.001 <= share <= 1, f"share must be in [0.001, 1], got {share}.")
        check_argument(skip >= 0 and share + skip <= 1, f"skip must be in [0, 1 - share], got {skip}.")
        check_argument(size is None or size >= 1, f"size must be >= 1, got {size}.")
        self.share = share
        self.skip = skip
        self.size = size
        self._selection: dict[str, Any] = {}
        self._group_size = 1

    def attach_loader(self, packages: Packages) -> None:
        """Register this callback as the sample selector of `packages`."""
        packages.selector = self
        packages.size = self.size or packages.size
        self._group_size = packages.group_size

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_argument(
            hasattr(pl_module, "sample_losses"),
            f"Selection needs {type(pl_module).__name__}.sample_losses(batch), which returns one loss for each sample.",
        )
        self._trainer = trainer
        self._selection = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Resuming after an epoch's last batch may reload the data and skip on_train_epoch_start, so reload it here.
        trainer.fit_loop.setup_data()
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # With reload_dataloaders_every_n_epochs, an epoch may have a new Packages object.
        packages: Any = trainer.train_dataloader
        check_argument(
            isinstance(packages, Packages),
            f"Selection needs Packages as the training data, got {type(packages).__name__}.",
        )
        packages.device = pl_module.device
        self.attach_loader(packages)

    def select_indices(self, package_index: int, shard: Batch, count: int) -> Tensor:
        """Return the indices of the `count` samples to keep, in a package of which this process holds `shard`."""
        if self._selection.get("package") != package_index:
            module = self._trainer.lightning_module
            if self._trainer.world_size > 1:
                # Batch norm statistics differ between processes until DDP's next forward pass, and a checkpoint
                # stores only those of rank 0.
                for buffer in module.buffers():
                    distributed.broadcast(buffer, 0)
            with self._trainer.precision_plugin.forward_context():
                losses = all_gather_tensor(compute_sample_losses(module, shard))
            self._selection = {
                "package": package_index,
                "kept": select_hard_samples(losses, count, self.skip, self._group_size),
            }
            self._log_losses(losses, self._selection["kept"])
        return self._selection["kept"]

    def state_dict(self) -> dict[str, Any]:
        """Return the current selection. A checkpoint from the middle of a package lacks the weights that made it."""
        return self._selection

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._selection = state_dict

    def _log_losses(self, losses: Tensor, kept_indices: Tensor) -> None:
        trainer: Any = self._trainer
        if trainer.global_step % max(trainer.log_every_n_steps, 1) >= trainer.train_dataloader.steps_per_package:
            return
        total_loss = losses.sum().item()
        kept_loss = losses[kept_indices].sum().item()
        metrics = {"selection/kept_loss": kept_loss / len(kept_indices)}
        if dropped_count := len(losses) - len(kept_indices):
            metrics["selection/dropped_loss"] = (total_loss - kept_loss) / dropped_count
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)


def compute_sample_losses(module: Any, samples: Batch) -> Tensor:
    """Return the loss of each sample, without changing the statistics and modes of `module` or the random state."""
    device = samples.images.device
    batch_size = get_inference_batch_size(samples.images.shape[-2], samples.images.shape[-1], device)
    with use_eval_mode(module), torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        losses = [module.sample_losses(batch) for batch in samples.split(batch_size)]
    check_argument(
        losses[0].ndim == 1,
        f"Selection needs one loss for each sample, but the loss has shape {tuple(losses[0].shape)}. "
        "Use reduction='none'.",
    )
    return torch.cat(losses).float()
