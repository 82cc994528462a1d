import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from erasing_app import RandomErasing
from erasing_app.datamodules import FolderSegmentation
from erasing_app.datasets.formats.mask_directories import index_mask_directories
from erasing_app.datasets.formats.masks.format_1 import infer_format_1_encoding, read_raw_mask_values
from erasing_app.errors import UserError
from erasing_app.structures.batch import IGNORE_INDEX
from erasing_app.structures.spec import Spec
from erasing_app.tasks import Segmentation
from tests.helpers.dataset_writers import write_masks
from tests.helpers.image_runs import TINY_ARGS
from tests.helpers.runs import read_csv_rows


def create_palette_image(mask):
    image = Image.fromarray(mask)
    image.putpalette([200, 10, 10, 0, 0, 90])
    return image


MASK_FORMATS = {
    "0/255": lambda mask: Image.fromarray(mask * 255),
    "one bit": lambda mask: Image.fromarray(mask > 0),
    "palette": create_palette_image,
    "16 bits": lambda mask: Image.fromarray(mask.astype(np.uint16) * 65535),
    "red": lambda mask: Image.fromarray(np.dstack([mask * 255, mask * 0, mask * 0])),
    "black on a transparent layer": lambda mask: Image.fromarray(np.dstack([mask * 0] * 3 + [mask * 255])),
}


def load_test_batch(root):
    samples = FolderSegmentation(root=root, size=32).splits.test
    return samples.get_batch(torch.arange(len(samples)))


def test_predict_writes_learned_masks_at_original_size(cli, segmentation_run, segmentation_root, tmp_path):
    assert json.loads((segmentation_run / "summary.json").read_text())["test"]["iou"] > 0.6
    assert {row["target"] for row in read_csv_rows(segmentation_run / "splits.csv")} == {
        f"masks/{index:02}.png" for index in range(30)
    }
    cli("predict", "--ckpt_path", segmentation_run, "--images", segmentation_root / "images", "--out", tmp_path)
    pairs = [
        [np.array(Image.open(directory / f"{index:02}.png")) for directory in (segmentation_root / "masks", tmp_path)]
        for index in range(30)
    ]
    assert np.mean([(targets == predictions).mean() for targets, predictions in pairs]) > 0.85


@pytest.mark.parametrize("mask_format", MASK_FORMATS)
def test_folder_segmentation_decodes_each_mask_format(tmp_path, mask_format):
    expected = load_test_batch(write_masks(tmp_path, 6))
    for path in (tmp_path / "masks").iterdir():
        MASK_FORMATS[mask_format](np.array(Image.open(path))).save(path.with_stem(f"{path.stem}_mask"))
        path.unlink()
    assert torch.equal(load_test_batch(tmp_path).targets, expected.targets)


@pytest.mark.parametrize("has_mask_exif", [True, False])
def test_folder_segmentation_rotates_masks_with_images(tmp_path, has_mask_exif):
    exif = Image.Exif()
    exif[0x0112] = 6
    for path in write_masks(tmp_path, 6).glob("*/*"):
        stored = Image.open(path).crop((0, 0, 40, 30))
        stored.save(path, **({"exif": exif} if has_mask_exif or path.parent.name == "images" else {}))
    images, masks = load_test_batch(tmp_path)
    assert ((images[:, 1] > 120) == masks).float().mean() > 0.97


def test_loader_flips_masks_and_erases_only_images(tmp_path):
    root = write_masks(tmp_path, 12)
    plain, erased = (
        next(
            iter(
                FolderSegmentation(
                    root=root, size=48, batch_size=16, flip=True, erasing=erasing
                ).create_package_loader()
            )
        )
        for erasing in (None, RandomErasing(p=1))
    )
    assert ((plain.images[:, 1] > 120) == plain.targets).float().mean() > 0.97
    assert torch.equal(plain.targets, erased.targets)
    assert (plain.images != erased.images).flatten(1).any(1).all()


