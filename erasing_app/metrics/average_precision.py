"""PASCAL VOC's average precision (Everingham et al. 2010). torchmetrics does not handle difficult objects."""

from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from erasing_app.structures.boxes import ATTRIBUTE_COLUMN, LABEL_COLUMN, PADDING_LABEL, select_ground_truth_boxes

IOU_THRESHOLD = 0.5
RECALL_LEVELS = np.linspace(0, 1, 11)


class DetectionMatches(NamedTuple):
    """The detections (N,D) and the objects (N,M) of N images. Ignored ones have the label `PADDING_LABEL`.

    Attributes:
        predicted_labels: The label of each detection.
        confidence: The confidence of each detection.
        is_true_positive: Whether each detection matched an object.
        target_labels: The label of each object.
        match_confidence: The confidence of the detection that matched each object, or 0.
    """

    predicted_labels: np.ndarray
    confidence: np.ndarray
    is_true_positive: np.ndarray
    target_labels: np.ndarray
    match_confidence: np.ndarray

    def pack_matches_per_image(self) -> np.ndarray:
        """Concatenate the fields into one float32 row for each image."""
        return np.concatenate(self, 1, dtype=np.float32)

    @classmethod
    def unpack_matches_per_image(cls, rows: np.ndarray, detection_count: int) -> "DetectionMatches":
        """Invert `pack_matches_per_image`. `detection_count` is D."""
        detection_columns, object_columns = np.split(rows, [3 * detection_count], 1)
        return cls(*np.split(detection_columns, 3, 1), *np.split(object_columns, 2, 1))


def match_detections(detections: np.ndarray, targets: np.ndarray) -> DetectionMatches:
    """Match `detections` (N,D,6) with the objects in `targets` (N,M,6).

    In order of descending confidence, a detection is assigned to the object of its class with the highest IoU, if that
    exceeds `IOU_THRESHOLD`. It is a false positive if there is no such object or the object is already matched, and is
    ignored if the object is difficult.
    """
    predicted_labels = detections[..., LABEL_COLUMN].copy()
    confidence = detections[..., ATTRIBUTE_COLUMN]
    target_labels = np.where(targets[..., ATTRIBUTE_COLUMN] == 0, targets[..., LABEL_COLUMN], PADDING_LABEL)
    is_true_positive = np.zeros(predicted_labels.shape, bool)
    match_confidence = np.zeros(target_labels.shape, np.float32)
    for image_index, (predictions, objects) in enumerate(zip(detections, targets, strict=True)):
        if not len(select_ground_truth_boxes(objects)):
            continue
        ious = box_iou(torch.tensor(predictions[:, :4]).double(), torch.tensor(objects[:, :4]).double()).numpy()
        is_same_class = predictions[:, LABEL_COLUMN, None] == objects[:, LABEL_COLUMN]
        ious = np.where(is_same_class & (objects[:, LABEL_COLUMN] >= 0), ious, 0)
        order = np.argsort(-confidence[image_index], kind="stable")
        candidates = order[ious.max(1)[order] > IOU_THRESHOLD]
        object_indices = ious.argmax(1)[candidates]
        is_difficult = objects[object_indices, ATTRIBUTE_COLUMN] != 0
        predicted_labels[image_index, candidates[is_difficult]] = PADDING_LABEL
        matched_objects, first_positions = np.unique(object_indices[~is_difficult], return_index=True)
        true_positives = candidates[~is_difficult][first_positions]
        is_true_positive[image_index, true_positives] = True
        match_confidence[image_index, matched_objects] = confidence[image_index, true_positives]
    return DetectionMatches(predicted_labels, confidence, is_true_positive, target_labels, match_confidence)


def compute_average_precisions(matches: DetectionMatches, label: int, weights: np.ndarray) -> np.ndarray:
    """Return the 11-point and all-point AP (2,W) of class `label`, for each weighting (N,W) of the images.

    A class without objects gets NaN.
    """
    from scipy import sparse  # slow to import, and every command imports this module

    positive_weight = (matches.target_labels == label).sum(1) @ weights
    image_indices, columns = np.nonzero(matches.predicted_labels == label)
    order = np.argsort(-matches.confidence[image_indices, columns], kind="stable")
    is_true_positive = matches.is_true_positive[image_indices, columns][order] != 0
    image_indices = image_indices[order]
    if not is_true_positive.any():
        return np.tile(np.where(positive_weight > 0, 0.0, np.nan), (2, 1))
    # Precision has its maxima at true positives, so the detections up to each next one are summed as one segment.
    segment_indices = np.cumsum(is_true_positive) - is_true_positive
    segments = sparse.csr_array(
        (np.ones(len(is_true_positive)), (segment_indices, image_indices)), (is_true_positive.sum() + 1, len(weights))
    )
    true_positive_weights = weights[image_indices[is_true_positive]]
    cumulative_weights = true_positive_weights.cumsum(0)
    precision = np.maximum.accumulate((cumulative_weights / (segments @ weights)[:-1].cumsum(0))[::-1])[::-1]
    recall = cumulative_weights / positive_weight
    padded_precision = np.vstack([precision, np.zeros_like(positive_weight)])
    # The summation order changes the last digit, so a recall of 1 is compared with a tolerance.
    level_indices = np.stack([(recall < level).sum(0) for level in RECALL_LEVELS.clip(max=1 - 1e-12)])
    eleven_point_ap = np.take_along_axis(padded_precision, level_indices, 0).mean(0)
    all_point_ap = (true_positive_weights * precision).sum(0) / positive_weight
    return np.stack([eleven_point_ap, all_point_ap])
