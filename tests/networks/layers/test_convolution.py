from itertools import product

import pytest
import torch
import torch.nn.functional as F

from erasing_app.networks.layers.convolution import FastConv2d


@pytest.mark.parametrize(("groups", "height"), list(product((1, 4), (1, 2, 3, 4))))
def test_fast_conv2d_has_correct_gradient_for_strided_input_of_width_one(groups, height):
    conv = FastConv2d(32, 32, 3, 2, groups).to(memory_format=torch.channels_last)
    x = torch.randn(4, 32, height, 1).bfloat16().contiguous(memory_format=torch.channels_last).requires_grad_()
    reference_weight = conv.weight.detach().double().requires_grad_()
    with torch.autocast("cpu"):
        conv(x).sum().backward()
    F.conv2d(x.double(), reference_weight, None, 2, 1, 1, groups).sum().backward()
    assert (
        conv.weight.grad - reference_weight.grad
    ).norm() <= 0.01 * reference_weight.grad.norm()  # bfloat16 keeps 8 bits
