"""Sampling of skin colors."""

import numpy as np
from numpy.typing import NDArray

SKIN_TONES = np.array([[0.98, 0.85, 0.78], [0.9, 0.7, 0.57], [0.78, 0.58, 0.42], [0.58, 0.39, 0.27], [0.3, 0.2, 0.15]])


def sample_skin_tones(count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return `count` RGB colors (N,3) in about 0..1, ranging from light to dark skin."""
    positions = rng.uniform(0, len(SKIN_TONES) - 1, count)
    colors = np.stack([np.interp(positions, range(len(SKIN_TONES)), channel) for channel in SKIN_TONES.T], 1)
    return colors * rng.normal(1, 0.022, (count, 3))
