"""The occlusion scorer for detection."""

from collections.abc import Sequence
from copy import copy

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from erasing_app.errors import check_argument
from erasing_app.metrics.average_precision import DetectionMatches, compute_average_precisions, match_detections
from erasing_app.occlusion.scorers.base import MAX_BLOCK_ELEMENTS, Float64Array, Scorer, StatisticsArray
from erasing_app.structures.boxes import (
    ATTRIBUTE_COLUMN,
    COLUMN_COUNT,
    DEFAULT_SCORE_THRESHOLD,
    select_non_difficult_boxes,
)
from erasing_app.transforms.letterbox import crop_to_region
from erasing_app.visualization.drawing import render_detection_thumbnail

NO_OBJECTS_MESSAGE = "The scored images have no annotated objects, so their mAP is undefined. Check the annotations."
_ELEVEN_POINT_INDEX = 0
_ALL_POINT_INDEX = 1


class DetectionScorer(Scorer):
    """VOC mAP for predictions of `detection_count` rows. AP is not additive, so classes and grid cells use recall."""

    metric = "map"
    title = "mAP"
    sign = -1
    occlusion_unit = "object"
    additive_metric_title = "recall"
    legend = "Boxes with a confidence of 50% or more are drawn, and false positives are marked ✗."

    def __init__(self, classes: Sequence[str], detection_count: int) -> None:
        super().__init__(classes)
        self.detection_count = detection_count
        self._interpolation_index = _ELEVEN_POINT_INDEX

    def get_secondary_scorers(self) -> list[Scorer]:
        all_point_scorer = copy(self)
        all_point_scorer.metric = "map_all_points"
        all_point_scorer.title = "all-point mAP"
        all_point_scorer._interpolation_index = _ALL_POINT_INDEX
        return [all_point_scorer]

    def decode_predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    def get_occlusion_regions(self, targets: StatisticsArray) -> list[np.ndarray]:
        return [select_non_difficult_boxes(boxes)[:, :4] for boxes in targets]

    def compute_sample_statistics(self, predictions: StatisticsArray, targets: StatisticsArray) -> StatisticsArray:
        return match_detections(predictions, targets).pack_matches_per_image()

    def unpack_matches(self, outcomes: np.ndarray) -> DetectionMatches:
        """Return the matches that `compute_sample_statistics` packed into `outcomes`."""
        return DetectionMatches.unpack_matches_per_image(outcomes, self.detection_count)

    def compute_average_precisions(self, outcomes: np.ndarray, weights: np.ndarray) -> Float64Array:
        """Return each class's 11-point and all-point AP (classes,2,W), for each column of image `weights` (N,W)."""
        matches = self.unpack_matches(outcomes)
        precisions = np.full((len(self.classes), 2, weights.shape[1]), np.nan)
        labels, object_counts = np.unique(get_object_labels(matches), return_counts=True)
        for label, object_count in zip(labels, object_counts, strict=True):
            block_size = max(1, MAX_BLOCK_ELEMENTS // object_count)
            for start in range(0, weights.shape[1], block_size):
                block = slice(start, start + block_size)
                precisions[label, :, block] = compute_average_precisions(matches, label, weights[:, block])
        return precisions

    def bootstrap_metric(
        self, outcomes: StatisticsArray, generator: np.random.Generator, resample_count: int
    ) -> Float64Array:
        check_argument(len(get_object_labels(self.unpack_matches(outcomes[0]))), NO_OBJECTS_MESSAGE)
        image_count = outcomes.shape[1]
        weights = np.hstack([np.ones((image_count, 1)), generator.standard_exponential((image_count, resample_count))])

        def compute_mean_precision(condition_outcomes: StatisticsArray) -> Float64Array:
            precisions = self.compute_average_precisions(condition_outcomes, weights)[:, self._interpolation_index]
            return np.nansum(precisions, 0) / np.maximum(np.isfinite(precisions).sum(0), 1)

        return np.stack([compute_mean_precision(condition_outcomes) for condition_outcomes in outcomes])

    def compute_additive_counts(self, outcomes: StatisticsArray) -> StatisticsArray:
        matches = self.unpack_matches(outcomes)
        is_recalled = matches.match_confidence[matches.target_labels >= 0] >= DEFAULT_SCORE_THRESHOLD
        return np.stack([is_recalled, np.ones_like(is_recalled)], 1).view(np.uint8)

    def compute_class_statistics(self, outcomes: StatisticsArray, targets: StatisticsArray) -> StatisticsArray:
        labels = get_object_labels(self.unpack_matches(outcomes))
        return np.stack(
            [np.bincount(labels, column, len(self.classes)) for column in self.compute_additive_counts(outcomes).T], 1
        )

    def format_target(self, target: StatisticsArray) -> str:
        return "ground truth"

    def format_prediction(self, prediction: StatisticsArray, target: StatisticsArray) -> str:
        matches = match_detections(prediction[None], target[None])
        recalled_count = (matches.match_confidence >= DEFAULT_SCORE_THRESHOLD).sum()
        false_count = (_find_false_positives(matches) & (matches.confidence >= DEFAULT_SCORE_THRESHOLD)).sum()
        return f"detected {recalled_count} of {len(get_object_labels(matches))}, {false_count} false"

    def render_image(self, image: StatisticsArray, content_region: Sequence[int] | None = None) -> Image.Image:
        return self._render_boxes(image, np.zeros((0, COLUMN_COUNT), np.float32), content_region)

    def render_prediction(
        self,
        image: StatisticsArray,
        target: StatisticsArray,
        prediction: StatisticsArray | None = None,
        content_region: Sequence[int] | None = None,
    ) -> Image.Image:
        if prediction is None:
            return self._render_boxes(image, target, content_region)
        confident_boxes = prediction[prediction[:, ATTRIBUTE_COLUMN] >= DEFAULT_SCORE_THRESHOLD]
        is_false_positive = _find_false_positives(match_detections(confident_boxes[None], target[None]))[0]
        captions = [
            f"{confidence:.0%} ✗" if is_false else f"{confidence:.0%}"
            for confidence, is_false in zip(confident_boxes[:, ATTRIBUTE_COLUMN], is_false_positive, strict=True)
        ]
        return self._render_boxes(image, confident_boxes, content_region, captions)

    def _render_boxes(
        self,
        image: StatisticsArray,
        boxes: StatisticsArray,
        content_region: Sequence[int] | None,
        captions: Sequence[str] | None = None,
    ) -> Image.Image:
        if content_region is None:
            return render_detection_thumbnail(image, boxes, self.classes, captions)
        content, content_boxes = crop_to_region(torch.as_tensor(image), torch.as_tensor(boxes), content_region)
        return render_detection_thumbnail(content, content_boxes.numpy(), self.classes, captions)


def get_object_labels(matches: DetectionMatches) -> np.ndarray:
    """Return the label of each scored object in `matches`."""
    return matches.target_labels[matches.target_labels >= 0].astype(int)


def _find_false_positives(matches: DetectionMatches) -> np.ndarray:
    return (matches.predicted_labels >= 0) & ~matches.is_true_positive
