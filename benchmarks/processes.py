"""Images per second of one process, two processes and two nodes, with one thread each and the same global batch.

All run ResNet-20 on Fashion-MNIST through the command line. The rate is taken after the first quarter of the steps.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from erasing_app.runs.directory import RunDirectory

PYTHON = [sys.executable, "-m"]
TORCHRUN_ARGS = [
    "torch.distributed.run",
    "--nnodes=2",
    "--nproc-per-node=1",
    "--master-addr=127.0.0.1",
    "--master-port=29517",
]
LAUNCHES = {
    "one process": [[*PYTHON, "erasing_app", "fit"]],
    "two processes": [[*PYTHON, "erasing_app", "fit", "--trainer.devices=2"]],
    "two nodes over loopback": [
        [*PYTHON, *TORCHRUN_ARGS, f"--node-rank={n}", "-m", "erasing_app", "fit"] for n in (0, 1)
    ],
}
BATCH_SIZE = 128


def measure_rate(commands: list[list[str]], root: Path, steps: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        flags = [
            "-c",
            "fashion-mnist",
            f"--data.root={root}",
            f"--data.batch_size={BATCH_SIZE}",
            f"--run_dir={directory}",
        ]
        flags += [f"--trainer.max_steps={steps}", f"--trainer.log_every_n_steps={steps // 4}"]
        flags += ["--trainer.accelerator=cpu", "--trainer.limit_test_batches=1"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        nodes = [subprocess.Popen([*start, *flags], env=environment, stdout=subprocess.DEVNULL) for start in commands]
        if any([node.wait() for node in nodes]):  # noqa: C419  (every node is waited for)
            sys.exit("A run failed.")
        first, *_, last = RunDirectory(Path(directory)).read_metrics()
    return (last["step"] - first["step"]) * BATCH_SIZE / (last["seconds"] - first["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True, help="the directory that holds Fashion-MNIST")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    rates = {name: measure_rate(commands, options.root, options.steps) for name, commands in LAUNCHES.items()}
    print("| | images/s | ratio to one process |\n|---|--:|--:|")
    for name, value in rates.items():
        print(f"| {name} | {value:,.0f} | {value / rates['one process']:.2f}x |")


if __name__ == "__main__":
    main()
