"""The second stage of a detector: a class and a refined box for each region proposal (Girshick 2015)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, smooth_l1_loss
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.roi_heads import RoIHeads

from erasing_app.structures.boxes import COLUMN_COUNT

RoIFeatureExtractor = Callable[[list[Tensor]], Tensor]
"""Maps the regions of each image to the concatenation of their features (R,F)."""
ImageSizes = list[tuple[int, int]]
BASE_DETECTION_LIMIT = 100
"""The detection limit for images with few objects."""
DETECTIONS_PER_OBJECT = 2
MIN_CONFIDENCE = 0.01


def get_detection_limit(object_count: int) -> int:
    """Return how many detections to keep for an image with up to `object_count` objects."""
    return max(BASE_DETECTION_LIMIT, DETECTIONS_PER_OBJECT * object_count)


class BoxRoIHeads(RoIHeads):
    """torchvision's sampling, box coding and non-maximum suppression, on RoI features that the detector extracts.

    Args:
        feature_count: The number of features of a region.
        class_count: The number of object classes, without the background.
        min_background_iou: A region is sampled as background only if it has at least this IoU with some object.
        nms_threshold: The IoU above which the less confident of two detections is suppressed.
        beta: The error at which the smooth L1 box loss changes from quadratic to linear.
    """

    def __init__(
        self, feature_count: int, class_count: int, min_background_iou: float, nms_threshold: float, beta: float
    ) -> None:
        predictor = FastRCNNPredictor(feature_count, class_count + 1)
        for layer, std in ((predictor.cls_score, 0.01), (predictor.bbox_pred, 0.001)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)
        super().__init__(
            box_roi_pool=None,
            box_head=None,
            box_predictor=predictor,
            fg_iou_thresh=0.5,
            bg_iou_thresh=min_background_iou,
            batch_size_per_image=64,
            positive_fraction=0.25,
            bbox_reg_weights=None,
            score_thresh=MIN_CONFIDENCE,
            nms_thresh=nms_threshold,
            detections_per_img=BASE_DETECTION_LIMIT,
        )
        self.beta = beta

    def assign_targets_to_proposals(
        self, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Label proposals between the IoU thresholds as background (0), and those below as ignored (-1).

        That is the paper's rule, and the reverse of torchvision's. In an image without objects, all are background.
        """
        matches, labels = super().assign_targets_to_proposals(proposals, gt_boxes, gt_labels)
        return matches, [
            torch.where(image_labels > 0, image_labels, -1 - image_labels) if len(target_boxes) else image_labels
            for image_labels, target_boxes in zip(labels, gt_boxes, strict=True)
        ]

    def compute_losses(
        self, extract_features: RoIFeatureExtractor, proposals: list[Tensor], targets: list[dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Return the classification and box regression losses for a sample of `proposals`."""
        regions, _, labels_by_image, offsets_by_image = self.select_training_samples(proposals, targets)
        logits, offsets = self.box_predictor(extract_features(regions))
        labels = torch.cat(labels_by_image)
        foreground_indices = labels.nonzero()[:, 0]
        target_offsets = torch.cat(offsets_by_image)[foreground_indices]
        offsets = offsets.unflatten(1, (-1, 4))[foreground_indices, labels[foreground_indices]]
        box_loss = smooth_l1_loss(offsets, target_offsets, reduction="sum", beta=self.beta) / len(labels)
        return {"class_loss": cross_entropy(logits, labels), "box_loss": box_loss}

    def detect_objects(
        self,
        extract_features: RoIFeatureExtractor,
        proposals: list[Tensor],
        image_sizes: ImageSizes,
        object_count: int = 0,
    ) -> Tensor:
        """Return the detections (D,6) of one image, by descending confidence."""
        if not len(proposals[0]):
            return proposals[0].new_zeros(0, COLUMN_COUNT)
        self.detections_per_img = get_detection_limit(object_count)
        logits, offsets = self.box_predictor(extract_features(proposals))
        (corners,), (confidences,), (labels,) = self.postprocess_detections(logits, offsets, proposals, image_sizes)
        return torch.cat([corners, labels[:, None] - 1, confidences[:, None]], 1)
