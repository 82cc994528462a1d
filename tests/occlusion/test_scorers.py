import numpy as np
import pytest
import torch
from torchmetrics.functional.classification import binary_jaccard_index, multiclass_jaccard_index

from erasing_app.occlusion.scorers.segmentation import SegmentationScorer


@pytest.mark.parametrize("output_count", [1, 2, 4])
def test_segmentation_scorer_matches_torchmetrics(output_count):
    torch.manual_seed(0)
    class_count = max(output_count, 2)
    logits = torch.randn(5, output_count, 7, 9)
    masks = torch.randint(class_count, (5, 7, 9))
    masks[:, 0] = 255
    scorer = SegmentationScorer("abcd"[:class_count])
    predictions = scorer.decode_predictions(logits)
    actual = scorer.compute_metric(scorer.compute_sample_statistics(predictions.numpy(), masks.numpy()).sum(0))
    expected_masks = logits.argmax(1) if output_count > 1 else (logits[:, 0] > 0).long()
    if class_count == 2:
        assert actual == pytest.approx(binary_jaccard_index(expected_masks, masks, ignore_index=255).item())
    else:
        assert actual == pytest.approx(
            multiclass_jaccard_index(expected_masks, masks, class_count, ignore_index=255).item()
        )


def test_segmentation_scorer_ignores_absent_class():
    masks = np.array([[[0, 1]]])
    scorer = SegmentationScorer("abc")
    assert scorer.compute_metric(scorer.compute_sample_statistics(masks, masks).sum(0)) == 1
