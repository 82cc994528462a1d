"""Elastic fields (Simard et al. 2003): uniform noise for each pixel, smoothed by a Gaussian."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from erasing_app.runtime.devices import copy_to_device
from erasing_app.runtime.jit import jit_compile_with_cache
from erasing_app.transforms.rng import generate_counter_based_random_bits

GRID_SPACING = 0.8
"""Distance between the points of the coarse grid, in sigmas. The field is then within about 0.1% of a direct blur."""


def sample_displacement_noise(key: int, sample_indices: range, size: tuple[int, int]) -> Tensor:
    """Return int8 noise (N,2,H,W) for `sample_indices` of a batch. A value v encodes (v + 0.5) / 128, in -1..1."""
    length = 2 * size[0] * size[1]
    words = np.empty((len(sample_indices), math.ceil(length / 8)), np.uint64)
    _fill_random_uint64(key, sample_indices.start * words.shape[1], words.reshape(-1))
    return torch.from_numpy(words.view(np.int8)[:, :length].reshape(-1, 2, *size))


@jit_compile_with_cache(nogil=True)
def _fill_random_uint64(key: int, first_counter: int, words: NDArray[np.uint64]) -> None:
    for index in range(len(words)):
        words[index] = generate_counter_based_random_bits(key, first_counter + index)


def compute_displacement_field(noise: Tensor, alpha: float, sigma: float) -> Tensor:
    """Return the (y, x) displacements (N,2,H,W) in pixels: `alpha` times `noise` blurred by a Gaussian of `sigma`.

    The Gaussian is factored into two narrower ones, and the result of the first is stored on a coarse grid, so the
    cost does not grow with `sigma`. Borders are reflected.
    """
    downsample_rows, upsample_rows = _get_blur_matrices(noise.shape[-2], sigma, noise.device)
    downsample_columns, upsample_columns = _get_blur_matrices(noise.shape[-1], sigma, noise.device)
    with torch.autocast(noise.device.type, enabled=False):
        coarse = _right_multiply_blur_matrix(downsample_columns, _left_multiply_blur_matrix(downsample_rows, noise))
        return _left_multiply_blur_matrix(
            upsample_rows, _right_multiply_blur_matrix(upsample_columns, coarse.add_(0.5).mul_(alpha / 128))
        )


@lru_cache(maxsize=64)
def _get_blur_matrices(length: int, sigma: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the matrices that blur `length` values onto the coarse grid, and back to full resolution."""
    relative_sigma = min(sigma / length, 2)  # a wider Gaussian also yields only the mean
    grid_length = math.ceil(1 / (GRID_SPACING * relative_sigma))
    if grid_length >= length:
        downsample = _compute_gaussian_matrix(length, length, relative_sigma)
        upsample = np.eye(length, dtype=np.float32)
    else:
        downsample = _compute_gaussian_matrix(grid_length, length, relative_sigma / math.sqrt(2))
        upsample = _compute_gaussian_matrix(length, grid_length, relative_sigma / math.sqrt(2))
    return copy_to_device(downsample, device), copy_to_device(upsample, device)


def _compute_gaussian_matrix(output_length: int, input_length: int, sigma: float) -> NDArray[np.float32]:
    """Return the blur matrix between two uniform grids on [0, 1], with reflection at both ends."""
    targets, sources = ((np.arange(length) + 0.5) / length for length in (output_length, input_length))
    reflection_count = math.ceil(3 * sigma)
    reflections = (
        2 * period + sign * sources for period in range(-reflection_count, reflection_count + 1) for sign in (1, -1)
    )
    weights = np.zeros((output_length, input_length))
    for reflected in reflections:
        weights += np.exp(-0.5 * ((targets[:, None] - reflected) / sigma) ** 2)
    weights[weights < 1e-4] = 0
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _right_multiply_blur_matrix(matrix: Tensor, planes: Tensor) -> Tensor:
    """Return `planes @ matrix.T`. The banded product needs two transposes, so it is used only for large matrices."""
    return planes @ matrix.T if min(matrix.shape) < 80 else _left_multiply_blur_matrix(matrix, planes.mT).mT


def _left_multiply_blur_matrix(matrix: Tensor, planes: Tensor) -> Tensor:
    """Return `matrix @ planes`. On a CPU, the zeros outside the band of `matrix` are skipped."""
    if not planes.is_cpu:
        return matrix @ planes.float()
    output = np.empty((*planes.shape[:2], len(matrix), planes.shape[-1]), np.float32)
    _multiply_banded(
        matrix.numpy(), planes.float().contiguous().flatten(0, 1).numpy(), output.reshape(-1, *output.shape[2:])
    )
    return torch.from_numpy(output)


@jit_compile_with_cache(nogil=True, fastmath={"contract"})
def _multiply_banded(matrix: NDArray[np.float32], planes: NDArray[np.float32], output: NDArray[np.float32]) -> None:
    """Write `matrix @ planes` to `output`, reading only the nonzero band of each row of `matrix`."""
    plane_count, _, width = planes.shape
    band_limits = np.zeros((len(matrix), 2), np.int64)
    for row in range(len(matrix)):
        band = np.nonzero(matrix[row])[0]
        band_limits[row, 0] = band[0]
        band_limits[row, 1] = band[-1]
    for plane in range(plane_count):
        for row in range(len(matrix)):
            first = band_limits[row, 0]
            last = band_limits[row, 1]
            for x in range(width):
                output[plane, row, x] = 0
            # Unrolled by 4 to reduce stores. Indices past the band are clamped, and have weight 0.
            for index0 in range(first, last + 1, 4):
                index1 = min(index0 + 1, last)
                index2 = min(index0 + 2, last)
                index3 = min(index0 + 3, last)
                weight0 = matrix[row, index0]
                weight1 = matrix[row, index1] if index1 > index0 else np.float32(0)
                weight2 = matrix[row, index2] if index2 > index1 else np.float32(0)
                weight3 = matrix[row, index3] if index3 > index2 else np.float32(0)
                for x in range(width):
                    total = (
                        output[plane, row, x] + weight0 * planes[plane, index0, x] + weight1 * planes[plane, index1, x]
                    )
                    output[plane, row, x] = (
                        total + weight2 * planes[plane, index2, x] + weight3 * planes[plane, index3, x]
                    )
