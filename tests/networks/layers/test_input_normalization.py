import torch
from torchvision.transforms.functional import normalize

from erasing_app.networks.layers.input_normalization import Normalize


def test_normalize_matches_torchvision_for_uint8_and_float():
    images = torch.randint(256, (2, 3, 4, 5), dtype=torch.uint8)
    mean = [0.5, 0.4, 0.3]
    std = [0.2, 0.25, 0.3]
    for pixels in (images, images / 255, images.double() / 255):
        result = Normalize(mean, std)(pixels)
        torch.testing.assert_close(result, normalize(images / 255, mean, std))
        assert result.is_contiguous(memory_format=torch.channels_last)


def test_normalize_is_finite_for_constant_channel():
    assert Normalize([1.0], [0.0])(torch.ones(1, 1, 2, 2)).eq(0).all()
