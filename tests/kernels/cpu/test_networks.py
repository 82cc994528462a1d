"""The CPU kernels in complete networks."""

import pytest
import torch
import torch.nn.functional as F

from erasing_app.kernels.cpu.gemm_tiles import SUPPORTS_BFLOAT16
from erasing_app.networks import build_network
from erasing_app.networks.layers.input_normalization import Normalize


@pytest.mark.skipif(not SUPPORTS_BFLOAT16, reason="the convolution kernel is for AVX-512 BF16 without AMX")
@pytest.mark.parametrize("name", ["resnet-20", "swift"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_network_uses_pytorch_operators_only_for_rgb_stem(name, channel_count):
    images = Normalize([0.5], [0.5])(torch.rand(16, channel_count, 16, 16))
    with torch.autocast("cpu"):
        pending = [build_network(name, channel_count, (16, 16), 10)(images).grad_fn]
        visited = set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
    names = [node.name() for node in visited]
    assert names.count("ConvolutionBackward0") == (1 if channel_count == 3 else 0)
    assert "NativeBatchNormBackward0" not in names


@pytest.mark.parametrize("name", ["resnet-20", "swift"])
def test_network_gradients_are_deterministic(thread_count, name):
    network = build_network(name, 1, (19, 22), 10)
    images = torch.randn(16, 1, 19, 22)
    labels = torch.randint(10, (16,))
    parameters = list(network.parameters())
    first, second = (torch.autograd.grad(F.cross_entropy(network(images), labels), parameters) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
