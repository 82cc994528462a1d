"""The usual script: ResNet-20 on Fashion-MNIST or CIFAR-10 from stock layers, torchvision transforms and a DataLoader.

It shares no code with the package. It prints its worker count, images/s and test error as JSON.
"""

import argparse
import gzip
import json
import time
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

WARM_UP_STEPS = 5


def load_fashion_mnist(root: Path, train: bool) -> tuple[np.ndarray, np.ndarray]:
    """Read the four gzipped files, at any depth under `root`."""
    part = "train" if train else "t10k"
    images, labels = (
        np.frombuffer(gzip.decompress(next(root.rglob(f"{part}-{name}-ubyte.gz")).read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 28, 28), labels[8:]


def load_cifar10(root: Path, train: bool) -> tuple[np.ndarray, np.ndarray]:
    """Read torchvision's directory, or the images in train/ and test/."""
    if (root / datasets.CIFAR10.base_folder).exists():
        data = datasets.CIFAR10(root, train)
        return data.data, np.array(data.targets)
    data = datasets.ImageFolder(root / ("train" if train else "test"), np.asarray)
    return np.stack([image for image, _ in data]), np.array(data.targets)


# Each set's reader, side, mean and standard deviation.
DATASETS = {
    "fashion-mnist": (load_fashion_mnist, 28, (0.1307,), (0.3081,)),
    "cifar10": (load_cifar10, 32, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
}


class InMemoryDataset(Dataset):
    """Arrays that are converted to PIL images, as in torchvision's small datasets."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, transform: transforms.Compose) -> None:
        self.images = images
        self.labels = labels
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        out = self.body(x)
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


def build_resnet20(channels: int = 1) -> nn.Module:
    layers = [nn.Conv2d(channels, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]
    for inputs, outputs, stride in ((16, 16, 1), (16, 32, 2), (32, 64, 2)):
        layers += [
            ResidualBlock(inputs, outputs, stride),
            ResidualBlock(outputs, outputs, 1),
            ResidualBlock(outputs, outputs, 1),
        ]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return network


def train_network(network: nn.Module, data: Dataset, steps: int, workers: int, device: str, bf16: bool) -> float:
    """Train `network`, and return its images per second after the warm-up steps."""
    loader = DataLoader(
        data, 128, shuffle=True, num_workers=workers, pin_memory=device != "cpu", persistent_workers=workers > 0
    )
    network.to(device)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [steps // 2, steps * 3 // 4])
    end_times = []
    for images, labels in islice(chain.from_iterable(repeat(loader)), steps):
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            loss = F.cross_entropy(network(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        loss.item()
        end_times.append(time.perf_counter())
    timed = end_times[WARM_UP_STEPS:]
    return 128 * (len(timed) - 1) / (timed[-1] - timed[0])


@torch.no_grad()
def compute_error(network: nn.Module, data: InMemoryDataset, device: str) -> float:
    network.eval()
    return sum((network(x.to(device)).argmax(1).cpu() != y).sum().item() for x, y in DataLoader(data, 100)) / len(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--set", choices=DATASETS, default="fashion-mnist")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--workers", type=int, nargs="+", default=[0], help="the fastest in a short trial is used")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()

    read, side, mean, std = DATASETS[args.set]
    to_tensor = [transforms.ToTensor(), transforms.Normalize(mean, std)]
    erase = transforms.RandomErasing(0.5, (0.02, 0.4), (0.3, 3.33))
    augment = [transforms.RandomCrop(side, 4), transforms.RandomHorizontalFlip(), *to_tensor, erase]
    data = InMemoryDataset(*read(args.root, True), transforms.Compose(augment))
    test = InMemoryDataset(*read(args.root, False), transforms.Compose(to_tensor))
    # A trial must outlast the batches that the workers have prefetched.
    workers = args.workers[0]
    if len(args.workers) > 1:
        trials = {
            n: train_network(build_resnet20(len(mean)), data, max(20, 8 * n), n, args.device, args.bf16)
            for n in args.workers
        }
        workers = max(trials, key=trials.get)
    torch.manual_seed(args.seed)
    network = build_resnet20(len(mean))
    speed = train_network(network, data, args.steps, workers, args.device, args.bf16)
    print(
        json.dumps({"workers": workers, "images_per_second": speed, "error": compute_error(network, test, args.device)})
    )


if __name__ == "__main__":
    main()
