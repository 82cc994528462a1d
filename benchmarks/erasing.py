"""Images per second of Random Erasing on one thread, beside torchvision, timm, kornia and albumentations.

All erase half of the images, with the peers' rectangle distribution and per-pixel noise, in place if they can.
kornia has only a constant fill, and it and timm take only floats. The erased fraction of pixels is printed too.
"""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from erasing_app import RandomErasing

PROBABILITY = 0.5
AREA = (0.02, 0.4)
ASPECT = (0.3, 1 / 0.3)
EraseCall = Callable[[], object]
RANDOM_ERASING = RandomErasing(PROBABILITY, AREA, ASPECT, placement="fit", aspect_law="log", inplace=True)


def create_per_image_call(erase: Callable[[Tensor], Tensor], images: Tensor) -> EraseCall:
    single_images = images.unbind()
    return lambda: [erase(image) for image in single_images]


def create_timm_call(images: Tensor) -> EraseCall | None:
    from timm.data.random_erasing import RandomErasing

    erase = RandomErasing(PROBABILITY, *AREA, *ASPECT, mode="pixel", device=images.device)
    return partial(erase, images) if images.is_floating_point() else None


def create_kornia_call(images: Tensor) -> EraseCall | None:
    from kornia.augmentation import RandomErasing

    return (
        partial(RandomErasing(AREA, ASPECT, value=1.0, p=PROBABILITY), images) if images.is_floating_point() else None
    )


def create_albumentations_call(images: Tensor) -> EraseCall | None:
    import albumentations
    import cv2

    cv2.setNumThreads(1)
    erase = albumentations.Erasing(AREA, ASPECT, fill="random", p=PROBABILITY)
    single_images = list(images.permute(0, 2, 3, 1).contiguous().cpu().numpy())
    return (lambda: [erase(image=image)["image"] for image in single_images]) if images.is_cpu else None


def create_memory_fill_call(images: Tensor) -> EraseCall:
    """Write as many contiguous bytes as erasing does, which is a lower bound on its time."""
    fraction = (
        RANDOM_ERASING.rectangle_sampler.sample_rectangles(100_000, *images.shape[2:], 0)[:, 0, 2:].prod(1).mean()
        / images[0, 0].numel()
    )
    return images.flatten()[: round(fraction * images.numel())].zero_


PEER_BUILDERS: dict[str, Callable[[Tensor], EraseCall | None]] = {
    "torchvision": partial(
        create_per_image_call, v2.RandomErasing(PROBABILITY, AREA, ASPECT, value="random", inplace=True)
    ),
    "timm": create_timm_call,
    "kornia": create_kornia_call,
    "albumentations": create_albumentations_call,
}
PROJECT_BUILDERS = {
    "erasing-app": lambda images: partial(RANDOM_ERASING, images),
    "erasing-app, one by one": partial(create_per_image_call, RANDOM_ERASING),
}
CASES = [
    (shape, dtype)
    for shape in [(128, 3, 32, 32), (64, 3, 224, 224), (16, 3, 600, 800)]
    for dtype in (torch.uint8, torch.float32)
]


def measure_call_seconds(erase: EraseCall, device: str, min_seconds: float) -> float:
    """Return the mean duration of `erase`, which is called for at least `min_seconds`."""
    synchronize = torch.get_device_module(device).synchronize
    calls = 0
    start = time.perf_counter()
    while time.perf_counter() - start < min_seconds:
        erase()
        calls += 1
    synchronize()
    return (time.perf_counter() - start) / calls


def format_erased_fraction(build: Callable[[Tensor], EraseCall | None], device: str) -> str:
    erase = build(torch.zeros(2000, 1, 32, 32, device=device))
    return f"{np.mean([(image != 0).sum().item() for image in erase()]) / 32**2:.1%}" if erase else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peers", nargs="+", choices=PEER_BUILDERS, default=list(PEER_BUILDERS))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    builders = (
        PROJECT_BUILDERS
        | {name: PEER_BUILDERS[name] for name in options.peers}
        | {"memory fill": create_memory_fill_call}
    )
    columns = []
    for shape, dtype in CASES:
        images = torch.zeros(shape, dtype=dtype, device=options.device)
        calls = {name: erase for name, build in builders.items() if (erase := build(images))}
        for erase in calls.values():
            erase()
        # The libraries are interleaved, so that varying load affects all of them.
        repeat_seconds = [
            [measure_call_seconds(erase, options.device, 0.1) for erase in calls.values()]
            for _ in range(options.repeats)
        ]
        columns.append(dict(zip(calls, len(images) / np.median(repeat_seconds, 0), strict=True)))

    def print_row(title: str, format_cell: Callable[[dict[str, float]], str], last_cell: str = "") -> None:
        print(f"| {title} |", " | ".join(map(format_cell, columns)), f"| {last_cell} |")

    headers = [f"{'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}" for shape, dtype in CASES]
    print("| thousand images/s |", " | ".join(headers), "| erased |\n|---|" + "--:|" * (len(CASES) + 1))
    for name, build in builders.items():
        fraction = "" if build is create_memory_fill_call else format_erased_fraction(build, options.device)
        print_row(name, lambda rates, name=name: f"{rates[name] / 1000:,.1f}" if name in rates else "", fraction)
    print_row(
        "ours / fastest peer",
        lambda rates: f"{rates['erasing-app'] / max(rates.get(n, 0) for n in PEER_BUILDERS):.1f}x",
    )
    print_row(
        "one by one / torchvision", lambda rates: f"{rates['erasing-app, one by one'] / rates['torchvision']:.1f}x"
    )
    print_row("memory fill / ours", lambda rates: f"{rates['memory fill'] / rates['erasing-app']:.1f}x")


if __name__ == "__main__":
    main()
