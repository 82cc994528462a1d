"""Occluder shapes. Each function maps RNG keys and pixel counts to binary masks (N,H,W)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from erasing_app.runtime.jit import jit_compile_with_cache
from erasing_app.transforms.occluders.random_fields import (
    Int64Array,
    RngKeys,
    UInt8Array,
    mask_lowest_scores,
    sample_smooth_fields,
    sample_uniform_values,
)
from erasing_app.transforms.rng import generate_counter_based_random_bits

ShapeFunction = Callable[[RngKeys, Int64Array, int, int], UInt8Array]
ASPECT_RANGE = (0.3, 3.33)
PATCHES_PER_SIDE = 8


def convert_fractions_to_pixel_counts(fractions: NDArray[np.float64], height: int, width: int) -> Int64Array:
    """Convert `fractions` of the image area to pixel counts of at least 1."""
    return np.maximum(np.rint(fractions * height * width), 1).astype(np.int64)


def generate_rectangle_masks(
    keys: RngKeys, pixel_counts: Int64Array, height: int, width: int, max_side_fraction: float = 1.0
) -> UInt8Array:
    """Return one rectangle per image, whose area is within half a row of its pixel count.

    The aspect ratio is uniform among those that fit in `max_side_fraction` of the height and the width.
    """
    aspect, y_quantiles, x_quantiles = sample_uniform_values(keys, 3)
    max_height = max(int(height * max_side_fraction), 1)
    max_width = max(int(width * max_side_fraction), 1)
    pixel_counts = np.minimum(pixel_counts, max_height * max_width)
    min_aspect, max_aspect = (
        np.clip(limit, pixel_counts / max_width**2, max_height**2 / pixel_counts) for limit in ASPECT_RANGE
    )
    aspect = min_aspect + aspect * (max_aspect - min_aspect)
    is_portrait = aspect >= 1
    long_limit = np.where(is_portrait, max_height, max_width)
    short_limit = np.where(is_portrait, max_width, max_height)
    # The short side is rounded first, so the area error from rounding the long side is at most half a short row.
    short_side = np.rint(np.sqrt(pixel_counts / np.maximum(aspect, 1 / aspect)))
    short_side = np.clip(short_side, np.ceil(pixel_counts / long_limit), short_limit)
    long_side = np.maximum(np.rint(pixel_counts / short_side), 1)
    rows = _create_interval_masks(np.where(is_portrait, long_side, short_side), y_quantiles, height)
    columns = _create_interval_masks(np.where(is_portrait, short_side, long_side), x_quantiles, width)
    return _compute_outer_products(rows, columns)


def _create_interval_masks(lengths: NDArray[np.float64], start_quantiles: NDArray[np.float64], size: int) -> UInt8Array:
    """Return binary rows (N,size), each with one interval of ones."""
    offsets = np.arange(size) - np.floor(start_quantiles * (size - lengths + 1))[:, None]
    return ((offsets >= 0) & (offsets < lengths[:, None])).view(np.uint8)


@jit_compile_with_cache(nogil=True)
def _compute_outer_products(rows: UInt8Array, columns: UInt8Array) -> UInt8Array:
    masks = np.zeros((len(rows), rows.shape[1], columns.shape[1]), np.uint8)
    for index in range(len(rows)):
        for y in range(rows.shape[1]):
            if rows[index, y]:
                for x in range(columns.shape[1]):
                    masks[index, y, x] = columns[index, x]
    return masks


def generate_blob_masks(
    keys: RngKeys, pixel_counts: Int64Array, height: int, width: int, knot_range: tuple[float, float] = (2.0, 5.0)
) -> UInt8Array:
    """Return the lowest regions of a smooth field."""
    return mask_lowest_scores(sample_smooth_fields(keys, height, width, *knot_range), pixel_counts)


def generate_stroke_masks(
    keys: RngKeys, pixel_counts: Int64Array, height: int, width: int, knot_range: tuple[float, float] = (2.0, 8.0)
) -> UInt8Array:
    """Return curves: a band around one contour line of a smooth field."""
    fields = sample_smooth_fields(keys, height, width, *knot_range)
    return mask_lowest_scores(np.maximum(fields, 128) - np.minimum(fields, 128), pixel_counts)


def generate_small_blob_masks(keys: RngKeys, pixel_counts: Int64Array, height: int, width: int) -> UInt8Array:
    """Return small blobs."""
    return generate_blob_masks(keys, pixel_counts, height, width, (5.0, 12.0))


def generate_thin_stroke_masks(keys: RngKeys, pixel_counts: Int64Array, height: int, width: int) -> UInt8Array:
    """Return thin strokes."""
    return generate_stroke_masks(keys, pixel_counts, height, width, (6.0, 12.0))


def generate_patch_masks(keys: RngKeys, pixel_counts: Int64Array, height: int, width: int) -> UInt8Array:
    """Return random cells of a square grid."""
    return mask_lowest_scores(
        _sample_cell_scores(keys, height, width, max(round((height * width) ** 0.5 / PATCHES_PER_SIDE), 1)),
        pixel_counts,
    )


@jit_compile_with_cache(nogil=True)
def _sample_cell_scores(keys: RngKeys, height: int, width: int, side: int) -> UInt8Array:
    """Return scores (N,H,W) that are constant in each cell of a randomly offset grid with cell size `side`."""
    scores = np.empty((len(keys), height, width), np.uint8)
    row_scores = np.empty(width + 2 * side, np.uint8)
    for index in range(len(keys)):
        top = int(generate_counter_based_random_bits(keys[index], 0) % np.uint64(side))
        left = int(generate_counter_based_random_bits(keys[index], 1) % np.uint64(side))
        for start in range(-top, height, side):
            for cell in range(0, width + left, side):
                row_scores[cell : cell + side] = np.uint8(
                    generate_counter_based_random_bits(keys[index], 2 + (start + top) * len(row_scores) + cell)
                )
            shifted = row_scores[left:]
            for y in range(max(start, 0), min(start + side, height)):
                for x in range(width):
                    scores[index, y, x] = shifted[x]
    return scores


def generate_bar_masks(keys: RngKeys, pixel_counts: Int64Array, height: int, width: int) -> UInt8Array:
    """Return 3 to 6 parallel bars: axis-aligned in half of the images, and at a random angle in the others."""
    return mask_lowest_scores(_sample_bar_distance_field(keys, height, width, 0), pixel_counts)


def generate_mesh_masks(keys: RngKeys, pixel_counts: Int64Array, height: int, width: int) -> UInt8Array:
    """Return two perpendicular sets of bars."""
    return mask_lowest_scores(
        np.minimum(
            _sample_bar_distance_field(keys, height, width, 0), _sample_bar_distance_field(keys, height, width, 1)
        ),
        pixel_counts,
    )


def _sample_bar_distance_field(keys: RngKeys, height: int, width: int, quarter_turns: int) -> UInt8Array:
    """Return the distance (N,H,W) of each pixel from the center line of the nearest bar."""
    frequency_quantile, alignment_quantile, angle, *phases = sample_uniform_values(keys, 5)
    frequency = np.minimum((3 + 3 * frequency_quantile) / (height * width) ** 0.5, 0.4)
    angle = np.pi * (np.where(alignment_quantile < 0.5, np.floor(2 * angle) / 2, angle) + quarter_turns / 2)
    y_phase = phases[quarter_turns][:, None] + (frequency * np.sin(angle))[:, None] * np.arange(height)
    x_phase = (frequency * np.cos(angle))[:, None] * np.arange(width)
    # The uint8 phase wraps around once per period.
    y_phase, x_phase = ((256 * cycles).astype(np.int64).astype(np.uint8) for cycles in (y_phase, x_phase))
    phase = y_phase[:, :, None] + x_phase[:, None, :]
    return np.minimum(phase, ~phase)


def generate_edge_band_masks(keys: RngKeys, pixel_counts: Int64Array, height: int, width: int) -> UInt8Array:
    """Return a band along the top, bottom, left or right edge."""
    y, x = np.mgrid[:height, :width]
    ramps = np.stack([y * 256 // height, x * 256 // width]).astype(np.uint8)
    return mask_lowest_scores(
        np.concatenate([ramps, ~ramps])[(4 * sample_uniform_values(keys, 1)[0]).astype(int)], pixel_counts
    )


# The keys are flag values and stored settings, and they seed the occlusions.
SHAPES: dict[str, ShapeFunction] = {
    "rectangle": generate_rectangle_masks,
    "blobs": generate_blob_masks,
    "specks": generate_small_blob_masks,
    "strokes": generate_stroke_masks,
    "threads": generate_thin_stroke_masks,
    "patches": generate_patch_masks,
    "bars": generate_bar_masks,
    "mesh": generate_mesh_masks,
    "side": generate_edge_band_masks,
}
