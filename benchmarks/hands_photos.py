"""Score hand models on photographs through `predict`: unchanged, and degraded.

    python benchmarks/hands_photos.py runs/hands --photos hands-photos --backgrounds photos --out runs/harder

The photographs, in directories 0 to 5, must have plain backgrounds. Each hand is cut out by its color,
shrunk, rotated and pasted on a background. It is then also backlit, or put in a frame that is not square.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage

from erasing_app.cli import main as erasing_app
from erasing_app.datasets.images import open_image
from erasing_app.io.directories import find_image_files

SIDE = 128
ASPECT_RATIOS = {"cluttered": [1], "backlit": [1], "not-square": [4 / 3, 4 / 3, 16 / 9, 3 / 4]}
"""The aspect ratios, width over height, of each degraded set."""


def extract_hand(photo: Image.Image) -> Image.Image:
    """Return the largest region that is much warmer than a gray wall as RGBA, with the arm extended down."""
    pixels = np.asarray(photo).astype(float)
    warmth = ndimage.gaussian_filter((pixels[..., 0] - pixels[..., 2]) / (pixels.mean(2) + 20), 0.5)
    border_warmth = np.median(np.concatenate([warmth[:5], warmth[:, :5].T, warmth[:, -5:].T], 1))
    background_warmth = max(border_warmth, np.median(warmth[pixels.mean(2) > np.quantile(pixels.mean(2), 0.8)]))
    is_warm = warmth > background_warmth + 0.33 * (np.quantile(warmth, 0.93) - background_warmth)
    patches, _ = ndimage.label(is_warm)
    hand = ndimage.binary_fill_holes(patches == 1 + np.bincount(patches.ravel())[1:].argmax())
    holes, _ = ndimage.label(hand & ~is_warm)
    for hole in range(1, holes.max() + 1):  # The wall seen through an O is bright; a crease or a nail is not.
        hand[holes == hole] = pixels[holes == hole].mean() < 1.15 * pixels[hand].mean()
    rgba = np.dstack([pixels, 255 * ndimage.gaussian_filter(hand.astype(float), 0.5)]).astype(np.uint8)
    return Image.fromarray(np.pad(rgba[:-2], ((0, photo.height), (0, 0), (0, 0)), "edge"))


def composite_hand(
    hand: Image.Image, background: Image.Image, aspect: float, backlit: bool, rng: np.random.Generator
) -> Image.Image:
    """Paste `hand` on a crop of `background`, with the noise and blur of a low-quality webcam."""
    size = np.round(SIDE * np.array([max(aspect, 1), max(1 / aspect, 1)])).astype(int)
    view = size / size.max() * min(background.size) * rng.uniform(0.4, 1)
    corner = rng.random(2) * (background.size - view)
    background_pixels = np.asarray(background.resize(tuple(size), box=(*corner, *(corner + view)))) / 255
    side = round(SIDE * rng.uniform(0.65, 1.05))
    left, top = (rng.uniform(0.1, 0.9, 2) * (size - side)).astype(int).tolist()
    layer = Image.new("RGBA", (int(size[0]), 2 * int(size[1])))
    layer.paste(hand.resize((side, 2 * side)), (left, top))
    layer = layer.rotate(rng.uniform(-20, 20), Image.Resampling.BICUBIC, center=(left + side / 2, top + side / 2))
    foreground_pixels, alpha = np.split(np.asarray(layer)[: size[1]] / 255, [3], 2)
    if backlit:
        foreground_pixels = foreground_pixels * rng.uniform(0.15, 0.5) + rng.uniform(0, 0.1)
        background_pixels = background_pixels ** rng.uniform(0.45, 0.9)
    image = (alpha * foreground_pixels + (1 - alpha) * background_pixels) * rng.normal(1, 0.07, 3) + rng.normal(
        0, 0.02, foreground_pixels.shape
    )
    blur = ImageFilter.GaussianBlur(rng.uniform(0, 1.2))
    return Image.fromarray((255 * image.clip(0, 1)).astype(np.uint8)).filter(blur)


def write_degraded_sets(photos: Path, backgrounds: Path, out: Path) -> None:
    background_images = [open_image(path) for path in find_image_files(backgrounds)]
    rng = np.random.default_rng(0)
    for path in find_image_files(photos):
        hand = extract_hand(open_image(path).resize((100, 100)))
        for name, aspects in ASPECT_RATIOS.items():
            directory = out / name / path.parent.name
            directory.mkdir(parents=True, exist_ok=True)
            image = composite_hand(
                hand,
                background_images[rng.integers(len(background_images))],
                rng.choice(aspects),
                name == "backlit",
                rng,
            )
            image.save(directory / f"{path.stem}.jpg", quality=70)


def compute_accuracy(run: Path, images: Path, csv_path: Path) -> float:
    erasing_app(["predict", "--ckpt_path", str(run), "--images", str(images), "--out", str(csv_path)])
    with csv_path.open(encoding="utf-8-sig", newline="") as file:
        return float(np.mean([Path(row["path"]).parent.name == row["label"] for row in csv.DictReader(file)]))


def main(runs: list[Path], photos: Path, backgrounds: Path, out: Path) -> None:
    """Print each run's accuracy on each set."""
    write_degraded_sets(photos, backgrounds, out)
    directories = {"plain": photos} | {name: out / name for name in ASPECT_RATIOS}
    accuracies = {
        run: [compute_accuracy(run, images, out / f"{name}.csv") for name, images in directories.items()]
        for run in runs
    }
    for run, row in accuracies.items():
        print(run, *(f"{name} {accuracy:.1%}" for name, accuracy in zip(directories, row, strict=True)), sep="  ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", help="run directories")
    parser.add_argument(
        "--photos", type=Path, required=True, help="hands in front of a plain wall, in directories 0 to 5"
    )
    parser.add_argument("--backgrounds", type=Path, required=True, help="any photographs")
    parser.add_argument("--out", type=Path, required=True, help="the directory for the degraded sets and the labels")
    main(**vars(parser.parse_args()))
