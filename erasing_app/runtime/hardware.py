"""Settings that depend on the machine, and the description of it that a run records."""

import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from erasing_app.errors import check_argument


def get_native_precision(accelerator: object) -> str:
    """Return bfloat16 if the hardware supports it natively, or else float32, which is then faster."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif accelerator in ("auto", "gpu", "mps") and torch.backends.mps.is_available():
        is_native = False
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if is_native else "32-true"


def get_launcher_settings() -> dict[str, int]:
    """Return the `devices` and `num_nodes` that torchrun or SLURM's srun has started; nothing without a launcher."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        device_count = int(os.environ["LOCAL_WORLD_SIZE"])
        return {"devices": device_count, "num_nodes": int(os.environ["WORLD_SIZE"]) // device_count}
    if (task_count := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        node_count = int(os.environ["SLURM_STEP_NUM_NODES"])
        return {"devices": task_count // node_count, "num_nodes": node_count}
    return {}


def check_process_count(device: torch.device, count: int) -> None:
    """Reject a `count` of CPU processes above the CPU count. Up to 4 are always allowed, for testing DDP."""
    core_count = os.cpu_count() or 1
    is_supported = device.type != "cpu" or count <= max(core_count, 4)
    check_argument(
        is_supported,
        f"--trainer.devices {count} asks for {count} processes on {core_count} CPU cores, with no GPU. Lower it.",
    )


def describe_hardware(device: torch.device, count: int) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else _read_processor_name()
    return {"device": device.type, "name": name, "devices": count, "threads": torch.get_num_threads()}


def get_library_versions() -> dict[str, str]:
    package_versions = {name: version(name) for name in ("erasing-app", "torch", "lightning", "numba")}
    return {"python": platform.python_version(), **package_versions}


def _read_processor_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
