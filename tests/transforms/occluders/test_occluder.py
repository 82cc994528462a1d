import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats

from erasing_app.errors import UserError
from erasing_app.transforms.occluders.fills import FILLS, FillResources
from erasing_app.transforms.occluders.occluder import Occluder
from erasing_app.transforms.occluders.random_fields import (
    derive_per_image_rng_keys,
    mask_lowest_scores,
    sample_smooth_fields,
    sample_uniform_values,
)
from erasing_app.transforms.occluders.shapes import SHAPES

HYPOTHESIS_SETTINGS = settings(max_examples=40, deadline=None, derandomize=True)
SIDE_LENGTHS = st.one_of(st.integers(1, 48), st.just(300))
LEVELS = st.one_of(st.floats(0.0001, 1), st.just(0.9))


def create_fill_resources(channels, height, width):
    side = max(height, width) + 3
    photos = np.random.default_rng(0).integers(256, size=(2, channels, side, side), dtype=np.uint8)
    radius = np.hypot(*np.mgrid[-16:16, -16:16])
    cutouts = np.full((2, channels + 1, 32, 32), 77, np.uint8)
    cutouts[0, -1] = 255 * ((radius > 12) & (radius < 15))
    cutouts[1, -1] = 255 * (radius == 0)
    return FillResources((channels, height, width), (0.2, 0.4, 0.6)[:channels], photos, cutouts)


def occlude_constant_images(name, level=0.3, shape=(3, 32, 32), indices=range(6), seed=0):
    images = np.full((len(indices), *shape), 9, np.uint8)
    return Occluder.parse_name(name).occlude_images(
        images, np.array(indices), level, seed, create_fill_resources(*shape)
    )


@pytest.mark.parametrize("shape", sorted({*SHAPES, "cutout"} - {"rectangle"}))
@HYPOTHESIS_SETTINGS
@given(height=SIDE_LENGTHS, width=SIDE_LENGTHS, level=LEVELS, seed=st.integers(0, 2**32))
def test_shape_occludes_exact_pixel_count(shape, height, width, level, seed):
    occluded, _ = occlude_constant_images(f"{shape}-white", level, (1, height, width), seed=seed)
    assert set(np.unique(occluded)) <= {9, 255}
    assert ((occluded == 255).sum((1, 2, 3)) == max(round(level * height * width), 1)).all()


@settings(HYPOTHESIS_SETTINGS, max_examples=300)
@given(height=SIDE_LENGTHS, width=SIDE_LENGTHS, level=LEVELS, seed=st.integers(0, 2**32))
def test_rectangle_is_solid_with_area_within_half_a_row(height, width, level, seed):
    _, masks = occlude_constant_images("rectangle-white", level, (1, height, width), range(20), seed)
    areas = masks.sum((1, 2), dtype=int)
    assert (areas == masks.any(1).sum(1) * masks.any(2).sum(1)).all()
    assert areas.min() >= 1
    assert abs(areas - max(round(level * height * width), 1)).max() <= min(height, width) / 2


@pytest.mark.parametrize(("level", "min_aspect", "max_aspect"), [(0.1, 0.3, 3.33), (0.6, 0.6, 1 / 0.6)])
def test_rectangle_aspect_is_uniform_in_feasible_range(level, min_aspect, max_aspect):
    _, masks = occlude_constant_images("rectangle-black", level, (1, 200, 200), range(400))
    aspects = masks.any(2).sum(1) / masks.any(1).sum(1)
    assert stats.kstest(aspects, stats.uniform(min_aspect, max_aspect - min_aspect).cdf).pvalue > 0.01


@pytest.mark.parametrize("shape", SHAPES)
def test_shape_is_spatially_unbiased(shape):
    frequency = occlude_constant_images(f"{shape}-black", shape=(1, 24, 24), indices=range(3000))[1].mean(0)
    assert frequency[:12].mean() == pytest.approx(frequency[12:].mean(), abs=0.035)
    assert frequency[:, :12].mean() == pytest.approx(frequency[:, 12:].mean(), abs=0.035)


