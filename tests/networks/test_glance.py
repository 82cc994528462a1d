import numpy as np
import pytest
import torch
from scipy import ndimage

from erasing_app import networks
from erasing_app.networks.glance import CONTRAST_EPSILON, RELATIVE_SIGMA, LocalContrastNormalization


def test_local_contrast_matches_scipy():
    def blur_planes(planes):
        options = {"sigma": (0, 0, 24 * RELATIVE_SIGMA, 40 * RELATIVE_SIGMA), "mode": "constant", "truncate": 10}
        return ndimage.gaussian_filter(planes, **options) / ndimage.gaussian_filter(np.ones_like(planes), **options)

    images = np.random.default_rng(0).normal(size=(2, 3, 24, 40)).astype(np.float32)
    detail = images - blur_planes(images)
    expected = detail / (blur_planes(np.abs(detail).mean(1, keepdims=True)) + CONTRAST_EPSILON)
    assert LocalContrastNormalization((24, 40))(torch.from_numpy(images)).numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("channel_count", "size"), [(1, (16, 16)), (3, (33, 50))])
def test_glance_is_invariant_to_channel_offsets(channel_count, size):
    torch.manual_seed(0)
    network = networks.build_network("glance", channel_count, size, 6).eval()
    images = torch.randn(2, channel_count, *size)
    assert network(images).shape == (2, 6)
    assert torch.allclose(network(images + torch.randn(channel_count, 1, 1)), network(images), atol=1e-4)
