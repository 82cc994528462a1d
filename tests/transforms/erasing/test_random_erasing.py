import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from erasing_app import RandomErasing
from erasing_app.errors import UserError
from erasing_app.structures.spec import Spec
from erasing_app.transforms.erasing.fill_values import FillConfig, compute_fill_values
from erasing_app.transforms.erasing.rectangle_fill import fill_rectangles, fill_rectangles_with_mask

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MEAN = (0.4914, 0.4822, 0.4465)
STD = (0.2023, 0.1994, 0.2010)


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def sample_reference_rectangle(
    rng, height, width, placement, aspect_law, p=0.5, min_area=0.02, max_area=0.4, min_aspect=0.3, max_aspect=3.33
):
    """Implement the paper's Algorithm 1 and its two variants. Return (top, left, height, width) or None."""
    if rng.random() >= p:
        return None
    while True:
        area = rng.uniform(min_area, max_area) * width * height
        aspect = (
            rng.uniform(min_aspect, max_aspect)
            if aspect_law == "uniform"
            else math.exp(rng.uniform(math.log(min_aspect), math.log(max_aspect)))
        )
        box_height = round(math.sqrt(area * aspect))
        box_width = round(math.sqrt(area / aspect))
        if placement == "paper":
            left = rng.randrange(width)
            top = rng.randrange(height)
            if left + box_width <= width and top + box_height <= height:
                return top, left, box_height, box_width
        elif box_width <= width and box_height <= height:
            return rng.randint(0, height - box_height), rng.randint(0, width - box_width), box_height, box_width


def find_erased_rectangles(erased):
    """Return the bounding box of the white pixels in each erased image, and assert that they fill it."""
    is_white = erased[:, 0] == 255
    is_white = is_white[is_white.flatten(1).any(1)]
    rows = is_white.any(2).int()
    columns = is_white.any(1).int()
    boxes = torch.stack([rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)], 1)
    assert torch.equal(is_white.sum((1, 2)), boxes[:, 2] * boxes[:, 3])
    return boxes.numpy()


@pytest.mark.parametrize("size", [(32, 32), (48, 20)])
@pytest.mark.parametrize("aspect_law", ["uniform", "log"])
@pytest.mark.parametrize("placement", ["paper", "fit"])
def test_rectangle_sampler_matches_algorithm_1(placement, aspect_law, size):
    count = 20_000
    rng = random.Random(0)
    erase = RandomErasing(fill=255, placement=placement, aspect_law=aspect_law)
    actual = find_erased_rectangles(erase(torch.zeros(count, 1, *size, dtype=torch.uint8), create_generator()))
    expected = np.array(
        [box for _ in range(count) if (box := sample_reference_rectangle(rng, *size, placement, aspect_law))]
    )
    assert stats.binomtest(len(actual), count, 0.5).pvalue > 1e-3
    statistics = {
        "area": lambda top, left, height, width: height * width,
        "aspect": lambda top, left, height, width: height / width,
        "top": lambda top, left, height, width: top,
        "left": lambda top, left, height, width: left,
        "bottom": lambda top, left, height, width: top + height,
        "right": lambda top, left, height, width: left + width,
    }
    for name, statistic in statistics.items():
        assert stats.ks_2samp(statistic(*actual.T), statistic(*expected.T)).pvalue > 1e-3, name


@pytest.mark.parametrize(("placement", "expected_fraction"), [("paper", 0.142), ("fit", 0.203)])
def test_placement_erases_expected_mean_area(placement, expected_fraction):
    erased = RandomErasing(1, fill=255, placement=placement)(torch.zeros(20_000, 1, 32, 32), create_generator())
    assert erased.mean().item() == pytest.approx(expected_fraction, abs=0.005)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float16])
