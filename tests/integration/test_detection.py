import json
import signal
from unittest.mock import ANY

import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from erasing_app.cli import main
from erasing_app.datasets.selective_search import compute_region_proposals
from erasing_app.engine.trained_run import Trained
from erasing_app.networks.detection.rcnn import FastRCNN
from erasing_app.networks.detection.roi_heads import BoxRoIHeads
from erasing_app.tasks import Detection
from erasing_app.transforms.letterbox import PADDING_COLOR
from erasing_app.transforms.occluders.fills import FillResources
from erasing_app.transforms.occluders.occluder import Occluder
from tests.helpers.annotation_writers import write_detection_dataset, write_detection_sample
from tests.helpers.processes import launch_processes
from tests.helpers.runs import COUNT_KEYS, assert_same_run, read_csv_rows

SMALL_FLAGS = ["--model.arch=test_resnet", "--model.pretrained=false", "--data.shorter=64", "--data.size=96"]
SMALL_FLAGS += ["--data.val_size=0", "--trainer.accelerator=cpu", "--trainer.precision=32-true"]
FASTER_RCNN_FLAGS = [
    "-c",
    "voc-fast",
    *SMALL_FLAGS,
    '--model.arch_options={"width": 16, "hidden": 128, "proposals": 30}',
]


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    return write_detection_dataset(tmp_path_factory.mktemp("data_root"))


@pytest.fixture(scope="module")
def run(data_root, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("detector")
    flags = ["--model.lr=0.002", "--trainer.max_steps=300", f"--data.root={data_root}", f"--run_dir={run_directory}"]
    main(["fit", *FASTER_RCNN_FLAGS, *flags])
    return run_directory


def test_faster_rcnn_learns_and_test_reproduces_its_scores(cli, run, tmp_path):
    summary = json.loads((run / "summary.json").read_text())
    assert summary["test"]["map"] > 0.8
    assert [(row["class"], row["objects"]) for row in read_csv_rows(run / "classes.csv")] == [
        ("blue", "3"),
        ("red", "3"),
    ]
    cli("test", "--ckpt_path", run, "--out", tmp_path / "test.json")
    assert json.loads((tmp_path / "test.json").read_text()) == summary["test"] | {"checkpoint": ANY}


def test_predict_writes_boxes_in_original_image_coordinates(cli, run, tmp_path):
    image_path = tmp_path / "new/a.png"
    name, *corners = write_detection_sample(image_path, tmp_path / "a.xml", 3)
    original = Image.open(image_path)
    original.resize((5 * original.width, 5 * original.height)).save(image_path)
    flags = ["--images", image_path.parent, "--out", tmp_path / "b.csv", "--draw", image_path.parent / "drawn"]
    for _ in range(2):  # The second call must not read the first call's drawings.
        cli("predict", "--ckpt_path", run, *flags, "--min_confidence", 0.2)
    rows = read_csv_rows(tmp_path / "b.csv")
    predicted_box = torch.tensor([[float(rows[0][key]) for key in ("xmin", "ymin", "xmax", "ymax")]])
    assert {row["path"] for row in rows} == {str(image_path)}
    assert rows[0]["label"] == name
    assert box_iou(predicted_box, 5.0 * torch.tensor([corners])) > 0.55
    assert Image.open(image_path.parent / "drawn/a.jpg").size == Image.open(image_path).size
    assert "--top_k does not apply" in cli("predict", "--ckpt_path", run, *flags, "--top_k", 2, status=2).err
    assert "cannot be exported" in cli("export", "--ckpt_path", run, "--out", tmp_path / "m.onnx", status=2).err


def test_detector_infers_content_regions_only_for_bare_images(run):
    trained = Trained(run)
    batch = trained.data().splits.test.get_batch(torch.arange(2))
    with torch.no_grad():
        assert torch.equal(trained.task(batch.images), trained.task.run_batch_inference(batch))
        left, top, _, bottom = batch.content_regions[0].tolist()
        batch.images[0, :, top:bottom, left : left + 8] = torch.tensor(PADDING_COLOR)[:, None, None]
        assert not torch.equal(trained.task(batch.images)[0], trained.task.run_batch_inference(batch)[0])


def test_occlusion_lowers_map_from_the_test_score(cli, run, tmp_path):
    flags = ["--occluders", "rectangle-black", "blobs-photo", "--levels", 0.3, 1, "--out", tmp_path]
    assert "mAP" in cli("occlusion", run, *flags).out
    rows = [row for row in read_csv_rows(tmp_path / "occlusion.csv") if row["occluder"] == "rectangle-black"]
    values = {(row["metric"], float(row["level"])): float(row["value"]) for row in rows}
    for metric in Detection.score_names:
        score = json.loads((run / "summary.json").read_text())["test"][metric]
        assert values[metric, 0] == pytest.approx(score, abs=1e-6)
        assert values[metric, 1] < score - 0.2
    assert "of each object occluded" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["blobs-white", "bars-white", "side-white"])
def test_occlude_regions_covers_the_fraction_of_each_object_only(name):
    images = torch.zeros(2, 3, 60, 60).byte().numpy()
    regions = torch.tensor([[2, 2, 22, 42], [30, 5, 60, 15.0]]).numpy()
    fill_resources = FillResources((3, 60, 60), (0.5,) * 3)
    occluded, _ = Occluder.parse_name(name).occlude_regions(
        images, [0, 1], [regions, regions[:0]], 0.3, 0, fill_resources
    )
    is_white = occluded[:, 0] == 255
    assert (is_white[0, 2:42, 2:22].sum(), is_white[0, 5:15, 30:].sum(), is_white.sum()) == (240, 90, 330)


