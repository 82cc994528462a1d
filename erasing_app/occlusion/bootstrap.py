"""95% intervals that cover the sampling variance of the test images and the variance between seeds.

A metric is passed as its replicates (..., 1 + RESAMPLE_COUNT): the observed value, then the value under each resample.
All models and conditions share the resamples of the images, so subtracting replicates gives a paired difference.
"""

from typing import NamedTuple

import numpy as np

from erasing_app.occlusion.scorers.base import Float64Array, Scorer, StatisticsArray
from erasing_app.runtime.seeds import derive_seed

RESAMPLE_COUNT = 2000


class IntervalEstimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        """Whether the interval excludes zero."""
        return self.low > 0 or self.high < 0


def bootstrap_metric(outcomes: StatisticsArray, scorer: Scorer, seed: int) -> Float64Array:
    """Return the replicates of the metric for each row of `outcomes` (rows, images, K)."""
    return scorer.bootstrap_metric(outcomes, np.random.default_rng(derive_seed(seed, "resample")), RESAMPLE_COUNT)


def pool_replicates_across_seeds(replicates: Float64Array, seed: int) -> Float64Array:
    """Average `replicates` (seeds, 1 + RESAMPLE_COUNT) over seeds, and add the mean's error by Student's t."""
    mean = replicates.mean(0)
    seed_count = len(replicates)
    if seed_count > 1:
        t_samples = np.random.default_rng(seed).standard_t(seed_count - 1, RESAMPLE_COUNT // 2)
        mean[1:] += np.concatenate([t_samples, -t_samples]) * replicates[:, 0].std(ddof=1) / np.sqrt(seed_count)
    return mean


def compute_confidence_interval(replicates: Float64Array, min_value: float = -1.0) -> IntervalEstimate:
    """Return the observed value and its interval, clipped to [`min_value`, 1]."""
    low, high = np.quantile(replicates[1:], (0.025, 0.975)).clip(min_value, 1)
    observed = replicates[0]
    return IntervalEstimate(float(observed), float(min(low, observed)), float(max(high, observed)))
