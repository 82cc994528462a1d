"""The time of an occlusion report, compared with its forward passes alone and with a per-image DataLoader script.

    python benchmarks/occlusion.py RUN [RUN ...] [--root DIR] [--limit 1000]

All use the runs' weights, and the default occluders and levels. The script makes each occluded image once for all the
models, gets its best worker count, and only counts errors; our time includes the intervals and the page. It is timed
with the networks in stock PyTorch layers, as it would be written, and with our own faster layers.
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from copy import deepcopy
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import max_pool2d
from torch.utils.data import DataLoader, Dataset

from erasing_app import Trained, write_occlusion_report
from erasing_app.networks.layers.batch_norm import FusedBatchNormAct2d
from erasing_app.networks.layers.convolution import FastConv2d
from erasing_app.occlusion.evaluation import evaluate_occlusion
from erasing_app.occlusion.inputs import EvaluationSubset, ModelGroup
from erasing_app.occlusion.protocol import DEFAULT_LEVELS, DEFAULT_OCCLUDERS, OcclusionProtocol
from erasing_app.occlusion.results import OcclusionResult
from erasing_app.runtime.allocator import configure_allocator
from erasing_app.runtime.concurrency import get_worker_start_method
from erasing_app.runtime.devices import get_inference_batch_size
from erasing_app.structures.batch import Batch


class OccludedDataset(Dataset):
    """Every image under every condition, one at a time, in plain NumPy and Pillow."""

    def __init__(self, data: Batch, photos: np.ndarray, mean: tuple[float, ...]) -> None:
        self.images = data.images.numpy()
        self.labels = data.targets.tolist()
        self.photos = photos
        self.conditions = [("", 0.0), *product(DEFAULT_OCCLUDERS, DEFAULT_LEVELS)]
        self.constants = {"black": 0, "white": 255, "mean": np.rint(255 * np.array(mean))[:, None, None]}
        self.y, self.x = np.mgrid[: self.images.shape[2], : self.images.shape[3]]

    def __len__(self) -> int:
        return len(self.conditions) * len(self.images)

    def __getitem__(self, item: int) -> tuple[Tensor, int, int]:
        condition, index = divmod(item, len(self.images))
        name, level = self.conditions[condition]
        image = self.images[index]
        if name:
            random = np.random.default_rng(item)
            shape, fill = name.split("-")
            image = np.where(self.sample_mask(shape, level, random), self.sample_fill(fill, random), image).astype(
                np.uint8
            )
        return torch.from_numpy(image), self.labels[index], condition

    def sample_mask(self, shape: str, level: float, random: np.random.Generator) -> np.ndarray:
        height, width = self.y.shape
        if shape == "rectangle":
            area = level * height * width
            mask = np.zeros((height, width), bool)
            aspect = random.uniform(max(0.3, area / width**2), min(3.33, height**2 / area))
            rectangle_height = round((area * aspect) ** 0.5)
            rectangle_width = round((area / aspect) ** 0.5)
            top = random.integers(height - rectangle_height + 1)
            left = random.integers(width - rectangle_width + 1)
            mask[top : top + rectangle_height, left : left + rectangle_width] = True
            return mask
        if shape in ("blobs", "patches"):
            knots, resampling = (4, Image.Resampling.BICUBIC) if shape == "blobs" else (8, Image.Resampling.NEAREST)
            field = np.asarray(
                Image.fromarray(random.random((knots, knots), np.float32)).resize((width, height), resampling)
            )
        elif shape == "side":
            field = (self.y, self.x)[random.integers(2)] * (1, -1)[random.integers(2)]
        else:
            angle = random.uniform(0, np.pi)
            frequency = random.uniform(3, 6) / width
            angles = [angle] if shape == "bars" else [angle, angle + np.pi / 2]
            waves = [frequency * (self.y * np.sin(a) + self.x * np.cos(a)) + random.random() for a in angles]
            field = np.min([np.abs(wave % 1 - 0.5) for wave in waves], 0)
        mask = np.zeros(field.size, bool)
        count = round(level * field.size)
        mask[np.argpartition(field, count, axis=None)[:count]] = True
        return mask.reshape(field.shape)

    def sample_fill(self, fill: str, random: np.random.Generator) -> np.ndarray | int:
        channels, height, width = self.images.shape[1:]
        if fill == "photo":
            photo = self.photos[random.integers(len(self.photos))]
            top = random.integers(photo.shape[1] - height)
            left = random.integers(photo.shape[2] - width)
            return photo[:, top : top + height, left : left + width]
        if fill in self.constants:
            return self.constants[fill]
        return random.integers(0, 256, (channels, height, width) if fill == "noise" else (channels, 1, 1), np.uint8)


class ReferenceBatchNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        x = super().forward(max_pool2d(x, 2) if self.pool else x)
        x = x if shortcut is None else x.add_(shortcut)
        return x.relu_() if self.relu else x


def convert_to_reference_layers(network: nn.Module) -> nn.Module:
    """Return a channels-last copy of `network` that uses none of our kernels."""
    network = deepcopy(network)
    for module in network.modules():
        module.__class__ = {FastConv2d: nn.Conv2d, FusedBatchNormAct2d: ReferenceBatchNorm}.get(
            type(module), type(module)
        )
    return network


@torch.no_grad()
def run_reference_script(
    networks: list[nn.Module], data: OccludedDataset, size: int, workers: int, device: torch.device
) -> Tensor:
    error_counts = torch.zeros(len(networks), len(data.conditions), device=device)
    start = get_worker_start_method(workers)
    pinned = device.type == "cuda"
    for batch in DataLoader(data, size, num_workers=workers, multiprocessing_context=start, pin_memory=pinned):
        images, labels, conditions = (tensor.to(device, non_blocking=True) for tensor in batch)
        for counts, network in zip(error_counts, networks, strict=True):
            counts.index_add_(0, conditions, (network(images).argmax(1) != labels).float())
    return error_counts.cpu() / len(data.images)


@torch.no_grad()
def run_forward_passes(networks: list[nn.Module], images: Tensor, size: int, passes: int) -> None:
    for batch, _, network in product(images.split(size), range(passes), networks):
        scores = network(batch)
    scores.cpu()


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_peak_bytes(function: Callable[[], object]) -> int:
    """Return the peak allocation of Python and NumPy, which hold all results."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Trained, help="classification runs on the same data")
    parser.add_argument("--root", type=Path, help="the data, if it has moved")
    parser.add_argument("--limit", type=int, default=1000, help="how many test images")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--repeats", type=int, default=2, help="the minimum time is reported")
    parser.add_argument("--memory", nargs="*", type=int, default=[], help="also show the memory for these image counts")
    args = parser.parse_args()
    configure_allocator()

    first = args.runs[0]
    device = args.device
    spec = first.spec
    test = first.data(args.root).splits.test
    networks = [run.task.network.to(device) for run in args.runs]
    models = {f"model {index}": ModelGroup([network]) for index, network in enumerate(networks)}
    protocol = OcclusionProtocol.create_occlusion_protocol((spec.channels, *spec.size), spec.mean)
    size = get_inference_batch_size(*spec.size, device)
    data = test.get_batch(torch.from_numpy(protocol.sample_indices(len(test), args.limit)))
    passes = 1 + len(protocol.conditions)

    def create_report(count: int, models: dict[str, ModelGroup] = models) -> OcclusionResult:
        images = EvaluationSubset(test.get_batch, np.arange(count) % len(test), count)
        result = evaluate_occlusion(
            models,
            images,
            OcclusionProtocol.create_occlusion_protocol((spec.channels, *spec.size), spec.mean),
            first.task.scorer,
        )
        with tempfile.TemporaryDirectory() as directory:
            write_occlusion_report(result, directory)
        return result

    def create_script_call(networks: list[nn.Module], batch: Batch, workers: int) -> Callable[[], Tensor]:
        return lambda: run_reference_script(
            networks, OccludedDataset(batch, protocol.fill_resources.photos, spec.mean), size, workers, device
        )

    create_report(4)  # Numba compiles on a machine's first run, and keeps the result.
    reference_networks = [convert_to_reference_layers(network) for network in networks]
    small_batch = data.select_samples(slice(32))
    create_script_call(reference_networks, small_batch.select_samples(slice(4)), 0)()
    workers = min(args.workers, key=lambda n: measure_seconds(create_script_call(reference_networks, small_batch, n)))
    functions = {
        "bare forward passes": lambda: run_forward_passes(networks, data.images.to(device), size, passes),
        "our report": lambda: create_report(len(data.images)),
        f"per-image script, workers: {workers}": create_script_call(reference_networks, data, workers),
        "the same with our layers": create_script_call(networks, data, workers),
    }
    times = np.min([[measure_seconds(function) for function in functions.values()] for _ in range(args.repeats)], 0)
    print(f"{len(networks)} x {first.task.arch}, {len(data.images):,} images x {passes} views, {device}\n")
    print("| | seconds | against the bare passes | against our report |\n|---|--:|--:|--:|")
    for name, elapsed in zip(functions, times, strict=True):
        print(f"| {name} | {elapsed:.1f} | {elapsed / times[0]:.2f}x | {elapsed / times[1]:.2f}x |")

    # The stored results do not depend on the network, so a linear one is used.
    linear = nn.Sequential(networks[0][0], nn.Flatten(), nn.LazyLinear(len(spec.classes))).to(device)
    for count in args.memory:
        peak = measure_peak_bytes(lambda count=count: create_report(count, {"model": ModelGroup([linear])}))
        print(f"{count:,} images: {peak / 1e6:.1f} MB at the peak")


if __name__ == "__main__":
    main()
