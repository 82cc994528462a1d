"""Hands rendered from an articulated 3D model, labeled with the number of raised digits."""

import numpy as np
import torch

from erasing_app.datasets.synthetic.cutouts import Cutouts
from erasing_app.datasets.synthetic.hands.appearance import sample_hand_material_colors, sample_lighting_parameters
from erasing_app.datasets.synthetic.hands.capsules import build_hand_capsules
from erasing_app.datasets.synthetic.hands.gestures import CLASSES, sample_raised_finger_flags
from erasing_app.datasets.synthetic.hands.pose import sample_hand_poses
from erasing_app.datasets.synthetic.hands.projection import project_capsules
from erasing_app.datasets.synthetic.hands.renderer import render_capsules
from erasing_app.datasets.synthetic.parallel_rendering import render_chunks_in_parallel


def render_hands(
    per_class: int,
    side: int,
    seed: int,
    tilt: float = 12.0,
    fill: tuple[float, float] = (0.7, 0.9),
    stretched: float = 0.0,
) -> Cutouts:
    """Render RGBA hands whose labels cycle through 0 to 5.

    Args:
        per_class: Number of hands of each class.
        side: Height and width in pixels.
        seed: Seed that determines the hands.
        tilt: Scale of the heavy-tailed distribution of the roll angle, in degrees.
        fill: Range of the fraction of `side` that a hand spans.
        stretched: Fraction of hands that are distorted as if a non-square image had been resized to a square.
    """
    labels = np.tile(np.arange(len(CLASSES)), per_class)
    images = np.empty((len(labels), 4, side, side), np.uint8)

    def render_chunk(chunk: slice, rng: np.random.Generator) -> None:
        hand_count = len(labels[chunk])
        pose = sample_hand_poses(sample_raised_finger_flags(labels[chunk], rng), rng)
        capsules = np.ascontiguousarray(
            project_capsules(build_hand_capsules(pose, rng), pose, tilt, fill, stretched, rng)
        )
        render_capsules(
            capsules,
            sample_hand_material_colors(hand_count, rng),
            sample_lighting_parameters(hand_count, rng),
            images[chunk],
        )

    render_chunks_in_parallel(render_chunk, len(labels), seed)
    return Cutouts(torch.from_numpy(images), torch.from_numpy(labels), CLASSES)
