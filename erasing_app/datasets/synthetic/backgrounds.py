"""Procedural backgrounds: walls, windows, furniture, books, small objects and people."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from erasing_app.datasets.synthetic.parallel_rendering import render_chunks_in_parallel
from erasing_app.datasets.synthetic.rasterizer import ShapeLayer, rasterize_layers
from erasing_app.datasets.synthetic.skin_tones import sample_skin_tones

FloatArray = NDArray[np.float64]
Rng = np.random.Generator


def render_backgrounds(count: int, side: int, seed: int) -> Tensor:
    """Return `count` uint8 RGB images (N,3,side,side), ranging from empty walls to cluttered rooms."""
    images = np.empty((count, 3, side, side), np.uint8)

    def render_chunk(chunk: slice, rng: Rng) -> None:
        image_count = len(images[chunk])
        density = rng.uniform(-0.2, 1.15, (image_count, 1)).clip(0, 1)
        tilt = rng.normal(0, 0.1, (image_count, 1))
        layers = [
            _sample_wall(image_count, rng),
            _sample_furniture(density, tilt, rng),
            _sample_windows(density, tilt, rng),
            _sample_books(density, tilt, rng),
            _sample_clutter_shapes(density, rng),
            _sample_lines(density, tilt, rng),
            _sample_small_shapes(density, rng),
            *_sample_background_person_layers(density, rng),
            _sample_shadows(image_count, rng),
        ]
        rasterize_layers(layers, images[chunk], rng)

    render_chunks_in_parallel(render_chunk, count, seed)
    return torch.from_numpy(images)


def _sample_background_colors(size: tuple[int, int], rng: Rng) -> FloatArray:
    """Return mostly desaturated colors. Some are skin tones, so that color alone does not identify a hand."""
    desaturated = rng.uniform(0.03, 1, (*size, 1)) * (1 - rng.random((*size, 1)) ** 2 * rng.beta(0.6, 0.6, (*size, 3)))
    skin_colors = sample_skin_tones(size[0] * size[1], rng).reshape(*size, 3) * rng.uniform(0.5, 1.1, (*size, 1))
    return np.where(rng.random((*size, 1)) < 0.18, skin_colors, desaturated)


def _sample_zero_inflated(
    probability: FloatArray | float, max_value: float, size: tuple[int, int], rng: Rng
) -> FloatArray:
    """Return values that are uniform in [0, `max_value`) with `probability`, and otherwise 0."""
    return np.where(rng.random(size) < probability, rng.uniform(0, max_value, size), 0)


def _sample_log_uniform(low: float, high: float, size: tuple[int, int], rng: Rng) -> FloatArray:
    return low * (high / low) ** rng.random(size)


def _sample_wall(image_count: int, rng: Rng) -> ShapeLayer:
    size = image_count, 1
    pale = rng.uniform(0.55, 1, (image_count, 1, 1)) * rng.normal(1, 0.04, (image_count, 1, 3))
    return ShapeLayer(
        np.where(rng.random((image_count, 1, 1)) < 0.5, pale, _sample_background_colors(size, rng)),
        rng.uniform(0.3, 0.7, size),
        rng.uniform(0.3, 0.7, size),
        half_width=1.2,
        half_height=1.2,
        angle=rng.uniform(-np.pi, np.pi, size),
        shading=rng.uniform(0, 0.9, size),
        grain=_sample_zero_inflated(0.45, 0.35, size, rng),
        grain_size=_sample_log_uniform(0.3, 3, size, rng),
    )


def _sample_furniture(density: FloatArray, tilt: FloatArray, rng: Rng) -> ShapeLayer:
    size = len(tilt), 7
    return ShapeLayer(
        _sample_background_colors(size, rng),
        rng.uniform(-0.1, 1.1, size),
        rng.uniform(-0.1, 1.1, size),
        _sample_log_uniform(0.06, 0.55, size, rng),
        _sample_log_uniform(0.06, 0.55, size, rng),
        angle=tilt + rng.normal(0, 0.08, size) + np.pi / 2 * rng.integers(4, size=size),
        roundness=_sample_zero_inflated(0.2, 1, size, rng),
        blur=_sample_zero_inflated(0.4, 0.04, size, rng),
        opacity=rng.random(size) < density,
        shading=rng.uniform(0, 0.5, size),
        stripes=_sample_zero_inflated(0.22, 0.45, size, rng),
        stripe_count=_sample_log_uniform(5, 30, size, rng),
        grain=_sample_zero_inflated(0.4, 0.3, size, rng),
        grain_size=_sample_log_uniform(0.3, 3, size, rng),
        edge_noise=_sample_zero_inflated(0.25, 0.03, size, rng),
    )


def _sample_windows(density: FloatArray, tilt: FloatArray, rng: Rng) -> ShapeLayer:
    size = len(tilt), 2
    return ShapeLayer(
        rng.uniform(0.9, 1.4, (*size, 1)) * rng.normal(1, 0.05, (*size, 3)),
        rng.random(size),
        rng.uniform(0, 0.7, size),
        rng.uniform(0.05, 0.4, size),
        rng.uniform(0.05, 0.45, size),
        angle=tilt + np.pi / 2 * rng.integers(2, size=size),
        blur=_sample_zero_inflated(0.6, 0.12, size, rng),
        opacity=(rng.random(size) < 0.25) & (density > 0),
        stripes=_sample_zero_inflated(0.3, 0.5, size, rng),
        stripe_count=_sample_log_uniform(3, 25, size, rng),
        grain=_sample_zero_inflated(0.3, 0.25, size, rng),
    )


def _sample_books(density: FloatArray, tilt: FloatArray, rng: Rng) -> ShapeLayer:
    """Return a row of books, whose spines are about as wide as fingers."""
    image_count = len(tilt)
    size = (len(tilt), 12)
    widths = rng.uniform(0.008, 0.03, (image_count, 1)) * rng.uniform(0.6, 1.4, size)
    heights = 5 * widths.mean(1, keepdims=True) * rng.uniform(0.7, 1.2, size)
    offsets = np.cumsum(2.2 * widths, 1) - widths
    return ShapeLayer(
        _sample_background_colors(size, rng),
        rng.uniform(-0.2, 0.8, (image_count, 1)) + offsets,
        rng.uniform(0.1, 1, (image_count, 1)) + offsets * tilt - heights,
        widths,
        heights,
        angle=tilt + rng.normal(0, 0.04, size),
        opacity=rng.random((image_count, 1)) < 0.4 * density,
        shading=0.2,
    )


def _sample_clutter_shapes(density: FloatArray, rng: Rng) -> ShapeLayer:
    size = len(density), 36
    radius = _sample_log_uniform(0.012, 0.13, size, rng)
    stretch = _sample_log_uniform(1, 2.2, size, rng)
    return ShapeLayer(
        _sample_background_colors(size, rng),
        rng.random(size),
        rng.random(size),
        radius / stretch,
        radius * stretch,
        angle=np.where(
            rng.random(size) < 0.5, rng.uniform(-np.pi, np.pi, size), np.pi / 2 * rng.integers(4, size=size)
        ),
        roundness=_sample_zero_inflated(0.6, 1, size, rng),
        blur=rng.uniform(0, 0.025, (size[0], 1)),
        opacity=np.where(rng.random(size) < density * rng.random((size[0], 1)), rng.uniform(0.5, 1, size), 0),
        shading=rng.uniform(0, 0.7, size),
        grain=_sample_zero_inflated(0.4, 0.4, size, rng),
        grain_size=_sample_log_uniform(0.3, 2, size, rng),
        edge_noise=_sample_zero_inflated(0.35, 0.3, size, rng) * radius,
    )


def _sample_small_shapes(density: FloatArray, rng: Rng) -> ShapeLayer:
    """Return a cluster of small similar shapes, which resemble leaves, text or a pattern."""
    image_count = len(density)
    size = (len(density), 120)
    radius = _sample_log_uniform(0.008, 0.03, (image_count, 1), rng) * rng.uniform(0.5, 1.5, size)
    stretch = _sample_log_uniform(1, 3, (image_count, 1), rng)
    palette = _sample_background_colors((image_count, 3), rng)
    return ShapeLayer(
        np.tile(palette, (1, 40, 1)) * rng.uniform(0.5, 1.4, (*size, 1)),
        rng.random((image_count, 1)) + rng.uniform(0.1, 0.45, (image_count, 1)) * rng.normal(size=size),
        rng.random((image_count, 1)) + rng.uniform(0.1, 0.45, (image_count, 1)) * rng.normal(size=size),
        radius / stretch,
        radius * stretch,
        angle=rng.normal(0, 1, (image_count, 1)) + rng.normal(size=size) * rng.uniform(0, 1.5, (image_count, 1)),
        roundness=rng.random((image_count, 1)),
        opacity=np.where(rng.random((image_count, 1)) < 0.45 * density, rng.uniform(0.4, 1, size), 0),
    )


def _sample_lines(density: FloatArray, tilt: FloatArray, rng: Rng) -> ShapeLayer:
    """Return thin lines, which resemble frames, rails and cables."""
    size = len(tilt), 6
    axis_aligned_angle = tilt + np.pi / 2 * rng.integers(2, size=size)
    return ShapeLayer(
        _sample_background_colors(size, rng),
        rng.random(size),
        rng.random(size),
        _sample_log_uniform(0.002, 0.025, size, rng),
        rng.uniform(0.15, 0.7, size),
        angle=np.where(rng.random(size) < 0.75, axis_aligned_angle, rng.uniform(0, np.pi, size)),
        opacity=np.where(rng.random(size) < 0.05 + 0.5 * density, rng.uniform(0.3, 1, size), 0),
    )


def _sample_background_person_layers(density: FloatArray, rng: Rng) -> list[ShapeLayer]:
    """Return shoulders, neck, hair, face, eyes and mouth, which are often behind a hand in real images."""
    image_count = len(density)
    size = image_count, 1
    is_present = (rng.random(size) < 0.35) & (density > 0)
    x = rng.uniform(-0.1, 1.1, size)
    y = rng.uniform(0, 0.6, size)
    head_radius = rng.uniform(0.1, 0.25, size)
    skin = sample_skin_tones(image_count, rng)[:, None] * rng.uniform(0.3, 1.05, (image_count, 1, 1))
    hair = skin * rng.uniform(0.05, 0.7, (image_count, 1, 1)) ** 2

    def create_part(
        color: FloatArray,
        offset_x: float,
        offset_y: float,
        width: float,
        height: float,
        **attributes: FloatArray | float,
    ) -> ShapeLayer:
        geometry = x + offset_x * head_radius, y + offset_y * head_radius, width * head_radius, height * head_radius
        return ShapeLayer(color, *geometry, roundness=1.0, opacity=is_present, **attributes)

    shading = rng.uniform(-0.6, 0.6, size)
    stripe_contrast = _sample_zero_inflated(0.3, 0.5, size, rng)
    clothing_color = _sample_background_colors(size, rng)
    return [
        create_part(
            clothing_color,
            0,
            5.5,
            2.3,
            4,
            stripes=stripe_contrast,
            stripe_count=2 / head_radius,
            grain=0.15,
            grain_size=2,
            edge_noise=0.012,
        ),
        create_part(0.75 * skin, 0, 1.2, 0.6, 0.8, shading=shading),
        create_part(hair, 0, -0.3, 1.12, 1.2, grain=0.3, edge_noise=0.008),
        create_part(skin, 0, 0.15, 0.92, 1.15, shading=shading, grain=0.05, grain_size=2, blur=0.015),
        *(create_part(0.35 * skin, side * 0.42, -0.05, 0.2, 0.08, blur=0.025) for side in (-1, 1)),
        *(create_part(hair, side * 0.42, -0.3, 0.26, 0.04, blur=0.015) for side in (-1, 1)),
        create_part(0.65 * skin, 0, 0.42, 0.2, 0.07, blur=0.03),
        create_part(skin * (0.75, 0.5, 0.5), 0, 0.75, 0.33, 0.07, blur=0.02),
    ]


def _sample_shadows(image_count: int, rng: Rng) -> ShapeLayer:
    """Return soft shadows and highlights that cover the other layers."""
    size = image_count, 2
    return ShapeLayer(
        np.where(rng.random((*size, 1)) < 0.3, np.ones(3), 0),
        rng.random(size),
        rng.random(size),
        rng.uniform(0.1, 0.4, size),
        rng.uniform(0.1, 0.4, size),
        angle=rng.uniform(0, np.pi, size),
        roundness=0.8,
        blur=rng.uniform(0.05, 0.5, size),
        opacity=_sample_zero_inflated(0.4, 0.5, size, rng),
    )
