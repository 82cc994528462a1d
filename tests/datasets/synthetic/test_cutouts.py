import numpy as np
import pytest
import torch
from PIL import Image

from erasing_app.datasets.synthetic.cutouts import read_backgrounds, read_cutouts
from erasing_app.errors import UserError

MASK = np.pad(np.ones((40, 20), np.uint8), ((3, 7), (30, 10)))


def create_red_image(alpha=None):
    image = Image.new("RGB", (60, 50), (200, 0, 0))
    if alpha is not None:
        image.putalpha(Image.fromarray(alpha))
    return image


@pytest.mark.parametrize("foreground_value", [1, 255])
def test_read_cutouts_treats_mask_file_like_alpha_channel(tmp_path, foreground_value):
    for name in ("bolt", "nut"):
        (tmp_path / name).mkdir()
    create_red_image(255 * MASK).save(tmp_path / "bolt/a.png")
    create_red_image().save(tmp_path / "nut/a.b.bmp")
    Image.fromarray(foreground_value * MASK).save(tmp_path / "nut/a.b_mask.png")
    images, labels, classes = read_cutouts(tmp_path, 40)
    assert (classes, labels.tolist()) == (("bolt", "nut"), [0, 1])
    assert torch.equal(images[0], images[1])
    assert (images[0, :, 3:37, 11:28] == torch.tensor([200, 0, 0, 255])[:, None, None]).all()
    assert images[0, 3].count_nonzero() == 34 * 17


def test_read_cutouts_treats_flat_directory_as_one_class(tmp_path):
    create_red_image(255 * MASK).save(tmp_path / "a.png")
    assert read_cutouts(tmp_path, 16).classes == (tmp_path.name,)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": create_red_image()}, "no transparency and no mask"),
        ({"a.png": create_red_image(0 * MASK)}, "contains no object"),
        ({"a.png": create_red_image(), "a_mask.png": Image.new("L", (5, 5), 255)}, "is 5x5"),
        ({"a_mask.png": create_red_image()}, "only masks"),
        ({}, "no images"),
    ],
)
def test_read_cutouts_rejects_invalid_files(tmp_path, files, message):
    for name, image in files.items():
        image.save(tmp_path / name)
    with pytest.raises(UserError, match=message):
        read_cutouts(tmp_path, 16)


def test_read_backgrounds_returns_center_then_random_crops(tmp_path):
    Image.fromarray(np.tile(np.arange(240, dtype=np.uint8), (80, 1))).save(tmp_path / "ramp.png")
    crops = read_backgrounds(tmp_path, 20, crop_count=4)
    assert crops.shape == (1, 4, 3, 20, 20)
    assert crops[0, 0, 0, 0].tolist() == pytest.approx(81.5 + 4 * np.arange(20), abs=1)
    assert len(crops[0].unique(dim=0)) == 4
