"""float32 3x3 convolutions with a quarter of the multiplications: Winograd's F(4x4, 3x3) (Lavin and Gray 2016).

A *patch* of 4x4 outputs needs 6x6 inputs. Inputs and weights are transformed to 36 *points* and multiplied pointwise. A
block holds one point of 16 patches by 16 channels, and a thread processes a *group* of patches that fits in its cache.
"""

from typing import Any

import torch
from numba import njit
from torch import Tensor

from erasing_app.kernels.cpu.gemm_tiles import (
    BLOCK_SIZE,
    TILE_ROWS,
    add_product,
    add_transposed_product,
    create_zero_tile,
    load_tile,
    store_tile,
)
from erasing_app.kernels.cpu.openmp import OpenMPKernel, get_thread_index, get_thread_range
from erasing_app.kernels.cpu.simd import prefetch_address, splat, store
from erasing_app.kernels.cpu.winograd_transform import create_transform_intrinsic
from erasing_app.kernels.support import VECTOR_WIDTH

OUTPUT_PATCH_SIZE = 4
INPUT_PATCH_SIZE = 6
POINT_COUNT = 36
# Along one axis, each point is a linear combination of six inputs, four output gradients or three weights.
INPUT_TRANSFORM = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
GRADIENT_TRANSFORM = [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]]
WEIGHT_TRANSFORM = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], device="cpu")
WEIGHT_TRANSFORM_2D = torch.kron(WEIGHT_TRANSFORM, WEIGHT_TRANSFORM).float() / 24**2
PATCH_ROW_STRIDE = INPUT_PATCH_SIZE * VECTOR_WIDTH

transform_inputs = create_transform_intrinsic(INPUT_TRANSFORM)
transform_gradients = create_transform_intrinsic(GRADIENT_TRANSFORM)
transform_outputs = create_transform_intrinsic([*zip(*GRADIENT_TRANSFORM, strict=True)])


@njit
def compute_point_stride(group_size: int, channel_count: int) -> int:
    """Return the distance between the points of a group, padded so that they map to different cache sets."""
    return group_size * channel_count + VECTOR_WIDTH


@njit
def locate_patch(patch: int, max_count: int, height: int, width: int) -> tuple[int, int, int, int]:
    """Return the image, top and left of `patch`, and the number of patches left in its row, up to `max_count`."""
    patch_rows = (height + OUTPUT_PATCH_SIZE - 1) // OUTPUT_PATCH_SIZE
    patch_columns = (width + OUTPUT_PATCH_SIZE - 1) // OUTPUT_PATCH_SIZE
    patch_row, column = divmod(patch, patch_columns)
    image, row = divmod(patch_row, patch_rows)
    return image, row * OUTPUT_PATCH_SIZE, column * OUTPUT_PATCH_SIZE, min(max_count, patch_columns - column)


