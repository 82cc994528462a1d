import pytest
import torch

from erasing_app import networks
from erasing_app.errors import UserError


@pytest.mark.parametrize("size", [(40, 40), (21, 35)])
def test_unet_outputs_logits_per_pixel_and_trains_all_parameters(size):
    network = networks.build_network("unet", 3, size, 4, width=4)
    logits = network(torch.randn(2, 3, *size))
    logits.square().sum().backward()
    assert logits.shape == (2, 4, *size)
    assert all(parameter.grad.any() for parameter in network.parameters())


def test_build_unet_rejects_too_many_levels():
    with pytest.raises(UserError, match="64x64"):
        networks.build_network("unet", 1, (40, 40), 1, levels=6)
