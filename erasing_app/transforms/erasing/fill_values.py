"""The fill of Random Erasing: its configuration, and its values in the units of the image tensor."""

from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from erasing_app.errors import check_argument, create_unknown_name_error

FillName = Literal["noise", "mean", "released"]
ChannelValues = tuple[float, ...]

IMAGENET_MEAN = (125.0, 122.0, 114.0)
RELEASED_FILL = (0.4914, 0.4822, 0.4465)
"""The constant that the authors' code writes, in normalized units. Grayscale images use the first value."""


class FillValues(NamedTuple):
    """Channel c is filled with `base[c] + step[c] * byte`. If `is_noise`, each value has its own random byte."""

    base: NDArray[np.float64]
    step: NDArray[np.float64]
    is_noise: bool


@dataclass(frozen=True)
class FillConfig:
    """A fill name or a color in 0..255, and the `mean` and `std` with which the images are normalized, if any."""

    color: FillName | ChannelValues
    mean: ChannelValues | None = None
    std: ChannelValues | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.color, str):
            is_valid = self.color and all(0 <= value <= 255 for value in self.color)
            check_argument(is_valid, f"fill must be in 0..255 for every image dtype, got {self.color}.")
        elif self.color not in get_args(FillName):
            raise create_unknown_name_error("fill", self.color, get_args(FillName))
        check_argument(
            (self.mean is None) == (self.std is None),
            f"mean and std must both be set or both be None, got mean={self.mean} and std={self.std}.",
        )
        check_argument(self.mean is None or np.isfinite(self.mean).all(), f"mean must be finite, got {self.mean}.")
        check_argument(
            self.std is None or all(value > 0 for value in self.std), f"std must be positive, got {self.std}."
        )

    @property
    def name(self) -> str:
        """The name of the equivalent fill in an occlusion report."""
        if isinstance(self.color, str):
            return "colour" if self.color == "released" else self.color
        if max(self.color) == 0:
            return "black"
        return "white" if min(self.color) == 255 else "colour"


def convert_to_channel_values(values: object) -> ChannelValues:
    """Convert a number, a sequence or a tensor to a flat tuple of floats."""
    return tuple(np.asarray(values, dtype=float).ravel().tolist())


def compute_reference_code_fill_color(mean: ChannelValues, std: ChannelValues, channel_count: int) -> ChannelValues:
    """Return the color in 0..255 that equals `RELEASED_FILL` after normalization with `mean` and `std`."""
    check_argument(channel_count in (1, 3), f"fill='released' requires 1 or 3 channels, got {channel_count}.")
    color = np.array(RELEASED_FILL[:channel_count]) * _broadcast_to_channels(
        "std", std, channel_count
    ) + _broadcast_to_channels("mean", mean, channel_count)
    return convert_to_channel_values(255 * color.clip(0, 1))


@lru_cache(maxsize=64)
def compute_fill_values(fill: FillConfig, channel_count: int, is_uint8: bool) -> FillValues:
    """Convert `fill` to the units of uint8 or float images with `channel_count` channels."""
    is_noise = fill.color == "noise"
    base = _broadcast_to_channels("fill", _resolve_color(fill, channel_count), channel_count)
    step = np.full(channel_count, 1.0 if is_noise else 0.0)
    if is_uint8:
        check_argument(
            fill.mean is None, "mean and std apply to normalized floats, but the images are uint8. Remove them."
        )
        return FillValues(base.round(), step, is_noise)
    mean = _broadcast_to_channels("mean", fill.mean or (0,), channel_count)
    std = _broadcast_to_channels("std", fill.std or (1,), channel_count)
    return FillValues((base / 255 - mean) / std, step / 255 / std, is_noise)


def _resolve_color(fill: FillConfig, channel_count: int) -> ChannelValues:
    """Return the color of `fill` in 0..255. For noise, it is the offset 0."""
    if not isinstance(fill.color, str):
        return fill.color
    if fill.color == "noise":
        return (0.0,)
    if fill.color == "mean":
        return IMAGENET_MEAN if channel_count == 3 else (fmean(IMAGENET_MEAN),)
    check_argument(fill.mean, "fill='released' is a constant in normalized units. Set mean and std.")
    return compute_reference_code_fill_color(fill.mean or (), fill.std or (), channel_count)


def _broadcast_to_channels(name: str, values: ChannelValues, channel_count: int) -> NDArray[np.float64]:
    """Return one of `values` for each channel. `name` is the parameter that an error reports."""
    check_argument(
        len(values) in (1, channel_count),
        f"{name} has {len(values)} values, but the images have {channel_count} channels.",
    )
    return np.full(channel_count, values, dtype=np.float64)
