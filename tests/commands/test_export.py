import json
from pathlib import Path

import pytest
import torch

from erasing_app.engine import Trained
from erasing_app.engine.export import WRITERS, export_task
from erasing_app.errors import RunAbortedError
from tests.helpers import manual
from tests.helpers.runs import read_csv_rows


def test_export_onnx_example_matches_predict(
    cli, classification_run, classification_root, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    cli("export", "--ckpt_path", classification_run, "--out", "model.onnx")
    assert [path.name for path in tmp_path.iterdir() if path.name != ".erasing-app-outputs"] == ["model.onnx"]
    assert b"site-packages" not in Path("model.onnx").read_bytes()
    cli("predict", "--ckpt_path", classification_run, "--images", classification_root)
    example = manual.read_example("your-images.md", "import json")
    assert len(example.splitlines()) <= 10
    rows = read_csv_rows(tmp_path / "labels.csv")[::5]
    for row in rows:
        monkeypatch.setattr("sys.argv", ["label.py", row["path"]])
        exec(example, {})
    assert capsys.readouterr().out.split() == [row["label"].lstrip("'") for row in rows]
    assert len({row["label"] for row in rows}) == 3


def test_export_program_accepts_any_batch_size(cli, segmentation_run, tmp_path):
    cli("export", "--ckpt_path", segmentation_run, "--out", tmp_path / "model.pt2")
    extra_files = {"metadata.json": ""}
    model = torch.export.load(tmp_path / "model.pt2", extra_files=extra_files).module()
    metadata = json.loads(extra_files["metadata.json"])
    assert (metadata["classes"], metadata["size"], metadata["crop"]) == (["ground", "green", "blue"], [32, 32], None)
    images = torch.randint(256, (7, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
    masks, probabilities = model(images)
    assert torch.allclose(probabilities, Trained(segmentation_run).task(images).softmax(1), atol=1e-4)
    assert torch.equal(masks, probabilities.argmax(1).byte())


def test_export_task_discards_model_with_different_outputs(classification_run, tmp_path, monkeypatch):
    def write_invalid_model(program, output_names, metadata, path):
        path.write_text("new")
        return lambda images: [program.module()(images).roll(1, 1)]

    monkeypatch.setitem(WRITERS, ".pt2", write_invalid_model)
    (tmp_path / "model.pt2").write_text("old")
    with pytest.raises(RunAbortedError, match="differ from the run's"):
        export_task(Trained(classification_run).task, tmp_path / "model.pt2")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_export_rejects_unknown_format(cli, classification_run, tmp_path):
    assert (
        "must end in .onnx"
        in cli("export", "--ckpt_path", classification_run, "--out", tmp_path / "m.tflite", status=2).err
    )
