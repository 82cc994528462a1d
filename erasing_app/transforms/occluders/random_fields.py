"""Smooth random fields, and masks of an exact number of their lowest pixels."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from erasing_app.runtime.jit import jit_compile_with_cache
from erasing_app.transforms.rng import generate_counter_based_random_bits, sample_uniform

RngKeys = NDArray[np.uint64]
UInt8Array = NDArray[np.uint8]
Int64Array = NDArray[np.int64]


@jit_compile_with_cache(nogil=True)
def derive_per_image_rng_keys(key: int, indices: Int64Array) -> RngKeys:
    """Return the RNG key of each image, which depends only on `key` and on its index in `indices`."""
    keys = np.empty(len(indices), np.uint64)
    for index in range(len(indices)):
        keys[index] = generate_counter_based_random_bits(key, indices[index])
    return keys


@jit_compile_with_cache(nogil=True)
def sample_uniform_values(keys: RngKeys, count: int) -> NDArray[np.float64]:
    """Return the first `count` uniform values of each key, as (count,N)."""
    values = np.empty((count, len(keys)))
    for counter in range(count):
        for index in range(len(keys)):
            values[counter, index] = sample_uniform(keys[index], counter)
    return values


@njit(inline="always")
def _compute_spline_weights(position: float) -> tuple[int, np.float32, np.float32, np.float32, np.float32]:
    """Return the index of the first of the four knots around `position`, and their cubic B-spline weights."""
    knot = int(position)
    t = position - knot
    first = (1 - t) ** 3 / 6
    last = t**3 / 6
    second = 2 / 3 - t * t + t**3 / 2
    return knot, np.float32(first), np.float32(second), np.float32(1 - first - second - last), np.float32(last)


@jit_compile_with_cache(nogil=True, error_model="numpy")
def sample_smooth_fields(keys: RngKeys, height: int, width: int, min_knots: float, max_knots: float) -> UInt8Array:
    """Return B-spline fields (N,H,W) with mean 128 and `min_knots` to `max_knots` random knots across the image."""
    fields = np.empty((len(keys), height, width), np.uint8)
    mean_side = np.sqrt(height * width)
    knots = np.empty((int(height * max_knots / mean_side) + 6, int(width * max_knots / mean_side) + 6), np.float32)
    rows = np.empty((len(knots), width), np.float32)
    for index in range(len(keys)):
        key = keys[index]
        step = (min_knots + (max_knots - min_knots) * sample_uniform(key, 0)) / mean_side
        top = sample_uniform(key, 1)
        left = sample_uniform(key, 2)
        knot_rows = int(top + height * step) + 4
        knot_columns = int(left + width * step) + 4
        for i in range(knot_rows):
            for j in range(knot_columns):
                knots[i, j] = 255 * sample_uniform(key, 3 + i * knot_columns + j)
        for x in range(width):
            j, weight0, weight1, weight2, weight3 = _compute_spline_weights(left + x * step)
            for i in range(knot_rows):
                rows[i, x] = (
                    weight0 * knots[i, j]
                    + weight1 * knots[i, j + 1]
                    + weight2 * knots[i, j + 2]
                    + weight3 * knots[i, j + 3]
                )
        for y in range(height):
            i, weight0, weight1, weight2, weight3 = _compute_spline_weights(top + y * step)
            row0 = rows[i]
            row1 = rows[i + 1]
            row2 = rows[i + 2]
            row3 = rows[i + 3]
            output_row = fields[index, y]
            for x in range(width):
                output_row[x] = np.int32(weight0 * row0[x] + weight1 * row1[x] + weight2 * row2[x] + weight3 * row3[x])
    return fields


@jit_compile_with_cache(nogil=True)
def mask_lowest_scores(scores: UInt8Array, pixel_counts: Int64Array) -> UInt8Array:
    """Return binary masks (N,H,W) of the `pixel_counts` lowest `scores`. Ties are broken in row-major order."""
    flat_scores = scores.reshape(len(scores), -1)
    masks = np.empty_like(flat_scores)
    histogram = np.empty(256, np.int32)
    for index in range(len(flat_scores)):
        image_scores = flat_scores[index]
        mask = masks[index]
        histogram[:] = 0
        for pixel in range(len(image_scores)):
            histogram[image_scores[pixel]] += 1
        threshold = 0
        remaining_count = pixel_counts[index]
        while histogram[threshold] < remaining_count:
            remaining_count -= histogram[threshold]
            threshold += 1
        tie_end = 0
        while remaining_count > 0:
            remaining_count -= int(image_scores[tie_end] == threshold)
            tie_end += 1
        for pixel in range(len(image_scores)):
            mask[pixel] = image_scores[pixel] < threshold + (pixel < tie_end)
    return masks.reshape(scores.shape)
