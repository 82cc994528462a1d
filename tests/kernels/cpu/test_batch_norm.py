import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers import BatchNormAct2d
from torch import nn

from erasing_app.kernels import apply_max_pool
from erasing_app.networks.layers.batch_norm import FusedBatchNormAct2d
from erasing_app.networks.layers.conversion import convert_to_fused_layers


def create_batch(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).contiguous(memory_format=torch.channels_last).requires_grad_()


def create_layer(channel_count, **options):
    norm = FusedBatchNormAct2d(channel_count, **options)
    for vector in (norm.weight, norm.bias, norm.running_mean):
        vector.data.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def compute_reference(norm, x, shortcut=None):
    """Return the output of `norm`, computed with PyTorch's functional operators."""
    x = F.max_pool2d(x, 2) if norm.pool else x
    y = F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.training)
    y = y if shortcut is None else y + shortcut
    return y.relu() if norm.relu else y


def assert_within_tolerance(actual, expected, tolerance):
    assert (actual.double() - expected).abs().max() <= tolerance * max(expected.abs().max(), 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-3)])
def test_batch_norm_matches_float64_reference(thread_count, dtype, tolerance):
    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(st.integers(4, 7), st.sampled_from([16, 48]), st.integers(2, 9), st.integers(2, 9), *[st.booleans()] * 3)
    def check_example(batch_size, channel_count, height, width, relu, pool, has_shortcut):
        torch.manual_seed(0)
        norm = create_layer(channel_count, relu=relu, pool=pool)
        reference = copy.deepcopy(norm).double()
        stride = 2 if pool else 1
        shape = (batch_size, channel_count, height // stride, width // stride)
        inputs = [create_batch(batch_size, channel_count, height, width, dtype=dtype)]
        if has_shortcut:
            inputs.append(create_batch(*shape, dtype=dtype))
        reference_inputs = [x.detach().double().requires_grad_() for x in inputs]
        y = norm(*inputs)
        expected = compute_reference(reference, *reference_inputs)
        dy = torch.randn(shape).to(dtype)
        assert y.grad_fn.name() == "BatchNormBackward"
        y.backward(dy)
        expected.backward(dy.double())
        assert_within_tolerance(y, expected, tolerance)
        for tensor, reference_tensor in zip(
            [*inputs, *norm.parameters()], [*reference_inputs, *reference.parameters()], strict=True
        ):
            assert_within_tolerance(tensor.grad, reference_tensor.grad, tolerance)
        assert_within_tolerance(norm.running_mean, reference.running_mean, 1e-5)
        assert_within_tolerance(norm.running_var, reference.running_var, 1e-5)
        assert norm.num_batches_tracked == 1
        with torch.no_grad():
            assert_within_tolerance(
                norm.eval()(*inputs), compute_reference(reference.eval(), *reference_inputs), tolerance
            )
        assert_within_tolerance(norm.running_mean, reference.running_mean, 1e-5)

    check_example()


def test_batch_norm_is_accurate_with_large_mean():
    norm = FusedBatchNormAct2d(16, relu=False)
    x = create_batch(64, 16, 28, 28) + 1000
    assert_within_tolerance(norm(x), compute_reference(FusedBatchNormAct2d(16, relu=False).double(), x.double()), 1e-4)


def test_batch_norm_gradients_are_deterministic(thread_count):
    norm = create_layer(32)
    x = create_batch(9, 32, 11, 7)
    first, second = (torch.autograd.grad(norm(x).square().sum(), [x, norm.weight]) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("corner", range(4))
def test_batch_norm_propagates_nan(dtype, corner):
    x = create_batch(2, 16, 4, 4, dtype=dtype).detach()
    x[1, 3, corner // 2, corner % 2] = torch.nan
    assert FusedBatchNormAct2d(16, pool=True)(x).isnan().all((0, 2, 3)).nonzero().tolist() == [[3]]


def test_max_pool_routes_gradient_to_first_maximum():
    x = create_batch(3, 16, 5, 6).detach().round().requires_grad_()
    actual, expected = (torch.autograd.grad(y.exp().sum(), x)[0] for y in (apply_max_pool(x), F.max_pool2d(x, 2)))
    assert torch.equal(actual, expected)


def test_batch_norm_supports_double_backward():
    norm = create_layer(16, pool=True)
    x = create_batch(4, 16, 7, 6)
    shortcut = create_batch(4, 16, 3, 3)
    results = []
    for y in (norm(x, shortcut), compute_reference(norm, x, shortcut)):
        (gradient,) = torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), [x, shortcut, norm.weight]))
    for actual, expected in zip(*results, strict=True):
        assert_within_tolerance(actual, expected, 1e-4)


