"""Intersection over union of masks."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from erasing_app.errors import check_argument
from erasing_app.occlusion.scorers.base import (
    MAX_COMPARED_CLASSES,
    Float64Array,
    Scorer,
    StatisticsArray,
    average_over_classes,
    divide_numerators_by_denominators,
)
from erasing_app.structures.batch import IGNORE_INDEX
from erasing_app.visualization.drawing import render_mask


class SegmentationScorer(Scorer):
    """Intersection over union, pooled over pixels: the foreground's of two classes, else the mean over classes.

    An image's outcome is the intersection, the union and the target area of each class in turn.
    """

    metric = "iou"
    title = "IoU"
    sign = -1

    def decode_predictions(self, outputs: Tensor) -> Tensor:
        check_argument(
            outputs.ndim == 4, f"Expected scores as (N,classes,H,W) from the model, got {tuple(outputs.shape)}."
        )
        return (outputs.max(1).indices if outputs.shape[1] > 1 else outputs[:, 0] > 0).to(torch.uint8)

    def compute_sample_statistics(self, predictions: StatisticsArray, targets: StatisticsArray) -> StatisticsArray:
        check_argument(
            predictions.shape == targets.shape,
            f"The model must predict masks of shape {targets.shape}, got {predictions.shape}.",
        )
        return np.stack([self._count_pixels(*pair) for pair in zip(predictions, targets, strict=True)])

    def get_max_batch_size(self, size: Sequence[int], device: torch.device) -> int:
        max_logit_count = 2**28 if device.type == "cuda" else 2**24
        return max(1, max_logit_count // (len(self.classes) * size[0] * size[1]))

    def _count_pixels(self, prediction: StatisticsArray, target: StatisticsArray) -> StatisticsArray:
        class_count = len(self.classes)
        is_valid = target != IGNORE_INDEX
        if class_count <= MAX_COMPARED_CLASSES:
            masks = (((prediction == index) & is_valid, target == index) for index in range(class_count))
            rows = [
                [np.count_nonzero(mask) for mask in (is_predicted & is_target, is_predicted | is_target, is_target)]
                for is_predicted, is_target in masks
            ]
            return np.array(rows, np.int32).ravel()
        groups = (target[prediction == target], prediction[is_valid], target[is_valid])
        correct_counts, predicted_counts, target_counts = (
            np.bincount(group, minlength=class_count) for group in groups
        )
        return (
            np.stack([correct_counts, predicted_counts + target_counts - correct_counts, target_counts], 1)
            .astype(np.int32)
            .ravel()
        )

    def compute_metric(self, sums: NDArray[np.number]) -> Float64Array:
        class_sums = sums.reshape(*sums.shape[:-1], -1, 3)
        return average_over_classes(divide_numerators_by_denominators(class_sums), class_sums[..., 2] > 0)

    def get_worst_and_best_case_statistics(self, mean: Float64Array) -> Float64Array:
        priors = np.stack([mean, mean])
        priors[0, ..., 0::3] = 0
        priors[1, ..., 0::3] = mean[..., 1::3]
        return priors

    def compute_class_statistics(self, outcomes: StatisticsArray, targets: StatisticsArray) -> StatisticsArray:
        return outcomes.sum(0, dtype=np.int64).reshape(-1, 3)[:, :2]

    def find_absent_classes(self, sums: Float64Array) -> list[int]:
        return np.flatnonzero(sums[2::3] == 0).tolist()

    def format_prediction(self, prediction: StatisticsArray, target: StatisticsArray) -> str:
        return f"IoU {self.compute_metric(self.compute_sample_statistics(prediction[None], target[None]))[0]:.0%}"

    def format_target(self, target: StatisticsArray) -> str:
        return "ground truth"

    def render_prediction(
        self,
        image: StatisticsArray,
        target: StatisticsArray,
        prediction: StatisticsArray | None = None,
        content_region: Sequence[int] | None = None,
    ) -> Image.Image:
        return render_mask(target if prediction is None else prediction)
