import numpy as np
import pytest
import torch

from erasing_app.datasets.synthetic.camera import apply_camera_effects


@pytest.mark.parametrize("channels", [1, 3])
def test_camera_effects_differ_between_images_and_preserve_geometry(channels):
    images = torch.full((200, channels, 20, 30), 30, dtype=torch.uint8)
    images[..., 5:12, 8:25] = 200
    output = apply_camera_effects(images, np.random.default_rng(0))
    assert torch.equal(output, apply_camera_effects(images, np.random.default_rng(0)))
    assert len(output.unique(dim=0)) == 200
    assert torch.equal(output.float().mean((0, 1)) > 115, images[0, 0] == 200)
    assert output.float().mean((1, 2, 3)).std() > 10
