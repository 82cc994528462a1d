import numpy as np
import pytest
import torch
import torch.nn.functional as F

from erasing_app.networks.maxout import MaxoutConv


def compute_reference(images, weight, bias):
    pooled = F.max_pool2d(F.conv2d(images.double(), weight.double(), bias.double()), 2)
    return torch.maximum(*pooled.chunk(2, dim=1)).float()


def create_layer_and_images(batch_size, channel_count, size, filter_count):
    torch.manual_seed(0)
    images = torch.randn(batch_size, channel_count, *size).to(memory_format=torch.channels_last)
    return MaxoutConv(channel_count, filter_count).to(memory_format=torch.channels_last), images


def assert_matches_reference(layer, images):
    inputs = images.requires_grad_(), layer.weight, layer.bias
    output = layer(images)
    expected = compute_reference(*inputs)
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(output, expected, atol=5e-5, rtol=0)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(result, inputs, gradient) for result in (output, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-4)
    return output


@pytest.mark.parametrize(
    ("batch_size", "channel_count", "size", "filter_count"),
    [(10, 1, (28, 28), 40), (3, 20, (12, 12), 400), (1, 3, (11, 16), 32), (620, 3, (6, 9), 50)],
)
def test_maxout_kernel_matches_reference(batch_size, channel_count, size, filter_count):
    output = assert_matches_reference(*create_layer_and_images(batch_size, channel_count, size, filter_count))
    assert output.grad_fn.name() == "ConvPoolMaxoutBackward"


def test_maxout_fallback_matches_reference():
    assert_matches_reference(*create_layer_and_images(2, 3, (12, 13), 6))


def test_maxout_kernel_supports_any_size():
    for batch_size, channel_count, height, width, pair_count in (
        np.random.default_rng(0).integers(1, 18, (30, 5)).tolist()
    ):
        layer, images = create_layer_and_images(
            batch_size, channel_count, (height + 5, width + 5), 2 * (pair_count + 15)
        )
        torch.testing.assert_close(
            layer(images), compute_reference(images, layer.weight, layer.bias), atol=5e-5, rtol=0
        )


def test_maxout_kernel_is_independent_of_thread_count():
    layer, images = create_layer_and_images(5, 3, (12, 12), 40)
    original_count = torch.get_num_threads()
    results = []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            output = layer(images.requires_grad_())
            results.append((output, *torch.autograd.grad(output, (images, layer.weight), output)))
    finally:
        torch.set_num_threads(original_count)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_maxout_kernel_ignores_autocast():
    layer, images = create_layer_and_images(4, 3, (12, 12), 40)
    expected = layer(images)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(images), expected)


def test_maxout_kernel_propagates_nan():
    layer, images = create_layer_and_images(1, 1, (8, 8), 40)
    layer.bias.data[39] = torch.nan
    assert layer(images).isnan().any(dim=(0, 2, 3)).nonzero().tolist() == [[19]]
