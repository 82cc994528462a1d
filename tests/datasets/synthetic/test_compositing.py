import numpy as np
import pytest
import torch
from PIL import Image

from erasing_app.datasets.synthetic.compositing import composite_objects
from erasing_app.errors import UserError


def test_composite_objects_matches_pillow():
    rng = np.random.default_rng(0)
    cutout = Image.fromarray(rng.integers(256, size=(9, 12, 4), dtype=np.uint8))
    stripes = np.repeat(rng.integers(256, size=(9, 1, 3), dtype=np.uint8), 12, 1)
    expected = np.array(Image.alpha_composite(Image.fromarray(stripes).convert("RGBA"), cutout))[..., :3]
    premultiplied = torch.tensor(np.array(cutout.convert("RGBa"))).permute(2, 0, 1)[None]
    actual = composite_objects(
        premultiplied[:, :3],
        premultiplied[:, 3] / 255,
        torch.tensor(stripes).permute(2, 0, 1)[None],
        rng,
        relight=False,
    )
    assert np.abs(actual[0].permute(1, 2, 0).numpy().astype(int) - expected).max() <= 1


def test_composite_objects_samples_every_crop_and_flip():
    backgrounds = torch.arange(24, dtype=torch.uint8).view(2, 1, 3, 4)
    transparent = torch.zeros(500, 1, 2, 2, dtype=torch.uint8)
    actual = composite_objects(transparent, transparent[:, 0], backgrounds, np.random.default_rng(0), relight=False)
    crops = backgrounds.unfold(2, 2, 1).unfold(3, 2, 1).reshape(-1, 1, 2, 2)
    assert torch.equal(actual.unique(dim=0), torch.cat([crops, crops.flip(3)]).unique(dim=0))


def test_relight_adds_shadows_to_some_objects():
    alphas = torch.zeros(400, 40, 40)
    alphas[:, 12:28, 12:28] = 1
    background = torch.full((1, 1, 40, 40), 100, dtype=torch.uint8)
    actual = composite_objects(
        torch.zeros(400, 1, 40, 40, dtype=torch.uint8), alphas, background, np.random.default_rng(0), relight=True
    )
    background_pixels = actual[:, 0, alphas[0] == 0]
    assert (background_pixels.amin(1) < background_pixels.amax(1)).float().mean() == pytest.approx(0.35, abs=0.08)


def test_composite_objects_rejects_small_backgrounds():
    objects = torch.zeros(1, 1, 8, 8, dtype=torch.uint8)
    with pytest.raises(UserError, match="size of at least"):
        composite_objects(objects, objects[:, 0], objects[..., :7], np.random.default_rng(0), relight=False)
