"""Semantic segmentation: one label for each pixel."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanMetric

from erasing_app.errors import check_argument
from erasing_app.metrics.class_counts import ClassPixelCounts
from erasing_app.metrics.top_k_samples import TopKSamples
from erasing_app.occlusion.scorers.base import Scorer, average_over_classes
from erasing_app.occlusion.scorers.segmentation import SegmentationScorer
from erasing_app.prediction.base import PredictionOptions, PredictionWriter
from erasing_app.prediction.segmentation import SegmentationWriter
from erasing_app.runtime.heap import release_free_memory
from erasing_app.structures.batch import IGNORE_INDEX, Batch
from erasing_app.tasks.base import Metrics
from erasing_app.tasks.categorical import CategoricalTask
from erasing_app.visualization.masks import save_mask_grid

PIXEL_SCORE_NAMES = ("precision", "recall", "f1", "iou")
PLOTTED_SAMPLE_COUNT = 8
PLOTTED_COLUMNS = ("image", "mask", "prediction")


@runtime_checkable
class ChunkableDecoder(Protocol):
    """A network whose last layers, which output a logit for each class and pixel, can run on a chunk of a batch."""

    def extract_features(self, images: Tensor) -> Tensor: ...

    def compute_logits(self, features: Tensor, size: Sequence[int]) -> Tensor: ...


class Segmentation(CategoricalTask):
    """Predict the class of each pixel. The loss and the scores ignore pixels whose target is 255.

    Scores are pooled over all pixels. With two classes they are those of the foreground, and else the mean over the
    classes that occur in the target masks.

    Args:
        loss: `cross-entropy`, averaged over a sample's pixels; `overlap`, which adds 1 - soft IoU; or, for two classes,
            `squared`: the squared error of one sigmoid per pixel, summed over the pixels (Yamashita et al. 2015).
        arch: The network's name, such as unet or maxout-segmentation; or a timm model, which gets a decoder.
    """

    target_type = "masks"
    is_dense = True
    monitored_metric = ("iou", "max")
    score_names = (*PIXEL_SCORE_NAMES, "loss")

    def __init__(
        self, loss: Literal["cross-entropy", "overlap", "squared"] = "cross-entropy", arch: str = "unet", **kwargs: Any
    ) -> None:
        self.uses_squared_loss = loss == "squared"
        self.uses_iou_loss = loss == "overlap"
        super().__init__(arch=arch, **kwargs)
        class_count = len(self.spec.classes)
        check_argument(
            class_count == 2 or not self.uses_squared_loss,
            f"--model.loss squared needs masks of 2 classes, got {class_count}. Use --model.loss cross-entropy.",
        )

    @property
    def output_count(self) -> int:
        return 1 if self.uses_squared_loss else super().output_count

    @property
    def scorer(self) -> Scorer:
        return SegmentationScorer(self.spec.classes)

    def probabilities(self, logits: Tensor) -> Tensor:
        return torch.cat([-logits, logits], 1).sigmoid() if self.uses_squared_loss else logits.softmax(1)

    def get_export_outputs(self, logits: Tensor) -> dict[str, Tensor]:
        probabilities = self.probabilities(logits)
        return {"masks": probabilities.argmax(1).to(torch.uint8), "probabilities": probabilities}

    def create_prediction_writer(self, options: PredictionOptions) -> PredictionWriter:
        return SegmentationWriter(options, self.spec.classes)

    def compute_step_outputs(self, batch: Batch) -> dict[str, Tensor]:
        if len(batch.images) <= self._get_chunk_size(batch.images):
            return super().compute_step_outputs(batch)
        return {"loss": self.sample_losses(batch).mean()}

    def sample_losses(self, batch: Batch) -> Tensor:
        """With many classes, compute logits and losses in chunks, and recompute each chunk in the backward pass."""
        normalize, network = self.network
        chunk_size = self._get_chunk_size(batch.images)
        if len(batch.images) <= chunk_size or not isinstance(network, ChunkableDecoder):
            return super().sample_losses(batch)

        def compute_chunk_losses(features: Tensor, targets: Tensor) -> Tensor:
            if features.is_cpu:
                # Small allocations fragment the blocks that the previous chunk freed, so the heap would grow instead.
                release_free_memory()
            return self.compute_losses(network.compute_logits(features, targets.shape[1:]).float(), targets)

        features = network.extract_features(normalize(batch.images))
        chunks = zip(features.split(chunk_size), batch.targets.split(chunk_size), strict=True)
        return torch.cat(
            [
                checkpoint(compute_chunk_losses, *chunk, use_reentrant=False, preserve_rng_state=False)
                for chunk in chunks
            ]
        )

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        for chunk in batch.split(self._get_chunk_size(batch.images)):
            super().validation_step(chunk, batch_idx, dataloader_idx)

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images = batch.images
        chunk_size = self._get_chunk_size(images)
        probabilities = torch.empty(len(images), len(self.spec.classes), *images.shape[2:], device=images.device)
        for chunk, output in zip(images.split(chunk_size), probabilities.split(chunk_size), strict=True):
            output.copy_(self.probabilities(self.run_inference(chunk)))
        return probabilities

    def _get_chunk_size(self, images: Tensor) -> int:
        return self.scorer.get_max_batch_size(images.shape[2:], images.device)

    def compute_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        is_valid = targets != IGNORE_INDEX
        if self.uses_squared_loss:
            return ((logits[:, 0].sigmoid() - targets) * is_valid).square().sum((1, 2))
        summed_losses = cross_entropy(logits, targets.long(), ignore_index=IGNORE_INDEX, reduction="none").sum((1, 2))
        mean_losses = summed_losses / is_valid.sum((1, 2)).clamp(min=1)
        if self.uses_iou_loss:
            return mean_losses + _compute_soft_iou_loss(logits, targets, is_valid)
        return mean_losses

    def create_metrics(self) -> Metrics:
        return {
            "counts": ClassPixelCounts(len(self.spec.classes)),
            "loss": MeanMetric(nan_strategy="disable"),
            "first": TopKSamples(PLOTTED_SAMPLE_COUNT, PLOTTED_COLUMNS),
            "highest_loss": TopKSamples(PLOTTED_SAMPLE_COUNT, PLOTTED_COLUMNS),
        }

    def update_metrics(self, metrics: Metrics, batch: Batch, logits: Tensor) -> None:
        losses = self.compute_losses(logits, batch.targets)
        predictions = self.scorer.decode_predictions(logits)
        metrics["counts"].update(predictions, batch.targets)
        metrics["loss"].update(losses)
        columns = dict(zip(PLOTTED_COLUMNS, (batch.images, batch.targets, predictions), strict=True))
        # `TopKSamples` breaks ties in favor of earlier samples.
        metrics["first"].update(priority=torch.zeros_like(losses), **columns)
        metrics["highest_loss"].update(priority=losses, **columns)

    def compute_scores(self, results: dict[str, Any]) -> dict[str, float]:
        correct, predicted, actual = results["counts"].cpu().numpy()
        denominators = (predicted, actual, (predicted + actual) / 2, predicted + actual - correct)
        scores = {
            name: float(average_over_classes(correct / np.where(denominator > 0, denominator, 1), actual > 0))
            for name, denominator in zip(PIXEL_SCORE_NAMES, denominators, strict=True)
        }
        return scores | {"loss": results["loss"].item()}

    def write_test_artifacts(self, results: dict[str, Any], output_directory: Path) -> None:
        groups = {
            "The first test images": results["first"],
            "The test images with the highest loss": results["highest_loss"],
        }
        sections = {
            heading: tuple(torch.stack(samples[column]) for column in PLOTTED_COLUMNS)
            for heading, samples in groups.items()
        }
        save_mask_grid(sections, self.scorer.format_prediction, output_directory / "masks.png")


def _compute_soft_iou_loss(logits: Tensor, targets: Tensor, is_valid: Tensor) -> Tensor:
    """Return 1 - IoU of the probabilities, averaged over the scored classes in each sample's target."""
    class_count = logits.shape[1]
    probabilities = logits.softmax(1).flatten(2)
    weights = is_valid.flatten(1).to(probabilities.dtype)
    indices = (targets * is_valid).flatten(1).long()
    # Sums by target index need no one-hot tensor, which would be as large as the logits.
    zeros = probabilities.new_zeros(len(logits), class_count)
    intersections = zeros.scatter_add(1, indices, probabilities.gather(1, indices[:, None])[:, 0] * weights)
    target_areas = zeros.scatter_add(1, indices, weights)
    predicted_areas = (probabilities * weights[:, None]).sum(2)
    losses = 1 - (intersections + 1) / (predicted_areas + target_areas - intersections + 1)
    is_scored = target_areas > 0
    if class_count == 2:
        is_scored[:, 0] = False
    return (losses * is_scored).sum(1) / is_scored.sum(1).clamp(min=1)
