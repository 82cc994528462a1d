"""Time and memory to index a tree of ImageNet's 1.28 million names, the first time and the second.

python benchmarks/indexing.py SCRATCH    # the tree is made in that directory, of hard links, and removed
python benchmarks/indexing.py SCRATCH --images 100000 --baseline CHECKOUT

The second form writes distinct images and times `Folder(root).splits` with a cold cache: inspection, signatures,
grouping and the search for copies across splits. It runs the code in CHECKOUT on the same tree for comparison.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

IMAGENET_PROGRAM = """
import pathlib, resource, sys, time
from erasing_app.datamodules import ImageNet
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
start, before = time.perf_counter(), peak()
data = ImageNet(root=pathlib.Path(sys.argv[1]), batch_size=8, package_size=8)
next(iter(data.create_package_loader()))
print(f"{data.format_summary()}: {time.perf_counter() - start:.1f} s to the first batch, "
      f"{peak():.0f} MB at the peak, of which imports {before:.0f}")
"""

DIRECTORY_PROGRAM = """
import pathlib, sys, time
from erasing_app.datamodules import Folder
wall_start = time.perf_counter()
cpu_start = time.process_time()
Folder(root=pathlib.Path(sys.argv[1])).splits
print(f"{pathlib.Path.cwd()}: {time.perf_counter() - wall_start:.1f} s, {time.process_time() - cpu_start:.1f} s of CPU")
"""


def write_images(root: Path, image_count: int, width: int, height: int, class_count: int = 10) -> None:
    """Write distinct JPEG files with detail at several scales, like photographs."""
    rng = np.random.default_rng(0)
    for index in range(image_count):
        coarse, fine = (
            Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize((width, height)) for side in (5, 48)
        )
        directory = root / f"class{index % class_count}"
        directory.mkdir(parents=True, exist_ok=True)
        Image.blend(coarse, fine, 0.3).save(directory / f"{index:06}.jpg", quality=90)


def time_directory(root: Path, checkouts: list[Path], repeat_count: int) -> None:
    """Index `root` with the code of each checkout in turn, each time with an empty cache."""
    for checkout in checkouts * repeat_count:
        with tempfile.TemporaryDirectory(dir=root.parent) as cache:
            command = [sys.executable, "-c", DIRECTORY_PROGRAM, root]
            subprocess.run(command, check=True, cwd=checkout, env=os.environ | {"ERASING_APP_CACHE": cache})


def write_imagenet_tree(root: Path, count: int, classes: int = 1000) -> None:
    for class_index in range(classes):
        name = f"n{class_index:08}"
        for split, total in (("train", count), ("val", 50_000)):
            directory = root / split / name
            directory.mkdir(parents=True)
            Image.new("RGB", (64, 48)).save(first := f"{directory}/{name}_first.JPEG")
            for index in range(1, len(range(class_index, total, classes))):
                os.link(first, f"{directory}/{name}_{index}.JPEG")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--count", type=int, default=1_281_167)
    parser.add_argument("--images", type=int, help="time a directory of this many distinct images instead")
    parser.add_argument("--size", type=int, nargs=2, default=(320, 240), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--baseline", type=Path, help="another checkout, to time on the same images")
    parser.add_argument("--repeat_count", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        if options.images:
            write_images(root := Path(scratch, "images").resolve(), options.images, *options.size)
            checkouts = [options.baseline] if options.baseline else []
            time_directory(root, [*checkouts, Path(__file__).resolve().parents[1]], options.repeat_count)
            return
        write_imagenet_tree(Path(scratch, "imagenet"), options.count)
        for _ in range(2):
            command = [sys.executable, "-c", IMAGENET_PROGRAM, f"{scratch}/imagenet"]
            subprocess.run(command, check=True, env=os.environ | {"ERASING_APP_CACHE": f"{scratch}/cache"})


if __name__ == "__main__":
    main()
