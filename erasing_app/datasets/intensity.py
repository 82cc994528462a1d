"""The linear map from high-bit-depth samples (16-bit, 32-bit or floating-point) to 0..255."""

from collections.abc import Sequence

import numpy as np

from erasing_app.errors import check_argument
from erasing_app.structures.spec import IntensityRange

SAMPLE_TYPES = ("integer", "float")

_STANDARD_MAXIMA = (65535, 4095, 255, 1)
_OVERSHOOT_FRACTION = 0.02
_NO_DATA_VALUES = (-(2**31), -99999, -32768, -32767, -9999, 32767, 65535, 2**31 - 1, 2**32 - 1)
_NO_DATA_MAGNITUDE = 1e30
_MAX_SAMPLE_COUNT = 2**20
_OUTLIER_PIXEL_FRACTION = 0.002
_OUTLIER_IMAGE_FRACTION = 0.02
_MAX_FLATTENED_IMAGE_FRACTION = 0.05


def get_pixel_type_name(samples: np.ndarray) -> str:
    return "float" if samples.dtype.kind == "f" else "integer"


def measure_intensity_range(samples: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of an image, without NaN, no-data markers, saturated and hot pixels."""
    stride = max(1, int((samples.size / _MAX_SAMPLE_COUNT) ** 0.5))
    values = samples[::stride, ::stride].ravel()
    values = values[np.abs(values) < _NO_DATA_MAGNITUDE].astype(np.float64)
    if not values.size:
        return 0.0, 0.0
    unmarked = values[~np.isin(values, _NO_DATA_VALUES)]
    if unmarked.size and np.ptp(unmarked):
        values = unmarked
    return _compute_range_without_outliers(values, values, _OUTLIER_PIXEL_FRACTION)


def choose_dataset_intensity_ranges(
    image_ranges: Sequence[IntensityRange], has_8_bit_images: bool
) -> tuple[IntensityRange, ...]:
    """Return one range for each sample type in `image_ranges`, the results of `measure_intensity_range`.

    Raises:
        UserError: If a common range would leave many images with fewer than two gray levels.
    """
    dataset_ranges = []
    for sample_type in SAMPLE_TYPES:
        bounds = [(low, high) for image_type, low, high in image_ranges if image_type == sample_type]
        if not bounds:
            continue
        lows, highs = np.array(bounds).T
        low, high = _compute_range_without_outliers(lows, highs, _OUTLIER_IMAGE_FRACTION)
        spans = highs - lows
        flattened_count = np.count_nonzero((spans > 0) & (spans < (high - low) / 128))
        check_argument(
            flattened_count <= _MAX_FLATTENED_IMAGE_FRACTION * len(bounds),
            f"The {sample_type} images have values in {low:g}..{high:g}, but {flattened_count:,} of {len(bounds):,} "
            "span less than 1% of that range and would be blank. If they use another unit, pass "
            f"--data.intensity_range per_image. If they are dark, pass --data.intensity_range '[{low:g}, {high:g}]'.",
        )
        # Next to 8-bit files, a standard range gives equal brightness to equal content, so it is preferred.
        min_coverage = 1 / 8 if has_8_bit_images else 1 / 2
        dataset_ranges.append((sample_type, *_round_to_standard_range(low, high, min_coverage)))
    return tuple(dataset_ranges)


def choose_image_intensity_range(
    measured: IntensityRange, dataset_ranges: Sequence[IntensityRange]
) -> tuple[float, float]:
    """Return the range for an image of a sample type that `dataset_ranges` lacks."""
    _, low, high = measured
    for _, dataset_low, dataset_high in dataset_ranges:
        if _covers_range(low, high, dataset_low, dataset_high, 1 / 32):
            return dataset_low, dataset_high
    return _round_to_standard_range(low, high, 1 / 8)


def choose_format_1_intensity_range(samples: np.ndarray) -> tuple[float, float]:
    """Return the range that runs of format 1 were trained with."""
    if get_pixel_type_name(samples) == "integer":
        return 0, 65535
    maximum = np.nan_to_num(samples).max()
    return 0, next((high for high in (1, 255) if maximum <= high), 65535)


def scale_to_uint8(samples: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low`..`high` to 0..255. Values outside are clipped, and NaN becomes 0."""
    values = samples.astype(np.result_type(samples.dtype, np.float32)).clip(low, high)
    values -= low
    values *= 255 / (high - low)
    return np.nan_to_num(values, copy=False).clip(0, 255).round().astype(np.uint8)


def format_intensity_ranges(ranges: Sequence[IntensityRange]) -> str:
    return " and ".join(f"{low:.7g}..{high:.7g} ({sample_type} samples)" for sample_type, low, high in ranges)


def _compute_range_without_outliers(lows: np.ndarray, highs: np.ndarray, fraction: float) -> tuple[float, float]:
    """Return the extremes, without those of the outer `fraction` that lie far from the remaining values."""
    inner_low = np.quantile(lows, fraction, method="higher")
    inner_high = np.quantile(highs, 1 - fraction, method="lower")
    margin = 2 * (inner_high - inner_low) if inner_high > inner_low else np.inf
    return float(lows[lows >= inner_low - margin].min()), float(highs[highs <= inner_high + margin].max())


def _round_to_standard_range(low: float, high: float, min_coverage: float) -> tuple[float, float]:
    if low == high:
        maximum = next((maximum for maximum in reversed(_STANDARD_MAXIMA) if high <= maximum), high)
        return min(low, 0.0), float(maximum)
    for maximum in _STANDARD_MAXIMA:
        if _covers_range(low, high, 0, maximum, min_coverage):
            return 0.0, float(maximum)
    return low, high


def _covers_range(low: float, high: float, outer_low: float, outer_high: float, min_coverage: float) -> bool:
    """Whether `low`..`high` lies in the outer range, up to a small overshoot, and spans `min_coverage` of it."""
    span = outer_high - outer_low
    overshoot = max(outer_low - low, high - outer_high)
    return overshoot <= _OVERSHOOT_FRACTION * span and high - low >= min_coverage * span
