"""Cutout objects as occluders. Each is scaled until it occludes the requested number of pixels."""

import numpy as np

from erasing_app.runtime.jit import jit_compile_with_cache
from erasing_app.transforms.occluders.random_fields import Int64Array, RngKeys, UInt8Array, mask_lowest_scores
from erasing_app.transforms.rng import sample_uniform

MIN_OPAQUE_ALPHA = 128
BISECTION_STEPS = 7


def render_cutouts(
    keys: RngKeys, pixel_counts: Int64Array, height: int, width: int, cutouts: UInt8Array
) -> tuple[UInt8Array, UInt8Array]:
    """Return the masks (N,H,W) and colors (N,C,H,W) of one cutout per image. Each cutout needs an opaque pixel."""
    scores, fills = _position_cutouts(keys, pixel_counts, height, width, cutouts)
    return mask_lowest_scores(scores, pixel_counts), fills


@jit_compile_with_cache(nogil=True)
def _position_cutouts(
    keys: RngKeys, pixel_counts: Int64Array, height: int, width: int, cutouts: UInt8Array
) -> tuple[UInt8Array, UInt8Array]:
    """Return scores (N,H,W), which are below 255 on the cutout, and its colors (N,C,H,W)."""
    channel_count = cutouts.shape[1] - 1
    side = cutouts.shape[2]
    scores = np.empty((len(keys), height, width), np.uint8)
    fills = np.zeros((len(keys), channel_count, height, width), np.uint8)
    rows = np.empty(height, np.int64)
    columns = np.empty(width, np.int64)
    for index in range(len(keys)):
        key = keys[index]
        cutout = cutouts[int(sample_uniform(key, 0) * len(cutouts))]
        alpha = cutout[channel_count]
        # The cutout is scaled about one of its opaque pixels, so even a ring can occlude the full image.
        cutout_y = 0
        cutout_x = 0
        counter = 3
        while counter == 3 or alpha[cutout_y, cutout_x] < MIN_OPAQUE_ALPHA:
            cutout_y, cutout_x = divmod(int(sample_uniform(key, counter) * side * side), side)
            counter += 1
        anchor_y = int(sample_uniform(key, 1) * height)
        anchor_x = int(sample_uniform(key, 2) * width)
        # Bisect the step, in cutout pixels per image pixel: `lower_step` reaches the count, `upper_step` does not.
        upper_step = 2.0 * side
        lower_step = side / max(height, width)
        while (
            _count_occluded_pixels(
                alpha,
                _map_image_to_cutout_coordinates(rows, anchor_y, cutout_y, lower_step, side),
                _map_image_to_cutout_coordinates(columns, anchor_x, cutout_x, lower_step, side),
            )
            < pixel_counts[index]
        ):
            upper_step = lower_step
            lower_step = lower_step / 2
        for _ in range(BISECTION_STEPS):
            step = np.sqrt(upper_step * lower_step)
            if (
                _count_occluded_pixels(
                    alpha,
                    _map_image_to_cutout_coordinates(rows, anchor_y, cutout_y, step, side),
                    _map_image_to_cutout_coordinates(columns, anchor_x, cutout_x, step, side),
                )
                < pixel_counts[index]
            ):
                upper_step = step
            else:
                lower_step = step
        _map_image_to_cutout_coordinates(rows, anchor_y, cutout_y, lower_step, side)
        _map_image_to_cutout_coordinates(columns, anchor_x, cutout_x, lower_step, side)
        for y in range(height):
            for x in range(width):
                scores[index, y, x] = 255
                if rows[y] >= 0 and columns[x] >= 0 and alpha[rows[y], columns[x]] >= MIN_OPAQUE_ALPHA:
                    # The score grows with the distance, so excess pixels are removed farthest from the anchor.
                    scores[index, y, x] = 254 * (abs(y - anchor_y) + abs(x - anchor_x)) // (height + width)
                    for channel in range(channel_count):
                        fills[index, channel, y, x] = cutout[channel, rows[y], columns[x]]
    return scores, fills


@jit_compile_with_cache()
def _map_image_to_cutout_coordinates(
    source_indices: Int64Array, anchor: int, source_anchor: int, step: float, side: int
) -> Int64Array:
    """Write the cutout coordinate of each image coordinate to `source_indices`, or -1 if it is out of bounds."""
    for index in range(len(source_indices)):
        position = source_anchor + 0.5 + (index - anchor) * step
        source_indices[index] = int(position) if 0 <= position < side else -1
    return source_indices


@jit_compile_with_cache()
def _count_occluded_pixels(alpha: UInt8Array, rows: Int64Array, columns: Int64Array) -> int:
    """Return the number of image pixels that map to an opaque pixel of `alpha`."""
    occluded_count = 0
    for row in rows:
        if row >= 0:
            for column in columns:
                occluded_count += column >= 0 and alpha[row, column] >= MIN_OPAQUE_ALPHA
    return occluded_count
