"""Test error on random labels when each photograph has three near-copies. Without a leak it is about 50%.

    python benchmarks/random_labels.py PHOTOS [--count 300] [fit flags]

The copies differ in brightness, size and JPEG quality, and their file names do not relate them. Add
`--data.group_near_duplicates false` to see the error with the leak.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import ImageEnhance

from erasing_app import cli
from erasing_app.datasets.images import open_image
from erasing_app.io.directories import find_image_files

COPY_SETTINGS = ((0.8, 320, 95), (1.0, 256, 70), (1.2, 200, 85))
"""The brightness factor, longer side and JPEG quality of each copy."""


def write_copies(sources: list[Path], root: Path, rng: np.random.Generator) -> None:
    """Write the copies of each source under random names, in the directory of one random class."""
    for source in sources:
        directory = root / rng.choice(["a", "b"])
        directory.mkdir(parents=True, exist_ok=True)
        for brightness, side, quality in COPY_SETTINGS:
            image = ImageEnhance.Brightness(open_image(source)).enhance(brightness)
            image.thumbnail((side, side))
            image.save(directory / f"{rng.bytes(8).hex()}.jpg", quality=quality)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=300, help="the number of photographs")
    args, fit_flags = parser.parse_known_args()
    rng = np.random.default_rng(0)
    paths = find_image_files(args.photos)
    with tempfile.TemporaryDirectory() as scratch:
        write_copies([paths[index] for index in rng.permutation(len(paths))[: args.count]], Path(scratch, "data"), rng)
        cli.main(["fit", "-c", "folder", "--data.root", f"{scratch}/data", "--run_dir", f"{scratch}/run", *fit_flags])


if __name__ == "__main__":
    main()
