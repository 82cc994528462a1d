"""The evidence that one mask file gives about the encoding of its dataset.

Anti-aliasing, resampling and lossy compression add values that are no classes. Such a file is called blended.
"""

import zlib
from pathlib import Path

import numpy as np
import scipy

from erasing_app.datasets.formats.masks.reading import (
    COLOR_FLAG,
    NOISE_RADIUS,
    MaskPixels,
    are_values_class_indices,
    compute_color_distances,
    find_uniform_pixels,
    is_evenly_spaced,
    pack_colors,
    read_mask,
    run_length_encode_mask,
    unpack_colors,
)
from erasing_app.datasets.indexing.inspection import FileMetadata

MAX_LISTED_VALUES = 300

_MIN_RAMP_STEP = 4
_MIN_NOISE_VALUES = 6
_MIN_SOFT_REGION_PIXELS = 64
_WEB_PALETTE_STEP = 51
_MAX_FLAT_RANGE = 16
_MIN_FLAT_PIXELS = 4
_MAX_EXTREMES = 8
_MAX_CLUSTERS = 64


def inspect_mask(path: Path) -> FileMetadata:
    """Inspect a mask file.

    Returns:
        "size": The upright height and width.
        "has_orientation", "is_lossy", "opacity_count", "has_soft_alpha": See `MaskPixels`.
        "palette": The (index, value) of each palette entry in use, or `None`.
        "palette_checksum": Equal for files with the same complete palette.
        "has_unused_colors": Whether the palette is a predefined one, with colors that no pixel has.
        "values": The lowest `MAX_LISTED_VALUES` distinct values, after the palette is applied.
        "is_dithered": Whether a palette file approximates its colors by dithering.
        "commonest": The value of the most pixels.
        "ramps": Those of "values" that occur mainly as a step between a lower and a higher neighbor, or as noise.
        "regions": For a file that may be blended, the (value, pixel count, is exact) of each uniform region.
        "extremes": For such a file, the values farthest from all "regions". They belong to thin objects or to edges.
        "has_close_regions": Whether a lossy file has large regions whose colors are within `NOISE_RADIUS`.
    """
    pixels = read_mask(path)
    stored_values, counts = _count_values(pixels.values)
    metadata: FileMetadata = {
        "size": list(pixels.values.shape),
        "has_orientation": pixels.has_orientation,
        "is_lossy": pixels.is_lossy,
        "opacity_count": pixels.opacity_count,
        "has_soft_alpha": pixels.has_soft_alpha,
        "palette": None,
        "ramps": [],
    }
    values = pixels.values
    if pixels.palette is not None:
        metadata["palette"] = np.stack([stored_values, pixels.palette[stored_values]], 1).tolist()
        metadata["palette_checksum"] = zlib.crc32(pixels.palette.tobytes())
        metadata["has_unused_colors"] = bool(
            set(pixels.palette.tolist()) - {0, *pixels.palette[stored_values].tolist()}
        )
        values = pixels.palette.astype(np.int32).take(values)
    distinct_values, counts = _count_values(values) if pixels.palette is not None else (stored_values, counts)
    metadata["values"] = distinct_values[:MAX_LISTED_VALUES].tolist()
    metadata["commonest"] = int(distinct_values[counts.argmax()])
    metadata["is_dithered"] = pixels.palette is not None and _is_dithered(values, distinct_values)
    is_deep = ((distinct_values > 255) & (distinct_values < COLOR_FLAG)).any()
    if pixels.is_lossy or pixels.has_soft_alpha or (len(distinct_values) > 2 and not is_deep):
        metadata |= _inspect_blending(pixels._replace(values=values), distinct_values, counts)
    return metadata


def _count_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    run_values, run_lengths = run_length_encode_mask(values)
    distinct_values, inverse = np.unique(run_values, return_inverse=True)
    return distinct_values.astype(np.int32), np.bincount(inverse, run_lengths)


