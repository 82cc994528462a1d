"""Classification error."""

import numpy as np
from torch import Tensor

from erasing_app.errors import check_argument
from erasing_app.occlusion.scorers.base import Scorer, StatisticsArray


class ClassificationScorer(Scorer):
    """The fraction of misclassified images."""

    metric = "error"
    title = "error"
    sign = 1

    def decode_predictions(self, outputs: Tensor) -> Tensor:
        check_argument(outputs.ndim == 2, f"Expected scores as (N,classes) from the model, got {tuple(outputs.shape)}.")
        return outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()

    def compute_sample_statistics(self, predictions: StatisticsArray, targets: StatisticsArray) -> StatisticsArray:
        return np.stack([predictions != targets, np.ones(len(targets), bool)], 1).view(np.uint8)

    def compute_class_statistics(self, outcomes: StatisticsArray, targets: StatisticsArray) -> StatisticsArray:
        counts = [np.bincount(targets, column, len(self.classes)) for column in outcomes.T]
        return np.stack(counts, 1).astype(np.int64)

    def format_prediction(self, prediction: StatisticsArray, target: StatisticsArray) -> str:
        return f"{'✓' if prediction == target else '✗'} {self.classes[int(prediction)]}"

    def format_target(self, target: StatisticsArray) -> str:
        return self.classes[int(target)]
