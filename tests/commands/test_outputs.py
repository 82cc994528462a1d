"""No command replaces an input, an annotation, a run's file or a user's file."""

import csv
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from PIL import Image

from erasing_app.cli import main
from erasing_app.errors import UserError
from erasing_app.io import files
from erasing_app.io.manifest import MANIFEST_NAME, record_outputs
from erasing_app.io.output_directories import is_output_directory
from erasing_app.io.output_guard import RUN_FILE_NAMES, OutputGuard
from erasing_app.sweeps import slurm_executor
from erasing_app.sweeps.grid import Grid
from tests.helpers.dataset_writers import write_class_directories, write_masks

TINY_ARGS = ["--model.arch=test_resnet", "--model.pretrained=false", "--data.size=32", "--data.batch_size=4"]
TINY_ARGS += [
    "--trainer.max_steps=2",
    "--trainer.precision=32-true",
    "--trainer.accelerator=cpu",
    "--data.num_workers=0",
]
FIT_CLASSIFIER = ["fit", "-c", "folder", "-c", "without/erasing", *TINY_ARGS]
FIT_SEGMENTER = ["fit", "-c", "folder-segmentation", "-c", "without/erasing", *TINY_ARGS, "--data.classes=[a,b,c]"]
OCCLUSION_ARGS = ["--occluders", "rectangle-noise", "--levels", "0.5", "--limit", "4"]
FORMAT_1_RUN = Path(__file__).parents[1] / "fixtures/format-1"


