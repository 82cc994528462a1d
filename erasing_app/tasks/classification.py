"""Image classification: one label for each image."""

from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics import SumMetric

from erasing_app.errors import check_argument
from erasing_app.io.files import write_csv
from erasing_app.metrics.concatenation import ConcatenationMetric
from erasing_app.occlusion.scorers.base import Scorer
from erasing_app.occlusion.scorers.classification import ClassificationScorer
from erasing_app.prediction.base import PredictionOptions, PredictionWriter
from erasing_app.prediction.classification import ClassificationWriter
from erasing_app.structures.batch import Batch
from erasing_app.tasks.base import Metrics
from erasing_app.tasks.categorical import CategoricalTask
from erasing_app.visualization.confusion_matrix import plot_confusion_matrix
from erasing_app.visualization.mistakes import Misclassification, save_misclassification_grid

MAX_PLOTTED_ERRORS = 32
SAMPLE_COLUMNS = ("sample_indices", "labels", "predictions", "confidences")
"""The values that are stored for each sample. A confusion matrix would grow with the square of the class count."""


class ClassErrorRate(NamedTuple):
    """The error rate of one class: a row of `classes.csv`."""

    class_name: str
    image_count: int
    error_count: int
    error_rate: float


class Classification(CategoricalTask):
    """Predict the class of each image.

    Args:
        label_smoothing: The fraction of each target that is distributed over all classes.
    """

    target_type = "labels"
    monitored_metric = ("error", "min")
    score_names = ("error", "balanced_error", "top5_error", "loss")

    def __init__(self, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_argument(0 <= label_smoothing < 1, f"--model.label_smoothing must be in [0, 1), got {label_smoothing}.")
        self.label_smoothing = label_smoothing

    @property
    def scorer(self) -> Scorer:
        return ClassificationScorer(self.spec.classes)

    def compute_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets, reduction="none", label_smoothing=self.label_smoothing)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def create_prediction_writer(self, options: PredictionOptions) -> PredictionWriter:
        return ClassificationWriter(options, self.spec.classes)

    def compute_batch_metrics(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"error": (logits.argmax(1) != targets).float().mean()}

    def create_metrics(self) -> Metrics:
        return {
            **{name: ConcatenationMetric() for name in SAMPLE_COLUMNS},
            "top5_error_count": SumMetric(nan_strategy="disable"),
            "loss": SumMetric(nan_strategy="disable"),
        }

    def update_metrics(self, metrics: Metrics, batch: Batch, logits: Tensor) -> None:
        labels = batch.targets
        confidences, predictions = logits.softmax(1).max(1)
        top5_labels = logits.topk(min(5, self.output_count)).indices
        metrics["labels"].update(labels)
        metrics["predictions"].update(predictions)
        metrics["confidences"].update(confidences)
        metrics["top5_error_count"].update((top5_labels != labels[:, None]).all(1).sum())
        metrics["loss"].update(cross_entropy(logits, labels, reduction="sum"))

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        super().validation_step(batch, batch_idx, dataloader_idx)
        split, loader = list(self.get_evaluation_loaders().items())[dataloader_idx]
        indices = loader.indices.narrow(0, batch_idx * loader.batch_size, len(batch.targets))
        self._metrics[split]["sample_indices"].update(indices.to(self.device))

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        for split, loader in self.get_evaluation_loaders().items():
            self.results[split]["samples"] = loader.dataset

    def compute_scores(self, results: dict[str, Any]) -> dict[str, float]:
        class_errors = self._compute_class_errors(results)
        image_count = sum(row.image_count for row in class_errors)
        scores = {
            "error": sum(row.error_count for row in class_errors) / image_count,
            "balanced_error": fmean(row.error_rate for row in class_errors),
        }
        if self.output_count > 5:
            scores["top5_error"] = results["top5_error_count"].item() / image_count
        return scores | {"loss": results["loss"].item() / image_count}

    def get_summary_details(self, split: str) -> dict[str, Any]:
        class_errors = self._compute_class_errors(self.results[split])
        return {"error_by_class": {row.class_name: row.error_rate for row in class_errors}}

    def _compute_class_errors(self, results: dict[str, Any]) -> list[ClassErrorRate]:
        """Return a row for each class that has images."""
        labels = results["labels"].cpu()
        image_counts = labels.bincount(minlength=self.output_count).tolist()
        error_counts = labels[labels != results["predictions"].cpu()].bincount(minlength=self.output_count).tolist()
        return [
            ClassErrorRate(class_name, image_count, error_count, error_count / image_count)
            for class_name, image_count, error_count in zip(self.spec.classes, image_counts, error_counts, strict=True)
            if image_count
        ]

    def write_test_artifacts(self, results: dict[str, Any], output_directory: Path) -> None:
        classes = self.spec.classes
        indices, labels, predictions, confidences = (results[name].cpu().numpy() for name in SAMPLE_COLUMNS)
        header = ("class", "images", "wrong", "error")
        write_csv(output_directory / "classes.csv", header, self._compute_class_errors(results))
        plot_confusion_matrix(labels, predictions, classes, output_directory / "confusion.png")
        order = np.argsort(-confidences, kind="stable")
        misclassified_samples = [
            Misclassification(
                int(indices[row]), classes[labels[row]], classes[predictions[row]], float(confidences[row])
            )
            for row in order[labels[order] != predictions[order]][:MAX_PLOTTED_ERRORS]
        ]
        save_misclassification_grid(misclassified_samples, results["samples"], output_directory / "mistakes.png")
