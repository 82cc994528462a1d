import pytest
import torch
from scipy import stats
from torch.nn.functional import pad

from erasing_app import Flip, PadCrop
from erasing_app.errors import UserError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def create_ramp_images(count, device):
    return torch.arange(1, 61, dtype=torch.uint8, device=device).view(1, 2, 5, 6).repeat(count, 1, 1, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_pad_crop_samples_offsets_uniformly_for_each_image(device):
    images = create_ramp_images(2000, device)
    crops, masks = PadCrop(2).move(images, images[:, 0], torch.Generator().manual_seed(0))
    padded = pad(images[0], [2] * 4)
    windows = torch.stack([padded[:, top : top + 5, left : left + 6] for top in range(5) for left in range(5)])
    counts = (crops[:, None] == windows).flatten(2).all(2).sum(0).cpu()
    assert counts.sum() == 2000
    assert stats.chisquare(counts).pvalue > 1e-3
    assert torch.equal(masks, crops[:, 0])


@pytest.mark.parametrize("device", DEVICES)
def test_flip_transforms_half_of_the_images_with_their_masks(device):
    images = create_ramp_images(2000, device)
    flipped, masks = Flip().move(images, images[:, 0].float(), torch.Generator().manual_seed(0))
    is_flipped, is_unchanged = ((flipped == reference).flatten(1).all(1) for reference in (images.flip(-1), images))
    assert (is_flipped ^ is_unchanged).all()
    assert stats.binomtest(int(is_flipped.sum()), 2000).pvalue > 1e-3
    assert torch.equal(masks, flipped[:, 0].float())
    assert torch.equal(images, create_ramp_images(2000, device))


def test_flip_moves_boxes_with_their_images():
    images = create_ramp_images(20, "cpu")
    boxes = torch.tensor([[[0.0, 1, 2, 3, 4, 0]]]).repeat(20, 1, 1)
    flipped, moved_boxes = Flip().move_boxes(images, boxes, torch.Generator().manual_seed(0))
    is_flipped = (flipped != images).flatten(1).any(1)
    assert moved_boxes[is_flipped, 0].unique(dim=0).tolist() == [[4, 1, 6, 3, 4, 0]]
    assert moved_boxes[~is_flipped, 0].unique(dim=0).tolist() == [[0, 1, 2, 3, 4, 0]]


def test_pad_crop_rejects_box_tensors():
    with pytest.raises(UserError, match="PadCrop cannot transform"):
        PadCrop().move_boxes(create_ramp_images(1, "cpu"), torch.zeros(1, 1, 6), None)