def test_summary_has_the_declared_score_names(run):
    assert tuple(json.loads((run / "summary.json").read_text())["test"]) == (*Detection.score_names, *COUNT_KEYS)


def test_detection_supports_preview_and_selection(cli, run, data_root, tmp_path):
    cli("preview", *FASTER_RCNN_FLAGS, "--data.root", data_root, "--count", 4, "--out", tmp_path / "first.png")
    cli("preview", "--ckpt_path", run, "--count", 4, "--out", tmp_path / "hardest.png")
    assert Image.open(tmp_path / "first.png").height < Image.open(tmp_path / "hardest.png").height
    flags = ["--trainer.max_steps=3", "--trainer.precision=bf16-mixed", "--data.root", data_root, "--run_dir", tmp_path]
    cli("fit", *FASTER_RCNN_FLAGS, "-c", "with/robust", *flags)
    first_row = read_csv_rows(tmp_path / "metrics.csv")[0]
    assert float(first_row["selection/kept_loss"]) > float(first_row["selection/dropped_loss"])


def test_fast_rcnn_learns_from_selective_search(cli, data_root, tmp_path):
    flags = ["-c", "voc", *SMALL_FLAGS, "--model.optimizer=adamw", "--data.root", data_root, "--run_dir", tmp_path]
    assert "--data.proposals true" in cli("fit", *flags, "--data.proposals=false", status=2).err
    cli("fit", *flags, "--trainer.max_steps=40")
    assert json.loads((tmp_path / "summary.json").read_text())["test"]["map"] > 0.5


def test_region_proposals_cover_the_object_and_are_deterministic(tmp_path, monkeypatch):
    _, *corners = write_detection_sample(tmp_path / "a.png", tmp_path / "a.xml", 0)
    image = Image.open(tmp_path / "a.png")
    proposals = compute_region_proposals(image)
    assert box_iou(proposals * torch.tensor(image.size * 2), torch.tensor([corners])).max() > 0.7
    monkeypatch.setenv("ERASING_APP_CACHE", str(tmp_path))
    assert torch.equal(compute_region_proposals(image), proposals)


@pytest.mark.parametrize(("min_background_iou", "expected"), [(0.1, [1, 0, -1]), (0.0, [1, 0, 0])])
def test_roi_heads_assign_background_by_iou(min_background_iou, expected):
    proposals = torch.tensor([[0, 0, 10, 6.0], [0, 0, 10, 3], [0, 0, 10, 0.5]])
    target_boxes = [torch.tensor([[0, 0, 10, 10.0]]), torch.zeros(0, 4)]
    labels = [torch.tensor([1]), torch.zeros(0).long()]
    _, assigned = BoxRoIHeads(4, 1, min_background_iou, 0.3, 1).assign_targets_to_proposals(
        [proposals] * 2, target_boxes, labels
    )
    assert [image_labels.tolist() for image_labels in assigned] == [expected, [0, 0, 0]]


def test_fast_rcnn_reuses_the_hidden_layers_of_vgg16():
    with torch.device("meta"):
        network = FastRCNN("vgg16", (600, 600), 20)
        assert network.extract_features(torch.empty(1, 3, 608, 800))["0"].shape == (1, 512, 38, 50)
    assert sum(weight.numel() for weight in network.parameters()) == 134_260_544 + 4097 * 21 * 5
    network.backbone.freeze_layers(2)
    assert sum(not weight.requires_grad for weight in network.parameters()) == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-c", "with/generation"], "Generation cannot move boxes"),
        (["--model.arch=resnet-20"], "cannot be a backbone"),
        (["--model.arch=test_vit"], "strides up to 32"),
        (["--data.shorter=8"], "must be >= 32"),
    ],
)
def test_fit_rejects_invalid_detection_settings(cli, data_root, tmp_path, flags, message):
    assert (
        message
        in cli("fit", *FASTER_RCNN_FLAGS[:-1], *flags, "--data.root", data_root, "--run_dir", tmp_path, status=2).err
    )


def test_detection_scores_do_not_depend_on_world_size(cli, run, data_root, tmp_path):
    flags = ["--model.weights", run, "--trainer.max_steps=3", "--data.root", data_root, "--run_dir", tmp_path]
    assert launch_processes("fit", *FASTER_RCNN_FLAGS, *flags, world_size=2) == [0, 0]
    cli("test", "--ckpt_path", tmp_path, "--out", tmp_path / "test.json")
    scores = json.loads((tmp_path / "test.json").read_text())
    del scores["checkpoint"]
    assert scores == pytest.approx(json.loads((tmp_path / "summary.json").read_text())["test"])
    assert scores["map"] > 0.5


def test_detection_resumes_exactly(cli, data_root, tmp_path, run_at_step):
    command = ["fit", *FASTER_RCNN_FLAGS, "--trainer.max_steps=6", "--data.root", data_root, "--run_dir"]
    cli(*command, tmp_path / "uninterrupted")
    run_at_step(2, lambda: signal.raise_signal(signal.SIGTERM))
    cli(*command, tmp_path / "resumed", status=143)
    cli(*command, tmp_path / "resumed")
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")