def test_noise_fill_is_uniform_and_uncorrelated(dtype, layout, device):
    images = torch.zeros(64, 3, 32, 32, dtype=dtype, device=device).contiguous(memory_format=layout)
    erased = RandomErasing(1, area=(1, 1), aspect=(1, 1), placement="fit")(images, create_generator()).cpu()
    assert (erased.dtype, erased.stride()) == (dtype, images.stride())
    noise = erased.long() if dtype == torch.uint8 else (erased.double() * 255).round().long()
    assert stats.chisquare(noise.flatten().bincount(minlength=256)).pvalue > 1e-3
    for axis in range(4):
        pair = noise.narrow(axis, 0, noise.shape[axis] - 1), noise.narrow(axis, 1, noise.shape[axis] - 1)
        assert stats.pearsonr(*(part.flatten() for part in pair)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("fill", "color"), [(0, [0] * 3), (255, [255] * 3), ("mean", [125, 122, 114]), ((1, 2, 250), [1, 2, 250])]
)
def test_color_fill_is_equal_for_uint8_float_and_normalized_images(fill, color):
    images = torch.randint(256, (8, 3, 20, 24), dtype=torch.uint8, generator=create_generator())
    erased_uint8 = RandomErasing(1, fill=fill)(images, create_generator())
    changed = (erased_uint8 != images).any(1)
    assert changed.flatten(1).any(1).all()
    assert erased_uint8.permute(0, 2, 3, 1)[changed].unique(dim=0).tolist() == [color]
    torch.testing.assert_close(RandomErasing(1, fill=fill)(images / 255, create_generator()), erased_uint8 / 255)
    normalize = v2.Normalize(MEAN, STD)
    normalized = RandomErasing(1, fill=fill, mean=MEAN, std=STD)(normalize(images / 255), create_generator())
    torch.testing.assert_close(normalized, normalize(erased_uint8 / 255))


def test_noise_fill_commutes_with_normalization():
    images = torch.full((8, 3, 20, 24), 9, dtype=torch.uint8)
    normalize = v2.Normalize(MEAN, STD)
    normalized = RandomErasing(1, mean=MEAN, std=STD)(normalize(images / 255), create_generator())
    torch.testing.assert_close(normalized, normalize(RandomErasing(1)(images, create_generator()) / 255))


def test_bind_dataset_spec_resolves_mean_and_released_fills():
    spec = Spec(("a",), 3, (8, 8), MEAN, STD)
    images = torch.zeros(1, 3, 8, 8, dtype=torch.uint8)
    assert RandomErasing(1, fill="mean").bind_dataset_spec(spec)(images).amax((0, 2, 3)).tolist() == [125, 123, 114]
    released = RandomErasing(1, fill="released").bind_dataset_spec(spec)(images).amax((2, 3), keepdim=True)
    assert v2.Normalize(MEAN, STD)(released / 255).flatten().tolist() == pytest.approx(MEAN, abs=0.01)


@pytest.mark.parametrize("device", DEVICES)
@given(
    shape=st.tuples(st.integers(0, 5), st.integers(1, 4), st.integers(1, 70), st.integers(1, 70)),
    dtype=st.sampled_from([torch.uint8, torch.float32, torch.float64, torch.bfloat16]),
    layout=st.sampled_from(["contiguous", "channels_last", "strided"]),
    count=st.integers(1, 3),
    inplace=st.booleans(),
    key=st.integers(0, 2**62),
)
def test_fill_rectangles_writes_exactly_the_rectangles(device, shape, dtype, layout, count, inplace, key):
    image_count, channels, height, width = shape
    boxes = RandomErasing(0.8, count=count, placement="fit").rectangle_sampler.sample_rectangles(
        image_count, height, width, key
    )
    is_uint8 = dtype == torch.uint8
    color = torch.arange(1, channels + 1) * 51
    expected = torch.zeros(shape, dtype=dtype)
    for image, image_rectangles in zip(expected, boxes, strict=True):
        for top, left, box_height, box_width in image_rectangles:
            image[:, top : top + box_height, left : left + box_width] = (color if is_uint8 else color.double() / 255)[
                :, None, None
            ]
    images = torch.zeros(image_count, channels, height, 2 * width, dtype=dtype, device=device)[..., ::2]
    if layout != "strided":
        images = images.contiguous(
            memory_format=torch.channels_last if layout == "channels_last" else torch.contiguous_format
        )
    fill_values = compute_fill_values(FillConfig(tuple(color.tolist())), channels, is_uint8)
    torch.testing.assert_close(fill_rectangles_with_mask(images, boxes, fill_values, key).cpu(), expected)
    noise = fill_rectangles(
        images, boxes, compute_fill_values(FillConfig("noise"), channels, is_uint8), key, False
    ).cpu()
    assert not noise[expected == 0].any()
    actual = fill_rectangles(images, boxes, fill_values, key, inplace)
    torch.testing.assert_close(actual.cpu(), expected)
    assert actual is images if inplace else not images.any()


