"""The interface that converts a task's predictions to per-image statistics, and those to a bootstrapped metric."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from erasing_app.visualization.drawing import convert_to_pil_image

StatisticsArray = NDArray[Any]
Float64Array = NDArray[np.float64]
IMAGE_CHUNK_SIZE = 1024
MAX_COMPARED_CLASSES = 8
"""Up to this class count, comparing a mask with each class is faster than a histogram."""
MAX_BLOCK_ELEMENTS = 2**22
"""Resampling works on blocks of about this many elements, so that its memory does not grow with the class count."""


def divide_numerators_by_denominators(pairs: NDArray[np.number]) -> Float64Array:
    """Return the quotient of each pair (...,2). 0 / 0 is NaN."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.divide(pairs[..., 0], pairs[..., 1], dtype=np.float64)


def average_over_classes(scores: Float64Array, is_present: NDArray[np.bool_]) -> Float64Array:
    """Average segmentation `scores` (...,classes) over the classes that occur in the target masks.

    Of two classes only the foreground counts, unless it does not occur.
    """
    is_scored = is_present.copy()
    if scores.shape[-1] == 2:
        is_scored[..., 0] &= ~is_present[..., 1]
    return np.where(is_scored, scores, 0).sum(-1) / np.maximum(is_scored.sum(-1), 1)


class Scorer(ABC):
    """A metric as a function of per-image statistics (outcomes). By default they sum to a numerator and a denominator.

    Attributes:
        metric: The metric's name in CSV files.
        title: The metric's display name.
        sign: 1 if higher is worse, -1 if higher is better.
        occlusion_unit: What an occlusion level is a fraction of: "image", "object" or "query".
        category_name: What `classes` names, such as "class" or "camera".
        additive_metric_title: The display name of the additive metric for classes and grid cells, if it is not `title`.
        legend: An optional explanation of a prediction's image and caption.
    """

    metric: str
    title: str
    sign: int
    occlusion_unit = "image"
    category_name = "class"
    additive_metric_title = ""
    legend = ""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = tuple(classes)

    @abstractmethod
    def decode_predictions(self, outputs: Tensor) -> Tensor:
        """Convert network `outputs` to predictions in the format of the targets."""

    @abstractmethod
    def compute_sample_statistics(self, predictions: StatisticsArray, targets: StatisticsArray) -> StatisticsArray:
        """Return the outcomes (N,K): K statistics for each image."""

    def get_max_batch_size(self, size: Sequence[int], device: torch.device) -> int:
        """Return how many images of `size` (H,W) may have their network outputs in memory at once."""
        return sys.maxsize

    def get_occlusion_regions(self, targets: StatisticsArray) -> list[np.ndarray] | None:
        """Return each image's boxes (M,4) to occlude, or `None` to occlude the full image."""
        return None

    def compute_additive_counts(self, outcomes: StatisticsArray) -> StatisticsArray:
        """Return counts that can be summed, with a row for each image or region."""
        return outcomes

    def compute_metric(self, sums: NDArray[np.number]) -> Float64Array:
        """Return the metric (...) from weighted sums of counts (...,K)."""
        return divide_numerators_by_denominators(sums)

    def get_worst_and_best_case_statistics(self, mean: Float64Array) -> Float64Array:
        """Return the outcomes (2,...,K) of the worst and the best prediction for the `mean` image (...,K)."""
        return np.stack([np.ones_like(mean), np.ones_like(mean) * (0, 1)])

    def bootstrap_metric(
        self, outcomes: StatisticsArray, generator: np.random.Generator, resample_count: int
    ) -> Float64Array:
        """Return the observed metric and its Bayesian bootstrap replicates for `outcomes` (rows, images, K).

        The result is (rows, 1 + `resample_count`). Every resample includes the worst and the best outcome with a prior
        weight of 1/2 each. For an error rate this gives Jeffreys' interval, whose width is positive at zero errors.
        """
        block_size = max(1, MAX_BLOCK_ELEMENTS // (resample_count * outcomes.shape[2]))
        blocks = (outcomes[start : start + block_size] for start in range(0, len(outcomes), block_size))
        # Every block starts from the same generator state, so that all rows share the weights of the images.
        return np.concatenate(
            [self._compute_bootstrap_block(block, deepcopy(generator), resample_count) for block in blocks]
        )

    def _compute_bootstrap_block(
        self, outcomes: StatisticsArray, generator: np.random.Generator, resample_count: int
    ) -> Float64Array:
        row_count, image_count, column_count = outcomes.shape
        observed = outcomes.sum(1, dtype=np.float64)
        prior_weights = generator.gamma(0.5, size=(resample_count, 2))
        sums = np.einsum("de,erk->drk", prior_weights, self.get_worst_and_best_case_statistics(observed / image_count))
        for start in range(0, image_count, IMAGE_CHUNK_SIZE):
            chunk = outcomes[:, start : start + IMAGE_CHUNK_SIZE].transpose(1, 0, 2)
            chunk = chunk.reshape(-1, row_count * column_count).astype(np.float32)
            weights = generator.standard_exponential((resample_count, len(chunk)), np.float32)
            sums += (weights @ chunk).reshape(sums.shape)
        return self.compute_metric(np.concatenate([observed[None], sums])).T

    def get_secondary_scorers(self) -> list["Scorer"]:
        """Return scorers for the other metrics that can be computed from the same outcomes."""
        return []

    @abstractmethod
    def compute_class_statistics(self, outcomes: StatisticsArray, targets: StatisticsArray) -> StatisticsArray:
        """Return the numerator and denominator of each class's metric, (classes,2)."""

    def find_absent_classes(self, sums: Float64Array) -> list[int]:
        """Return the classes that no target has, but whose class statistics may count predictions. `sums` is (K,)."""
        return []

    @abstractmethod
    def format_prediction(self, prediction: StatisticsArray, target: StatisticsArray) -> str:
        """Return a short caption for one `prediction`."""

    @abstractmethod
    def format_target(self, target: StatisticsArray) -> str:
        """Return a short caption for one `target`."""

    def render_image(self, image: StatisticsArray, content_region: Sequence[int] | None = None) -> Image.Image:
        """Convert `image` (C,H,W) for display. `content_region` locates a letterboxed image within its padding."""
        return convert_to_pil_image(image)

    def render_prediction(
        self,
        image: StatisticsArray,
        target: StatisticsArray,
        prediction: StatisticsArray | None = None,
        content_region: Sequence[int] | None = None,
    ) -> Image.Image | None:
        """Render `prediction`, or `target` if it is `None`. Return `None` if the task has no visualization."""
        return None
