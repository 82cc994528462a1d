"""Reading of user-provided cutouts and backgrounds."""

from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor

from erasing_app.datasets.images import open_image
from erasing_app.datasets.preprocessing import convert_to_tensor
from erasing_app.errors import check_argument
from erasing_app.io.directories import find_image_files

MASK_SUFFIX = "_mask"
OBJECT_SIZE_FRACTION = 0.85
"""The fraction of the image side that an object spans. The rest allows for translation."""


class Cutouts(NamedTuple):
    """uint8 RGBA images (N,4,S,S) with straight alpha, their labels (N,), and the class names."""

    images: Tensor
    labels: Tensor
    classes: tuple[str, ...]


def read_cutouts(directory: Path, side: int) -> Cutouts:
    """Read the objects in `directory`, each centered in a square of size `side` with its aspect ratio preserved.

    An object is an image with transparency, or NAME.jpg with NAME_mask.png (any extensions), where black is background.
    Each subdirectory is a class. Objects directly in `directory` form a class with its name.
    """
    mask_by_object = list_cutouts(directory)
    object_paths = list(mask_by_object)
    names = [
        directory.resolve().name if path.parent == directory else path.relative_to(directory).parts[0]
        for path in object_paths
    ]
    classes = tuple(sorted(set(names)))
    images = [_center_in_square(_read_cutout(path, mask_path), side) for path, mask_path in mask_by_object.items()]
    return Cutouts(torch.stack(images), torch.tensor([classes.index(name) for name in names]), classes)


def list_cutouts(directory: Path) -> dict[Path, Path | None]:
    """Map each object's image file to its mask file, if it has one, in the order of `read_cutouts`."""
    check_argument(directory.is_dir(), f"{directory} is not a directory. Specify the directory of the cutouts.")
    paths = find_image_files(directory)
    mask_by_stem = {path.with_suffix(""): path for path in paths if path.stem.endswith(MASK_SUFFIX)}
    object_paths = [path for path in paths if not path.stem.endswith(MASK_SUFFIX)]
    check_argument(object_paths, f"{directory} contains only masks. Add a NAME.jpg for each NAME{MASK_SUFFIX}.png.")
    return {path: mask_by_stem.get(path.with_name(path.stem + MASK_SUFFIX)) for path in object_paths}


def read_backgrounds(directory: Path, side: int, crop_count: int = 1) -> Tensor:
    """Return uint8 RGB crops (N,crop_count,3,side,side) of each image: the center, then smaller random crops."""
    generator = torch.Generator().manual_seed(0)
    crops = []
    for path in find_image_files(directory):
        image = open_image(path, shorter=3 * side)
        image = image.reduce(max(1, min(image.size) // (3 * side)))
        crops.append(convert_to_tensor(ImageOps.fit(image, (side, side))))
        for zoom, x_quantile, y_quantile in torch.rand(crop_count - 1, 3, generator=generator).tolist():
            length = min(image.size) / 3**zoom
            left = x_quantile * (image.width - length)
            top = y_quantile * (image.height - length)
            crops.append(convert_to_tensor(image.resize((side, side), box=(left, top, left + length, top + length))))
    return torch.stack(crops).unflatten(0, (-1, crop_count))


def _read_cutout(path: Path, mask_path: Path | None) -> Image.Image:
    image = open_image(path, "RGBA")
    if mask_path is None:
        check_argument(
            convert_to_tensor(image.getchannel("A")).min() < 255,
            f"{path} has no transparency and no mask. Save it as RGBA, or add {path.stem}{MASK_SUFFIX}.png.",
        )
    else:
        mask = open_image(mask_path, "RGBA")
        check_argument(
            mask.size == image.size,
            f"{mask_path} is {mask.width}x{mask.height}, but its image is {image.width}x{image.height}. Resize it.",
        )
        values = convert_to_tensor(mask).float()
        intensity = values[:3].amax(0) * values[3]
        # Dividing by the maximum makes masks of 0 and 1 equivalent to masks of 0 and 255.
        image.putalpha(Image.fromarray((255 * intensity / intensity.max().clamp(min=1)).round().byte().numpy()))
    box = image.getbbox()
    check_argument(box, f"{mask_path or path} contains no object: every pixel is background. Fix or remove it.")
    return image.crop(box)


def _center_in_square(image: Image.Image, side: int) -> Tensor:
    width, height = (max(1, round(length * OBJECT_SIZE_FRACTION * side / max(image.size))) for length in image.size)
    square = Image.new("RGBA", (side, side))
    square.paste(image.resize((width, height)), ((side - width) // 2, (side - height) // 2))
    return convert_to_tensor(square)
