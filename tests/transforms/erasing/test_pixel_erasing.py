import pytest
import torch
from scipy import stats

from erasing_app import PixelDropout, PixelNoise

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_pixel_dropout_zeroes_all_channels_in_half_of_the_images(device):
    images = torch.full((1000, 3, 16, 16), 200, dtype=torch.uint8, device=device)
    dropped = PixelDropout(rate=0.1)(images, torch.Generator().manual_seed(0)).cpu()
    assert dropped.unique().tolist() == [0, 200]
    assert (dropped == dropped[:, :1]).all()
    is_black = (dropped[:, 0] == 0).flatten(1)
    assert stats.binomtest(int(is_black.any(1).sum()), 1000).pvalue > 1e-3
    assert is_black[is_black.any(1)].float().mean().item() == pytest.approx(0.1, abs=0.004)


@pytest.mark.parametrize("device", DEVICES)
def test_pixel_noise_is_uniform_in_the_image_units(device):
    images = torch.full((200, 3, 16, 16), -1.0, device=device)
    noisy = PixelNoise(rate=0.4, p=1)(images, torch.Generator().manual_seed(0)).cpu()
    assert (noisy >= 0).float().mean().item() == pytest.approx(0.4, abs=0.01)
    assert stats.chisquare((noisy[noisy >= 0] * 255).round().long().bincount(minlength=256)).pvalue > 1e-3
