import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from erasing_app.errors import UserError
from erasing_app.transforms.geometry import generation
from erasing_app.transforms.geometry.displacement_field import compute_displacement_field, sample_displacement_noise
from erasing_app.transforms.geometry.generation import Generation
from erasing_app.transforms.geometry.resampling import resample_with_numba, resample_with_torch
from erasing_app.transforms.rng import sample_rng_key

CPU = torch.device("cpu")
IDENTITY_SETTINGS = {"alpha": 0, "translate": 0, "scale": 0, "rotate": 0, "brightness": 0}


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def create_images_and_masks(count, channels, size):
    """Return smooth images, and masks with non-consecutive class indices, which reveal any interpolation."""
    coarse = torch.rand(count, channels, 5, 5, generator=create_generator())
    images = (torch.nn.functional.interpolate(coarse, size, mode="bilinear") * 255).byte()
    return images, torch.tensor([0, 7, 255], dtype=torch.uint8)[images[:, 0].long() // 86]


def compute_reference_field(noise, alpha, sigma):
    return alpha * ndimage.gaussian_filter((noise.numpy() + 0.5) / 128, sigma, truncate=6, axes=(-2, -1))


@pytest.mark.parametrize(
    ("channels", "size", "alpha", "sigma"),
    [(1, (28, 28), 34, 4), (3, (17, 45), 8, 1.5), (2, (12, 9), 60, 30), (1, (1, 20), 2, 0.4), (1, (20, 20), 0, 4)],
)
def test_generation_matches_scipy(channels, size, alpha, sigma):
    images, masks = create_images_and_masks(6, channels, size)
    transform = Generation(alpha, sigma, translate=min(size) / 9)
    moved, moved_masks = transform.move(images, masks, create_generator())

    key = sample_rng_key(create_generator())
    matrices, _, gains = transform.sample_parameters(key, range(6), size, CPU)
    fields = compute_reference_field(sample_displacement_noise(~key, range(6), size), alpha, sigma)
    grid = np.concatenate([np.indices(size), np.ones((1, *size))])
    for index in range(6):
        positions = np.tensordot(matrices[index].numpy(), grid, 1) + fields[index]
        for channel in range(channels):
            plane = images[index, channel].double().numpy()
            expected = ndimage.map_coordinates(plane, positions, order=1, mode="grid-constant") * gains[index].item()
            assert np.abs(moved[index, channel].numpy() - expected.clip(max=255)).max() < 1.5
        expected = ndimage.map_coordinates(masks[index].numpy(), positions, order=0, mode="grid-constant")
        assert (moved_masks[index].numpy() != expected).mean() < 0.005


def test_displacement_field_matches_scipy_for_random_sizes_and_sigmas():
    rng = np.random.default_rng(0)
    for key in range(30):
        size = tuple(rng.integers(1, 50, 2).tolist())
        sigma = math.exp(rng.uniform(-2, 5))
        noise = sample_displacement_noise(key, range(4), size)
        expected = compute_reference_field(noise, 10, sigma)
        assert (
            np.abs(compute_displacement_field(noise, 10, sigma).numpy() - expected).max()
            < 0.005 * np.abs(expected).max()
        )


def test_displacement_field_matches_scipy_for_wide_image():
    noise = sample_displacement_noise(0, range(2), (9, 700))
    expected = compute_reference_field(noise, 10, 3)
    assert np.abs(compute_displacement_field(noise, 10, 3).numpy() - expected).max() < 0.005 * np.abs(expected).max()


def test_sample_noise_is_uniform_and_uncorrelated():
    noise = (sample_displacement_noise(3, range(400), (15, 21)).double() + 0.5) / 128
    assert noise.mean().abs() < 0.005
    assert noise.var() == pytest.approx(1 / 3, rel=0.01)
    for axis in range(4):
        assert (noise * noise.roll(1, axis)).mean().abs() < 0.005


def test_affine_parameters_are_uniform_in_their_ranges():
    matrices, fields, gains = Generation(alpha=0).sample_parameters(1, range(4000), (21, 41), CPU)
    forward = torch.linalg.inv(matrices[:, :, :2].double())
    center = torch.tensor([10.0, 20.0])
    shifts = (forward @ (center - matrices[:, :, 2]).double()[..., None])[..., 0] - center
    angles = torch.atan2(forward[:, 1, 0], forward[:, 0, 0]).rad2deg()
    normalized_parameters = torch.stack(
        [*(shifts.T / 3), (forward.det().sqrt() - 1) / 0.05, angles / 5, (gains - 1) / 0.1]
    )
    assert fields is None
    assert normalized_parameters.abs().max() < 1.001
    torch.testing.assert_close(normalized_parameters.cov(), torch.eye(5).double() / 3, atol=0.02, rtol=0)


@pytest.mark.parametrize("size", [(28, 28), (224, 160)])
def test_default_distortion_scales_with_image_size(size):
    fields = Generation().sample_parameters(0, range(40), size, CPU).fields
    assert fields.std() / min(size) == pytest.approx(1 / 40, rel=0.25)


def test_generation_is_seeded_and_differs_between_samples():
    images = create_images_and_masks(1, 1, (20, 20))[0].expand(8, -1, -1, -1)
    transform = Generation(**IDENTITY_SETTINGS | {"alpha": 20})
    moved = transform(images, create_generator())
    assert len(moved.unique(dim=0)) == 8
    assert torch.equal(moved, transform(images, create_generator()))
    assert not torch.equal(moved, transform(images, create_generator(1)))


def test_generation_is_independent_of_chunk_size(monkeypatch):
    images, masks = create_images_and_masks(7, 3, (11, 13))
    expected = Generation().move(images / 255, masks, create_generator())
    monkeypatch.setattr(generation, "CPU_CHUNK_PIXELS", 300)
    torch.testing.assert_close(Generation().move(images / 255, masks, create_generator()), expected, atol=1e-4, rtol=0)


def test_generation_with_zero_strengths_is_identity():
    images, masks = create_images_and_masks(3, 3, (9, 14))
    torch.testing.assert_close(Generation(**IDENTITY_SETTINGS).move(images, masks), (images, masks))


def test_generation_preserves_mask_classes_and_inputs():
    images, masks = create_images_and_masks(20, 1, (30, 24))
    _, moved = Generation().move(images, masks)
    assert moved.unique().tolist() == [0, 7, 255]
    torch.testing.assert_close((images, masks), create_images_and_masks(20, 1, (30, 24)))


def test_generation_interpolates_float_mask_without_brightness_change():
    images = create_images_and_masks(5, 1, (20, 26))[0] / 255
    _, alpha = Generation(brightness=0.5).move(images, images[:, 0], create_generator())
    torch.testing.assert_close(alpha, Generation(brightness=0)(images, create_generator())[:, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_generation_is_equal_for_float_and_uint8_images(dtype):
    images = create_images_and_masks(5, 3, (16, 20))[0].contiguous(memory_format=torch.channels_last)
    transform = Generation(brightness=0.9)
    moved = transform((images / 255).to(dtype), create_generator())
    assert moved.dtype == dtype
    torch.testing.assert_close(moved.float() * 255, transform(images, create_generator()).float(), atol=2, rtol=0)


def test_generation_propagates_gradients():
    images = torch.full((2, 1, 8, 8), 0.5, requires_grad=True)
    Generation(**IDENTITY_SETTINGS)(images).sum().backward()
    torch.testing.assert_close(images.grad, torch.ones_like(images))


def test_generation_accepts_empty_batch():
    assert Generation()(torch.zeros(0, 1, 8, 8)).shape == (0, 1, 8, 8)


def assert_warps_close(first, second):
    assert (first[0].cpu().int() - second[0].int()).abs().max() <= 1
    assert (first[1].cpu() != second[1]).float().mean() < 0.002


def test_resample_backends_agree_for_out_of_bounds_positions():
    images, masks = create_images_and_masks(30, 3, (19, 31))
    parameters = Generation(40, 2, translate=25, scale=0.9, rotate=180).sample_parameters(5, range(30), (19, 31), CPU)
    assert_warps_close(resample_with_torch(images, masks, parameters), resample_with_numba(images, masks, parameters))


@pytest.mark.gpu
def test_generation_on_gpu_matches_cpu_without_synchronizing():
    images, masks = create_images_and_masks(30, 3, (19, 31))
    gpu_inputs = images.cuda(), masks.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = Generation().move(*gpu_inputs, create_generator())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_warps_close(moved, Generation().move(images, masks, create_generator()))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("alpha", -1),
        ("alpha", math.nan),
        ("alpha", 1e40),
        ("sigma", 0),
        ("translate", -1),
        ("scale", 1),
        ("rotate", 200),
        ("brightness", 10),
    ],
)
def test_generation_rejects_invalid_settings(name, value):
    with pytest.raises(UserError, match=name):
        Generation(**{name: value})


def test_move_rejects_masks_of_different_size():
    with pytest.raises(UserError, match="masks of shape"):
        Generation().move(torch.zeros(2, 1, 8, 8), torch.zeros(2, 8, 9))
