import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from erasing_app import RandomErasing, RobustErasing
from erasing_app.errors import UserError
from erasing_app.structures.batch import Batch
from erasing_app.transforms.letterbox import PADDING_COLOR, erase_letterboxed_images, infer_content_regions

CORNERS = st.tuples(*[st.floats(-10, 70)] * 4)


def create_boxes(rows, size=(48, 64), box_format="XYXY"):
    return tv_tensors.BoundingBoxes(torch.tensor(rows).reshape(-1, 4), format=box_format, canvas_size=size)


def create_black_image():
    return torch.zeros(3, 48, 64, dtype=torch.uint8)


@given(st.lists(CORNERS, max_size=4), st.integers(0, 2**31), st.sampled_from(["paper", "fit"]))
def test_object_erasing_changes_no_pixel_outside_the_boxes(rows, seed, placement):
    boxes = create_boxes(rows)
    erase = RandomErasing(1, (0.02, 1), fill=255, placement=placement, within="objects", count=2)
    erased, returned_boxes = erase(create_black_image(), boxes, generator=torch.Generator().manual_seed(seed))
    y = torch.arange(48)[:, None]
    x = torch.arange(64)
    is_inside_box = torch.zeros(48, 64, dtype=torch.bool)
    for left, top, right, bottom in boxes.tolist():
        is_inside_box |= (x >= left) & (x + 1 <= right) & (y >= top) & (y + 1 <= bottom)
    assert not erased[:, ~is_inside_box].any()
    assert returned_boxes is boxes


def test_object_erasing_samples_each_box_independently_like_an_image():
    torch.manual_seed(0)
    boxes = create_boxes([[0, 0, 32, 32], [32, 16, 64, 48]])
    erase = RandomErasing(fill=255, within="objects")
    erased = torch.stack([erase(create_black_image(), boxes)[0][0] > 0 for _ in range(1500)]).float()
    first_fractions = erased[:, :32, :32].mean((1, 2))
    second_fractions = erased[:, 16:, 32:].mean((1, 2))
    assert ((first_fractions > 0) & (second_fractions > 0)).float().mean() == pytest.approx(0.25, abs=0.035)
    assert first_fractions[first_fractions > 0].mean() == pytest.approx(0.142, abs=0.012)


@pytest.mark.parametrize(
    ("within", "inside_rate", "outside_rate"), [("image", 0.3, 1), ("objects", 1, 0), ("both", 1, 1)]
)
def test_random_erasing_within_selects_the_erased_area(within, inside_rate, outside_rate):
    torch.manual_seed(0)
    erase = RandomErasing(1, (0.1, 0.2), fill=255, within=within)
    erased = torch.stack([erase(create_black_image(), create_boxes([[0, 0, 10, 10]]))[0][0] > 0 for _ in range(50)])
    tolerance = 0.3 if inside_rate < 1 else 0
    assert erased[:, :10, :10].flatten(1).any(1).float().mean() == pytest.approx(inside_rate, abs=tolerance)
    erased[:, :10, :10] = False
    assert erased.flatten(1).any(1).float().mean() == outside_rate


@pytest.mark.parametrize("box_format", ["XYXY", "XYWH", "CXCYWH"])
@pytest.mark.parametrize("convert_image", [tv_tensors.Image, torch.clone, v2.ToPILImage()])
def test_object_erasing_follows_flips_and_resizes_in_compose(box_format, convert_image):
    boxes = v2.ConvertBoundingBoxFormat(box_format)(create_boxes([[4.0, 8.0, 20.0, 28.0]]))
    transforms = [v2.RandomHorizontalFlip(1), v2.Resize((96, 128)), RandomErasing(1, fill=255, within="objects")]
    source = convert_image(create_black_image())
    image, target = v2.Compose(transforms)(source, {"boxes": boxes, "labels": torch.tensor([3])})
    assert isinstance(image, Image.Image if isinstance(source, Image.Image) else type(source))
    pixels = v2.functional.to_image(image)
    assert pixels.sum() == pixels[:, 16:56, 88:120].sum() > 0
    assert target["labels"].tolist() == [3]
    sample = v2.Compose(transforms)({"image": source, "boxes": boxes, "mask": tv_tensors.Mask(torch.zeros(1, 48, 64))})
    assert np.asarray(sample["image"]).any()
    assert not sample["mask"].any()


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ((create_black_image(),), "needs their boxes"),
        ((create_black_image(), torch.tensor([[0, 0, 9, 9]])), "needs their boxes"),
        ((create_black_image(), create_boxes([[0, 0, 9, 9]], (96, 128))), "canvas_size"),
        ((create_black_image()[None], create_boxes([[0, 0, 9, 9]])), "one image"),
        (({"first": create_black_image(), "second": create_black_image()},), "found 2"),
    ],
)
def test_object_erasing_rejects_invalid_samples(sample, message):
    with pytest.raises(UserError, match=message):
        RandomErasing(within="objects")(*sample)


def create_letterboxed_batch(content):
    images = torch.tensor(PADDING_COLOR, dtype=torch.uint8)[None, :, None, None].repeat(20, 1, 64, 64)
    images[:, :, 20:45, 3:60] = content
    boxes = torch.tensor([[[10.0, 22, 30, 40, 0, 0]]]).repeat(20, 1, 1)
    return Batch(images, boxes, torch.tensor([[3, 20, 60, 45]]).repeat(20, 1))


RANDOM_CONTENT = torch.randint(100, (3, 25, 57), generator=torch.Generator().manual_seed(0))
PADDING_COLOR_CONTENT = torch.tensor(PADDING_COLOR)[:, None, None]


@pytest.mark.parametrize(
    ("transform", "content"),
    [
        (RandomErasing(1, within="both"), RANDOM_CONTENT),
        (RandomErasing(1, within="both"), PADDING_COLOR_CONTENT),
        (RobustErasing(1), RANDOM_CONTENT),
    ],
)
def test_erase_letterboxed_images_changes_only_the_content_region(transform, content):
    batch = create_letterboxed_batch(content)
    is_changed = erase_letterboxed_images(transform, batch, torch.Generator().manual_seed(0)) != batch.images
    assert is_changed.flatten(1).any(1).sum() >= 17
    assert is_changed.sum() == is_changed[:, :, 20:45, 3:60].sum()


@pytest.mark.parametrize(
    ("content", "expected"), [(RANDOM_CONTENT, [3, 20, 60, 45]), (PADDING_COLOR_CONTENT, [0, 0, 64, 64])]
)
def test_infer_content_regions_excludes_the_padding(content, expected):
    assert infer_content_regions(create_letterboxed_batch(content).images).tolist() == [expected] * 20
