"""Lazy imports and `ERASING_APP_KERNELS`. Both are process-wide, so most tests run a subprocess."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest
import torch

from erasing_app import kernels
from erasing_app.kernels import support
from erasing_app.networks import build_network
from tests.helpers.dataset_writers import write_idx

KERNEL_PACKAGES = ("erasing_app.kernels.cpu", "erasing_app.kernels.cuda")
COMPILER_PACKAGES = ("numba", "llvmlite", "triton")
REPOSITORY_ROOT = Path(__file__).parents[2]


def find_imported_modules(script, prefixes, kernels_setting="1"):
    """Run `script` in a subprocess, and return the names of the imported modules that start with one of `prefixes`."""
    script += "\nimport json, sys\nprint(json.dumps(list(sys.modules)))"
    environment = os.environ | {"ERASING_APP_KERNELS": kernels_setting}
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return {name for name in json.loads(process.stdout.splitlines()[-1]) if name.startswith(prefixes)}


def run_network(name, seed):
    """Return the operator names of one training step of the network `name`, and the step's results."""
    torch.manual_seed(seed)
    network = build_network(name, 1, (28, 28), 10)
    images = torch.randn(16, 1, 28, 28).to(memory_format=torch.channels_last)
    logits = network(images)
    operator_names = set()
    pending = [logits.grad_fn]
    while pending:
        node = pending.pop()
        operator_names.add(node.name())
        pending += [parent for parent, _ in node.next_functions if parent is not None]
    gradients = torch.autograd.grad(logits.square().sum(), list(network.parameters()))
    with torch.no_grad():
        evaluation_logits = network.eval()(images)
    return operator_names, [logits.detach(), evaluation_logits, torch.cat([tensor.flatten() for tensor in gradients])]


def test_facade_imports_each_kernel_at_its_first_call():
    script = f"""
import sys, torch
from erasing_app import kernels
from erasing_app.networks import build_network

networks = [build_network(name, 1, (28, 28), 10) for name in ("resnet-20", "swift", "maxout")]
assert not sys.modules.keys() & {set(KERNEL_PACKAGES + COMPILER_PACKAGES)}
# A meta tensor stands in for a CUDA tensor. PyTorch's meta operators import Triton themselves.
for network in networks:
    network.to("meta")(torch.empty(16, 1, 28, 28, device="meta").to(memory_format=torch.channels_last))
assert not sys.modules.keys() & {set(KERNEL_PACKAGES)}
kernels.apply_max_pool(torch.zeros(1, 16, 2, 2).to(memory_format=torch.channels_last))
"""
    imported_names = find_imported_modules(script, KERNEL_PACKAGES)
    assert "erasing_app.kernels.cpu.max_pool" in imported_names
    assert not imported_names & {"erasing_app.kernels.cpu.conv_dispatch", "erasing_app.kernels.cuda"}


def test_help_and_export_import_no_kernels(cli, tmp_path):
    run_directory = tmp_path / "run"
    output_path = tmp_path / "model.pt2"
    fit_arguments = ["fit", "-c", "mnist-fast", "--data.root", write_idx(tmp_path / "data"), "--trainer.max_epochs=1"]
    cli(*fit_arguments, "--trainer.accelerator=cpu", "--run_dir", run_directory)
    script = f"""
from contextlib import suppress
from erasing_app.cli import main

for arguments in (["--help"], ["fit", "--help"]):
    with suppress(SystemExit):
        main(arguments)
main(["export", "--ckpt_path", {str(run_directory)!r}, "--out", {str(output_path)!r}])
"""
    assert not find_imported_modules(script, KERNEL_PACKAGES)
    assert output_path.exists()


def test_disabled_kernels_are_not_imported_and_results_agree(tmp_path):
    kernel_operators = {
        "swift": {"ConvolutionBackward", "BatchNormBackward", "MaxPoolBackward"},
        "maxout": {"ConvPoolMaxoutBackward"},
    }
    results_path = tmp_path / "results.pt"
    # The tests of the layers cover the workarounds for oneDNN's wrong gradients and out-of-bounds writes.
    script = f"""
import pytest, torch
from tests.kernels.test_facade import run_network

results = {{name: [run_network(name, seed) for seed in range(5)] for name in {list(kernel_operators)}}}
torch.save(results, {str(results_path)!r})
assert pytest.main(["-q", "-p", "no:cacheprovider", "tests/networks/layers", "-k", "strided"]) == 0
"""
    assert not find_imported_modules(script, KERNEL_PACKAGES, kernels_setting="0")
    for name, reference_runs in torch.load(results_path).items():
        gradient_errors = []
        for seed, (reference_operators, expected_tensors) in enumerate(reference_runs):
            operators, actual_tensors = run_network(name, seed)
            assert kernel_operators[name] <= operators - reference_operators
            *logit_errors, gradient_error = (
                float((actual - expected).norm() / expected.norm())
                for actual, expected in zip(actual_tensors, expected_tensors, strict=True)
            )
            assert max(logit_errors) < 1e-4
            gradient_errors.append(gradient_error)
        # For some seeds, rounding changes the sign of a ReLU input, where the gradient is discontinuous.
        assert median(gradient_errors) < 1e-4
        assert max(gradient_errors) < 0.05


@pytest.mark.parametrize("is_enabled", [False, True])
def test_supports_triton_follows_the_switch(monkeypatch, is_enabled):
    monkeypatch.setattr(support, "_has_triton", lambda device: True)
    monkeypatch.setattr(support, "KERNELS_ENABLED", is_enabled)
    assert kernels.supports_triton(torch.device("cuda")) is is_enabled


def test_disable_cpu_kernels_applies_only_inside_its_context():
    x = torch.randn(1, 16, 2, 2).to(memory_format=torch.channels_last).requires_grad_()
    with kernels.disable_cpu_kernels():
        assert kernels.apply_max_pool(x).grad_fn.name() == "MaxPool2DWithIndicesBackward0"
    assert kernels.apply_max_pool(x).grad_fn.name() == "MaxPoolBackward"
