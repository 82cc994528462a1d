import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from erasing_app.kernels.cpu import conv_dispatch, gemm_tiles
from erasing_app.networks.layers.conversion import convert_to_fused_layers
from erasing_app.networks.layers.convolution import FastConv2d

parametrize_dtype = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(
            torch.bfloat16,
            marks=pytest.mark.skipif(not gemm_tiles.SUPPORTS_BFLOAT16, reason="needs AVX-512 BF16, no AMX"),
        ),
        pytest.param(torch.float32, marks=pytest.mark.skipif(not gemm_tiles.SUPPORTS_FLOAT32, reason="needs FMA")),
    ],
)


def create_batch(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).contiguous(memory_format=torch.channels_last).requires_grad_()


def create_layer(*arguments):
    return FastConv2d(*arguments).to(memory_format=torch.channels_last)


@parametrize_dtype
def test_convolution_matches_float64_reference(thread_count, dtype, monkeypatch):
    monkeypatch.setattr(conv_dispatch, "MIN_WINOGRAD_PIXELS", 1)
    multiples_of_16 = st.sampled_from([16, 32, 48])
    side = st.integers(1, 9)

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(
        multiples_of_16,
        multiples_of_16,
        multiples_of_16,
        side,
        side,
        st.sampled_from([1, 3, 5]),
        st.sampled_from([1, 2]),
    )
    @example(16, 32, 16, 23, 40, 3, 1)
    @example(16, 32, 16, 23, 40, 3, 2)
    def check_example(batch_size, in_channels, out_channels, height, width, kernel_size, stride):
        torch.manual_seed(0)
        if dtype == torch.float32:
            batch_size = batch_size // 16 * kernel_size
            kernel_size = 3
            stride = 1
            height = height + 2
            width = width + 2
        conv = create_layer(in_channels, out_channels, kernel_size, stride)
        x = create_batch(batch_size, in_channels, height, width, dtype=dtype)
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            y = conv(x)
        reference_inputs = [tensor.detach().to(dtype).double().requires_grad_() for tensor in (x, conv.weight)]
        expected = F.conv2d(*reference_inputs, None, stride, kernel_size // 2)
        dy = torch.randn_like(y)
        assert y.grad_fn.name() == "ConvolutionBackward"
        y.backward(dy)
        expected.backward(dy.double())
        torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)
        torch.testing.assert_close(
            x.grad.double(), reference_inputs[0].grad, rtol=torch.finfo(dtype).eps / 2, atol=1e-4
        )
        torch.testing.assert_close(
            conv.weight.grad.double(),
            reference_inputs[1].grad,
            rtol=0,
            atol=3e-5 * reference_inputs[1].grad.abs().max(),
        )

    check_example()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_single_channel_convolution_matches_float64_reference(thread_count, dtype):
    side = st.integers(8, 13)

    @settings(max_examples=20)
    @given(st.integers(1, 3), st.sampled_from([16, 48]), side, side, st.integers(1, 4), st.integers(1, 2))
    def check_example(batch_size, out_channels, height, width, kernel_size, stride):
        torch.manual_seed(0)
        conv = create_layer(1, out_channels, kernel_size, stride)
        x = torch.randn(batch_size, 1, height, width)
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            y = conv(x)
        assert (y.grad_fn.name(), y.dtype) == ("ConvolutionBackward", dtype)
        weight = conv.weight.detach().double().requires_grad_()
        dy = torch.randn_like(y)
        expected = F.conv2d(x.double(), weight, None, stride, (kernel_size - 1) // 2)
        expected.backward(dy.double())
        torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)
        (actual,) = torch.autograd.grad(y, conv.weight, dy, retain_graph=True)
        (differentiable_gradient,) = torch.autograd.grad(y, conv.weight, dy, create_graph=True)
        torch.testing.assert_close(actual.double(), weight.grad, rtol=0, atol=1e-4)
        assert (differentiable_gradient - actual).norm() < 0.02 * actual.norm()

    check_example()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_depthwise_convolution_matches_float64_reference(thread_count, dtype):
    side = st.integers(1, 12)
    rounding_error = torch.finfo(dtype).eps / 2

    @settings(max_examples=60)
    @given(st.integers(1, 3), st.integers(16, 72), side, side, st.sampled_from([3, 5, 7]), st.integers(1, 3))
    def check_example(batch_size, channel_count, height, width, kernel_size, stride):
        torch.manual_seed(0)
        kernel_size = 5 if dtype == torch.float32 or stride == 1 else kernel_size
        conv = convert_to_fused_layers(
            torch.nn.Conv2d(
                channel_count, channel_count, kernel_size, stride, kernel_size // 2, groups=channel_count, bias=False
            )
        )
        x = create_batch(batch_size, channel_count, height, width, dtype=dtype)
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            y = conv(x)
        assert (y.grad_fn.name(), y.dtype) == ("ConvolutionBackward", dtype)
        reference_inputs = [tensor.detach().double().requires_grad_() for tensor in (x, conv.weight)]
        expected = F.conv2d(*reference_inputs, None, stride, kernel_size // 2, 1, channel_count)
        dy = torch.randn_like(y)
        results = y, *torch.autograd.grad(y, (x, conv.weight), dy, retain_graph=True)
        for actual, expected_result in zip(
            results, (expected, *torch.autograd.grad(expected, reference_inputs, dy.double())), strict=True
        ):
            torch.testing.assert_close(
                actual.double(), expected_result, rtol=torch.finfo(actual.dtype).eps / 2, atol=1e-4
            )
        if width > 1:
            (differentiable_gradient,) = torch.autograd.grad(y, conv.weight, dy, create_graph=True)
            assert (differentiable_gradient - results[2]).norm() <= (1e-5 + 8 * rounding_error) * results[2].norm()

    check_example()


@parametrize_dtype
def test_convolution_supports_double_backward(dtype):
    conv = create_layer(16, 16)
    x = create_batch(16, 16, 8, 9, dtype=dtype)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        outputs = conv(x), F.conv2d(x, conv.weight, None, 1, 1)
    gradients = [torch.autograd.grad(y.square().sum(), x, create_graph=True)[0] for y in outputs]
    actual, expected = (torch.autograd.grad(gradient.square().sum(), conv.weight)[0] for gradient in gradients)
    assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    "create_case",
    [
        lambda: (create_layer(16, 16), create_batch(10, 16, 4, 4)),
        lambda: (create_layer(16, 24), create_batch(16, 16, 4, 4)),
        lambda: (create_layer(3, 16), create_batch(16, 3, 4, 4)),
        lambda: (create_layer(1, 16), create_batch(16, 1, 8, 8, dtype=torch.float32)),
        lambda: (create_layer(1, 16), torch.randn(16, 1, 8, 3)),
        lambda: (create_layer(16, 16, 3, 3), create_batch(16, 16, 4, 4)),
        lambda: (create_layer(32, 32, 3, 1, 2), create_batch(16, 32, 4, 4)),
        lambda: (FastConv2d(16, 16), create_batch(16, 16, 4, 4)),
        lambda: (create_layer(16, 16), create_batch(16, 16, 4, 4).contiguous()),
    ],
)
def test_convolution_falls_back_for_unsupported_input(create_case):
    conv, x = create_case()
    with torch.autocast("cpu"):
        assert torch.equal(conv(x), F.conv2d(x, conv.weight, None, conv.stride, 1, 1, conv.groups))


def test_convolution_raises_pytorch_error_for_channel_mismatch():
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="16 channels"):
        create_layer(16, 16)(create_batch(16, 32, 4, 4))
