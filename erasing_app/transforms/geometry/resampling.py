"""Resampling of images at affine positions plus displacements, with zero padding."""

from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample

from erasing_app.runtime.jit import jit_compile_with_cache

MAX_UNIT_VALUE = 1.05
"""The largest value of a float image that counts as being in 0..1, with rounding and interpolation errors."""


class WarpParameters(NamedTuple):
    """The sampled float32 parameters of each image in a batch.

    Attributes:
        matrices: (N,2,3). They map (row, column, 1) of the output to (row, column) of the input.
        fields: (N,2,H,W), added to those positions; None for no elastic distortion.
        gains: (N,), the brightness factors.
    """

    matrices: Tensor
    fields: Tensor | None
    gains: Tensor


def resample_batch(images: Tensor, masks: Tensor | None, parameters: WarpParameters) -> tuple[Tensor, Tensor | None]:
    """Warp `images` (N,C,H,W) bilinearly, and `masks` (N,H,W): integers by nearest neighbor, floats bilinearly."""
    if masks is not None and masks.is_floating_point():
        alphas, _ = resample_batch(masks[:, None], None, parameters._replace(gains=torch.ones_like(parameters.gains)))
        return resample_batch(images, None, parameters)[0], alphas[:, 0]
    if images.is_cpu and not images.requires_grad:
        return resample_with_numba(images, masks, parameters)
    return resample_with_torch(images, masks, parameters)


def resample_with_torch(
    images: Tensor, masks: Tensor | None, parameters: WarpParameters
) -> tuple[Tensor, Tensor | None]:
    """Implement `resample_batch` for any device, with gradients."""
    height, width = images.shape[-2:]
    rows = torch.arange(height, device=images.device)[:, None]
    columns = torch.arange(width, device=images.device)
    row_coefficients, column_coefficients, offset = parameters.matrices[..., None, None].unbind(2)
    positions = row_coefficients * rows + column_coefficients * columns + offset
    if parameters.fields is not None:
        positions += parameters.fields
    grid = torch.stack([(2 * positions[:, 1] + 1) / width - 1, (2 * positions[:, 0] + 1) / height - 1], dim=-1)
    moved = grid_sample(images.float(), grid, align_corners=False) * parameters.gains[:, None, None, None]
    moved = moved if images.is_floating_point() else moved.add_(0.5)
    moved = moved.clamp(max=_compute_white_levels(images)[:, None, None, None])
    if masks is not None:
        masks = grid_sample(masks[:, None].float(), grid, mode="nearest", align_corners=False)[:, 0].to(masks.dtype)
    return moved.to(images.dtype), masks


def resample_with_numba(
    images: Tensor, masks: Tensor | None, parameters: WarpParameters
) -> tuple[Tensor, Tensor | None]:
    """Implement `resample_batch` on one CPU core, without gradients."""
    is_float = images.is_floating_point()
    source = (images.float() if is_float else images).contiguous().numpy()
    source_masks = np.empty((0, 0, 0), np.uint8) if masks is None else masks.contiguous().numpy()
    fields = np.empty((0, 0, 0, 0), np.float32) if parameters.fields is None else parameters.fields.contiguous().numpy()
    moved = np.empty_like(source)
    moved_masks = np.empty_like(source_masks)
    matrices = parameters.matrices.numpy()
    _resample_bilinear(source, source_masks, matrices, fields, parameters.gains.numpy(), is_float, moved, moved_masks)
    return torch.from_numpy(moved).to(images.dtype), None if masks is None else torch.from_numpy(moved_masks)


def _compute_white_levels(images: Tensor) -> Tensor:
    """Return the value (N,) at which brightening saturates. Floats that are not in 0..1 have no known white level."""
    if not images.is_floating_point():
        return torch.full((len(images),), 255, dtype=torch.float32, device=images.device)
    peaks = images.detach().amax((1, 2, 3)).float()
    return peaks.clamp(min=1).masked_fill(peaks > MAX_UNIT_VALUE, torch.finfo(torch.float32).max)