@pytest.mark.parametrize(
    ("masks", "names", "ignore", "indices"),
    [
        ([[0, 1], [0, 255]], None, None, {0: 0, 1: 1, 255: 1}),
        ([[0, 1, 255]], None, None, {0: 0, 1: 1, 255: IGNORE_INDEX}),
        ([[0, 3], [0, 1, 255]], None, None, {0: 0, 1: 1, 2: 2, 3: 3, 255: IGNORE_INDEX}),
        ([[0, 128, 255]], None, None, {0: 0, 128: 1, 255: 2}),
        ([[0, 128, 255]], None, 128, {0: 0, 128: IGNORE_INDEX, 255: 1}),
        ([[0, 1, 2]], ["ground", "thing"], None, {0: 0, 1: 1, 2: 1}),
        ([list(range(index)) for index in (2, 3, 4, 5)], None, None, {0: 0, 1: 1, 2: 1, 3: 1, 4: 1}),
    ],
)
def test_infer_format_1_encoding_maps_values(masks, names, ignore, indices):
    assert infer_format_1_encoding(masks, names, ignore).indices == indices


@given(
    st.lists(st.sets(st.sampled_from([0, 1, 2, 3, 21, 128, 254, 255, 65535]), min_size=1).map(sorted), min_size=1),
    st.none() | st.lists(st.just("name"), max_size=5),
    st.sampled_from([None, 0, 255]),
)
def test_infer_format_1_encoding_maps_or_rejects_any_values(masks, names, ignore):
    try:
        encoding = infer_format_1_encoding(masks, names, ignore)
    except UserError:
        return
    decoded = encoding.decode(np.concatenate(masks))
    assert ((decoded < len(encoding.classes)) | (decoded == IGNORE_INDEX)).all()


@given(st.integers(0, 120), st.binary(min_size=1, max_size=4))
def test_read_stored_values_decodes_or_rejects_damaged_mask(segmentation_root, tmp_path_factory, position, noise):
    data = (segmentation_root / "masks" / "00.png").read_bytes()
    path = tmp_path_factory.getbasetemp() / "damaged.png"
    path.write_bytes(data[:position] + noise + data[position + len(noise) :])
    try:
        assert read_raw_mask_values(path).ndim == 2
    except UserError:
        return


def test_overlap_loss_adds_one_minus_soft_iou():
    spec = Spec(("a", "b", "c"), 1, (8, 8), (0.5,), (0.5,))
    plain, overlap = (
        Segmentation(loss, spec=spec, arch_options={"levels": 1}) for loss in ("cross-entropy", "overlap")
    )
    targets = torch.tensor([[[0, 0, 1, 1, 1, IGNORE_INDEX]]]).byte()
    predictions = torch.tensor([[[0, 1, 1, 1, 2, 1]]])
    logits = 30.0 * torch.nn.functional.one_hot(predictions).permute(0, 3, 1, 2)
    added = overlap.compute_losses(logits, targets) - plain.compute_losses(logits, targets)
    assert added.item() == pytest.approx(
        1 - (2 / 3 + 3 / 5) / 2, abs=1e-4
    )  # 1 is added to the numerator and the denominator


def test_folder_segmentation_lists_unpaired_files_and_rejects_wrong_size(tmp_path):
    (write_masks(tmp_path, 8) / "masks" / "00.png").unlink()
    assert index_mask_directories(tmp_path)[0].skipped == {"images/00.png": "an image with no mask"}
    Image.new("L", (5, 5)).save(tmp_path / "masks" / "00.png")
    with pytest.raises(UserError, match=r"masks/00.png is 5x5"):
        load_test_batch(tmp_path)


@pytest.mark.gpu
def test_folder_segmentation_trains_on_gpu(cli, segmentation_root, timm_weights_path, tmp_path):
    flags = [
        "--model.weights",
        timm_weights_path,
        "--model.lr",
        0.02,
        "--trainer.max_steps",
        100,
        "--data.root",
        segmentation_root,
    ]
    cli("fit", "-c", "folder-segmentation", *TINY_ARGS[:6], *flags, "--run_dir", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["hardware"]["device"] == "cuda"
    assert summary["test"]["iou"] > 0.5
