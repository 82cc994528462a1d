"""Sampling of the joint positions of a hand.

The unit of length is the distance from the wrist to the middle knuckle. The origin is the wrist; x points to the
thumb's side, y along the fingers and z out of the palm.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]

KNUCKLES = np.array([[0.31, 0.97, 0.0], [0.095, 1.0, -0.025], [-0.11, 0.95, 0.0], [-0.30, 0.86, 0.04]])
FINGER_LENGTHS = np.array([0.87, 0.96, 0.90, 0.71])
PHALANX_FRACTIONS = np.array([0.51, 0.29, 0.20])
SPREAD_DEGREES = np.array([17.0, 2.0, -12.0, -30.0])
THUMB_ROOT = np.array([0.19, 0.2, 0.08])
THUMB_LENGTHS = np.array([0.44, 0.33, 0.23])

# Flexion of a finger's three joints in degrees. Each hand interpolates between the two rows.
STRAIGHT_FLEXION = np.array([[-8.0, -2.0, -2.0], [14.0, 12.0, 8.0]])
FOLDED_FLEXION = np.array([[42.0, 110.0, 42.0], [92.0, 100.0, 55.0]])
ARCHED_FLEXION = np.array([[22.0, 62.0, 38.0], [52.0, 52.0, 30.0]])

# Directions of the thumb's three bones. Pairs are interpolated likewise.
THUMB_ADDUCTED = np.array([[0.62, 0.75, 0.2], [0.42, 0.9, 0.1], [0.5, 0.85, 0.0]])
THUMB_ABDUCTED = np.array([[0.85, 0.48, 0.2], [0.88, 0.45, 0.1], [1.0, 0.05, 0.0]])
THUMB_ON_PALM = np.array(
    [
        [[0.25, 0.9, 0.4], [-0.6, 0.7, 0.15], [-1.0, 0.15, -0.1]],
        [[-0.1, 0.8, 0.55], [-0.85, 0.5, 0.0], [-0.9, 0.4, -0.1]],
    ]
)
THUMB_FLEXED = np.array(
    [[[0.7, 0.68, 0.2], [-0.2, 0.9, 0.3], [-1.0, 0.1, 0.1]], [[0.45, 0.8, 0.3], [0.0, 1.0, 0.2], [-0.7, 0.7, 0.1]]]
)
THUMB_ON_FINGERS = np.array(
    [
        [[0.45, 0.7, 0.55], [-0.3, 0.7, 0.6], [-1.0, 0.25, 0.1]],
        [[0.0, 0.68, 0.72], [-0.6, 0.65, 0.4], [-0.8, 0.55, 0.0]],
    ]
)
THUMB_BESIDE_FIST = np.array(
    [[[0.55, 0.78, 0.3], [0.1, 0.95, 0.3], [-0.3, 0.9, 0.2]], [[0.55, 0.7, 0.45], [0.0, 0.85, 0.5], [-0.8, 0.5, 0.3]]]
)
THUMB_IN_PINCH = np.array([[0.25, 0.5, 0.83], [0.05, 0.72, 0.69], [-0.1, 0.95, 0.2]])


class Pose(NamedTuple):
    """The poses of N hands.

    Attributes:
        joints: Positions (N,5,4,3), thumb first, from root to tip.
        raised: Whether each digit is raised, (N,5).
        is_pinch: Whether the thumb touches a fingertip to form an O, (N,).
    """

    joints: FloatArray
    raised: BoolArray
    is_pinch: BoolArray


def sample_hand_poses(raised: BoolArray, rng: np.random.Generator) -> Pose:
    """Return hands of random proportions in which the digits `raised` (N,5) are extended and the others are flexed."""
    hand_count = len(raised)
    # Zero is a fist or a pinch. In other gestures, a flexed thumb and index finger also often pinch.
    is_pinch = ~raised[:, :2].any(1) & (
        rng.random(hand_count) < np.where(raised[:, 2], 0.6, np.where(raised.any(1), 0, 0.4))
    )
    # If only the index finger is raised, the thumb may pinch the middle finger.
    is_pointing = raised[:, 1] & (raised.sum(1) == 1)
    is_pinch |= is_pointing & (rng.random(hand_count) < 0.2)
    fingers = _sample_finger_joints(raised[:, 1:], is_pinch, rng)
    thumb = _sample_thumb_joints(raised, is_pinch, fingers[np.arange(hand_count), is_pointing.astype(int), 3], rng)
    return Pose(np.concatenate([thumb[:, None], fingers], 1), raised, is_pinch)


def normalize_vectors(vectors: FloatArray) -> FloatArray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _interpolate_pair(pair: FloatArray, weight: FloatArray) -> FloatArray:
    return pair[0] + weight * (pair[1] - pair[0])


def _compute_joint_positions(root: FloatArray, bones: FloatArray) -> FloatArray:
    return np.cumsum(np.concatenate([root[..., None, :], bones], -2), -2)


def _sample_finger_joints(raised: BoolArray, is_pinch: BoolArray, rng: np.random.Generator) -> FloatArray:
    hand_count = len(raised)
    # Shared tendons keep a finger from closing fully beside a raised one.
    padded = np.pad(raised, ((0, 0), (1, 1)))
    has_raised_neighbor = padded[:, :-2] | padded[:, 2:]
    tightness = rng.uniform(0.45, 1.0, (hand_count, 1))
    tightness = tightness - np.where(has_raised_neighbor, rng.uniform(0.1, 0.5, (hand_count, 1)), 0)
    tightness -= np.where(raised.any(1, keepdims=True), rng.uniform(-0.1, 0.1, (hand_count, 1)), 0)
    flexion_weight = rng.random((hand_count, 1, 1))
    closed_flexion = np.where(
        is_pinch[:, None, None],
        _interpolate_pair(ARCHED_FLEXION, flexion_weight),
        _interpolate_pair(FOLDED_FLEXION, tightness[..., None]),
    )
    closed_flexion[..., 0] += np.where(is_pinch & raised.any(1), 22, 0)[:, None]
    flexion = np.where(
        raised[..., None], _interpolate_pair(STRAIGHT_FLEXION, flexion_weight), closed_flexion
    ) + rng.normal(0, 4, (hand_count, 4, 3))
    # Raised fingers behind a pinch are staggered, so that each is visible from the side.
    flexion[..., 0] += np.where(is_pinch[:, None] & raised, [0, 16, 2, -10], 0)
    pitch = np.radians(flexion).cumsum(-1)

    spread = np.maximum(rng.uniform(-0.2, 1.15, (hand_count, 1)), np.where(is_pinch[:, None], 0.7, 0))
    abduction = (SPREAD_DEGREES + rng.normal(0, [4, 3, 3, 6], (hand_count, 4))) * spread + np.array(
        [-1.0, 0.0, 1.0, 1.0]
    )
    abduction[:, 1] -= np.where(raised[:, 0] & ~raised[:, 2], spread[:, 0] * rng.uniform(2, 14, hand_count), 0)
    abduction[:, 0] -= np.where(raised[:, 1], 0, spread[:, 0] * rng.uniform(0, 18, hand_count))
    yaw = np.radians(np.where(raised, abduction, rng.normal(0, 3, (hand_count, 4))))[..., None]
    # Closing fingers converge on the root of the thumb.
    convergence = np.where(raised, 0, [-0.08, 0.03, 0.13, 0.26])[..., None] * (1 - np.cos(pitch)) / 2
    directions = np.stack([np.sin(yaw) * np.cos(pitch) + convergence, np.cos(yaw) * np.cos(pitch), np.sin(pitch)], -1)

    lengths = (
        FINGER_LENGTHS
        * rng.uniform(0.8, 1.15, (hand_count, 1))
        * rng.normal(1, [0.03, 0.02, 0.03, 0.06], (hand_count, 4))
    )
    knuckles = np.repeat(KNUCKLES[None], hand_count, 0)
    knuckles[..., 0] *= rng.uniform(0.92, 1.18, (hand_count, 1))
    # The palm cups when its outer fingers close.
    palm_curvature = np.where(raised[:, 3, None, None], 0, rng.random((hand_count, 1, 1)))
    knuckles += palm_curvature * np.array([[0, 0, 0], [0, 0, 0], [0.015, -0.01, 0.05], [0.05, -0.02, 0.11]])
    return _compute_joint_positions(
        knuckles, normalize_vectors(directions) * (lengths[..., None] * PHALANX_FRACTIONS)[..., None]
    )


def _sample_thumb_joints(
    raised: BoolArray, is_pinch: BoolArray, finger_tip: FloatArray, rng: np.random.Generator
) -> FloatArray:
    hand_count = len(raised)
    weight = rng.random((hand_count, 1, 1))
    is_beside_fist = ~raised[:, :2].any(1) & (rng.random(hand_count) < 0.35)
    is_palm_open = raised[:, 1:].all(1)
    is_flexed = rng.random(hand_count) < np.where(is_palm_open, 0.35, 0.1)
    conditions = [raised[:, 0], is_pinch, is_flexed, is_palm_open, is_beside_fist]
    directions = np.select(
        [np.reshape(condition, (hand_count, 1, 1)) for condition in conditions],
        [
            _interpolate_pair(np.stack([THUMB_ADDUCTED, THUMB_ABDUCTED]), weight**0.7),
            THUMB_IN_PINCH,
            _interpolate_pair(THUMB_FLEXED, weight),
            _interpolate_pair(THUMB_ON_PALM, weight),
            _interpolate_pair(THUMB_BESIDE_FIST, weight),
        ],
        _interpolate_pair(THUMB_ON_FINGERS, weight),
    )
    bones = (
        normalize_vectors(directions + rng.normal(0, 0.08, (hand_count, 3, 3)))
        * THUMB_LENGTHS[:, None]
        * rng.uniform(0.9, 1.12, (hand_count, 1, 1))
    )
    joints = _compute_joint_positions(THUMB_ROOT + rng.normal(0, 0.015, (hand_count, 3)), bones)
    gap = finger_tip + np.array([0, -0.1, 0.03]) + rng.normal(0, 0.035, (hand_count, 3)) - joints[:, 3]
    return joints + np.where(is_pinch[:, None], gap, 0)[:, None] * np.array([0, 0.2, 0.65, 1])[:, None]
