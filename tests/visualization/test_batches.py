"""The sections of the preview grid."""

import torch

from erasing_app.structures.batch import Batch
from erasing_app.visualization.batches import create_image_grid_sections


def test_create_grid_sections_captions_regression_targets():
    batch = Batch(torch.zeros(2, 1, 8, 8, dtype=torch.uint8), torch.tensor([[0.5, -2.0], [1.25, 3.0]]))
    [(_, captions)] = create_image_grid_sections("train", batch, [], ["", "loss 1"], "values").values()
    assert captions == ["0.5, -2", "1.25, 3\nloss 1"]


def test_create_grid_sections_crops_to_content_region():
    images = torch.full((1, 3, 8, 8), 200, dtype=torch.uint8)
    images[:, :, 2:6] = 0
    batch = Batch(images, torch.full((1, 1, 6), -1.0), torch.tensor([[0, 2, 8, 6]]))
    [thumbnail], _ = create_image_grid_sections("train", batch, ["cat"], [""], "boxes")["train: boxes"]
    assert (thumbnail[:, :120] == 255).all()
    assert (thumbnail[:, 120:] == 0).all()
