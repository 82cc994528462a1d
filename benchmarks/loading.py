"""Augmented 224-pixel training batches from JPEG files, against torchvision's ImageFolder with the same workers;
and `predict` against the usual loop over files in timm's own pipeline.

python benchmarks/loading.py PHOTOS    # a directory of ImageNet-sized JPEGs; the 12-megapixel ones are made from them
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from erasing_app import Packages, RandomErasing
from erasing_app.datasets.filename_array import FilenameArray
from erasing_app.datasets.image_files import ImageFileDataset
from erasing_app.datasets.images import open_image
from erasing_app.io.directories import find_image_files
from erasing_app.runtime.allocator import configure_allocator
from erasing_app.runtime.concurrency import get_worker_start_method
from erasing_app.structures.spec import Spec
from erasing_app.transforms.geometry.crop_flip import Flip
from erasing_app.transforms.geometry.resized_crop import ResizedCropSampler

SPEC = Spec(("a",), 3, (224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.875)
# Each runs in its own process, and prints its duration after its imports.
PROGRAMS = {
    "the usual loop": """
import csv, pathlib, sys, time, timm, torch, PIL.Image
start, (arch, directory, out) = time.perf_counter(), sys.argv[1:]
model, names = timm.create_model(arch, pretrained=True).eval(), timm.data.ImageNetInfo().label_names()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
with open(out, "w") as file, torch.inference_mode():
    csv.writer(file).writerow(["path", "label"])
    for path in pathlib.Path(directory).iterdir():
        logits = model(transform(PIL.Image.open(path).convert("RGB"))[None])
        csv.writer(file).writerow([path, names[logits.argmax()]])
print(time.perf_counter() - start)
""",
    "predict": """
import sys, time, timm, erasing_app.commands.predict as predict
start, (arch, directory, out) = time.perf_counter(), sys.argv[1:]
predict.main(["--ckpt_path", arch, "--images", directory, "--out", out])
print(time.perf_counter() - start)
""",
}


def link_images(directory: Path, sources: list[Path], count: int) -> Path:
    (directory / "a").mkdir(parents=True)
    for index, source in enumerate(islice(cycle(sources), count)):
        (directory / "a" / f"{index}.jpg").symlink_to(source.absolute())
    return directory


def write_large_jpeg(source: Path, target: Path) -> Path:
    """Write a 4000x3000 JPEG, with enough noise to have the file size of a phone's photograph."""
    pixels = np.asarray(open_image(source).resize((4000, 3000)))
    noise = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(target, quality=90)
    return target


def measure_rate(batches: Iterable) -> float:
    start = time.perf_counter()
    return sum(len(images) for images, _ in batches) / (time.perf_counter() - start)


def measure_image_folder(root: Path, batch_size: int, worker_count: int, use_floats: bool) -> float:
    conversions = (
        [transforms.ToTensor(), transforms.Normalize(SPEC.mean, SPEC.std)] if use_floats else [transforms.PILToTensor()]
    )
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *conversions]
    data = datasets.ImageFolder(root, transforms.Compose([*steps, transforms.RandomErasing(inplace=True)]))
    return measure_rate(
        DataLoader(
            data,
            batch_size,
            shuffle=True,
            num_workers=worker_count,
            multiprocessing_context=get_worker_start_method(worker_count),
        )
    )


def measure_package_loader(root: Path, batch_size: int, worker_count: int, cache_gb: float, passes: int) -> list[float]:
    names = FilenameArray.from_names(str(path.relative_to(root)) for path in find_image_files(root))
    dataset = ImageFileDataset(
        root, names, torch.zeros(len(names), dtype=torch.int64), SPEC, ResizedCropSampler(0.08), cache_gb
    )
    erasing = RandomErasing(inplace=True)
    geometry = {"flip": Flip()}
    erasing(dataset.get_batch(torch.arange(2)).images)  # compiles
    rates = []
    for seed in range(passes):
        # Each pass has its own loader, so that it gets no batch that the previous pass prefetched.
        loader = Packages(
            dataset,
            batch_size=batch_size,
            size=batch_size,
            erasing=erasing,
            geometry=geometry,
            num_workers=worker_count,
            seed=seed,
        )
        rates.append(measure_rate(loader))
        loader.close()
    return rates


def benchmark_training(photos: list[Path], worker_count: int, scratch: Path) -> None:
    configure_allocator()
    torch.set_num_threads(1)
    print(f"Training images/s with {worker_count} workers, and the ratio to ImageFolder with floats.\n")
    print("| JPEGs | ImageFolder, floats | ImageFolder, uint8 | ours, no cache | first pass | second | later |")
    print("|---|---|---|---|---|---|---|")
    large = [write_large_jpeg(photo, scratch / f"{index}.jpg") for index, photo in enumerate(photos[:4])]
    for title, sources, count, batch_size in (("ImageNet-sized", photos, 2048, 32), ("12 megapixels", large, 96, 8)):
        root = link_images(scratch / title, sources, count)
        size = np.mean([len(source.read_bytes()) for source in sources]) / 1000
        rates = [measure_image_folder(root, batch_size, worker_count, use_floats) for use_floats in (True, False)]
        rates += measure_package_loader(root, batch_size, worker_count, 0, 1) + measure_package_loader(
            root, batch_size, worker_count, 16, 3
        )
        print(
            f"| {title}, {size:,.0f} kB |", " | ".join(f"{rate:,.0f} ({rate / rates[0]:.1f}x)" for rate in rates), "|"
        )


def benchmark_prediction(photos: list[Path], arch: str, scratch: Path) -> None:
    directory = link_images(scratch / "predict", photos, len(photos)) / "a"
    print(f"\nSeconds to label {len(photos):,} photographs with {arch}.\n")
    print("| | after imports | whole process | same labels as the usual loop |\n|---|---|---|---|")
    labels = []
    for title, program in PROGRAMS.items():
        start = time.perf_counter()
        out = scratch / f"labels-{len(labels)}.csv"
        process = subprocess.run(
            [sys.executable, "-c", program, arch, directory, out], check=True, stdout=subprocess.PIPE
        )
        process_seconds = time.perf_counter() - start
        prediction_seconds = float(process.stdout.split()[-1])
        with out.open() as file:
            labels.append({row["path"]: row["label"] for row in csv.DictReader(file)})
        agreement_count = sum(labels[-1][path] == label for path, label in labels[0].items())
        print(f"| {title} | {prediction_seconds:.1f} | {process_seconds:.1f} | {agreement_count:,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", choices=["training", "predict"])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--arch", default="mobilenetv3_large_100.ra_in1k")
    options = parser.parse_args()
    photos = find_image_files(options.photos)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ERASING_APP_CACHE"] = f"{scratch}/cache"
        if options.only != "predict":
            benchmark_training(photos, options.workers, Path(scratch))
        if options.only != "training":
            benchmark_prediction(photos, options.arch, Path(scratch))


if __name__ == "__main__":
    main()
