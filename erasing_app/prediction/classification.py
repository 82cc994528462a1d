"""Predicted labels as a CSV file."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from erasing_app.errors import check_argument
from erasing_app.prediction.base import PredictionOptions, PredictionWriter, write_prediction_csv


class ClassificationWriter(PredictionWriter):
    """Writes the columns `path,label,confidence`, followed by `label_2,confidence_2` and so on up to `top_k`."""

    def __init__(self, options: PredictionOptions, classes: Sequence[str]) -> None:
        super().__init__(options)
        self.classes = classes
        self.top_k = 1 if options.top_k is None else options.top_k
        check_argument(1 <= self.top_k <= len(classes), f"--top_k must lie in 1..{len(classes)}; got {self.top_k}.")
        self.output_path = self.resolve_output_csv_path(options, "labels.csv")

    def process_prediction(self, index: int, original_size: tuple[int, int], probabilities: Tensor) -> list[str]:
        # The sort is stable, so that a tie goes to the first class as it does with argmax.
        confidences, labels = probabilities.sort(descending=True, stable=True)
        pairs = zip(labels[: self.top_k].tolist(), confidences[: self.top_k].tolist(), strict=True)
        return [cell for label, confidence in pairs for cell in (self.classes[label], f"{confidence:.4f}")]

    def write_results(self, predictions: Mapping[int, list[str]]) -> str:
        extra_columns = [f"{name}_{rank}" for rank in range(2, self.top_k + 1) for name in ("label", "confidence")]
        rows = ([str(self.image_paths[index]), *predictions[index]] for index in sorted(predictions))
        write_prediction_csv(self.output_path, ["path", "label", "confidence", *extra_columns], rows)
        return f"Wrote the labels of {len(predictions):,} image(s) to {self.output_path}"
