"""The result of an occlusion evaluation, and the metrics that are derived from it."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from erasing_app.errors import check_argument, create_unknown_name_error
from erasing_app.occlusion.accumulator import OcclusionAccumulator
from erasing_app.occlusion.bootstrap import (
    IntervalEstimate,
    bootstrap_metric,
    compute_confidence_interval,
    pool_replicates_across_seeds,
)
from erasing_app.occlusion.inputs import EvaluationSubset, ModelGroup
from erasing_app.occlusion.protocol import OcclusionProtocol
from erasing_app.occlusion.scorers.base import Float64Array, Scorer, StatisticsArray, divide_numerators_by_denominators
from erasing_app.runtime.seeds import derive_seed
from erasing_app.transforms.occluders.random_fields import Int64Array, UInt8Array

OccluderSelection = str | Sequence[str] | None
LevelSelection = float | Sequence[float] | None
LOCAL_SHAPES = ("rectangle", "blobs", "side", "cutout")
"""Shapes that occlude one region. Bars, meshes and patches span the image, and would blur the sensitivity map."""
MAX_SENSITIVITY_LEVEL = 0.5


class OcclusionExampleInputs(NamedTuple):
    """A few samples with one model's preprocessing. `views` has their images for "clean" and for each occluder."""

    views: dict[str, UInt8Array]
    targets: StatisticsArray
    content_regions: Int64Array | None

    def get_content_region(self, index: int) -> list[int] | None:
        """Return the left, top, right and bottom of image `index` within its padding, if it is letterboxed."""
        return None if self.content_regions is None else self.content_regions[index].tolist()


class OcclusionExamplePredictions(NamedTuple):
    """Random samples at one occlusion `level`, with `inputs` by model, and `predictions` by model and view."""

    level: float
    inputs: dict[str, OcclusionExampleInputs]
    predictions: dict[str, dict[str, StatisticsArray]]


