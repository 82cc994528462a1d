import numpy as np
import pytest
import torch

from erasing_app.datasets.synthetic.backgrounds import render_backgrounds
from erasing_app.datasets.synthetic.rasterizer import ShapeLayer, rasterize_layers


@pytest.mark.parametrize(("roundness", "area"), [(0.0, 0.16), (1.0, np.pi * 0.2**2)])
def test_rasterize_layers_preserves_area_and_color_of_rotated_shape(roundness, area):
    background = ShapeLayer(np.zeros((1, 1, 3)), 0.5, 0.5, 1.0, 1.0)
    shape = ShapeLayer(np.array([[[1.0, 0, 0]]]), 0.5, 0.5, 0.2, 0.2, angle=0.6, roundness=roundness)
    output = np.empty((1, 3, 64, 64), np.uint8)
    rasterize_layers([background, shape], output, np.random.default_rng(0))
    assert output[0].mean((1, 2)) / 255 == pytest.approx([area, 0, 0], rel=0.02)


def test_render_backgrounds_is_seeded_and_varies_in_detail():
    images = render_backgrounds(100, 40, seed=0)
    gradient_magnitudes = images.float().diff().abs().mean((1, 2, 3))
    assert gradient_magnitudes.min() < 2
    assert gradient_magnitudes.max() > 15
    assert torch.equal(images, render_backgrounds(100, 40, seed=0))
    assert len(torch.cat([images, render_backgrounds(100, 40, seed=1)]).unique(dim=0)) == 200
