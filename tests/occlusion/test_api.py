import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from erasing_app import measure_occlusion
from erasing_app.errors import UserError
from erasing_app.occlusion.accumulator import accumulate_occlusion_statistics
from erasing_app.occlusion.protocol import OcclusionProtocol
from erasing_app.occlusion.scorers.classification import ClassificationScorer
from erasing_app.structures.batch import Batch

OPTIONS = {"occluders": ["rectangle-black", "bars-noise"], "levels": [0.2, 0.5]}


class PixelClassifier(nn.Module):
    """Predicts class 1 if one pixel is bright, and records its inputs."""

    def __init__(self, y=3, x=8, threshold=0.5):
        super().__init__()
        self.pixel_index = (slice(None), slice(1), y, x)
        self.threshold = threshold
        self.inputs = []

    def forward(self, images):
        self.inputs.append(images.cpu())
        return images[self.pixel_index].float() - self.threshold


class BrightnessSegmenter(nn.Module):
    def forward(self, images):
        return images - 0.5


def create_dataset(image_count=200):
    """Return black images of class 0 and white ones of class 1."""
    labels = torch.arange(image_count) % 2
    return TensorDataset(labels.float().view(-1, 1, 1, 1).expand(-1, 1, 12, 12), labels)


def test_measure_occlusion_errors_match_recorded_inputs():
    model = PixelClassifier()
    dataset = create_dataset()
    result = measure_occlusion(model, dataset, batch_size=200, **OPTIONS)
    expected_errors = [
        ((view[:, 0, 3, 8] > 0.5) != dataset.tensors[1]).double().mean().item() for view in model.inputs[1:6]
    ]
    actual_errors = [result.score("model", name, level).value for name in result.occluders for level in result.levels]
    assert [result.clean("model").value, *actual_errors] == pytest.approx(expected_errors)
    assert result.added("model").value == pytest.approx(np.mean(expected_errors[1:]))
    assert min(expected_errors[1:]) > 0


def test_measure_occlusion_pairs_images_across_models():
    first = PixelClassifier()
    second = PixelClassifier()
    result = measure_occlusion({"a": first, "b": second}, create_dataset(), **OPTIONS)
    assert all(map(torch.equal, first.inputs[1:], second.inputs))
    assert result.compute_difference("a", "b") == (0, 0, 0)


def test_measure_occlusion_averages_seeds_and_widens_interval():
    networks = [PixelClassifier(0, 0), PixelClassifier(6, 6), PixelClassifier(3, 8)]
    result = measure_occlusion(
        {"all": networks, **dict(zip("abc", networks, strict=True))}, create_dataset(), **OPTIONS
    )
    seed_scores = [result.score(name) for name in "abc"]
    pooled = result.score("all")
    assert pooled.value == pytest.approx(np.mean([score.value for score in seed_scores]))
    assert pooled.high - pooled.low > max(score.high - score.low for score in seed_scores)


def test_result_identifies_sensitive_pixel_and_affected_class():
    result = measure_occlusion(
        PixelClassifier(), create_dataset(600), occluders=["rectangle-black", "blobs-black"], levels=[0.1, 0.3]
    )
    assert np.unravel_index(np.nanargmax(result.compute_sensitivity_map("model")), (12, 12)) == (3, 8)
    clean, occluded = result.compute_class_metrics("model")
    assert [*clean, *occluded] == pytest.approx([0, 0, 0, 2 * result.score("model").value])


def test_measure_occlusion_iou_drops_by_occluded_fraction():
    dataset = TensorDataset(torch.ones(9, 1, 10, 10), torch.ones(9, 10, 10, dtype=torch.long))
    result = measure_occlusion(BrightnessSegmenter(), dataset, occluders=["blobs-black"], levels=[0.3])
    assert (result.scorer.metric, result.clean("model").value) == ("iou", 1)
    assert result.score("model").value == pytest.approx(0.7)


def test_measure_occlusion_dataset_encodings_agree():
    floats, labels = create_dataset(40).tensors
    pixels = (255 * floats).byte()
    pil_samples = [(Image.fromarray(image[0].numpy()), int(label)) for image, label in zip(pixels, labels, strict=True)]
    statistics = {"mean": [0.25], "std": [0.1]}
    encodings = [
        (PixelClassifier(), TensorDataset(floats, labels), {}),
        (PixelClassifier(threshold=127.5), TensorDataset(pixels, labels), {}),
        (PixelClassifier(), pil_samples, {}),
        (PixelClassifier(threshold=2.5), pil_samples, statistics),
        (PixelClassifier(threshold=2.5), TensorDataset((floats - 0.25) / 0.1, labels), statistics),
    ]
    assert (
        len(
            {
                measure_occlusion(model, dataset, **options, **OPTIONS).score("model")
                for model, dataset, options in encodings
            }
        )
        == 1
    )


