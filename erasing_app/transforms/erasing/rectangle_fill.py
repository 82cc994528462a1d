"""Filling of rectangles: with a Numba kernel on a CPU, a Triton kernel on a GPU, or a mask in any other case."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from erasing_app.kernels import supports_triton
from erasing_app.runtime.devices import copy_to_device
from erasing_app.runtime.jit import jit_compile_with_cache
from erasing_app.transforms.erasing.fill_values import FillValues
from erasing_app.transforms.erasing.rectangle_sampler import Rectangles
from erasing_app.transforms.rng import create_device_generator, generate_counter_based_random_bits

_CPU_KERNEL_DTYPES = (torch.uint8, torch.float32, torch.float64)
_HALF_DTYPES = (torch.float16, torch.bfloat16)


def fill_rectangles(images: Tensor, rectangles: Rectangles, fill_values: FillValues, key: int, inplace: bool) -> Tensor:
    """Write `fill_values` into the `rectangles` of `images` (N,C,H,W). `key` seeds the noise."""
    if images.is_cpu and images.dtype in _CPU_KERNEL_DTYPES and not images.requires_grad:
        output = images if inplace else images.clone()
        pixels = output.numpy()
        image_count, channel_count, height, width = pixels.shape
        if not pixels.flags.c_contiguous and (channels_last := pixels.transpose(0, 2, 3, 1)).flags.c_contiguous:
            pixels = channels_last.reshape(image_count, 1, height, width * channel_count)
        if pixels.flags.c_contiguous:
            _fill_rectangle_pixel_rows(
                pixels, rectangles, fill_values.base, fill_values.step, fill_values.is_noise, key
            )
            if inplace:  # autograd cannot see a write made through NumPy
                torch.autograd.graph.increment_version(output)
            return output
    elif (
        supports_triton(images.device)
        and images.dtype in (*_CPU_KERNEL_DTYPES, *_HALF_DTYPES)
        and not images.requires_grad
    ):
        from erasing_app.transforms.erasing.rectangle_fill_triton import fill_rectangles_triton

        output = images if inplace else images.clone()
        fill_rectangles_triton(output, rectangles, fill_values, key)
        torch.autograd.graph.increment_version(output)
        return output
    output = fill_rectangles_with_mask(images, rectangles, fill_values, key)
    return images.copy_(output) if inplace else output


def fill_rectangles_with_mask(images: Tensor, rectangles: Rectangles, fill_values: FillValues, key: int) -> Tensor:
    """Return a filled copy of `images`. It supports every device, dtype and layout, and is differentiable."""
    device = images.device
    top, left, height, width = copy_to_device(rectangles, device)[..., None].unbind(2)
    y, x = (torch.arange(side, device=device) for side in images.shape[-2:])
    rows = (y >= top) & (y < top + height)
    columns = (x >= left) & (x < left + width)
    is_inside = (rows[..., :, None] & columns[..., None, :]).any(1, keepdim=True)
    compute_dtype = torch.promote_types(images.dtype, torch.float32)
    base, step = copy_to_device(
        torch.tensor(np.stack([fill_values.base, fill_values.step]), dtype=compute_dtype), device
    )[:, :, None, None]
    values = base
    if fill_values.is_noise:
        values = torch.empty_like(images, dtype=torch.uint8).random_(generator=create_device_generator(device, key))
        if images.is_floating_point():
            values = torch.addcmul(base, values, step)
    return torch.where(~is_inside, images, values.to(images.dtype))


@jit_compile_with_cache(nogil=True)
def _fill_rectangle_pixel_rows(
    pixels: NDArray[np.generic],
    rectangles: Rectangles,
    base: NDArray[np.float64],
    step: NDArray[np.float64],
    is_noise: bool,
    key: int,
) -> None:
    """Fill `pixels` (N, planes, H, row length): a plane for each channel, or one plane of interleaved channels."""
    image_count, plane_count, height, row_length = pixels.shape
    values_per_pixel = len(base) // plane_count
    bases = np.empty((plane_count, row_length), pixels.dtype)
    steps = np.empty((plane_count, row_length), pixels.dtype)
    for plane in range(plane_count):
        for x in range(0, row_length, values_per_pixel):
            for channel in range(values_per_pixel):
                bases[plane, x + channel] = base[plane + channel]
                steps[plane, x + channel] = step[plane + channel]
    words = np.empty(height * row_length // 8 + 1, np.uint64)
    noise = words.view(np.uint8)
    flat_pixels = pixels.reshape(-1)
    counter = 0
    for image_index in range(image_count):
        for rectangle in rectangles[image_index]:
            top = rectangle[0]
            left = rectangle[1] * values_per_pixel
            fill_height = rectangle[2]
            fill_width = rectangle[3] * values_per_pixel
            if fill_height == 0:
                continue
            for plane in range(plane_count):
                if is_noise:
                    for word_index in range(fill_height * fill_width // 8 + 1):
                        words[word_index] = generate_counter_based_random_bits(key, counter + word_index)
                    counter += len(words)
                for y in range(fill_height):
                    # Unsigned offsets avoid Numba's check for negative indices, so the loops are vectorized.
                    target_offset = np.uint64(
                        ((image_index * plane_count + plane) * height + top + y) * row_length + left
                    )
                    noise_offset = np.uint64(y * fill_width)
                    if not is_noise:
                        for x in range(np.uint64(fill_width)):
                            flat_pixels[target_offset + x] = bases[plane, x]
                    elif pixels.itemsize == 1:
                        for x in range(np.uint64(fill_width)):
                            flat_pixels[target_offset + x] = noise[noise_offset + x]
                    else:
                        for x in range(np.uint64(fill_width)):
                            flat_pixels[target_offset + x] = bases[plane, x] + steps[plane, x] * noise[noise_offset + x]