class OcclusionResult:
    """The metrics of one evaluation. If `occluders` or `levels` is `None`, a method averages over all of them."""

    def __init__(
        self,
        models: Mapping[str, ModelGroup],
        subset: EvaluationSubset,
        protocol: OcclusionProtocol,
        scorer: Scorer,
        accumulator: OcclusionAccumulator,
        examples: OcclusionExamplePredictions,
    ) -> None:
        self.protocol = protocol
        self.scorer = scorer
        self.examples = examples
        self.models = list(models)
        self.occluders = [str(occluder) for occluder in protocol.occluders]
        self.levels = list(protocol.levels)
        self.image_count = len(subset.indices)
        self.total_count = subset.total_count
        self.split_name = subset.split_name
        self.excluded_count = subset.excluded_count
        self.checkpoints = {name: tuple(map(str, model.checkpoints)) for name, model in models.items()}
        self.seed_counts = {name: len(model.networks) for name, model in models.items()}
        self.seen_occluders = {name: model.seen_occluders for name, model in models.items()}
        stops = accumulate(self.seed_counts.values())
        self._network_rows = {
            name: slice(stop - self.seed_counts[name], stop) for name, stop in zip(models, stops, strict=True)
        }
        self._accumulator = accumulator
        self._replicates = self._compute_bootstrap_replicates()

    @property
    def unseen_occluders(self) -> list[str]:
        """The occluders that no model was trained with. A comparison on them favors no model."""
        return [name for name in self.occluders if not any(name in seen for seen in self.seen_occluders.values())]

    def clean(self, model: str) -> IntervalEstimate:
        """Return the metric of `model` without occlusion."""
        return self.score(model, levels=0)

    def score(self, model: str, occluders: OccluderSelection = None, levels: LevelSelection = None) -> IntervalEstimate:
        """Return the metric of `model` under occlusion. Level 0 is the clean image."""
        conditions = self._get_condition_indices(occluders, levels)
        return compute_confidence_interval(self._average_replicates(model, conditions), min_value=0)

    def added(self, model: str, occluders: OccluderSelection = None, levels: LevelSelection = None) -> IntervalEstimate:
        """Return the metric of `model` under occlusion minus its clean metric."""
        conditions = self._get_condition_indices(occluders, levels)
        return compute_confidence_interval(self._average_replicates(model, conditions, subtract_clean=True))

    def compute_difference(
        self, model: str, baseline: str, occluders: OccluderSelection = None, levels: LevelSelection = None
    ) -> IntervalEstimate:
        """Return the score of `model` minus that of `baseline`, paired by image."""
        conditions = self._get_condition_indices(occluders, levels)
        differences = self._average_replicates(model, conditions) - self._average_replicates(baseline, conditions)
        return compute_confidence_interval(differences)

    def compute_class_metrics(self, model: str) -> tuple[Float64Array, Float64Array]:
        """Return the clean and the occluded metric of each class. A class without an image gets NaN."""
        rows = self._get_model_network_slice(model)
        counts = self._accumulator.class_counts[rows].copy()
        counts[:, :, self.scorer.find_absent_classes(self._accumulator.total_counts[rows.start, 0])] = 0
        return divide_numerators_by_denominators(counts[:, 0].sum(0)), divide_numerators_by_denominators(
            counts[:, 1:].sum((0, 1))
        )

    def compute_sensitivity_map(self, model: str) -> Float64Array:
        """Return how much the metric degrades when each grid cell is occluded. A cell that never was gets NaN.

        Small occluders rarely cover a corner, so each condition's mean is subtracted before conditions are averaged.
        """
        rows = self._get_model_network_slice(model)
        conditions = self.protocol.conditions
        max_level = max(MAX_SENSITIVITY_LEVEL, self.levels[0])
        local_indices = [
            index
            for index, (occluder, level) in enumerate(conditions)
            if occluder.shape in LOCAL_SHAPES and level <= max_level
        ]
        indices = np.array(local_indices or range(len(conditions)))
        cell_metrics = self.scorer.compute_metric(self._accumulator.cell_counts[rows][:, indices].sum(0))
        total_metrics = self.scorer.compute_metric(self._accumulator.total_counts[rows])
        mean_changes = (total_metrics[:, indices + 1] - total_metrics[:, :1]).mean(0)
        residuals = np.nan_to_num(cell_metrics[:, 1] - cell_metrics[:, 0]) - mean_changes[:, None, None]
        weights = self._accumulator.occlusion_counts[rows.start, indices]
        mean_residuals = divide_numerators_by_denominators(np.stack([(residuals * weights).sum(0), weights.sum(0)], -1))
        return self.scorer.sign * (mean_changes.mean() + mean_residuals)

    def get_secondary_metric_results(self) -> list[Self]:
        """Return this evaluation under each of the scorer's other metrics, such as rank-1 for mAP."""
        results = []
        for scorer in self.scorer.get_secondary_scorers():
            result = copy(self)
            result.scorer = scorer
            result._replicates = result._compute_bootstrap_replicates()
            results.append(result)
        return results

    def _compute_bootstrap_replicates(self) -> Float64Array:
        seed = self.protocol.seed
        return np.stack([bootstrap_metric(outcomes, self.scorer, seed) for outcomes in self._accumulator.outcomes])

    def _get_model_network_slice(self, model: str) -> slice:
        if model not in self._network_rows:
            raise create_unknown_name_error("model", model, self.models)
        return self._network_rows[model]

    def _get_condition_indices(self, occluders: OccluderSelection, levels: LevelSelection) -> list[int]:
        if occluders is None:
            occluders = self.occluders
        elif isinstance(occluders, str):
            occluders = [occluders]
        if levels is None:
            levels = self.levels
        elif isinstance(levels, int | float):
            levels = [levels]
        check_argument(
            occluders and set(occluders) <= set(self.occluders),
            f"occluders must be among the evaluated occluders {self.occluders}, got {occluders}.",
        )
        check_argument(
            len(levels) and set(levels) <= {0, *self.levels},
            f"levels must be 0 or among the evaluated levels {self.levels}, got {levels}.",
        )
        offsets = [1 + self.occluders.index(name) * len(self.levels) for name in occluders]
        return sorted({offset + self.levels.index(level) if level else 0 for offset in offsets for level in levels})

    def _average_replicates(self, model: str, conditions: list[int], subtract_clean: bool = False) -> Float64Array:
        replicates = self._replicates[self._get_model_network_slice(model)]
        means = replicates[:, conditions].mean(1)
        if subtract_clean:
            means -= replicates[:, 0]
        return pool_replicates_across_seeds(means, derive_seed(self.protocol.seed, "seeds", self.models.index(model)))
