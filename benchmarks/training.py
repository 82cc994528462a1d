"""ResNet-20 at batch 128: our command line beside the usual script (usual.py).

    python benchmarks/training.py --root DIR [--set cifar10] [--device cuda] [--recipes fashion-mnist-fast]

Both sides train with the same schedule and the same erasing, then test. The usual script
gets its best worker count, and its first steps are not timed; our time is `seconds` in summary.json.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from erasing_app.runtime import hardware

REFERENCE_SCRIPT = Path(__file__).with_name("usual.py")
EPOCH_IMAGE_COUNTS = {"fashion-mnist": 60_000, "cifar10": 50_000}
# Numba and Triton compile on a machine's first run, and keep the result.
WARM_UP_ARGS = "--trainer.max_steps=2", "--trainer.limit_test_batches=1"
TORCHVISION_ERASING_ARGS = "--data.erasing.placement=fit", "--data.erasing.aspect_law=log", "--data.erasing.fill=mean"


def run_python(*arguments: object) -> bytes:
    return subprocess.check_output([sys.executable, *map(str, arguments)])


def run_fit(root: Path, device: str, preset: str, *flags: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        run = Path(directory, "run")
        run_args = "--data.root", root, "--trainer.accelerator", device, "--trainer.devices", 1, "--run_dir", run
        run_python("-m", "erasing_app", "fit", "-c", preset, *run_args, *flags)
        summary = json.loads((run / "summary.json").read_text())
    return summary | summary["test"]


def compare_training(args: argparse.Namespace, precision: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the results of the usual script and of `fit`."""
    flags = [f"--{name}={getattr(args, name)}" for name in ("root", "set", "device", "steps", "seed")]
    reference = json.loads(
        run_python(
            REFERENCE_SCRIPT, *flags, *(["--bf16"] if precision == "bf16-mixed" else []), "--workers", *args.workers
        )
    )
    ours = args.root, args.device, args.set, *TORCHVISION_ERASING_ARGS, "--trainer.precision", precision
    run_fit(*ours, *WARM_UP_ARGS)
    return reference, run_fit(
        *ours, "--trainer.max_steps", args.our_steps or args.steps, "--seed_everything", args.seed
    )


def main() -> None:
    cores = os.cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, required=True, help="the directory that holds the set")
    parser.add_argument("--set", choices=EPOCH_IMAGE_COUNTS, default="fashion-mnist")
    parser.add_argument("--steps", type=int, default=469, help="the default is one epoch of Fashion-MNIST")
    parser.add_argument("--our-steps", type=int, help="the steps of `fit`, whose time includes starting the GPU")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--workers", nargs="+", type=int, default=[n for n in (0, 1, 2, 4, 8, 16) if n <= cores])
    parser.add_argument("--recipes", nargs="*", default=[], help="also time these: each a preset, and any flags of fit")
    args = parser.parse_args()

    name = hardware.describe_hardware(torch.device(args.device), 1)["name"]
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| | steps | images/s | against the usual script in fp32 | at the same precision | test error |")
    print("|---|--:|--:|--:|--:|--:|")
    baseline = 0.0
    for precision in sorted({"32-true", hardware.get_native_precision(args.device)}):
        reference, ours = compare_training(args, precision)
        baseline = baseline or reference["images_per_second"]
        for title, result in ((f"usual script, {reference['workers']} workers", reference), ("ours", ours)):
            speed = result["images_per_second"]
            steps = result.get("steps", args.steps)
            ratios = f"{speed / baseline:.2f}x | {speed / reference['images_per_second']:.2f}x"
            print(f"| {title}, {precision} | {steps:,} | {speed:,.0f} | {ratios} | {result['error']:.2%} |", flush=True)
    if args.recipes:
        print("\n| recipe | seconds | in epochs of the usual script | test error |\n|---|--:|--:|--:|")
    for recipe in args.recipes:
        run_fit(args.root, args.device, *shlex.split(recipe), *WARM_UP_ARGS)
        result = run_fit(args.root, args.device, *shlex.split(recipe))
        seconds = result["seconds"]
        epoch = EPOCH_IMAGE_COUNTS[args.set] / baseline
        print(f"| {recipe} | {seconds:,.1f} | {seconds / epoch:.2f} | {result['error']:.2%} |", flush=True)


if __name__ == "__main__":
    main()
