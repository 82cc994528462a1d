"""A float32 5x5 convolution and max pooling with a sixth of the multiplications: Winograd's F(4x4, 5x5).

A *tile* of 4x4 outputs needs 8x8 inputs. Inputs and weights are transformed to 8x8 *points* (at 0, ±1, ±2, ±1/2 and
infinity) and multiplied pointwise. A vector holds 16 tiles of the input, or 16 filters of the weights and outputs.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from erasing_app.kernels.cpu.openmp import OpenMPKernel, get_thread_index, get_thread_range, synchronize_threads
from erasing_app.kernels.cpu.simd import load, maximum, select_less_equal, splat, store
from erasing_app.kernels.support import VECTOR_WIDTH

KERNEL_SIZE = 5
OUTPUT_TILE_SIZE = 4
INPUT_TILE_SIZE = 8
POINT_COUNT = 64
BASE_SCRATCH_SIZE = INPUT_TILE_SIZE * OUTPUT_TILE_SIZE * VECTOR_WIDTH * VECTOR_WIDTH + 2 * POINT_COUNT * VECTOR_WIDTH
"""The number of floats that each thread needs in addition to its transformed weights."""


def convolve_and_pool(images: Tensor, weight: Tensor, bias: Tensor, pooled: Tensor, pool_indices: Tensor) -> None:
    """Write each 2x2 window's maximum to `pooled` and its index to `pool_indices`. All tensors are channels-last."""
    batch_size, channel_count, height, width = images.shape
    _, filter_count, output_height, output_width = pooled.shape
    group_count = -(-batch_size * -(-output_height // 2) * -(-output_width // 2) // VECTOR_WIDTH)
    points = images.new_empty(group_count, POINT_COUNT, channel_count, VECTOR_WIDTH)
    scratch = images.new_empty(torch.get_num_threads(), BASE_SCRATCH_SIZE + POINT_COUNT * channel_count * VECTOR_WIDTH)
    _convolution_kernel(
        images,
        weight,
        bias,
        pooled,
        pool_indices,
        points,
        scratch,
        batch_size,
        channel_count,
        height,
        width,
        filter_count,
    )


@OpenMPKernel
def _convolution_kernel(arguments: Any) -> None:
    (
        images,
        weight,
        bias,
        pooled,
        pool_indices,
        points,
        scratch,
        batch_size,
        channel_count,
        height,
        width,
        filter_count,
    ) = arguments[0]
    output_height = (height - KERNEL_SIZE + 1) // 2
    output_width = (width - KERNEL_SIZE + 1) // 2
    tile_rows = (output_height + 1) // 2
    tile_columns = (output_width + 1) // 2
    tile_count = batch_size * tile_rows * tile_columns
    point_stride = channel_count * VECTOR_WIDTH
    group_count = (tile_count + VECTOR_WIDTH - 1) // VECTOR_WIDTH
    block_count = (filter_count + VECTOR_WIDTH - 1) // VECTOR_WIDTH
    staging_offset = get_thread_index() * (BASE_SCRATCH_SIZE + POINT_COUNT * point_stride)
    partial_weight_offset = staging_offset + POINT_COUNT * VECTOR_WIDTH
    partial_output_offset = staging_offset + 2 * POINT_COUNT * VECTOR_WIDTH
    weight_offset = staging_offset + BASE_SCRATCH_SIZE

    for group in range(*get_thread_range(group_count)):
        offset = group * POINT_COUNT * point_stride
        for lane in range(VECTOR_WIDTH):
            tile = min(group * VECTOR_WIDTH + lane, tile_count - 1)
            image = tile // (tile_rows * tile_columns)
            top = tile // tile_columns % tile_rows * OUTPUT_TILE_SIZE
            left = tile % tile_columns * OUTPUT_TILE_SIZE
            for y in range(INPUT_TILE_SIZE):
                for x in range(INPUT_TILE_SIZE):
                    # Clamping is safe: only discarded outputs depend on pixels outside the image.
                    pixel_offset = (
                        (image * height + min(top + y, height - 1)) * width + min(left + x, width - 1)
                    ) * channel_count
                    for channel in range(channel_count):
                        points[offset + (y * INPUT_TILE_SIZE + x) * point_stride + channel * VECTOR_WIDTH + lane] = (
                            images[pixel_offset + channel]
                        )
        for plane_offset in range(offset, offset + point_stride, VECTOR_WIDTH):
            for x in range(INPUT_TILE_SIZE):
                _transform_inputs(points, plane_offset + x * point_stride, INPUT_TILE_SIZE * point_stride)
            for y in range(INPUT_TILE_SIZE):
                _transform_inputs(points, plane_offset + y * INPUT_TILE_SIZE * point_stride, point_stride)
    synchronize_threads()

    transformed_filter = -1
    for work_index in range(*get_thread_range(block_count * group_count)):
        first_filter = min(work_index // group_count * VECTOR_WIDTH, filter_count - VECTOR_WIDTH)
        group = work_index % group_count
        if first_filter != transformed_filter:
            transformed_filter = first_filter
            for channel in range(channel_count):
                for tap in range(KERNEL_SIZE * KERNEL_SIZE):
                    for lane in range(VECTOR_WIDTH):
                        scratch[staging_offset + tap * VECTOR_WIDTH + lane] = weight[
                            ((first_filter + lane) * KERNEL_SIZE * KERNEL_SIZE + tap) * channel_count + channel
                        ]
                for x in range(KERNEL_SIZE):
                    _transform_weights(
                        scratch,
                        staging_offset + x * VECTOR_WIDTH,
                        KERNEL_SIZE * VECTOR_WIDTH,
                        partial_weight_offset + x * VECTOR_WIDTH,
                        KERNEL_SIZE * VECTOR_WIDTH,
                    )
                for y in range(INPUT_TILE_SIZE):
                    _transform_weights(
                        scratch,
                        partial_weight_offset + y * KERNEL_SIZE * VECTOR_WIDTH,
                        VECTOR_WIDTH,
                        weight_offset + y * INPUT_TILE_SIZE * point_stride + channel * VECTOR_WIDTH,
                        point_stride,
                    )
        lane_count = min(VECTOR_WIDTH, tile_count - group * VECTOR_WIDTH)
        for y in range(INPUT_TILE_SIZE):
            for lane in range(0, lane_count, 4):
                for x in range(INPUT_TILE_SIZE):
                    point_offset = (y * INPUT_TILE_SIZE + x) * point_stride
                    input_offset = group * POINT_COUNT * point_stride + point_offset + lane
                    _multiply_points(
                        points,
                        input_offset,
                        scratch,
                        weight_offset + point_offset,
                        channel_count,
                        staging_offset + x * VECTOR_WIDTH,
                        INPUT_TILE_SIZE * VECTOR_WIDTH,
                    )
                for i in range(4):
                    outputs = _transform_outputs(
                        scratch, staging_offset + i * INPUT_TILE_SIZE * VECTOR_WIDTH, VECTOR_WIDTH
                    )
                    for x in range(OUTPUT_TILE_SIZE):
                        store(
                            scratch,
                            partial_output_offset
                            + (((lane + i) * INPUT_TILE_SIZE + y) * OUTPUT_TILE_SIZE + x) * VECTOR_WIDTH,
                            outputs[x],
                        )
        bias_vector = load(bias, first_filter)
        for lane in range(lane_count):
            tile = np.uint32(group * VECTOR_WIDTH + lane)
            global_tile_row, column = divmod(tile, np.uint32(tile_columns))
            image, row = divmod(global_tile_row, np.uint32(tile_rows))
            for x in range(min(2, output_width - 2 * column)):
                offset = partial_output_offset + (lane * INPUT_TILE_SIZE * OUTPUT_TILE_SIZE + 2 * x) * VECTOR_WIDTH
                left_outputs = _transform_outputs(scratch, offset, OUTPUT_TILE_SIZE * VECTOR_WIDTH)
                right_outputs = _transform_outputs(scratch, offset + VECTOR_WIDTH, OUTPUT_TILE_SIZE * VECTOR_WIDTH)
                output_offset = (
                    (image * output_height + 2 * row) * output_width + 2 * column + x
                ) * filter_count + first_filter
                _pool_window(
                    left_outputs[0],
                    right_outputs[0],
                    left_outputs[1],
                    right_outputs[1],
                    bias_vector,
                    pooled,
                    pool_indices,
                    output_offset,
                )
                if 2 * row + 1 < output_height:
                    _pool_window(
                        left_outputs[2],
                        right_outputs[2],
                        left_outputs[3],
                        right_outputs[3],
                        bias_vector,
                        pooled,
                        pool_indices,
                        output_offset + output_width * filter_count,
                    )


@njit
def _multiply_points(
    points: Any,
    input_offset: int,
    scratch: Any,
    weight_offset: int,
    channel_count: int,
    target_offset: int,
    stride: int,
) -> None:
    """Multiply one point of four tiles by 16 filters, and sum over the channels."""
    sum0 = sum1 = sum2 = sum3 = splat(0)
    for offset in range(0, channel_count * VECTOR_WIDTH, VECTOR_WIDTH):
        weights = load(scratch, weight_offset + offset)
        sum0 += weights * splat(points[input_offset + offset])
        sum1 += weights * splat(points[input_offset + offset + 1])
        sum2 += weights * splat(points[input_offset + offset + 2])
        sum3 += weights * splat(points[input_offset + offset + 3])
    for i, total in enumerate((sum0, sum1, sum2, sum3)):
        store(scratch, target_offset + i * stride, total)


@njit
def _pool_window(
    top_left: Any,
    top_right: Any,
    bottom_left: Any,
    bottom_right: Any,
    bias_vector: Any,
    pooled: Any,
    pool_indices: Any,
    offset: int,
) -> None:
    upper_max = maximum(top_left, top_right)
    lower_max = maximum(bottom_left, bottom_right)
    upper_index = select_less_equal(top_right, top_left, splat(0), splat(1))
    lower_index = select_less_equal(bottom_right, bottom_left, splat(2), splat(3))
    store(pooled, offset, maximum(upper_max, lower_max) + bias_vector)
    store(pool_indices, offset, select_less_equal(lower_max, upper_max, upper_index, lower_index))


@njit
def _load_four_vectors(source: Any, offset: int, stride: int) -> Any:
    return (
        load(source, offset),
        load(source, offset + stride),
        load(source, offset + 2 * stride),
        load(source, offset + 3 * stride),
    )


@njit
def _store_pair(target: Any, offset: int, stride: int, even: Any, odd: Any) -> None:
    """Store a polynomial's values at a point and at its negative, given its `even` and `odd` parts."""
    store(target, offset, even + odd)
    store(target, offset + stride, even - odd)


@njit
def _transform_inputs(points: Any, offset: int, stride: int) -> None:
    x0, x1, x2, x3 = _load_four_vectors(points, offset, stride)
    x4, x5, x6, x7 = _load_four_vectors(points, offset + 4 * stride, stride)
    two = splat(2)
    half = splat(0.5)
    scaled_x3 = x3 * splat(2.5)
    store(points, offset, x0 - x6 + (x4 - x2) * splat(5.25))
    _store_pair(points, offset + stride, stride, x2 + x6 - x4 * splat(4.25), x1 + x5 - x3 * splat(4.25))
    _store_pair(
        points, offset + 3 * stride, stride, x6 + x2 * splat(0.25) - x4 * splat(1.25), x1 * half + x5 * two - scaled_x3
    )
    _store_pair(
        points, offset + 5 * stride, stride, x6 + x2 * splat(4) - x4 * splat(5), x1 * two + x5 * half - scaled_x3
    )
    store(points, offset + 7 * stride, x7 - x1 + (x3 - x5) * splat(5.25))


@njit
def _transform_weights(scratch: Any, offset: int, stride: int, target_offset: int, target_stride: int) -> None:
    w0, w1, w2, w3 = _load_four_vectors(scratch, offset, stride)
    w4 = load(scratch, offset + 4 * stride)
    store(scratch, target_offset, w0)
    for i, (x, scale) in enumerate(((1.0, -2 / 9), (2.0, 1 / 90), (0.5, 32 / 45))):
        even = (w0 + (w2 + w4 * splat(x * x)) * splat(x * x)) * splat(scale)
        _store_pair(
            scratch,
            target_offset + (2 * i + 1) * target_stride,
            target_stride,
            even,
            (w1 + w3 * splat(x * x)) * splat(x * scale),
        )
    store(scratch, target_offset + 7 * target_stride, w4)


@njit
def _transform_outputs(scratch: Any, offset: int, stride: int) -> Any:
    p0, p1, p2, p3 = _load_four_vectors(scratch, offset, stride)
    p4, p5, p6, p7 = _load_four_vectors(scratch, offset + 4 * stride, stride)
    return (
        p0 + (p1 + p2) + (p3 + p4) + (p5 + p6),
        (p1 - p2) + (p3 - p4) * splat(2) + (p5 - p6) * splat(0.5),
        (p1 + p2) + (p3 + p4) * splat(4) + (p5 + p6) * splat(0.25),
        (p1 - p2) + (p3 - p4) * splat(8) + (p5 - p6) * splat(0.125) + p7,
    )