@jit_compile_with_cache(nogil=True, fastmath={"contract", "nnan", "nsz"})
def _resample_bilinear(
    images: NDArray,
    masks: NDArray,
    matrices: NDArray,
    fields: NDArray,
    gains: NDArray,
    is_float: bool,
    moved: NDArray,
    moved_masks: NDArray,
) -> None:
    image_count, channel_count, height, width = images.shape
    # Zero padding, of one pixel before and two after, avoids a bounds check on each read.
    stride = width + 3
    pixel_count = height * width
    padded_plane = np.zeros((height + 3) * stride, np.float32)
    padded_mask = np.zeros((height + 3) * stride, masks.dtype)
    zero_field = np.zeros((2, height, width), np.float32)
    corner_indices = np.empty(pixel_count, np.uint32)
    nearest_indices = np.empty(pixel_count, np.uint32)
    y_weights = np.empty(pixel_count, np.float32)
    x_weights = np.empty(pixel_count, np.float32)
    rounding = np.float32(0 if is_float else 0.5)
    for index in range(image_count):
        max_value = _compute_float_white_level(images[index].reshape(-1)) if is_float else np.float32(255)
        _compute_source_indices(
            matrices[index],
            fields[index] if len(fields) else zero_field,
            corner_indices,
            nearest_indices,
            y_weights,
            x_weights,
        )
        for channel in range(channel_count):
            _copy_to_padded(images[index, channel], padded_plane)
            output = moved[index, channel].reshape(pixel_count)
            gain = gains[index]
            right = padded_plane[1:]
            below = padded_plane[stride:]
            diagonal = padded_plane[stride + 1 :]
            for pixel in range(pixel_count):
                corner = corner_indices[pixel]
                top = padded_plane[corner] + x_weights[pixel] * (right[corner] - padded_plane[corner])
                bottom = below[corner] + x_weights[pixel] * (diagonal[corner] - below[corner])
                output[pixel] = min((top + y_weights[pixel] * (bottom - top)) * gain + rounding, max_value)
        if len(masks):
            _copy_to_padded(masks[index], padded_mask)
            output_mask = moved_masks[index].reshape(pixel_count)
            for pixel in range(pixel_count):
                output_mask[pixel] = padded_mask[nearest_indices[pixel]]


@njit(inline="always")
def _compute_float_white_level(values: NDArray) -> np.float32:
    """Return `_compute_white_levels` of one float image. In the kernel, it needs no separate pass over the batch."""
    peak = np.float32(1)
    for index in range(len(values)):
        peak = max(peak, np.float32(values[index]))
    return peak if peak <= np.float32(MAX_UNIT_VALUE) else np.finfo(np.float32).max


@njit(inline="always")
def _compute_source_indices(
    matrix: NDArray,
    field: NDArray,
    corner_indices: NDArray,
    nearest_indices: NDArray,
    y_weights: NDArray,
    x_weights: NDArray,
) -> None:
    """Write the padded source indices (top-left and nearest) and the interpolation weights of each output pixel."""
    _, height, width = field.shape
    zero = np.float32(0)
    half = np.float32(0.5)
    one = np.float32(1)
    last_row = np.float32(height + 1)
    last_column = np.float32(width + 1)
    stride = np.int32(width + 3)
    y_step = matrix[0, 1]
    x_step = matrix[1, 1]
    for row in range(height):
        y_start = matrix[0, 0] * np.float32(row) + matrix[0, 2] + one
        x_start = matrix[1, 0] * np.float32(row) + matrix[1, 2] + one
        for column in range(width):
            y = min(max(y_start + y_step * np.float32(column) + field[0, row, column], zero), last_row)
            x = min(max(x_start + x_step * np.float32(column) + field[1, row, column], zero), last_column)
            pixel = np.uint64(row * width + column)
            corner_indices[pixel] = np.int32(y) * stride + np.int32(x)
            nearest_indices[pixel] = np.int32(y + half) * stride + np.int32(x + half)
            y_weights[pixel] = y - np.floor(y)
            x_weights[pixel] = x - np.floor(x)


@njit(inline="always")
def _copy_to_padded(plane: NDArray, padded: NDArray) -> None:
    """Copy `plane` (H,W) into the interior of the flat buffer `padded`, of (H+3) * (W+3) values."""
    height, width = plane.shape
    for row in range(height):
        for column in range(width):
            padded[np.uint64((row + 1) * (width + 3) + column + 1)] = plane[row, column]