@njit
def pack_patches(
    x: Any,
    shape: Any,
    first_patch: int,
    group_size: int,
    halo: int,
    scratch: Any,
    strip_offset: int,
    packed_offset: int,
) -> None:
    """Transform a group of patches into blocks in `scratch`. `halo` is 1 for inputs and 0 for output gradients.

    The layout is (point, channel block, patch, channel). Patches beyond the last image are zero.
    """
    batch_size, channel_count, height, width = shape
    point_stride = compute_point_stride(group_size, channel_count)
    row_stride = width * channel_count
    packed_count = 0
    while packed_count < group_size:
        image, top, left, run_length = locate_patch(
            first_patch + packed_count, group_size - packed_count, height, width
        )
        top = top - halo
        left = left - halo
        source_offset = (image * height + top) * row_stride + left * channel_count
        run_size = (run_length * OUTPUT_PATCH_SIZE + 2 * halo) * channel_count
        valid_start = max(-left, 0) * channel_count
        valid_stop = min(run_size, row_stride - left * channel_count) if image < batch_size else valid_start
        for k in range(valid_start, valid_stop, VECTOR_WIDTH):
            if halo:
                transform_inputs(
                    x,
                    source_offset + k,
                    row_stride,
                    -top,
                    height - top,
                    scratch,
                    strip_offset + k * INPUT_PATCH_SIZE,
                    VECTOR_WIDTH,
                    INPUT_PATCH_SIZE,
                )
            else:
                transform_gradients(
                    x,
                    source_offset + k,
                    row_stride,
                    0,
                    height - top,
                    scratch,
                    strip_offset + k * INPUT_PATCH_SIZE,
                    VECTOR_WIDTH,
                    INPUT_PATCH_SIZE,
                )
        for padding_start, padding_stop in ((0, valid_start), (valid_stop, run_size)):
            for k in range(padding_start * INPUT_PATCH_SIZE, padding_stop * INPUT_PATCH_SIZE, VECTOR_WIDTH):
                store(scratch, strip_offset + k, splat(0))
        for row in range(INPUT_PATCH_SIZE):
            for channel in range(0, channel_count, VECTOR_WIDTH):
                for patch in range(run_length):
                    strip_start = (
                        strip_offset
                        + (patch * OUTPUT_PATCH_SIZE * channel_count + channel) * INPUT_PATCH_SIZE
                        + row * VECTOR_WIDTH
                    )
                    target_offset = (
                        packed_offset
                        + row * INPUT_PATCH_SIZE * point_stride
                        + channel * group_size
                        + (packed_count + patch) * VECTOR_WIDTH
                    )
                    if halo:
                        transform_inputs(
                            scratch,
                            strip_start,
                            channel_count * INPUT_PATCH_SIZE,
                            0,
                            INPUT_PATCH_SIZE,
                            scratch,
                            target_offset,
                            point_stride,
                            INPUT_PATCH_SIZE,
                        )
                    else:
                        transform_gradients(
                            scratch,
                            strip_start,
                            channel_count * INPUT_PATCH_SIZE,
                            0,
                            INPUT_PATCH_SIZE,
                            scratch,
                            target_offset,
                            point_stride,
                            INPUT_PATCH_SIZE,
                        )
        packed_count += run_length


@njit(inline="always")
def prefetch_pixels(x: Any, first_pixel: float, pixel_count: float, channel_count: int) -> None:
    """Prefetch `pixel_count` pixels of `x` from `first_pixel`, to overlap memory access with arithmetic."""
    for offset in range(
        int(first_pixel * channel_count), int((first_pixel + pixel_count) * channel_count), VECTOR_WIDTH
    ):
        prefetch_address(x, offset)


