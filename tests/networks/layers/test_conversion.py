from copy import deepcopy

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from timm.layers import Conv2dSame
from torch import nn

from erasing_app.networks.layers.conversion import convert_to_fused_layers


@given(
    layer_type=st.sampled_from([nn.Conv2d, Conv2dSame]),
    channel_count=st.integers(1, 17),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    size=st.integers(1, 33),
)
@example(layer_type=nn.Conv2d, channel_count=3, stride=(2, 2), size=64)
def test_convert_to_fused_layers_keeps_gradients_of_strided_1x1_convolution(layer_type, channel_count, stride, size):
    torch.manual_seed(0)
    layer = layer_type(channel_count, 48, 1, stride)
    reference = deepcopy(layer).double()
    layer = convert_to_fused_layers(layer).to(memory_format=torch.channels_last)
    images = torch.randn(8, channel_count, size, size)
    layer(images.contiguous(memory_format=torch.channels_last)).square().mean().backward()
    reference(images.double()).square().mean().backward()
    torch.testing.assert_close(layer.weight.grad, reference.weight.grad.float())


@pytest.mark.parametrize(("channel_count", "side"), [(16, 32), (272, 48)])
def test_convert_to_fused_layers_preserves_outputs_and_gradients(channel_count, side):
    torch.manual_seed(0)
    layers = [nn.Conv2d(channel_count, channel_count, 3, padding=1), nn.BatchNorm2d(channel_count)]
    original = nn.Sequential(*layers, nn.Conv2d(channel_count, 16, 3, padding=1)).to(memory_format=torch.channels_last)
    converted = convert_to_fused_layers(deepcopy(original))
    reference = original.double()
    assert [type(layer).__name__ for layer in converted] == ["FastConv2d", "FusedBatchNormAct2d", "FastConv2d"]
    x = torch.randn(1, channel_count, side, side).contiguous(memory_format=torch.channels_last)
    outputs = converted(x), reference(x.double())
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0, check_dtype=False)
    for y in outputs:
        y.square().mean().backward()
    for actual, expected in zip(converted.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, atol=1e-5, rtol=0, check_dtype=False)
