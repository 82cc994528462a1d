"""Fine-tune one small architecture of each timm family for two steps, and check that its backbone gets a gradient.

    python benchmarks/timm_families.py results.jsonl [--task segmentation] [ARCH ...]

Each architecture runs in a forked process, so a segmentation fault ends only that one. Results are appended to the
file; a second call repeats only the architectures that are missing from it or failed.
"""

import argparse
import json
import logging
import multiprocessing
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import timm
import torch
import yaml
from lightning.pytorch import Trainer
from safetensors.torch import save_file

from erasing_app import networks
from erasing_app.errors import UserError
from erasing_app.networks.timm_models import TimmModel
from erasing_app.settings import presets
from erasing_app.structures.batch import Batch
from erasing_app.structures.spec import Spec
from erasing_app.tasks import Classification, ReIdentification, Segmentation, Task

TASKS = {"classification": Classification, "segmentation": Segmentation, "reidentification": ReIdentification}
CLASSES = ("first", "second", "third")
SIZES = (32, 64, 96, 128, 224)
SIZE_WORDS = "test zepto atto femto pico nano xxs xxtiny _xs tiny _050 mini _t b0 _m0 s0 small _s 18 26 121 50 base"
"""Parts of architecture names, from the smallest networks to the largest."""
EXTRA_ARCHS = (
    "repvgg_a0",
    "mobileone_s0",
    "convformer_s18",
    "vit_small_patch14_dinov2",
    "deit_tiny_distilled_patch16_224",
)
"""Architectures whose stem or head differs from that of the smallest one in their family."""


def list_archs() -> list[str]:
    """Return a small architecture of each timm module, and `EXTRA_ARCHS`."""
    words = SIZE_WORDS.split()

    def rank_size(arch: str) -> tuple[int, int]:
        return next((index for index, word in enumerate(words) if word in arch), len(words)), len(arch)

    families = (timm.list_models(module=module) for module in timm.list_modules())
    return [*EXTRA_ARCHS, *(min(archs, key=rank_size) for archs in families if archs)]


def create_task(task_name: str, arch: str, weights_path: Path) -> tuple[Task, Batch]:
    """Return the started task of the `folder` preset and a batch of two, at the smallest size that the task accepts."""
    settings = yaml.safe_load(presets.find_config_file("folder").read_text(encoding="utf-8"))["model"]["init_args"]
    settings |= {"arch": arch, "weights": weights_path}
    if task_name == "segmentation":
        del settings["label_smoothing"]
    inputs = networks.get_input_config(arch)
    trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    for size in [*(size for size in SIZES if size < inputs.size[0]), inputs.size[0]]:
        images = torch.randint(256, (2, 3, size, size), dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
        is_dense = task_name == "segmentation"
        batch = Batch(images, torch.randint(3, (2, size, size), dtype=torch.uint8) if is_dense else torch.arange(2))
        try:
            spec = Spec(classes=CLASSES, channels=3, size=(size, size), mean=inputs.mean, std=inputs.std)
            task = TASKS[task_name](spec=spec, **settings)
            task.check_training(trainer, batch)
            task.load_initial_weights()
        except UserError as error:
            refusal = error
        else:
            return task, batch
    raise refusal


def save_random_weights(arch: str, path: Path) -> None:
    """Save random weights of `arch`. Like trained weights, and unlike timm's initial ones, none is all zeros."""
    state = {name: tensor.clone().contiguous() for name, tensor in timm.create_model(arch).state_dict().items()}
    for tensor in state.values():
        if tensor.is_floating_point() and not tensor.any():
            tensor.normal_(std=0.02)
    save_file(state, path)


def check_arch(task_name: str, arch: str) -> dict[str, Any]:
    """Take two optimizer steps, and return the status ("learns", "refused" or "failed") with its measurements.

    A backbone learns if a part of it, under 80%, is frozen and most of the rest has a finite, non-zero gradient.
    """
    start_time = time.process_time()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        weights_path = Path(directory) / "weights.safetensors"
        save_random_weights(arch, weights_path)
        try:
            task, batch = create_task(task_name, arch, weights_path)
        except UserError as error:
            return {"status": "refused", "message": str(error)}
    trainer: Any = SimpleNamespace(estimated_stepping_batches=2, gradient_clip_val=None)
    task.trainer = trainer
    configuration: Any = task.configure_optimizers()
    for _ in range(2):
        task.zero_grad()
        task.compute_step_outputs(batch)["loss"].backward()
        configuration["optimizer"].step()
    backbone = next(module for module in task.modules() if isinstance(module, TimmModel))
    body = set(backbone.parameters()) - set(backbone.get_head_parameters())
    trainable = [parameter for parameter in body if parameter.requires_grad]
    gradients = [parameter.grad for parameter in trainable if parameter.grad is not None]
    body_count = sum(parameter.numel() for parameter in body)
    trainable_count = sum(parameter.numel() for parameter in trainable)
    learning_count = sum(gradient.numel() for gradient in gradients if gradient.any())
    is_finite = all(gradient.isfinite().all() for gradient in gradients)
    learns = is_finite and learning_count > trainable_count / 2 and body_count / 5 < trainable_count < body_count
    return {
        "status": "learns" if learns else "failed",
        "size": batch.images.shape[-1],
        "frozen": backbone.frozen_description,
        "frozen_fraction": round(1 - trainable_count / body_count, 4),
        "learning_fraction": round(learning_count / max(trainable_count, 1), 4),
        "unused_tensor_count": len(trainable) - len(gradients),
        "cpu_seconds": round(time.process_time() - start_time, 1),
    }


def check_in_subprocess(task_name: str, arch: str) -> dict[str, Any]:
    """Run `check_arch` in a forked process. An exception or a crash gives the status "failed"."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        try:
            return executor.submit(check_arch, task_name, arch).result()
        except Exception as error:
            return {"status": "failed", "message": repr(error)[:300]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results_path", type=Path)
    parser.add_argument("archs", nargs="*")
    parser.add_argument("--task", choices=TASKS, default="classification")
    arguments = parser.parse_intermixed_args()
    arguments.results_path.touch()
    records = map(json.loads, arguments.results_path.read_text().splitlines())
    statuses = {record["arch"]: record["status"] for record in records if record["task"] == arguments.task}
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    # Optimizers import this on first use, which would take seconds in every child.
    __import__("torch._dynamo")
    for arch in arguments.archs or list_archs():
        if statuses.get(arch, "failed") == "failed":
            record = {"task": arguments.task, "arch": arch} | check_in_subprocess(arguments.task, arch)
            statuses[arch] = record["status"]
            with arguments.results_path.open("a") as file:
                print(json.dumps(record), file=file)
            print(json.dumps(record), flush=True)
    print(dict(Counter(statuses.values())))
    raise SystemExit("failed" in statuses.values())


if __name__ == "__main__":
    main()
