"""A capsule renderer: a geometry buffer with blended joints, then shading, shadows and ambient occlusion."""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from erasing_app.datasets.synthetic.hands.pose import FloatArray
from erasing_app.runtime.jit import jit_compile_with_cache

BACKGROUND_DEPTH = -1e4
GeometryBuffer = NDArray[np.float32]
"""(H,W,7): the depth, normal and color of each pixel."""


@jit_compile_with_cache(nogil=True, fastmath=True, error_model="numpy")
def render_capsules(capsules: FloatArray, colors: FloatArray, lights: FloatArray, output: NDArray[np.uint8]) -> None:
    """Render each hand into the RGBA images `output` (N,4,S,S), with 2x2 supersampling."""
    side = output.shape[2]
    buffer = np.empty((2 * side, 2 * side, 7), np.float32)
    for index in range(len(output)):
        for y in range(2 * side):
            for x in range(2 * side):
                buffer[y, x, 0] = BACKGROUND_DEPTH
        for capsule in capsules[index]:
            if capsule[3] > 0:
                _rasterize_capsule(buffer, capsule, colors[index, int(capsule[8])])
        _shade_pixels(buffer, lights[index], capsules[index, 0, 3] * 2 * side, output[index])


@njit(fastmath=True, error_model="numpy")
def _rasterize_capsule(buffer: GeometryBuffer, capsule: FloatArray, color: FloatArray) -> None:
    side = len(buffer)
    start_x = capsule[0] * side - 0.5
    start_y = capsule[1] * side - 0.5
    start_z = capsule[2] * side
    start_radius = capsule[3] * side
    dx = (capsule[4] - capsule[0]) * side
    dy = (capsule[5] - capsule[1]) * side
    dz = capsule[6] * side - start_z
    dr = capsule[7] * side - start_radius
    blend = capsule[9] * side
    max_radius = start_radius + max(dr, 0.0)
    inverse_squared_length = 1 / (dx * dx + dy * dy + 1e-6)
    slope = dz * math.sqrt(inverse_squared_length / (dx * dx + dy * dy + dz * dz + 1e-6))
    for y in range(
        max(0, int(start_y + min(dy, 0.0) - max_radius)), min(side, int(start_y + max(dy, 0.0) + max_radius) + 1)
    ):
        for x in range(
            max(0, int(start_x + min(dx, 0.0) - max_radius)), min(side, int(start_x + max(dx, 0.0) + max_radius) + 1)
        ):
            px = x - start_x
            py = y - start_y
            squared_distance = (px * dy - py * dx) ** 2 * inverse_squared_length
            if squared_distance >= max_radius * max_radius:
                continue
            # The view ray first hits a sphere that is offset along the axis from the nearest one, toward the camera.
            t = (px * dx + py * dy) * inverse_squared_length
            radius = start_radius + min(max(t, 0.0), 1.0) * dr
            t = min(max(t + slope * math.sqrt(max(radius * radius - squared_distance, 0.0)), 0.0), 1.0)
            radius = start_radius + t * dr
            px = px - t * dx
            py = py - t * dy
            height = radius * radius - px * px - py * py
            if height <= 0:
                continue
            height = math.sqrt(height)
            depth = start_z + t * dz + height
            previous_depth = buffer[y, x, 0]
            weight = min(0.5 + 0.5 * (depth - previous_depth) / blend, 1.0)
            if weight <= 0:
                continue
            if weight < 1:
                # Each surface's weight falls to 0 at its outline, where its normal would cause a visible seam.
                new_weight = weight * (height / radius) ** 2
                weight = new_weight / (new_weight + (1 - weight) * buffer[y, x, 3] ** 2 + 1e-9)
            buffer[y, x, 0] = previous_depth + weight * (depth - previous_depth) + 0.25 * blend * weight * (1 - weight)
            values = (px / radius, py / radius, height / radius, color[0], color[1], color[2])
            for component in range(6):
                previous_value = (1 - weight) * buffer[y, x, component + 1] if weight < 1 else 0.0
                buffer[y, x, component + 1] = previous_value + weight * values[component]


