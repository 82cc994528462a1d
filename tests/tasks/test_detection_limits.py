"""The limits on proposals and detections follow the number of objects."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from erasing_app.cli import main
from erasing_app.engine.trained_run import Trained
from erasing_app.networks.detection.rcnn import FasterRCNN
from erasing_app.networks.detection.roi_heads import BoxRoIHeads
from erasing_app.packages.samples import Arrays
from erasing_app.structures import boxes
from tests.helpers.annotation_writers import format_voc_annotation, write_detection_dataset
from tests.helpers.runs import read_csv_rows

SIDE = 96
GRID = torch.tensor([[x, y, x + 4, y + 4] for y in range(0, 90, 6) for x in range(0, 90, 4)][:300]).float()


def write_crowded_images(directory, object_count, image_count=2):
    directory.mkdir(parents=True)
    objects = [("blue", left + 1, top + 1, right, bottom) for left, top, right, bottom in GRID[:object_count].tolist()]
    for index in range(image_count):
        pixels = np.random.default_rng([object_count, index]).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        (directory / f"{index}.xml").write_text(format_voc_annotation(objects, (SIDE, SIDE)))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A detector that was trained on one object in each image."""
    directory = tmp_path_factory.mktemp("sparse")
    flags = ["--model.arch=test_resnet", "--model.pretrained=false", f"--data.shorter={SIDE}", f"--data.size={SIDE}"]
    flags += ["--data.val_size=0", "--data.num_workers=0", "--trainer.accelerator=cpu", "--trainer.precision=32-true"]
    flags += ['--model.arch_options={"width": 8, "hidden": 8}', "--trainer.max_steps=2"]
    root = write_detection_dataset(directory / "data", train=4, test=2)
    main(["fit", "-c", "voc-fast", *flags, f"--data.root={root}", f"--run_dir={directory / 'run'}"])
    return directory / "run"


@pytest.fixture
def perfect_detector(monkeypatch):
    """Propose the boxes of `GRID`, as many as the real proposal network returns, and classify each as blue."""
    generate_proposals = FasterRCNN.generate_proposals
    postprocess = BoxRoIHeads.postprocess_detections

    def propose_grid(self, *args):
        (proposals,), losses = generate_proposals(self, *args)
        return [GRID[: len(proposals)]], losses

    def postprocess_blue(self, logits, offsets, *args):
        return postprocess(self, torch.tensor([0.0, 9.0, 0.0]).expand_as(logits), torch.zeros_like(offsets), *args)

    monkeypatch.setattr(FasterRCNN, "generate_proposals", propose_grid)
    monkeypatch.setattr(BoxRoIHeads, "postprocess_detections", postprocess_blue)


@pytest.mark.usefixtures("perfect_detector")
def test_commands_keep_300_detections(cli, run, tmp_path):
    root = tmp_path / "crowded"
    write_crowded_images(root / "test", 300)
    cli("test", "--ckpt_path", run, "--data.root", root, "--out", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["map"] == pytest.approx(1)
    flags = ["--occluders", "rectangle-black", "--levels", 0.5, "--out", tmp_path / "report"]
    cli("occlusion", run, "--data.root", root, *flags)
    assert {float(row["value"]) for row in read_csv_rows(tmp_path / "report/occlusion.csv")} == {1}
    cli("predict", "--ckpt_path", run, "--images", root / "test/0.png", "--out", tmp_path / "boxes.csv")
    assert len(read_csv_rows(tmp_path / "boxes.csv")) == 300


@pytest.mark.usefixtures("perfect_detector")
@pytest.mark.parametrize(
    ("recorded_count", "annotated_count", "expected"), [(None, 80, 100), (None, 120, 240), (1, 80, 160), (1, 50, 100)]
)
def test_detection_limit_of_format_1_run_rises_only_if_exceeded(run, recorded_count, annotated_count, expected):
    trained = Trained(run)
    assert trained.spec.max_object_count == 1
    trained.run_data.spec = replace(trained.spec, max_object_count=recorded_count)
    samples = Arrays(torch.randint(200, (1, 3, SIDE, SIDE), dtype=torch.uint8), torch.zeros(1, annotated_count, 6))
    with torch.no_grad():
        detections = trained.task.create_occlusion_setup(samples).predict_batch(samples.images)
    assert len(boxes.select_ground_truth_boxes(detections[0])) == expected
