"""Sampling of the erased rectangles: the paper's Algorithm 1, and the variants that other libraries use."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from erasing_app.errors import check_argument, create_unknown_name_error
from erasing_app.runtime.jit import jit_compile_with_cache
from erasing_app.transforms.rng import generate_counter_based_random_bits, sample_uniform

Placement = Literal["paper", "fit"]
AspectDistribution = Literal["uniform", "log"]
Rectangles = NDArray[np.int32]
"""(N, count, 4): top, left, height and width. An all-zero rectangle is empty."""

MAX_ATTEMPTS = 100_000
"""Limit of the rejection sampling, for settings that accept few candidates. The defaults need about 4 attempts."""


@dataclass(frozen=True)
class RectangleSampler:
    """The distribution of the erased rectangles. `RandomErasing` documents the fields."""

    p: float
    area: tuple[float, ...]
    aspect: tuple[float, ...]
    placement: Placement
    aspect_law: AspectDistribution
    count: int

    def __post_init__(self) -> None:
        check_argument(0 <= self.p <= 1, f"p must be a probability in [0, 1], got {self.p}.")
        check_argument(
            len(self.area) == 2 and 0 <= self.area[0] <= self.area[1] <= 1 and self.area[1] > 0,
            f"area must be fractions (min, max) with 0 <= min <= max <= 1 and max > 0, got {self.area}.",
        )
        check_argument(
            len(self.aspect) == 2 and 0 < self.aspect[0] <= self.aspect[1] < math.inf,
            f"aspect must be height / width ratios (min, max) with 0 < min <= max, got {self.aspect}.",
        )
        check_argument(
            isinstance(self.count, int) and self.count >= 1, f"count must be an integer >= 1, got {self.count}."
        )
        if self.placement not in get_args(Placement):
            raise create_unknown_name_error("placement", self.placement, get_args(Placement))
        if self.aspect_law not in get_args(AspectDistribution):
            raise create_unknown_name_error("aspect_law", self.aspect_law, get_args(AspectDistribution))

    def sample_rectangles(self, image_count: int, height: int, width: int, key: int) -> Rectangles:
        """Return the rectangles of `image_count` images of size (`height`, `width`), determined by `key`."""
        is_paper_placement = self.placement == "paper"
        is_log_aspect = self.aspect_law == "log"
        return _sample_rectangles(
            image_count,
            self.count,
            height,
            width,
            self.p,
            *self.area,
            *self.aspect,
            is_paper_placement,
            is_log_aspect,
            key,
        )

    def sample_rectangles_in_regions(
        self, regions: NDArray[np.float64], height: int, width: int, key: int
    ) -> Rectangles:
        """Return the rectangles of one image, treating the pixels fully inside each of `regions` (M,4) as an image."""
        corners = np.hstack([np.ceil(regions[:, :2]), np.floor(regions[:, 2:])]).clip(0, [width, height] * 2)
        rectangles = np.zeros((len(regions), self.count, 4), np.int32)
        for index, (left, top, right, bottom) in enumerate(np.nan_to_num(corners).astype(int).tolist()):
            if right > left and bottom > top:
                relative = self.sample_rectangles(1, bottom - top, right - left, hash((key, index)))
                rectangles[index] = relative[0] + (top, left, 0, 0)
        return rectangles.reshape(1, -1, 4)


@jit_compile_with_cache("i4[:, :, ::1](i8, i8, i8, i8, f8, f8, f8, f8, f8, b1, b1, i8)", nogil=True)
def _sample_rectangles(
    image_count: int,
    count: int,
    height: int,
    width: int,
    p: float,
    min_fraction: float,
    max_fraction: float,
    min_aspect: float,
    max_aspect: float,
    is_paper_placement: bool,
    is_log_aspect: bool,
    key: int,
) -> Rectangles:
    """Sample `count` rectangles for each selected image by rejection sampling."""
    rectangles = np.zeros((image_count, count, 4), np.int32)
    # Areas outside these bounds are always rejected, so excluding them does not change the distribution.
    min_area = max(min_fraction * height * width, 1.0, min_aspect, 1 / max_aspect)
    max_area = min(max_fraction * height * width, (height + 0.5) ** 2 / min_aspect, (width + 0.5) ** 2 * max_aspect)
    if min_area > max_area:
        return rectangles
    for image in range(image_count):
        image_key = np.int64(generate_counter_based_random_bits(key, image))
        if sample_uniform(image_key, 0) >= p:
            continue
        accepted_count = 0
        for counter in range(1, 4 * MAX_ATTEMPTS * count, 4):
            area = min_area + (max_area - min_area) * sample_uniform(image_key, counter)
            quantile = sample_uniform(image_key, counter + 1)
            if is_log_aspect:
                aspect = min_aspect * (max_aspect / min_aspect) ** quantile
            else:
                aspect = min_aspect + (max_aspect - min_aspect) * quantile
            exact_height = math.sqrt(area * aspect)
            exact_width = math.sqrt(area / aspect)
            rectangle_height = round(exact_height)
            rectangle_width = round(exact_width)
            if min(exact_height, exact_width) < 1 or rectangle_height > height or rectangle_width > width:
                continue
            top = int(
                sample_uniform(image_key, counter + 2)
                * (height if is_paper_placement else height - rectangle_height + 1)
            )
            left = int(
                sample_uniform(image_key, counter + 3) * (width if is_paper_placement else width - rectangle_width + 1)
            )
            if top + rectangle_height > height or left + rectangle_width > width:
                continue
            rectangle = rectangles[image, accepted_count]
            rectangle[0] = top
            rectangle[1] = left
            rectangle[2] = rectangle_height
            rectangle[3] = rectangle_width
            accepted_count += 1
            if accepted_count == count:
                break
    return rectangles