@OpenMPKernel
def convolution_kernel(arguments: Any) -> None:
    (
        x,
        y,
        weights,
        scratch,
        scratch_size,
        strip_size,
        patch_count,
        max_group_size,
        batch_size,
        in_channels,
        height,
        width,
        out_channels,
    ) = arguments[0]
    scratch_offset = get_thread_index() * scratch_size
    pixels_per_patch = batch_size * height * width / patch_count
    start, stop = get_thread_range((patch_count + VECTOR_WIDTH - 1) // VECTOR_WIDTH)
    for first_patch in range(start * VECTOR_WIDTH, stop * VECTOR_WIDTH, max_group_size):
        group_size = min(max_group_size, stop * VECTOR_WIDTH - first_patch)
        x_point_stride = compute_point_stride(group_size, in_channels)
        y_point_stride = compute_point_stride(group_size, VECTOR_WIDTH)
        packed_y_offset = scratch_offset + strip_size
        packed_x_offset = scratch_offset + strip_size + POINT_COUNT * y_point_stride
        pack_patches(
            x,
            (batch_size, in_channels, height, width),
            first_patch,
            group_size,
            1,
            scratch,
            scratch_offset,
            packed_x_offset,
        )
        prefetch_start = first_patch * pixels_per_patch + INPUT_PATCH_SIZE * width
        prefetch_count = group_size * pixels_per_patch * VECTOR_WIDTH / (POINT_COUNT * out_channels)
        for out_channel in range(0, out_channels, VECTOR_WIDTH):
            for point in range(POINT_COUNT):
                prefetch_pixels(x, prefetch_start + group_size * pixels_per_patch, prefetch_count, in_channels)
                prefetch_pixels(y, prefetch_start, prefetch_count, out_channels)
                prefetch_start += prefetch_count
                weight_offset = (out_channel * POINT_COUNT + point * VECTOR_WIDTH) * in_channels
                for row in range(0, group_size * VECTOR_WIDTH, TILE_ROWS * VECTOR_WIDTH):
                    tile = create_zero_tile()
                    for in_channel in range(0, in_channels, VECTOR_WIDTH):
                        tile = add_product(
                            tile,
                            scratch,
                            packed_x_offset + point * x_point_stride + in_channel * group_size + row,
                            weights,
                            weight_offset + in_channel * VECTOR_WIDTH,
                        )
                    store_tile(scratch, packed_y_offset + point * y_point_stride + row, VECTOR_WIDTH, tile)
            for patch in range(min(group_size, patch_count - first_patch)):
                image, top, left, _ = locate_patch(first_patch + patch, 1, height, width)
                for column in range(INPUT_PATCH_SIZE):
                    source_offset = packed_y_offset + column * y_point_stride + patch * VECTOR_WIDTH
                    transform_outputs(
                        scratch,
                        source_offset,
                        INPUT_PATCH_SIZE * y_point_stride,
                        0,
                        INPUT_PATCH_SIZE,
                        scratch,
                        scratch_offset + column * VECTOR_WIDTH,
                        PATCH_ROW_STRIDE,
                        OUTPUT_PATCH_SIZE,
                    )
                for row in range(min(OUTPUT_PATCH_SIZE, height - top)):
                    target_offset = ((image * height + top + row) * width + left) * out_channels + out_channel
                    transform_outputs(
                        scratch,
                        scratch_offset + row * PATCH_ROW_STRIDE,
                        VECTOR_WIDTH,
                        0,
                        INPUT_PATCH_SIZE,
                        y,
                        target_offset,
                        out_channels,
                        width - left,
                    )


@OpenMPKernel
def weight_gradient_kernel(arguments: Any) -> None:
    (
        x,
        dy,
        partial_sums,
        scratch,
        scratch_size,
        strip_size,
        patch_count,
        max_group_size,
        batch_size,
        in_channels,
        height,
        width,
        out_channels,
    ) = arguments[0]
    scratch_offset = get_thread_index() * scratch_size
    pixels_per_patch = batch_size * height * width / patch_count
    start, stop = get_thread_range((patch_count + VECTOR_WIDTH - 1) // VECTOR_WIDTH)
    for first_patch in range(start * VECTOR_WIDTH, stop * VECTOR_WIDTH, max_group_size):
        group_size = min(max_group_size, stop * VECTOR_WIDTH - first_patch)
        x_point_stride = compute_point_stride(group_size, in_channels)
        y_point_stride = compute_point_stride(group_size, out_channels)
        packed_dy_offset = scratch_offset + strip_size
        packed_x_offset = scratch_offset + strip_size + POINT_COUNT * y_point_stride
        pack_patches(
            x,
            (batch_size, in_channels, height, width),
            first_patch,
            group_size,
            1,
            scratch,
            scratch_offset,
            packed_x_offset,
        )
        pack_patches(
            dy,
            (batch_size, out_channels, height, width),
            first_patch,
            group_size,
            0,
            scratch,
            scratch_offset,
            packed_dy_offset,
        )
        tile_offset = get_thread_index() * POINT_COUNT * out_channels * in_channels
        prefetch_start = (first_patch + group_size) * pixels_per_patch + INPUT_PATCH_SIZE * width
        prefetch_count = group_size * pixels_per_patch * VECTOR_WIDTH / (POINT_COUNT * out_channels)
        for point in range(POINT_COUNT):
            for out_channel in range(0, out_channels, VECTOR_WIDTH):
                prefetch_pixels(x, prefetch_start, prefetch_count, in_channels)
                prefetch_pixels(dy, prefetch_start, prefetch_count, out_channels)
                prefetch_start += prefetch_count
                gradient_offset = packed_dy_offset + point * y_point_stride + out_channel * group_size
                for in_channel in range(0, in_channels, TILE_ROWS):
                    input_offset = (
                        packed_x_offset
                        + point * x_point_stride
                        + (in_channel - in_channel % VECTOR_WIDTH) * group_size
                        + in_channel % VECTOR_WIDTH
                    )
                    tile = load_tile(partial_sums, tile_offset)
                    for block in range(0, group_size * VECTOR_WIDTH, BLOCK_SIZE):
                        tile = add_transposed_product(
                            tile, scratch, input_offset + block, scratch, gradient_offset + block
                        )
                    store_tile(partial_sums, tile_offset, VECTOR_WIDTH, tile)
                    tile_offset += TILE_ROWS * VECTOR_WIDTH


def plan_convolution(x: Tensor, out_channels: int) -> tuple[Any, ...]:
    """Return the scratch buffer, its size per thread, and the strip size, patch count, group size and dimensions.

    The strip is the part of the scratch buffer that holds values transformed along one axis only.
    """
    batch_size, in_channels, height, width = x.shape
    patch_count = batch_size * -(-height // OUTPUT_PATCH_SIZE) * -(-width // OUTPUT_PATCH_SIZE)
    # Each group reads all the weights, so large groups are faster if the weights exceed the cache.
    group_size = VECTOR_WIDTH * min(max(in_channels, out_channels, 32) // 32, 8)
    strip_size = (
        INPUT_PATCH_SIZE
        * (min(width + OUTPUT_PATCH_SIZE, group_size * OUTPUT_PATCH_SIZE) + 2)
        * max(in_channels, out_channels)
    )
    scratch_size = strip_size + POINT_COUNT * (group_size * (in_channels + out_channels) + 2 * VECTOR_WIDTH)
    return (
        x.new_empty(torch.get_num_threads(), scratch_size),
        scratch_size,
        strip_size,
        patch_count,
        group_size,
        *x.shape,
        out_channels,
    )


def compute_convolution(x: Tensor, y: Tensor, weight: Tensor, stride: int, transposed: bool) -> None:
    """Write the convolution of `x` to `y`. The `transposed` convolution gives the input gradient."""
    taps = (weight.transpose(0, 1) if transposed else weight).unflatten(0, (-1, VECTOR_WIDTH)).permute(0, 3, 4, 2, 1)
    transform_matrix = WEIGHT_TRANSFORM_2D.flip(1) if transposed else WEIGHT_TRANSFORM_2D
    transformed_weights = torch.bmm(transform_matrix.expand(len(taps), -1, -1), taps.reshape(len(taps), 9, -1))
    convolution_kernel(x, y, transformed_weights, *plan_convolution(x, y.shape[1]))


def compute_weight_gradient(x: Tensor, dy: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Return the gradient of `weight`, given the input `x` and the output gradient `dy`."""
    out_channels, in_channels = weight.shape[:2]
    partial_sums = weight.new_zeros(torch.get_num_threads(), POINT_COUNT, out_channels * in_channels)
    weight_gradient_kernel(x, dy, partial_sums, *plan_convolution(x, out_channels))
    taps = (
        torch.bmm(WEIGHT_TRANSFORM_2D.T.expand(len(partial_sums), -1, -1), partial_sums)
        .sum(0)
        .view(3, 3, out_channels // VECTOR_WIDTH, in_channels, VECTOR_WIDTH)
    )
    return taps.permute(2, 4, 0, 1, 3).reshape(out_channels, 3, 3, in_channels).permute(0, 3, 1, 2)
