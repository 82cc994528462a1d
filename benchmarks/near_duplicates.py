"""Recall and false groups of near-duplicate detection. Thresholds are chosen on `--part calibration`.

python benchmarks/near_duplicates.py --trashnet DIR --pets DIR --frames DIR --roboflow DIR --sheets OUTPUT_DIRECTORY
"""

import argparse
import io
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from erasing_app.datasets.indexing.inspection import inspect_files, inspect_image
from erasing_app.datasets.near_duplicates.matching import find_near_duplicates, get_source_name, group_near_duplicates

TILE_SIZE = 96
SHEET_COLUMNS = 16
SHEET_ROWS = 12


def crop_image(image: Image.Image, fraction: float, rng: np.random.Generator) -> Image.Image:
    left, top = rng.uniform(0, fraction, 2)
    return image.crop(tuple(np.array([left, top, left + 1 - fraction, top + 1 - fraction]) * (image.size * 2)))


def add_noise(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    pixels = np.array(image)
    is_replaced = rng.random(pixels.shape[:2]) < 0.02
    pixels[is_replaced] = rng.choice([0, 255], (is_replaced.sum(), 1))
    return Image.fromarray(pixels)


def shift_hue(image: Image.Image) -> Image.Image:
    hue, saturation, value = image.convert("HSV").split()
    return Image.merge("HSV", (hue.point(lambda level: (level + 18) % 256), saturation, value)).convert("RGB")


def compress_image(image: Image.Image, quality: int) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def augment_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Augment as Roboflow does: flip, crop up to 20%, rotate up to 15 degrees, brightness, noise, stretch."""
    image = crop_image(ImageOps.mirror(image) if rng.random() < 0.5 else image, rng.uniform(0, 0.2), rng)
    image = image.resize((320, 320)).rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
    return add_noise(ImageEnhance.Brightness(image).enhance(rng.uniform(0.8, 1.2)), rng)


TRANSFORMS = {
    "JPEG quality 30": lambda image, rng: compress_image(image, 30),
    "half size": lambda image, rng: image.resize((image.width // 2, image.height // 2)),
    "64x64": lambda image, rng: image.resize((64, 64)),
    "stretched to 416x416": lambda image, rng: image.resize((416, 416)),
    "brightness 0.7": lambda image, rng: ImageEnhance.Brightness(image).enhance(0.7),
    "brightness 1.25": lambda image, rng: ImageEnhance.Brightness(image).enhance(1.25),
    "gamma 0.6": lambda image, rng: image.point(lambda level: round(255 * (level / 255) ** 0.6)),
    "grayscale": lambda image, rng: image.convert("L"),
    "hue 25 degrees": lambda image, rng: shift_hue(image),
    "channels swapped": lambda image, rng: Image.merge("RGB", image.split()[::-1]),
    "blur": lambda image, rng: image.filter(ImageFilter.GaussianBlur(2)),
    "2% noise": add_noise,
    "flip": lambda image, rng: ImageOps.mirror(image),
    "rotation 90": lambda image, rng: image.transpose(Image.Transpose.ROTATE_90),
    "rotation 5": lambda image, rng: image.rotate(5, Image.Resampling.BILINEAR),
    "rotation 10": lambda image, rng: image.rotate(-10, Image.Resampling.BILINEAR),
    "crop 3%": lambda image, rng: crop_image(image, 0.03, rng),
    "crop 10%": lambda image, rng: crop_image(image, 0.1, rng),
    "crop 20%": lambda image, rng: crop_image(image, 0.2, rng),
    "Roboflow augmentation": augment_image,
}


def read_signatures(root: Path) -> dict[str, str]:
    paths = sorted(path for path in root.rglob("*") if path.suffix.lower() in (".jpg", ".png"))
    results = inspect_files(root, [path.relative_to(root).as_posix() for path in paths], inspect_image)
    return {name: facts["signature"] for name, facts in results.items() if "signature" in facts}


def select_part(signatures: dict[str, str], part: str) -> dict[str, str]:
    """Select by the CRC-32 of the name: one third is for calibration, the rest is held out."""
    return {
        name: signature
        for name, signature in signatures.items()
        if part == "all" or (zlib.crc32(name.encode()) % 3 == 0) == (part == "calibration")
    }


def list_groups(signatures: dict[str, str]) -> list[list[str]]:
    members = defaultdict(list)
    for name, group in zip(signatures, group_near_duplicates([*signatures.values()], [*signatures]), strict=True):
        members[group].append(name)
    return list(members.values())


def write_sheets(root: Path, groups: list[list[str]], prefix: Path) -> None:
    tiles = [(index, name) for index, group in enumerate(groups) for name in group]
    capacity = SHEET_COLUMNS * SHEET_ROWS
    for start in range(0, len(tiles), capacity):
        sheet = Image.new("RGB", (SHEET_COLUMNS * TILE_SIZE, SHEET_ROWS * TILE_SIZE))
        for position, (index, name) in enumerate(tiles[start : start + capacity]):
            tile = Image.open(root / name).convert("RGB").resize((TILE_SIZE, TILE_SIZE))
            ImageDraw.Draw(tile).text((2, 2), str(index), "yellow", stroke_width=2, stroke_fill="black", font_size=13)
            sheet.paste(tile, (position % SHEET_COLUMNS * TILE_SIZE, position // SHEET_COLUMNS * TILE_SIZE))
        sheet.save(f"{prefix}-{start // capacity}.png")


def write_copies(root: Path, names: list[str], output_directory: Path) -> dict[str, list[str]]:
    """Return the signatures of each transform's copies of `names`."""
    rng = np.random.default_rng(0)
    signatures = defaultdict(list)
    for name in names:
        image = Image.open(root / name).convert("RGB")
        for title, transform in TRANSFORMS.items():
            transform(image, rng).save(path := output_directory / "copy.jpg", quality=85)
            signatures[title].append(inspect_image(path)["signature"])
    return signatures


def report_recall(root: Path, signatures: dict[str, str], sample_count: int) -> None:
    """Print the fraction of copies that share a group with their original, among all images of `signatures`."""
    names = list(signatures)
    indices = np.random.default_rng(0).permutation(len(names))[:sample_count]
    with tempfile.TemporaryDirectory() as directory:
        copies = write_copies(root, [names[index] for index in indices], Path(directory))
    roboflow_names = [f"{name.replace('.', '_')}.rf.0.jpg" for name in names]
    copy_names = [roboflow_names[index].replace(".rf.0", ".rf.1") for index in indices]
    cases = [(title, copies[title], None) for title in copies]
    cases.append(("Roboflow augmentation, .rf. names", copies["Roboflow augmentation"], roboflow_names + copy_names))
    for title, copy_signatures, case_names in cases:
        groups = group_near_duplicates([*signatures.values(), *copy_signatures], case_names)
        print(f"  {title:28} {np.mean(groups[indices] == groups[len(names) :]):.1%}")


def report_frames(signatures: dict[str, str]) -> None:
    names = list(signatures)
    values = list(signatures.values())
    for title, frame_names in (("with names", names), ("without names", None)):
        groups = group_near_duplicates(values, frame_names)
        sizes = np.bincount(groups)
        is_held_out = np.isin(groups, np.random.default_rng(0).permutation(len(sizes))[: max(1, len(sizes) * 3 // 10)])
        sides = [np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)]
        side_names = [[names[index] for index in side] if frame_names else None for side in sides]
        matches = find_near_duplicates(*([values[index] for index in side] for side in sides), *side_names)
        gap = np.abs(sides[0][matches < 0, None] - sides[1]).min(initial=len(names))
        print(
            f"frames {title}: {len(names)} in {len(sizes)} groups, the largest of {sizes.max()}; "
            f"{np.mean(groups[1:] == groups[:-1]):.1%} of neighbours share a group; with {len(sides[1])} held out, "
            f"{np.sum(matches >= 0)} training frames are dropped and the nearest remaining one is {gap} frames away"
        )


def report_roboflow(export: dict[str, str], originals: dict[str, str]) -> None:
    """Match an export against its originals by pixels alone, and check the result by the names."""
    matches = find_near_duplicates(list(export.values()), list(originals.values()))
    sources = [Path(name).name.replace(".", "_") for name in originals]
    correct = [
        match >= 0 and sources[match] == get_source_name(name) for name, match in zip(export, matches, strict=True)
    ]
    print(f"Roboflow export: {len(export)} images, {np.sum(matches >= 0)} matched, {sum(correct)} to their own source")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--trashnet", "--pets", "--frames", "--roboflow", "--sheets"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--part", choices=("calibration", "held-out", "all"), default="held-out")
    parser.add_argument("--sample_count", type=int, default=200, help="originals per data set for recall")
    options = parser.parse_args()
    options.sheets.mkdir(parents=True, exist_ok=True)
    for title, root in (("trashnet", options.trashnet), ("pets", options.pets)):
        signatures = select_part(read_signatures(root), options.part)
        groups = [group for group in list_groups(signatures) if len(group) > 1]
        largest = max(map(len, groups), default=1)
        print(
            f"{title}: {sum(map(len, groups))} of {len(signatures)} in {len(groups)} groups, the largest of {largest}"
        )
        write_sheets(root, groups, options.sheets / title)
        if options.sample_count:
            report_recall(root, signatures, options.sample_count)
    report_frames(read_signatures(options.frames))
    report_roboflow(read_signatures(options.roboflow), read_signatures(options.trashnet))


if __name__ == "__main__":
    main()