def test_shapes_have_expected_component_counts():
    def count_components(shape, value):
        masks = occlude_constant_images(f"{shape}-black", shape=(1, 64, 64), indices=range(40))[1]
        return np.median([ndimage.label(mask == value)[1] for mask in masks])

    assert count_components("side", 1) == count_components("mesh", 1) == 1
    assert (
        count_components("blobs", 1)
        <= 3
        < count_components("bars", 1)
        < count_components("patches", 1)
        < count_components("mesh", 0)
    )


@pytest.mark.parametrize(
    "name", [*(f"{shape}-noise" for shape in SHAPES), *(f"blobs-{fill}" for fill in FILLS), "cutout-own"]
)
def test_occlusion_depends_only_on_seed_and_index(name):
    occluded, masks = occlude_constant_images(name, indices=range(12))
    assert np.array_equal(occlude_constant_images(name, indices=[11, 3])[0], occluded[[11, 3]])
    assert not np.array_equal(occlude_constant_images(name, indices=range(12), seed=1)[0], occluded)
    assert (occluded.transpose(1, 0, 2, 3)[:, masks == 0] == 9).all()


def test_fills_of_one_shape_have_equal_masks():
    assert np.array_equal(occlude_constant_images("blobs-noise")[1], occlude_constant_images("blobs-photo")[1])


@pytest.mark.parametrize(
    ("name", "color"),
    [("side-black", [0] * 3), ("side-white", [255] * 3), ("side-mean", [51, 102, 153]), ("cutout-own", [77] * 3)],
)
def test_constant_fill_has_expected_color(name, color):
    occluded, masks = occlude_constant_images(name)
    assert (occluded.transpose(0, 2, 3, 1)[masks == 1] == color).all()


def test_noise_fill_is_uniform():
    occluded, _ = occlude_constant_images("side-noise", level=1)
    assert stats.chisquare(np.bincount(occluded.ravel(), minlength=256)).pvalue > 0.01


def test_photo_fill_samples_every_crop():
    photos = create_fill_resources(3, 8, 5).photos
    expected = {photo[:, y : y + 8, x : x + 5].tobytes() for photo in photos for y in range(4) for x in range(7)}
    actual = {image.tobytes() for image in occlude_constant_images("side-photo", 1, (3, 8, 5), range(600))[0]}
    assert actual == expected


def test_mask_lowest_scores_matches_stable_sort():
    scores = np.random.default_rng(0).integers(5, size=(30, 6, 5), dtype=np.uint8)
    ranks = scores.reshape(30, -1).argsort(kind="stable").argsort().reshape(scores.shape)
    counts = np.arange(1, 31)
    assert np.array_equal(mask_lowest_scores(scores, counts), ranks < counts[:, None, None])


def test_smooth_field_matches_cubic_spline():
    keys = derive_per_image_rng_keys(5, np.arange(1))
    _, top, left, *knots = sample_uniform_values(keys, 3 + 12 * 12)[:, 0]
    knot_rows = int(top + 4) + 4
    knot_columns = int(left + 4) + 4
    grid = 255 * np.reshape(knots[: knot_rows * knot_columns], (knot_rows, knot_columns))
    positions = np.mgrid[:32, :32] / 8 + np.reshape([top + 1, left + 1], (2, 1, 1))
    expected = ndimage.map_coordinates(grid, positions, prefilter=False)
    assert abs(sample_smooth_fields(keys, 32, 32, 4.0, 4.0)[0] - expected).max() <= 1.01


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("noise", "SHAPE-FILL"), ("blob-noise", "'blobs'"), ("bars-color", "'colour'"), ("bars-own", "fill")],
)
def test_parse_name_rejects_invalid_name_with_remedy(name, remedy):
    with pytest.raises(UserError, match=remedy):
        Occluder.parse_name(name)