def read_tree(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Two data sets, `images` and `segmentation`, and a run on each: `classifier` and `segmentation_run`."""
    root = tmp_path_factory.mktemp("project")
    write_class_directories(root / "images", ("cat", "dog"), 24, (3, 32, 32))
    write_masks(root / "segmentation", 14, classes=3)
    main([*FIT_CLASSIFIER, f"--data.root={root / 'images'}", f"--run_dir={root / 'classifier'}"])
    main([*FIT_SEGMENTER, f"--data.root={root / 'segmentation'}", f"--run_dir={root / 'segmenter'}"])
    return root


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def predict_labels(cli, project):
    def run_predict(*flags, images=project / "images/cat", status=0):
        return cli("predict", "--ckpt_path", project / "classifier", "--images", images, *flags, status=status)

    return run_predict


@pytest.fixture
def predict_masks(cli, project):
    def run_predict(*flags, images=project / "segmentation/images", status=0):
        return cli("predict", "--ckpt_path", project / "segmenter", "--images", images, *flags, status=status)

    return run_predict


def test_predict_replaces_only_its_unmodified_table(predict_labels, monkeypatch, tmp_path):
    csv_path = Path("labels.csv")
    csv_path.write_text("path,label,confidence\ncustom.jpg,cat,1\n")
    assert "--overwrite" in predict_labels("--out", csv_path, status=2).err
    assert "custom.jpg" in csv_path.read_text()
    predict_labels("--overwrite")
    monkeypatch.setenv("ERASING_APP_CACHE", str(tmp_path / "another-cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    predict_labels("--out=~/labels.csv", "--top_k=2")
    assert "label_2" in csv_path.read_text()
    csv_path.write_text(csv_path.read_text().replace("cat", "dog", 1))
    assert "was modified" in predict_labels(status=2).err


def test_predict_replaces_moved_masks_but_not_a_corrected_one(predict_masks):
    predict_masks("--out=first")
    Path("first").rename("moved")
    predict_masks("--out=moved")
    assert is_output_directory("moved")
    Image.new("L", (5, 5)).save(max(Path("moved").glob("*.png")))
    expected = read_tree(Path("moved"))
    assert "was modified" in predict_masks("--out=moved", status=2).err
    assert read_tree(Path("moved")) == expected
    Path("moved").rename("masks")
    assert not is_output_directory("masks")


def test_predict_rejects_ground_truth_despite_overwrite(predict_masks, project):
    expected = read_tree(project / "segmentation")
    Path("link").symlink_to(project / "segmentation/masks")
    Image.new("RGB", (20, 20)).save("new.jpg")
    assert "never replaced" in predict_masks("--out", project / "segmentation/masks", "--overwrite", status=2).err
    assert "annotations" in predict_masks("--out=link", "--overwrite", images="new.jpg", status=2).err
    assert read_tree(project / "segmentation") == expected


def test_predict_reads_images_by_content_and_counts_other_files(predict_labels):
    Path("crawl").mkdir()
    for name in ("download", "e.jpg?width=600", "plain.jpg"):
        Image.new("RGB", (20, 20)).save(f"crawl/{name}", "JPEG")
    Path("crawl/notes.txt").write_text("text")
    Path("crawl/index").write_text("<html>")
    assert "Skipped 2 file(s)" in predict_labels(images="crawl").out
    with Path("labels.csv").open() as file:
        names = [Path(row["path"]).name for row in csv.DictReader(file)]
    assert names == ["download", "e.jpg?width=600", "plain.jpg"]


def test_predict_writes_to_a_stream_without_replacing_it(predict_labels):
    os.mkfifo("pipe")
    descriptor = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    predict_labels("--out=pipe")
    assert os.read(descriptor, 4096).startswith(b"path,label,confidence")
    os.close(descriptor)
    assert [(path.name, path.is_fifo()) for path in Path().iterdir()] == [("pipe", True)]


@pytest.mark.parametrize(
    ("command", "name"), [("test", "best.ckpt"), ("validate", "summary.json"), ("preview", "masks.png")]
)
def test_commands_reject_the_files_of_any_run(cli, project, command, name):
    expected = read_tree(project / "segmenter")
    flags = ["--ckpt_path", project / "classifier", "--out", project / "segmenter" / name, "--overwrite"]
    assert "file of the run" in cli(command, *flags, status=2).err
    assert read_tree(project / "segmenter") == expected


def test_run_file_names_cover_what_fit_writes(project):
    names = {path.name for run in ("classifier", "segmenter") for path in (project / run).glob("[!.]*")}
    assert names <= set(RUN_FILE_NAMES)


def test_scores_and_report_can_be_rewritten_inside_a_run(cli, project):
    run = shutil.copytree(project / "classifier", Path("run"))
    for _ in range(2):
        cli("test", "--ckpt_path", run, "--out", run / "scores.json")
        cli("occlusion", run, *OCCLUSION_ARGS, "--out", run / "occlusion")
    assert json.loads((run / "scores.json").read_text())["image_count"] > 0
    assert is_output_directory(run / "occlusion")


def test_commands_reject_a_project_directory_until_overwrite(cli, project):
    Path("work").mkdir()
    for name in ("splits.csv", "metrics.csv", "summary.json", "summary.csv", "report.html", "model.pt2"):
        Path("work", name).write_text("custom")
    Path("grid.yaml").write_text(f"base: {' '.join(FIT_CLASSIFIER[1:])}\nseeds: 1\ngrid: {{--model.lr: [0.1]}}")
    expected = read_tree(Path("work"))
    fit = [*FIT_CLASSIFIER, "--data.root", project / "images", "--run_dir=work"]
    for command in (
        fit,
        ["occlusion", project / "classifier", "--out=work"],
        ["export", "--ckpt_path", project / "classifier", "--out=work/model.pt2"],
        ["sweep", "grid.yaml", "--data.root", project / "images", "--out=work"],
    ):
        assert "--overwrite" in cli(*command, status=2).err
    assert read_tree(Path("work")) == expected
    cli(*fit, "--overwrite")
    assert json.loads(Path("work/summary.json").read_text())["steps"] == 2
    assert Path("work/report.html").read_text() == "custom"


def test_fit_rejects_to_replace_its_configuration_file(cli, project):
    shutil.copy(project / "classifier/config.yaml", "config.yaml")
    assert "is an input" in cli("fit", "-c", "config.yaml", "--run_dir=.", "--overwrite", status=2).err


def test_fit_inside_the_data_root_adds_no_class(cli, project, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project / "images", Path("images")))
    cli("preview", *FIT_CLASSIFIER[1:], "--data.root=.", "--count=2")
    for _ in range(2):
        cli(*FIT_CLASSIFIER, "--data.root=.")
    summaries = [json.loads(path.read_text()) for path in Path("runs").glob("*/summary.json")]
    assert [set(summary["error_by_class"]) for summary in summaries] == [{"cat", "dog"}] * 2


def test_commands_change_no_byte_under_the_data_root(cli, project):
    """Every command is given random existing paths of the data set, directly and through links."""
    generator = random.Random(0)
    root = project / "segmentation"
    run = project / "segmenter"
    expected = read_tree(root)
    Path("grid.yaml").write_text(f"base: {' '.join(FIT_SEGMENTER[1:])}\nseeds: 1\ngrid: {{--model.lr: [0.1]}}")
    file_commands = [[command, "--ckpt_path", run, "--out"] for command in ("test", "validate", "preview", "export")]
    directory_commands = [
        ["predict", "--ckpt_path", run, "--images", root / "images", "--out"],
        [*FIT_SEGMENTER, "--data.root", root, "--run_dir"],
        ["sweep", "grid.yaml", "--data.root", root, "--out"],
    ]
    for index, command in enumerate([*file_commands, *directory_commands] * 3):
        target = generator.choice(sorted(expected) if command in file_commands else [root, *sorted(root.iterdir())])
        link = Path(f"link-{index}{target.suffix}")
        if target.is_file() and generator.random() < 0.5:
            link.hardlink_to(target)
        else:
            link.symlink_to(target)
        alias = generator.choice([target, link, os.path.relpath(target), root / "images/.." / target.relative_to(root)])
        cli(*command, alias, *generator.choice([[], ["--overwrite"]]), status=2)
    cli("occlusion", run, *OCCLUSION_ARGS, "--overwrite")
    for command, output_name in zip(
        [*file_commands[:3], directory_commands[0]], ["a.json", "b.json", "c.png", "d"], strict=True
    ):
        cli(*command, output_name, "--overwrite")
    assert read_tree(root) == expected


def test_guard_protects_data_that_the_root_reaches_through_a_link():
    Path("storage").mkdir()
    Path("storage/a.png").write_bytes(b"annotation")
    Path("root").mkdir()
    Path("root/masks").symlink_to("../storage")
    guard = OutputGuard([Path("root")], overwrite=True)
    for name in ("a.png", "b.png"):
        with pytest.raises(UserError, match="input"):
            guard.check_image_directory(Path("storage"), [Path(name)], "--out")


def test_guard_accepts_an_output_after_an_interrupted_rewrite(monkeypatch):
    path = Path("table.csv")
    with record_outputs(Path()):
        files.write_csv(path, ["first"], [])
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", lambda *_: None)
            files.write_csv(path, ["second"], [])
        with Path(MANIFEST_NAME).open("a") as manifest:
            manifest.write('\n{"path": "tab')
        assert OutputGuard().is_unmodified_output(path)
        files.write_csv(path, ["third"], [])
    assert OutputGuard().is_unmodified_output(path)


def test_is_output_directory_accepts_runs_but_not_user_images():
    shutil.copytree(FORMAT_1_RUN, "runs/old")
    Path("cat").mkdir()
    Image.new("RGB", (4, 4)).save("cat/0.jpg")
    shutil.copy(FORMAT_1_RUN / "config.yaml", "cat")
    with record_outputs(Path("cat")):
        files.write_csv(Path("cat/labels.csv"), ["path"], [])
    assert [is_output_directory(name) for name in ("runs", "runs/old", "cat", ".")] == [True, True, False, False]


def test_slurm_settings_reach_the_batch_script_as_typed(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assignments = ["slurm_time=12:00:00", "slurm_account=0123", "slurm_qos=no", "slurm_comment=1.10", "name=007"]
    assignments += ["cpus_per_task=010", "slurm_additional_parameters={begin: 16:30, requeue: true}"]
    script = slurm_executor.create_slurm_executor(assignments, tmp_path)._executor._make_submission_file_text(
        "command", "0"
    )
    expected = ["time=12:00:00", "account=0123", "qos=no", "comment=1.10", "job-name=007", "cpus-per-task=10"]
    assert {f"#SBATCH --{option}" for option in [*expected, "begin=16:30", "requeue"]} <= set(script.splitlines())


def test_grid_keeps_ambiguous_numbers_as_typed():
    Path("grid.yaml").write_text("grid: {--data.root: [007, 08, 2024_01, 12:00:00, 0x10, 5, 1e-3]}")
    labels = [cell.labels[0] for cell in Grid.from_file(Path("grid.yaml"), "").cells]
    assert labels == ["007", "08", "2024_01", "12:00:00", "0x10", "5", "0.001"]
