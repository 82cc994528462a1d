import numpy as np
import pytest
import torch
from PIL import Image

from erasing_app.errors import UserError
from erasing_app.structures.spec import Spec
from erasing_app.transforms.erasing.robust_erasing import RobustErasing


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def create_gray_images(count=2000, device="cpu"):
    return torch.full((count, 1, 20, 30), 100, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_robust_erasing_follows_probability_area_and_fills(device):
    erase = RobustErasing(p=0.6, area=(0.2, 0.5), fills=["white", "white", "black"])
    images = create_gray_images(device=device)
    erased = erase(images, create_generator()).cpu()
    fractions = (erased != 100).float().mean((1, 2, 3))
    is_erased = fractions > 0
    assert is_erased.float().mean() == pytest.approx(0.6, abs=0.04)
    assert np.quantile(fractions[is_erased], [0, 0.5, 1]) == pytest.approx([0.2, 0.35, 0.5], abs=0.02)
    assert (erased[is_erased].amax((1, 2, 3)) == 255).float().mean() == pytest.approx(2 / 3, abs=0.05)
    assert (images == 100).all()


def test_rectangle_shape_never_spans_the_image():
    is_occluded = (
        RobustErasing(1, (0.5, 1), ["rectangle"], ["black"])(create_gray_images(), create_generator())[:, 0] == 0
    )
    assert is_occluded.float().mean((1, 2)).min() > 0.45
    assert not is_occluded.all(1).any()
    assert not is_occluded.all(2).any()


def test_image_fill_uses_another_image():
    images = torch.arange(0, 200, 20, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 8, 8)
    erased = RobustErasing(1, (0.5, 0.5), ["blobs"], ["image"])(images, create_generator())
    assert ((erased != images).sum((1, 2, 3)) == 96).all()
    assert set(erased.unique().tolist()) == set(range(0, 200, 20))


def test_robust_erasing_is_seeded_and_independent_of_layout_and_dtype():
    images = torch.randint(256, (64, 3, 9, 14), dtype=torch.uint8, generator=create_generator())
    erase = RobustErasing()
    erased = erase(images, create_generator(1))
    assert torch.equal(erase(images.contiguous(memory_format=torch.channels_last), create_generator(1)), erased)
    assert not torch.equal(erase(images, create_generator(2)), erased)
    assert (erase(images / 255, create_generator(1)) * 255 - erased).abs().max() < 0.51


@pytest.mark.parametrize("size", [(1, 1), (300, 5), (2, 3)])
def test_robust_erasing_accepts_any_image_size(size):
    assert RobustErasing(p=1)(torch.zeros(40, 3, *size), create_generator()).flatten(1).any(1).sum() > 10
    assert RobustErasing(p=1)(Image.new("L", size)).size == size


def test_mean_fill_uses_dataset_mean():
    erase = RobustErasing(1, fills=["mean"]).bind_dataset_spec(Spec(("a",), 1, (20, 30), (0.2,), (1.0,)))
    assert erase(create_gray_images(5)).unique().tolist() == [51, 100]


def test_training_occluders_exclude_held_out_occluders():
    shapes, fills = map(set, zip(*RobustErasing().get_training_occluders(), strict=True))
    assert not shapes & {"patches", "bars", "mesh", "side", "cutout"}
    assert "photo" not in fills
    assert not RobustErasing(p=0).get_training_occluders()


@pytest.mark.parametrize(
    "settings", [{"p": 2}, {"area": (0.5, 0.2)}, {"shapes": []}, {"shapes": "blobs"}, {"fills": ["photo"]}]
)
def test_robust_erasing_rejects_invalid_settings(settings):
    with pytest.raises(UserError):
        RobustErasing(**settings)


@pytest.mark.gpu
def test_robust_erasing_does_not_synchronize_gpu():
    images = create_gray_images(device="cuda")
    erase = RobustErasing()
    torch.cuda.set_sync_debug_mode("error")
    try:
        erased = erase(erase(images))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (erased != images).any()
