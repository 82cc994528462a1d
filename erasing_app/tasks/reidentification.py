"""Person re-identification: retrieving the images of a query's identity that other cameras recorded."""

from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from erasing_app import networks
from erasing_app.datasets.base import BatchDataset
from erasing_app.datasets.image_files import ImageFileDataset
from erasing_app.errors import UserError, check_argument
from erasing_app.metrics.concatenation import ConcatenationMetric
from erasing_app.metrics.retrieval import (
    FIRST_RANK_COLUMN,
    compute_embedding_query_metrics,
    compute_retrieval_scores,
    iterate_shifted_distance_blocks,
)
from erasing_app.networks.reidentification import ReIDMethod, ReIDModel, ReIDOutput
from erasing_app.occlusion.scorers.reidentification import ReIDScorer
from erasing_app.optim.svdnet import compute_svdnet_frozen_step_ranges, orthogonalize_weight
from erasing_app.packages.package_loader import Packages
from erasing_app.prediction.base import PredictionOptions, PredictionWriter
from erasing_app.prediction.reidentification import RetrievalWriter
from erasing_app.runtime.devices import get_inference_batch_size
from erasing_app.runtime.distributed import get_rank_and_world_size
from erasing_app.structures.batch import Batch
from erasing_app.tasks.base import Metrics, OcclusionSetup, Task
from erasing_app.visualization.curves import plot_cmc_curve

TRIPLET_METHODS = ("trinet", "bnneck")
EIGENLAYER_WEIGHT_KEY = "network.1.head.layer.weight"
"""The parameter that SVDNet orthogonalizes."""
IS_QUERY_COLUMN = 2
"""The column of the evaluation targets that marks the queries, which precede the gallery."""


