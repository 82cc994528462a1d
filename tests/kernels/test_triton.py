"""The Triton kernels. Without a GPU, they run in Triton's interpreter, which lacks bfloat16, and are compiled."""

import inspect
import os
import subprocess
import sys
from copy import deepcopy
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from erasing_app import RandomErasing
from erasing_app.networks.layers.batch_norm import FusedBatchNormAct2d
from erasing_app.transforms.erasing.fill_values import compute_fill_values
from erasing_app.transforms.erasing.rectangle_fill import fill_rectangles

triton = pytest.importorskip("triton")
IS_INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
DEVICE = "cuda" if torch.cuda.is_available() and not IS_INTERPRETED else "cpu"
requires_triton_backend = pytest.mark.interpreted if IS_INTERPRETED else pytest.mark.gpu


def create_random_batch(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype, memory_format=torch.channels_last)


def run_fused_layer(layer, x, shortcut=None):
    from erasing_app.kernels.cuda import batch_norm as cuda_batch_norm
    from erasing_app.kernels.cuda import max_pool as cuda_max_pool

    x = cuda_max_pool.MaxPool.apply(x) if layer.pool else x
    return cuda_batch_norm.BatchNorm.apply(x, shortcut, layer.weight, layer.bias, layer, layer.relu)


def run_training_step(forward, layer, x, shortcut, dy):
    inputs = [tensor.detach().requires_grad_() for tensor in (x, shortcut) if tensor is not None]
    y = forward(layer, *inputs)
    return [y, *torch.autograd.grad(y, [*inputs, *layer.parameters()], dy), *layer.buffers()]


def find_launched_kernels(*modules):
    """Return the Python function of each Triton kernel that one of `modules` launches as `kernel[grid](...)`."""
    return {
        value.fn
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction) and f"{name}[" in inspect.getsource(module)
    }


@requires_triton_backend
@pytest.mark.parametrize(
    ("shape", "dtype", "relu", "pool", "has_shortcut"),
    [
        ((9, 16, 16, 16), torch.float32, True, False, True),
        ((3, 100, 6, 10), torch.float32, False, True, True),
        ((5, 7, 4, 2), torch.float32, True, True, False),
        pytest.param((128, 16, 32, 32), torch.bfloat16, True, False, True, marks=pytest.mark.gpu),
        pytest.param((500, 256, 8, 8), torch.bfloat16, True, True, False, marks=pytest.mark.gpu),
    ],
)
def test_fused_batch_norm_matches_float64_reference(shape, dtype, relu, pool, has_shortcut):
    torch.manual_seed(0)
    layer = FusedBatchNormAct2d(shape[1], relu, pool).to(DEVICE)
    for parameter in layer.parameters():
        parameter.data.normal_()
    stride = 2 if pool else 1
    output_shape = (*shape[:2], *(side // stride for side in shape[2:]))
    shortcut = create_random_batch(*output_shape, dtype=dtype) if has_shortcut else None
    tensors = create_random_batch(*shape, dtype=dtype) + 5, shortcut, create_random_batch(*output_shape, dtype=dtype)
    reference_tensors = (None if tensor is None else tensor.double() for tensor in tensors)
    expected = run_training_step(FusedBatchNormAct2d.forward, deepcopy(layer).double(), *reference_tensors)
    for actual, expected_tensor in zip(run_training_step(run_fused_layer, layer, *tensors), expected, strict=True):
        assert (actual - expected_tensor).double().norm() <= (
            5e-3 if dtype == torch.bfloat16 else 1e-4
        ) * expected_tensor.double().norm()


@requires_triton_backend
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_fill_rectangles_triton_matches_cpu_and_has_uniform_noise(dtype, layout):
    from erasing_app.transforms.erasing.rectangle_fill_triton import fill_rectangles_triton

    max_value = 255 if dtype == torch.uint8 else 1
    boxes = RandomErasing(0.8, count=2).rectangle_sampler.sample_rectangles(12, 30, 50, 5)
    blank = torch.zeros(12, 3, 30, 50, dtype=dtype)
    color_fill, noise_fill = (
        compute_fill_values(RandomErasing(fill=fill).fill, 3, max_value > 1) for fill in ((10, 20, 30), "noise")
    )
    colored, noisy = (blank.to(DEVICE, memory_format=layout, copy=True) for _ in range(2))
    fill_rectangles_triton(colored, boxes, color_fill, -7)
    fill_rectangles_triton(noisy, boxes, noise_fill, -7)
    assert torch.equal(colored.cpu(), fill_rectangles(blank, boxes, color_fill, 0, inplace=False))
    assert not noisy[colored == 0].any()
    counts = (noisy[colored > 0].float() * 255 / max_value).round().long().bincount()
    assert len(counts) == 256
    assert ((counts - counts.float().mean()) ** 2 / counts.float().mean()).sum() < 350  # chi-square, 255 degrees


def test_triton_kernels_pass_in_interpreter(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "interpreted and not gpu", __file__]
    report_path = tmp_path / "report.xml"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    process = subprocess.run([*command, f"--junitxml={report_path}"], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    report = ElementTree.parse(report_path)
    assert report.find(".//skipped") is None, process.stdout
    executed_names = {case.get("name").partition("[")[0] for case in report.iter("testcase")}
    expected_names = {
        name
        for name, value in globals().items()
        if name.startswith("test_") and requires_triton_backend.mark in getattr(value, "pytestmark", ())
    }
    assert executed_names == expected_names


@pytest.mark.filterwarnings("error:TRITON_")
def test_triton_kernels_compile_for_h100(monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    from erasing_app.kernels.cuda import batch_norm as cuda_batch_norm
    from erasing_app.kernels.cuda import max_pool as cuda_max_pool
    from erasing_app.transforms.erasing import rectangle_fill_triton
    from erasing_app.transforms.erasing.rectangle_fill_triton import fill_rectangles_triton

    compiled_kernels = set()
    original_run = triton.JITFunction.run

    def compile_kernel(kernel, *arguments, **options):
        assert original_run(kernel, *arguments, **options | {"warmup": True}).asm["cubin"]
        compiled_kernels.add(kernel.fn)

    driver_methods = {"get_current_target": lambda: GPUTarget("cuda", 90, 32), "get_current_stream": lambda _: 0}
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        triton.runtime.driver, "_active", SimpleNamespace(**driver_methods, get_current_device=lambda: "H100")
    )
    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    x, dy = (create_random_batch(4, 32, side, side, dtype=torch.bfloat16) for side in (8, 4))
    run_training_step(run_fused_layer, FusedBatchNormAct2d(32, pool=True).to(DEVICE), x, dy, dy)
    erase = RandomErasing()
    fill_rectangles_triton(
        x, erase.rectangle_sampler.sample_rectangles(4, 8, 8, 0), compute_fill_values(erase.fill, 32, False), 1
    )
    assert compiled_kernels == find_launched_kernels(cuda_batch_norm, cuda_max_pool, rectangle_fill_triton)