def _inspect_blending(pixels: MaskPixels, distinct_values: np.ndarray, counts: np.ndarray) -> FileMetadata:
    def count_pixels(selected_values: np.ndarray) -> np.ndarray:
        return np.bincount(np.searchsorted(distinct_values, selected_values), minlength=len(distinct_values))

    values = pixels.values
    is_uniform = find_uniform_pixels(values)
    uniform_counts = counts - count_pixels(values[~is_uniform])
    is_region = uniform_counts >= 0.6 * counts
    is_blended = pixels.is_lossy or pixels.has_soft_alpha
    has_indices = are_values_class_indices([value for value in distinct_values.tolist() if value != 255])
    if not is_blended and (
        is_region.all() or (has_indices and is_uniform.mean() < 0.2) or _is_index_range(distinct_values, counts)
    ):
        return {}
    is_gray = distinct_values[0] >= 0 and distinct_values[-1] < COLOR_FLAG
    colors = values[..., None].astype(np.int16) if is_gray else unpack_colors(values)
    distinct_colors = unpack_colors(distinct_values)
    metadata: FileMetadata = {}
    regions = []
    if pixels.is_lossy:
        is_large = (uniform_counts >= max(256, 0.02 * values.size)) & np.isin(
            distinct_values, _find_values_spanning_jpeg_blocks(values)
        )
        large_colors = distinct_colors[is_region & is_large]
        distances = compute_color_distances(large_colors, large_colors)
        # A gray JPEG decodes each uniform region to one value. Color conversion makes other files drift.
        drift = 0 if values.dtype == np.uint8 else 6
        metadata["has_close_regions"] = bool(((distances > drift) & (distances <= NOISE_RADIUS)).any())
    else:
        is_step, largest_steps = _measure_neighbor_color_differences(colors)
        is_ramp = ~is_region & (2 * count_pixels(values[is_step]) >= counts)
        is_smooth = largest_steps <= NOISE_RADIUS
        is_noise = ~is_region & ~is_ramp & (2 * count_pixels(values[is_smooth]) >= counts)
        is_noisy = (
            not has_indices and is_noise.sum() >= _MIN_NOISE_VALUES and counts[is_noise].sum() > is_step.sum() / 4
        )
        if is_noisy:
            is_ramp |= is_noise
        if not is_blended and (not is_ramp.any() or is_smooth.mean() < 0.2):
            return {}
        metadata["ramps"] = distinct_values[is_ramp][:MAX_LISTED_VALUES].tolist()
        # The tail of a blur and a block of compression noise are uniform too, but fade into their surroundings.
        fading_counts = count_pixels(values[(largest_steps > 0) & (largest_steps < _MIN_RAMP_STEP)])
        is_exact = is_region & (count_pixels(values[largest_steps >= _MIN_RAMP_STEP]) > 2 * fading_counts)
        is_exact &= not is_noisy
        if pixels.has_soft_alpha:
            # Premultiplied alpha changes the colors of partly covered pixels.
            is_exact &= counts >= _MIN_SOFT_REGION_PIXELS
        exact_regions = zip(distinct_values[is_exact].tolist(), counts[is_exact].tolist(), strict=True)
        regions = [(value, int(count), True) for value, count in exact_regions][:MAX_LISTED_VALUES]
    smoothed = scipy.ndimage.uniform_filter(colors.astype(np.float32), (3, 3, 1)).round().astype(np.int16)
    regions += _find_flat_regions(values, smoothed)
    if pixels.is_lossy and not is_gray:
        # Chroma subsampling gives single edge pixels colors that are far from every class.
        distinct_values = _count_values(pack_colors(smoothed.clip(0, 255)))[0]
    known_values = [value for value, _, _ in regions] or [int(values[0, 0])]
    extremes = _find_extreme_mask_values(distinct_values, known_values)
    return metadata | {"regions": regions, "extremes": extremes if regions else [*known_values, *extremes]}


