"""Steps per second at the paper's batch of 10: `erasing-app fit -c mnist` beside a plainly written LightningModule.

    python benchmarks/steps.py --root DIR

The plain module has the same network from stock layers and a DataLoader. It has no augmentation, logging or
checkpoints, while ours warps every sample. The two are interleaved, and their first steps are not timed.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.profilers import Profiler
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from erasing_app import cli
from erasing_app.datamodules import MNIST

BATCH_SIZE = 10
WARM_UP_STEPS = 100


class BatchTimer(Profiler):
    """Record when each training batch is requested and delivered."""

    request_times: list[float] = []  # noqa: RUF012  (the command line makes the instance, so the class holds the times)
    delivery_times: list[float] = []  # noqa: RUF012

    def start(self, action_name: str) -> None:
        if action_name.endswith("train_dataloader_next"):
            self.request_times.append(time.perf_counter())

    def stop(self, action_name: str) -> None:
        if action_name.endswith("train_dataloader_next"):
            self.delivery_times.append(time.perf_counter())

    @classmethod
    def pop_times(cls) -> tuple[float, float]:
        """Return the seconds per step and the seconds of it spent waiting for the batch, then reset."""
        request_times = cls.request_times[WARM_UP_STEPS:]
        delivery_times = cls.delivery_times[WARM_UP_STEPS:]
        cls.request_times = []
        cls.delivery_times = []
        steps = len(request_times) - 1
        return (request_times[-1] - request_times[0]) / steps, (
            sum(delivery_times[:-1]) - sum(request_times[:-1])
        ) / steps


class Maxout(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.maximum(*x.chunk(2, dim=1))


class PlainModule(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            *(nn.Conv2d(1, 40, 5), nn.MaxPool2d(2), Maxout(), nn.Conv2d(20, 400, 5), nn.MaxPool2d(2), Maxout()),
            *(nn.Flatten(), nn.Linear(3200, 100), nn.ReLU(), nn.Dropout(0.5), nn.Linear(100, 10)),
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), 0.006)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 20_000 / max(step, 20_000))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train_plain_module(data: TensorDataset, device: str, steps: int) -> None:
    disabled_features = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(accelerator=device, devices=1, max_steps=steps, profiler=BatchTimer(), **disabled_features)
    trainer.fit(PlainModule(), DataLoader(data, BATCH_SIZE, shuffle=True))


def train_preset(root: Path, device: str, steps: int, *override_presets: str) -> None:
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(StringIO()):
        flags = {"data.root": root, "run_dir": directory, "trainer.accelerator": device, "trainer.devices": 1}
        flags |= {"trainer.max_steps": steps, "trainer.profiler": "__main__.BatchTimer"}
        flags |= {"trainer.enable_progress_bar": False, "trainer.limit_val_batches": 0, "trainer.limit_test_batches": 1}
        configs = [f"--config={name}" for name in ("mnist", *override_presets)]
        cli.main(["fit", *configs, *(f"--{flag}={value}" for flag, value in flags.items())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, required=True, help="the directory of MNIST's files")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--steps", type=int, default=1000, help="timed steps in each repeat, a multiple of 100")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    run_arguments = args.device, WARM_UP_STEPS + args.steps + 1

    images, labels = MNIST(args.root).splits.train.get_batch(torch.arange(50_000))
    data = TensorDataset((images / 255 - 0.1307) / 0.3081, labels)
    trainers = {
        "plain LightningModule": lambda: train_plain_module(data, *run_arguments),
        "`mnist` without selection": lambda: train_preset(args.root, *run_arguments, "without/selection"),
        "`mnist`": lambda: train_preset(args.root, *run_arguments),
    }
    measurements = defaultdict(list)
    for _ in range(args.repeats):
        for name, train in trainers.items():
            train()
            measurements[name].append(BatchTimer.pop_times())
    times = {name: statistics.median_low(results) for name, results in measurements.items()}

    (baseline, _), (training, waiting), (_, selecting) = times.values()
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads, median of {args.repeats}\n")
    print("| | steps/s | against plain | time spent getting batches |\n|---|--:|--:|--:|")
    for name, (step, wait) in times.items():
        print(f"| {name} | {1 / step:,.0f} | {baseline / step:.2f}x | {wait / step:.1%} |")
    trained = (training - waiting) / BATCH_SIZE
    scored = selecting / (2 * BATCH_SIZE)
    print(f"\nTraining a sample takes {trained * 1e6:.0f} µs.", end=" ")
    print(f"Making and scoring one takes {scored * 1e6:.0f} µs: {scored / trained:.2f} of that.")


if __name__ == "__main__":
    main()
