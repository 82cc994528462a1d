"""Resize, crop and letterbox a decoded image into a network input."""

import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from erasing_app.datasets.images import ORIGINAL_SIZE_KEY, convert_image_mode, open_image, reduce_bit_depth
from erasing_app.structures.spec import Spec
from erasing_app.transforms.letterbox import PADDING_COLOR


def preprocess_image(image: Image.Image, spec: Spec) -> Tensor:
    """Resize, crop or letterbox `image` according to `spec`, and return it as a uint8 tensor (C,H,W)."""
    image = convert_image_mode(reduce_bit_depth(image, None, spec.intensity_ranges), get_pil_mode(spec))
    if spec.shorter:
        return letterbox_image(image, image.info.get(ORIGINAL_SIZE_KEY, image.size[::-1]), spec)
    if spec.crop and spec.crop_mode == "border":
        return convert_to_tensor(_resize_with_border(image, spec, spec.crop))
    return convert_to_tensor(
        image.resize(spec.size[::-1], Image.Resampling.BICUBIC, compute_center_crop(image.size, spec))
    )


def read_network_input(path: Path | str, spec: Spec) -> tuple[Tensor, tuple[int, int]]:
    """Return the network input (C,H,W) for the file `path`, and the image's original height and width."""
    image = decode_image_for_input_size(path, spec)
    return preprocess_image(image, spec), image.info[ORIGINAL_SIZE_KEY]


def decode_image_for_input_size(path: Path | str, spec: Spec) -> Image.Image:
    """Decode the file `path`, at a reduced scale if the input size of `spec` permits."""
    # Decoded at twice the size needed, a reduced JPEG resizes to nearly the pixels of a full one.
    min_side = 2 * (spec.shorter or math.ceil(max(spec.size) / (spec.crop or 1)))
    return open_image(path, get_pil_mode(spec), min_side, spec.intensity_ranges)


def compute_letterbox_region(size: tuple[float, float], spec: Spec) -> tuple[int, int, int, int]:
    """Return the (top, left, height, width) in the letterboxed input of an image of `size` (height, width)."""
    scale = min((spec.shorter or math.inf) / min(size), spec.size[0] / size[0], spec.size[1] / size[1])
    height, width = (max(1, round(side * scale)) for side in size)
    return (spec.size[0] - height) // 2, (spec.size[1] - width) // 2, height, width


def letterbox_image(
    image: Image.Image, size: tuple[float, float], spec: Spec, crop_box: tuple[float, ...] = (0, 0, 1, 1)
) -> Tensor:
    """Letterbox `crop_box` (top, left, height, width as fractions) of an RGB `image`. `size` is its original size."""
    top, left, height, width = compute_letterbox_region(size, spec)
    corners = np.minimum([crop_box[1], crop_box[0], crop_box[1] + crop_box[3], crop_box[0] + crop_box[2]], 1) * (
        image.size * 2
    )
    padded = Image.new("RGB", spec.size[::-1], PADDING_COLOR)
    padded.paste(image.resize((width, height), Image.Resampling.BICUBIC, tuple(corners)), (left, top))
    return convert_to_tensor(padded)


def compute_center_crop(size: tuple[int, int], spec: Spec) -> tuple[float, float, float, float]:
    """Return the crop (left, top, right, bottom) that `spec` takes from an image of `size` (width, height)."""
    width, height = size
    if spec.crop is None:
        return 0, 0, width, height
    input_height, input_width = spec.size
    # Round after each step, like the resize and center crop with which pretrained networks were evaluated.
    resized_height = math.floor(input_height / spec.crop)
    resized_width = math.floor(input_width / spec.crop)
    if spec.crop_mode == "center":
        resized_height, resized_width = (
            max(resized_height, resized_width * height // width),
            max(resized_width, resized_height * width // height),
        )
    top = round((resized_height - input_height) / 2)
    left = round((resized_width - input_width) / 2)
    return (
        left * width / resized_width,
        top * height / resized_height,
        (left + input_width) * width / resized_width,
        (top + input_height) * height / resized_height,
    )


def get_pil_mode(spec: Spec) -> str:
    return "L" if spec.channels == 1 else "RGB"


def convert_to_tensor(image: Image.Image) -> Tensor:
    """Return the pixels of `image` as a tensor (C,H,W)."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def _resize_with_border(image: Image.Image, spec: Spec, crop: float) -> Image.Image:
    """Scale `image` to fit inside `spec.size / crop`, then pad or crop each axis to `spec.size`, rounding as timm."""
    input_size = spec.size[::-1]
    full_size = image.info.get(ORIGINAL_SIZE_KEY, image.size[::-1])[::-1]
    ratio = max(side / math.floor(target / crop) for side, target in zip(full_size, input_size, strict=True))
    width, height = (max(1, round(side / ratio)) for side in full_size)
    left, top = (
        (target - side) // 2 if side < target else -round((side - target) / 2)
        for side, target in zip((width, height), input_size, strict=True)
    )
    padded = Image.new(image.mode, input_size, spec.border_color)
    padded.paste(image.resize((width, height), Image.Resampling.BICUBIC), (left, top))
    return padded
