"""Samples per second of the same warp of image and mask, on one thread, beside kornia, albumentations and torchvision.

Each sample gets its own elastic field (alpha 34, sigma 4), a shift of ±3 pixels, ±5% of size, ±5° and ±10% of
brightness. Images go in and come out as uint8. benchmarks/steps.py measures how long training waits for them.
"""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial

import albumentations
import cv2
import kornia.augmentation
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from erasing_app.transforms.geometry.generation import Generation

ALPHA = 34.0
SIGMA = 4.0
WarpCall = Callable[[], object]


def create_generation_call(images: Tensor, masks: Tensor) -> WarpCall:
    return partial(Generation(ALPHA, SIGMA).move, images, masks)


def create_albumentations_call(images: Tensor, masks: Tensor, approximate: bool = False) -> WarpCall:
    transform = albumentations.Compose(
        [
            albumentations.ElasticTransform(ALPHA, SIGMA, approximate=approximate, noise_distribution="uniform", p=1),
            albumentations.Affine((0.95, 1.05), translate_px=(-3, 3), rotate=(-5, 5), keep_ratio=True, p=1),
            albumentations.MultiplicativeNoise((0.9, 1.1), p=1),
        ]
    )
    pairs = list(zip(images.permute(0, 2, 3, 1).contiguous().numpy(), masks.numpy(), strict=True))
    return lambda: [transform(image=image, mask=mask) for image, mask in pairs]


def create_torchvision_call(images: Tensor, masks: Tensor) -> WarpCall:
    """One image at a time, since a batch would share one set of random parameters."""
    shift = 3 / images.shape[-1]
    affine = v2.RandomAffine(5, (shift, shift), (0.95, 1.05), interpolation=v2.InterpolationMode.BILINEAR)
    transform = v2.Compose([v2.ElasticTransform(2 * ALPHA, SIGMA), affine, v2.ColorJitter(brightness=0.1)])
    pairs = [(tv_tensors.Image(image), tv_tensors.Mask(mask)) for image, mask in zip(images, masks, strict=True)]
    return lambda: [transform(*pair) for pair in pairs]


def create_kornia_call(images: Tensor, masks: Tensor) -> WarpCall:
    side = images.shape[-1]
    kernel = int(8 * SIGMA + 1)
    transform = kornia.augmentation.AugmentationSequential(
        kornia.augmentation.RandomElasticTransform((kernel, kernel), (SIGMA, SIGMA), (2 * ALPHA / side,) * 2, p=1),
        kornia.augmentation.RandomAffine(5, (3 / side, 3 / side), (0.95, 1.05), p=1),
        kornia.augmentation.ColorJitter(brightness=0.1, p=1),
        data_keys=["input", "mask"],
    )

    def warp() -> object:
        warped_images, warped_masks = transform(images / 255, masks[:, None].float())
        return (warped_images * 255).byte(), warped_masks.byte()

    return warp


LIBRARIES = {
    "erasing-app": create_generation_call,
    "albumentations": create_albumentations_call,
    "albumentations, `approximate`": partial(create_albumentations_call, approximate=True),
    "torchvision": create_torchvision_call,
    "kornia": create_kornia_call,
}
SHAPES = [(250, 1, 40, 40), (32, 1, 128, 128), (250, 3, 40, 40), (32, 3, 128, 128), (2, 3, 375, 500)]


def measure_rates(shape: tuple[int, ...], repeats: int) -> list[float]:
    """Return each library's best rate in samples per second. The libraries are interleaved."""
    images = torch.randint(256, shape, dtype=torch.uint8)
    warps = [build(images, (images[:, 0] > 127).byte()) for build in LIBRARIES.values()]
    best_rates = [0.0] * len(warps)
    for _ in range(repeats):
        for index, warp in enumerate(warps):
            start = time.perf_counter()
            warp()
            best_rates[index] = max(best_rates[index], len(images) / (time.perf_counter() - start))
    return best_rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    warnings.filterwarnings("ignore", module="kornia")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    columns = [measure_rates(shape, repeats) for shape in SHAPES]
    print("| samples/s |", " | ".join("x".join(map(str, shape[1:])) for shape in SHAPES), "|")
    print("|---|" + "--:|" * len(SHAPES))
    for index, name in enumerate(LIBRARIES):
        print(f"| {name} |", " | ".join(f"{column[index]:,.0f}" for column in columns), "|")
    print("| ours / fastest peer |", " | ".join(f"{column[0] / max(column[1:]):.1f}x" for column in columns), "|")


if __name__ == "__main__":
    main()
