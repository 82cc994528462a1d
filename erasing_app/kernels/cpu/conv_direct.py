"""bfloat16 convolutions with few channels and float32 weights, and their gradients, as sums of block products.

A block holds 16 channels of one pixel in 16 images. All its images reach the border together, so taps in the padding
are skipped instead of multiplied by zero: that is 18% of the work on 7x7 feature maps.
"""

from typing import Any

import torch
from numba import njit
from torch import Tensor

from erasing_app.kernels.cpu.cache_blocking import compute_band_height
from erasing_app.kernels.cpu.gemm_tiles import (
    BLOCK_SIZE,
    add_product,
    add_transposed_product,
    create_zero_tile,
    gather_vector,
    load_tile,
    store_interleaved,
    store_tile,
)
from erasing_app.kernels.cpu.openmp import (
    OpenMPKernel,
    get_thread_count,
    get_thread_index,
    get_thread_range,
    synchronize_threads,
)
from erasing_app.kernels.cpu.simd import load, splat, store
from erasing_app.kernels.support import VECTOR_WIDTH


@njit
def pack_blocks(
    source: Any, start: int, count: int, image_stride: int, scratch: Any, scratch_offset: int, interleaved: bool
) -> None:
    """Pack `count` values from `source[start]` of 16 images, `image_stride` apart, into blocks in `scratch`."""
    for row in range(0, VECTOR_WIDTH, 2):
        for offset in range(0, count, VECTOR_WIDTH):
            even_row = load(source, start + row * image_stride + offset)
            odd_row = load(source, start + (row + 1) * image_stride + offset)
            target_offset = scratch_offset + (offset + row) * VECTOR_WIDTH
            if interleaved:
                store_interleaved(scratch, target_offset, even_row, odd_row)
            else:
                store(scratch, target_offset, even_row)
                store(scratch, target_offset + VECTOR_WIDTH, odd_row)


