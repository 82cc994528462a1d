"""Projection of hands from a random viewpoint."""

import numpy as np

from erasing_app.datasets.synthetic.hands.capsules import ARM_CAPSULE_COUNT
from erasing_app.datasets.synthetic.hands.pose import FloatArray, Pose

ASPECT_PROBABILITIES = {4 / 3: 0.55, 16 / 9: 0.25, 3 / 4: 0.2}
"""The probability of each aspect ratio, width / height, among non-square images."""


def project_capsules(
    capsules: FloatArray, pose: Pose, tilt: float, fill: tuple[float, float], stretched: float, rng: np.random.Generator
) -> FloatArray:
    """Rotate, flip and scale each hand into the unit square, with y pointing down and z toward the camera."""
    hand_count = len(capsules)
    endpoints = capsules[..., :8].reshape(hand_count, -1, 4).copy()
    endpoints[..., :3] = endpoints[..., :3] @ _sample_rotations(pose, tilt, rng).transpose(0, 2, 1)
    endpoints[..., 1] = 0.9 - endpoints[..., 1]
    # The width varies between hands, and with the stretching of a non-square image.
    width_scale = np.exp(rng.normal(0, 0.12, (hand_count, 1)))
    width_scale /= np.where(
        rng.random((hand_count, 1)) < stretched,
        rng.choice(list(ASPECT_PROBABILITIES), (hand_count, 1), p=list(ASPECT_PROBABILITIES.values())),
        1,
    )
    endpoints[..., 0] *= width_scale * rng.choice([-1, 1], (hand_count, 1))
    endpoints[..., 3] *= width_scale**0.8
    # Perspective projection. z is clamped so that an arm cannot reach the camera.
    perspective_scale = 1 / (1 - np.minimum(endpoints[..., 2:3], 1) / rng.uniform(3.5, 9, (hand_count, 1, 1)))
    endpoints[..., [0, 1, 3]] *= perspective_scale

    hand = endpoints[:, : -2 * ARM_CAPSULE_COUNT]
    low = (hand[..., :2] - hand[..., 3:]).min(1)
    high = (hand[..., :2] + hand[..., 3:]).max(1)
    # The lower bound makes some fists as small as they would be in a crop of the open hand.
    extent = np.maximum((high - low).max(1), rng.uniform(1.2, 2.1, hand_count))
    scale = (rng.uniform(*fill, hand_count) / extent)[:, None]
    free_space = 1 - (high - low) * scale
    corner = free_space * rng.beta(2.5, 2.5, (hand_count, 2))
    endpoints *= scale[..., None]
    endpoints[..., :2] += (corner - low * scale)[:, None]
    return np.concatenate(
        [endpoints.reshape(hand_count, -1, 8), capsules[..., 8:9], capsules[..., 9:] * scale[..., None]], -1
    )


def _sample_rotations(pose: Pose, tilt: float, rng: np.random.Generator) -> FloatArray:
    hand_count = len(pose.is_pinch)
    raised_counts = pose.raised.sum(1)
    # Fewer raised digits allow more yaw without self-occlusion. A pinch is rotated so as not to occlude them.
    yaw = rng.normal(0, np.array([32, 24, 17, 15, 14, 14])[raised_counts]).clip(-45, 45)
    yaw += np.where(rng.random(hand_count) < 0.25, 180, 0)
    pinch_yaw = np.where(pose.raised[:, 2], 1, -1) * rng.uniform(20, 45, hand_count)
    yaw = np.where(pose.is_pinch, np.where(raised_counts == 0, rng.normal(-72, 16, hand_count), pinch_yaw), yaw)
    pitch = rng.normal(3, 13, hand_count).clip(-30, 30) - np.where(pose.is_pinch, rng.uniform(0, 25, hand_count), 0)
    roll = tilt * rng.standard_t(4, hand_count)
    is_thumb_only = pose.raised[:, 0] & (raised_counts == 1)
    roll += np.where(is_thumb_only, rng.uniform(0, 70, hand_count) * np.cos(np.radians(yaw)), 0)
    return (
        _create_rotation_matrices(roll, 0, 1)
        @ _create_rotation_matrices(yaw, 2, 0)
        @ _create_rotation_matrices(pitch, 1, 2)
    )


def _create_rotation_matrices(degrees: FloatArray, from_axis: int, to_axis: int) -> FloatArray:
    cos = np.cos(np.radians(degrees))
    sin = np.sin(np.radians(degrees))
    matrices = np.tile(np.eye(3), (len(degrees), 1, 1))
    matrices[:, from_axis, from_axis] = matrices[:, to_axis, to_axis] = cos
    matrices[:, to_axis, from_axis] = sin
    matrices[:, from_axis, to_axis] = -sin
    return matrices
