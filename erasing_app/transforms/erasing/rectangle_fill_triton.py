"""The Triton kernel that fills rectangles: one launch, which accesses only the erased pixels."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from erasing_app.runtime.devices import copy_to_device
from erasing_app.transforms.erasing.fill_values import ChannelValues, FillValues
from erasing_app.transforms.erasing.rectangle_sampler import Rectangles

BLOCK_SIZE = 1024


def fill_rectangles_triton(images: Tensor, rectangles: Rectangles, fill_values: FillValues, key: int) -> None:
    """Write `fill_values` into the `rectangles` of `images` (N,C,H,W), in place. `key` seeds the noise."""
    image_count, channel_count, height, width = images.shape
    rectangle_count = rectangles.shape[1]
    device = images.device
    coefficients = _copy_coefficients_to_device(
        device, images.dtype, (*fill_values.base.tolist(), *fill_values.step.tolist())
    )
    grid = image_count * rectangle_count, min(channel_count * height * width // (16 * BLOCK_SIZE) + 1, 1024)
    seed = key % 2**61 + 2**61  # always an int64, so that Triton does not recompile
    arguments = (
        images,
        copy_to_device(rectangles, device),
        coefficients,
        seed,
        rectangle_count,
        *images.stride(),
        channel_count,
        fill_values.is_noise,
        BLOCK_SIZE,
    )
    with torch.cuda.device_of(images):
        _fill_rectangles_kernel[grid](*arguments, enable_fp_fusion=True)


@lru_cache(maxsize=64)
def _copy_coefficients_to_device(device: torch.device, dtype: torch.dtype, values: ChannelValues) -> Tensor:
    return copy_to_device(torch.tensor(values, dtype=torch.promote_types(dtype, torch.float32)), device)


@triton.jit(
    do_not_specialize=["seed", "rectangle_count", "image_stride", "channel_stride", "row_stride", "column_stride"]
)
def _fill_rectangles_kernel(
    pixels: tl.tensor,
    rectangles: tl.tensor,
    coefficients: tl.tensor,
    seed: tl.tensor,
    rectangle_count: tl.tensor,
    image_stride: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    channel_count: tl.constexpr,
    is_noise: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    rectangle = rectangles + 4 * tl.program_id(0)
    image_index = (tl.program_id(0) // rectangle_count).to(tl.int64)
    top = tl.load(rectangle)
    left = tl.load(rectangle + 1)
    height = tl.load(rectangle + 2)
    width = tl.load(rectangle + 3)
    value_count = channel_count * height * width
    for start in range(tl.program_id(1) * block_size, value_count, tl.num_programs(1) * block_size):
        indices = start + tl.arange(0, block_size)
        channel = indices // (height * width)
        y = top + indices // width % height
        x = left + indices % width
        offsets = (
            image_index * image_stride + channel.to(tl.int64) * channel_stride + y * row_stride + x * column_stride
        )
        value = tl.load(coefficients + channel, indices < value_count)
        if is_noise:
            # The noise depends only on the pixel, so overlapping rectangles write equal values.
            byte = tl.philox(seed + image_index, channel, y, x, 0 * x)[0] & 255
            value += tl.load(coefficients + channel_count + channel, indices < value_count) * byte.to(tl.float32)
        tl.store(pixels + offsets, value.to(pixels.dtype.element_ty), indices < value_count)
