"""Fills, which replace the occluded pixels. Each function returns uint8 values that broadcast to (N,C,H,W)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from erasing_app.runtime.jit import jit_compile_with_cache
from erasing_app.transforms.occluders.random_fields import (
    RngKeys,
    UInt8Array,
    sample_smooth_fields,
    sample_uniform_values,
)
from erasing_app.transforms.rng import generate_counter_based_random_bits

PHOTO_SCALE = 3
"""Size of a stored photograph relative to the images. The fill is a crop of the size of one image."""


@dataclass(frozen=True)
class FillResources:
    """The inputs of the fill functions.

    Attributes:
        shape: Channel count, height and width of the images.
        mean: Mean color of the dataset, in 0..1.
        photos: Square photographs (P,C,S,S), at least as large as the images.
        cutouts: Square object images (P,C+1,S,S), with alpha as the last channel.
    """

    shape: tuple[int, int, int]
    mean: tuple[float, ...]
    photos: UInt8Array | None = None
    cutouts: UInt8Array | None = None


FillFunction = Callable[[RngKeys, FillResources], UInt8Array]


def apply_masked_fill[Images: (UInt8Array, Tensor)](images: Images, masks: Images, fills: Images) -> Images:
    """Return `fills` where `masks` (N,H,W) is 1, else `images`. uint8 wraparound is exact, and faster than `where`."""
    return images + (fills - images) * masks[:, None]


def generate_noise_fill(keys: RngKeys, resources: FillResources) -> UInt8Array:
    """Return independent uniform values in 0..255 for each channel of each pixel."""
    size = int(np.prod(resources.shape))
    return _sample_random_uint64(keys, -(-size // 8)).view(np.uint8)[:, :size].reshape(len(keys), *resources.shape)


@jit_compile_with_cache(nogil=True)
def _sample_random_uint64(keys: RngKeys, count: int) -> NDArray[np.uint64]:
    """Return the first `count` 64-bit words of each key, as (N,count)."""
    words = np.empty((len(keys), count), np.uint64)
    for index in range(len(keys)):
        for counter in range(count):
            words[index, counter] = generate_counter_based_random_bits(keys[index], counter)
    return words


def generate_black_fill(keys: RngKeys, resources: FillResources) -> UInt8Array:
    return np.zeros((1, 1, 1, 1), np.uint8)


def generate_white_fill(keys: RngKeys, resources: FillResources) -> UInt8Array:
    return np.full((1, 1, 1, 1), 255, np.uint8)


def generate_mean_fill(keys: RngKeys, resources: FillResources) -> UInt8Array:
    return np.rint(255 * np.array(resources.mean)).astype(np.uint8).reshape(1, -1, 1, 1)


def generate_color_fill(keys: RngKeys, resources: FillResources) -> UInt8Array:
    """Return one random color per image."""
    return (256 * sample_uniform_values(keys, resources.shape[0]).T).astype(np.uint8)[:, :, None, None]


def generate_texture_fill(keys: RngKeys, resources: FillResources) -> UInt8Array:
    """Return a smooth field of random frequency that interpolates between two random colors."""
    channel_count, height, width = resources.shape
    words = _sample_random_uint64(keys, 2)
    field = sample_smooth_fields(words[:, 0].copy(), height, width, 2.0, 12.0)[:, None].astype(np.float32)
    first_color, second_color = (
        sample_uniform_values(words[:, 1].copy(), 2 * channel_count)
        .T.reshape(-1, 2, channel_count, 1, 1)
        .swapaxes(0, 1)
    )
    field = (field - 128) * (4 * (second_color - first_color)).astype(np.float32) + (
        128 * (first_color + second_color)
    ).astype(np.float32)
    return field.clip(0, 255).astype(np.uint8)


def generate_marble_fill(keys: RngKeys, resources: FillResources) -> UInt8Array:
    """Return a smooth field quantized into bands of random colors."""
    channel_count, height, width = resources.shape
    words = _sample_random_uint64(keys, 2)
    bands = sample_smooth_fields(words[:, 0].copy(), height, width, 2.0, 14.0).reshape(len(keys), 1, -1) // 24 % 8
    colors = (
        (256 * sample_uniform_values(words[:, 1].copy(), 8 * channel_count).T)
        .astype(np.uint8)
        .reshape(-1, channel_count, 8)
    )
    return np.take_along_axis(colors, bands, 2).reshape(-1, channel_count, height, width)


def generate_grain_fill(keys: RngKeys, resources: FillResources) -> UInt8Array:
    """Return the texture fill plus grayscale noise of random strength."""
    texture_keys, noise_keys, strength_keys = _sample_random_uint64(keys, 3).T.copy()
    noise = generate_noise_fill(noise_keys, resources)[:, :1].astype(np.float32) - 128
    noise *= 0.4 * sample_uniform_values(strength_keys, 1).reshape(-1, 1, 1, 1)
    return (generate_texture_fill(texture_keys, resources) + noise).clip(0, 255).astype(np.uint8)


def generate_photo_fill(keys: RngKeys, resources: FillResources) -> UInt8Array:
    """Return a random crop of a random one of `resources.photos`."""
    assert resources.photos is not None
    crops = sliding_window_view(resources.photos, resources.shape[1:], (2, 3)).transpose(0, 2, 3, 1, 4, 5)
    photo_indices, top, left = (sample_uniform_values(keys, 3) * np.array(crops.shape[:3])[:, None]).astype(int)
    return crops[photo_indices, top, left]


# The keys are flag values and stored settings, and they seed the occlusions.
FILLS: dict[str, FillFunction] = {
    "noise": generate_noise_fill,
    "black": generate_black_fill,
    "white": generate_white_fill,
    "mean": generate_mean_fill,
    "colour": generate_color_fill,
    "texture": generate_texture_fill,
    "marble": generate_marble_fill,
    "grain": generate_grain_fill,
    "photo": generate_photo_fill,
}