class ReIdentification(Task):
    """Embed images so that those of one identity are close. `map` uses the trapezoidal rule, like the official script.

    Args:
        method: `ide` trains a softmax over the identities, and `trinet` a batch-hard triplet loss. `svdnet` is `ide`
            with a layer that is orthogonalized seven times. `bnneck` trains both losses, with a batch norm in between.
        arch: The backbone: any timm model.
        last_stride: 1 keeps the resolution in the last stage of a ResNet, which is slower and more accurate.
        margin: The triplet loss's margin between the nearest negative and the farthest positive.
        label_smoothing: The fraction of each target that is distributed over all identities.
        mirror: At inference, pool the features of an image and of its horizontal flip. This takes twice as long.
    """

    target_type = "people"
    open_set = True
    monitored_metric = ("map", "max")
    score_names = ("rank1", "rank5", "rank10", "map", "map_steps")
    scores_are_fractions = True

    def __init__(
        self,
        method: ReIDMethod = "ide",
        arch: str = "resnet50",
        last_stride: Literal[1, 2] = 2,
        margin: float = 0.5,
        label_smoothing: float = 0.0,
        mirror: bool = False,
        **kwargs: Any,
    ) -> None:
        self.method = method
        self.last_stride = last_stride
        super().__init__(arch=arch, **kwargs)
        check_argument(margin >= 0, f"--model.margin must be >= 0, got {margin}.")
        check_argument(0 <= label_smoothing < 1, f"--model.label_smoothing must be in [0, 1), got {label_smoothing}.")
        self.margin = margin
        self.label_smoothing = label_smoothing
        self.mirror = mirror
        self._restraint_intervals: list[range] = []

    def build_network(self, output_count: int) -> nn.Module:
        arguments = self.spec.size, output_count, self.method, self.last_stride
        return networks.build_with_backbone(ReIDModel, self.arch, *arguments, **self.arch_options)

    def forward(self, images: Tensor) -> Tensor:
        return self.network[1](self.network[0](images), self.mirror).embedding

    def compute_step_outputs(self, batch: Batch) -> dict[str, Tensor]:
        _, world_size = get_rank_and_world_size()
        terms = self._compute_loss_terms(batch, mine_across_devices=world_size > 1)
        mean_terms = {name: losses.mean() for name, losses in terms.items()}
        outputs = {"loss": torch.stack(list(mean_terms.values())).sum()}
        if len(mean_terms) > 1:
            outputs |= {name: loss.detach() for name, loss in mean_terms.items()}
        return outputs

    def sample_losses(self, batch: Batch) -> Tensor:
        return torch.stack(list(self._compute_loss_terms(batch, mine_across_devices=False).values())).sum(0)

    def _compute_loss_terms(self, batch: Batch, mine_across_devices: bool) -> dict[str, Tensor]:
        """Return the per-sample losses of each term that `method` uses."""
        output: ReIDOutput = self.network(batch.images)
        identities = batch.targets
        terms = {}
        if output.logits is not None:
            terms["identity_loss"] = cross_entropy(
                output.logits, identities, reduction="none", label_smoothing=self.label_smoothing
            )
        if output.triplet is not None:
            candidates: Any = output.triplet, identities
            if mine_across_devices:
                candidates = [tensor.flatten(0, 1) for tensor in self.all_gather(candidates, sync_grads=True)]
            terms["triplet_loss"] = compute_batch_hard_triplet_loss(
                output.triplet, identities, candidates[0], candidates[1], self.margin
            )
        return terms

    def check_training(self, trainer: Trainer, batch: Batch) -> None:
        self._check_gradient_accumulation(trainer)
        self.check_network(trainer, batch)

    def _check_gradient_accumulation(self, trainer: Trainer) -> None:
        """Reject triplet mining with gradient accumulation, whose micro-batches run one after another."""
        micro_batch_count = trainer.accumulate_grad_batches
        check_argument(
            micro_batch_count == 1 or self.method not in TRIPLET_METHODS or self._started_as_format_1,
            f"--model.method {self.method} mines triplets in the full batch, which "
            f"--trainer.accumulate_grad_batches {micro_batch_count} splits. Set it to 1; to save memory, lower "
            "--data.batch_size or add --trainer.devices.",
        )

    def on_train_start(self) -> None:
        self._check_gradient_accumulation(self.trainer)
        loader = self.trainer.train_dataloader
        if self.method in TRIPLET_METHODS and isinstance(loader, Packages) and loader.group_size < 2:
            raise UserError(
                f"--model.method {self.method} needs at least 2 images of each identity in a batch. "
                "Add --data.per_person 4."
            )
        if self.method == "svdnet":
            self._restraint_intervals = compute_svdnet_frozen_step_ranges(int(self.trainer.estimated_stepping_batches))

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        starts_restraint = any(self.global_step in interval[:1] for interval in self._restraint_intervals)
        if starts_restraint and batch_idx % self.trainer.accumulate_grad_batches == 0:
            weight = self.get_parameter(EIGENLAYER_WEIGHT_KEY)
            weight.detach().copy_(self.trainer.strategy.broadcast(orthogonalize_weight(weight).cpu()))
            for state_tensor in self.trainer.optimizers[0].state[weight].values():
                state_tensor.zero_()  # The momentum refers to the replaced vectors.

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if any(self.global_step in interval for interval in self._restraint_intervals):
            self.get_parameter(EIGENLAYER_WEIGHT_KEY).grad = None

    def create_occlusion_setup(self, samples: BatchDataset) -> OcclusionSetup:
        """Occlude only the queries. The gallery is embedded once, unoccluded."""
        if not isinstance(samples, ImageFileDataset) or not isinstance(samples.targets, Tensor):
            raise UserError("`occlusion` needs the queries and the gallery of the data module People.")
        query_count = int(samples.targets[:, IS_QUERY_COLUMN].sum())

        @cache
        def embed_gallery(device: torch.device) -> Tensor:
            batch_size = get_inference_batch_size(*self.spec.size, device)
            batches = map(samples.get_batch, torch.arange(query_count, len(samples)).split(batch_size))
            return torch.cat([self.run_inference(batch.images.to(device)) for batch in batches])

        def compute_distances(images: Tensor) -> Tensor:
            return torch.cat(
                [*iterate_shifted_distance_blocks(self.run_inference(images), embed_gallery(images.device))]
            )

        scorer = ReIDScorer(samples.targets.numpy(), query_count, samples.get_batch)
        return OcclusionSetup(scorer, compute_distances, query_count)

    def get_export_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"embeddings": outputs}

    def create_prediction_writer(self, options: PredictionOptions) -> PredictionWriter:
        return RetrievalWriter(options, self.spec)

    def create_metrics(self) -> Metrics:
        return {"embeddings": ConcatenationMetric(), "targets": ConcatenationMetric()}

    def update_metrics(self, metrics: Metrics, batch: Batch, outputs: Tensor) -> None:
        metrics["embeddings"].update(outputs)
        metrics["targets"].update(batch.targets)

    def compute_metrics(self, metrics: Metrics) -> dict[str, Any]:
        embeddings = metrics["embeddings"].compute()
        targets = metrics["targets"].compute().cpu().numpy()
        query_count = int(targets[:, IS_QUERY_COLUMN].sum())
        check_argument(
            query_count < len(targets), "No gallery image was evaluated. Omit --trainer.limit_*_batches, or raise it."
        )
        query_metrics = compute_embedding_query_metrics(
            embeddings[:query_count], embeddings[query_count:], targets[:query_count], targets[query_count:]
        )
        return {"query_metrics": query_metrics}

    def compute_scores(self, results: dict[str, Any]) -> dict[str, float]:
        return compute_retrieval_scores(results["query_metrics"])

    def get_summary_details(self, split: str) -> dict[str, Any]:
        first_match_ranks = self.results[split]["query_metrics"][:, FIRST_RANK_COLUMN]
        return {"queries": len(first_match_ranks), "queries_without_match": int((first_match_ranks == 0).sum())}

    def write_test_artifacts(self, results: dict[str, Any], output_directory: Path) -> None:
        first_match_ranks = results["query_metrics"][:, FIRST_RANK_COLUMN]
        plot_cmc_curve(first_match_ranks[first_match_ranks > 0], output_directory / "ranks.png")


def compute_batch_hard_triplet_loss(
    anchors: Tensor, anchor_identities: Tensor, candidates: Tensor, candidate_identities: Tensor, margin: float
) -> Tensor:
    """Return each anchor's hinge loss between its farthest positive and nearest negative (Hermans et al. 2017)."""
    with torch.autocast(anchors.device.type, enabled=False):
        squared_norms = anchors.square().sum(1, keepdim=True) + candidates.square().sum(1)
        squared_distances = squared_norms - 2 * anchors @ candidates.T
    distances = squared_distances.clamp(min=1e-12).sqrt()
    is_positive = anchor_identities[:, None] == candidate_identities
    positive_distances = distances.where(is_positive, 0).amax(1)
    negative_distances = distances.masked_fill(is_positive, torch.inf).amin(1)
    return (positive_distances - negative_distances + margin).relu()
