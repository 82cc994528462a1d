"""Separating class values from the values that anti-aliasing and lossy compression add."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product

import numpy as np
import scipy

from erasing_app.datasets.formats.masks.reading import (
    COLOR_FLAG,
    NOISE_RADIUS,
    compute_color_distances,
    find_uniform_pixels,
    format_mask_value,
    map_values_with_lookup_table,
    run_length_encode_mask,
    unpack_colors,
)
from erasing_app.datasets.indexing.inspection import FileMetadata
from erasing_app.errors import check_argument

# One or two intermediate values are thin classes, such as the border of a trimap.
_MIN_RAMP_VALUES = 3
# Covers the overshoot of Lanczos resampling and of JPEG ringing.
_MAX_BLEND_ERROR = 56
# Lossy color masks are smoothed before their extreme values are taken, which removes most of the overshoot.
_MAX_SMOOTHED_BLEND_ERROR = 38
# A region of fewer pixels does not keep its color under lossy compression.
_MIN_REGION_PIXELS = 32
_NEIGHBOR_OFFSETS = np.array(
    [(y * radius, x * radius) for radius in (1, 2, 4) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
)


def find_blended_masks(masks: Mapping[str, FileMetadata]) -> set[str]:
    """Return the names of the masks that are lossy or anti-aliased, given the result of `inspect_mask` for each."""
    region_values: set[int] = set()
    for metadata in masks.values():
        region_values.update(
            [region[0] for region in metadata["regions"]] if "regions" in metadata else metadata["values"]
        )
    ramp_values = {value for metadata in masks.values() for value in metadata["ramps"]} - region_values
    is_antialiased = len(ramp_values) >= max(_MIN_RAMP_VALUES, min(len(region_values) // 2, 32))
    return {
        name
        for name, metadata in masks.items()
        if metadata["is_lossy"] or metadata["has_soft_alpha"] or (is_antialiased and metadata["ramps"])
    }


def find_class_values(masks: Mapping[str, FileMetadata], known_values: Collection[int]) -> dict[str, set[int]]:
    """Return the class values in each blended mask, preferring `known_values` to values that are close to them."""
    accepted = set(known_values)
    pixel_counts: Counter[int] = Counter()
    largest_counts: Counter[int] = Counter()
    for metadata in masks.values():
        for value, pixel_count, is_exact in metadata["regions"]:
            pixel_counts[value] += pixel_count
            largest_counts[value] = max(largest_counts[value], pixel_count)
            if is_exact:
                accepted.add(value)
    matches = {}
    for value, _ in pixel_counts.most_common():
        is_small = largest_counts[value] < _MIN_REGION_PIXELS
        radius = 2 * NOISE_RADIUS if is_small else NOISE_RADIUS
        match = _find_nearest_mask_value(value, accepted, radius)
        # Chroma subsampling mixes the color of a small region with that of its surroundings.
        if match in accepted or not (is_small and value >= COLOR_FLAG and _is_mixture_of_class_colors(value, accepted)):
            matches[value] = match
            accepted.add(match)
    region_values = set(accepted)
    extremes = {value for metadata in masks.values() for value in metadata["extremes"]}
    origin = unpack_colors([next(iter(matches.values()), 0)])
    ordered = sorted(extremes)
    # Of the partly covered pixels of a thin object, the one farthest from the background is closest to its color.
    for index in np.argsort(-np.linalg.norm(unpack_colors(ordered) - origin, axis=1), kind="stable"):
        value = ordered[index]
        if value not in matches and not _is_mixture_of_class_colors(value, accepted):
            matches[value] = _find_nearest_mask_value(value, accepted, NOISE_RADIUS)
            accepted.add(matches[value])
    # The blend of a thin object with a bright neighbor is farther from the background, so it was accepted first.
    for value in sorted(accepted - region_values):
        sources = [metadata for metadata in masks.values() if value in map(matches.get, metadata["extremes"])]
        others = accepted - {value}
        if value >= COLOR_FLAG and all(
            metadata["is_lossy"]
            and _is_mixture_of_class_colors(value, _find_class_values_in_blended_mask(metadata, others))
            for metadata in sources
        ):
            accepted.remove(value)
    return {
        name: {
            matches[value]
            for value in (*(region[0] for region in metadata["regions"]), *metadata["extremes"])
            if matches.get(value) in accepted
        }
        for name, metadata in masks.items()
    }


def check_lossy_colors(masks: Mapping[str, FileMetadata], class_values: Collection[int]) -> None:
    """Raise `UserError` if a lossy mask has a color that may be a blend or a class missing from `class_values`.

    A small object may have no uniform region after compression, and its color may lie between those of classes that
    occur only in other masks.
    """
    for name, metadata in masks.items():
        if not metadata["is_lossy"] or "regions" not in metadata:
            continue
        present = _find_class_values_in_blended_mask(metadata, class_values)
        # A thin object of a class that is not `present` has only partly covered pixels, which a pair explains.
        mixtures = [present, *product(present or class_values, class_values)]
        for value in metadata["extremes"]:
            check_argument(
                value < COLOR_FLAG
                or any(_is_mixture_of_class_colors(value, colors, _MAX_SMOOTHED_BLEND_ERROR) for colors in mixtures),
                f"The mask {name} has lossy compression and the color {format_mask_value(value)}, "
                "which may be a class or "
                "a compression artifact. Export the masks again as PNG.",
            )


def _find_class_values_in_blended_mask(metadata: FileMetadata, class_values: Collection[int]) -> set[int]:
    """Return those of `class_values` that a region or an extreme value of one blended mask matches."""
    values = [*(region[0] for region in metadata["regions"]), *metadata["extremes"]]
    return {_find_nearest_mask_value(value, class_values, 2 * NOISE_RADIUS) for value in values} & set(class_values)


def select_mask_rounding_values(blended_values: Collection[int], class_values: Iterable[int]) -> list[int]:
    """Return the values that a blended pixel may be rounded to: `blended_values` and all isolated `class_values`."""
    values = sorted({*blended_values, *class_values})
    colors = unpack_colors(values)
    neighbor_counts = (compute_color_distances(colors, colors) <= NOISE_RADIUS).sum(1)
    return [
        value for value, count in zip(values, neighbor_counts, strict=True) if value in blended_values or count == 1
    ]


def round_blended_pixels(values: np.ndarray, targets: Sequence[int]) -> np.ndarray:
    """Return the index in `targets` of the class value of each pixel in the (H,W) `values` of a blended mask."""
    target_colors = unpack_colors(targets).astype(np.float32)

    def find_nearest(distinct_values: np.ndarray) -> np.ndarray:
        scores = 2 * unpack_colors(distinct_values) @ target_colors.T - (target_colors**2).sum(1)
        return scores.argmax(1).astype(np.uint8)

    labels = map_values_with_lookup_table(values, find_nearest)
    if len(np.unique(run_length_encode_mask(labels)[0])) > 2:
        _relabel_edges(labels, values, targets)
    return labels


def _relabel_edges(labels: np.ndarray, values: np.ndarray, targets: Sequence[int]) -> None:
    """Give a pixel on the edge between two regions the label of one of them, even if a third color is nearer."""
    is_interior = scipy.ndimage.minimum_filter(labels, 3) == scipy.ndimage.maximum_filter(labels, 3)
    is_interior |= find_uniform_pixels(values) & (values == np.asarray(targets).take(labels))
    rows, columns = np.nonzero(~is_interior)
    neighbor_rows = (rows[:, None] + _NEIGHBOR_OFFSETS[:, 0]).clip(0, labels.shape[0] - 1)
    neighbor_columns = (columns[:, None] + _NEIGHBOR_OFFSETS[:, 1]).clip(0, labels.shape[1] - 1)
    neighbors = labels[neighbor_rows, neighbor_columns]
    is_candidate = is_interior[neighbor_rows, neighbor_columns]
    target_colors = unpack_colors(targets).astype(np.float32)
    distances = np.square(target_colors[neighbors] - unpack_colors(values[rows, columns])[:, None]).sum(-1)
    nearest = neighbors[np.arange(len(rows)), np.where(is_candidate, distances, np.inf).argmin(1)]
    # A thin object inside one region has one neighboring label and is kept.
    is_edge = (is_candidate & (neighbors != nearest[:, None])).any(1)
    labels[rows[is_edge], columns[is_edge]] = nearest[is_edge]


def _find_nearest_mask_value(value: int, accepted: Collection[int], radius: int) -> int:
    """Return the nearest of `accepted` within `radius`, or else black or white within half of it, or else `value`."""
    for candidates, limit in ((sorted(accepted), radius), ([0, 255], NOISE_RADIUS // 2)):
        distances = compute_color_distances(unpack_colors([value]), unpack_colors(candidates))[0]
        if candidates and distances.min() <= limit:
            return candidates[distances.argmin()]
    return value


def _is_mixture_of_class_colors(value: int, class_values: Collection[int], max_error: int = _MAX_BLEND_ERROR) -> bool:
    """Whether `value` is within `max_error` of a convex combination of `class_values`."""
    if not class_values:
        return False
    colors = unpack_colors(list(class_values)).T.astype(float)
    color = unpack_colors([value])[0]
    # The heavily weighted last row makes the coefficients sum to 1.
    weights, _ = scipy.optimize.nnls(np.vstack([colors, np.full(len(class_values), 1e4)]), np.append(color, 1e4))
    return bool(np.abs(colors @ weights - color).max() <= max_error)
