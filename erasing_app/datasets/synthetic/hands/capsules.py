"""The geometry of a hand, its forearm, a sleeve and a wristband, as tapered capsules around the joints."""

import numpy as np

from erasing_app.datasets.synthetic.hands.pose import FloatArray, Pose, normalize_vectors

SKIN, PALM, NAIL, SLEEVE, WRISTBAND = range(5)
FINGER_RADII = np.array([1.0, 1.02, 0.96, 0.86])[:, None] * np.array([0.112, 0.1, 0.087, 0.075])
THUMB_RADII = np.array([0.2, 0.135, 0.112, 0.088])
# The arm capsules are last, so that the bounding box of the hand can exclude them.
ARM_CAPSULE_COUNT = 6


def build_hand_capsules(pose: Pose, rng: np.random.Generator) -> FloatArray:
    """Return capsules (N,K,10): x, y, z and radius of each end, the material index, and the blend width."""
    hand_count = len(pose.joints)
    radius_scale = rng.uniform(0.88, 1.22, hand_count)
    thumb = pose.joints[:, 0]
    fingers = pose.joints[:, 1:]
    capsules: list[FloatArray] = []

    def add_capsule(
        start: FloatArray,
        start_radius: FloatArray | float,
        end: FloatArray,
        end_radius: FloatArray | float,
        material: int,
        blend: float,
    ) -> None:
        capsules.append(
            np.column_stack(
                [
                    start,
                    start_radius * radius_scale,
                    end,
                    end_radius * radius_scale,
                    np.full(hand_count, material),
                    np.full(hand_count, blend),
                ]
            )
        )

    def repeat_point(x: float, y: float, z: float) -> FloatArray:
        return np.tile([x, y, z], (hand_count, 1))

    for finger, x in enumerate((0.13, 0.04, -0.05, -0.14)):
        add_capsule(repeat_point(x, 0.08, 0), 0.165, fingers[:, finger, 0], 0.13, PALM, 0.3)
    for finger, x in enumerate((0.09, 0.0, -0.1)):
        add_capsule(repeat_point(x, 0.15, 0), 0.16, fingers[:, finger : finger + 2, 0].mean(1), 0.125, PALM, 0.3)
    add_capsule(
        repeat_point(-0.19, 0.27, 0.05), 0.19, fingers[:, 3, 0] + repeat_point(-0.02, -0.14, 0.02), 0.14, PALM, 0.2
    )
    add_capsule(
        fingers[:, 0, 0] + repeat_point(0, 0.03, 0.03),
        0.11,
        fingers[:, 2, 0] + repeat_point(0, 0.06, 0.03),
        0.11,
        PALM,
        0.2,
    )
    add_capsule(thumb[:, 0], THUMB_RADII[0], thumb[:, 1], THUMB_RADII[1], PALM, 0.14)
    add_capsule(thumb[:, 1], 0.1, fingers[:, 0, 0] + repeat_point(0, -0.2, 0), 0.09, PALM, 0.2)
    add_capsule((thumb[:, 0] + thumb[:, 1]) / 2, 0.14, repeat_point(0.2, 0.6, 0), 0.13, PALM, 0.2)
    for joint in (1, 2):
        add_capsule(thumb[:, joint], THUMB_RADII[joint], thumb[:, joint + 1], THUMB_RADII[joint + 1], SKIN, 0.05)
    taper = np.linspace(rng.uniform(0.92, 1.05, hand_count), rng.uniform(0.78, 1.1, hand_count), 4)
    for finger in range(4):
        joints = fingers[:, finger]
        radii = FINGER_RADII[finger, :, None] * taper
        for joint in range(3):
            add_capsule(
                joints[:, joint], radii[joint], joints[:, joint + 1], radii[joint + 1], SKIN, 0.025 if joint else 0.07
            )
        tip = joints[:, 3] - joints[:, 2]
        nail_offset = normalize_vectors(np.cross(tip, [1.0, 0, 0])) * (0.5 * radii[3] * radius_scale)[:, None]
        add_capsule(
            joints[:, 3] - 0.3 * tip + nail_offset,
            0.7 * radii[3],
            joints[:, 3] + 0.1 * tip + nail_offset,
            0.65 * radii[3],
            NAIL,
            0.005,
        )

    arm_direction = normalize_vectors(repeat_point(0, -1, 0) + rng.normal(0, [0.17, 0, 0.25], (hand_count, 3)))
    for side in (-1, 1):
        add_capsule(
            repeat_point(0.08 * side, 0, 0),
            0.19,
            3.5 * arm_direction + repeat_point(0.14 * side, 0, 0),
            0.38,
            SKIN,
            0.3,
        )
    cuff_distance = rng.uniform(0.35, 1.2, (hand_count, 1))
    sleeve_radius = np.where(rng.random(hand_count) < 0.4, rng.uniform(0.29, 0.42, hand_count), 0)
    band_center = rng.uniform(0.15, 0.45, (hand_count, 1)) * arm_direction
    band_radius = np.where(rng.random(hand_count) < 0.15, rng.uniform(0.04, 0.11, hand_count), 0)
    for side in (-1, 1):
        add_capsule(
            cuff_distance * arm_direction + repeat_point(0.08 * side, 0, 0),
            sleeve_radius,
            3.5 * arm_direction + repeat_point(0.14 * side, 0, 0),
            1.5 * sleeve_radius,
            SLEEVE,
            0.05,
        )
        add_capsule(
            band_center + repeat_point(-0.24, 0, 0.2 * side),
            band_radius,
            band_center + repeat_point(0.24, 0, 0.2 * side),
            band_radius,
            WRISTBAND,
            0.005,
        )
    return np.stack(capsules, 1)