def test_measure_occlusion_preserves_training_mode_and_statistics():
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout().eval(), PixelClassifier())
    measure_occlusion(model, create_dataset(10), **OPTIONS)
    assert [layer.training for layer in model] == [True, False, True]
    assert model[0].num_batches_tracked == 0


def test_measure_occlusion_limit_samples_from_full_dataset():
    images, labels = create_dataset(400).tensors
    order = labels.argsort()
    result = measure_occlusion(PixelClassifier(), TensorDataset(images[order], labels[order]), limit=30, **OPTIONS)
    assert (result.image_count, result.total_count) == (30, 400)
    assert np.isfinite(result.compute_class_metrics("model")).all()


def accumulate_range(indices, batch_size=64):
    def get_batch(batch_indices):
        return Batch((batch_indices % 2 * 255).byte().view(-1, 1, 1, 1).expand(-1, 1, 12, 12), batch_indices % 2)

    network = nn.Flatten()
    return accumulate_occlusion_statistics(
        [network],
        get_batch,
        indices,
        OcclusionProtocol.create_occlusion_protocol((1, 12, 12), [0.5], **OPTIONS),
        ClassificationScorer("ab"),
        batch_size,
    )


def test_accumulator_sum_equals_full_range():
    expected = accumulate_range(np.arange(50))
    actual = accumulate_range(np.arange(17), 3) + accumulate_range(np.arange(17, 50), 7)
    assert all(map(np.array_equal, vars(expected).values(), vars(actual).values()))


def test_accumulate_outcomes_passes_content_regions_to_network():
    class RegionClassifier(nn.Module):
        def forward(self, images, content_regions):
            return content_regions[:, :1] - 0.5

    def get_batch(indices):
        content_regions = torch.tensor([[0, 0, 12, 12], [1, 0, 11, 12]])[indices % 2]
        return Batch(torch.zeros(len(indices), 1, 12, 12, dtype=torch.uint8), indices % 2, content_regions)

    protocol = OcclusionProtocol.create_occlusion_protocol((1, 12, 12), [0.5], **OPTIONS)
    accumulator = accumulate_occlusion_statistics(
        [RegionClassifier()], get_batch, np.arange(7), protocol, ClassificationScorer("ab"), 3
    )
    assert accumulator.total_counts.tolist() == [[[0, 7]] * 5]


def test_accumulator_memory_grows_by_one_outcome_per_image():
    def measure_peak_bytes(image_count):
        indices = np.arange(image_count)
        tracemalloc.start()
        accumulate_range(indices)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(64)
    condition_count = 5
    outcome_bytes = 2
    assert measure_peak_bytes(4096) - measure_peak_bytes(256) < 2 * condition_count * outcome_bytes * 4096


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (TensorDataset(torch.full((4, 1, 12, 12), -2.0), torch.zeros(4)), {}, "mean and std"),
        (TensorDataset(torch.zeros(4, 1, 12, 12), torch.arange(4)), {}, "2 classes"),
        ([(torch.zeros(1, 12, 12), 0), (torch.zeros(1, 13, 12), 0)], {}, "Resize"),
        (DataLoader(create_dataset()), {}, "not a DataLoader"),
        (create_dataset(), {"levels": [50]}, "between 0 and 1"),
        (create_dataset(), {"occluders": ["cutout-own"]}, "--cutouts"),
        (create_dataset(), {"limit": 0}, "1 or more"),
    ],
)
def test_measure_occlusion_rejects_invalid_arguments(dataset, options, message):
    with pytest.raises(UserError, match=message):
        measure_occlusion(PixelClassifier(), dataset, **options)


@pytest.mark.gpu
def test_measure_occlusion_gpu_matches_cpu():
    model = nn.Sequential(nn.BatchNorm2d(1), PixelClassifier())
    on_cpu = measure_occlusion(model, create_dataset()).score("model")
    assert measure_occlusion(model.cuda(), create_dataset()).score("model") == on_cpu
