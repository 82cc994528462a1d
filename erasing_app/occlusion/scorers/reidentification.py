"""Re-identification under occlusion."""

from collections.abc import Callable, Sequence
from copy import copy

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from erasing_app.metrics.retrieval import FIRST_RANK_COLUMN, TRAPEZOID_AP_COLUMN, compute_query_retrieval_metrics
from erasing_app.occlusion.scorers.base import Float64Array, Scorer, StatisticsArray, divide_numerators_by_denominators
from erasing_app.structures.batch import Batch
from erasing_app.visualization.drawing import convert_to_pil_image


class ReIDScorer(Scorer):
    """The mean AP of queries, whose predictions are their distances to a gallery. Its classes are the queries' cameras.

    Args:
        targets: The identity and camera of the queries, and then of the gallery.
        query_count: The number of queries.
        get_batch: Reads the images that `targets` describes.
    """

    metric = "map"
    title = "mAP"
    sign = -1
    occlusion_unit = "query"
    category_name = "camera"
    legend = "Below each query are its nearest gallery image and the rank of its first correct match."

    def __init__(self, targets: StatisticsArray, query_count: int, get_batch: Callable[[Tensor], Batch]) -> None:
        self.cameras = np.unique(targets[:query_count, 1])
        self.gallery = targets[query_count:]
        super().__init__([f"camera {camera}" for camera in self.cameras])
        self._query_count = query_count
        self._get_batch = get_batch
        self._columns = [0, 2]  # the numerator and denominator among (AP, is rank-1, has a match)

    def get_secondary_scorers(self) -> list[Scorer]:
        scorer = copy(self)
        scorer.metric = "rank1"
        scorer.title = "rank-1"
        scorer._columns = [1, 2]
        return [scorer]

    def decode_predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    def compute_sample_statistics(self, predictions: StatisticsArray, targets: StatisticsArray) -> StatisticsArray:
        query_metrics = compute_query_retrieval_metrics(predictions, targets, self.gallery)
        first_ranks = query_metrics[:, FIRST_RANK_COLUMN]
        return np.stack([query_metrics[:, TRAPEZOID_AP_COLUMN], first_ranks == 1, first_ranks > 0], 1)

    def compute_metric(self, sums: np.ndarray) -> Float64Array:
        return divide_numerators_by_denominators(sums[..., self._columns])

    def get_worst_and_best_case_statistics(self, mean: Float64Array) -> Float64Array:
        return np.stack([np.ones_like(mean) * (0, 0, 1), np.ones_like(mean)])

    def compute_class_statistics(self, outcomes: StatisticsArray, targets: StatisticsArray) -> StatisticsArray:
        return (targets[:, 1] == self.cameras[:, None]) @ outcomes[:, self._columns]

    def format_target(self, target: StatisticsArray) -> str:
        return f"identity {target[0]}"

    def format_prediction(self, prediction: StatisticsArray, target: StatisticsArray) -> str:
        first_rank = int(
            compute_query_retrieval_metrics(prediction[None], target[None], self.gallery)[0, FIRST_RANK_COLUMN]
        )
        return "not in the gallery" if first_rank == 0 else f"{'✓' if first_rank == 1 else '✗'} rank {first_rank:,}"

    def render_prediction(
        self,
        image: StatisticsArray,
        target: StatisticsArray,
        prediction: StatisticsArray | None = None,
        content_region: Sequence[int] | None = None,
    ) -> Image.Image | None:
        """Return the nearest gallery image, ignoring those with the query's identity and camera."""
        if prediction is None:
            return None
        nearest_index = np.where((self.gallery[:, :2] == target[:2]).all(1), np.inf, prediction).argmin()
        return convert_to_pil_image(self._get_batch(torch.tensor([self._query_count + int(nearest_index)])).images[0])
