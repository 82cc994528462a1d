import pytest
import torch

from erasing_app.errors import UserError
from erasing_app.networks import build_network


@pytest.mark.parametrize(
    ("name", "side", "output_count", "options", "weight_shapes", "output_shape"),
    [
        ("maxout", 28, 10, {}, [(40, 25), (400, 500), (100, 3200), (10, 100)], (10,)),
        ("maxout", 40, 6, {"kernels2": 40}, [(40, 25), (40, 500), (100, 980), (6, 100)], (6,)),
        ("maxout-segmentation", 40, 1, {}, [(40, 25), (40, 500), (400, 980), (1600, 400)], (1, 40, 40)),
    ],
)
def test_build_maxout_matches_paper_layer_shapes(name, side, output_count, options, weight_shapes, output_shape):
    network = build_network(name, 1, (side, side), output_count, **options)
    assert [weight.flatten(1).shape for weight in network.parameters() if weight.ndim > 1] == weight_shapes
    assert network(torch.randn(2, 1, side, side)).shape == (2, *output_shape)


def test_build_maxout_initialization_preserves_feature_scale():
    torch.manual_seed(0)
    features = build_network("maxout", 1, (28, 28), 10)[:3](torch.randn(16, 1, 28, 28))
    assert 0.3 < features.square().mean() < 1.2


def test_maxout_network_matches_exported_program():
    network = build_network("maxout", 3, (19, 24), 4, kernels2=40).eval()
    images = torch.randn(2, 3, 19, 24).to(memory_format=torch.channels_last)
    torch.testing.assert_close(
        torch.export.export(network, (images,)).module()(images), network(images), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (15, {}, "16x16"),
        (28, {"kernels2": 41}, "even"),
        (28, {"hidden": 0}, "hidden"),
        (28, {"dropout": 1}, "dropout"),
        (28, {"activation": "tan"}, "tanh"),
    ],
)
def test_build_maxout_rejects_invalid_options(size, options, message):
    with pytest.raises(UserError, match=message):
        build_network("maxout", 1, (size, size), 10, **options)
