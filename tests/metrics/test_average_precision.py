import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from erasing_app.occlusion.scorers.detection import DetectionScorer
from erasing_app.structures.boxes import pad_boxes

SCORER = DetectionScorer("abc", 12)


def compute_iou(first, second):
    width = min(first[2], second[2]) - max(first[0], second[0]) + 1
    height = min(first[3], second[3]) - max(first[1], second[1]) + 1
    area_sum = sum((box[2] - box[0] + 1) * (box[3] - box[1] + 1) for box in (first, second))
    return width * height / (area_sum - width * height) if width > 0 and height > 0 else 0


def compute_reference_ap(detections, targets, label):
    """Return the 11-point and all-point AP, matching one detection at a time in VOC's inclusive pixel coordinates."""
    positive_count = sum(row[4] == label and not row[5] for rows in targets for row in rows)
    if positive_count == 0:
        return np.nan, np.nan
    candidates = [(index, row) for index, rows in enumerate(detections) for row in rows if row[4] == label]
    matched_objects = set()
    curve = []
    for image_index, row in sorted(candidates, key=lambda item: -item[1][5]):
        ious = [compute_iou(row, target) if target[4] == label else 0 for target in targets[image_index]] or [0]
        object_index = int(np.argmax(ious))
        if ious[object_index] > 0.5:
            if targets[image_index][object_index][5]:
                continue
            matched_objects.add((image_index, object_index))
        curve.append((len(matched_objects) / positive_count, len(matched_objects) / (len(curve) + 1)))

    def interpolate_precision(min_recall):
        return max((precision for recall, precision in curve if recall >= min_recall), default=0)

    eleven_point_ap = np.mean([interpolate_precision(recall) for recall in np.arange(0, 1.1, 0.1)])
    all_point_ap = np.mean([interpolate_precision(count / positive_count) for count in range(1, positive_count + 1)])
    return eleven_point_ap, all_point_ap


def generate_boxes(seed):
    """Return the detections and targets of 8 images, with duplicates, false positives and tied confidences."""
    rng = np.random.default_rng(seed)
    targets = []
    detections = []
    for _ in range(8):
        corners = rng.integers(1, 12, (rng.integers(5), 2))
        rows = [[x, y, x + rng.integers(3, 8), y + 5, rng.integers(3), rng.random() < 0.2] for x, y in corners]
        boxes = [[*(row[:4] + rng.integers(-1, 2, 4)), row[4]] for row in rows for _ in range(rng.integers(3))]
        boxes += [[1, 1, 8, 8, rng.integers(3)] for _ in range(rng.integers(3))]
        targets.append(rows)
        detections.append([[*box, rng.integers(1, 9) / 8] for box in boxes])
    return detections, targets


def compute_outcomes(detections, targets):
    def stack_boxes(boxes_by_image, length):
        tensors = [torch.tensor(np.array(rows, float).reshape(-1, 6) - (1, 1, 0, 0, 0, 0)) for rows in boxes_by_image]
        return torch.stack([pad_boxes(boxes, length) for boxes in tensors]).numpy()

    return SCORER.compute_sample_statistics(stack_boxes(detections, 12), stack_boxes(targets, 4))


@given(st.integers(0, 2**31))
def test_average_precision_matches_reference_with_difficult_objects_duplicates_and_ties(seed):
    detections, targets = generate_boxes(seed)
    actual = SCORER.compute_average_precisions(compute_outcomes(detections, targets), np.ones((8, 1)))[..., 0]
    expected = [compute_reference_ap(detections, targets, label) for label in range(3)]
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@given(st.integers(0, 2**31))
def test_average_precision_weight_equals_repeated_image(seed):
    outcomes = compute_outcomes(*generate_boxes(seed))
    repeat_counts = np.random.default_rng(seed).integers(1, 4, 8)
    outcomes[:, 12:24] += np.random.default_rng(seed).random((8, 12)) / 10  # breaks ties in confidence
    actual = SCORER.compute_average_precisions(outcomes, repeat_counts[:, None].astype(float))
    expected = SCORER.compute_average_precisions(outcomes.repeat(repeat_counts, 0), np.ones((repeat_counts.sum(), 1)))
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(("xmax", "expected"), [(5, 0), (6, 1)])
def test_match_requires_iou_above_threshold(xmax, expected):
    outcomes = compute_outcomes([[[1, 1, xmax, 10, 0, 0.9]]], [[[1, 1, 10, 10, 0, 0]]])
    replicates = SCORER.bootstrap_metric(outcomes[None], np.random.default_rng(0), 20)
    assert replicates.tolist() == [[pytest.approx(expected)] * 21]
