"""Sampling of the material colors and the lighting of hands."""

import numpy as np

from erasing_app.datasets.synthetic.hands.pose import FloatArray, normalize_vectors
from erasing_app.datasets.synthetic.skin_tones import sample_skin_tones


def sample_hand_material_colors(hand_count: int, rng: np.random.Generator) -> FloatArray:
    """Return the RGB color in 0..1 of each material, (N,5,3): skin, palm, nail, sleeve and wristband."""
    skin = sample_skin_tones(hand_count, rng)
    palm = skin + rng.uniform(0, 0.15, (hand_count, 1)) * (np.array([0.95, 0.72, 0.66]) - skin)
    accessory_colors = rng.random((hand_count, 3, 1)) ** 1.5 * (
        1 - rng.random((hand_count, 3, 1)) * rng.random((hand_count, 3, 3))
    )
    nail = np.where(
        rng.random((hand_count, 1)) < 0.12,
        0.6 * accessory_colors[:, 0],
        0.6 * skin + 0.4 * np.array([0.95, 0.78, 0.75]),
    )
    return np.stack([skin, palm, nail, accessory_colors[:, 1], accessory_colors[:, 2]], 1).clip(0, 1)


def sample_lighting_parameters(hand_count: int, rng: np.random.Generator) -> FloatArray:
    """Return (N,8): the light direction (3), then the direct, ambient, rim, specular and ambient occlusion weights."""
    direction = normalize_vectors(
        np.column_stack(
            [rng.normal(0, 0.7, hand_count), rng.normal(-0.25, 0.6, hand_count), rng.uniform(0.25, 1.2, hand_count)]
        )
    )
    direct_fraction = rng.uniform(0.15, 0.85, hand_count)
    is_backlit = rng.random(hand_count) < 0.15
    intensity = np.where(is_backlit, rng.uniform(0.15, 0.55, hand_count), rng.uniform(0.8, 1.15, hand_count))
    rim = np.where(is_backlit | (rng.random(hand_count) < 0.1), rng.uniform(0, 0.7, hand_count), 0)
    # Without rim light, a light near the camera darkens the outline.
    rim -= np.where(rim == 0, intensity * rng.uniform(-0.4, 0.5, hand_count).clip(0), 0)
    specular = intensity * rng.uniform(0, 0.2, hand_count)
    return np.column_stack(
        [
            direction,
            intensity * direct_fraction,
            intensity * (1.05 - direct_fraction),
            rim,
            specular,
            rng.uniform(0.2, 1.1, hand_count),
        ]
    )
