"""Scores of data with many classes, of which only some occur."""

import tracemalloc

import numpy as np
import pytest
import torch
from torchmetrics.functional import classification as reference

from erasing_app.occlusion.bootstrap import bootstrap_metric
from erasing_app.occlusion.scorers import base as scorers
from erasing_app.occlusion.scorers.segmentation import SegmentationScorer
from erasing_app.structures.batch import Batch
from erasing_app.structures.spec import Spec
from erasing_app.tasks import Classification, Segmentation, segmentation

REFERENCE_METRICS = {
    "precision": reference.multiclass_precision,
    "recall": reference.multiclass_recall,
    "f1": reference.multiclass_f1_score,
    "iou": reference.multiclass_jaccard_index,
}


def create_spec(class_count):
    return Spec(tuple(map(str, range(class_count))), 1, (8, 8), (0.5,), (0.25,))


def create_segmentation(class_count):
    return Segmentation("overlap", spec=create_spec(class_count), arch_options={"width": 2, "levels": 1})


def score_logits(task, logits, targets):
    metrics = task.create_metrics()
    task.update_metrics(metrics, Batch(torch.zeros(len(targets), 1, 8, 8, dtype=torch.uint8), targets), logits)
    results = task.compute_metrics({name: metric for name, metric in metrics.items() if metric.update_called})
    return task.compute_scores(results), results


@pytest.mark.parametrize(("class_count", "present_count"), [(3, 3), (3, 1), (8, 5), (150, 150), (150, 4)])
def test_segmentation_scores_average_over_present_classes(class_count, present_count):
    torch.manual_seed(class_count + present_count)
    present_classes = torch.randperm(class_count)[:present_count]
    masks = present_classes[torch.arange(6 * 64) % present_count].view(6, 8, 8)
    logits = torch.randn(6, class_count, 8, 8) + 3 * torch.eye(class_count)[masks].movedim(-1, 1)
    masks[0, 0] = 255
    task = create_segmentation(class_count)
    scores, _ = score_logits(task, logits, masks.byte())
    for name, compute_scores in REFERENCE_METRICS.items():
        class_scores = compute_scores(logits.argmax(1), masks, class_count, average="none", ignore_index=255)
        assert scores[name] == pytest.approx(class_scores[present_classes].mean().item())
    sums = task.scorer.compute_sample_statistics(
        task.scorer.decode_predictions(logits).numpy(), masks.byte().numpy()
    ).sum(0)
    assert task.scorer.compute_metric(sums) == pytest.approx(scores["iou"])
    assert set(task.scorer.find_absent_classes(sums)) == set(range(class_count)) - set(present_classes.tolist())


def test_segmentation_without_foreground_scores_background():
    logits = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1).repeat(1, 1, 8, 8)
    logits[0, 1, :2] = 2
    scores, _ = score_logits(create_segmentation(2), logits, torch.zeros(1, 8, 8, dtype=torch.uint8))
    assert scores["iou"] == 0.75


def test_segmentation_chunks_keep_losses_gradients_and_probabilities(monkeypatch):
    torch.manual_seed(0)
    task = create_segmentation(20).eval()
    batch = Batch(torch.randint(256, (5, 1, 8, 8), dtype=torch.uint8), torch.randint(20, (5, 8, 8), dtype=torch.uint8))

    def compute_outputs():
        losses = task.sample_losses(batch)
        with torch.no_grad():
            probabilities = task.predict_step(batch, 0)
        return losses, torch.autograd.grad(losses.sum(), list(task.parameters())), probabilities

    expected = compute_outputs()
    assert isinstance(task.network[1], segmentation.ChunkableDecoder)
    monkeypatch.setattr(SegmentationScorer, "get_max_batch_size", lambda *args: 2)
    torch.testing.assert_close(compute_outputs(), expected)


def test_bootstrap_metric_memory_does_not_grow_with_conditions():
    masks = np.random.default_rng(0).integers(0, 150, (2, 3, 16, 16), np.uint8)
    scorer = SegmentationScorer(create_spec(150).classes)
    outcomes = scorer.compute_sample_statistics(np.where(masks[0] < 100, *masks), masks[0])
    tracemalloc.start()
    replicates = bootstrap_metric(np.stack([outcomes] * 20), scorer, 0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * 8 * scorers.MAX_BLOCK_ELEMENTS
    np.testing.assert_allclose(replicates, replicates[[0] * 20], rtol=1e-5)


def test_classification_scores_need_no_class_by_class_matrix():
    torch.manual_seed(0)
    labels = torch.tensor([7] * 30 + [9_999] * 10)
    logits = torch.randn(40, 10_000)
    logits[torch.arange(6, 36), labels[6:36]] = 10
    scores, results = score_logits(Classification(spec=create_spec(10_000), arch="resnet-20"), logits, labels)
    assert scores["error"] == 10 / 40
    assert scores["balanced_error"] == pytest.approx((6 / 30 + 4 / 10) / 2)
    assert max(result.numel() for result in results.values()) == 40


def test_segmentation_releases_free_memory_before_each_chunk(monkeypatch):
    calls = []
    monkeypatch.setattr(segmentation, "release_free_memory", lambda: calls.append(None))
    task = create_segmentation(20)
    batch = Batch(torch.zeros(4, 1, 8, 8, dtype=torch.uint8), torch.zeros(4, 8, 8, dtype=torch.uint8))
    task.sample_losses(batch).sum().backward()
    assert not calls
    monkeypatch.setattr(SegmentationScorer, "get_max_batch_size", lambda *args: 2)
    task.sample_losses(batch).sum().backward()
    assert len(calls) == 4  # Two chunks, each computed in the forward and in the backward pass.