@OpenMPKernel
def convolution_kernel(arguments: Any) -> None:
    """Convolve `x`: tap k of output o reads input `(o * stride + k - padding) / input_dilation`, if an integer."""
    (
        x,
        y,
        weight,
        packed_weights,
        scratch,
        scratch_size,
        batch_size,
        in_channels,
        height,
        width,
        out_channels,
        output_height,
        output_width,
        band_height,
        kernel_size,
        stride,
        input_dilation,
        first_tap,
        tap_stride,
        in_channel_stride,
        out_channel_stride,
    ) = arguments[0]
    tap_count = kernel_size * kernel_size
    padding = kernel_size // 2
    dilation_shift = input_dilation - 1
    start, stop = get_thread_range(out_channels // VECTOR_WIDTH * tap_count)
    for index in range(start, stop):
        weight_offset = (
            index // tap_count * VECTOR_WIDTH * out_channel_stride + first_tap + index % tap_count * tap_stride
        )
        for i in range(0, in_channels, 2):
            even_row = gather_vector(weight, weight_offset + i * in_channel_stride, out_channel_stride)
            odd_row = gather_vector(weight, weight_offset + (i + 1) * in_channel_stride, out_channel_stride)
            store_interleaved(packed_weights, (index * in_channels + i) * VECTOR_WIDTH, even_row, odd_row)
    synchronize_threads()

    scratch_offset = get_thread_index() * scratch_size
    band_count = (output_height + band_height - 1) // band_height
    row_stride = width * in_channels
    start, stop = get_thread_range(batch_size // VECTOR_WIDTH * band_count)
    for index in range(start, stop):
        image = index // band_count * VECTOR_WIDTH
        top = index % band_count * band_height
        bottom = min(top + band_height, output_height)
        first_row = max(top * stride - padding, 0) >> dilation_shift
        last_row = min(((bottom - 1) * stride + kernel_size - 1 - padding) >> dilation_shift, height - 1)
        pack_blocks(
            x,
            (image * height + first_row) * row_stride,
            (last_row + 1 - first_row) * row_stride,
            height * row_stride,
            scratch,
            scratch_offset,
            False,
        )
        for row in range(top, bottom):
            for column in range(output_width):
                window_top = row * stride - padding
                window_left = column * stride - padding
                for out_channel in range(0, out_channels, VECTOR_WIDTH):
                    tile = create_zero_tile()
                    for input_y in range(max(window_top, 0), min(window_top + kernel_size, height << dilation_shift)):
                        for input_x in range(
                            max(window_left, 0), min(window_left + kernel_size, width << dilation_shift)
                        ):
                            if (input_y | input_x) & dilation_shift:
                                continue
                            pixel_offset = (
                                scratch_offset
                                + (((input_y >> dilation_shift) - first_row) * width + (input_x >> dilation_shift))
                                * in_channels
                                * VECTOR_WIDTH
                            )
                            tap_offset = (
                                out_channel * tap_count
                                + ((input_y - window_top) * kernel_size + input_x - window_left) * VECTOR_WIDTH
                            ) * in_channels
                            for i in range(0, in_channels * VECTOR_WIDTH, BLOCK_SIZE):
                                tile = add_product(tile, scratch, pixel_offset + i, packed_weights, tap_offset + i)
                    output_offset = ((image * output_height + row) * output_width + column) * out_channels + out_channel
                    store_tile(y, output_offset, output_height * output_width * out_channels, tile)


@OpenMPKernel
def weight_gradient_kernel(arguments: Any) -> None:
    (
        x,
        dy,
        dweight,
        partial_sums,
        scratch,
        scratch_size,
        batch_size,
        in_channels,
        height,
        width,
        out_channels,
        output_height,
        output_width,
        band_height,
        kernel_size,
        stride,
    ) = arguments[0]
    filter_size = kernel_size * kernel_size * in_channels
    padding = kernel_size // 2
    band_count = (output_height + band_height - 1) // band_height
    row_stride = width * in_channels
    dy_row_stride = output_width * out_channels
    sums_offset = get_thread_index() * out_channels * filter_size
    packed_dy_offset = get_thread_index() * scratch_size
    packed_x_offset = packed_dy_offset + band_height * dy_row_stride * VECTOR_WIDTH
    start, stop = get_thread_range(batch_size // VECTOR_WIDTH * band_count)
    for index in range(start, stop):
        image = index // band_count * VECTOR_WIDTH
        top = index % band_count * band_height
        bottom = min(top + band_height, output_height)
        first_row = max(top * stride - padding, 0)
        last_row = min((bottom - 1) * stride + kernel_size - 1 - padding, height - 1)
        pack_blocks(
            x,
            (image * height + first_row) * row_stride,
            (last_row + 1 - first_row) * row_stride,
            height * row_stride,
            scratch,
            packed_x_offset,
            True,
        )
        pack_blocks(
            dy,
            (image * output_height + top) * dy_row_stride,
            (bottom - top) * dy_row_stride,
            output_height * dy_row_stride,
            scratch,
            packed_dy_offset,
            True,
        )
        for out_channel in range(0, out_channels, VECTOR_WIDTH):
            for filter_offset in range(0, filter_size, VECTOR_WIDTH):
                tap = filter_offset // in_channels
                in_channel = filter_offset % in_channels
                shift_y = tap // kernel_size - padding
                shift_x = tap % kernel_size - padding
                tile_offset = sums_offset + out_channel * filter_size + filter_offset * VECTOR_WIDTH
                tile = load_tile(partial_sums, tile_offset)
                for row in range(top, bottom):
                    input_y = row * stride + shift_y
                    for column in range(output_width if 0 <= input_y < height else 0):
                        input_x = column * stride + shift_x
                        if 0 <= input_x < width:
                            gradient_offset = (
                                packed_dy_offset
                                + ((row - top) * dy_row_stride + column * out_channels + out_channel) * VECTOR_WIDTH
                            )
                            pixel_offset = (
                                packed_x_offset
                                + ((input_y - first_row) * row_stride + input_x * in_channels + in_channel)
                                * VECTOR_WIDTH
                            )
                            tile = add_transposed_product(tile, scratch, gradient_offset, scratch, pixel_offset)
                store_tile(partial_sums, tile_offset, VECTOR_WIDTH, tile)
    synchronize_threads()

    start, stop = get_thread_range(out_channels)
    thread_count = get_thread_count()
    for out_channel in range(start, stop):
        for filter_offset in range(0, filter_size, VECTOR_WIDTH):
            total = splat(0)
            for thread in range(thread_count):
                total += load(
                    partial_sums,
                    (thread * out_channels + out_channel - out_channel % VECTOR_WIDTH) * filter_size
                    + (filter_offset + out_channel % VECTOR_WIDTH) * VECTOR_WIDTH,
                )
            store(dweight, out_channel * filter_size + filter_offset, total)


def plan_convolution(x: Tensor, y: Tensor, kernel_size: int, stride: int) -> tuple[Any, ...]:
    """Return the scratch buffer, its size per thread, the input and output dimensions, and the band height."""
    batch_size, in_channels, _, width = x.shape
    _, out_channels, output_height, output_width = y.shape
    band_height = compute_band_height(batch_size, output_height, stride * width * in_channels * x.itemsize)
    scratch_size = VECTOR_WIDTH * (
        (band_height * stride + kernel_size) * width * in_channels + band_height * output_width * out_channels
    )
    return (
        x.new_empty(torch.get_num_threads(), scratch_size),
        scratch_size,
        *x.shape,
        out_channels,
        output_height,
        output_width,
        band_height,
    )


def compute_convolution(x: Tensor, y: Tensor, weight: Tensor, stride: int, transposed: bool) -> None:
    """Write the convolution of `x` to `y`. The `transposed` convolution gives the input gradient."""
    _, in_channels, kernel_size, _ = weight.shape
    filter_size = kernel_size * kernel_size * in_channels
    if transposed:
        geometry = (kernel_size, 1, stride, filter_size - in_channels, -in_channels, filter_size, 1)
    else:
        geometry = (kernel_size, stride, 1, 0, in_channels, 1, filter_size)
    convolution_kernel(x, y, weight, x.new_empty(weight.numel()), *plan_convolution(x, y, *geometry[:2]), *geometry)


def compute_weight_gradient(x: Tensor, dy: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Return the gradient of `weight`, given the input `x` and the output gradient `dy`."""
    dweight = torch.empty_like(weight)
    kernel_size = weight.shape[2]
    partial_sums = weight.new_zeros(torch.get_num_threads(), weight.numel())
    weight_gradient_kernel(
        x, dy, dweight, partial_sums, *plan_convolution(x, dy, kernel_size, stride), kernel_size, stride
    )
    return dweight
