import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from erasing_app.packages import prediction_loader
from erasing_app.prediction.base import PredictionOptions
from erasing_app.prediction.segmentation import SegmentationWriter
from erasing_app.structures.spec import Spec
from erasing_app.transforms.letterbox import PADDING_COLOR
from tests.helpers.image_runs import CLASSES
from tests.helpers.processes import launch_processes
from tests.helpers.runs import read_csv_rows


@pytest.mark.filterwarnings("error:Couldn't infer the batch indices")
def test_predict_writes_top_k_labels(cli, classification_run, classification_root, tmp_path):
    output_path = tmp_path / "new" / "labels.csv"
    cli(
        "predict",
        "--ckpt_path",
        classification_run,
        "--images",
        classification_root,
        "--out",
        output_path,
        "--top_k",
        3,
        "--data.root",
        "gone",
    )
    rows = read_csv_rows(output_path)
    assert [row["path"] for row in rows] == list(map(str, sorted(classification_root.glob("*/*"))))
    assert np.mean([f"/{row['label'].lstrip(chr(39))}/" in row["path"] for row in rows]) > 0.8
    for row in rows:
        assert {row[key].lstrip("'") for key in ("label", "label_2", "label_3")} == set(CLASSES)
        confidences = [float(row[key]) for key in ("confidence", "confidence_2", "confidence_3")]
        assert confidences == sorted(confidences, reverse=True)
        assert sum(confidences) == pytest.approx(1, abs=2e-4)


def test_predict_skips_unreadable_images_in_one_or_two_processes(
    cli, classification_run, classification_root, tmp_path
):
    image_directory = tmp_path / "images"
    for copy_index in range(5):
        shutil.copytree(classification_root, image_directory / str(copy_index))
    for name in ("0/empty.jpg", "4/猫/z.png", "notes.txt", ".DS_Store"):
        (image_directory / name).touch()
    command = [
        "predict",
        "--ckpt_path",
        classification_run,
        "--images",
        image_directory,
        "--trainer.accelerator",
        "cpu",
        "--out",
    ]
    stderr = cli(*command, tmp_path / "one.csv", status=1).err
    assert [line.split(":")[0].strip() for line in stderr.splitlines()[1:]] == [
        f"{image_directory}/0/empty.jpg",
        f"{image_directory}/4/猫/z.png",
    ]
    assert len(read_csv_rows(tmp_path / "one.csv")) == 300
    assert launch_processes(*command, tmp_path / "two.csv", world_size=2) == [1, 0]
    assert (tmp_path / "two.csv").read_bytes() == (tmp_path / "one.csv").read_bytes()
    assert list(read_csv_rows(tmp_path / "one.csv")[0]) == ["path", "label", "confidence"]


def test_prediction_loader_batches_do_not_depend_on_world_size(classification_root, monkeypatch):
    def list_batch_indices(rank, world_size):
        monkeypatch.setattr(prediction_loader, "get_rank_and_world_size", lambda: (rank, world_size))
        spec = Spec(CLASSES, 3, (8, 8), (0, 0, 0), (1, 1, 1))
        loader = prediction_loader.PredictionLoader(sorted(classification_root.glob("*/*")), spec, 16)
        return [batch.indices.tolist() for batch in loader]

    assert sorted(batch for rank in range(5) for batch in list_batch_indices(rank, 5)) == list_batch_indices(0, 1)


def test_prediction_loader_reports_sizes_and_content_regions(tmp_path):
    Image.new("RGB", (80, 40), PADDING_COLOR).save(tmp_path / "wide.png")
    spec = Spec(CLASSES, 3, (48, 48), (0, 0, 0), (1, 1, 1), shorter=20)
    (batch,) = prediction_loader.PredictionLoader([tmp_path / "wide.png"], spec, 16)
    assert batch.original_sizes.tolist() == [[40, 80]]
    assert batch.content_regions.tolist() == [[4, 14, 44, 34]]
    assert batch.targets.shape == (1, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top_k", "4"], "--top_k must lie in 1..3"),
        (["--out", "photo.jpg"], "ends in .csv"),
        (["--images", "nowhere"], "does not exist"),
        (["--model.arch", "resnet-20"], "Drop --model.arch"),
    ],
)
def test_predict_rejects_invalid_flags(
    cli, classification_run, classification_root, tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    assert (
        message
        in cli("predict", "--ckpt_path", classification_run, "--images", classification_root, *flags, status=2).err
    )
    assert not any(tmp_path.iterdir())


def test_predict_overwrites_no_image_and_no_other_mask(cli, segmentation_run, tmp_path):
    for name in ("a.jpg", "a.png", "deep/a.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (20, 10)).save(tmp_path / name)
    for _ in range(2):
        cli("predict", "--ckpt_path", segmentation_run, "--images", tmp_path, "--out", tmp_path / "out")
    written_names = {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*.png")}
    assert written_names == {"a.jpg.png", "a.png.png", "deep/a.png"}
    stderr = cli(
        "predict", "--ckpt_path", segmentation_run, "--images", tmp_path / "a.png", "--out", tmp_path, status=2
    ).err
    assert "is an input" in stderr


@pytest.mark.parametrize(("classes", "mask_scale"), [("ab", 255), ("abcd", 1)])
def test_segmentation_writer_saves_argmax_of_upsampled_probabilities(
    classification_root, tmp_path, classes, mask_scale
):
    probabilities = torch.randn(1, len(classes), 6, 6, generator=torch.Generator().manual_seed(0)).softmax(1)
    writer = SegmentationWriter(PredictionOptions([classification_root], tmp_path, 1), classes)
    writer.process_prediction(0, (31, 50), probabilities[0])
    expected = torch.nn.functional.interpolate(probabilities, (31, 50), mode="bilinear").argmax(1)[0].numpy()
    assert np.array_equal(np.array(Image.open(writer.mask_paths[0])), expected * mask_scale)
