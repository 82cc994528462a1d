"""Alpha compositing of cutouts onto backgrounds."""

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from erasing_app.errors import check_argument
from erasing_app.runtime.jit import jit_compile_with_cache

SHADOW_PROBABILITY = 0.35


def composite_objects(
    objects: Tensor, alphas: Tensor, backgrounds: Tensor, rng: np.random.Generator, relight: bool
) -> Tensor:
    """Composite each object onto a random, randomly flipped crop of a random background. All tensors are on the CPU.

    Args:
        objects: uint8 (N,C,H,W), premultiplied by `alphas`.
        alphas: (N,H,W), in 0..1.
        backgrounds: uint8 images with C channels, at least as large as `objects`.
        rng: The source of randomness.
        relight: Illuminate each object unevenly and independently of its background, and add some shadows.
    """
    image_count, channel_count, height, width = objects.shape
    background_count, _, background_height, background_width = backgrounds.shape
    check_argument(
        backgrounds.shape[1] == channel_count and background_height >= height and background_width >= width,
        f"backgrounds must have {channel_count} channel(s) and a size of at least {(height, width)}, "
        f"got shape {tuple(backgrounds.shape[1:])}.",
    )
    crops = rng.integers(
        [background_count, background_height - height + 1, background_width - width + 1, 2], size=(image_count, 4)
    )
    gains = np.ones((image_count, 2, channel_count), np.float32)
    shadows = np.zeros((image_count, 3), np.float32)
    illumination = np.ones((image_count, 2, max(height, width)), np.float32)
    if relight:
        illumination += _sample_illumination(illumination.shape, rng)
        # Indoors, an object that is held up to a camera is usually backlit.
        gains *= np.exp(rng.normal([[-0.15], [0.0]], 0.2, (image_count, 2, 1)) + rng.normal(0, 0.05, gains.shape))
        shadows[:, :2] = rng.normal(0, 0.05 * height, (image_count, 2))
        shadows[:, 2] = np.where(rng.random(image_count) < SHADOW_PROBABILITY, rng.uniform(0.1, 0.6, image_count), 0)
    output = np.empty(objects.shape, np.uint8)
    arrays = (tensor.contiguous().numpy() for tensor in (objects, alphas.float(), backgrounds))
    _composite_images(*arrays, crops, gains, illumination, shadows, output)
    return torch.from_numpy(output)


def _sample_illumination(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float32]:
    """Return low-frequency brightness changes along the last axis, mostly of small amplitude."""
    amplitude, cycles, phase = rng.random((3, *shape[:-1], 1), np.float32)
    positions = np.linspace(0, 1, shape[-1], dtype=np.float32)
    return 0.35 * amplitude**2 * np.sin(2 * np.pi * ((0.5 + 2.5 * cycles) * positions + phase))


@jit_compile_with_cache(nogil=True, fastmath=True)
def _composite_images(
    objects: NDArray[np.uint8],
    alphas: NDArray[np.float32],
    backgrounds: NDArray[np.uint8],
    crops: NDArray[np.int64],
    gains: NDArray[np.float32],
    illumination: NDArray[np.float32],
    shadows: NDArray[np.float32],
    output: NDArray[np.uint8],
) -> None:
    image_count, channel_count, height, width = objects.shape
    background_weights = np.empty((height, width), np.float32)
    background_row = np.empty(width, np.float32)
    for index in range(image_count):
        _compute_background_weights(
            alphas[index], int(shadows[index, 0]), int(shadows[index, 1]), shadows[index, 2], background_weights
        )
        background_index, top, left, is_flipped = crops[index]
        for channel in range(channel_count):
            object_gain = gains[index, 0, channel]
            background_gain = gains[index, 1, channel]
            for y in range(height):
                source_row = backgrounds[background_index, channel, top + y, left:]
                object_row = objects[index, channel, y]
                for x in range(width):
                    background_row[x] = source_row[np.uint64(width - 1 - x if is_flipped else x)]
                for x in range(width):
                    value = (
                        object_gain * illumination[index, 0, y] * illumination[index, 1, x] * object_row[x]
                        + background_gain * background_weights[y, x] * background_row[x]
                        + np.float32(0.5)
                    )
                    output[index, channel, y, x] = np.int32(min(value, np.float32(255)))


@njit(fastmath=True)
def _compute_background_weights(
    alpha: NDArray[np.float32], offset_y: int, offset_x: int, strength: float, output: NDArray[np.float32]
) -> None:
    """Write the background's weights to `output`: 1 - `alpha`, attenuated by a soft shadow of `strength`."""
    height, width = alpha.shape
    for y in range(height):
        for x in range(width):
            output[y, x] = 1 - alpha[y, x]
    if strength == 0:
        return
    blur_radius = 1 + (abs(offset_y) + abs(offset_x)) // 5
    for y in range(height):
        row_above, row_center, row_below = [
            min(max(y - offset_y + step, 0), height - 1) for step in (-blur_radius, 0, blur_radius)
        ]
        for x in range(width):
            column = min(max(x - offset_x, 0), width - 1)
            horizontal_sum = (
                alpha[row_center, max(column - blur_radius, 0)]
                + alpha[row_center, min(column + blur_radius, width - 1)]
            )
            output[y, x] *= 1 - strength * 0.2 * (
                alpha[row_above, column] + alpha[row_center, column] + alpha[row_below, column] + horizontal_sum
            )
