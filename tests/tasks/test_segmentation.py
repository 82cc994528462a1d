import numpy as np
import pytest
import torch
from scipy.special import expit, log_softmax

from erasing_app.errors import UserError
from erasing_app.structures.batch import Batch
from erasing_app.structures.spec import Spec
from erasing_app.tasks import Segmentation

LOSS_CASES = [("squared", 2), ("cross-entropy", 2), ("cross-entropy", 4)]


def create_task(loss, class_count):
    spec = Spec(tuple("abcd"[:class_count]), 1, (8, 12), (0.5,), (0.25,))
    return Segmentation(loss, spec=spec, arch="unet", arch_options={"width": 2, "levels": 1})


def create_example(task, seed):
    """Return logits and a batch of masks that mostly match them. Row 0 of each mask and the last mask are ignored."""
    torch.manual_seed(seed)
    logits = torch.randn(7, task.output_count, 8, 12)
    masks = task.probabilities(logits + torch.randn_like(logits) + 0.5).argmax(1).to(torch.uint8)
    masks[:, 0] = masks[-1] = 255
    return logits, Batch(torch.randint(256, (7, 1, 8, 12), dtype=torch.uint8), masks)


@pytest.mark.parametrize(("loss", "class_count"), LOSS_CASES)
def test_compute_losses_matches_formula_and_skips_ignored_pixels(loss, class_count):
    task = create_task(loss, class_count)
    logits, batch = create_example(task, 0)
    masks = batch.targets
    expected = []
    for sample_logits, mask in zip(logits.numpy(), masks.numpy(), strict=True):
        valid_logits = sample_logits[:, mask != 255]
        targets = mask[mask != 255]
        if loss == "squared":
            expected.append(((expit(valid_logits[0]) - targets) ** 2).sum())
        else:
            expected.append(
                -log_softmax(valid_logits, 0)[targets, np.arange(len(targets))].sum() / max(len(targets), 1)
            )
    assert task.compute_losses(logits, masks).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("loss", "class_count"), LOSS_CASES)
def test_compute_scores_pools_pixels_across_batches(loss, class_count, seed):
    task = create_task(loss, class_count)
    logits, batch = create_example(task, seed)
    metrics = task.create_metrics()
    for batch_slice in (slice(0, 1), slice(1, 7)):
        task.update_metrics(metrics, batch.select_samples(batch_slice), logits[batch_slice])
    scores = task.compute_scores({name: metric.compute() for name, metric in metrics.items()})

    predictions = (logits[:, 0] > 0 if loss == "squared" else logits.argmax(1)).numpy()
    masks = batch.targets.numpy()
    valid_predictions = predictions[masks != 255]
    targets = masks[masks != 255]
    rows = []
    for index in [1] if class_count == 2 else range(class_count):
        correct = ((valid_predictions == index) & (targets == index)).sum()
        predicted = (valid_predictions == index).sum()
        actual = (targets == index).sum()
        total = predicted + actual
        rows.append([correct / predicted, correct / actual, 2 * correct / total, correct / (total - correct)])
    assert [scores[name] for name in ("precision", "recall", "f1", "iou")] == pytest.approx(np.mean(rows, 0))
    assert task.scorer.compute_metric(
        task.scorer.compute_sample_statistics(predictions, masks).sum(0)
    ) == pytest.approx(scores["iou"])


def test_probabilities_expands_sigmoid_to_two_classes():
    logits = torch.tensor([-2.0, 0.5]).view(1, 1, 1, 2)
    probabilities = create_task("squared", 2).probabilities(logits)[0, :, 0]
    assert probabilities.numpy() == pytest.approx(np.stack([1 - expit([-2, 0.5]), expit([-2, 0.5])]))


def test_squared_loss_rejects_more_than_two_classes():
    with pytest.raises(UserError, match="cross-entropy"):
        create_task("squared", 3)
