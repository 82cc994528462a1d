"""Run the GPU tests and benchmarks, and write their output to files as it appears. `make gpu` runs this.

python benchmarks/gpu.py [--cifar10 DIR] [--out runs/gpu]

A section that fails or exceeds its timeout does not stop the others. The exit status is 1 if any did.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

import torch

REPOSITORY = Path(__file__).parents[1]
SECTION_TIMEOUT_SECONDS = 280


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cifar10", type=Path, help="the directory with cifar-10-batches-py; adds the training times")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="the directory for the logs")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device.")
    output_directory = args.out.absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    report_path = output_directory / "test-reports.log"
    report_path.unlink(missing_ok=True)
    sections = {
        "tests": [*shlex.split("-m pytest -m gpu --verbose --numprocesses 6"), f"--append-reports={report_path}"],
        "erasing": shlex.split("benchmarks/erasing.py --device cuda --peers torchvision timm kornia --repeats 3"),
    }
    if args.cifar10:
        sections["training"] = [
            *shlex.split(
                "benchmarks/training.py --set cifar10 --device cuda --steps 2000 --our-steps 20000 --workers 8 16"
            ),
            *("--root", str(args.cifar10.absolute())),
            *("--recipes", "cifar10-fast --model.cuda_graph false", "cifar10-fast --model.cuda_graph true"),
        ]
    results = [run_section(arguments, output_directory / f"{name}.log") for name, arguments in sections.items()]
    sys.exit(0 if all(results) else 1)


def run_section(arguments: list[str], log_path: Path) -> bool:
    """Run Python with `arguments`, writing stdout and stderr to `log_path`. Return whether it succeeded."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with log_path.open("w", buffering=1) as log:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: python {' '.join(arguments)}", file=log)
        try:
            succeeded = not subprocess.call(
                [sys.executable, *arguments],
                stdout=log,
                stderr=log,
                cwd=REPOSITORY,
                env=environment,
                timeout=SECTION_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            print(f"Timeout after {SECTION_TIMEOUT_SECONDS} s.", file=log)
            succeeded = False
    print(log_path.read_text(), flush=True)
    return succeeded


if __name__ == "__main__":
    main()
