"""Detected boxes as a CSV file, and drawn on the images."""

from collections.abc import Mapping

from torch import Tensor

from erasing_app.datasets.images import open_image
from erasing_app.datasets.preprocessing import compute_letterbox_region
from erasing_app.errors import check_argument
from erasing_app.io.files import write_file_atomically
from erasing_app.prediction.base import PredictionOptions, PredictionWriter, write_prediction_csv
from erasing_app.structures.boxes import (
    ATTRIBUTE_COLUMN,
    DEFAULT_SCORE_THRESHOLD,
    scale_and_translate_boxes,
    select_ground_truth_boxes,
)
from erasing_app.structures.spec import Spec
from erasing_app.visualization.drawing import draw_boxes

HEADER = ("path", "label", "confidence", "xmin", "ymin", "xmax", "ymax")


class DetectionWriter(PredictionWriter):
    """Writes one row for each box, in VOC's pixel coordinates: 1-based, with both ends inclusive."""

    supported_options = ("min_confidence", "draw")

    def __init__(self, options: PredictionOptions, spec: Spec) -> None:
        super().__init__(options)
        self.spec = spec
        self.min_confidence = DEFAULT_SCORE_THRESHOLD if options.min_confidence is None else options.min_confidence
        check_argument(0 <= self.min_confidence <= 1, f"--min_confidence must lie in 0..1; got {self.min_confidence}.")
        self.drawing_paths = (
            self.plan_output_image_paths(options, options.draw, "--draw", ".jpg") if options.draw else []
        )
        self.output_path = self.resolve_output_csv_path(options, "boxes.csv")

    def process_prediction(self, index: int, original_size: tuple[int, int], outputs: Tensor) -> list[list[str]]:
        top, left, height, width = compute_letterbox_region(original_size, self.spec)
        boxes = select_ground_truth_boxes(outputs)
        boxes = scale_and_translate_boxes(boxes[boxes[:, ATTRIBUTE_COLUMN] >= self.min_confidence], -left, -top)
        boxes = scale_and_translate_boxes(boxes, x_scale=original_size[1] / width, y_scale=original_size[0] / height)
        if self.drawing_paths:
            self._save_prediction_visualization(index, boxes)
        return [self._format_box(*box) for box in boxes.tolist()]

    def write_results(self, predictions: Mapping[int, list[list[str]]]) -> str:
        rows = [[str(self.image_paths[index]), *row] for index in sorted(predictions) for row in predictions[index]]
        write_prediction_csv(self.output_path, HEADER, rows)
        summary = f"Wrote {len(rows):,} box(es) in {len(predictions):,} image(s) to {self.output_path}"
        if self.image_directory:
            summary += f", and drew them in {self.image_directory}"
        if not rows:
            summary += f"\nNo detection has a confidence of {self.min_confidence:.0%} or more. Lower --min_confidence."
        return summary

    def _format_box(
        self, left: float, top: float, right: float, bottom: float, label: float, confidence: float
    ) -> list[str]:
        corners = (min(left + 1, right), min(top + 1, bottom), right, bottom)
        return [self.spec.classes[int(label)], f"{confidence:.4f}", *(f"{value:.1f}" for value in corners)]

    def _save_prediction_visualization(self, index: int, boxes: Tensor) -> None:
        captions = [f"{confidence:.0%}" for confidence in boxes[:, ATTRIBUTE_COLUMN].tolist()]
        image = open_image(self.image_paths[index], intensity_ranges=self.spec.intensity_ranges)
        drawing = draw_boxes(image, boxes.numpy(), self.spec.classes, captions)
        with self.record_output_image(self.drawing_paths[index]) as path, write_file_atomically(path) as temporary_path:
            drawing.save(temporary_path, quality=90)
