"""`measure_occlusion` gives the same metric for every encoding of a dataset, or rejects the encoding."""

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Subset, TensorDataset

from erasing_app import measure_occlusion
from erasing_app.errors import UserError

OPTIONS = {"occluders": ["rectangle-noise"], "levels": [0.3]}
PIXELS = torch.randint(256, (24, 3, 12, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
FLOATS = PIXELS / 255
MASKS = (PIXELS[:, 0] > 127).long()
LABELS = MASKS[:, 6, 6]
STATISTICS = {"mean": 0.45, "std": 0.22}


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def create_classifier(threshold=0.5, postprocess=torch.clone):
    return FunctionModule(lambda images: postprocess(images[:, :1, 6, 6] - threshold))


def measure_scores(model, images, targets, **options):
    result = measure_occlusion(model, list(zip(images, targets, strict=True)), **OPTIONS | options)
    return result.clean("model").value, result.score("model").value


@pytest.fixture(scope="module")
def expected_errors():
    errors = measure_scores(create_classifier(), FLOATS, LABELS)
    assert errors[0] == 0 < errors[1]
    return errors


@pytest.mark.parametrize(
    ("images", "threshold", "options"),
    [
        (FLOATS, 0.05 / 0.22, STATISTICS),
        (FLOATS.double(), 0.05 / 0.22, STATISTICS),
        ((FLOATS - 0.45) / 0.22, 0.05 / 0.22, STATISTICS),
        (PIXELS.float(), 0.05 / 0.22, STATISTICS),
        (PIXELS.float(), 127.5, {}),
        (PIXELS, 27.5 / 58, {"mean": 100, "std": 58}),
        (PIXELS - 100.0, 27.5, {"mean": 100, "std": 1}),
        (FLOATS - 0.13, 0.37, {"mean": 0.13, "std": 1}),
        (FLOATS / 8, 1 / 16, {"mean": 0, "std": 8, "normalized": True}),
    ],
)
def test_measure_occlusion_image_encodings_agree(images, threshold, options, expected_errors):
    assert measure_scores(create_classifier(threshold), images, LABELS, **options) == expected_errors


@pytest.mark.parametrize(
    "postprocess", [torch.sigmoid, torch.squeeze, lambda x: x.sigmoid()[:, 0], lambda x: {"logits": x}]
)
def test_measure_occlusion_single_score_outputs_agree(postprocess, expected_errors):
    assert measure_scores(create_classifier(postprocess=postprocess), FLOATS, LABELS) == expected_errors


@pytest.mark.parametrize("labels", [LABELS[:, None].float(), LABELS.bool(), torch.eye(2)[LABELS], LABELS.tolist()])
def test_measure_occlusion_label_encodings_agree(labels, expected_errors):
    assert measure_scores(create_classifier(), FLOATS, labels) == expected_errors


@pytest.mark.parametrize(
    "masks",
    [
        MASKS * 255,
        MASKS[:, None] / 255,
        MASKS[:, None].float(),
        MASKS.bool(),
        torch.stack([1 - MASKS, MASKS], 1),
        [Image.fromarray(mask.numpy()).convert("RGB") for mask in (MASKS * 255).byte()],
    ],
)
def test_measure_occlusion_binary_mask_encodings_agree(masks):
    model = FunctionModule(lambda images: images[:, :1] - 0.5)
    expected = measure_scores(model, FLOATS, MASKS)
    assert expected[1] < expected[0] == 1
    assert measure_scores(model, FLOATS, masks) == expected


@pytest.mark.parametrize("divisor", [1, 255])
def test_measure_occlusion_ignores_255_beside_other_classes(divisor):
    masks = MASKS.clone()
    masks[:, :3] = 255
    masks[0] = 255 - 255 * MASKS[0].logical_not()
    assert measure_scores(FunctionModule(lambda images: images[:, 0] - 0.5), FLOATS, masks / divisor)[0] == 1


def test_measure_occlusion_matches_dataset_classes_by_name(expected_errors):
    dataset = TensorDataset(FLOATS, LABELS)
    dataset.classes = ["cat", "dog"]
    model = create_classifier(postprocess=lambda x: torch.cat([x, x - 9, -x], 1))
    with pytest.raises(UserError, match="dataset has 2 classes, but the model has 3"):
        measure_occlusion(model, Subset(dataset, range(24)), **OPTIONS)
    result = measure_occlusion(model, dataset, classes=["dog", "bird", "cat"], **OPTIONS)
    assert (result.clean("model").value, result.score("model").value) == expected_errors


@pytest.mark.parametrize(
    ("images", "targets", "options", "message"),
    [
        (FLOATS / 100, LABELS, {}, "8 bits"),
        (FLOATS * 0.4 - 0.2, LABELS, {}, "8 bits"),
        (FLOATS * 1.13 - 0.1, LABELS, {"mean": 0.1, "std": 0.8}, "normalized=False"),
        (FLOATS * 4 - 2, LABELS, {}, "mean and std"),
        (FLOATS.permute(0, 2, 3, 1), LABELS, {}, r"\(C,H,W\)"),
        ([Image.new("P", (12, 12))] * 24, LABELS, {}, "Palette"),
        (FLOATS, LABELS * 0.9, {}, "fractions"),
        (FLOATS, torch.ones(24, 2), {}, "one-hot"),
        (FLOATS, ["cat"] * 24, {}, "got str"),
        (FLOATS, FLOATS[:, 0], {}, "nearest neighbors"),
        (FLOATS, MASKS[:, :6], {}, "image's size"),
    ],
)
def test_measure_occlusion_rejects_unreadable_data(images, targets, options, message):
    with pytest.raises(UserError, match=message):
        measure_scores(create_classifier(), images, targets, **options)


@pytest.mark.parametrize(
    ("postprocess", "message"),
    [(lambda x: x * torch.nan, "NaN"), (lambda x: (x, x), "got tuple"), (lambda x: x.argmax(1), "float scores")],
)
def test_measure_occlusion_rejects_unreadable_outputs(postprocess, message):
    with pytest.raises(UserError, match=message):
        measure_scores(create_classifier(postprocess=postprocess), FLOATS, LABELS)


def test_measure_occlusion_rejects_models_with_different_class_counts():
    models = {"two": create_classifier(), "three": FunctionModule(lambda images: images[:, :, 0, 0])}
    with pytest.raises(UserError, match="same classes"):
        measure_occlusion(models, TensorDataset(FLOATS, LABELS), **OPTIONS)
