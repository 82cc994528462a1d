import csv
import json
import shutil

import pytest
import torch
from PIL import Image

from erasing_app.cli import main
from tests.helpers.dataset_writers import write_class_directories, write_idx
from tests.helpers.processes import launch_processes

OCCLUSION_ARGS = ["--occluders", "rectangle-noise", "bars-photo", "--levels", "0.2", "0.5"]
SMALL_MODEL_ARGS = [
    "--model.arch_options",
    '{"width": 16, "depth": 0}',
    "--data.batch_size=32",
    "--trainer.max_steps=12",
]
REPORT_FILE_NAMES = ("occlusion.csv", "summary.csv", "differences.csv", "report.html")


def fit_run(directory, *flags):
    main(["fit", *map(str, flags), "--trainer.enable_progress_bar=false", "--run_dir", str(directory)])
    return directory


@pytest.fixture(scope="module")
def runs(tiny_mnist_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    arguments = ["-c", "fashion-mnist-fast", *SMALL_MODEL_ARGS, "--data.root", tiny_mnist_root]
    for seed in (0, 1):
        fit_run(directory / f"plain-{seed}", *arguments, "-c", "without/erasing", "--seed_everything", seed)
    fit_run(directory / "robust", *arguments, "-c", "with/robust", "--data.val_size", 20)
    return directory


def read_rows(directory, name="occlusion.csv"):
    with (directory / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_clean_scores(directory):
    return {row["model"]: float(row["value"]) for row in read_rows(directory) if row["level"] == "0.0"}


def read_scores(run, split="test"):
    return json.loads((run / "summary.json").read_text())[split]


def are_reports_identical(directory, other):
    return all((directory / name).read_bytes() == (other / name).read_bytes() for name in REPORT_FILE_NAMES)


def test_occlusion_pools_seeds_and_reproduces_test_scores(cli, runs, tmp_path):
    output = cli("occlusion", *sorted(runs.iterdir()), "--out", tmp_path).out
    errors = {run.name: read_scores(run)["error"] for run in runs.iterdir()}
    pooled_error = (errors["plain-0"] + errors["plain-1"]) / 2
    assert read_clean_scores(tmp_path) == pytest.approx({"plain": pooled_error, "robust": errors["robust"]})
    assert len(read_rows(tmp_path)) == 2 * 10 * 10
    seen_occluders = {
        (row["model"], row["occluder"]) for row in read_rows(tmp_path, "summary.csv") if row["met"] == "True"
    }
    assert seen_occluders == {("robust", f"rectangle-{fill}") for fill in ("noise", "black", "white", "mean")}
    assert "plain (2 seeds)" in output
    assert str(tmp_path / "report.html") in output
    cli("occlusion", *runs.iterdir(), "--out", tmp_path, "--separate", *OCCLUSION_ARGS)
    assert read_clean_scores(tmp_path) == pytest.approx(errors)


@pytest.mark.parametrize(
    ("copies", "models"),
    [
        ({"net/seed1": "plain-0", "net/seed2": "plain-1"}, ["net"]),
        ({"resnet20_s0": "plain-0", "resnet20_s11": "plain-1"}, ["resnet20"]),
        ({"monday": "plain-0", "friday": "plain-1"}, ["monday + friday"]),
        ({"one": "plain-0", "copy": "plain-0"}, ["one", "copy"]),
        ({"a/run": "plain-0", "b/run": "robust"}, ["a/run", "b/run"]),
        ({"=1+[bold]<b>猫": "robust"}, ["'=1+[bold]<b>猫"]),
    ],
)
def test_occlusion_gives_each_model_a_unique_name(cli, runs, tmp_path, monkeypatch, copies, models):
    monkeypatch.chdir(tmp_path)
    for name, run in copies.items():
        shutil.copytree(runs / run, name)
    output = cli("occlusion", *copies, "--occluders", "side-black", "--levels", 0.5).out
    assert list(read_clean_scores(tmp_path / "report")) == models
    assert models[0].lstrip("'") in output
    assert "<b>猫" not in (tmp_path / "report/report.html").read_text(encoding="utf-8")


def test_report_depends_on_seed_but_not_batch_size(cli, runs, tmp_path):
    for name, flags in {"a": [], "b": ["--batch_size", 7], "c": ["--seed", 1]}.items():
        cli("occlusion", runs / "robust", "--out", tmp_path / name, "--limit", 30, *OCCLUSION_ARGS, *flags)
    assert are_reports_identical(tmp_path / "a", tmp_path / "b")
    assert read_rows(tmp_path / "a") != read_rows(tmp_path / "c")


def test_report_is_independent_of_process_count(cli, runs, tmp_path):
    command = [
        "occlusion",
        runs / "plain-0",
        runs / "robust",
        *OCCLUSION_ARGS,
        "--limit=49",
        "--trainer.accelerator=cpu",
        "--out",
    ]
    cli(*command, tmp_path / "one")
    assert launch_processes(*command, tmp_path / "two", world_size=2) == [0, 0]
    assert are_reports_identical(tmp_path / "one", tmp_path / "two")


def test_occlusion_accepts_validation_split_and_other_root(cli, runs, tmp_path):
    assert (
        "all 20 validation images"
        in cli("occlusion", runs / "robust", "--split=val", "--out", tmp_path, *OCCLUSION_ARGS).out
    )
    assert read_clean_scores(tmp_path)["robust"] == pytest.approx(read_scores(runs / "robust", "val")["error"])
    other_root = write_idx(tmp_path / "other", test=13)
    assert (
        "all 13 test images"
        in cli("occlusion", runs / "robust", "--data.root", other_root, "--out", tmp_path, *OCCLUSION_ARGS).out
    )


def test_default_limit_is_reported_and_can_be_disabled(cli, runs, tmp_path, monkeypatch):
    monkeypatch.setattr("erasing_app.occlusion.protocol.OcclusionProtocol.get_default_image_limit", lambda *_: 10)
    limited = cli("occlusion", runs / "robust", "--out", tmp_path, *OCCLUSION_ARGS)
    assert "--limit all" in limited.err
    assert "a random 10 of the 50" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "all 50" in cli("occlusion", runs / "robust", "--out", tmp_path, "--limit", "all", *OCCLUSION_ARGS).out


def test_occlusion_uses_custom_photos_and_cutouts(cli, runs, tmp_path):
    for name, image in {"photos": Image.new("RGB", (90, 90), "white"), "cutouts": Image.new("RGBA", (9, 9))}.items():
        image.paste("white", (2, 2, 7, 7))
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "a.png")
    flags = ["--photos", tmp_path / "photos", "--cutouts", tmp_path / "cutouts", "--levels", "[0.2, 0.4]"]
    cli("occlusion", runs / "robust", "--out", tmp_path, "--occluders", "side-photo,side-white", *flags)
    curves = {}
    for row in read_rows(tmp_path):
        curves.setdefault(row["occluder"], []).append((row["level"], row["value"]))
    assert list(curves) == ["side-photo", "side-white", "cutout-own"]
    assert curves["side-photo"] == curves["side-white"]


def test_occlusion_reports_iou_for_segmentation(cli, runs, tmp_path):
    sizes = ["--data.per_class=2", "--data.test_per_class=2", "--data.val_size=0", "--data.package_size=20"]
    run = fit_run(tmp_path / "masks", "-c", "hands-segmentation", "-c", "with/robust", *sizes, "--trainer.max_steps=2")
    cli("occlusion", run, "--out", tmp_path, *OCCLUSION_ARGS)
    assert {row["metric"] for row in read_rows(tmp_path)} == {"iou"}
    assert read_clean_scores(tmp_path)["masks"] == pytest.approx(read_scores(run)["iou"], abs=1e-6)
    assert "Make a report for each" in cli("occlusion", run, runs / "robust", "--out", tmp_path, status=2).err


def test_occlusion_accepts_pretrained_network_name(cli, tmp_path, monkeypatch):
    def load_constant_weights(network, file=None):
        torch.nn.init.zeros_(network.model.fc.weight)
        network.model.fc.bias.data[0] = 100

    monkeypatch.setattr("erasing_app.networks.timm_models.TimmModel.load_pretrained", load_constant_weights)
    name = "test_resnet.r160_in1k"
    root = write_class_directories(tmp_path / "images", ["n01440764", "n03888257"], 5)
    cli("occlusion", name, "--data.root", root, "--out", tmp_path, *OCCLUSION_ARGS)
    assert read_clean_scores(tmp_path) == {name: 0.4}
    assert "--data.root" in cli("occlusion", name, status=2).err


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("", "Pass one or more run directories"),
        ("runs/nowhere", "no run directory"),
        ("robust --levles 0.5", "Did you mean '--levels'"),
        ("robust --levels 50", "between 0 and 1"),
        ("--levels 0.5 robust", "Pass one or more run directories"),
        ("robust --levels half", "fractions such as"),
        ("robust --occluders rectangel-noise", "Did you mean 'rectangle'"),
        ("robust --limit some", "number of images or all"),
        ("robust --limit 0", "1 or more"),
        ("robust --batch_size 0", "1 or more"),
        ("robust --photos nowhere", "does not exist"),
        ("robust --data.root nowhere", "nowhere"),
        ("robust --out robust/last.ckpt", "robust/last.ckpt is not a directory"),
        ("robust --trainer.accelerator abacus", "--trainer settings"),
        ("robust --trainer.accelerator cpu --trainer.devices 5000", "Lower it"),
        ("plain-0 --split val", "no validation data"),
        ("robust plain-0 --split val", "differ in val_size"),
    ],
)
def test_occlusion_rejects_invalid_input(cli, runs, tmp_path, monkeypatch, flags, expected_message):
    monkeypatch.chdir(runs)
    error = cli("occlusion", "--out", tmp_path, *flags.split(), status=2).err
    assert expected_message in error
    assert len(error.splitlines()) <= 3