@pytest.mark.parametrize(
    "create_case",
    [
        lambda: (create_layer(10), create_batch(4, 10, 5, 5)),
        lambda: (create_layer(16), create_batch(4, 16, 5, 5).contiguous()),
        lambda: (create_layer(16), create_batch(4, 16, 5, 5)[:, :, ::2]),
        lambda: (create_layer(16).double(), create_batch(4, 16, 5, 5).double()),
        lambda: (create_layer(16).bfloat16(), create_batch(4, 16, 5, 5).bfloat16()),
        lambda: (create_layer(16).eval(), create_batch(4, 16, 5, 5)),
        lambda: (create_layer(16), create_batch(4, 16, 5, 5), create_batch(1, 16, 1, 1)),
        lambda: (create_layer(16), create_batch(4, 16, 5, 5).bfloat16(), create_batch(4, 16, 5, 5)),
    ],
)
def test_batch_norm_falls_back_for_unsupported_input(create_case):
    norm, *inputs = create_case()
    y = norm(*inputs)
    assert y.requires_grad
    assert torch.equal(y, compute_reference(norm, *inputs))


def test_batch_norm_raises_pytorch_errors_for_invalid_shapes():
    with pytest.raises(RuntimeError, match="32 elements"):
        FusedBatchNormAct2d(16)(create_batch(2, 32, 3, 3))
    with pytest.raises(ValueError, match="more than 1 value"):
        FusedBatchNormAct2d(16)(create_batch(1, 16, 1, 1))


def test_batch_norm_supports_export_and_vmap():
    norm = create_layer(16, pool=True).eval()
    example = create_batch(2, 16, 4, 4)
    x = create_batch(2, 16, 4, 4)
    with torch.no_grad():
        assert_within_tolerance(torch.export.export(norm, (example,)).module()(x), compute_reference(norm, x), 1e-5)
        assert_within_tolerance(torch.func.vmap(norm)(x[None])[0], compute_reference(norm, x), 1e-5)


@pytest.mark.parametrize("activation", [nn.Identity, nn.ReLU, nn.Hardswish, nn.SiLU])
@pytest.mark.parametrize(("channel_count", "width"), [(32, 5), (24, 6), (24, 5), (12, 6)])
def test_converted_batch_norm_matches_timm(thread_count, activation, channel_count, width):
    torch.manual_seed(0)
    reference = BatchNormAct2d(channel_count, act_layer=activation)
    reference.load_state_dict(create_layer(channel_count).state_dict())
    reference.weight.data *= 3
    converted = convert_to_fused_layers(copy.deepcopy(reference))
    x = create_batch(3, channel_count, 7, width)
    assert converted.state_dict().keys() == reference.state_dict().keys()
    results = []
    for norm, images in ((converted, x), (reference.double(), x.detach().double().requires_grad_())):
        y = norm(images)
        inputs = [images, *norm.parameters()]
        gradients = torch.autograd.grad(y.square().sum(), inputs, retain_graph=True)
        (differentiable_gradient,) = torch.autograd.grad(y.square().sum(), images, create_graph=True)
        second_derivatives = torch.autograd.grad(differentiable_gradient.square().sum(), inputs)
        results.append([y, *gradients, *second_derivatives, norm.requires_grad_(False).eval()(images.detach())])
    for actual, expected in zip(*results, strict=True):
        assert_within_tolerance(actual, expected, 1e-3)
