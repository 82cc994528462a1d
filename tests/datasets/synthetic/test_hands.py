import numpy as np
import pytest
import torch
from scipy import ndimage

from erasing_app.datasets.synthetic.hands import render_hands
from erasing_app.datasets.synthetic.hands.gestures import COMBINATIONS, sample_raised_finger_flags
from erasing_app.datasets.synthetic.hands.pose import sample_hand_poses
from erasing_app.datasets.synthetic.hands.renderer import render_capsules


@pytest.fixture(scope="module")
def hands():
    return render_hands(60, 48, seed=0)


def test_sample_raised_digits_covers_all_combinations_of_each_count():
    counts = np.tile(np.arange(6), 1000)
    raised = sample_raised_finger_flags(counts, np.random.default_rng(0))
    assert (raised.sum(1) == counts).all()
    assert [len(np.unique(raised[counts == count], axis=0)) for count in range(6)] == [*map(len, COMBINATIONS)]


def test_sample_pose_extends_raised_fingers_beyond_folded_ones():
    rng = np.random.default_rng(0)
    pose = sample_hand_poses(sample_raised_finger_flags(np.tile(np.arange(6), 200), rng), rng)
    fingers = pose.joints[:, 1:]
    raised = pose.raised[:, 1:]
    extension = (fingers[:, :, 3, 1] - fingers[:, :, 0, 1]) / np.linalg.norm(np.diff(fingers, axis=2), axis=3).sum(2)
    assert extension[raised].min() > 0.55 > extension[~raised].max()


def test_render_capsules_has_expected_area_and_depth_order():
    horizontal_capsule = [0.25, 0.5, 0.0, 0.1, 0.75, 0.5, 0.0, 0.1, 0, 0.001]
    sphere = [0.5, 0.5, 0.3, 0.05, 0.5, 0.5, 0.3, 0.05, 1, 0.001]
    ambient = np.array([[0.0, 0, 1, 0, 1, 0, 0, 0]] * 2)
    output = np.empty((2, 4, 64, 64), np.uint8)
    render_capsules(
        np.array([[horizontal_capsule, sphere], [sphere, horizontal_capsule]]),
        np.stack([np.eye(3)] * 2),
        ambient,
        output,
    )
    assert output[0, 3].mean() / 255 == pytest.approx(0.5 * 0.2 + np.pi * 0.1**2, rel=0.02)
    assert (output[0] != output[1]).mean() < 0.001
    assert output[0, :3, 32, 32].argmax() == 1
    assert output[0, :3, 32, 20].argmax() == 0


def test_render_hands_is_balanced_and_independent_of_thread_count(hands):
    assert hands.labels.bincount().tolist() == [60] * 6
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count + 1)
    repeated = render_hands(60, 48, seed=0)
    torch.set_num_threads(thread_count)
    assert torch.equal(hands.images, repeated.images)
    assert len(torch.cat([hands.images, render_hands(5, 48, seed=1).images]).unique(dim=0)) == 390


def test_render_hands_yields_one_component_that_touches_the_border(hands):
    masks = hands.images[:, 3].numpy() > 0
    # A sleeve may enter the image next to the wrist, so components may be connected through the border.
    assert all(ndimage.label(np.pad(mask, 1, constant_values=True), np.ones((3, 3)))[1] == 1 for mask in masks)
    assert (masks.sum((1, 2)) > masks[:, 1:-1, 1:-1].sum((1, 2))).all()


def test_render_hands_spans_dark_to_light_skin(hands):
    colors = hands.images[:, :3].float().mean(1)
    alphas = hands.images[:, 3].float()
    brightness = (colors * alphas).sum((1, 2)) / alphas.sum((1, 2))
    assert brightness.min() < 30
    assert brightness.max() > 190
