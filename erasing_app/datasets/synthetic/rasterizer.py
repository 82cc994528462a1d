"""Rasterization of rounded rectangles with gradients, stripes, texture and noisy edges."""

import math
from dataclasses import astuple, dataclass

import numpy as np
from numba import njit
from numpy.typing import NDArray

from erasing_app.runtime.jit import jit_compile_with_cache

Values = NDArray[np.floating] | NDArray[np.bool_] | float
TEXTURE_SIZE = 128


@dataclass
class ShapeLayer:
    """K shapes in each of N images, rendered in order. Fields broadcast to (N,K); lengths are fractions of the side.

    Attributes:
        color: RGB in 0..1, (N,K,3).
        roundness: 0 for square corners, 1 for semicircular ends.
        blur: Width of the edge.
        shading: Change of brightness from the center to a corner.
        stripes: Contrast of the stripes, of which `stripe_count` would span the image.
        grain: Contrast of a fractal texture, whose largest features have a size of about `grain_size`.
        edge_noise: Displacement of the edge and the stripes by that texture.
    """

    color: NDArray[np.floating]
    x: Values
    y: Values
    half_width: Values
    half_height: Values
    angle: Values = 0.0
    roundness: Values = 0.0
    blur: Values = 0.0
    opacity: Values = 1.0
    shading: Values = 0.0
    stripes: Values = 0.0
    stripe_count: Values = 0.0
    grain: Values = 0.0
    grain_size: Values = 1.0
    edge_noise: Values = 0.0

    def to_array(self) -> NDArray[np.float32]:
        """Return the fields in declaration order as (N,K,17)."""
        color, *other_fields = astuple(self)
        return np.stack(np.broadcast_arrays(*np.moveaxis(color, -1, 0), *other_fields), -1).astype(np.float32)


def rasterize_layers(layers: list[ShapeLayer], output: NDArray[np.uint8], rng: np.random.Generator) -> None:
    """Render `layers` from first to last into the RGB images `output` (N,3,S,S)."""
    frequency = np.hypot(np.fft.fftfreq(TEXTURE_SIZE)[:, None], np.fft.rfftfreq(TEXTURE_SIZE))
    texture = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(TEXTURE_SIZE, TEXTURE_SIZE))) / (frequency + 0.01) ** 1.4)
    texture = ((texture - texture.mean()) / texture.std()).astype(np.float32)
    _rasterize_images(np.concatenate([layer.to_array() for layer in layers], 1), texture, output)


@jit_compile_with_cache(nogil=True, fastmath=True, error_model="numpy")
def _rasterize_images(shapes: NDArray[np.float32], texture: NDArray[np.float32], output: NDArray[np.uint8]) -> None:
    side = output.shape[2]
    image = np.zeros((side, side, 3), np.float32)
    for index in range(len(output)):
        for shape in shapes[index]:
            _rasterize_shape(shape, texture, image)
        for channel in range(3):
            for row in range(side):
                for column in range(side):
                    output[index, channel, row, column] = min(max(255 * image[row, column, channel], 0), 255)


@njit(fastmath=True, error_model="numpy")
def _rasterize_shape(shape: NDArray[np.float32], texture: NDArray[np.float32], image: NDArray[np.float32]) -> None:
    x, y, width, height, angle, roundness, blur, opacity = shape[3:11]
    shading, stripes, stripe_count, grain, grain_size, edge_noise = shape[11:]
    if opacity == 0:
        return
    side = len(image)
    cos = math.cos(angle)
    sin = math.sin(angle)
    corner_radius = roundness * min(width, height)
    edge_width = blur + 1.2 / side
    extent_x = abs(cos) * width + abs(sin) * height + edge_width + 2 * edge_noise
    extent_y = abs(sin) * width + abs(cos) * height + edge_width + 2 * edge_noise
    for row in range(max(0, int((y - extent_y) * side)), min(side, int((y + extent_y) * side) + 1)):
        for column in range(max(0, int((x - extent_x) * side)), min(side, int((x + extent_x) * side) + 1)):
            dx = column / side - x
            dy = row / side - y
            u = cos * dx + sin * dy
            v = cos * dy - sin * dx
            texture_value = texture[
                int((u / grain_size + 9 + x) * TEXTURE_SIZE) % TEXTURE_SIZE,
                int((v / grain_size + 9 + y) * TEXTURE_SIZE) % TEXTURE_SIZE,
            ]
            distance_u = abs(u) - width + corner_radius
            distance_v = abs(v) - height + corner_radius
            signed_distance = (
                math.sqrt(max(distance_u, 0) ** 2 + max(distance_v, 0) ** 2)
                + min(max(distance_u, distance_v), 0)
                - corner_radius
            )
            coverage = opacity * min(0.5 - (signed_distance + edge_noise * texture_value) / edge_width, 1)
            if coverage <= 0:
                continue
            stripe_value = (
                min(max(8 * abs((u + edge_noise * texture_value) * stripe_count % 1 - 0.5) - 2, -1), 1)
                if stripes
                else 0.0
            )
            brightness = 1 + shading * (u / width + v / height) / 2 + stripes * stripe_value + grain * texture_value
            for channel in range(3):
                image[row, column, channel] += coverage * (brightness * shape[channel] - image[row, column, channel])