@njit(fastmath=True, error_model="numpy")
def _shade_pixels(buffer: GeometryBuffer, light: FloatArray, thickness: float, output: NDArray[np.uint8]) -> None:
    for y in range(output.shape[1]):
        for x in range(output.shape[2]):
            red = green = blue = covered_count = visibility = occlusion = 0.0
            for sample in range(4):
                row = 2 * y + sample // 2
                column = 2 * x + sample % 2
                if buffer[row, column, 0] == BACKGROUND_DEPTH:
                    continue
                if covered_count == 0:
                    visibility = _compute_light_visibility(buffer, row, column, light, thickness)
                    occlusion = _compute_ambient_occlusion(buffer, row, column, thickness)
                nx = buffer[row, column, 1]
                ny = buffer[row, column, 2]
                nz = buffer[row, column, 3]
                inverse_norm = 1 / math.sqrt(nx * nx + ny * ny + nz * nz + 1e-6)
                cosine = (nx * light[0] + ny * light[1] + nz * light[2]) * inverse_norm
                nz = nz * inverse_norm
                # Wrap lighting approximates subsurface scattering.
                diffuse = light[3] * visibility * max(cosine + 0.2, 0.0) / 1.1 + light[4] * (0.65 + 0.35 * nz)
                intensity = diffuse * (1 - light[7] * occlusion) + light[5] * (1 - nz) ** 2
                specular = light[6] * visibility * max((cosine + nz) / math.sqrt(2 + 2 * light[2]), 0.0) ** 16
                red += intensity * buffer[row, column, 4] + specular
                green += intensity * buffer[row, column, 5] * (1 - 0.15 * occlusion) + specular
                blue += intensity * buffer[row, column, 6] * (1 - 0.18 * occlusion) + specular
                covered_count += 1
            scale = 255 / max(covered_count, 1.0)
            for channel, value in enumerate((red * scale, green * scale, blue * scale, covered_count * 63.75)):
                output[channel, y, x] = min(max(value + 0.5, 0.0), 255.0)


@njit(fastmath=True, error_model="numpy")
def _get_depth_difference(buffer: GeometryBuffer, y: int, x: int, dy: float, dx: float) -> float:
    """Return how much closer to the camera the pixel at offset (`dy`, `dx`) is than the pixel (`y`, `x`)."""
    max_index = len(buffer) - 1
    return (
        buffer[min(max(int(y + dy + 0.5), 0), max_index), min(max(int(x + dx + 0.5), 0), max_index), 0]
        - buffer[y, x, 0]
    )


@njit(fastmath=True, error_model="numpy")
def _compute_light_visibility(buffer: GeometryBuffer, y: int, x: int, light: FloatArray, thickness: float) -> float:
    """Return the fraction of the direct light that closer surfaces do not block."""
    shadow = 0.0
    for step in range(1, 6):
        distance = 0.6 * thickness * step
        shadow = max(
            shadow,
            (_get_depth_difference(buffer, y, x, distance * light[1], distance * light[0]) - distance * light[2])
            / (0.5 * distance),
        )
    return 1 - 0.85 * min(shadow, 1.0)


@njit(fastmath=True, error_model="numpy")
def _compute_ambient_occlusion(buffer: GeometryBuffer, y: int, x: int, thickness: float) -> float:
    """Return the ambient occlusion in 0..1. Opposite neighbors are summed, so that a planar slope yields 0."""
    occlusion = 0.0
    for dy, dx in ((0.0, 0.3), (0.3, 0.0), (0.45, 0.45), (0.45, -0.45)):
        dy = dy * thickness
        dx = dx * thickness
        forward = _get_depth_difference(buffer, y, x, dy, dx)
        backward = _get_depth_difference(buffer, y, x, -dy, -dx)
        occlusion += min(max((max(forward, -thickness) + max(backward, -thickness)) / thickness, 0.0), 1.0)
    return min(0.35 * occlusion, 0.85)
