"""Simulation of the artifacts of a low-quality camera."""

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from erasing_app.runtime.jit import jit_compile_with_cache

Float32Array = NDArray[np.float32]
f32 = np.float32


def apply_camera_effects(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply a random color shift, blur, illumination, exposure, haze and noise to each uint8 CPU image (N,C,H,W)."""
    image_count, channel_count, height, width = images.shape

    def sample_zero_inflated(probability: float, max_value: float) -> NDArray[np.float64]:
        return np.where(rng.random(image_count) < probability, rng.uniform(0, max_value, image_count), 0)

    saturation = rng.uniform(-0.1, 1.5, (image_count, 1, 1)).clip(0)
    color_matrices = saturation * np.eye(channel_count) + (1 - saturation) / channel_count
    color_matrices *= np.exp(
        rng.normal(-0.03, 0.16, (image_count, 1, 1)) + rng.normal(0, 0.07, (image_count, channel_count, 1))
    )
    # A negative weight sharpens, as many webcams do.
    blur_weights = rng.uniform(-0.12, 0.3, (image_count, 1)) + rng.normal(0, 0.03, (image_count, 2))
    illumination_parameters = np.column_stack([rng.normal(0, 0.25, (image_count, 2)), sample_zero_inflated(0.5, 1.1)])
    tone_parameters = np.column_stack(
        [rng.uniform(-0.6, 0.6, image_count), sample_zero_inflated(0.35, 0.3), sample_zero_inflated(0.7, 0.035)]
    )
    noise = rng.standard_normal(2 * channel_count * height * width, f32)
    noise_offsets = rng.integers(len(noise) // 2, size=image_count)
    output = np.empty(images.shape, np.uint8)
    parameters = (
        array.astype(f32) for array in (color_matrices / 255, blur_weights, illumination_parameters, tone_parameters)
    )
    _apply_camera_effects_kernel(images.contiguous().numpy(), *parameters, noise, noise_offsets, output)
    return torch.from_numpy(output)


@jit_compile_with_cache(nogil=True, fastmath=True)
def _apply_camera_effects_kernel(
    images: NDArray[np.uint8],
    color_matrices: Float32Array,
    blur_weights: Float32Array,
    illumination_parameters: Float32Array,
    tone_parameters: Float32Array,
    noise: Float32Array,
    noise_offsets: NDArray[np.int64],
    output: NDArray[np.uint8],
) -> None:
    image_count, channel_count, height, width = images.shape
    pixel_count = height * width
    plane = np.empty(pixel_count, f32)
    scratch = np.empty(pixel_count, f32)
    illumination = np.empty(pixel_count, f32)
    for index in range(image_count):
        _write_brightness_map(illumination_parameters[index], illumination.reshape(height, width))
        curvature, haze, noise_std = tone_parameters[index]
        for channel in range(channel_count):
            plane[:] = 0
            for source_channel in range(channel_count):
                weight = color_matrices[index, channel, source_channel]
                values = images[index, source_channel].reshape(pixel_count)
                for pixel in range(pixel_count):
                    plane[pixel] += weight * values[pixel]
            _blur_axis(plane, width, blur_weights[index, 0], scratch)
            _blur_axis(scratch, 1, blur_weights[index, 1], plane)
            for row in range(0, pixel_count, width):
                plane[row] = scratch[row]
                plane[row + width - 1] = scratch[row + width - 1]
            channel_noise = noise[noise_offsets[index] + channel * pixel_count :]
            output_plane = output[index, channel].reshape(pixel_count)
            for pixel in range(pixel_count):
                value = min(plane[pixel] * illumination[pixel], f32(1))
                value += (f32(1) - value) * (curvature * value + haze) + noise_std * channel_noise[pixel]
                output_plane[pixel] = np.int32(min(max(value, f32(0)), f32(1)) * f32(255) + f32(0.5))


@njit(fastmath=True)
def _write_brightness_map(parameters: Float32Array, output: Float32Array) -> None:
    """Write a linear brightness gradient with vignetting to `output` (H,W)."""
    height, width = output.shape
    slope_y, slope_x, vignette = parameters
    for row in range(height):
        y = f32(row / height - 0.5)
        for column in range(width):
            x = f32(column) * f32(1 / width) - f32(0.5)
            output[row, column] = f32(1) + slope_y * y + slope_x * x - vignette * (x * x + y * y - f32(0.1))


@njit(fastmath=True)
def _blur_axis(plane: Float32Array, stride: int, weight: float, output: Float32Array) -> None:
    """Apply a 3-tap filter at offsets of ±`stride`. The first and last `stride` values are copied."""
    middle = plane[stride:]
    following = plane[2 * stride :]
    output_interior = output[stride:]
    for pixel in range(stride):
        output[pixel] = plane[pixel]
        output[-1 - pixel] = plane[-1 - pixel]
    for pixel in range(len(following)):
        output_interior[pixel] = middle[pixel] + weight * (plane[pixel] + following[pixel] - f32(2) * middle[pixel])
