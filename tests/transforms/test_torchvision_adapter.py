"""The transforms handle sample structures as torchvision's v2 transforms do."""

import pickle
from collections import UserDict

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from erasing_app import Flip, Generation, PadCrop, PixelDropout, PixelNoise, RandomErasing, RobustErasing
from erasing_app.errors import UserError

SIZE = (24, 32)
MASK = torch.zeros(SIZE, dtype=torch.uint8)
MASK[6:16, 8:20] = 1
IMAGE = (MASK * 200).repeat(3, 1, 1)
PIL_IMAGE = v2.functional.to_pil_image(IMAGE)
BOXES = tv_tensors.BoundingBoxes([[8.0, 6, 20, 16]], format="XYXY", canvas_size=SIZE)
KEYPOINTS = tv_tensors.KeyPoints([[8.0, 6], [19, 15]], canvas_size=SIZE)
GEOMETRIC_TRANSFORMS = [Flip(), PadCrop(), Generation(rotate=30)]
ERASING_TRANSFORMS = [RandomErasing(1), RobustErasing(1), PixelDropout(0.3, 1), PixelNoise(0.3, 1)]
SAMPLES = [
    (tv_tensors.Image(IMAGE),),
    (IMAGE, None),
    (PIL_IMAGE, 3),
    (IMAGE, torch.tensor([0.0, 1.0]), "name"),
    ([tv_tensors.Image(IMAGE), tv_tensors.Image(IMAGE)],),
    (tv_tensors.Video(IMAGE.repeat(2, 1, 1, 1)), tv_tensors.Mask(MASK)),
    ({"image": IMAGE, "label": torch.tensor(1), "masks": tv_tensors.Mask(MASK.bool().repeat(2, 1, 1))},),
    (PIL_IMAGE, {"boxes": BOXES, "keypoints": KEYPOINTS, "masks": tv_tensors.Mask(torch.zeros(0, *SIZE))}),
]


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def describe_structure(sample):
    leaves, structure = tree_flatten(sample)
    return structure, [(type(leaf), getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in leaves]


@pytest.mark.parametrize(
    "transform", GEOMETRIC_TRANSFORMS + ERASING_TRANSFORMS, ids=lambda transform: type(transform).__name__
)
def test_transform_preserves_sample_structure(transform):
    pipeline = pickle.loads(pickle.dumps(v2.Compose([v2.RandomApply([transform], p=1), transform])))
    for inputs in SAMPLES:
        assert describe_structure(pipeline(*inputs)) == describe_structure(v2.RandomHorizontalFlip(1)(*inputs))


@pytest.mark.parametrize("inputs", [*SAMPLES, (tv_tensors.Mask(MASK),), (PIL_IMAGE, PIL_IMAGE.convert("P"))])
def test_flip_equals_torchvision(inputs):
    actual, expected = (tree_flatten(flip(*inputs))[0] for flip in (Flip(1), v2.RandomHorizontalFlip(1)))
    assert all(map(np.array_equal, actual, expected))


@pytest.mark.parametrize("transform", GEOMETRIC_TRANSFORMS)
@pytest.mark.parametrize("seed", range(5))
def test_geometric_transform_moves_all_targets_with_the_image(transform, seed):
    palette_mask = Image.fromarray(MASK.numpy()).convert("P")
    inputs = IMAGE, tv_tensors.Mask(MASK * 7.0), palette_mask, BOXES
    image, mask, palette_mask, boxes = transform(*inputs, generator=create_generator(seed))
    expected_images, expected_masks = transform.move(IMAGE[None], MASK[None], create_generator(seed))
    assert torch.equal(image, expected_images[0])
    assert torch.equal(mask, expected_masks[0] * 7.0)
    assert np.array_equal(palette_mask, expected_masks[0])
    rows, columns = expected_masks[0].nonzero().T.tolist()
    assert boxes[0].tolist() == pytest.approx([min(columns), min(rows), max(columns) + 1, max(rows) + 1], abs=1.3)


@pytest.mark.parametrize("transform", [*GEOMETRIC_TRANSFORMS, Generation(alpha=36, sigma=4, brightness=0)])
def test_geometric_transform_moves_keypoints_with_their_pixels(transform):
    ramps = torch.stack(torch.meshgrid(torch.arange(32.0), torch.arange(24.0), indexing="xy"))
    keypoints = tv_tensors.KeyPoints([[14.0, 11]], canvas_size=SIZE)
    for seed in range(5):
        _, moved, points = transform(IMAGE, tv_tensors.Mask(ramps), keypoints, generator=create_generator(seed))
        x, y = points[0].round().long()
        assert moved[:, y, x].tolist() == pytest.approx([14, 11], abs=1)


@pytest.mark.parametrize("transform", GEOMETRIC_TRANSFORMS)
@pytest.mark.parametrize("channel_shape", [(), (1,), (2,)])
def test_move_aligns_masks_of_any_rank(transform, channel_shape):
    images = IMAGE.repeat(6, 1, 1, 1)
    expected_images, expected_masks = transform.move(images, MASK.repeat(6, 1, 1), create_generator())
    moved, masks = transform.move(images, MASK.repeat(6, *channel_shape, 1, 1), create_generator())
    assert torch.equal(moved, expected_images)
    assert (masks.reshape(6, -1, *SIZE) == expected_masks[:, None]).all()
    image, mask = transform.move(IMAGE, MASK.repeat(*channel_shape, 1, 1), create_generator())
    assert mask.shape == (*channel_shape, *SIZE)
    assert (mask == transform.move(IMAGE[None], MASK[None], create_generator())[1][0]).all()
    assert torch.equal(image, transform(IMAGE, generator=create_generator()))


@pytest.mark.parametrize("transform", GEOMETRIC_TRANSFORMS + ERASING_TRANSFORMS)
def test_transform_samples_once_for_each_video(transform):
    videos = tv_tensors.Video(IMAGE.repeat(6, 3, 1, 1, 1))
    actual = transform(videos, generator=create_generator())
    assert (actual == transform(IMAGE.repeat(6, 1, 1, 1), generator=create_generator())[:, None]).all()


@pytest.mark.parametrize(
    ("transform", "inputs", "message"),
    [
        (Flip(), (IMAGE, MASK), "tv_tensors.Mask"),
        (Flip(), (PIL_IMAGE, MASK.numpy()), "tv_tensors.Mask"),
        (Flip(), (IMAGE, {"boxes": torch.zeros(1, 4)}), "tv_tensors.BoundingBoxes"),
        (Flip(), (IMAGE, UserDict(boxes=BOXES)), "UserDict"),
        (Flip(), (IMAGE[None], BOXES), "not to a batch"),
        (PadCrop(), (IMAGE, tv_tensors.Mask(MASK[1:])), "Resize them together"),
        (PadCrop(), (IMAGE.repeat(2, 1, 1, 1), tv_tensors.Mask(MASK)), "each of 2 images"),
        (Generation(), (PIL_IMAGE, PIL_IMAGE.convert("L")), "may be a mask"),
        (RandomErasing(), (PIL_IMAGE, PIL_IMAGE.convert("L")), "may be a mask"),
        (RandomErasing(), ({"mask": MASK[None], "image": IMAGE},), "found 2"),
        (RandomErasing(), (3, None), "Expected a PIL image"),
    ],
)
def test_transform_rejects_sample_that_would_be_misaligned(transform, inputs, message):
    with pytest.raises(UserError, match=message):
        transform(*inputs)


@pytest.mark.parametrize("transform_class", [Generation, PadCrop, RobustErasing, PixelDropout, PixelNoise])
def test_transform_commutes_with_normalization(transform_class):
    images = torch.rand(16, 3, *SIZE, generator=create_generator())
    statistics = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3]}
    normalize = v2.Normalize(**statistics)
    actual = transform_class(**statistics)(normalize(images), generator=create_generator())
    expected = normalize(transform_class()(images, generator=create_generator()))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="uint8"):
        transform_class(**statistics)(IMAGE.repeat(16, 1, 1, 1), generator=create_generator())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_generation_keeps_floats_outside_unit_range(requires_grad):
    images = torch.tensor([200.0, 2.25, -2.0]).view(3, 1, 1, 1).repeat(1, 1, 8, 8).requires_grad_(requires_grad)
    identity = Generation(alpha=0, translate=0, scale=0, rotate=0, brightness=0)
    torch.testing.assert_close(identity(images), images)


def test_compiled_transforms_equal_eager():
    pipeline = v2.Compose(GEOMETRIC_TRANSFORMS + ERASING_TRANSFORMS)

    def augment_batch(images, masks):
        images, masks = Generation().move(images + 0, masks)
        return pipeline(images) * 2, masks

    inputs = (IMAGE / 255).repeat(4, 1, 1, 1), MASK.repeat(4, 1, 1)
    compiled = torch.compile(augment_batch, backend="eager")
    for seed in range(2):
        torch.manual_seed(seed)
        expected = augment_batch(*inputs)
        torch.manual_seed(seed)
        assert all(map(torch.equal, compiled(*inputs), expected))


def test_geometric_transform_in_workers_is_aligned_and_not_repeated():
    def collate_batch(_):
        return PadCrop(100)(IMAGE.repeat(1, 10, 10), tv_tensors.Mask(MASK.repeat(10, 10)))

    loader = DataLoader(range(6), collate_fn=collate_batch, num_workers=2, multiprocessing_context="fork")
    images, masks = map(torch.stack, zip(*loader, strict=True))
    assert torch.equal(images[:, 0], masks * 200)
    assert len({image.numpy().tobytes() for image in images}) == 6
