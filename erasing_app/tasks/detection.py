"""Object detection."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from erasing_app import networks
from erasing_app.datasets.base import BatchDataset
from erasing_app.datasets.preprocessing import convert_to_tensor
from erasing_app.datasets.selective_search import compute_region_proposals, convert_proposals_to_boxes
from erasing_app.errors import check_argument
from erasing_app.io.files import write_csv
from erasing_app.metrics.average_precision import match_detections
from erasing_app.metrics.concatenation import ConcatenationMetric
from erasing_app.metrics.top_k_samples import TopKSamples
from erasing_app.networks.detection.rcnn import FasterRCNN, FastRCNN, round_up_to_stride
from erasing_app.networks.detection.roi_heads import BASE_DETECTION_LIMIT, DETECTIONS_PER_OBJECT, get_detection_limit
from erasing_app.networks.probing import check_network_accepts_batch
from erasing_app.occlusion.scorers.detection import NO_OBJECTS_MESSAGE, DetectionScorer, get_object_labels
from erasing_app.prediction.base import PredictionOptions, PredictionWriter
from erasing_app.prediction.detection import DetectionWriter
from erasing_app.runtime.concurrency import map_in_threads
from erasing_app.structures.batch import Batch
from erasing_app.structures.boxes import (
    ATTRIBUTE_COLUMN,
    DEFAULT_SCORE_THRESHOLD,
    LABEL_COLUMN,
    PROPOSAL_LABEL,
    pad_boxes,
    scale_and_translate_boxes,
)
from erasing_app.tasks.base import Metrics, OcclusionSetup, Task
from erasing_app.transforms.letterbox import crop_image, crop_to_region, infer_content_regions
from erasing_app.visualization.drawing import convert_to_pil_image
from erasing_app.visualization.image_grid import save_image_grid

DETECTORS = {"faster-rcnn": FasterRCNN, "fast-rcnn": FastRCNN}
EXAMPLE_COUNT = 8
EXAMPLE_COLUMNS = ("image", "target", "prediction", "content_region")
LIMIT_SAFETY_FACTOR = 2
"""Without annotations, the limits must allow for this many times as many objects as were confidently detected."""


class ClassDetectionResult(NamedTuple):
    """One row of `classes.csv`."""

    name: str
    object_count: int
    ap: float
    ap_all_points: float


class Detection(Task):
    """Predict a box and a class for each object. `map` is VOC 2007's 11-point mean AP, at an IoU above 0.5.

    Args:
        detector: Faster R-CNN generates its region proposals. Fast R-CNN, the paper's detector, takes them from
            selective search.
        arch: The backbone: one of timm's convolutional networks.
    """

    target_type = "boxes"
    monitored_metric = ("map", "max")
    score_names = ("map", "map_all_points")
    scores_are_fractions = True
    exportable = False

    def __init__(
        self, detector: Literal["faster-rcnn", "fast-rcnn"] = "faster-rcnn", arch: str = "resnet18", **kwargs: Any
    ) -> None:
        self.detector = detector
        self.uses_selective_search = detector == "fast-rcnn"
        super().__init__(arch=arch, **kwargs)
        check_argument(
            not self.cuda_graph, "A detector's tensor shapes vary, which a CUDA graph forbids. Omit --model.cuda_graph."
        )
        self._trained_object_count = self.spec.max_object_count or 0
        self._annotated_object_count: int | None = None
        if self._fine_tuned_model:  # A batch of a few large images gives poor batch-norm statistics.
            self._fine_tuned_model.freeze_batch_norm_statistics()

    def build_network(self, output_count: int) -> nn.Module:
        return networks.build_with_backbone(
            DETECTORS[self.detector], self.arch, self.spec.size, output_count, **self.arch_options
        )

    def validate_training_batch(self, batch: Batch) -> None:
        has_proposals = (batch.targets[..., LABEL_COLUMN] == PROPOSAL_LABEL).any()
        check_argument(
            has_proposals or not self.uses_selective_search,
            "Fast R-CNN trains on proposals. Add --data.proposals true.",
        )

    def check_training(self, trainer: Trainer, batch: Batch) -> None:
        height, width = map(round_up_to_stride, self.spec.size)
        images = torch.zeros(()).expand(self.count_batch_norm_samples(trainer, batch), 3, height, width)
        check_network_accepts_batch(self.network.get_submodule("1.backbone"), images, self.arch)

    def forward(self, images: Tensor, content_regions: Tensor | None = None) -> Tensor:
        """Return the detections (N,D,6), with D >= 100. Each image is run alone, independent of the others' sizes.

        Args:
            images: Letterboxed images (N,3,H,W).
            content_regions: The part of each image that is not padding, (N,4) as left, top, right and bottom. If
                `None`, it is inferred from the padding color.
        """
        regions = (infer_content_regions(images) if content_regions is None else content_regions).tolist()
        contents = [crop_image(image, region) for image, region in zip(images, regions, strict=True)]
        proposals_by_image = map_in_threads(self._compute_proposals, contents, None)
        detections_by_image = []
        for content, proposals, (left, top, _, _) in zip(contents, proposals_by_image, regions, strict=True):
            detections = self._detect_objects(self._normalize_image(content), proposals.to(content.device))
            detections_by_image.append(scale_and_translate_boxes(detections, left, top))
        row_count = max(get_detection_limit(self._annotated_object_count or 0), *map(len, detections_by_image))
        return torch.stack([pad_boxes(detections, row_count) for detections in detections_by_image])

    def run_batch_inference(self, batch: Batch) -> Tensor:
        return self.run_inference(batch.images, batch.get_content_regions())

    def compute_step_outputs(self, batch: Batch) -> dict[str, Tensor]:
        images = []
        box_tensors = []
        for image, boxes, region in zip(batch.images, batch.targets, batch.get_content_regions().tolist(), strict=True):
            content, content_boxes = crop_to_region(image, boxes, region)
            images.append(self._normalize_image(content))
            box_tensors.append(content_boxes)
        losses = self.network[1].compute_losses(images, box_tensors, self._trained_object_count)  # type: ignore[operator]
        return {"loss": sum(losses.values()), **{name: loss.detach() for name, loss in losses.items()}}

    def sample_losses(self, batch: Batch) -> Tensor:
        return torch.stack([self.compute_step_outputs(sample)["loss"] for sample in batch.split(1)])

    def create_occlusion_setup(self, samples: BatchDataset) -> OcclusionSetup:
        object_count = samples.get_batch(torch.tensor([0])).targets.shape[1]
        scorer = DetectionScorer(self.spec.classes, get_detection_limit(object_count))
        return OcclusionSetup(
            scorer, self._set_detection_limit_from_annotations(object_count)(self.run_inference), len(samples)
        )

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        with self._set_detection_limit_from_annotations(batch.targets.shape[1]):
            super().validation_step(batch, batch_idx, dataloader_idx)

    def create_prediction_writer(self, options: PredictionOptions) -> PredictionWriter:
        return DetectionWriter(options, self.spec)

    def create_metrics(self) -> Metrics:
        return {"outcomes": ConcatenationMetric(), "examples": TopKSamples(EXAMPLE_COUNT, EXAMPLE_COLUMNS)}

    def update_metrics(self, metrics: Metrics, batch: Batch, outputs: Tensor) -> None:
        outcomes = match_detections(outputs.cpu().numpy(), batch.targets.cpu().numpy()).pack_matches_per_image()
        metrics["outcomes"].update(torch.from_numpy(outcomes).to(outputs.device))
        metrics["examples"].update(
            priority=outputs.new_zeros(len(outputs)),  # With equal priorities, the first samples are kept.
            image=batch.images,
            target=batch.targets,
            prediction=outputs,
            content_region=batch.get_content_regions(),
        )

    def compute_scores(self, results: dict[str, Any]) -> dict[str, float]:
        class_results = self._compute_class_results(results)
        # A validation pass during training may be limited to a few batches.
        is_fitting = self._trainer is not None and self.trainer.state.fn == "fit"
        check_argument(class_results or is_fitting, NO_OBJECTS_MESSAGE)
        precisions = [(result.ap, result.ap_all_points) for result in class_results] or [(0.0, 0.0)]
        mean_ap, mean_ap_all_points = np.mean(precisions, 0).tolist()
        return {"map": mean_ap, "map_all_points": mean_ap_all_points}

    def get_summary_details(self, split: str) -> dict[str, Any]:
        return {
            "ap_by_class": {
                result.name: {"ap": result.ap, "ap_all_points": result.ap_all_points}
                for result in self._compute_class_results(self.results[split])
            }
        }

    def write_test_artifacts(self, results: dict[str, Any], output_directory: Path) -> None:
        header = ("class", "objects", "ap", "ap_all_points")
        write_csv(output_directory / "classes.csv", header, self._compute_class_results(results))
        scorer = self._create_scorer(results)
        thumbnails = []
        captions = []
        for example in zip(*(results["examples"][column] for column in EXAMPLE_COLUMNS), strict=True):
            image, target, prediction, region = (tensor.numpy() for tensor in example)
            thumbnails.append(scorer.render_prediction(image, target, None, region.tolist()))
            thumbnails.append(scorer.render_prediction(image, target, prediction, region.tolist()))
            captions += [scorer.format_target(target), scorer.format_prediction(prediction, target)]
        images = torch.stack([convert_to_tensor(thumbnail) for thumbnail in thumbnails])
        save_image_grid({"The first test images": (images, captions)}, output_directory / "boxes.png", 4)

    def _normalize_image(self, image: Tensor) -> Tensor:
        return self.network[0](image[None])[0]

    def _compute_proposals(self, image: Tensor) -> Tensor:
        """Return the proposal rows for `image`. They depend on its pixels alone, so occlusion affects them too."""
        if self.uses_selective_search:
            proposals = compute_region_proposals(convert_to_pil_image(image.cpu()))
        else:
            proposals = torch.zeros(0, 4)
        return scale_and_translate_boxes(
            convert_proposals_to_boxes(proposals), x_scale=image.shape[2], y_scale=image.shape[1]
        )

    def _detect_objects(self, image: Tensor, proposals: Tensor) -> Tensor:
        """Detect objects with limits that follow the annotations or, without annotations, the detections."""
        if (object_count := self._annotated_object_count) is not None:
            # Format 1 runs record no object count. They keep their fixed limits for data that fits in them.
            has_fixed_limits = not self._trained_object_count and object_count <= BASE_DETECTION_LIMIT
            return self.network[1](image, proposals, 0 if has_fixed_limits else object_count)
        object_count = self._trained_object_count
        while True:
            detections = self.network[1](image, proposals, object_count)
            confident_count = int((detections[:, ATTRIBUTE_COLUMN] >= DEFAULT_SCORE_THRESHOLD).sum())
            if LIMIT_SAFETY_FACTOR * confident_count <= get_detection_limit(object_count) // DETECTIONS_PER_OBJECT:
                return detections
            object_count = 2 * LIMIT_SAFETY_FACTOR * confident_count

    @contextmanager
    def _set_detection_limit_from_annotations(self, object_count: int) -> Iterator[None]:
        """Size the outputs for a split with up to `object_count` objects in an image: the rows of its box tensors."""
        self._annotated_object_count = object_count
        try:
            yield
        finally:
            self._annotated_object_count = None

    def _compute_class_results(self, results: dict[str, Any]) -> list[ClassDetectionResult]:
        """Return the result of each class that has objects."""
        outcomes = results["outcomes"].cpu().numpy()
        scorer = self._create_scorer(results)
        labels, object_counts = np.unique(get_object_labels(scorer.unpack_matches(outcomes)), return_counts=True)
        precisions = scorer.compute_average_precisions(outcomes, np.ones((len(outcomes), 1)))[..., 0].tolist()
        return [
            ClassDetectionResult(self.spec.classes[label], int(object_count), *precisions[label])
            for label, object_count in zip(labels, object_counts, strict=True)
        ]

    def _create_scorer(self, results: dict[str, Any]) -> DetectionScorer:
        """Create the scorer for the number of rows that the detections had in this pass."""
        return DetectionScorer(self.spec.classes, len(results["examples"]["prediction"][0]))