@pytest.mark.parametrize("size", [(1, 1), (3000, 5), (5, 3000), (0, 0)])
def test_random_erasing_returns_image_unchanged_if_no_rectangle_fits(size):
    assert not RandomErasing(1, fill=255)(torch.zeros(1000, 1, *size, dtype=torch.uint8)).any()


def test_random_erasing_respects_ranges_in_narrow_image():
    images = torch.zeros(200, 1, 300, 5, dtype=torch.uint8)
    assert not RandomErasing(1, area=(0.1, 0.4), fill=255)(images).any()
    _, _, heights, widths = find_erased_rectangles(RandomErasing(1, fill=255)(images, create_generator())).T
    assert len(heights) == 200
    assert ((heights + 0.5) * (widths + 0.5) >= 30).all()
    assert ((heights - 0.5) / (widths + 0.5) <= 3.33).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"p": 1.5}, "probability"),
        ({"p": math.nan}, "probability"),
        ({"area": (0.4, 0.02)}, "area"),
        ({"area": (2, 40)}, "area"),
        ({"area": 0.3}, "area"),
        ({"aspect": (0, 1)}, "aspect"),
        ({"fill": "nois"}, "'noise'"),
        ({"fill": 256}, "0..255"),
        ({"fill": ()}, "0..255"),
        ({"placement": "fits"}, "'fit'"),
        ({"aspect_law": "normal"}, "aspect_law"),
        ({"count": 0}, "count"),
        ({"mean": MEAN}, "both"),
        ({"mean": 0, "std": 0}, "positive"),
    ],
)
def test_random_erasing_rejects_invalid_settings(settings, message):
    with pytest.raises(UserError, match=message):
        RandomErasing(**settings)


@pytest.mark.parametrize("images", [np.zeros((8, 8, 3)), torch.zeros(8, 8), torch.zeros(1, 3, 8, 8, dtype=torch.int64)])
def test_random_erasing_rejects_invalid_images(images):
    with pytest.raises(UserError, match="Expected"):
        RandomErasing()(images)


def test_random_erasing_follows_global_seed_or_generator():
    erase = RandomErasing(1)
    images = torch.zeros(4, 3, 16, 16)
    torch.manual_seed(3)
    first = erase(images)
    second = erase(images)
    torch.manual_seed(3)
    assert torch.equal(erase(images, generator=create_generator(5)), erase(images, generator=create_generator(5)))
    assert torch.equal(erase(images), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("inplace", [False, True])
def test_random_erasing_treats_pil_image_like_tensor(mode, inplace):
    image = Image.new(mode, (30, 20), "grey")
    erased = RandomErasing(1, fill=7, inplace=inplace)(image, create_generator())
    assert (erased.mode, erased.size) == (mode, (30, 20))
    expected = RandomErasing(1, fill=7)(v2.functional.pil_to_tensor(image), create_generator())
    assert torch.equal(v2.functional.pil_to_tensor(erased), expected)


class ErasedImageDataset:
    transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), RandomErasing(1)])

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(Image.new("RGB", (32, 32)))


def test_random_erasing_differs_between_dataloader_workers():
    loader = DataLoader(ErasedImageDataset(), batch_size=2, num_workers=2, multiprocessing_context="fork")
    images = torch.cat([*loader, *loader])
    assert len(images.unique(dim=0)) == 16


def test_random_erasing_propagates_gradients_outside_rectangle():
    images = torch.zeros(4, 1, 16, 16, requires_grad=True)
    erased = RandomErasing(1, fill=255)(images)
    erased.sum().backward()
    assert torch.equal(images.grad, 1 - erased.detach())


def test_public_names_do_not_import_lightning():
    names = (
        "RandomErasing, RobustErasing, PixelDropout, PixelNoise, PadCrop, Flip, Generation, Packages, "
        "measure_occlusion, write_occlusion_report"
    )
    code = f"import sys; from erasing_app import {names}; print([name for name in sys.modules if 'lightning' in name])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("generator", [None, "cpu", "cuda"])
def test_random_erasing_does_not_synchronize_gpu(generator, forbid_cuda_sync):
    images = torch.zeros(64, 3, 32, 32, device="cuda")
    generator = generator and torch.Generator(generator)
    with forbid_cuda_sync():
        first, second = (RandomErasing(1)(images, generator) for _ in range(2))
    assert first.flatten(1).any(1).all()
    assert not torch.equal(first, second)
