import numpy as np
import pytest
from scipy import stats

from erasing_app.occlusion.bootstrap import bootstrap_metric, compute_confidence_interval, pool_replicates_across_seeds
from erasing_app.occlusion.scorers.classification import ClassificationScorer
from erasing_app.occlusion.scorers.segmentation import SegmentationScorer

SCORER = ClassificationScorer("ab")


def bootstrap_error_rate(is_error, seed=0):
    """Return the replicates of the error rate for each row of the boolean `is_error`."""
    is_error = np.atleast_2d(is_error)
    return bootstrap_metric(np.stack([is_error, np.ones_like(is_error)], -1).astype(np.uint8), SCORER, seed)


@pytest.mark.parametrize(("error_count", "image_count"), [(0, 50), (3, 40), (300, 2500), (20, 20)])
def test_bootstrap_error_rate_matches_jeffreys_interval(error_count, image_count):
    estimate = compute_confidence_interval(bootstrap_error_rate(np.arange(image_count) < error_count)[0])
    low, high = stats.beta.interval(0.95, error_count + 0.5, image_count - error_count + 0.5)
    assert estimate == pytest.approx((error_count / image_count, low, high), abs=0.08 * (high - low))


def test_bootstrap_paired_difference_matches_scipy():
    rng = np.random.default_rng(0)
    first = rng.random(1500) < 0.3
    second = first ^ (rng.random(1500) < 0.05)
    replicates = bootstrap_error_rate([first, second])
    low, high = stats.ttest_rel(first * 1.0, second * 1.0).confidence_interval()
    assert compute_confidence_interval(replicates[0] - replicates[1])[1:] == pytest.approx(
        (low, high), abs=0.06 * (high - low)
    )


def test_bootstrap_iou_matches_scipy():
    rng = np.random.default_rng(0)
    unions = rng.integers(20, 400, 300)
    intersections = (unions * rng.beta(5, 2, 300)).astype(int)
    outcomes = np.stack([unions, unions, unions, intersections, unions, unions], 1)
    estimate = compute_confidence_interval(bootstrap_metric(outcomes[None], SegmentationScorer("ab"), 0)[0])
    low, high = stats.bootstrap(
        (intersections, unions),
        lambda intersection, union, axis: intersection.sum(axis) / union.sum(axis),
        paired=True,
        method="percentile",
        random_state=0,
    ).confidence_interval
    assert estimate == pytest.approx((intersections.sum() / unions.sum(), low, high), abs=0.08 * (high - low))


def test_pool_seeds_matches_student_interval():
    values = np.array([0.30, 0.32, 0.37, 0.33])
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    estimate = compute_confidence_interval(pool_replicates_across_seeds(values[:, None].repeat(2001, 1), 0))
    assert estimate == pytest.approx((values.mean(), low, high), abs=0.06 * (high - low))


@pytest.mark.parametrize(("seed_count", "seed_std"), [(1, 0), (3, 0.08)])
def test_interval_has_nominal_coverage(seed_count, seed_std):
    rng = np.random.default_rng(1)
    is_covered = []
    for repetition in range(300):
        is_error = rng.random(100) < 0.3 + seed_std * rng.standard_normal((seed_count, 1))
        _, low, high = compute_confidence_interval(
            pool_replicates_across_seeds(bootstrap_error_rate(is_error, repetition), repetition)
        )
        is_covered.append(low <= 0.3 <= high)
    assert 0.92 <= np.mean(is_covered) <= 0.995