def _find_values_spanning_jpeg_blocks(values: np.ndarray) -> np.ndarray:
    """Return the values that fill an 8x8 tile across four JPEG blocks, which the noise of a single block does not."""
    row_count, column_count = (max(0, side - 4) // 8 for side in values.shape)
    tiles = values[4 : 4 + 8 * row_count, 4 : 4 + 8 * column_count].reshape(row_count, 8, column_count, 8)
    minima = tiles.min((1, 3))
    return np.unique(minima[minima == tiles.max((1, 3))])


def _is_dithered(values: np.ndarray, distinct_values: np.ndarray) -> bool:
    """Whether `values` alternate between adjacent colors of the web palette, as Pillow's `convert("P")` makes them."""
    if len(distinct_values) < 3 or (unpack_colors(distinct_values) % _WEB_PALETTE_STEP).any():
        return False
    steps = _measure_neighbor_color_differences(unpack_colors(values))[1][~find_uniform_pixels(values)]
    return bool((steps == _WEB_PALETTE_STEP).sum() > max(32, 0.3 * len(steps)))


def _is_index_range(distinct_values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the values are consecutive and, unlike a ramp, do not end at the value of a larger region.

    Evenly spaced gray levels with similar pixel counts are equivalent to consecutive values.
    """
    if is_evenly_spaced(distinct_values.tolist()) and counts[1:].max() <= 2 * counts[1:].min():
        return True
    counts = counts[distinct_values != 255]
    indices = distinct_values[distinct_values != 255]
    return bool(indices[-1] < 240 and indices[-1] - indices[0] < len(indices) and counts[-1] < 3 * np.median(counts))


def _measure_neighbor_color_differences(colors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each pixel lies between two opposite neighbors, and its largest difference from a neighbor."""
    padded = np.pad(colors, ((1, 1), (1, 1), (0, 0)), "edge")
    is_step = np.zeros(colors.shape[:2], bool)
    largest_steps = np.zeros(colors.shape[:2], np.int16)
    for before, after in ((padded[:-2, 1:-1], padded[2:, 1:-1]), (padded[1:-1, :-2], padded[1:-1, 2:])):
        first_step = np.abs(colors - before).max(-1)
        second_step = np.abs(after - colors).max(-1)
        is_between = np.abs(after - before).max(-1) >= first_step + second_step - 1
        is_step |= is_between & (np.minimum(first_step, second_step) >= _MIN_RAMP_STEP)
        largest_steps = np.maximum(largest_steps, np.maximum(first_step, second_step))
    return is_step, largest_steps


def _find_flat_regions(values: np.ndarray, smoothed: np.ndarray) -> list[tuple[int, int, bool]]:
    """Return the peaks in the histogram of the pixels whose neighborhood is uniform apart from noise."""
    ranges = scipy.ndimage.maximum_filter(smoothed, (3, 3, 1)) - scipy.ndimage.minimum_filter(smoothed, (3, 3, 1))
    is_flat = ranges.max(-1) <= _MAX_FLAT_RANGE
    if not is_flat.any():
        return []
    flat_values, counts = _count_values(values[is_flat])
    colors = unpack_colors(flat_values)
    remaining_counts = counts.copy()
    regions = []
    for _ in range(_MAX_CLUSTERS):
        if not remaining_counts.any():
            break
        peak = remaining_counts.argmax()
        distances = compute_color_distances(colors, colors[[peak]])[:, 0]
        core_count = remaining_counts[distances <= NOISE_RADIUS // 2].sum()
        if core_count >= _MIN_FLAT_PIXELS and core_count >= 0.7 * counts[distances <= NOISE_RADIUS].sum():
            regions.append((int(flat_values[peak]), int(core_count), False))
        remaining_counts[distances <= NOISE_RADIUS] = 0
    return regions


def _find_extreme_mask_values(distinct_values: np.ndarray, known_values: list[int]) -> list[int]:
    colors = unpack_colors(distinct_values)
    distances = np.full(len(colors), np.iinfo(np.int16).max)
    for color in unpack_colors(known_values):
        distances = np.minimum(distances, compute_color_distances(colors, color[None])[:, 0])
    extremes: list[int] = []
    while len(extremes) < _MAX_EXTREMES and distances.max() > 2 * NOISE_RADIUS:
        farthest = distances.argmax()
        extremes.append(int(distinct_values[farthest]))
        distances = np.minimum(distances, compute_color_distances(colors, colors[[farthest]])[:, 0])
    return extremes
